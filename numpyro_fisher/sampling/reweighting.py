"""How far other weights would move each marginal of some draws."""

from collections.abc import Sequence

import numpy as np

from numpyro_fisher.sampling.tails import TAIL_LEVELS

_MOST_SORTED = 300  # columns
# A Gaussian whose sd is off by a fraction is 0.8 of that away. A tail's mass that is off by a
# factor of 1.5 counts as a distance of 0.05.
_ERROR_SCALES = np.array([[1.0], [0.7], [0.05 / np.log(1.5)]])


@np.errstate(all="ignore")
def marginal_errors(
    parts: Sequence[np.ndarray], weights: np.ndarray, other: np.ndarray
) -> np.ndarray:
    """For each column, how far apart two weightings of the same draws are, in sds under the first.

    That is their Wasserstein-1 distance or, as a tail adds little to it, a multiple of the
    error in the sd or in a 1% tail. ``parts`` hold the draws, end to end. The error is zero
    for a column that is constant or not finite or, among very many, that the weights move least.
    """
    errors = np.zeros(parts[0].shape[1])
    chosen = _most_moved(parts, weights - other) if len(errors) > _MOST_SORTED else slice(None)
    values = np.concatenate([part[:, chosen] for part in parts])
    errors[chosen] = (_ERROR_SCALES * marginal_distances(values, weights, other)).max(0)
    return errors


def _most_moved(parts: Sequence[np.ndarray], change: np.ndarray) -> np.ndarray:
    """The columns whose mean or spread a change of weights moves most."""
    centre, shifts, start = np.median(parts[0][:200], 0), np.zeros((2, parts[0].shape[1])), 0
    scale = np.abs(parts[0][:200] - centre).mean(0)
    for block in (b for part in parts for b in np.array_split(part, len(part) // 32 + 1)):
        own, offsets = change[start : start + len(block)], block - centre
        shifts += own @ offsets, own @ np.abs(offsets, out=offsets)
        start += len(block)
    return np.argsort(-np.nan_to_num(np.abs(shifts).sum(0) / scale))[:_MOST_SORTED]


@np.errstate(all="ignore")
def marginal_distances(values: np.ndarray, weights: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Three rows: the Wasserstein-1 distance and the sd's error, in sds under ``weights``, and the
    absolute log ratio of the masses in a 1% tail."""
    counted = np.maximum(weights, other) > 1e-9
    columns, weights, other = values[counted].T.copy(), weights[counted], other[counted]
    order = columns.argsort(1)
    gaps = np.diff(np.take_along_axis(columns, order, 1))
    cdf, other_cdf = (np.cumsum(x[order], 1) for x in (weights, other))
    distance = (np.abs(cdf - other_cdf)[:, :-1] * gaps).sum(1)
    ends = np.stack([(cdf < level).sum(1) for level in TAIL_LEVELS], 1).clip(0, len(weights) - 1)
    masses = [np.abs(np.take_along_axis(x, ends, 1) - [0, 1]) + 1e-3 for x in (cdf, other_cdf)]
    tail_error = np.abs(np.log(masses[0] / masses[1])).max(1)
    centre = columns @ weights / weights.sum()
    squares = (columns - centre[:, None]) ** 2
    sd, other_sd = (
        np.sqrt(squares @ weights),
        np.sqrt(squares @ other - ((columns - centre[:, None]) @ other) ** 2),
    )
    found = np.stack([distance, np.nan_to_num(np.abs(other_sd - sd)), tail_error * sd])
    return np.where(sd > 1e-13 * np.abs(centre), found / sd, 0.0)
