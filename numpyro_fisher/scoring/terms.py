"""W of each row of a model's data, as a function of the model's unknowns."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from numpyro_fisher.core import hyvarinen
from numpyro_fisher.core.compilation import Program
from numpyro_fisher.core.hyvarinen import Local, LogDensity
from numpyro_fisher.model.factors import classify_factors
from numpyro_fisher.model.fields import Field, Subject
from numpyro_fisher.model.links import Links
from numpyro_fisher.model.replay import Trace
from numpyro_fisher.model.unknowns import couples_rows
from numpyro_fisher.scoring import columns
from numpyro_fisher.scoring.columns import Column, Supports
from numpyro_fisher.scoring.scales import Placed, Scale


class View(NamedTuple):
    """One field's log density around its data, for one row or for all."""

    density: LogDensity
    scale: Scale
    placed: Placed
    joint: bool  # the density has one term for all factors
    rows: int

    def local(self, objective: str = "exact", noise: Any = None, noise_scale: Any = None) -> Local:
        at = self.placed.at
        if objective == "denoising":
            return hyvarinen.denoising(self.density, at, noise, noise_scale)
        if objective == "sliced":
            return hyvarinen.sliced(self.density, at, jnp.sign(noise))
        return hyvarinen.exact(self.density, at, joint=self.joint, rows=self.rows)

    def neighbours(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The log density, then for each entry and kind of move the log ratio and the weight."""
        at, here = self.placed.at, self.density(self.placed.at)

        def of_kind(kind: jax.Array) -> tuple[jax.Array, jax.Array]:
            def change(entry: jax.Array) -> jax.Array:
                moved = self.scale.move(self.placed, entry, kind)[0]
                return (self.density(moved) - here)[..., None]

            rows = self.rows * self.scale.move_kinds
            ratios = hyvarinen.by_entry(change, at, joint=self.joint, rows=rows)
            return ratios, self.scale.move(self.placed, 0.0, kind)[1]

        return here, *jax.vmap(of_kind, out_axes=-1)(jnp.arange(self.scale.move_kinds))


class Terms:
    """A model's data in rows. Fields of one length share their rows, and the rest follow on."""

    def __init__(
        self, subject: Subject, fields: list[Field], *, standardize: bool, supports: Supports
    ) -> None:
        self.subject, self.declared, self.standardize = subject, fields, standardize
        with numpyro.validation_enabled(False):
            self.links = Links(subject, self.declared)
            self.prior_factors = classify_factors(subject.model, list(self.links.factor_reads()))
        self._lengths = list(dict.fromkeys(len(field.values) for field in self.declared))
        self._counts = {
            length: np.max([f.weights.max(1) for f in self.declared if len(f.values) == length], 0)
            for length in self._lengths
        }
        self.counts = np.concatenate(list(self._counts.values()))  # how often each row was seen
        self.block_starts = dict(zip(self._lengths, np.cumsum([0, *self._lengths]), strict=False))
        self.fields = self.declared
        if supports:
            pairs = zip(self.declared, self._columns(self.declared), strict=True)
            self.fields = [columns.narrowed(field, own, supports) for field, own in pairs]
        self.scales = [Scale(field) for field in self.fields]
        self.placed = [scale.place(standardize=standardize) for scale in self.scales]
        self.weights = [
            f.weights / np.maximum(self.counts_of(f), 1e-300)[:, None] for f in self.fields
        ]

    def condensed(self) -> Terms | None:
        """A few rows with the same total W, if that needs only the data's first two moments."""
        field, placed = self.fields[0], self.placed[0]
        count, size = len(placed.at), placed.at[0].size
        is_real = field.family == "line" and np.isinf(np.append(field.lower, field.upper)).all()
        is_plain = len(self.fields) == 1 and is_real and (self.weights[0] == 1).all()
        if not (
            is_plain and 4 * size < count and self._is_exchangeable() and self.links.is_quadratic
        ):
            return None
        flat, total = placed.at.reshape(count, -1), self.counts.sum()
        mean = self.counts @ flat / total
        values, vectors = np.linalg.eigh(
            np.atleast_2d(np.cov(flat.T, aweights=self.counts, ddof=0))
        )
        arms = (vectors * np.sqrt(size * np.maximum(values, 0))).T
        at = (mean + np.vstack([arms, -arms])).reshape(-1, *placed.at.shape[1:])
        small = copy.copy(self)
        small.counts, small.weights = np.full(len(at), total / len(at)), [np.ones(at.shape[:2])]
        small.fields = [replace(field, values=at * placed.spread, weights=small.weights[0])]
        small.placed = [placed._replace(at=at)]
        return small

    def _is_exchangeable(self) -> bool:
        found = []

        def look(point: Any, shared: Any) -> None:
            found.append(self.fields[0].row_form(self.trace(point, shared)))

        Program(look, self.subject.example, self.shared())
        return found[0] is not None and not found[0][1]

    def shared(self) -> Any:
        """Every array that the traced methods need."""
        return self.subject.model.bound.data, self.placed, self.weights, self.links.shared()

    def counts_of(self, field: Field) -> np.ndarray:
        return self._counts[len(field.values)]

    @cached_property
    def columns(self) -> list[list[Column]]:
        return self._columns(self.fields)

    @cached_property
    def counted_rows(self) -> np.ndarray:
        """The rows that count, in an order that every model of this data agrees on."""
        first: dict[int, str] = {}
        for field, own in zip(self.fields, self.columns, strict=True):
            length = len(field.values)
            first[length] = min(first.get(length, "g"), *(column.digest for column in own))
        blocks = sorted(self._lengths, key=first.__getitem__)
        return np.concatenate(
            [self.block_starts[n] + np.flatnonzero(self._is_seen(n)) for n in blocks]
        )

    @property
    def num_entries(self) -> int:
        pairs = zip(self.fields, self.placed, strict=True)
        return sum(np.count_nonzero(field.weights) * x.at.shape[2] for field, x in pairs)

    def table(self) -> np.ndarray:
        """Each row's unconstrained data, with a column's mean where it has no value there."""
        parts = []
        for placed in self.placed:
            own, start = (
                (placed.at * placed.spread).reshape(len(placed.at), -1),
                self.block_starts[len(placed.at)],
            )
            parts.append(np.tile(own.mean(0), (len(self.counts), 1)))
            parts[-1][start : start + len(own)] = own
        return np.hstack(parts)

    def _is_seen(self, length: int) -> np.ndarray:
        return np.any([f.seen.any((1, 2)) for f in self.declared if len(f.values) == length], 0)

    @cached_property
    def is_ordered(self) -> bool:
        """False if the rows were sorted by their outcome, which only looks like dependence."""
        steps = (np.diff(f.values[f.weights.all(1)], axis=0) for f in self.fields)
        return not any(((x >= 0).all(0) ^ (x <= 0).all(0)).any() for x in steps)

    def trace(self, point: Any, shared: Any) -> Trace:
        # Supports were checked with the data, and NumPyro's own guards would read as edges.
        with numpyro.validation_enabled(False):
            return self.subject.trace(point, shared[0])

    def blocks(self, parts: list[Any], weights: list[Any], xp: Any = jnp) -> dict[int, Any]:
        """Each row's total, by the length of its fields, from their (rows, factors) terms."""
        totals: dict[int, Any] = {}
        for field, part, weight in zip(self.fields, parts, weights, strict=True):
            weighted, length = xp.where(weight > 0, weight * part, 0.0).sum(-1), len(field.values)
            totals[length] = totals[length] + weighted if length in totals else weighted
        return totals

    def rows(self, parts: list[Any], weights: list[Any], xp: Any = jnp) -> Any:
        return xp.concatenate(list(self.blocks(parts, weights, xp).values()))

    def w(
        self, point: Any, shared: Any, sites: Trace, noise: Any, **options: Any
    ) -> tuple[Any, Any]:
        """Each row's W, and its log density up to a constant."""
        scores, densities = [], []
        for i, own in enumerate(noise or [None] * len(self.fields)):
            score, density = self.visit(i, partial(field_w, **options), point, shared, sites, own)
            scores.append(score.sum(-1))
            densities.append(self.own_terms(i, density, shared, sites))
        return self.rows(scores, shared[2]), self.rows(densities, shared[2])

    def w_of_subset(
        self, point: Any, shared: Any, subsets: dict[int, Any], noise: Any, **options: Any
    ) -> dict[int, Any]:
        """W of some rows of each length of field."""
        sites, job, scores, weights = self.trace(point, shared), partial(field_w, **options), [], []
        for i, field in enumerate(self.fields):
            rows = subsets[len(field.values)]
            scores.append(self.visit(i, job, point, shared, sites, noise[i], rows)[0].sum(-1))
            weights.append(shared[2][i][rows])
        return self.blocks(scores, weights)

    def own_terms(self, index: int, density: jax.Array, shared: Any, sites: Trace) -> jax.Array:
        """A field's share of the log likelihood, given what its view's density gave."""
        field, placed = self.fields[index], shared[1][index]
        if index in self.links.of:
            with numpyro.validation_enabled(False):
                return field.log_terms(sites, self.scales[index].constrain(placed, placed.at)[0])
        if field.is_one_event:
            return jnp.broadcast_to(density / len(field.values), field.weights.shape)
        return density

    def visit(
        self,
        index: int,
        job: Callable[[View, Any], tuple[Any, jax.Array]],
        point: Any,
        shared: Any,
        sites: Trace,
        extra: Any = None,
        subset: Any = None,
    ) -> tuple[Any, jax.Array]:
        """Run ``job(view, extra)`` on a field's rows, or on a subset of distinct ones.

        ``extra`` and the job's first result are trees of arrays that lead with (rows, factors,
        entries). Its second result has a term for each factor.
        """
        field, scale, placed = self.fields[index], self.scales[index], shared[1][index]
        count, is_linked = len(field.values), index in self.links.of
        row_form = None if is_linked else field.row_form(sites)

        def view(log_terms: Callable[[Any], Any], placed: Placed, rows: int) -> View:
            def density(at: jax.Array) -> jax.Array:
                values, log_jacobian = scale.constrain(placed, at)
                with numpyro.validation_enabled(False):
                    terms = log_terms(values) + log_jacobian
                return self._joined(index, terms, point, shared, values) if is_linked else terms

            return View(density, scale, placed, is_linked, rows)

        if row_form is not None:
            log_terms, params = row_form
            own = {k: x for k, x in placed._asdict().items() if len(x) == count}
            common = jax.tree.map(lambda x: x[0], placed)
            rows = count if subset is None else len(subset)

            def one(own: Any, params: Any, extra: Any) -> Any:
                terms = partial(log_terms, params=params)
                return job(view(terms, common._replace(**own), rows), extra)

            own, params = (own, params) if subset is None else _take((own, params), subset)
            return jax.vmap(one)(own, params, extra)

        if subset is not None:
            extra = jax.tree.map(
                lambda x: jnp.zeros((count, *x.shape[1:])).at[subset].set(x), extra
            )
        whole = partial(field.log_terms, sites)
        if field.is_one_event:

            def flat(x: Any) -> Any:
                return jnp.broadcast_to(x, placed.at.shape).reshape(1, 1, -1)

            by_entry, terms = job(
                view(whole, jax.tree.map(flat, placed), 1), jax.tree.map(flat, extra)
            )
            by_entry = jax.tree.map(lambda x: x.reshape(placed.at.shape + x.shape[3:]), by_entry)
            found = by_entry, jnp.broadcast_to(terms, (count, 1))
        else:
            found = job(view(whole, placed, count), extra)
        return found if subset is None else _take(found, subset)

    def _joined(self, index: int, own: Any, point: Any, shared: Any, values: Any) -> Any:
        """A row's own terms, with those of the sites that are modelled given it."""
        children = self.links.of[index].children
        moved = self.links.moved_terms(index, point, shared[3], values)
        pairs = zip((index, *children), (own, *moved), strict=True)
        return sum(jnp.where(shared[2][i] > 0, x, 0.0).sum(-1, keepdims=True) for i, x in pairs)

    def _columns(self, fields: list[Field]) -> list[list[Column]]:
        coupled = couples_rows(self.subject.model.survey, self.subject.latents)
        return [
            columns.describe(
                field,
                self._is_seen(len(field.values)),
                given | {"others"} if coupled or field.is_one_event else given,
            )
            for field, given in zip(fields, self.links.given, strict=True)
        ]


def field_w(view: View, noise: Any, **options: Any) -> tuple[jax.Array, jax.Array]:
    """Each entry's W, and each factor's log density."""
    if view.scale.field.is_discrete:
        log_density, log_ratios, weights = view.neighbours()
        scores = hyvarinen.pairwise(jax.nn.sigmoid(log_ratios), weights).sum(-1)
    else:
        log_density, _, square, curvature = view.local(noise=noise, **options)
        scores = hyvarinen.w(square, curvature)
    return scores, log_density


def _take(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda x: x[rows], tree)
