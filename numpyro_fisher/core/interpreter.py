"""Evaluating a jaxpr on the host with NumPy, since each eager JAX operation costs a compilation."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from scipy import special

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat")


def evaluate_jaxpr(jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *inputs], strict=True))

    def read_atoms(atoms: Any) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        outputs = evaluate_equation(equation, read_atoms(equation.invars))
        values.update(zip(equation.outvars, outputs, strict=True))
    return read_atoms(jaxpr.outvars)


def get_called_jaxpr(equation: JaxprEqn) -> Jaxpr | None:
    """The body of an equation that only calls it on its operands."""
    return next(jaxprs_in_params(equation.params)) if equation.primitive.name in _CALLS else None


def evaluate_equation(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """A primitive with no NumPy rule runs in JAX."""
    if (body := get_called_jaxpr(equation)) is not None:
        return evaluate_jaxpr(body, operands)
    name, params = equation.primitive.name, equation.params
    if name == "call_hi_primitive" and type(primitive := params["_prim"]).__name__ == "Nonzero":
        indices = np.nonzero(operands[0])  # as for jnp.triu_indices, which takes 23 compilations
        if [x.shape for x in indices] == [x.aval.shape for x in equation.outvars]:
            return [x.astype(primitive.out_dtype) for x in indices]
    if not any(map(_is_key, (*equation.invars, *equation.outvars))):
        pairs = zip(operands, equation.invars, strict=True)
        operands = [np.asarray(operand, atom.aval.dtype) for operand, atom in pairs]
        result = None
        with np.errstate(all="ignore"):
            if name in _ELEMENTWISE:
                result = _ELEMENTWISE[name](*operands)
            elif name in _RULES:
                result = _RULES[name](params, *operands)
            if result is not None:
                return [np.asarray(result).astype(equation.outvars[0].aval.dtype, copy=False)]
    # JAX remembers the precision at which it first saw a NumPy array, so it gets copies.
    copies = [np.array(x) if isinstance(x, np.ndarray) else x for x in operands]
    with jax.ensure_compile_time_eval():
        outputs = equation.primitive.bind(*copies, **params)
    outputs = outputs if equation.primitive.multiple_results else [outputs]
    pairs = zip(outputs, equation.outvars, strict=True)
    return [output if _is_key(variable) else np.asarray(output) for output, variable in pairs]


def _is_key(atom: Any) -> bool:
    return not isinstance(atom.aval.dtype, np.dtype)


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _select(predicate: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return reduce(
        lambda x, i: np.where(predicate == i, cases[i], x), range(1, len(cases)), cases[0]
    )


def _broadcast(params: Any, x: np.ndarray) -> np.ndarray:
    sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    shape = params["shape"]
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(params: Any, x: np.ndarray) -> np.ndarray:
    strides = params["strides"] or (1,) * x.ndim
    return x[
        tuple(map(slice, params["start_indices"], params["limit_indices"], strides, strict=True))
    ]


def _slice_dynamically(params: Any, x: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    sizes = np.array(params["slice_sizes"], int)
    first = np.clip(np.array(starts, int), 0, x.shape - sizes)
    return x[tuple(map(slice, first, first + sizes, strict=True))]


def _contract(params: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    contracted, (batch_axes, _) = params["dimension_numbers"]
    return None if batch_axes else np.tensordot(x, y, contracted)


def _gather(params: Any, x: np.ndarray, indices: np.ndarray) -> np.ndarray | None:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    axes = list(numbers.start_index_map)
    limits = np.subtract(x.shape, sizes)[axes]
    if numbers.operand_batching_dims or (indices < 0).any() or (indices > limits).any():
        return None
    windows = np.lib.stride_tricks.sliding_window_view(x, sizes)
    starts = dict(zip(axes, np.moveaxis(indices, -1, 0), strict=True))
    gathered = windows[tuple(starts.get(axis, 0) for axis in range(x.ndim))]
    batch_rank = indices.ndim - 1
    gathered = gathered.squeeze(tuple(batch_rank + axis for axis in numbers.collapsed_slice_dims))
    return np.moveaxis(gathered, range(batch_rank, gathered.ndim), numbers.offset_dims)


def _scatter(combine: Callable[..., None], params: Any, *operands: np.ndarray) -> np.ndarray | None:
    x, indices, updates = operands
    if x.ndim != 1 or indices.shape != (*updates.shape, 1) or params["mode"].name == "CLIP":
        return None
    result, is_inside = x.copy(), (indices[..., 0] >= 0) & (indices[..., 0] < len(x))
    combine(result, indices[..., 0][is_inside], updates[is_inside])
    return result


_SAME_NAME = "abs sign floor ceil exp expm1 log log1p sqrt square sin cos tanh copy"
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "pow": np.power,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "clamp": lambda lower, x, upper: np.clip(x, lower, upper),
    "logistic": special.expit,
    "is_finite": np.isfinite,
    "select_n": _select,
    "convert_element_type": np.asarray,
    "stop_gradient": np.asarray,
}
# A rule returns None for parameters that it does not cover.
_RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "dynamic_slice": _slice_dynamically,
    "dot_general": _contract,
    "gather": _gather,
    "platform_index": lambda p: len(p["platforms"]) - 1,  # the branches are equivalent
    "scatter": partial(_scatter, np.put),
    "scatter-add": partial(_scatter, np.add.at),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
    "integer_pow": lambda p, x: x ** p["y"],
    "reshape": lambda p, x: None if p["dimensions"] else x.reshape(p["new_sizes"]),
    "squeeze": lambda p, x: x.squeeze(tuple(p["dimensions"])),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "rev": lambda p, x: np.flip(x, p["dimensions"]),
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "iota": lambda p: np.broadcast_to(
        np.indices(p["shape"], sparse=True)[p["dimension"]], p["shape"]
    ),
    "cumsum": lambda p, x: None if p["reverse"] else x.cumsum(p["axis"]),
    "reduce_sum": lambda p, x: x.sum(tuple(p["axes"])),
    "reduce_max": lambda p, x: x.max(tuple(p["axes"])) if x.size else None,
    "reduce_min": lambda p, x: x.min(tuple(p["axes"])) if x.size else None,
    "reduce_and": lambda p, x: x.all(tuple(p["axes"])),
    "reduce_or": lambda p, x: x.any(tuple(p["axes"])),
}
