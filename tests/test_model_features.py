"""NumPyro's handlers and control flow, against closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import special, stats
from support import assert_follows, assert_moments, grid_moments

import numpyro_fisher as nf

Y = np.array([0.3, 1.1, 0.7, 1.9, 2.4, 1.6])


def pointwise(fit, site="y"):
    values = fit.to_inference_data().log_likelihood[site].values
    return values.reshape(-1, *values.shape[2:])


@pytest.mark.parametrize("reverse", [False, True])
def test_latents_inside_scan(reverse):
    def model(y):
        def step(level, y_t):
            level = numpyro.sample("level", dist.Normal(level, 1.0))
            numpyro.sample("y", dist.Normal(level, 0.5), obs=y_t)
            return level, None

        scan(step, 0.0, y, reverse=reverse)

    # NumPyro stacks the sites of a reversed scan from the last input.
    times, seen = np.arange(1, 7), Y[::-1] if reverse else Y
    covariance = np.linalg.inv(np.linalg.inv(np.minimum.outer(times, times)) + 4 * np.eye(6))
    fit = nf.FisherVI(model).run(0, Y)
    levels = fit.get_samples()["level"]
    assert_moments(levels, covariance @ (4 * seen), np.sqrt(np.diag(covariance)))
    np.testing.assert_allclose(pointwise(fit), stats.norm(levels, 0.5).logpdf(seen))
    assert_moments(fit.predict(0, Y)["y"] - levels, 0.0, 0.5)


def test_constrained_latents_in_a_plate_inside_scan():
    def model(counts):
        def step(_, row):
            with numpyro.plate("site", 2):
                rate = numpyro.sample("rate", dist.Gamma(3.0, 1.0))
                numpyro.sample("y", dist.Poisson(rate), obs=row)
            return None, None

        scan(step, None, counts)

    counts = np.array([[4, 9], [20, 6], [11, 30]])
    rates = nf.FisherVI(model).run(0, counts).get_samples()["rate"]
    assert_moments(rates, (3 + counts) / 2, np.sqrt(3 + counts) / 2)


def test_cond():
    def model():
        def branch(rate):
            return lambda _: numpyro.sample("x", dist.Gamma(5.0, rate))

        cond(jnp.array(True), branch(2.0), branch(9.0), None)

    assert_follows(nf.FisherVI(model).run(0).get_samples()["x"], stats.gamma(5, scale=0.5))


@pytest.mark.parametrize("pad_predictor", [False, True])
def test_masked_nan_padding_is_left_out(pad_predictor):
    def model(x, y):
        slope = numpyro.sample("slope", dist.Normal())
        with numpyro.plate("row", len(y)), handlers.mask(mask=~jnp.isnan(y)):
            numpyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)

    x = np.append(np.ones(6), [np.nan if pad_predictor else 1.0] * 2)
    fit = nf.FisherVI(model).run(0, x, np.append(Y, [np.nan] * 2))
    slope = fit.get_samples()["slope"]
    assert_moments(slope, Y.sum() / 7, 7**-0.5)
    np.testing.assert_allclose(pointwise(fit), stats.norm(slope[:, None]).logpdf(Y))


def test_masked_latents_are_pinned_if_unused_and_flat_if_used():
    def model():
        with numpyro.plate("slot", 3), handlers.mask(mask=np.array([True, False, True])):
            numpyro.sample("padded", dist.Gamma(4.0, 1.0))
        flat = numpyro.sample("flat", dist.HalfNormal().mask(False))
        numpyro.sample("y", dist.Poisson(flat), obs=5)

    draws = nf.FisherVI(model).run(0).get_samples()
    assert_moments(draws["padded"][:, [0, 2]], 4.0, 2.0)
    assert_follows(draws["flat"], stats.gamma(6))


def test_scale_weighs_the_density_and_not_the_jacobian():
    def model(y):
        with handlers.scale(scale=3.0):
            rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
            numpyro.sample("y", dist.Poisson(rate), obs=y)

    y = np.array([1, 0])
    fit = nf.FisherVI(model).run(0, y)
    rate = fit.get_samples()["rate"]
    assert_follows(rate, stats.gamma(3 * (1 + 1) + 1, scale=1 / 9))
    np.testing.assert_allclose(pointwise(fit), 3 * stats.poisson(rate[:, None]).logpmf(y))


def test_reverse_mode_only_code():
    times = np.arange(6.0) / 4

    def model(y):
        rate = numpyro.sample("rate", dist.Normal(0.5, 0.5))
        path = odeint(lambda z, _, rate: rate * z, 1.0, times, rate)
        numpyro.sample("y", dist.Normal(path, 0.5), obs=y)

    grid = np.linspace(-2, 2, 2001)
    fits = stats.norm(np.exp(grid[:, None] * times), 0.5).logpdf(Y).sum(1)
    exact = grid_moments(grid, fits + stats.norm(0.5, 0.5).logpdf(grid))
    assert_moments(nf.FisherVI(model).run(0, Y).get_samples()["rate"], *exact)


def test_several_gaussian_processes_at_once():
    x = np.linspace(0, 10, 40)
    y = np.sin(x) + 0.3 * np.random.default_rng(0).normal(size=(3, 40))

    def covariance(log_length, xp):
        return xp.exp(-0.5 * ((x[:, None] - x) / xp.exp(log_length)) ** 2) + 0.1 * np.eye(40)

    def model():
        for i in range(3):
            log_length = numpyro.sample(f"log_length{i}", dist.Normal(0.5, 0.3))
            noise = dist.MultivariateNormal(0.0, covariance(log_length, jnp))
            numpyro.sample(f"y{i}", noise, obs=y[i])

    grid = np.linspace(-1, 2, 151)
    fits = [stats.multivariate_normal(cov=covariance(g, np)).logpdf(y[0]) for g in grid]
    exact = grid_moments(grid, fits + stats.norm(0.5, 0.3).logpdf(grid))
    assert_moments(nf.FisherVI(model).run(0).get_samples()["log_length0"], *exact)


def test_condition_and_reparam_handlers():
    def model():
        centre = numpyro.sample("centre", dist.Normal(1.0, 1.0))
        numpyro.sample("y", dist.Normal(centre, 1.0))

    wrapped = handlers.reparam(handlers.condition(model, {"y": 3.0}), {"centre": LocScaleReparam()})
    assert_moments(nf.FisherVI(wrapped).run(0).get_samples()["centre"], 2.0, 0.5**0.5)


def test_log_likelihood_is_marginal_over_each_rows_discrete_latent():
    def model(y):
        shift = numpyro.sample("shift", dist.Normal(60.0, 1.0))
        numpyro.deterministic("double", 2 * shift)
        with numpyro.plate("row", len(y)):
            ill = numpyro.sample("ill", dist.Bernoulli(0.3))
            centre = numpyro.deterministic("centre", shift * ill)
            numpyro.sample("y", dist.Normal(centre, 1.0), obs=y)

    y = np.array([0.2, 59.0, 30.0, -1.0, 61.0])
    fit = nf.FisherVI(model).run(0, y)
    assert set(fit.get_samples()) == {"shift", "double"}
    ill = np.log(0.3) + stats.norm(fit.get_samples()["shift"][:, None]).logpdf(y)
    np.testing.assert_allclose(
        pointwise(fit), np.logaddexp(np.log(0.7) + stats.norm.logpdf(y), ill)
    )
    assert_moments((fit.predict(0, y)["y"] > 30).astype(float), 0.3, 0.21**0.5)


def test_a_shared_discrete_latent_that_starts_above_zero():
    def model(y):
        jump = numpyro.sample("jump", dist.Normal(0.0, 10.0))
        start = numpyro.sample("start", dist.DiscreteUniform(2, 4))
        with numpyro.plate("time", len(y)) as time:
            numpyro.sample("y", dist.Normal(jump * (time >= start), 0.3), obs=y)

    y = np.array([0.1, -0.2, 0.0, 0.2, 5.1, 4.9])  # the change is at 4, the top of the support
    fit = nf.FisherVI(model).run(0, y)
    assert_moments(fit.get_samples()["jump"], 5.0 * 200 / 200.09, (2 / 0.09 + 0.01) ** -0.5)
    assert_moments(fit.predict(0, y)["y"][:, :4], 0.0, 0.3)


def test_a_hidden_markov_model_in_scan():
    moves = np.array([[0.8, 0.2], [0.3, 0.7]])

    def model(y):
        high = numpyro.sample("high", dist.Normal(2.0, 0.5))

        def step(state, y_t):
            state = numpyro.sample("state", dist.Categorical(jnp.asarray(moves)[state]))
            numpyro.sample("y", dist.Normal(high * state, 0.6), obs=y_t)
            return state, None

        scan(step, 0, y)

    def forward(high, skip=None):
        belief = np.log(np.tile(moves[0], (len(high), 1)))
        for t, y_t in enumerate(Y):
            belief = belief + (t != skip) * stats.norm(high[:, None] * [0, 1], 0.6).logpdf(y_t)
            belief = special.logsumexp(belief[:, :, None] + np.log(moves), axis=1)
        return special.logsumexp(belief, axis=1)

    grid = np.linspace(-1, 5, 2001)
    fit = nf.FisherVI(model).run(0, Y)
    high = fit.get_samples()["high"]
    assert_moments(high, *grid_moments(grid, forward(grid) + stats.norm(2, 0.5).logpdf(grid)))
    given_the_rest = np.stack([forward(high) - forward(high, t) for t in range(6)], axis=1)
    np.testing.assert_allclose(pointwise(fit), given_the_rest, rtol=1e-6)
