"""The domain of an estimator's global search, from a model's sites."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numpyro_fisher.model.sites import Survey
from numpyro_fisher.search.domain import Components, Domain
from numpyro_fisher.search.space import SearchSpace

_MAX_COMPONENTS = 64


def build_search_domain(
    survey: Survey, initial_position: np.ndarray, outcome: np.ndarray, arrays: Sequence[Any]
) -> Domain:
    space, site_names = survey.get_search_space(), survey.owners()
    # A covariance or correlation matrix, whose coordinates have one axis fewer than its value,
    # has one maximum given the other parameters.
    matrices = [n for n, b in survey.blocks.items() if len(b.shape) < len(survey.latent[n].shape)]
    is_searched = ~np.isin(site_names, matrices)
    interactions = (indices[is_searched[indices]] for indices in space.interactions)
    # A param site has no prior, and its initial value is the only hint of its range.
    is_param = np.isin(site_names, list(survey.params))
    magnitude = np.abs(initial_position) * (is_param & ~space.is_logarithmic)
    space = space._replace(
        location=np.where(is_param, initial_position, space.location),
        scale=np.maximum(space.scale, magnitude),
        sites=[indices for indices in space.sites if is_searched[indices[0]]],
        interactions=[indices for indices in interactions if len(np.unique(indices)) > 1],
    )
    components = list(_find_components(survey, space))
    return Domain(space, site_names, components, outcome, arrays)


def _find_components(survey: Survey, space: SearchSpace) -> Iterator[Components]:
    """A guess from shapes. A wrong one only proposes initial points that lead nowhere."""
    searched = set(survey.owners()[[indices[0] for indices in space.sites]])
    weights, arrays, counts = {}, [], set(survey.levels.values())
    for name, block in survey.blocks.items():
        indices = np.arange(block.span.start, block.span.stop).reshape(block.shape)
        if survey.latent[name].shape == (indices.size + 1,):
            weights[indices.size + 1] = indices
            continue
        arrays.append(indices)
        if name in searched and not block.is_logarithmic:
            counts.update(block.shape[:1])
    for count in sorted(counts | weights.keys()):
        parts = [np.moveaxis(x, x.shape.index(count), 0) for x in arrays if count in x.shape]
        if parts and searched and 1 < count <= _MAX_COMPONENTS:
            indices = np.hstack([part.reshape(count, -1) for part in parts])
            yield Components(indices, weights.get(count, np.zeros(0, int)))
