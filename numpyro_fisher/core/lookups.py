"""The gathers, scatters and dynamic slices of a jaxpr, where JAX clamps or drops a bad index."""

import itertools
import linecache
import os
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions
from jax.extend.core import Jaxpr, JaxprEqn

from numpyro_fisher.core import dataflow, jaxprs
from numpyro_fisher.core.dataflow import Known, Node, Path

_SHAPE_PRIMITIVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "copy"),
    "concatenate",
}
# These functions of JAX index out of range on purpose.
_PADDING_FUNCTIONS = {"repeat", "nonzero", "_unique", "histogram", "histogramdd", "compress"}
_DISTRIBUTIONS_DIRECTORY = os.path.join(numpyro.distributions.__path__[0], "")
_EXPLICIT_DROP = re.compile(r"""mode\s*=\s*["'](drop|fill)""")
_PERTURBATION = 0.37


class Lookup(NamedTuple):
    """The indices that one equation applies to one axis, over all steps of any scan."""

    indices: np.ndarray
    axis: int
    length: int  # of that axis
    max_index: int  # less than length - 1 for a window
    path: Path
    caller: JaxprEqn
    is_scatter: bool
    is_wrapping: bool  # the equation adds length to negative indices, which are given before that


def find_lookups(jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Lookup]:
    """Every lookup whose indices follow from the ``inputs`` that are not None."""
    steps: dict[tuple[Path, int], list[Lookup]] = {}
    needs_check: dict[Path, bool] = {}  # cached, because a scan visits a node at every step

    def has_known_index(node: Node) -> bool:
        if not any(node.operands[_get_index_operands(node.equation)]):
            return False
        if node.path not in needs_check:
            needs_check[node.path] = _needs_check(node)
        return needs_check[node.path]

    for node in dataflow.find_nodes(jaxpr, inputs, has_known_index, unroll_scans=True):
        for lookup in _describe_node(node):
            steps.setdefault((lookup.path, lookup.axis), []).append(lookup)
    return [
        each[0]._replace(indices=np.stack([x.indices for x in each])) if each[1:] else each[0]
        for each in steps.values()
    ]


def is_drop_intended(lookup: Lookup) -> bool:
    """Whether the model passes ``mode="drop"`` or ``mode="fill"``."""
    # The jaxpr is the same for mode="drop" as for the default, so only the source can tell.
    file_name, line_number = dataflow.find_source_line(lookup.caller)
    statement = ""
    for line in linecache.getlines(file_name)[line_number - 1 :]:
        statement += line
        if statement.count("(") <= statement.count(")"):
            break
    return bool(_EXPLICIT_DROP.search(statement))


def _get_index_operands(equation: JaxprEqn) -> slice:
    name = equation.primitive.name
    if name == "gather" or name.startswith("scatter"):
        return slice(1, 2)
    return {"dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None)}.get(
        name, slice(0)
    )


def _needs_check(node: Node) -> bool:
    if _PADDING_FUNCTIONS & {*_list_jax_functions(node.caller), node.caller.params.get("name")}:
        return False
    # A distribution indexes by its own constants, or by values whose support is checked.
    if dataflow.find_source_line(node.caller)[0].startswith(_DISTRIBUTIONS_DIRECTORY):
        return False
    params = node.equation.params
    mode = getattr(params.get("mode"), "name", "")
    if mode == "FILL_OR_DROP" and (fill_value := params.get("fill_value")) is not None:
        dtype = node.equation.outvars[0].aval.dtype
        if dtype.kind in "iu":  # JAX's defaults are the extreme integer and NaN
            return fill_value == (np.iinfo(dtype).min or np.iinfo(dtype).max)
        return dtype.kind == "b" or bool(np.isnan(fill_value))
    # Under vmap a dynamic slice becomes a clipping gather, which the model did not ask for.
    return mode != "CLIP" or any("dynamic_" in x for x in _list_jax_functions(node.equation))


