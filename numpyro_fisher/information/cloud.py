"""Weighted points of a distribution, with its scores, averaged in blocks for a standard error."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

BLOCKS = 40


@dataclass(frozen=True, eq=False)
class Cloud:
    points: np.ndarray  # (count, dim)
    scores: np.ndarray  # (count, dim); for discrete points, differences, with a last axis for them
    weights: np.ndarray  # with a mean of 1
    is_exact: bool  # for every quantity that is asked of it
    # The score of the marginal of some coordinates, or None if that cannot be worked out
    marginal: Callable[[np.ndarray], np.ndarray | None] = lambda _: None
    owners: np.ndarray | None = None  # the site of each coordinate, for a posterior

    @cached_property
    def blocks(self) -> list[slice]:
        """Runs of points, which are independent of each other even in a chain."""
        count = len(self.points)
        edges = np.linspace(0, count, 2 if self.is_exact else min(BLOCKS, count) + 1).astype(int)
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    def means(self, function: Callable[[slice, np.ndarray], Any]) -> np.ndarray:
        """Each block's estimate of a mean, from a weighted sum over its rows."""
        share = len(self.blocks) / len(self.points)
        return np.array([function(rows, self.weights[rows] * share) for rows in self.blocks])

    def products(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Each block's mean product in each coordinate."""
        terms = (first * second).reshape(*first.shape[:2], -1).sum(-1)
        return self.means(lambda rows, weights: weights @ terms[rows])
