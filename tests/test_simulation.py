"""Predictions from ``Unnormalized`` sites, against exact distributions."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from scipy import special, stats

import numpyro_fisher as nf
from numpyro_fisher.model import settling


def known(density, y, *params, draws=100, **options):
    """Predictions from a density with nothing unknown in it."""

    def model(y):
        numpyro.sample("unused", dist.Normal())
        numpyro.sample("y", nf.Unnormalized(density, *params, **options), obs=y)

    return nf.FisherVI(model, num_samples=draws).run(0, y).predict(1)["y"]


def assert_cdf(draws, cdf):
    assert stats.kstest(draws.ravel(), cdf).pvalue > 1e-3


def test_two_separate_peaks_get_their_weights():
    def density(x):
        return 6 * x**2 - x**4 + 0.4 * x

    grid = np.linspace(-4, 4, 4001)
    draws = known(density, np.repeat([-1.7, 1.7], 50))
    assert_cdf(draws, lambda x: np.interp(x, grid, special.softmax(density(grid)).cumsum()))


def test_a_positive_site():
    draws = known(
        lambda x: 2 * jnp.log(x) - x / 1e4, np.linspace(1e3, 1e5, 100), support=constraints.positive
    )
    assert_cdf(draws, stats.gamma(3, scale=1e4).cdf)


def test_a_correlated_vector():
    covariance = 0.8 ** np.abs(np.subtract.outer(np.arange(12), np.arange(12)))
    y = np.random.default_rng(0).multivariate_normal(np.zeros(12), covariance, 80)
    draws = known(lambda x: -x @ np.linalg.inv(covariance) @ x / 2, y, event_shape=12)
    assert_cdf(draws.sum(-1), stats.norm(0, covariance.sum() ** 0.5).cdf)


def test_counts():
    def density(k):
        return k * np.log(7.0) - jax.scipy.special.gammaln(k + 1.0)

    draws = known(density, np.arange(100) % 14, support=constraints.nonnegative_integer)
    counts = np.bincount(draws.clip(0, 15).ravel())
    assert (
        stats.chisquare(
            counts, draws.size * np.diff([0, *stats.poisson(7).cdf(range(15)), 1])
        ).pvalue
        > 1e-3
    )


def test_new_predictors_in_raw_units_with_and_without_data():
    def model(x, y=None):
        slope, precision = numpyro.param("slope", 1.0), numpyro.param("precision", 1.0)
        site = nf.Unnormalized(lambda y, mean: -precision * (y - mean) ** 2 / 2, slope * x)
        numpyro.sample("y", site, obs=y)

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1000, 400)
    fit = nf.ScoreMatching(model).run(0, x, rng.normal(3 * x, 2))
    draws, new = fit.get_samples(), np.array([-50.0, 500, 4000])
    for arguments in [(new,), (new, 3 * x)]:
        residuals = fit.predict(1, *arguments)["y"] - draws["slope"][:, None] * new
        assert_cdf(residuals * np.sqrt(draws["precision"])[:, None], stats.norm.cdf)


def test_a_series_in_scan():
    def model(y):
        def step(previous, seen):
            site = nf.Unnormalized(lambda y, mean: -((y - mean) ** 2) / 2, 0.8 * previous)
            return numpyro.sample("y", site, obs=seen), None

        numpyro.sample("unused", dist.Normal())
        scan(step, 0.0, y)

    draws = nf.FisherVI(model, num_samples=300).run(0, np.linspace(-2, 2, 20)).predict(1)["y"]
    assert_cdf(draws[:, 1:] - 0.8 * draws[:, :-1], stats.norm.cdf)


def test_couplings_are_recovered_and_simulated():
    states = np.array(list(itertools.product([0, 1], repeat=5)))

    def energy(z, couplings):
        return ((2 * z[..., 1:] - 1) * (2 * z[..., :-1] - 1)) @ couplings

    def model(z):
        couplings = numpyro.param("couplings", jnp.zeros(4))
        site = nf.Unnormalized(
            lambda z: energy(z, couplings), event_shape=5, support=constraints.boolean
        )
        numpyro.sample("z", site, obs=z)

    truth = np.array([0.6, -0.4, 0.2, 0.9])
    z = np.random.default_rng(0).choice(states, 300, p=special.softmax(energy(states, truth)))
    fit = nf.ScoreMatching(model).run(0, z)
    assert (np.abs(fit.params["couplings"] - truth) < 3 * fit.standard_errors["couplings"]).all()
    drawn = fit.to_inference_data(posterior_predictive=True).posterior_predictive["z"].values[0]
    # Along a chain each product of neighbours is independent, with mean tanh(coupling).
    gaps = energy(drawn, np.eye(4)).mean(1) - np.tanh(fit.get_samples()["couplings"])
    assert (np.abs(gaps.mean(0)) < 4 / np.sqrt(drawn[..., 0].size)).all()


@pytest.mark.parametrize(
    ("density", "support"),
    [
        (lambda x: x**2 - 1e-3 * x**3, constraints.real),
        (lambda x: -0.4 * jnp.log1p(x**2), constraints.real),
        (lambda x: 1e-3 * x, constraints.positive),
        (lambda x: -0.5 * jnp.log1p(x), constraints.nonnegative_integer),
    ],
)
def test_infinite_mass_is_refused(density, support):
    with pytest.raises(nf.ModelError, match="'y' cannot be normalised"):
        known(density, np.arange(1, 51), support=support)


def assert_unmixed_chains_warn():
    def density(x):
        return jnp.logaddexp(-jnp.sum((x - 3) ** 2), -jnp.sum((x + 3) ** 2) + 1)

    y = np.random.default_rng(0).normal(np.repeat([[-3], [3]], 4, 0), 0.7, (8, 12))
    with pytest.warns(nf.FitWarning, match="'y' still depend on their starts"):
        known(density, y, event_shape=12, draws=4)


def test_chains_that_do_not_mix_are_not_trusted(monkeypatch):
    monkeypatch.setattr(settling, "_STEPS", (4, 8, 16))
    assert_unmixed_chains_warn()
