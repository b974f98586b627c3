"""The front door of score matching."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from numpyro_fisher.core.compilation import collector_paused, float64
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.options import (
    Key,
    check_callable,
    check_choice,
    check_count,
    check_flags,
    check_number,
    check_optimizer,
    check_site_names,
    describe_call,
    generator,
)
from numpyro_fisher.core.progress import Progress
from numpyro_fisher.estimation import search
from numpyro_fisher.estimation.estimates import Fit, to_estimate
from numpyro_fisher.estimation.model_terms import account_for_terms, attach_log_predictive
from numpyro_fisher.estimation.objective import OBJECTIVES, Objective
from numpyro_fisher.estimation.peak import Peak
from numpyro_fisher.estimation.soundness import Findings, density_reasons, unidentified_error
from numpyro_fisher.estimation.training import train
from numpyro_fisher.model import checks, unknowns
from numpyro_fisher.model.arguments import BoundModel, first_that_works, gathered
from numpyro_fisher.model.coordinates import constrainer, plain_chart
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.fields import Subject, read_fields
from numpyro_fisher.model.row_options import RowAxis, apply_row_options, validate_row_options
from numpyro_fisher.model.sites import survey
from numpyro_fisher.model.validation import validate_data
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.scoring import shape
from numpyro_fisher.scoring.columns import Supports
from numpyro_fisher.scoring.terms import Terms

_MOST_WITH_ERRORS = 4000  # parameters
_MOST_GRADIENT_ENTRIES = 400_000_000  # rows times parameters
_MOST_PARAMETERS = 10_000_000
_LEAST_NETWORK = 20  # parameters; a smaller model with flat directions is a mistake
_BATCH_SIZE = 256


@dataclass(frozen=True)
class ScoreMatching:
    """The estimate that maximises W, which needs no normalising constant and no tuning.

    Parameters
    ----------
    model
        A NumPyro model. Priors give a support and a start, and nothing more.
    objective
        ``"exact"``; ``"sliced"``, which takes the Laplacian along one random direction for each
        row; or ``"denoising"``, which fits the data blurred by a little noise.
    parameters
        The sites to estimate, if not those that the model implies.
    standardize
        Score each column in units of its sd, so that its units do not matter.
    row_axis
        The batch axis along which the rows of the observed sites run, or a dictionary by site. By
        default the first, or the longest if the first has under 20 entries and a fifth as many.
    scoring
        Where one observed site is modelled given another: ``"joint"`` differentiates their joint
        density, ``"conditional"`` holds the other fixed, and ``"auto"`` is joint where possible.
    noise_scale
        For ``"denoising"``, the sd of the noise in those units. By default it is a twentieth of
        the fitted density's own width.
    optimizer, batch_size
        Given either, train on minibatches with this Optax optimiser (default: Adam, 256 rows).
    max_steps
        The most minibatch steps.
    num_samples
        How many draws of the sampling distribution the result offers.
    progress_bar
        Show progress on training of over two seconds, in a terminal or a notebook.
    """

    model: Callable[..., Any]
    _: KW_ONLY
    objective: str = "exact"
    parameters: Sequence[str] | None = None
    standardize: bool = True
    row_axis: RowAxis = None
    scoring: str = "auto"
    noise_scale: float | None = None
    optimizer: Any = None
    batch_size: int | None = None
    max_steps: int = 50_000
    num_samples: int = 4000
    progress_bar: bool = True

    def __post_init__(self) -> None:
        check_callable("model", self.model)
        check_flags(standardize=self.standardize, progress_bar=self.progress_bar)
        check_site_names("parameters", self.parameters)
        validate_row_options(self.row_axis, self.scoring)
        check_choice("objective", self.objective, OBJECTIVES)
        check_count("num_samples", self.num_samples)
        check_count("max_steps", self.max_steps)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        if self.noise_scale is not None:
            check_number("noise_scale", self.noise_scale, 0)
            if self.objective != "denoising":
                raise ValueError(
                    f'noise_scale goes with objective="denoising", not {self.objective!r}.'
                )
        check_optimizer(self.optimizer)
        if isinstance(self.parameters, str):
            object.__setattr__(self, "parameters", [self.parameters])

    def run(self, rng_key: Key, /, *args: Any, **kwargs: Any) -> Estimate:
        """Fit the model to its arguments.

        Raises ``ModelError`` if the model or data cannot be used, and emits one
        ``FitWarning`` if the result is not trusted.
        """
        estimate = self.estimate(generator(rng_key), args, kwargs)
        estimate.verdict.warn()
        return replace(estimate, call=describe_call(self, rng_key))

    def estimate(self, rng: np.random.Generator, args: Any, kwargs: Any) -> Estimate:
        """``run`` without its warning, for a method that builds on this one."""
        with float64(), np.errstate(all="ignore"), gathered(args, kwargs) as (args, kwargs):
            with collector_paused():
                start, objective = first_that_works(
                    lambda bound: self._read(bound, rng), self.model, args, kwargs
                )
            return self._estimate(self._fit(objective, start, rng), rng)

    def _read(self, bound: BoundModel, rng: np.random.Generator) -> tuple[np.ndarray, Objective]:
        model = apply_row_options(Model(bound, survey(bound)), self.row_axis, self.scoring)
        model, latents = unknowns.split(model, self.parameters)
        if latents or not model.survey.latent:
            raise checks.latent_variable_error(latents)
        if model.survey.dim > _MOST_PARAMETERS:
            raise ModelError(
                f"{quoted(model.survey.latent)} hold {model.survey.dim:,} numbers, and the limit "
                f"is {_MOST_PARAMETERS:,}. Use a smaller model."
            )
        (start, examples), chart = (
            unknowns.starting_points(model, rng),
            plain_chart(model.survey.dim),
        )
        subject = Subject(
            model, lambda position: constrainer(model.survey, position, chart), examples
        )
        objective = self._objective(subject, {}, rng)
        validate_data(bound)
        return start, objective

    def _objective(
        self, subject: Subject, supports: Supports, rng: np.random.Generator
    ) -> Objective:
        terms = Terms(
            subject, read_fields(subject), standardize=self.standardize, supports=supports
        )
        for field in terms.fields:
            if (
                field.is_discrete
                and (field.values == field.values.flat[0]).all()
                and len(field.values) > 1
            ):
                raise ModelError(
                    f"Site {field.name!r} is constant, so no finite estimate fits it best. Use "
                    "FisherVI with a prior, or leave it out unless it stands for censored rows."
                )
        objective = Objective(terms, self.objective, rng)
        if self.noise_scale is not None:
            objective.noise_scale = self.noise_scale
        return objective

    def _fit(self, objective: Objective, start: np.ndarray, rng: np.random.Generator) -> Fit:
        terms = objective.terms
        start = search.finite_start(objective.summary, start, rng)
        smoothness = shape.Smoothness(terms, twice=self.objective != "denoising")
        smoothness.require(terms.subject.example)
        fit = self._maximise(objective, start, rng)
        for _ in range(3 if self.objective == "denoising" and self.noise_scale is None else 0):
            width = np.sqrt(
                terms.num_entries / fit.peak.w.sum()
            )  # at a maximum, W is the squared score
            if not objective.noise_scale > 0.1 * width or fit.steps:
                break
            objective.noise_scale = 0.05 * width
            fit = self._maximise(objective, fit.peak.position, rng)
        if not fit.findings.has_collapsed:
            smoothness.require(fit.peak.position)
        if fit.findings.flat and not fit.findings.reasons:
            raise unidentified_error(fit.findings.flat)
        reasons = [
            *fit.findings.reasons,
            *density_reasons(objective.summary.terms, fit.peak.position),
        ]
        if fit.has_errors and terms.num_entries <= objective.dim and terms.counts.max() <= 1:
            reasons.append(
                f"There are no more values than numbers in {quoted(objective.owners.tolist())}, "
                "which leaves nothing to give standard errors. Use FisherVI, with priors."
            )
        return fit._replace(findings=fit.findings._replace(reasons=reasons))

    def _maximise(self, objective: Objective, start: np.ndarray, rng: np.random.Generator) -> Fit:
        dim, is_chosen = objective.dim, self.optimizer is not None or self.batch_size is not None
        has_errors = (
            dim <= _MOST_WITH_ERRORS and dim * len(objective.terms.counts) <= _MOST_GRADIENT_ENTRIES
        )
        may_train = (
            is_chosen or not has_errors or (self.objective != "exact" and dim > _LEAST_NETWORK)
        )
        if not is_chosen:
            if not objective.is_dense:
                maximum = search.maximize_with_conjugate_gradients(objective, start, rng)
                if maximum is not None:
                    return Fit(*maximum, has_errors)
            if not may_train:
                return Fit(*search.maximize_with_newton(objective, start, rng), True)
            if has_errors and objective.is_dense:
                peak, findings = search.briefly(objective, start)
                if findings.is_sound:
                    return Fit(*search.maximize_with_newton(objective, peak.position, rng), True)
        with Progress(self.progress_bar) as progress:
            position, steps, has_settled = train(
                objective,
                start,
                rng,
                progress,
                optimizer=self.optimizer,
                batch_size=self.batch_size or _BATCH_SIZE,
                max_steps=self.max_steps,
            )
        if objective.is_dense and has_errors:  # finish exactly, where there is an end
            peak, findings = search.briefly(objective, position)
            if findings.is_sound or dim <= _LEAST_NETWORK:
                return Fit(*search.maximize_with_newton(objective, peak.position, rng), True, steps)
        unsettled = (
            f"Training of {quoted(objective.owners.tolist())} had not settled after {steps:,} "
            "steps. Raise max_steps, or pass an optimizer with another learning rate."
        )
        return Fit(
            Peak(objective, position),
            Findings([] if has_settled else [unsettled], []),
            False,
            steps,
        )

    def _estimate(self, fit: Fit, rng: np.random.Generator) -> Estimate:
        seed, exact = (
            rng.integers(2**63),
            replace(self, objective="exact", noise_scale=None, optimizer=None, batch_size=None),
        )

        def refit(supports: Supports) -> Fit:
            own = np.random.default_rng(seed)
            objective = exact._objective(fit.peak.objective.terms.subject, supports, own)
            return exact._fit(objective, fit.peak.position, own)

        terms, estimate = fit.peak.objective.terms, to_estimate(fit, refit, seed, self.num_samples)
        return account_for_terms(attach_log_predictive(estimate, terms), terms, fit.peak.position)
