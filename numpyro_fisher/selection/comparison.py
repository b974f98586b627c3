"""Ranking fits of one data set by FIC."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from numpyro_fisher.core import serial
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.options import check_choice
from numpyro_fisher.model.row_options import RowAxis
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.results.inference_data import leave_one_out
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.results.sources import StoredSource
from numpyro_fisher.results.verdict import warn_untrusted
from numpyro_fisher.scoring.columns import Supports, common_supports
from numpyro_fisher.scoring.posterior import enough_draws
from numpyro_fisher.scoring.scores import Scores
from numpyro_fisher.selection.contradictions import find_contradictions, restore_log_predictive
from numpyro_fisher.selection.criterion import CORRECTIONS, configure_rows, evaluate, scores_of

_BY_COST = ("trace", "linear_loo", "refit_loo")
_MOST_LOG_LIKELIHOODS = 100_000_000


def compare(
    results: Mapping[str, Posterior | Estimate],
    /,
    *,
    criterion: str = "fic",
    correction: str = "auto",
    standardize: bool = True,
    row_axis: RowAxis = None,
    scoring: str = "auto",
    allow_mixed: bool = False,
    elpd: bool = True,
) -> pd.DataFrame:
    """Rank fits of the same data, best first. FIC gives no model weights.

    Parameters
    ----------
    results
        Estimates, or posteriors, by name.
    criterion
        ``"fic"`` aims at prediction, as AIC does. ``"consistent"`` multiplies the penalty by
        half the log of the number of rows and, as BIC does, finds a true model in the long run.
    correction, standardize, row_axis, scoring
        As for ``fic``. Every estimate gets the correction that the largest one needs.
    allow_mixed
        Rank estimates and posteriors together, though a posterior gains from averaging alone.
    elpd
        Show ArviZ's leave-one-out elpd of each posterior. Shown or not, an order that the elpd
        decisively contradicts is not trusted.

    Returns
    -------
    A row for each fit: ``rank``, ``fic``, ``penalty``, ``se``, its distance from the best in
    ``fic_diff`` with the paired standard error ``dse``, ``trusted``, for posteriors ``mcse`` and
    ``elpd``, the common ``scale``, and a ``note`` on refits and on reasons for distrust.
    """
    options: dict[str, Any] = {"standardize": standardize, "allow_mixed": allow_mixed, "elpd": elpd}
    options |= {"row_axis": row_axis, "scoring": scoring}
    return rank(results, criterion=criterion, correction=correction, **options)[0]


def rank(
    results: Mapping[str, Posterior | Estimate],
    *,
    criterion: str = "fic",
    correction: str = "auto",
    standardize: bool = True,
    row_axis: RowAxis = None,
    scoring: str = "auto",
    allow_mixed: bool = False,
    elpd: bool = True,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """``compare``'s table, and each row's share of each fit's criterion."""
    check_choice("criterion", criterion, ("fic", "consistent"))
    check_choice("correction", correction, CORRECTIONS)
    if not isinstance(results, Mapping) or not results:
        raise TypeError('compare takes a dictionary of fits by name, as in {"normal": fit, ...}.')
    results = {name: configure_rows(fit, row_axis, scoring) for name, fit in results.items()}
    posteriors = {name: fit for name, fit in results.items() if isinstance(fit, Posterior)}
    estimates = [name for name, fit in results.items() if isinstance(fit, Estimate)]
    if posteriors and estimates and not allow_mixed:
        raise ModelError(
            f"{quoted(estimates)} is an estimate and {quoted(posteriors)} a posterior, so their "
            "scores differ by method as well as by model. Fit all in one way, or pass "
            "allow_mixed=True."
        )
    if estimates:
        standardize = scores_of(results[estimates[0]], standardize).standardize
    scores, supports = _on_one_scale(results, standardize)
    shared = _shared_correction([scores[name] for name in estimates], correction)
    any_scores = next(iter(scores.values()))
    counts = any_scores.counts
    weight = 1.0 if criterion == "fic" else math.log(max(counts.sum(), len(counts))) / 2
    found = {
        name: evaluate(
            fit, scores[name], shared if name in estimates else scores[name].advised, weight
        )
        for name, fit in results.items()
    }
    order = sorted(found, key=lambda name: np.nan_to_num(-found[name].value, nan=np.inf))
    untrusted = [name for name in order if not found[name].trusted]
    ranked = {name: restore_log_predictive(results[name], scores[name]) for name in order}
    for name, reason in find_contradictions(ranked, untrusted, weight).items():
        found[name] = replace(found[name], reasons=(*found[name].reasons, reason))
    best, rows = found[order[0]], []
    for place, name in enumerate(order):
        own = found[name]
        gaps = (best.pointwise - own.pointwise) / counts
        paired = serial.sum_error(gaps, counts, ordered=any_scores.is_ordered)
        reference, caveats = _elpd(posteriors.get(name) if elpd else None)
        if paired > (alone := serial.sum_error(gaps, counts, ordered=False)):
            caveats.append(f"neighbouring rows are dependent; dse would otherwise be {alone:.3g}")
        rows.append(
            {
                "rank": place,
                "fic": own.value,
                "penalty": own.penalty,
                "se": own.se,
                "fic_diff": best.value - own.value,
                "dse": math.hypot(paired, own.mcse, best.mcse) if place else 0.0,
                "trusted": own.trusted,
                **({"mcse": own.mcse} if posteriors else {}),
                **({"elpd": reference} if posteriors and elpd else {}),
                "scale": ", ".join(dict.fromkeys(map(str, supports.values()))),
                "note": "; ".join([*scores[name].notes, *caveats, *own.reasons]),
            }
        )
    table = pd.DataFrame(rows, index=order)
    table.attrs = {"criterion": criterion, "correction": shared or "leave_one_out"}
    warn_untrusted(
        [
            f"{name!r}: {reason}"
            for name, fit in results.items()
            for reason in found[name].reasons
            if reason not in fit.verdict.reasons
        ],
        depth=4,
    )
    return table, pd.DataFrame({name: found[name].pointwise for name in order})


