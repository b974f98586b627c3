"""Finding other maxima and distant mass, given a fit at one maximum.

Line scans see periods, steps, plateaus and narrow modes along a coordinate. Random points among
the few coordinates of one density term see modes that lie off those lines. Neither moves any
other coordinate, so unrelated dimensions cost no power, and nothing depends on the row count.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numpyro_fisher.core import lbfgs
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.search.line_scan import Line, LineScanner
from numpyro_fisher.search.space import Evaluate, SearchSpace

_PATHS_PER_SOURCE = (
    16  # ascents from the lines' maxima, from their profiles', and from random points
)
_MAX_MOVED = 3  # coordinates of a random point; more would almost never hit a narrow basin
_RANDOM_POINTS = 512  # for each interaction
_MIN_TAIL_DISTANCE = 5.0  # sds; nearer mass is within reach of a Student t around the fit
# Mass at z sds adds about exp(log density ratio) z^3 / 7 to the variance. This is 0.1%, which
# leaves room for the other coordinates to be 20 times wider there.
_MIN_TAIL_SCORE = -5.0


class SearchResult(NamedTuple):
    maxima: np.ndarray  # (count, dim): where the ascents ended, the highest first
    heights: np.ndarray  # (count,): their log densities
    tail_points: np.ndarray  # (count, dim): distant points with enough density to change an sd
    tail_coordinates: np.ndarray  # (count,): the line on which each was found
    tail_masses: np.ndarray  # (count,): rough estimates of the probability beyond each
    lines: list[Line]

    @property
    def unresolved_coordinates(self) -> list[int]:
        """Those along which the density oscillates faster than a scan can follow."""
        return [line.coordinate for line in self.lines if not line.is_resolved]


@np.errstate(all="ignore")
def search_globally(
    evaluate: Evaluate,
    fit: Gaussian,
    space: SearchSpace,
    rng: np.random.Generator,
    *,
    find_tails: bool = True,
    extra_starts: Sequence[np.ndarray] = (),
) -> SearchResult:
    """Search around ``fit``, whose covariance need only give the local scales.

    The caller decides which maxima are new, and searches again from any that is better.
    """
    lines = LineScanner(evaluate, space, fit, rng).scan_sites()
    nonconcave = [line for line in lines if line.find_nonconcave_intervals().any()]
    starts = np.vstack(
        [
            _select_line_maxima(lines, fit, space.find_undetermined(fit.sd)),
            _select_random_points(evaluate, fit, space, rng),
            *extra_starts,
        ]
    )
    maxima, heights = ascend_whitened(evaluate, fit, starts, None, max_steps=30)
    order = np.argsort(-heights)
    tails = _find_tail_points(evaluate, fit, nonconcave if find_tails else [])
    return SearchResult(maxima[order], heights[order], *tails, lines)


def _place_on_lines(fit: Gaussian, coordinates: np.ndarray, values: np.ndarray) -> np.ndarray:
    points = np.tile(fit.mean, (len(values), 1))
    points[np.arange(len(values)), coordinates] = values
    return points


def _select_line_maxima(
    lines: list[Line], fit: Gaussian, is_undetermined: np.ndarray
) -> np.ndarray:
    """The highest local maxima of each line in turn, apart from the fit's own.

    On an oscillating or undetermined line, the maxima of the estimated profile count too. They show
    a frequency or a peak whose amplitude in the fit is zero or has the other sign.
    """
    candidates = []
    for line in lines:
        maxima = _find_local_maxima(line.log_density)
        offsets = np.abs(line.values[maxima] - fit.mean[line.coordinate])
        groups = [(line.log_density, np.delete(maxima, offsets.argsort()[:1]))]
        if len(maxima) > 1 or is_undetermined[line.coordinate]:
            profile = line.log_density + line.gain
            maxima = _find_local_maxima(profile)
            groups.append((profile, maxima[line.gain[maxima] > 1]))
        for heights, maxima in groups:
            for rank, index in enumerate(maxima[np.argsort(-heights[maxima])]):
                candidates.append((rank, -heights[index], line.coordinate, line.values[index]))
    selected = np.array(sorted(candidates)[: 2 * _PATHS_PER_SOURCE]).reshape(-1, 4)
    return _place_on_lines(fit, selected[:, 2].astype(int), selected[:, 3])


def _find_local_maxima(heights: np.ndarray) -> np.ndarray:
    return 1 + np.flatnonzero((heights[1:-1] > heights[:-2]) & (heights[1:-1] >= heights[2:]))


def _select_random_points(
    evaluate: Evaluate, fit: Gaussian, space: SearchSpace, rng: np.random.Generator
) -> np.ndarray:
    """The highest random points whose gradient leads away from the fit.

    A log-concave density has none.
    """
    points, heights = np.zeros((0, len(fit.mean))), np.zeros(0)
    chunk_size = int(np.clip(2**20 // len(fit.mean) // 32 * 32, 32, _RANDOM_POINTS))
    for indices in space.interactions:
        for _ in range(_RANDOM_POINTS // chunk_size):
            drawn = _draw_points(fit, space, indices, rng, chunk_size)
            drawn_heights, gradients = evaluate(drawn)
            leads_away = np.vecdot(gradients, drawn - fit.mean) > 0
            is_far = (np.abs(drawn - fit.mean) > 2 * fit.sd).any(1)
            is_kept = leads_away & is_far & (drawn_heights > -np.inf)
            points = np.vstack([points, drawn[is_kept]])
            heights = np.append(heights, drawn_heights[is_kept])
            highest = np.argsort(-heights)[:_PATHS_PER_SOURCE]
            points, heights = points[highest], heights[highest]
    return points


def _draw_points(
    fit: Gaussian, space: SearchSpace, indices: np.ndarray, rng: np.random.Generator, count: int
) -> np.ndarray:
    """Points that differ from the fit's mean in a few of ``indices``, which may repeat there."""
    if len(indices) <= _MAX_MOVED:
        moved = np.tile(indices, (count, 1))
    else:
        moved = rng.choice(indices, (count, _MAX_MOVED + 1))
    centre, sd = fit.mean[moved], fit.sd[moved]
    radius = space.compute_radius(fit.mean, fit.sd)[moved]
    # Under a vague prior, another mode is more likely at some multiple of this one's scale.
    nearby = centre + 2 * sd * (radius / (6 * sd)) ** rng.random((count, 1)) * rng.normal(
        size=moved.shape
    )
    levels = np.clip(rng.random(size=moved.shape), 0.005, 0.995)
    from_prior = space.compute_quantiles(levels, moved)
    points = np.tile(fit.mean, (count, 1))
    np.put_along_axis(points, moved, np.where(rng.random((count, 1)) < 0.3, nearby, from_prior), 1)
    return points


