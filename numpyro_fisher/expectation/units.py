"""The independent units of a joint density: its rows, its groups, or the whole of it.

They are found by moving hidden values and seeing which terms change, so they hold however the
model indexes its latents.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.expectation.joint import Density, Hidden, Joint

_MOST_STATES = 256
_MOST_COORDINATES = 2000  # of one unit
_MOST_ENTRIES = 100_000_000  # in the covariances of all units and states
_LEAST_GROUPS = 40  # for a sandwich over them


@dataclass(frozen=True)
class Units:
    """Tables have a row for each unit, and hold places in the hidden vector, or -1."""

    of_term: np.ndarray
    slots: np.ndarray  # continuous
    choices: np.ndarray  # discrete
    levels: np.ndarray  # of each choice
    rows: np.ndarray  # how many rows of data each has
    row_groups: dict[str, np.ndarray]  # by site, the group that each row reads, or -1

    @property
    def count(self) -> int:
        return len(self.slots)

    @cached_property
    def num_states(self) -> np.ndarray:
        return self.levels.prod(1, dtype=float)

    @property
    def is_grouped(self) -> bool:
        return bool(self.rows.max() > 1)

    def suit_a_sandwich(self, dim: int) -> bool:
        effective = self.rows.sum() ** 2 / max(self.rows @ self.rows, 1)
        return not self.is_grouped or effective >= max(_LEAST_GROUPS, 3 * dim)

    def totals(self, terms: np.ndarray) -> np.ndarray:
        return np.bincount(self.of_term, terms, self.count)

    def place(self, hidden: np.ndarray, continuous: Any, state: Any) -> np.ndarray:
        """``hidden`` with these values in each unit, and the choices that ``state`` numbers."""
        placed = np.append(hidden, 0.0)  # padding lands on the last entry
        placed[self.slots] = continuous
        if self.choices.size:
            strides = np.cumprod(self.levels, 1) // self.levels
            placed[self.choices] = np.reshape(state, (-1, 1)) // strides % self.levels
        return placed[:-1]

    def gather(self, hidden: np.ndarray) -> np.ndarray:
        return np.where(self.slots >= 0, hidden[..., self.slots], 0.0)


def changed_terms(density: Density, base: np.ndarray, site: Hidden, chosen: Any) -> np.ndarray:
    """Which terms change when the chosen coordinates of a site do."""
    moved, own = base.copy(), site.coordinates
    wobble = 0.37 + 0.2 * np.cos(own)  # uneven, so that differences between them change too
    step = (base[own] + 1) % site.levels if np.any(site.levels) else base[own] + wobble
    moved[own] = np.where(chosen, step, base[own])
    before, after = density(np.stack([base, moved]))[0]
    return (before != after) & ~(np.isnan(before) & np.isnan(after))


def find_units(joint: Joint, density: Density, rng: np.random.Generator) -> Units:
    bases = [joint.example[1]]
    for _ in range(3 * any(np.any(site.levels) for site in joint.hidden)):
        bases.append(_rechosen(joint, rng))  # a choice can switch a dependence off
    terms, gradient = (x[0] for x in density(np.stack([bases[0]] * 2)))
    edges, starts, row_groups, is_whole = [], [len(terms)], {}, False
    for site in joint.hidden:
        group, is_tangled = _groups_read(density, bases, site)
        read = np.flatnonzero(group >= 0)
        edges.append((read, starts[-1] + group[read]))
        starts.append(starts[-1] + site.groups.max() + 1)
        row_groups[site.name], is_whole = group[: joint.num_rows], is_whole or is_tangled
    ends = np.hstack([np.zeros((2, 0), int), *map(np.stack, edges)])
    graph = sparse.coo_array((np.ones(ends.shape[1]), ends), shape=(starts[-1],) * 2)
    labels = csgraph.connected_components(graph, directed=False)[1] * (not is_whole)
    size = len(bases[0])
    unit, levels = np.full(size, -1), np.zeros(size, int)
    for site, start in zip(joint.hidden, starts, strict=False):
        unit[site.coordinates], levels[site.coordinates] = labels[start + site.groups], site.levels
    of_term = labels[: len(terms)]
    unit[(unit > of_term.max()) | ((levels == 0) & (gradient == 0))] = -1  # nothing reads these
    if not _is_separated(joint, density, unit, of_term, rng):
        unit, of_term = np.minimum(unit, 0), 0 * of_term
    count = of_term.max() + 1
    slots, choices = (_table(np.where(x, unit, -1), count) for x in (levels == 0, levels > 0))
    rows = np.bincount(of_term[: joint.num_rows], minlength=count)
    found = Units(
        of_term, slots, choices, np.where(choices >= 0, levels[choices], 1), rows, row_groups
    )
    _refuse_oversized(joint, found)
    return found


def _rechosen(joint: Joint, rng: np.random.Generator) -> np.ndarray:
    hidden = joint.example[1].copy()
    for site in joint.hidden:
        if np.any(site.levels):
            hidden[site.coordinates] = rng.integers(site.levels, size=len(site.coordinates))
    return hidden


def _groups_read(
    density: Density, bases: list[np.ndarray], site: Hidden
) -> tuple[np.ndarray, bool]:
    """The group that each term reads, spelt out bit by bit, and whether any reads several."""

    def changed(chosen: Any) -> np.ndarray:
        return np.any([changed_terms(density, base, site, chosen) for base in bases], 0)

    group: Any = 0
    is_read: Any = False
    for bit in range(max(int(site.groups.max()).bit_length(), 1)):
        ones, zeros = (changed((site.groups >> bit & 1) == value) for value in (1, 0))
        if (ones & zeros).any():
            return np.full(len(ones), -1), True
        group, is_read = group + (ones << bit), is_read | ones | zeros
    return np.where(is_read, np.minimum(group, site.groups.max()), -1), False


def _is_separated(
    joint: Joint, density: Density, unit: np.ndarray, of_term: np.ndarray, rng: np.random.Generator
) -> bool:
    """A last check on fresh values: moving half of the units leaves the other half alone."""
    base, moves = _rechosen(joint, rng), np.append(rng.random(of_term.max() + 1) < 0.5, False)
    return not any(
        (changed_terms(density, base, site, moves[unit[site.coordinates]]) & ~moves[of_term]).any()
        for site in joint.hidden
    )


def _table(unit: np.ndarray, count: int) -> np.ndarray:
    members = np.flatnonzero(unit >= 0)
    members = members[np.argsort(unit[members], kind="stable")]
    sizes = np.bincount(unit[members], minlength=count)
    if count * sizes.max() > _MOST_ENTRIES:
        raise ModelError(
            f"One group has {sizes.max():,} hidden values among {count:,} groups, which is too "
            "uneven to batch. Use FisherVI, with priors on the parameters."
        )
    table = np.full((count, sizes.max()), -1)
    table[np.arange(sizes.max()) < sizes[:, None]] = members
    return table


def _refuse_oversized(joint: Joint, units: Units) -> None:
    states, size = units.num_states.max(), units.slots.shape[1]
    if states > _MOST_STATES:
        names = [site.name for site in joint.hidden if np.any(site.levels)]
        raise ModelError(
            f"The hidden values of {quoted(names)} have {states:.3g} joint states within one "
            f"independent unit, and the limit is {_MOST_STATES}. Sum them out in the model, or use "
            "FisherVI, which sums out chains and trees of discrete latents."
        )
    if size > _MOST_COORDINATES or units.count * states * size**2 > _MOST_ENTRIES:
        names = [site.name for site in joint.hidden if not np.any(site.levels)]
        raise ModelError(
            f"{quoted(names)} has {size:,} hidden values that depend on each other, in each of up "
            f"to {units.count:,} units. The limits are {_MOST_COORDINATES:,} values, and "
            f"{_MOST_ENTRIES:,} for units times values squared. Use FisherVI, with priors on the "
            "parameters."
        )
