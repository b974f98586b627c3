"""From a model's density to a polished Gaussian, with draws that say how good it is."""

from typing import NamedTuple

import numpy as np

from numpyro_fisher.approximation.hierarchy import fit_hierarchy, refit_in_turn, scatter
from numpyro_fisher.approximation.matching import Fit, assess
from numpyro_fisher.approximation.other_modes import search_other_modes
from numpyro_fisher.approximation.propriety import is_degenerate, refuse_improper
from numpyro_fisher.approximation.race import race
from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.core.gaussian import axis_aligned
from numpyro_fisher.model.sites import DENSE_BY_DEFAULT
from numpyro_fisher.model.starts import find_starts
from numpyro_fisher.model.target import Draws, Target
from numpyro_fisher.sampling.climb import turn_angles
from numpyro_fisher.sampling.pilot import Pilot, polish
from numpyro_fisher.search.global_search import SearchResult

FAMILIES = ("auto", "dense", "low_rank", "diagonal")
_DENSE_AT_MOST = 2000
_MISPLACED_NATS = 3.0  # a rival that wins by more shows that the centring suits the wrong place


class Approximation(NamedTuple):
    pilot: Pilot  # around the polished Gaussian of the heaviest mode
    modes: list[Fit]
    starts: Draws
    search: SearchResult  # from the heaviest mode


def refuse_too_dense(target: Target, family: str) -> None:
    if family == "dense" and target.dim > _DENSE_AT_MOST:
        raise ModelError(
            f"The latent sites have {target.dim:,} dimensions, and family='dense' is limited to "
            f"{_DENSE_AT_MOST:,} by its time and memory. Use family='low_rank'."
        )


def first_starts(target: Target, rng: np.random.Generator) -> Draws:
    target.progress.stage = "Fitting"
    return turn_angles(target, find_starts(target, rng))


def approximate(
    target: Target, starts: Draws, rng: np.random.Generator, family: str = "auto"
) -> Approximation:
    """Find the posterior and fit a Gaussian to it, or refuse it as improper or walled in.

    A hierarchical target is left recentred.
    """
    if family == "auto":
        family = "dense" if target.dim <= DENSE_BY_DEFAULT else "low_rank"
    first = fit_hierarchy(target, starts, rng, family) if target.chart.centring else None
    scattered = starts if first is None else scatter(target, starts, first)
    modes = race(target, scattered, rng, family, first)
    if first is not None and modes[0].elbo > first.elbo + _MISPLACED_NATS:
        first = refit_in_turn(target, modes[0], rng)
        scattered = scatter(target, starts, first)
        modes = race(target, scattered, rng, family, first)
    refuse_improper(target, modes[0], scattered)
    if is_degenerate(modes[0].gaussian):  # the optimiser failed, and MCMC must do without it
        position = scattered.position[scattered.log_density.argmax()]
        modes = [assess(target, axis_aligned(position, np.full(target.dim, 0.1), family), rng)]
    target.progress.stage = "Searching"
    modes, search = search_other_modes(target, modes, rng)
    target.progress.stage = "Checking"
    return Approximation(polish(target, modes[0].gaussian, rng), modes, scattered, search)
