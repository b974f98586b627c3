"""The posterior's log density on the flat, unconstrained vector."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.global_state import hold_global_lock
from numpyro_fisher.model import checks, enumeration, replay
from numpyro_fisher.model.arguments import BoundModel, first_that_works
from numpyro_fisher.model.coordinates import Chart, constrainer, fixer, plain_chart, prior_probes
from numpyro_fisher.model.replay import Message, Trace
from numpyro_fisher.model.sites import Survey, survey
from numpyro_fisher.model.validation import validate_data


class Point(NamedTuple):
    position: Any
    nudge: Any = None  # that of ``Centring``, if the program can recentre


@dataclass(frozen=True)
class Model:
    """A surveyed model with its data. Its methods are traced, never run eagerly."""

    bound: BoundModel
    survey: Survey

    def trace(self, choose: Callable[[Message, Any], Any], data: Any) -> Trace:
        """One plain run, with any value in its support for a latent that ``choose`` leaves open."""
        return replay.trace(lambda: self.bound.run(data), choose, replay.any_value)

    @hold_global_lock
    def log_density(self, position: jax.Array, chart: Chart, data: Any) -> tuple[jax.Array, Trace]:
        choose = constrainer(self.survey, position, chart)
        sites = self.trace(choose, data)
        if self.survey.discrete:
            return enumeration.log_marginal(
                partial(self.bound.run, data), self.survey, choose
            ), sites
        return replay.log_joint(sites), sites

    def density_program(self, *, recentres: bool = False) -> Program:
        """A ``Point`` and ``(chart, data)`` to the log density, the flat values and any probes."""

        def function(point: Point, shared: Any) -> tuple[jax.Array, Any]:
            chart, data = shared
            if chart.centring:
                chart = chart._replace(centring=chart.centring._replace(nudge=point.nudge))
            total, sites = self.log_density(point.position, chart, data)
            values = [_convert_to_real(sites[name]["value"]) for name in self.survey.returned]
            probes = prior_probes(self.survey, sites, point.position) if chart.centring else []
            return total, ([value.ravel() for value in values], probes)

        dim = self.survey.dim
        chart = plain_chart(dim, may_recentre=recentres and bool(self.survey.recentred))
        point = Point(np.zeros(dim), np.zeros(dim) if chart.centring else None)
        return Program(function, point, (chart, self.bound.data))

    def first_chart(self, program: Program) -> Chart:
        """NumPyro's own coordinates, in the form that this density program takes."""
        return plain_chart(self.survey.dim, may_recentre=program.point.nudge is not None)

    def latent_program(self, read: Callable[[Trace], dict[str, Any]]) -> Program:
        """``read`` as a function of every latent's own value, to ask what depends on what."""
        sites = self.survey.latent | self.survey.discrete
        values = {name: np.zeros(site.shape, site.dtype) for name, site in sites.items()}
        return Program(lambda v, data: read(self.trace(fixer(v), data)), values, self.bound.data)


def _convert_to_real(value: Any) -> jax.Array:
    """Complex values get a last axis of real and imaginary parts, as they have in memory."""
    parts = jnp.stack([value.real, value.imag], -1) if jnp.iscomplexobj(value) else value
    return jnp.asarray(parts, float)


def drop_unused_params(model: Model) -> Model:
    """Leave out param arrays that no density reads, as a ``random_*_module`` has."""
    if not model.survey.params:
        return model

    def compute_log_joint(sites: Trace) -> dict[str, Any]:
        return {"log_joint": replay.log_joint(sites)}

    used = model.latent_program(compute_log_joint).points_read()["log_joint"]
    unused = model.survey.params.keys() - used
    return Model(model.bound, model.survey.keeping(model.survey.latent.keys() - unused))


def _refuse_unknown_constants(model: Model) -> None:
    def terms(sites: Trace) -> dict[str, Any]:
        shapes = {name: jnp.shape(sites[name]["value"]) for name in model.survey.unnormalized}
        return {
            n: sites[n]["fn"].log_prob(jnp.zeros(shape, sites[n]["value"].dtype))
            for n, shape in shapes.items()
        }

    for name, latents in model.latent_program(terms).points_read().items():
        if latents:
            raise checks.unknown_constant_error(name, latents)


def _refuse_wrong_sum(model: Model) -> None:
    survey, data = model.survey, model.bound.data

    def error(position: jax.Array, data: Any) -> jax.Array:
        choose = constrainer(survey, position, jax.tree.map(jnp.asarray, plain_chart(survey.dim)))
        return enumeration.error_of_sum(partial(model.bound.run, data), survey, choose)

    points = np.random.default_rng(0).normal(0, 0.3, (1, survey.dim))
    if abs(Batched(Program(error, points[0], data), data, 1)(points)[0]) > 1e-8:
        raise enumeration.refusal(survey, "enumerated, the model has another density than its own.")


def read_model(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    allow_params: bool = False,
    recentres: bool = False,
) -> tuple[Model, Program]:
    """Survey a model and trace its density, with whichever form of its arguments works."""

    def read(bound: BoundModel) -> tuple[Model, Program]:
        surveyed = drop_unused_params(Model(bound, survey(bound)))
        if surveyed.survey.unnormalized:
            _refuse_unknown_constants(surveyed)
        for site, _ in () if allow_params else surveyed.survey.params.values():
            raise checks.parameter_error(site)
        program = surveyed.density_program(recentres=recentres)
        validate_data(bound, (program, (surveyed.first_chart(program), bound.data)))
        if any(site.in_scan for site in surveyed.survey.discrete.values()):
            _refuse_wrong_sum(surveyed)
        return surveyed, program

    return first_that_works(read, model, args, kwargs)
