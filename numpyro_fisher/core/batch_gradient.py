"""A ``RowSum``'s value and gradient at many positions, as a global search needs them."""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.compilation import Applied, Compiled, Program
from numpyro_fisher.core.row_sum import RowSum

# In operations, as `jaxprs.work` counts them.
_COMPILATION_COST, _CALL_COST = 50_000_000, 60_000
_MAX_BATCH_SIZE = 32


class Term(NamedTuple):
    """``counts @ logsumexp(rows + offsets)``, over ``states`` of the sum's last shared array."""

    counts: np.ndarray  # (rows,)
    states: Any = None  # (states, ...); None leaves that array as it is
    offsets: Any = None  # (states, rows)


def _evaluate_term(function: Applied, positions: Any, term: Term) -> Any:
    program = function.program

    def compute_total(position: jax.Array) -> jax.Array:
        def compute_rows(state: jax.Array) -> jax.Array:
            return Applied(program, [*function.inputs[:-1], state])(position)

        if term.states is None:
            return term.counts @ function(position)
        if len(term.states) == 1:
            return term.counts @ (compute_rows(term.states[0]) + term.offsets[0])
        if program.may_call_host or len(term.states) > program.points_at_once:
            rows = jax.lax.map(compute_rows, term.states)
        else:
            rows = jax.vmap(compute_rows)(term.states)
        rows = jnp.where(term.offsets > -jnp.inf, rows + term.offsets, -jnp.inf)
        return term.counts @ jax.nn.logsumexp(rows, 0)

    return function.over(jax.value_and_grad(compute_total), positions)


class BatchGradient:
    """Uses the sum's own kernel until that has cost as much as compiling a batched one."""

    def __init__(self, row_sum: RowSum, *, use_w: bool) -> None:
        self._sum, self._use_w = row_sum, use_w
        self._cost = 0
        self._kernel: Compiled | None = None

    def evaluate(self, positions: np.ndarray, terms: list[Term]) -> tuple[np.ndarray, np.ndarray]:
        """The sum of ``terms`` and its gradient: -inf and zero where either is not finite."""
        point_cost = _CALL_COST + self._sum.slope_work
        self._cost += len(positions) * len(terms) * point_cost
        has_states = terms[0].states is not None and len(terms[0].states) > 1
        is_batched = has_states or self._cost > _COMPILATION_COST
        run = self._run_batched if is_batched else self._run_singly
        values, gradients = np.zeros(len(positions)), np.zeros(positions.shape)
        for term in terms:
            run(positions, term, values, gradients)
        is_finite = np.isfinite(values + gradients.sum(1))
        return np.where(is_finite, values, -np.inf), np.where(is_finite[:, None], gradients, 0.0)

    def _run_singly(self, positions: np.ndarray, term: Term, values: Any, gradients: Any) -> None:
        if term.states is not None:
            self._sum.use_last(term.states[0])
            values += term.counts @ term.offsets[0]
        for index, position in enumerate(positions):
            value, gradient = self._sum.compute_gradient(position, term.counts, use_w=self._use_w)
            values[index] += value
            gradients[index] += gradient

    def _run_batched(self, positions: np.ndarray, term: Term, values: Any, gradients: Any) -> None:
        state_count = 1 if term.states is None else len(term.states)
        size = int(np.clip(self._program.points_at_once // state_count, 1, _MAX_BATCH_SIZE))
        if self._kernel is None:
            arguments, copies = (np.zeros((size, self._sum.dim)), term), size * state_count
            self._kernel = Compiled(
                self._program, self._sum.inputs, _evaluate_term, arguments, copies
            )
        self._kernel.share(self._sum.inputs)
        for start in range(0, len(positions), size):
            batch = positions[start : start + size]
            outputs = self._kernel.run(np.resize(batch, (size, self._sum.dim)), term)
            values[start : start + size] += np.asarray(outputs[0])[: len(batch)]
            gradients[start : start + size] += np.asarray(outputs[1])[: len(batch)]

    @cached_property
    def _program(self) -> Program:
        """With one output, so that the other is neither differentiated nor compiled."""

        def select_rows(position: jax.Array, inputs: list[Any]) -> jax.Array:
            rows = self._sum.program.apply(position, inputs)
            return rows.w if self._use_w else rows.log_density

        return Program(select_rows, np.zeros(self._sum.dim), self._sum.inputs)
