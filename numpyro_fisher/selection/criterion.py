"""The F-information criterion of one fit."""

import html
import textwrap
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numpyro_fisher.core import serial
from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.core.options import check_choice
from numpyro_fisher.model.row_options import RowAxis, apply_row_options, validate_row_options
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.results.printing import rounded
from numpyro_fisher.results.sources import StoredSource
from numpyro_fisher.results.verdict import warn_untrusted
from numpyro_fisher.scoring.scores import Scores

CORRECTIONS = ("auto", "trace")


@dataclass(frozen=True, eq=False, repr=False)
class FIC:
    """An estimate of the total W that a fit would score on new data. Larger is better.

    Attributes
    ----------
    value, se
        The criterion, and its standard error over data sets.
    penalty
        How far the in-sample score lies above it.
    pointwise
        Each row's share of the value.
    mcse
        Its Monte Carlo error; 0 for an estimate.
    correction
        ``"trace"``, ``"linear_loo"`` or ``"refit_loo"``; ``"leave_one_out"`` for a posterior.
    reasons
        Why it is not trusted, the fit's own reasons included.
    notes
        The choices that define the score, such as the row axis, and any refit.
    """

    value: float
    se: float
    penalty: float
    pointwise: np.ndarray
    mcse: float
    correction: str
    reasons: tuple[str, ...]
    notes: tuple[str, ...] = ()

    @property
    def trusted(self) -> bool:
        return not self.reasons

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        error = f", Monte Carlo error {rounded(self.mcse)}" if self.mcse else ""
        head = (
            f"FIC {self.value:.6g} (se {rounded(self.se)}{error}) on {len(self.pointwise):,} rows, "
            f"penalty {rounded(self.penalty)} by {self.correction}"
        )
        reasons = [textwrap.fill(f"NOT TRUSTED: {reason}", 96) for reason in self.reasons]
        notes = [textwrap.fill(f"Note: {note}.", 96) for note in self.notes]
        return "\n".join([head, *reasons, *notes])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def fic(
    result: Posterior | Estimate,
    *,
    correction: str = "auto",
    standardize: bool = True,
    row_axis: RowAxis = None,
    scoring: str = "auto",
) -> FIC:
    """The F-information criterion, which needs no normalising constant and no proper prior.

    For an ``Estimate`` it is the sum of W less a penalty for optimism, and for a ``Posterior``
    the sum of W of each row's leave-one-out predictive. Values on different scales mean nothing
    side by side, so rank models with ``compare``.

    Parameters
    ----------
    correction
        For an estimate, ``"auto"`` moves from the trace penalty to leaving rows out when they
        are few, and ``"trace"`` never does.
    standardize
        For a posterior, score each column in units of its sd. An estimate keeps its own setting.
    row_axis, scoring
        For a posterior, as for ``ScoreMatching``. An estimate keeps its own settings.
    """
    check_choice("correction", correction, CORRECTIONS)
    result = configure_rows(result, row_axis, scoring)
    scores = scores_of(result, standardize)
    chosen = "trace" if correction == "trace" and "trace" in scores.held_out else scores.advised
    found = evaluate(result, scores, chosen)
    warn_untrusted([reason for reason in found.reasons if reason not in result.verdict.reasons])
    return found


def configure_rows(
    result: Posterior | Estimate, row_axis: RowAxis, scoring: str
) -> Posterior | Estimate:
    """A posterior that is scored with these options. An estimate was fitted with its own."""
    validate_row_options(row_axis, scoring)
    if not isinstance(result, Posterior) or (row_axis is None and scoring == "auto"):
        return result
    if isinstance(result.source, StoredSource):
        raise ModelError(
            "This result was saved with scores for the default row_axis and scoring, and has no "
            "model to compute others. Compare it before saving, or fit it again."
        )
    model = apply_row_options(result.source.model, row_axis, scoring)
    return replace(result, source=replace(result.source, model=model))


def scores_of(result: Any, standardize: bool) -> Scores:
    if not isinstance(result, Posterior | Estimate):
        raise TypeError(
            f"FIC needs a Posterior or an Estimate, not {type(result).__name__}. Wrap a NumPyro "
            "MCMC run with Posterior.from_mcmc, and open a file with load."
        )
    scores = result.row_scores(standardize)
    if isinstance(result, Posterior) and scores.standardize != standardize:
        raise ModelError(
            f"This result was saved with scores for standardize={scores.standardize}, and has no "
            "model to compute others. Use that setting."
        )
    return scores


def evaluate(
    result: Posterior | Estimate, scores: Scores, correction: str, weight: float = 1.0
) -> FIC:
    """The criterion, with ``weight`` times the usual penalty."""
    held_out, counts = scores.held_out[correction](), scores.counts
    if weight != 1:
        held_out = scores.fitted - weight * (scores.fitted - held_out)
    reasons, pointwise = [*result.verdict.reasons, *scores.reasons], counts * held_out
    pointwise.flags.writeable = False
    is_finite = np.isfinite(held_out).all()
    if not (is_finite or reasons):
        reasons.append(f"The {correction} penalty is not finite for every row.")
    error = serial.sum_error(held_out, counts, ordered=scores.is_ordered) if is_finite else np.nan
    penalty = float(counts @ (scores.fitted - held_out))
    value = float(pointwise.sum())
    return FIC(
        value,
        error,
        penalty,
        pointwise,
        weight * scores.mcse,
        correction,
        tuple(dict.fromkeys(reasons)),
        scores.notes,
    )
