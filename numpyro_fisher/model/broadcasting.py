"""Rejecting arguments that the model would broadcast or pair by position by accident.

Two axes are paired by position if the model fails once only one of them is resized.
"""

from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro import handlers

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model import labels, replay, rows
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.containers import Columns, is_xarray
from numpyro_fisher.model.sites import is_data


def validate_single_rows(bound: BoundModel, site_names: Container[str] = ()) -> None:
    """Raise if an argument with one row is broadcast over the rows of an observed site.

    ``site_names`` are sites that count as observed although ``bound`` gives them no data.
    """
    if not any(rows.count_rows(leaf) == 1 for leaf in bound.leaves):
        return
    shapes = _trace_shapes(bound, site_names) or {}
    for name, index in rows.name_leaves(bound).items():
        if rows.count_rows(leaf := bound.leaves[index]) != 1:
            continue

        def trace_repeated(row_count: int, index: int = index, leaf: Any = leaf) -> Any:
            repeated = rows.take_rows(leaf, np.zeros(row_count, int))
            return _trace_shapes(rows.replace_leaves(bound, {index: repeated}), site_names)

        for site_name, shape in shapes.items():
            # A row vector against the columns of a matrix is ordinary broadcasting.
            if not shape or shape[0] < 2 or (len(shape) > 1 and _is_row_vector(leaf, shape)):
                continue
            if trace_repeated(shape[0]) == shapes and trace_repeated(shape[0] + 1) is None:
                raise ModelError(
                    f"Argument {name!r} has length 1, and would be broadcast over the {shape[0]} "
                    f"rows of site {site_name!r}. Pass a value for each row or, if one value is "
                    "meant for all, a scalar."
                )


def validate_dimensions(bound: BoundModel) -> None:
    """Raise if xarray data became arrays, and the model pairs dimensions with different names."""
    dimensions = labels.list_dimensions(bound.tables)
    if not dimensions:
        return
    indices = {n: i for n, i in rows.name_leaves(bound).items() if not is_xarray(bound.leaves[i])}
    axes: dict[str, dict[Any, int]] = {}
    for name, index in indices.items():
        if name in dimensions:
            axes[name] = dict(zip(dimensions[name], np.shape(bound.leaves[index]), strict=True))
        elif isinstance(table := bound.leaves[index], Columns):
            for key, names in table.dimensions.items():
                axes[f"{name}.{key}"] = dict(zip(names, table[key].shape, strict=True))

    def is_independent(dimension: Any) -> bool:
        def extend_array(array: np.ndarray, names: tuple[Any, ...]) -> np.ndarray:
            if dimension not in names:
                return array
            axis = names.index(dimension)
            return np.concatenate([array, array.take([-1], axis)], axis)

        leaves: dict[int, Any] = {}
        for name, index in indices.items():
            if isinstance(leaf := bound.leaves[index], Columns):
                columns = {key: extend_array(leaf[key], x) for key, x in leaf.dimensions.items()}
                leaves[index] = rows.replace_columns(leaf, columns)
            else:
                leaves[index] = extend_array(leaf, dimensions.get(name, ()))
        return _trace_shapes(rows.replace_leaves(bound, leaves)) is not None

    for names, pair in labels.find_confusable_dimensions(axes):
        if not any(map(is_independent, pair)):
            raise labels.create_dimension_error(names, pair)


def validate_columns(bound: BoundModel, fitted: BoundModel) -> None:
    """Raise if a new DataFrame is read by position, with other columns than the fitted one."""
    for name, index in rows.name_leaves(bound).items():
        new, old, leaf = bound.tables.get(name), fitted.tables.get(name), bound.leaves[index]
        if not (isinstance(new, pd.DataFrame) and isinstance(old, pd.DataFrame)):
            continue
        unknown, missing = [x for x in new if x not in old], [x for x in old if x not in new]
        if not 0 < len(unknown) == len(missing) < new.shape[1] or isinstance(leaf, Columns):
            continue
        if isinstance(leaf, pd.DataFrame):
            renamed = leaf.rename(columns=dict(zip(unknown, missing, strict=True)))
            tables = (leaf.drop(columns=unknown), renamed)
            shapes = [_trace_shapes(rows.replace_leaves(bound, {index: x})) for x in tables]
            if shapes[0] is not None or shapes[1] is None:
                continue
        raise ModelError(
            f"Argument {name!r} has column {quoted(unknown)} instead of the fitted "
            f"{quoted(missing)}, and the model reads its columns by position. Reindex it to the "
            "fitted columns or, if position is meant, pass it with .to_numpy()."
        )


def _is_row_vector(leaf: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array) and leaf.shape == (1, *shape[1:])


def _trace_shapes(
    bound: BoundModel, site_names: Container[str] = ()
) -> dict[str, tuple[int, ...]] | None:
    """The shape of each observed site, or None if the model fails on these arguments."""
    shapes = {}

    def run_model(data: Any) -> None:
        with handlers.seed(rng_seed=0):
            sites = replay.trace(lambda: bound.run(data), lambda *_: None, replay.any_value)
        for name, site in sites.items():
            if site["type"] == "sample" and (name in site_names or is_data(site)):
                shapes[name] = jnp.broadcast_shapes(site["fn"].shape(), jnp.shape(site["value"]))

    try:
        jax.eval_shape(run_model, bound.data)
    except Exception:  # the model may raise anything on arguments of other shapes
        return None
    return shapes
