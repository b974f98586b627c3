"""Handing a model its arguments in a form that it can be traced with.

No one form suits every model. Arrays passed as traced inputs let a compiled model serve new
data, but ``np.unique(y)`` needs real values; ``frame["x"].to_numpy()`` needs the DataFrame,
but ``slope * series`` needs an array. So the forms are tried in turn, the user's own first.
"""

import contextlib
import inspect
import itertools
import threading
from annotationlib import Format
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger
from pandas.api.extensions import ExtensionArray

from numpyro_fisher.core import devices
from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.core.global_state import hold_global_lock, schedule_check
from numpyro_fisher.core.options import check_not_transformed
from numpyro_fisher.model import gaps, labels
from numpyro_fisher.model.attribution import (
    call_model,
    create_complex_error,
    create_empty_data_error,
    explain_model_error,
    find_model_error,
)
from numpyro_fisher.model.captured import (
    Snapshot,
    capture_model,
    copy_writable_data,
    create_data_view,
)
from numpyro_fisher.model.containers import (
    Columns,
    convert_nullable_columns,
    convert_to_array,
    is_array_list,
    is_complex,
    is_container,
    is_dataset,
    is_number_list,
    is_numeric,
    is_xarray,
    map_arrays,
    widen_dtype,
)
from numpyro_fisher.model.parameters import ParameterValues
from numpyro_fisher.model.replay import innermost, is_jacobian, is_scan

Data = tuple[Any, ...]  # NumPy arrays, and JAX arrays that are split over devices

_DTYPE_FAULTS = ("integer", "equal types")  # words of JAX's errors


