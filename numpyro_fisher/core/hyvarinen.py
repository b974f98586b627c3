"""W, the score that needs no normalising constant, and its form for discrete data.

A log density here maps entries shaped (..., factors, size) to one term for each factor. No term
reads another factor's entries, so one direction serves every row and factor at once.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

LogDensity = Callable[[jax.Array], jax.Array]

_NUMBERS_AT_ONCE = 30_000_000


class Local(NamedTuple):
    """A log density around the data, with its derivatives in each entry."""

    log_density: jax.Array
    slope: jax.Array
    square: jax.Array  # of the slope
    curvature: jax.Array


def w(square: Any, curvature: Any) -> Any:
    """Each entry's share of W = -|score|^2 - 2 Laplacian. Larger is better."""
    return -square - 2 * curvature


def pairwise(neighbour_share: Any, weight: Any) -> Any:
    """W for one neighbour of a discrete value, given its share of their joint probability."""
    return -weight * neighbour_share**2


def exact(function: LogDensity, at: jax.Array, *, joint: bool, rows: int) -> Local:
    """With the curvature in every entry. The options are those of ``by_entry``."""
    if math.prod(at.shape[-2:] if joint else at.shape[-1:]) == 1:
        return sliced(function, at, jnp.ones_like(at))
    slope, change, value = jax.linearize(gradient(function), at, has_aux=True)
    return Local(value, slope, slope**2, by_entry(change, at, joint=joint, rows=rows))


def sliced(function: LogDensity, at: jax.Array, signs: jax.Array) -> Local:
    """With the curvature along one direction of random signs, which is right on average."""
    slope, change, value = jax.jvp(gradient(function), (at,), (signs,), has_aux=True)
    return Local(value, slope, slope**2, signs * change)


def denoising(function: LogDensity, at: jax.Array, noise: jax.Array, scale: Any) -> Local:
    """W of the data blurred by Gaussian noise, on average, from first derivatives alone.

    The noise is taken with both signs, which keeps the variance bounded as it shrinks.
    """
    pair = jnp.stack([at + scale * noise, at - scale * noise])
    (up, down), _ = jax.vmap(gradient(function))(pair)
    curvature = noise * (up - down) / (2 * scale)
    return Local(function(at), (up + down) / 2, (up**2 + down**2) / 2, curvature)


def by_entry(
    response: Callable[[jax.Array], jax.Array], like: jax.Array, *, joint: bool, rows: int
) -> jax.Array:
    """Each entry's own response to an array that marks it alone among the entries of a term.

    ``joint`` says that one term covers all factors, and ``rows`` sizes the work.
    """
    shape = like.shape[-2:] if joint else (1, like.shape[-1])
    indices = jnp.arange(math.prod(shape))

    def one(index: jax.Array) -> jax.Array:
        marked = jnp.broadcast_to((indices == index).reshape(shape), like.shape)
        return jnp.where(marked, response(marked.astype(float)), 0.0)

    if len(indices) * rows * math.prod(like.shape[-2:]) <= _NUMBERS_AT_ONCE:
        return jax.vmap(one)(indices).sum(0)
    saved = jax.checkpoint(one)
    return jax.lax.scan(lambda total, i: (total + saved(i), None), jnp.zeros(like.shape), indices)[
        0
    ]


def gradient(function: LogDensity) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
    """The slope in every entry, with the terms themselves."""

    def with_value(at: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, pull_back = jax.vjp(function, at)
        return pull_back(jnp.ones_like(value))[0], value

    return with_value
