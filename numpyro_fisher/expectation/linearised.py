"""EM's fixed-point equation near one position: its Newton step, and the errors of its root."""

import copy
from functools import cached_property

import numpy as np
from scipy import linalg

from numpyro_fisher.core import newton, serial
from numpyro_fisher.expectation.moments import Moments


class Linearised:
    """In coordinates where the complete-data curvature is the identity.

    There the equation's slope has, as its eigenvalues, the shares of information that the data
    holds. ``scale`` is None for a sandwich over units, and otherwise that of the log likelihood.
    """

    def __init__(
        self,
        moments: Moments,
        is_free: np.ndarray,
        *,
        noise: float,
        scale: float | None,
        ordered: bool,
    ) -> None:
        self.moments, self.noise, self._scale, self._ordered = moments, noise, scale, ordered
        self.root = newton.inverse_root(moments.curvature, is_free)
        self.slope = self.root.T @ (moments.curvature - moments.missing) @ self.root
        self._units = moments.gradients @ self.root
        self.residual = self._units.sum(0)
        batches = len(moments.batches)
        offsets = (moments.batches @ self.root - self._units).reshape(-1, len(self.slope))
        self._sampling = offsets.T @ offsets / max(batches * (batches - 1), 1)
        self._noise_ratio = 1.0
        self.num_flat = self._count_flat()
        shares = np.linalg.eigvals(self.slope).real
        informed = np.abs(shares).argsort()[self.num_flat :]
        self.shares = np.sort(shares[informed])

    @property
    def informative_units(self) -> float:
        """How many complete units the data is worth, in its weakest direction."""
        return len(self._units) * max(self.shares.min(initial=1.0), 0.01)

    def with_gradient(self, total: np.ndarray, noise_ratio: float) -> Linearised:
        """With the equation's value from other nodes, whose variance is this share of its own."""
        other = copy.copy(self)
        for stale in ("_spread", "error_factor"):
            vars(other).pop(stale, None)
        other.residual, other._noise_ratio = total @ self.root, noise_ratio
        return other

    def _count_flat(self) -> int:
        """Directions in which no unit's data pulls, beyond what sampling noise does."""
        count, dim = self._units.shape
        spread = self._units.T @ self._units
        if len(self.moments.batches) == 1:
            is_seen = np.linalg.svd(self.slope, compute_uv=False) > 1e-7
            if count > 2 * dim:
                values = np.linalg.eigvalsh(spread)
                is_seen &= values[::-1] > 1e-14 * values[-1]
            return int((~is_seen).sum())
        if (
            count < 10 * dim + 40 or self.noise**2 * count > 4 / 30
        ):  # too few units or draws to tell
            return 0
        ridge = 1e-12 * np.trace(spread) * np.eye(dim)
        return int((linalg.eigvalsh(self._sampling, spread + ridge) > 0.6).sum())

    def _inverse(self, least: float) -> np.ndarray:
        """With the least share raised to ``least``, and any negative one turned about."""
        lowest = self.shares.min(initial=1.0)
        shift = max(least - lowest, -2 * lowest, 0.0)
        left, values, right = np.linalg.svd(self.slope + shift * np.eye(len(self.slope)))
        kept = len(values) - self.num_flat * (shift < 1e-3)
        return self.root @ right[:kept].T / values[:kept] @ left[:, :kept].T

    def step(self, least: float) -> np.ndarray:
        return self._inverse(least) @ self.residual

    @cached_property
    def inverse(self) -> np.ndarray:
        """From a gradient in these coordinates to the move of the estimate that it causes."""
        return self._inverse(1e-9)

    @cached_property
    def _spread(self) -> np.ndarray:
        if self._scale is not None:
            return (
                self._scale * (self.slope + self.slope.T) / 2 + self._noise_ratio * self._sampling
            )
        centred = self._units - self._units.mean(0)
        spread, _ = serial.sum_covariance(centred, np.ones(len(centred)), ordered=self._ordered)
        return spread - self.excess_covariance

    @property
    def excess_covariance(self) -> np.ndarray:
        """The sampling noise in the units' gradients that the equation's value does not have."""
        return (1 - self._noise_ratio) * self._sampling

    @cached_property
    def error_factor(self) -> np.ndarray:
        values, vectors = np.linalg.eigh(self._spread)
        return self.inverse @ (vectors * np.sqrt(np.abs(values)))

    def in_errors(self, lengths: np.ndarray) -> np.ndarray:
        floor = 1e-6 * np.linalg.norm(self.root, axis=1) + 1e-300
        return (
            np.abs(lengths) * self.root.any(1) / (np.linalg.norm(self.error_factor, axis=1) + floor)
        )

    @property
    def remaining(self) -> np.ndarray:
        return self.in_errors(self.inverse @ self.residual)

    @property
    def sampling_error(self) -> np.ndarray:
        variances = np.vecdot(self.inverse @ self._sampling, self.inverse)
        return self.in_errors(np.sqrt(self._noise_ratio * np.abs(variances)))

    @property
    def flat_directions(self) -> np.ndarray:
        """As columns, each of unit length in complete-data standard errors."""
        return self.root @ np.linalg.svd(self.slope).Vh[len(self.slope) - self.num_flat :].T
