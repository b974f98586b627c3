"""Draws from any source, in one form, with the model behind them where it is known."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpyro.infer import MCMC

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model.replay import UNOBSERVED
from numpyro_fisher.model.target import Draws, Target
from numpyro_fisher.results.inference_data import SAMPLE_DIMS
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.results.sources import DeferredTarget
from numpyro_fisher.results.summary import split_complex_sites
from numpyro_fisher.sampling import importance
from numpyro_fisher.sampling.convergence import effective_sizes

LEAST_DRAWS = 40


@dataclass(frozen=True, eq=False)
class Sample:
    values: Mapping[str, np.ndarray]  # by site, with the chains end to end
    num_chains: int = 1
    latent: Sequence[str] | None = None  # if it is known which sites are not derived
    most_ess: float = np.inf  # what the draws themselves cannot show
    is_independent: bool = False
    find_target: Callable[[], Target] | None = None
    coords: Mapping[str, list[list[Any]]] = field(default_factory=dict)  # of each site's axes

    @property
    def count(self) -> int:
        return len(next(iter(self.values.values())))

    @cached_property
    def order(self) -> np.ndarray:
        """The draws, with any copies of one together."""
        is_continuous = any(
            (x[:8] != np.round(x[:8])).any() for x in self.values.values() if x.dtype.kind == "f"
        )
        return (
            importance.copies_together(self.values.values())
            if is_continuous
            else np.arange(self.count)
        )

    def columns(self, sites: Sequence[str], width: int) -> Iterator[np.ndarray]:
        """The scalars of these sites, about ``width`` at a time, in ``order``."""
        waiting: list[np.ndarray] = []
        for flat in (self.values[name].reshape(self.count, -1) for name in sites):
            for start in range(0, flat.shape[1], width):
                waiting.append(flat[:, start : start + width])
                if sum(x.shape[1] for x in waiting) >= width:
                    yield np.hstack(waiting, dtype=float)[self.order]
                    waiting = []
        if waiting:
            yield np.hstack(waiting, dtype=float)[self.order]

    def ess(self, columns: np.ndarray) -> np.ndarray:
        """Effective sizes, for the mean and for the cdf, of columns that are in ``order``."""
        if self.is_independent:
            return np.full((2, columns.shape[1]), float(self.count))
        chains = self.num_chains if self.count >= 8 * self.num_chains else 1
        found = effective_sizes(columns.reshape(chains, -1, columns.shape[1]))
        return np.minimum(found, min(self.most_ess, self.count))

    def located(self) -> tuple[Target, Draws]:
        """The model's posterior, and the draws in its coordinates. Use it inside ``float64()``."""
        if self.find_target is None:
            raise ModelError(
                "These draws come without a model, so their scores are not known. Pass model=, "
                "with model_args= and model_kwargs=, or a reference that has one."
            )
        target = self.find_target()
        return target, target.locate(self.values).take(self.order)


def read_sample(source: Any, role: str) -> Sample:
    """From a result, an ``MCMC``, InferenceData, or a dictionary of arrays with draws first."""
    sample = _read(source, role)
    # A diagnosis reads its draws again later, so only a result's immutable ones are shared.
    is_copied = None if isinstance(source, Posterior) else True
    values = split_complex_sites({n: np.array(x, copy=is_copied) for n, x in sample.values.items()})
    if not values:
        raise ModelError(f"The {role} has no draws of any site.")
    if bad := [name for name, x in values.items() if x.dtype.kind not in "biuf" or not x.ndim]:
        raise ModelError(f"In the {role}, {quoted(bad)} is not an array of numbers, draws first.")
    (first, count), *others = ((name, len(x)) for name, x in values.items())
    if uneven := [name for name, length in others if length != count]:
        raise ModelError(
            f"In the {role}, {first!r} has {count} draws and {quoted(uneven)} has another number. "
            "Put the draws on the first axis of every site."
        )
    if count < LEAST_DRAWS:
        raise ModelError(
            f"The {role} has too few draws: {count}, where {LEAST_DRAWS} are needed. Draw more, "
            "and lay any chains end to end on the first axis."
        )
    return replace(sample, values=values)


