"""The one training loop: minibatch steps of an Optax optimiser, stopped by held-out loss."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.options import key_of, seeds
from numpyro_fisher.core.progress import Progress

STEPS = 100  # between looks at the held-out rows


class Task(NamedTuple):
    loss: Callable[[Any, Any, jax.Array, Any], jax.Array]  # of params, a batch, a key and shared
    batches: Callable[[], Any]  # ``STEPS`` of them, stacked
    judge: Callable[[Any, Any], Any]  # the loss on held-out rows, of params and shared
    shared: Any
    refresh: Callable[[Any, int], Any] | None = None  # new ``shared``, from params and the step
    is_reusable: bool = False  # ``loss`` closes over nothing, so its compiled steps are kept


class Trained(NamedTuple):
    params: Any
    steps: int
    has_settled: bool


def train(
    task: Task,
    start: Any,
    rng: np.random.Generator,
    progress: Progress,
    *,
    optimizer: Any,
    max_steps: int,
    patience: int = 4,
    most_slowdowns: int = 3,
    averaging: float = 0.0,
    tolerance: float | None = None,
) -> Trained:
    """Step until the held-out loss stops falling, a few times shortening the steps first.

    ``patience`` counts looks. What is judged and returned is a moving average of the params, which
    keeps the share ``averaging`` of its old value at each step. A fall counts if it exceeds
    ``tolerance``, by default a ten-thousandth of the loss.
    """
    advance = (_kept_round if task.is_reusable else _round)(task.loss, optimizer, averaging)
    start, shared = jax.device_put((start, task.shared))
    best = state = (start, start, jax.jit(optimizer.init)(start))
    best_loss, idle, slowdowns, steps = np.inf, 0, 0, 0
    progress.stage = "Training"
    while steps < max_steps and slowdowns <= most_slowdowns:
        keys = key_of(jnp.asarray(seeds(rng, STEPS)))
        state = advance(state, task.batches(), keys, 0.3**slowdowns, shared)
        value, steps = float(task.judge(state[0], shared)), steps + STEPS
        progress.advance(STEPS)
        idle = 0 if value < best_loss - (tolerance or 1e-4 * abs(value)) else idle + 1
        if value < best_loss:
            best, best_loss = state, value
        if idle >= patience or not np.isfinite(value):
            state, idle, slowdowns = best, 0, slowdowns + 1
        if task.refresh:
            shared = task.refresh(state[0], steps) or shared
    return Trained(best[0], steps, steps < max_steps and bool(np.isfinite(value)))


def _round(loss: Callable[..., jax.Array], optimizer: Any, averaging: float) -> Callable[..., Any]:
    """The steps between two looks, compiled."""
    import optax

    optimizer = optax.with_extra_args_support(optimizer)

    def advance(state: Any, batches: Any, keys: jax.Array, pace: Any, shared: Any) -> Any:
        def step(state: Any, batch: Any) -> tuple[Any, None]:
            average, params, inner = state

            def value_fn(params: Any) -> jax.Array:
                return loss(params, batch[0], batch[1], shared)

            value, grad = jax.value_and_grad(value_fn)(params)
            change, inner = optimizer.update(
                grad, inner, params, value=value, grad=grad, value_fn=value_fn
            )
            params = jax.tree.map(lambda x, dx: x + pace * dx, params, change)
            return (optax.incremental_update(params, average, 1 - averaging), params, inner), None

        return jax.lax.scan(step, state, (batches, keys))[0]

    return jax.jit(advance)


_kept_round = functools.cache(_round)
