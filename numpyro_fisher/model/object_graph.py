"""Reading the references that a Python object holds, and rebuilding it with other references."""

import abc
import argparse
import collections
import contextlib
import dis
import enum
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.primitives import Messenger

from numpyro_fisher.model.containers import is_container

_FRAMEWORKS = ("jax", "jaxlib", "numpy", "numpyro", __name__.partition(".")[0])
_COLLECTIONS = (collections.OrderedDict, dict, list, set, collections.deque, tuple, frozenset)
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_WRAPPERS = (Messenger, collections.UserDict, collections.UserList, collections.ChainMap)
_JITTED = type(jax.jit(lambda: None))


class References(NamedTuple):
    items: tuple[Any, ...]  # by position; a dictionary's keys precede its values
    attributes: dict[str, Any]  # for a function, the globals that it reads


class CodeNames(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]  # and string constants, which getattr may receive
    writes_globals: bool


@functools.lru_cache(maxsize=1024)
def list_code_names(code: CodeType) -> CodeNames:
    """The names that ``code`` and its nested functions read."""
    names = collections.defaultdict(set)
    blocks = [code]
    for block in blocks:
        blocks += [x for x in block.co_consts if isinstance(x, CodeType)]
        for instruction in dis.get_instructions(block):
            if isinstance(instruction.argval, str):
                names[instruction.opname].add(instruction.argval)
    return CodeNames(
        tuple(sorted(names["LOAD_GLOBAL"])),
        frozenset(names["LOAD_ATTR"] | names["LOAD_CONST"]),
        bool(names["STORE_GLOBAL"]),
    )


def is_user_module(name: Any, home_package: str) -> bool:
    """Whether a module is in the model's own package, or is not an installed library."""
    package = str(name).partition(".")[0]
    if package in _FRAMEWORKS or package in sys.stdlib_module_names:
        return False
    path = str(getattr(sys.modules.get(name), "__file__", ""))
    return package == home_package or not ("site-packages" in path or "dist-packages" in path)


def is_namespace(value: Any, home_package: str) -> bool:
    """Whether only the user's code reads the attributes of ``value``."""
    is_plain = issubclass(type(value), (type, ModuleType, *_NAMESPACES))
    return is_plain or _is_user_class(type(value), home_package)


def has_exact_copy(value: Any) -> bool:
    """A class is rebuilt as a subclass, and a jitted function without its options."""
    return not issubclass(type(value), (type, _JITTED))


def read_references(value: Any, home_package: str) -> References | None:
    """What ``value`` refers to now, or None if it cannot be rebuilt."""
    kind = type(value)
    if kind is FunctionType:
        return _read_function(value, home_package)
    if kind is CellType:
        return References(() if value == CellType() else (value.cell_contents,), {})
    if kind is MethodType:
        return References((value.__func__, value.__self__), {})
    if kind is functools.partial:
        return References((value.func, value.args, value.keywords), {})
    if kind is _JITTED:
        return References((getattr(value, "__wrapped__", None),), {})
    if kind is ModuleType:
        is_user = is_user_module(value.__name__, home_package)
        return References((), dict(vars(value))) if is_user else None
    if issubclass(kind, type):
        if not _is_user_class(value, home_package):
            return None
        members = collections.ChainMap(*map(dict, map(vars, value.__mro__[:-1])))
        return References((), dict(members))
    return _read_instance(value, home_package)


def _is_user_class(kind: type, home_package: str) -> bool:
    bases = (base for base in kind.__mro__ if base.__module__ not in ("abc", "typing"))
    return (
        type(kind) in (type, abc.ABCMeta)
        and kind is not object
        and all(base is object or is_user_module(base.__module__, home_package) for base in bases)
    )


def _read_function(function: FunctionType, home_package: str) -> References | None:
    scope, cells = function.__globals__, function.__closure__ or ()
    items = (function.__code__, function.__defaults__, function.__kwdefaults__, *cells)
    if not is_user_module(scope.get("__name__"), home_package):
        # A library's decorator, such as jax.vmap, keeps the user's function in a cell.
        return References(items, {}) if hasattr(function, "__wrapped__") and cells else None
    names = list_code_names(function.__code__)
    read = () if names.writes_globals else names.globals
    return References(items, {name: scope[name] for name in read if name in scope})


def _read_instance(value: Any, home_package: str) -> References | None:
    kind = type(value)
    # A copy with a finalizer would release a resource that the original still uses.
    if hasattr(kind, "__del__") or issubclass(kind, enum.Enum):
        return None
    base = _get_builtin_base(kind)
    attributes = {} if kind is base else _read_attributes(value)
    if not (
        base is not object
        or issubclass(kind, _NAMESPACES + _WRAPPERS)
        or is_user_module(kind.__module__, home_package)
        or _holds_library_data(kind, attributes)
    ):
        return None
    try:
        _allocate(kind, ())
    except TypeError:  # an extension type, with state that Python cannot read
        return None
    if issubclass(base, dict):
        return References((kind, *base.keys(value), *base.values(value)), attributes)
    return References((kind,) if base is object else (kind, *base.__iter__(value)), attributes)


