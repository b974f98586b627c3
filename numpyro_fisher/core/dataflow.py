"""Partial evaluation of a jaxpr: which values follow from its known inputs, computed on demand."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from numpyro_fisher.core.devices import to_host
from numpyro_fisher.core.interpreter import evaluate_equation, get_called_jaxpr

JAX_DIRECTORY = os.path.join(jax.__path__[0], "")

Path = tuple[int, ...]  # indices of an equation, of its body, of an equation in that, and so on


class Known(NamedTuple):
    """A lazy value, with the equation that computes it. Unknown values are None."""

    evaluate: Callable[[], Any]
    source: Node | None = None

    @classmethod
    def from_value(cls, value: Any) -> Known | None:
        if value is None or isinstance(value, jax.core.Tracer):
            return None
        is_array = isinstance(getattr(value, "dtype", None), np.dtype)
        return cls(cache(lambda: to_host(value) if is_array else value))


@dataclass(frozen=True)
class Node:
    """One execution of an equation."""

    equation: Any  # a JaxprEqn, whose variables have array types
    operands: list[Known | None]
    path: Path
    caller: JaxprEqn  # the equation itself, or the call of the JAX function that it belongs to
    branches: tuple[tuple[Known, int], ...]  # the predicate and branch of each enclosing cond

    @property
    def is_executed(self) -> bool:
        return all(predicate.evaluate() == branch for predicate, branch in self.branches)


@dataclass(frozen=True)
class _Context:
    select: Callable[[Node], bool]
    selected: list[Node]
    unrolls_scans: bool
    path: Path = ()
    caller: JaxprEqn | None = None
    branches: tuple[tuple[Known, int], ...] = ()


def find_nodes(
    jaxpr: Jaxpr, inputs: Sequence[Any], select: Callable[[Node], bool], *, unroll_scans: bool
) -> list[Node]:
    """The executed nodes, at any depth, that satisfy ``select``. An unknown input is None.

    With ``unroll_scans``, a node that needs a scan's inputs or integer carries occurs once for
    each step. ``select`` may test which operands are known, but must not evaluate them.
    """
    context = _Context(select, [], unroll_scans)
    _visit_jaxpr(jaxpr, list(map(Known.from_value, inputs)), context)
    return [node for node in context.selected if node.is_executed]


def find_source_line(equation: JaxprEqn) -> tuple[str, int]:
    """The file and line, outside JAX, that made an equation."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    outside = (x for x in frames if not x.file_name.startswith(JAX_DIRECTORY))
    return next(((frame.file_name, frame.line_num) for frame in outside), ("", 0))


def _visit_jaxpr(
    jaxpr: Jaxpr, inputs: list[Known | None], context: _Context, subset: list[int] | None = None
) -> list[Known | None]:
    values = dict(zip(jaxpr.constvars, map(Known.from_value, jaxpr.consts), strict=False))
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read_atoms(atoms: Any) -> list[Known | None]:
        return [
            Known(partial(np.asarray, x.val)) if isinstance(x, Literal) else values.get(x)
            for x in atoms
        ]

    for index in range(len(jaxpr.eqns)) if subset is None else subset:
        equation = jaxpr.eqns[index]
        operands, caller = read_atoms(equation.invars), context.caller or equation
        node = Node(equation, operands, (*context.path, index), caller, context.branches)
        values.update(zip(equation.outvars, _visit_node(node, context), strict=False))
    return read_atoms(jaxpr.outvars)


def _visit_node(node: Node, context: _Context) -> list[Known | None]:
    equation, operands = node.equation, node.operands
    name = equation.primitive.name
    if (body := get_called_jaxpr(equation)) is not None:
        is_library = JAX_DIRECTORY in str(body.debug_info.func_src_info)
        caller = node.caller if is_library else context.caller
        return _visit_jaxpr(body, operands, replace(context, path=(*node.path, 0), caller=caller))
    if context.select(node):
        context.selected.append(node)
    if name == "scan":
        _visit_scan(node, context)
    elif name in ("cond", "while"):
        for index, (body, inputs, branches) in enumerate(_list_bodies(node)):
            inner = replace(context, path=(*node.path, index), branches=node.branches + branches)
            _visit_jaxpr(body, inputs, inner)
    if name == "concatenate" and any(operands) and not all(operands):
        # The indices of the axes are concatenated, and some of them may be latent.
        return [None] if equation.outvars[0].aval.dtype.kind not in "iu" else _fill_unknown(node)
    if not all(operands) or equation.effects or name.endswith("callback"):
        return []
    return _defer_outputs(node)


