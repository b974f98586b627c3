"""Whether a result can be trusted, and if not, why."""

import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import numpy as np

from numpyro_fisher.core.callbacks import CallbackFailures
from numpyro_fisher.core.errors import FitWarning, quoted
from numpyro_fisher.core.global_state import GLOBAL_LOCK
from numpyro_fisher.sampling.chains import MAX_DIVERGENT_SHARE, MAX_R_HAT
from numpyro_fisher.sampling.convergence import Mixing

_STAGES = {
    "variational": "independent draws from the fitted Gaussian",
    "importance": "draws corrected by importance weights",
    "mcmc": "MCMC draws",
    "estimate": "a maximum of W, with sandwich standard errors",
    "em": "a fixed point of gradient-EM, with errors that count the missing information",
    "network": "a score network, trained by denoising",
    "statistic": "a statistic and its density, trained on simulations",
    "amortised": "draws given a learned statistic of the data",
    "point": "a point estimate, without standard errors",
}
_CHECKS = {
    "estimated_error": "estimated error {:.3f} sd",
    "importance_ess": "importance ESS {:.0f}",
    "pareto_k": "Pareto k {:.2f}",
    "ess_bulk": "bulk ESS {:.0f}",
    "ess_tail": "tail ESS {:.0f}",
    "r_hat": "R-hat {:.3f}",
    "divergent_share": "{:.2%} divergent",
    "rows": "{:,.0f} rows",
    "remaining_step": "{:.0e} se from the maximum",
    "degrees_of_freedom": "at least {:,.0f} degrees of freedom",
    "effective_rows": "{:,.0f} effective rows",
    "dependent_rows": "errors allow for dependence across {:.0f} rows",
    "noise_scale": "noise sd {:.2g}",
    "iterations": "{:.0f} iterations",
    "missing_information": "up to {:.0%} of information missing",
    "sampling_error": "sampling error {:.2f} se",
    "moment_error": "samples' moments off by up to {:.2f}",
    "miscalibration": "probabilities off by up to {:.3f}",
    "steps": "{:,.0f} minibatch steps",
}


@dataclass(frozen=True)
class Verdict:
    """The outcome of a result's checks.

    Attributes
    ----------
    stage
        Which rung made the draws: ``"variational"``, ``"importance"`` or ``"mcmc"``. For an
        estimate, ``"estimate"`` or ``"em"``, or ``"point"`` if it has no standard errors. For a
        ``ScoreModel``, ``"network"``. For a ``Statistic``, ``"statistic"``, and ``"amortised"`` for
        its posteriors.
    reasons
        Why the result is not trusted, each naming the sites and a remedy. Empty if it is.
    checks
        The figures behind the verdict, each the worst over all parameters.
    notes
        What the method did that a reader should know, such as recentring a hierarchy.
    """

    stage: str
    reasons: tuple[str, ...] = ()
    checks: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        checks = {name: float(value) for name, value in self.checks.items()}
        object.__setattr__(self, "checks", MappingProxyType(checks))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Verdict, (self.stage, self.reasons, dict(self.checks), self.notes)

    @property
    def trusted(self) -> bool:
        return not self.reasons

    def with_reasons(self, reasons: Sequence[str]) -> Verdict:
        """This verdict with further reasons, which go first."""
        return replace(self, reasons=(*reasons, *self.reasons))

    def with_callback_failures(self, failures: CallbackFailures) -> Verdict:
        """This verdict with the count of evaluations at which a solver or callback raised."""
        if not failures.count:
            return self
        note = (
            f"A solver or callback raised at {failures.count:,} evaluations, which were given zero "
            f"density. The last exception was {failures.last_message}"
        )
        checks = {**self.checks, "callback_failures": failures.count}
        return replace(self, checks=checks, notes=(*self.notes, note))

    def warn(self) -> None:
        """Emit one ``FitWarning``, at the line that called the caller, unless trusted."""
        warn_untrusted(self.reasons, depth=4)

    def __str__(self) -> str:
        lines = [f"{'Trusted' if self.trusted else 'NOT TRUSTED'}: {_STAGES[self.stage]}."]
        lines += [
            textwrap.fill(reason, 96, initial_indent="- ", subsequent_indent="  ")
            for reason in self.reasons
        ]
        lines += [textwrap.fill(note, 96) for note in self.notes]
        # A Pareto k of -inf says that the weights have no tail to fit.
        shown = {name: value for name, value in self.checks.items() if value != -np.inf}
        figures = [text.format(shown[name]) for name, text in _CHECKS.items() if name in shown]
        return "\n".join([*lines, f"Checks: {', '.join(figures)}."] if figures else lines)


def warn_untrusted(reasons: Sequence[str], depth: int = 3) -> None:
    if reasons:
        with GLOBAL_LOCK:  # another thread may be ignoring warnings
            warnings.warn("This result is not trusted. " + " ".join(reasons), FitWarning, depth)


def judge_chains(
    mixing: Mixing, owners: np.ndarray, *, needed_ess: Any, divergent_share: float, remedy: str
) -> Verdict:
    """The verdict on MCMC draws; ``owners`` names the site of each column of ``mixing``."""

    def worst(badness: np.ndarray, limit: float) -> str:
        return quoted(owners[np.argsort(-badness)[: (~(badness <= limit)).sum()]].tolist())

    bulk, tail, r_hat = mixing
    reasons = []
    if divergent_share > MAX_DIVERGENT_SHARE:
        reasons.append(
            f"{divergent_share:.2%} of trajectories diverged (at most {MAX_DIVERGENT_SHARE:.1%}), "
            "so part of the posterior may be missed; "
            f"{str(owners[np.argmin(np.minimum(bulk, tail))])!r} mixed worst. {remedy}"
        )
    if not r_hat.max() <= MAX_R_HAT:
        reasons.append(
            f"The chains disagree on {worst(r_hat, MAX_R_HAT)}: R-hat is up to "
            f"{r_hat.max():.3f} (at most {MAX_R_HAT}). {remedy}"
        )
    needed = np.broadcast_to(needed_ess, bulk.shape)
    shortfall = needed / np.minimum(bulk, 2 * tail)
    if not shortfall.max() <= 1:
        i = shortfall.argmax()
        reasons.append(
            f"There are too few effective draws of {worst(shortfall, 1)}: {bulk[i]:.0f} in the "
            f"bulk and {tail[i]:.0f} in the tails, where {needed[i]:.0f} and {needed[i] / 2:.0f} "
            f"are needed. {remedy}"
        )
    checks = {
        "ess_bulk": bulk.min(),
        "ess_tail": tail.min(),
        "r_hat": r_hat.max(),
        "divergent_share": divergent_share,
    }
    return Verdict("mcmc", tuple(reasons), checks)
