"""The points and scores of a NumPyro distribution, whose whole value is one random vector."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import biject_to, constraints
from scipy import special

from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.information.cloud import Cloud
from numpyro_fisher.model import replay

_GAUSSIAN = (dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal)
_MOST_STATES = 2**16
_MOST_NUMBERS = 100_000_000
_STRETCH = 3.0


def _log_density(fn: dist.Distribution, point: jax.Array) -> jax.Array:
    value = point.reshape(fn.shape())
    return fn.log_prob(value.astype(int) if fn.support.is_discrete else value).sum()


# The distribution is an argument, so that other values of its parameters compile nothing.
_log_densities = jax.jit(jax.vmap(_log_density, (None, 0)))
_scores = jax.jit(jax.vmap(jax.grad(_log_density, 1), (None, 0)))
_sample = jax.jit(lambda fn, key, count: fn.sample(key, (count,)), static_argnums=2)


@jax.jit
def _at_neighbours(fn: dist.Distribution, points: jax.Array, moved: jax.Array) -> jax.Array:
    def of_entry(marks: jax.Array) -> jax.Array:
        return jax.vmap(lambda x: _log_densities(fn, jnp.where(marks, x, points)), 2)(moved)

    return jax.lax.map(of_entry, jnp.eye(points.shape[1], dtype=bool))


def as_distribution(gaussian: Gaussian) -> dist.Distribution:
    if not gaussian.is_dense:
        return dist.Normal(gaussian.mean, gaussian.factor)
    return dist.MultivariateNormal(gaussian.mean, scale_tril=gaussian.lower_factor)


def sigma_points(mean: np.ndarray, sd: np.ndarray, precision: np.ndarray) -> Cloud:
    """Exact for any quadratic of a Gaussian, whose precision is given in units of its sds."""
    correlation = np.linalg.inv((precision + precision.T) / 2)
    arms = np.sqrt(len(mean)) * np.linalg.cholesky(correlation).T
    white = np.vstack([arms, -arms])

    def marginal(kept: np.ndarray) -> np.ndarray:
        return -np.linalg.solve(correlation[np.ix_(kept, kept)], white[:, kept].T).T / sd[kept]

    return Cloud(mean + white * sd, -white @ precision / sd, np.ones(len(white)), True, marginal)


class Law:
    """Use it inside ``float64()``."""

    def __init__(self, distribution: Any) -> None:
        def widened(x: Any) -> Any:
            is_float = isinstance(x, jax.Array | np.ndarray) and x.dtype.kind == "f"
            return jnp.asarray(np.array(x, float)) if is_float else x

        self.fn = jax.tree.map(widened, distribution)
        self.base, self.support = replay.innermost(self.fn), replay.base_support(self.fn)
        self.shape, self.name = self.fn.shape(), type(replay.innermost(self.fn)).__name__
        self.dim, self.is_gaussian = math.prod(self.shape), isinstance(self.base, _GAUSSIAN)
        self.is_discrete = self.support.is_discrete
        if self.support.event_dim or isinstance(self.base, dist.Delta):
            raise ModelError(
                f"A {self.name} has no density on an open set, so it has no score. Give the "
                "distribution of its unconstrained coordinates, as a TransformedDistribution."
            )
        bounds = (0, 1) if self.support is constraints.boolean else (-np.inf, np.inf)
        self.lower, self.upper = (
            np.broadcast_to(
                np.asarray(getattr(self.support, side, default), float), self.shape
            ).ravel()
            for side, default in zip(("lower_bound", "upper_bound"), bounds, strict=True)
        )
        self.is_circular = isinstance(self.support, type(constraints.circular))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        is_inside = ((points >= self.lower) & (points <= self.upper)).all(1) | self.is_circular
        return np.where(is_inside, _log_densities(self.fn, points), -np.inf)

    def scores(self, points: np.ndarray, of: Law | None = None) -> np.ndarray:
        """For discrete points, differences to each neighbour that the law ``of`` allows."""
        if not self.is_discrete:
            return np.asarray(_scores(self.fn, points))
        moved, weights = (of or self).neighbours(points)
        here, there = self.log_density(points), _at_neighbours(self.fn, points, moved)
        return np.where(
            weights > 0, weights * (np.transpose(there, (2, 0, 1)) - here[:, None, None]), 0.0
        )

    def neighbours(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's other categories or adjacent counts, and roots of weights that sum to 1."""
        at, lower, upper = points[..., None], self.lower[:, None], self.upper[:, None]
        if (
            isinstance(self.base, dist.CategoricalProbs | dist.CategoricalLogits)
            or (upper - lower == 1).all()
        ):
            moved = lower + (at - lower + np.arange(1, (upper - lower).max() + 1)) % (
                upper - lower + 1
            )
        else:
            moved = np.clip(at + np.array([-1, 1]), lower, upper)
        is_move = moved != at
        return moved, np.sqrt(is_move / np.maximum(is_move.sum(-1, keepdims=True), 1))

    def cloud(self, rng: np.random.Generator, count: int, *, may_be_exact: bool = True) -> Cloud:
        """``may_be_exact`` says that only quadratics of a Gaussian's points will be averaged."""
        if self.is_discrete and np.prod(self.upper - self.lower + 1) <= _MOST_STATES:
            return self._enumerated()
        if self.is_gaussian and may_be_exact and 10 * self.dim**2 <= _MOST_NUMBERS:
            return self._sigma_points()
        if count * self.dim > _MOST_NUMBERS:
            raise ModelError(
                f"{count:,} draws of a {self.name} with {self.dim:,} entries pass the limit of "
                f"{_MOST_NUMBERS:,} numbers. Lower num_samples."
            )
        try:
            key = jax.random.key(rng.integers(2**31))
            drawn = _sample(self.fn, key, count)
        except NotImplementedError:
            raise ModelError(
                f"{self.name} cannot be sampled. Make it the one site of a model, and pass that "
                "model's FisherVI posterior."
            ) from None
        points, weights = np.array(drawn, float).reshape(count, -1), np.ones(count)
        if (
            not (self.is_discrete or self.is_circular)
            and np.isfinite(np.append(self.lower, self.upper)).any()
        ):
            self._require_vanishing_edges(points)
            points, weights = self._toward_edges(points)
        scores = self._finite(self.scores(points))
        if not (self.is_discrete or self.is_circular):
            self._require_no_jumps(points, scores, weights)
        return Cloud(points, scores, weights, False, partial(self._marginal, points, scores))

    def _finite(self, scores: np.ndarray) -> np.ndarray:
        if not np.isfinite(scores).all():
            raise ModelError(
                f"The score of this {self.name} is not finite at some of its values, so it has no "
                "F-entropy. Check its parameters, and give every value a positive probability."
            )
        return scores

    def _sigma_points(self) -> Cloud:
        mean = np.broadcast_to(self.base.loc, self.shape).ravel()
        sd = np.sqrt(np.broadcast_to(self.base.variance, self.shape)).ravel()
        precision = -self._finite(self.scores(mean + np.diag(sd))) * sd
        return sigma_points(mean, sd, precision)

    def _enumerated(self) -> Cloud:
        sizes = (self.upper - self.lower + 1).astype(int)
        points = self.lower + np.indices(sizes).reshape(self.dim, -1).T
        table = self.log_density(points)

        def marginal(kept: np.ndarray) -> np.ndarray:
            others = tuple(np.delete(np.arange(self.dim), kept))
            summed = special.logsumexp(table.reshape(sizes), others, keepdims=True)
            heights = np.broadcast_to(summed, sizes).ravel()
            (moved, weights), strides = (
                self.neighbours(points),
                np.cumprod(sizes[::-1])[::-1] // sizes,
            )
            steps = ((moved - points[..., None]) * strides[:, None]).astype(int)[:, kept]
            rows = np.arange(len(points))[:, None, None]
            return weights[:, kept] * (heights[rows + steps] - heights[rows])

        scores = self._finite(marginal(np.arange(self.dim)))
        return Cloud(points, scores, len(points) * special.softmax(table), True, marginal)

    def _require_vanishing_edges(self, points: np.ndarray) -> None:
        """Like t**a at the distance t from an edge, the density needs a > 1."""
        centre = np.median(points, 0)
        for edges in (self.lower, self.upper):
            for j in np.flatnonzero(np.isfinite(edges))[:: max(self.dim // 20, 1)]:
                near = np.tile(centre, (2, 1))
                near[:, j] = edges[j] + np.array([1e-6, 1e-9]) * (centre[j] - edges[j])
                outer, inner = self.log_density(near)
                if inner > -np.inf and outer - inner <= 1.01 * math.log(1e3):
                    raise ModelError(
                        f"This {self.name} has no F-entropy: its density does not vanish fast "
                        f"enough at the edge {edges[j]:g} of its support. Give the distribution of "
                        "its logarithm or logit, as a TransformedDistribution."
                    )

    def _require_no_jumps(
        self, points: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> None:
        """By parts, s f + f' has a mean of zero for any f, unless the density jumps."""
        low, centre, high = np.quantile(points, [0.25, 0.5, 0.75], axis=0)
        bent = np.tanh((points - centre) / (high - low))
        for terms in (scores, scores * bent + (1 - bent**2) / (high - low)):
            terms = weights[:, None] * terms
            if (np.abs(terms.sum(0)) > 7 * np.linalg.norm(terms, axis=0)).any():
                raise ModelError(
                    f"This {self.name} has no F-entropy: its density jumps, or ends, inside its "
                    "support, where scores cannot see that. Use smooth components."
                )

    def _toward_edges(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Scores are unbounded at an edge, so every other point is spread out toward it."""
        transform = biject_to(self.support)

        def mapped(function: Any, flat: Any) -> np.ndarray:
            return np.array(function(flat.reshape(-1, *self.shape))).reshape(flat.shape)

        def free_density(free: np.ndarray) -> np.ndarray:
            slopes = mapped(lambda u: transform.log_abs_det_jacobian(u, transform(u)), free)
            return self.log_density(mapped(transform, free)) + slopes.sum(1)

        free = mapped(transform.inv, points)
        centre, stretch = np.median(free, 0), 1 + (_STRETCH - 1) / math.sqrt(self.dim)
        free[::2] = centre + stretch * (free[::2] - centre)
        wide = free_density(centre + (free - centre) / stretch) - self.dim * math.log(stretch)
        weights, moved = 2 * special.expit(free_density(free) - wide), mapped(transform, free)
        is_inside = ((moved > self.lower) & (moved < self.upper)).all(1) & (weights > 1e-100)
        return np.where(is_inside[:, None], moved, points), np.where(is_inside, weights, 0.0)

    def _marginal(
        self, points: np.ndarray, scores: np.ndarray, kept: np.ndarray
    ) -> np.ndarray | None:
        """Where whole events are kept, or the family is closed under taking marginals."""
        size = math.prod(self.base.event_shape)
        if np.isin(np.bincount(kept // size), (0, size)).all():
            return scores[:, kept]
        part = None if size < self.dim else _marginal_of(self.base, kept)
        if part is None and self.is_discrete:
            raise ModelError(f"The marginals of a {self.name} with so many values are not known.")
        return None if part is None else Law(part).scores(points[:, kept])


def _marginal_of(fn: dist.Distribution, kept: np.ndarray) -> dist.Distribution | None:
    if isinstance(fn, dist.MixtureSameFamily):
        parts = _marginal_of(fn.component_distribution, kept)
        return None if parts is None else dist.MixtureSameFamily(fn.mixing_distribution, parts)
    if (
        isinstance(fn, dist.Independent)
        and isinstance(fn.base_dist, dist.Normal)
        and fn.event_dim == 1
    ):
        loc, scale = (
            jnp.broadcast_to(x, fn.shape())[..., kept]
            for x in (fn.base_dist.loc, fn.base_dist.scale)
        )
        return dist.Normal(loc, scale).to_event(1)
    if not isinstance(fn, dist.MultivariateNormal | dist.MultivariateStudentT):
        return None
    rows = fn.scale_tril[..., kept, :]
    loc, root = jnp.broadcast_to(fn.loc, fn.shape())[..., kept], jnp.linalg.cholesky(rows @ rows.mT)
    if isinstance(fn, dist.MultivariateNormal):
        return dist.MultivariateNormal(loc, scale_tril=root)
    return dist.MultivariateStudentT(fn.df, loc, root)
