"""From a maximum of W to the result that users hold."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.compilation import Batched, Program, in_float64
from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.core.sampling_distribution import Intervals
from numpyro_fisher.estimation import uncertainty
from numpyro_fisher.estimation.peak import Peak
from numpyro_fisher.estimation.soundness import Findings
from numpyro_fisher.model import observations
from numpyro_fisher.model.fields import Subject
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.results.sources import ModelSource
from numpyro_fisher.results.verdict import Verdict
from numpyro_fisher.scoring.columns import Supports
from numpyro_fisher.scoring.leakage import leak_reasons
from numpyro_fisher.scoring.scores import Scores


class Fit(NamedTuple):
    peak: Peak
    findings: Findings
    has_errors: bool  # whether it is a maximum at which a sandwich holds and can be afforded
    steps: int = 0  # of minibatch training


def to_estimate(
    fit: Fit, refit: Callable[[Supports], Fit], seed: Any, num_samples: int
) -> Estimate:
    peak, terms = fit.peak, fit.peak.objective.terms
    model = terms.subject.model
    has_errors = fit.has_errors and not fit.findings.has_collapsed
    is_eager = peak.objective.is_dense or peak.has_cheap_calibration
    if has_errors and is_eager:
        has_errors = bool(np.isfinite(peak.curvature).all() and np.isfinite(peak.gradients).all())

    def draws() -> dict[str, np.ndarray]:
        positions = peak.position[None]
        if has_errors:
            rng = np.random.default_rng(seed)
            positions = positions + peak.calibration.distribution.draw_errors(rng, num_samples)
        return site_values(terms.subject, positions)

    def compute_intervals() -> Intervals | None:
        if not has_errors:
            return None
        constrain = uncertainty.build_constrainer(
            terms.subject, model.survey, peak.position, lambda x: x
        )
        intervals = peak.calibration.distribution.compute_intervals(peak.jacobian, constrain)
        if reasons:
            return intervals
        # A deferred calibration can no longer change the verdict, so it withholds what fails.
        return intervals.mask_values(peak.jacobian[:, peak.calibration.has_failed].any(1))

    def scores(supports: Supports) -> Scores:
        if not fit.has_errors:
            raise ModelError(
                "FIC needs the curvature at a maximum of W, and this estimate was trained by "
                "minibatches or has too many parameters for that. Judge it on held-out rows."
            )
        if supports:
            return _scores(refit(supports), "refitted on the common scale")
        if peak.objective.method != "exact":
            return _scores(refit({}), "refitted with the exact objective")
        return _scores(fit)

    checks = {"rows": terms.counts.sum(), "remaining_step": fit.findings.remaining_step}
    reasons = fit.findings.reasons
    if has_errors and is_eager:
        checks |= uncertainty.get_calibration_checks(peak.calibration)
        owners = peak.objective.owners
        reasons = reasons or uncertainty.list_calibration_failures(peak.calibration, owners)
    elif has_errors and not reasons:
        # Condensed rows are identically distributed, so their data shows any dependence.
        series = peak.w[:, None] if peak.objective.summary is peak.objective else terms.table()
        reasons = uncertainty.list_dependence_failures(terms, series)
    if peak.objective.method == "denoising":
        checks["noise_scale"] = peak.objective.noise_scale
    if fit.steps:
        checks["steps"] = fit.steps
    return Estimate(
        method="ScoreMatching",
        verdict=Verdict(
            "estimate" if fit.has_errors else "point",
            tuple(reasons),
            {name: value for name, value in checks.items() if np.isfinite(value)},
        ),
        values=model.survey.by_site(peak.values),
        find_intervals=in_float64(compute_intervals),
        find_samples=in_float64(draws),
        find_scores=in_float64(scores),
        source=ModelSource(model),
    )


def site_values(subject: Subject, positions: np.ndarray) -> dict[str, np.ndarray]:
    """Each parameter and deterministic site at these positions."""
    model = subject.model

    def read(position: Any, data: Any) -> dict[str, Any]:
        sites = subject.trace(position, data)
        return {name: jnp.asarray(sites[name]["value"]) for name in model.survey.returned}

    size = min(len(positions), observations.batch_size(model))
    found = Batched(Program(read, positions[0], model.bound.data), model.bound.data, size)(
        positions
    )
    return {name: found[name] for name in model.survey.returned}


def _scores(fit: Fit, note: str = "") -> Scores:
    peak, terms = fit.peak, fit.peak.objective.terms
    rows, corrections = terms.counted_rows, peak.corrections
    is_void = fit.findings.has_collapsed or not np.isfinite(peak.curvature).all()
    leaks = leak_reasons(terms, lambda: site_values(terms.subject, peak.position[None]))

    def held_out(correction: str) -> np.ndarray:
        return np.full(len(rows), np.nan) if is_void else peak.held_out(correction)[rows]

    return Scores.of(
        terms,
        held_out={name: cache(partial(in_float64(held_out), name)) for name in corrections},
        advised=[name for name, is_needed in corrections.items() if is_needed][-1],
        fitted=peak.w[rows],
        reasons=(*leaks, *fit.findings.reasons),
        notes=(note,) if note else (),
    )
