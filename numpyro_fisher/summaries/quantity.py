"""The quantity of interest as coordinates of about unit size, and back."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpyro.distributions import biject_to, constraints
from scipy import special

from numpyro_fisher.core.compilation import float64
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model.observations import Values
from numpyro_fisher.model.simulator.prior_predictive import Variable
from numpyro_fisher.results.summary import scalar_labels
from numpyro_fisher.summaries.scales import Standard

MOST_LEVELS = 24  # a quantity with more values is spread evenly over the gaps between them
UNBOUNDED = 1e3
_MOST_ENTRIES = 100


class Axis(NamedTuple):
    """One coordinate: an index among ``levels``, or a monotone map of a number in its bounds."""

    levels: np.ndarray
    is_whole: bool
    low: float
    high: float
    is_logarithmic: bool  # whether it is the log of the distance from each bound
    inner: Standard
    has_heavy_tails: bool
    outer: Standard

    @classmethod
    def of(cls, values: np.ndarray, variable: Variable, rng: np.random.Generator) -> Self:
        levels, plain = np.unique(values), Standard(np.array(0.0), np.array(1.0))
        axis = cls(levels, False, -math.inf, math.inf, False, plain, False, plain)
        is_whole = bool((levels == np.round(levels)).all()) and abs(levels).max() < 2**50
        if len(levels) > MOST_LEVELS:
            low, high = _bounds(values, variable)
            shares = np.histogram(values, 20, (low, high))[0] if high - low < math.inf else None
            is_flat = shares is not None and shares.max() < 2 * shares.mean()
            axis = axis._replace(
                levels=levels[:0],
                is_whole=is_whole,
                low=low,
                high=high + is_whole,
                is_logarithmic=not is_flat,
            )
            axis = axis._replace(inner=Standard.of(axis.encode(values, rng, math.inf)))
            extent = np.quantile(np.abs(axis.encode(values, rng)), 0.998)
            axis = axis._replace(has_heavy_tails=bool(extent > 8))
        coded = axis.encode(values, rng)
        return axis._replace(outer=Standard(np.array(coded.mean()), np.array(coded.std() or 1.0)))

    @property
    def bounds(self) -> np.ndarray:
        """Of the coordinate, where the density is cut off."""
        if len(self.levels) or self.is_logarithmic:
            return np.array([-UNBOUNDED, UNBOUNDED])
        return self.outer(self.inner(np.array([self.low, self.high])))

    def encode(
        self, values: np.ndarray, rng: np.random.Generator, most: float = 1e100
    ) -> np.ndarray:
        if len(self.levels):
            return self.outer(np.searchsorted((self.levels[1:] + self.levels[:-1]) / 2, values))
        free = np.clip(values + self.is_whole * rng.random(len(values)), self.low, self.high)
        if self.is_logarithmic and (gaps := self._gaps(free)):
            free = sum(sign * np.log(np.maximum(gap, 1e-300)) for sign, gap in gaps)
        free = np.clip(self.inner(free), -most, most)
        return self.outer(np.arcsinh(free) if self.has_heavy_tails else free)

    def decode(self, coded: np.ndarray) -> np.ndarray:
        free = coded * self.outer.scale + self.outer.centre
        if len(self.levels):
            return self.levels[np.round(free).astype(int)]
        free = (np.sinh(free) if self.has_heavy_tails else free) * self.inner.scale
        free = free + self.inner.centre
        if self.is_logarithmic and self.high - self.low < math.inf:
            free = self.low + (self.high - self.low) * special.expit(free)
        elif self.is_logarithmic and self.low > -math.inf:
            free = self.low + np.exp(free)
        elif self.is_logarithmic and self.high < math.inf:
            free = self.high - np.exp(-free)
        return np.clip(
            np.floor(free) if self.is_whole else free, self.low, self.high - self.is_whole
        )

    def _gaps(self, values: np.ndarray) -> list[tuple[int, np.ndarray]]:
        sides = ((1, self.low), (-1, self.high))
        return [(sign, sign * (values - bound)) for sign, bound in sides if math.isfinite(bound)]


class Coding(NamedTuple):
    variables: dict[str, Variable]
    axes: list[Axis]

    @classmethod
    def of(cls, variables: dict[str, Variable], values: Values, rng: np.random.Generator) -> Self:
        free = cls(variables, []).free(values)
        labels = scalar_labels(free)
        if not 0 < len(labels) <= _MOST_ENTRIES:
            raise ModelError(
                f"The quantity {quoted(variables)} has {len(labels):,} entries, and from 1 to "
                f"{_MOST_ENTRIES} are taken. Name the sites of interest, or a function of them."
            )
        axes = [
            Axis.of(column, variables[name], rng)
            for name, x in free.items()
            for column in _flat(x).T
        ]
        if all(len(axis.levels) == 1 for axis in axes):
            raise ModelError(
                f"The quantity {quoted(variables)} is the same in every simulation, so no data "
                "can say anything of it. Name a site that depends on a latent."
            )
        _refuse_ties(np.hstack([_flat(x) for x in free.values()]), axes, labels)
        return cls(variables, axes)

    @property
    def labels(self) -> list[str]:
        return scalar_labels({name: np.empty((0, *x)) for name, x in self._free_shapes().items()})

    def free(self, values: Values) -> Values:
        with float64():
            return {
                name: np.asarray(_bijection(x).inv(values[name].copy()))
                if x.tied_support
                else values[name]
                for name, x in self.variables.items()
            }

    def encode(self, values: Values, rng: np.random.Generator) -> np.ndarray:
        flat = np.hstack([_flat(x) for x in self.free(values).values()])
        coded = [axis.encode(column, rng) for axis, column in zip(self.axes, flat.T, strict=True)]
        return np.clip(np.column_stack(coded), -UNBOUNDED / 10, UNBOUNDED / 10)

    def decode(self, coded: np.ndarray) -> Values:
        columns = (axis.decode(column) for axis, column in zip(self.axes, coded.T, strict=True))
        found = {}
        for name, shape in self._free_shapes().items():
            variable, own = self.variables[name], [next(columns) for _ in range(math.prod(shape))]
            values = np.column_stack(own).reshape(len(coded), *shape)
            if variable.tied_support:
                with float64():
                    values = np.asarray(_bijection(variable)(values))
            found[name] = values.astype(int if variable.is_whole else float)
        return found

    def _free_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name: _bijection(x).inverse_shape(tuple(x.shape)) if x.tied_support else tuple(x.shape)
            for name, x in self.variables.items()
        }


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).astype(float)


def _bijection(variable: Variable) -> Any:
    return biject_to(getattr(constraints, variable.tied_support))


def _bounds(values: np.ndarray, variable: Variable) -> tuple[float, float]:
    """Those declared, or else 0 and 1 if the simulations come up to them and never cross."""
    low, high = (-math.inf, math.inf) if variable.tied_support else (variable.low, variable.high)
    near = np.subtract(*np.quantile(values, [0.75, 0.25])) / 4
    if low == -math.inf and not variable.tied_support and 0 <= values.min() <= near:
        low = 0.0
    if high == math.inf and low == 0 and 1 - near <= values.max() <= 1:
        high = 1.0
    return low, high


def _refuse_ties(flat: np.ndarray, axes: list[Axis], labels: list[str]) -> None:
    """An entry that the others determine has no density."""
    kept = [i for i, axis in enumerate(axes) if not len(axis.levels)]
    ranks = flat[:, kept].argsort(0).argsort(0).astype(float)
    for columns in (flat[:, kept], ranks) if len(kept) > 1 else ():
        centred = columns - columns.mean(0)
        left = np.abs(np.diag(np.linalg.qr(centred / np.linalg.norm(centred, axis=0)).R))
        if (left < 1e-9).any():
            raise ModelError(
                f"In the quantity, {labels[kept[(left < 1e-9).argmax()]]!r} follows exactly from "
                "the entries before it. Leave it out, and compute it from their draws."
            )