def _holds_library_data(kind: type, attributes: Mapping[str, Any]) -> bool:
    """True for a fitted scaler, a spline or a distribution; false for a lock or a logger."""
    return kind.__module__.partition(".")[0] != _FRAMEWORKS[-1] and any(
        isinstance(x, np.ndarray) or is_container(x) for x in attributes.values()
    )


def _get_builtin_base(kind: type) -> Any:
    return next((base for base in _COLLECTIONS if issubclass(kind, base)), object)


def _list_slots(kind: type) -> Iterator[tuple[str, MemberDescriptorType]]:
    for base in kind.__mro__[:-1]:
        for name, member in vars(base).items():
            if type(member) is MemberDescriptorType and not name.startswith("__"):
                yield name, member


def _read_attributes(value: Any) -> dict[str, Any]:
    """Without calling the class's ``__getattr__`` or its properties."""
    attributes = {}
    with contextlib.suppress(AttributeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    for name, slot in _list_slots(type(value)):
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return attributes


def _allocate(kind: type, items: Any) -> Any:
    base = SimpleNamespace if issubclass(kind, SimpleNamespace) else _get_builtin_base(kind)
    return base.__new__(kind, items) if base in (tuple, frozenset) else base.__new__(kind)


def rebuild_object(
    original: Any, references: References, resolve: Callable[[Any], Any], memo: dict[int, Any]
) -> Any:
    """An object like ``original`` that refers to ``resolve(x)`` for each x in ``references``.

    A mutable object enters ``memo`` before it is filled, so that cycles terminate.
    """
    kind, (items, attributes) = type(original), references
    if kind is FunctionType:
        return _rebuild_function(original, references, resolve, memo)
    if kind is CellType:
        cell = memo[id(original)] = CellType()
        for contents in items:
            cell.cell_contents = resolve(contents)
        return cell
    if kind is MethodType:
        return MethodType(*map(resolve, items))
    if kind is functools.partial:
        function, args, keywords = map(resolve, items)
        return functools.partial(function, *args, **keywords)
    if kind is _JITTED:
        return jax.jit(resolve(*items))
    if kind is ModuleType:
        module = memo[id(original)] = ModuleType(original.__name__)
        vars(module).update(vars(original) | {n: resolve(x) for n, x in attributes.items()})
        return module
    if issubclass(kind, type):
        body = {"__slots__": (), "__module__": original.__module__}
        subclass = memo[id(original)] = kind(original.__name__, (original,), body)
        for name, member in attributes.items():
            setattr(subclass, name, resolve(member))
        return subclass
    return _rebuild_instance(original, references, resolve, memo)


def _rebuild_function(
    original: Any, references: References, resolve: Callable[[Any], Any], memo: dict[int, Any]
) -> FunctionType:
    code, defaults, keyword_defaults, *cells = references.items
    scope = dict(original.__globals__) if references.attributes else original.__globals__
    # super() must keep the class that defined the method.
    pairs = zip(code.co_freevars, cells, strict=True)
    closure = tuple(cell if name == "__class__" else resolve(cell) for name, cell in pairs)
    if id(original) in memo:  # a cell refers to this function
        return memo[id(original)]
    function = memo[id(original)] = FunctionType(code, scope, original.__name__, None, closure)
    scope.update({name: resolve(x) for name, x in references.attributes.items()})
    function.__defaults__, function.__kwdefaults__ = resolve(defaults), resolve(keyword_defaults)
    function.__module__, function.__qualname__ = original.__module__, original.__qualname__
    vars(function).update(vars(original))
    return function


def _rebuild_instance(
    original: Any, references: References, resolve: Callable[[Any], Any], memo: dict[int, Any]
) -> Any:
    kind, *items = references.items
    base, slots = _get_builtin_base(kind), dict(_list_slots(kind))
    instance = memo[id(original)] = _allocate(resolve(kind), map(resolve, items))
    for name, value in references.attributes.items():
        if name in slots:
            slots[name].__set__(instance, resolve(value))
        else:
            object.__getattribute__(instance, "__dict__")[name] = resolve(value)
    if issubclass(base, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            base.__setitem__(instance, resolve(key), resolve(value))
    elif base is collections.deque:
        base.__init__(instance, map(resolve, items), original.maxlen)
    elif base in (list, set):
        base.__init__(instance, map(resolve, items))
    return instance
