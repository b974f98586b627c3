"""The finite-sample calibration of a gradient-EM fit's standard errors."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from numpyro_fisher.core import sandwich
from numpyro_fisher.core.long_run import MIN_EFFECTIVE_ROW_COUNT
from numpyro_fisher.estimation.em.fitting import Fit
from numpyro_fisher.estimation.uncertainty import has_row_order
from numpyro_fisher.expectation.conditional import Node

_MAX_RULE_OPERATIONS = 3e8  # of the units' gradients at every quadrature node


def calibrate_fit(fit: Fit, seed: int) -> sandwich.Calibration:
    """Differentiate the fixed-point equation through the E-step, if that is exact.

    An MCMC E-step has no derivative, so its leverage is that of the completed data.
    """
    position, system, expected = fit.solution.position, fit.solution.system, fit.solution.expected
    assert system is not None
    conditional = fit.solution.conditional.fork(np.random.default_rng(seed))
    units, is_exact, is_logarithmic = (
        conditional.units,
        conditional.is_exact,
        expected.is_logarithmic,
    )
    use_w = fit.has_sandwich or not fit.completed.joint.is_normalised
    work = expected.sum.dim * expected.sum.work * units.num_states.max()
    use_rule = is_exact and work * conditional.rule_size <= _MAX_RULE_OPERATIONS

    def compute_mean_gradients(offset: np.ndarray, nodes: Iterable[Node]) -> np.ndarray:
        return expected.moments(position + offset, nodes, 1, use_w=use_w).gradients

    def compute_total_gradient(offset: np.ndarray) -> np.ndarray:
        moved = conditional.fork()
        if not (moved.condition(position + offset) and moved.is_exact):
            return np.full(len(position), np.nan)
        return expected.slope(position + offset, moved.nodes(0), use_w=use_w).gradient

    def compute_row_gradients(offset: np.ndarray) -> np.ndarray:
        if not is_exact:
            return compute_mean_gradients(offset, fixed_nodes) @ to_observed_slope
        moved = conditional.fork(np.random.default_rng(seed))  # common random numbers
        if not (moved.condition(position + offset) and moved.is_exact):
            return np.full((units.count, len(position)), np.nan)
        nodes = moved.nodes(0) if use_rule else moved.random_nodes(2, 1)
        return compute_mean_gradients(offset, nodes)

    try:
        conditional.condition(position)
        compute_total = compute_total_gradient if is_exact else None
        if not fit.has_sandwich:
            return sandwich.calibrate_likelihood(system.error_factor, compute_total, is_logarithmic)
        fixed_nodes = [] if is_exact else conditional.rough_nodes()
        root, moments = system.root, system.moments
        to_observed_slope = root @ root.T @ (moments.curvature - moments.missing).T
        # Leverage needs coordinates in which the observed slope is near the identity.
        left, values, right = np.linalg.svd(root.T @ moments.curvature @ system.inverse)
        rank = len(values) - system.num_flat
        basis, inverse = (
            left[:, :rank] * values[:rank] ** 0.5,
            values[:rank, None] ** 0.5 * right[:rank],
        )
        has_classes = bool(fit.completed.completion.model.survey.discrete)
        equation = sandwich.EstimatingEquation(
            gradients=moments.gradients,
            counts=np.ones(units.count),
            root=root @ basis,
            solver=root @ inverse.T,
            compute_row_gradients=compute_row_gradients,
            compute_total_gradient=compute_total,
            operation_count=work * (conditional.rule_size if use_rule else len(fixed_nodes) or 2),
            is_logarithmic=is_logarithmic,
            is_ordered=has_row_order(fit.completed.terms) and not units.is_grouped,
            excess_covariance=inverse @ system.excess_covariance @ inverse.T,
        )
        calibration = sandwich.calibrate_sandwich(equation)
        if has_classes and calibration.effective_row_counts.min() < MIN_EFFECTIVE_ROW_COUNT:
            # A class that changes only a few times along the rows means that they were stacked.
            return sandwich.calibrate_sandwich(replace(equation, is_ordered=False))
        return calibration
    finally:
        conditional.density.move_to(position)
