"""Better draws, for a score that magnifies the errors of those that a fit returned."""

from collections.abc import Collection, Iterator

import numpy as np

from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.sites import DENSE_BY_DEFAULT
from numpyro_fisher.model.starts import find_starts
from numpyro_fisher.model.target import BATCH_SIZE, Target
from numpyro_fisher.model.unknowns import is_per_row
from numpyro_fisher.sampling import chains
from numpyro_fisher.scoring.predictive import Controls, Samples

ROUND = 4000  # draws
_MOST_ROUNDS = 6
_BUDGET = 2_000_000  # evaluations of the model
_MOST_CONTROLLED = 4  # coordinates of a row's latents


def fresh_draws(
    model: Model, draws: Samples, lengths: Collection[int], rng: np.random.Generator
) -> Iterator[tuple[Samples, Controls, bool]]:
    """Rounds of MCMC from the draws, each with its control variates and whether it converged."""
    target = Target(model, model.density_program())
    find_starts(target, rng)  # which repairs masked entries
    positions = target.positions_of(draws)
    metric = Gaussian(positions.mean(0), positions.std(0) + 1e-12)
    if target.dim <= min(DENSE_BY_DEFAULT, len(positions) / 10):
        correlation = np.corrcoef(positions.T).reshape(target.dim, -1) + 1e-9 * np.eye(target.dim)
        metric = Gaussian(metric.mean, metric.factor[:, None] * np.linalg.cholesky(correlation))
    state = target.evaluate(positions[rng.choice(len(positions), BATCH_SIZE)])
    for _ in range(_MOST_ROUNDS):
        budget = _BUDGET - target.evaluations
        run = chains.sample(target, metric, state, rng, num_samples=ROUND, budget=budget)
        scored = target.evaluate(run.draws.position)
        values = target.values(scored.position, scored.watched)
        is_mixed = run.convergence.mixing.r_hat.max() <= chains.MAX_R_HAT
        is_sound = is_mixed and run.convergence.divergent_share <= chains.MAX_DIVERGENT_SHARE
        offsets, scores = (scored.position - metric.mean) / metric.sd, scored.score * metric.sd
        controls = _stein_controls(target, offsets, scores, lengths)
        yield {name: values[name] for name in model.survey.latent}, controls, bool(is_sound)
        if 2 * target.evaluations > _BUDGET:
            return
        state = scored.take(slice(None, None, ROUND // BATCH_SIZE))


def _stein_controls(
    target: Target, offsets: np.ndarray, scores: np.ndarray, lengths: Collection[int]
) -> Controls:
    """By Stein's identity a score has mean 0, and times its own coordinate it has mean -1."""
    survey, found = target.model.survey, {}
    for length in lengths:
        columns = [
            np.moveaxis(np.r_[block.span].reshape(block.shape), block.shape.index(length), 0)
            for name, block in survey.blocks.items()
            if length in block.shape and is_per_row(survey, name) and not block.is_masked
        ]
        if columns:
            own = np.hstack([x.reshape(length, -1) for x in columns])[:, :_MOST_CONTROLLED]
            offset, score = target.embed(offsets)[:, own], target.embed(scores)[:, own]
            products = offset[..., None] * score[..., None, :] + np.eye(own.shape[1])
            found[length] = np.concatenate([score, products.reshape(*score.shape[:2], -1)], -1)
    return found
