"""Rejecting an index that JAX would clamp, wrap or drop without an error.

The known indices are computed with NumPy. Only if one is out of range is anything compiled: the
model then runs with and without a perturbation of what that index reads. An index that is masked,
or that the model guards in any way, leaves the density unchanged and is valid.
"""

import linecache
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to, constraints

from numpyro_fisher.core import dataflow
from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.lookups import Lookup, find_lookups, is_drop_intended, perturb_lookups
from numpyro_fisher.model import replay
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.replay import Message
from numpyro_fisher.model.sites import is_data

_MISSING_INTEGER = -(2**30)  # as gaps.as_integers codes it
_PHASES = np.array([0.3, 1.9])  # of the points at which the model is evaluated


def validate_indices(
    bound: BoundModel,
    fitted: BoundModel | None = None,
    density: tuple[Program, Any] | None = None,
) -> None:
    """Raise ``ModelError`` if an out-of-range index affects a site.

    ``fitted`` marks ``bound`` as arguments for prediction. ``density``, a program of the model
    with its shared argument, saves a trace if all its indices are in range.
    """
    if density and not _select_invalid(_list_lookups(*density), bound, None):
        return
    program = _trace_sites(bound)
    parity_input = program.jaxpr.invars[len(program.constants) + 1]
    has_discrete = any(
        x is parity_input for equation in program.jaxpr.eqns for x in equation.invars
    )
    for parity in range(1 + has_discrete):
        shared = (np.array(parity), bound.data)
        lookups = _list_lookups(program, shared)
        invalid = _select_invalid(lookups, bound, fitted)
        if not invalid:
            continue
        if _affects_sites(program, shared, lookups, invalid):
            # One at a time, so that the message names an index that matters.
            causes = (x for x in invalid[:-1] if _affects_sites(program, shared, lookups, [x]))
            raise _create_index_error(next(causes, invalid[-1]), bound)
        # Rows that are masked for their missing outcome are the ones to be predicted, unless the
        # fit shows that the model pads its indices.
        has_nan = any(np.isnan(x).any() for x in bound.arrays().values())
        if fitted and has_nan and not _select_invalid(_list_site_lookups(fitted), fitted, None):
            filled = bound.with_arrays(lambda x: np.where(np.isnan(x), np.ones_like(x), x))
            if not any(np.isnan(x).any() for x in filled.arrays().values()):
                validate_indices(filled, fitted)


def _list_site_lookups(bound: BoundModel) -> list[Lookup]:
    return _list_lookups(_trace_sites(bound), (np.array(0), bound.data))


def _list_lookups(program: Program, shared: Any) -> list[Lookup]:
    unknown = [None] * len(jax.tree.leaves(program.point))
    return find_lookups(program.jaxpr, [*program.constants, *unknown, *jax.tree.leaves(shared)])


def _trace_sites(bound: BoundModel) -> Program:
    """Each site's log density and mask, and each deterministic value, at generic latents.

    Discrete latents alternate between their extremes, and are known, so that they are checked too.
    """

    def evaluate_sites(phase: jax.Array, shared: Any) -> dict[str, Any]:
        parity, data = shared

        def choose_value(site: Message, step: Any) -> Any:
            value, fn = site["value"], site["fn"]
            if site["is_observed"]:
                if not (is_data(site) and bound.has_gaps):
                    return None
                # A NaN term would hide the perturbation, and a missing value is imputed.
                is_missing = (
                    jnp.isnan(value) if value.dtype.kind == "f" else value <= _MISSING_INTEGER
                )
                filled = jnp.where(is_missing, replay.any_value(site), value)
                return filled.astype(value.dtype)
            if fn.support is None or constraints.is_dependent(fn.support):
                return None  # a distribution that is only simulated
            shape = site["kwargs"]["sample_shape"] + fn.shape()
            if fn.support.is_discrete:
                if not (values := replay.finite_values(fn)):
                    return replay.any_value(site)
                is_odd = (jnp.arange(np.prod(shape, dtype=int)).reshape(shape) + parity) % 2
                return values[0] + is_odd * (values[-1] - values[0])
            try:
                transform = biject_to(fn.support)
            except NotImplementedError:
                return replay.any_value(site)
            shape = transform.inverse_shape(shape)
            return transform(jnp.sin(phase + jnp.arange(np.prod(shape, dtype=int))).reshape(shape))

        def run_model() -> None:
            with handlers.seed(rng_seed=0):
                bound.run(data)

        outputs: dict[str, Any] = {"terms": {}, "masks": {}, "values": {}}
        for name, site in replay.trace(run_model, choose_value).items():
            if site["type"] == "deterministic" and isinstance(site["value"], jax.Array):
                outputs["values"][name] = site["value"]
            elif site["type"] == "sample":
                outputs["terms"][name] = _compute_terms(site)
                if (mask := replay.term_mask(site["fn"])) is not True:
                    outputs["masks"][name] = jnp.broadcast_to(mask, site["fn"].batch_shape)
        return outputs

    return Program(evaluate_sites, _PHASES[0], (np.array(0), bound.data))


