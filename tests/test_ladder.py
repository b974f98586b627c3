"""Which rung answers, and whether the verdict is honest."""

import io
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import threadpoolctl
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import (
    assert_follows,
    assert_moments,
    prior_only,
    regression,
    regression_data,
    regression_posterior,
)

import numpyro_fisher as nf
from numpyro_fisher.core import progress


def banana():
    x = numpyro.sample("x", dist.Normal())
    numpyro.sample("y", dist.Normal(x**2, 0.7))


def two_modes():
    parts = dist.Normal(jnp.array([-5.0, 5.0]), 1.0)
    x = numpyro.sample("x", dist.Normal(0.0, 10.0))
    weights = dist.Categorical(jnp.array([0.3, 0.7]))
    numpyro.factor("modes", dist.MixtureSameFamily(weights, parts).log_prob(x))


def gaussian(mean, root):
    numpyro.sample("x", dist.MultivariateNormal(mean, scale_tril=root))


@given(st.integers(0, 10**6))
@settings(max_examples=15, deadline=None, derandomize=True)
def test_any_gaussian_is_fitted_exactly_whatever_its_units(seed):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.uniform(-4, 4, 6)
    root = units[:, None] * (np.tril(rng.normal(size=(6, 6)), -1) + np.eye(6))
    mean = units * rng.normal(0, 30, 6)
    fit = nf.FisherVI(gaussian).run(seed, mean, root)
    assert fit.verdict.stage == "variational"
    np.testing.assert_allclose(np.linalg.solve(root, fit.params["auto_loc"] - mean), 0, atol=0.04)
    whitened = np.linalg.solve(root, fit.params["auto_scale_tril"])
    np.testing.assert_allclose(whitened, np.eye(6), atol=0.04)
    assert fit.num_gradients <= 4000


def test_large_data_defers_the_density_of_unchecked_draws():
    x, y = regression_data(rows=30_000, columns=9)
    fit = nf.FisherVI(regression).run(0, x, y)
    beta = fit.get_samples()["beta"]
    assert fit.verdict.stage == "variational"
    assert_moments(beta, *regression_posterior(x, y))
    for row in (0, -1):
        exact = (
            stats.norm(x @ beta[row], 0.5).logpdf(y).sum()
            + stats.norm(0, 5).logpdf(beta[row]).sum()
        )
        assert fit.sample_stats["lp"][row] == pytest.approx(exact, rel=1e-10)


def test_a_skewed_posterior_is_reweighted_and_its_gaussian_is_rejected():
    fit = nf.FisherVI(prior_only(dist.Gamma(2.0, 1.0))).run(0)
    assert fit.verdict.stage == "importance"
    assert_follows(fit.get_samples()["x"], stats.gamma(2))
    assert len(np.unique(fit.get_samples()["x"])) > 2500
    assert fit.variational.verdict.stage == "variational"
    assert not fit.variational.verdict.trusted


def banana_beside_hierarchy():
    banana()
    scale = numpyro.sample("scale", dist.LogNormal(0.0, 0.2))
    numpyro.sample("z", dist.Normal(jnp.zeros(20), scale))


@pytest.mark.parametrize(
    ("model", "stage"), [(banana, "importance"), (banana_beside_hierarchy, "mcmc")]
)
def test_a_curved_posterior_is_sampled(model, stage):
    fit = nf.FisherVI(model).run(0)
    assert fit.verdict.stage == stage
    assert_follows(fit.get_samples()["x"], stats.norm())
    assert_follows(fit.get_samples()["y"] - fit.get_samples()["x"] ** 2, stats.norm(0, 0.7))


def test_without_refinement_the_verdict_is_the_same_and_warns_once():
    with pytest.warns(nf.FitWarning, match="not Gaussian.*'[xy]'") as caught:
        fit = nf.FisherVI(banana, refine=False).run(0)
    assert [warning.filename for warning in caught] == [__file__]
    first_rung = nf.FisherVI(banana).run(0).variational
    assert fit.verdict == first_rung.verdict
    np.testing.assert_array_equal(fit.get_samples()["y"], first_rung.get_samples()["y"])


@pytest.mark.parametrize("seed", range(5))
def test_separate_modes_get_their_weights(seed):
    fit = nf.FisherVI(two_modes).run(seed)
    assert (fit.get_samples()["x"] > 0).mean() == pytest.approx(0.7, abs=4 * 0.0084)
    assert "2 separate modes" in fit.verdict.notes[0]
    assert "separate modes" in fit.variational.verdict.reasons[0]


@pytest.mark.parametrize("seed", range(5))
def test_a_narrow_mode_among_the_starts_is_found(seed):
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (3,)))
        parts = dist.Normal(jnp.array([-1.5, 1.5]), jnp.array([1.0, 0.2])).log_prob(x[:, None])
        numpyro.factor("modes", jnp.logaddexp(*(parts.sum(0) + jnp.log(jnp.array([0.7, 0.3])))))

    draws = nf.FisherVI(model).run(seed).get_samples()["x"]
    assert (draws.sum(1) > 2.5).mean() == pytest.approx(0.3, abs=4 * 0.0084)


