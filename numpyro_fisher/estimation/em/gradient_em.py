"""The front door of estimation with missing data and latent variables."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from numpyro_fisher.core.compilation import collector_paused, float64
from numpyro_fisher.core.options import (
    Key,
    check_callable,
    check_count,
    check_flags,
    check_site_names,
    describe_call,
    generator,
)
from numpyro_fisher.core.progress import Progress
from numpyro_fisher.estimation.em.completed import Completed
from numpyro_fisher.estimation.em.completion import Completion
from numpyro_fisher.estimation.em.estimates import to_estimate
from numpyro_fisher.estimation.em.fitting import Fit, fit
from numpyro_fisher.estimation.model_terms import account_for_terms
from numpyro_fisher.estimation.score_matching import ScoreMatching
from numpyro_fisher.expectation.joint import Density
from numpyro_fisher.model import checks, unknowns
from numpyro_fisher.model.arguments import BoundModel, first_that_works, gathered
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.row_options import RowAxis, apply_row_options, validate_row_options
from numpyro_fisher.model.sites import survey
from numpyro_fisher.model.validation import validate_data
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.scoring.columns import Supports


@dataclass(frozen=True)
class GradientEM:
    """Score matching with missing data and latent variables, which needs no normalising constant.

    Parameters
    ----------
    model
        A NumPyro model. NaN in an observed site, or ``obs_mask``, marks what is missing.
    parameters
        The sites to estimate, if not those that the model implies. The rest are latent variables.
    standardize
        Score each column in units of its sd, so that its units do not matter.
    row_axis
        The batch axis along which the rows of the observed sites run, or a dictionary by site. By
        default the first, or the longest if the first has under 20 entries and a fifth as many.
    scoring
        Where one observed site is modelled given another: ``"joint"`` differentiates their joint
        density, ``"conditional"`` holds the other fixed, and ``"auto"`` is joint where possible.
    num_samples
        How many draws and completed data sets the result offers. By default 200, or as few as 20
        where they would hold over 20 million numbers.
    max_iterations
        The most accelerated steps.
    progress_bar
        Show progress on runs of over two seconds, in a terminal or a notebook.
    """

    model: Callable[..., Any]
    _: KW_ONLY
    parameters: Sequence[str] | None = None
    standardize: bool = True
    row_axis: RowAxis = None
    scoring: str = "auto"
    num_samples: int | None = None
    max_iterations: int = 100
    progress_bar: bool = True

    def __post_init__(self) -> None:
        check_callable("model", self.model)
        check_flags(standardize=self.standardize, progress_bar=self.progress_bar)
        check_site_names("parameters", self.parameters)
        validate_row_options(self.row_axis, self.scoring)
        check_count("max_iterations", self.max_iterations)
        if self.num_samples is not None:
            check_count("num_samples", self.num_samples)
        if isinstance(self.parameters, str):
            object.__setattr__(self, "parameters", [self.parameters])

    def run(self, rng_key: Key, /, *args: Any, **kwargs: Any) -> Estimate:
        """Fit the model to its arguments. The same key gives the same result.

        Raises ``ModelError`` if the model or data cannot be used, and emits one
        ``FitWarning`` if the result is not trusted.
        """
        rng = generator(rng_key)
        with float64(), np.errstate(all="ignore"), gathered(args, kwargs) as (args, kwargs):
            with collector_paused():
                read = first_that_works(lambda b: self._read(b, rng), self.model, args, kwargs)
            estimate = (
                self._of_complete_data(rng_key, args, kwargs)
                if read is None
                else self._estimate(*read, rng)
            )
        estimate.verdict.warn()
        return replace(estimate, call=describe_call(self, rng_key))

    def _read(
        self, bound: BoundModel, rng: np.random.Generator
    ) -> tuple[Completed, Density, np.ndarray] | None:
        bound = replace(bound, has_gaps=True)
        model = apply_row_options(Model(bound, survey(bound)), self.row_axis, self.scoring)
        model, latents = unknowns.split(model, self.parameters)
        parameters = model.survey.keeping(model.survey.latent.keys() - latents.keys())
        if not parameters.latent:
            raise checks.latent_variable_error({})
        start, examples = unknowns.starting_points(Model(bound, parameters), rng)
        completion = Completion(model, list(latents), examples, rng)
        if not completion.is_needed:
            return None
        completed = Completed(completion, standardize=self.standardize, supports={})
        density = completed.compile()
        validate_data(bound)
        return completed, density, start

    def _of_complete_data(self, rng_key: Key, args: Any, kwargs: Any) -> Estimate:
        plain = ScoreMatching(
            self.model,
            parameters=self.parameters,
            standardize=self.standardize,
            row_axis=self.row_axis,
            scoring=self.scoring,
            num_samples=self.num_samples or ScoreMatching.num_samples,
            progress_bar=self.progress_bar,
        )
        return replace(plain.estimate(generator(rng_key), args, kwargs), method="GradientEM")

    def _estimate(
        self, completed: Completed, density: Density, start: np.ndarray, rng: np.random.Generator
    ) -> Estimate:
        with Progress(self.progress_bar) as progress:
            found = fit(completed, density, start, rng, progress, self.max_iterations)

        def refit(supports: Supports, rng: np.random.Generator) -> Fit:
            narrowed = Completed(
                completed.completion, standardize=self.standardize, supports=supports
            )
            position = found.solution.position
            return fit(narrowed, narrowed.compile(), position, rng, Progress(), self.max_iterations)

        estimate = to_estimate(found, refit, int(rng.integers(2**62)), self.num_samples)
        point = completed.terms.subject.example._replace(position=found.solution.position)
        return account_for_terms(estimate, completed.terms, point)
