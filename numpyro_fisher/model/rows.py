"""Selecting and concatenating the rows of a model's arguments, in their own containers."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from numpyro_fisher.core.devices import to_host
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.containers import (
    Columns,
    convert_to_array,
    is_data_array,
    is_dataset,
    is_xarray,
)


def name_leaves(bound: BoundModel) -> dict[str, int]:
    """The index in ``bound.leaves`` of each argument, or of each entry of a nested one."""
    args, kwargs = bound.structure.unflatten(range(len(bound.leaves)))
    arguments = dict(zip(bound.tables, args, strict=False)) | kwargs
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): index
        for path, index in jax.tree.leaves_with_path(arguments)
    }


def replace_leaves(bound: BoundModel, leaves: Mapping[int, Any]) -> BoundModel:
    return replace(bound, leaves=tuple(leaves.get(i, x) for i, x in enumerate(bound.leaves)))


def count_rows(value: Any) -> int | None:
    """The length of the first axis, or None for a scalar or any other object."""
    if isinstance(value, Columns) or is_dataset(value):
        return next((len(x) for _, x in value.items() if np.ndim(x)), None)
    if isinstance(value, list):
        return len(value)
    shape = getattr(value, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape else None


def take_rows(value: Any, indices: np.ndarray) -> Any:
    if isinstance(value, Columns):
        row_count = count_rows(value)
        return replace_columns(
            value, {name: x[indices] for name, x in value.items() if count_rows(x) == row_count}
        )
    if is_xarray(value):
        return value.isel({_get_row_dimension(value): indices})
    if isinstance(value, pd.Series | pd.DataFrame | pd.Index | ExtensionArray):
        return value.take(indices)
    if isinstance(value, list):
        return [value[index] for index in indices]
    return _convert_like(to_host(value)[indices], value)


def concatenate_rows(first: Any, second: Any) -> Any:
    """The rows of both in the container of ``second``, with its columns and categories."""
    if isinstance(second, Columns):
        row_count = count_rows(second)
        names = [name for name, x in second.items() if count_rows(x) == row_count]
        shared = {n: concatenate_rows(first[n], second[n]) for n in names if n in first}
        return replace_columns(second, shared, dropped=set(names) - shared.keys())
    if isinstance(second, pd.DataFrame):
        if not isinstance(first, pd.DataFrame | Columns):
            first = pd.DataFrame(convert_to_array(first), columns=second.columns)
        columns = {n: concatenate_rows(first[n], x) for n, x in second.items() if n in first}
        index = next(iter(columns.values()), second).index
        return pd.DataFrame({n: x.reset_index(drop=True) for n, x in columns.items()}).set_axis(
            index
        )
    if is_xarray(second):
        import xarray

        dimension = _get_row_dimension(second)
        if is_data_array(second) and not is_data_array(first):
            first = xarray.DataArray(convert_to_array(first), dims=second.dims)
            second = second.drop_vars(dimension, errors="ignore")
        options: Any = {"data_vars": "minimal"} if is_dataset(second) else {}
        return xarray.concat([first, second], dimension, join="outer", **options)
    if isinstance(second, pd.Series | pd.Index | ExtensionArray):
        is_category = isinstance(second.dtype, pd.CategoricalDtype)
        parts = [pd.Series(first, dtype=second.dtype if is_category else None), pd.Series(second)]
        joined = pd.concat(parts).rename(getattr(second, "name", None))
        if isinstance(second, pd.Series):
            return joined
        return pd.Index(joined) if isinstance(second, pd.Index) else joined.array
    arrays = [np.asarray(convert_to_array(x)) for x in (first, second)]
    return _convert_like(np.concatenate(arrays), second)


def has_equal_rows(first: Any, second: Any) -> bool:
    """Whether the values are equal, in the columns that both have."""
    indexes = [x.index for x in (first, second) if isinstance(x, pd.Series | pd.DataFrame)]
    if (
        len(indexes) == 2
        and indexes[0].dtype.kind not in "iu"
        and not indexes[0].equals(indexes[1])
    ):
        return False  # labels such as dates identify the rows, and the model may read them
    if all(isinstance(x, pd.DataFrame | Columns) or is_dataset(x) for x in (first, second)):
        names = [*second, *getattr(second, "indexes", ())]
        return all(has_equal_rows(first[name], second[name]) for name in names if name in first)
    x, y = (np.asarray(convert_to_array(value)) for value in (first, second))
    if x.shape != y.shape or not np.array_equal(is_missing := pd.isna(x), pd.isna(y)):
        return False
    return np.array_equal(x[~is_missing], y[~is_missing])


def replace_columns(table: Columns, columns: dict[Any, Any], dropped: Any = ()) -> Columns:
    table = copy.copy(table)
    table.update(columns)
    for name in dropped:
        del table[name]
    if "shape" in vars(table):
        table.length = count_rows(table) or 0
        table.shape = (table.length, *table.shape[1:])
    else:
        table.sizes = {
            dimension: size
            for name, array in table.items()
            for dimension, size in zip(table.dimensions[name], array.shape, strict=True)
        }
    return table


def _get_row_dimension(value: Any) -> Any:
    return next(x.dims[0] for x in (value.values() if is_dataset(value) else [value]) if x.ndim)


def _convert_like(array: np.ndarray, example: Any) -> Any:
    if isinstance(example, list):
        return array.tolist()
    return jnp.asarray(array) if isinstance(example, jax.Array) else array
