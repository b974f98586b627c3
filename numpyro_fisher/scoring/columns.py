"""What a score is a score of: each column of data, its scale, and what was held fixed."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model.fields import Field

_DISCRETE = {"count", "category", "multinomial"}


class Support(NamedTuple):
    family: str
    lower: tuple[float, ...]  # one bound, or one for each counted row
    upper: tuple[float, ...]

    def __str__(self) -> str:
        if self.family != "line":
            return {"count": "counts", "category": "categories"}.get(self.family, self.family)
        below, above = np.isfinite(self.lower).any(), np.isfinite(self.upper).any()
        return "logit" if below and above else "log" if below or above else "real"


class Column(NamedTuple):
    digest: str  # of the counted values, their rows and their weights
    site: str
    rows: int
    support: Support
    given: tuple[str, ...]  # "past", "others", "held"


Supports = Mapping[str, Support]  # by digest


def describe(field: Field, in_block: np.ndarray, given: set[str]) -> list[Column]:
    """``in_block`` marks the rows that count in any field which shares this one's rows."""
    values, weights = (
        field.values[in_block],
        np.broadcast_to(field.seen, field.values.shape)[in_block],
    )
    found = []
    for factor, entry in np.ndindex(values.shape[1:]):
        weight = weights[:, factor, entry]
        # Rounded, so that data held in float32 is the same data.
        content = np.stack([np.where(weight > 0, values[:, factor, entry], 0.0) + 0.0, weight])
        digest = hashlib.sha1(content.astype(np.float32).tobytes(), usedforsecurity=False)
        bounds = [x[:, factor, entry] for x in (field.lower, field.upper)]
        bounds = [x[in_block][weight > 0] if len(x) > 1 else x for x in bounds]
        lower, upper = (_compact(x) for x in bounds)
        support = Support(field.family, lower, upper)
        rows = int((weight > 0).sum())
        found.append(Column(digest.hexdigest(), field.name, rows, support, tuple(sorted(given))))
    return found


def narrowed(field: Field, columns: Sequence[Column], supports: Supports) -> Field:
    """The field with the supports that a comparison has chosen for its columns."""
    chosen = [supports.get(column.digest, column.support) for column in columns]
    if chosen == [column.support for column in columns]:
        return field
    lower, upper = (
        np.array(np.broadcast_to(x, field.values.shape)) for x in (field.lower, field.upper)
    )
    for (factor, entry), support in zip(np.ndindex(field.values.shape[1:]), chosen, strict=True):
        counted = np.broadcast_to(field.seen, field.values.shape)[:, factor, entry] > 0
        for bounds, new in ((lower, support.lower), (upper, support.upper)):
            bounds[counted if len(new) > 1 else slice(None), factor, entry] = new
    lower, upper = (x[:1] if (x == x[:1]).all() else x for x in (lower, upper))
    return replace(field, family=chosen[0].family, lower=lower, upper=upper)


def common_supports(candidates: Mapping[str, Sequence[Column]]) -> Supports:
    """The narrowest support of each column, or a ``ModelError`` if scores cannot be compared."""
    (first, reference), *others = candidates.items()
    for name, columns in others:
        if sorted(c.digest for c in columns) != sorted(c.digest for c in reference):
            raise ModelError(
                f"{first!r} scores {_contents(reference)}, and {name!r} scores other data or other "
                f"rows: {_contents(columns)}. Fit every candidate to the same values in the same "
                "order. For lags, drop the same first rows from all. For a transformed outcome, "
                "observe the raw values, with LogNormal or a TransformedDistribution."
            )
    by_digest: dict[str, dict[str, Column]] = {}
    for name, columns in candidates.items():
        for column in columns:
            by_digest.setdefault(column.digest, {})[name] = column
    return {digest: _narrowest(versions) for digest, versions in by_digest.items()}


def _narrowest(versions: dict[str, Column]) -> Support:
    site = next(iter(versions.values())).site

    def having(tag: str) -> list[str]:
        return [name for name, column in versions.items() if tag in column.given]

    if having("others") and (forward := [n for n in having("past") if n not in having("others")]):
        raise ModelError(
            f"{quoted(forward)} scores each value of {site!r} given its past, and "
            f"{quoted(having('others'))} given all the other values, which is an easier task. "
            "Write both in one form, such as each step given the past (a Kalman filter)."
        )
    if having("held") and (joint := [name for name in versions if name not in having("held")]):
        raise ModelError(
            f"{quoted(having('held'))} holds {site!r} fixed where another site depends on it, and "
            f"{quoted(joint)} scores their joint density. Compute what depends on it inside the "
            'model, row by row, or use scoring="conditional" for every candidate.'
        )
    families = {column.support.family for column in versions.values()}
    if len(families) > 1 and families != {"count", "category"}:
        kinds = ", ".join(f"{column.support} in {name!r}" for name, column in versions.items())
        is_mixed = families & _DISCRETE and families - _DISCRETE
        cause = "Discrete and continuous scores" if is_mixed else "Scores on such different spaces"
        raise ModelError(
            f"Site {site!r} is scored as {kinds}. {cause} cannot be compared. Give every "
            "candidate a likelihood of the same kind."
        )
    lowers, uppers = (
        np.broadcast_arrays(*(c.support[i] for c in versions.values())) for i in (1, 2)
    )
    family = "count" if "count" in families else families.pop()
    return Support(family, _compact(np.max(lowers, 0)), _compact(np.min(uppers, 0)))


def _compact(bounds: np.ndarray) -> tuple[float, ...]:
    return tuple((bounds[:1] if (bounds == bounds[:1]).all() else bounds).tolist())


def _contents(columns: Sequence[Column]) -> str:
    return f"{sum(c.rows for c in columns):,} values of {quoted(c.site for c in columns)}"
