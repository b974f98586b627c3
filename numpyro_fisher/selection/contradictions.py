"""Finding pairs of candidates that FIC and the log predictive density order differently."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from numpyro_fisher.core import serial
from numpyro_fisher.results.result import Result
from numpyro_fisher.results.sources import StoredSource
from numpyro_fisher.scoring.log_predictive import estimate_leave_one_out
from numpyro_fisher.scoring.scores import Scores

_MIN_STANDARD_ERRORS = 3.0
_MIN_DIFFERENCE = 4.0  # nats; the standard error of a smaller difference is unreliable


def restore_log_predictive(result: Result, scores: Scores) -> Scores:
    """Older files store none with their scores, but may hold the log likelihood of each row."""
    if not isinstance(result.source, StoredSource) or scores.get_log_predictive() is not None:
        return scores
    sites = [
        np.concatenate(x.values) for x in result.source.groups.get("log_likelihood", {}).values()
    ]
    if not sites or any(x.shape[1:] != scores.counts.shape for x in sites):
        return scores
    log_predictive = estimate_leave_one_out(np.sum(sites, 0))
    return replace(scores, get_log_predictive=lambda: log_predictive)


def find_contradictions(
    ranked: Mapping[str, Scores], untrusted: Collection[str], penalty_weight: float
) -> dict[str, str]:
    """A reason for both candidates of each such pair. ``ranked`` has the best first."""
    reasons: dict[str, str] = {}
    for (higher, higher_scores), (lower, lower_scores) in itertools.combinations(ranked.items(), 2):
        if higher in untrusted:
            continue
        difference, error = _compute_difference(lower_scores, higher_scores, penalty_weight)
        if difference > max(_MIN_STANDARD_ERRORS * error, _MIN_DIFFERENCE):
            reason = (
                f"FIC ranks {higher!r} above {lower!r}, but its elpd is lower by {difference:.0f} "
                f"(se {error:.1f}). W sees only the slope of the log density: it cannot see the "
                "weights of well-separated components, and it weighs outliers differently. Rank "
                "these candidates by their elpd, as arviz.compare does for posteriors."
            )
            reasons = {higher: reason, lower: reason} | reasons
    return reasons


def _compute_difference(first: Scores, second: Scores, weight: float) -> tuple[float, float]:
    """The elpd of ``first`` less that of ``second``, and its paired standard error."""
    if (own := first.get_log_predictive()) is None or (
        other := second.get_log_predictive()
    ) is None:
        return np.nan, np.nan
    own_elpd, other_elpd = (x.log_density - weight * x.log_density_penalty for x in (own, other))
    with np.errstate(invalid="ignore"):
        differences = own_elpd - other_elpd
        # An advantage that may be due to a failure of importance sampling does not count.
        is_doubtful = own.is_optimistic & ~other.is_optimistic
        differences = np.where(is_doubtful, np.minimum(differences, 0), differences)
    if not np.isfinite(differences).all():
        return np.nan, np.nan
    error = serial.sum_error(differences / first.counts, first.counts, ordered=first.is_ordered)
    return float(differences.sum()), error
