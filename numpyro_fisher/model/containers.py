"""Copying the containers that hold data, and converting them to NumPy arrays."""

import contextlib
import copy
import numbers
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from numpyro_fisher.core import devices


class Columns(dict[Any, Any]):
    """A DataFrame or Dataset of arrays, for models that compute with its columns directly."""

    def __init__(self, table: Any) -> None:
        names = table.variables if is_dataset(table) else table.columns
        super().__init__({name: convert_to_array(table[name]) for name in names})
        self.length = len(table)
        self.dimensions = {name: table[name].dims for name in names if is_dataset(table)}
        if is_dataset(table):
            self.sizes = dict(table.sizes)
        else:
            self.shape = table.shape

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, list):
            return np.column_stack([self[name] for name in key])
        return super().__getitem__(key).copy()

    def __len__(self) -> int:
        return self.length


def is_data_array(value: Any) -> bool:
    return _is_xarray_instance(value, "DataArray")


def is_dataset(value: Any) -> bool:
    return _is_xarray_instance(value, "Dataset")


def is_xarray(value: Any) -> bool:
    return is_data_array(value) or is_dataset(value)


def _is_xarray_instance(value: Any, class_name: str) -> bool:
    # xarray is slow to import, and whoever has an instance has imported it.
    return isinstance(value, getattr(sys.modules.get("xarray"), class_name, ()))


def is_container(value: Any) -> bool:
    """Whether ``value`` is pandas or xarray data."""
    pandas_types = (pd.Series, pd.Index, pd.DataFrame, ExtensionArray, Columns)
    return isinstance(value, pandas_types) or is_xarray(value)


def is_number_list(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(x, numbers.Real | np.bool_) or is_number_list(x) for x in value)


def is_array_list(value: Any) -> bool:
    """Whether ``value`` is a list of numbers, a list of strings or an empty list."""
    is_label_list = isinstance(value, list) and all(isinstance(x, str) for x in value)
    return is_label_list or is_number_list(value)


def is_numeric(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | jax.Array)
    return is_array and getattr(value.dtype, "kind", "key") in ("b", "i", "u", "f")


def is_complex(value: Any) -> bool:
    return isinstance(value, complex) or getattr(getattr(value, "dtype", None), "kind", "") == "c"


def copy_data(leaf: Any) -> Any:
    """A copy at full precision, in the container that the user chose."""
    if isinstance(leaf, np.ma.MaskedArray) and leaf.mask.any():
        return np.ma.filled(leaf.astype(float), np.nan)
    if isinstance(leaf, np.floating):
        return np.float64(leaf)
    if isinstance(leaf, pd.DataFrame):
        return leaf.astype({name: widen_dtype(dtype) for name, dtype in leaf.dtypes.items()}).copy()
    if isinstance(leaf, pd.Series | ExtensionArray) or is_data_array(leaf):
        return leaf.astype(widen_dtype(leaf.dtype)).copy()
    if is_dataset(leaf):
        return leaf.assign({name: copy_data(x) for name, x in leaf.items()})
    if isinstance(leaf, list):
        return list(leaf)
    if not is_numeric(leaf) or isinstance(leaf, jax.core.Tracer):
        return leaf
    if devices.is_split(leaf):
        return devices.place(leaf.astype(widen_dtype(leaf.dtype)))
    array = np.array(leaf, dtype=widen_dtype(leaf.dtype))
    if isinstance(leaf, jax.Array):
        with jax.ensure_compile_time_eval():
            return jnp.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
    return array


def widen_dtype(dtype: Any) -> Any:
    if _is_nullable(dtype):
        return {"f": "Float64", "i": "Int64", "u": "Int64", "b": dtype}[dtype.kind]
    if not isinstance(dtype, np.dtype) or dtype == np.uint32:  # uint32 is a raw random key
        return dtype
    return {"f": np.float64, "i": np.int64, "u": np.int64}.get(dtype.kind, dtype)


def _is_nullable(dtype: Any) -> bool:
    """Whether ``dtype`` is a masked or Arrow-backed numeric dtype of pandas."""
    return hasattr(dtype, "numpy_dtype") and dtype.kind in "biuf"


def convert_to_array(value: Any) -> Any:
    """A list, a pandas object or a DataArray as a NumPy array, with NaN for pandas' NA."""
    if isinstance(value, pd.DataFrame):
        return np.column_stack([convert_to_array(column) for _, column in value.items()])
    if isinstance(value, ExtensionArray):
        return convert_to_array(pd.Series(value))
    if is_data_array(value):
        if isinstance(value.data, ExtensionArray) or value.dtype == object:
            flat = convert_to_array(pd.Series(value.data.ravel()))
            return flat.reshape(value.shape)
        return copy_data(value.to_numpy())
    if isinstance(value, pd.Series | pd.Index):
        with contextlib.suppress(TypeError, ValueError):
            if not is_complex(value) and (value.hasnans or value.dtype == object):
                return value.to_numpy(dtype=float, na_value=np.nan, copy=True)
        return copy_data(value.to_numpy())
    if is_array_list(value):
        with contextlib.suppress(ValueError):  # ragged
            return copy_data(np.array(value))
    return value


def convert_nullable_columns(value: Any) -> Any:
    """The same Series or DataFrame with NumPy dtypes, so that ``.values`` is a NumPy array."""
    if isinstance(value, pd.Series) and _is_nullable(value.dtype):
        return pd.Series(convert_to_array(value), value.index, name=value.name)
    if isinstance(value, pd.DataFrame) and any(map(_is_nullable, value.dtypes)):
        return value.apply(convert_nullable_columns)
    return value


def map_arrays(leaf: Any, function: Callable[[np.ndarray], np.ndarray]) -> Any:
    """``leaf`` with ``function`` applied to each numeric array or column, in the same container."""
    if isinstance(leaf, pd.DataFrame | Columns) or is_dataset(leaf):
        table = copy.copy(leaf) if isinstance(leaf, Columns) else leaf.copy()
        for name, column in leaf.items():
            table[name] = map_arrays(column, function)
        return table
    array = np.array(leaf) if isinstance(leaf, float) else convert_to_array(leaf)
    if not is_numeric(array) or not array.size or isinstance(leaf, pd.Categorical):
        return leaf
    result = function(devices.to_host(array))
    if isinstance(leaf, pd.Series):
        return pd.Series(result, leaf.index)
    if isinstance(leaf, ExtensionArray):
        return pd.array(result)
    if is_data_array(leaf):
        return leaf.copy(data=result)
    if isinstance(leaf, list | float):
        return result.tolist()
    return jnp.asarray(result) if isinstance(leaf, jax.Array) else result
