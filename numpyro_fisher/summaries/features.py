"""What the network reads of a data set. None of it is trained, and all of it runs in float64.

A wide prior moves the data far more than its noise does. So each row is also given relative to
its own data set, which a network could not work out to the precision that the posterior has.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from numpyro_fisher.model.observations import Values
from numpyro_fisher.model.simulator.exchangeability import Layout
from numpyro_fisher.summaries.scales import Standard, both_ways, softened

_MOST_PATTERNS, _PATTERNS_AS_CONTEXT = 32, 12
_MOST_LAGS = 8
_FEW_ENTRIES = 32  # so many ordered entries also go to the network one by one
_MOST_SORTED_ROWS = 128
_FITTED_VALUES = 2**17


class Inputs(NamedTuple):
    overall: Any  # (data sets, features)
    rows: list[Any]  # for each table, (data sets, rows, features)


class Table(NamedTuple):
    """Sites as rows and columns. Arrays have an entry for each column."""

    layout: Layout
    unit: np.ndarray  # positive and skewed columns become asinh(x / unit); 0 for the others
    standard: Standard
    spread: np.ndarray  # within a typical data set
    patterns: np.ndarray  # (entries, count): the directions in which ordered data sets differ most
    context: np.ndarray  # (rows, features): what sets each ordered row apart

    @classmethod
    def of(cls, layout: Layout, data: Values, rng: np.random.Generator) -> Self:
        raw = _as_table(layout, data)
        some = raw[: max(_FITTED_VALUES // raw[0].size, 128)]
        unit = np.array([_logarithmic_unit(column.ravel()) for column in some.T])
        standard = Standard.of(_linked(some, unit).reshape(-1, len(unit)))
        values = standard(_linked(raw, unit))
        spreads = np.abs(values - values.mean(1, keepdims=True)).mean(1)
        spread = np.median(spreads, 0)
        spread = np.where(spread > 1e-12, spread, np.maximum(spreads.mean(0), 1e-12))
        if layout.is_exchangeable:
            return cls(layout, unit, standard, spread, np.zeros((0, 0)), np.zeros((0, 0)))
        patterns, rows = _patterns(values.reshape(len(values), -1), rng), raw.shape[1]
        loadings = patterns.reshape(rows, len(unit), patterns.shape[1]).swapaxes(1, 2)
        residuals = np.abs(_split(values, patterns)[1])
        spread = np.maximum(np.median(residuals.mean(1), 0), 1e-6 * spread)
        context = np.column_stack(
            [
                np.linspace(0, 1, rows),
                np.median(values, 0).mean(1),
                np.log(np.median(residuals, 0).mean(1) + 1e-3 * spread.mean()),
                loadings.reshape(rows, loadings[0].size)[:, :_PATTERNS_AS_CONTEXT],
            ]
        )
        context = (context - context.mean(0)) / np.maximum(
            context.std(0), 0.1 * np.abs(context).mean(0) + 1e-12
        )
        return cls(layout, unit, standard, spread, patterns, softened(context))

    def read(self, data: Values) -> tuple[np.ndarray, np.ndarray]:
        """The figures of each whole data set, not yet scaled, and the features of each row."""
        raw = _as_table(self.layout, data)
        values = self.standard(_linked(raw, self.unit))
        count, rows, columns = values.shape
        if rows == 1:
            return values[:, 0], np.zeros((count, 0, 0), np.float32)
        # With the rows last, NumPy sorts and sums them several times faster.
        values = np.ascontiguousarray(values.swapaxes(1, 2))
        ranked = np.sort(values)
        median = (ranked[..., (rows - 1) // 2] + ranked[..., rows // 2]) / 2
        overall = [median, _mean(ranked), ranked[..., 0], ranked[..., -1]]
        if self.unit.any():
            overall.append(self.standard(_linked(raw.mean(1), self.unit)))
        if self.layout.is_exchangeable:
            values = ranked if columns == 1 else values
            residuals = values - median[..., None]
        else:
            weights, residuals = _split(values.swapaxes(1, 2), self.patterns)
            residuals = residuals.swapaxes(1, 2)
            overall += [weights, *[values.reshape(count, -1)] * (raw[0].size <= _FEW_ENTRIES)]
        residuals = residuals / self.spread[:, None]
        size = _mean(np.abs(residuals)) + 1e-3
        sd = np.sqrt(np.maximum(_mean(residuals**2) - _mean(residuals) ** 2, 0)) + 1e-3
        overall += [np.log(size), np.log(sd)]
        parts = [values, residuals, residuals / size[..., None]]
        if not self.layout.is_exchangeable:
            centred = values - median[..., None]
            overall += [*_autocorrelations(centred), *_autocorrelations(residuals)]
            padded = np.pad(parts[2], ((0, 0), (0, 0), (2, 0)))
            parts += [padded[..., 1:-1], padded[..., :-2]]
        features = np.concatenate(parts, axis=1, dtype=np.float32, casting="unsafe")
        features = 2 * np.arcsinh(np.clip(features, -1e30, 1e30) / 2)
        if self.layout.is_exchangeable and columns == 1 and rows > _MOST_SORTED_ROWS:
            edges = np.linspace(0, rows, _MOST_SORTED_ROWS + 1).astype(int)
            features = np.add.reduceat(features, edges[:-1], axis=2) / np.diff(edges).astype("f")
        return np.hstack(overall), np.ascontiguousarray(features.swapaxes(1, 2))


class Reader(NamedTuple):
    tables: list[Table]
    standard: Standard

    @classmethod
    def of(cls, layouts: list[Layout], data: Values, rng: np.random.Generator) -> Self:
        tables = [Table.of(layout, data, rng) for layout in layouts]
        return cls(tables, Standard.of(np.hstack([table.read(data)[0] for table in tables])))

    def __call__(self, data: Values) -> Inputs:
        overall, rows = zip(*(table.read(data) for table in self.tables), strict=True)
        return Inputs(both_ways(self.standard(np.hstack(overall))), list(rows))


def _as_table(layout: Layout, data: Values) -> np.ndarray:
    """Shaped (data sets, rows, columns). Squares of larger values would overflow."""
    parts = [np.moveaxis(data[name][..., None], axis + 1, 1) for name, axis in layout.axes.items()]
    table = np.concatenate([x.reshape(*x.shape[:2], -1) for x in parts], axis=2, dtype=float)
    return np.clip(table, -1e100, 1e100)


def _mean(values: np.ndarray) -> np.ndarray:
    return np.einsum("...i->...", values) / values.shape[-1]


def _logarithmic_unit(values: np.ndarray) -> float:
    """Where a column's logarithm should flatten out, or 0 if it is better left linear."""
    if (
        values.min() < 0
        or not values.max() > 1.0001 * values.min()
        or len(np.unique(values[:999])) <= 2
    ):
        return 0.0
    unit = np.quantile(values[values > 0], 0.001)
    log_slope = -np.log(np.hypot(values, unit)).mean()
    gain = np.log(values.std() / np.arcsinh(values / unit).std()) + log_slope
    return float(unit) if gain > 0.02 else 0.0  # in the log likelihood of a Gaussian


