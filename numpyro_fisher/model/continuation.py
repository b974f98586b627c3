"""Drawing the entries of a latent that follow its fitted ones, given those."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from jax.scipy.linalg import solve_triangular
from numpyro import distributions as dist

from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.model import replay
from numpyro_fisher.model.replay import Message


def validate_proper(site: Message) -> None:
    is_improper = isinstance(replay.innermost(site["fn"]), dist.ImproperUniform)
    if is_improper and not site["name"].endswith(replay.UNOBSERVED):
        raise ModelError(
            f"Latent site {site['name']!r} has an improper prior, so it cannot be drawn for new "
            "rows or past its fitted steps. Give it a proper distribution or, for the fitted rows "
            "at other predictor values, use predict_same_units."
        )


def continue_latent(site: Message, fitted: Any, shape: tuple[int, ...]) -> jax.Array:
    """A value of ``shape`` that starts with ``fitted``, or with as much of it as fits."""
    overlap = tuple(map(slice, map(min, fitted.shape, shape, strict=True)))
    if fitted[overlap].shape == shape:
        return fitted[overlap]
    validate_proper(site)
    base: Any = replay.innermost(site["fn"])
    drawn = site["fn"].sample(numpyro.prng_key(), site["kwargs"]["sample_shape"])
    event_start = len(shape) - base.event_dim
    if fitted.shape[event_start:] != shape[event_start:]:
        # A joint draw is conditioned by moving it as far as its first entries are from the fitted.
        size = fitted.shape[-1]
        residual = fitted - drawn[..., :size]
        if isinstance(base, dist.GaussianRandomWalk):
            drawn += residual[..., -1:]
        elif isinstance(base, dist.MultivariateNormal):
            factor = jnp.broadcast_to(base.scale_tril, (*shape, shape[-1]))[..., :size]
            noise = solve_triangular(factor[..., :size, :], residual[..., None], lower=True)
            drawn += (factor @ noise)[..., 0]
        else:
            raise ModelError(
                f"Latent site {site['name']!r} is one {type(base).__name__} over all rows, which "
                "cannot be conditioned on its fitted entries. Give new rows their own site."
            )
    return drawn.at[overlap].set(fitted[overlap])
