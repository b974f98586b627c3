"""How the density of one observed site depends on the data of another.

A row's score is that of its joint density, so where ``y`` is modelled given ``x``, moving ``x``
must move the terms of ``y`` in the same row, and in no other: lagged copies stay fixed. The model
may read ``x`` from its site or from any array that holds the same column, and both are moved.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core import jaxprs
from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model import factors, replay
from numpyro_fisher.model.fields import Field, Subject
from numpyro_fisher.model.replay import Message

_PROBED_ROWS = 8
_MOST_COLOURS = 13
_FACTOR = "factor "
_ROUGH = {
    *("abs", "sign", "sqrt", "pow", "max", "min", "clamp", "lt", "le", "gt", "ge", "sort"),
    *("floor", "ceil", "round", "rem", "reduce_max", "reduce_min", "argmax", "argmin"),
}


class Copy(NamedTuple):
    """Where an input of the model holds one column of a field."""

    input: int
    column: int


@dataclass(frozen=True, eq=False)
class Link:
    """The fields whose terms move with one field's values."""

    children: tuple[int, ...]
    copies: tuple[Copy, ...]
    positions: list[np.ndarray]  # of each copy, flat
    colours: int  # rows this far apart can move together without seeing each other


class Links:
    """For each field, its ``Link`` if it has one, and what its score holds fixed."""

    def __init__(self, subject: Subject, fields: list[Field]) -> None:
        self._subject, self._fields = subject, fields
        self._trace(subject.model.bound.data)
        self._refuse_factors()
        self.given: list[set[str]] = [set() for _ in fields]
        self.of: dict[int, Link] = {}
        self.dependents: dict[int, list[int]] = {}  # the fields that are modelled given each
        for i, field in enumerate(fields):
            if self._reads_past(field):
                self.given[i].add("past")
        if len(fields) > 1:
            self._link()

    @cached_property
    def may_be_rough(self) -> bool:
        """Whether the data reaches any operation that can put a kink or an edge in a density."""
        found = []

        def visit(primitive: str, operands: list[frozenset[bool]], _: Any) -> None:
            found.append(primitive in _ROUGH and any(operands))

        labels = [frozenset({True} if x else ()) for x in self._continuous_inputs()]
        jaxprs.propagate(self._program.jaxpr, labels, visit)
        return any(found)

    @property
    def is_quadratic(self) -> bool:
        """Whether the log density is a polynomial of degree two in the continuous data."""
        return jaxprs.degree(self._program.jaxpr, self._continuous_inputs()) <= 2

    def _continuous_inputs(self) -> list[bool]:
        start, count = len(self._program.constants), len(self._fields)
        copied = {copy.input for link in self.of.values() for copy in link.copies}
        inputs = [i in copied for i in range(len(self._inputs))]
        own = [not field.is_discrete for field in self._fields]
        seen = [flag and i in self.of for i, flag in enumerate(own)]
        unknowns = [False] * (len(jax.tree.leaves(self._program.point)) - 2 * count)
        return [*inputs[:start], *unknowns, *seen, *own, *inputs[start:]]

    def shared(self) -> Any:
        """The arrays that ``moved_terms`` needs."""
        if not self.of:
            return None
        values = [field.values for field in self._fields]
        return self._inputs, values, {i: link.positions for i, link in self.of.items()}

    def updated(self, shared: Any, data: dict[int, Any], values: dict[str, Any]) -> Any:
        """``shared``, with other values in some of the model's arrays and of the fields."""
        if shared is None:
            return None
        start = len(self._program.constants)
        inputs = [data.get(i - start, x) for i, x in enumerate(shared[0])]
        pairs = zip(self._fields, shared[1], strict=True)
        return inputs, [values.get(field.name, old) for field, old in pairs], shared[2]

    def factor_reads(self) -> dict[str, Any]:
        """For each factor, a flag for each part of the point that it reads."""
        names = [name for name in self._reads if name.startswith(_FACTOR)]
        return {name.removeprefix(_FACTOR): self._reads[name][0][0] for name in names}

    def moved_terms(self, index: int, point: Any, shared: Any, rows: jax.Array) -> list[jax.Array]:
        """The terms of each child, with each row as if that row alone had these values."""
        link, values = self.of[index], shared[1][index]
        if link.colours == 1:
            return self._terms(index, link, point, shared, rows)

        def of_colour(colour: jax.Array) -> list[jax.Array]:
            moves = (jnp.arange(len(values)) % link.colours == colour)[:, None]
            terms = self._terms(
                index, link, point, shared, jnp.where(moves[..., None], rows, values)
            )
            return [jnp.where(moves, child, 0.0) for child in terms]

        return [x.sum(0) for x in jax.vmap(of_colour)(jnp.arange(link.colours))]

    def _trace(self, data: Any) -> None:
        subject, fields = self._subject, self._fields
        single = {n: i for i, f in enumerate(fields) for n in f.aliases if len(f.sites) == 1}

        def terms(point: Any, data: Any) -> dict[str, Any]:
            unknowns, seen, own = point
            choose = subject.chooser(unknowns)

            def choose_or_show(site: Message, step: Any) -> Any:
                if (i := single.get(site["name"])) is None:
                    return choose(site, step)
                value = fields[i].to_site(seen[i])
                return value if step is None else value[step]

            sites = subject.model.trace(choose_or_show, data)
            found = {f.name: f.log_terms(sites, x) for f, x in zip(fields, own, strict=True)}
            return found | {
                _FACTOR + name: replay.log_terms(site)
                for name, site in sites.items()
                if factors.is_factor(site)
            }

        values = [field.values for field in fields]
        self._program = Program(terms, (subject.example, values, values), data)
        self._inputs = [np.asarray(x) for x in (*self._program.constants, *data)]
        self._reads = self._program.reads()

    def _read_by(self, name: str) -> Iterator[tuple[int, np.ndarray]]:
        return ((i, x) for i, x in enumerate(self._inputs) if self._reads[name][1][i])

    def _sees(self, name: str, index: int) -> bool:
        return self._reads[name][0][1][index]

    def _refuse_factors(self) -> None:
        columns = [field.values[:, 0, 0] for field in self._fields]
        for name in (name for name in self._reads if name.startswith(_FACTOR)):
            (unknowns, seen, _), _ = self._reads[name]
            arrays = [x for _, x in self._read_by(name) if x.size > 1]
            is_data = any(find_column(x, column) for x in arrays for column in columns)
            if any(seen) or (is_data and any(jax.tree.leaves(unknowns))):
                raise factors.create_data_error(name.removeprefix(_FACTOR))

    def _reads_past(self, field: Field) -> bool:
        column = field.values[:, 0, 0]
        if len(column) < 3 or self._sees(field.name, self._fields.index(field)):
            return len(column) >= 3
        for _, array in self._read_by(field.name):
            is_table = array.size > len(column) == len(array) and array.size > field.values.size
            whole = len(find_column(array, column)) if is_table else 0
            if len(find_column(array, column[:-1])) > whole:
                return True
        return False

    def _link(self) -> None:
        fields, data = self._fields, self._subject.model.bound.data
        start = len(self._program.constants)
        candidates = {i: self._candidate(i) for i in range(len(fields))}
        whole = {
            copy.input - start
            for i, link in candidates.items()
            for copy in link.copies
            if not fields[i].is_discrete and self._inputs[copy.input].dtype.kind != "f"
        }
        if whole and min(whole) >= 0:  # integers have no derivative
            self._trace(tuple(x.astype(float) if i in whole else x for i, x in enumerate(data)))
            candidates = {i: self._candidate(i) for i in range(len(fields))}
        offsets = {i: self._offsets(i, link) for i, link in candidates.items() if link.children}
        for i, by_child in offsets.items():
            link, children, lags = candidates[i], [], set()
            for child, found in by_child.items():
                if found - {0}:
                    self.given[child].add("past")
                if self._reads_feature(fields[child], fields[i], link):
                    self.given[i].add("held")
                    self.dependents.setdefault(i, []).append(child)
                elif 0 in found:
                    self.dependents.setdefault(i, []).append(child)
                    is_mutual = 0 in offsets.get(child, {}).get(i, ())
                    if is_mutual or not self._is_conditional_density(fields[child]):
                        self.given[i].add("held")
                    children.append(child)
                    lags |= found - {0}
            colours = next((k for k in range(1, _MOST_COLOURS + 1) if all(x % k for x in lags)), 0)
            is_whole = any(self._inputs[c.input].dtype.kind != "f" for c in link.copies)
            if children and (not colours or (is_whole and not fields[i].is_discrete)):
                self.given[i].add("held")
            scoring = fields[i].sites[0].scoring
            if scoring == "joint" and "held" in self.given[i]:
                raise _create_joint_error(fields[i], [fields[j] for j in self.dependents[i]])
            if children and scoring == "conditional":
                self.given[i].add("held")
            if children and "held" not in self.given[i]:
                self.of[i] = Link(tuple(children), link.copies, link.positions, colours)

    def _candidate(self, index: int) -> Link:
        """Every field of the same rows that reads anything which could be this one's values."""
        field = self._fields[index]
        columns = field.values.reshape(len(field.values), -1).T
        counted = np.repeat(field.weights > 0, field.values.shape[2], axis=1).T
        children, found = [], {}
        for j, other in enumerate(self._fields):
            is_plain = all(len(f.sites) == 1 and not f.is_one_event for f in (field, other))
            if j == index or len(other.values) != len(field.values) or not is_plain:
                continue
            arrays = [(i, x) for i, x in self._read_by(other.name) if x.size >= len(field.values)]
            for i, array in arrays:
                for c, column in enumerate(columns):
                    for positions in find_column(array, column, counted[c]):
                        found[i, c, positions[0]] = positions
            if arrays or self._sees(other.name, index):
                children.append(j)
        return Link(tuple(children), tuple(Copy(*key[:2]) for key in found), [*found.values()], 1)

    def _terms(self, index: int, link: Link, point: Any, shared: Any, rows: Any) -> list[jax.Array]:
        inputs, values, positions = list(shared[0]), shared[1], shared[2][index]
        for (i, column), where in zip(link.copies, positions, strict=True):
            new = rows.reshape(len(rows), -1)[:, column].astype(inputs[i].dtype)
            inputs[i] = inputs[i].ravel().at[where].set(new).reshape(inputs[i].shape)
        seen = [rows if i == index else x for i, x in enumerate(values)]
        terms = self._program.apply((point, seen, values), inputs)
        return [terms[self._fields[child].name] for child in link.children]

    def _offsets(self, index: int, link: Link) -> dict[int, set[int]]:
        """For each child, how many rows away its terms change when one row here changes."""
        field = self._fields[index]
        if not link.copies and not any(
            self._sees(self._fields[j].name, index) for j in link.children
        ):
            return {child: set() for child in link.children}
        counted = np.flatnonzero(field.weights.any(1))
        rng = np.random.default_rng(0)
        probed, donors = rng.choice(counted, (2, 4 * _PROBED_ROWS))
        differs = (field.values[probed] != field.values[donors]).any((1, 2))
        if not differs.any():  # nearly constant, so take the rare value
            rare = np.abs(field.values - np.median(field.values, 0)).sum((1, 2)).argmax()
            donors[:] = rare
        order = np.argsort(~differs, kind="stable")[:_PROBED_ROWS]
        pairs = np.vstack([[0, 0], np.column_stack([probed, donors])[order]])

        def swapped(pair: jax.Array, shared: Any) -> list[jax.Array]:
            point, arrays = shared
            values = arrays[1][index]
            return self._terms(index, link, point, arrays, values.at[pair[0]].set(values[pair[1]]))

        arrays = (self._inputs, [f.values for f in self._fields], {index: link.positions})
        shared = (self._subject.example, arrays)
        terms = Batched(Program(swapped, pairs[0], shared), shared, len(pairs))(pairs)
        found = {}
        for child, x in zip(link.children, terms, strict=True):
            trial, row = np.nonzero(~np.isclose(x[1:], x[0], 1e-12, 0, equal_nan=True).all(-1))
            found[child] = set((row - pairs[1:, 0][trial]).tolist())
        return found

    def _is_conditional_density(self, child: Field) -> bool:
        """Whether its constant and its support stay put as what it is given moves."""
        is_normalised = child.name not in self._subject.model.survey.unnormalized
        return is_normalised and len(child.lower) == len(child.upper) == 1

    def _reads_feature(self, child: Field, parent: Field, link: Link) -> bool:
        """Whether the child reads a precomputed function of the parent, which would not follow."""
        count = len(parent.values)
        for i, array in self._read_by(child.name):
            if array.shape[:1] != (count,) or count < 10:
                continue
            table = array.reshape(count, -1).astype(float)
            copies = [
                p[0] for c, p in zip(link.copies, link.positions, strict=True) if c.input == i
            ]
            table = np.delete(table, copies, axis=1)
            for column in parent.values.reshape(count, -1).T:
                # Shuffled, so that ties do not keep the order of an array that is merely sorted.
                order = np.random.default_rng(0).permutation(count)
                by_parent = order[column[order].argsort()]
                steps = np.abs(np.diff(table[by_parent], axis=0))
                chance = np.abs(np.diff(table[order], axis=0)).mean(0)
                if (steps.mean(0) < min(0.3, 20 / count) * chance).any():
                    return True
        return False


