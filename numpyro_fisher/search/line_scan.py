"""Scans of a log density along single coordinates, refined wherever they are under-resolved.

A scan holds the other coordinates fixed, so its resolution does not depend on their number.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.search.space import Evaluate, SearchSpace

_OFFSET_POINTS = 40  # on each side of the centre
_REFINEMENT_ROUNDS, _SUBDIVISIONS = 5, 4
_MAX_POINTS = 2**15  # on one line
_NEGLIGIBLE_NATS = 15.0
_MAX_LINES_PER_SITE = 16
_MIN_PACKED_SIZE = 5  # a smaller site costs less to scan than to test for separability
_CHUNK_ELEMENTS = 2**20


class Line(NamedTuple):
    """The log density along one coordinate, with the others at the centre."""

    coordinate: int
    values: np.ndarray  # sorted
    log_density: np.ndarray
    slope: np.ndarray
    gain: np.ndarray  # what a Newton step in the other coordinates would add to the log density
    is_resolved: bool = True

    @property
    def is_strictly_concave(self) -> bool:
        """Concave, and not level: it falls far at both ends."""
        drop = self.log_density.max() - self.log_density[[0, -1]].max()
        return bool(drop > _NEGLIGIBLE_NATS) and not self.find_nonconcave_intervals().any()

    def find_nonconcave_intervals(self) -> np.ndarray:
        left, change, right = self._compute_changes()
        tolerance = 1e-3 + 1e-6 * np.abs(self.log_density[1:])
        return (change - left > tolerance) | (right - change > tolerance)

    def compute_masses(self) -> np.ndarray:
        """Quadrature weights of the conditional distribution."""
        return special.softmax(self.log_density + np.log(np.gradient(self.values)))

    def find_unresolved_intervals(self) -> np.ndarray:
        """Intervals that can hide a high maximum: the slopes at the ends do not explain them."""
        left, change, right = self._compute_changes()
        largest = np.nan_to_num(np.maximum(np.abs(left), np.abs(right)), posinf=0.0)
        excess = np.maximum(change - np.maximum(left, right), np.minimum(left, right) - change)
        has_maximum = (np.minimum(left, -right) > 0) & (largest > 1)
        is_unresolved = (excess > 0.1 + 0.02 * largest) & np.isfinite(change) | has_maximum
        # An aliased oscillation passes that test by chance, so its neighbours count too.
        is_unresolved = _dilate(is_unresolved)
        upper_bound = np.maximum(self.log_density[:-1], self.log_density[1:]) + 4 * _dilate(largest)
        return is_unresolved & (upper_bound > self.log_density.max() - _NEGLIGIBLE_NATS)

    def _compute_changes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Over each interval: the change that the left slope predicts, the true one, the right."""
        widths = np.diff(self.values)
        return self.slope[:-1] * widths, np.diff(self.log_density), self.slope[1:] * widths