def require_finite(sample: Sample, sites: Sequence[str], role: str) -> None:
    if bad := [name for name in sites if not np.isfinite(sample.values[name]).all()]:
        raise ModelError(
            f"In the {role}, {quoted(bad)} has draws that are not finite (NaN or infinity). Mend "
            "that fit, or name the other sites in sites=."
        )


def shared_sites(
    sample: Sample, reference: Sample | None, chosen: Sequence[str] | None
) -> list[str]:
    """The sites to judge. Only a derived site may be on one side alone."""
    sides = {"posterior": sample} | ({} if reference is None else {"reference": reference})
    needed = [chosen] if isinstance(chosen, str) else chosen
    if needed is None:
        needed = [name for side in sides.values() for name in side.latent or side.values]
        # What obs_mask leaves in these is arbitrary; the site of the original name has the rest.
        needed = [name for name in needed if not str(name).endswith(UNOBSERVED)]
    for role, side in sides.items():
        if absent := [name for name in needed if name not in side.values]:
            raise ModelError(
                f"The {role} has no site {quoted(absent)}: its sites are {quoted(side.values)}. "
                "Use fits of one model, or name the sites to compare in sites=."
            )
    common = [n for n in sample.values if all(n in side.values for side in sides.values())]
    sites = [n for n in common if n in needed or not (chosen or str(n).endswith(UNOBSERVED))]
    if not sites:
        raise ModelError(
            f"There is no site to judge among {quoted(sample.values)}. Name one in sites=."
        )
    for name in sites:
        for labels in zip(*(side.coords.get(name, ()) for side in sides.values()), strict=False):
            if labels[0] != labels[-1] and set(labels[0]) == set(labels[-1]):
                raise ModelError(
                    f"The two sides label the entries of site {name!r} in different orders. Put "
                    "them in one order, with xarray's sel or reindex_like."
                )
        own, *other = (side.values[name].shape[1:] for side in sides.values())
        if other and other != [own]:
            raise ModelError(
                f"A draw of site {name!r} has shape {own} in the posterior and {other[0]} in the "
                "reference. Use fits of one model, with the chains end to end on the first axis."
            )
    for role, side in sides.items():
        require_finite(side, sites, role)
    return sites


def _read(source: Any, role: str) -> Sample:
    if isinstance(source, Posterior):
        stage, checks = source.verdict.stage, source.verdict.checks
        model_source = source.source.model_source
        return Sample(
            source.get_samples(),
            source.num_chains,
            source.source.latent_names,
            checks["importance_ess"] if stage == "importance" else np.inf,
            stage == "variational",
            model_source.posterior_target if model_source else None,
        )
    if isinstance(source, MCMC):
        return _of_mcmc(source, role)
    is_container = hasattr(source, "groups")  # a DataTree
    group = getattr(source, "posterior", source) if is_container else source
    if hasattr(group, "data_vars"):
        if set(SAMPLE_DIMS) <= set(group.sizes):
            return _of_dataset(group)
    elif isinstance(source, Mapping) and not is_container:
        return Sample(source)
    raise TypeError(
        f"The {role} must be a Posterior, a NumPyro MCMC, InferenceData with a posterior group, "
        f"or a dictionary of draws, not {type(source).__name__}."
    )


def _of_mcmc(mcmc: MCMC, role: str) -> Sample:
    if mcmc.last_state is None or not isinstance(drawn := mcmc.get_samples(), dict):
        raise ModelError(f"The {role} is an MCMC without draws by site. Run it on a model.")
    sample = Sample(drawn, mcmc.num_chains, [name for name in mcmc.last_state.z if name in drawn])
    if (model := getattr(mcmc.sampler, "model", None)) is None:
        return sample
    return replace(sample, find_target=DeferredTarget(model, mcmc._args, mcmc._kwargs))


def _of_dataset(group: Any) -> Sample:
    values, coords = {}, {}
    for name, array in group.data_vars.items():
        site, array = array.attrs.get("site", name), array.transpose(*SAMPLE_DIMS, ...)
        values[site] = array.values.reshape(-1, *array.shape[2:])
        coords[site] = [array[dim].values.tolist() for dim in array.dims[2:]]
    latent = json.loads(group.attrs.get("latent_sites", "null"))
    return Sample(values, group.sizes["chain"], latent, coords=coords)
