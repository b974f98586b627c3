"""Drawing from an ``Unnormalized`` site inside a trace, by a chain for each of its events."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.core.hyvarinen import gradient
from numpyro_fisher.core.integrator import Scored, langevin_step
from numpyro_fisher.model import replay
from numpyro_fisher.model.replay import Message

LOW, SCATTERED, HIGH = -1, 0, 1
UNBOUNDED = np.iinfo(np.int64).min  # marks, as NaN does a float, a draw of infinite total mass
_MOST_JUMPED, _MOST_DENSE = 10, 50  # entries of an event
_JUMP_WIDTH = 1.3  # sds of the data


class Chains(NamedTuple):
    side: Any  # where they start
    steps: Any


def simulate(site: Message, shape: tuple[int, ...], seen: Any, key: Any, chains: Chains) -> Any:
    """A value of this shape. ``seen`` is the site's fitted data, if any, which sets the scales."""
    fn = replay.innermost(site["fn"])
    batch = shape[: len(shape) - fn.event_dim]
    if fn.support.is_discrete:
        support = replay.base_support(fn)
        if support.event_dim or (
            not hasattr(support, "lower_bound") and not replay.finite_values(fn)
        ):
            raise ModelError(
                f"Site {site['name']!r} cannot be predicted, as its support {support} does not "
                "list each entry's values. Use boolean, integer_interval or nonnegative_integer."
            )
        spread = 1.0 if seen is None else jnp.nanstd(seen.astype(float))
        centre = 0.0 if seen is None else jnp.nanmean(seen.astype(float))
        values = replay.finite_values(fn)

        def of_levels(levels: jax.Array) -> jax.Array:
            return fn.log_prob(levels.reshape(shape)).ravel()

        rows = (math.prod(batch), math.prod(fn.event_shape))
        bounds = (values.start, values.stop) if values else (support.lower_bound, None)
        return _discrete(of_levels, rows, bounds, (centre, spread), key, chains).reshape(shape)

    transform = biject_to(fn.support)
    free_shape = transform.inverse_shape(shape)
    rows = (math.prod(batch), math.prod(free_shape[len(batch) :]))

    def log_density(flat: jax.Array) -> jax.Array:
        value = transform(free := flat.reshape(free_shape))
        return (fn.log_prob(value) + transform.log_abs_det_jacobian(free, value)).ravel()

    metric = Gaussian(np.zeros(rows[1]), np.ones(rows[1]))
    if seen is not None:
        metric = _moments(transform.inv(seen.astype(float)).reshape(-1, rows[1]))
    end = _continuous(log_density, rows, metric, key, chains)
    is_unbounded = _has_infinite_mass(log_density, end, metric, replay.is_unbounded(fn))
    return transform(jnp.where(is_unbounded[:, None], jnp.nan, end.position).reshape(free_shape))


def _moments(rows: jax.Array) -> Gaussian:
    rows = jnp.where(jnp.isfinite(rows), rows, jnp.nan)
    mean, sd = jnp.nan_to_num(jnp.nanmean(rows, 0)), jnp.nanstd(rows, 0)
    sd = jnp.where(sd > 0, sd, 1.0)
    if not 1 < len(mean) <= min(_MOST_DENSE, len(rows) / 4):
        return Gaussian(mean, sd)
    scaled = jnp.nan_to_num((rows - mean) / sd)
    correlation = scaled.T @ scaled / len(rows) + 1e-6 * jnp.eye(len(mean))
    return Gaussian(mean, sd[:, None] * jnp.linalg.cholesky(correlation))


