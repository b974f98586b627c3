"""The variance of a sum over rows, whether or not neighbouring rows are dependent."""

import math

import numpy as np

_LEAST_ROWS = 50


def sum_covariance(
    rows: np.ndarray, counts: np.ndarray, *, ordered: bool
) -> tuple[np.ndarray, int]:
    """The covariance of the column sums of centred ``rows``, each seen ``counts`` times.

    Also returns how many neighbouring rows it treated as dependent, which is 0 unless they
    clearly are: on independent rows the allowance would only add noise.
    """
    rows = rows if (counts == 1).all() else rows * np.sqrt(counts)[:, None]
    span = _dependent_span(rows) if ordered and rows.size and len(rows) >= _LEAST_ROWS else 0
    if not span:
        return rows.T @ rows, 0
    sums = _moving_sums(rows, span + 1)  # their products are Bartlett's weighted autocovariances
    return sums.T @ sums / (span + 1) / (1 - span / len(rows)), span


def sum_error(values: np.ndarray, counts: np.ndarray, *, ordered: bool) -> float:
    """The standard error of ``counts @ values``."""
    centred = values - np.average(values, weights=counts)
    return math.sqrt(sum_covariance(centred[:, None], counts, ordered=ordered)[0].item())


def _moving_sums(rows: np.ndarray, width: int) -> np.ndarray:
    totals = np.cumsum(np.pad(rows, ((width, width - 1), (0, 0))), axis=0)
    return totals[width:] - totals[:-width]


def _dependent_span(rows: np.ndarray) -> int:
    count, span = len(rows), 0
    threshold = 2.5 + math.sqrt(2 * math.log(rows.shape[1]))
    for column in rows.T:
        for width in (1, round(count ** (1 / 3))):
            products = column[1:] * _moving_sums(column[:, None], width)[: count - 1, 0]
            if products.sum() > threshold * np.linalg.norm(products):
                # Andrews' bandwidth for an AR(1), doubled: his aims at a variance, not coverage.
                lag_one = min(abs(column[1:] @ column[:-1]) / (column @ column), 0.97)
                andrews = 1.1447 * (4 * lag_one**2 / (1 - lag_one**2) ** 2 * count) ** (1 / 3)
                span = max(span, math.ceil(2 * max(andrews, width)))
    return min(span, count // 5)
