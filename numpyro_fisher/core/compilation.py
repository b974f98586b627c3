"""Compiling a function of one point into one that the host calls on many.

On a small model, tracing and compiling take most of a fit's time. So each function is
compiled once, at one batch size, and kept for any later function that traces to the same
program. Keying on the program, and not on the Python function, means that a model which
reads a changed global can never be served a stale executable.
"""

import gc
import math
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from typing import Any

import jax
import numpy as np

from numpyro_fisher.core import devices, jaxprs
from numpyro_fisher.core.callbacks import CallbackFailures, guard_callbacks
from numpyro_fisher.core.forward_mode import differentiate_forward, supports_reverse_mode
from numpyro_fisher.core.global_state import GLOBAL_LOCK, trace_exclusively
from numpyro_fisher.core.scans import thin_scans

_CACHE_SIZE = 32
# In numbers computed for each batch. Below these, the remedy costs more than it saves.
_WORK_WORTH_OPTIMISING = 100_000
_WORK_WORTH_THREADS = 1_000_000
_LARGE_DATA = 250_000  # numbers; past it, a fit's evaluations cost more than its compilation
_CACHED_NUMBERS, _MOST_NUMBERS = 2**18, 2**23  # in one array, for a group of points
_THREADS = min(os.cpu_count() or 1, 4)

_executables: OrderedDict[Hashable, Any] = OrderedDict()
_cache_lock = threading.Lock()


def float64() -> AbstractContextManager[Any]:
    """Compute in float64 on this thread, leaving JAX's global setting alone."""
    return jax.enable_x64(True)


