"""Reverse-mode derivatives of a function that only supports forward mode."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

_TANGENTS_PER_CHUNK = 64


def supports_reverse_mode(function: Callable[..., Any], point: Any, *constants: Any) -> bool:
    """Whether ``function(point, *constants)`` has a VJP in ``point``. Nothing is computed."""

    def apply_vjp(point: Any, *constants: Any) -> Any:
        outputs, vjp = jax.vjp(lambda x: _select_inexact(function(x, *constants)), point)
        return vjp(outputs)

    try:
        jax.eval_shape(apply_vjp, point, *constants)
    except ValueError:  # what JAX raises for a while_loop, and Equinox for its own loops
        return False
    return True


def differentiate_forward[Point, Output](
    function: Callable[[Point], Output],
) -> Callable[[Point], Output]:
    """Return ``function`` with a JVP rule that multiplies by a forward-mode Jacobian.

    JAX can transpose that product, so ``jax.grad`` works. It costs one JVP for each input.
    """

    def compute_jvp(primals: tuple[Point], tangents: tuple[Point]) -> tuple[Output, Output]:
        flat_point, unravel = ravel_pytree(primals[0])
        flat_tangent = ravel_pytree(tangents[0])[0]

        def compute_column(index: jax.Array) -> list[jax.Array]:
            basis_vector = jax.nn.one_hot(index, len(flat_point), dtype=flat_point.dtype)
            return jax.jvp(
                lambda x: _select_inexact(function(unravel(x))), (flat_point,), (basis_vector,)
            )[1]

        indices = jnp.arange(len(flat_point))
        jacobians = iter(jax.lax.map(compute_column, indices, batch_size=_TANGENTS_PER_CHUNK))

        def compute_tangent(output: jax.Array) -> Any:
            if not jnp.issubdtype(output.dtype, jnp.inexact):
                return jax.custom_derivatives.zero_from_primal(output)
            return jnp.tensordot(flat_tangent, next(jacobians), 1).astype(output.dtype)

        outputs = function(primals[0])
        return outputs, jax.tree.map(compute_tangent, outputs)

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(compute_jvp)
    return wrapped


def _select_inexact(tree: Any) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
