"""A Gaussian that matches a density near any point, in a few of its coordinates."""

import numpy as np

from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.search.space import Evaluate

_RELATIVE_STEP = 1e-5


def fit_local_gaussians(
    evaluate: Evaluate, points: np.ndarray, sd: np.ndarray, max_sds: np.ndarray
) -> list[Gaussian]:
    """The Laplace approximation at a maximum; elsewhere, as wide as the density stays level.

    ``sd`` sets the finite-difference steps, and ``max_sds`` bounds each point's flat directions.
    A point with no finite gradient is left out.
    """
    count, dim = points.shape
    offsets = np.vstack([np.zeros(dim), np.diag(_RELATIVE_STEP * sd)])
    heights, gradients = evaluate((points[:, None] + offsets).reshape(-1, dim))
    gaussians = []
    for point, max_sd, is_finite, (gradient, *shifted) in zip(
        points,
        np.broadcast_to(max_sds, points.shape),
        np.isfinite(heights).reshape(count, -1).all(1),
        gradients.reshape(count, -1, dim) * sd,
        strict=True,
    ):
        hessian = (shifted - gradient) / _RELATIVE_STEP
        if not (is_finite and np.abs(hessian).max() < 1e100 and np.abs(gradient).max() < 1e50):
            continue
        curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        precision = (axes * np.abs(curvatures)) @ axes.T + np.outer(gradient, gradient) / 4
        precisions, axes = np.linalg.eigh(precision + np.diag((sd / max_sd) ** 2))
        factor = axes / np.sqrt(np.maximum(precisions, 1e-14 * precisions.max()))
        mean = point + sd * (factor @ (gradient @ factor)) / 2
        gaussians.append(Gaussian(mean, sd[:, None] * factor))
    return gaussians
