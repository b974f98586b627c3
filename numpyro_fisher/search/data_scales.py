"""Search ranges and initial points in the units of the data.

A curve's midpoint or width has the units of a predictor, whatever its prior says.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from numpyro_fisher.search.domain import Domain
from numpyro_fisher.search.space import SearchSpace

_MIN_COLUMN_LENGTH, _MAX_ARRAY_COLUMNS = 5, 16
_MAX_RANGES = 3
_POINT_COUNT, _MAX_MOVED = 384, 6


def collect_columns(arrays: Iterable[Any]) -> list[np.ndarray]:
    """The distinct, non-constant numeric columns of the data, in the order of ``arrays``."""
    columns = {}
    for array in map(np.asarray, arrays):
        if array.dtype.kind in "iuf" and array.ndim and max(array.shape) >= _MIN_COLUMN_LENGTH:
            table = np.moveaxis(array, np.argmax(array.shape), -1).reshape(-1, max(array.shape))
            for column in table[:_MAX_ARRAY_COLUMNS].astype(float):
                is_finite = np.isfinite(column)
                if is_finite.any() and np.ptp(column[is_finite]) > 0:
                    filled = np.where(is_finite, column, np.median(column[is_finite]))
                    columns[filled.min(), filled.max()] = filled
    return list(columns.values())


def generate_data_spaces(
    space: SearchSpace, columns: list[np.ndarray], coordinates: np.ndarray
) -> Iterator[SearchSpace]:
    """For each column's range, lines along the real ``coordinates`` whose priors miss it."""
    coordinates = coordinates[~space.is_logarithmic[coordinates]]
    scanned = [space]
    for column in columns:
        location, scale = (column.max() + column.min()) / 2, np.ptp(column) / 3
        is_covered = [
            (np.abs(x.location - location) + 1.5 * scale < 3 * x.scale) & (x.scale < 10 * scale)
            for x in scanned
        ]
        uncovered = coordinates[~np.any(is_covered, 0)[coordinates]]
        if len(uncovered) and len(scanned) <= _MAX_RANGES:
            sites = [np.intersect1d(site, uncovered) for site in space.sites]
            ones = np.ones_like(space.scale)
            scanned.append(
                SearchSpace(
                    location * ones,
                    scale * ones,
                    space.is_logarithmic,
                    [site for site in sites if len(site)],
                    [],
                )
            )
            yield scanned[-1]


def draw_data_points(
    domain: Domain,
    columns: list[np.ndarray],
    centre: np.ndarray,
    indices: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Points at which a few of ``indices`` take values, widths or rates from the columns."""
    shape, outcome = (_POINT_COUNT, _MAX_MOVED), domain.outcome
    # A peak lies at a row whose outcome is extreme.
    extremes = np.argsort(-np.abs(outcome - np.median(outcome)))
    rows = extremes[(len(outcome) * rng.random((_POINT_COUNT, 1)) ** 6).astype(int)]
    values, widths = np.zeros(shape), np.ones(shape)
    sources = rng.integers(max(len(columns), 1), size=shape)
    for source, column in enumerate(columns):
        drawn = column[rows] if len(column) == len(outcome) else rng.choice(column, shape)
        values = np.where(sources == source, drawn, values)
        widths = np.where(sources == source, column.std(), widths)
    widths *= 10 ** rng.uniform(-2, 0.7, shape)
    widths = np.where(rng.random(shape) < 0.7, widths, 1 / widths)
    moved = rng.choice(indices, shape)
    values = np.where(rng.random(shape) < 0.6, values, widths)
    values = np.where(domain.space.is_logarithmic[moved], np.log(widths), values)
    from_prior = domain.space.compute_quantiles(rng.uniform(0.005, 0.995, shape), moved)
    values = np.where(rng.random(shape) < 0.15, from_prior, values)
    is_moved = np.arange(_MAX_MOVED) < rng.integers(2, _MAX_MOVED + 1, (_POINT_COUNT, 1))
    points = np.tile(centre, (_POINT_COUNT, 1))
    points[np.nonzero(is_moved)[0], moved[is_moved]] = values[is_moved]
    return points
