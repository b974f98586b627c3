"""Racing starts of two kinds, because the start decides which basin a fit ends in.

A climb to a mode copes with any scaling, but in a centred hierarchy it runs down the neck of
the funnel. A diffuse Gaussian that follows the ELBO finds the bulk there. The ELBO chooses.
"""

import numpy as np

from numpyro_fisher.approximation.matching import Fit, coordinate_misfits, distance, fit_gaussian
from numpyro_fisher.core.gaussian import Gaussian, axis_aligned
from numpyro_fisher.core.lbfgs import Paths
from numpyro_fisher.core.score_steps import ascend_elbo
from numpyro_fisher.model.target import Draws, Target
from numpyro_fisher.sampling.climb import climb, starting_sd
from numpyro_fisher.sampling.recentring import members

MAX_RIVALS = 4
NEGLIGIBLE_NATS = 7.0  # a mode this far below the best holds a thousandth of its mass
_SEPARATE_SDS = 4.0
_NEARLY_GAUSSIAN = 1.0  # a Fisher divergence; the neck of any funnel has about 2
_ALONG_THE_WAY = np.linspace(0, 1, 6)


def race(
    target: Target, starts: Draws, rng: np.random.Generator, family: str, first: Fit | None = None
) -> list[Fit]:
    """A Gaussian for each separate mode that holds real mass, the heaviest first.

    A ``first`` fit, of a recentred hierarchy, leaves only other basins to be fitted.
    """
    fits = [] if first is None else [first]

    def is_known(mean: np.ndarray) -> bool:
        if any(distance(fit.gaussian, mean) < 2 for fit in fits):
            return True
        return (
            first is not None
            and not has_density_barrier(target, first.gaussian.mean, mean[None])[0]
        )

    def fit_new_basins(paths: Paths) -> None:
        waiting, sds = list(np.argsort(-paths.value)), starting_sd(paths)
        for fit in fits:
            waiting = in_other_basins(target, fit.gaussian, paths, waiting)
        while waiting and len(fits) <= MAX_RIVALS:
            path = waiting.pop(0)
            start = axis_aligned(paths.position[path], sds[path], family)
            fits.append(fit_gaussian(target, start, rng, is_known=is_known))
            waiting = in_other_basins(target, fits[-1].gaussian, paths, waiting)

    fit_new_basins(climb(target, starts))

    leader = max(fits, key=lambda fit: fit.elbo)
    if leader.misfit > _NEARLY_GAUSSIAN and first is None:
        for mean in (_above_the_neck(target, leader), starts.position[0]):
            start = axis_aligned(mean, np.full(target.dim, 0.3), family)
            fits.append(
                fit_gaussian(target, start, rng, update=ascend_elbo, step=0.5, max_steps=40)
            )
            if fits[-1].elbo > leader.elbo - 1 and fits[-1].misfit < 2 * leader.misfit:
                break
    return select_separate_modes(target, fits)


def _above_the_neck(target: Target, fit: Fit) -> np.ndarray:
    """The mode when the worst-fitted coordinates, a funnel's log scales, are held wide.

    A fit comes down to the right scale in a few steps, but only crawls up from a neck.
    """
    misfits, mean = coordinate_misfits(fit.gaussian, fit.noise, fit.scores), fit.gaussian.mean
    is_scale = misfits > 0.5 * misfits.max()
    wide = np.where(is_scale, np.log1p(np.abs(mean[~is_scale]).max(initial=0.0)), mean)
    start = target.evaluate(wide[None])
    return (
        climb(target, start, held=is_scale).position[0]
        if start.usable.all() and not is_scale.all()
        else mean
    )


def in_other_basins(target: Target, fit: Gaussian, paths: Paths, waiting: list[int]) -> list[int]:
    """The paths that ended high enough to matter, and behind a valley as seen from the fit."""
    # A mode's mass is its height times its width, and recentred latents have much the same width.
    widths = np.where(members(target) & target.is_recentred, 0.02, 1.0).sum()
    highest = target.evaluate(fit.mean[None]).log_density[0]
    highest = highest if target.is_recentred else np.fmax(highest, paths.value.max())
    lowest = highest - 2 * (NEGLIGIBLE_NATS + widths)
    far = np.linalg.norm(fit.whiten(paths.position), axis=1) > 2
    rivals = [path for path in waiting if far[path] and paths.value[path] > lowest]
    behind = has_density_barrier(target, fit.mean, paths.position[rivals])
    return [path for path, is_behind in zip(rivals, behind, strict=True) if is_behind]


def has_density_barrier(target: Target, origin: np.ndarray, points: np.ndarray) -> np.ndarray:
    """For each point, whether the density dips on the straight way there from ``origin``.

    Without funnels, one that is far higher also counts: ``origin`` is then on a saddle.
    """
    if not len(points):
        return np.zeros(0, bool)
    way = origin + _ALONG_THE_WAY[:, None] * (points[:, None] - origin)
    draws = target.evaluate(way.reshape(-1, target.dim))
    heights = np.where(draws.usable, draws.log_density, -np.inf).reshape(len(points), -1)
    is_higher = heights[:, -1] > heights[:, 0] + NEGLIGIBLE_NATS + target.dim / 2
    is_behind = heights[:, 1:-1].min(1) < heights[:, [0, -1]].min(1) - 0.5
    return is_behind | (is_higher & target.is_recentred)


def select_separate_modes(target: Target, fits: list[Fit]) -> list[Fit]:
    best, *others = sorted(fits, key=lambda fit: -fit.elbo)
    modes = [best]
    for fit in others:
        mean, known = fit.gaussian.mean, np.array([mode.gaussian.mean for mode in modes])
        is_far = all(
            max(distance(mode.gaussian, mean), distance(fit.gaussian, mode.gaussian.mean))
            > _SEPARATE_SDS
            for mode in modes
        )
        is_heavy = fit.elbo > best.elbo - NEGLIGIBLE_NATS
        if is_far and is_heavy and has_density_barrier(target, mean, known).all():
            modes.append(fit)
    return modes
