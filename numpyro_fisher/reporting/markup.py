"""HTML in which every plain string is escaped, so that only ``Markup`` is ever taken for tags."""

import base64
import html
from typing import Any

import numpy as np
import pandas as pd

from numpyro_fisher.reporting.canvas import Canvas


class Markup(str):
    __slots__ = ()


def tag(name: str, *children: Any, **attributes: str) -> Markup:
    """Children that are None are left out, and ``kind`` is the element's class."""
    pairs = "".join(
        f' {"class" if key == "kind" else key}="{html.escape(value)}"'
        for key, value in attributes.items()
    )
    inner = "".join(
        x if isinstance(x, Markup) else html.escape(str(x)) for x in children if x is not None
    )
    return Markup(f"<{name}{pairs}>" + ("" if name in ("img", "meta") else f"{inner}</{name}>"))


def table(frame: pd.DataFrame, corner: str = "") -> Markup:
    head = tag("tr", *(tag("th", name, scope="col") for name in (corner, *frame.columns)))
    rows = [
        tag("tr", tag("th", name, scope="row"), *(tag("td", _cell(value)) for value in values))
        for name, *values in frame.itertuples(name=None)
    ]
    return tag(
        "div", tag("table", tag("thead", head), tag("tbody", *rows)), kind="scroll", tabindex="0"
    )


def figure(canvas: Canvas, caption: str, *, shows_caption: bool = True) -> Markup:
    """As an image, in which the browser runs nothing."""
    source = "data:image/svg+xml;base64," + base64.b64encode(canvas.rendered("svg")).decode()
    return tag(
        "figure",
        tag("img", src=source, alt=caption),
        tag("figcaption", caption) if shows_caption else None,
    )


def _cell(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, str):
        return value
    if np.isnan(value):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