def _fill_unknown(node: Node) -> list[Known | None]:
    pairs = zip(node.operands, node.equation.invars, strict=True)
    operands = [x or Known(partial(np.zeros, atom.aval.shape, int)) for x, atom in pairs]
    return _defer_outputs(replace(node, operands=list(operands)))


def _defer_outputs(node: Node) -> list[Known | None]:
    outputs: list[Any] = []

    def evaluate_output(index: int) -> Any:
        if not outputs:
            operands = [x.evaluate() for x in node.operands if x]
            outputs.extend(evaluate_equation(node.equation, operands))
        return outputs[index]

    return [Known(partial(evaluate_output, i), node) for i in range(len(node.equation.outvars))]


def _list_bodies(node: Node) -> Iterator[tuple[Jaxpr, list[Known | None], tuple[Any, ...]]]:
    """Each body of a cond or while loop, with its inputs and the condition under which it runs."""
    params, operands = node.equation.params, node.operands
    for index, body in enumerate(jaxprs_in_params(params)):
        if node.equation.primitive.name == "cond":
            yield body, operands[1:], ((operands[0], index),) if operands[0] else ()
        elif body is params["body_jaxpr"]:
            constants = operands[params["cond_nconsts"] :][: params["body_nconsts"]]
            yield body, constants + [None] * (len(body.invars) - len(constants)), ()


def _visit_scan(node: Node, context: _Context) -> None:
    equation, operands = node.equation, node.operands
    body: Any
    (body,) = jaxprs_in_params(equation.params)

    def count_unstacked(outer: Any, inner: Any) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    stop = count_unstacked(equation.invars, body.invars)
    start = stop - count_unstacked(equation.outvars, body.outvars)
    constants, context = operands[:start], replace(context, path=(*node.path, 0))
    invariant = replace(context, selected=[])
    _visit_jaxpr(body, constants + [None] * (len(operands) - start), invariant)
    if not context.unrolls_scans:
        context.selected.extend(invariant.selected)
        return

    def list_inputs(carry: list[Known | None], step: int) -> list[Known | None]:
        def read_step(stacked: Known) -> Any:
            return stacked.evaluate()[step]

        return constants + carry + [x and Known(partial(read_step, x)) for x in operands[stop:]]

    pairs = zip(operands[start:stop], body.invars[start:stop], strict=True)
    carry = [x if getattr(v.aval.dtype, "kind", "") in ("i", "u", "b") else None for x, v in pairs]
    while True:  # a carry is known only if it stays known
        first = replace(context, selected=[], unrolls_scans=False)
        outputs = _visit_jaxpr(body, list_inputs(carry, 0), first)
        previous, carry = carry, [new and old for old, new in zip(carry, outputs, strict=False)]
        if previous == carry:
            break
    depth = len(context.path)
    known_counts = {x.path: sum(map(bool, x.operands)) for x in invariant.selected}
    varying = {
        x.path[depth]
        for x in first.selected
        if known_counts.get(x.path) != sum(map(bool, x.operands))
        or len(x.branches) > len(node.branches)
    }
    varying |= {i for i, x in enumerate(body.eqns) if x.primitive.name == "scan"}
    context.selected.extend(x for x in invariant.selected if x.path[depth] not in varying)
    if not varying:
        return
    subset = _find_dependencies(body, varying, [i for i, x in enumerate(carry) if x])
    steps = range(equation.params["length"])
    for step in reversed(steps) if equation.params["reverse"] else steps:
        outputs = _visit_jaxpr(body, list_inputs(carry, step), context, subset)
        # Evaluated now, because a lazy chain through all the steps would overflow the stack.
        carry = [
            old and new and Known.from_value(new.evaluate())
            for old, new in zip(carry, outputs, strict=False)
        ]


def _find_dependencies(jaxpr: Jaxpr, equations: set[int], outputs: list[int]) -> list[int]:
    """Indices of ``equations``, and of those that they and the ``outputs`` depend on."""
    required, subset = {id(jaxpr.outvars[i]) for i in outputs}, []
    for index, equation in reversed(list(enumerate(jaxpr.eqns))):
        if index in equations or any(id(x) in required for x in equation.outvars):
            required.update(map(id, equation.invars))
            subset.append(index)
    return subset[::-1]
