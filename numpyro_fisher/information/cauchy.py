"""The statistic of equation 32: the location that says most of a Cauchy sample's centre."""

import math
import warnings
from typing import Any

import numpy as np

from numpyro_fisher.core.errors import FitWarning, ModelError

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_MOST_VALUES, _MOST_STARTS = 10**6, 32
_NEGLIGIBLE = 40.0  # nats below the posterior's peak
_WIDEST = 1e12  # scales from the median; farther values are moved in to there, and say as little


def cauchy_location(sample: Any, scale: float = 1.0) -> float:
    """The r that minimises the posterior mean of log(1 + ((r - q) / scale)²), under a flat prior.

    Equation 32 may have several fixed points. This is the best one, and a ``FitWarning`` reports a
    tie, for which the lowest is returned.
    """
    values = np.asarray(sample.compressed() if np.ma.is_masked(sample) else sample, float)
    if values.ndim != 1 or not 0 < len(values) <= _MOST_VALUES or not np.isfinite(values).all():
        raise ModelError(
            f"The sample must be a flat list of 1 to {_MOST_VALUES:,} finite numbers, and this has "
            f"shape {values.shape} with {(~np.isfinite(values)).sum()} that are not finite."
        )
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be a positive number, not {scale!r}.")
    centre = np.sort(values)[len(values) // 2]
    values = np.sort(np.clip((values - centre) / scale, -_WIDEST, _WIDEST))
    if len(values) == 1:
        return float(centre)
    points, weights = _posterior(values)
    best = centre + scale * best_locations(points, weights, _thinned(values))
    if len(best) > 1:
        message = f"The locations {best.tolist()} are equally good. The lowest is returned."
        warnings.warn(message, FitWarning, 2)
    return float(best[0])


def best_locations(points: np.ndarray, weights: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Each r, in order, that ties for the least weighted mean of log(1 + (r - points)²)."""
    found = np.append(starts, [points @ weights, points[weights.argmax()]])
    for _ in range(1000):
        gaps = points - found[:, None]
        closeness = 1 / (1 + gaps**2)
        pull, total = (gaps * closeness) @ weights, closeness @ weights
        # Equation 32 is the step pull / total, which never climbs. Newton's ends faster.
        curvature = 2 * closeness**2 @ weights - total
        step = pull / np.where((curvature > 0) & (np.abs(pull) < 0.2 * curvature), curvature, total)
        found = np.sort(found + step)
        found = found[np.append(True, np.diff(found) > 1e-2)]
        if np.abs(step).max() < 1e-8 + 1e-14 * np.abs(found).max():
            break
    losses = np.log1p((points - found[:, None]) ** 2) @ weights
    return found[losses < losses.min() + 1e-7]


def _thinned(values: np.ndarray) -> np.ndarray:
    return values[:: -(-len(values) // _MOST_STARTS)]


def _posterior(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights, on panels halved until the log density is nearly flat."""
    reach = (1 + values[-1] - values[0]) * 4.0 ** np.arange(10)
    edges = np.unique([*values[0] - reach, *_thinned(values), *values[-1] + reach])
    left, right, peak, kept = edges[:-1], edges[1:], -np.inf, []
    while len(left):
        width, ends = right - left, _log_density(values, np.stack([left, right]))
        curvature = np.zeros(len(left))  # bounds that of the log density
        for some in _chunks(values):
            distances = np.maximum(left - some, some - right).clip(0)
            curvature += (2 / (1 + distances**2)).sum(0)
        peak, bend = max(peak, ends.max()), curvature * width**2
        matters = ends.max(0) + bend / 8 + np.log1p(width) > peak - _NEGLIGIBLE
        is_fine = bend < 2
        kept.append(np.stack([left, width])[:, matters & is_fine])
        left, right = left[matters & ~is_fine], right[matters & ~is_fine]
        middle = (left + right) / 2
        left, right = np.append(left, middle), np.append(middle, right)
    left, width = np.hstack(kept)[..., None]
    points = left + width * (_NODES + 1) / 2
    weights = np.exp(_log_density(values, points) - peak) * width * _WEIGHTS
    return points.ravel(), weights.ravel() / weights.sum()


def _log_density(values: np.ndarray, points: np.ndarray) -> np.ndarray:
    terms = (np.log1p((points - some[..., None]) ** 2).sum(0) for some in _chunks(values))
    return -np.sum(list(terms), axis=0)


def _chunks(values: np.ndarray) -> list[np.ndarray]:
    return [values[start : start + 1024, None] for start in range(0, len(values), 1024)]
