"""A fit's score of each row: all that a comparison needs, with or without the model."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from numpyro_fisher.scoring.columns import Column, Support
from numpyro_fisher.scoring.description import describe_score
from numpyro_fisher.scoring.log_predictive import LogPredictive
from numpyro_fisher.scoring.terms import Terms


@dataclass(frozen=True, eq=False, kw_only=True)
class Scores:
    """Arrays have an entry for each row that counts, and describe one sighting of that row."""

    held_out: Mapping[str, Callable[[], np.ndarray]]  # by correction, each computed on demand
    advised: str  # the correction that suits this many rows and parameters
    fitted: np.ndarray
    counts: np.ndarray
    columns: tuple[Column, ...]
    standardize: bool
    is_ordered: bool
    mcse: float = 0.0
    reasons: tuple[str, ...] = ()  # not to trust these scores, beyond the fit's own
    notes: tuple[str, ...] = ()
    get_log_predictive: Callable[[], LogPredictive | None] = lambda: None

    @classmethod
    def of(cls, terms: Terms, **fields: Any) -> Scores:
        fields["notes"] = (*fields.get("notes", ()), *describe_score(terms))
        return cls(
            counts=terms.counts[terms.counted_rows],
            columns=tuple(column for own in terms.columns for column in own),
            standardize=terms.standardize,
            is_ordered=terms.is_ordered,
            **fields,
        )

    def to_dataset(self) -> Any:
        import xarray

        arrays = {"in_sample": self.fitted, "count": self.counts}
        arrays |= {name: compute() for name, compute in self.held_out.items()}
        if (log_predictive := self.get_log_predictive()) is not None:
            arrays |= log_predictive._asdict()
        kept = ("advised", "columns", "standardize", "is_ordered", "mcse", "reasons", "notes")
        return xarray.Dataset(
            {name: ("scored_row", np.array(values)) for name, values in arrays.items()},
            attrs={name: json.dumps(getattr(self, name)) for name in kept},
        )

    @classmethod
    def from_dataset(cls, dataset: Any) -> Scores:
        fields = {name: from_json(text) for name, text in dataset.attrs.items()}
        fields["columns"] = tuple(
            Column(*c)._replace(support=Support(*c[3])) for c in fields["columns"]
        )
        arrays = {name: array.values for name, array in dataset.items()}
        fitted, counts = arrays.pop("in_sample"), arrays.pop("count")
        if "log_density" in arrays:
            log_predictive = LogPredictive(*map(arrays.pop, LogPredictive._fields))
            fields["get_log_predictive"] = lambda: log_predictive
        held_out = {name: partial(np.array, values) for name, values in arrays.items()}
        return cls(held_out=held_out, fitted=fitted, counts=counts, **fields)


def from_json(text: str) -> Any:
    """With tuples in place of lists."""
    return _tuples(json.loads(text))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
