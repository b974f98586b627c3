"""Observed data laid out in rows, with its weights and its declared support."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.model import replay
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.gaps import decoded
from numpyro_fisher.model.replay import Message, Trace
from numpyro_fisher.model.row_options import get_row_shape
from numpyro_fisher.model.sites import Site
from numpyro_fisher.model.unnormalized import Unnormalized

ENTRYWISE = ("line", "circle", "count", "category")  # families whose entries vary freely
_MOST_CATEGORIES = 64
_CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)


class Subject(NamedTuple):
    """A model, with the way that a point gives its unknowns their values."""

    model: Model
    chooser: Callable[[Any], Callable[[Message, Any], Any]]
    examples: Any  # a few points, stacked
    latents: tuple[str, ...] = ()  # the unknowns that a score averages over

    @property
    def example(self) -> Any:
        return jax.tree.map(lambda x: x[0], self.examples)

    def trace(self, point: Any, data: Any) -> Trace:
        return self.model.trace(self.chooser(point), data)


@dataclass(frozen=True, eq=False)
class Field:
    """One observed site, or several that each hold one event, as rows.

    Arrays are shaped (rows, factors, entries). The factors of a row have a term each in the
    log density, and the entries of a factor make up one event.
    """

    sites: tuple[Site, ...]
    event_shape: tuple[int, ...]
    family: str
    support: Any  # as declared, for a family that is not known by name
    values: np.ndarray  # with a counted value in place of each masked one
    weights: np.ndarray  # (rows, factors); the site's scale, or 0 under a mask
    lower: np.ndarray  # with one row, if all rows share it
    upper: np.ndarray
    missing: np.ndarray | None = None  # marks the gaps, if any; they hold stand-ins
    has_custom_density: bool = False  # its distribution is a subclass that the user wrote

    @property
    def name(self) -> str:
        return self.sites[0].name

    @property
    def gaps(self) -> np.ndarray:
        return np.zeros(self.values.shape, bool) if self.missing is None else self.missing

    @property
    def seen(self) -> np.ndarray:
        """The weight of each entry that is data."""
        return self.weights[..., None] * (1 if self.missing is None else ~self.missing)

    @property
    def aliases(self) -> tuple[str, ...]:
        """The sites through which the model reads these values."""
        if self.missing is None or not self.name.endswith(replay.OBSERVED):
            return (self.name,)
        return self.name, self.name.removesuffix(replay.OBSERVED) + replay.UNOBSERVED

    @property
    def is_discrete(self) -> bool:
        return self.family in ("count", "category", "multinomial")

    @property
    def is_one_event(self) -> bool:
        """Whether the rows are the entries of a single event, and so depend on each other."""
        return len(self.sites) == 1 and _is_spread(self.sites[0], self.event_shape, self.family)

    @property
    def batch_ndim(self) -> int:
        return len(self.sites[0].shape) - len(self.event_shape)

    @property
    def row_axis(self) -> int | None:
        return _axis(self.sites[0], self.event_shape)

    def to_site(self, rows: Any) -> jax.Array:
        """The value of the first site, from an array like ``values``."""
        site = self.sites[0]
        axis = _axis(site, self.event_shape) or 0
        moved = (*site.shape[axis : axis + 1], *site.shape[:axis], *site.shape[axis + 1 :])
        value = jnp.reshape(rows, moved)
        return self.cast(jnp.moveaxis(value, 0, axis) if axis else value)

    def to_rows(self, by_site: Any, xp: Any = np) -> Any:
        """An array like ``values``, from the value of each site along a first axis."""
        axis = _axis(self.sites[0], self.event_shape) or 0
        return (xp.moveaxis(by_site, axis + 1, 1) if axis else by_site).reshape(self.values.shape)

    def cast(self, value: Any) -> jax.Array:
        is_whole = self.is_discrete and self.sites[0].dtype.kind != "f"
        return jnp.asarray(value, int if is_whole else float)

    def log_terms(self, sites: Trace, rows: Any) -> jax.Array:
        """The unmasked, unscaled log density of each factor, with the values ``rows``."""
        bases = [replay.innermost(sites[site.name]["fn"]) for site in self.sites]
        bases = [_off_the_edge(base) for base in bases] if self.is_discrete else bases
        if len(bases) > 1:
            events = self.cast(jnp.reshape(rows, (-1, *self.event_shape)))
            terms = [base.log_prob(event) for base, event in zip(bases, events, strict=True)]
            return jnp.stack(terms).reshape(-1, 1)
        site, value = self.sites[0], self.to_site(rows)
        terms = bases[0].log_prob(value)
        if jnp.shape(terms) != value.shape[: value.ndim - len(self.event_shape)]:
            raise ModelError(
                f"The log_prob of site {site.name!r} has shape {jnp.shape(terms)} for data of "
                f"shape {site.shape}. Give it an event_shape, and one term for each event."
            )
        axis = _axis(site, self.event_shape)
        if axis is None:
            return terms.reshape(1, 1)
        return jnp.moveaxis(terms, axis, 0).reshape(self.weights.shape)

    def row_form(self, sites: Trace) -> tuple[Callable[..., jax.Array], Any] | None:
        """``log_terms`` as a function of one row and of that row's parameters, if it can be.

        What all rows share is then computed once, and a few rows can be read without the rest.
        """
        site, base = self.sites[0], replay.innermost(sites[self.name]["fn"])
        batch = site.shape[: len(site.shape) - len(self.event_shape)]
        if site.in_scan or _axis(site, self.event_shape) != 0:
            return None
        own: dict[int, Any] = {}
        if isinstance(base, Unnormalized):
            for i, depth in enumerate(base.batch_depths(batch)):
                if depth == len(batch):
                    own[i] = jnp.broadcast_to(base.params[i], (batch[0], *base.params[i].shape[1:]))
        elif len(base.batch_shape) == len(batch) or not base.__module__.startswith("numpyro."):
            return None

        def log_terms(row: Any, params: dict[int, Any]) -> jax.Array:
            fn = base
            if isinstance(fn, Unnormalized):
                fn = fn.with_params(tuple(params.get(i, x) for i, x in enumerate(fn.params)))
            return fn.log_prob(self.cast(row.reshape(site.shape[1:]))).reshape(-1)

        return log_terms, own


def _off_the_edge(base: dist.Distribution) -> dist.Distribution:
    """A latent switch can make a rate or a probability exactly zero, where gradients are NaN."""
    base = copy.copy(base)
    for name in {"rate", "probs"} & vars(base).keys():
        value = jnp.where(getattr(base, name) == 0, 1e-60, getattr(base, name))
        setattr(base, name, jnp.where(value == 1, 1 - 1e-16, value) if name == "probs" else value)
    return base


def row_axis(site: Site) -> int | None:
    """The axis along which a site's rows run: by default its first, or a far longer one."""
    if site.row_axis is not None:
        return site.row_axis
    batch = get_row_shape(site)
    if not batch:
        return None
    is_short = not site.in_scan and batch[0] < 20 and max(batch) >= 5 * batch[0]
    return int(np.argmax(batch)) if is_short else 0


