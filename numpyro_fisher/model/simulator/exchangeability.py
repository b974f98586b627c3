"""Finding the axes of the data along which order says nothing of the quantity.

Rows are exchangeable if shuffling them, with any latents of their own, changes neither the joint
density nor the quantity. A plate does not show that: each row may have its own predictors.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.model import replay
from numpyro_fisher.model.observations import Values
from numpyro_fisher.model.simulator.prior_predictive import Simulator
from numpyro_fisher.model.sites import describe

_TRIALS = 32
_MOST_POOLED_COLUMNS = 64  # past them, the longer axis gives the rows even if it is ordered


class Layout(NamedTuple):
    """Sites that lie side by side in one table, each with the axis that runs along its rows."""

    axes: dict[str, int]
    is_exchangeable: bool


def layouts(simulator: Simulator, rng: np.random.Generator) -> list[Layout]:
    """Use it inside ``float64()``."""
    shuffles, found = _Shuffles(simulator, rng), []
    by_length: dict[int, dict[str, int]] = {}
    for name, site in simulator.data.items():
        shape = site.shape or (1,)
        longest, *others = np.argsort(np.negative(shape), kind="stable").tolist()
        axes = [longest, *(i for i in others if np.prod(shape) <= shape[i] * _MOST_POOLED_COLUMNS)]
        axis = next((i for i in axes if shape[i] > 1 and shuffles.are_idle({name: i})), None)
        if axis is None:
            by_length.setdefault(shape[longest], {})[name] = longest
        else:
            found.append(Layout({name: axis}, True))
    for length, together in by_length.items():
        found.append(Layout(together, length == 1 or shuffles.are_idle(together)))
    return found


class _Shuffles:
    def __init__(self, simulator: Simulator, rng: np.random.Generator) -> None:
        self._simulator, self._rng = simulator, rng
        bound, sites = simulator.bound, simulator.sites
        self._samples = [name for name in sites if sites[name]["type"] == "sample"]
        self._derived = [x for x in simulator.data_sites.values() if x not in self._samples]

        def outcome(values: Values, arguments: Any) -> Any:
            def choose(site: replay.Message, step: Any) -> Any:
                value = values.get(site["name"])
                return value if step is None or value is None else value[step]

            run = replay.trace(lambda: bound.run(arguments), choose)
            terms = [_log_density(run[name]) for name in self._samples]
            return (
                sum(terms),
                simulator.read_quantity(run),
                {n: run[n]["value"] for n in self._derived},
            )

        self._values = simulator.draws(rng, _TRIALS)
        example = {name: x[0] for name, x in self._values.items()}
        self._outcome = Batched(Program(outcome, example, bound.data), bound.data, _TRIALS)
        self._before = self._outcome(self._values)

    def are_idle(self, axes: dict[str, int]) -> bool:
        simulator = self._simulator
        own = {simulator.data_sites[name]: axis for name, axis in axes.items()}
        name, axis = next(iter(axes.items()))
        length = simulator.data[name].shape[axis]
        orders = self._rng.permuted(np.tile(np.arange(length), (_TRIALS, 1)), axis=1)

        def shuffled(values: Values, along: dict[str, int]) -> Values:
            return {
                n: np.stack([np.take(*pair, along[n]) for pair in zip(x, orders, strict=True)])
                if n in along
                else x
                for n, x in values.items()
            }

        density, quantity, derived = self._before
        usable = np.isfinite(density)
        expected = [density, *quantity.values(), *shuffled(derived, own).values()]
        for along in (own, own | dict(self._latents_of_rows(length))):
            density, quantity, derived = self._outcome(shuffled(self._values, along))
            pairs = zip([density, *quantity.values(), *derived.values()], expected, strict=True)
            if usable.sum() > _TRIALS / 4 and all(
                np.allclose(a[usable], b[usable], 1e-10, 1e-9, equal_nan=True) for a, b in pairs
            ):
                return True
        return False

    def _latents_of_rows(self, length: int) -> Iterator[tuple[str, int]]:
        for name in set(self._samples) - set(self._simulator.data_sites.values()):
            site = describe(self._simulator.sites[name])
            axes = [i for i, size in enumerate(site.shape) if size == length]
            if axes:
                yield name, axes[0]


def _log_density(site: replay.Message) -> Any:
    """For a distribution that can only be sampled, a stand-in with no more symmetry than it has."""
    fn, value = site["fn"], site["value"]
    try:
        return replay.log_terms(site).sum()
    except NotImplementedError:
        base = replay.innermost(fn)
        places = jnp.arange(1, np.prod(base.shape(), dtype=int) + 1).reshape(base.shape())
        return (jnp.sin(value * places) * replay.entry_mask(fn)).sum()
