"""Many L-BFGS ascents at once, with every line search done as one batch."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

TRIALS = np.array([1.0, 4.0])  # step lengths tried at once, in units of each path's reach
_MEMORY = 10
_PATIENCE = 3


class Paths(NamedTuple):
    position: np.ndarray  # (paths, dim)
    value: np.ndarray  # (paths,)
    gradient: np.ndarray  # (paths, dim)
    variance: np.ndarray  # (paths, dim), a diagonal estimate of the inverse curvature


@np.errstate(all="ignore")
def ascend(
    objective: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    position: np.ndarray,
    value: np.ndarray,
    gradient: np.ndarray,
    *,
    max_steps: int,
    tolerance: float,
) -> Paths:
    """Climb from each start until no path gains ``tolerance`` in a few steps running.

    ``objective`` maps points to values and gradients; its value is minus infinity wherever
    either is unusable, and a path backs away from there.
    """
    count, dim = position.shape
    rows = np.arange(count)
    variance = np.ones_like(position) / np.maximum(np.abs(gradient).max(1, keepdims=True), 1.0)
    history: deque[tuple[np.ndarray, np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    reach, idle = np.ones(count), np.zeros(count)
    for _ in range(max_steps):
        direction = _direction(gradient, variance, history)
        # Far jumps overflow, and can make a solver inside the model crawl.
        room = ((2 + np.abs(position)) / (np.abs(direction) + 1e-300)).min(1)
        lengths = np.minimum(reach, room / TRIALS[1] * 1.5)[:, None] * TRIALS
        trials = position[:, None] + lengths[..., None] * direction[:, None]
        values, gradients = objective(trials.reshape(-1, dim))
        best = values.reshape(count, -1).argmax(1)
        picked = rows * len(TRIALS) + best
        gain = values[picked] - value
        moved = gain > 0
        step = np.where(moved[:, None], trials[rows, best] - position, 0.0)
        change = np.where(moved[:, None], gradient - gradients[picked], 0.0)
        position, value = position + step, np.where(moved, values[picked], value)
        gradient = np.where(moved[:, None], gradients[picked], gradient)

        curvature = np.vecdot(step, change)
        usable = curvature > 1e-12 * np.sqrt(np.vecdot(step, step) * np.vecdot(change, change))
        history.append((step, change, np.where(usable, 1 / np.where(usable, curvature, 1), 0)))
        variance = _update_variance(variance, step, change, usable)
        length = lengths[rows, best]
        reach = np.where(
            moved, np.where(usable, np.minimum(4 * length, 1), 4 * length), length / 16
        )
        promised = reach * np.vecdot(direction, gradient)
        idle = np.where(np.where(moved, gain, promised) < tolerance, idle + 1, 0)
        if (idle >= _PATIENCE).all():
            break
    return Paths(position, value, gradient, variance)


def _direction(
    gradient: np.ndarray,
    variance: np.ndarray,
    history: deque[tuple[np.ndarray, np.ndarray, np.ndarray]],
) -> np.ndarray:
    direction, corrections = gradient, []
    for step, change, weight in reversed(history):
        corrections.append(weight * np.vecdot(step, direction))
        direction = direction - corrections[-1][:, None] * change
    direction = direction * variance
    for (step, change, weight), correction in zip(history, reversed(corrections), strict=True):
        direction = direction + (correction - weight * np.vecdot(change, direction))[:, None] * step
    return np.where(np.isfinite(direction), direction, 0.0)


def _update_variance(
    variance: np.ndarray, step: np.ndarray, change: np.ndarray, usable: np.ndarray
) -> np.ndarray:
    """The diagonal of a rescaled BFGS update, which lets raw units sort themselves out."""
    curvature = np.vecdot(step, change)[:, None]
    rescale = np.vecdot(change * variance, change)[:, None] / curvature
    along_step = step**2 / variance / np.vecdot(step / variance, step)[:, None]
    precision = rescale / variance * (1 - along_step) + change**2 / curvature
    sound = usable[:, None] & (precision > 0) & np.isfinite(precision)
    return np.where(sound, 1 / precision, variance)