def _linked(values: np.ndarray, unit: np.ndarray) -> np.ndarray:
    if not unit.any():
        return values
    is_linked = unit > 0
    in_units = values / np.where(is_linked, unit, 1)
    return np.where(is_linked, np.arcsinh(in_units), values)


def _patterns(flat: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The principal axes that stand clear of the noise. For a regression they span its design."""
    flat, axes = softened(flat / 4), np.zeros((flat.shape[1], 0))
    for _ in range(2):  # Each data set counts by its precision, which the first pass shows.
        noise = np.linalg.norm(_split(flat, axes)[1], axis=1, keepdims=True)
        axes = _clear_axes(flat / (noise + 0.1 * np.median(noise) + 1e-100), rng)
    return axes


def _clear_axes(flat: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    count, size = flat.shape
    axes = rng.standard_normal((size, min(size, _MOST_PATTERNS + 8)))
    for _ in range(3):
        axes = np.linalg.qr(flat.T @ (flat @ axes)).Q
    _, lengths, turn = np.linalg.svd(flat @ axes, full_matrices=False)
    variances = lengths[: min(_MOST_PATTERNS, size // 2)] ** 2
    noise = ((flat**2).sum() - np.cumsum(variances)) / (size - 1 - np.arange(len(variances)))
    is_clear = variances > 1.5 * (1 + np.sqrt(size / count)) ** 2 * noise
    return axes @ turn[: np.flatnonzero(is_clear).max(initial=-1) + 1].T


def _split(values: np.ndarray, patterns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight of each pattern in each data set, and what is left."""
    weights = values.reshape(len(values), -1) @ patterns
    return weights, values - (weights @ patterns.T).reshape(values.shape)


def _autocorrelations(series: np.ndarray) -> list[np.ndarray]:
    total = np.vecdot(series, series) + 1e-300
    lags = range(1, min(_MOST_LAGS, series.shape[-1] // 4) + 1)
    return [np.vecdot(series[..., lag:], series[..., :-lag]) / total for lag in lags]
