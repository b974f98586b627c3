"""From a solution of EM's equations to the result that users hold."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.compilation import in_float64
from numpyro_fisher.core.errors import quoted
from numpyro_fisher.core.sampling_distribution import Intervals
from numpyro_fisher.estimation import uncertainty
from numpyro_fisher.estimation.em.calibration import calibrate_fit
from numpyro_fisher.estimation.em.fitting import Fit
from numpyro_fisher.estimation.em.imputation import impute
from numpyro_fisher.estimation.em.marginal import marginal_scores
from numpyro_fisher.model.replay import OBSERVED
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.results.sources import ModelSource
from numpyro_fisher.results.verdict import Verdict
from numpyro_fisher.scoring.columns import Supports
from numpyro_fisher.scoring.scores import Scores

_DRAWN_VALUES = 20_000_000


def to_estimate(
    fit: Fit,
    refit: Callable[[Supports, np.random.Generator], Fit],
    seed: int,
    num_samples: int | None,
) -> Estimate:
    completed, solution, factor = fit.completed, fit.solution, fit.error_factor
    completion, system, is_exact = (
        completed.completion,
        solution.system,
        solution.conditional.is_exact,
    )

    calibration = calibrate_fit(fit, seed + 2) if factor.size else None
    distribution = None if calibration is None else calibration.distribution

    def compute_intervals() -> Intervals | None:
        if system is None or distribution is None:
            return None
        subject = completed.terms.subject
        constrain = uncertainty.build_constrainer(
            subject,
            completion.parameters,
            solution.position,
            lambda position: jax.tree.map(jnp.asarray, subject.example._replace(position=position)),
        )
        intervals = distribution.compute_intervals(system.moments.jacobian, constrain)
        return intervals.mask_values(fit.is_unknown)

    def draws() -> dict[str, np.ndarray]:
        data = sum(field.values.size for field in completed.terms.fields if completed.gaps)
        size = max(data, len(completed.joint.example[1]))
        affordable = int(np.clip(_DRAWN_VALUES // size, 20, 200))
        return impute(fit, distribution, np.random.default_rng(seed), num_samples or affordable)

    def scores(supports: Supports) -> Scores:
        rng = np.random.default_rng(seed + 1)
        if not supports:
            return marginal_scores(fit, rng)
        found = marginal_scores(refit(supports, rng), rng)
        return replace(found, notes=("refitted on the common scale", *found.notes))

    checks: dict[str, float] = {
        "rows": len(completed.terms.counted_rows),
        "iterations": len(solution.history),
    }
    fractions = np.full(len(solution.position), np.nan)
    if system is not None:
        fractions = np.clip(np.append(np.ones(system.num_flat), 1 - system.shares), 0, 1)
        checks["missing_information"] = fractions[system.num_flat :].max(initial=0.0)
        if not is_exact:
            checks["sampling_error"] = system.sampling_error.max()
    reasons = fit.reasons
    if calibration is not None:
        checks |= uncertainty.get_calibration_checks(calibration)
        owners = completion.parameters.owners()
        reasons = reasons or uncertainty.list_calibration_failures(calibration, owners)
    gaps = quoted(completed.terms.fields[i].name.removesuffix(OBSERVED) for i in completed.gaps)
    return Estimate(
        method="GradientEM",
        verdict=Verdict("em" if factor.size else "point", tuple(reasons), checks),
        values=completion.parameters.by_site(fit.values),
        find_intervals=in_float64(compute_intervals),
        find_samples=in_float64(draws),
        find_scores=in_float64(scores),
        source=ModelSource(completion.model, has_likelihood=False),
        latent_variables=tuple(completion.latent_names),
        notes=(f"Gaps: {gaps or 'none'}. E-step: {'exact' if is_exact else 'MCMC'}.", *fit.notes),
        fractions=tuple(fractions.tolist()),
        iterations=tuple(solution.history),
    )
