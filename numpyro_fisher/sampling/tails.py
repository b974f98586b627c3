"""Keeping the variances and the 1% tails of returned draws accurate.

Among 4,000 independent draws, a 1% tail's mass has a standard error of 16%, and a heavy tail's
variance far more. Choosing each returned draw from a pair removes most of that noise.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

TAIL_LEVELS = (0.01, 0.99)
_MAX_COLUMNS = 256
_CHUNK_COUNT = 128
_TAIL_UNIT = 20.0  # an indicator's value, so that 5% of a tail's mass counts as 1% of a variance
_BULK_SQUARED_Z_SCORE = 4.0
_MAX_SD_ERROR, _MAX_FINITE_VARIANCE_ERROR = 0.1, 0.3  # relative
_MIN_CHECKED_ROWS = 2000  # in fewer, the noise that the user asked for exceeds that error
_VARIANCE_TOLERANCE = 0.03


class WeightedRows(NamedTuple):
    values: np.ndarray  # (candidates, columns)
    weights: np.ndarray  # (candidates,)
    rows: np.ndarray  # the indices of the candidates that are returned


def compute_squared_z_scores(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Under the weights, for each column; 1 in a column that is constant or not finite."""
    values = np.where(weights[:, None] > 0, values, 0.0)
    mean = weights @ values
    squares = (values - mean) ** 2
    variance = weights @ squares
    return np.where((variance > (1e-13 * mean) ** 2) & (variance < np.inf), squares / variance, 1.0)


def compute_features(values: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each column's tail variance and tail indicators; ``rows`` are a sample by ``weights``."""
    values = values[:, :_MAX_COLUMNS]
    ranks = [int(level * (len(rows) - 1)) for level in TAIL_LEVELS]
    lower, upper = np.partition(values[rows].T, ranks)[:, ranks].T
    indicators = _TAIL_UNIT * np.hstack([values < lower, values > upper], dtype=np.float32)
    # Leaving out the bulk keeps it from being distorted to make up for a missing extreme draw.
    excess = np.maximum(compute_squared_z_scores(values, weights) - _BULK_SQUARED_Z_SCORE, 0)
    return np.hstack([excess, indicators], dtype=np.float32)


def estimate_standard_error(features: np.ndarray, weights: np.ndarray) -> float:
    """The largest among the features' weighted means, as a relative error of a variance."""
    return float(np.sqrt((weights**2 @ (features - weights @ features) ** 2).max(initial=0.0)))


def find_wrong_sds(sample: WeightedRows, *, is_multimodal: bool) -> np.ndarray:
    """Which columns' sds in ``rows`` differ from the weighted ones, through mass too rare to draw.

    With a single mode, a variance that the weights do not determine is taken to be infinite.
    """
    values, weights, rows = sample
    squares = compute_squared_z_scores(values, weights)
    is_finite = is_multimodal | (weights**2 @ squares**2 < _MAX_FINITE_VARIANCE_ERROR**2)
    is_wrong = np.abs(np.sqrt(squares[rows].mean(0)) - 1) > _MAX_SD_ERROR
    return is_wrong & is_finite & (len(rows) >= _MIN_CHECKED_ROWS)


def select_balanced(
    first: np.ndarray, second: np.ndarray, features: np.ndarray, expected: np.ndarray
) -> np.ndarray:
    """One row index from each exchangeable pair, so that the features' means approach ``expected``.

    This is a self-balancing walk. Either row of a pair is a valid draw, so no statistic is biased.
    """
    differences = (features[first] - features[second]) / 2
    error = (features[first] - differences).sum(0) - len(first) * expected
    signs = np.zeros(len(first), np.float32)
    chunk_size = -(-len(first) // _CHUNK_COUNT)
    for start in 2 * [*range(0, len(first), chunk_size)]:  # the second pass repairs early choices
        chunk = slice(start, start + chunk_size)
        error -= signs[chunk] @ differences[chunk]
        signs[chunk] = np.where(differences[chunk] @ error > 0, -1, 1)
        error += signs[chunk] @ differences[chunk]
    return np.where(signs > 0, first, second)


def draw_balanced(
    draw_rows: Callable[[], np.ndarray], values: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Row indices that match the weighted features, each from the same entry of a ``draw_rows``."""
    rows = draw_rows()
    features = compute_features(values, weights, rows)
    expected = weights @ features
    for _ in range(4):  # a rare row may be in neither of two samples
        rows = select_balanced(rows, draw_rows(), features, expected)
        if np.abs(features[rows].mean(0) - expected).max(initial=0.0) < _VARIANCE_TOLERANCE:
            break
    return rows


def thin_pairs(values: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """One row index from each pair, matching the features of all rows of ``values``."""
    weights = np.full(len(values), 1 / len(values))
    features = compute_features(values, weights, np.arange(len(values)))
    return select_balanced(first, second, features, weights @ features)
