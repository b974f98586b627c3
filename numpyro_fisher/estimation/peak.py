"""What the derivatives at an estimate say: its standard errors, and its optimism."""

from functools import cached_property
from typing import Any

import numpy as np

from numpyro_fisher.core import newton, sandwich, serial
from numpyro_fisher.estimation.objective import Objective
from numpyro_fisher.estimation.uncertainty import has_row_order

_FEW_ROWS = 50
_FEW_ROWS_EACH = 20  # for each parameter
_MOST_ROW_CURVATURES = 50_000_000  # numbers
_MOST_ROWS_FOR_ALO = 3000
_MAX_EAGER_GRADIENT_ENTRIES = 2_000_000


class Peak:
    """An objective at a position. Whatever needs a Hessian is computed on first use."""

    def __init__(self, objective: Objective, position: np.ndarray) -> None:
        self.objective, self.position = objective, position
        self.slope, here = objective.summary.slope(position), objective.summary.at(position)
        self.values, self.counts = here.values, objective.terms.counts
        self._w = here.w if objective.summary is objective else None

    @cached_property
    def _derivatives(self) -> tuple[Any, ...]:
        curvature, rows = self.objective.summary.derivatives(self.position)
        if self._w is None:
            self._w, gradients = self.objective.rows_in_reverse(self.position)
            rows = rows._replace(w=gradients.T, log_density=None)
        return (curvature + curvature.T) / 2, *rows

    @property
    def w(self) -> Any:
        """Of each row."""
        if self._w is None:
            _ = self._derivatives
        return self._w

    @property
    def curvature(self) -> np.ndarray:
        return self._derivatives[0]

    @property
    def gradients(self) -> np.ndarray:
        """Of each row's W, shaped (rows, parameters)."""
        return self._derivatives[1].T

    @property
    def density_gradients(self) -> np.ndarray | None:
        return None if self._derivatives[2] is None else self._derivatives[2].T

    @cached_property
    def root(self) -> np.ndarray:
        return newton.inverse_root(self.curvature)

    @cached_property
    def error_factor(self) -> np.ndarray:
        """``F`` with ``F F'`` the plain sandwich covariance, which sets the scale of a step."""
        covariance, _ = serial.sum_covariance(
            self.gradients @ self.root, self.counts, ordered=False
        )
        return self.root @ sandwich.factorize_covariance(covariance)

    @property
    def has_cheap_calibration(self) -> bool:
        """Whether ``calibration`` adds little to the cost of the fit."""
        entry_count = self.objective.dim * max(len(self.counts), self.objective.dim)
        return "_derivatives" in vars(self) or entry_count <= _MAX_EAGER_GRADIENT_ENTRIES

    @property
    def jacobian(self) -> np.ndarray:
        """Of the constrained values, shaped (values, parameters)."""
        return self._derivatives[3].T

    @cached_property
    def calibration(self) -> sandwich.Calibration:
        """The sampling distribution of the estimate, corrected for a finite sample."""
        objective, summary = self.objective, self.objective.summary

        def compute_row_gradients(offset: np.ndarray) -> np.ndarray:
            if not offset.any():
                return self.gradients
            if summary is objective:
                return objective.derivatives(self.position + offset)[1].w.T
            return objective.rows_in_reverse(self.position + offset)[1]

        equation = sandwich.EstimatingEquation(
            gradients=self.gradients,
            counts=self.counts,
            root=self.root,
            solver=self.root,
            compute_row_gradients=compute_row_gradients,
            compute_total_gradient=lambda offset: summary.slope(self.position + offset).gradient,
            operation_count=objective.dim * summary.work * len(self.counts) / len(summary.counts),
            is_logarithmic=objective.is_logarithmic,
            is_ordered=has_row_order(objective.terms),
            known_bias=self._estimate_denoising_bias() if objective.method == "denoising" else 0.0,
        )
        return sandwich.calibrate_sandwich(equation)

    def _estimate_denoising_bias(self) -> np.ndarray:
        """The bias is proportional to the noise variance, so halving that removes half of it."""
        objective, noise_scale = self.objective, self.objective.noise_scale
        try:
            objective.noise_scale = noise_scale / np.sqrt(2)
            change = objective.slope(self.position).gradient - self.slope.gradient
        finally:
            objective.noise_scale = noise_scale
        return np.nan_to_num(-2 * self.root @ (self.root.T @ change))

    @property
    def corrections(self) -> dict[str, bool]:
        """Each correction that is affordable, cheapest first, with whether it is called for."""
        count, dim = max(self.counts.sum(), np.count_nonzero(self.counts)), self.objective.dim
        found = {"trace": True}
        if count <= _MOST_ROWS_FOR_ALO and len(self.counts) * dim**2 <= _MOST_ROW_CURVATURES:
            found["linear_loo"] = bool(count < _FEW_ROWS_EACH * dim)
        return found | {"refit_loo": True} if count < _FEW_ROWS else found

    def held_out(self, correction: str) -> np.ndarray:
        """Each row's W, as it would be with that row left out of the fit."""
        if correction == "refit_loo":
            return np.array([self._refitted(row) for row in range(len(self.counts))])
        white, share = self.gradients @ self.root, np.minimum(self.counts, 1)
        if correction == "trace":
            return self.w - share * np.vecdot(white, white)
        rest = np.eye(white.shape[1]) - share[:, None, None] * self._row_curvatures(white)
        values, vectors = np.linalg.eigh(rest)
        along = np.einsum("nij,ni->nj", vectors, white) ** 2
        # A parameter that rests on one row has neither curvature nor gradient without it.
        return self.w - share * np.where(np.abs(values) > 1e-6, along / values, 0.0).sum(1)

    def _row_curvatures(self, white: np.ndarray) -> np.ndarray:
        """By differences: one pass gives every row's, where exact ones need a pass for each row."""
        basis, step = self.root.T, 1e-4 * np.sqrt(self.counts @ np.mean(white**2, 1))

        def gradients(shift: np.ndarray) -> np.ndarray:
            return self.objective.derivatives(self.position + shift, basis)[1].w.T

        changes = [(gradients(-step * v) - gradients(step * v)) / (2 * step) for v in basis]
        return np.stack(changes, axis=1)

    def _refitted(self, row: int) -> float:
        if not self.counts[row]:
            return 0.0
        counts, objective = self.counts.copy(), self.objective
        counts[row] = max(counts[row] - 1, 0)
        end = objective.maximise(self.position, counts)
        return float(objective.at(end.position).w[row])
