"""A survey of a model's sites: their kinds and shapes, and the one flat ordering."""

import math
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import biject_to, constraints

from numpyro_fisher.core.compilation import Program
from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.model import checks, mutable_state, replay
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.centring import Prior, prior_of
from numpyro_fisher.model.concavity import (
    Concavity,
    analyze_concavity,
    collect_arguments,
    mark_latent,
)
from numpyro_fisher.model.replay import Message
from numpyro_fisher.model.unnormalized import holds_unnormalized
from numpyro_fisher.search.space import SearchSpace

DENSE_BY_DEFAULT = 300  # dimensions


@dataclass(frozen=True)
class Site:
    name: str
    shape: tuple[int, ...]  # of its value, with a scan's steps first
    dtype: np.dtype
    event_dim: int
    plates: tuple[str | None, ...]  # the plate of each axis, where it has one
    in_scan: bool
    row_axis: int | None = None  # of an observed site, if the user set it
    scoring: str = "auto"  # likewise: "joint" or "conditional"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.shape[: len(self.shape) - self.event_dim]


@dataclass(frozen=True)
class Block:
    """A continuous latent's part of the flat, unconstrained vector."""

    span: slice
    shape: tuple[int, ...]
    is_masked: bool
    is_entrywise: bool  # each entry of the value has a coordinate of its own
    is_logarithmic: bool  # every coordinate is a log or a logit, or like one
    circle_start: float | None  # the lower bound, if the support is one full turn
    prior_location: np.ndarray | float  # unconstrained; where to look for modes
    prior_scale: np.ndarray | float
    is_recentred: bool = False  # a fit may give it the coordinates of ``centring``
    is_joint: bool = False  # those mix its entries
    has_proper_prior: bool = True