def _axis(site: Site, event_shape: tuple[int, ...]) -> int | None:
    batch_ndim, axis = len(site.shape) - len(event_shape), row_axis(site)
    return None if axis is None or not batch_ndim else min(axis, batch_ndim - 1)


def _is_spread(site: Site, event_shape: tuple[int, ...], family: str) -> bool:
    return site.shape == event_shape != () and family in ENTRYWISE


def read_fields(subject: Subject, rng: np.random.Generator | None = None) -> list[Field]:
    """The model's data, or a ``ModelError`` if it has no score. With ``rng`` it may have gaps."""
    survey, bases = subject.model.survey, {}

    def read(point: Any, data: Any) -> dict[str, Any]:
        sites, found = subject.trace(point, data), {}
        for name in survey.observed:
            site = sites[name]
            bases[name] = base = replay.innermost(site["fn"])
            support, value = _support(base), site["value"]
            scale = jnp.asarray(1.0 if site["scale"] is None else site["scale"], float)
            is_counts = isinstance(support, constraints.multinomial)
            mask, unseen = replay.entry_mask(site["fn"]), False
            twin = sites.get(name.removesuffix(replay.OBSERVED) + replay.UNOBSERVED)
            if rng is not None and twin is not None:
                whole = replay.entry_mask(twin["fn"].base_dist)
                mask, unseen = whole, whole & ~jnp.asarray(mask)
            found[name] = {
                "value": value,
                "mask": mask,
                "unseen": unseen,
                "scale": scale.reshape(scale.shape + (1,) * site["fn"].event_dim),
                "lower": getattr(support, "lower_bound", -np.inf),
                "upper": np.inf if is_counts else getattr(support, "upper_bound", np.inf),
                "inside": support(value) if support.event_dim else True,
            }
        return found

    data, count = subject.model.bound.data, len(jax.tree.leaves(subject.examples)[0])
    found = Batched(Program(read, subject.example, data), data, count)(subject.examples)
    groups: dict[Any, list[Field]] = {}
    for name, site in survey.observed.items():
        field = _field(site, bases[name], found[name], rng)
        is_lone = site.shape == field.event_shape and field.missing is None
        groups.setdefault((field.family, site.shape) if is_lone else name, []).append(field)
    fields = [_filled(_pooled(group)) for group in groups.values()]
    fields = [field for field in fields if field.weights.any()]
    if not fields:
        raise ModelError(
            "The model has no observed site with data that counts. Pass the data as obs. A "
            "likelihood written as numpyro.factor hides which values are the data: write it as "
            "numpyro.sample(name, Unnormalized(log_density, ...), obs=data)."
        )
    return fields


