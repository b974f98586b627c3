"""The distribution of an estimator's error in unconstrained coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

CRITICAL_VALUE = float(special.ndtri(0.975))
_MIN_BOX_COX_BASE = 0.1
_MAX_LOG_OFFSET = 10.0


class Intervals(NamedTuple):
    """Of the constrained values, flat."""

    covariance: np.ndarray
    bounds: np.ndarray  # (2, values)

    def mask_values(self, is_unknown: np.ndarray) -> Intervals:
        """With NaN for those values."""
        mask = np.where(is_unknown, np.nan, 1.0)
        return Intervals(self.covariance * mask * mask[:, None], self.bounds * mask)


class SamplingDistribution(NamedTuple):
    """A Gaussian, followed by an inverse Box-Cox transform of each logarithmic coordinate."""

    factor: np.ndarray  # ``F`` with ``F F'`` the covariance of the Gaussian
    exponents: np.ndarray  # of the transform: 0 keeps a logarithm, and 1 undoes it
    is_logarithmic: np.ndarray

    def draw_errors(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.transform(rng.standard_normal((count, self.factor.shape[1])) @ self.factor.T)

    def transform(self, errors: np.ndarray) -> np.ndarray:
        offsets = invert_box_cox(errors, self.exponents)
        return np.where(
            self.is_logarithmic, offsets.clip(-_MAX_LOG_OFFSET, _MAX_LOG_OFFSET), errors
        )

    def compute_intervals(
        self, jacobian: np.ndarray, constrain: Callable[[np.ndarray], np.ndarray]
    ) -> Intervals:
        """``constrain`` maps rows of offsets from the estimate to rows of constrained values.

        Each bound is the image of an unconstrained point, so it lies inside the support.
        """
        factor = jacobian @ self.factor
        errors = np.linalg.norm(factor, axis=1)
        # One offset serves all values that depend on a single coordinate.
        is_coupled = (np.count_nonzero(jacobian, axis=1) > 1) & (errors > 0)
        directions = factor[is_coupled] @ self.factor.T / errors[is_coupled, None]
        steps = CRITICAL_VALUE * np.vstack([np.linalg.norm(self.factor, axis=1), directions])
        values = constrain(self.transform(np.vstack([0 * steps[:1], steps, -steps])))
        rows, columns = np.cumsum(is_coupled) * is_coupled, np.arange(len(errors))
        ends = values[1:].reshape(2, len(steps), -1)[:, rows, columns]
        half_widths = np.abs(ends - values[0])
        # A standard error is read as a symmetric interval, which must be wider to cover as often.
        asymmetry = np.log(np.divide(*np.maximum(half_widths, 1e-300))) / CRITICAL_VALUE
        factor *= compute_asymmetry_ratio(asymmetry)[:, None]
        # Rounding could otherwise put a bound on the wrong side of a constant value.
        bounds = np.stack([np.minimum(ends.min(0), values[0]), np.maximum(ends.max(0), values[0])])
        return Intervals(factor @ factor.T, bounds)


def invert_box_cox(errors: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """``log(1 + exponents * errors) / exponents``, continued smoothly past its singularity."""
    products = exponents * errors
    floor = _MIN_BOX_COX_BASE
    tail = 2 * np.log(floor) - np.log(np.maximum(2 * floor - 1 - products, floor))
    logs = np.where(products > floor - 1, np.log1p(np.maximum(products, floor - 1)), tail)
    return np.where(exponents == 0, errors, logs / np.where(exponents == 0, 1.0, exponents))


def compute_asymmetry_ratio(asymmetry: np.ndarray) -> np.ndarray:
    """The widening that a symmetric 95% interval needs to cover as the skewed one does.

    ``asymmetry`` is the Box-Cox exponent times the standard error. The ratio approximates the exact
    one up to 0.3, and is bounded because beyond 0.6 the exact one is infinite.
    """
    return 1 + 1.5 * np.minimum(asymmetry**2, 0.5)
