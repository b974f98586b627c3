"""Reading a table of continuous data, and the scales on which a network sees it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model.containers import convert_to_array, is_complex

LEAST_ROWS, MOST_COLUMNS = 50, 4096


def as_floats(rows: Any) -> np.ndarray:
    if is_complex(convert_to_array(rows)):
        raise ModelError("The rows are complex. Pass .real and .imag as separate columns.")
    try:
        if isinstance(rows, pd.DataFrame | pd.Series):
            rows = rows.to_numpy(float, na_value=np.nan)
        values = np.ma.filled(np.ma.array(rows, float), np.nan)
    except (TypeError, ValueError) as error:
        is_table = isinstance(rows, pd.DataFrame)
        text = quoted(map(str, rows.select_dtypes(exclude=["number", "bool"]))) if is_table else ""
        raise ModelError(
            f"The rows must be an array of numbers, with NaN for gaps: {error}."
            + f" Drop or convert column {text}." * bool(text)
        ) from error
    if np.isinf(values).any():
        place = tuple(np.argwhere(np.isinf(values))[0].tolist())
        raise ModelError(f"The rows hold infinity at index {place}. Use NaN for a missing value.")
    return values


@dataclass(frozen=True)
class Columns:
    shape: tuple[int, ...]  # of one row
    names: tuple[str, ...]  # of a DataFrame's columns
    centre: np.ndarray
    scale: np.ndarray  # zero for a constant column, which the network never sees

    @classmethod
    def of(cls, rows: Any) -> Columns:
        values = np.atleast_1d(as_floats(rows))
        flat = values.reshape(len(values), int(np.prod(values.shape[1:])))
        names = tuple(map(str, getattr(rows, "columns", ())))
        if (count := (~np.isnan(flat)).any(1).sum()) < LEAST_ROWS or flat.shape[1] > MOST_COLUMNS:
            raise ModelError(
                f"There are {count:,} rows with data, of {flat.shape[1]:,} columns. A score "
                f"network needs at least {LEAST_ROWS} rows, and takes up to {MOST_COLUMNS:,} "
                "columns. Put rows first, and for fewer use ScoreMatching on a small model."
            )
        if len(empty := np.flatnonzero((~np.isnan(flat)).sum(0) < 2)):
            shown = quoted(names[i] if names else str(i) for i in empty)
            raise ModelError(f"Column {shown} has under two values. Drop it.")
        span = np.nanmax(flat, 0) - np.nanmin(flat, 0)
        if not span.any():
            raise ModelError(
                "Every column is constant, so there is nothing to learn. Check the rows."
            )
        # A column that is seldom off its usual value would otherwise stray by many sds.
        scale = np.maximum(np.nanstd(flat, 0), span / 4) * (span > 0)
        return cls(
            values.shape[1:],
            names,
            np.where(span > 0, np.nanmean(flat, 0), np.nanmax(flat, 0)),
            scale,
        )

    @property
    def varies(self) -> np.ndarray:
        return self.scale > 0

    def read(self, rows: Any) -> tuple[np.ndarray, tuple[int, ...]]:
        """One row or many, flat, with the shape that they came in."""
        names = tuple(map(str, rows.columns)) if isinstance(rows, pd.DataFrame) else ()
        if isinstance(rows, pd.Series) and self.names and set(map(str, rows.index)) & {*self.names}:
            names = tuple(map(str, rows.index))
        if names and self.names and names != self.names:
            raise ModelError(
                f"These rows have the columns {quoted(names, 20)}, and the model was trained on "
                f"{quoted(self.names, 20)}. Pass those, in that order."
            )
        values = as_floats(rows)
        if values.shape[values.ndim - len(self.shape) :] != self.shape:
            raise ModelError(
                f"These rows have shape {values.shape}, and each should have shape {self.shape}. "
                "Put rows first, with NaN for the columns that they lack."
            )
        return values.reshape(-1, len(self.scale)), values.shape

    def standardised(self, flat: np.ndarray) -> np.ndarray:
        return ((flat - self.centre)[:, self.varies] / self.scale[self.varies]).astype(np.float32)

    def restored(self, standardised: np.ndarray) -> np.ndarray:
        flat = np.tile(self.centre, (len(standardised), 1))
        flat[:, self.varies] += standardised * self.scale[self.varies]
        return flat
