"""W of a posterior's predictive density, in sample and leaving each row out.

The posterior is the leave-one-out posterior times the row's own density. So the derivatives of
the leave-one-out predictive are plain posterior means, which need no importance weights.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core import hyvarinen
from numpyro_fisher.core.compilation import Applied, Batched, Compiled, Program
from numpyro_fisher.sampling import importance
from numpyro_fisher.sampling.importance import MOST_PARETO_K
from numpyro_fisher.scoring.terms import Terms, View

Samples = Mapping[str, np.ndarray]
Controls = Mapping[int, np.ndarray]

BLOCKS = 20
_NUMBERS_PER_BATCH = 2**19
_CHECKED_RATIOS = 16


class Predictive(NamedTuple):
    held_out: np.ndarray
    fitted: np.ndarray
    mcse: float  # of the total held-out score


def features(view: View, _: Any) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """Two arrays whose posterior means give the predictive's W, or show how well they do."""
    if view.scale.field.is_discrete:
        log_density, log_ratios, _ = view.neighbours()
        return (jnp.exp(log_ratios), jnp.exp(2 * log_ratios)), log_density
    local = view.local()
    return (local.slope, local.square + local.curvature), local.log_density


def _sums(function: Applied, draws: Any, used: Any, levels: Any, powers: Any, controls: Any) -> Any:
    """For each field: weighted sums for leaving a row out, and for counting it twice."""

    def total(weights: jax.Array, x: jax.Array) -> jax.Array:
        return (weights.reshape(weights.shape + (1,) * (x.ndim - 2)) * x).sum(0)

    found = []
    for (*parts, log_density), level, power, control in zip(
        function.over(function, draws), levels, powers, controls, strict=True
    ):
        log_ratio = jnp.minimum(log_density - level, 200.0)
        left_out = used[:, None] * (1.0 if power is None else jnp.exp(power * log_ratio))
        tilts = (jnp.broadcast_to(left_out, log_ratio.shape), used[:, None] * jnp.exp(log_ratio))
        sums: list[Any] = [(w.sum(0), *(total(w, x) for x in parts)) for w in tilts]
        if control is not None:
            control = used[:, None, None] * control
            columns = (jnp.ones_like(log_ratio), control, *parts)
            sums.append(tuple(jnp.einsum("dnq,dn...->nq...", control, x) for x in columns))
        found.append((sums, log_density.max(0)))
    return found


