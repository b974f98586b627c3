"""Plots of a comparison."""

import numpy as np
import pandas as pd

from numpyro_fisher.reporting import canvas
from numpyro_fisher.reporting.canvas import ALARM, INK, OWN, SERIES, Canvas

_MOST_DRAWN = 2000
_NAMED_ROWS = 3


def gaps(table: pd.DataFrame) -> Canvas:
    figure, (axes,) = canvas.panels(size=(4.2, max(3.0, 1.0 + 0.3 * len(table))))
    axes.axvline(0, color=INK, lw=0.8, ls=":")
    for place, row in enumerate(table.itertuples()):
        style = {"color": OWN, "marker": "o"} if row.trusted else {"color": ALARM, "marker": "X"}
        axes.plot(
            -row.fic_diff + 2 * row.dse * np.array([-1, 1]), [place] * 2, color=style["color"], lw=1
        )
        axes.errorbar(-row.fic_diff, place, xerr=row.dse, elinewidth=3, ms=7, **style)
    names = [
        canvas.label(name) + ("" if ok else "\n(not trusted)") for name, ok in table.trusted.items()
    ]
    axes.set_yticks(range(len(table)), names)
    axes.set(ylim=(len(table) - 0.5, -0.5), xlabel="FIC less the best, ± 1 and 2 se")
    axes.locator_params(axis="x", nbins=5)
    return canvas.finished(figure)


def deciding_rows(pointwise: pd.DataFrame) -> Canvas:
    """``pointwise`` has a column for each fit, best first."""
    figure, (axes,) = canvas.panels()
    axes.axhline(0, color=INK, lw=0.8, ls=":")
    best, entries = pointwise.iloc[:, 0].to_numpy(), {}
    for i, (name, own) in enumerate(list(pointwise.items())[1 : 1 + len(SERIES)]):
        lead = best - own.to_numpy()
        largest = np.argsort(-np.abs(lead))
        shown = np.union1d(
            largest[: _MOST_DRAWN // 2], np.arange(0, len(lead), len(lead) // _MOST_DRAWN + 1)
        )
        style = {
            "color": SERIES[i],
            "ms": 3,
            "alpha": 0.7,
            "mew": 0,
            "rasterized": len(shown) > 500,
        }
        entries[f"over {name}"] = axes.plot(shown, lead[shown], "osD^v<"[i], **style)[0]
        for row in largest[: _NAMED_ROWS - len(pointwise.columns) // 3 if i < 2 else 0]:
            axes.annotate(
                str(row),
                (row, lead[row]),
                xytext=(4, 0),
                textcoords="offset points",
                fontsize=8,
                va="center",
            )
    axes.set(xlabel="scored row", ylabel=f"lead of {canvas.label(pointwise.columns[0])}")
    canvas.legend_above(axes, entries, ncols=2, markerscale=1.6, handletextpad=0)
    return canvas.finished(figure)
