"""How a result shows itself in a terminal and in a notebook."""

import html

import pandas as pd

PRINTED_ROWS = 20


class Printed:
    """Prints as a header and the first rows of a table, in a terminal and in a notebook."""

    _whole = ".summary()"

    def _preview(self) -> tuple[str, pd.DataFrame, int]:
        """A header, the first rows of the table, and how many rows it has in all."""
        raise NotImplementedError

    def _parts(self) -> tuple[str, pd.DataFrame, str]:
        header, table, total = self._preview()
        hidden = total - len(table)
        return header, table, f"... and {hidden:,} more: see {self._whole}" if hidden else ""

    def __repr__(self) -> str:
        header, table, footer = self._parts()
        return f"{header}\n\n{table.to_string(float_format=rounded)}\n{footer}".rstrip()

    def _repr_html_(self) -> str:
        header, table, footer = self._parts()
        body = table.to_html(float_format=rounded, escape=True)
        return f"<pre>{html.escape(header)}</pre>{body}<p>{footer}</p>"


def rounded(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e13 else f"{value:.4g}"
