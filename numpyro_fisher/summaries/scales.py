"""Monotone maps, chosen from simulations, that bring any units and tails to about unit size."""

from typing import NamedTuple, Self

import numpy as np

_LINEAR = 5.0  # scales; past them ``softened`` grows as a logarithm


class Standard(NamedTuple):
    """The median of each column, and its sd as the quartiles give it."""

    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        low, centre, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
        # Where most values are tied, as rare events are, the quartiles say nothing.
        scale = np.where(high - low > 1e-13 * abs(centre), (high - low) / 1.349, values.std(0))
        return cls(np.asarray(centre), np.where(scale > 1e-13 * abs(centre), scale, 1.0))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centre) / self.scale


def softened(z: np.ndarray) -> np.ndarray:
    inner = np.clip(z, -_LINEAR, _LINEAR)
    return inner + np.arcsinh(z - inner)


def both_ways(z: np.ndarray) -> np.ndarray:
    """Each column as it is near the centre, and as a heavy tail needs it, side by side."""
    return np.concatenate([softened(z), np.arcsinh(z)], axis=-1)
