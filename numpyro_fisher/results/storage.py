"""A result on disk: its InferenceData in netCDF, with two additions for ``FisherVI``."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from numpyro_fisher.core.files import defer_interrupts, replace_atomically
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.results import checksums
from numpyro_fisher.results.inference_data import FORMAT_VERSION, Groups, main_attributes, tree
from numpyro_fisher.results.sources import SCORES, StoredSource
from numpyro_fisher.results.verdict import Verdict
from numpyro_fisher.scoring.scores import from_json

Fields = dict[str, Any]

_FIRST_RUNG = "variational_"
_GAUSSIAN = "gaussian"


def pack(groups: Groups, first_rung: Groups, gaussian: Gaussian | None) -> Groups:
    """Everything that a result keeps, as groups."""
    import xarray

    groups = groups | {_FIRST_RUNG + name: dataset for name, dataset in first_rung.items()}
    if gaussian is None:
        return groups
    axes = ("coordinate", "axis")[: gaussian.factor.ndim]
    arrays = {"mean": (axes[:1], gaussian.mean), "factor": (axes, gaussian.factor)}
    if gaussian.is_low_rank:
        arrays |= {
            "axes": (("coordinate", "axis"), gaussian.axes),
            "spreads": (("axis",), gaussian.spreads),
        }
    return groups | {_GAUSSIAN: xarray.Dataset(arrays)}


def write(path: str | os.PathLike[str], groups: Groups | Callable[[], Groups]) -> None:
    """``groups`` may be a function, so that an interrupt while it runs also cancels the write."""
    with replace_atomically(path) as temporary_path:
        groups = groups() if callable(groups) else groups
        groups = {name: _with_storable_labels(dataset) for name, dataset in groups.items()}
        encoding = checksums.create_encoding(groups)
        with defer_interrupts():
            tree(groups).to_netcdf(temporary_path, engine="h5netcdf", encoding=encoding)
        checksums.append_checksum(temporary_path)


def _with_storable_labels(dataset: Any) -> Any:
    """netCDF has no periods, time zones or tuples, so such labels are kept as text."""
    return dataset.assign_coords(
        {
            dim: [str(label) for label in index]
            for dim, index in dataset.indexes.items()
            if not isinstance(index.dtype, np.dtype) or index.dtype == object
        }
    )


def read(path: str | os.PathLike[str]) -> Groups:
    import xarray

    file = Path(path).expanduser().resolve(strict=True)
    try:
        checksums.validate_checksum(file)
        with defer_interrupts(), xarray.open_datatree(file, engine="h5netcdf") as stored:
            groups = {name: node.to_dataset().load() for name, node in stored.children.items()}
    except (OSError, ValueError, LookupError, RuntimeError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or is not a netCDF file: {error}") from error
    attrs = main_attributes(groups)
    if attrs.get("inference_library") != "numpyro_fisher":
        raise ValueError(f"{path} was not saved by numpyro_fisher. Try arviz.from_netcdf.")
    if attrs["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {attrs['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade numpyro_fisher."
        )
    return groups


def unpack(packed: Groups) -> tuple[Fields, Fields | None]:
    """The fields of a packed result, and those of its first rung if it has one."""
    groups = dict(packed)
    arrays = groups.pop(_GAUSSIAN, None)
    gaussian = None if arrays is None else Gaussian(**{n: x.values for n, x in arrays.items()})
    names = [name for name in groups if name.startswith(_FIRST_RUNG)]
    first_rung = {name.removeprefix(_FIRST_RUNG): groups.pop(name) for name in names}
    if not first_rung:
        return fields(groups, gaussian), None
    data = {name: dataset for name, dataset in groups.items() if "draw" not in dataset.dims}
    data.pop(SCORES, None)
    return fields(groups, None), fields(first_rung | data, gaussian)


def read_verdict(attrs: Any) -> Verdict:
    reasons, notes = from_json(attrs["reasons"]), from_json(attrs.get("verdict_notes", "[]"))
    return Verdict(attrs["stage"], reasons, json.loads(attrs["checks"]), notes)


def by_site(dataset: Any) -> dict[str, np.ndarray]:
    return {x.attrs["site"]: x.values for x in dataset.values()}


def fields(groups: Groups, gaussian: Gaussian | None) -> Fields:
    def draws(group: str) -> dict[str, np.ndarray]:
        members = groups[group].values() if group in groups else ()
        return {x.attrs["site"]: np.concatenate(x.values) for x in members}

    attrs = groups["posterior"].attrs
    return {
        "method": attrs["method"],
        "verdict": read_verdict(attrs),
        "num_gradients": int(attrs.get("num_gradients", 0)),
        "call": attrs.get("call", ""),
        "steps": from_json(attrs.get("steps", "[]")),
        "num_chains": groups["posterior"].sizes["chain"],
        "samples": draws("posterior"),
        "statistics": draws("sample_stats"),
        "source": StoredSource(groups, json.loads(attrs["latent_sites"]), gaussian),
    }
