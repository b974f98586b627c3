"""Fitting one Gaussian to a target by its scores, with no step size and no step count."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numpyro_fisher.core.gaussian import LOG_TWO_PI, Gaussian, balanced_noise
from numpyro_fisher.core.score_steps import match_scores
from numpyro_fisher.model.target import BATCH_SIZE, Target

Update = Callable[[Gaussian, np.ndarray, np.ndarray, float], Gaussian]

_LARGEST_STEP = 1e6
_PATIENCE = 3
_EXACT = 1e-3  # a Fisher divergence at which nothing is left to gain
RUNAWAY = 1e60


class Fit(NamedTuple):
    gaussian: Gaussian
    elbo: float
    elbo_error: float
    misfit: float  # the covariance-weighted Fisher divergence
    noise: np.ndarray  # the whitened draws and scores that these were measured on
    scores: np.ndarray
    lost: float  # the share of draws with no finite density


def assess(target: Target, gaussian: Gaussian, rng: np.random.Generator) -> Fit:
    batches = math.ceil(2 * target.dim / BATCH_SIZE) if gaussian.is_dense else 2
    if gaussian.is_low_rank:
        batches += 2 + len(gaussian.spreads) // 4
    noise = balanced_noise(rng, batches * BATCH_SIZE, target.dim)
    draws = target.evaluate(gaussian.place(noise))
    scores = gaussian.whiten_scores(draws.score)
    usable = draws.usable & (np.abs(scores).max(1) < 1e100)
    lost = 1 - usable.mean()
    if lost > 0.75:
        return Fit(gaussian, -math.inf, 0.0, math.inf, noise, scores, 1.0)
    noise, scores, heights = noise[usable], scores[usable], draws.log_density[usable]
    entropy = gaussian.log_volume + target.dim / 2 * (1 + LOG_TWO_PI)
    # The linear part of the density cancels between antithetic draws, so it is not noise.
    residuals = heights + 0.5 * (noise**2).sum(1) - noise @ scores.mean(0)
    return Fit(
        gaussian,
        elbo=float(heights.mean() + entropy - lost * (2 + target.dim)),
        elbo_error=float(residuals.std() / math.sqrt(len(noise) / 2)),
        misfit=float(((scores + noise) ** 2).sum(1).mean()),
        noise=noise,
        scores=scores,
        lost=lost,
    )


def fit_gaussian(
    target: Target,
    start: Gaussian,
    rng: np.random.Generator,
    *,
    update: Update = match_scores,
    step: float = 100.0,
    max_steps: int = 150,
    is_known: Callable[[np.ndarray], bool] = lambda _: False,
) -> Fit:
    """Step from ``start`` until the ELBO stops rising, or its mean ``is_known``.

    The step size acts as a trust region. It grows while the ELBO does, and a step that
    lowers the ELBO, as one wild score can, is taken back and tried shorter.
    """
    current = assess(target, start, rng)
    for _ in range(12):
        if current.lost < 0.3:
            break
        start = start._replace(factor=start.factor / 10)
        narrower = assess(target, start, rng)
        current = narrower if narrower.lost < current.lost - 0.1 else current
    best, stalls, attempt = current, 0, target.steps[-1][0] + 1 if target.steps else 0
    target.steps.append((attempt, target.evaluations, current.misfit / 2))
    exact = 10 * _EXACT if target.has_large_data else _EXACT
    for _ in range(max_steps):
        if (
            current.misfit < exact
            or _has_failed(current)
            or is_known(current.gaussian.mean)
            or stalls >= _PATIENCE
            or step < 1e-6
        ):
            break
        proposal = assess(
            target, update(current.gaussian, current.noise, current.scores, step), rng
        )
        noise = min(current.elbo_error, 1 + 0.1 * target.dim)
        if not proposal.elbo > current.elbo - 3 * noise - 0.1:
            step /= 8
            current = assess(target, current.gaussian, rng) if step < 0.1 else current
            continue
        if proposal.elbo > best.elbo + 0.02 + noise:
            stalls, step = 0, min(8 * step, _LARGEST_STEP)
        else:  # shorter steps average the noise away
            stalls, step = stalls + 1, min(step, 3.0)
        current = proposal
        target.steps.append((attempt, target.evaluations, current.misfit / 2))
        best = max(best, current, key=lambda fit: fit.elbo)
    return current if current.elbo > best.elbo - 2 * best.elbo_error - 0.1 else best


def distance(gaussian: Gaussian, point: np.ndarray) -> float:
    """How many of its sds a point lies from a Gaussian's mean."""
    return float(np.linalg.norm(gaussian.whiten(point)))


def coordinate_misfits(gaussian: Gaussian, noise: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """How far each coordinate's score typically is from the Gaussian's, in its own sds."""
    residuals = np.abs(gaussian.stretch(scores + noise) / gaussian.sd)
    return np.nan_to_num(np.quantile(residuals, 0.9, axis=0))


def _has_failed(fit: Fit) -> bool:
    gaussian = fit.gaussian
    largest = max(np.abs(gaussian.mean).max(), np.abs(gaussian.factor).max())
    return fit.lost == 1 or not largest < RUNAWAY
