"""Refusing a model whose simulations depend on the data that they are meant to replace.

In ``sample("y", Normal(a * y[:-1]), obs=y[1:])`` the lags would stay as they were passed, so the
simulated series would not be autoregressions. Changing entries of the data shows that.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model import replay
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.simulator.prior_predictive import Simulator, draw_seeds

_MOST_PROBES = 200


def refuse_feedback(simulator: Simulator) -> None:
    """Use it inside ``float64()``."""
    sources = [x for x in simulator.data_sites.values() if simulator.sites[x].get("is_observed")]
    keys, sizes = draw_seeds(np.random.default_rng(0), 64), []

    def note(array: np.ndarray) -> np.ndarray:
        sizes.append(array.size)
        return array

    def given(bound: BoundModel) -> Any:
        def read(_: Any, arguments: Any) -> Any:
            sites = replay.trace(lambda: bound.run(arguments), lambda *_: None, replay.any_value)
            return [sites[name]["value"] for name in sources]

        return Batched(Program(read, keys[0], bound.data), bound.data, 1)(keys[:1])

    def simulated(bound: BoundModel) -> Any:
        return Batched(simulator.program(bound), bound.data, simulator.batch_size)(keys)[:2]

    def is_changed(outcome: Callable[[BoundModel], Any], bound: BoundModel) -> bool:
        try:
            pairs = zip(*map(jax.tree.leaves, (outcome(bound), before[outcome])), strict=True)
            return not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
        except Exception:  # such as an index out of range: the entries are predictors
            return outcome is simulated

    if not sources:
        return
    simulator.bound.with_arrays(note)
    before: Any = {outcome: outcome(simulator.bound) for outcome in (given, simulated)}
    # A series may start from entries that are not observed, so halve until the two uses part.
    suspects, probes = [(i, 0, size) for i, size in enumerate(sizes)], itertools.count()
    while suspects:
        which, start, stop = suspects.pop()
        bound = simulator.bound.with_arrays(_changer(which, slice(start, stop)))
        if not (is_changed(given, bound) and is_changed(simulated, bound)):
            continue
        if stop - start == 1 or next(probes) > _MOST_PROBES:
            raise ModelError(
                f"The model cannot be simulated: it reads the data of {quoted(simulator.data)} "
                "outside obs, as a lag or in a prior, and that would stay fixed. Use the value "
                "that numpyro.sample returns, in a scan for a series, and priors that are "
                "free of the data."
            )
        middle = (start + stop) // 2
        suspects += [(which, start, middle), (which, middle, stop)]


def _changer(which: int, entries: slice) -> Callable[[np.ndarray], np.ndarray]:
    """Changes these entries, counted column by column, of one among the arrays it is shown."""
    shown = itertools.count()

    def change(array: np.ndarray) -> np.ndarray:
        if next(shown) != which:
            return array
        flat = array.flatten("F")
        part = flat[entries]
        flat[entries] = ~part if flat.dtype == bool else part + np.where(part == 1, -1, 1)
        return flat.reshape(array.shape, order="F")

    return change
