"""The choices that define a score, as text for a printed result."""

from numpyro_fisher.core.errors import quoted
from numpyro_fisher.model.fields import Field
from numpyro_fisher.scoring.terms import Terms


def describe_estimator(terms: Terms, parameters: list[str]) -> tuple[str, ...]:
    """The rows, the conditioning, and the terms of the model that an estimate leaves out."""
    survey = terms.subject.model.survey
    priors = [name for name in parameters if name not in survey.params]
    lines = [f"Rows (row_axis=): {'; '.join(map(_describe_rows, terms.fields))}."]
    if dependencies := _describe_dependencies(terms):
        lines.append(f"Scoring (scoring=): {'; '.join(dependencies)}.")
    if lagged := [
        f.name for f, x in zip(terms.fields, terms.links.given, strict=True) if "past" in x
    ]:
        lines.append(f"Scored given earlier rows: {quoted(lagged, limit=10)}.")
    if priors:
        lines.append(f"Priors ignored: {quoted(priors, limit=10)}.")
    if factors := [factor.name for factor in terms.prior_factors]:
        lines.append(f"Factors ignored as priors: {quoted(factors, limit=10)}.")
    if constants := [name for name in terms.links.factor_reads() if name not in factors]:
        lines.append(f"Factors ignored as constants: {quoted(constants, limit=10)}.")
    return tuple(lines)


def describe_score(terms: Terms) -> tuple[str, ...]:
    """Notes for ``fic`` and ``compare``, on only the choices that had an alternative."""
    notes = [f"rows: {_describe_rows(field)}" for field in terms.fields if field.batch_ndim > 1]
    notes += _describe_dependencies(terms)
    if factors := [factor.name for factor in terms.prior_factors]:
        notes.append(f"factor {quoted(factors)} counts as a prior")
    return tuple(notes)


def _describe_rows(field: Field) -> str:
    names = quoted(site.name for site in field.sites)
    if len(field.sites) > 1:
        return f"one for each of {names}"
    return f"{len(field.values):,} along axis {field.row_axis or 0} of {names}"


def _describe_dependencies(terms: Terms) -> list[str]:
    descriptions = []
    for index, children in terms.links.dependents.items():
        parent, names = terms.fields[index].name, quoted(terms.fields[i].name for i in children)
        is_joint = index in terms.links.of
        descriptions.append(
            f"{names} jointly with {parent!r}" if is_joint else f"{names} conditional on {parent!r}"
        )
    return descriptions
