"""Choosing each latent's centring from the scores at and around some points."""

from typing import NamedTuple

import numpy as np

from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.model.target import Target

_LOCAL = 1e-3  # sds
_CONVEX = -0.6  # a correlation between the steps and the fall in the score


class Change(NamedTuple):
    """About where old coordinates lie in the new ones."""

    shift: np.ndarray
    ratio: np.ndarray
    size: float  # the typical change in the log of a latent's sd

    def move(self, positions: np.ndarray) -> np.ndarray:
        return self.shift + self.ratio * positions

    def carry(self, gaussian: Gaussian) -> Gaussian:
        factor = (self.ratio * gaussian.factor.T).T
        return gaussian._replace(mean=self.move(gaussian.mean), factor=factor)


def members(target: Target) -> np.ndarray:
    """Which coordinates can be recentred."""
    return target.restrict(target.model.survey.per_coordinate("is_recentred"))


def refit_centring(
    target: Target, positions: np.ndarray, rng: np.random.Generator, *, keeps_mean: bool = False
) -> Change:
    """Match each latent's Gaussian factor to the rest of the model, over some draws.

    Its precision is the sd of that score over the sd of the value, weighted as the Fisher
    divergence is in the new coordinates. Both come from pairs that differ in the recentred
    latents alone, or a latent's ties to the others would pass for a wider spread of its own.

    Where the draws do not differ, the pairs lie close to them. ``keeps_mean`` puts the draws'
    mean at zero, instead of the mean that the scores point to.
    """
    own, old, mean = members(target), target.chart.centring, positions.mean(0)
    assert old is not None
    reach = np.where(np.ptp(positions, axis=0) > 0, 0.7, _LOCAL) * own
    steps = reach * (2 * rng.integers(2, size=positions.shape) - 1)
    centres = positions - 0.3 * own * (positions - mean)  # so that pairs spread as the draws do
    usable, *probed = target.probe(np.concatenate([centres + steps, centres - steps]))
    usable = usable.reshape(2, -1).all(0)
    if not usable.any():
        return Change(np.zeros(target.dim), np.ones(target.dim), 0.0)
    score, value, prior_pull, variance = (x.reshape(2, *steps.shape)[:, usable] for x in probed)
    variance, old_precision = variance.mean(0), target.restrict(old.precision)
    weights = variance / (1 + old_precision * variance)

    def average(x: np.ndarray) -> np.ndarray:
        return np.nan_to_num((weights * x).sum(0) / weights.sum(0))

    rest = score + prior_pull
    fall, run = rest[1] - rest[0], value[0] - value[1]
    squared_fall, squared_run = average(fall**2), average(run**2)
    is_concave = average(fall * run) > _CONVEX * np.sqrt(squared_fall * squared_run)
    precision = np.where(is_concave & (squared_run > 0), np.sqrt(squared_fall / squared_run), 0.0)
    slope = (prior_pull + precision * value).mean(0)
    pull = average(slope if keeps_mean else is_concave * (slope + score.mean(0)))
    target.recentre(precision, pull)

    sd = np.sqrt(variance / (1 + precision * variance))
    ratio = np.where(own & (sd > 0).all(0), np.sqrt(weights / sd**2).mean(0), 1.0)
    size = float(np.sqrt(np.mean(np.log(ratio[own]) ** 2)))
    is_joint = target.restrict(target.model.survey.per_coordinate("is_joint"))
    ratio, centre = np.where(is_joint, 1.0, ratio), ~is_joint * (sd * (slope - pull)).mean(0)
    return Change(own * (centre - ratio * centres[usable].mean(0)), ratio, size)
