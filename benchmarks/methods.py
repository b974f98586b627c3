"""Each method as a function from a model, its arguments and a seed to constrained draws."""

import importlib
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from numpyro.infer.initialization import init_to_uniform
from numpyro.infer.util import constrain_fn, potential_energy
from scipy import optimize

import numpyro_fisher as nf

DRAWS = 4000


class Outcome(NamedTuple):
    samples: dict
    fit: nf.Posterior | None = None


def fisher(model, kwargs, seed):
    fit = nf.FisherVI(model).run(seed, **kwargs)
    return Outcome(fit.get_samples(), fit)


def nuts(model, kwargs, seed):
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False)
    mcmc.run(jax.random.key(seed), **kwargs)
    return Outcome(mcmc.get_samples())


def svi(model, kwargs, seed):
    """A dense guide, with 8 particles and a decaying, clipped Adam for 10,000 steps."""
    steps, guide = 10_000, AutoMultivariateNormal(model)
    optimiser = optax.chain(optax.clip(10.0), optax.adam(optax.cosine_decay_schedule(0.05, steps)))
    key, draw_key = jax.random.split(jax.random.key(seed))
    result = SVI(model, guide, optimiser, Trace_ELBO(8)).run(
        key, steps, progress_bar=False, stable_update=True, **kwargs
    )
    flat = _Flat(model, kwargs)
    draws = guide.get_posterior(result.params).sample(draw_key, (DRAWS,))
    return flat.outcome(jax.vmap(lambda z: ravel_pytree(guide._unpack_latent(z))[0])(draws))


def pathfinder(model, kwargs, seed):
    """Four paths of up to 200 steps, pooled by importance resampling."""
    from blackjax.vi import pathfinder

    flat, rng = _Flat(model, kwargs), np.random.default_rng(seed)

    @jax.jit
    def path(key, start):
        state, _ = pathfinder.approximate(key, flat.log_density, start, 25, maxiter=200)
        draws, log_q = pathfinder.sample(jax.random.fold_in(key, 1), state, DRAWS)
        return draws, jax.lax.map(flat.log_density, draws, batch_size=50) - log_q

    paths = [path(key, flat.start(rng)) for key in jax.random.split(jax.random.key(seed), 4)]
    draws, log_ratios = map(np.concatenate, zip(*paths, strict=True))
    log_ratios = np.where(np.isfinite(log_ratios), log_ratios, -1e300)
    weights = np.exp(log_ratios - log_ratios.max())
    return flat.outcome(draws[rng.choice(len(draws), DRAWS, p=weights / weights.sum())])


def gsmvi(model, kwargs, seed):
    """Gaussian score matching from a BFGS mode and its curvature, for 300 batches of 32."""
    from gsmvi.gsm import GSM

    flat, rng = _Flat(model, kwargs), np.random.default_rng(seed)
    cost = jax.jit(jax.value_and_grad(lambda z: -flat.log_density(z)))
    mode = optimize.minimize(cost, 0.1 * flat.start(rng), jac=True, method="BFGS")
    scores = jax.jit(jax.vmap(jax.grad(flat.log_density)))
    mean, covariance = GSM(flat.dim, None, scores).fit(
        jax.random.PRNGKey(seed), mode.x, mode.hess_inv, batch_size=32, niter=300, verbose=False
    )
    return flat.outcome(rng.multivariate_normal(mean, covariance, DRAWS))


def nutpie(model, kwargs, seed):
    """Low-rank adaptation, 4 chains of 1,000 draws, calling the jitted density from Python."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    flat = _Flat(model, kwargs)
    value_and_grad = jax.jit(jax.value_and_grad(flat.log_density))

    def log_density(position):
        value, gradient = value_and_grad(position)
        return float(value), np.asarray(gradient)

    compiled = from_pyfunc(
        flat.dim,
        lambda: log_density,
        lambda *_: lambda position: {"z": position},
        [np.dtype(float)],
        [(flat.dim,)],
        ["z"],
    )
    trace = nutpie.sample(
        compiled,
        draws=DRAWS // 4,
        chains=4,
        cores=1,
        seed=seed,
        progress_bar=False,
        adaptation="low_rank",
    )
    return flat.outcome(trace.posterior["z"].values.reshape(DRAWS, -1))


class _Flat:
    """A flat log density for the peers, set up without NumPyro's slow eager initialisation."""

    def __init__(self, model, kwargs):
        from numpyro import handlers
        from numpyro.distributions import biject_to

        def unconstrained():
            seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_uniform)
            return {
                name: biject_to(site["fn"].support).inv(site["value"])
                for name, site in handlers.trace(seeded).get_trace(**kwargs).items()
                if site["type"] == "sample" and not site["is_observed"]
            }

        zeros = jax.tree.map(lambda x: np.zeros(x.shape), jax.eval_shape(unconstrained))
        vector, self._unravel = ravel_pytree(zeros)
        self.dim, self._model, self._kwargs = len(vector), model, kwargs

    def log_density(self, position):
        return -potential_energy(self._model, (), self._kwargs, self._unravel(position))

    def start(self, rng):
        return rng.uniform(-2, 2, self.dim)

    def outcome(self, positions):
        def constrain(position):
            return constrain_fn(self._model, (), self._kwargs, self._unravel(position), True)

        return Outcome(jax.jit(jax.vmap(constrain))(positions))


METHODS = {method.__name__: method for method in (fisher, nuts, svi, pathfinder, gsmvi, nutpie)}
_PACKAGES = {"pathfinder": "blackjax", "gsmvi": "gsmvi.gsm", "nutpie": "nutpie"}


def import_package(method):
    """Import a peer before the clock starts."""
    importlib.import_module(_PACKAGES.get(method, "numpyro"))
