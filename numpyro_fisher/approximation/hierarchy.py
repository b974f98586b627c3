"""Fitting a hierarchy: its recentred latents, their centring and the other latents, in turn."""

import numpy as np

from numpyro_fisher.approximation.matching import Fit, fit_gaussian
from numpyro_fisher.core.errors import quoted
from numpyro_fisher.core.gaussian import axis_aligned, balanced_noise
from numpyro_fisher.model.target import BATCH_SIZE, Draws, Target
from numpyro_fisher.sampling.climb import climb, starting_sd
from numpyro_fisher.sampling.recentring import members, refit_centring

_MOST_ROUNDS = 6
_MOST_NEWTON_STEPS = 12
_STEP_LENGTHS = np.append(0.0, 1.5 ** np.arange(3 - BATCH_SIZE, 2))
_SETTLED = 0.1  # a change in the log of the latents' sds


def fit_hierarchy(
    target: Target, starts: Draws, rng: np.random.Generator, family: str
) -> Fit | None:
    """Recentre the target and fit it. None, with the target as it was, if that finds no density.

    It starts from complete pooling, which leaves every noise scale too large. A fit comes down
    to the right scale in a few steps, but only crawls up from a neck.
    """
    own, chart = members(target), target.chart
    target.recentre(np.zeros(target.dim), np.zeros(target.dim))
    pooled = target.evaluate(np.where(own, 0.0, starts.position))
    if not pooled.usable.any():
        target.configure(chart)
        return None
    pooled = pooled.take(pooled.usable)
    position, sd = pooled.position[0], np.full(target.dim, 0.1)
    held = own | _sets_a_scale(target, position)
    if not held.all():
        position = climb(target, pooled.take([0]), held).position[0]
    for done in range(_MOST_ROUNDS):
        position = _settle_members(target, position, rng, is_local=not done)
        # At their mode the latents would fit the data too well, so the others climb given draws.
        drawn = target.evaluate(position + own * balanced_noise(rng, BATCH_SIZE, target.dim))
        if own.all() or not drawn.usable.any():
            break
        paths = climb(target, drawn.take(drawn.usable), own)
        moved = np.where(own, 0.0, np.median(paths.position, 0))
        sd = np.median(starting_sd(paths), 0)
        noise = 0.1 + paths.position.std(0)
        position, is_settled = moved, (np.abs(moved - position) < noise).all()
        if is_settled:
            break
    start = axis_aligned(position, np.where(own, 1.0, sd), family)
    fit = refit_in_turn(target, fit_gaussian(target, start, rng), rng)
    if np.isfinite(fit.elbo):
        return fit
    target.configure(chart)
    return None


def scatter(target: Target, starts: Draws, fit: Fit) -> Draws:
    """The starts, with each recentred latent spread as widely as its prior."""
    assert target.chart.centring is not None
    variance = np.nan_to_num(target.probe(fit.gaussian.mean[None]).prior_variance[0])
    ratios = np.sqrt(1 + target.restrict(target.chart.centring.precision) * variance)
    moved = target.evaluate(starts.position * ratios)
    if not moved.usable.any():
        moved = target.evaluate(fit.gaussian.place(fit.noise))
    return moved.usable_batch()


def centring_notes(target: Target) -> list[str]:
    if not target.is_recentred:
        return []
    sites = quoted(target.model.survey.recentred)
    return [f"The fit recentred {sites}, entry by entry. The draws are on the model's own scale."]


def _sets_a_scale(target: Target, position: np.ndarray) -> np.ndarray:
    """The coordinates of the sites on which a recentred latent's scale depends."""
    sites = np.unique(target.owners[~members(target)])[:, None] == target.owners
    variance = target.probe(np.vstack([position, position + 0.01 * sites])).prior_variance
    return sites[(variance[1:] != variance[0]).any(1)].any(0)


def _settle_members(
    target: Target, position: np.ndarray, rng: np.random.Generator, *, is_local: bool
) -> np.ndarray:
    """Newton steps on the recentred latents alone, which end with their centre at zero.

    Unless ``is_local``, they raise the mean density of draws, since a mode misleads where latents
    multiply each other.
    """
    own = members(target)
    lengths = _STEP_LENGTHS if is_local else np.array([0.0, 0.25, 0.5, 1.0])
    gain, steps_left = np.inf, _MOST_NEWTON_STEPS if is_local else 3
    while True:
        noise = own * balanced_noise(rng, BATCH_SIZE, target.dim) * (not is_local)
        change = refit_centring(target, position + noise, rng, keeps_mean=True)
        position, steps_left = np.where(own, 0.0, position), steps_left - 1
        if steps_left < 0 or (gain < 1 + own.sum() / 2 and change.size < 3 * _SETTLED):
            return position
        here = target.evaluate(position + noise)
        direction = own * np.nan_to_num(here.score[here.usable].sum(0) / here.usable.sum())
        line = position + lengths[:, None, None] * direction + noise[:: len(lengths)]
        heights = target.evaluate(line.reshape(BATCH_SIZE, -1)).log_density
        heights = np.nan_to_num(heights.reshape(len(lengths), -1).mean(1), nan=-np.inf)
        gain = heights.max() - heights[0]
        if not gain > 0.1 and change.size < _SETTLED:
            return position
        position = position + lengths[heights.argmax()] * direction


def refit_in_turn(target: Target, fit: Fit, rng: np.random.Generator) -> Fit:
    """Fit the centring to the Gaussian's draws and the Gaussian to that, while the ELBO rises."""
    for _ in range(_MOST_ROUNDS):
        chart, gaussian = target.chart, fit.gaussian
        draws = gaussian.place(balanced_noise(rng, 2 * BATCH_SIZE, target.dim))
        change = refit_centring(target, draws, rng)
        new = fit_gaussian(target, change.carry(gaussian), rng)
        if not new.elbo > fit.elbo - 2 * fit.elbo_error - 0.5:
            target.configure(chart)
            break
        fit = new
        if change.size < _SETTLED:
            break
    return fit
