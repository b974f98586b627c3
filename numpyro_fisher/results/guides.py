"""Guides through which NumPyro's own tools use a result."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.distributions import transforms
from numpyro.infer.autoguide import AutoContinuous

from numpyro_fisher.core.devices import to_host
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.core.global_state import GLOBAL_LOCK, hold_global_lock
from numpyro_fisher.model import replay
from numpyro_fisher.model.centring import Centring
from numpyro_fisher.model.coordinates import constrainer, plain_chart
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.uncentring import from_plain, to_plain
from numpyro_fisher.results.sources import ModelSource, StoredSource

_DRAWS = "_draws"


def guide_params(
    latents: Mapping[str, np.ndarray], gaussian: Gaussian | None
) -> dict[str, np.ndarray]:
    # Views, because JAX fails on one NumPy array object that it has seen at two precisions.
    params = {name + _DRAWS: draws.view() for name, draws in latents.items()}
    if gaussian is None:
        return params
    if gaussian.is_low_rank:
        params |= {"auto_axes": gaussian.axes.copy(), "auto_spreads": gaussian.spreads.copy()}
    if not gaussian.is_dense:
        return params | {"auto_loc": gaussian.mean.copy(), "auto_scale": gaussian.factor.copy()}
    return params | {"auto_loc": gaussian.mean.copy(), "auto_scale_tril": gaussian.lower_factor}


def make_guide(source: ModelSource | StoredSource, params: dict[str, np.ndarray]) -> Any:
    if isinstance(source, ModelSource) and source.gaussian is not None:
        source.validate_density()
        centring = (
            source.target.chart.centring if source.target and source.target.is_recentred else None
        )
        return GaussianGuide(source.model, params, centring)
    return DrawsGuide(params)


class DrawsGuide:
    """Each call picks one of a result's draws at random."""

    def __init__(self, params: dict[str, np.ndarray]) -> None:
        self._params = params

    @hold_global_lock
    def __call__(self, *_: Any, **__: Any) -> dict[str, jax.Array]:
        tables = {
            name.removesuffix(_DRAWS): jnp.asarray(numpyro.param(name, draws.view()))
            for name, draws in self._params.items()
            if name.endswith(_DRAWS)
        }
        last = len(next(iter(tables.values()))) - 1
        row = numpyro.sample("_draw", dist.DiscreteUniform(0, last), infer={"is_auxiliary": True})
        return {
            name: numpyro.sample(name, dist.Delta(table[row], event_dim=table.ndim - 1))
            for name, table in tables.items()
        }


class GaussianGuide(DrawsGuide, AutoContinuous):
    """Also exposes the Gaussian behind the draws, as NumPyro's continuous autoguides do.

    It is set up from the survey, because ``initialize_model`` would take longer than the fit.
    """

    # NumPyro enters effect handlers in these.
    get_posterior = hold_global_lock(AutoContinuous.get_posterior)
    get_transform = hold_global_lock(AutoContinuous.get_transform)
    sample_posterior = hold_global_lock(AutoContinuous.sample_posterior)

    def __init__(
        self, model: Model, params: dict[str, np.ndarray], centring: Centring | None
    ) -> None:
        DrawsGuide.__init__(self, params)
        AutoContinuous.__init__(self, model.bound.model)
        self._surveyed, self._centring = model, centring
        survey = model.survey
        self.latent_dim = survey.dim
        self.prototype_trace = {
            **{n: {"type": "plate", "name": n, "is_observed": True} for n in survey.plates},
            **{n: {"type": "sample", "name": n} for n in survey.returned},
        }

    def _unpack_latent(self, latent: jax.Array) -> dict[str, jax.Array]:
        blocks = self._surveyed.survey.blocks
        return {name: latent[block.span].reshape(block.shape) for name, block in blocks.items()}

    def _postprocess_fn(self, free: dict[str, jax.Array]) -> dict[str, jax.Array]:
        model, survey = self._surveyed, self._surveyed.survey
        position = jnp.concatenate([free[name].ravel() for name in survey.blocks])
        sites = model.trace(constrainer(survey, position, plain_chart(survey.dim)), _data(model))
        return {name: sites[name]["value"] for name in sites if not replay.is_jacobian(name)}

    def get_base_dist(self) -> dist.Distribution:
        return dist.Normal(jnp.zeros(self.latent_dim), 1.0).to_event(1)

    def _get_posterior(self) -> dist.Distribution:
        def param(name: str) -> jax.Array:
            return jnp.asarray(numpyro.param(name, self._params[name].view()))

        if "auto_scale" in self._params:
            affine = transforms.AffineTransform(param("auto_loc"), param("auto_scale"))
            transform: Any = transforms.IndependentTransform(affine, 1)
        else:
            transform = transforms.LowerCholeskyAffine(param("auto_loc"), param("auto_scale_tril"))
        steps = [transform]
        if "auto_axes" in self._params:
            steps.insert(0, _Spread(param("auto_axes"), param("auto_spreads")))
        if self._centring is not None:
            steps.append(_Uncentre(self._surveyed, self._centring))
        return dist.TransformedDistribution(self.get_base_dist(), steps)


def _data(model: Model) -> tuple[jax.Array, ...]:
    return tuple(jnp.asarray(to_host(array).copy()) for array in model.bound.data)


class _Spread(transforms.Transform):
    """The part of a low-rank Gaussian that comes before its diagonal."""

    domain = codomain = dist.constraints.real_vector

    def __init__(self, axes: jax.Array, spreads: jax.Array) -> None:
        self.axes, self.spreads = axes, spreads

    def __call__(self, x: Any, power: int = 1) -> Any:
        return Gaussian(x, x, self.axes, self.spreads).spread(x, power)

    def _inverse(self, y: Any) -> Any:
        return self(y, -1)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return jnp.full(x.shape[:-1], jnp.log(self.spreads).sum())

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.axes, self.spreads), (("axes", "spreads"), {})


class _Uncentre(transforms.Transform):
    """From a recentred fit's coordinates to NumPyro's own."""

    domain = codomain = dist.constraints.real_vector

    def __init__(self, model: Model, centring: Centring) -> None:
        chart = plain_chart(model.survey.dim)._replace(centring=centring)

        def mapped(function: Any, signature: str, points: Any) -> Any:
            own = jax.tree.map(lambda x: jnp.asarray(np.array(x)), chart)
            with GLOBAL_LOCK, handlers.block():
                one = partial(function, model, own, _data(model))
                return jnp.vectorize(one, signature=signature)(points)

        self._forward = partial(mapped, to_plain, "(n)->(n)")
        self._backward = partial(mapped, from_plain, "(n)->(n),()")

    def __call__(self, x: Any) -> Any:
        return self._forward(x)

    def _inverse(self, y: Any) -> Any:
        return self._backward(y)[0]

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        return self._backward(y)[1]

    def tree_flatten(self) -> tuple[Any, Any]:
        return (), ((), {"_forward": self._forward, "_backward": self._backward})