def _support(base: dist.Distribution) -> Any:
    support = replay.base_support(base)
    if support is constraints.real and isinstance(base, dist.TransformedDistribution):
        support = base.base_dist.support  # NumPyro calls the image of any affine map real
        for step in base.transforms:
            is_affine = isinstance(step, AffineTransform) and not support.event_dim
            support = (
                AffineTransform(step.loc, step.scale, support) if is_affine else step
            ).codomain
        support = constraints.real if support.event_dim else support
    return constraints.real if support is None or constraints.is_dependent(support) else support


def _family(base: dist.Distribution, lower: np.ndarray, upper: np.ndarray) -> str:
    support = _support(base)
    if support.event_dim:
        return type(support).__name__.strip("_").lower()
    if not support.is_discrete:
        return "circle" if isinstance(support, type(constraints.circular)) else "line"
    inner = getattr(base, "component_distribution", base)
    is_ordered = isinstance(inner, dist.BinomialProbs | dist.BinomialLogits | dist.BetaBinomial)
    spans = np.unique(upper - lower)
    is_few = len(spans) == 1 and 1 < spans[0] < _MOST_CATEGORIES
    return "category" if is_few and not is_ordered else "count"


def _field(
    site: Site,
    base: dist.Distribution,
    found: dict[str, np.ndarray],
    rng: np.random.Generator | None,
) -> Field:
    name = site.name
    parts = jax.tree.leaves(base, is_leaf=lambda part: isinstance(part, _CENSORED))
    if any(isinstance(part, _CENSORED) for part in parts):
        raise ModelError(
            f"Site {name!r} is censored. A censored value has a probability and no density, so "
            "it has no score. Fit it with FisherVI, and compare such fits with arviz.loo."
        )
    if isinstance(base, dist.Delta):
        raise ModelError(f"Site {name!r} is a Delta, which has no score. Use a deterministic site.")
    varying = [key for key, x in found.items() if not np.array_equal(x[:-1], x[1:], equal_nan=True)]
    if {"lower", "upper"} & set(varying):
        raise ModelError(
            f"The support of site {name!r} depends on an unknown, and scores cannot see where a "
            "density ends. Fix that bound at a known value, or use a family with a fixed support."
        )
    if varying:
        raise ModelError(
            f"The data, mask or scale of site {name!r} depends on an unknown. Observe the data "
            "itself, and move the unknown into the distribution, as a TransformedDistribution "
            "does. To impute, pass the array with its NaN as obs, and use GradientEM."
        )
    value, mask, scale, lower, upper, inside = (
        found[key][0] for key in ("value", "mask", "scale", "lower", "upper", "inside")
    )
    if isinstance(_support(base), type(constraints.boolean)):
        lower, upper = np.zeros(()), np.ones(())
    event_shape, family = tuple(base.event_shape), _family(base, lower, upper)
    axis, entries = _axis(site, event_shape), math.prod(event_shape)

    def as_rows(array: Any) -> np.ndarray:
        whole = np.broadcast_to(np.asarray(array, float), site.shape)
        if axis is not None:
            return np.moveaxis(whole, axis, 0).reshape(site.shape[axis], -1, entries)
        return whole.reshape(site.shape[0] if _is_spread(site, event_shape, family) else 1, 1, -1)

    def bound(array: np.ndarray) -> np.ndarray:
        if array.ndim and site.in_scan and array.ndim < len(site.shape):
            array = array.reshape(
                len(array), *(1,) * (len(site.shape) - array.ndim), *array.shape[1:]
            )
        rows = as_rows(array)
        return np.array(rows[:1] if not array.ndim or (rows == rows[:1]).all() else rows)

    values, weights = as_rows(decoded(value)), (as_rows(mask)[..., 0] * as_rows(scale)[..., 0])
    is_custom = type(base).__module__.partition(".")[0] not in ("numpyro", "numpyro_fisher")
    field = Field(
        (site,),
        event_shape,
        family,
        _support(base),
        values,
        weights,
        bound(lower),
        bound(upper),
        has_custom_density=is_custom,
    )
    depth = field.support.event_dim
    inside = as_rows(inside.reshape(inside.shape + (1,) * depth)) > 0
    gaps = (np.isnan(values) | (as_rows(found["unseen"][0]) > 0)) & (weights[..., None] != 0)
    if rng is not None and gaps.any():
        field, inside = _with_gaps(field, gaps, rng), inside | gaps
    _check_values(field, inside)
    return field


