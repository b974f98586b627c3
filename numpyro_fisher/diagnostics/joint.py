"""A joint distance that keeps its power among many parameters: W1 along the worst direction.

Directions are proposed from one half of the draws and measured on the other, so that searching
for them adds no bias. Exact transport in 100 dimensions is almost all noise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numpyro_fisher.diagnostics import marginals
from numpyro_fisher.results.draws import Sample

_DRAWS_FOR_EACH = 4  # dimension, for a dense whitening
_COLLINEAR = 1e-9
_POWER_STEPS = 8


class Sliced(NamedTuple):
    value: float
    noise_floor: float
    differs: bool


def max_sliced(sample: Sample, reference: Sample, sites: Sequence[str]) -> Sliced:
    tables = _standardised(sample, reference, sites)
    if not tables[0].shape[1]:
        return Sliced(0.0, 0.0, False)
    halves, found = [np.array_split(table, 2) for table in tables], []
    for proposing, measuring in ((0, 1), (1, 0)):
        directions = _directions(*(half[proposing] for half in halves))
        own, other = (np.asarray(half[measuring] @ directions.T, float) for half in halves)
        sizes = (
            side.ess(np.asarray(x @ directions.T, float)) / 2
            for side, x in zip((sample, reference), tables, strict=True)
        )
        each = marginals.distances(own, other, *sizes)
        worst = np.argmax(np.nan_to_num(each["w1"] - 2 * each["noise_floor"], nan=-np.inf))
        found.append([each[name][worst] for name in ("w1", "noise_floor", "excess")])
    value, floor, excess = np.mean(found, 0)
    return Sliced(float(value), float(floor), bool(excess > marginals.alarm_level(len(directions))))


def _standardised(sample: Sample, reference: Sample, sites: Sequence[str]) -> list[np.ndarray]:
    """The scalars that vary. Single precision halves the memory where that matters."""
    width = sum(reference.values[name][0].size for name in sites)
    dtype = np.float32 if width > 1000 else float
    tables, filled = [np.empty((side.count, width), dtype) for side in (sample, reference)], 0
    for pair in marginals.paired_columns(sample, reference, sites):
        varies = ~marginals.is_constant(pair[1])
        centre, scale = np.median(pair[1], 0)[varies], marginals.robust_scale(pair[1])[varies]
        for table, part in zip(tables, pair, strict=True):
            table[:, filled : filled + len(scale)] = (part[:, varies] - centre) / scale
        filled += len(scale)
    return [table[:, :filled] for table in tables]


def _directions(own: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Rows along which the means, or the spreads, differ most."""
    dim, gap = own.shape[1], own.mean(0) - reference.mean(0)
    spreads = own.std(0) + 1e-9, reference.std(0) + 1e-9
    shift, stretch = np.abs(gap) / np.maximum(*spreads), np.abs(np.log(spreads[0] / spreads[1]))
    noise = np.sqrt(2 * np.log(dim) * (1 / len(own) + 1 / len(reference)))
    axes = np.arange(dim) == np.array([[shift.argmax()], [stretch.argmax()]])
    found = [*axes, gap * (shift >= min(noise, shift.max())) / spreads[1] ** 2]
    if _DRAWS_FOR_EACH * dim > min(len(own), len(reference)):
        found += [gap / spreads[1] ** 2, *(_principal(x) for x in (own, reference))]
    else:
        covariances = [
            np.atleast_2d(np.cov(x.T)) / np.outer(spreads[1], spreads[1]) for x in (own, reference)
        ]
        values, vectors = np.linalg.eigh(sum(covariances))
        kept = values > _COLLINEAR * dim
        root = vectors[:, kept] / np.sqrt(values[kept])
        shares, turns = np.linalg.eigh(root.T @ covariances[1] @ root)
        root = root @ turns / spreads[1][:, None]
        found += [root @ (gap @ root / np.maximum(shares, _COLLINEAR)), *root.T[:1], *root.T[-1:]]
    directions = np.array(found, own.dtype)
    return directions[np.abs(directions).max(1) > 0]


def _principal(table: np.ndarray) -> np.ndarray:
    vector, mean = np.ones(table.shape[1], table.dtype), table.mean(0)
    vector += np.random.default_rng(0).standard_normal(len(vector))
    for _ in range(_POWER_STEPS):
        vector = (table @ vector - mean @ vector) @ table
        vector /= np.linalg.norm(vector) + 1e-30
    return vector
