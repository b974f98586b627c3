"""What each stage of a fit returns, and the checks and notes that the stages share."""

from typing import NamedTuple

import numpy as np

from numpyro_fisher.approximation.fit import Approximation
from numpyro_fisher.approximation.matching import coordinate_misfits
from numpyro_fisher.approximation.race import MAX_RIVALS
from numpyro_fisher.core.errors import quoted
from numpyro_fisher.model.target import Draws, Target
from numpyro_fisher.results.posterior import Statistics
from numpyro_fisher.results.verdict import Verdict
from numpyro_fisher.sampling import chains, tails
from numpyro_fisher.sampling.pilot import Pilot


class StageResult(NamedTuple):
    samples: dict[str, np.ndarray]
    stats: Statistics
    verdict: Verdict
    num_chains: int = 1


def compute_misfits(pilot: Pilot) -> np.ndarray:
    """Each coordinate's share of the Fisher divergence."""
    gaussian, usable = pilot.gaussian, pilot.draws.usable
    if not usable.any():
        return np.full(len(gaussian.mean), np.inf)
    scores = gaussian.whiten_scores(pilot.draws.score[usable])
    return coordinate_misfits(gaussian, pilot.noise[usable], scores)


def check_sds(
    target: Target, approximation: Approximation, sample: tails.WeightedRows, sites: np.ndarray
) -> tuple[str, ...]:
    """Failure messages for latents whose returned draws have the wrong sd; one site per column."""
    is_multimodal = len(approximation.modes) > 1 or len(approximation.search.maxima) > 0
    is_wrong = tails.find_wrong_sds(sample, is_multimodal=is_multimodal)
    wrong = [site for site in sites[is_wrong].tolist() if site in target.model.survey.latent]
    message = (
        f"The sd of {quoted(wrong)} is set by a distant mode or tail that is too rare for "
        f"{len(sample.rows):,} draws to represent. Raise num_samples, or exclude it by the prior."
    )
    return (message,) if wrong else ()


def describe_modes(approximation: Approximation) -> tuple[str, ...]:
    count = len(approximation.modes)
    described = f"at least {count}" if count > MAX_RIVALS else count
    note = f"The draws cover {described} separate modes, each in proportion to its mass."
    return (note,) if count > 1 else ()


def failure_reasons(target: Target, draws: Draws) -> list[str]:
    failed = np.isnan(draws.log_density)
    if failed.mean() <= chains.MAX_DIVERGENT_SHARE:
        return []
    offsets = np.abs(draws.position[failed].mean(0) - draws.position.mean(0))
    site = target.owners[np.argmax(offsets / draws.position.std(0))]
    return [
        f"The model's density or gradient is NaN at {failed.mean():.1%} of the draws, mostly at "
        f"extreme values of {str(site)!r}. Give it a prior whose support keeps the model valid."
    ]
