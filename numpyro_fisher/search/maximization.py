"""An estimator's global maximum: search, refit from anything better, and repeat."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from numpyro_fisher.core.errors import quoted
from numpyro_fisher.search.candidates import CandidateSearch, Surface
from numpyro_fisher.search.domain import Domain

_MAX_ROUNDS, _MAX_RESTARTS = 40, 4
_MIN_REFITS, _MAX_REFITS = 1, 4  # for each batch of candidates
_MIN_GAIN = 0.5  # nats
_COMPARABLE_NATS = 3.0  # a likelihood ratio of 20
_MIN_DISTANCE = 2.0  # standard errors; a nearer maximum is inside the reported interval
_MAX_EQUIVALENT_DISTANCE = 0.5  # between two vectors of row terms, in nats
_MAX_LOG_MAGNITUDE, _MAX_LOG_STEP = 16.0, 6.0


class Optimum(NamedTuple):
    position: np.ndarray
    height: float  # less any penalty for a degenerate fit
    rows: np.ndarray  # the objective's terms, which a symmetry leaves unchanged
    state: Any = None  # whatever the problem needs to continue from here
    temperature: float = 1.0  # the change in height that counts as one nat


class Problem(Protocol):
    def build_surface(self, optimum: Optimum) -> Surface: ...

    def refit(self, position: np.ndarray, best: Optimum, min_height: float) -> Optimum | None:
        """The local maximum from ``position``, or None if it is degenerate or needlessly low."""


class _Result(NamedTuple):
    optimum: Optimum
    reasons: list[str]
    is_undetermined: np.ndarray


@np.errstate(all="ignore")
def maximize_globally(
    problem: Problem, best: Optimum, domain: Domain, rng: np.random.Generator
) -> tuple[Optimum, list[str]]:
    """The best maximum found from the local one ``best``, and any reasons not to trust it."""
    if not domain.space.sites:
        return best, []
    result = _improve(problem, best, domain, rng)
    # Lines lead nowhere from a degenerate fit, such as two equal frequencies whose huge
    # amplitudes cancel. A restart draws the coordinates that it leaves undetermined.
    for _ in range(_MAX_RESTARTS):
        best, is_undetermined = result.optimum, result.is_undetermined
        if not is_undetermined.any():
            break
        drawn = domain.space.compute_quantiles(
            rng.uniform(0.1, 0.9, len(best.position)), np.arange(len(best.position))
        )
        start = problem.refit(np.where(is_undetermined, drawn, best.position), best, -np.inf)
        if start is None:
            continue
        if _are_equivalent(start, best):
            break
        other = _improve(problem, start, domain, rng)
        if _are_equivalent(other.optimum, best):
            break
        if other.optimum.height > best.height:
            result = other
    return result.optimum, result.reasons


def _improve(problem: Problem, best: Optimum, domain: Domain, rng: np.random.Generator) -> _Result:
    for _ in range(_MAX_ROUNDS):
        surface = _bound_logarithms(problem.build_surface(best), domain)
        search = CandidateSearch(surface, domain, rng)
        better, reasons = _compare_candidates(problem, best, search, domain)
        if better is None:
            return _Result(best, reasons, search.is_undetermined)
        best, previous = better, best
    moved = domain.site_names[np.argmax(np.abs(best.position - previous.position))]
    reason = (
        f"The global search still found higher maxima in {quoted([str(moved)])} after "
        f"{_MAX_ROUNDS} rounds. Give better initial values, or simplify the model."
    )
    return _Result(best, [reason], search.is_undetermined)


def _compare_candidates(
    problem: Problem, best: Optimum, search: CandidateSearch, domain: Domain
) -> tuple[Optimum | None, list[str]]:
    """The first maximum that is better than ``best``, or else the reasons not to trust that."""
    min_height = best.height - _COMPARABLE_NATS * best.temperature
    reasons = []
    max_distance = _measure_distance(best.position, domain) / 2 - 1
    for points, heights in search.generate_candidates():
        for point, is_separated in _select_candidates(search.surface, domain, points, heights):
            if (other := problem.refit(point, best, min_height)) is None:
                continue
            gain = (other.height - best.height) / best.temperature
            distances = np.abs(other.position - best.position) / search.fit.sd
            if _are_equivalent(other, best):
                # Of equivalent maxima, such as aliased frequencies, the prior's is meant.
                if gain > -_MIN_GAIN and _measure_distance(other.position, domain) < max_distance:
                    return other, []
            elif gain > _MIN_GAIN:
                return other, []
            elif gain > -_COMPARABLE_NATS and is_separated and distances.max() > _MIN_DISTANCE:
                names = domain.site_names[distances > max(_MIN_DISTANCE, distances.max() / 4)]
                reasons.append(
                    f"There is another maximum in {quoted(names.tolist())}, {distances.max():.0f} "
                    f"standard errors away, that fits as well to within {abs(gain):.1f} nats. "
                    "Constrain the parameters to one of the two, or use FisherVI."
                )
    del reasons[1:]
    if names := domain.site_names[search.unresolved_coordinates].tolist():
        reasons.append(
            f"The objective oscillates in {quoted(names)} faster than the global search can "
            "resolve, so a higher maximum may exist. Bound it, with a Uniform prior or an "
            "interval constraint."
        )
    return None, reasons


def _are_equivalent(other: Optimum, best: Optimum) -> bool:
    """Whether both fit every row alike, as they do under a relabelling or a change of sign."""
    distance = np.linalg.norm(other.rows - best.rows) / best.temperature
    return bool(distance < _MAX_EQUIVALENT_DISTANCE)


def _bound_logarithms(surface: Surface, domain: Domain) -> Surface:
    """Exclude values, such as a StudentT's df of 1e15, at which rounding error makes maxima."""
    is_logarithmic = domain.space.is_logarithmic
    limits = np.maximum(np.abs(surface.centre) + _MAX_LOG_STEP, _MAX_LOG_MAGNITUDE)

    def evaluate(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heights, gradients = surface.evaluate(points)
        is_outside = (is_logarithmic & (np.abs(points) > limits)).any(1)
        return np.where(is_outside, -np.inf, heights), gradients

    return surface._replace(evaluate=evaluate)


def _select_candidates(
    surface: Surface, domain: Domain, points: np.ndarray, heights: np.ndarray
) -> Iterator[tuple[np.ndarray, bool]]:
    """The highest points outside the centre's basin, with whether a dip separates each from it."""
    if not len(points):
        return
    centre_height = surface.evaluate(surface.centre[None])[0][0]
    fractions = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])[:, None]
    # Among equal heights, the point nearest to the prior comes first.
    order = np.argsort(0.1 * np.log1p(_measure_distance(points, domain)) - heights)
    selected: list[float] = []
    for point, height in zip(points[order], heights[order], strict=True):
        # The first is refitted however low, as its ascent was short or on a stand-in.
        is_low = len(selected) >= _MIN_REFITS and height < centre_height - 2 * _COMPARABLE_NATS
        if is_low or len(selected) == _MAX_REFITS or height == -np.inf:
            return
        if any(abs(height - other) < 0.1 for other in selected):
            continue
        between = surface.evaluate(surface.centre + fractions * (point - surface.centre))[0]
        is_separated = bool(between.min() < min(height, centre_height) - 0.1)
        if is_separated or height > centre_height + _MIN_GAIN:
            selected.append(height)
            yield point, is_separated


def _measure_distance(points: np.ndarray, domain: Domain) -> np.ndarray:
    """From the centre of the prior, in its scales."""
    return np.abs((points - domain.space.location) / domain.space.scale).max(-1)
