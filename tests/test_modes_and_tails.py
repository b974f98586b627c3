"""Posteriors whose mass lies far from the first maximum that an optimiser reaches."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.infer import MCMC, NUTS, init_to_value
from scipy import special, stats
from support import assert_moments, grid_moments

import numpyro_fisher as nf
from benchmarks.calibration import run_problem
from benchmarks.posteriors.random_models import FAMILIES, Problem
from numpyro_fisher.sampling import tails

DOSE = 2.0 ** np.arange(6)
RESPONSE = DOSE / (DOSE + 0.4)


def dose_response(dose, y):
    log_ec50 = sample("log_ec50", dist.Normal(0, 10))
    sample("y", dist.Normal(dose / (dose + jnp.exp(log_ec50)), 0.1), obs=y)


@pytest.mark.parametrize("seed", range(5))
def test_plateau_keeps_its_mass(seed):
    grid = np.linspace(-70, 10, 16001)
    log_likelihood = stats.norm(DOSE / (DOSE + np.exp(grid[:, None])), 0.1).logpdf(RESPONSE).sum(1)
    fit = nf.FisherVI(dose_response).run(seed, DOSE, RESPONSE)
    assert_moments(
        fit.get_samples()["log_ec50"], *grid_moments(grid, log_likelihood - grid**2 / 200)
    )
    assert not fit.variational.verdict.trusted


def decay_beside_regression(x, t, y):
    b, noise = sample("b", dist.Normal().expand([20])), sample("noise", dist.HalfNormal(2))
    decay = 2 * jnp.exp(-jnp.exp(sample("log_rate", dist.Normal(0, 5))) * t)
    sample("y", dist.Normal(x @ b + decay, noise), obs=y)


def test_plateau_that_interacts_with_many_coefficients_keeps_its_mass():
    rng, t = np.random.default_rng(2), np.linspace(0.05, 4, 100)
    x = rng.normal(size=(100, 20))
    y = rng.normal(x @ rng.normal(size=20) + 2 * np.exp(-t), 1.3)
    grid, noise = np.linspace(-25, 25, 2001), np.linspace(0.5, 3, 100)
    eigenvalues, axes = np.linalg.eigh(x @ x.T)
    variances = eigenvalues[:, None] + noise**2
    squares = ((y - 2 * np.exp(-np.exp(grid)[:, None] * t)) @ axes) ** 2
    log_joint = -(squares @ (1 / variances) + np.log(variances).sum(0) + noise**2 / 4) / 2
    expected = grid_moments(grid, special.logsumexp(log_joint, 1) - grid**2 / 50)
    draws = nf.FisherVI(decay_beside_regression).run(0, x, t, y).get_samples()["log_rate"]
    assert_moments(draws, *expected)


def narrow_mode(nuisance_count):
    theta = sample("theta", dist.Normal(0, 5))
    sample("nuisance", dist.Normal().expand([nuisance_count]))
    components = dist.Normal(jnp.array([theta, theta - 8]), jnp.array([1.0, 0.1]))
    sample("y", dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), components), obs=0.0)


@pytest.mark.parametrize(("nuisance_count", "seed"), [(20, 0), (20, 1), (20, 2), (400, 0)])
def test_narrow_mode_is_weighted_among_unrelated_dimensions(nuisance_count, seed):
    masses = stats.norm(0, np.hypot(5, [1.0, 0.1])).pdf([0, 8])
    expected = masses[1] / masses.sum()
    theta = nf.FisherVI(narrow_mode).run(seed, nuisance_count).get_samples()["theta"]
    standard_error = np.sqrt(expected * (1 - expected) / 1800)
    assert np.mean(theta > 5) == pytest.approx(expected, abs=4 * standard_error)


def peak(x, y):
    height, centre = sample("height", dist.Normal(0, 5)), sample("centre", dist.Normal(0, 1000))
    sample("y", dist.Normal(height * jnp.exp(-(((x - centre) / 1.5) ** 2) / 2), 0.3), obs=y)


@pytest.mark.parametrize("seed", range(4))
def test_narrow_peak_is_found_under_a_vague_prior(seed):
    rng, x = np.random.default_rng(seed), np.linspace(400, 600, 200)
    expected = rng.uniform(420, 580)
    y = rng.normal((-1) ** seed * 3 * np.exp(-(((x - expected) / 1.5) ** 2) / 2), 0.3)
    centre = nf.FisherVI(peak).run(seed, x, y).get_samples()["centre"]
    assert centre.std() < 0.2
    assert centre.mean() == pytest.approx(expected, abs=4 * centre.std())


def test_from_mcmc_distrusts_a_chain_that_misses_a_narrow_mode():
    kernel = NUTS(narrow_mode, init_strategy=init_to_value(values={"theta": 0.0}))
    mcmc = MCMC(kernel, num_warmup=200, num_samples=3000, progress_bar=False)
    mcmc.run(jax.random.key(0), 20)
    with pytest.warns(nf.FitWarning, match="separate modes.*'theta'"):
        nf.Posterior.from_mcmc(mcmc, 20)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("nuisance_count", [0, 20])
def test_random_posteriors_are_right_and_trusted(family, nuisance_count):
    size = FAMILIES[family][2][-1]
    for seed in range(1 if nuisance_count else 3):
        record = run_problem(Problem(family, size, nuisance_count, seed))
        assert record["trusted"], record
        assert not record["wrong"], record


@pytest.mark.parametrize("seed", range(5))
def test_thinning_by_pairs_keeps_the_tails_of_all_draws(seed):
    values = np.random.default_rng(seed).standard_normal((8000, 10))
    kept = values[tails.thin_pairs(values, *np.arange(8000).reshape(2, -1))]
    lower, upper = np.quantile(values, [0.01, 0.99], axis=0)
    # Thinning at random would give each count of 40 a standard deviation of 4.5.
    np.testing.assert_allclose([(kept < lower).sum(0), (kept > upper).sum(0)], 40, atol=4)
    assert_moments(kept, 0.0, 1.0)


def test_sd_that_is_set_by_a_mode_too_rare_to_draw_is_untrusted():
    def model():
        weights, components = np.array([1 - 5e-5, 5e-5]), dist.Normal(np.array([0.0, 2.0]), 0.005)
        sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components))

    with pytest.warns(nf.FitWarning, match="sd of 'x'.*num_samples"):
        nf.FisherVI(model).run(0)
    x = nf.FisherVI(model, num_samples=40_000).run(0).get_samples()["x"]
    assert x.std() == pytest.approx(np.sqrt(0.005**2 + 4 * 5e-5), rel=0.1)