class Averages:
    """Running sums over a posterior's draws, kept by block to give a Monte Carlo error.

    ``controls`` gives, by number of rows, how many variates of mean zero each row of each draw
    comes with. Regressing on them removes most of the error that a row's own latents cause.
    """

    def __init__(self, terms: Terms, count: int, controls: Mapping[int, int]) -> None:
        self._terms, shared = terms, terms.shared()

        def function(point: Any, shared: Any) -> list[Any]:
            sites = terms.trace(point, shared)
            found = [terms.visit(i, features, point, shared, sites) for i in range(len(shared[1]))]
            own = [
                terms.own_terms(i, density, shared, sites) for i, (_, density) in enumerate(found)
            ]
            by_length = terms.blocks(own, shared[2])
            return [(*pair, by_length[len(pair[0])]) for pair, _ in found]

        self._program = Program(function, terms.subject.example, shared)
        width = sum(math.prod(x.shape) for x, _, _ in self._program.output)
        block = math.ceil(count / BLOCKS)
        self._size = math.ceil(block / math.ceil(block * width / _NUMBERS_PER_BATCH))
        self._levels = [np.zeros(len(field.values)) for field in terms.fields]
        # A row with a weight below 1 is only partly in the posterior, and the rest is added here.
        shortfalls = [
            np.maximum(1 - counts, 0) * (counts > 0)
            for counts in map(terms.counts_of, terms.fields)
        ]
        self._powers = [x if x.any() else None for x in shortfalls]
        points = jax.tree.map(
            lambda x: np.empty((self._size, *x.shape), x.dtype), self._program.point
        )
        examples = {n: np.empty((self._size, n, width)) for n, width in controls.items()}
        arguments = (
            points,
            np.ones(self._size),
            self._levels,
            self._powers,
            self._by_field(examples),
        )
        self._compiled = Compiled(self._program, shared, _sums, arguments, self._size)
        self._blocks: list[Any] = []

    def add(self, draws: Samples, controls: Controls) -> None:
        count = len(next(iter(draws.values())))
        if not self._blocks:
            self._levels = [
                np.asarray(top) for _, top in self._run(draws, controls, np.arange(count))
            ]
            self._blocks = [None] * min(BLOCKS, count)
        for i, rows in enumerate(np.array_split(np.arange(count), len(self._blocks))):
            for start in range(0, len(rows), self._size):
                sums = [
                    jax.tree.map(np.asarray, x) for x, _ in self._run(draws, controls, rows[start:])
                ]
                old = self._blocks[i]
                self._blocks[i] = sums if old is None else jax.tree.map(np.add, old, sums)

    def predictive(self) -> Predictive:
        terms, count, total = self._terms, len(self._blocks), self._total()
        weights = pair_weights(terms)

        def score(sums: list[Any], tilt: int) -> np.ndarray:
            parts = [
                _w(x[tilt] if tilt else _controlled(*x), pairs)
                for x, pairs in zip(sums, weights, strict=True)
            ]
            return terms.rows(parts, terms.weights, np)

        held_out, fitted = score(total, 0), score(total, 1)
        mean, totals = np.zeros_like(held_out), []
        for block in self._blocks:  # the jackknife, which also removes the bias of a squared mean
            rest = score(jax.tree.map(np.subtract, total, block), 0)
            mean += rest / count
            totals.append(terms.counts @ rest)
        held_out = count * held_out - (count - 1) * mean
        if any(field.is_one_event for field in terms.fields):  # no row has a density of its own
            fitted = np.full_like(fitted, np.nan)
        mcse = math.sqrt((count - 1) * np.var(totals))
        return Predictive(held_out, fitted, mcse)

    def heavy_tailed_sites(self, draws: Samples) -> list[str]:
        """Discrete sites whose probability ratios are too erratic for their means to be trusted."""
        names = []
        for i, ((count, first, second), *_) in enumerate(self._total()):
            if (pairs := pair_weights(self._terms)[i]) is None:
                continue
            counts = (pairs > 0) & (self._terms.weights[i] > 0)[..., None, None]
            share = np.where(counts, first**2 / (second * count.reshape(-1, 1, 1, 1)), 1.0).ravel()
            worst = np.argsort(share)[:_CHECKED_RATIOS]
            if (
                share[worst[0]] < 0.1
                and max(map(_pareto_k, self._ratios(draws, i, worst).T)) > MOST_PARETO_K
            ):
                names.append(self._terms.fields[i].name)
        return names

    def _ratios(self, draws: Samples, index: int, entries: np.ndarray) -> np.ndarray:
        def pick(point: Any, inputs: Any) -> jax.Array:
            return self._program.apply(point, inputs)[index][0].ravel()[entries]

        inputs = self._compiled.inputs
        program = Program(pick, self._terms.subject.example, inputs)
        return Batched(program, inputs, self._size)(dict(draws))

    def _run(self, draws: Samples, controls: Controls, rows: np.ndarray) -> Any:
        picked = np.resize(rows[: self._size], self._size)
        points, controls = jax.tree.map(lambda x: x[picked], (dict(draws), dict(controls)))
        used = (np.arange(self._size) < len(rows)).astype(float)
        return self._compiled.run(
            points, used, self._levels, self._powers, self._by_field(controls)
        )

    def _by_field(self, controls: Controls) -> list[np.ndarray | None]:
        pairs = zip(self._terms.fields, self._powers, strict=True)
        return [controls.get(len(f.values)) if power is None else None for f, power in pairs]

    def _total(self) -> list[Any]:
        return jax.tree.map(lambda *parts: sum(parts), *self._blocks)


def pair_weights(terms: Terms) -> list[np.ndarray | None]:
    """For each discrete field, the weight of each entry's neighbours."""
    return [
        np.stack([scale.move(placed, 0.0, k, np)[1] for k in range(scale.move_kinds)], -1)
        if scale.field.is_discrete
        else None
        for scale, placed in zip(terms.scales, terms.placed, strict=True)
    ]


def w_of_means(first: Any, second: Any, pairs: np.ndarray | None) -> Any:
    """Each entry's W under a mixture of densities, from the means of their ``features``."""
    if pairs is None:
        return hyvarinen.w(first**2, second - first**2)
    return hyvarinen.pairwise(1 - 1 / (1 + first), pairs).sum(-1)


def _controlled(sums: Any, _: Any, products: Any = None) -> tuple[np.ndarray, ...]:
    if products is None:
        return sums
    (count, *totals), (control, squares, *crossed) = sums, products
    mean = control / count[:, None]
    spread = squares - control[:, :, None] * mean[:, None]
    pull = np.einsum("nqr,nr->nq", np.linalg.pinv(spread, 1e-10, hermitian=True), control)
    lift = 1 + np.vecdot(pull, mean)
    return count, *(
        np.einsum("n,n...->n...", lift, x) - np.einsum("nq,nq...->n...", pull, product)
        for x, product in zip(totals, crossed, strict=True)
    )


def _w(sums: tuple[np.ndarray, ...], pairs: np.ndarray | None) -> np.ndarray:
    count, *totals = sums
    first, second = (x / count.reshape(-1, *(1,) * (x.ndim - 1)) for x in totals)
    return w_of_means(first, second, pairs).sum(-1)


def _pareto_k(ratios: np.ndarray) -> float:
    return importance.smooth(np.log(ratios)).pareto_k
