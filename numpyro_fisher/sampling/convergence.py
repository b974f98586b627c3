"""Rank-based ESS and R-hat (Vehtari and others, arXiv 1903.08008), for all columns at once.

They are computed here because importing ArviZ takes longer than most fits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft, special

LEAST_DRAWS = 4  # of each chain
_COLUMNS_AT_ONCE = 256
_TAILS = (0.05, 0.95)


class Mixing(NamedTuple):
    """One value for each column. A constant column counts as perfectly mixed."""

    bulk_ess: np.ndarray
    tail_ess: np.ndarray
    r_hat: np.ndarray


def mixing(draws: np.ndarray, pooled_chains: int | None = None) -> Mixing:
    """Convergence of draws shaped (chains, draws, columns).

    With ``pooled_chains``, R-hat compares that many groups of chains. Between many short
    chains it would exceed 1.01 from autocorrelation alone (Margossian and others' nested
    R-hat); a stuck chain still shows, in the ESS.
    """
    parts = [
        _mixing(draws[..., start : start + _COLUMNS_AT_ONCE], pooled_chains or len(draws))
        for start in range(0, draws.shape[-1], _COLUMNS_AT_ONCE)
    ]
    return Mixing(*map(np.concatenate, zip(*parts, strict=True)))


def slowest_columns(states: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Up to about ``count`` columns that mix worst, from states shaped (chains, columns).

    Ranking every one of many columns takes longer than sampling them. So each is first screened,
    in its value and its spread, for slow steps and for chains that disagree.
    """
    centre = np.mean([state.mean(0) for state in states[::8]], 0)
    scale = np.abs(states[-1] - centre).mean(0) + 1e-300
    sums, previous = np.zeros((2, len(states[0]), 2 * len(centre)), np.float32)
    squares, products = np.zeros((2, 2 * len(centre)))
    for state in states:
        value = ((state - centre) / scale).astype(np.float32)
        both = np.hstack([value, np.abs(value) - 1])
        sums, squares = sums + both, squares + np.einsum("cj,cj->j", both, both)
        products, previous = products + np.einsum("cj,cj->j", both, previous), both
    means = sums / len(states)
    offset = len(states) * len(means) * means.mean(0) ** 2
    variance = squares - offset + 1e-30
    badness = np.concatenate([(products - offset) / variance, means.var(0) / variance])
    ranked = np.argsort(-np.nan_to_num(badness, nan=np.inf).reshape(4, -1), axis=1)
    return np.unique(ranked[:, : count // 4])


def effective_sizes(draws: np.ndarray) -> np.ndarray:
    """For each column's mean rank, and for its cdf, from draws shaped (chains, draws, columns)."""
    from scipy import stats

    columns = np.ascontiguousarray(draws.reshape(-1, draws.shape[-1]).T)
    ranks = stats.rankdata(columns, axis=1).reshape(-1, *draws.shape[:2]) / columns.shape[1]
    mean, *levels = (
        np.where(np.ptp(x, axis=(1, 2)) > 0, _ess(_split(x)), columns.shape[1])
        for x in (ranks, 1.0 * (ranks < 0.2), 1.0 * (ranks < 0.8))
    )
    return np.stack([mean, stats.hmean(levels)])


def _mixing(draws: np.ndarray, groups: int) -> Mixing:
    chains, length, width = draws.shape
    total = chains * length
    columns = np.ascontiguousarray(draws.reshape(total, width).T)
    constant = (columns == columns[:, :1]).all(1)
    # For each whole and half rank, from 1.
    normal_scores = special.ndtri((np.arange(2, 2 * total + 1) / 2 - 0.375) / (total + 0.25))

    rank_sums, ordered = _compute_rank_sums(columns)
    bulk = normal_scores[rank_sums].reshape(width, chains, length)
    median = ordered[:, [(total - 1) // 2, total // 2]].mean(1, keepdims=True)
    folded = normal_scores[_compute_rank_sums(np.abs(columns - median))[0]]
    tails = [columns <= ordered[:, [int(level * (total - 1))]] for level in _TAILS]
    r_hat = np.maximum(*(_r_hat(_split(x.reshape(width, groups, -1))) for x in (bulk, folded)))
    tail_ess = [
        np.where(tail.all(1), total, _ess(_split(1.0 * tail.reshape(bulk.shape)))) for tail in tails
    ]
    return Mixing(
        np.where(constant, total, _ess(_split(bulk))),
        np.minimum(*tail_ess),
        np.where(constant, 1.0, r_hat),
    )


def _compute_rank_sums(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Twice each value's zero-based rank, averaged over ties, and the sorted columns.

    ``scipy.stats.rankdata`` takes longer to import than a small fit does to run.
    """
    order = columns.argsort(1)
    ordered = np.take_along_axis(columns, order, 1)
    is_first = np.ones(columns.shape, bool)
    is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(is_first)
    counts = np.diff(starts, append=columns.size)
    sums = np.repeat(2 * (starts % columns.shape[1]) + counts - 1, counts)
    rank_sums = np.empty(columns.shape, int)
    np.put_along_axis(rank_sums, order, sums.reshape(columns.shape), 1)
    return rank_sums, ordered


def _split(chains: np.ndarray) -> np.ndarray:
    half = chains.shape[-1] // 2
    return np.concatenate([chains[..., :half], chains[..., -half:]], axis=1)


def _variances(chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Within chains, and pooled."""
    length = chains.shape[-1]
    within = chains.var(-1, ddof=1).mean(-1)
    return within, within * (length - 1) / length + chains.mean(-1).var(-1, ddof=1)


def _r_hat(chains: np.ndarray) -> np.ndarray:
    within, pooled = _variances(chains)
    return np.where(
        np.ptp(chains, axis=(1, 2)) > 0, np.sqrt(pooled / np.maximum(within, 1e-300)), 0
    )


def _ess(chains: np.ndarray) -> np.ndarray:
    _, count, length = chains.shape
    size = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(chains - chains.mean(-1, keepdims=True), size)
    power = (spectrum.real**2 + spectrum.imag**2).mean(1)
    covariance = fft.irfft(power, size)[:, : length - length % 2] / length
    within, pooled = _variances(chains)
    correlation = 1 - (within[:, None] - covariance) / np.maximum(pooled, 1e-300)[:, None]
    correlation[:, 0] = 1
    # Geyer's rule: sums of neighbouring correlations are positive and fall.
    pairs = np.minimum.accumulate(correlation[:, ::2] + correlation[:, 1::2], axis=1)
    time = 2 * np.maximum(pairs, 0).sum(1) - 1
    return count * length / np.maximum(time, 1 / np.log10(count * length))
