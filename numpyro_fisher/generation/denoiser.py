"""The network of ``ScoreModel``, and annealed Langevin dynamics on its scores.

Rows are standardised. Each entry is either ``given``, and so clean, or carries Gaussian noise of
one sd. Infinite noise hides it altogether, so the same network gives conditional means.
"""

from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core import hyvarinen
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.core.integrator import Scored, langevin_step

_WAVES = 8
_LANGEVIN_STEP = 0.2  # times the noise variance
_SHARES = (0.4, 0.55)  # of examples: with nothing given, and then with some given and some noisy


class Denoiser(eqx.Module):
    """The mean of a clean row given a noisy one, with the scaling of Karras and others (2022)."""

    first: eqx.nn.Linear
    blocks: list[tuple[eqx.nn.Linear, eqx.nn.Linear]]
    last: eqx.nn.Linear
    # The log of the noise past which levels look alike, and so share what infinite noise teaches
    ceiling: float = eqx.field(static=True)

    def __init__(self, size: int, width: int, depth: int, ceiling: float) -> None:
        """With shapes in place of its weights."""
        self.ceiling = ceiling

        def linear(inputs: int, outputs: int) -> eqx.nn.Linear:
            return jax.eval_shape(lambda: eqx.nn.Linear(inputs, outputs, key=jax.random.key(0)))

        self.first = linear(2 * size + 2 * _WAVES, width)
        self.blocks = [
            (linear(width + 2 * _WAVES, width), linear(width, width)) for _ in range(depth)
        ]
        self.last = linear(width, size)

    def initialised(self, rng: np.random.Generator) -> Self:
        """By NumPy, since JAX would take seconds to compile a sampler for each shape."""

        def drawn(layer: eqx.nn.Linear) -> eqx.nn.Linear:
            bound = 0 if layer is self.last else layer.weight.shape[1] ** -0.5
            return jax.tree.map(lambda x: rng.uniform(-bound, bound, x.shape).astype("f4"), layer)

        return jax.tree.map(drawn, self, is_leaf=lambda x: isinstance(x, eqx.nn.Linear))

    def __call__(
        self, row: jax.Array, given: jax.Array, sd: jax.Array, kept: Any = None
    ) -> jax.Array:
        signal = jnp.where(given, 1.0, jax.lax.rsqrt(1 + sd**2))
        phases = jnp.minimum(jnp.log(sd), self.ceiling) * 0.25 * jnp.arange(1, _WAVES + 1)
        level = jnp.concatenate([jnp.sin(phases), jnp.cos(phases)])
        hidden = self.first(jnp.concatenate([signal * row, given * 1.0, level]))
        for i, (widen, narrow) in enumerate(self.blocks):
            units = jax.nn.silu(widen(jnp.concatenate([hidden, level])))
            hidden += narrow(units if kept is None else units * kept[i])
        return signal**2 * row + ~given * _unexplained(sd) * self.last(jax.nn.silu(hidden))


def _unexplained(sd: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(1 + sd**-2.0)


def denoising_loss(
    network: Denoiser, rows: Any, counted: Any, levels: Any, key: Any, dropout: float
) -> jax.Array:
    """Denoising score matching, with each level's weight such that a Gaussian's loss is 1."""
    (count, size), keys = rows.shape, jax.random.split(key, 4)
    kind, rate, first, second, start, is_run = jax.random.uniform(keys[0], (6, count, 1))
    # Scattered gaps, or one run of neighbouring columns
    order = jnp.where(
        is_run < 0.4, (jnp.arange(size) / size + start) % 1, jax.random.uniform(keys[1], rows.shape)
    )
    given = (kind > _SHARES[0]) & (order < 0.1 + 0.85 * rate)
    sd = levels[-1] * (levels[0] / levels[-1]) ** ((first + second) / 2)
    noisy = jnp.where(given, rows, rows + sd * jax.random.normal(keys[2], rows.shape))
    sd = jnp.where(kind > _SHARES[1], jnp.inf, sd)
    shape: Any = (count, len(network.blocks), network.first.out_features)
    kept = (
        (jax.random.bits(keys[3], shape, jnp.uint8) >= 256 * dropout) / (1 - dropout)
        if dropout
        else None
    )
    errors = (jax.vmap(network)(noisy, given, sd[:, 0], kept) - rows) / _unexplained(sd)
    return jnp.mean(counted * errors**2)


@jax.jit
def scores(network: Denoiser, rows: Any, given: Any, sd: Any) -> jax.Array:
    """Tweedie's formula for the score of the noisy rows; zero where they are given."""
    return (jax.vmap(network, (0, 0, None))(rows, given, sd) - rows) / sd**2


@jax.jit
def conditional_means(network: Denoiser, rows: Any, given: Any) -> jax.Array:
    return jax.vmap(network, (0, 0, None))(rows, given, jnp.array(jnp.inf))


@jax.jit
def score_errors(network: Denoiser, levels: Any, key: Any, rows: Any) -> jax.Array:
    """Minus W of each row under each level's score, by one slice."""
    slices = jax.random.rademacher(key, rows.shape, rows.dtype)

    def at(sd: jax.Array) -> jax.Array:
        score, change = jax.jvp(
            partial(scores, network, given=rows != rows, sd=sd), (rows,), (slices,)
        )
        return -hyvarinen.w(score**2, slices * change).sum(1)

    return jax.lax.map(at, levels)


@jax.jit
def anneal(network: Denoiser, levels: Any, key: Any, rows: Any, given: Any) -> jax.Array:
    """Draws of the entries that are not given, by Langevin steps at falling levels of noise.

    Between levels the draws follow the probability flow, by Heun's rule. They then arrive with the
    next level's distribution, so that its modes keep their weights with few Langevin steps.
    """
    noise = ~given * jax.random.normal(key, rows.shape)
    unit = Gaussian(jnp.zeros(()), jnp.ones(()))

    def evaluate(sd: jax.Array, position: jax.Array) -> Scored:
        return Scored(position, 0.0, scores(network, position, given, sd))

    def descend(state: Any, step: Any) -> Any:
        (position, score), (sd, lower, key) = state, step
        predicted = evaluate(lower, position + (sd - lower) * sd * score)
        here = evaluate(lower, position + (sd - lower) * (sd * score + lower * predicted.score) / 2)
        noise = ~given * jax.random.normal(key, rows.shape)
        end, _ = langevin_step(
            partial(evaluate, lower), unit, here, noise, _LANGEVIN_STEP * lower**2
        )
        return (end.position, end.score), None

    start = evaluate(levels[0], conditional_means(network, rows, given) + levels[0] * noise)
    steps = (levels[:-1], levels[1:], jax.random.split(key, len(levels) - 1))
    (position, score), _ = jax.lax.scan(descend, (start.position, start.score), steps)
    return position + levels[-1] ** 2 * score
