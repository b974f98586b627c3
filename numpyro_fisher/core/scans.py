"""Taking out of a long ``scan`` whatever need not wait for the step before.

XLA runs each small operation of each step on its own, which takes far longer than the
arithmetic. What the carry does not need is instead computed for all steps at once.
"""

from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from numpyro_fisher.core import jaxprs

_LONG = 256  # steps; a shorter loop does not repay the tracing
_LIGHT = 2000  # numbers computed in a step; some are computed twice afterwards


def thin_scans(jaxpr: Jaxpr) -> Jaxpr:
    """The same function, with less inside its long loops."""
    return jaxpr.replace(eqns=[_thinned(e) if _is_worth_it(e) else e for e in jaxpr.eqns])


def _is_worth_it(equation: Any) -> bool:
    if equation.primitive.name != "scan" or equation.params["length"] < _LONG or equation.effects:
        return False
    (body,) = jaxprs_in_params(equation.params)
    return not body.constvars and jaxprs.work(body) <= _LIGHT and jaxprs.is_straight(body)


def _thinned(equation: Any) -> Any:
    (body,), length = jaxprs_in_params(equation.params), equation.params["length"]

    def unstacked(outer: Any, inner: Any) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    carries, stop = (
        unstacked(equation.outvars, body.outvars),
        unstacked(equation.invars, body.invars),
    )
    start = stop - carries
    before, loop = _divide(body, start, stop)

    def run(*operands: Any) -> list[Any]:
        constants, first, inputs = operands[:start], operands[start:stop], operands[stop:]

        def each_step(part: Jaxpr, *stacked: Any) -> Any:
            def one(*own: Any) -> Any:
                return jax.core.eval_jaxpr(part, (), *constants, *own)

            return jax.vmap(one, axis_size=length)(*stacked)

        def step(carry: Any, ready: Any) -> Any:
            return tuple(jax.core.eval_jaxpr(loop, (), *constants, *carry, *ready)), carry

        ready, reverse = each_step(before, *inputs), equation.params["reverse"]
        last, carried = jax.lax.scan(step, first, ready, length, reverse)
        return [*last, *each_step(body, *carried, *inputs)[carries:]]

    return jaxprs.replace_equation(equation, run)


def _divide(body: Jaxpr, start: int, stop: int) -> tuple[Jaxpr, Jaxpr]:
    """What the carry needs of each step's inputs alone, and the carry's own recurrence."""
    needed = [i < stop - start for i in range(len(body.outvars))]
    body = dce_jaxpr(body, needed, instantiate=True)[0]
    carried, stepped = set(body.invars[start:stop]), set(body.invars[stop:])
    early, late = [], []
    for equation in body.eqns:
        reads = {atom for atom in equation.invars if not isinstance(atom, Literal)}
        if reads & carried:
            carried.update(equation.outvars)
            late.append(equation)
            continue
        early.append(equation)
        if reads & stepped:
            stepped.update(equation.outvars)
        else:
            late.append(equation)
    read = [*(atom for equation in late for atom in equation.invars), *body.outvars]
    ready = list(dict.fromkeys(a for a in read if not isinstance(a, Literal) and a in stepped))
    unnamed = body.debug_info._replace(arg_names=None, result_paths=None)
    inputs = [*body.invars[:start], *body.invars[stop:]]
    return (
        body.replace(invars=inputs, eqns=early, outvars=ready, debug_info=unnamed),
        body.replace(invars=[*body.invars[:stop], *ready], eqns=late, debug_info=unnamed),
    )
