"""Estimating the F-information of a marginal whose score is not known.

That score is the conditional mean of the joint score. For any function m, the mean of
2 s m - m^2 is at most the information, with equality at the score, so m is fitted to maximise it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numpyro_fisher.information.cloud import Cloud

_MOST_CUBIC = 5  # dimensions
_RIDGES = (1e-7, 1e-4, 1e-2)
_MOST_CENTRES = 100


class _Features(NamedTuple):
    values: np.ndarray  # (count, features)
    slopes: np.ndarray  # (blocks, features, coordinates): their mean derivatives


def partial_informations(cloud: Cloud, groups: Sequence[np.ndarray]) -> np.ndarray:
    """Each block's estimate, for each coordinate of the groups, in their joint marginal.

    Each group gets features of its own too, so that errors cancel in a mutual information.
    """
    kept = np.concatenate(groups)
    tiers = list(_tiers(cloud, kept, groups))
    values, slopes = np.hstack([x.values for x in tiers]), np.hstack([x.slopes for x in tiers])
    grams = cloud.means(lambda rows, w: (values[rows].T * w) @ values[rows])
    scores, variances = cloud.scores[:, kept], cloud.points[:, kept].var(0)
    # By parts, the mean of s m is minus that of m', which is less noisy where the rest dominates s.
    is_dominated = (scores**2).mean(0) > 10 * np.diag(
        np.linalg.pinv(np.atleast_2d(np.cov(cloud.points[:, kept].T / np.sqrt(variances)[:, None])))
    ) / variances
    targets = np.where(
        is_dominated, -slopes, cloud.means(lambda rows, w: (values[rows].T * w) @ scores[rows])
    )

    def objective(used: np.ndarray, ridge: float, fitted: slice, judged: slice) -> np.ndarray:
        gram, target = grams[:, used][:, :, used], targets[:, used]
        own = gram[fitted].mean(0)
        penalty = np.where(np.flatnonzero(used) > len(kept), ridge, 1e-12) * (np.diag(own) + 1e-12)
        weights = np.linalg.solve(own + np.diag(penalty), target[fitted].mean(0))
        return (weights * (2 * target[judged] - gram[judged] @ weights)).sum(1)

    tier_of = np.repeat(np.arange(len(tiers)), [x.values.shape[1] for x in tiers])
    first, second, whole = slice(len(grams) // 2), slice(len(grams) // 2, None), slice(None)
    best, best_score = None, -np.inf
    for chosen, ridge in itertools.product(
        ([0], [0, 1], [0, 2], [0, 1, 2], [0, 2, 3], [0, 1, 2, 3]), _RIDGES
    ):
        used = np.isin(tier_of, chosen)
        held_out = np.vstack(
            [objective(used, ridge, second, first), objective(used, ridge, first, second)]
        )
        if (score := held_out.mean(0) @ variances) > best_score or best is None:
            best, best_score = (used, ridge, held_out), score
    assert best is not None
    # Fitting half the points costs twice what fitting all of them gains, to first order.
    return (best[2] + 2 * objective(*best[:2], whole, whole)) / 3


def _tiers(cloud: Cloud, kept: np.ndarray, groups: Sequence[np.ndarray]) -> Iterator[_Features]:
    """Linear features, higher powers, bumps within each group, and bumps across all."""
    dim, empty = (
        len(kept),
        _Features(np.zeros((len(cloud.points), 0)), np.zeros((len(cloud.blocks), 0, len(kept)))),
    )
    white, turn = _whitened(cloud, kept)
    constant = cloud.means(lambda _, w: w.sum() * np.vstack([np.zeros(dim), turn.T]))
    yield _Features(np.column_stack([np.ones(len(white)), white]), constant)
    yield _powers(cloud, white, turn) if dim <= _MOST_CUBIC else empty
    parts = [_bumps(cloud, group, kept) for group in groups]
    yield _Features(*(np.hstack(x) for x in zip(*parts, strict=True)))
    yield _bumps(cloud, kept, kept) if len(groups) > 1 else empty


def _whitened(cloud: Cloud, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    points = cloud.points[:, group] - np.median(cloud.points[:, group], 0)
    sd = points.std(0)
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov((points / sd).T)))
    turn = vectors / np.sqrt(np.maximum(values, 1e-14)) / sd[:, None]
    return points @ turn, turn


def _powers(cloud: Cloud, white: np.ndarray, turn: np.ndarray) -> _Features:
    dim = white.shape[1]
    terms = [c for k in (2, 3) for c in itertools.combinations_with_replacement(range(dim), k)]
    values, slopes = np.column_stack([white[:, c].prod(1) for c in terms]), []
    for term in terms:
        rest = np.column_stack(
            [white[:, term[:i] + term[i + 1 :]].prod(1) for i in range(len(term))]
        )
        sums = np.array([cloud.weights[r] @ rest[r] for r in cloud.blocks])
        slopes.append(sums @ turn[:, term].T)
    return _Features(values, np.stack(slopes, 1) * len(cloud.blocks) / len(white))


def _bumps(cloud: Cloud, group: np.ndarray, kept: np.ndarray) -> _Features:
    white, turn = _whitened(cloud, group)
    count = min(15 * len(group) ** 2, _MOST_CENTRES, len(white) // 20 + 2)
    centres = white[np.linspace(0, len(white) - 1, count).astype(int)]
    if len(group) == 1:
        centres = np.quantile(
            white, np.sin(np.linspace(0.03, np.pi / 2 - 0.03, count)) ** 2, axis=0
        )
    from scipy.spatial import distance

    gaps = np.sort(distance.cdist(centres, centres), 1)
    widths = gaps[:, min(2 + len(group), count - 1)] * np.resize([1.0, 2.0], count) + 1e-9
    values = np.exp(-distance.cdist(white, centres, "sqeuclidean") / (2 * widths**2))

    def slopes(rows: slice, weights: np.ndarray) -> np.ndarray:
        weighted = values[rows].T * weights
        pull = (weighted.sum(1)[:, None] * centres - weighted @ white[rows]) / widths[:, None] ** 2
        return pull @ turn.T @ (group[:, None] == kept)

    return _Features(values, cloud.means(slopes))
