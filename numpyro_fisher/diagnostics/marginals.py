"""Distances between two samples of each scalar, beside what their noise alone would give."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import special

from numpyro_fisher.results.draws import Sample

_NUMBERS_AT_ONCE = 500_000
_SPACINGS = 100
_CONSTANT = 1e-6  # relative; float32 leaves this much jitter on a correlation matrix's diagonal
_GAP_IN_FLOORS = 1.45  # which gives Kolmogorov's statistic about the same rate of false alarms
_FALSE_ALARMS = 0.01  # for a whole table


def is_constant(columns: np.ndarray) -> np.ndarray:
    """Or varies by rounding alone, among a handful of values."""
    low, high = columns.min(0), columns.max(0)
    found = high - low <= _CONSTANT * np.abs(high)
    for i in np.flatnonzero(found & (high > low)):
        found[i] = high[i] - low[i] < 1e-14 * abs(high[i]) or len(np.unique(columns[:, i])) < 20
    return found


def robust_scale(columns: np.ndarray) -> np.ndarray:
    """The smaller of the sd and IQR / 1.349, so that heavy tails hide nothing."""
    low, high = np.quantile(columns, [0.25, 0.75], axis=0)
    sd = columns.std(0, ddof=1)
    return np.where(high > low, np.minimum(sd, (high - low) / 1.349), sd)


def distances(
    own: np.ndarray, reference: np.ndarray, own_ess: np.ndarray, reference_ess: np.ndarray
) -> dict[str, np.ndarray]:
    """For each column, in units of the reference's scale."""
    import ot

    own, reference = np.sort(own, 0), np.sort(reference, 0)
    is_fixed, size = is_constant(reference), np.abs(reference[0])
    agrees = is_fixed & (np.abs(own[[0, -1]] - reference[0]).max(0) <= 2 * _CONSTANT * size + 1e-12)
    scale = np.where(agrees, np.inf, np.where(is_fixed, 0.0, robust_scale(reference)))
    noise = np.hypot(_noise(own, own_ess), _noise(reference, reference_ess))
    raw = {
        "w1": ot.wasserstein_1d(own, reference, p=1, require_sort=False),
        "w2": np.sqrt(ot.wasserstein_1d(own, reference, p=2, require_sort=False)),
        "noise_floor": noise[0],
        "w2_floor": noise[1],
        "mean_error": own.mean(0) - reference.mean(0),
    }
    found = {name: np.where(x == 0, 0.0, x / scale) for name, x in raw.items()}
    ratio = np.where(
        is_fixed & is_constant(own), 1.0, own.std(0, ddof=1) / reference.std(0, ddof=1)
    )
    # Heavy tails swamp W1, but not the largest gap between the two cdfs.
    gaps = np.array([_largest_gap(*pair) for pair in zip(own.T, reference.T, strict=True)])
    gaps /= np.sqrt(1 / own_ess.min(0) + 1 / reference_ess.min(0))
    excess = np.fmax(raw["w1"] / noise[2], _GAP_IN_FLOORS * gaps * (found["w1"] > 0.01))
    return found | {"sd_ratio": ratio, "excess": np.where(agrees, 0.0, excess)}


def _largest_gap(own: np.ndarray, reference: np.ndarray) -> float:
    both = np.concatenate([own, reference])
    first, second = (x.searchsorted(both, "right") / len(x) for x in (own, reference))
    return np.abs(first - second).max()


def alarm_level(count: int) -> float:
    """The multiple of its noise floor that the worst of this many honest distances stays under.

    A large W1 between honest samples is mostly a shift of the mean, 1.29 of which make a floor.
    """
    return 0.5 - special.ndtri(_FALSE_ALARMS / (2 * max(count, 1))) / 1.29


def _noise(ordered: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """The expected W1 and W2 between a sample and its own distribution, and a cautious W1.

    Its cdf's error at the level u has variance u (1 - u) / ess, and both follow from that.
    """
    count = len(ordered)
    levels = np.arange(1, count) / count
    first = np.sqrt(2 / np.pi * levels * (1 - levels)) @ np.diff(ordered, axis=0)
    ranks = np.unique(np.round((count - 1) * np.sin(np.linspace(0, np.pi / 2, _SPACINGS)) ** 2))
    middles = (ranks[1:] + ranks[:-1] + 1) / (2 * count)
    weights = middles * (1 - middles) * count / (np.diff(ranks) + 1)
    second = np.sqrt(weights @ np.diff(ordered[ranks.astype(int)], axis=0) ** 2)
    return np.stack([first, second, first]) / np.sqrt([ess[1], ess[1], ess.min(0)])


def paired_columns(
    sample: Sample, reference: Sample, sites: Sequence[str]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    width = max(_NUMBERS_AT_ONCE // max(sample.count, reference.count), 1)
    return zip(sample.columns(sites, width), reference.columns(sites, width), strict=True)


def table(sample: Sample, reference: Sample | None, sites: Sequence[str]) -> pd.DataFrame:
    """A row for each scalar. ``mcse`` is the Monte Carlo error of its mean, in sds."""
    parts = []
    for own, other in paired_columns(sample, reference or sample, sites):
        ess = sample.ess(own)
        found = {} if reference is None else distances(own, other, ess, reference.ess(other))
        parts.append(pd.DataFrame(found | {"mcse": ~is_constant(own) / np.sqrt(ess[0])}))
    whole = pd.concat(parts, ignore_index=True)
    if reference is not None:
        whole.insert(6, "differs", whole.pop("excess") > alarm_level(len(whole)))
    return whole
