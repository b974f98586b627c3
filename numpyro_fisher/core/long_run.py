"""The long-run variance of each column of a series, with the uncertainty of its estimate."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft, special

MIN_EFFECTIVE_ROW_COUNT = 10
_FALSE_POSITIVE_RATE = 0.02  # over all columns
_MIN_ROW_COUNT = 12
_MAX_SELECTION_RATIO = 6  # of standard errors
_WINDOW_RATIO = 6
_PERSISTENCE_RATIO = 5
_MAX_UNBLOCKED_LENGTH = 2000
_AR_FRACTIONS = np.array([1.0, 0.9, 0.7, 0.5, 0.3, 0.15, 0.07, 0.03, 0.01, 0.003, 0.001])
_MEMORY_EXPONENTS = np.array([0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4])
_Z = special.ndtri(0.975)


class SerialDependence(NamedTuple):
    """Each array has an entry for each column."""

    variance_ratios: np.ndarray  # to independent rows, such that 1.96 standard errors cover 95%
    effective_row_counts: np.ndarray  # infinite where no dependence was detected


class _SpectrumGrid(NamedTuple):
    bin_edges: np.ndarray
    spectra: np.ndarray  # (candidates, bins)
    long_run_variances: np.ndarray
    dependent_fractions: np.ndarray  # of the variance; the remainder is white noise
    log_priors: np.ndarray


def estimate_serial_dependence(series: np.ndarray, is_scale: np.ndarray) -> SerialDependence:
    """Fit a spectrum to each autocorrelated column of the centred ``series``.

    A weak drift in a column with ``is_scale`` is heteroscedasticity along the rows. It increases
    that column's variance ratio, and is not counted in the effective rows.
    """
    row_count, column_count = series.shape
    ratios, effective_counts = np.ones(column_count), np.full(column_count, np.inf)
    if row_count < _MIN_ROW_COUNT or not column_count:
        return SerialDependence(ratios, effective_counts)
    z_scores = np.array([_compute_autocorrelation_z_score(column) for column in series.T])
    threshold = -special.ndtri(_FALSE_POSITIVE_RATE / column_count)
    if z_scores.max() <= threshold:
        return SerialDependence(ratios, effective_counts)
    # Once one column shows dependence, a weaker signal in another is probably real.
    is_dependent = z_scores > threshold - 2
    for index in np.flatnonzero(is_dependent):
        ratios[index], median_ratio, fraction = _fit_spectrum(series[:, index])
        if z_scores[index] > threshold and (fraction > 0.5 or not is_scale[index]):
            effective_counts[index] = row_count / max(median_ratio, 1.0)
    # Each persistent parameter absorbs low frequencies, which hides dependence. Three effective
    # rows for each follow the growth of a unit-root test's critical value with the regressors.
    persistent_count = np.sum(effective_counts < _PERSISTENCE_RATIO * MIN_EFFECTIVE_ROW_COUNT)
    effective_counts = np.maximum(effective_counts - 3 * max(persistent_count - 1, 0), 1.0)
    # A series that only just exceeds the minimum is likely to have underestimated its dependence.
    margin = max(1 - MIN_EFFECTIVE_ROW_COUNT / effective_counts.min(), 1 / _MAX_SELECTION_RATIO)
    ratios = np.where(is_dependent, np.maximum(ratios, 1.0) / margin**2, 1.0)
    return SerialDependence(ratios, effective_counts)


def _compute_autocorrelation_z_score(column: np.ndarray) -> float:
    """The largest Wald statistic over windows of preceding rows."""
    z_score, width = _compute_wald_statistic(column, 1), _WINDOW_RATIO
    while width <= len(column) // _WINDOW_RATIO:
        if len(column) > _MAX_UNBLOCKED_LENGTH:  # sums of blocks keep the total cost linear
            column, width = np.add.reduceat(column, np.arange(0, len(column), width)), 1
        # The penalty allows for testing several widths.
        z_score = max(z_score, _compute_wald_statistic(column, width) - 0.5)
        width *= _WINDOW_RATIO
    return z_score


def _compute_wald_statistic(column: np.ndarray, width: int) -> float:
    """Of the regression on the sum of ``width`` preceding rows, with an HC3 standard error."""
    lagged = np.append(0.0, column[:-1])
    if width > 1:
        totals = np.cumsum(lagged)
        lagged = totals - np.append(np.zeros(width), totals[:-width])
    if (product := column @ lagged) <= 0:
        return 0.0
    squares = lagged**2
    residuals = column - product / squares.sum() * lagged
    residuals /= 1 + 1e-9 - squares / squares.sum()
    return product / (math.sqrt(squares @ residuals**2) + 1e-300)


def _fit_spectrum(column: np.ndarray) -> tuple[float, float, float]:
    """The calibrated variance ratio, the median ratio, and the mean dependent fraction.

    Whittle's likelihood weights the grid. Averaging over it, instead of taking its maximum, gives
    the interval the heavy tails of a t with few effective rows.
    """
    grid = _build_spectrum_grid(len(column))
    periodogram, bin_sizes = fft.dct(column, norm="ortho")[1:] ** 2, np.diff(grid.bin_edges)
    power = np.add.reduceat(periodogram, grid.bin_edges[:-1] - 1) / periodogram.sum()
    scales = (power / grid.spectra).sum(1)
    deviances = bin_sizes.sum() * np.log(scales) + np.log(grid.spectra) @ bin_sizes
    weights = special.softmax(grid.log_priors - deviances / 2)
    is_plausible = weights > 1e-5
    ratios, weights = (scales * grid.long_run_variances)[is_plausible], weights[is_plausible]
    weights /= weights.sum()
    candidates = np.geomspace(ratios.min(), ratios.max(), 40)
    coverage = special.ndtr(_Z * np.sqrt(candidates[:, None] / ratios)) @ weights
    return (
        float(np.interp(0.975, coverage, candidates)),
        float(np.quantile(ratios, 0.5, weights=weights, method="inverted_cdf")),
        float(weights @ grid.dependent_fractions[is_plausible]),
    )


@lru_cache(maxsize=4)
def _build_spectrum_grid(row_count: int) -> _SpectrumGrid:
    """Spectra of an AR(1) plus white noise, then of long-memory noise, in geometric bins."""
    log_count = math.log(row_count)
    edges = np.unique(np.geomspace(1, row_count, round(6 * log_count)).round().astype(int))
    frequencies = np.pi * (edges[:-1] + edges[1:] - 1) / (2 * row_count)
    rho = np.exp(-np.geomspace(1.5 / row_count, 3.5, round(8 * log_count)))[:, None]
    ar_spectra = (1 - rho**2) / (1 - 2 * rho * np.cos(np.append(0, frequencies)) + rho**2)
    fractions = np.repeat(_AR_FRACTIONS, len(rho))
    mixed = 1 + fractions[:, None] * (np.tile(ar_spectra, (len(_AR_FRACTIONS), 1)) - 1)
    d = _MEMORY_EXPONENTS
    memory_variances = special.gamma(1 - 2 * d) * np.sinc(d) / (1 + 2 * d) * row_count ** (2 * d)
    # The three families, AR(1), AR(1) plus noise and long memory, have priors of 6:3:1.
    ar_priors = np.where(fractions == 1, 6, 3 / (len(_AR_FRACTIONS) - 1)) / len(rho)
    return _SpectrumGrid(
        edges,
        np.vstack([mixed[:, 1:], (2 * np.sin(frequencies / 2)) ** (-2 * d[:, None])]),
        np.append(mixed[:, 0], memory_variances),
        np.append(fractions, d),
        np.log(np.append(ar_priors, np.full(len(d), 1 / len(d)))),
    )
