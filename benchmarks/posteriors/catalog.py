"""Pair a NumPyro model with its posteriordb data and reference percentiles."""

import json
import os
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Data = dict[str, Any]


def database() -> Path:
    """The ``posterior_database`` directory of posteriordb, which $POSTERIORDB names."""
    if "POSTERIORDB" not in os.environ:
        raise SystemExit("Set POSTERIORDB to posteriordb's posterior_database directory.")
    return Path(os.environ["POSTERIORDB"])


def _read(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(archive.namelist()[0]))


@dataclass(frozen=True)
class Posterior:
    """One benchmark problem; run it as ``model(**kwargs())``."""

    name: str
    model: Callable[..., None]
    kwargs_fn: Callable[[Data], Data]  # posteriordb's data fields -> model arguments
    source: str  # "<data>-<model>", the posteriordb name that locates the files
    large: bool = False  # in the stress group rather than the accuracy group

    def kwargs(self) -> Data:
        """Keyword arguments of the model, as NumPy arrays and Python numbers."""
        stem = self.source.partition("-")[0]
        raw = _read(database() / "data/data" / f"{stem}.json.zip")
        return self.kwargs_fn(
            {k: np.asarray(v) if isinstance(v, list) else v for k, v in raw.items()}
        )

    def reference_draws(self) -> dict[str, np.ndarray]:
        """posteriordb's ten chains, end to end, by site."""
        chains = _read(database() / "reference_posteriors/draws/draws" / f"{self.source}.json.zip")
        columns: dict[str, list[np.ndarray]] = {}
        for label in chains[0]:  # every site is a scalar or a vector, in order
            columns.setdefault(label.partition("[")[0], []).append(
                np.ravel([c[label] for c in chains])
            )
        return {
            site: x[0] if site in chains[0] else np.column_stack(x) for site, x in columns.items()
        }


def percentiles() -> dict[str, Data]:
    """Each posterior's reference figures, a record for each scalar parameter.

    They summarise posteriordb's draws. Those of radon (sampled non-centred) and
    irt_2pl summarise 40,000 NUTS draws, with ESS above 3,000 and R-hat below 1.01.
    """
    return json.loads(Path(__file__).with_name("reference.json").read_text())


def error(samples: Mapping[str, np.ndarray], reference: Data) -> float:
    """The worst marginal Wasserstein-1 distance, in reference standard deviations."""
    levels = np.arange(1, 100) / 100
    distances = []
    for scalar in reference.values():
        draws = np.asarray(samples[scalar["site"]])[:, *scalar["index"]]
        gaps = np.abs(np.quantile(draws, levels) - scalar["percentiles"])
        distances.append(gaps.mean() / scalar["sd"])
    return float(np.max(np.nan_to_num(distances, nan=np.inf)))


def design(*columns: np.ndarray) -> np.ndarray:
    """A design matrix: a column of ones, then the given columns."""
    return np.column_stack([np.ones(len(columns[0])), *columns])


def floats(data: Data, *fields: str) -> Data:
    """The named fields as floating-point arrays."""
    return {field: np.asarray(data[field], dtype=float) for field in fields}
