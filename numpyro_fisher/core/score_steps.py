"""The two steps that fit a Gaussian to scores.

Both work in the current fit's whitened coordinates, so they have no units and need no jitter.
``noise`` is a batch of whitened draws and ``scores`` their whitened scores.
"""

import numpy as np

from numpyro_fisher.core.gaussian import Gaussian

MOST_AXES = 64
_LEAST_STRENGTH = 0.15  # the log of a spread that is worth an axis


def match_scores(
    current: Gaussian,
    noise: np.ndarray,
    scores: np.ndarray,
    step: float,
    weights: np.ndarray | None = None,
) -> Gaussian:
    """One batch-and-match step (Cai and others, arXiv 2402.14758).

    It minimises the covariance-weighted Fisher divergence on the batch, held near
    ``current`` by a penalty of ``1 / step``. With ``C`` and ``G`` the covariances of the
    draws and of the scores, a large step solves ``S G S = C``. ``weights`` sum to one.
    """
    if weights is None:
        weights = np.full(len(noise), 1 / len(noise))
    if current.is_low_rank:
        return _match_low_rank(current, noise, scores, step, weights)
    return current.then(_match(noise, scores, step, weights, dense=current.is_dense))


def _match(
    noise: np.ndarray, scores: np.ndarray, step: float, weights: np.ndarray, *, dense: bool
) -> Gaussian:
    share = step / (1 + step)
    noise_mean, score_mean = weights @ noise, weights @ scores
    root_weights = np.sqrt(step * weights)[:, None]
    # The new covariance solves S U S + S = V, with U = pull' pull and V = I + spread' spread.
    spread = np.vstack([root_weights * (noise - noise_mean), np.sqrt(share) * noise_mean])
    pull = np.vstack([root_weights * (scores - score_mean), np.sqrt(share) * score_mean])
    dim = noise.shape[1]
    if dense:
        root = np.linalg.cholesky(np.eye(dim) + spread.T @ spread)
        pull = np.vstack([pull @ root, np.zeros((max(dim - len(pull), 0), dim))])
        _, strengths, axes = np.linalg.svd(pull, full_matrices=False)
        factor = root @ axes.T * _shrinkage(strengths)
        newton = factor @ (score_mean @ factor)
    else:
        root = np.sqrt(1 + (spread**2).sum(0))
        factor = root * _shrinkage(root * np.linalg.norm(pull, axis=0))
        newton = factor**2 * score_mean
    return Gaussian(share * (newton + noise_mean), factor)


def _match_low_rank(
    current: Gaussian, noise: np.ndarray, scores: np.ndarray, step: float, weights: np.ndarray
) -> Gaussian:
    """A diagonal step, and then a dense one within the axes and the directions that fit worst.

    Even rows find those directions and odd rows measure them. In many dimensions, the rows that
    found a direction would show it as stiff even if it were noise.
    """
    scaled = current.rescaled(_match(noise, scores, step, weights, dense=False).factor)
    offsets, slopes = current.stretch(noise), current.unwhiten_scores(scores)
    noise, scores = scaled.whiten(current.mean + offsets), scaled.whiten_scores(slopes)
    gaps = (noise[::2] + scores[::2]) * np.sqrt(weights[::2, None])
    found = _main_directions(gaps, min(len(gaps) // 8, MOST_AXES // 2))
    basis = np.linalg.qr(np.hstack([scaled.axes, found])).Q
    held_out = weights[1::2] / weights[1::2].sum()
    inner = _match(noise[1::2] @ basis, scores[1::2] @ basis, step, held_out, dense=True)
    axes, spreads, _ = np.linalg.svd(scaled.spread(basis.T) @ basis @ inner.factor)
    strengths = np.abs(np.log(spreads))
    kept = np.argsort(-strengths)[: min((strengths > _LEAST_STRENGTH).sum(), MOST_AXES)]
    new = scaled._replace(axes=basis @ axes[:, kept], spreads=spreads[kept])
    newton = weights @ offsets + new.stretch(new.whiten_scores(weights @ slopes))
    return new._replace(mean=current.mean + step / (1 + step) * newton)


def _main_directions(rows: np.ndarray, count: int) -> np.ndarray:
    """Leading right singular vectors, not normalised, by two rounds of subspace iteration."""
    mixtures = np.cos(np.outer(np.arange(len(rows)) + 0.5, np.arange(count)) * np.pi / len(rows))
    for _ in range(2):
        mixtures = np.linalg.qr(rows @ (rows.T @ mixtures)).Q
    return rows.T @ mixtures


def _shrinkage(strengths: np.ndarray) -> np.ndarray:
    return np.sqrt(2 / (1 + np.hypot(1, 2 * strengths)))


def ascend_elbo(current: Gaussian, noise: np.ndarray, scores: np.ndarray, step: float) -> Gaussian:
    """One natural-gradient step on the ELBO, with the curvature from Stein's lemma."""
    share = min(step / (1 + step), 0.7)
    score_mean = scores.mean(0)
    if current.is_dense:
        cross = noise.T @ (scores - score_mean) / len(noise)
        curvature, axes = np.linalg.eigh(-0.5 * (cross + cross.T))
        factor = axes / np.sqrt(1 - share + share * np.abs(curvature))
        newton = factor @ (score_mean @ factor)
    else:
        curvature = -(noise * (scores - score_mean)).mean(0)
        factor = 1 / np.sqrt(1 - share + share * np.abs(curvature))
        newton = factor**2 * score_mean
    return current.then(Gaussian(share * newton, factor))
