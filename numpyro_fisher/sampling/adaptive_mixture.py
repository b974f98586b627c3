"""Fitting a mixture of Student t's to a density of a few dimensions, as a global proposal.

This is incremental mixture importance sampling (Raftery and Bao, Biometrics 2010): each round adds
components where the mixture is too thin, and weighs all draws so far against all components.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.sampling.importance import HeavyTailed, Mixture
from numpyro_fisher.sampling.tails import compute_squared_z_scores
from numpyro_fisher.search.curvature import fit_local_gaussians
from numpyro_fisher.search.space import Evaluate

_MIN_ROUNDS, _MAX_ROUNDS = 2, 14
_DRAWS_PER_COMPONENT = 96
_COMPONENTS_PER_ROUND = 4  # of each kind: at points of high weight, and refitted
_TARGET_EFFICIENCY = 0.55
_MIN_POOL_ESS = 300
_DEFENSIVE_FRACTION = 0.04  # of the final mixture, for the widest components
_MAX_SQUARED_DEVIATION = 1e6  # it stops the search for a variance that is infinite

# Maps points to their log densities, and to the constrained values whose sds must be right.
type Monitor = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class _Pool(NamedTuple):
    components: list[Gaussian]
    counts: np.ndarray  # (components,): the draws from each
    points: np.ndarray  # (draws, dim)
    log_density: np.ndarray  # (draws,)
    values: np.ndarray  # (draws, columns)
    log_proposals: np.ndarray  # (components, draws)


def fit_mixture(
    monitor: Monitor,
    evaluate: Evaluate,
    initial: list[Gaussian],
    defensive: list[Gaussian],
    rng: np.random.Generator,
) -> Mixture:
    """A mixture close to the density, with extra mass in the tails that set each sd.

    It starts from ``initial``, whose first is the heaviest mode, and from the wide ``defensive``.
    """
    centre, sd = initial[0].mean, initial[0].sd
    counts = [4 * _DRAWS_PER_COMPONENT] * (len(defensive) + 1)
    counts += [_DRAWS_PER_COMPONENT] * (len(initial) - 1)
    pool = _extend_pool(None, monitor, [*defensive, *initial], counts, rng)
    for round_index in range(1, _MAX_ROUNDS + 1):
        log_target = _tilt_toward_tails(pool)
        weights = _compute_weights(pool, log_target)
        fractions, responsibilities = _fit_fractions(pool, weights)
        log_ratios = log_target - _mix(pool.log_proposals, fractions)
        log_evidence = special.logsumexp(log_target - _mix(pool.log_proposals, pool.counts))
        # Each draw's contribution to the second moment of the weights under the new mixture.
        moments = np.where(weights > 0, weights * np.exp(log_ratios - log_evidence), 0.0)
        is_accurate = (
            1 / moments.sum() > _TARGET_EFFICIENCY and weights @ weights < 1 / _MIN_POOL_ESS
        )
        if round_index == _MAX_ROUNDS or (is_accurate and round_index >= _MIN_ROUNDS):
            break
        points = pool.points[np.argsort(-moments)[: 4 * _COMPONENTS_PER_ROUND]]
        max_sds = np.maximum(defensive[0].sd, np.abs(points - centre))
        added = _select_distinct(fit_local_gaussians(evaluate, points, sd, max_sds))
        for index in np.argsort(-(responsibilities @ moments))[:_COMPONENTS_PER_ROUND]:
            added += _refit_component(pool, index, responsibilities[index] * weights)
        pool = _extend_pool(pool, monitor, added, [_DRAWS_PER_COMPONENT] * len(added), rng)
    fractions[: len(defensive)] += _DEFENSIVE_FRACTION / len(defensive)
    (kept,) = np.nonzero(fractions > 2e-4)
    return Mixture([pool.components[i] for i in kept], fractions[kept] / fractions[kept].sum())


def _extend_pool(
    pool: _Pool | None,
    monitor: Monitor,
    added: list[Gaussian],
    counts: list[int],
    rng: np.random.Generator,
) -> _Pool:
    points = Mixture(added, np.array(counts) / sum(counts)).draw(rng, sum(counts))
    new = _Pool(added, np.array(counts), points, *monitor(points), _evaluate_all(added, points))
    if pool is None:
        return new
    log_proposals = [
        [pool.log_proposals, _evaluate_all(pool.components, points)],
        [_evaluate_all(added, pool.points), new.log_proposals],
    ]
    arrays = (np.concatenate(pair) for pair in zip(pool[1:5], new[1:5], strict=True))
    return _Pool(pool.components + added, *arrays, np.block(log_proposals))  # type: ignore[call-arg]


def _evaluate_all(components: list[Gaussian], points: np.ndarray) -> np.ndarray:
    return np.array([HeavyTailed(x).log_density(x.whiten(points)) for x in components])


def _mix(log_proposals: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    largest = log_proposals.max(0)
    return largest + np.log(fractions @ np.exp(log_proposals - largest))


def _compute_weights(pool: _Pool, log_target: np.ndarray) -> np.ndarray:
    return special.softmax(log_target - _mix(pool.log_proposals, pool.counts))


def _tilt_toward_tails(pool: _Pool) -> np.ndarray:
    """The log of the density times 1 + z^2 / 2, for the column with the largest z score."""
    weights = _compute_weights(pool, pool.log_density)
    deviations = compute_squared_z_scores(pool.values, weights).max(1, initial=0.0)
    return pool.log_density + np.log1p(np.minimum(deviations, _MAX_SQUARED_DEVIATION) / 2)


def _fit_fractions(pool: _Pool, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """EM for the mixture's fractions, and each component's responsibility for each draw."""
    densities = np.exp(pool.log_proposals - pool.log_proposals.max(0))
    fractions = np.full(len(densities), 1 / len(densities))
    for _ in range(15):
        fractions = fractions * (densities @ (weights / (fractions @ densities))) + 1e-12
    return fractions, fractions[:, None] * densities / (fractions @ densities)


def _select_distinct(candidates: list[Gaussian]) -> list[Gaussian]:
    selected: list[Gaussian] = []
    for candidate in candidates:
        if all(np.linalg.norm(x.whiten(candidate.mean)) > 1.5 for x in selected):
            selected.append(candidate)
    return selected[:_COMPONENTS_PER_ROUND]


def _refit_component(pool: _Pool, index: int, weights: np.ndarray) -> list[Gaussian]:
    """An EM step for one Student t, shrunk toward its current shape where draws are few."""
    component, weights = pool.components[index], weights / weights.sum()
    if not np.isfinite(weights).all():
        return []
    dim, df, ess = len(component.mean), HeavyTailed(component).df, 1 / (weights @ weights)
    noise = component.whiten(pool.points)
    precisions = weights * (df + dim) / (df + np.vecdot(noise, noise))
    mean = precisions @ noise / precisions.sum()
    scatter = (noise - mean).T * precisions @ (noise - mean) / precisions.sum()
    covariance = (ess * scatter + dim * np.eye(dim) * np.trace(scatter) / dim) / (ess + dim)
    return [component.then(Gaussian(mean, np.linalg.cholesky(covariance + 1e-3 * np.eye(dim))))]
