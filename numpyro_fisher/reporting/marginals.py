"""Plots of a posterior's marginals beside those of a reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage, special

from numpyro_fisher.diagnostics.diagnosis import Diagnosis
from numpyro_fisher.diagnostics.marginals import alarm_level, is_constant, robust_scale
from numpyro_fisher.reporting import canvas
from numpyro_fisher.reporting.canvas import ALARM, INK, OWN, REFERENCE, SERIES, Canvas

_BINS = 160
_SHADE: dict[str, Any] = {"color": REFERENCE, "alpha": 0.35, "lw": 0}


def worst(diagnosis: Diagnosis, count: int) -> list[str]:
    """The labels of the worst scalars, passing over constant ones."""
    table = diagnosis.table
    return [*table.index[(table.mcse > 0) | table.get("differs", False)][:count]] or [
        table.index[0]
    ]


def densities(diagnosis: Diagnosis, labels: Sequence[str]) -> Canvas:
    figure, axes = canvas.panels(len(labels), (3.0, 2.1))
    for own, name in zip(axes, labels, strict=True):
        sides = diagnosis.draws_of(name)
        edges = _edges(sides)
        heights, entries = [_density(x, edges) for x in sides], {}
        if len(edges) <= _BINS:
            entries["fit"] = own.stairs(heights[0], edges, color=OWN, lw=1.8, zorder=2)
            fills = [own.stairs(x, edges, fill=True, **_SHADE) for x in heights[1:]]
        else:
            middles = (edges[1:] + edges[:-1]) / 2
            entries["fit"] = own.plot(middles, heights[0], color=OWN, lw=1.8)[0]
            fills = [own.fill_between(middles, x, **_SHADE) for x in heights[1:]]
        entries |= zip(["reference"], fills, strict=False)
        own.set(yticks=[], ylim=(0, 1.25 * np.max(heights)))
        own.set_title(canvas.label(name), fontsize=10)
        own.spines["left"].set_visible(False)
        own.locator_params(axis="x", nbins=4)
        if own is axes[0] and len(sides) > 1:
            canvas.legend(own, entries, loc="upper right", ncols=2, handlelength=1, borderaxespad=0)
    return canvas.finished(figure)


def _is_whole(sides: list[np.ndarray]) -> bool:
    return all((x == x.round()).all() for x in sides)


def _edges(sides: list[np.ndarray]) -> np.ndarray:
    """Bins over the bulk of every side, however long its tails."""
    ends = []
    for draws in sides:
        low, centre, high = np.quantile(draws, [0.0005, 0.5, 0.9995])
        reach = 6 * robust_scale(draws[:, None])[0]
        ends += [max(low, centre - reach), min(high, centre + reach)]
    low, high = min(ends), max(ends)
    if _is_whole(sides) and high - low < _BINS / 2:
        return np.arange(np.floor(low) - 0.5, np.ceil(high) + 1)
    margin = 0.02 * (high - low) + 1e-9 * abs(high) + 1e-12
    return np.linspace(low - margin, high + margin, _BINS + 1)


def _density(draws: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """A kernel estimate that is reflected at the ends of the draws, where a support may end."""
    counts = np.histogram(draws, edges)[0] / len(draws)
    if is_constant(draws[:, None])[0] or len(edges) <= _BINS:
        return counts
    inside = (edges[1:] > draws.min()) & (edges[:-1] < draws.max())
    width = 1.06 * robust_scale(draws[:, None])[0] * len(draws) ** -0.2 / (edges[1] - edges[0])
    counts[inside] = ndimage.gaussian_filter1d(counts[inside], width, mode="reflect")
    return counts


def quantiles(diagnosis: Diagnosis, labels: Sequence[str]) -> Canvas:
    figure, (axes,) = canvas.panels()
    levels, entries = special.ndtr(np.linspace(-2.6, 2.6, 60)), {}
    axes.axline((0, 0), slope=1, color=INK, lw=0.8, ls=":")
    for i, name in enumerate(labels):
        own, reference = diagnosis.draws_of(name)
        centre, scale = np.median(reference), robust_scale(reference[:, None])[0] or 1.0
        x, y = ((np.quantile(side, levels) - centre) / scale for side in (reference, own))
        x, y = x[np.abs(x) < 6], y[np.abs(x) < 6]  # a long tail would squeeze the other lines
        entries[name] = axes.plot(x, y, color=SERIES[i % len(SERIES)], lw=1.4)[0]
    axes.set(xlabel="reference quantile (sds from its median)", ylabel="quantile of the fit")
    canvas.legend(axes, entries, loc="upper left")
    return canvas.finished(figure)


def errors(diagnosis: Diagnosis, labels: Sequence[str]) -> Canvas:
    figure, (axes,) = canvas.panels(size=(4.2, max(3.0, 1.2 + 0.2 * len(labels))))
    table, places = diagnosis.table.loc[labels], np.arange(len(labels))
    has_reference = "w1" in table
    floor = table.noise_floor if has_reference else table.mcse
    entries: dict[str, Any] = {
        "noise floor": axes.barh(
            places, floor.replace(np.inf, np.nan), 0.6, color=REFERENCE, alpha=0.35
        )
    }
    marks = {"bound on the mean": (table.error_bound, OWN)}
    if has_reference:
        reach = floor.replace(np.inf, np.nan) * alarm_level(len(diagnosis.table))
        entries["by chance"] = axes.barh(places, reach, 0.6, color=REFERENCE, alpha=0.15)
        marks = {
            "W1": (table.w1.mask(table.differs), OWN),
            "differs": (table.w1.where(table.differs), ALARM),
        }
    for name, (values, colour) in marks.items():
        if np.isfinite(values).any():
            entries[name] = axes.plot(
                values, places, "D" if colour == ALARM else "o", color=colour, ms=5
            )[0]
    if axes.get_xlim()[1] > 2:  # or one large error would flatten the rest
        axes.set_xscale("symlog", linthresh=0.1, linscale=0.5)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.margins(x=0.08)
    axes.set_yticks(places, [canvas.label(name) for name in labels])
    axes.set(
        xlim=(0, None),
        ylim=(len(labels) - 0.4, -0.6),
        xlabel="W1 from the reference (sds)" if has_reference else "error (sds)",
    )
    canvas.legend_above(
        axes, entries, ncols=4, columnspacing=0.8, handletextpad=0.3, handlelength=1
    )
    return canvas.finished(figure)
