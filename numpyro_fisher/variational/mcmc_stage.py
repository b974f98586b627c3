"""The MCMC stage: HMC in the Gaussian's coordinates, alone or with Gibbs updates of a block."""

from dataclasses import replace

import numpy as np

from numpyro_fisher.approximation.block import BlockProposal
from numpyro_fisher.approximation.fit import Approximation
from numpyro_fisher.approximation.modes import check_line_coverage, check_tail_masses, mode_reasons
from numpyro_fisher.model.target import BATCH_SIZE, Draws, Target
from numpyro_fisher.results.verdict import Verdict, judge_chains
from numpyro_fisher.sampling import chains
from numpyro_fisher.sampling.block_gibbs import BlockGibbs
from numpyro_fisher.sampling.importance import HeavyTailed
from numpyro_fisher.variational.stage import StageResult, check_sds, describe_modes

_GIBBS_BUDGET_PER_DRAW = 100  # evaluations; a run that mixes well takes 22
_MIN_BUDGETED_DRAWS = 4000


def sample_with_hmc(
    target: Target,
    approximation: Approximation,
    rng: np.random.Generator,
    num_samples: int,
    budget: int,
) -> StageResult:
    may_recentre = target.is_recentred and len(approximation.modes) == 1
    run, verdict = run_chains(target, approximation, rng, num_samples, budget, may_recentre)
    return _make_result(target, run, verdict)


def sample_with_block_gibbs(
    target: Target,
    approximation: Approximation,
    proposal: BlockProposal,
    rng: np.random.Generator,
    num_samples: int,
    budget: int,
) -> StageResult | None:
    """None if the chains fail their checks, with at least half of ``budget`` left for HMC."""
    budget = min(budget // 2, _GIBBS_BUDGET_PER_DRAW * max(num_samples, _MIN_BUDGETED_DRAWS))
    gibbs = BlockGibbs(target, *proposal, rng)
    run, verdict = run_chains(target, approximation, rng, num_samples, budget, False, gibbs)
    if not verdict.trusted:
        return None
    positions, sample = gibbs.resample(run.draws)
    run = run._replace(draws=target.evaluate(positions, keep_scores=False))
    reasons = check_sds(target, approximation, sample, target.watched_owners[proposal.columns])
    notes = describe_modes(approximation)
    return _make_result(target, run, replace(verdict, reasons=reasons, notes=notes))


def run_chains(
    target: Target,
    approximation: Approximation,
    rng: np.random.Generator,
    num_samples: int,
    budget: int,
    may_recentre: bool,
    gibbs: BlockGibbs | None = None,
) -> tuple[chains.Run, Verdict]:
    """HMC from the fit, with chains in every mode so that R-hat tests whether they connect."""
    pilot, modes, *_ = approximation
    state = _chain_starts(target, approximation, rng)
    run = chains.sample(
        target,
        pilot.gaussian,
        state,
        rng,
        num_samples=num_samples,
        budget=budget,
        may_recentre=may_recentre,
        gibbs=gibbs,
    )
    verdict = judge_chains(
        run.convergence.mixing,
        run.convergence.owners,
        needed_ess=run.convergence.needed_ess,
        divergent_share=run.convergence.divergent_share,
        remedy=f"Raise max_gradients above {budget:,}, or reparameterise."
        if run.out_of_budget and len(modes) == 1
        else "Reparameterise them.",
    )
    if not verdict.trusted:
        return run, verdict.with_reasons(mode_reasons(target, modes))
    ess = min(verdict.checks["ess_tail"], num_samples)
    # Warm-up may have recentred the latents again, so that the scans' values no longer apply.
    failure_messages = check_line_coverage(
        target, approximation, run.draws.position, ess, is_recentred=not may_recentre
    )
    if not (failure_messages or gibbs):
        failure_messages = check_tail_masses(target, approximation, run.draws.position, ess)
    return run, verdict.with_reasons(failure_messages)


def _chain_starts(target: Target, approximation: Approximation, rng: np.random.Generator) -> Draws:
    pilot, modes, starts, _ = approximation
    # Gumbel noise picks by weight without replacement, so no two chains start together.
    log_ratios = pilot.draws.log_density - HeavyTailed(pilot.gaussian).log_density(pilot.noise)
    ranking = np.where(pilot.draws.usable, log_ratios + rng.gumbel(size=len(log_ratios)), -np.inf)
    pools = [pilot.draws.take(np.argsort(-ranking)[:BATCH_SIZE])]
    pools += [target.evaluate(mode.gaussian.place(0.5 * mode.noise)) for mode in modes[1:]]
    pools = [pool.take(pool.usable) for pool in pools if pool.usable.any()] or [starts]
    shares = np.array_split(np.arange(BATCH_SIZE), len(pools))
    return Draws.join(
        *(
            pool.take(np.arange(len(share)) % len(pool.position))
            for pool, share in zip(pools, shares, strict=True)
        )
    )


def _make_result(target: Target, run: chains.Run, verdict: Verdict) -> StageResult:
    stats = {"lp": run.draws.log_density, **run.transitions._asdict()}
    is_divisible = len(run.draws.position) % chains.REPORTED_CHAINS == 0
    samples = target.values(run.draws.position, run.draws.watched)
    return StageResult(samples, stats, verdict, chains.REPORTED_CHAINS if is_divisible else 1)