@dataclass(frozen=True)
class Survey:
    latent: dict[str, Site]  # with the arrays of param sites, and without those summed out
    blocks: dict[str, Block]
    discrete: dict[str, Site]  # summed out
    observed: dict[str, Site]  # factors are not among them
    deterministic: dict[str, Site]  # but for those that depend on a discrete latent
    plates: dict[str, int]
    plate_depth: int
    params: dict[str, tuple[str, Any]]  # for each such array, its site and that site's structure
    unnormalized: tuple[str, ...]
    levels: dict[str, int]  # of each discrete latent
    drawn: dict[str, range]  # latents that are discrete and not summed out, with their values
    concavity: Concavity

    @property
    def dim(self) -> int:
        return max((block.span.stop for block in self.blocks.values()), default=0)

    @property
    def returned(self) -> dict[str, Site]:
        return self.latent | self.deterministic

    @property
    def recentred(self) -> list[str]:
        return [name for name, block in self.blocks.items() if block.is_recentred]

    def owners(self) -> np.ndarray:
        """The site of each flat coordinate."""
        return np.repeat(list(self.blocks), [math.prod(b.shape) for b in self.blocks.values()])

    def per_coordinate(self, field: str) -> np.ndarray:
        """A field of each latent's ``Block``, laid out along the flat vector."""
        blocks = self.blocks.values()
        return np.concatenate([np.broadcast_to(getattr(b, field), b.shape).ravel() for b in blocks])

    def get_search_space(self, free_indices: np.ndarray | None = None) -> SearchSpace:
        """For a global search over the flat vector, or over its coordinates ``free_indices``."""
        free = slice(None) if free_indices is None else free_indices
        owners, (concave_sites, term_inputs) = self.owners()[free], self.concavity
        indices = {n: np.flatnonzero(owners == n) for n in self.blocks if n not in concave_sites}
        indices = {name: site for name, site in indices.items() if len(site)}
        # Summing out a discrete latent joins the terms that read it.
        terms = [set(indices)] if self.discrete else [x & indices.keys() for x in term_inputs]
        interactions = [
            _join_indices([indices[name] for name in names])
            for names in dict.fromkeys(tuple(sorted(x)) for x in terms)
            if sum(len(indices[name]) for name in names) > 1
            and not any(set(names) < other for other in terms)
        ]
        fields = ("prior_location", "prior_scale", "is_logarithmic")
        location, scale, is_logarithmic = (self.per_coordinate(x)[free] for x in fields)
        return SearchSpace(location, scale, is_logarithmic, list(indices.values()), interactions)

    def flat_values(self, sites: replay.Trace) -> jax.Array:
        """The constrained latents of one run, end to end."""
        return jnp.concatenate([jnp.ravel(sites[name]["value"]) for name in self.latent])

    def by_site(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        """The inverse of ``flat_values``."""
        ends = np.cumsum([site.size for site in self.latent.values()])[:-1]
        parts = zip(self.latent.values(), np.split(np.array(flat), ends), strict=True)
        return {site.name: part.reshape(site.shape) for site, part in parts}

    def nested(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """By site, with the arrays of a nested param put back in their structure."""
        trees, found = self.params, {}
        for name, array in arrays.items():
            site, structure = trees.get(name, (name, None))
            if structure is None:
                found[site] = array
            elif site not in found:
                leaves = [arrays.get(part) for part, (owner, _) in trees.items() if owner == site]
                is_whole = len(leaves) == structure.num_leaves
                found |= {site: structure.unflatten(leaves)} if is_whole else {name: array}
        return found

    def keeping(self, names: Collection[str]) -> Survey:
        """With these latents alone. A param that is left out stays at its initial value."""
        blocks, start = {}, 0
        for name, block in self.blocks.items():
            if name in names:
                blocks[name] = replace(block, span=slice(start, start + math.prod(block.shape)))
                start = blocks[name].span.stop
        latent = {name: self.latent[name] for name in (*blocks, *self.drawn)}
        params = {name: tree for name, tree in self.params.items() if name in blocks}
        return replace(self, latent=latent, blocks=blocks, params=params)


def _join_indices(sites: list[np.ndarray]) -> np.ndarray:
    """A small site's indices are repeated, so that a random pick finds it beside a large site."""
    min_count = max(map(len, sites)) // 4
    return np.concatenate([np.tile(x, max(min_count // len(x), 1)) for x in sites])


class _Reads(NamedTuple):
    """Which kinds of latent a value depends on."""

    discrete: bool
    continuous: bool


def survey(bound: BoundModel, is_drawn: Callable[[Message], bool] = lambda _: False) -> Survey:
    """Trace the model without computing anything, and refuse what cannot be fitted.

    If the data may have gaps, the latents that ``obs_mask`` makes are left to whoever fills them.
    A discrete latent that ``is_drawn`` is kept among the latents, with no block.
    """
    levels: dict[str, int] = {}
    drawn: dict[str, range] = {}
    blocks: dict[str, Block] = {}
    scanned: set[str] = set()
    priors: dict[str, Prior] = {}
    sites: replay.Trace = {}

    def run(point: tuple[jax.Array, jax.Array], data: Any) -> tuple[Any, Any]:
        category, number = point

        def placeholder(site: Message, step: Any) -> Any:
            if step is not None:
                scanned.add(site["name"])
            if site["is_observed"]:
                return None
            shape = site["kwargs"]["sample_shape"] + site["fn"].shape()
            if bound.has_gaps and site["name"].endswith(replay.UNOBSERVED):
                return jnp.zeros(shape, int if site["fn"].support.is_discrete else float)
            if site["fn"].support.is_discrete and site["type"] == "sample" and is_drawn(site):
                drawn[site["name"]] = replay.finite_values(site["fn"])
                return jnp.full(shape, number).astype(int)
            if site["fn"].support.is_discrete:
                checks.require_finite_support(site, in_scan=step is not None)
                levels[site["name"]] = len(site["fn"].enumerate_support(False))
                return jnp.full(shape, category)
            blocks[site["name"]] = _block(site, shape)
            value = site["value"] if site["type"] == "param" else jnp.full(shape, number)
            return mark_latent(site["name"], value)

        sites.update(replay.trace(lambda: bound.run(data), placeholder))
        found = {(n, "value"): site["value"] for n, site in sites.items() if _is_derived(site)}
        for name, block in blocks.items():
            if not block.is_masked and (prior := prior_of(sites[name]["fn"])):
                priors[name] = prior
                found |= {(name, "loc"): prior.loc, (name, "scale"): prior.scale}
        return found, collect_arguments(sites)

    program = Program(run, (np.zeros((), int), np.zeros(())), bound.data)
    reads = {key: _Reads(*read) for key, (read, _) in program.reads(program.output[0]).items()}
    mutable_state.validate_sites(sites, bound)
    samples = {name: site for name, site in sites.items() if site["type"] == "sample"}
    for name in samples:  # LocScaleReparam's weight changes the coordinates, not the posterior
        if name.endswith("_decentered"):
            blocks.pop(name.removesuffix("_decentered") + "_centered", None)
    described = {
        name: describe(site, name in scanned)
        for name, site in sites.items()
        if name in samples or name in blocks or _is_derived(site)
    }
    discrete = [name for name in samples if name in levels]
    observed = [name for name, site in samples.items() if is_data(site)]
    if not blocks and not drawn:
        raise ModelError(checks.no_latent_message(list(samples), discrete))
    for name in observed:
        checks.refuse_outer_broadcast(samples[name])
    varying = []
    if discrete and not bound.has_gaps:  # whoever fills gaps also gives these their values
        checks.require_plates(samples, scanned, discrete)
        varying = [name for (name, _), read in reads.items() if read.discrete]
    for name in scanned & blocks.keys():
        blocks[name] = replace(blocks[name], shape=described[name].shape[:1] + blocks[name].shape)
    is_large = sum(math.prod(block.shape) for block in blocks.values()) > DENSE_BY_DEFAULT
    for name in blocks:
        if (name, "loc") in reads and not (discrete and name in scanned):
            loc, scale = reads[name, "loc"], reads[name, "scale"]
            # Too long a series for a dense Gaussian gains even with a fixed scale.
            *_, is_joint, is_walk = priors[name]
            is_series = is_large and (is_walk or (name in scanned and loc.continuous))
            is_chosen = (scale.continuous or is_series) and not (loc.discrete or scale.discrete)
            blocks[name] = replace(blocks[name], is_recentred=is_chosen, is_joint=is_joint)
    frames = [frame for site in samples.values() for frame in site["cond_indep_stack"]]
    # The analysis does not follow a scan's carry, or the sum over a discrete latent.
    real_sites = [
        name
        for name, block in blocks.items()
        if replay.is_unbounded(sites[name]["fn"])
        and block.circle_start is None
        and not (discrete or name in scanned)
    ]
    return Survey(
        latent={name: described[name] for name in (*blocks, *drawn)},
        blocks=blocks,
        discrete={name: described[name] for name in discrete},
        observed={name: described[name] for name in observed},
        deterministic={
            n: site for n, site in described.items() if _is_derived(sites[n]) and n not in varying
        },
        plates={frame.name: frame.size for frame in frames},
        plate_depth=max((-frame.dim for frame in frames), default=0),
        params={name: sites[name]["tree"] for name in blocks if name not in samples},
        unnormalized=tuple(n for n, site in samples.items() if holds_unnormalized(site["fn"])),
        levels=levels,
        drawn=drawn,
        concavity=analyze_concavity(program, real_sites),
    ).keeping(blocks)


def is_data(site: Message) -> bool:
    """Whether a sample site is observed, and not a ``factor``."""
    return site["is_observed"] and not isinstance(replay.innermost(site["fn"]), dist.Unit)


def describe(site: Message, in_scan: bool = False) -> Site:
    shape, event_dim = jnp.shape(site["value"]), 0
    frames = site.get("cond_indep_stack", [])
    if site["type"] in ("sample", "param"):
        event_dim = site["fn"].event_dim
        if is_data(site):
            shape = jnp.broadcast_shapes(shape, site["fn"].shape())
    else:  # a deterministic site does not say how many of its axes lie right of its plates
        event_dim = next((k for k in range(len(shape)) if _fits(frames, shape, k)), 0)
    plates: list[str | None] = [None] * len(shape)
    for frame in frames:
        if _fits([frame], shape, event_dim):
            plates[frame.dim - event_dim] = frame.name
    dtype = np.dtype(jnp.result_type(site["value"]))
    return Site(site["name"], shape, dtype, event_dim, tuple(plates), in_scan)


def _fits(frames: Any, shape: tuple[int, ...], event_dim: int) -> bool:
    return all(
        event_dim - frame.dim <= len(shape) and shape[frame.dim - event_dim] == frame.size
        for frame in frames
    )


def _is_derived(site: Message) -> bool:
    is_array = isinstance(site["value"], jax.Array | np.ndarray | numbers.Real)
    return site["type"] == "deterministic" and is_array


def _block(site: Message, shape: tuple[int, ...]) -> Block:
    fn = site["fn"]
    try:
        if isinstance(replay.innermost(fn), dist.Delta):
            raise NotImplementedError
        free_shape = biject_to(fn.support).inverse_shape(shape)
    except NotImplementedError:
        raise ModelError(
            f"Latent site {site['name']!r} has no density on an open set "
            f"({type(replay.innermost(fn)).__name__}), so it has no score. Sample unconstrained "
            "values and compute it from them with numpyro.deterministic."
        ) from None
    is_masked = replay.entry_mask(fn) is not True
    return Block(
        slice(0),
        free_shape,
        is_masked,
        not replay.base_support(fn).event_dim,
        _is_logarithmic(fn),
        _circle_start(site),
        *_prior_spread(fn, free_shape),
        has_proper_prior=not (
            is_masked
            or isinstance(replay.innermost(fn), dist.ImproperUniform)
            or holds_unnormalized(fn)
        ),
    )


def _is_logarithmic(fn: dist.Distribution) -> bool:
    support = replay.base_support(fn)
    if support.event_dim:
        return support in (constraints.simplex, constraints.corr_cholesky, constraints.corr_matrix)
    return support not in (constraints.real, constraints.softplus_positive)


def _circle_start(site: Message) -> float | None:
    base = replay.innermost(site["fn"])
    if site["name"].endswith("_unwrapped") and isinstance(base, dist.ImproperUniform):
        return -math.pi  # CircularReparam's latent, whose density repeats along the whole line
    support = base.support
    bounds: list[Any] = [getattr(support, side, None) for side in ("lower_bound", "upper_bound")]
    if not all(replay.is_known(bound) and np.size(bound) == 1 for bound in bounds):
        return None
    low, high = (np.asarray(bound).item() for bound in bounds)
    return low if math.isclose(high - low, 2 * math.pi, rel_tol=1e-6) else None


def _prior_spread(fn: dist.Distribution, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """The location and scale of the unconstrained prior, where the model states them outright."""
    base = replay.innermost(fn)
    spread = (getattr(base, "loc", None), getattr(base, "scale", None))
    if (replay.is_unbounded(fn) or isinstance(base, dist.LogNormal)) and all(
        map(replay.is_known, spread)
    ):
        location, scale = (np.broadcast_to(np.asarray(x, float), shape) for x in spread)
        return location, scale
    return 0.0, 1.5
