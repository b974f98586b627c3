"""Refusals that are made before anything is compiled."""

import math

import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model.replay import UNOBSERVED, Message, Trace, innermost, lowest_value


def require_finite_support(site: Message, *, in_scan: bool) -> None:
    fn = site["fn"]
    if site["name"].endswith(UNOBSERVED) and (fn.event_dim or not fn.has_enumerate_support):
        raise ModelError(
            f"Site {site['name'].removesuffix(UNOBSERVED)!r} is discrete, and its missing values "
            f"({type(innermost(fn)).__name__}) cannot be summed out. Leave them out with "
            "numpyro.handlers.mask in place of obs_mask, or use GradientEM."
        )
    if fn.event_dim and innermost(fn).has_enumerate_support:
        raise ModelError(
            f"Latent site {site['name']!r} is discrete and cannot be summed out, because .to_event "
            f"makes its entries one event of shape {fn.event_shape}, which NumPyro cannot "
            "enumerate. Replace .to_event with a numpyro.plate if the entries are independent "
            "given the continuous latents, or sample them with GibbsWithGradients."
        )
    if not fn.has_enumerate_support:
        raise ModelError(
            f"Latent site {site['name']!r} is discrete and cannot be summed out: its values "
            f"({type(innermost(fn)).__name__}) are not a finite list of single numbers, and it "
            "has no score. Give it a finite support such as Categorical or Binomial, replace it "
            "by a continuous latent, or sum it out in the model. If it is data, pass it as obs."
        )
    if in_scan and np.any(lowest_value(fn)):
        raise ModelError(
            f"Latent site {site['name']!r} is discrete, lies inside scan and does not start at 0, "
            "which NumPyro cannot sum out. Sample it from 0 and add the offset afterwards."
        )


def require_plates(samples: Trace, scanned: set[str], discrete: list[str]) -> None:
    """Summing out takes the axes left of the plates, so no site may use those itself."""
    for name, site in samples.items():
        fn, value = site["fn"], site["value"]
        shape = jnp.broadcast_shapes(fn.batch_shape, value.shape[: value.ndim - fn.event_dim])
        shape = shape[1:] if name in scanned else shape
        declared = {frame.dim for frame in site["cond_indep_stack"]}
        if any(shape[axis] > 1 and axis not in declared for axis in range(-len(shape), 0)):
            raise ModelError(
                f"The discrete latent {quoted(discrete)} cannot be summed out, because site "
                f"{name!r} has a batch of shape {shape} that no plate declares. Put that site in "
                "a numpyro.plate, or make the axis part of its event with .to_event()."
            )


def parameter_error(name: str) -> ModelError:
    return ModelError(
        f"Site {name!r} is a numpyro.param, which MCMC leaves at its initial value. Give it a "
        "prior with numpyro.sample, or use FisherVI, which fits it."
    )


def latent_variable_error(latents: dict[str, str]) -> ModelError:
    if not latents:
        return ModelError(
            "The data depends on no parameter. Pass it as obs, and name the sites to estimate in "
            "parameters=, or leave that out. A likelihood written as a factor hides the data: "
            "write it with Unnormalized."
        )
    name, reason = next(iter(latents.items()))
    if name.endswith(UNOBSERVED):
        return ModelError(
            f"Site {name.removesuffix(UNOBSERVED)!r} has gaps under obs_mask, and ScoreMatching "
            "needs complete data. Use GradientEM, or leave those rows out with a mask."
        )
    return ModelError(
        f"The model has the latent variable {quoted(latents)}: {name!r} {reason}. ScoreMatching "
        "fits models without any. Use GradientEM, or name in parameters= every site to estimate "
        "as a fixed effect, without its prior."
    )


def unknown_constant_error(name: str, latents: list[str]) -> ModelError:
    return ModelError(
        f"Site {name!r} is Unnormalized, and its missing constant would depend on "
        f"{quoted(latents)}, so the posterior is not known. Fit the model with ScoreMatching, "
        "which needs no constant, or write a normalised density."
    )


def refuse_outer_broadcast(site: Message) -> None:
    """Refuse a column of n values set against a row of n, which makes n x n terms."""
    fn, data_shape = site["fn"], jnp.shape(site["value"])
    shape = jnp.broadcast_shapes(data_shape, fn.shape())
    if data_shape and math.prod(data_shape) == 1 < math.prod(shape):
        raise ModelError(
            f"Observed site {site['name']!r} has data of length 1, which would be broadcast over "
            f"its distribution of shape {fn.shape()}. Pass a value for each row or, if one value "
            "is meant for all, a scalar."
        )
    padded = (1,) * (len(shape) - len(data_shape)) + data_shape
    for size, data_size in zip(shape, padded, strict=True):
        if size > data_size and size in data_shape:
            raise ModelError(
                f"Observed site {site['name']!r} has data of shape {data_shape} and a distribution "
                f"of shape {fn.shape()}, which broadcast to {shape}: every observation would be "
                f"counted {size} times. One side is probably a column vector; flatten it with "
                ".ravel() or [:, 0]. If the repeat is meant, broadcast the data yourself."
            )


def no_latent_message(samples: list[str], discrete: list[str]) -> str:
    if discrete:
        return (
            f"The model has no continuous latent site: {quoted(discrete)} would be summed out, "
            "leaving nothing to fit. Use numpyro.contrib.funsor.infer_discrete for such a model."
        )
    found = f"only the observed {quoted(samples)}" if samples else "no sample site at all"
    return (
        f"The model has no latent site ({found}), so there is no posterior. Declare each "
        "unknown with numpyro.sample and a prior, without obs."
    )
