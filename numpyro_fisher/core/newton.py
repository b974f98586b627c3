"""Newton's method for a maximum, whatever the units of its coordinates."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg

_LONGEST_LOG_STEP = 3.0
_MOST_STALLS = 3  # steps that gained next to nothing, because rounding hides the rest
_FLAT = 1e-14


class Slope(NamedTuple):
    value: float  # minus infinity where it or the gradient is unusable
    gradient: np.ndarray
    size: float  # the sum of the magnitudes of its terms, which sets its rounding error


class End(NamedTuple):
    position: np.ndarray
    slope: Slope
    is_quadratic: bool  # the curvature, which is minus the Hessian, never changed


def maximise(
    slope_at: Callable[[np.ndarray], Slope],
    curvature_at: Callable[[np.ndarray], np.ndarray],
    position: np.ndarray,
    is_logarithmic: np.ndarray,
    enough: float = 0.0,
    most_steps: int = 200,
) -> End:
    """Climb until a step promises less than ``enough``, or than rounding can show.

    A quadratic takes one step. The caller judges the end, which may be a slope to infinity.
    Steps in logarithmic coordinates are kept short, since far along them all is flat.
    """
    slope, is_last, first, moves = slope_at(position), False, None, 0
    stalls = 0
    while moves < most_steps and stalls < _MOST_STALLS:
        curvature = curvature_at(position)
        if not np.isfinite(curvature).all():
            break
        step = _step(curvature, slope.gradient, is_logarithmic)
        promise, first = step @ slope.gradient / 2, curvature if first is None else first
        if is_last or promise <= max(enough, 1e-24 * slope.size):
            step, moved = _off_saddle(slope_at, position, slope, curvature, is_logarithmic)
            is_last = False
        elif is_last := promise < 1e-13 * slope.size:  # too small to verify, but worth taking
            found = slope_at(position + step)
            moved = (1.0, found) if found.value > slope.value - 1e-12 * slope.size else None
        else:
            reach = 3 * _LONGEST_LOG_STEP / np.abs(step[is_logarithmic]).max(initial=1e-9)
            moved = search(slope_at, position, step, slope, reach)
        if moved is None:
            break
        stalls += moved[0] < 1e-3 and moved[1].value < slope.value + 1e-6 * slope.size
        position, slope, moves = position + moved[0] * step, moved[1], moves + 1
    return End(
        position, slope, first is not None and moves > 0 and np.allclose(first, curvature, 1e-9, 0)
    )


def _off_saddle(
    slope_at: Callable[[np.ndarray], Slope],
    position: np.ndarray,
    start: Slope,
    curvature: np.ndarray,
    is_logarithmic: np.ndarray,
) -> tuple[np.ndarray, tuple[float, Slope] | None]:
    """A move along upward curvature, such as the one that parts two equal components."""
    values, vectors, units = spectrum(curvature)
    step = units * vectors[:, 0] * np.sqrt(start.size)
    step *= np.sign(step @ start.gradient) or 1.0
    step /= max(1.0, np.abs(step[is_logarithmic]).max(initial=0.0))
    for length in (1.0, 0.2, 0.04, 0.008) if values[0] < -1e-6 else ():
        found = slope_at(position + length * step)
        if found.value > start.value + 1e-9 * start.size:
            return step, (length, found)
    return step, None


def spectrum(curvature: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Eigenvalues and eigenvectors in units that give a unit diagonal, and those units."""
    diagonal = np.abs(np.diag(curvature))
    units = 1 / np.sqrt(np.where(diagonal > 1e-290, diagonal, 1.0))
    values, vectors = np.linalg.eigh(curvature * units * units[:, None])
    return values, vectors, units


def inverse_root(curvature: np.ndarray, is_free: np.ndarray | None = None) -> np.ndarray:
    """``R`` with ``R R'`` the inverse, taking eigenvalues as positive and leaving out flat ones.

    Coordinates that are not free are held still.
    """
    if is_free is not None:
        return np.eye(len(is_free))[:, is_free] @ inverse_root(curvature[np.ix_(is_free, is_free)])
    with contextlib.suppress(linalg.LinAlgError, ValueError):
        factor = linalg.cholesky(curvature)
        if (np.diag(factor) ** 2 > 1e-9 * np.diag(curvature)).all():
            return linalg.lapack.dtrtri(factor)[0]
    values, vectors, units = spectrum(curvature)
    kept = np.abs(values) > _FLAT * np.abs(values).max()
    return units[:, None] * vectors[:, kept] / np.sqrt(np.abs(values[kept]))


def _step(curvature: np.ndarray, gradient: np.ndarray, is_logarithmic: np.ndarray) -> np.ndarray:
    values, vectors, units = spectrum(curvature)
    values = np.maximum(np.abs(values), _FLAT * max(np.abs(values).max(), 1.0))
    step = units * (vectors @ (vectors.T @ (units * gradient) / values))
    damping = np.zeros(len(step))
    for _ in range(60):
        too_long = is_logarithmic & (np.abs(step) > _LONGEST_LOG_STEP)
        if not too_long.any():
            break
        least = 0.1 * np.abs(gradient) * units**2 / _LONGEST_LOG_STEP + values.min()
        damping = np.where(too_long, np.maximum(4 * damping, least), damping)
        damped = (vectors * values) @ vectors.T + np.diag(damping)
        step = units * np.linalg.solve(damped, units * gradient)
    return step


def search(
    slope_at: Callable[[np.ndarray], Slope],
    position: np.ndarray,
    step: np.ndarray,
    start: Slope,
    reach: float,
) -> tuple[float, Slope] | None:
    """A length of ``step``, at most ``reach``, that gains enough, with the slope there."""
    rise, length = step @ start.gradient, 1.0
    while (found := slope_at(position + length * step)).value < start.value + 1e-4 * length * rise:
        length /= 4
        if length * rise < 1e-15 * start.size:
            return None
    # On a wall like exp(-x), Newton's step falls far short.
    while length >= 1 and 2 * length <= reach and step @ found.gradient > 0.2 * rise / length**4:
        further = slope_at(position + 2 * length * step)
        if not further.value > found.value:
            break
        length, found = 2 * length, further
    return length, found


def conjugate_gradients(
    product: Callable[[np.ndarray], np.ndarray], target: np.ndarray, tolerance: float, limit: int
) -> np.ndarray | None:
    """Solve ``product(x) = target``; None if that is slow, or it is not positive definite."""
    solution, residual, direction = np.zeros_like(target), target, target
    for _ in range(limit):
        norm = residual @ residual
        if norm <= tolerance**2 * (target @ target):
            return solution
        image = product(direction)
        if not direction @ image > 0:
            return None
        length = norm / (direction @ image)
        solution, residual = solution + length * direction, residual - length * image
        direction = residual + (residual @ residual) / norm * direction
    return None
