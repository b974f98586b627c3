"""The result of score matching and of gradient-EM."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from numpyro_fisher.core.errors import quoted
from numpyro_fisher.core.options import select_sites
from numpyro_fisher.core.sampling_distribution import CRITICAL_VALUE, Intervals
from numpyro_fisher.results import inference_data, storage
from numpyro_fisher.results.printing import PRINTED_ROWS
from numpyro_fisher.results.result import Result, read_only
from numpyro_fisher.results.sources import ModelSource, StoredSource, nesting
from numpyro_fisher.results.summary import scalar_columns
from numpyro_fisher.results.verdict import Verdict
from numpyro_fisher.scoring.columns import Supports
from numpyro_fisher.scoring.scores import Scores, from_json

GROUP, _COVARIANCE = "estimate", "estimate_covariance"
_OF_EM = ("latent_variables", "notes", "fractions", "iterations")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Estimate(Result):
    """A point estimate with its standard errors, and the verdict on them.

    Its draws come from the estimator's sampling distribution, which is built in
    unconstrained space, and not from a posterior.

    Attributes
    ----------
    method
        What made the estimate.
    verdict
        Whether to trust it.
    values
        The estimate as plain arrays, with one entry for each array of a nested param.
    latent_variables
        The sites that were averaged over, and not estimated.
    notes
        How the fit was made, where that is not the usual way.
    """

    method: str
    verdict: Verdict
    values: Mapping[str, np.ndarray]
    source: ModelSource | StoredSource
    find_intervals: Callable[[], Intervals | None]
    find_samples: Callable[[], Mapping[str, np.ndarray]]
    find_scores: Callable[[Supports], Scores]
    num_chains: int = 1
    call: str = ""
    latent_variables: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    fractions: tuple[float, ...] = ()  # of missing information; none if nothing is hidden
    iterations: tuple[tuple[str, int, float], ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", read_only(self.values))

    @property
    def params(self) -> dict[str, Any]:
        """The constrained estimate by site, as ``Predictive(params=...)`` takes it."""
        return self.source.nested(self.values)

    @property
    def standard_errors(self) -> dict[str, Any]:
        """Shaped like ``params``; NaN where there are none. 1.96 of them span a 95% interval."""
        return self.source.nested(self._errors)

    @property
    def covariance(self) -> np.ndarray:
        """Of the constrained parameters, flattened in the order of ``summary()``."""
        return self._intervals.covariance

    @property
    def missing_information(self) -> np.ndarray:
        """The fraction of information missing in each principal direction, largest first."""
        return np.array(self.fractions) if self.fractions else np.zeros(self._size)

    @property
    def history(self) -> pd.DataFrame:
        """For each EM iteration: its kind, its draws, and the standard errors left to move."""
        return pd.DataFrame(list(self.iterations), columns=["step", "draws", "remaining"])

    def summary(self, sites: Sequence[str] | None = None) -> pd.DataFrame:
        """The estimate, its standard error and a 95% interval in the support, for each scalar."""
        return self._table(select_sites(sites, self.values), None)

    @cached_property
    def _intervals(self) -> Intervals:
        if (intervals := self.find_intervals()) is not None:
            return Intervals(**read_only(intervals._asdict()))
        size = self._size
        return Intervals(np.broadcast_to(np.nan, (size, size)), np.full((2, size), np.nan))

    @property
    def _size(self) -> int:
        return sum(x.size for x in self.values.values())

    @cached_property
    def _errors(self) -> Mapping[str, np.ndarray]:
        return self._split_by_site(np.sqrt(np.diag(self.covariance)))

    def _split_by_site(self, flat: np.ndarray) -> Mapping[str, np.ndarray]:
        parts = np.split(flat, np.cumsum([x.size for x in self.values.values()])[:-1])
        pairs = zip(self.values.items(), parts, strict=True)
        return read_only({name: part.reshape(x.shape) for (name, x), part in pairs})

    @cached_property
    def _draws(self) -> Mapping[str, np.ndarray]:
        return read_only(self.find_samples())

    def _table(self, names: list[str], limit: int | None) -> pd.DataFrame:
        lower, upper = map(self._split_by_site, self._intervals.bounds)
        columns = {"estimate": self.values, "se": self._errors, "2.5%": lower, "97.5%": upper}
        stacked = {n: np.stack([column[n] for column in columns.values()]) for n in names}
        labels, arrays = scalar_columns(stacked, limit)
        table = dict(zip(columns, arrays, strict=True))
        return pd.DataFrame(table, index=labels)

    def _preview(self) -> tuple[str, pd.DataFrame, int]:
        latents = quoted(self.latent_variables, limit=10) or "none"
        split = f"Parameters: {quoted(self.params, limit=10)}. Latent variables: {latents}."
        header = "\n".join([f"{self.method} estimate", str(self.verdict), split, *self.notes])
        return header, self._table(list(self.values), PRINTED_ROWS), self._size

    def row_scores(self, standardize: bool = True, supports: Supports | None = None) -> Scores:
        return super().row_scores(True, supports)  # an estimate keeps its own setting

    def _score(self, source: ModelSource, standardize: bool, supports: Supports) -> Scores:
        return self.find_scores(supports)

    def _contents(self) -> inference_data.Contents:
        attributes = {"draws": "sampling distribution of the estimator, not a posterior"}
        attributes |= {name: json.dumps(getattr(self, name)) for name in _OF_EM}
        return inference_data.Contents(
            self, {}, attributes | nesting(self.params), {GROUP: self.values}
        )

    def _groups(self, *args: Any, **options: Any) -> inference_data.Groups:
        import xarray

        groups = super()._groups(*args, **options)
        if not np.isnan(self._intervals.bounds).all():
            covariance, bounds = self._intervals
            groups[_COVARIANCE] = xarray.Dataset(
                {
                    "covariance": (("parameter", "other_parameter"), covariance.copy()),
                    "interval": (("bound", "parameter"), bounds.copy()),
                }
            )
        return groups

    @classmethod
    def _unpacked(cls, groups: inference_data.Groups) -> Self:
        fields, stored = storage.fields(groups, None), groups.get(_COVARIANCE)
        values = storage.by_site(groups[GROUP])
        return cls(
            method=fields["method"],
            verdict=fields["verdict"],
            call=fields["call"],
            values=values,
            source=fields["source"],
            find_intervals=lambda: None if stored is None else _read_intervals(stored, values),
            find_samples=lambda: fields["samples"],
            find_scores=fields["source"].scores,
            **{name: from_json(groups["posterior"].attrs.get(name, "[]")) for name in _OF_EM},
        )


def _read_intervals(dataset: Any, values: Mapping[str, np.ndarray]) -> Intervals:
    covariance = dataset["covariance"].values
    if "interval" in dataset:
        return Intervals(covariance, dataset["interval"].values)
    # Earlier files hold only the covariance, from which their symmetric intervals were computed.
    centres = np.concatenate([x.ravel() for x in values.values()])
    half_widths = CRITICAL_VALUE * np.sqrt(np.diag(covariance))
    return Intervals(covariance, np.stack([centres - half_widths, centres + half_widths]))