def _compute_terms(site: Message) -> Any:
    fn = site["fn"]
    try:
        jnp.broadcast_shapes(fn.shape(), jnp.shape(site["value"]))
    except ValueError:  # a prediction was passed the fitted data beside new predictors
        site = site | {"value": replay.any_value(site)}
    try:
        return replay.log_terms(site)
    except NotImplementedError:  # a distribution that is only simulated
        return jax.tree.leaves(fn)


def _select_invalid(
    lookups: list[Lookup], bound: BoundModel, fitted: BoundModel | None
) -> list[Lookup]:
    invalid = [x for x in lookups if _is_out_of_range(x) and not is_drop_intended(x)]
    negative = [x for x in lookups if x.is_wrapping and (x.indices < 0).any()]
    # Whether each line of the model had a negative index in the fit.
    was_negative: dict[tuple[str, int], bool] = {}
    if fitted and negative:
        for lookup in _list_site_lookups(fitted):
            line = dataflow.find_source_line(lookup.caller)
            was_negative[line] = was_negative.get(line, False) or bool((lookup.indices < 0).any())
    for lookup in negative:
        line = dataflow.find_source_line(lookup.caller)
        if not was_negative.get(line, True) or _is_aliased(lookup, bound):
            invalid.append(lookup)
    return invalid


def _is_out_of_range(lookup: Lookup) -> bool:
    indices = lookup.indices
    if lookup.is_wrapping:
        return False
    # segment_sum documents -1 as "in no segment". With the last one empty, it is off by one.
    lowest = -1 if lookup.is_scatter and (indices == lookup.max_index).any() else 0
    return bool(((indices < lowest) | (indices > lookup.max_index)).any())


def _is_aliased(lookup: Lookup, bound: BoundModel) -> bool:
    """Whether group codes reach one entry from both ends, as a missing-value code does.

    A lag around a ring does not, and a table of neighbours on a ring is not a vector of codes.
    """
    indices = lookup.indices.astype(np.int64)
    if not np.isin(indices[indices < 0] + lookup.length, indices[indices >= 0]).any():
        return False
    is_vector = indices.squeeze().ndim == 1
    return indices.size > lookup.length and (is_vector or bool(_find_arguments(lookup, bound)))


def _affects_sites(
    program: Program, shared: Any, lookups: list[Lookup], invalid: list[Lookup]
) -> bool:
    callers = {id(x.caller) for x in invalid if x.is_wrapping}
    readers = [x for x in lookups if id(x.caller) in callers and not x.is_wrapping]
    variants = (program.jaxpr, perturb_lookups(program.jaxpr, [*invalid, *readers]))

    def evaluate_variants(phase: jax.Array, shared: Any) -> list[Any]:
        inputs = (*program.constants, phase, *jax.tree.leaves(shared))
        structure = jax.tree.structure(program.output)
        return [
            jax.tree.unflatten(structure, jax.core.eval_jaxpr(x, (), *inputs)) for x in variants
        ]

    compiled = Batched(Program(evaluate_variants, _PHASES[0], shared), shared, len(_PHASES))
    original, perturbed = compiled(_PHASES)

    def find_changes(group: str) -> Iterable[np.ndarray]:
        pairs = zip(*map(jax.tree.leaves, (original[group], perturbed[group])), strict=True)
        return (~np.isclose(x, y, rtol=1e-10, atol=1e-12, equal_nan=True) for x, y in pairs)

    def is_masked(is_changed: np.ndarray) -> bool:
        masks = (x for x in original["masks"].values() if x.shape == is_changed.shape[: x.ndim])
        return not is_changed.any() or any(not is_changed[mask].any() for mask in masks)

    return any(x.any() for x in find_changes("terms")) or not all(
        map(is_masked, find_changes("values"))
    )


def _find_arguments(lookup: Lookup, bound: BoundModel) -> list[str]:
    """The integer arguments that equal the indices."""
    indices = lookup.indices.ravel() % lookup.length
    codes = bound.codes().items()
    return [name for name, x in codes if np.array_equal(x.ravel() % lookup.length, indices)]


def _create_index_error(lookup: Lookup, bound: BoundModel) -> ModelError:
    indices, length = lookup.indices.astype(np.int64), lookup.length
    names = quoted(_find_arguments(lookup, bound))
    statement = linecache.getline(*dataflow.find_source_line(lookup.caller)).strip()
    location = f" The index is used in `{statement}`." if statement else ""
    if lookup.is_wrapping:
        index = indices[indices < 0].max()
        return ModelError(
            f"{names or 'An index'} holds {index}, which would be read as entry {length + index} "
            f"of {length}; -1 is pandas' code for a missing or unknown category. Drop or mask "
            "those rows, or give them a category of their own. If that entry is meant, write "
            f"{length + index}.{location}"
        )
    index = indices.max() if indices.max() > lookup.max_index else indices.min()
    if index < 0 and not lookup.is_scatter:
        index -= length  # JAX has added it
    effect = "drop that update" if lookup.is_scatter else "use another entry"
    return ModelError(
        f"The model uses index {index} on axis {lookup.axis} of an array with {length} entries "
        f"there, for which JAX would silently {effect}. Count {names or 'that index'} from 0, as "
        "pandas.factorize does, mask any padding, and give any new group a site of its "
        f"own.{location}"
    )
