"""A Gaussian for each unit's hidden values, and whether it is exact."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# From a pair of values for each unit, shaped (2, units, size), to log densities and gradients.
Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_MOST_STEPS = 40
_ROUNDING = 1e-7


class Gaussians(NamedTuple):
    mean: np.ndarray  # (units, size)
    factor: np.ndarray  # (units, size, size), a square root of the covariance

    def stretch(self, noise: np.ndarray) -> np.ndarray:
        return _times(self.factor, noise)

    def whiten_scores(self, scores: np.ndarray) -> np.ndarray:
        return _times(self.factor.mT, scores)


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """With one or more vectors for each matrix, along a first axis or end to end."""
    stacked = vectors.reshape(vectors.size // max(matrices[..., :1].size, 1), *matrices.shape[:2])
    return np.einsum("uij,cuj->cui", matrices, stacked).reshape(vectors.shape)


class Fit(NamedTuple):
    gaussians: Gaussians
    log_mass: np.ndarray
    is_exact: bool


def fit(evaluate: Evaluate, start: Gaussians) -> Fit | None:
    """Newton's method in every unit at once. None if some unit has no proper density.

    Curvature is measured across one sd each way. That needs gradients alone, is exact for a
    Gaussian, and suits a flat or a sharp peak better than a Hessian does.
    """
    (mean, factor), size = start, start.mean.shape[1]
    here, slope = (x[0] for x in evaluate(np.stack([mean, mean])))
    is_possible = here > -np.inf  # a discrete state may rule a unit out
    if np.isnan(here).any():
        return None
    if not size:
        return Fit(start, here, True)
    settled = 1.0
    for _ in range(_MOST_STEPS):
        current = Gaussians(mean, factor)
        slope = np.where(is_possible[:, None], np.nan_to_num(slope), 0.0)
        curvature, is_quadratic = _curvature(evaluate, current, here, slope, is_possible)
        pull = current.whiten_scores(slope)
        if is_quadratic:
            try:
                root = np.linalg.inv(np.linalg.cholesky(curvature)).mT
            except np.linalg.LinAlgError:
                return None
            factor = factor @ root
            mean = mean + _times(factor, _times(root.mT, pull))
            here, slope = (x[0] for x in evaluate(np.stack([mean, mean])))
            if _is_exact(evaluate, Gaussians(mean, factor), here, is_possible):
                return _weighed(Gaussians(mean, factor), here, is_exact=True)
            continue
        values, vectors = np.linalg.eigh(curvature)
        values = np.maximum(np.abs(values), 1e-2)
        step = _times(vectors, _times(vectors.mT, pull) / values)
        mean, here, slope, length = _advance(evaluate, mean, here, slope, current.stretch(step))
        factor = factor @ (vectors * np.minimum(values, 1e4)[:, None] ** -0.35) @ vectors.mT
        moved = length * np.abs(step * values.min(1, keepdims=True) ** 0.5).max(1)
        settled = np.mean((moved < 0.5) & (np.abs(np.log(values)).max(1) < 1))
        if settled >= 0.99:
            break
    return _weighed(Gaussians(mean, factor), here, is_exact=False) if settled >= 0.5 else None


def _weighed(gaussians: Gaussians, height: np.ndarray, *, is_exact: bool) -> Fit:
    return Fit(gaussians, height + np.linalg.slogdet(gaussians.factor)[1], is_exact)


def _curvature(
    evaluate: Evaluate, at: Gaussians, here: np.ndarray, slope: np.ndarray, is_possible: np.ndarray
) -> tuple[np.ndarray, bool]:
    """In whitened coordinates, with whether the density is a parabola along every axis."""
    size, is_parabola = at.mean.shape[1], np.ones(len(here), bool)
    changes = np.empty_like(at.factor)
    for j in range(size):
        arm = at.factor[:, :, j]
        (up, down), (rising, falling) = evaluate(np.stack([at.mean + arm, at.mean - arm]))
        changes[:, :, j] = (falling - rising) / 2
        bend, tilt = np.vecdot(changes[:, :, j], arm), np.vecdot(slope, arm)
        misfit = np.abs(up - here - tilt + bend / 2) + np.abs(down - here + tilt + bend / 2)
        is_parabola &= misfit <= _ROUNDING * (1 + np.abs(here) + np.abs(bend))
    curvature = at.factor.mT @ changes
    curvature = (curvature + curvature.mT) / 2
    curvature[~np.isfinite(curvature).all((1, 2))] = 100 * np.eye(size)  # so look closer in
    curvature[~is_possible] = np.eye(size)
    return curvature, bool(is_parabola[is_possible].all())


def _is_exact(evaluate: Evaluate, at: Gaussians, here: np.ndarray, is_possible: np.ndarray) -> bool:
    noise = 2 * np.random.default_rng(0).standard_normal((2, *at.mean.shape))
    drop = np.vecdot(noise, noise) / 2
    misfit = np.abs(evaluate(at.mean + at.stretch(noise))[0] - here + drop)
    return bool((misfit <= _ROUNDING * (1 + drop + np.abs(here)))[:, is_possible].all())


def _advance(
    evaluate: Evaluate, mean: np.ndarray, here: np.ndarray, slope: np.ndarray, step: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Take in each unit the best of a few lengths of its step, which may be none."""
    start, taken = mean, np.zeros(len(mean))
    for lengths in ((1.0, 0.3), (0.05, 0.005)):
        trials = start + np.reshape(lengths, (2, 1, 1)) * step
        for length, trial, height, gradient in zip(lengths, trials, *evaluate(trials), strict=True):
            is_better = (height > here) & np.isfinite(gradient).all(1)
            mean, slope = (
                np.where(is_better[:, None], *x) for x in ((trial, mean), (gradient, slope))
            )
            here, taken = np.where(is_better, height, here), np.where(is_better, length, taken)
    return mean, here, slope, taken
