"""A snapshot of the state that a model reads: globals, closures, attributes and containers.

Arrays are copied once. For any other object the snapshot records its references, and rebuilds it
only if it leads to an array or has changed since. So ``link is identity`` still holds in a model.
What a snapshot cannot reach, such as a file, is left to ``model.integrity``.
"""

import copy
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
import pandas as pd

from numpyro_fisher.model.containers import copy_data, is_container, is_dataset
from numpyro_fisher.model.object_graph import (
    References,
    has_exact_copy,
    is_namespace,
    list_code_names,
    read_references,
    rebuild_object,
)

_ATOMIC_TYPES = frozenset({bool, bytes, complex, int, range, str, type(None), CodeType})


class Snapshot:
    """The state reachable from ``root`` at construction. That of a model can be called.

    ``read_names`` are attributes to follow besides those that reachable code names.
    """

    def __init__(self, root: Any, read_names: Iterable[str] = ()) -> None:
        self.read_names = {"__call__", "__getattr__", "__getitem__", "__iter__", *read_names}
        self.__wrapped__ = root  # inspect.signature follows it
        self.check: Callable[[], None] | None = None  # set once a result depends on the model
        plain = root.func if isinstance(root, functools.partial) else root
        self._home_package = str(getattr(plain, "__module__", "")).partition(".")[0]
        self._objects: dict[int, Any] = {}  # by id, as are the next three
        self._references: dict[int, References] = {}
        self._data: dict[int, Any] = {}
        self._parents: dict[int, list[int]] = defaultdict(list)
        self._record_graph(root)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.restore(copy_writable_data)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.restore(lambda value: value), self.read_names), {"check": self.check}

    def list_data(self) -> list[Any]:
        """The snapshot's own copies of arrays, tables and floats."""
        return list(self._data.values())

    def map_data(self, function: Callable[[Any], Any]) -> Snapshot:
        """A snapshot with ``function`` applied to each element of ``list_data``."""
        mapped = object.__new__(Snapshot)
        vars(mapped).update(vars(self), _data={i: function(x) for i, x in self._data.items()})
        return mapped

    def restore(self, convert: Callable[[Any], Any], memo: dict[int, Any] | None = None) -> Any:
        """``root`` as it was, with ``convert`` applied to its data.

        Snapshots that share ``memo`` rebuild an object that both reach only once.
        """
        memo = {} if memo is None else memo
        data = {i: convert(value) for i, value in self._data.items()}
        data = {i: value for i, value in data.items() if value is not self._objects[i]}
        # A host callback reads its state whenever the executable runs, so it must share none.
        has_callback = not self.read_names.isdisjoint(("pure_callback", "io_callback"))
        stale = self._find_ancestors(self._parents if has_callback else data, only_exact=True)
        stale |= self._find_ancestors(filter(self._has_changed, self._references))

        def resolve(value: Any) -> Any:
            key = id(value)
            if key in data or key not in stale or key not in self._references:
                return data.get(key, value)
            if key not in memo:
                memo.setdefault(key, rebuild_object(value, self._references[key], resolve, memo))
            return memo[key]

        return resolve(self.__wrapped__)

    def _record_graph(self, root: Any) -> None:
        """Follow an attribute only if some reachable code names it: objects hold unrelated data."""
        edges: list[tuple[int, Any]] = [(0, root)]
        read_names = self.read_names
        deferred: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        for parent, value in edges:
            if type(value) in _ATOMIC_TYPES:
                continue
            key = id(value)
            self._parents[key].append(parent)
            if key in self._objects:
                continue
            self._objects[key] = value
            if _is_data(value):
                self._data[key] = copy_writable_data(value)
                continue
            if (references := read_references(value, self._home_package)) is None:
                continue
            self._references[key] = references
            if not _is_scalar_sequence(value):
                edges += [(key, item) for item in references.items]
            is_lazy = is_namespace(value, self._home_package)
            for name, member in references.attributes.items():
                is_deferred = is_lazy and name not in read_names
                (deferred[name] if is_deferred else edges).append((key, member))
                if isinstance(member, property):
                    (deferred[name] if is_deferred else edges).append((key, member.fget))
            if type(value) is FunctionType:
                names = list_code_names(value.__code__)
                for name in sorted(names.attributes.union(names.globals) - read_names):
                    read_names.add(name)
                    edges += deferred.pop(name, ())
        for key, references in self._references.items():
            if issubclass(type(self._objects[key]), (type, ModuleType)):
                for name in references.attributes.keys() - read_names:
                    del references.attributes[name]

    def _has_changed(self, key: int) -> bool:
        value, recorded = self._objects[key], self._references[key]
        current = read_references(value, self._home_package)
        if current is None or len(current.items) != len(recorded.items):
            return True
        is_scope = issubclass(type(value), (type, ModuleType))  # of which only a part is recorded
        return not (
            (is_scope or len(current.attributes) == len(recorded.attributes))
            and all(map(operator.is_, current.items, recorded.items, strict=True))
            and all(current.attributes.get(n, self) is x for n, x in recorded.attributes.items())
        )

    def _find_ancestors(self, keys: Iterable[int], *, only_exact: bool = False) -> set[int]:
        """``keys`` and every object that leads to one, or only those that are rebuilt exactly."""
        pending, ancestors = list(keys), {0}
        while pending:
            key = pending.pop()
            if key not in ancestors and (not only_exact or has_exact_copy(self._objects[key])):
                ancestors.add(key)
                pending += self._parents[key]
        return ancestors


def capture_model(model: Callable[..., Any]) -> Snapshot:
    return model if isinstance(model, Snapshot) else Snapshot(model)


def copy_writable_data(value: Any) -> Any:
    """``copy_data``, and also for what that shares: text, complex arrays and nested lists."""
    if type(value) is list:
        return [copy_writable_data(x) if type(x) is list else x for x in value]
    copied = copy_data(value)
    if is_dataset(copied):
        return copied.assign_coords(copy.deepcopy(copied.coords))
    return value.copy() if copied is value and isinstance(value, np.ndarray) else copied


def create_data_view(value: Any) -> Any:
    """A new object for the same memory, through which a model cannot change ``value``.

    JAX remembers the precision at which it first saw a NumPy array, so no trace reuses one.
    """
    if type(value) is float:
        return value
    if type(value) is np.ndarray:
        view = value.view()
        view.flags.writeable = False
        return view
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.copy(deep=False)  # pandas copies on write
    if isinstance(value, jax.Array) and jax.config.jax_enable_x64:
        return value
    return copy_writable_data(value)


def _is_data(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array | float) or is_container(value)


def _is_scalar_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) and set(map(type, value)) <= _ATOMIC_TYPES | {float}