@dataclass(frozen=True)
class BoundModel:
    """A model with its own float64 copy of its arguments; ``data`` is the traced part."""

    model: Snapshot
    structure: Any
    leaves: tuple[Any, ...]
    traced: tuple[int, ...]
    evaluates_eagerly: bool  # jax.numpy on known values gives known values
    witness: _Witness
    params: dict[str, Any] = field(default_factory=dict)  # fitted values of param sites
    has_gaps: bool = False  # whether its data may have any
    mends_dtypes: bool = False  # discrete data becomes integers, and a scan's carry 64 bits wide
    tables: dict[str, Any] = field(default_factory=dict)  # each argument's labels, if it has any
    allow_empty: bool = True  # whether every observed site may have zero rows
    objects: Snapshot | None = None  # of the leaves that are not data, in a dictionary by index
    writes_data: bool = False  # the model changes an array in place, so each run gets a copy

    @property
    def data(self) -> Data:
        leaves = (self.leaves[i] for i in self.traced)
        return tuple(x if devices.is_split(x) else np.asarray(x) for x in leaves)

    def with_data(self, data: Sequence[np.ndarray]) -> BoundModel:
        given = dict(zip(self.traced, data, strict=True))
        return replace(self, leaves=tuple(given.get(i, x) for i, x in enumerate(self.leaves)))

    def with_arrays(self, change: Callable[[np.ndarray], np.ndarray]) -> BoundModel:
        """With each numeric array or column changed, among the arguments and in closures too."""
        changed = partial(map_arrays, function=change)
        leaves = tuple(map(changed, self.leaves))
        model, objects = (
            self.model.map_data(changed),
            self.objects and self.objects.map_data(changed),
        )
        return replace(self, leaves=leaves, model=model, objects=objects)

    @hold_global_lock
    def run(self, data: tuple[Any, ...]) -> None:
        given = dict(zip(self.traced, data, strict=True))
        if self.model.check:
            schedule_check(self.model.check)
        convert = copy_writable_data if self.writes_data else create_data_view
        memo: dict[int, Any] = {}
        given = (self.objects.restore(convert, memo) if self.objects else {}) | given
        leaves = [given[i] if i in given else convert(leaf) for i, leaf in enumerate(self.leaves)]
        args, kwargs = self.structure.unflatten(leaves)
        run_model = partial(call_model, self.model.restore(convert, memo), *args, **kwargs)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.witness)
            if self.evaluates_eagerly:
                stack.enter_context(jax.ensure_compile_time_eval())
            stack.enter_context(ParameterValues(self.params, run_model))
            if self.mends_dtypes:
                stack.enter_context(_WideCarries())
            if self.has_gaps or self.mends_dtypes:
                stack.enter_context(handlers.substitute(substitute_fn=gaps.as_integers))
            run_model()
        if self.witness.has_foreign_site:
            raise ModelError(
                "Another thread ran a NumPyro model while this one was traced, and NumPyro's "
                "handler stack is global. Run NumPyro's own MCMC, SVI and Predictive in another "
                "process, or before or after this call."
            )
        is_empty = self.witness.is_empty
        if not self.allow_empty and is_empty and all(is_empty.values()):
            raise create_empty_data_error(list(is_empty))

    def labelled_alike(self, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """New arguments, with their columns and categories in the order that these had."""
        pairs = zip(_positional_names(self.model, len(args)), args, strict=True)
        return (
            tuple(labels.like(x, self.tables.get(name)) for name, x in pairs),
            {name: labels.like(x, self.tables.get(name)) for name, x in kwargs.items()},
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """The numeric arguments, and the columns and entries of tables, by parameter name."""
        args, kwargs = self.structure.unflatten(self.leaves)
        return {
            name: devices.to_host(array)
            for name, value in _by_name(self.model, args, kwargs).items()
            if is_numeric(array := convert_to_array(value))
            or (isinstance(array, np.ndarray) and is_complex(array))
        }

    def codes(self) -> dict[str, np.ndarray]:
        """The arguments that are integers, and the codes of any categories."""
        named = _by_name(self.model, *self.structure.unflatten(self.leaves))
        found = {}
        for name, value in named.items():
            is_category = isinstance(getattr(value, "dtype", None), pd.CategoricalDtype)
            array = pd.Categorical(value).codes if is_category else convert_to_array(value)
            if is_numeric(array) and array.dtype.kind == "i" and array.size:
                found[name] = devices.to_host(array)
        return found


def bind_as_given(model: Callable[..., Any], args: Any, kwargs: Any) -> BoundModel:
    """For a model that NumPyro is already tracing, whose arguments are known to work."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    return BoundModel(
        capture_model(model), structure, tuple(leaves), (), False, _Witness(), writes_data=True
    )


@contextlib.contextmanager
def gathered(args: Any, kwargs: Any) -> Iterator[Any]:
    """The arguments whole on the host. Meanwhile, compiled programs split rows as they were."""
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_number_list)
    with devices.gathered(tuple(leaves)) as whole:
        yield jax.tree.unflatten(structure, whole)


def first_that_works[Result](
    job: Callable[[BoundModel], Result],
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    allow_empty: bool = False,
) -> Result:
    """Run ``job`` on each form of the arguments until one raises nothing.

    If all fail, the model's exception becomes a ``ModelError``, and ours propagates as it is.
    """
    check_not_transformed()
    failures: list[tuple[BoundModel, Exception]] = []
    given = dict(zip(_positional_names(model, len(args)), args, strict=True)) | kwargs
    labels.refuse_misaligned(given)
    tables = {name: labels.without_rows(value) for name, value in given.items()}
    for form in _forms(model, args, kwargs, given):
        bound = replace(form, tables=tables, allow_empty=allow_empty)
        try:
            while True:
                try:
                    return job(bound)
                except (TypeError, IndexError, ValueError) as error:
                    if (adapted := _adapt_to_error(bound, error)) is None:
                        raise
                    bound = adapted
        except ModelError:
            raise
        except Exception as error:
            failures.append((bound, error))
    raise _select_error(failures, _by_name(model, args, kwargs))


def _adapt_to_error(bound: BoundModel, error: Exception) -> BoundModel | None:
    """The same form with a setting that may prevent ``error``, if one is left to try."""
    if not bound.writes_data and "read-only" in str(error):
        return replace(bound, writes_data=True)
    is_dtype_error = isinstance(error, TypeError | IndexError) and any(
        sign in str(error) for sign in _DTYPE_FAULTS
    )
    return replace(bound, mends_dtypes=True) if is_dtype_error and not bound.mends_dtypes else None


@hold_global_lock
def _select_error(
    failures: list[tuple[BoundModel, Exception]], arguments: dict[str, Any]
) -> Exception:
    """The error of the form that reached the most sites; among those, ours or else the last."""
    candidates = []
    for index, (bound, error) in enumerate(failures):
        site_names = list(bound.witness.names)
        model_error = find_model_error(error, bound.run, bound.data)
        if model_error is None:
            candidates.append(((len(site_names), True, index), error, site_names))
        # An attribute of a container is missing because of a conversion, and is not the cause.
        elif index == 0 or not isinstance(model_error, AttributeError):
            candidates.append(((len(site_names), False, index), model_error, bound.witness.names))
    (_, is_internal, _), cause, site_names = max(candidates, key=lambda candidate: candidate[0])
    if is_internal or isinstance(cause, ModelError):
        return cause
    explained = ModelError(explain_model_error(site_names, cause, arguments))
    explained.__cause__ = cause
    return explained


def _forms(
    model: Callable[..., Any], args: Any, kwargs: Any, named: dict[str, Any]
) -> Iterator[BoundModel]:
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_array_list)
    snapshot, own = capture_model(model), tuple(map(copy_writable_data, leaves))
    uncopied = {i: x for i, x in enumerate(own) if x is leaves[i] and not _is_plain(x)}
    objects = Snapshot(uncopied, snapshot.read_names)
    split = tuple(i for i, leaf in enumerate(own) if devices.is_split(leaf))  # never closed over

    def generate_variants() -> Iterator[tuple[Snapshot, tuple[Any, ...]]]:
        for variant in _convert_leaves(own):
            yield snapshot, variant
        captured = tuple(filter(is_container, snapshot.list_data()))
        if not captured:
            return
        labels.refuse_misaligned(named | labels.name_captured(captured))
        for variant in _convert_leaves(own + captured):
            pairs = zip(captured, variant[len(own) :], strict=True)
            if converted := {id(old): new for old, new in pairs if new is not old}:
                yield snapshot.map_data(partial(_get_converted, converted)), variant[: len(own)]

    for function, variant in generate_variants():
        traced = tuple(i for i, x in enumerate(variant) if is_numeric(x) or isinstance(x, float))
        for chosen in dict.fromkeys([traced, split]):
            yield BoundModel(
                function, structure, variant, chosen, False, _Witness(), objects=objects
            )
    for function, variant in generate_variants():
        yield BoundModel(function, structure, variant, split, True, _Witness(), objects=objects)


def _is_plain(leaf: Any) -> bool:
    """Whether ``leaf`` is immutable data, which a form may convert or trace."""
    return isinstance(leaf, int | float | np.generic | jax.Array) or is_container(leaf)


def _get_converted(converted: dict[int, Any], value: Any) -> Any:
    return converted.get(id(value), value)


def _convert_leaves(leaves: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """``leaves``, and then each distinct result of converting more types of container."""
    yield leaves
    variant = tuple(map(convert_nullable_columns, leaves))
    if any(new is not old for new, old in zip(variant, leaves, strict=True)):
        yield variant

    def convert(leaf: Any, level: int, as_columns: bool) -> Any:
        if _get_conversion_level(leaf) > level:
            return leaf
        is_table = is_dataset(leaf) or (as_columns and isinstance(leaf, pd.DataFrame))
        return Columns(leaf) if is_table else convert_to_array(leaf)

    tried_types = {tuple(map(type, leaves))}
    for level, as_columns in itertools.product(range(3), (False, True)):
        variant = tuple(convert(leaf, level, as_columns) for leaf in leaves)
        if (types := tuple(map(type, variant))) not in tried_types:
            tried_types.add(types)
            yield variant


def _get_conversion_level(leaf: Any) -> int:
    """Higher for a container whose attributes, such as ``codes``, a model is likelier to read."""
    if isinstance(leaf, pd.Categorical):
        return 2
    return int(isinstance(leaf, ExtensionArray) or is_xarray(leaf))


class _Witness(Messenger):
    """Notes the sites that a run reaches, so that an error can say where it stopped."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.is_empty: dict[str, bool] = {}  # for each observed site and factor
        self.has_foreign_site = False  # whether another thread's site passed during this run

    def __enter__(self) -> None:
        self._thread_id, self.has_foreign_site = threading.get_ident(), False
        super().__enter__()

    def process_message(self, msg: dict[str, Any]) -> None:
        self.has_foreign_site |= threading.get_ident() != self._thread_id
        if msg["type"] != "sample" or is_jacobian(msg["name"]):
            return
        if msg["name"] not in self.names:
            self.names.append(msg["name"])
        if msg["is_observed"]:
            value = msg["value"]
            value = convert_to_array(value) if isinstance(value, list) else value
            is_factor = isinstance(innermost(msg["fn"]), dist.Unit)
            self.is_empty[msg["name"]] = not is_factor and 0 in getattr(value, "shape", ())

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or not isinstance(fn := msg["fn"], dist.Distribution):
            return
        if not any(map(is_complex, jax.tree.leaves((msg["value"], fn)))):
            return
        # A user's own distribution may give complex values a real density.
        is_builtin = type(innermost(fn)).__module__.startswith("numpyro.")
        if (is_builtin and is_complex(msg["value"])) or is_complex(fn.log_prob(msg["value"])):
            raise create_complex_error(msg["name"])


class _WideCarries(Messenger):
    """A carry that starts as int32 or float32 must hold what a 64-bit step returns."""

    def process_message(self, msg: dict[str, Any]) -> None:
        def widened(x: Any) -> Any:
            return x.astype(widen_dtype(x.dtype)) if is_numeric(x) else x

        if is_scan(msg):
            body, init, *rest = msg["args"]
            msg["args"] = (body, jax.tree.map(widened, init), *rest)


def _positional_names(model: Callable[..., Any], count: int) -> list[str]:
    try:
        # Evaluating a deferred annotation fails if its names are imported only for type checking.
        parameters = inspect.signature(model, annotation_format=Format.STRING).parameters.values()
    except ValueError:
        parameters = {}.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"argument_{i}" for i in range(len(names), count)]


def _by_name(model: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    names, found = _positional_names(model, len(args)), {}
    for name, value in [*zip(names, args, strict=False), *kwargs.items()]:
        if isinstance(value, dict | pd.DataFrame) or is_dataset(value):
            found.update({f"{name}.{key}": entry for key, entry in value.items()})
        else:
            found[name] = value
    return found
