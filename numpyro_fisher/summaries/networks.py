"""The statistic, and a density for the quantity given it.

JAX trains them in float32. NumPy then runs the same code in float64, with nothing to compile.
Both start from least squares and learn a correction, in units of what least squares leaves.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
import scipy.special

from numpyro_fisher.summaries.features import Inputs
from numpyro_fisher.summaries.quantity import MOST_LEVELS, UNBOUNDED, Axis

_COMPONENTS = MOST_LEVELS // 3
_ROW_WIDTH, _WIDTH, _DENSITY_WIDTH = 32, 64, 32
_WEAK = 0.1  # a squared correlation; a linear start below it would only be in the way


class Perceptron(eqx.Module):
    """With a leading axis on its weights, it is several side by side."""

    weights: list[Any]
    biases: list[Any]

    @classmethod
    def of(
        cls,
        sizes: Sequence[int],
        rng: np.random.Generator,
        gain: float = 1,
        lead: Sequence[int] = (),
    ) -> Self:
        shapes = list(itertools.pairwise(sizes))
        weights = [rng.normal(0, max(a, 1) ** -0.5, (*lead, a, b)) for a, b in shapes]
        biases = [rng.normal(0, 0.5, (*lead, 1, b)) for _, b in shapes]
        return cls([*weights[:-1], gain * weights[-1]], [*biases[:-1], 0 * biases[-1]])

    def __call__(self, x: Any) -> Any:
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            x = _bend(x @ weight + bias)
        return x @ self.weights[-1] + self.biases[-1]


class Start(NamedTuple):
    """A linear prediction, and the sd of what it misses."""

    weight: Any
    bias: Any
    sd: Any


class Places(NamedTuple):
    """What is learned of each ordered row, and added to its context."""

    offsets: list[Any]


class Encoder(eqx.Module):
    """Each table's rows pass through one network and are averaged, before a second network."""

    rows: list[Perceptron]
    places: Places
    head: Perceptron
    contexts: list[Any]
    start: Start

    @classmethod
    def of(
        cls, inputs: Inputs, contexts: list[Any], coded: Any, size: int, rng: np.random.Generator
    ) -> Self:
        widths = [x.shape[2] + c.shape[1] for x, c in zip(inputs.rows, contexts, strict=True)]
        rows = [Perceptron.of((n, _ROW_WIDTH, _ROW_WIDTH), rng, 2) for n in widths if n]
        width = max(_WIDTH, 4 * size)
        sizes = (inputs.overall.shape[1] + _ROW_WIDTH * len(rows), width, width, 2 * size)
        head = Perceptron.of(sizes, rng, 0.5)
        head.weights[0][: inputs.overall.shape[1]] *= 0.02  # most are noise, and slow to unlearn
        return cls(
            rows,
            Places([np.zeros(context.shape) for context in contexts]),
            head,
            contexts,
            _canonical_variates(inputs.overall, coded, size),
        )

    def __call__(self, inputs: Inputs) -> Any:
        xp, pooled = inputs.overall.__array_namespace__(), [inputs.overall]
        tables = zip(inputs.rows, self.contexts, self.places.offsets, strict=True)
        for network, (rows, context, place) in zip(
            self.rows, (table for table in tables if table[0].shape[1]), strict=True
        ):
            if context.size:
                context = xp.broadcast_to(context + place, (len(rows), *context.shape))
                rows = xp.concatenate([rows, context], axis=2)
            found = _bend(network(rows.reshape(-1, rows.shape[2])))
            pooled.append(found.reshape(*rows.shape[:2], -1).mean(1))
        weight, bias, sd = self.start
        # The gain shrinks the correction where least squares is precise. At zero it would stay.
        change, gain = xp.split(self.head(xp.concatenate(pooled, axis=1)), 2, axis=1)
        return inputs.overall @ weight + bias + sd * change * xp.exp(2 * xp.tanh(gain / 8))


