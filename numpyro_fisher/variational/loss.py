"""The Fisher divergence as a loss for NumPyro's own ``SVI``."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.distributions import transforms
from numpyro.infer import autoguide

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.global_state import hold_global_lock
from numpyro_fisher.core.options import check_count
from numpyro_fisher.model.arguments import bind_as_given
from numpyro_fisher.model.coordinates import plain_chart
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.sites import Survey, survey

Params = dict[str, Any]
_AFFINE_GUIDES = (
    autoguide.AutoNormal,
    autoguide.AutoDiagonalNormal,
    autoguide.AutoMultivariateNormal,
    autoguide.AutoLowRankMultivariateNormal,
)


@dataclass(frozen=True)
class FisherDivergence:
    """The Fisher divergence from a guide to the posterior, measured in the guide's base space.

    For a Gaussian guide with covariance S that is ``E_q[(s_q - s_p)' S (s_q - s_p)]``, where s
    is a score in unconstrained space. Without S the loss would fall to zero as a guide spreads
    over a heavy-tailed posterior. The gradient holds the draws fixed, as ``FisherVI``'s steps
    do, so it needs no second derivative of the model. A subsampled plate is used in full.

    It takes ``AutoNormal`` and the ``AutoContinuous`` guides. For a normalising flow the value
    is the same divergence, but the gradient moves each draw along ``s_p - s_q``, which is the
    ELBO's path derivative: descending the divergence itself strands a flow far from the posterior.

    Parameters
    ----------
    num_particles
        Draws for each step, taken in antithetic pairs.
    """

    num_particles: int = 8

    def __post_init__(self) -> None:
        check_count("num_particles", self.num_particles)

    @hold_global_lock
    def loss(
        self,
        rng_key: jax.Array,
        param_map: Params,
        model: Callable[..., Any],
        guide: Any,
        *args: Any,
        **kwargs: Any,
    ) -> jax.Array:
        bound = bind_as_given(model, args, kwargs)
        surveyed = Model(bound, survey(bound))
        if params := [site for site, _ in surveyed.survey.params.values()]:
            raise ModelError(
                f"FisherDivergence cannot fit the model's own param {quoted(params)}, as it is "
                "blind to the marginal likelihood. Give it a prior, or use FisherVI."
            )
        dim = surveyed.survey.dim
        rng_key, nudge_key = jax.random.split(rng_key)
        param_map = _off_saddle(guide, param_map, nudge_key)
        transform = _transform(guide, param_map, surveyed.survey)
        frozen = _transform(guide, jax.lax.stop_gradient(param_map), surveyed.survey)

        def divergence(noise: jax.Array) -> jax.Array:
            position = frozen(noise)
            score = jax.grad(lambda z: surveyed.log_density(z, plain_chart(dim), ())[0])(position)

            def log_ratio(base: jax.Array) -> jax.Array:
                placed = transform(base)
                return (
                    score @ placed + transform.log_abs_det_jacobian(base, placed) + base @ base / 2
                )

            # The base point of a fixed draw moves with the parameters, to first order like this.
            drift = transform(noise) - position
            if isinstance(guide, _AFFINE_GUIDES):
                shift = jax.jvp(frozen.inv, (position,), (drift,))[1]
                return jnp.sum(jax.grad(log_ratio)(noise - shift) ** 2)
            # A flow could lower that by bending where it stands, so its draws are moved instead.
            shift = jnp.linalg.solve(jax.jacfwd(frozen)(noise), drift)
            residual = jax.lax.stop_gradient(jax.grad(log_ratio)(noise))
            return residual @ (residual - 2 * shift)

        noise = jax.random.normal(rng_key, (math.ceil(self.num_particles / 2), dim))
        return jax.vmap(divergence)(jnp.concatenate([noise, -noise])[: self.num_particles]).mean()

    def loss_with_mutable_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {"loss": self.loss(*args, **kwargs), "mutable_state": None}


def _off_saddle(guide: Any, params: Params, key: jax.Array) -> Params:
    """A low-rank factor starts at zero, where no function of the covariance has a gradient."""
    if not isinstance(guide, autoguide.AutoLowRankMultivariateNormal):
        return params
    name = f"{guide.prefix}_cov_factor"
    return params | {name: params[name] + 1e-3 * jax.random.normal(key, params[name].shape)}


def _transform(guide: Any, params: Params, sites: Survey) -> transforms.Transform:
    """The guide's map from standard normal noise to the flat, unconstrained vector."""
    if isinstance(guide, autoguide.AutoNormal):
        loc, scale = (
            jnp.concatenate([jnp.ravel(params[f"{n}_{guide.prefix}_{part}"]) for n in sites.blocks])
            for part in ("loc", "scale")
        )
        return transforms.IndependentTransform(transforms.AffineTransform(loc, scale), 1)
    if isinstance(guide, autoguide.AutoContinuous):
        posterior = handlers.substitute(guide._get_posterior, params)()
        if not isinstance(posterior, dist.Delta):
            return guide.get_transform(params)
    raise ModelError(
        f"FisherDivergence needs a guide with a smooth density, which {type(guide).__name__} does "
        "not expose. Use AutoNormal, AutoMultivariateNormal or another AutoContinuous guide."
    )
