"""A test that draws follow a density known only by its scores."""

from typing import NamedTuple

import numpy as np

from numpyro_fisher.core.gaussian import Gaussian

_MOST_TESTED = 2000
_FLIPS = 1999
_LEAST_BLOCKS, _MOST_BLOCKS = 20, 200


class SteinTest(NamedTuple):
    """The squared kernel Stein discrepancy, and its p-value if the draws follow the posterior."""

    statistic: float
    p_value: float
    num_draws: int

    @property
    def rejects(self) -> bool:
        """At the 5% level."""
        return self.p_value <= 0.05

    def __str__(self) -> str:
        outcome = "tells the draws apart from" if self.rejects else "cannot tell the draws from"
        return f"The Stein test {outcome} the posterior (p = {self.p_value:.2g})."


def stein_test(
    points: np.ndarray, scores: np.ndarray, ess: float, rng: np.random.Generator
) -> SteinTest:
    """With an inverse multiquadric kernel, and a wild bootstrap over blocks of draws.

    Pairs within a block, or in neighbouring ones, are left out, since they may be dependent.
    """
    split = len(points) // 4  # the metric comes from other draws, or it would bias the test
    metric = _metric(points[:split])
    rows = np.unique(np.linspace(split, len(points) - 1, _MOST_TESTED).astype(int))
    x, s = metric.whiten(points[rows]), metric.whiten_scores(scores[rows])
    norms, own = np.vecdot(x, x), np.vecdot(x, s)

    def distances(a: slice, b: slice) -> np.ndarray:
        return np.maximum(norms[a, None] + norms[b] - 2 * x[a] @ x[b].T, 0)

    some = slice(None, None, len(rows) // 500 + 1)
    width = np.median(distances(some, some)) + 1e-300
    count = int(np.clip(ess / 6, _LEAST_BLOCKS, _MOST_BLOCKS))
    starts = np.unique(np.arange(count) * len(rows) // count)
    blocks = np.zeros((len(starts), len(starts)))
    for i in range(len(starts) - 2):  # strips of the upper triangle, which stay in the cache
        a, b = slice(*starts[i : i + 2]), slice(starts[i + 2], None)
        base = 1 / (width + (squares := distances(a, b)))
        linear = own[a, None] + own[b] - x[a] @ s[b].T - s[a] @ x[b].T + x.shape[1]
        kernel = np.sqrt(width * base) * (s[a] @ s[b].T + base * (linear - 3 * base * squares))
        blocks[i, i + 2 :] = np.add.reduceat(kernel.sum(0), starts[i + 2 :] - b.start)
    sizes = np.diff(starts, append=len(rows))
    signs = rng.choice([-1.0, 1.0], (_FLIPS, len(starts)))
    exceeding = (np.vecdot(signs @ blocks, signs) >= blocks.sum()).sum()
    statistic = blocks.sum() / np.triu(np.outer(sizes, sizes), 2).sum()
    return SteinTest(float(statistic), float((1 + exceeding) / (1 + _FLIPS)), len(rows))


def _metric(points: np.ndarray) -> Gaussian:
    sd = points.std(0)
    sd = np.where(sd > 0, sd, 1.0)
    if 3 * points.shape[1] > len(points):
        return Gaussian(points.mean(0), sd)
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov((points / sd).T)))
    return Gaussian(points.mean(0), sd[:, None] * vectors * np.sqrt(np.maximum(values, 1e-12)))
