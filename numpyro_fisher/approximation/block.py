"""The block of coordinates that holds a posterior's other modes and distant tails."""

from functools import partial
from typing import NamedTuple

import numpy as np

from numpyro_fisher.approximation.fit import Approximation
from numpyro_fisher.approximation.other_modes import measure_curvature_changes
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.model.target import BATCH_SIZE, Target
from numpyro_fisher.sampling.adaptive_mixture import fit_mixture
from numpyro_fisher.sampling.importance import Mixture
from numpyro_fisher.search.curvature import fit_local_gaussians

MAX_BLOCK_SIZE = 10
_MIN_COUPLING = 0.3  # change in a whitened score that brings a coordinate into the block
_MAX_INTERACTION = 1.5  # nats; past it, one proposal does not suit all values of the others
_PROBE_OFFSETS = np.array([[-2.0], [2.0]])  # sds
_MAX_PROBES = 6
_MAX_COLUMNS = 32


class BlockProposal(NamedTuple):
    block: np.ndarray  # coordinate indices
    mixture: Mixture  # over those
    columns: np.ndarray  # of the watched values that depend on them


def list_distant_points(approximation: Approximation) -> np.ndarray:
    """The other modes and maxima, and the points in distant tails."""
    search, means = approximation.search, [mode.gaussian.mean for mode in approximation.modes]
    return np.vstack([np.array(means)[1:], search.maxima, search.tail_points])


def find_distant_coordinates(
    target: Target, approximation: Approximation, rng: np.random.Generator
) -> np.ndarray:
    """Those in which a distant point differs from the fit, by its value or by its curvature."""
    fit, points = approximation.modes[0].gaussian, list_distant_points(approximation)
    changes = measure_curvature_changes(target, fit, points[:_MAX_PROBES], rng)
    return np.flatnonzero((np.abs(points - fit.mean) > 1.5 * fit.sd).any(0) | (changes > 2).any(0))


def select_block(
    target: Target, approximation: Approximation, seeds: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """``seeds`` and the coordinates that interact with them, or none if those are too many."""
    if target.dim <= MAX_BLOCK_SIZE:
        return np.arange(target.dim)
    fit, block = approximation.modes[0].gaussian, seeds
    distant_points = list_distant_points(approximation)
    distant_points = distant_points[rng.permutation(len(distant_points))[:_MAX_PROBES]]
    draws = fit.place(rng.standard_normal((BATCH_SIZE, target.dim)))
    while 0 < len(block) <= MAX_BLOCK_SIZE:
        probes = np.vstack([fit.mean, fit.mean + _PROBE_OFFSETS * fit.sd, distant_points])
        points = np.tile(draws, (len(probes), 1, 1))
        points[..., block] = probes[:, None, block]
        heights, scores = target.compute_value_and_grad(points.reshape(-1, target.dim))
        heights, scores = heights.reshape(points.shape[:2]), scores.reshape(points.shape)
        coupling = np.median(np.nan_to_num(np.abs(scores[1:] - scores[0])), 1).max(0) * fit.sd
        coupling[block] = 0.0
        (coupled,) = np.nonzero(coupling > max(_MIN_COUPLING, 3 * np.median(coupling)))
        if not len(coupled) or len(block) == MAX_BLOCK_SIZE:
            interaction = np.nan_to_num(heights[1:] - heights[0], posinf=0, neginf=0).std(1).max()
            return np.sort(block) if interaction < _MAX_INTERACTION else block[:0]
        block = np.append(block, coupled[np.argsort(-coupling[coupled])])[:MAX_BLOCK_SIZE]
    return block[:0]


def fit_block_proposal(
    target: Target, approximation: Approximation, block: np.ndarray, rng: np.random.Generator
) -> BlockProposal:
    """A proposal for the block's distribution, with the other coordinates at their means."""
    fit, space = approximation.pilot.gaussian, target.get_search_space()
    centre, sd = fit.mean[block], fit.sd[block]

    def embed(values: np.ndarray) -> np.ndarray:
        points = np.tile(fit.mean, (len(values), 1))
        points[:, block] = values
        return points

    watched = target.evaluate(embed(rng.normal(centre, sd, (BATCH_SIZE, len(block))))).watched
    columns = np.flatnonzero((watched != watched[0]).any(0))[:_MAX_COLUMNS]

    def monitor(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        draws = target.evaluate(embed(values), keep_scores=False)
        return np.where(draws.usable, draws.log_density, -np.inf), draws.watched[:, columns]

    evaluate = partial(target.compute_conditional, fit.mean, block)
    prior_sd = np.maximum(space.scale[block], sd)
    defensive = [
        Gaussian(space.location[block], np.diag(prior_sd)),
        Gaussian(centre, 4 * _marginalize(fit, block).factor),
    ]
    initial = [
        _marginalize(x, block) for x in (fit, *(x.gaussian for x in approximation.modes[1:]))
    ]
    points = np.vstack([list_distant_points(approximation), _combine_points(approximation, rng)])
    if len(points):
        max_sds = np.maximum(prior_sd, np.abs(points[:, block] - centre))
        initial += fit_local_gaussians(evaluate, points[:, block], sd, max_sds)
    return BlockProposal(block, fit_mixture(monitor, evaluate, initial, defensive, rng), columns)


def _marginalize(gaussian: Gaussian, block: np.ndarray) -> Gaussian:
    selector = np.zeros((len(block), len(gaussian.mean)))
    selector[np.arange(len(block)), block] = 1.0
    return Gaussian(gaussian.mean[block], np.linalg.qr(gaussian.whiten_scores(selector).T, "r").T)


def _combine_points(approximation: Approximation, rng: np.random.Generator) -> np.ndarray:
    """Points that combine the modes of several coordinates, which no single line passes through."""
    fit, points = approximation.modes[0].gaussian, list_distant_points(approximation)
    is_moved = np.abs(points - fit.mean) > 2 * fit.sd
    if len(np.unique(is_moved, axis=0)) < 2:
        return points[:0]
    combined = np.tile(fit.mean, (16, 1))
    for rows in rng.integers(len(points), size=(3, len(combined))):
        combined = np.where(is_moved[rows], points[rows], combined)
    return np.unique(combined, axis=0)