def _on_one_scale(
    results: Mapping[str, Posterior | Estimate], standardize: bool
) -> tuple[dict[str, Scores], Supports]:
    scores = {}
    for name, fit in results.items():
        try:
            scores[name] = scores_of(fit, standardize)
        except ModelError as error:
            raise ModelError(f"Candidate {name!r}: {error}") from error
    if others := [name for name in scores if scores[name].standardize != standardize]:
        raise ModelError(
            f"{quoted(others)} was fitted with standardize={not standardize}, and the others were "
            "not, so their scores have different units. Fit all with one setting."
        )
    supports = common_supports({name: own.columns for name, own in scores.items()})
    for name, fit in results.items():
        if all(column.support == supports[column.digest] for column in scores[name].columns):
            continue
        try:
            scores[name] = fit.row_scores(standardize, supports)
        except ModelError as error:
            if isinstance(fit.source, StoredSource):
                raise ModelError(f"Candidate {name!r}: {error}") from error
            void = dict.fromkeys(
                scores[name].held_out, np.full_like(scores[name].fitted, np.nan).copy
            )
            reasons = (f"It cannot be fitted on the common scale. {error}",)
            scores[name] = replace(scores[name], held_out=void, reasons=reasons)
    return scores, supports


def _shared_correction(scores: list[Scores], correction: str) -> str:
    """The costliest that any candidate calls for, or else that all of them can afford."""
    if not scores:
        return ""
    needed = max(_BY_COST.index(own.advised) for own in scores) if correction == "auto" else 0
    return next(c for c in _BY_COST[needed::-1] if all(c in own.held_out for own in scores))


def _elpd(fit: Posterior | None) -> tuple[float, list[str]]:
    """Summed over the observed sites; NaN without a normalised likelihood of a manageable size."""
    if fit is None or fit.num_samples * fit.source.num_observed > _MOST_LOG_LIKELIHOODS:
        return math.nan, []
    if len(kept := enough_draws(fit.num_samples, fit.source.num_observed)) < fit.num_samples:
        samples = {name: draws[kept] for name, draws in fit.samples.items()}
        fit = replace(fit, samples=samples, statistics={}, num_chains=1)
    total, is_doubtful = leave_one_out(fit.to_inference_data())
    return total, ["elpd fails its Pareto check"] * is_doubtful
