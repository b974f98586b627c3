"""Figures in one style, in which the user's names stay text."""

import io
import math
import warnings
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, NullFormatter

from numpyro_fisher.core.global_state import GLOBAL_LOCK

OWN, REFERENCE, ALARM, INK = "#1f6fb2", "#8a8f98", "#c8501e", "#30343a"
SERIES = (OWN, ALARM, "#2a8c6a", "#8a5fb0", "#b08a00", "#5a6270")  # apart for most colour vision
_ACROSS = 3  # panels
_LONGEST_NAME = 28


class Canvas(Figure):
    """A figure that pyplot does not track, and that a notebook still shows."""

    def _repr_png_(self) -> bytes:
        return self.rendered("png")

    def rendered(self, kind: str) -> bytes:
        buffer = io.BytesIO()
        # In SVG the viewer sets the text, so it can show any script.
        with (
            GLOBAL_LOCK,
            rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Glyph")
            self.savefig(
                buffer,
                format=kind,
                dpi=150,
                metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
            )
        return buffer.getvalue()


def panels(count: int = 1, size: tuple[float, float] = (4.2, 3.0)) -> tuple[Canvas, list[Any]]:
    columns, rows = min(count, _ACROSS), math.ceil(count / _ACROSS)
    figure = Canvas(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for own in axes:
        own.spines[["top", "right"]].set_visible(False)
        own.tick_params(labelsize=9, color=REFERENCE)
    return figure, axes


def label(name: Any) -> str:
    text = "".join(c if c.isprintable() else " " for c in str(name))
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 9]}…{text[-8:]}"


def legend(axes: Any, entries: dict[str, Any], **options: Any) -> None:
    """Labels are set afterwards, since matplotlib hides any that begin with an underscore."""
    box = axes.legend(
        [*entries.values()], ["x"] * len(entries), frameon=False, fontsize=8.5, **options
    )
    for text, name in zip(box.get_texts(), entries, strict=True):
        text.set_text(label(name))


def legend_above(axes: Any, entries: dict[str, Any], **options: Any) -> None:
    """Outside the plot, where it hides no point."""
    legend(axes, entries, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, **options)


def log_axis(axes: Any) -> None:
    axes.set_yscale("log")
    low, high = np.log10(axes.get_ylim())
    axes.set_ylim(10 ** np.floor(low), 10 ** np.ceil(high))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())


def finished(figure: Canvas) -> Canvas:
    """With no text read as TeX or mathematics."""
    for text in figure.findobj(Text):
        text.set_parse_math(False)
        text.set_usetex(False)
    return figure
