"""The variational stage: the Gaussian's own draws, and two ways to check them.

Importance weights are the sharper check, but in many dimensions they fail even where every
marginal is right. There the judge is MCMC that starts from the Gaussian.
"""

import math

import numpy as np
from scipy import special

from numpyro_fisher.approximation.fit import Approximation
from numpyro_fisher.approximation.modes import check_line_coverage, mode_reasons
from numpyro_fisher.core.compilation import float64
from numpyro_fisher.core.errors import quoted
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.model.target import Draws, Target
from numpyro_fisher.results.verdict import Verdict
from numpyro_fisher.sampling import importance, tails
from numpyro_fisher.sampling.importance import MOST_PARETO_K, HeavyTailed
from numpyro_fisher.sampling.pilot import Pilot
from numpyro_fisher.sampling.reweighting import marginal_errors
from numpyro_fisher.variational.mcmc_stage import run_chains
from numpyro_fisher.variational.stage import StageResult, compute_misfits, failure_reasons

MAX_ERROR = 0.05  # estimated, in posterior sds; the draws' own noise adds about 0.03
MIN_VARIATIONAL_SHARE = 0.8
_MAX_MISSED_VARIANCE = 0.13  # as a fraction; it is the 7% that an sd may be off by
_TINY_MISFIT = 0.5  # a Fisher divergence; below it, weights vary too little to need many draws
_LEAST_CHECKED = 2000
_CHECKED_IF_COSTLY = 512
_MANY_DIMENSIONS = 50
_HOPELESS_MISFIT = 2.0  # of one coordinate's score, which no Gaussian with right marginals has
_CHAIN_DRAWS, _CHAIN_BUDGET = 4000, 100_000  # from a right Gaussian they take a tenth of it
_ROWS_AT_ONCE = 256
_TERMS = 4  # Hermite polynomials: errors in the mean, the variance, the skew and the kurtosis


def looks_gaussian(target: Target, pilot: Pilot) -> bool:
    """Whether the weights are likely to pass it, judged before its draws are paid for."""
    if pilot.weights.share < 0.4:
        return False
    log_q, is_small = pilot.gaussian.log_density(pilot.noise), target.dim <= _MANY_DIMENSIONS
    if not is_small and importance.smooth(pilot.draws.log_density - log_q).share < 0.5:
        return False
    own = importance.smooth(log_q - HeavyTailed(pilot.gaussian).log_density(pilot.noise))
    errors = marginal_errors([pilot.draws.watched], pilot.weights.weights, own.weights)
    # The mean of a few groups has tails that the pilot seldom sees, and refining it is cheap.
    return bool(errors.max() < (0.5 if is_small and target.is_recentred else 1.2) * MAX_ERROR)


def sample_gaussian(
    target: Target,
    approximation: Approximation,
    rng: np.random.Generator,
    num_samples: int,
    budget: int,
) -> StageResult:
    """The Gaussian's own draws. MCMC may spend ``budget`` evaluations on checking them."""
    pilot, modes, *_ = approximation
    gaussian = pilot.gaussian
    checked = max(num_samples, _LEAST_CHECKED)
    positions, log_q, log_t = _draw(gaussian, rng, checked)
    if target.is_costly and pilot.weights.share > 0.7 and modes[0].misfit < _TINY_MISFIT:
        checked = _CHECKED_IF_COSTLY
    draws = target.evaluate(positions[:checked], keep_scores=False)
    reasons = mode_reasons(target, modes) + failure_reasons(target, draws)
    reasons += _check_tails(target, approximation, positions)
    checks, errors, failure = _check_by_weights(pilot, draws, log_q[:checked], log_t[:checked])
    owners, misfits = target.watched_owners, compute_misfits(pilot) if failure else np.zeros(1)
    may_be_right = target.dim > _MANY_DIMENSIONS and misfits.max() < _HOPELESS_MISFIT
    if failure and may_be_right and budget and not reasons:
        checks, errors, reasons = _check_by_chains(target, approximation, draws, rng, budget)
        owners = np.concatenate([target.owners, owners])
    elif failure:
        worst = np.argsort(-misfits)[: (misfits >= 0.7 * misfits.max()).sum()]
        sites = quoted(target.owners[worst].tolist(), limit=3)
        reasons.append(
            f"The posterior is not Gaussian, above all in {sites}: {failure} Use refine=True."
        )
    if len(errors):
        checks["estimated_error"] = float(errors.max())
    if (errors > MAX_ERROR).any():
        sites = quoted(owners[np.argsort(-errors)[: (errors > MAX_ERROR).sum()]].tolist())
        reasons.append(
            f"The Gaussian misses the posterior of {sites} by about {errors.max():.2f} sd "
            f"(at most {MAX_ERROR}). Use refine=True."
        )
    log_p, unchecked = draws.log_density[:num_samples], positions[checked:num_samples]

    def stats() -> dict[str, np.ndarray]:
        with float64(), np.errstate(all="ignore"):
            rest = target.evaluate(unchecked).log_density if len(unchecked) else log_p[:0]
        return {"lp": np.append(log_p, rest), "log_q": log_q[:num_samples]}

    watched = np.empty((0, 0)) if len(unchecked) else draws.watched[:num_samples]
    samples = target.values(positions[:num_samples], watched)
    verdict = Verdict("variational", tuple(reasons), checks)
    return StageResult(samples, stats if len(unchecked) else stats(), verdict)