def _continuous(
    log_density: Callable[[Any], Any],
    rows: tuple[int, int],
    metric: Gaussian,
    key: Any,
    chains: Chains,
) -> Scored:
    """Adjusted Langevin steps, between jumps to anywhere in the data, which cross its valleys."""

    def evaluate(position: jax.Array) -> Scored:
        score, value = gradient(log_density)(position)
        return Scored(
            position, jnp.where(jnp.isfinite(value + score.sum(1)), value, -jnp.inf), score
        )

    def whiten(position: jax.Array) -> jax.Array:
        offsets = position - metric.mean
        return (
            offsets @ jnp.linalg.inv(metric.factor).T
            if metric.is_dense
            else offsets / metric.factor
        )

    def choose(log_ratio: Any, uniform: Any, new: Scored, old: Scored) -> Scored:
        is_taken = (uniform < jnp.exp(log_ratio)) & (new.log_density > -jnp.inf)
        return jax.tree.map(lambda a, b: jnp.where(is_taken, a.T, b.T).T, new, old)

    def step(i: Any, carry: tuple[Scored, Any]) -> tuple[Scored, Any]:
        (state, step_size), keys = carry, jax.random.split(jax.random.fold_in(key, i + 1))
        noise = jax.random.normal(keys[0], (2, *rows), jnp.float32).astype(float)
        uniform = jax.random.uniform(keys[1], (2, rows[0]), jnp.float32)
        if rows[1] <= _MOST_JUMPED:
            jumped = evaluate(metric.place(_JUMP_WIDTH * noise[1]))
            squares = noise[1] ** 2 - (whiten(state.position) / _JUMP_WIDTH) ** 2
            log_ratio = jumped.log_density - state.log_density + squares.sum(1) / 2
            # A low or high start first settles in its nearest mode, to test the jumps from it.
            is_settling = (chains.side != SCATTERED) & (4 * i < chains.steps)
            state = choose(jnp.where(is_settling, -jnp.inf, log_ratio), uniform[1], jumped, state)
        end, log_ratio = langevin_step(evaluate, metric, state, noise[0], step_size[:, None])
        error = jnp.clip(jnp.nan_to_num(-log_ratio, nan=np.inf), 0, 1e4)
        change = jnp.exp(jnp.exp(-error) - 0.57) / jnp.cbrt(1 + error / 10)
        step_size = jnp.where(2 * i < chains.steps, step_size * change, step_size)
        return choose(log_ratio, uniform[0], end, state), step_size

    noise = jax.random.normal(jax.random.fold_in(key, 0), rows)
    start = evaluate(metric.place(jnp.where(chains.side == SCATTERED, noise, 1.5 * chains.side)))
    step_size = jnp.full(rows[0], 0.3 * rows[1] ** (-1 / 3), float)
    return jax.lax.fori_loop(0, chains.steps, step, (start, step_size))[0]


def _has_infinite_mass(log_density: Any, end: Scored, metric: Gaussian, is_real: bool) -> jax.Array:
    """Whether a shell far out, through the chain's end or opposite it, holds as much as its own."""
    offset = end.position - metric.mean
    stretch = 1e6 if is_real else 20 / jnp.abs(offset).max(1, keepdims=True)
    far = jax.vmap(log_density)(metric.mean + jnp.stack([stretch * offset, -stretch * offset]))
    volume = math.log(1e6) if is_real else 0.0
    return ((far + volume > end.log_density) & (is_real | jnp.isfinite(far))).any(0)


def _discrete(
    log_density: Callable[[Any], Any],
    rows: tuple[int, int],
    bounds: tuple[Any, int | None],
    moments: tuple[Any, Any],
    key: Any,
    chains: Chains,
) -> jax.Array:
    """Sweeps of the entries in turn. Each ends by offering every level its mirror image."""
    (low, stop), (centre, spread), size = bounds, moments, rows[1]

    def step(i: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        (levels, value), entry = carry, i % (size + (stop is not None))
        is_binary = stop is not None and stop - low == 2
        uniform = jax.random.uniform(
            jax.random.fold_in(key, i + 1), (2 - is_binary, rows[0]), jnp.float32
        )
        if stop is None:
            signed = 2 * uniform[-1, :, None] - 1
            moved = levels + (jnp.sign(signed) * (1 + signed**2 * 4 * spread)).astype(int)
            proposed = jnp.where(jnp.arange(size) == entry, moved, levels)
        else:
            shift = 1 + (uniform[-1, :, None] * (stop - low - 1)).astype(int)
            proposed = jnp.where(
                jnp.arange(size) == entry, low + (levels - low + shift) % (stop - low), levels
            )
            proposed = jnp.where(entry == size, low + stop - 1 - levels, proposed)
        found = jnp.where((proposed >= low).all(1), log_density(proposed), -jnp.inf)
        is_taken = (uniform[0] < jax.nn.sigmoid(found - value)) | (
            ~(value > -jnp.inf) & (proposed >= low).all(1)
        )
        return jnp.where(is_taken[:, None], proposed, levels), jnp.where(is_taken, found, value)

    share = jax.random.uniform(jax.random.fold_in(key, 0), rows)
    share = jnp.where(chains.side == SCATTERED, share, 0.999 * (chains.side == HIGH))
    start = low + (share * ((stop or centre + 3 * spread + 1) - low)).astype(int)
    count = chains.steps * (size + (stop is not None))
    levels, value = jax.lax.fori_loop(0, count, step, (start, log_density(start)))
    if stop is not None:
        return levels
    is_unbounded = log_density(10**6 * (1 + levels - low)) + math.log(1e6) > value
    return jnp.where(is_unbounded[:, None], UNBOUNDED, levels)