def _create_joint_error(parent: Field, children: list[Field]) -> ModelError:
    return ModelError(
        f'scoring="joint" cannot differentiate {quoted(child.name for child in children)} in '
        f"{parent.name!r}: it is Unnormalized, has bounds that vary, feeds back, or reads an "
        f"integer copy or a precomputed function of {parent.name!r}. Compute such functions inside "
        'the model, or pass scoring="conditional".'
    )


def find_column(array: np.ndarray, column: np.ndarray, counted: Any = None) -> list[np.ndarray]:
    """The flat positions of each run of ``column`` along the first or last axis of ``array``."""
    count = len(column)
    known = np.arange(count) if counted is None else np.flatnonzero(counted)
    if not array.ndim or array.size < count or not len(known):
        return []
    flat, head, found = array.ravel(), known[:32], []
    for axis in {0, array.ndim - 1}:
        if array.shape[axis] >= count:
            stride = 1 if axis else array.size // len(array)
            room = np.arange(array.shape[axis] - count + 1)[:, None] * stride
            others = np.arange(array.size // array.shape[axis]) * (array.shape[axis] if axis else 1)
            starts = (room + others).ravel()
            starts = starts[(flat[starts[:, None] + stride * head] == column[head]).all(1)]
            for start in starts[:16]:
                if np.array_equal(flat[start + stride * known], column[known]):
                    found.append(start + stride * np.arange(count))
    return found