class Density(eqx.Module):
    """Heads side by side, each the law of one coordinate given some numbers before it.

    A continuous law is a mixture of logistics, cut off at any bounds. Every array has an entry for
    each head on its first axis.
    """

    heads: Perceptron
    start: Start
    reads: Any  # 1 for each number that it is given, of the statistic and then the coordinates
    picks: Any  # 1 for its own coordinate
    bounds: Any  # low and high; None if no head has any
    levels: Any  # the coded values, then infinity; None if no head is discrete

    @classmethod
    def of(cls, given: Any, coded: Any, axes: list[Axis], rng: np.random.Generator) -> Self:
        """A head for each coordinate given the statistic, and then one for each without it."""
        known, size, count = np.hstack([given, coded]), given.shape[1], len(axes)
        picks, places = np.tile(np.eye(count, size + count, size), (2, 1)), np.arange(size + count)
        reads = places < picks.argmax(1)[:, None]
        reads[count:, :size] = False
        weight, bias, sd = np.zeros(reads.shape), *np.zeros((2, 2 * count, 1))
        levels = np.full((2 * count, MOST_LEVELS), np.inf)
        for j, axis in enumerate(axes * 2):
            found = _least_squares(known[:, reads[j]], coded[:, [j % count]])
            weight[j, reads[j]], bias[j], sd[j] = found.weight[:, 0], found.bias, found.sd
            levels[j, : len(axis.levels)] = axis.outer(np.arange(len(axis.levels)))
        sizes = (size + count, _DENSITY_WIDTH, _DENSITY_WIDTH, MOST_LEVELS)
        bounds = np.stack([axis.bounds for axis in axes * 2])
        return cls(
            Perceptron.of(sizes, rng, 0.1, (2 * count,)),
            Start(weight, bias, sd),
            1.0 * reads,
            picks,
            bounds if (np.abs(bounds) < UNBOUNDED).any() else None,
            levels if (levels < np.inf).any() else None,
        )

    def only(self, heads: slice) -> Self:
        return jax.tree.map(lambda x: x[heads], self)

    def log_density(self, known: Any) -> Any:
        """Shaped (heads, data sets)."""
        xp, special = _namespaces(known)
        outputs, value = self._outputs(known), (self.picks @ known.T)[:, None]
        logits, loc, log_scale = self._mixture(known, outputs)
        z = xp.abs(value - loc) * xp.exp(-log_scale)
        terms = logits - z - 2 * xp.log1p(xp.exp(-z)) - log_scale
        if self.bounds is not None:
            low, high = self._ends(loc, log_scale)
            terms += xp.logaddexp(-high, 0) + xp.logaddexp(low, 0) - xp.log(-xp.expm1(low - high))
        found = special.logsumexp(terms, axis=1) - special.logsumexp(logits, axis=1)
        if self.levels is None:
            return found
        is_own = xp.abs(self.levels[..., None] - value) < 1e-3
        chosen = xp.where(is_own, self._log_chances(outputs), 0).sum(1)
        return xp.where(self.levels[:, :1] < np.inf, chosen, found)

    def ranks(self, known: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each coordinate's place in its law, which is uniform if that is right."""
        outputs, value = self._outputs(known), (self.picks @ known.T)[:, None]
        logits, loc, log_scale = self._mixture(known, outputs)
        at = scipy.special.expit((value - loc) / np.exp(log_scale))
        low, high = scipy.special.expit(self._ends(loc, log_scale))
        found = (scipy.special.softmax(logits, 1) * (at - low) / (high - low + 1e-300)).sum(1)
        if self.levels is None:
            return found
        gaps = self.levels[..., None] - value
        below = (gaps < -1e-3) + (np.abs(gaps) < 1e-3) * rng.random(value.shape)
        chances = np.exp(self._log_chances(outputs))
        return np.where(self.levels[:, :1] < np.inf, (chances * below).sum(1), found)

    def draw(self, known: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """From the law of its only head."""

        def pick(logits: np.ndarray) -> np.ndarray:
            cumulative = scipy.special.softmax(logits[0], 0).cumsum(0)
            return (cumulative[:-1] < rng.random(len(known))).sum(0)

        outputs = self._outputs(known)
        if self.levels is not None and self.levels[0, 0] < np.inf:
            levels = self.levels[0, self.levels[0] < np.inf]
            return levels[pick(outputs[:, : len(levels)])]
        logits, *laws = self._mixture(known, outputs)
        loc, log_scale = np.take_along_axis(np.stack(laws), pick(logits)[None, None, None], 2)
        low, high = self._ends(loc, log_scale)
        z = scipy.special.logit(rng.uniform(*scipy.special.expit([low, high])))
        return (loc + np.exp(log_scale) * np.clip(z, low, high)).ravel()

    def _outputs(self, known: Any) -> Any:
        """With the data sets last, along which the arithmetic that follows is vectorised."""
        return self.heads(known * self.reads[:, None]).swapaxes(1, 2)

    def _log_chances(self, outputs: Any) -> Any:
        xp, special = _namespaces(outputs)
        return special.log_softmax(xp.where(self.levels[..., None] < np.inf, outputs, -1e9), axis=1)

    def _mixture(self, known: Any, outputs: Any) -> tuple[Any, Any, Any]:
        xp, (weight, bias, sd) = known.__array_namespace__(), self.start
        logits, shift, stretch = xp.split(outputs, 3, axis=1)
        shift = shift + np.linspace(-1.5, 1.5, _COMPONENTS, dtype=np.float32)[:, None]
        log_scale = xp.log(sd)[:, None] + 8 * xp.tanh(stretch / 8)
        loc = (weight @ known.T + bias)[:, None] + xp.exp(log_scale) * shift
        return logits, loc, log_scale - 1.2

    def _ends(self, loc: Any, log_scale: Any) -> Any:
        bounds = np.array([[-np.inf, np.inf]]) if self.bounds is None else self.bounds
        return (bounds.T[..., None, None] - loc) * loc.__array_namespace__().exp(-log_scale)


class Learned(eqx.Module):
    encoder: Encoder | None  # None for a statistic that is given
    density: Density

    @property
    def posterior(self) -> Density:
        return self.density.only(slice(len(self.density.picks) // 2))

    def log_densities(self, inputs: Any, coded: Any) -> Any:
        """Of each data set's quantity: one row given the statistic, and one given nothing."""
        given = inputs if self.encoder is None else self.encoder(inputs)
        known = coded.__array_namespace__().concatenate([given, coded], axis=1)
        return self.density.log_density(known).reshape(2, -1, len(coded)).sum(1)

    def sample(self, given: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        size, count = given.shape[1], len(self.density.picks) // 2
        known = np.pad(given, ((0, 0), (0, count)))
        for j in range(count):
            known[:, size + j] = self.density.only(slice(j, j + 1)).draw(known, rng)
        return known[:, size:]


class Packed(eqx.Module):
    """The trained arrays as one vector, whose optimiser compiles far faster than one for each."""

    vector: Any
    structure: Any = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @classmethod
    def split(cls, learned: Learned) -> tuple[Self, Learned]:
        """And the arrays that stay as they are."""

        def is_trained(node: Any) -> bool:
            return isinstance(node, Perceptron | Places)

        trained, fixed = eqx.partition(learned, is_trained, is_leaf=is_trained)
        leaves, structure = jax.tree.flatten(trained)
        vector = np.concatenate([x.ravel() for x in leaves])
        return cls(vector, structure, tuple(x.shape for x in leaves)), fixed

    def join(self, fixed: Learned) -> Learned:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])[:-1]
        parts = self.vector.__array_namespace__().split(self.vector, ends)
        leaves = [x.reshape(shape) for x, shape in zip(parts, self.shapes, strict=True)]
        return eqx.combine(fixed, self.structure.unflatten(leaves))


def _namespaces(x: Any) -> tuple[Any, Any]:
    return x.__array_namespace__(), scipy.special if isinstance(x, np.ndarray) else jax.nn


def _bend(x: Any) -> Any:
    """A smooth ramp, of operations that cost far less than an exponential."""
    xp, ramp = x.__array_namespace__(), 0.5 + 0.25 * x
    if xp is np:
        return x * np.clip(ramp, 0, 1, out=ramp)
    return xp.where(x > 2, x, xp.where(x > -2, x * ramp, 0))  # with a simpler gradient than clip


def _least_squares(x: np.ndarray, y: np.ndarray) -> Start:
    """Each column in two passes: the second weighs each simulation by its predicted precision."""
    design, ridge = np.column_stack([np.ones(len(x)), x]), 1e-8 * np.eye(1 + x.shape[1])
    inverse = np.linalg.inv(design.T @ design / len(x) + ridge) / len(x)
    found = inverse @ (design.T @ y)
    sizes = np.log(np.abs(y - design @ found) + 1e-9)
    spreads = design @ (inverse @ (design.T @ (sizes - sizes.mean(0))))
    for j in np.flatnonzero(spreads.std(0) > 0.3 + 2 * math.sqrt(x.shape[1] / len(x))):
        weights = np.exp(-2 * np.clip(spreads[:, j], -3, 3))
        weighted = design.T * weights / weights.sum()
        found[:, j] = np.linalg.solve(weighted @ design + ridge, weighted @ y[:, j])
    sd = (y - design @ found).std(0) * len(x) / max(len(x) - x.shape[1], len(x) / 10)
    return Start(found[1:], found[0], np.maximum(sd, 1e-5))


def _canonical_variates(x: np.ndarray, y: np.ndarray, size: int) -> Start:
    """The linear functions of x that say most of y."""
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(y.T)))
    whitened = y @ (axes / np.sqrt(np.maximum(variances, 1e-9)))
    linear = _least_squares(x, whitened)
    turn = np.linalg.eigh(np.atleast_2d(np.cov((x @ linear.weight).T)))[1][:, ::-1][:, :size]
    # The statistic is to rise with the entry that each direction leans on most.
    leans = axes * np.sqrt(np.maximum(variances, 0)) @ turn
    turn = turn * np.sign(leans[np.abs(leans).argmax(0), np.arange(turn.shape[1])])
    weight, bias, sd = _least_squares(x, whitened @ turn)
    is_strong = (1 - sd**2 > _WEAK) & (variances[::-1][:size] > 1e-9)
    extra = (0, size - len(sd))
    return Start(
        np.pad(weight * is_strong, ((0, 0), extra)),
        np.pad(bias * is_strong, extra),
        np.pad(np.where(is_strong, sd, 1), extra, constant_values=1),
    )
