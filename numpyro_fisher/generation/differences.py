"""Three ways to tell how the log density changes when one entry of a discrete site does.

A gradient serves a binary site that the model computes with. The terms that line up with the site
serve one that indexes, as ``means[z]`` does. Exact differences serve any, at a run for each.
"""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from numpyro_fisher.core.compilation import Program
from numpyro_fisher.generation.flips import Informed, conditionals, is_current
from numpyro_fisher.model import replay
from numpyro_fisher.model.coordinates import fixer
from numpyro_fisher.model.density import Model

MOST_COLOURS = 8  # classes of entries that do not interact; an entry in none has this number
_TIED = 0.01  # a change in another entry's gradient
_MEMORY = 0.9  # of a regression, from one visit to its entry to the next
_FLOOR = 0.05  # a variance added to the predictor and to the covariance, for a slope near 1


class Calibration(NamedTuple):
    """For each entry and current level, a regression of the true difference on the gradient's.

    A gradient misses an entry's own curvature, which in variable selection is most of the change.
    """

    weight: jax.Array  # each is (2, size)
    guess: jax.Array  # means
    truth: jax.Array
    variance: jax.Array
    covariance: jax.Array

    @classmethod
    def empty(cls, size: int) -> Calibration:
        return cls(*jnp.zeros((5, 2, size)))

    def line(self) -> tuple[jax.Array, jax.Array]:
        slope = jnp.maximum(self.covariance + _FLOOR, 0) / (self.variance + _FLOOR)
        return self.truth - slope * self.guess, slope

    def taught(self, at: tuple[jax.Array, jax.Array], guess: Any, truth: Any) -> Calibration:
        old = Calibration(*(x[at] for x in self))
        weight = _MEMORY * old.weight + 1
        dx, dy, kept = guess - old.guess, truth - old.truth, 1 - 1 / weight
        means = (old.guess + dx / weight, old.truth + dy / weight)
        moments = (
            kept * (old.variance + dx * dx / weight),
            kept * (old.covariance + dx * dy / weight),
        )
        triples = zip(self, (weight, *means, *moments), old, strict=True)
        is_finite = jnp.isfinite(dx + dy)
        return Calibration(
            *(x.at[at].set(jnp.where(is_finite, new, was)) for x, new, was in triples)
        )


