"""Coordinates in which a location-scale latent makes no funnel.

Let the rest of the model pull on a latent as a Gaussian factor exp(pull x - precision x² / 2)
would. With its prior, that gives it a Gaussian for any location and scale, and its coordinate is
that Gaussian's standard score. Where the prior is much the narrower the latent is non-centred,
and where the factor is it is centred, so one map serves both ends of a funnel.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import distributions as dist

from numpyro_fisher.model import replay

_ENTRYWISE = (
    *(dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.SoftLaplace),
    *(dist.Logistic, dist.Gumbel),
)
_MOST_UNROLLED = 5  # LAPACK takes longer to call than to run on smaller matrices
MOST_JOINT = 300  # entries of one multivariate event, whose map is cubic in them


class Centring(NamedTuple):
    """The Gaussian factor on each entry of the flat vector. Off, it must be zero."""

    is_on: Any
    precision: Any
    pull: Any
    nudge: Any = 0.0  # added to each latent, so that its gradient is the latent's own score


class Prior(NamedTuple):
    """The location and scale of a site's unconstrained value."""

    loc: Any
    scale: Any  # a Cholesky factor, if it is joint
    is_joint: bool = False
    is_walk: bool = False  # each entry's location is the entry before it

    def place(self, noise: jax.Array, centring: Centring) -> tuple[jax.Array, jax.Array]:
        """The value at these coordinates, and each entry's share of the log Jacobian."""
        is_on, precision, pull, nudge = centring
        # A standard prior with no factor is the identity, and keeps NaN out of the gradient.
        unit = jnp.eye(noise.shape[-1]) if self.is_joint else 1.0
        loc, scale = jnp.where(is_on, self.loc, 0.0), jnp.where(is_on, self.scale, unit)
        root, log_sd = self._replace(scale=scale)._root(precision)
        if self.is_joint:
            shift = self._times(root, pull - precision * loc, transposed=True)
            value = loc + self._times(root, shift + noise) + nudge
        else:  # the location comes in last, since in a series all else can be computed beforehand
            gain, rest = (root / scale) ** 2, root * (root * pull + noise) + nudge
            value = _accumulate(is_on * gain, rest) if self.is_walk else gain * loc + rest
        return value, jnp.broadcast_to(log_sd, value.shape)

    def locate(self, value: jax.Array, centring: Centring) -> tuple[jax.Array, jax.Array]:
        """The inverse of ``place`` where it is on, with the same log Jacobian."""
        root, log_sd = self._root(centring.precision)
        slope = self.pull(value) + centring.precision * value - centring.pull
        return self._times(root, slope, transposed=True), jnp.broadcast_to(log_sd, value.shape)

    def pull(self, value: jax.Array) -> jax.Array:
        """Minus the score that each entry would get from its own prior, were that Gaussian."""
        if self.is_walk:
            return jnp.diff(value, prepend=0.0) / self.scale**2
        if not self.is_joint:
            return (value - self.loc) / self.scale**2
        inverse = _inverse_of_lower(self.scale)
        return self._times(inverse, self._times(inverse, value - self.loc), transposed=True)

    @property
    def variance(self) -> jax.Array:
        return jnp.sum(self.scale**2, -1) if self.is_joint else jnp.square(self.scale)

    def _root(self, precision: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A square root of the covariance under prior and factor, and logs that sum to its det."""
        if not self.is_joint:
            sd = self.scale * jax.lax.rsqrt(1 + precision * self.scale**2)
            return sd, jnp.log(sd)
        lower = self.scale
        inner = _inverse_root(jnp.eye(lower.shape[-1]) + lower.mT @ (precision[..., None] * lower))
        return lower @ inner.mT, jnp.log(jnp.linalg.diagonal(lower) * jnp.linalg.diagonal(inner))

    def _times(self, root: jax.Array, vector: jax.Array, *, transposed: bool = False) -> jax.Array:
        if not self.is_joint:
            return root * vector
        return jnp.sum((root.mT if transposed else root) * vector[..., None, :], -1)


def prior_of(fn: dist.Distribution) -> Prior | None:
    """None unless the site is of a location-scale family once it is unconstrained."""
    base = replay.innermost(fn)
    if isinstance(base, dist.LogNormal | dist.ZeroSumNormal):
        base = replay.innermost(base.base_dist)
    if type(base) in _ENTRYWISE:
        return Prior(base.loc, base.scale)
    if type(base) is dist.GaussianRandomWalk:
        return Prior(0.0, jnp.expand_dims(base.scale, -1), is_walk=True)
    is_joint = type(base) in (dist.MultivariateNormal, dist.MultivariateStudentT)
    if is_joint and base.event_shape[0] <= MOST_JOINT:
        return Prior(base.loc, base.scale_tril, is_joint=True)
    return None


def _accumulate(gains: jax.Array, steps: jax.Array) -> jax.Array:
    def advance(previous: jax.Array, own: Any) -> tuple[jax.Array, jax.Array]:
        value = own[0] * previous + own[1]
        return value, value

    in_time = [jnp.moveaxis(x, -1, 0) for x in jnp.broadcast_arrays(gains, steps)]
    return jnp.moveaxis(jax.lax.scan(advance, jnp.zeros(steps.shape[:-1]), in_time)[1], 0, -1)


def _inverse_of_lower(lower: jax.Array) -> jax.Array:
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1]), lower.shape)
    return jax.scipy.linalg.solve_triangular(lower, identity, lower=True)


def _inverse_root(matrix: jax.Array) -> jax.Array:
    """The inverse of a Cholesky factor."""
    size = matrix.shape[-1]
    if size > _MOST_UNROLLED:
        return _inverse_of_lower(jnp.linalg.cholesky(matrix))
    table = jnp.concatenate([matrix, jnp.broadcast_to(jnp.eye(size), matrix.shape)], -1)
    rows = []
    for k in range(size):  # Gaussian elimination, which turns the identity into that inverse
        row = table[..., :1, :] * jax.lax.rsqrt(table[..., :1, k : k + 1])
        table = table[..., 1:, :] - row[..., k + 1 : size].mT * row
        rows.append(row[..., size:])
    return jnp.concatenate(rows, -2)
