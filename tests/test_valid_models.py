"""Model features that NumPyro's NUTS accepts, through each entry point for posteriors."""

from functools import partial

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flax import linen, nnx
from jax.example_libraries import stax
from numpyro import deterministic, plate, sample
from numpyro.contrib import module
from numpyro.contrib.control_flow import cond
from numpyro.infer import MCMC, NUTS
from scipy import integrate, optimize, stats
from support import assert_moments, grid_moments

import numpyro_fisher as nf

X = np.random.default_rng(0).normal(size=(100, 1))
Y = 3 * X[:, 0] + 1 + 0.5 * np.random.default_rng(1).normal(size=100)
DESIGN = np.c_[X, np.ones(100)]
PRIOR = dist.Normal(0.0, 5.0)
EQUINOX_LAYER = eqx.nn.Linear(1, 1, key=jax.random.key(0))


def fit_by_fisher_vi(model, *args):
    return nf.FisherVI(model).run(0, *args)


def fit_by_baseline(model, *args):
    return nf.NUTSBaseline(model, num_chains=1, num_warmup=300, num_samples=6000).run(0, *args)


def fit_by_numpyro(model, *args, **options):
    mcmc = MCMC(NUTS(model, **options), num_warmup=300, num_samples=6000, progress_bar=False)
    mcmc.run(jax.random.key(0), *args)
    return nf.Posterior.from_mcmc(mcmc, *args)


def assert_posterior(fit, site, mean, sd):
    assert fit.verdict.trusted, fit.verdict.reasons
    assert_moments(fit.get_samples()[site].reshape(fit.num_samples, -1)[:, 0], mean, sd)


RANDOM_MODULES = {
    "net/weight": lambda: jax.vmap(module.random_eqx_module("net", EQUINOX_LAYER, PRIOR)),
    "linen/kernel": lambda: module.random_flax_module(
        "linen", linen.Dense(1), PRIOR, input_shape=(1, 1)
    ),
    "nnx/kernel": lambda: module.random_nnx_module(
        "nnx", nnx.Linear(1, 1, rngs=nnx.Rngs(0)), PRIOR
    ),
}


@pytest.mark.parametrize(
    ("site", "fit_model"),
    [
        *((site, fit_by_fisher_vi) for site in RANDOM_MODULES),
        ("linen/kernel", fit_by_baseline),
        ("net/weight", fit_by_numpyro),
    ],
)
def test_random_module_matches_conjugate_posterior(site, fit_model):
    def model(x, y):
        sample("y", dist.Normal(RANDOM_MODULES[site]()(x)[:, 0], 0.5), obs=y)

    covariance = np.linalg.inv(DESIGN.T @ DESIGN / 0.25 + np.eye(2) / 25)
    mean = covariance @ DESIGN.T @ Y / 0.25
    assert_posterior(fit_model(model, X, Y), site, mean[0], covariance[0, 0] ** 0.5)


POINT_MODULES = {
    "stax": lambda: numpyro.module("net", stax.Dense(1), (1, 1)),
    "linen": lambda: module.flax_module("net", linen.Dense(1), input_shape=(1, 1)),
    "equinox": lambda: jax.vmap(module.eqx_module("net", EQUINOX_LAYER)),
}


@pytest.mark.parametrize("library", POINT_MODULES)
def test_point_estimated_module_matches_least_squares(library):
    def model(x, y=None):
        network, sigma = POINT_MODULES[library](), sample("sigma", dist.HalfNormal(5.0))
        sample("y", dist.Normal(deterministic("mean", network(x)[:, 0]), sigma), obs=y)

    fit = fit_by_fisher_vi(model, X, Y)
    slope, intercept = np.linalg.lstsq(DESIGN, Y)[0]
    assert fit.verdict.trusted
    predicted = fit.predict(0, np.array([[0.0], [1.0]]))["mean"][0]
    np.testing.assert_allclose(predicted, [intercept, intercept + slope], atol=0.01)


def test_module_with_prior_on_one_array_fits_the_other():
    def model(x, y):
        network = module.random_eqx_module("net", EQUINOX_LAYER, {"weight": PRIOR})
        sample("y", dist.Normal(deterministic("mean", jax.vmap(network)(x)[:, 0]), 0.5), obs=y)

    fitted_mean = fit_by_fisher_vi(model, X, Y).get_samples()["mean"].mean(0)
    np.testing.assert_allclose(fitted_mean, DESIGN @ np.linalg.lstsq(DESIGN, Y)[0], atol=0.02)


@pytest.mark.parametrize("fit_model", [fit_by_fisher_vi, fit_by_numpyro])
def test_plate_and_deterministic_inside_cond(fit_model):
    def observe(mu):
        deterministic("twice", 2 * mu)
        with plate("row", 3):
            sample("y", dist.Normal(mu), obs=np.ones(3))

    def model():
        mu = sample("mu", dist.Normal())
        cond(mu > 0, observe, observe, mu)

    fit = fit_model(model)
    assert_posterior(fit, "twice", 1.5, 1.0)
    assert fit.predict(0)["y"].shape[1:] == (3,)


@pytest.mark.parametrize("ignored_bound", [np.inf, np.nan])
def test_interval_censoring_ignores_the_censored_bound(ignored_bound, tmp_path):
    def model(is_left, is_right, bounds):
        base = dist.Normal(sample("mu", dist.Normal(0, 10)), 3.0)
        sample("y", dist.IntervalCensoredDistribution(base, is_left, is_right), obs=bounds)

    bounds = np.array([[2.0, 5.0], [4.0, ignored_bound], [-ignored_bound, 9.0]])
    fit = fit_by_fisher_vi(model, np.arange(3) == 2, np.arange(3) == 1, bounds)
    grid = np.linspace(-15, 25, 4001)
    cdf = stats.norm(grid, 3).cdf
    likelihood = (cdf(5) - cdf(2)) * (1 - cdf(4)) * cdf(9)
    assert_posterior(fit, "mu", *grid_moments(grid, np.log(likelihood) - grid**2 / 200))
    fit.save(tmp_path / "fit.nc")


