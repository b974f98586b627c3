"""Accounting for the terms of a model that are no part of W."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from numpyro_fisher.model import factors
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.scoring.censoring import validate_uncensored
from numpyro_fisher.scoring.columns import Supports
from numpyro_fisher.scoring.description import describe_estimator
from numpyro_fisher.scoring.log_predictive import compute_log_predictive
from numpyro_fisher.scoring.scores import Scores
from numpyro_fisher.scoring.terms import Terms


def account_for_terms(estimate: Estimate, terms: Terms, point: Any) -> Estimate:
    """List what the estimate at ``point`` leaves out, and reject a term that would change it."""
    validate_uncensored(terms, point)
    if terms.prior_factors:
        factors.validate_estimate(terms.subject.model, terms.prior_factors, estimate.get_samples())
    notes = (*estimate.notes, *describe_estimator(terms, list(estimate.values)))
    return replace(estimate, notes=notes)


def attach_log_predictive(estimate: Estimate, terms: Terms) -> Estimate:
    """Give the scores of a fit without hidden values the likelihood that checks their ranking."""
    point = {name: value[None] for name, value in estimate.values.items()}
    parameter_count = terms.subject.model.survey.dim
    get_log_predictive = cache(partial(compute_log_predictive, terms, point, parameter_count))

    def find_scores(supports: Supports) -> Scores:
        return replace(estimate.find_scores(supports), get_log_predictive=get_log_predictive)

    return replace(estimate, find_scores=find_scores)
