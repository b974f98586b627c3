"""A weighted sum over rows, compiled once with all the derivatives that a fit needs."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core import jaxprs
from numpyro_fisher.core.compilation import Applied, Compiled, Program
from numpyro_fisher.core.newton import Slope

_WORK_AT_ONCE = 100_000_000


class Rows(NamedTuple):
    """What a model gives at a position. As derivatives, each has the parameters first."""

    w: Any
    log_density: Any  # None where it is not needed, or has no derivative
    values: Any  # the constrained parameters, flat


def _gradient(function: Applied, position: Any, counts: Any, use_w: Any) -> Any:
    def total(position: jax.Array) -> tuple[jax.Array, Rows]:
        rows = function(position)
        chosen = rows.w if rows.log_density is None else jnp.where(use_w, rows.w, rows.log_density)
        return counts @ chosen, rows

    return jax.grad(total, has_aux=True)(position)


def _derivatives(function: Applied, position: Any, tangents: Any, counts: Any, use_w: Any) -> Any:
    gradient = partial(_gradient, function, counts=counts, use_w=use_w)
    here, changes = function.over(lambda t: jax.jvp(gradient, (position,), (t,)), tangents)
    return jax.tree.map(lambda x: x[0], here), changes


class RowSum:
    """The sum of W, or with ``use_w=False`` of the log density. Use it inside ``float64()``.

    Every method's ``counts`` weighs the rows, and defaults to the ones given here. If
    ``is_dense``, Hessians will be needed, and each call computes part of one.
    """

    def __init__(
        self,
        rows: Callable[[Any, Any], Rows],
        shared: Any,
        dim: int,
        counts: np.ndarray,
        *,
        is_dense: bool = True,
    ) -> None:
        self._function, self.shared = rows, shared
        self.dim, self.counts, self.is_dense = dim, counts, is_dense
        self._last: tuple[Any, Any] = (None, None)

    @cached_property
    def program(self) -> Program:
        return Program(self._function, np.zeros(self.dim), self.shared)

    @cached_property
    def inputs(self) -> list[Any]:
        return self.program.inputs(self.shared)

    @cached_property
    def work(self) -> int:
        return jaxprs.work(self.program.jaxpr)

    def use(self, inputs: list[Any]) -> None:
        self.inputs, self._last = inputs, (None, None)

    def use_last(self, *arrays: Any) -> None:
        """Give other values to the last arrays of ``shared``."""
        self.use([*self.inputs[: -len(arrays)], *arrays])

    def at(self, position: np.ndarray) -> Rows:
        return self._first(position, None, True)[0][1]

    def slope(
        self, position: np.ndarray, counts: Any = None, *, use_w: bool = True, alone: bool = False
    ) -> Slope:
        """``alone`` compiles a kernel that computes nothing more, which pays over many calls."""
        if alone:
            gradient, rows = self._run(self._gradient_only, position, None, counts, use_w)
        else:
            gradient, rows = self._first(position, counts, use_w)[0]
        counts = self.counts if counts is None else counts
        chosen = rows.w if use_w else rows.log_density
        value = float(counts @ chosen)
        # W takes no logarithm of a scale, so only the density shows that one has gone negative.
        check = 0.0 if rows.log_density is None else rows.log_density.sum()
        is_usable = np.isfinite(value + gradient.sum() + check)
        return Slope(value if is_usable else -np.inf, gradient, float(counts @ np.abs(chosen)))

    def compute_gradient(
        self, position: np.ndarray, counts: np.ndarray, *, use_w: bool
    ) -> tuple[float, np.ndarray]:
        """The value and gradient, with less overhead than ``slope`` and no further compilation."""
        kernel = self._narrow
        kernel.inputs = self.inputs
        (gradient, rows), _ = kernel.run(position, self._zero_tangents, counts, np.bool_(use_w))
        return counts @ np.asarray(rows.w if use_w else rows.log_density), np.asarray(gradient)

    @property
    def slope_work(self) -> int:
        """The operations in one call of ``compute_gradient``."""
        return 2 * self._narrow.work

    def curvature(
        self, position: np.ndarray, counts: Any = None, *, use_w: bool = True
    ) -> np.ndarray:
        changes = self._changes(position, None, counts, use_w)
        hessian = np.concatenate([change for change, _ in changes])[: self.dim]
        return -(hessian + hessian.T) / 2

    def curvature_times(self, position: np.ndarray, vector: np.ndarray, *, use_w: bool) -> Any:
        return -self._run(self._narrow, position, vector[None], None, use_w)[1][0][0]

    def is_quadratic(self, position: np.ndarray, rng: np.random.Generator) -> bool:
        """Whether W is quadratic in the constrained values, as for an exponential family.

        It then has at most one maximum. The trapezoid rule is exact only for a quadratic, and
        is tested from ``position`` to a random point.
        """
        offset = (1 + 0.1 * np.abs(position)) * rng.uniform(-1, 1, self.dim)
        totals, values, gradients, size = [], [], [], 0.0
        for point in (position, position + offset):
            tangents = self._zero_tangents + 1
            (gradient, rows), (_, changes) = self._run(self._narrow, point, tangents, None, True)
            if len(rows.values) != self.dim:
                return False
            totals.append(self.counts @ rows.w)
            values.append(rows.values)
            gradients.append(gradient / changes.values[0])
            size += self.counts @ np.abs(rows.w)
        predicted = np.mean(gradients, 0) @ (values[1] - values[0])
        return bool(abs(totals[1] - totals[0] - predicted) < 1e-11 * size)

    def derivatives(
        self, position: np.ndarray, basis: Any = None, counts: Any = None, *, use_w: bool = True
    ) -> tuple[np.ndarray, Rows]:
        """The curvature times each row of ``basis``, and each row's derivative along it."""
        count, start = self.dim if basis is None else len(basis), 0
        whole: Any = None
        for change in self._changes(position, basis, counts, use_w):
            if len(change[0]) == count:
                return -change[0], change[1]
            if whole is None:
                whole = jax.tree.map(lambda x: np.empty((count, *x.shape[1:])), change)
            for target, part in zip(jax.tree.leaves(whole), jax.tree.leaves(change), strict=True):
                target[start : start + len(part)] = part[: count - start]
            start += len(change[0])
        return -whole[0], whole[1]

    def here(self, position: np.ndarray, counts: Any, *, use_w: bool) -> Rows:
        """Like ``at``, and free just after a derivative with the same arguments."""
        return self._first(position, counts, use_w)[0][1]

    @cached_property
    def _width(self) -> int:
        """How many tangents the wide kernel takes, in equal shares."""
        most = int(np.clip(_WORK_AT_ONCE // self.work, 1, 64))
        return -(-self.dim // -(-self.dim // most))

    @cached_property
    def _zero_tangents(self) -> np.ndarray:
        return np.zeros((self._width if self.is_dense else 1, self.dim))

    @cached_property
    def _narrow(self) -> Compiled:
        return self._compile(self._width if self.is_dense else 1)

    @cached_property
    def _wide(self) -> Compiled:
        narrow = self._narrow
        return narrow if self.is_dense else self._compile(self._width)

    @cached_property
    def _gradient_only(self) -> Compiled:
        arguments = (np.zeros(self.dim), self.counts, np.True_)
        return Compiled(self.program, self.shared, _gradient, arguments)

    def _compile(self, width: int) -> Compiled:
        arguments = (np.zeros(self.dim), np.empty((width, self.dim)), self.counts, np.True_)
        return Compiled(self.program, self.shared, _derivatives, arguments, width)

    def _run(self, kernel: Compiled, position: Any, tangents: Any, counts: Any, use_w: bool) -> Any:
        kernel.inputs = self.inputs
        counts = self.counts if counts is None else counts
        point = (position,) if tangents is None else (position, tangents)
        return jax.tree.map(np.asarray, kernel.run(*point, counts, np.bool_(use_w)))

    def _first(self, position: np.ndarray, counts: Any, use_w: bool) -> Any:
        """The call with the first tangents, kept: a Hessian usually follows at the same place."""
        key = (position.tobytes(), use_w, None if counts is None else counts.tobytes())
        if key != self._last[0]:
            tangents = np.eye(self._width if self.is_dense else 1, self.dim)
            self._last = (None, None)
            self._last = key, self._run(self._narrow, position, tangents, counts, use_w)
        return self._last[1]

    def _changes(self, position: np.ndarray, basis: Any, counts: Any, use_w: bool) -> Iterator[Any]:
        for start in range(0, self.dim if basis is None else len(basis), self._width):
            if basis is None and self.is_dense and not start:
                yield self._first(position, counts, use_w)[1]
                continue
            tangents = np.eye(self._width, self.dim, start)
            if basis is not None:
                tangents = np.resize(basis[start : start + self._width], tangents.shape)
            yield self._run(self._wide, position, tangents, counts, use_w)[1]
