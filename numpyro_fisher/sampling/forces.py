"""A target's score inside a compiled loop, in single precision where that is close enough.

A trajectory may follow any force at all: the Metropolis step at its end, which uses the true
density in float64, keeps the draws exact. A poor force only lowers the acceptance rate.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.compilation import Applied, Compiled
from numpyro_fisher.model.target import BATCH_SIZE, Target, at_rest


class Forces:
    """Compiles ``build(force, *arguments)``, which follows the target's later changes of chart."""

    def __init__(self, target: Target, *, is_single: bool) -> None:
        self._target, self._program, self.is_single = target, target.program, is_single
        if is_single:
            with jax.enable_x64(False):
                self._program = target.model.density_program(recentres=bool(target.chart.centring))

    def compile(self, build: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
        target = self._target
        free = target.free_coordinates
        compiled = Compiled(
            self._program,
            self._shared(),
            _with_force,
            (free, *arguments),
            BATCH_SIZE,
            runs_long=True,
            user=build,
        )
        chart = target.chart

        def run(*arguments: Any) -> Any:
            nonlocal chart
            if target.chart is not chart:
                chart = target.chart
                compiled.share(self._shared())
            return compiled.run(free, *arguments)

        return run

    def _shared(self) -> Any:
        leaves, structure = jax.tree.flatten(self._target.shared)
        wanted: Any = self._program.jaxpr.invars[len(self._program.jaxpr.invars) - len(leaves) :]
        cast = [
            (x if isinstance(x, jax.Array) else np.array(x)).astype(v.aval.dtype)
            for x, v in zip(leaves, wanted, strict=True)
        ]
        return jax.tree.unflatten(structure, cast)


def _with_force(function: Applied, free: Any, *arguments: Any, user: Callable[..., Any]) -> Any:
    whole = function.program.point.position

    def log_density(position: jax.Array) -> jax.Array:
        if free is not None:
            position = jnp.zeros(whole.shape, whole.dtype).at[free].set(position)
        return function(at_rest(function, position))[0]

    def force(positions: jax.Array) -> jax.Array:
        return function.over(jax.grad(log_density), positions.astype(whole.dtype)).astype(float)

    return user(force, *arguments)
