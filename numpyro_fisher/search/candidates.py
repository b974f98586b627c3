"""The points around one maximum of an estimator's objective from which a refit may be better."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numpyro_fisher.core import lbfgs, newton
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.search import data_scales
from numpyro_fisher.search.domain import Domain
from numpyro_fisher.search.global_search import search_globally
from numpyro_fisher.search.space import Evaluate
from numpyro_fisher.search.split_merge import propose_split_merge

_PATH_COUNT = 8
_MIN_FLAT_FRACTION = 0.25  # of a coordinate's precision that comes from the prior's width
_MAX_SD_INFLATION = 30.0


class Surface(NamedTuple):
    """An objective in nats, or a cheaper stand-in for it, around one of its maxima."""

    evaluate: Evaluate
    centre: np.ndarray
    curvature: np.ndarray  # minus the Hessian, or its diagonal


class CandidateSearch:
    def __init__(self, surface: Surface, domain: Domain, rng: np.random.Generator) -> None:
        self._evaluate, self._domain, self._rng = surface.evaluate, domain, rng
        self.surface = surface
        centre, space = surface.centre, domain.space
        # The prior's width keeps the scale of a flat direction finite.
        min_precision = (space.scale + np.abs(centre) * ~space.is_logarithmic) ** -2.0
        curvature = np.nan_to_num(surface.curvature, posinf=0.0, neginf=0.0)
        is_dense = curvature.ndim == 2
        diagonal = np.abs(np.diag(curvature) if is_dense else curvature)
        self._conditional_sd = factor = (diagonal + min_precision) ** -0.5
        if is_dense:
            values, vectors, units = newton.spectrum(curvature + np.diag(min_precision))
            factor = units[:, None] * vectors / np.sqrt(np.maximum(np.abs(values), 1e-10))
        self.fit = Gaussian(centre, factor)
        is_collinear = self.fit.sd > _MAX_SD_INFLATION * self._conditional_sd
        self._is_flat = is_collinear | (self.fit.sd**2 * min_precision > _MIN_FLAT_FRACTION)
        # These two are set by `generate_candidates`.
        self.is_undetermined = np.zeros(len(centre), bool)
        self.unresolved_coordinates: list[int] = []

    def generate_candidates(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of approximate maxima with their heights. Stop at one that improves the fit."""
        evaluate, fit, domain, rng = self._evaluate, self.fit, self._domain, self._rng
        for components in domain.components:
            scales = self._conditional_sd, self._is_flat
            yield self._ascend(
                propose_split_merge(evaluate, fit.mean, *scales, domain, components, rng)
            )
        result = search_globally(evaluate, fit, domain.space, rng, find_tails=False)
        self.unresolved_coordinates = result.unresolved_coordinates
        yield result.maxima, result.heights
        lines = [line for line in result.lines if not line.is_strictly_concave]
        if not lines:
            return
        self.is_undetermined = self._is_flat
        coordinates = np.array([line.coordinate for line in lines])
        columns = data_scales.collect_columns([*domain.arrays, domain.outcome])
        for space in data_scales.generate_data_spaces(domain.space, columns, coordinates):
            result = search_globally(evaluate, fit, space, rng, find_tails=False)
            yield result.maxima, result.heights
        starts = [np.zeros((0, len(fit.mean)))]
        groups = [x[np.isin(x, coordinates)] for x in domain.space.interactions]
        for indices in filter(len, groups or [coordinates]):
            points = data_scales.draw_data_points(domain, columns, fit.mean, indices, rng)
            starts.append(self._select_highest(points))
        yield self._ascend(np.vstack(starts))

    def _select_highest(self, points: np.ndarray) -> np.ndarray:
        """After a secant step in the concave coordinates, such as amplitudes, which lines fix."""
        heights, gradients = self._evaluate(points)
        is_concave = np.ones(points.shape[1], bool)
        is_concave[np.concatenate(self._domain.space.sites)] = False
        if is_concave.any():
            steps = is_concave * self.fit.stretch(self.fit.whiten_scores(is_concave * gradients))
            slopes = np.vecdot(steps, gradients)
            lengths = slopes / (slopes - np.vecdot(steps, self._evaluate(points + steps)[1]))
            moved = points + np.nan_to_num(lengths, posinf=1.0, neginf=1.0)[:, None] * steps
            moved_heights = self._evaluate(moved)[0]
            points = np.where((moved_heights > heights)[:, None], moved, points)
            heights = np.maximum(heights, moved_heights)
        return points[np.argsort(-heights)[: min(_PATH_COUNT, np.isfinite(heights).sum())]]

    def _ascend(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With diagonal scales, as the fit's correlations do not hold so far from it."""
        if not len(starts):
            return starts, np.zeros(0)
        scale = self._conditional_sd

        def evaluate_scaled(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            points = starts.repeat(len(steps) // len(starts), 0) + scale * steps
            heights, gradients = self._evaluate(points)
            return heights, scale * gradients

        origin = np.zeros_like(starts)
        paths = lbfgs.ascend(
            evaluate_scaled, origin, *evaluate_scaled(origin), max_steps=30, tolerance=0.05
        )
        return starts + scale * paths.position, paths.value
