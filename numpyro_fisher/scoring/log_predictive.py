"""Each row's log predictive density, which sees the mixture weights that W cannot."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from numpyro_fisher.core.compilation import in_float64
from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.model import observations
from numpyro_fisher.scoring.terms import Terms

_MIN_DRAWS, _MAX_DRAWS, _MAX_TERMS = 20, 1000, 2_000_000
_MAX_VARIANCE = 0.25  # of a log likelihood term; a Gaussian one then has a Pareto k of 0.7


class LogPredictive(NamedTuple):
    """Arrays with the total of each row that counts, in the data's own units."""

    log_density: np.ndarray  # in sample
    log_density_penalty: np.ndarray
    is_optimistic: np.ndarray  # the penalty may be far too small


@in_float64
def compute_log_predictive(
    terms: Terms, draws: Mapping[str, np.ndarray], parameter_count: int = 0
) -> LogPredictive | None:
    """Leave-one-out by importance sampling; for an estimate, one draw and AIC's penalty."""
    model = terms.subject.model
    if model.survey.unnormalized:
        return None
    draw_count = len(next(iter(draws.values())))
    affordable = _MAX_TERMS // sum(field.weights.size for field in terms.fields)
    kept_count = min(draw_count, int(np.clip(affordable, _MIN_DRAWS, _MAX_DRAWS)))
    indices = np.linspace(0, draw_count - 1, kept_count).astype(int)
    try:
        by_site = observations.log_likelihood(model, {n: x[indices] for n, x in draws.items()})
    except ModelError:
        return None
    by_term = {name: estimate_leave_one_out(x) for name, x in by_site.items()}
    log_density, penalty, optimistic_count = (
        _sum_by_row(terms, {name: arrays[i] for name, arrays in by_term.items()}) for i in range(3)
    )
    return LogPredictive(
        log_density, penalty + parameter_count / len(penalty), optimistic_count > 0
    )


def estimate_leave_one_out(log_likelihood: np.ndarray) -> LogPredictive:
    """For each term of a log likelihood whose first axis holds the draws."""
    log_count = np.log(len(log_likelihood))
    in_sample = special.logsumexp(log_likelihood, 0) - log_count
    held_out = log_count - special.logsumexp(-log_likelihood, 0)
    return LogPredictive(in_sample, in_sample - held_out, log_likelihood.var(0) > _MAX_VARIANCE)


def _sum_by_row(terms: Terms, by_site: Mapping[str, np.ndarray]) -> np.ndarray:
    parts = []
    for field in terms.fields:
        entries = []
        for site in field.sites:
            term = np.reshape(by_site[site.name], site.batch_shape + (1,) * site.event_dim)
            entries.append(np.broadcast_to(term * term.size / site.size, site.shape))
        parts.append(field.to_rows(np.stack(entries)).sum(-1))
    is_counted = [(field.weights > 0).astype(float) for field in terms.fields]
    return terms.rows(parts, is_counted, np)[terms.counted_rows]
