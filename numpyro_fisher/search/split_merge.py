"""Split and merge moves, which take a redundant mixture component to where one is lacking."""

import numpy as np
from scipy import special

from numpyro_fisher.search.domain import Components, Domain
from numpyro_fisher.search.space import Evaluate

_MERGE_COUNT, _DIRECTION_COUNT, _MOVE_COUNT = 3, 6, 8


def propose_split_merge(
    evaluate: Evaluate,
    centre: np.ndarray,
    conditional_sd: np.ndarray,
    is_flat: np.ndarray,
    domain: Domain,
    components: Components,
    rng: np.random.Generator,
) -> np.ndarray:
    """The highest points at which two components are merged and another is split."""
    indices, weight_indices = components
    count = len(indices)
    weights = np.full(count, 1 / count)
    if len(weight_indices):
        weights = np.maximum(_constrain_simplex(centre[weight_indices]), 1e-12)

    def merge(kept: int, freed: int) -> np.ndarray:
        point = centre.copy()
        point[indices[freed]] = centre[indices[kept]]
        return point

    def split(kept: int, freed: int, source: int) -> np.ndarray:
        # A weight that is not part of a simplex is flat once it has run to zero.
        point = np.where(is_flat & domain.space.is_logarithmic, domain.space.location, centre)
        point[indices], new_weights = centre[indices], weights.copy()
        new_weights[kept] += weights[freed]
        # A standard error times the root of its row count is the spread of those rows.
        spread = conditional_sd[indices[source]] * np.sqrt(len(domain.outcome) * weights[source])
        spread = np.where(domain.space.is_logarithmic[indices[source]], 0.3, spread)
        offset = 0.7 * spread * rng.standard_normal(len(spread))
        point[indices[[source, freed]]] = point[indices[source]] + [offset, -offset]
        new_weights[[source, freed]] = new_weights[source] / 2
        if len(weight_indices):
            point[weight_indices] = _unconstrain_simplex(new_weights)
        return point

    pairs = np.argwhere(~np.eye(count, dtype=bool))
    merge_heights = evaluate(np.array([merge(*pair) for pair in pairs]))[0]
    points = np.array(
        [
            split(kept, freed, source)
            for kept, freed in pairs[np.argsort(-merge_heights)[:_MERGE_COUNT]]
            for source in range(count)
            if source != freed
            for _ in range(_DIRECTION_COUNT)
        ]
    )
    heights = evaluate(points)[0].reshape(-1, _DIRECTION_COUNT)
    highest = _DIRECTION_COUNT * np.arange(len(heights)) + heights.argmax(1)
    return points[highest[np.argsort(-heights.max(1))[:_MOVE_COUNT]]]


def _constrain_simplex(free: np.ndarray) -> np.ndarray:
    """NumPyro's ``StickBreakingTransform``, in NumPy so that nothing is compiled."""
    fractions = special.expit(free - np.log(np.arange(len(free), 0, -1)))
    return np.append(fractions, 1.0) * np.append(1.0, np.cumprod(1 - fractions))


def _unconstrain_simplex(weights: np.ndarray) -> np.ndarray:
    remainders = np.cumsum(weights[::-1])[::-1][1:]
    return np.log(weights[:-1] / remainders * np.arange(len(remainders), 0, -1))
