"""From the things that users name to each block's estimate of the information in them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpyro.distributions import Distribution

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.options import Key, check_count, generator
from numpyro_fisher.information import regression
from numpyro_fisher.information.cloud import BLOCKS, Cloud
from numpyro_fisher.information.distributions import Law, as_distribution, sigma_points
from numpyro_fisher.model.uncentring import plain_scores
from numpyro_fisher.results.draws import read_sample
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.results.sources import ModelSource
from numpyro_fisher.results.verdict import warn_untrusted
from numpyro_fisher.sampling import importance

Part = int | str | Sequence[int] | Sequence[str]

_MOST_PARETO_K = 0.6
_MOST_ESTIMATED = 500  # coordinates of a marginal whose score is estimated


class Quantity(NamedTuple):
    """``method`` is ``"exact"``, ``"Monte Carlo"``, or ``"estimated"`` if a marginal score was."""

    value: Any
    se: Any
    method: str

    def __float__(self) -> float:
        return float(self.value)


class Measure:
    """Partial informations of a cloud's marginals, by block. Use it inside ``float64()``."""

    def __init__(self, cloud: Cloud) -> None:
        self._cloud, self._method = cloud, "exact" if cloud.is_exact else "Monte Carlo"
        self._known: dict[Any, np.ndarray] = {}

    def parts(self, *names: Part | None) -> list[np.ndarray]:
        """The coordinates of each part; None is all of them."""
        owners, every, found = self._cloud.owners, np.arange(self._cloud.points.shape[1]), []
        labels = every if owners is None else owners
        for name in names:
            chosen = np.atleast_1d(
                labels[np.sort(np.unique(labels, return_index=True)[1])] if name is None else name
            ).tolist()
            if not chosen or not set(chosen) <= set(labels.tolist()):
                known = (
                    f"coordinates 0 to {every[-1]}"
                    if owners is None
                    else f"latent sites {quoted(owners.tolist(), 20)}"
                )
                raise ModelError(f"Cannot find {name!r}: there are the {known}.")
            found.append(np.concatenate([every[labels == label] for label in chosen]))
        if np.bincount(np.concatenate(found)).max() > 1:
            raise ModelError(f"The parts {names} overlap. Name each coordinate or site once.")
        return found

    def partials(self, *groups: np.ndarray) -> np.ndarray:
        """Shaped (blocks, coordinates), in the joint marginal of the groups."""
        cloud, kept = self._cloud, np.concatenate(groups)
        if (key := kept.tobytes()) not in self._known:
            scores = (
                cloud.scores[:, kept]
                if len(kept) == cloud.points.shape[1]
                else cloud.marginal(kept)
            )
            self._known[key] = (
                self._estimated(groups) if scores is None else cloud.products(scores, scores)
            )
        return self._known[key]

    def gains(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Each coordinate's share of the mutual information."""
        return self.partials(x, y) - np.hstack([self.partials(x), self.partials(y)])

    def quantity(self, blocks: np.ndarray) -> Quantity:
        value, count = blocks.mean(0), len(blocks)
        error = blocks.std(0) / np.sqrt(max(count - 1, 1))
        value, error = (x if x.ndim else float(x) for x in (value, error))
        return Quantity(value, error, self._method)

    def _estimated(self, groups: Sequence[np.ndarray]) -> np.ndarray:
        size, count = sum(map(len, groups)), len(self._cloud.points)
        if size > min(_MOST_ESTIMATED, count // 10):
            raise ModelError(
                f"A marginal score in {size:,} coordinates cannot be estimated from {count:,} "
                f"draws. Each needs ten, and the limit is {_MOST_ESTIMATED}. Name smaller sites."
            )
        self._method = "estimated"
        return regression.partial_informations(self._cloud, groups)


def read_cloud(p: Any, rng_key: Key, num_samples: int, *, may_be_exact: bool = True) -> Cloud:
    check_count("num_samples", num_samples, BLOCKS)
    if not isinstance(p, Posterior):
        return _checked(_law(p).cloud(generator(rng_key), num_samples, may_be_exact=may_be_exact))
    warn_untrusted(p.verdict.reasons, depth=5)
    source = _live(p)
    if _is_plain_gaussian(source) and source.gaussian:
        target = source.posterior_target()
        gaussian = target.restrict_gaussian(source.gaussian)
        if may_be_exact and gaussian.is_dense:  # in NumPy, with nothing to compile
            white = gaussian.whiten(gaussian.mean + np.diag(gaussian.sd))
            cloud = sigma_points(gaussian.mean, gaussian.sd, white @ white.T)
            return replace(cloud, owners=target.owners)
        law = Law(as_distribution(gaussian))
        cloud = law.cloud(generator(rng_key), num_samples, may_be_exact=may_be_exact)
        return replace(cloud, owners=target.owners)
    target, draws = read_sample(p, "posterior").located()
    weights = np.ones(len(draws.score))
    scores = draws.score
    if source.gaussian and source.target:
        scores = plain_scores(source.target, source.gaussian, draws.position)
    return _checked(Cloud(draws.position, scores, weights, False, owners=target.owners))


def _checked(cloud: Cloud, scores: np.ndarray | None = None) -> Cloud:
    """Warns if the mean of these squared scores, or of the cloud's own, may not exist."""
    squares = ((cloud.scores if scores is None else scores) ** 2).reshape(len(cloud.points), -1)
    tail = importance.smooth(np.log(cloud.weights * squares.sum(1) + 1e-300))
    is_spread = tail.weights.max() * len(squares) > 20
    if not cloud.is_exact and is_spread and _MOST_PARETO_K < tail.pareto_k < np.inf:
        reason = (
            f"The squared score has a heavy tail (Pareto k {tail.pareto_k:.2f}), so the true value "
            "may be far larger, or infinite, and the standard error does not hold."
        )
        warn_untrusted([reason], depth=6)
    return cloud


def read_pair(p: Any, q: Any, rng_key: Key, num_samples: int) -> tuple[Cloud, np.ndarray]:
    """The cloud of ``p``, and the scores of ``q`` at its points."""
    own, other = (None if isinstance(x, Posterior) else _law(x) for x in (p, q))
    is_gaussian = other.is_gaussian if other else _is_plain_gaussian(_live(q))
    cloud = read_cloud(p, rng_key, num_samples, may_be_exact=is_gaussian)
    dim = other.dim if other else _live(q).posterior_target().dim
    if dim != cloud.points.shape[1] or bool(own and own.is_discrete) != bool(
        other and other.is_discrete
    ):
        raise ModelError(
            f"p has {cloud.points.shape[1]} coordinates and q has {dim}. They need the same "
            "number, and must both be continuous or both be discrete."
        )
    if other is None:
        scores = _posterior_scores(p, q, cloud)
    else:
        scores = other.scores(cloud.points, own)
        is_covered = np.isfinite(other.log_density(cloud.points)).all()
        scores = scores if is_covered else np.full_like(scores, np.nan)
    if not np.isfinite(scores).all():
        raise ModelError("q has no density at some values of p. Give it a support that covers p's.")
    return _checked(cloud, scores), scores


def _posterior_scores(p: Any, q: Posterior, cloud: Cloud) -> np.ndarray:
    """Those of its Gaussian, if that is what its draws come from."""
    source = _live(q)
    target = source.posterior_target()
    if isinstance(p, Posterior):
        own = _live(p).posterior_target()
        if not (
            np.array_equal(own.owners, target.owners)
            and np.array_equal(own.chart.turn, target.chart.turn)
        ):
            raise ModelError(
                f"p and q have other coordinates: {quoted(own.owners.tolist())} against "
                f"{quoted(target.owners.tolist())}. They need the same latent sites in the same "
                "order, and any angles must come from one fit."
            )
    if source.gaussian is None:
        return target.evaluate(cloud.points).score
    return plain_scores(source.target or target, source.gaussian, cloud.points)


def _is_plain_gaussian(source: ModelSource) -> bool:
    """Whether its draws are of a Gaussian that NumPyro has, in NumPyro's coordinates."""
    is_recentred = source.target is not None and source.target.is_recentred
    return source.gaussian is not None and not source.gaussian.is_low_rank and not is_recentred


def _law(p: Any) -> Law:
    if not isinstance(p, Distribution):
        raise TypeError(f"Pass a NumPyro distribution or a Posterior, not {type(p).__name__}.")
    return Law(p)


def _live(posterior: Posterior) -> ModelSource:
    if not isinstance(posterior.source, ModelSource):
        raise ModelError("A loaded posterior has no model, and so no scores. Fit it again.")
    return posterior.source
