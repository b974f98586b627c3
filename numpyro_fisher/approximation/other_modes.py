"""Extending a posterior's fitted modes with those that the global search finds."""

from functools import partial

import numpy as np

from numpyro_fisher.approximation.matching import Fit, fit_gaussian
from numpyro_fisher.approximation.race import (
    MAX_RIVALS,
    NEGLIGIBLE_NATS,
    has_density_barrier,
    select_separate_modes,
)
from numpyro_fisher.core.devices import is_split
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.model.components import compile_component_density, count_components
from numpyro_fisher.model.target import Target
from numpyro_fisher.search.curvature import fit_local_gaussians
from numpyro_fisher.search.data_scales import collect_columns, generate_data_spaces
from numpyro_fisher.search.global_search import SearchResult, ascend_whitened, search_globally
from numpyro_fisher.search.space import SearchSpace

_MAX_SEARCHES = 5
_MAX_FITS_PER_SEARCH = 6
_WIDTH_NATS = 8.0  # a lower maximum can be this much wider, in log volume, and so as heavy
_MAX_COMPONENTS = 16
_PROBE_STEP, _PROBE_COUNT = 1e-3, 8
_SPIKE_CURVATURE = 10.0
_DATA_QUANTILE_COUNT = 400
_MAX_RESCALED = 16  # coordinates


def search_other_modes(
    target: Target, modes: list[Fit], rng: np.random.Generator
) -> tuple[list[Fit], SearchResult]:
    """Search from the heaviest mode until it stays the heaviest.

    The result keeps only the maxima that can hold mass, and that a barrier separates from it.
    """
    space = target.get_search_space()
    for _ in range(_MAX_SEARCHES):
        heaviest = modes[0]
        starts = _find_component_maxima(target, heaviest.gaussian) if space.interactions else []
        result = search_globally(
            target.compute_value_and_grad, heaviest.gaussian, space, rng, extra_starts=starts
        )
        result = _search_data_ranges(target, heaviest.gaussian, space, result, rng)
        result = _keep_separate_maxima(target, heaviest.gaussian, result, rng)
        modes = _fit_maxima(target, modes, result.maxima, rng)
        if modes[0] is heaviest:
            break
    return modes, result


def _search_data_ranges(
    target: Target,
    fit: Gaussian,
    space: SearchSpace,
    result: SearchResult,
    rng: np.random.Generator,
) -> SearchResult:
    """Add the maxima within the data's ranges, which a scan over a vague prior steps across."""
    is_undetermined = space.find_undetermined(fit.sd)
    lines = (x for x in result.lines if is_undetermined[x.coordinate] or not x.is_strictly_concave)
    indices = np.array([line.coordinate for line in lines], int)
    if space.is_logarithmic[indices].all():
        return result
    arrays = [x for x in (*target.data, *target.program.constants) if not is_split(x)]
    maxima, heights = result.maxima, result.heights
    for data_space in generate_data_spaces(space, collect_columns(arrays), indices):
        data_space = data_space._replace(quantile_count=_DATA_QUANTILE_COUNT)
        more = search_globally(
            target.compute_value_and_grad, fit, data_space, rng, find_tails=False
        )
        maxima, heights = np.vstack([maxima, more.maxima]), np.append(heights, more.heights)
    order = np.argsort(-heights)
    return result._replace(maxima=maxima[order], heights=heights[order])


def _find_component_maxima(target: Target, fit: Gaussian) -> list[np.ndarray]:
    """Where the density peaks with each mixture component alone, if the model has mixtures."""
    count = min(count_components(target.program.jaxpr), _MAX_COMPONENTS)
    if count < 2 or target.program.needs_forward_mode:
        return []
    evaluate = compile_component_density(target)

    def evaluate_paths(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return evaluate(np.c_[points, np.arange(count).repeat(len(points) // count)])

    return list(ascend_whitened(evaluate_paths, fit, np.tile(fit.mean, (count, 1)), None, 30)[0])


def measure_curvature_changes(
    target: Target, fit: Gaussian, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """How each coordinate's curvature at each point differs from that at the fit's mean.

    The unit is the fit's own precision.
    """
    if not len(points):
        return points
    offsets = _PROBE_STEP * fit.stretch(rng.standard_normal((_PROBE_COUNT, target.dim)))
    probes = np.vstack([fit.mean, points])[:, None] + offsets
    scores = target.evaluate(probes.reshape(-1, target.dim)).score.reshape(probes.shape)
    typical = np.maximum(scores[0].std(0), _PROBE_STEP / fit.sd)
    return np.nan_to_num((scores[1:] - scores[0]).std(1) / typical)


def _keep_separate_maxima(
    target: Target, fit: Gaussian, result: SearchResult, rng: np.random.Generator
) -> SearchResult:
    if not len(result.heights):
        return result
    centre_height = target.compute_value_and_grad(fit.mean[None])[0][0]
    # A distant maximum adds to the variance in proportion to its squared distance.
    distances = (np.abs(result.maxima - fit.mean) / fit.sd).max(1)
    margins = np.maximum(NEGLIGIBLE_NATS, 2 * np.log(distances)) + _WIDTH_NATS
    (indices,) = np.nonzero(result.heights > centre_height - margins)
    maxima = result.maxima[indices]
    is_separate = has_density_barrier(target, fit.mean, maxima)
    if not target.is_recentred:  # a spike inside the bulk has no barrier
        changes = measure_curvature_changes(target, fit, maxima, rng)
        is_separate |= (changes > _SPIKE_CURVATURE).any(1)
    indices = indices[is_separate]
    return result._replace(maxima=result.maxima[indices], heights=result.heights[indices])


def _fit_maxima(
    target: Target, modes: list[Fit], maxima: np.ndarray, rng: np.random.Generator
) -> list[Fit]:
    fits, reference = list(modes), modes[0].gaussian
    for point in maxima:
        start = _rescale_to_point(target, reference, point, rng)
        is_known = partial(_is_same_mode, start, [fit.gaussian for fit in fits])
        if is_known(point):
            continue
        fits.append(fit_gaussian(target, start, rng, is_known=is_known))
        heavy_count = sum(x.elbo > fits[-1].elbo - NEGLIGIBLE_NATS for x in fits)
        has_enough = heavy_count > MAX_RIVALS + 1 and len(fits) - len(modes) > 1
        if has_enough or len(fits) - len(modes) >= _MAX_FITS_PER_SEARCH:
            break
    return select_separate_modes(target, fits) if len(fits) > len(modes) else modes


def _is_same_mode(shape: Gaussian, known: list[Gaussian], mean: np.ndarray) -> bool:
    """Whether ``shape`` at ``mean`` and a known fit each lie within the other's bulk."""
    return any((np.abs(mean - x.mean) < 2 * np.minimum(x.sd, 2 * shape.sd)).all() for x in known)


def _rescale_to_point(
    target: Target, fit: Gaussian, point: np.ndarray, rng: np.random.Generator
) -> Gaussian:
    """``fit`` moved to ``point``, and narrowed to its basin in the coordinates that differ."""
    (changes,) = measure_curvature_changes(target, fit, point[None], rng)
    differences = np.abs(point - fit.mean) / fit.sd + changes
    moved = np.argsort(-differences)[: np.clip((differences > 1).sum(), 1, _MAX_RESCALED)]
    evaluate = partial(target.compute_conditional, point, moved)
    ratios = np.ones(target.dim)
    for local in fit_local_gaussians(evaluate, point[None, moved], fit.sd[moved], fit.sd[moved]):
        ratios[moved] = local.sd / fit.sd[moved]
    return fit._replace(mean=point, factor=(ratios * fit.factor.T).T)