def comb(size):
    x = numpyro.sample("x", dist.Normal(0.0, 10.0).expand([size]))
    numpyro.factor("teeth", 20 * jnp.cos(3 * x))


def test_thirty_modes_get_their_weights():
    x = nf.FisherVI(comb).run(0, 1).get_samples()["x"]
    assert_moments(x, 0.0, 10.0)
    assert_moments(np.cos(3 * x), 0.97467, 0.03583)  # of a von Mises with concentration 20


def test_more_modes_than_can_be_fitted_are_not_trusted():
    with pytest.warns(nf.FitWarning, match="separate modes.*'x'"):
        nf.FisherVI(comb, max_gradients=20_000).run(0, 4)


@pytest.mark.parametrize("is_hierarchical", [False, True])
def test_relabelled_components_are_named(is_hierarchical):
    def mixture(y):
        spread = numpyro.sample("spread", dist.LogNormal(1.5, 0.3)) if is_hierarchical else 5.0
        means = numpyro.sample("means", dist.Normal(0.0, spread).expand([2]))
        weights = dist.Categorical(numpyro.sample("weights", dist.Dirichlet(jnp.ones(2))))
        numpyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(means)), obs=y)

    y = np.random.default_rng(0).normal(np.repeat([-3, 2], [30, 70]))
    with pytest.warns(nf.FitWarning, match="relabelled components.*'means'"):
        nf.FisherVI(mixture, max_gradients=20_000).run(0, y)


def test_a_well_measured_hierarchy_in_raw_units_leaves_the_neck():
    def model(y):
        centre = numpyro.sample("centre", dist.Normal(0.0, 1000.0))
        spread = numpyro.sample("spread", dist.HalfNormal(100.0))
        noise = numpyro.sample("noise", dist.HalfNormal(100.0))
        with numpyro.plate("group", len(y)):
            level = numpyro.sample("level", dist.Normal(centre, spread))
            numpyro.sample("y", dist.Normal(level[:, None], noise).to_event(1), obs=y)

    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(240, 15, (30, 1)), 5, (30, 5))
    spread = nf.FisherVI(model).run(0, y).variational.get_samples()["spread"]
    assert spread.mean() == pytest.approx(y.mean(1).std(ddof=1), abs=spread.std())


def test_a_spent_budget_names_the_option():
    with pytest.warns(nf.FitWarning, match="max_gradients"):
        fit = nf.FisherVI(banana_beside_hierarchy, max_gradients=500).run(0)
    assert fit.get_samples()["x"].shape == (4000,)


def test_a_diagonal_fit_of_a_correlated_posterior_is_mended():
    x, y = regression_data()
    fit = nf.FisherVI(regression, family="diagonal").run(0, x, y)
    assert not fit.variational.verdict.trusted
    assert_moments(fit.get_samples()["beta"], *regression_posterior(x, y))


@pytest.mark.parametrize(
    "model", [prior_only(dist.Normal()), prior_only(dist.Gamma(2.0)), banana_beside_hierarchy]
)
@pytest.mark.parametrize("count", [1, 50, 5001])
def test_any_number_of_draws(model, count):
    fit = nf.FisherVI(model, num_samples=count).run(0)
    assert fit.get_samples()["x"].shape == fit.sample_stats["lp"].shape == (count,)


def test_the_key_alone_decides_the_draws():
    keys = [7, jax.random.key(7), jax.random.PRNGKey(7), 8]
    *same, other = (nf.FisherVI(banana).run(key).get_samples()["x"] for key in keys)
    assert all(np.array_equal(draws, same[0]) for draws in same)
    assert not np.array_equal(other, same[0])


def test_baseline_is_right_and_judges_short_runs():
    x, y = regression_data()
    fit = nf.NUTSBaseline(regression).run(0, x, y)
    assert_moments(fit.get_samples()["beta"], *regression_posterior(x, y))
    assert fit.get_samples(group_by_chain=True)["beta"].shape == (4, 1000, 3)
    with pytest.warns(nf.FitWarning, match="effective draws of 'beta'"):
        nf.NUTSBaseline(regression, num_warmup=20, num_samples=20, num_chains=1).run(0, x, y)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.0)
    nf.FisherVI(banana).run(0)
    assert ("gradients" in stream.getvalue()) == is_terminal


def test_a_fit_gives_back_the_threads_of_blas_even_if_it_fails():
    with threadpoolctl.threadpool_limits(2):
        before = threadpoolctl.threadpool_info()
        with pytest.raises(nf.ModelError, match="improper"):
            nf.FisherVI(prior_only(dist.ImproperUniform(dist.constraints.real, (), ()))).run(0)
        assert all(library in threadpoolctl.threadpool_info() for library in before)


def test_a_fit_imports_neither_arviz_nor_xarray():
    script = (
        "import sys, numpyro, numpyro_fisher as nf\n"
        "print(nf.FisherVI(lambda: numpyro.sample('x', numpyro.distributions.Normal())).run(0))\n"
        "assert not {'arviz', 'xarray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
