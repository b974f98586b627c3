"""Questions about a traced program: what it is, what it costs, and what it reads."""

import hashlib
import math
import os
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import jax
import numpy as np
import numpyro
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

_LAPACK = ("cholesky", "triangular_solve", "lu", "qr", "svd", "eig", "eigh", "schur")
_SPECIAL = ("lgamma", "digamma", "igamma", "igammac", "regularized_incomplete_beta")
REARRANGEMENTS = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "copy"),
    *("gather", "slice", "dynamic_slice", "concatenate", "cumsum", "neg", "sub", "add"),
}
_CALLBACKS = ("pure_callback", "io_callback", "ffi_call")
_LINEAR = REARRANGEMENTS | {"reduce_sum", "add_any"}
_LIBRARIES = [os.path.join(package.__path__[0], "") for package in (jax, numpyro)]
_LARGE_MATRIX = 300  # entries
_ASSUMED_TRIPS = 100  # of a loop whose length is known only at run time


def open_and_prune(jaxpr: Jaxpr) -> Jaxpr:
    """Make the constants its first inputs, and drop the equations that no output needs."""
    jaxpr = jaxpr.replace(constvars=(), invars=[*jaxpr.constvars, *jaxpr.invars])
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def inputs_read(jaxpr: Jaxpr, outputs: Container[int]) -> list[bool]:
    """Which inputs these outputs depend on."""
    return dce_jaxpr(jaxpr, [i in outputs for i in range(len(jaxpr.outvars))])[1]


def propagate(jaxpr: Any, labels: list[frozenset[Any]], visit: Callable[..., Any]) -> list[Any]:
    """Carry sets of labels from the inputs to the outputs, through nested programs too.

    ``visit(name, operands, params)`` sees each primitive with the labels of its operands, and may
    return labels to add to its results.
    """
    known = dict(zip(jaxpr.invars, labels, strict=True))

    def look_up(atoms: Any) -> list[frozenset[Any]]:
        return [frozenset() if isinstance(a, Literal) else known.get(a, frozenset()) for a in atoms]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, look_up(equation.invars)
        inner, merged = list(jaxprs_in_params(equation.params)), frozenset().union(*operands)
        if len(inner) == 1 and name != "scan" and len(inner[0].invars) == len(operands):
            results = propagate(inner[0], operands, visit)
        else:
            for body in inner:
                merged = merged.union(*propagate(body, [merged] * len(body.invars), visit))
            results = [merged.union(visit(name, operands, equation.params) or ())] * len(
                equation.outvars
            )
        known.update(zip(equation.outvars, results, strict=True))
    return look_up(jaxpr.outvars)


def degree(jaxpr: Jaxpr, marked: list[bool], outputs: slice = slice(None)) -> float:
    """The outputs' degree as a polynomial in the marked inputs, or infinity."""

    def visit(name: str, operands: list[frozenset[Any]], params: Any) -> set[float]:
        degrees = [max(operand, default=0) for operand in operands]
        if name == "convert_element_type" and degrees[0] and params["new_dtype"].kind != "f":
            return {math.inf}
        if name in _LINEAR or not any(degrees) or (name == "select_n" and not degrees[0]):
            return set()
        if name in ("mul", "dot_general"):
            return {sum(degrees)}
        if name == "square" or (name == "integer_pow" and params["y"] > 0):
            return {degrees[0] * params.get("y", 2)}
        is_divided = (name == "div" and not degrees[1]) or (
            name == "triangular_solve" and not degrees[0]
        )
        return set() if is_divided else {math.inf}

    found = propagate(jaxpr, [frozenset({1} if flag else ()) for flag in marked], visit)
    return max(frozenset().union(*found[outputs]), default=0)


def work(jaxpr: Jaxpr, special: int = 1) -> int:
    """Roughly how many numbers one call computes; a special function counts ``special`` times."""
    total = 0
    for equation in jaxpr.eqns:
        inner = sum(work(body, special) for body in jaxprs_in_params(equation.params))
        if equation.primitive.name == "while":
            inner *= _ASSUMED_TRIPS
        elif equation.primitive.name == "scan":
            inner *= equation.params["length"]
        each = special if equation.primitive.name in _SPECIAL else 1
        total += inner or each * _size(equation.outvars)
    return total


def widest(jaxpr: Jaxpr, varying: Sequence[Any]) -> int:
    """The size of the largest array that one call computes from these inputs."""
    reached, largest = {id(variable) for variable in varying}, 1
    for equation in jaxpr.eqns:
        if any(id(atom) in reached for atom in equation.invars):
            reached.update(map(id, equation.outvars))
            largest = max(largest, *(_size([variable]) for variable in equation.outvars), 1)
    return largest


