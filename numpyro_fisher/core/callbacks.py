"""Host callbacks inside a model, including those with which a solver raises an exception."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from numpyro_fisher.core import jaxprs


@dataclass
class CallbackFailures:
    """The exceptions that a program's callbacks have raised so far."""

    count: int = 0
    last_message: str = ""

    def record(self, error: Exception) -> None:
        self.count += 1
        self.last_message = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"


def guard_callbacks[Point, Output](
    function: Callable[[Point], Output], example: Point, failures: CallbackFailures
) -> Callable[[Point], Output] | None:
    """Return ``function`` with guarded callbacks, or None if it has no callback.

    A guarded callback that raises is recorded in ``failures`` and returns NaN. Differentiate
    before guarding, because a custom derivative rule can hold callbacks of its own.
    """
    jaxpr, output = jax.make_jaxpr(lambda x: function(x), return_shape=True)(example)
    if not jaxprs.contains(jaxpr, jaxprs.is_callback):
        return None

    def rewrite(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name != "pure_callback":
            return equation
        guarded = _guard(equation.params["callback"], equation.params["result_avals"], failures)
        return jaxprs.replace_equation(equation, guarded)

    rewritten: Jaxpr = jaxprs.map_equations(jaxpr, rewrite)

    def run(point: Point) -> Output:
        leaves = jax.core.eval_jaxpr(rewritten, rewritten.consts, *jax.tree.leaves(point))
        return jax.tree.unflatten(jax.tree.structure(output), leaves)

    return run


def _guard(
    callback: Callable[..., Sequence[Any]], results: Sequence[Any], failures: CallbackFailures
) -> Callable[..., list[jax.Array]]:
    """Pass the arrays as bytes: XLA may call from a thread where JAX truncates to 32 bits."""
    can_return_nan = any(jnp.issubdtype(x.dtype, jnp.inexact) for x in results)

    def call_from_device(*operands: jax.Array) -> list[jax.Array]:
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]

        def call_on_host(*buffers: Any) -> list[np.ndarray]:
            arguments = [_decode(np.asarray(x), t) for x, t in zip(buffers, types, strict=True)]
            values: Sequence[Any] = [_fill_with_nan(x) for x in results]
            # Equinox passes the result of its raising callback to one that waits for input.
            if not (failures.count and _is_failed_result(arguments)):
                try:
                    with jax.enable_x64(True):
                        cpu = jax.local_devices(backend="cpu")[0]
                        values = callback(*jax.device_put(arguments, cpu))
                except Exception as error:
                    if not can_return_nan:
                        raise
                    failures.record(error)
            pairs = zip(values, results, strict=True)
            return [np.asarray(x, t.dtype).ravel().view(np.uint8) for x, t in pairs]

        sizes = [jax.ShapeDtypeStruct((x.size * x.dtype.itemsize,), np.uint8) for x in results]
        buffers = (jnp.ravel(x).view(np.uint8) for x in operands)
        outputs = jax.pure_callback(call_on_host, sizes, *buffers, vmap_method="sequential")
        return [_decode(x, t) for x, t in zip(outputs, results, strict=True)]

    return call_from_device


def _is_failed_result(arrays: Sequence[np.ndarray]) -> bool:
    inexact = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact) and x.size]
    return bool(inexact) and all(np.isnan(x).all() for x in inexact)


def _decode(buffer: Any, array_type: Any) -> Any:
    return buffer.view(array_type.dtype).reshape(array_type.shape)


def _fill_with_nan(array_type: Any) -> np.ndarray:
    fill_value = np.nan if jnp.issubdtype(array_type.dtype, jnp.inexact) else 0
    return np.full(array_type.shape, fill_value, array_type.dtype)
