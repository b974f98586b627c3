"""Importance weights, Pareto-smoothed (Vehtari and others, arXiv 1507.02646)."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from numpyro_fisher.core.gaussian import Gaussian

MOST_PARETO_K = 0.7  # past it, smoothed weights converge too slowly to use
_MIN_TAIL_SPREAD = 0.5  # the largest weight's excess, relative to the weight where the tail starts


class Weights(NamedTuple):
    weights: np.ndarray  # smoothed, summing to one
    pareto_k: float
    ess: float

    @property
    def share(self) -> float:
        """The effective sample size as a fraction of the draws."""
        return self.ess / len(self.weights)


class HeavyTailed(NamedTuple):
    """A Student t around a Gaussian: a proposal that visits the tails which it would miss."""

    core: Gaussian

    @property
    def df(self) -> float:
        # Growing with the dimension keeps three quarters of the draws useful on a Gaussian.
        return 4 + len(self.core.mean) / 2

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        normal = rng.standard_normal((count, len(self.core.mean)))
        return normal * np.sqrt(self.df / rng.chisquare(self.df, (count, 1)))

    def log_density(self, noise: np.ndarray) -> np.ndarray:
        df, dim = self.df, len(self.core.mean)
        constant = (
            math.lgamma((df + dim) / 2) - math.lgamma(df / 2) - dim / 2 * math.log(df * np.pi)
        )
        return constant - (df + dim) / 2 * np.log1p((noise**2).sum(-1) / df) - self.core.log_volume


class Mixture(NamedTuple):
    """A ``HeavyTailed`` proposal around each of some Gaussians, in fixed shares."""

    cores: Sequence[Gaussian]
    shares: np.ndarray

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        sizes = np.diff(np.round(count * np.cumsum([0, *self.shares]))).astype(int)
        parts = zip(self.cores, sizes, strict=True)
        return np.concatenate([core.place(HeavyTailed(core).noise(rng, n)) for core, n in parts])

    def draw_independent(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Unlike ``draw``, with random component sizes and in random order."""
        fractions = rng.multinomial(count, self.shares) / count
        return rng.permutation(self._replace(shares=fractions).draw(rng, count))

    def log_density(self, positions: np.ndarray) -> np.ndarray:
        logs = [HeavyTailed(core).log_density(core.whiten(positions)) for core in self.cores]
        return np.logaddexp.reduce(np.log(self.shares)[:, None] + logs)


def smooth(log_ratios: np.ndarray) -> Weights:
    """Normalised weights whose largest are replaced by a fitted Pareto tail. NaN weighs nothing."""
    finite = np.isfinite(log_ratios)
    if not finite.any():
        return Weights(np.zeros(len(log_ratios)), math.inf, 0.0)
    weights = np.where(finite, np.exp(log_ratios - log_ratios[finite].max()), 0.0)
    size = math.ceil(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    edge, *tail = weights.argsort()[-size - 1 :].tolist()
    excess = weights[tail] - weights[edge]
    # A tail has a shape only if its weights differ. Among equal ones, k would describe noise.
    if excess[-1] < _MIN_TAIL_SPREAD * weights[edge]:
        shape = -math.inf
    elif excess[size // 4] > 1e-12:
        shape, scale = _fit_pareto(excess)
        levels = (np.arange(size) + 0.5) / size
        fitted = scale * special.boxcox(1 / (1 - levels), shape)
        weights[tail] = np.minimum(weights[edge] + fitted, 1.0)
    else:  # a few hold everything
        shape = math.inf
    weights /= weights.sum()
    return Weights(weights, shape, float(1 / (weights @ weights)))


def _fit_pareto(excess: np.ndarray) -> tuple[float, float]:
    """Zhang and Stephens' estimate of a generalised Pareto's shape and scale, from sorted data."""
    size = len(excess)
    points = 30 + math.isqrt(size)
    offsets = 1 - np.sqrt(points / (np.arange(points) + 0.5))
    rates = 1 / excess[-1] + offsets / (3 * excess[int(size / 4 + 0.5) - 1] + 1e-300)
    shapes = np.log1p(-rates[:, None] * excess).mean(1)
    rate = special.softmax(size * (np.log(-rates / shapes) - shapes - 1)) @ rates
    shape = float(np.log1p(-rate * excess).mean())
    return (size * shape + 5) / (size + 10), -shape / rate  # a weak prior at one half


def resample(offset: float, weights: np.ndarray, count: int) -> np.ndarray:
    """Rows drawn systematically, which repeats as few as it can; ``offset`` lies in [0, 1)."""
    levels = (np.arange(count) + offset) / count
    edges = np.cumsum(weights)
    return np.searchsorted(edges, levels * edges[-1], side="right")


def copies_together(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """An order for resampled draws, whose scattered copies would pass for independent ones."""
    marks = sum(x.reshape(len(x), -1).sum(1, dtype=float) for x in arrays)
    _, first, copies = np.unique(marks, return_index=True, return_inverse=True, equal_nan=False)
    return np.argsort(first[copies], kind="stable")
