"""The result of a posterior fit."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from numpyro_fisher.core.global_state import GLOBAL_LOCK
from numpyro_fisher.core.options import select_sites
from numpyro_fisher.model.replay import named_arrays
from numpyro_fisher.results import inference_data, storage
from numpyro_fisher.results.guides import guide_params, make_guide
from numpyro_fisher.results.numpyro_run import read_run
from numpyro_fisher.results.printing import PRINTED_ROWS
from numpyro_fisher.results.result import Result, read_only
from numpyro_fisher.results.sources import ModelSource, StoredSource, nesting
from numpyro_fisher.results.summary import split_complex_sites, summarise
from numpyro_fisher.results.verdict import Verdict
from numpyro_fisher.scoring.columns import Supports
from numpyro_fisher.scoring.posterior import posterior_scores
from numpyro_fisher.scoring.scores import Scores

Statistics = Mapping[str, np.ndarray] | Callable[[], Mapping[str, np.ndarray]]

_FITTED = "fitted_params"

_PRIOR_NOTE = "No site is observed, so these draws are from the prior, times any factor sites."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Posterior(Result):
    """Draws from a posterior, with the verdict on them.

    Attributes
    ----------
    method
        What made the draws.
    verdict
        Whether to trust them.
    num_gradients
        Evaluations of the model spent on fitting, checking and sampling. The one evaluation
        of each returned draw is not counted, nor is the warm-up of NumPyro's NUTS.
    num_chains
        How many chains lie end to end in the draws; 1 for independent draws.
    fitted
        The values of the model's ``param`` sites, on which the draws are conditional.
    """

    method: str
    verdict: Verdict
    num_gradients: int
    num_chains: int
    samples: Mapping[str, np.ndarray]
    statistics: Statistics
    source: ModelSource | StoredSource
    first_rung: Callable[..., Posterior] | None = None  # takes an optional budget for MCMC
    fitted: Mapping[str, Any] = field(default_factory=dict)
    call: str = ""
    steps: tuple[tuple[int, int, float], ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "samples", read_only(self.samples))
        is_prior = isinstance(self.source, ModelSource) and not self.source.model.survey.observed
        if is_prior and _PRIOR_NOTE not in self.verdict.notes:
            notes = (*self.verdict.notes, _PRIOR_NOTE)
            object.__setattr__(self, "verdict", replace(self.verdict, notes=notes))

    @classmethod
    def from_mcmc(cls, mcmc: Any, /, *args: Any, **kwargs: Any) -> Posterior:
        """Wrap a finished NumPyro ``MCMC`` run, given the model's arguments again."""
        posterior = cls(**read_run(mcmc, args, kwargs))
        posterior.verdict.warn()
        return posterior

    @cached_property
    def sample_stats(self) -> Mapping[str, np.ndarray]:
        """Each draw's ``lp``, the unconstrained log density, with ``log_q`` or the sampler's."""
        return read_only(self.statistics() if callable(self.statistics) else self.statistics)

    @cached_property
    def variational(self) -> Posterior:
        """``FisherVI``'s first rung, the plain Gaussian fit, with its own verdict."""
        if self.verdict.stage == "variational":
            return self
        if self.first_rung is None:
            raise AttributeError(f"A result of {self.method} has no variational stage.")
        return self._build_variational()

    @cached_property
    def guide(self) -> Any:
        """A guide with which NumPyro's ``Predictive`` picks among these draws.

        That of a variational result also serves ``NeuTraReparam``, as the Gaussian.
        """
        return make_guide(self.source, self.params)

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The parameters that go with ``guide``, and the model's own."""
        latents = {name: self.samples[name] for name in self.source.latent_names}
        return {
            **guide_params(latents, self.source.gaussian),
            **jax.tree.map(np.array, dict(self.fitted)),
        }

    @property
    def history(self) -> pd.DataFrame:
        """For each step of each start of ``FisherVI``: evaluations so far, and the divergence."""
        return pd.DataFrame(list(self.steps), columns=["start", "evaluations", "fisher_divergence"])

    def summary(self, sites: Sequence[str] | None = None) -> pd.DataFrame:
        """Mean, sd and quantiles, a row for each scalar; for MCMC also ESS and R-hat."""
        names = select_sites(sites, self.samples)
        return summarise({name: self.samples[name] for name in names}, self._diagnosed_chains)

    @property
    def _draws(self) -> Mapping[str, np.ndarray]:
        return self.samples

    def _score(self, source: ModelSource, standardize: bool, supports: Supports) -> Scores:
        source.require_scores()
        return posterior_scores(
            source.model, self.samples, standardize=standardize, supports=supports
        )

    def _contents(self) -> inference_data.Contents:
        return inference_data.Contents(
            self,
            self.sample_stats,
            {
                "num_gradients": self.num_gradients,
                "steps": json.dumps(self.steps),
                **nesting(self.fitted),
            },
            {_FITTED: named_arrays(self.fitted)},
        )

    def _build_variational(self, *budget: int) -> Posterior:
        assert self.first_rung is not None
        with GLOBAL_LOCK:  # threads that share this result share the fit's target
            first_rung = self.first_rung(*budget)
        return replace(first_rung, call=f"{self.call}.variational", steps=self.steps)

    def _packed(self, **options: Any) -> inference_data.Groups:
        return self._add_variational(self._groups(**options), self.first_rung and self.variational)

    def _pack_for_pickle(self, **options: Any) -> inference_data.Groups:
        """Scores and the Gaussian's check can run MCMC, so those that are unknown stay so."""
        is_stored = isinstance(self.source, StoredSource) and self.source.model_source is None
        has_scores = is_stored or (True, ()) in self._known_scores
        groups = self._groups(scores=None if has_scores else False, **options)
        variational = vars(self).get("variational")
        return self._add_variational(
            groups, self.first_rung and (variational or self._build_variational(0))
        )

    def _add_variational(
        self, groups: inference_data.Groups, variational: Posterior | None
    ) -> inference_data.Groups:
        if variational is None:
            return storage.pack(groups, {}, self.source.gaussian)
        draws = inference_data.draw_groups(variational._contents())
        return storage.pack(groups, draws, variational.source.gaussian)

    @classmethod
    def _unpacked(cls, groups: inference_data.Groups) -> Self:
        fields, first_rung = storage.unpack(groups)
        fields["fitted"] = fitted = fields["source"].nested(
            storage.by_site(groups.get(_FITTED, {}))
        )
        if first_rung is None:
            return cls(**fields)
        return cls(**fields, first_rung=lambda *_: Posterior(**first_rung, fitted=fitted))

    @property
    def _diagnosed_chains(self) -> int | None:
        return self.num_chains if self.verdict.stage == "mcmc" else None

    def _preview(self) -> tuple[str, pd.DataFrame, int]:
        header = f"{self.method} posterior, {self.num_samples:,} draws\n{self.verdict}"
        for name, value in named_arrays(self.fitted).items():
            shown = np.array2string(value, precision=4, threshold=8)
            header += f"\nFitted by marginal likelihood: {name} = {shown}"
        table = summarise(self.samples, self._diagnosed_chains, PRINTED_ROWS)
        return header, table, sum(x[0].size for x in split_complex_sites(self.samples).values())
