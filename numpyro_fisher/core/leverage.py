"""Each row's part of an estimating equation's slope.

Coordinates are such that the total slope is the identity. The slope of row ``i`` is then its
leverage matrix ``L_i``. In least squares it has rank 1, and its eigenvalue is the hat value.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

PROBE_COUNT = 2
_MAX_PROBE_AMPLIFICATION = 10


class Leverage(NamedTuple):
    hat_values: np.ndarray  # the Rayleigh quotient of each ``L_i`` at its row's Newton step
    first_order_bias: np.ndarray  # minus the sum of each ``L_i`` times that step
    information_shares: np.ndarray  # (rows, parameters); weighted by counts, a column sums to 1


def compute_exact_leverage(
    matrices: np.ndarray, steps: np.ndarray, counts: np.ndarray, directions: np.ndarray
) -> Leverage:
    """``matrices`` holds each ``L_i``, and ``directions`` a unit row for each parameter."""
    products = np.matvec(matrices, steps)
    return Leverage(
        np.vecdot(steps, products) / (np.vecdot(steps, steps) + 1e-300),
        -counts @ products,
        np.vecdot(directions @ matrices, directions),
    )


def estimate_leverage(
    multiply: Callable[[np.ndarray], np.ndarray],
    steps: np.ndarray,
    counts: np.ndarray,
    directions: np.ndarray,
) -> Leverage:
    """From ``multiply(v)``, every ``L_i @ v``, at a few random ``v``. Exact at rank 1."""
    probes = np.random.default_rng(0).standard_normal((PROBE_COUNT, steps.shape[1]))
    squares, quadratic_forms = np.zeros((2, len(steps)))
    shares, bias = np.zeros((len(steps), len(directions))), np.zeros(steps.shape[1])
    for probe in probes:
        products = multiply(probe)
        squares += np.vecdot(products, products)
        quadratic_forms += np.abs(products @ probe)
        bias -= (counts * (steps @ probe)) @ products / PROBE_COUNT
        products = products @ directions.T
        shares += np.square(products, out=products)
    # The quadratic form of an indefinite matrix can be near zero by chance.
    floor = np.sqrt(squares * PROBE_COUNT) / _MAX_PROBE_AMPLIFICATION + 1e-300
    quadratic_forms = np.maximum(quadratic_forms, floor)
    shares /= quadratic_forms[:, None]
    shares /= np.maximum(counts @ shares, 1e-300)
    return Leverage(squares / quadratic_forms, bias, shares)