def _list_jax_functions(equation: JaxprEqn) -> list[str]:
    """The functions of JAX through which the model's line made an equation."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    inner = itertools.takewhile(lambda x: x.file_name.startswith(dataflow.JAX_DIRECTORY), frames)
    return [frame.function_name for frame in inner]


def _get_max_indices(equation: JaxprEqn) -> dict[int, int]:
    """The greatest valid start index on each indexed axis, in the order of the indices."""
    name, params = equation.primitive.name, equation.params
    avals: list[Any] = [atom.aval for atom in equation.invars]
    shape = avals[0].shape
    numbers: Any = params.get("dimension_numbers")
    if name.startswith("scatter"):
        axes = numbers.scatter_dims_to_operand_dims
        collapsed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        windows = (avals[2].shape[axis] for axis in numbers.update_window_dims)
        sizes = [1 if axis in collapsed else next(windows) for axis in range(len(shape))]
    else:
        axes = numbers.start_index_map if name == "gather" else range(len(shape))
        sizes = params.get("slice_sizes") or avals[1].shape
    return {axis: shape[axis] - sizes[axis] for axis in axes}


def _describe_node(node: Node) -> Iterator[Lookup]:
    equation: Any = node.equation
    operands = node.operands[_get_index_operands(equation)]
    is_stacked = "dimension_numbers" in equation.params
    is_scatter = equation.primitive.name.startswith("scatter")
    for column, (axis, max_index) in enumerate(_get_max_indices(equation).items()):
        if (operand := operands[0 if is_stacked else column]) is None:
            continue
        indices, length = np.asarray(operand.evaluate()), equation.invars[0].aval.shape[axis]
        indices = indices[..., column] if is_stacked else indices
        lookup = Lookup(indices, axis, length, max_index, node.path, node.caller, is_scatter, False)
        yield lookup
        if wrapping := _find_wrapping(operand, column if is_stacked else 0):
            raw, shifted = (np.asarray(x.evaluate()) for x in wrapping.operands[1:] if x)
            if (shifted - raw == length).all():
                yield lookup._replace(indices=raw, path=wrapping.path, is_wrapping=True)


def _find_wrapping(index: Known | None, column: int) -> Node | None:
    """The last ``select_n`` on the way to a column of indices, which wraps negative ones."""
    while index and (node := index.source):
        name = node.equation.primitive.name
        if name not in _SHAPE_PRIMITIVES:
            return node if name == "select_n" and len(node.operands) == 3 else None
        index = node.operands[min(column, len(node.operands) - 1)]
    return None


def perturb_lookups(jaxpr: Jaxpr, lookups: Collection[Lookup], path: Path = ()) -> Jaxpr:
    """The same program, but for another result wherever these lookups are out of range.

    A negative index of a wrapping lookup becomes out of range. Pass the lookup that reads it too.
    """
    equations = list(jaxpr.eqns)
    for index in {x.path[len(path)] for x in lookups if x.path[: len(path)] == path}:
        equations[index] = _perturb_equation(equations[index], lookups, (*path, index))
    return jaxpr.replace(eqns=equations)


def _perturb_equation(equation: JaxprEqn, lookups: Collection[Lookup], path: Path) -> JaxprEqn:
    if equation.primitive.name == "select_n":
        return equation.replace(invars=[*equation.invars[:2], equation.invars[1]])
    if any(lookup.path == path for lookup in lookups):
        return jaxprs.replace_equation(equation, partial(_apply_perturbed, equation))
    body_paths = ((*path, index) for index in itertools.count())

    def perturb_parameter(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(perturb_parameter, value))
        is_body = isinstance(value, Jaxpr)
        return perturb_lookups(value, lookups, next(body_paths)) if is_body else value

    return equation.replace(params={k: perturb_parameter(v) for k, v in equation.params.items()})


def _apply_perturbed(equation: JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    name, params = equation.primitive.name, equation.params
    if "mode" in params:
        modes = jax.lax.GatherScatterMode
        is_clipped_update = name != "gather" and params["mode"] == modes.CLIP
        params = params | {"mode": modes.FILL_OR_DROP if is_clipped_update else modes.CLIP}
    result = equation.primitive.bind(*operands, **params)
    if name.startswith("scatter"):  # dropped updates now take effect, and clipped ones do not
        return [result]
    indices = operands[_get_index_operands(equation)]
    columns = jnp.unstack(indices[0], axis=-1) if name == "gather" else indices
    pairs = zip(columns, _get_max_indices(equation).values(), strict=True)
    is_outside = jnp.stack([(x < 0) | (x > max_index) for x, max_index in pairs]).any(0)
    if name == "gather":
        is_outside = jnp.expand_dims(is_outside, params["dimension_numbers"].offset_dims)
    if name == "dynamic_update_slice":
        changed = operands[0]
    elif result.dtype.kind in "biu":
        changed = (result == 0).astype(result.dtype)
    else:
        changed = result + _PERTURBATION * (1 + jnp.abs(result))
    return [jnp.where(is_outside, changed, result)]
