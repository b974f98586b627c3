"""Climbing the likelihood where the E-step gives it, and its gradient, exactly.

A line search can then follow a long ridge, which Newton's method on a fixed point cannot.
"""

from collections.abc import Callable

import numpy as np

from numpyro_fisher.core import newton
from numpyro_fisher.expectation.conditional import Conditional
from numpyro_fisher.expectation.moments import Expected

_MOST_STEPS = 300
_NEGLIGIBLE = 0.02  # in log likelihood


def ascend(
    expected: Expected,
    conditional: Conditional,
    start: np.ndarray,
    record: Callable[[np.ndarray], None],
    *,
    is_rough: bool = False,
    origin: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The maximum, and which parameters are held near the edge of their support.

    Those are among the ones that end far from ``origin``, which defaults to ``start``.
    """
    at_edge, position = np.zeros(len(start), bool), start
    start = start if origin is None else origin
    is_large = expected.is_costly and conditional.units.count > 2000
    tolerance = 0.03 if is_rough else 0.01 if is_large else 1e-6
    for _ in range(1 if is_rough else 3):
        position = _maximise(expected, conditional, position, ~at_edge, record, tolerance)
        before = at_edge.copy()
        for i in np.flatnonzero(
            expected.is_logarithmic & ~at_edge & (np.abs(position - start) > 1)
        ):
            step = np.sign(position - start) * (np.arange(len(start)) == i)
            floor = _evidence(conditional, position) - _NEGLIGIBLE
            at_edge[i] = _evidence(conditional, position + 2 * step) > floor
            # W is ill-conditioned at the very edge, so go back as far as costs nothing.
            for _ in range(int(3 * abs(position[i] - start[i])) * at_edge[i]):
                if _evidence(conditional, position - step / 3) < floor:
                    break
                position = position - step / 3
        conditional.condition(position)
        if (at_edge == before).all() or at_edge.all():
            break
    return position, at_edge


def _evidence(conditional: Conditional, position: np.ndarray) -> float:
    is_known = conditional.condition(position) and conditional.is_exact
    return conditional.log_evidence if is_known else -np.inf


def _maximise(
    expected: Expected,
    conditional: Conditional,
    start: np.ndarray,
    is_free: np.ndarray,
    record: Callable[[np.ndarray], None],
    tolerance: float,
) -> np.ndarray:
    from scipy import optimize

    root, level = newton.inverse_root(expected.last_curvature, is_free), conditional.log_evidence

    def loss(white: np.ndarray) -> tuple[float, np.ndarray]:
        position = start + root @ white
        if (height := _evidence(conditional, position)) > -np.inf:
            slope = expected.slope(position, conditional.nodes(0), use_w=False)
            if slope.value > -np.inf:
                return level - height, -slope.gradient @ root
        return 1e3 * expected.num_rows, np.zeros_like(white)

    end = optimize.minimize(
        loss,
        np.zeros(root.shape[1]),
        jac=True,
        method="L-BFGS-B",
        callback=lambda white: record(start + root @ white),
        options={
            "gtol": tolerance,
            "ftol": 0,
            "maxcor": 60,
            "maxiter": _MOST_STEPS,
        },
    )
    return start + root @ end.x
