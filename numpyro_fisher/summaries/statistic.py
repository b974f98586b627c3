"""What ``InformativeStatistic`` returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.extras import with_equinox
from numpyro_fisher.core.options import Key, check_count, generator
from numpyro_fisher.core.threads import one_blas_thread
from numpyro_fisher.model.observations import Values, refuse_too_many_draws
from numpyro_fisher.model.simulator.exchangeability import Layout
from numpyro_fisher.model.simulator.prior_predictive import Variable
from numpyro_fisher.results import inference_data, records, storage
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.results.printing import PRINTED_ROWS, Printed
from numpyro_fisher.results.verdict import Verdict, warn_untrusted
from numpyro_fisher.summaries import assessment, rivals
from numpyro_fisher.summaries.assessment import Nats
from numpyro_fisher.summaries.experiment import Experiment
from numpyro_fisher.summaries.features import Reader, Table
from numpyro_fisher.summaries.learning import NETWORKS
from numpyro_fisher.summaries.quantity import Axis, Coding
from numpyro_fisher.summaries.scales import Standard

GROUP, METHOD = "statistic", "InformativeStatistic"
_VALUES_AT_ONCE, _DRAWS_AT_ONCE = 2**15, 2**12


class Parts(NamedTuple):
    """All that is saved."""

    sites: dict[str, Variable]
    counted: Values  # False where a site is masked
    reader: Reader
    coding: Coding
    learned: Any
    extent: np.ndarray
    calibration: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Statistic(Printed):
    """A learned summary of data, with the posterior of the quantity given it.

    Each method takes the data by site name, as keywords or in a dictionary. The only site of a
    model may go without its name.

    Attributes
    ----------
    information
        What it keeps on the quantity in nats, on fresh simulations: a float, with ``se``.
    verdict
        Whether training settled, and the posteriors are calibrated.
    """

    information: Nats
    verdict: Verdict
    parts: Parts
    experiment: Experiment | None = None

    _whole = ".calibration"

    @property
    def se(self) -> float:
        """The standard error of ``information``."""
        return self.information.se

    @property
    def size(self) -> int:
        return self.parts.learned.encoder.start.sd.size

    @property
    def calibration(self) -> pd.DataFrame:
        """How often central intervals covered each entry, given the entries before it."""
        columns = [*(f"{level:.0%}" for level in assessment.LEVELS), "miscalibration"]
        return pd.DataFrame(self.parts.calibration, self.parts.coding.labels, columns, copy=True)

    def __call__(self, data: Any = None, /, **sites: Any) -> np.ndarray:
        """The statistic, shaped ``(size,)``, or ``(..., size)`` for a batch of data sets."""
        values, batch = self._read(data, sites)
        found, doubts = self._summarise(values)
        warn_untrusted(doubts)
        return found.reshape(*batch, self.size)

    def sample(
        self, rng_key: Key, data: Any = None, /, *, num_samples: int = 4000, **sites: Any
    ) -> dict[str, np.ndarray]:
        """Posterior draws of the quantity, draws first, and then the axes of any batch."""
        values, batch = self._read(data, sites)
        found, doubts = self._summarise(values)
        warn_untrusted([*doubts, *self.verdict.reasons])
        return self._draw(found, batch, num_samples, generator(rng_key))

    def posterior(
        self, rng_key: Key, data: Any = None, /, *, num_samples: int = 4000, **sites: Any
    ) -> Posterior:
        """The posterior of the quantity given the statistic of one data set, with a verdict."""
        values, batch = self._read(data, sites)
        if batch:
            raise ModelError(
                f"posterior takes one data set, and this is a batch of shape {batch}. Use sample."
            )
        found, doubts = self._summarise(values)
        note = "All of the data may give a narrower posterior than its statistic does."
        verdict = replace(self.verdict.with_reasons(doubts), stage="amortised", notes=(note,))
        verdict.warn()
        draws = self._draw(found, (), num_samples, generator(rng_key))
        shown = {n: np.where(x, values[n][0], np.nan) for n, x in self.parts.counted.items()}
        data_groups = {"observed_data": shown, "constant_data": {GROUP: found[0]}}
        groups = inference_data.of_draws(METHOD, verdict, draws, data_groups)
        return Posterior(**storage.fields(groups, None))

    def compare(
        self,
        summaries: Mapping[str, rivals.Summary],
        *,
        rng_key: Key = 0,
        num_simulations: int = 40_000,
    ) -> pd.DataFrame:
        """The information that each summary keeps, beside this one's, best first.

        A summary is any function from one data set to some numbers. It gets one array, or
        keywords if there are several sites, and is called ``num_simulations`` times.
        """
        check_count("num_simulations", num_simulations, least=2000)
        if not isinstance(summaries, Mapping) or rivals.LEARNED in summaries:
            raise TypeError(
                'Pass summaries by name, as in {"mean": np.mean}, with none named "learned".'
            )
        if self.experiment is None:
            raise ModelError("A loaded statistic has no model to simulate. Compare before saving.")
        with np.errstate(all="ignore"), one_blas_thread():
            return rivals.information_table(
                self.experiment, self.parts.learned, summaries, num_simulations, generator(rng_key)
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as netCDF, which ``load`` reads. A failed write leaves an older file whole."""
        storage.write(path, self._packed())

    @classmethod
    def unpacked(cls, groups: inference_data.Groups) -> Self:
        networks = with_equinox(NETWORKS)
        kinds = [Parts, Variable, Reader, Table, Layout, Standard, Coding, Axis, networks.Start]
        kinds += [networks.Learned, networks.Encoder, networks.Density, networks.Perceptron]
        kinds += [networks.Places]
        value, se, parts = records.rebuilt(*records.from_dataset(groups[GROUP]), kinds)
        return cls(Nats(value, se), storage.read_verdict(groups[GROUP].attrs), parts)

    def __reduce__(self) -> tuple[Any, ...]:
        """Between processes it travels as it would through a file, without its model."""
        return type(self).unpacked, (self._packed(),)

    def _packed(self) -> inference_data.Groups:
        record = records.flattened([self.information.value, self.se, self.parts])
        return {GROUP: records.to_dataset(*record, inference_data.provenance(METHOD, self.verdict))}

    def _preview(self) -> tuple[str, pd.DataFrame, int]:
        lines = [
            f"Statistic of size {self.size} for {quoted(self.parts.coding.variables)}, which keeps "
            f"{self.information:.3f} ± {self.se:.3f} nats"
        ]
        for layout in (table.layout for table in self.parts.reader.tables):
            name, axis = next(iter(layout.axes.items()))
            rows = (self.parts.sites[name].shape or (1,))[axis]
            kind = "exchangeable" if layout.is_exchangeable else "ordered"
            lines += [f"Data: {quoted(layout.axes)}" + f", in {rows:,} {kind} rows" * (rows > 1)]
        table = self.calibration
        return "\n".join([*lines, str(self.verdict)]), table.head(PRINTED_ROWS), len(table)

    def _read(self, data: Any, named: dict[str, Any]) -> tuple[Values, tuple[int, ...]]:
        """The data sets along one first axis, and the shape of their batch."""
        sites = self.parts.sites
        is_by_site = isinstance(data, pd.DataFrame) and not sites.keys().isdisjoint(data)
        if isinstance(data, Mapping) or is_by_site:
            named = dict(data) | named
        elif data is not None:
            named = {next(iter(sites)): data} | named
        if named.keys() != sites.keys():
            raise ModelError(
                f"The statistic takes the data of {quoted(sites)} by name, and got "
                f"{quoted(named) or 'none'}. Pass those alone: it holds only for the predictors "
                "that it was trained with."
            )
        values = {n: _checked(n, named[n], x, self.parts.counted[n]) for n, x in sites.items()}
        batches = {n: x.shape[: x.ndim - len(sites[n].shape)] for n, x in values.items()}
        if len(set(batches.values())) > 1:
            raise ModelError(f"The sites have batches of different shapes: {batches}.")
        return {n: x.reshape(-1, *sites[n].shape) for n, x in values.items()}, batches.popitem()[1]

    @np.errstate(all="ignore")
    def _summarise(self, values: Values) -> tuple[np.ndarray, list[str]]:
        parts, count = self.parts, len(next(iter(values.values())))
        found, is_far = np.empty((count, self.size)), np.empty(count, bool)
        step = max(_VALUES_AT_ONCE // sum(x.size for x in parts.counted.values()), 1)
        for rows in (slice(start, start + step) for start in range(0, count, step)):
            inputs = parts.reader({name: x[rows] for name, x in values.items()})
            found[rows] = parts.learned.encoder(inputs)
            is_far[rows] = assessment.is_far(assessment.watched(inputs, found[rows]), parts.extent)
        which = f"Data set {is_far.argmax()} ({is_far.sum():,} in all)" if count > 1 else "The data"
        return found, [
            f"{which} of {quoted(values)} lies far outside everything simulated, so the statistic "
            "is a guess there. Check its units, or widen the priors and train again."
        ] * bool(is_far.any())

    @np.errstate(all="ignore")
    def _draw(
        self, statistics: np.ndarray, batch: tuple[int, ...], count: int, rng: np.random.Generator
    ) -> Values:
        check_count("num_samples", count)
        coding, total = self.parts.coding, count * len(statistics)
        refuse_too_many_draws(total * len(coding.axes))
        coded = np.empty((total, len(coding.axes)))
        for start in range(0, total, _DRAWS_AT_ONCE):
            rows = np.arange(start, min(start + _DRAWS_AT_ONCE, total))
            coded[rows] = self.parts.learned.sample(statistics[rows % len(statistics)], rng)
        return {n: x.reshape(count, *batch, *x.shape[1:]) for n, x in coding.decode(coded).items()}


def _checked(name: str, given: Any, site: Variable, counted: np.ndarray) -> np.ndarray:
    try:
        values = np.ma.filled(np.ma.asarray(given, float), np.nan)
    except (TypeError, ValueError) as error:
        raise ModelError(f"The data of site {name!r} is not an array of numbers: {error}") from None
    shape = tuple(site.shape)
    if isinstance(given, pd.DataFrame) and values.shape == (*shape, 1):
        values = values[:, 0]
    if values.shape[max(values.ndim - len(shape), 0) :] != shape:
        raise ModelError(
            f"The data of site {name!r} has shape {values.shape}, but the statistic was trained "
            f"on shape {shape}. Put any batch axes first, or train again at this size."
        )
    is_possible = np.isfinite(values) & (values >= site.low) & (values <= site.high)
    is_possible &= values == np.round(values) if site.is_whole else True
    if (wrong := counted & ~is_possible).any():
        raise ModelError(
            f"The data of site {name!r} holds {values[wrong][0]}, which the model cannot give "
            f"({wrong.sum():,} such values in all). Mend it, or mask a gap in the model."
        )
    return np.where(counted, values, 0.0)
