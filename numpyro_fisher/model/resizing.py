"""A model's arguments with more rows, to find what depends on the size of the data."""

import numbers
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from numpyro_fisher.core import devices
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.containers import is_xarray


def repeat_rows(bound: BoundModel, row_count: int) -> BoundModel:
    """Lengthen every axis of ``row_count`` entries, and every integer equal to it.

    Each row appears twice and the first three times, which changes both counts and means.
    """
    indices = np.arange(2 * row_count + 1) % row_count

    def resize(value: Any) -> Any:
        if isinstance(value, numbers.Integral):
            return len(indices) if value == row_count else value
        if isinstance(value, pd.DataFrame | pd.Series):
            return value.iloc[indices].reset_index(drop=True) if len(value) == row_count else value
        if is_xarray(value):
            return value.isel({d: indices for d, size in value.sizes.items() if size == row_count})
        if isinstance(value, list):
            return [value[i] for i in indices] if len(value) == row_count else value
        if not isinstance(value, np.ndarray | jax.Array):
            return value
        array = devices.to_host(value)
        for axis in np.flatnonzero(np.equal(array.shape, row_count)):
            array = array.take(indices, axis)
        return jnp.asarray(array) if isinstance(value, jax.Array) else array

    leaves = tuple(map(resize, bound.leaves))
    return replace(bound, leaves=leaves, model=bound.model.map_data(resize))
