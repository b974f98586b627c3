"""Gaussians held by a square-root factor: dense, diagonal, or diagonal and low rank."""

from typing import Any, NamedTuple

import numpy as np

LOG_TWO_PI = float(np.log(2 * np.pi))


class Gaussian(NamedTuple):
    """JAX can trace ``stretch``, ``place`` and ``whiten_scores``, which use operators alone.

    A low-rank one stretches standard noise by ``spreads`` along ``axes``, and then scales each
    coordinate by ``factor``. A spread below one is a stiff direction, which adding a low-rank
    term to a covariance cannot give.
    """

    mean: Any  # (dim,)
    factor: Any  # (dim, dim) with covariance factor @ factor.T, or (dim,) of scales
    axes: Any = None  # (dim, rank), orthonormal
    spreads: Any = None  # (rank,)

    @property
    def is_dense(self) -> bool:
        return self.factor.ndim == 2

    @property
    def is_low_rank(self) -> bool:
        return self.axes is not None

    @property
    def sd(self) -> np.ndarray:
        if self.is_low_rank:
            variances = 1 + self.axes**2 @ (self.spreads**2 - 1)
            return self.factor * np.sqrt(np.maximum(variances, self.spreads.min(initial=1) ** 2))
        return np.linalg.norm(self.factor, axis=1) if self.is_dense else self.factor

    @property
    def log_volume(self) -> float:
        """The log determinant of the factor."""
        if self.is_dense:
            return float(np.linalg.slogdet(self.factor)[1])
        along_axes = np.log(self.spreads).sum() if self.is_low_rank else 0.0
        return float(np.log(self.factor).sum() + along_axes)

    @property
    def lower_factor(self) -> np.ndarray:
        """The Cholesky factor of a dense covariance."""
        lower = np.linalg.qr(self.factor.T).R.T
        return lower * np.sign(np.diag(lower))

    def stretch(self, vectors: np.ndarray) -> np.ndarray:
        """Whitened displacements in the original coordinates."""
        return vectors @ self.factor.T if self.is_dense else self.spread(vectors) * self.factor

    def place(self, noise: Any) -> Any:
        return self.mean + self.stretch(noise)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        if not self.is_dense:
            return self.spread((points - self.mean) / self.factor, -1)
        sd = self.sd  # dividing it out first keeps raw units from spoiling the pivots
        return ((points - self.mean) / sd) @ np.linalg.inv(self.factor / sd[:, None]).T

    def whiten_scores(self, scores: np.ndarray) -> np.ndarray:
        return scores @ self.factor if self.is_dense else self.spread(scores * self.factor)

    def unwhiten_scores(self, scores: np.ndarray) -> np.ndarray:
        if not self.is_dense:
            return self.spread(scores, -1) / self.factor
        sd = self.sd
        return scores @ np.linalg.inv(self.factor / sd[:, None]) / sd

    def log_density(self, noise: np.ndarray) -> np.ndarray:
        """The log density at ``place(noise)``."""
        return -0.5 * (np.vecdot(noise, noise) + len(self.mean) * LOG_TWO_PI) - self.log_volume

    def then(self, inner: Gaussian) -> Gaussian:
        """The Gaussian that is ``inner`` in this one's whitened coordinates.

        A low-rank one takes a diagonal ``inner``, and the result is then only close to that.
        """
        if self.is_low_rank:
            return self.rescaled(inner.factor)._replace(mean=self.place(inner.mean))
        factor = self.factor @ inner.factor if self.is_dense else self.factor * inner.factor
        return Gaussian(self.place(inner.mean), factor)

    def spread(self, vectors: np.ndarray, power: int = 1) -> np.ndarray:
        """Stretched along the axes alone."""
        if not self.is_low_rank or not len(self.spreads):
            return vectors
        return vectors + (vectors @ self.axes * (self.spreads**power - 1)) @ self.axes.T

    def without_axes_within(self, ratio: float) -> Gaussian:
        if not self.is_low_rank:
            return self
        kept = np.maximum(self.spreads, 1 / self.spreads) > ratio
        return self._replace(axes=self.axes[:, kept], spreads=self.spreads[kept])

    def rescaled(self, ratios: np.ndarray) -> Gaussian:
        """With other scales, and each stiff constraint and wide ridge left where it was."""
        axes, spreads = [], []
        for power in (-1, 1):
            own = self.spreads**power > 1
            excess = self.axes[:, own] * np.sqrt(self.spreads[own] ** (2 * power) - 1)
            turned, sizes, _ = np.linalg.svd(excess / ratios[:, None] ** power, full_matrices=False)
            axes.append(turned)
            spreads.append(np.hypot(1, sizes) ** power)
        return Gaussian(self.mean, self.factor * ratios, np.hstack(axes), np.hstack(spreads))


def axis_aligned(mean: np.ndarray, sd: np.ndarray, family: str) -> Gaussian:
    if family == "low_rank":
        return Gaussian(mean, sd, np.zeros((len(sd), 0)), np.zeros(0))
    return Gaussian(mean, np.diag(sd) if family == "dense" else sd)


def balanced_noise(rng: np.random.Generator, count: int, dim: int) -> np.ndarray:
    """Antithetic normal draws, with exactly unit covariance where there are enough."""
    half = rng.standard_normal((count // 2, dim))
    if len(half) >= dim:
        half = np.linalg.qr(half)[0] * np.sqrt(len(half))
    else:
        half /= np.sqrt((half**2).mean(0))
    return np.concatenate([half, -half])