TIMES = np.linspace(0, 4, 30)
DECAY = np.exp(-0.7 * TIMES) + 0.05 * np.random.default_rng(0).normal(size=30)


def make_decay_model(max_rate=np.inf):
    def call_host(function, rate):
        def compute(rate):
            if rate > max_rate:
                raise OverflowError("The rate is too large.")
            return function(np.asarray(rate)).astype(rate.dtype)

        return jax.pure_callback(compute, jax.ShapeDtypeStruct(TIMES.shape, rate.dtype), rate)

    @jax.custom_vjp
    def compute_decay(rate):
        return call_host(lambda r: np.exp(-r * TIMES), rate)

    compute_decay.defvjp(
        lambda rate: (compute_decay(rate), rate),
        lambda rate, g: (g @ call_host(lambda r: -TIMES * np.exp(-r * TIMES), rate),),
    )

    def model(y):
        sample("y", dist.Normal(compute_decay(sample("rate", dist.LogNormal())), 0.05), obs=y)

    return model


@pytest.mark.parametrize("max_rate", [np.inf, 2.0])
def test_callback_without_vmap_method(max_rate):
    grid = np.linspace(0.5, 1, 2001)
    log_likelihood = stats.norm(np.exp(-grid[:, None] * TIMES), 0.05).logpdf(DECAY).sum(1)
    fit = fit_by_fisher_vi(make_decay_model(max_rate), DECAY)
    assert_posterior(
        fit, "rate", *grid_moments(grid, log_likelihood + stats.lognorm(1).logpdf(grid))
    )
    assert (fit.verdict.checks.get("callback_failures", 0) > 0) == (max_rate < np.inf)


@pytest.mark.filterwarnings("ignore::numpyro_fisher.FitWarning")
def test_baseline_rejects_points_where_a_callback_raises():
    options = {"num_chains": 1, "num_warmup": 60, "num_samples": 60, "max_tree_depth": 3}
    fit = nf.NUTSBaseline(make_decay_model(0.72), **options).run(0, DECAY)
    assert 0.71 < fit.get_samples()["rate"].max() <= 0.72
    assert "OverflowError: The rate is too large." in fit.verdict.notes[0]


def test_callback_that_always_raises_is_reported():
    with pytest.raises(nf.ModelError, match=r"'rate'.*OverflowError: The rate is too large"):
        fit_by_fisher_vi(make_decay_model(-1.0), DECAY)


@pytest.mark.parametrize(
    "fit_model",
    [fit_by_fisher_vi, fit_by_baseline, partial(fit_by_numpyro, forward_mode_differentiation=True)],
)
def test_while_loop_is_differentiated_in_forward_mode(fit_model):
    def model(x, y):
        e = sample("eccentricity", dist.Uniform(0, 0.9))
        anomaly = jax.lax.while_loop(
            lambda a: jnp.abs(a - e * jnp.sin(a) - x).max() > 1e-5,
            lambda a: x + e * jnp.sin(a),
            jnp.asarray(x),
        )
        sample("y", dist.Normal(anomaly, 0.05), obs=y)

    x, grid = np.linspace(0.2, 3, 25), np.linspace(0.3, 0.5, 201)
    anomalies = optimize.newton(lambda a: a - grid[:, None] * np.sin(a) - x, x + 0 * grid[:, None])
    y = anomalies[100] + 0.05 * np.random.default_rng(0).normal(size=25)
    expected = grid_moments(grid, stats.norm(anomalies, 0.05).logpdf(y).sum(1))
    assert_posterior(fit_model(model, x, y), "eccentricity", *expected)


def test_ode_solver_that_raises_has_zero_density():
    def compute_derivative(t, state, rates):
        return [-rates[0] * state[0] * state[1], (rates[0] * state[0] - rates[1]) * state[1]]

    def model(times, y):
        rates = sample("beta", dist.LogNormal(0, 1.5)), sample("gamma", dist.LogNormal(0, 1.5))
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda *args: jnp.stack(compute_derivative(*args))),
            diffrax.Tsit5(),
            t0=0.0,
            t1=20.0,
            dt0=0.1,
            y0=jnp.array([0.99, 0.01]),
            args=rates,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(1e-6, 1e-8),
            max_steps=64,
        )
        sample("y", dist.Normal(solution.ys[:, 1], 0.02), obs=y)

    times = np.arange(21.0)
    y = integrate.odeint(compute_derivative, [0.99, 0.01], times, ((0.8, 0.25),), tfirst=True)
    y = y[1:, 1] + 0.02 * np.random.default_rng(0).normal(size=20)
    fit = fit_by_fisher_vi(model, times[1:], y)
    assert_posterior(fit, "beta", 0.82226, 0.01216)  # by quadrature
    assert fit.verdict.checks["callback_failures"] > 0
    assert "maximum number of solver steps" in fit.verdict.notes[0]


def test_proper_prior_on_truncation_bound_is_reported_as_a_support_boundary():
    def model(y):
        loc, high = sample("loc", dist.Normal()), sample("high", dist.Normal())
        sample("y", dist.TruncatedNormal(loc, sample("scale", dist.LogNormal()), high=high), obs=y)

    y = np.random.default_rng(0).normal(size=400)
    with pytest.raises(nf.ModelError, match="support of observed site 'y' depends on a latent"):
        fit_by_fisher_vi(model, y[y < 1.2])
