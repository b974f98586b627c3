"""Finite starting points, and the repairs to a target that they show to be needed."""

import numpy as np

from numpyro_fisher.core.devices import to_host
from numpyro_fisher.model import faults, gaps
from numpyro_fisher.model.target import BATCH_SIZE, Draws, Target

# Raw predictors in the thousands overflow anywhere but very near zero.
_SHRINKAGES = (1.0, 0.1, 1e-3, 1e-5, 1e-8)
_WIDENINGS = (3.0, 10.0, 100.0, 1e3, 1e5)


def find_starts(target: Target, rng: np.random.Generator) -> Draws:
    """A batch of scattered points with finite density, or a ``ModelError`` that says why not."""
    masked = target.model.survey.per_coordinate("is_masked")
    if masked.any():
        target.configure(target.chart._replace(in_use=~masked))
    scattered = scattered_points(target, rng)
    starts = _make_finite(target, scattered, rng)
    if masked.any():
        # Masked entries that nothing reads, as obs_mask leaves behind, are flat directions.
        in_use = ~masked | (starts.score != 0).any(0)
        target.configure(target.chart._replace(in_use=in_use))
        if in_use.any():
            target.pin_unused()
        starts = target.evaluate(target.restrict(starts.position))
    return starts


def more_starts(target: Target, rng: np.random.Generator) -> Draws:
    """Another batch, for a target that ``find_starts`` has repaired."""
    return _make_finite(target, scattered_points(target, rng), rng)


def scattered_points(target: Target, rng: np.random.Generator) -> np.ndarray:
    """Points near zero, as NUTS starts, alternating with points across the prior's bulk."""
    quarter = (BATCH_SIZE // 4, target.dim)
    near, spread = rng.uniform(-2, 2, quarter), rng.standard_normal(quarter)
    near[0] *= 0.05
    location, scale = (
        target.restrict(target.model.survey.per_coordinate(f"prior_{f}"))
        for f in ("location", "scale")
    )
    groups = [near, location + scale * spread, -near, location - scale * spread]
    return np.stack(groups, axis=1).reshape(BATCH_SIZE, -1)


def _make_finite(target: Target, scattered: np.ndarray, rng: np.random.Generator) -> Draws:
    tried = [starts := target.evaluate(scattered)]
    if not starts.usable.any() and _fill_masked_gaps(target, scattered):
        tried = [starts := target.evaluate(scattered)]
    for factor in (*_SHRINKAGES[1:], *_WIDENINGS):
        if starts.usable.sum() >= (BATCH_SIZE // 2 if factor < 1 else 1):
            break
        tried.append(target.evaluate(factor * rng.uniform(-2, 2, scattered.shape)))
        rows = np.arange(BATCH_SIZE)
        starts = Draws.join(starts, tried[-1]).take(
            np.where(starts.usable, rows, rows + BATCH_SIZE)
        )
    if not starts.usable.any():
        raise faults.no_start_error(target, Draws.join(*tried))
    return starts.usable_batch()


def _fill_masked_gaps(target: Target, points: np.ndarray) -> bool:
    """Whether there were any to fill, in a density that they leave finite."""
    split, arrays = len(target.data), [*target.data, *target.program.constants]
    if not any(x.dtype == float and np.isnan(to_host(x)).any() for x in arrays):
        return False
    points = points * np.resize(_SHRINKAGES, BATCH_SIZE)[:, None]
    if not np.isfinite(target.raw_log_density(points)).any():
        return False

    def density(arrays: list[np.ndarray]) -> np.ndarray:
        target.program.use_constants(arrays[split:])
        target.configure(target.chart, tuple(arrays[:split]))
        return target.raw_log_density(points)

    gaps.fill_ignored(arrays, density)
    return True
