"""The one adapter to ArviZ. It builds plain xarray datasets, so ArviZ need not be imported."""

import json
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from numpyro_fisher.core.errors import quoted
from numpyro_fisher.core.global_state import ignore_warnings
from numpyro_fisher.core.version import __version__
from numpyro_fisher.results.sources import ModelSource, StoredSource, Variable
from numpyro_fisher.results.verdict import Verdict

if TYPE_CHECKING:
    from numpyro_fisher.results.result import Result

Groups = dict[str, Any]  # xarray datasets; xarray is slow to import, and a fit needs none

FORMAT_VERSION = 4
SAMPLE_DIMS = ("chain", "draw")
_WITHOUT_DRAWS = ("observed_data", "constant_data")


class Contents(NamedTuple):
    """A result, with what only its own kind has."""

    result: Result
    statistics: Mapping[str, np.ndarray]
    attributes: Mapping[str, str | int]
    site_groups: Mapping[str, Mapping[str, np.ndarray]]  # one value of each site, without draws


def leave_one_out(data: Any) -> tuple[float, bool]:
    """ArviZ's elpd, summed over the observed sites, and whether its Pareto check fails."""
    if not hasattr(data, "log_likelihood"):
        return math.nan, False
    with ignore_warnings():  # they concern elpd, which is only shown for reference
        import arviz

        try:
            parts = [arviz.loo(data, var_name=name) for name in data.log_likelihood.data_vars]
        except ValueError:  # ArviZ rejects a term that no latent changes
            return math.nan, False
    total = float(sum(part.elpd for part in parts))
    return total, any(part.warning for part in parts)


def tree(groups: Groups) -> Any:
    import xarray

    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=main_attributes(groups)), **groups})


def groups(
    contents: Contents,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    log_likelihood: bool = True,
    posterior_predictive: bool = False,
) -> Groups:
    source = contents.result.source.model_source or contents.result.source
    if isinstance(source, StoredSource):
        if posterior_predictive and "posterior_predictive" not in source.groups:
            source.predict()
        found = {
            name: dataset.copy(deep=True)
            for name, dataset in source.groups.items()
            if log_likelihood or name != "log_likelihood"
        }
    else:
        data = source.data_groups(
            contents.result.get_samples(), log_likelihood, posterior_predictive
        )
        found = _datasets(contents, source, data)
    return _label(found, coords or {}, dims or {})


def draw_groups(contents: Contents) -> Groups:
    """The posterior and its statistics alone."""
    source = contents.result.source
    if isinstance(source, StoredSource):
        return {name: source.groups[name] for name in ("posterior", "sample_stats")}
    return _datasets(contents, source, {})


def _datasets(
    contents: Contents, source: ModelSource, data: dict[str, dict[str, Variable]]
) -> Groups:
    result, survey = contents.result, source.model.survey
    sites = survey.observed | survey.discrete | survey.returned
    variables = {
        **{
            group: {
                name: Variable(x.copy(), sites[name].plates if name in sites else (None,) * x.ndim)
                for name, x in values.items()
            }
            for group, values in {"posterior": result.get_samples(), **contents.site_groups}.items()
        },
        "sample_stats": {name: Variable(x.copy(), ()) for name, x in contents.statistics.items()},
        **data,
    }
    own = {"call": result.call, "latent_sites": json.dumps(result.source.latent_names)}
    attrs = {**provenance(result.method, result.verdict), **own, **contents.attributes}
    return _labelled_arrays(variables, result.num_chains, attrs, contents.site_groups)


def of_draws(
    method: str,
    verdict: Verdict,
    draws: Mapping[str, np.ndarray],
    data: Mapping[str, Mapping[str, np.ndarray]],
) -> Groups:
    """For independent draws that come without a model."""
    variables = {
        group: {
            n: Variable(x, (None,) * (x.ndim - (group == "posterior"))) for n, x in values.items()
        }
        for group, values in {"posterior": draws, **data}.items()
    }
    attrs = provenance(method, verdict) | {"latent_sites": json.dumps(list(draws))}
    return _labelled_arrays(variables, 1, attrs, ())


