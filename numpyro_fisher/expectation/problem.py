"""EM's objective, as the global search sees it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numpyro_fisher.core import newton
from numpyro_fisher.core.batch_gradient import BatchGradient, Term
from numpyro_fisher.expectation.conditional import Conditional
from numpyro_fisher.expectation.moments import Expected
from numpyro_fisher.search.candidates import Surface
from numpyro_fisher.search.maximization import Optimum


class LocalFit(NamedTuple):
    position: np.ndarray
    conditional: Conditional
    at_edge: np.ndarray
    is_spike: bool


class EMProblem:
    """Candidates come from the objective under one E-step, and EM then refits them.

    They are ranked by marginal likelihood or, with ``use_w``, by expected W.
    """

    def __init__(
        self,
        expected: Expected,
        refit: Callable[[np.ndarray, LocalFit], LocalFit | None],
        *,
        use_w: bool,
    ) -> None:
        self._expected, self._refit, self._use_w = expected, refit, use_w
        self._batch = BatchGradient(expected.sum, use_w=use_w)
        self._terms: list[Term] = []

    def describe_fit(self, fit: LocalFit) -> Optimum:
        if not self._use_w:
            height = -np.inf if fit.is_spike else fit.conditional.log_evidence
            return Optimum(fit.position, height, fit.conditional.unit_log_evidence, fit)
        if not self._terms:
            self._terms = self._build_terms(fit)
        rows = self._compute_w(fit.position)
        # For a Normal, W is the log likelihood times twice the mean W of an entry.
        temperature = 2 * np.abs(rows).sum() / self._expected.num_rows
        return Optimum(fit.position, rows.sum(), rows, fit, temperature or 1.0)

    def build_surface(self, optimum: Optimum) -> Surface:
        self._terms = terms = self._build_terms(optimum.state)
        expected, temperature = self._expected, optimum.temperature

        def evaluate(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            heights, gradients = self._batch.evaluate(points, terms)
            return heights / temperature, gradients / temperature

        def compute_slope(position: np.ndarray) -> newton.Slope:
            heights, gradients = evaluate(position[None])
            return newton.Slope(heights[0], gradients[0], abs(heights[0]))

        optimum.state.conditional.density.move_to(optimum.position)
        nodes = optimum.state.conditional.rough_nodes()
        curvature = expected.compute_curvature(optimum.position, nodes, use_w=self._use_w)
        curvature = curvature / temperature
        # The draws move the maximum a little.
        end = newton.maximise(
            compute_slope, lambda _: curvature, optimum.position, expected.is_logarithmic, 0.05, 10
        )
        return Surface(evaluate, end.position, curvature)

    def refit(self, position: np.ndarray, best: Optimum, min_height: float) -> Optimum | None:
        if (fit := self._refit(position, best.state)) is None:
            return None
        optimum = self.describe_fit(fit)
        if not self._use_w:
            return optimum
        # W of differently imputed data is not comparable, so both are scored on the same draws.
        changes = optimum.rows - self._compute_w(best.position)
        if np.abs(changes).max() > np.abs(changes).sum() / 2:  # a spike on one row
            return None
        return optimum._replace(height=best.height + changes.sum(), rows=best.rows + changes)

    def _build_terms(self, fit: LocalFit) -> list[Term]:
        fit.conditional.density.move_to(fit.position)
        if not self._use_w:
            return fit.conditional.build_likelihood_terms()
        nodes = fit.conditional.rough_nodes()
        return [Term(x.weights, x.hidden[None], np.zeros((1, len(x.weights)))) for x in nodes]

    def _compute_w(self, position: np.ndarray) -> np.ndarray:
        row_sum, rows = self._expected.sum, []
        for term in self._terms:
            row_sum.use_last(np.float64(1), term.states[0])
            rows.append(term.counts * row_sum.at(position).w)
        return np.sum(rows, 0)