@dataclass(frozen=True)
class LineScanner:
    evaluate: Evaluate
    space: SearchSpace
    fit: Gaussian
    rng: np.random.Generator

    @property
    def centre(self) -> np.ndarray:
        return self.fit.mean

    @cached_property
    def sd(self) -> np.ndarray:
        return self.fit.sd

    def scan_sites(self) -> list[Line]:
        """A line for each coordinate of a small site, and for the least concave of a large one."""
        coordinates = [int(j) for site in self.space.sites for j in self._select_coordinates(site)]
        return [self._scan_line(coordinate) for coordinate in coordinates]

    def _scan_line(self, coordinate: int) -> Line:
        indices = np.array([coordinate])
        line = Line(coordinate, np.zeros(0), np.zeros(0), np.zeros(0), np.zeros(0))
        new_values = self._make_grid(indices)[:, 0]
        for _ in range(1 + _REFINEMENT_ROUNDS):
            if len(line.values) + len(new_values) > _MAX_POINTS:
                return line._replace(is_resolved=False)
            heights, slopes, gains = self._evaluate_at(indices, new_values[:, None])
            values, order = np.unique(np.append(line.values, new_values), return_index=True)
            heights, slopes = np.append(line.log_density, heights), np.append(line.slope, slopes)
            line = Line(
                coordinate,
                values,
                heights[order],
                slopes[order],
                np.append(line.gain, gains)[order],
            )
            if not line.find_nonconcave_intervals().any():
                break
            (intervals,) = np.nonzero(line.find_unresolved_intervals())
            fractions = np.arange(1, _SUBDIVISIONS)[:, None] / _SUBDIVISIONS
            new_values = (values[intervals] + fractions * np.diff(values)[intervals]).ravel()
            if not len(new_values):
                break
        return line

    def _select_coordinates(self, site: np.ndarray) -> np.ndarray:
        """Screen a large site by scanning many coordinates at once, from their slopes alone.

        That is exact for coordinates that do not interact, as in independent groups or, with the
        stride below, in a series. The ones that interact get lines of their own if they are few.
        """
        if len(site) < _MIN_PACKED_SIZE:
            return site
        is_coupled = self._find_coupled(site)
        coupled, groups = site[is_coupled], [site[~is_coupled]]
        if len(coupled) > 4 * _MAX_LINES_PER_SITE:
            groups += [coupled[start::13] for start in range(13)]
            coupled = coupled[:0]
        screened = np.concatenate(groups)
        scores = np.hstack([[], *(self._score_nonconcavity(x) for x in groups if len(x))])
        worst = np.argsort(-scores)[: min((scores > 0).sum(), _MAX_LINES_PER_SITE)]
        return np.append(coupled, screened[worst])

    def _find_coupled(self, site: np.ndarray) -> np.ndarray:
        """Which coordinates' slopes change when a random half of the others move."""
        is_moved = self.rng.random((32, len(site))) < 0.5
        is_moved[0] = False
        offsets = is_moved * self.sd[site] * self.rng.uniform(0.5, 2, is_moved.shape)
        slopes = self._evaluate_at(site, self.centre[site] + offsets)[1]
        return (~is_moved & (np.abs(slopes - slopes[0]) * self.sd[site] > 1e-6)).any(0)

    def _score_nonconcavity(self, indices: np.ndarray) -> np.ndarray:
        """Positive where a slope rises; largest where it also points away from the centre."""
        grid = self._make_grid(indices)
        slopes = np.nan_to_num(self._evaluate_at(indices, grid)[1], nan=np.nan) * self.sd[indices]
        rises = np.diff(slopes, axis=0) / (1 + np.abs(slopes[1:]))
        is_far = np.abs(grid - self.centre[indices]) > 2 * self.sd[indices]
        has_other_basin = (is_far & (slopes * (grid - self.centre[indices]) > 0)).any(0)
        return np.where(rises > 1e-3, np.minimum(rises, 1), 0).sum(0) + 1e3 * has_other_basin

    def _make_grid(self, indices: np.ndarray) -> np.ndarray:
        """Sorted columns: quantiles of the prior, and geometric offsets from the centre."""
        centre, sd = self.centre[indices], self.sd[indices]
        count = self.space.quantile_count
        levels = (np.arange(count) + self.rng.uniform(0.25, 0.75)) / count
        radius = self.space.compute_radius(self.centre, self.sd)[indices]
        fractions = (np.arange(_OFFSET_POINTS) + 0.5)[:, None] / _OFFSET_POINTS
        offsets = 2 * sd * np.sinh(fractions * np.arcsinh(radius / (2 * sd)))
        quantiles = self.space.compute_quantiles(levels[:, None], indices)
        return np.sort(np.vstack([quantiles, centre - offsets, centre + offsets]), axis=0)

    def _evaluate_at(self, indices: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
        """The log density, the slopes of ``indices`` and the gain, for each row of ``values``."""
        chunk_size = 32 * max(_CHUNK_ELEMENTS // (32 * len(self.centre)), 1)
        (heights, gains), slopes = np.empty((2, len(values))), np.empty(values.shape)
        for start in range(0, len(values), chunk_size):
            rows = slice(start, start + chunk_size)
            points = np.tile(self.centre, (len(values[rows]), 1))
            points[:, indices] = values[rows]
            heights[rows], gradients = self.evaluate(points)
            slopes[rows] = np.where(heights[rows, None] > -np.inf, gradients[:, indices], np.nan)
            others = np.nan_to_num(gradients)
            others[:, indices] = 0.0
            gains[rows] = (self.fit.whiten_scores(others) ** 2).sum(1) / 2
        return heights, slopes, gains


def _dilate(values: np.ndarray) -> np.ndarray:
    """The maximum over each entry and two neighbours on either side."""
    return np.lib.stride_tricks.sliding_window_view(np.pad(values, 2), 5).max(1)