def _find_tail_points(
    evaluate: Evaluate, fit: Gaussian, lines: list[Line]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Profile the density past the point where each line stops being concave.

    Maximising over the other coordinates follows a plateau that lies along a curved ridge.
    """
    pairs = [(line.coordinate, x) for line in lines for x in _select_tail_values(line, fit)]
    pairs_array = np.array(pairs).reshape(-1, 2)
    coordinates, values = pairs_array[:, 0].astype(int), pairs_array[:, 1]
    if not pairs:
        return np.zeros((0, len(fit.mean))), coordinates, values
    distances = np.abs(values - fit.mean[coordinates]) / fit.sd[coordinates]
    min_heights = evaluate(fit.mean[None])[0][0] + _MIN_TAIL_SCORE - 3 * np.log(distances)
    points = _place_on_lines(fit, coordinates, values)
    heights, gradients = map(np.array, evaluate(points))
    gradients[np.arange(len(points)), coordinates] = 0.0
    # A Newton step under the fit's covariance gains half this squared norm. Four times as much
    # allows for a lower curvature there.
    max_gain = 2 * (fit.whiten_scores(gradients) ** 2).sum(1)
    can_rise = (heights + max_gain > min_heights) & (heights > -np.inf) & (max_gain > 0.1)
    points[can_rise], heights[can_rise] = ascend_whitened(
        evaluate, fit, points[can_rise], coordinates[can_rise], max_steps=10
    )
    is_kept = heights > min_heights
    if is_kept.any():  # the profile's own maximum is the level to compare with
        heights -= ascend_whitened(evaluate, fit, fit.mean[None], None, max_steps=10)[1][0]
    # A plateau that is still there at z sds is taken to extend half as far again.
    masses = np.exp(heights) * distances / 2 / np.sqrt(2 * np.pi)
    return points[is_kept], coordinates[is_kept], masses[is_kept]


def _select_tail_values(line: Line, fit: Gaussian) -> list[float]:
    """On each side, the grid values nearest to 5, 15, 45 and 135 sds, outside the concave part."""
    offsets = (line.values - fit.mean[line.coordinate]) / fit.sd[line.coordinate]
    is_nonconcave, values = np.append(line.find_nonconcave_intervals(), False), []
    for distances in (offsets, -offsets):
        nearest = distances[is_nonconcave & (distances > 0)].min(initial=np.inf)
        (indices,) = np.nonzero(distances >= max(nearest, _MIN_TAIL_DISTANCE))
        if len(indices):
            targets = _MIN_TAIL_DISTANCE * 3.0 ** np.arange(4)[:, None]
            values += line.values[indices[np.abs(distances[indices] - targets).argmin(1)]].tolist()
    return list(dict.fromkeys(values))


def ascend_whitened(
    evaluate: Evaluate, fit: Gaussian, starts: np.ndarray, fixed: np.ndarray | None, max_steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """L-BFGS in the fit's whitened coordinates, with coordinate ``fixed[i]`` of path i constant."""
    if not len(starts):
        return starts, np.zeros(0)
    normals = np.zeros_like(starts)
    if fixed is not None:
        normals[np.arange(len(starts)), fixed] = 1 / fit.sd[fixed]
        normals = fit.whiten_scores(normals)

    def project(vectors: np.ndarray) -> np.ndarray:
        repeated = normals.repeat(len(vectors) // len(starts), 0)
        return vectors - np.vecdot(vectors, repeated)[:, None] * repeated

    def transform(steps: np.ndarray) -> np.ndarray:
        return starts.repeat(len(steps) // len(starts), 0) + fit.stretch(project(steps))

    def evaluate_whitened(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heights, gradients = evaluate(transform(steps))
        return heights, project(fit.whiten_scores(gradients))

    origin = np.zeros_like(starts)
    paths = lbfgs.ascend(
        evaluate_whitened, origin, *evaluate_whitened(origin), max_steps=max_steps, tolerance=0.05
    )
    return transform(paths.position), paths.value