def contains(jaxpr: Jaxpr, predicate: Callable[[JaxprEqn], bool]) -> bool:
    """Whether an equation at any depth satisfies ``predicate``."""
    return any(
        predicate(equation)
        or any(contains(inner, predicate) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def map_equations(jaxpr: Jaxpr, rewrite: Callable[[JaxprEqn], JaxprEqn]) -> Jaxpr:
    """Apply ``rewrite`` to the equations at every depth."""

    def map_parameter(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(map_parameter, value))
        return map_equations(value, rewrite) if isinstance(value, Jaxpr) else value

    equations = [
        rewrite(equation.replace(params={k: map_parameter(v) for k, v in equation.params.items()}))
        for equation in jaxpr.eqns
    ]
    return jaxpr.replace(eqns=equations)


def replace_equation(equation: JaxprEqn, function: Callable[..., list[Any]]) -> JaxprEqn:
    """Return an equation with the same variables that calls ``function`` instead.

    A jit is a single equation, unless it closes over arrays or forwards an input. In those cases
    ``equation`` is returned unchanged.
    """
    traced = jax.make_jaxpr(jax.jit(function))(*(atom.aval for atom in equation.invars))
    if len(traced.eqns) != 1 or traced.constvars or traced.outvars != traced.eqns[0].outvars:
        return equation
    return traced.eqns[0].replace(invars=equation.invars, outvars=equation.outvars)


def is_callback(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _CALLBACKS


def may_call_host(jaxpr: Jaxpr) -> bool:
    """Whether it has a callback, or a third party's derivative rule, which can hide one."""
    return contains(jaxpr, lambda x: is_callback(x) or (_has_rule(x) and not _is_stock(x.params)))


def has_bare_while_loop(jaxpr: Jaxpr) -> bool:
    """Whether a ``while_loop`` lies outside every ``custom_vjp``."""
    return any(
        equation.primitive.name == "while"
        or any(map(has_bare_while_loop, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
        if not equation.primitive.name.startswith("custom_vjp")
    )


def factorises_large_matrices(jaxpr: Jaxpr) -> bool:
    """Whether the program gives LAPACK enough work that a batch of it would be split up."""
    return contains(
        jaxpr, lambda x: x.primitive.name in _LAPACK and _size(x.invars) >= _LARGE_MATRIX
    )


def is_straight(jaxpr: Jaxpr) -> bool:
    """Whether it has no loop, no branch, no callback and no call of LAPACK."""
    excluded = ("scan", "while", "cond", *_LAPACK, *_CALLBACKS)
    return not contains(jaxpr, lambda equation: equation.primitive.name in excluded)


def _has_rule(equation: JaxprEqn) -> bool:
    return equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))


def _size(variables: Any) -> int:
    return sum(math.prod(getattr(variable.aval, "shape", ())) for variable in variables)


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """A value that two programs share only if they compute the same function."""
    numbers: dict[Any, int] = {}

    def define(variables: Any) -> Hashable:
        numbers.update((v, i) for i, v in enumerate(variables, len(numbers)))
        return tuple(v.aval for v in variables)

    def use(atoms: Any) -> Hashable:
        return tuple(
            (a.aval, _digest(a.val)) if isinstance(a, Literal) else numbers[a] for a in atoms
        )

    parts = [define([*jaxpr.constvars, *jaxpr.invars])]
    for equation in jaxpr.eqns:
        params = equation.params
        if is_callback(equation):  # an executable records failures in the program that compiled it
            params = {"identity": object()}
        elif _has_rule(equation) and _is_stock(params):
            # The rules are fresh closures in every trace, and a library's follow from the function.
            params = {"call_jaxpr": params["call_jaxpr"]}
        settings = tuple((name, _describe(value)) for name, value in params.items())
        parts.append((equation.primitive, settings, use(equation.invars), define(equation.outvars)))
    return (*parts, use(jaxpr.outvars))


def _is_stock(params: Any) -> bool:
    """Whether a function with its own derivatives is JAX's or NumPyro's, which nobody edits."""
    parts = params.values()
    sources = [str(part.debug_info.func_src_info) for part in parts if hasattr(part, "debug_info")]
    return all(any(home in source for home in _LIBRARIES) for source in sources)


def _describe(value: Any) -> Hashable:
    if isinstance(value, Jaxpr):
        return fingerprint(value), tuple(map(_digest, value.consts))
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing else, so the program is never reused
    return value


def _digest(constant: Any) -> Hashable:
    try:
        array = np.asarray(constant)
    except TypeError:  # a random key
        return object()
    content = array.tobytes()
    return array.shape, content if array.size == 1 else hashlib.blake2b(content).digest()
