"""Splitting rows over the devices that a user's sharded arguments lie on.

JAX's partitioner does the rest: given inputs that are split, it splits the computation. Every
output is replicated, so that the host code of each process sees the same numbers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Layout(NamedTuple):
    mesh: Mesh
    splits: dict[int, Any]  # for each length of an axis that is split, the mesh's axes that do it

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """Split along the first axis that is as long as the rows."""
        for axis, length in enumerate(shape):
            if length in self.splits:
                return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, self.splits[length]))
        return self.replicated


_gathered_from: ContextVar[Layout | None] = ContextVar("layout", default=None)


def is_split(value: Any) -> bool:
    is_array = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_array and isinstance(value.sharding, NamedSharding) and not value.is_fully_replicated


def layout_of(tree: Any) -> Layout | None:
    """That of any split arrays here, or else of those that ``gathered`` took apart."""
    arrays = list(filter(is_split, jax.tree.leaves(tree)))
    if not arrays:
        return _gathered_from.get()
    mesh = arrays[0].sharding.mesh
    pairs = (pair for x in arrays for pair in zip(x.shape, x.sharding.spec, strict=False))
    # A new mesh has automatic axes, under which a model need not say how its arrays are split.
    return Layout(Mesh(mesh.devices, mesh.axis_names), {n: axes for n, axes in pairs if axes})


def place(tree: Any, layout: Layout | None = None) -> Any:
    """The arrays on the device, or split and replicated over a layout's devices."""
    layout = layout or layout_of(tree)
    if layout is None:
        return jax.device_put(tree)

    def spread(value: Any) -> jax.Array:
        sharding = layout.sharding(np.shape(value))
        if isinstance(value, jax.Array) and value.sharding.device_set == sharding.device_set:
            return value if value.sharding == sharding else jax.device_put(value, sharding)
        whole = np.asarray(value)
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    return jax.tree.map(spread, tree)


def to_host(value: Any) -> np.ndarray:
    """A whole array. If other processes hold part of it, they must all ask for it too."""
    if is_split(value) and not value.is_fully_addressable:
        value = jax.device_put(value, NamedSharding(value.sharding.mesh, PartitionSpec()))
    return np.asarray(value)


@contextmanager
def gathered(leaves: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """For a method that reads its data on the host: whole copies, which ``place`` splits again."""
    token = _gathered_from.set(layout_of([leaf for leaf in leaves if is_split(leaf)]))
    try:
        yield tuple(to_host(leaf) if is_split(leaf) else leaf for leaf in leaves)
    finally:
        _gathered_from.reset(token)
