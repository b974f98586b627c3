"""A density with one component of each mixture in it selected, as a guide to narrow modes.

Away from a narrow component, its term underflows in the mixture and no gradient leads to it. Alone,
it has a gradient everywhere. Mixtures are found in the traced program, so hand-written ones count.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from numpyro_fisher.core.compilation import Batched
from numpyro_fisher.model.target import Target, at_rest
from numpyro_fisher.search.space import Evaluate

_BATCH_SIZE = 2  # it is called a few dozen times, so compilation is its whole cost
_EXCLUDED = -1e30  # added to the log densities of the other components


def count_components(jaxpr: Any) -> int:
    """The length of the longest log-sum-exp outside any loop, or 0."""
    counts = [0]
    for equation in jaxpr.eqns:
        if _is_logaddexp(equation):
            counts.append(2)
        elif _starts_logsumexp(equation):
            counts.append(equation.invars[0].aval.shape[equation.params["axes"][0]])
        elif equation.primitive.name == "jit":
            counts.append(count_components(equation.params["jaxpr"]))
    return max(counts)


def compile_component_density(target: Target) -> Evaluate:
    """``compute_value_and_grad`` on points whose last coordinate is the component's index."""
    point = jax.ShapeDtypeStruct((target.model.survey.dim + 1,), float)
    compiled = Batched(target.program, target.shared, _BATCH_SIZE, _select_component, point)

    def evaluate(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        target.count(len(points))
        values, gradients = compiled(np.hstack([target.embed(points[:, :-1]), points[:, -1:]]))
        is_finite = np.isfinite(values + gradients.sum(1))
        return np.where(is_finite, values, -np.inf), target.restrict(gradients)

    return evaluate


def _select_component(function: Any) -> Callable[[jax.Array], Any]:
    program, split = function.program, len(function.program.constants)

    def compute_log_density(position: jax.Array, component: jax.Array) -> jax.Array:
        point = jax.tree.leaves(at_rest(function, position))
        inputs = [*function.inputs[:split], *point, *function.inputs[split:]]
        return _interpret(program.jaxpr, inputs, component)[0]

    return lambda point: jax.value_and_grad(compute_log_density)(point[:-1], point[-1].astype(int))


def _interpret(jaxpr: Any, inputs: list[Any], component: jax.Array) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *inputs], strict=True))

    def read(atoms: Any) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        if _starts_logsumexp(equation):  # its later equations read the same variable
            (terms,), (axis,) = read(equation.invars), equation.params["axes"]
            indices = jax.lax.broadcasted_iota(int, terms.shape, axis)
            is_selected = indices == component % terms.shape[axis]
            values[equation.invars[0]] = jnp.where(is_selected, terms, terms + _EXCLUDED)
        operands = read(equation.invars)
        if _is_logaddexp(equation):
            results = [jnp.where(component % 2, *operands[::-1])]
        elif equation.primitive.name == "jit" and count_components(equation.params["jaxpr"]):
            results = _interpret(equation.params["jaxpr"], operands, component)
        else:
            primitive = equation.primitive
            result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _is_logaddexp(equation: Any) -> bool:
    """With a literal operand it is a softplus."""
    is_named = equation.primitive.name == "jit" and equation.params["name"] == "logaddexp"
    return is_named and not any(isinstance(atom, Literal) for atom in equation.invars)


def _starts_logsumexp(equation: Any) -> bool:
    """A log-sum-exp, in JAX and in funsor, begins by taking the maximum of its terms."""
    if equation.primitive.name != "reduce_max" or isinstance(equation.invars[0], Literal):
        return False
    return len(equation.params["axes"]) == 1 and equation.invars[0].aval.dtype.kind == "f"
