"""Telling a ``numpyro.factor`` that is a prior from one that is part of the likelihood.

W is a function of the observed sites alone. A factor that truncates or censors them, or that holds
further data, cannot enter it and must be rejected. A prior may be left out.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from numpyro_fisher.core import jaxprs
from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.model import observations, replay
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.coordinates import fixer
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.replay import Message, Trace
from numpyro_fisher.model.resizing import repeat_rows
from numpyro_fisher.model.sites import is_data, survey

Draws = Mapping[str, np.ndarray]

_MAX_DRAWS = 1000
_MAX_ESTIMATE_SHIFT = 0.5  # in standard errors
_POSTERIOR_VARIANCE_MARGIN = 3.0
_REMEDY = (
    "Write truncation with a truncated distribution, and other likelihood terms as a sample site "
    "with obs, using Unnormalized if need be. Censored data cannot be scored."
)


class PriorFactor(NamedTuple):
    """A factor that shows no dependence on the data."""

    name: str
    dimension: int  # of the unknowns that it reads
    may_be_likelihood: bool  # with its count of rows written as a plain number


def is_factor(site: Message) -> bool:
    is_observed = site["type"] == "sample" and site["is_observed"]
    return is_observed and not is_data(site) and not replay.is_jacobian(site["name"])


def create_data_error(name: str, cause: str = "reads data") -> ModelError:
    return ModelError(
        f"Site {name!r} is a factor that {cause}, so it is part of the likelihood. A factor hides "
        f"which values are observed, and has no score. {_REMEDY}"
    )


class _FactorPrograms:
    """Each factor's log density as a traced function of every unknown, fitted params included."""

    def __init__(self, bound: BoundModel) -> None:
        self.structure = survey(bound)
        self._sites = self.structure.latent | self.structure.discrete

        def read_terms(sites: Trace) -> dict[str, Any]:
            names = [n for n, x in sites.items() if is_factor(x)] + list(self.structure.observed)
            return {name: replay.log_terms(sites[name]) for name in names}

        self._program = Model(bound, self.structure).latent_program(read_terms)
        self.unknowns = self._program.points_read()
        point = [None] * len(self._sites)
        self._inputs = [*self._program.constants, *point, *bound.data]

    def get_unknown_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        return {unknown: self._sites[unknown].shape for unknown in self.unknowns[name]}

    def extract_factor(self, name: str) -> tuple[Any, list[Any]]:
        """The jaxpr of one factor and its inputs, with None for each unknown."""
        is_output = [key == name for key in sorted(self._program.output)]
        jaxpr, is_read = dce_jaxpr(self._program.jaxpr, is_output)
        return jaxpr, [x for x, flag in zip(self._inputs, is_read, strict=True) if flag]

    def compute_signature(self, name: str) -> tuple[str, list[bytes]]:
        jaxpr, inputs = self.extract_factor(name)
        return str(jaxpr), [np.asarray(x).tobytes() for x in inputs if x is not None]

    def list_value_arrays(self, name: str) -> list[Any]:
        """The arrays that a factor computes with, and does not merely use as indices."""
        jaxpr, inputs = self.extract_factor(name)
        converted: set[int] = set()

        def visit(primitive: str, operands: list[frozenset[int]], params: Any) -> None:
            is_cast = primitive == "convert_element_type" and params["new_dtype"].kind == "f"
            if is_cast and -1 not in operands[0]:
                converted.update(operands[0])

        labels = [frozenset({-1 if x is None else i}) for i, x in enumerate(inputs)]
        jaxprs.propagate(jaxpr, labels, visit)
        arrays = [(i, x) for i, x in enumerate(inputs) if x is not None and x.size > 1]
        return [x for i, x in arrays if x.dtype.kind == "f" or i in converted]