def _labelled_arrays(
    variables: dict[str, dict[str, Variable]],
    num_chains: int,
    attrs: Mapping[str, Any],
    undrawn: Iterable[str],
) -> Groups:
    import xarray

    taken = {_legal(name) for group in variables.values() for name in group}
    sizes: dict[str, int] = {}

    def name_dimension(dim: str, size: int, other_dims: list[str]) -> str:
        # xarray would take a variable named like a dimension for its labels, and would pad
        # arrays whose dimensions have one name and different sizes.
        while dim in taken or dim in other_dims or sizes.setdefault(dim, size) != size:
            dim += "_dim" if dim in taken else f"_{size}"
        return dim

    datasets = {}
    for group, members in variables.items():
        arrays: dict[str, Any] = {}
        for site, (values, axes, rows) in members.items():
            name = _legal(site)
            while name in arrays:
                name += "_"
            dims: list[str] = []
            for i, axis in enumerate(axes):
                dim = f"{name}_dim_{i}" if axis is None else _legal(axis)
                dims.append(name_dimension(dim, values.shape[i - len(axes)], dims))
            labels = {} if rows is None else {dims[0]: rows}
            if group not in (*_WITHOUT_DRAWS, *undrawn):
                lead = (num_chains, len(values) // num_chains)
                values, dims = values.reshape(lead + values.shape[1:]), [*SAMPLE_DIMS, *dims]
            labels = dict(zip(dims, map(np.arange, values.shape), strict=True)) | labels
            arrays[name] = xarray.DataArray(values, labels, dims, attrs={"site": site})
        if arrays:
            datasets[group] = _merge_arrays(arrays, attrs)
    return datasets


def _merge_arrays(arrays: Mapping[str, Any], attrs: Mapping[str, Any]) -> Any:
    """A dataset whose arrays are matched by position. The first one's labels name a dimension."""
    import xarray

    owners: dict[str, str] = {}
    for name, array in arrays.items():
        for dim, size in array.sizes.items():
            owner = owners.setdefault(dim, name)
            if size != arrays[owner].sizes[dim]:
                raise ValueError(
                    f"Dimension {dim!r} has {arrays[owner].sizes[dim]} entries in {owner!r} and "
                    f"{size} in {name!r}. Give them different names in dims."
                )
    if conflicts := owners.keys() & arrays.keys():
        raise ValueError(f"dims names a dimension {quoted(sorted(conflicts))}, as a site is named.")
    labels = {dim: arrays[x][dim].variable for dim, x in owners.items() if dim in arrays[x].coords}
    return xarray.Dataset({name: x.variable for name, x in arrays.items()}, labels, dict(attrs))


def _legal(name: str) -> str:
    """netCDF and DataTree read a slash, which ``scope`` puts in names, as a path."""
    return f"{name}_" if name in SAMPLE_DIMS else name.replace("/", ".")


def provenance(method: str, verdict: Verdict) -> dict[str, str | int]:
    """Only strings and numbers survive netCDF, so anything else is JSON."""
    return {
        "inference_library": "numpyro_fisher",
        "inference_library_version": __version__,
        "format_version": FORMAT_VERSION,
        "method": method,
        "stage": verdict.stage,
        "trusted": int(verdict.trusted),
        "reasons": json.dumps(verdict.reasons),
        "verdict_notes": json.dumps(verdict.notes),
        "checks": json.dumps(dict(verdict.checks)),
    }


def main_attributes(groups: Groups) -> Any:
    """Those of the posterior or, where there is none, of the only group."""
    return next(
        (x.attrs for name, x in groups.items() if name == "posterior" or len(groups) == 1), {}
    )


def _label(found: Groups, coords: Mapping[str, Any], dims: Mapping[str, Sequence[str]]) -> Groups:
    sites = {x.attrs["site"] for group in found.values() for x in group.values() if x.attrs}
    if unknown := [name for name in dims if _legal(name) not in map(_legal, sites)]:
        raise ValueError(
            f"dims names {quoted(unknown)}, but the sites are {quoted(sorted(sites))}."
        )
    renames = {
        _legal(name): [axes] if isinstance(axes, str) else list(axes) for name, axes in dims.items()
    }
    labelled = {}
    for group, dataset in found.items():
        if renames.keys() & dataset.data_vars.keys():
            arrays = {n: _rename_axes(x, n, renames.get(n, [])) for n, x in dataset.items()}
            dataset = _merge_arrays(arrays, dataset.attrs)
        known = {
            dim: pd.Index(labels).to_flat_index().to_numpy()
            for dim, labels in coords.items()
            if dim in dataset.dims
        }
        for dim, labels in known.items():
            if len(labels) != dataset.sizes[dim]:
                raise ValueError(
                    f"coords gives {len(labels)} labels for dimension {dim!r}, which has "
                    f"{dataset.sizes[dim]} entries."
                )
        labelled[group] = dataset.assign_coords(known)
    _warn_of_strays(coords, {d: n for group in labelled.values() for d, n in group.sizes.items()})
    return labelled


def _warn_of_strays(coords: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
    """Several models may share one ``coords``, so only labels that would fit a dimension count."""
    unlabelled = [dim for dim in sizes if dim not in (*coords, *SAMPLE_DIMS)]
    for name in coords.keys() - sizes.keys():
        if fitting := [dim for dim in unlabelled if np.shape(coords[name])[:1] == (sizes[dim],)]:
            warnings.warn(
                f"coords labels {name!r}, which is no dimension, so those labels are not used. "
                f"They would fit {quoted(fitting)}: use that name, or rename it with dims.",
                stacklevel=6,
            )


def _rename_axes(array: Any, name: str, axes: list[str]) -> Any:
    own = [dim for dim in array.dims if dim not in SAMPLE_DIMS]
    if f"{name}_observation" in own:  # masked terms are gone, so the user's axes no longer fit
        return array
    renames = dict(zip(own, axes, strict=False))
    dims = [renames.get(dim, dim) for dim in array.dims]
    if len(set(dims)) < len(dims):
        raise ValueError(f"dims gives site {name!r} a repeated dimension: {dims}.")
    labels = {renames.get(dim, dim): index.to_numpy() for dim, index in array.indexes.items()}
    return type(array)(array.values, labels, dims, attrs=array.attrs)