def _with_gaps(field: Field, gaps: np.ndarray, rng: np.random.Generator) -> Field:
    """Each gap holds a value seen in its column, which suits the support and the scale."""
    is_entrywise = field.family in ENTRYWISE
    if not is_entrywise and (gaps.any(-1) != gaps.all(-1)).any():
        raise ModelError(
            f"Site {field.name!r} has gaps in part of an event whose entries constrain each other "
            f"({field.family}). Mark the whole event as missing."
        )
    values, is_known = field.values.copy(), (field.weights[..., None] != 0) & ~gaps
    for factor, entry in np.argwhere(np.any(gaps[..., : None if is_entrywise else 1], 0)):
        donors, own = np.flatnonzero(is_known[:, factor, entry]), gaps[:, factor, entry]
        if not len(donors):
            column = factor * values.shape[2] + entry
            which = f" in column {column}" if values[0].size > 1 else ""
            raise ModelError(
                f"Site {field.name!r} is never observed{which}, so the data says nothing of it. "
                "Leave it out, or make it a latent site by passing no obs."
            )
        entries = entry if is_entrywise else slice(None)
        values[own, factor, entries] = values[rng.choice(donors, own.sum()), factor, entries]
    return replace(field, values=np.where(gaps, _within(field, values), values), missing=gaps)


def _within(field: Field, values: np.ndarray) -> np.ndarray:
    if field.family not in ("line", "count", "category"):
        return values
    is_inside = (values > field.lower) & (values < field.upper)
    margin = 0 if field.is_discrete else np.minimum((field.upper - field.lower) / 2, 1e-3)
    return np.where(is_inside, values, np.clip(values, field.lower + margin, field.upper - margin))


def _check_values(field: Field, inside: np.ndarray) -> None:
    values, counted = field.values, field.weights[..., None] != 0

    def refuse(wrong: np.ndarray, problem: str) -> None:
        if (wrong := wrong & counted).any():
            row = np.argwhere(wrong)[0, 0]
            where = f"in {wrong.sum()} of its entries (first in row {row})"
            raise ModelError(f"Site {field.name!r} " + problem.format(where))

    refuse(
        np.isnan(values),
        "holds NaN {}. GradientEM estimates from data with gaps. Or drop those rows, or leave them "
        "out with numpyro.handlers.mask.",
    )
    refuse(field.weights[..., None] < 0, "has a negative scale {}. Use weights of at least 0.")
    if field.family == "circle":
        refuse(
            np.abs(values) > 2 * np.pi + 1e-6, "holds angles past 2 pi {}. Give them in radians."
        )
        return
    outside = ~inside | np.isinf(values) | (values < field.lower) | (values > field.upper)
    refuse(
        outside | (values != values.round()) if field.is_discrete else outside,
        "lies outside the support of its distribution {}. Correct or drop those values, or choose "
        "a distribution that allows them.",
    )
    if not field.is_discrete:
        refuse(
            (values == (0 if field.family == "simplex" else field.lower)) | (values == field.upper),
            "lies exactly on the edge of its support {}, as a zero does under a positive support, "
            "and the score is infinite there. Model those values with a site of their own, such "
            "as a Bernoulli, and mask them here.",
        )


def _pooled(group: list[Field]) -> Field:
    if len(group) == 1:
        return group[0]

    def stacked(attribute: str) -> np.ndarray:
        rows = [np.broadcast_to(getattr(f, attribute), f.values.shape).ravel() for f in group]
        whole = np.stack(rows)[:, None]
        return whole[:1] if attribute != "values" and (whole == whole[:1]).all() else whole

    first = group[0]
    return Field(
        tuple(field.sites[0] for field in group),
        first.event_shape,
        first.family,
        first.support,
        stacked("values"),
        np.array([[field.weights.max()] for field in group]),
        stacked("lower"),
        stacked("upper"),
    )


def _filled(field: Field) -> Field:
    """Masked entries may hold anything, and zero times NaN is NaN."""
    counted = field.weights > 0
    if counted.all() or not counted.any():
        return field
    stand_in = _within(field, field.values[counted][0])
    return replace(field, values=np.where(counted[..., None], field.values, stand_in))
