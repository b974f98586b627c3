"""Choosing among the stages past the Gaussian, from the cheapest to the most general."""

import numpy as np

from numpyro_fisher.approximation.block import (
    find_distant_coordinates,
    fit_block_proposal,
    select_block,
)
from numpyro_fisher.approximation.fit import Approximation
from numpyro_fisher.approximation.modes import find_relabelled_sites
from numpyro_fisher.model.target import WIDE, Target
from numpyro_fisher.variational.importance_stage import reweight_adapted_mixture, reweight_modes
from numpyro_fisher.variational.mcmc_stage import sample_with_block_gibbs, sample_with_hmc
from numpyro_fisher.variational.stage import StageResult, compute_misfits

_MAX_REWEIGHTED_MISFIT, _MIN_BLOCK_MISFIT = 1.0, 0.7  # errors of a whitened score
_MAX_MISFIT_SEEDS = 4
_MAX_ADAPTED_DIM = 64
_ALWAYS_ADAPTED_DIM = 6  # up to it, an adapted mixture is cheaper than MCMC


def refine(
    target: Target,
    approximation: Approximation,
    rng: np.random.Generator,
    num_samples: int,
    budget: int,
) -> StageResult:
    """Draws from the first stage whose checks pass, or else from HMC."""
    distant = find_distant_coordinates(target, approximation, rng)
    misfits, result = compute_misfits(approximation.pilot), None
    # A t around the fit can miss a corner of a posterior that is far from Gaussian, unnoticed.
    if not len(distant) and misfits.max() < _MAX_REWEIGHTED_MISFIT:
        result = reweight_modes(target, approximation, rng, num_samples)
    if result:
        return result
    modes, block = approximation.modes, distant[:0]
    is_symmetric = len(modes) > 1 and find_relabelled_sites(target, modes)
    if may_adapt := target.dim <= WIDE and not is_symmetric:
        block = _choose_block(target, approximation, distant, misfits, rng)
    if len(block):
        proposal = fit_block_proposal(target, approximation, block, rng)
        if len(block) == target.dim:
            mixture = proposal.mixture
            result = reweight_adapted_mixture(target, approximation, mixture, rng, num_samples)
        else:
            result = sample_with_block_gibbs(
                target, approximation, proposal, rng, num_samples, budget
            )
    if not result and len(modes) > 1:
        result = reweight_modes(target, approximation, rng, num_samples)
    # HMC crosses to another mode or onto a plateau too rarely for its diagnostics to notice.
    if not result and len(distant) and len(block) < target.dim <= _MAX_ADAPTED_DIM and may_adapt:
        mixture = fit_block_proposal(target, approximation, np.arange(target.dim), rng).mixture
        result = reweight_adapted_mixture(target, approximation, mixture, rng, num_samples)
    return result or sample_with_hmc(target, approximation, rng, num_samples, budget)


def _choose_block(
    target: Target,
    approximation: Approximation,
    distant: np.ndarray,
    misfits: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The coordinates to draw from an adapted mixture; none if no small block will do."""
    if target.dim <= _ALWAYS_ADAPTED_DIM:
        return np.arange(target.dim)
    seeds = distant
    if not len(seeds) and not target.is_recentred:  # HMC suits a recentred hierarchy better
        worst = np.argsort(-misfits)[:_MAX_MISFIT_SEEDS]
        seeds = worst[misfits[worst] > max(_MIN_BLOCK_MISFIT, misfits.max() / 10)]
    return select_block(target, approximation, seeds, rng) if len(seeds) else seeds
