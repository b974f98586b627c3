"""Racing scattered starts uphill, and turning angles so that their seams lie out of the way."""

from typing import Any

import numpy as np

from numpyro_fisher.core import lbfgs
from numpyro_fisher.model.coordinates import angle_from_centre
from numpyro_fisher.model.target import BATCH_SIZE, Draws, Target

_PATHS = BATCH_SIZE // len(lbfgs.TRIALS)
_MAX_STEPS = 50
_STEPS_IF_COSTLY = 20  # where score matching finishes for fewer evaluations
_TOLERANCE = 0.05  # nats: the Gaussian fit finishes the climb


def climb(target: Target, starts: Draws, held: np.ndarray | None = None) -> lbfgs.Paths:
    """Where a short L-BFGS ascent takes each of the first starts, not moving those ``held``."""
    position, value, score, _ = starts.take(slice(_PATHS))
    free: Any = slice(None) if held is None else ~held

    def objective(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        whole = points
        if held is not None:
            whole = position.repeat(len(lbfgs.TRIALS), 0)
            whole[:, free] = points
        log_density, gradient = target.compute_value_and_grad(whole)
        return log_density, gradient[:, free]

    is_costly = target.has_large_data or (held is None and target.is_recentred)
    steps = _STEPS_IF_COSTLY if is_costly else _MAX_STEPS
    found = lbfgs.ascend(
        objective, position[:, free], value, score[:, free], max_steps=steps, tolerance=_TOLERANCE
    )
    paths = lbfgs.Paths(position.copy(), found.value, score.copy(), np.ones_like(position))
    for field in ("position", "gradient", "variance"):
        getattr(paths, field)[:, free] = getattr(found, field)
    return paths


def starting_sd(paths: lbfgs.Paths) -> np.ndarray:
    """For each path, sds small enough that a Gaussian there stays in its basin."""
    return np.minimum(0.3 * np.sqrt(paths.variance), 0.1 + 0.1 * np.abs(paths.position))


def turn_angles(target: Target, starts: Draws) -> Draws:
    """Centre each angle's coordinates on its mode, and return the starts in the new ones.

    Unconstraining cuts a circle open, and a posterior that straddles the cut looks like two
    modes at infinity. An interval one turn long counts too, if the density is periodic.
    """
    blocks = target.model.survey.blocks
    sites = [name for name, block in blocks.items() if block.circle_start is not None]
    if sites:
        target.configure(target.chart._replace(wraps=np.ones_like(target.chart.wraps)))
    angles = np.isin(target.owners, [name for name in sites if _is_periodic(target, starts, name)])
    for _ in range(2 if angles.any() else 0):  # the first cut may stop the climb short
        paths = climb(target, starts)
        mode = paths.position[paths.value.argmax()]
        turn = target.embed(np.where(angles, angle_from_centre(mode), 0.0))
        target.configure(target.chart._replace(turn=target.chart.turn + turn))
        moved = target.evaluate(starts.position)
        if moved.usable.any():
            starts = moved.usable_batch()
    return starts


def _is_periodic(target: Target, starts: Draws, site: str) -> bool:
    edge = 25.0  # within 1e-10 of a bound, and with the same Jacobian at either one
    low, high = (
        target.evaluate(np.where(target.owners == site, side, starts.position)).log_density
        for side in (-edge, edge)
    )
    return bool(np.isclose(low, high, rtol=1e-5, atol=1e-3).mean() > 0.5)
