"""Gaps in data, which are held as NaN: among integers, and under a mask."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.devices import to_host
from numpyro_fisher.model.replay import Message

_GAP, _FRACTION = -(2**30), -(2**30) - 1


def as_integers(site: Message) -> Any:
    """For ``handlers.substitute``: a discrete site's data, with codes for what no integer holds."""
    if site["type"] != "sample" or not site["is_observed"]:
        return None
    if not getattr(site["fn"].support, "is_discrete", False):
        return None
    value = jnp.asarray(jax.tree.map(copy.copy, site["value"]))
    if value.dtype.kind != "f":
        return None
    return jnp.where(jnp.isnan(value), _GAP, jnp.where(value % 1 == 0, value, _FRACTION)).astype(
        int
    )


def decoded(values: np.ndarray) -> np.ndarray:
    """With NaN for a gap again, and a fraction for any value that was not whole."""
    if values.dtype.kind != "i" or not (values <= _GAP).any():
        return values
    return np.where(values == _GAP, np.nan, np.where(values == _FRACTION, 0.5, values))


def fill_ignored(arrays: Sequence[Any], outcome: Callable[[list[Any]], np.ndarray]) -> None:
    """Overwrite NaN that an outcome ignores, but that still poisons its gradient.

    ``outcome`` puts the arrays to use, and its last call has the final ones. Gaps that the model
    reads, as to build a mask, stay.
    """
    before = outcome(arrays := list(arrays))
    for i, array in enumerate(arrays):
        if array.dtype == float and (is_gap := np.isnan(array := to_host(array))).any():
            filled = np.where(is_gap, np.append(array[~is_gap], 1.0)[0], array)
            trial = [*arrays[:i], filled, *arrays[i + 1 :]]
            if np.array_equal(outcome(trial), before, equal_nan=True):
                arrays = trial
    outcome(arrays)