def in_float64[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """For work outside a fit, which needs a fit's settings.

    It holds the lock, because threads that share a result also share its programs' inputs.
    """

    @wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with GLOBAL_LOCK, float64(), np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return wrapped


@contextmanager
def collector_paused() -> Iterator[None]:
    """Tracing makes so many objects that it sets off a full collection, a quarter of a fit."""
    was_enabled = gc.isenabled()
    if was_enabled:  # otherwise this could undo another thread's gc.enable(), permanently
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Program:
    """``function(point, shared)``, traced once, with the arrays it closes over lifted out."""

    def __init__(self, function: Callable[[Any, Any], Any], point: Any, shared: Any) -> None:
        # A fresh lambda keeps JAX from reusing a trace made before the model's globals changed.
        closed: Any
        with trace_exclusively():
            trace = jax.make_jaxpr(lambda p, s: function(p, s), return_shape=True)
            closed, self.output = trace(point, shared)
        self.point = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.dtypes.canonicalize_dtype(x.dtype)),
            point,
        )
        # Copies, cast as traced: JAX remembers the precision at which it first saw a NumPy array.
        self.constants = [
            value if isinstance(value, jax.Array) else np.array(value, variable.aval.dtype)
            for variable, value in zip(closed.constvars, closed.consts, strict=True)
        ]
        self.jaxpr = jaxprs.open_and_prune(closed)
        self.callback_failures = CallbackFailures()

    @cached_property
    def may_call_host(self) -> bool:
        return jaxprs.may_call_host(self.jaxpr)

    @cached_property
    def needs_forward_mode(self) -> bool:
        if not jaxprs.has_bare_while_loop(self.jaxpr):
            return False
        start, types = len(self.constants), self.jaxpr.in_avals
        stop = start + len(jax.tree.leaves(self.point))
        return not supports_reverse_mode(self.apply, self.point, types[:start] + types[stop:])

    def guard(self, function: Callable[[Any], Any], example: Any) -> Callable[[Any], Any] | None:
        """``guard_callbacks`` for a function that calls this program."""
        if not self.may_call_host:
            return None
        return guard_callbacks(function, example, self.callback_failures)

    @property
    def data_size(self) -> int:
        """How many numbers it computes with, apart from the point."""
        start, inputs = len(self.constants), self.jaxpr.invars
        shared = {*inputs[:start], *inputs[start + len(jax.tree.leaves(self.point)) :]}
        operands = {id(atom) for equation in self.jaxpr.eqns for atom in equation.invars}
        read: list[Any] = [x.aval for x in shared if id(x) in operands]
        return sum(math.prod(x.shape) for x in read)

    @cached_property
    def points_at_once(self) -> int:
        """How many points to vectorise over, a power of two, so that memory stays bounded.

        On a CPU, arrays that fit the cache are several times faster. They may be as large as the
        data, which is read again for each group of points.
        """
        start = len(self.constants)
        point = self.jaxpr.invars[start : start + len(jax.tree.leaves(self.point))]
        room = min(max(self.data_size, _CACHED_NUMBERS), _MOST_NUMBERS)
        if jax.default_backend() != "cpu":
            room = 8 * _MOST_NUMBERS
        return 2 ** int(math.log2(max(room // jaxprs.widest(self.jaxpr, point), 1)))

    def over(self, function: Callable[[Any], Any], stacked: Any) -> Any:
        """Map a function that calls this program over a first axis."""
        example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), stacked)
        # Under vmap a callback needs a vmap_method, and one point's exception would fail them all.
        if guarded := self.guard(function, example):
            return jax.lax.map(guarded, stacked)
        # A large batched LAPACK call waits on XLA's thread pool from inside it, so that two at
        # once can deadlock a machine with few cores. Unbatched calls never wait.
        if jax.default_backend() == "cpu" and jaxprs.factorises_large_matrices(self.jaxpr):
            return jax.lax.map(function, stacked)
        if len(jax.tree.leaves(stacked)[0]) > self.points_at_once:
            return jax.lax.map(function, stacked, batch_size=self.points_at_once)
        return jax.vmap(function)(stacked)

    def use_constants(self, constants: list[Any]) -> None:
        """Other values, of the same shapes."""
        self.constants = constants
        vars(self).pop("_placed_constants", None)

    def inputs(self, shared: Any) -> list[Any]:
        """Everything but the point, placed on the device."""
        if layout := devices.layout_of(shared):
            return devices.place([*self.constants, *jax.tree.leaves(shared)], layout)
        return [*self._placed_constants, *jax.device_put(jax.tree.leaves(shared))]

    def reads(self, outputs: Any = None) -> dict[Any, tuple[Any, list[bool]]]:
        """What each entry depends on, in the output dictionary or in ``outputs``, its first part.

        That is a flag for each leaf of the point, in the point's form, and for each of ``inputs``.
        """
        points, start = jax.tree.structure(self.point), len(self.constants)
        stop, found, first = start + len(jax.tree.leaves(self.point)), {}, 0
        for name, output in sorted((self.output if outputs is None else outputs).items()):
            last = first + len(jax.tree.leaves(output))
            read, first = jaxprs.inputs_read(self.jaxpr, range(first, last)), last
            found[name] = jax.tree.unflatten(points, read[start:stop]), read[:start] + read[stop:]
        return found

    def points_read(self) -> dict[str, list[str]]:
        """For a program between dictionaries, the entries that each output depends on."""
        return {name: [n for n in read if read[n]] for name, (read, _) in self.reads().items()}

    @cached_property
    def _placed_constants(self) -> list[Any]:
        return jax.device_put(self.constants)

    @cached_property
    def _fast_jaxpr(self) -> Any:
        return thin_scans(self.jaxpr)

    def apply(self, point: Any, inputs: list[Any]) -> Any:
        split = len(self.constants)
        leaves = (*inputs[:split], *jax.tree.leaves(point), *inputs[split:])
        outputs = jax.core.eval_jaxpr(self._fast_jaxpr, (), *leaves)
        return jax.tree.unflatten(jax.tree.structure(self.output), outputs)


class Compiled:
    """``build(function, *arguments)``, compiled, where ``function`` is a program of its point.

    ``build`` and ``settings``, which it gets as keywords, are part of the cache key, so they
    must be module-level functions or plain values. ``copies`` says about how many runs of the
    program one call costs. One that ``runs_long`` is worth XLA's slowest compilation.
    """

    def __init__(
        self,
        program: Program,
        shared: Any,
        build: Callable[..., Any],
        arguments: tuple[Any, ...],
        copies: int = 1,
        *,
        runs_long: bool = False,
        **settings: Hashable,
    ) -> None:
        self._program, self.work = program, jaxprs.work(program.jaxpr) * copies
        self.output = program.output
        self.share(shared)
        self.has_large_data = program.data_size >= _LARGE_DATA
        self._runs_long = runs_long or self.has_large_data
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        self.layout = layout = devices.layout_of(self.inputs)
        if layout:
            shapes = jax.tree.map(lambda x: x.update(sharding=layout.replicated), shapes)
        structures = jax.tree.structure((program.point, program.output, shapes))
        placement = tuple(leaf.sharding for leaf in self.inputs)
        signature = (*jax.tree.leaves(shapes), *settings.items())
        key = (jaxprs.fingerprint(program.jaxpr), structures, placement, build, signature)
        with _cache_lock:
            executable = _executables.get(key)
        # Outside the lock, so that other threads neither wait nor take two locks in another order.
        self._executable = executable or self._compile(partial(build, **settings), shapes)
        with _cache_lock:
            _executables[key] = self._executable
            _executables.move_to_end(key)
            if len(_executables) > _CACHE_SIZE:
                _executables.popitem(last=False)

    def share(self, shared: Any) -> None:
        """Use other values, of the same shapes, for the program's shared argument."""
        self.inputs = self._program.inputs(shared)

    def run(self, *arguments: Any) -> Any:
        """Device outputs, with no bookkeeping: for inner loops."""
        if self.layout:  # callers may have put arrays of their own among the inputs
            self.inputs[:] = devices.place(self.inputs, self.layout)
        return self._executable(self.inputs, *arguments)

    def _compile(self, build: Callable[..., Any], shapes: tuple[Any, ...]) -> Any:
        def whole(inputs: list[Any], *arguments: Any) -> Any:
            return build(Applied(self._program, inputs), *arguments)

        options: Any = {"out_shardings": self.layout.replicated} if self.layout else {}
        lowered = jax.jit(whole, **options).lower(self.inputs, *shapes)
        return lowered.compile({} if self._runs_long else _compiler_options(self.work))


@dataclass(frozen=True)
class Applied:
    """A program with its inputs, as a function of the point alone that ``jax.grad`` accepts."""

    program: Program
    inputs: list[Any]

    def __call__(self, point: Any) -> Any:
        is_forward = self.program.needs_forward_mode
        return (differentiate_forward(self.evaluate) if is_forward else self.evaluate)(point)

    def evaluate(self, point: Any) -> Any:
        """The same value, for a caller that takes no derivative."""
        return self.program.apply(point, self.inputs)

    def over(self, function: Callable[[Any], Any], stacked: Any) -> Any:
        return self.program.over(function, stacked)


def _each_point(function: Applied, points: Any, transform: Any) -> Any:
    return function.over(transform(function) if transform else function.evaluate, points)


class Batched(Compiled):
    """A compiled program, called on any number of points stacked along a first axis.

    ``transform``, a module-level function, wraps the function of one point: to differentiate
    it, for instance. ``point`` is an example of its argument, if that is not the program's.
    """

    def __init__(
        self,
        program: Program,
        shared: Any,
        batch_size: int,
        transform: Callable[[Callable[[Any], Any]], Callable[[Any], Any]] | None = None,
        point: Any = None,
    ) -> None:
        self.batch_size, point = batch_size, program.point if point is None else point
        points = jax.tree.map(lambda x: x.update(shape=(batch_size, *x.shape)), point)
        super().__init__(program, shared, _each_point, (points,), batch_size, transform=transform)

    def __call__(self, points: Any) -> Any:
        """NumPy outputs for all the points."""
        count = len(jax.tree.leaves(points)[0])
        outputs = None
        for rows, batch in self.batches(points):
            if outputs is None:
                outputs = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), batch)
            for whole, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(batch), strict=True):
                whole[rows] = part
        return outputs

    def batches(self, points: Any) -> Iterator[tuple[slice, Any]]:
        """Each batch's rows and NumPy outputs, computed at most a few batches ahead."""
        leaves, structure = jax.tree.flatten(points)
        count = len(leaves[0])

        def run(start: int) -> tuple[slice, Any]:
            size = min(self.batch_size, count - start)
            padded = np.minimum(np.arange(start, start + self.batch_size), count - 1)
            with float64():
                batch = self.run(jax.tree.unflatten(structure, [x[padded] for x in leaves]))
            return slice(start, start + size), jax.tree.map(lambda x: np.asarray(x)[:size], batch)

        starts = range(0, count, self.batch_size)
        # On large arrays XLA already uses every core, and further threads only slow it.
        # Devices must also meet their calls in one order, and a callback may not be thread-safe.
        if (
            self.work < _WORK_WORTH_THREADS
            or self.has_large_data
            or self.layout
            or self._program.may_call_host
            or len(starts) == 1
        ):
            yield from map(run, starts)
            return
        with ThreadPoolExecutor(_THREADS) as pool:
            pending: deque[Future[tuple[slice, Any]]] = deque()
            for start in starts:
                pending.append(pool.submit(run, start))
                if len(pending) > _THREADS:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)


def _compiler_options(work: int) -> dict[str, Any]:
    """Trade run time for compile time. Never decided by a clock, so draws are repeatable."""
    if jax.default_backend() != "cpu":
        return {}
    return {
        "xla_backend_optimization_level": 0 if work < _WORK_WORTH_OPTIMISING else 2,
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_parallel_codegen_split_count": _THREADS,
        "xla_cpu_experimental_ynn_fusion_type": "",  # slower than XLA's own loops in float64
        "xla_disable_hlo_passes": "tree_reduction_rewriter",  # which doubles the kernels of a sum
    }