def _check_tails(target: Target, approximation: Approximation, positions: np.ndarray) -> list[str]:
    """Failure messages for what the line scans show beyond the Gaussian's range."""
    failure_messages = check_line_coverage(target, approximation, positions, len(positions))
    missed = []
    for line in approximation.search.lines:
        masses, values = line.compute_masses(), positions[:, line.coordinate]
        variances = masses * (line.values - masses @ line.values) ** 2
        is_beyond = (line.values < values.min()) | (line.values > values.max())
        if variances @ is_beyond > _MAX_MISSED_VARIANCE * variances.sum():
            missed.append(line.coordinate)
    if missed and len(approximation.modes) == 1:
        sites = quoted(target.owners[missed].tolist())
        return [f"The Gaussian misses a distant tail of {sites}. Use refine=True."]
    return failure_messages


def _draw(gaussian: Gaussian, rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
    """Positions, with their log density under the Gaussian and under its Student t."""
    positions, logs = np.empty((count, len(gaussian.mean))), np.empty((2, count))
    size = max(_ROWS_AT_ONCE * 1000 // len(gaussian.mean), 1)
    for rows in (slice(start, start + size) for start in range(0, count, size)):
        noise = rng.standard_normal((len(positions[rows]), len(gaussian.mean)))
        if count <= size:  # all at once, so that each coordinate's tails can be balanced
            noise = np.vstack([noise, rng.standard_normal(noise.shape)])
            noise = noise[
                tails.thin_pairs(gaussian.stretch(noise), *np.arange(2 * count).reshape(2, -1))
            ]
        positions[rows] = gaussian.place(noise)
        logs[:, rows] = gaussian.log_density(noise), HeavyTailed(gaussian).log_density(noise)
    return positions, *logs


def _check_by_weights(
    pilot: Pilot, draws: Draws, log_q: np.ndarray, log_t: np.ndarray
) -> tuple[dict[str, float], np.ndarray, str]:
    """The figures, and either how far the weights move each watched value or why they fail."""
    own, count = importance.smooth(draws.log_density - log_q), len(log_q)
    # Pooled with the pilot's draws, the check also sees tails that the Gaussian never visits.
    log_q = np.append(log_q, pilot.gaussian.log_density(pilot.noise))
    log_t = np.append(log_t, HeavyTailed(pilot.gaussian).log_density(pilot.noise))
    log_mixture = np.logaddexp(log_q + math.log(count), log_t + math.log(len(pilot.noise)))
    weights = importance.smooth(np.append(draws.log_density, pilot.draws.log_density) - log_mixture)
    checks = {"importance_ess": own.ess, "pareto_k": weights.pareto_k}
    share = min(own.share, weights.share)
    if share < MIN_VARIATIONAL_SHARE or not weights.pareto_k <= MOST_PARETO_K:
        failure = (
            f"the importance weights keep {share:.0%} of the draws (at least "
            f"{MIN_VARIATIONAL_SHARE:.0%} is needed), with Pareto k {weights.pareto_k:.2f} (at "
            f"most {MOST_PARETO_K})."
        )
        return checks, np.zeros(0), failure
    pooled, own_weights = [draws.watched, pilot.draws.watched], special.softmax(log_q - log_mixture)
    return checks, marginal_errors(pooled, weights.weights, own_weights), ""


def _check_by_chains(
    target: Target, approximation: Approximation, own: Draws, rng: np.random.Generator, budget: int
) -> tuple[dict[str, float], np.ndarray, list[str]]:
    """The figures, the error of each coordinate and then of each watched value, and any doubts."""
    spent = min(budget, _CHAIN_BUDGET)
    run, verdict = run_chains(target, approximation, rng, _CHAIN_DRAWS, spent, may_recentre=False)
    if not verdict.trusted:
        slowest = str(run.convergence.owners[run.convergence.mixing.bulk_ess.argmin()])
        reason = (
            f"Chains from the Gaussian did not converge in {spent:,} evaluations, above all in "
            f"{slowest!r}, so nothing shows that it is right. "
            + ("Raise max_gradients." if budget < _CHAIN_BUDGET else "Use refine=True.")
        )
        return dict(verdict.checks), np.zeros(0), [reason]
    gaussian = approximation.pilot.gaussian
    moments, watched = np.zeros((_TERMS, target.dim)), np.empty((_CHAIN_DRAWS, len(own.watched.T)))
    for start in range(0, _CHAIN_DRAWS, _ROWS_AT_ONCE):
        draws = target.evaluate(run.draws.position[start : start + _ROWS_AT_ONCE])
        moments += _hermite_sums(gaussian, draws) / _CHAIN_DRAWS
        watched[start : start + _ROWS_AT_ONCE] = draws.watched
    # A function of many coordinates can be wrong where each is right. Only its draws show that,
    # so what they may owe to chance is taken off.
    noise = math.sqrt(1 / len(own.watched) + 1 / np.median(run.convergence.mixing.bulk_ess))
    distances, owners = _distances(own.watched, watched), target.watched_owners
    for site in np.unique(owners):
        distances[owners == site] -= noise * math.sqrt(2 * math.log(2 * (owners == site).sum()))
    return dict(verdict.checks), np.append(_hermite_distances(moments), distances), []


def _hermite_sums(gaussian: Gaussian, draws: Draws) -> np.ndarray:
    """Sums that estimate the posterior mean of He_1, He_2, ... of each standardised coordinate.

    By Stein's identity that of He_(k+1) equals that of He_k times the gap between the scores. The
    gap is small near a Gaussian, and so is the noise, which would otherwise hide an error of 0.05.
    """
    gaps = gaussian.whiten_scores(draws.score) + gaussian.whiten(draws.position)
    gaps, z = gaussian.stretch(gaps) / gaussian.sd, (draws.position - gaussian.mean) / gaussian.sd
    return np.stack([(gaps * special.eval_hermitenorm(k, z)).sum(0) for k in range(_TERMS)])


def _hermite_distances(moments: np.ndarray) -> np.ndarray:
    """The Wasserstein-1 distance from a standard normal, by the Gram-Charlier series."""
    nodes, weights = special.roots_hermitenorm(40)
    terms = [special.eval_hermitenorm(k, nodes) / math.factorial(k + 1) for k in range(_TERMS)]
    return np.abs(moments.T @ terms) @ weights / weights.sum()


def _distances(own: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Between each column's percentiles, in the reference's sds; zero for a constant."""
    levels, distances = np.arange(1, 100) / 100, []
    for start in range(0, own.shape[1], _ROWS_AT_ONCE):
        a, b = (np.sort(x[:, start : start + _ROWS_AT_ONCE].T) for x in (own, reference))
        gaps = a[:, (levels * a.shape[1]).astype(int)] - b[:, (levels * b.shape[1]).astype(int)]
        sd = b.std(1)
        distances.append(np.where(sd > 1e-13 * np.abs(b[:, 0]), np.abs(gaps).mean(1) / sd, 0.0))
    return np.concatenate(distances)
