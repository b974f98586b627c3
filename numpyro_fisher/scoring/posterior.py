"""The leave-one-out scores of a posterior, from draws that are good enough for them."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from numpyro_fisher.core import serial
from numpyro_fisher.core.compilation import Batched, Program, collector_paused, float64
from numpyro_fisher.core.devices import gathered
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.options import key_of, seeds
from numpyro_fisher.model import enumeration, factors, observations
from numpyro_fisher.model.coordinates import fixer
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.fields import Subject, read_fields
from numpyro_fisher.sampling import importance
from numpyro_fisher.sampling.importance import MOST_PARETO_K
from numpyro_fisher.scoring import shape
from numpyro_fisher.scoring.censoring import validate_uncensored
from numpyro_fisher.scoring.columns import Supports
from numpyro_fisher.scoring.leakage import leak_reasons
from numpyro_fisher.scoring.log_predictive import compute_log_predictive
from numpyro_fisher.scoring.predictive import BLOCKS, Averages, Predictive, Samples
from numpyro_fisher.scoring.refinement import ROUND, fresh_draws
from numpyro_fisher.scoring.scores import Scores
from numpyro_fisher.scoring.terms import Terms

_EXAMPLES = 4
_LEAST_DRAWS, _MOST_TERMS = 1000, 10**7


def posterior_scores(
    model: Model, samples: Samples, *, standardize: bool, supports: Supports
) -> Scores:
    count = len(next(iter(samples.values())))
    if count < BLOCKS:
        raise ModelError(f"A score needs at least {BLOCKS} draws, not {count}. Raise num_samples.")
    rng = np.random.default_rng(0)
    with float64(), np.errstate(all="ignore"), gathered(model.bound.leaves) as leaves:
        model = replace(model, bound=replace(model.bound, leaves=leaves))
        order = importance.copies_together(samples[name] for name in model.survey.latent)
        order = order[enough_draws(count, sum(x.size for x in model.survey.observed.values()))]
        count = len(order)
        latents = {name: np.asarray(samples[name], float)[order] for name in model.survey.latent}
        draws = _with_discrete(model, latents, rng)
        examples = {
            n: x[np.linspace(0, count - 1, _EXAMPLES).astype(int)] for n, x in draws.items()
        }
        with collector_paused():
            subject = Subject(model, fixer, examples, tuple(draws))
            terms = Terms(subject, read_fields(subject), standardize=standardize, supports=supports)
            factors.validate_posterior(model, terms.prior_factors, draws)
            validate_uncensored(terms, subject.example)
            shape.Smoothness(terms, twice=False).require(subject.example)
            averages = Averages(terms, count, {})
        averages.add(draws, {})
        found, reasons = averages.predictive(), leak_reasons(terms, lambda: draws)
        notes = ["rescored on the common scale"] if supports else []
        if _is_fragile(terms, found):
            lengths, drawn = {len(field.values) for field in terms.fields}, 0
            for fresh, controls, is_sound in fresh_draws(model, draws, lengths, rng):
                if not drawn:
                    averages = Averages(terms, ROUND, {n: x.shape[2] for n, x in controls.items()})
                averages.add(draws := _with_discrete(model, fresh, rng), controls)
                found, drawn = averages.predictive(), drawn + ROUND
                if not is_sound:
                    reasons.append(
                        "The score magnifies errors in the draws, and further MCMC did not "
                        "converge. Integrate out the latents of each row, or reparameterise."
                    )
                if not is_sound or found.mcse <= 0.1 * _error(terms, found):
                    break
            notes.append(f"scored on {drawn:,} new MCMC draws")
        if names := averages.heavy_tailed_sites(draws):
            reasons.append(
                f"The probability ratios of {quoted(names)} have a Pareto k above "
                f"{MOST_PARETO_K}, so their means are not reliable. Integrate out the latents "
                "of each row."
            )
    if not np.isfinite(found.held_out).all():
        reasons.append(f"The score of {quoted(model.survey.observed)} is not finite at some draws.")
    rows = terms.counted_rows
    return Scores.of(
        terms,
        held_out={"leave_one_out": found.held_out[rows].copy},
        advised="leave_one_out",
        fitted=found.fitted[rows],
        mcse=found.mcse,
        reasons=tuple(reasons),
        notes=tuple(notes),
        get_log_predictive=cache(partial(compute_log_predictive, terms, latents)),
    )


def enough_draws(count: int, values: int) -> np.ndarray:
    """Evenly spaced. On many data values, what the rest would add is far below a score's se."""
    kept = min(count, max(_LEAST_DRAWS, _MOST_TERMS // max(values, 1)))
    return np.linspace(0, count - 1, kept).round().astype(int)


def _error(terms: Terms, found: Predictive) -> float:
    return serial.sum_error(found.held_out, terms.counts, ordered=False)


def _is_fragile(terms: Terms, found: Predictive) -> bool:
    """Whether the errors that a trusted fit may have would show beside the score's own.

    The penalty grows with the variance of the draws, so an sd that is 2% off moves it by 4%.
    """
    error = _error(terms, found)
    is_uncertain = 0.04 * (terms.counts @ (found.fitted - found.held_out)) > 0.15 * error
    return bool(error > 0 and (is_uncertain or found.mcse > 0.15 * error))


def _with_discrete(model: Model, draws: Samples, rng: np.random.Generator) -> Samples:
    """The draws, with an exact conditional draw of each latent that the fit summed out."""
    if not model.survey.discrete:
        return draws

    def sample(point: Any, data: Any) -> dict[str, jax.Array]:
        key = key_of(point[1])
        return enumeration.sample_discrete(
            lambda: model.bound.run(data), model.survey, fixer(point[0]), key, model.survey.discrete
        )

    if scanned := [name for name, site in model.survey.discrete.items() if site.in_scan]:
        raise ModelError(
            f"The discrete latent {quoted(scanned)} lies inside scan, where FIC cannot score "
            "it. Sum it out in the model, with a MixtureSameFamily for each step given the past."
        )
    count, data = len(next(iter(draws.values()))), model.bound.data
    points = (dict(draws), seeds(rng, count))
    program = Program(sample, jax.tree.map(lambda x: x[0], points), data)
    return {**draws, **Batched(program, data, observations.batch_size(model))(points)}
