"""The low-rank family, the check by chains, compiled trajectories, and limits on memory."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import assert_follows, assert_moments, prior_only, regression, regression_data

import numpyro_fisher as nf
from numpyro_fisher.core.compilation import Batched, Program, float64
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.model import observations
from numpyro_fisher.model.density import read_model
from numpyro_fisher.model.target import Target
from numpyro_fisher.sampling import chains, hmc
from numpyro_fisher.sampling.convergence import slowest_columns
from numpyro_fisher.variational import refinement


@given(st.integers(0, 10**6), st.integers(0, 4))
@settings(max_examples=20, deadline=None, derandomize=True)
def test_a_low_rank_gaussian_agrees_with_its_dense_twin(seed, rank):
    rng = np.random.default_rng(seed)
    mean, scales, *vectors = rng.normal(size=(5, 6))
    axes, spreads = np.linalg.qr(rng.normal(size=(6, rank))).Q, np.exp(rng.normal(0, 2, rank))
    low = Gaussian(mean, np.exp(scales), axes, spreads)
    dense = Gaussian(mean, np.diag(np.exp(scales)) @ (np.eye(6) + axes * (spreads - 1) @ axes.T))
    for method in ("place", "whiten", "whiten_scores", "unwhiten_scores", "log_density"):
        np.testing.assert_allclose(*(getattr(x, method)(np.array(vectors)) for x in (low, dense)))
    np.testing.assert_allclose(low.sd, dense.sd)


def tied(units, ridge, wall):
    """Independent entries, but for a wide ridge and a stiff wall that all of them share."""
    z = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), units.shape)) / units
    numpyro.factor("density", -(z @ z - 0.999 * (z @ ridge) ** 2 + 1e4 * (z @ wall) ** 2) / 2)


def tied_arguments(dim):
    rng = np.random.default_rng(0)
    return 10 ** rng.uniform(-1, 1, dim), *np.linalg.qr(rng.normal(size=(dim, 2))).Q.T


def assert_tied(fit, units, ridge, wall):
    z = fit.get_samples()["x"] / units
    assert_moments(z, 0, np.sqrt(1 + 999 * ridge**2 - wall**2))
    assert_follows(z @ ridge, stats.norm(0, 1000**0.5))
    assert_follows(z @ wall, stats.norm(0, 0.01))


def test_the_default_family_finds_a_ridge_and_a_wall_among_many_dimensions():
    arguments = tied_arguments(600)
    fit = nf.FisherVI(tied).run(0, *arguments)
    assert_tied(fit, *arguments)
    assert fit.num_gradients < 100_000


def test_a_low_rank_fit_reloads_whole(tmp_path):
    x, y = regression_data(columns=6)
    fit = nf.FisherVI(regression, family="low_rank").run(0, x, y).variational
    fit.save(tmp_path / "fit.nc")
    assert fit.params["auto_spreads"].min() < 0.7
    jax.tree.map(np.testing.assert_array_equal, nf.load(tmp_path / "fit.nc").params, fit.params)


def test_memory_is_far_below_that_of_one_square_matrix():
    dim = 12_000
    tracemalloc.start()
    fit = nf.FisherVI(prior_only(dist.Normal(jnp.arange(dim), 2.0)), num_samples=50).run(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.7 * 8 * dim**2
    np.testing.assert_allclose(fit.params["auto_scale"], 2, rtol=0.02)


def test_a_dense_family_on_very_many_dimensions_is_refused():
    with pytest.raises(nf.ModelError, match=r"100,000 dimensions.*low_rank"):
        nf.FisherVI(prior_only(dist.Normal(jnp.zeros(100_000))), family="dense").run(0)


def mildly_skewed(shapes):
    numpyro.sample("x", dist.Gamma(shapes, 1.0))


def test_right_marginals_are_trusted_where_the_weights_fail():
    fit = nf.FisherVI(mildly_skewed, refine=False).run(0, np.full(600, 100.0))
    assert "importance_ess" not in fit.verdict.checks
    assert_moments(fit.get_samples()["x"], 100, 10)


def test_one_wrong_marginal_among_many_is_found():
    def model():
        mildly_skewed(np.full(600, 100.0))
        numpyro.sample("odd", dist.Gamma(4.0, 1.0))

    with pytest.warns(nf.FitWarning, match="misses the posterior of 'odd' by") as caught:
        fit = nf.FisherVI(model, refine=False).run(0)
    levels = (np.arange(10_000) + 0.5) / 10_000
    gaussian = stats.norm(fit.params["auto_loc"][-1], fit.params["auto_scale"][-1])
    exact = np.abs(gaussian.ppf(levels) - stats.loggamma(4).ppf(levels)).mean() / gaussian.std()
    assert len(caught) == 1
    assert fit.verdict.checks["estimated_error"] == pytest.approx(exact, rel=0.3)


def test_a_sum_that_is_wrong_where_every_term_is_right_is_found():
    def model():
        x = numpyro.sample("x", dist.Gamma(jnp.full(600, 100.0), 100.0))
        numpyro.factor("tie", -(numpyro.deterministic("total", jnp.log(x).sum()) ** 2) / 6)

    with pytest.warns(nf.FitWarning, match="'total'"):
        nf.FisherVI(model, family="diagonal", refine=False).run(0)


def test_a_ridge_that_a_diagonal_family_cannot_see_is_not_trusted():
    units, ridge, wall = tied_arguments(600)
    with pytest.warns(nf.FitWarning):
        nf.FisherVI(tied, family="diagonal", refine=False, max_gradients=100_000).run(
            0, units, ridge, 0 * wall
        )


def test_the_screen_finds_slow_and_stuck_columns():
    states = np.random.default_rng(0).normal(size=(125, 32, 2000))
    for step in range(1, 125):
        states[step, :, 7] = 0.3 * states[step - 1, :, 7] + states[step, :, 7]
    states[:, 0, 900] = 1.5
    states[:, :4, 1500] *= 2
    assert {7, 900, 1500} <= set(slowest_columns(list(states), 32))


@pytest.mark.parametrize(("centre", "is_single"), [(0.0, True), (1e8, False)])
def test_a_compiled_trajectory_follows_the_hosts(centre, is_single):
    with float64():
        target = Target(*read_model(prior_only(dist.Logistic(np.full(5, centre), 1.0)), (), {}))
        metric = Gaussian(np.full(5, centre), np.full(5, 1.5), np.eye(5, 1), np.array([0.8]))
        state = target.evaluate(metric.place(np.random.default_rng(0).normal(size=(32, 5))))
        kernel, device = hmc.Kernel(metric, 0.5, 3.0), hmc.OnDevice(target)
        (ours, info), (theirs, their_info) = (
            hmc.transition(x, kernel, state, np.random.default_rng(1)) for x in (device, target)
        )
    assert device._forces.is_single == is_single
    np.testing.assert_allclose(ours.position - centre, theirs.position - centre, atol=1e-4)
    np.testing.assert_allclose(info.acceptance_rate, their_info.acceptance_rate, atol=1e-4)


def test_compiled_trajectories_sample_a_recentred_model_with_gaps(monkeypatch):
    def model(y):
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("z", dist.Normal(x**2, 0.7))
        numpyro.sample("w", dist.Normal(0.0, jnp.exp(x)))
        with numpyro.plate("rows", 2):
            numpyro.sample("y", dist.Normal(), obs=y, obs_mask=~jnp.isnan(y))

    flown = []
    monkeypatch.setattr(chains, "_WORK_WORTH_COMPILING", 0)
    monkeypatch.setattr(refinement, "_ALWAYS_ADAPTED_DIM", 0)
    monkeypatch.setattr(
        hmc.OnDevice, "fly", lambda *a, fly=hmc.OnDevice.fly: flown.append(1) or fly(*a)
    )
    draws = nf.FisherVI(model).run(0, np.array([np.nan, 1.0])).get_samples()
    assert flown
    assert_follows(draws["z"] - draws["x"] ** 2, stats.norm(0, 0.7))
    assert_moments(np.c_[draws["x"], draws["w"] / np.exp(draws["x"]), draws["y"][:, 0]], 0, 1)


def test_a_batch_on_many_rows_takes_little_more_memory_than_the_rows():
    rows = np.linspace(0, 1, 500_000)
    with float64():
        program = Program(lambda a, x: jnp.sort(jnp.sin(a * x))[1000], np.zeros(()), rows)
        batched = Batched(program, rows, 32)
        assert batched._executable.memory_analysis().temp_size_in_bytes < 6 * rows.nbytes


def test_outputs_above_the_size_limit_raise_model_error(monkeypatch):
    x, y = regression_data(rows=3000, columns=1)
    fit = nf.FisherVI(regression).run(0, x, y)
    monkeypatch.setattr(observations, "MOST_VALUES", 10**7)
    with pytest.raises(nf.ModelError, match=r"GB.*'y'.*log_likelihood=False.*3,333"):
        fit.to_inference_data()
    with pytest.raises(nf.ModelError, match="fewer rows"):
        fit.predict(0)
    assert fit.predict(0, x[:10])["y"].shape == (4000, 10)
    assert fit.to_inference_data(log_likelihood=False).observed_data["y"].size == len(y)
