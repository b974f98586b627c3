"""Refusing a posterior that does not exist: one with a direction that never falls away."""

import numpy as np

from numpyro_fisher.approximation.matching import Fit
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.model.target import BATCH_SIZE, Draws, Target

_LARGEST_VALUE = 1e50
_THINNEST_RIDGE = 1e-11  # ratio of sds past which only rounding error holds a fit together
_FINEST_SHARE = 1e-14  # of a value, as its sd: float64 resolves little more
_DISTANCES = np.array([1e1, 1e2, 1e4, 1e6])
_DROP = 15.0  # nats


def refuse_improper(target: Target, fit: Fit, starts: Draws) -> None:
    """Raise if a scale collapsed, or if the density stays level where the prior is improper."""
    gaussian = fit.gaussian
    has_improper_prior = ~target.restrict(target.model.survey.per_coordinate("has_proper_prior"))
    collapsed = _find_collapsed_coordinates(gaussian)
    if collapsed.any() and np.isfinite(fit.elbo):
        raise ModelError(
            "The posterior is improper: the likelihood grows without bound as "
            f"{quoted(target.owners[collapsed].tolist())} approach an exact fit of the data. Give "
            "the noise scale a prior that vanishes at 0, such as InverseGamma, or fix it."
        )
    if not has_improper_prior.any():
        return
    flat = _flat_coordinates(target, gaussian, starts) & has_improper_prior
    if flat.any():
        raise ModelError(
            f"The posterior is improper: its density does not fall away along a direction in "
            f"{quoted(target.owners[flat].tolist())}. The data does not determine it (an unused "
            "latent, collinear predictors or perfect separation) and neither does the prior. "
            "Give that site a proper prior, or remove the redundancy."
        )


def is_degenerate(gaussian: Gaussian) -> bool:
    """Whether the fit diverged or collapsed, so that its draws are of no use."""
    masks = _find_divergent_coordinates(gaussian), _find_collapsed_coordinates(gaussian)
    return bool(np.any(masks))


def _find_divergent_coordinates(fit: Gaussian) -> np.ndarray:
    return ~(np.maximum(np.abs(fit.mean), fit.sd) < _LARGEST_VALUE)


def _find_collapsed_coordinates(fit: Gaussian) -> np.ndarray:
    """A scale on its way to zero, with the locations that it pins down."""
    collapsed = fit.sd < np.maximum(_FINEST_SHARE * np.abs(fit.mean), 1 / _LARGEST_VALUE)
    if _find_divergent_coordinates(fit).any() or not collapsed.any():
        return np.zeros_like(collapsed)
    return collapsed | (fit.mean < np.log(_FINEST_SHARE))


def _flat_coordinates(target: Target, fit: Gaussian, starts: Draws) -> np.ndarray:
    if (divergent := _find_divergent_coordinates(fit)).any():
        return divergent
    centre = target.evaluate(fit.mean[None]).log_density[0]
    if not np.isfinite(centre):  # the mean lies beyond a boundary of the support
        return np.zeros(target.dim, bool)
    directions = [fit.mean - starts.position[0]]
    if fit.is_dense:
        axes, spreads, _ = np.linalg.svd(fit.factor / fit.sd[:, None])
        if spreads[-1] < _THINNEST_RIDGE * spreads[0]:
            return np.abs(axes[:, 0]) > 0.1 * np.abs(axes[:, 0]).max()
        directions.append(fit.sd * axes[:, 0] * spreads[0])
    widest = np.argsort(-np.maximum(fit.sd, np.abs(fit.mean)))[: BATCH_SIZE // 4 - 2]
    directions += [np.where(np.arange(target.dim) == j, fit.sd, 0.0) for j in widest]

    rays = np.concatenate([directions, np.negative(directions)])
    level = np.linalg.norm(fit.whiten(fit.mean + rays), axis=1) > 0.5
    for multiple in _DISTANCES:  # outward by stages, so that a sound model is never run far out
        if not level.any():
            break
        heights = target.evaluate(fit.mean + multiple * rays[level]).log_density
        level[level] = heights > centre - _DROP
    moves = np.abs(rays[level]) / fit.sd
    return (moves > 0.1 * moves.max(1, keepdims=True)).any(0)
