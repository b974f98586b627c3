"""A model's simulations, in the form that the networks take."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from numpyro_fisher.model.simulator.exchangeability import layouts
from numpyro_fisher.model.simulator.feedback import refuse_feedback
from numpyro_fisher.model.simulator.prior_predictive import Simulations, Simulator
from numpyro_fisher.summaries.features import Reader
from numpyro_fisher.summaries.learning import Examples
from numpyro_fisher.summaries.quantity import Coding

_VALUES_IN_A_POOL = 2**22


@dataclass(frozen=True)
class Experiment:
    simulator: Simulator
    reader: Reader
    coding: Coding

    @classmethod
    def of(cls, simulator: Simulator, rng: np.random.Generator) -> Self:
        """Use it inside ``float64()``."""
        refuse_feedback(simulator)
        pilot = simulator(rng, affordable(simulator, 8192))
        coding = Coding.of(simulator.quantity, pilot.quantity, rng)
        return cls(simulator, Reader.of(layouts(simulator, rng), pilot.data, rng), coding)

    def chunks(self, rng: np.random.Generator, count: int) -> Iterator[Simulations]:
        """Exactly so many simulations, a few at a time."""
        batch = self.simulator.batch_size
        while count > 0:
            found = self.simulator(rng, batch * -(-64 // batch))
            yield Simulations(*({n: x[:count] for n, x in part.items()} for part in found))
            count -= len(next(iter(found.data.values())))

    def prepared(self, simulations: Simulations, rng: np.random.Generator) -> Examples:
        return Examples(
            self.reader(simulations.data), self.coding.encode(simulations.quantity, rng)
        )

    def examples(self, rng: np.random.Generator, count: int) -> Examples:
        """So many, or fewer if the data sets are large."""
        chunks = self.chunks(rng, affordable(self.simulator, count))
        parts = [self.prepared(chunk, rng) for chunk in chunks]
        return jax.tree.map(lambda *x: np.concatenate(x), *parts)


def affordable(simulator: Simulator, count: int) -> int:
    return int(np.clip(_VALUES_IN_A_POOL // simulator.size, count // 16, count))
