"""The map between a recentred fit's coordinates and NumPyro's own, for use outside the fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.model.coordinates import Chart, constrainer, prior_probes, recentred
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.target import BATCH_SIZE, Target


def to_plain(model: Model, chart: Chart, data: Any, position: jax.Array) -> jax.Array:
    sites = model.trace(constrainer(model.survey, position, chart), data)
    return prior_probes(model.survey, sites, position)[0]


def from_plain(model: Model, chart: Chart, data: Any, plain: jax.Array) -> tuple[Any, Any]:
    """The inverse of ``to_plain``, with the log Jacobian of ``to_plain`` there."""
    assert chart.centring is not None
    sites = model.trace(constrainer(model.survey, plain, chart._replace(centring=None)), data)
    return recentred(model.survey, sites, plain, chart.centring)


def plain_scores(target: Target, gaussian: Gaussian, points: np.ndarray) -> np.ndarray:
    """The scores in NumPyro's coordinates of a Gaussian, on the whole vector, in the target's."""
    if not target.is_recentred:
        gaussian = target.restrict_gaussian(gaussian)
        return gaussian.unwhiten_scores(-gaussian.whiten(points))

    def log_density(plain: jax.Array, shared: Any) -> jax.Array:
        position, log_jacobian = from_plain(target.model, shared[0], shared[1], plain)
        return -0.5 * jnp.sum(jnp.square(gaussian.whiten(position))) - log_jacobian

    points, shared = target.embed(points), (target.chart, target.data)
    program = Program(log_density, points[0], shared)
    return target.restrict(Batched(program, shared, BATCH_SIZE, jax.grad)(points))
