"""The labels of pandas and xarray data, which a model that computes by position ignores."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.model.containers import is_data_array, is_dataset, is_xarray

_CAPTURED_PREFIX = "<captured "


class _Dimensions(NamedTuple):
    """The labels of a DataArray."""

    names: tuple[Any, ...]
    indexes: dict[Any, pd.Index]


def refuse_misaligned(arguments: Mapping[str, Any]) -> None:
    labeled = dict(_find_labeled(arguments))
    _validate_dimension_order({name: x for name, x in labeled.items() if is_data_array(x)})
    # The data that a model captures cannot be resized to test whether it pairs their dimensions.
    sizes = {name: dict(x.sizes) for name, x in labeled.items() if is_data_array(x)}
    for names, dimensions in find_confusable_dimensions(sizes):
        if any(name.startswith(_CAPTURED_PREFIX) for name in names):
            raise create_dimension_error(names, dimensions)
    indexes = {
        id(index): (name, dimension, is_rows, index)
        for name, value in reversed(labeled.items())
        for dimension, is_rows, index in _get_indexes(value)
    }
    for second, first in itertools.combinations(indexes.values(), 2):
        (name, dimension, is_rows, index), (other_name, other_dimension, other_is_rows, other) = (
            first,
            second,
        )
        is_named = dimension is not None and other_dimension is not None
        if not (dimension == other_dimension if is_named else is_rows and other_is_rows):
            continue
        if len(index) != len(other) or index.equals(other):
            continue
        if not (index.is_unique and other.is_unique):
            continue
        is_shared = index.isin(other)
        if is_named and is_shared.any():
            difference = (
                "the same labels in different orders" if is_shared.all() else "different labels"
            )
            raise ModelError(
                f"Arguments {name!r} and {other_name!r} have misaligned coordinates: {difference} "
                f"along dimension {dimension!r}, and the model would pair them by position. Align "
                "them with xarray.align or, if position is meant, pass them with .to_numpy()."
            )
        if is_shared.all():
            raise ModelError(
                f"Arguments {name!r} and {other_name!r} have the same row labels in different "
                "orders, and the model would pair them by position. Align them with reindex or, if "
                "position is meant, pass them with .to_numpy()."
            )


def list_dimensions(tables: Mapping[Any, Any], prefix: str = "") -> dict[str, tuple[Any, ...]]:
    """The dimensions of each DataArray, given the results of ``without_rows`` by name."""
    dimensions: dict[str, tuple[Any, ...]] = {}
    for key, value in tables.items():
        if isinstance(value, dict):
            dimensions |= list_dimensions(value, f"{prefix}{key}.")
        elif isinstance(value, _Dimensions):
            dimensions[f"{prefix}{key}"] = value.names
    return dimensions


def find_confusable_dimensions(
    sizes: Mapping[str, Mapping[Any, int]],
) -> Iterator[tuple[tuple[str, str], tuple[Any, Any]]]:
    """Pairs of arrays, with different dimensions of equal length that NumPy would align."""
    for (name, axes), (other_name, other_axes) in itertools.combinations(sizes.items(), 2):
        for first, second in zip(reversed([*axes]), reversed([*other_axes]), strict=False):
            if first != second and axes[first] == other_axes[second] > 1:
                yield (name, other_name), (first, second)


def create_dimension_error(names: tuple[str, str], dimensions: tuple[Any, Any]) -> ModelError:
    return ModelError(
        f"Dimension {dimensions[0]!r} of {names[0]!r} and dimension {dimensions[1]!r} of "
        f"{names[1]!r} have the same length, and the model would pair them by position, whereas "
        "xarray broadcasts by name. Expand the arrays with xarray.broadcast or, if position is "
        "meant, give the dimensions one name or pass the arrays with .to_numpy()."
    )


def name_captured(values: Sequence[Any]) -> dict[str, Any]:
    """Names for error messages, for data that a model reads from globals and closures."""
    return {f"{_CAPTURED_PREFIX}{type(x).__name__} {index}>": x for index, x in enumerate(values)}


def _find_labeled(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) or is_dataset(value):
            yield from _find_labeled(value, f"{prefix}{key}.")
        elif isinstance(value, pd.Series | pd.DataFrame) or is_xarray(value):
            yield f"{prefix}{key}", value


def _get_indexes(value: Any) -> list[tuple[Any, bool, pd.Index]]:
    """Each index, after its xarray dimension and whether it labels the first axis."""
    if not is_data_array(value):
        return [(None, True, value.index)]
    indexes = value.indexes
    return [
        (name, not axis, indexes[name]) for axis, name in enumerate(value.dims) if name in indexes
    ]


def _validate_dimension_order(arrays: Mapping[str, Any]) -> None:
    """Transposed arrays of equal shape would cause no shape error."""
    for (name, array), (other_name, other) in itertools.combinations(arrays.items(), 2):
        is_transposed = array.dims != other.dims and set(array.dims) == set(other.dims)
        if is_transposed and array.shape == other.shape:
            raise ModelError(
                f"Arguments {name!r} and {other_name!r} have the same dimensions in different "
                f"orders, {array.dims} and {other.dims}, and the model would pair their axes by "
                "position. Align them with .transpose or, if position is meant, pass them with "
                ".to_numpy()."
            )


def without_rows(value: Any) -> Any:
    """A table's columns, dimensions and categories alone, or None for anything else."""
    if isinstance(value, dict) or is_dataset(value):
        return {key: without_rows(entry) for key, entry in value.items()}
    if is_data_array(value):
        indexes = {name: index for name, is_rows, index in _get_indexes(value) if not is_rows}
        return _Dimensions(value.dims, indexes)
    return value.take([]) if isinstance(value, pd.Series | pd.DataFrame | pd.Categorical) else None


def _reorder_dimensions(array: Any, fitted: _Dimensions) -> Any:
    if set(array.dims) != set(fitted.names):
        return array
    for name, index in fitted.indexes.items():
        labels = array.indexes.get(name)
        if (
            labels is not None
            and index.is_unique
            and len(labels) == len(index)
            and index.isin(labels).all()
        ):
            array = array.isel({name: labels.get_indexer(index)})
    return array.transpose(*fitted.names)


def like(value: Any, fitted: Any) -> Any:
    """With the order of columns, and the codes of categories, that the fit had."""
    if isinstance(fitted, _Dimensions):
        return _reorder_dimensions(value, fitted) if is_data_array(value) else value
    if isinstance(fitted, dict) and (type(value) is dict or is_dataset(value)):
        entries = {key: like(entry, fitted.get(key)) for key, entry in value.items()}
        if type(value) is dict:
            return entries
        # A new Dataset, because assign would restore the order of the old one's indexes.
        return type(value)(entries, attrs=value.attrs).merge(
            value.coords, join="left", compat="override"
        )
    if isinstance(value, pd.DataFrame) and isinstance(fitted, pd.DataFrame):
        if not (value.columns.is_unique and fitted.columns.is_unique):
            return value
        shared = (name for name in fitted if name in value)
        ordered = value[[next(shared) if name in fitted else name for name in value]].copy()
        for name in value.columns.intersection(fitted.columns):
            ordered[name] = like(value[name], fitted[name])
        return ordered
    kinds = [getattr(x, "dtype", None) for x in (value, fitted)]
    if not all(isinstance(kind, pd.CategoricalDtype) for kind in kinds):
        return value
    known, own = fitted.dtype.categories, getattr(value, "cat", value)
    return own.set_categories(known.append(own.categories.difference(known, sort=False)))
