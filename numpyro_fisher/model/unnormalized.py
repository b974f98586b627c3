"""A distribution given by a log density up to a constant."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro import distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.batch_util import promote_batch_shape

from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.core.options import check_callable, check_count

Shape = tuple[int, ...]


class Unnormalized(dist.Distribution):
    """A NumPyro distribution whose normalising constant is unknown.

    Parameters
    ----------
    log_density
        ``log_density(event, *params)`` returns one number for one event.
    params
        Arrays whose leading axes match the data's batch give each event its own slice, which
        is how predictors enter. Other arrays, and dictionaries, are passed whole.
    event_shape
        The shape of one event.
    support
        Where the events lie, such as ``constraints.positive`` or ``constraints.boolean``.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields = ("params", "_support")
    pytree_aux_fields = ("log_density", "_leaf_shapes")

    def __init__(
        self,
        log_density: Callable[..., Any],
        *params: Any,
        event_shape: int | Shape = (),
        support: Any = constraints.real,
    ) -> None:
        check_callable("log_density", log_density, "the log density of one event")
        for size in np.atleast_1d(event_shape).tolist():
            check_count("Each size in event_shape", size, least=0)
        if not isinstance(support, constraints.Constraint):
            raise TypeError(
                f"support must be a NumPyro constraint, such as constraints.positive, not "
                f"{support!r}."
            )
        event_shape = tuple(int(size) for size in np.atleast_1d(event_shape))
        if support.event_dim > len(event_shape):
            raise ModelError(f"The support {support} needs an event_shape. Pass that of one row.")
        self._support = support
        self._set(log_density, tuple(map(_as_parameter, params)))
        super().__init__((), event_shape, validate_args=False)
        # A function that broadcasts over whole parameters shows their batch shape.
        self._batch_shape = self._output_shape([0] * len(params)) or ()

    @property
    def support(self) -> Any:
        extra = self.event_dim - self._support.event_dim
        return constraints.independent(self._support, extra) if extra else self._support

    @property
    def is_stacked(self) -> bool:
        """Whether ``scan`` has put an axis of steps before every parameter."""
        return tuple(map(jnp.shape, jax.tree.leaves(self.params))) != self._leaf_shapes

    def log_prob(self, value: Any) -> jax.Array:
        if self.is_stacked:
            return jax.vmap(lambda v, p: self.with_params(p).log_prob(v))(value, self._by_step())
        batch = self._batch_of(value)
        params, depths = list(self.params), self.batch_depths(batch)
        for i, depth in enumerate(depths):
            if depth:
                params[i] = jnp.broadcast_to(params[i], batch + params[i].shape[depth:])
        function = self._of_one_event
        for _ in batch:
            function = jax.vmap(function, (0, *(0 if depth else None for depth in depths)))
        return function(jnp.broadcast_to(value, batch + self.event_shape), *params)

    def batch_depths(self, batch: Shape) -> list[int]:
        """How many leading axes of each parameter run over events with this batch shape."""
        options = [_fitting_depths(param, batch) for param in self.params]
        readings = sorted(itertools.product(*options), key=sum, reverse=True)
        if len(readings) == 1:
            return list(readings[0])
        working = (list(depths) for depths in readings if self._output_shape(depths) == ())
        # With none that works, the likeliest reading raises the function's own error.
        best = next(working, list(readings[0]))
        if any(best) and set(batch) & set(self.event_shape) - {1} and next(working, None):
            raise ModelError(
                f"An Unnormalized site has a batch of shape {batch} and events of shape "
                f"{self.event_shape}, so its parameters could be shared or one for each row. "
                "Close over the shared ones in log_density."
            )
        return best

    def with_params(self, params: tuple[Any, ...]) -> Unnormalized:
        """The same density with other parameters, and no batch shape until it sees data."""
        other = copy.copy(self)
        other._set(self.log_density, params)
        other._batch_shape = ()
        return other

    def expose_closure(self, value: Any) -> None:
        """Make parameters of the traced values that the function closes over.

        Only parameters can leave a ``scan``.
        """
        arguments = self._event_arguments(self.batch_depths(self._batch_of(value)))
        arguments[0] = arguments[0].update(dtype=jnp.result_type(value))
        closed = jax.make_jaxpr(self._of_one_event)(*arguments)
        traced = {i: x for i, x in enumerate(closed.consts) if isinstance(x, jax.core.Tracer)}
        known = [None if i in traced else x for i, x in enumerate(closed.consts)]
        jaxpr, dtype = closed.with_consts(()), arguments[0].dtype

        def log_density(event: Any, *params: Any) -> Any:
            constants = [params[-1].get(i, x) for i, x in enumerate(known)]
            leaves = jax.tree.leaves(params[:-1])
            return jax.core.eval_jaxpr(jaxpr, (), *constants, jnp.asarray(event, dtype), *leaves)[0]

        self._set(log_density, (*self.params, traced))

    def _set(self, log_density: Callable[..., Any], params: tuple[Any, ...]) -> None:
        self.log_density, self.params = log_density, params
        self._leaf_shapes = tuple(map(jnp.shape, jax.tree.leaves(params)))

    def _batch_of(self, value: Any) -> Shape:
        shape, split = jnp.shape(value), jnp.ndim(value) - self.event_dim
        if split < 0 or shape[split:] != self.event_shape:
            raise ModelError(
                f"An Unnormalized site has event_shape={self.event_shape}, but its data has shape "
                f"{shape}. Put rows first, and the axes of one event last."
            )
        return jnp.broadcast_shapes(shape[:split], self.batch_shape)

    def _of_one_event(self, event: Any, *params: Any) -> jax.Array:
        result = jnp.asarray(self.log_density(event, *params), float)
        if result.size != 1:
            raise ModelError(
                f"The log_density of an Unnormalized site gave shape {result.shape} for one event "
                f"of shape {self.event_shape}, where one number is needed. Set event_shape, sum "
                "over the event, and pass per-row predictors as Unnormalized(f, x), not by closure."
            )
        return result.reshape(())

    def _event_arguments(self, depths: Any) -> list[Any]:
        def sliced(param: Any, depth: int) -> Any:
            return jax.ShapeDtypeStruct(param.shape[depth:], param.dtype) if depth else param

        event = jax.ShapeDtypeStruct(
            self.event_shape, jnp.result_type(int if self._support.is_discrete else float)
        )
        return [event, *map(sliced, self.params, depths, strict=False)]

    def _output_shape(self, depths: Any) -> Shape | None:
        try:
            function = self.log_density
            return jax.eval_shape(lambda *xs: function(*xs), *self._event_arguments(depths)).shape
        except TypeError, ValueError, IndexError:
            return None

    def _by_step(self) -> Any:
        leaves, structure = jax.tree.flatten(self.params)
        return jax.tree.unflatten(
            structure,
            [x.reshape(len(x), *shape) for x, shape in zip(leaves, self._leaf_shapes, strict=True)],
        )


@promote_batch_shape.register
def _add_steps(stacked: Unnormalized) -> Unnormalized:
    if not stacked.is_stacked:
        return stacked
    promoted = copy.copy(stacked)
    promoted._batch_shape = (len(jax.tree.leaves(stacked.params)[0]), *stacked.batch_shape)
    return promoted


def _as_parameter(param: Any) -> Any:
    is_array = isinstance(param, np.ndarray | pd.Series | pd.DataFrame)
    return jnp.asarray(np.array(param)) if is_array else param


def _fitting_depths(param: Any, batch: Shape) -> list[int]:
    shape = param.shape if isinstance(param, jax.Array) else ()
    return [
        depth
        for depth in range(min(len(shape), len(batch)), -1, -1)
        if all(
            size in (1, other) for size, other in zip(shape[:depth], batch[-depth:], strict=False)
        )
    ]


def holds_unnormalized(fn: dist.Distribution) -> bool:
    parts = jax.tree.leaves(fn, is_leaf=lambda part: isinstance(part, Unnormalized))
    return any(isinstance(part, Unnormalized) for part in parts)