class Differences:
    """For one site of a model, with the others held at ``values``."""

    def __init__(self, model: Model, values: dict[str, jax.Array], name: str) -> None:
        self._model, self._values, self._name = model, values, name
        self._support = model.survey.drawn[name]
        self.log_density = jax.jit(lambda levels: replay.log_joint(self._sites(levels)))

    def value(self, levels: jax.Array) -> jax.Array:
        return (levels + self._support.start).reshape(self._values[self._name].shape)

    @cached_property
    def has_gradient(self) -> bool:
        if len(self._support) != 2:
            return False
        try:
            jax.eval_shape(jax.grad(self.log_density), jnp.zeros(self._values[self._name].size))
        except TypeError, ValueError, IndexError, NotImplementedError:  # it needs integers
            return False
        return True

    def by_gradient(self, line: tuple[jax.Array, jax.Array], levels: jax.Array) -> Informed:
        value, gradient = jax.value_and_grad(self.log_density)(levels.astype(float))
        intercept, slope = (jnp.where(levels == 1, x[1], x[0]) for x in line)
        flip = jnp.nan_to_num(intercept + slope * gradient * (1 - 2 * levels))
        return Informed(levels, value, jnp.stack([flip * levels, flip * (1 - levels)]))

    def by_terms(self) -> jax.Array:
        """A table that is right if each term reads only the entry that it lines up with."""
        shape = self._values[self._name].shape
        size = self._values[self._name].size

        def with_all_at(level: jax.Array) -> jax.Array:
            found = jnp.zeros(size)
            for site in self._sites(jnp.full(size, level)).values():
                fn = site["fn"] if site["type"] == "sample" else None
                while isinstance(fn, dist.Independent):
                    fn = fn.base_dist
                terms = jnp.zeros(0) if fn is None else replay.log_terms(site | {"fn": fn})
                if terms.shape[: len(shape)] == shape:
                    found += terms.reshape(size, -1).sum(1)
            return found

        return _possible(jax.vmap(with_all_at)(jnp.arange(len(self._support))))

    def exactly(self, levels: jax.Array, entries: jax.Array, own: jax.Array) -> Informed:
        """For some entries alone, when they take the levels ``own``."""
        count, levels = len(self._support), levels.at[entries].set(own)

        def changed(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            is_changed = jnp.arange(len(levels)) == pair[0]
            return self.log_density(jnp.where(is_changed, (levels + pair[1]) % count, levels))

        shifts = jnp.arange(1, count, dtype=levels.dtype)
        pairs = (
            jnp.append(jnp.tile(entries, count - 1), 0),
            jnp.append(shifts.repeat(len(own)), 0),
        )
        found = self._program.over(changed, pairs)
        by_shift = jnp.vstack([jnp.zeros(len(own)), found[:-1].reshape(count - 1, -1) - found[-1]])
        table = jnp.take_along_axis(by_shift, (jnp.arange(count)[:, None] - own) % count, 0)
        return Informed(own, found[-1], _possible(table))

    def learned(
        self, old: Calibration, colours: jax.Array, levels: jax.Array, entries: jax.Array
    ) -> tuple[Any, ...]:
        """Flip each of these entries, to calibrate that flip and its reverse and to colour it.

        It also returns their tables: that which the old calibration gives, and the exact one.
        """
        point, own, rows = levels.astype(float), levels[entries], jnp.arange(len(entries))

        def flipped(entry: jax.Array) -> tuple[jax.Array, jax.Array]:
            is_flipped = jnp.arange(len(point)) == entry
            return jax.value_and_grad(self.log_density)(jnp.where(is_flipped, 1 - point, point))

        values, gradients = self._program.over(flipped, jnp.append(entries, -1))
        flip, sign = values[:-1] - values[-1], 1 - 2 * own
        forth, back = sign * gradients[-1, entries], -sign * gradients[rows, entries]
        at = (jnp.append(own, 1 - own), jnp.tile(entries, 2))
        new = old.taught(at, jnp.append(forth, back), jnp.append(flip, -flip))
        intercept, slope = (x[own, entries] for x in old.line())
        is_tied = (jnp.abs(gradients[:-1] - gradients[-1]) > _TIED).at[rows, entries].set(False)

        def paint(row: Any, colours: jax.Array) -> jax.Array:
            is_taken = (is_tied[row] & (colours == jnp.arange(MOST_COLOURS)[:, None])).any(1)
            return colours.at[entries[row]].set(jnp.append(is_taken, False).argmin())

        tables = (
            _possible(jnp.stack([jnp.where(own == k, 0.0, x) for k in (0, 1)]))
            for x in (intercept + slope * forth, flip)
        )
        return new, jax.lax.fori_loop(0, len(entries), paint, colours), *tables

    @cached_property
    def _program(self) -> Program:
        levels = np.zeros(self._values[self._name].size, int)
        return Program(lambda levels, _: replay.log_joint(self._sites(levels)), levels, ())

    def _sites(self, levels: jax.Array) -> replay.Trace:
        return self._model.trace(fixer(self._values | {self._name: self.value(levels)}), ())


def overlap(guess: jax.Array, truth: jax.Array, levels: jax.Array) -> jax.Array:
    """The chance of leaving these levels that two tables share, and that either has."""
    both = jnp.stack([conditionals(guess), conditionals(truth)]) * ~is_current(truth, levels)
    return jnp.nan_to_num(jnp.stack([both.min(0).sum(), both.max(0).sum()]))


def _possible(table: jax.Array) -> jax.Array:
    return jnp.clip(jnp.nan_to_num(table, nan=-jnp.inf), -1e30, 1e30)
