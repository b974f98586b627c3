"""Judging a trained statistic on fresh simulations: its information, and its calibration."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from numpyro_fisher.core.errors import quoted
from numpyro_fisher.summaries.experiment import Experiment
from numpyro_fisher.summaries.features import Inputs

LEVELS = (0.5, 0.9, 0.95)
_SIMULATIONS, _VALUES = 2**15, 2**24
_MOST_MISCALIBRATION = 0.04  # in a cumulative probability
_MARGIN = 0.15  # of a feature's whole simulated range


class Nats(float):
    """An amount of information, with its standard error in ``se``."""

    se: float

    def __new__(cls, value: float, se: float = 0.0) -> Self:
        found = super().__new__(cls, value)
        found.se = float(se)
        return found

    @classmethod
    def mean_of(cls, terms: np.ndarray) -> Self:
        return cls(terms.mean(), terms.std(ddof=1) / math.sqrt(len(terms)))

    @property
    def value(self) -> float:
        return float(self)


class Assessment(NamedTuple):
    information: Nats
    coverage: np.ndarray  # (coordinates, LEVELS)
    miscalibration: np.ndarray  # of each coordinate
    extent: np.ndarray  # (2, watched features): the least and the most
    reasons: list[str]


def assess(experiment: Experiment, learned: Any, rng: np.random.Generator) -> Assessment:
    count = int(np.clip(_VALUES // experiment.simulator.size, 2048, _SIMULATIONS))
    gains, ranks, leads, extents = [], [], [], []
    for chunk in experiment.chunks(rng, count):
        inputs, coded = experiment.prepared(chunk, rng)
        statistic = learned.encoder(inputs._replace(overall=inputs.overall.astype(np.float32)))
        known = np.hstack([statistic, coded], dtype=np.float32)
        posterior, prior = np.split(learned.density.log_density(known), 2)
        gains.append((posterior - prior).sum(0))
        ranks.append(learned.posterior.ranks(known.astype(float), rng).T)
        leads.append(statistic[:, 0])
        seen = watched(inputs, statistic)
        extents += [seen.min(0), seen.max(0)]
    information, rank = Nats.mean_of(np.concatenate(gains)), np.concatenate(ranks)
    # Errors of opposite sign at either end of the statistic would cancel in one check of all.
    groups = np.array_split(rank[np.concatenate(leads).argsort()], 4)
    errors = np.max([_from_uniform(group) for group in groups], axis=0)
    chance = math.sqrt(math.log(800 * rank.shape[1]) / (2 * len(groups[0])))
    reasons = []
    if (wrong := ~(errors <= _MOST_MISCALIBRATION + chance)).any():
        reasons.append(
            f"The posterior of {quoted(np.array(experiment.coding.labels)[wrong].tolist())} is "
            f"not calibrated: a cumulative probability is off by {errors.max():.2f}. Narrow the "
            "priors, or choose a quantity without point masses."
        )
    if not information > 3 * information.se + 0.002:
        reasons.append(
            f"No information on {quoted(experiment.coding.variables)} was found. Check that the "
            "data depends on it. If so, try narrower priors for the other latents."
        )
    coverage = np.column_stack([(np.abs(rank - 0.5) < level / 2).mean(0) for level in LEVELS])
    extent = np.stack([np.min(extents, axis=0), np.max(extents, axis=0)])
    return Assessment(information, coverage, errors, extent, reasons)


def watched(inputs: Inputs, statistic: np.ndarray) -> np.ndarray:
    """The figures by which a data set can be unlike every simulation."""
    return np.hstack([np.split(inputs.overall, 2, axis=1)[0], statistic])


def is_far(seen: np.ndarray, extent: np.ndarray) -> np.ndarray:
    margin = _MARGIN * (extent[1] - extent[0]) + 1e-6
    return ~((seen >= extent[0] - margin) & (seen <= extent[1] + margin)).all(1)


def _from_uniform(ranks: np.ndarray) -> np.ndarray:
    expected = (np.arange(len(ranks)) + 0.5) / len(ranks)
    return np.abs(np.sort(ranks, axis=0) - expected[:, None]).max(0)
