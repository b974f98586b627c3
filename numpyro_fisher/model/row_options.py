"""The options that say how observed sites are laid out in rows, and how they are scored."""

import numbers
from collections.abc import Mapping
from dataclasses import replace

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.options import check_choice
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.sites import Site

RowAxis = int | Mapping[str, int] | None


def validate_row_options(row_axis: RowAxis, scoring: str) -> None:
    check_choice("scoring", scoring, ("auto", "joint", "conditional"))
    axes = row_axis.values() if isinstance(row_axis, Mapping) else [row_axis]
    is_valid = all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in axes)
    if row_axis is not None and not is_valid:
        raise ValueError(
            f"row_axis must be an integer, or a dictionary of them by site, not {row_axis!r}."
        )


def apply_row_options(model: Model, row_axis: RowAxis, scoring: str) -> Model:
    """The model with these options on its observed sites. One integer applies where it can."""
    observed = model.survey.observed
    if row_axis is None or isinstance(row_axis, Mapping):
        axes = dict(row_axis or {})
    else:
        names = [name for name, site in observed.items() if _has_axis(site, row_axis)]
        axes = dict.fromkeys(names or observed, row_axis)
    if unknown := [name for name in axes if name not in observed]:
        raise ModelError(
            f"row_axis names {quoted(unknown)}, but the observed sites are {quoted(observed, 20)}."
        )
    sites = {name: replace(site, scoring=scoring) for name, site in observed.items()}
    for name, axis in axes.items():
        shape = get_row_shape(sites[name])
        if not _has_axis(sites[name], axis):
            raise ModelError(f"row_axis is {axis}, but site {name!r} has the batch shape {shape}.")
        sites[name] = replace(sites[name], row_axis=int(axis) % len(shape))
    return Model(model.bound, replace(model.survey, observed=sites))


def get_row_shape(site: Site) -> tuple[int, ...]:
    """The axes along which a site's rows may run."""
    return site.batch_shape or site.shape


def _has_axis(site: Site, axis: int) -> bool:
    return -len(get_row_shape(site)) <= axis < len(get_row_shape(site))
