"""Draws around a Gaussian that are weighted toward the posterior, and move the Gaussian there."""

import math
from typing import NamedTuple

import numpy as np

from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.core.score_steps import match_scores
from numpyro_fisher.model import faults
from numpyro_fisher.model.target import BATCH_SIZE, Draws, Target
from numpyro_fisher.sampling import importance
from numpyro_fisher.sampling.importance import HeavyTailed, Weights

_PILOT_SIZE = 512
_WALL_SHARE = 0.02


class Pilot(NamedTuple):
    """Heavy-tailed draws around a Gaussian, weighted towards the posterior."""

    gaussian: Gaussian
    noise: np.ndarray
    draws: Draws
    weights: Weights

    @classmethod
    def draw(
        cls, target: Target, gaussian: Gaussian, rng: np.random.Generator, count: int
    ) -> Pilot:
        noise = HeavyTailed(gaussian).noise(rng, count)
        return cls.weigh(gaussian, noise, target.evaluate(gaussian.place(noise)))

    @classmethod
    def weigh(cls, gaussian: Gaussian, noise: np.ndarray, draws: Draws) -> Pilot:
        log_ratios = draws.log_density - HeavyTailed(gaussian).log_density(noise)
        return cls(gaussian, noise, draws, importance.smooth(log_ratios))

    def join(self, other: Pilot) -> Pilot:
        noise = np.concatenate([self.noise, other.noise])
        return self.weigh(self.gaussian, noise, Draws.join(self.draws, other.draws))


def polish(target: Target, gaussian: Gaussian, rng: np.random.Generator) -> Pilot:
    """Match scores under the posterior itself, through importance weights.

    Matching them under the Gaussian finds the mode's curvature, which is too narrow and off
    centre on a skewed posterior. The pilot that is returned has not been fitted to.
    """
    wanted = min(4 * target.dim, 2048) if gaussian.is_dense else 0
    size = BATCH_SIZE * math.ceil(max(_PILOT_SIZE, wanted) / BATCH_SIZE)
    pilot = Pilot.draw(target, gaussian, rng, size)
    beyond = pilot.draws.log_density == -np.inf
    if beyond.mean() > _WALL_SHARE:
        faults.refuse_walls(target, pilot.draws.position[beyond])
    for _ in range(3):
        if pilot.weights.ess < 10 + target.dim / 2:
            break
        gaussian, used = pilot.gaussian, pilot.weights.weights > 0
        scores = gaussian.whiten_scores(pilot.draws.score[used])
        step = 2 * pilot.weights.ess / target.dim
        moved = match_scores(gaussian, pilot.noise[used], scores, step, pilot.weights.weights[used])
        change = np.maximum(
            np.linalg.norm(gaussian.whiten(moved.mean)),
            np.abs(np.log(moved.sd / gaussian.sd)).max(),
        )
        if change < 0.02:
            break
        polished = Pilot.draw(target, moved, rng, size)
        if polished.weights.ess < 0.5 * pilot.weights.ess:
            break
        pilot = polished
        if change < 0.3:
            break
    return pilot
