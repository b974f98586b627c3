"""The importance stage: draws from a mixture of Student t's, resampled by smoothed weights."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numpyro_fisher.approximation.fit import Approximation
from numpyro_fisher.approximation.modes import check_line_coverage, covering_mixture
from numpyro_fisher.model.target import BATCH_SIZE, Draws, Target
from numpyro_fisher.results.verdict import Verdict
from numpyro_fisher.sampling import chains, importance, tails
from numpyro_fisher.sampling.importance import MOST_PARETO_K, Mixture, Weights
from numpyro_fisher.variational.stage import StageResult, check_sds, describe_modes, failure_reasons

_MIN_DRAWS_FOR_K = 2000
_MAX_DIM = 50  # past it, MCMC is about as cheap and far surer to pass
_MAX_DIM_WITH_MODES = 1000  # also on large data, where MCMC costs more
_MAX_STANDARD_ERROR = 0.035  # of a variance; it is underestimated where the proposal misses a tail
_MAX_FINAL_PARETO_K = 0.5
_MAX_WEIGHT = 1e-3

# Given the weights, the watched values and the ESS required: how many times more proposals are
# needed in all. At most 1 accepts them, and infinity rejects the proposal.
type LengthRule = Callable[[Weights, np.ndarray, float], float]


def reweight_modes(
    target: Target, approximation: Approximation, rng: np.random.Generator, num_samples: int
) -> StageResult | None:
    """Draws by way of a Student t around each mode, or None if the weights fail their checks."""
    pilot, modes, *_ = approximation
    if target.dim > (_MAX_DIM_WITH_MODES if len(modes) > 1 or target.has_large_data else _MAX_DIM):
        return None
    proposal, draws = Mixture([pilot.gaussian], np.ones(1)), pilot.draws
    if len(modes) > 1:
        if (covering := covering_mixture(target, modes, rng)) is None:
            return None
        proposal, draws = covering, target.evaluate(covering.draw(rng, _MIN_DRAWS_FOR_K))
    weighted = _extend_draws(target, proposal, draws, rng, num_samples, _compute_length_for_modes)
    if weighted is None or failure_reasons(target, weighted.draws):
        return None
    return _resample(target, approximation, weighted, rng, num_samples)


def reweight_adapted_mixture(
    target: Target,
    approximation: Approximation,
    proposal: Mixture,
    rng: np.random.Generator,
    num_samples: int,
) -> StageResult | None:
    """The same for a proposal that covers the tails and has a component as wide as the prior."""
    # Its own draws may meet NaN where the posterior has no mass.
    if failure_reasons(target, approximation.pilot.draws):
        return None
    draws = target.evaluate(proposal.draw(rng, _MIN_DRAWS_FOR_K))
    weighted = _extend_draws(target, proposal, draws, rng, num_samples, _compute_length_if_adapted)
    return weighted and _resample(target, approximation, weighted, rng, num_samples)


class _WeightedDraws(NamedTuple):
    draws: Draws
    log_proposal: np.ndarray
    weights: Weights


def _compute_length_for_modes(weights: Weights, values: np.ndarray, min_ess: float) -> float:
    count = len(weights.weights)
    if weights.share < 0.25 or (count >= _MIN_DRAWS_FOR_K and weights.pareto_k > MOST_PARETO_K):
        return math.inf
    if weights.ess < min_ess:
        return min_ess / weights.ess
    ratio = _compute_length_for_tails(weights, values)
    has_failed = weights.pareto_k > _MAX_FINAL_PARETO_K or max(ratio, 1) * count > 5 * min_ess
    return math.inf if has_failed else ratio


def _compute_length_if_adapted(weights: Weights, values: np.ndarray, min_ess: float) -> float:
    """These weights are bounded but uneven, which a Pareto fit mistakes for a heavy tail.

    So a large k is answered with more draws, until no single weight matters.
    """
    count, ratio = len(weights.weights), min_ess / weights.ess
    if weights.pareto_k > MOST_PARETO_K:
        ratio = max(ratio, weights.weights.max() / _MAX_WEIGHT)
    if ratio > 1:
        return math.inf if weights.share < 0.08 or count > 20 * min_ess else ratio
    ratio = 2 * _compute_length_for_tails(weights, values)  # its largest weights are rare
    # A variance that so many draws of an efficient proposal do not determine is infinite.
    if count > 10 * min_ess and (weights.share > 0.3 or ratio < 4):
        return 1.0
    return math.inf if ratio > 1 and count > 30 * min_ess else min(ratio, 2.0)


def _compute_length_for_tails(weights: Weights, values: np.ndarray) -> float:
    rows = importance.resample(0.5, weights.weights, _MIN_DRAWS_FOR_K)
    features = tails.compute_features(values, weights.weights, rows)
    return (tails.estimate_standard_error(features, weights.weights) / _MAX_STANDARD_ERROR) ** 2


def _extend_draws(
    target: Target,
    proposal: Mixture,
    draws: Draws,
    rng: np.random.Generator,
    num_samples: int,
    compute_length: LengthRule,
) -> _WeightedDraws | None:
    min_ess = max(0.75 * num_samples, 1.5 * chains.needed_ess(target.dim))
    draws = draws._replace(score=draws.score[:, :0])
    log_proposal = proposal.log_density(draws.position)
    while (weights := importance.smooth(draws.log_density - log_proposal)).ess:
        ratio = compute_length(weights, draws.watched, min_ess)
        if ratio <= 1:
            return _WeightedDraws(draws, log_proposal, weights)
        if not ratio < math.inf:
            break
        count = np.clip(1.05 * ratio - 1, 0.05, 3) * len(log_proposal)
        positions = proposal.draw(rng, BATCH_SIZE * math.ceil(count / BATCH_SIZE))
        draws = Draws.join(draws, target.evaluate(positions, keep_scores=False))
        log_proposal = np.append(log_proposal, proposal.log_density(positions))
    return None


def _resample(
    target: Target,
    approximation: Approximation,
    weighted: _WeightedDraws,
    rng: np.random.Generator,
    num_samples: int,
) -> StageResult | None:
    draws, log_proposal, (weights, pareto_k, ess) = weighted
    if check_line_coverage(target, approximation, draws.position[draws.usable], ess):
        return None
    rows = tails.draw_balanced(
        lambda: importance.resample(rng.random(), weights, num_samples), draws.watched, weights
    )
    rows = rng.permutation(rows)
    stats = {"lp": draws.log_density[rows], "log_q": log_proposal[rows]}
    checks = {"importance_ess": ess, "pareto_k": pareto_k}
    samples = target.values(draws.position[rows], draws.watched[rows])
    sample = tails.WeightedRows(draws.watched, weights, rows)
    reasons = check_sds(target, approximation, sample, target.watched_owners)
    verdict = Verdict("importance", reasons, checks, describe_modes(approximation))
    return StageResult(samples, stats, verdict)
