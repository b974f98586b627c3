"""Models and data that the tests of score matching and FIC share."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_fisher as nf

Y10 = np.array([-1.2, 0.3, 0.8, 1.9, -0.4, 0.1, 2.6, -0.9, 0.5, 1.1])
SERIES = np.array([0.5, 1.1, 0.3, -0.8, -1.4, -0.2, 0.9, 1.6, 0.4, -0.5, 0.2, 1.0])
POSITIVE = np.array([0.5, 0.8, 1.1, 1.3, 1.9, 2.4, 3.7, 0.9])


def real(name, *shape):
    return numpyro.sample(name, dist.Normal(0.0, 10.0).expand(shape))


def positive(name, *shape):
    return numpyro.sample(name, dist.HalfNormal(10.0).expand(shape))


def normal(y):
    numpyro.sample("y", dist.Normal(real("mu"), positive("sigma")), obs=y)


def log_normal(y):
    numpyro.sample("y", dist.LogNormal(real("mu"), positive("sigma")), obs=y)


def gamma(y):
    numpyro.sample("y", dist.Gamma(positive("shape"), positive("rate")), obs=y)


def student(y):
    numpyro.sample("y", dist.StudentT(positive("df"), real("mu"), positive("sigma")), obs=y)


def line(x, y=None):
    mean, sigma = real("a") + real("b") * x, positive("sigma")
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(mean, sigma), obs=y)


def autoregression(x, order, skipped):
    lags = jnp.stack([x[skipped - k : len(x) - k] for k in range(1, order + 1)], 1)
    numpyro.sample("y", dist.Normal(lags @ real("a", order), positive("sigma")), obs=x[skipped:])


def quartic(y):
    fn = nf.Unnormalized(lambda v, a, b: a * v**2 + b * v**4, real("a"), real("b"))
    numpyro.sample("y", fn, obs=y)


def mixture(y):
    weight = numpyro.sample("weight", dist.Uniform())
    parts = dist.Normal(real("mu", 2), positive("sigma"))
    numpyro.sample(
        "y", dist.MixtureSameFamily(dist.Categorical(jnp.stack([weight, 1 - weight])), parts), obs=y
    )


def line_data(count=200, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    return x, 1 + 2 * x + 0.5 * rng.normal(size=count)


def ar_series(count, coefficients=(0.6, -0.3), seed=0):
    from scipy import signal

    noise = np.random.default_rng(seed).normal(size=count + 100)
    return signal.lfilter([1], [1, *-np.array(coefficients)], noise)[100:]


def estimate(model, *args, **options):
    return nf.ScoreMatching(model, **options).run(0, *args)
