"""Metropolis moves on a vector of levels, proposed from a table of differences.

``table[k, i]`` estimates how the log density changes if entry i alone takes level k. A poor table
costs acceptances, and never accuracy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# Were the way back to round to no chance at all, a move that gains very much would be rejected.
_LEAST_CHANCE = 1e-20


class Informed(NamedTuple):
    levels: jax.Array  # (size,), counted from 0
    log_density: jax.Array
    table: jax.Array  # (levels, size)


def move(
    inform: Callable[[jax.Array], Informed], start: Informed, rate: Any, uniforms: jax.Array
) -> tuple[Informed, jax.Array]:
    """The next state and the acceptance probability, from one uniform more than there are entries.

    Each entry is redrawn with probability ``rate`` from its estimated conditional, all at once
    (the discrete Langevin step of Sun and others, arXiv 2206.14897). With a rate of None one entry
    moves, chosen by exp(difference / 2) (Grathwohl and others, arXiv 2102.04509).
    """
    chances = _chances(start, rate)
    if rate is None:
        edges = jnp.cumsum(chances.ravel())
        level, entry = jnp.divmod((edges < uniforms[0] * edges[-1]).sum(), len(start.levels))
        proposed = start.levels.at[entry].set(level.astype(start.levels.dtype))
    else:
        edges = jnp.cumsum(chances[:-1], 0) if len(chances) > 2 else chances[:1]
        proposed = (edges <= uniforms[:-1]).sum(0, dtype=start.levels.dtype)
    end = inform(proposed)
    ratios = _of(_chances(end, rate), start.levels) / _of(chances, proposed)
    if rate is None:
        ratios = jnp.where(proposed == start.levels, 1.0, ratios)
    log_ratio = end.log_density - start.log_density + jnp.log(ratios).sum()
    probability = jnp.where(jnp.isfinite(log_ratio), jnp.exp(jnp.minimum(log_ratio, 0)), 0.0)
    is_taken = uniforms[-1] < probability
    return jax.tree.map(lambda new, old: jnp.where(is_taken, new, old), end, start), probability


def conditionals(table: jax.Array) -> jax.Array:
    if len(table) == 2:
        return jax.nn.sigmoid(jnp.stack([table[0] - table[1], table[1] - table[0]]))
    return jax.nn.softmax(table, 0)


def is_current(table: jax.Array, levels: jax.Array) -> jax.Array:
    return jnp.arange(len(table))[:, None] == levels


def _chances(state: Informed, rate: Any) -> jax.Array:
    stays = is_current(state.table, state.levels)
    if rate is None:
        chances = jax.nn.softmax(jnp.where(stays, -jnp.inf, state.table / 2), None)
        return chances + _LEAST_CHANCE * ~stays
    return rate * (conditionals(state.table) + _LEAST_CHANCE) + (1 - rate) * stays


def _of(chances: jax.Array, levels: jax.Array) -> jax.Array:
    if len(chances) == 2:
        return jnp.where(levels == 1, chances[1], chances[0])
    return jnp.where(is_current(chances, levels), chances, 0.0).sum(0)
