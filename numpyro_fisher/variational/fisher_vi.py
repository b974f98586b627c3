"""The front door of the main fit."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from numpyro_fisher.approximation.block import list_distant_points
from numpyro_fisher.approximation.fit import (
    FAMILIES,
    approximate,
    first_starts,
    refuse_too_dense,
)
from numpyro_fisher.approximation.hierarchy import centring_notes
from numpyro_fisher.core.compilation import float64
from numpyro_fisher.core.options import (
    Key,
    check_callable,
    check_choice,
    check_count,
    check_flags,
    describe_call,
    generator,
)
from numpyro_fisher.core.progress import Progress
from numpyro_fisher.core.threads import one_blas_thread
from numpyro_fisher.model.sites import DENSE_BY_DEFAULT
from numpyro_fisher.model.target import Target
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.results.sources import ModelSource
from numpyro_fisher.variational.empirical import read_target
from numpyro_fisher.variational.gaussian_stage import looks_gaussian, sample_gaussian
from numpyro_fisher.variational.refinement import refine
from numpyro_fisher.variational.stage import StageResult


@dataclass(frozen=True)
class FisherVI:
    """A checked posterior for a NumPyro model, with nothing to tune.

    A Gaussian is fitted in unconstrained space by matching scores. If a check finds it
    wrong, it is corrected by importance weights or, failing that, by MCMC in its coordinates.
    Hierarchical latents are recentred as it goes, and returned as the model wrote them.

    Parameters
    ----------
    model
        A NumPyro model. Any ``param`` sites are first fitted by marginal likelihood.
    family
        The Gaussian's covariance: ``"dense"``, ``"low_rank"``, ``"diagonal"``, or ``"auto"``,
        which is dense up to 300 dimensions and low-rank past them.
    refine
        If False, return the Gaussian's draws whatever the check finds. The verdict still
        says whether they can be trusted.
    num_samples
        How many draws to return.
    max_gradients
        About how many evaluations of the model MCMC may spend before it gives up.
    progress_bar
        Show progress on runs of over two seconds, in a terminal or a notebook.
    """

    model: Callable[..., Any]
    _: KW_ONLY
    family: str = "auto"
    refine: bool = True
    num_samples: int = 4000
    max_gradients: int = 2_000_000
    progress_bar: bool = True

    def __post_init__(self) -> None:
        check_callable("model", self.model)
        check_flags(refine=self.refine, progress_bar=self.progress_bar)
        check_choice("family", self.family, FAMILIES)
        check_count("num_samples", self.num_samples)
        check_count("max_gradients", self.max_gradients)

    def run(self, rng_key: Key, /, *args: Any, **kwargs: Any) -> Posterior:
        """Fit the model to its arguments. The same key gives the same draws.

        Raises ``ModelError`` if the model or data cannot be used, and emits one
        ``FitWarning`` if the result is not trusted.
        """
        rng = generator(rng_key)
        with float64(), np.errstate(all="ignore"), Progress(self.progress_bar) as progress:
            target, doubts = read_target(self.model, args, kwargs, rng, progress)
            has_large_algebra = self.family == "dense" and target.dim > DENSE_BY_DEFAULT
            with nullcontext() if has_large_algebra else one_blas_thread():
                posterior = self._run_stages(target, doubts, rng)
        posterior.verdict.warn()
        return replace(posterior, call=describe_call(self, rng_key), steps=tuple(target.steps))

    def _run_stages(self, target: Target, doubts: list[str], rng: np.random.Generator) -> Posterior:
        target.refuse_oversized(self.num_samples)
        refuse_too_dense(target, self.family)
        approximation = approximate(target, first_starts(target, rng), rng, self.family)
        pilot = approximation.pilot
        spent_on_fit, gaussian_seed = target.evaluations, rng.integers(2**63)

        fitted = target.frozen()  # MCMC may recentre the target again

        def first_rung(budget: int = self.max_gradients) -> Posterior:
            own_rng, before = np.random.default_rng(gaussian_seed), fitted.evaluations
            with float64(), np.errstate(all="ignore"):
                result = sample_gaussian(fitted, approximation, own_rng, self.num_samples, budget)
                source = ModelSource(fitted.model, fitted.embed_gaussian(pilot.gaussian), fitted)
            spent = spent_on_fit + max(fitted.evaluations - before - self.num_samples, 0)
            return _posterior(fitted, result, doubts, source, spent)

        if not self.refine:
            return first_rung()
        if not len(list_distant_points(approximation)) and looks_gaussian(target, pilot):
            gaussian_fit = first_rung(budget=0)  # chains that check it might as well replace it
            if gaussian_fit.verdict.trusted:
                return gaussian_fit
            del gaussian_fit
            target.evaluations = fitted.evaluations
        target.progress.stage = "Reweighting"
        result = refine(target, approximation, rng, self.num_samples, self.max_gradients)
        spent = target.evaluations - self.num_samples * (result.verdict.stage == "importance")
        source = ModelSource(target.model, target=target)
        return _posterior(target, result, doubts, source, max(spent, 0), first_rung)


def _posterior(
    target: Target,
    result: StageResult,
    doubts: list[str],
    source: ModelSource,
    num_gradients: int,
    first_rung: Callable[[], Posterior] | None = None,
) -> Posterior:
    verdict = result.verdict.with_callback_failures(target.program.callback_failures)
    if not verdict.trusted and not target.model.survey.observed:
        hint = " No site is observed: if one should be, pass its data."
        verdict = replace(verdict, reasons=(verdict.reasons[0] + hint, *verdict.reasons[1:]))
    return Posterior(
        method="FisherVI",
        verdict=replace(verdict, notes=(*centring_notes(target), *verdict.notes)).with_reasons(
            doubts
        ),
        num_gradients=num_gradients,
        num_chains=result.num_chains,
        samples=result.samples,
        statistics=result.stats,
        source=source,
        fitted=target.model.bound.params,
        first_rung=first_rung,
    )
