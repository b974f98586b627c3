"""Fitting a model's ``param`` sites by marginal likelihood, before its posterior."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.compilation import collector_paused
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.progress import Progress
from numpyro_fisher.expectation.joint import Density, Hidden, Joint, separate_terms
from numpyro_fisher.expectation.solver import Solution, Solver
from numpyro_fisher.expectation.units import find_units
from numpyro_fisher.model import replay, unknowns
from numpyro_fisher.model.centring import Centring
from numpyro_fisher.model.coordinates import Chart, constrainer, plain_chart
from numpyro_fisher.model.density import Model, read_model
from numpyro_fisher.model.search_domain import build_search_domain
from numpyro_fisher.model.sites import Survey
from numpyro_fisher.model.target import Target

_MOST_PARAMETERS = 1000
_CONVERGENCE_ADVICE = (
    "Give these param sites other initial values, or give them priors with numpyro.sample."
)


def read_target(
    model: Callable[..., Any], args: Any, kwargs: Any, rng: np.random.Generator, progress: Progress
) -> tuple[Target, list[str]]:
    """The posterior at the fitted params, if there are any, with reasons to doubt their fit."""
    with collector_paused():
        surveyed, program = read_model(model, args, kwargs, allow_params=True, recentres=True)
        if not surveyed.survey.params:
            return Target(surveyed, program, progress), []
    fitted, doubts = _fit_params(surveyed, rng, progress)
    return Target(fitted, fitted.density_program(recentres=True), progress), doubts


def _fit_params(
    surveyed: Model, rng: np.random.Generator, progress: Progress
) -> tuple[Model, list[str]]:
    survey = surveyed.survey
    parameters, latents = (
        survey.keeping(survey.params),
        survey.keeping(survey.latent.keys() - survey.params.keys()),
    )
    if not latents.latent or parameters.dim > _MOST_PARAMETERS:
        raise ModelError(
            f"The model has no continuous latent, or over {_MOST_PARAMETERS:,} numbers in its "
            f"param sites ({quoted(survey.params)}). Give them priors with numpyro.sample, or "
            "estimate them with ScoreMatching or GradientEM."
        )
    start, examples = unknowns.starting_points(Model(surveyed.bound, parameters), rng)

    def begin(chart: Chart) -> tuple[Solver, Any, Any]:
        joint = _joint(surveyed, parameters, latents, examples[0], rng, chart)
        density = Density(joint)
        solver = Solver(
            joint,
            find_units(joint, density, rng),
            density,
            rng,
            progress,
            False,
            100,
            _CONVERGENCE_ADVICE,
        )
        arrays = [*surveyed.bound.data, *density.program.constants]
        domain = build_search_domain(parameters, start, np.zeros(max(joint.num_rows, 1)), arrays)
        return solver, *solver.begin(start + 1e-6 * rng.standard_normal(len(start)), [None], domain)

    chart = plain_chart(survey.dim)
    try:
        solver, position, conditional = begin(chart)
    except ModelError:  # with weak data, a centred hierarchy has no mode to start from
        if not survey.recentred:
            raise
        non_centred = Centring(True, np.zeros(survey.dim), np.zeros(survey.dim))
        solver, position, conditional = begin(chart._replace(centring=non_centred))
    solution = solver.solve(position, conditional, sandwich=False, ordered=False)
    values = parameters.by_site(solver.expected.values(solution.position))
    fitted = Model(replace(surveyed.bound, params=parameters.nested(values)), latents)
    return fitted, solution.reasons or _flat_reasons(solution, parameters)


def _flat_reasons(solution: Solution, parameters: Survey) -> list[str]:
    system = solution.system
    if system is None or not (system.num_flat or system.root.shape[1] < parameters.dim):
        return []
    return [
        f"The data does not identify all of {quoted(parameters.latent)}, so the fit and this "
        "posterior depend on their initial values. Fix one of them, or give them priors."
    ]


def _joint(
    model: Model,
    parameters: Survey,
    latents: Survey,
    position: np.ndarray,
    rng: np.random.Generator,
    chart: Chart,
) -> Joint:
    survey = model.survey
    is_whole = bool(survey.discrete or chart.centring)  # which leaves a single term

    def parts(position: Any, hidden: Any, data: Any) -> tuple[None, jax.Array, jax.Array]:
        own = {name: (position, b) for name, b in parameters.blocks.items()}
        own |= {name: (hidden, b) for name, b in latents.blocks.items()}
        free = {
            name: own[name][0][own[name][1].span].reshape(b.shape)
            for name, b in survey.blocks.items()
        }
        whole = jnp.concatenate([x.ravel() for x in free.values()])
        if is_whole:
            total, sites = model.log_density(whole, chart, data)
            return None, total[None], parameters.flat_values(sites)
        sites = model.trace(constrainer(survey, whole, chart), data)
        terms = [
            separate_terms(site, free.get(name))
            for name, site in sorted(sites.items(), key=lambda item: item[0] not in survey.observed)
            if site["type"] == "sample" and not replay.is_jacobian(name)
        ]
        return None, jnp.concatenate(terms), parameters.flat_values(sites)

    hidden = [
        Hidden.of_latent(latents.latent[n], b.span.start, b.shape, 0)
        for n, b in latents.blocks.items()
    ]
    guess = latents.per_coordinate("prior_location") + rng.normal(0, 0.1, latents.dim)
    rows = 1 if is_whole else sum(math.prod(site.batch_shape) for site in survey.observed.values())
    return Joint(
        lambda *point: parts(*point)[1],
        parts,
        model.bound.data,
        parameters,
        hidden,
        (position, guess),
        rows,
        True,
    )