def classify_factors(model: Model, names: Sequence[str]) -> list[PriorFactor]:
    """Those of these factors that read an unknown; a ``ModelError`` if one depends on the data."""
    if not names:
        return []
    bound = replace(model.bound, params={})
    programs = _FactorPrograms(bound)
    observed = programs.structure.observed
    names = [name for name in names if programs.unknowns[name]]
    data_lengths = {site.shape[0] for site in observed.values() if site.shape}
    likelihood_unknowns = {unknown for name in observed for unknown in programs.unknowns[name]}
    priors = []
    for name in names:
        shapes = programs.get_unknown_shapes(name).values()
        # The arrays of a prior, such as its mean or a precision matrix, conform to its unknowns.
        prior_lengths = {1} | {length for shape in shapes for length in shape} - data_lengths
        if any(set(x.shape) - prior_lengths for x in programs.list_value_arrays(name)):
            raise create_data_error(name)
        jaxpr, inputs = programs.extract_factor(name)
        is_gaussian = jaxprs.degree(jaxpr, [x is None for x in inputs]) == 2
        may_be_likelihood = not is_gaussian and likelihood_unknowns >= {*programs.unknowns[name]}
        priors.append(PriorFactor(name, sum(int(np.prod(x)) for x in shapes), may_be_likelihood))
    for resized in _generate_resized_programs(bound, programs) if names else ():
        for name in resized.unknowns.keys() & names:
            has_same_unknowns = resized.get_unknown_shapes(name) == programs.get_unknown_shapes(
                name
            )
            if has_same_unknowns and resized.compute_signature(name) != programs.compute_signature(
                name
            ):
                raise create_data_error(name, "depends on the data or on its number of rows")
    return priors


def _generate_resized_programs(
    bound: BoundModel, programs: _FactorPrograms
) -> Iterator[_FactorPrograms]:
    """``len(y)`` and NumPy's statistics are traced as plain numbers: only other data shows them."""
    observed = programs.structure.observed
    shapes = [site.shape for site in observed.values()]
    shapes += [array.shape[:1] for array in bound.arrays().values()]
    for length in sorted({length for shape in shapes for length in shape if length > 1}):
        resized = None
        with contextlib.suppress(Exception):  # the model may only run on data of this size
            resized = _FactorPrograms(repeat_rows(bound, length))
        if resized is not None and resized.structure.observed != observed:
            yield resized


def _compute_variances(model: Model, names: Sequence[str], draws: Draws) -> dict[str, float]:
    """Over Gaussian draws, that is the squared shift, in sds, that a linear factor causes."""
    sites = model.survey.latent | model.survey.discrete
    draw_count = len(next(iter(draws.values())))
    indices = np.linspace(0, draw_count - 1, min(draw_count, _MAX_DRAWS)).astype(int)
    points = {name: np.asarray(draws[name][indices], x.dtype) for name, x in sites.items()}

    def compute_totals(point: Any, data: Any) -> dict[str, jax.Array]:
        traced_sites = model.trace(fixer(point), data)
        return {name: replay.log_terms(traced_sites[name]).sum() for name in names}

    program = Program(compute_totals, {n: x[0] for n, x in points.items()}, model.bound.data)
    totals = Batched(program, model.bound.data, observations.batch_size(model))(points)
    return {name: float(np.var(totals[name])) for name in names}


def validate_estimate(model: Model, factors: Sequence[PriorFactor], draws: Draws) -> None:
    """Nothing proves that a factor is a prior, so it may be left out only if that changes little.

    ``draws`` come from the estimator's sampling distribution.
    """
    has_errors = len(next(iter(draws.values()))) > 1
    for name, variance in _compute_variances(model, [x.name for x in factors], draws).items():
        if not (has_errors and variance <= _MAX_ESTIMATE_SHIFT**2):
            effect = (
                f"would move the estimate by over {_MAX_ESTIMATE_SHIFT} standard errors"
                if has_errors
                else "may move the estimate, which has no standard errors to measure that by"
            )
            raise ModelError(
                f"Site {name!r} is a factor that {effect}, and a factor cannot enter W. If it is a "
                "penalty or a prior, fit the model with FisherVI, which uses it, or remove it to "
                f"estimate without it. {_REMEDY}"
            )


def validate_posterior(model: Model, factors: Sequence[PriorFactor], draws: Draws) -> None:
    """Reject a factor that conflicts with the observed sites, as their normalising constant does.

    The posterior variance of a log prior that agrees with the data is at most about its dimension.
    """
    suspects = {factor.name: factor.dimension for factor in factors if factor.may_be_likelihood}
    variances = _compute_variances(model, list(suspects), draws) if suspects else {}
    for name, variance in variances.items():
        if not variance <= suspects[name] + _POSTERIOR_VARIANCE_MARGIN:
            raise ModelError(
                f"Site {name!r} is a factor that moves the posterior about {variance**0.5:.1f} sds "
                "away from the observed sites' fit, as a truncation or censoring term does, and "
                f"such a term has no score. {_REMEDY} Write a prior as its site's distribution."
            )
