"""FIC of posteriors, and the comparison of fits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS
from scipy import special, stats
from scored_models import (
    Y10,
    ar_series,
    autoregression,
    estimate,
    gamma,
    line,
    line_data,
    log_normal,
    normal,
    positive,
    real,
    student,
)

import numpyro_fisher as nf


def gaussian_w(y, mean, variance):
    return -(((y - mean) / variance) ** 2) + 2 / variance


def assert_within_error(found, exact):
    assert abs(found.value - exact) <= 4 * found.mcse + 0.02 * found.penalty, (found, exact)
    assert found.mcse <= 0.15 * found.se


def known_noise(y, prior=None, times=1.0):
    mu = numpyro.sample("mu", prior or dist.Normal(0.0, 2.0))
    with numpyro.handlers.scale(scale=times):
        numpyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def refitted_w(y, prior_precision, times=1.0):
    precision = prior_precision + times * len(y) - min(times, 1)
    return gaussian_w(y, (times * y.sum() - min(times, 1) * y) / precision, 1 + 1 / precision)


def test_leave_one_out_equals_refits():
    exact = refitted_w(Y10, 0.25)
    assert_allclose(exact.sum(), 5.3714098751)
    found = nf.fic(nf.FisherVI(known_noise, num_samples=40_000).run(0, Y10), standardize=False)
    assert_within_error(found, 5.3714098751)
    assert_allclose(found.pointwise, exact, atol=0.03)
    assert_allclose(found.value + found.penalty, 7.6984395062, atol=4 * found.mcse + 0.02)


@pytest.mark.parametrize("times", [0.5, 3.0])
def test_an_improper_prior_and_a_scale_are_allowed(times):
    flat = dist.ImproperUniform(dist.constraints.real, (), ())
    fit = nf.FisherVI(lambda y: known_noise(y, flat, times)).run(0, Y10)
    precision = times * 10 - (times if times < 1 else 1)
    mean = (times * Y10.sum() - (times if times < 1 else 1) * Y10) / precision
    exact = times * gaussian_w(Y10, mean, 1 + 1 / precision).sum()
    assert_within_error(nf.fic(fit), exact * Y10.var())


def test_a_users_own_run():
    mcmc = MCMC(NUTS(known_noise), num_warmup=300, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0), Y10.copy())
    with pytest.raises(TypeError, match="from_mcmc"):
        nf.fic(mcmc)
    assert_within_error(nf.fic(nf.Posterior.from_mcmc(mcmc, Y10), standardize=False), 5.3714098751)


@pytest.mark.parametrize("narrowing", [1.0, 0.95])
def test_errors_in_the_draws_of_per_row_latents_are_mended(narrowing):
    def model(y):
        with numpyro.plate("row", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal()), 0.3), obs=y)

    y = np.random.default_rng(0).normal(0, np.sqrt(1.09), 200)
    fit = nf.FisherVI(model).run(0, y)
    z = fit.get_samples()["z"]
    fit = replace(fit, samples={"z": z.mean(0) + narrowing * (z - z.mean(0))})
    found = nf.fic(fit, standardize=False)
    exact = gaussian_w(y, 0, 1.09).sum()
    # Control variates can make the score exact, and then only rounding is left.
    assert found.value == pytest.approx(exact, rel=1e-12, abs=4 * found.mcse)
    assert 4 * found.mcse <= 0.6 * found.se


def test_counts_equal_refits():
    y = np.random.default_rng(0).poisson(3.0, 30)

    def model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 1.0))), obs=y)

    predictive = stats.nbinom(2 + y.sum() - y, 30 / 31)
    exact = -sum(
        np.maximum(y, k) * special.expit(predictive.logpmf(k) - predictive.logpmf(y)) ** 2
        for k in (y - 1, y + 1)
    )
    assert_within_error(nf.fic(nf.FisherVI(model).run(0, y)), exact.sum())


def test_a_summed_out_latent_scores_as_its_mixture():
    rng = np.random.default_rng(0)
    y = rng.normal(size=100) + 2 * (rng.random(100) < 0.5)

    def model(y, explicit):
        means, choice = jnp.stack([0.0, positive("gap")]), dist.Categorical(jnp.ones(2) / 2)
        with numpyro.plate("row", len(y)):
            if explicit:
                numpyro.sample("y", dist.Normal(means[numpyro.sample("z", choice)]), obs=y)
            else:
                numpyro.sample("y", dist.MixtureSameFamily(choice, dist.Normal(means)), obs=y)

    table = nf.compare({flag: nf.FisherVI(model).run(0, y, flag) for flag in (True, False)})
    assert table.fic_diff.max() <= 4 * np.linalg.norm(table.mcse) + 0.1


def test_every_candidate_gets_the_correction_that_the_largest_needs():
    fits = {order: estimate(autoregression, ar_series(84), order, 4) for order in (1, 4)}
    assert [nf.fic(fit).correction for fit in fits.values()] == ["trace", "linear_loo"]
    table = nf.compare(fits)
    assert table.attrs["correction"] == "linear_loo"
    assert table.penalty[1] > nf.fic(fits[1]).penalty


def test_differences_allow_for_dependent_rows():
    def fixed_scale(y):
        numpyro.sample("y", dist.Normal(real("mu"), 5.0), obs=y)

    series = ar_series(2000, [0.9])
    errors = [
        nf.compare({"free": estimate(normal, y), "fixed": estimate(fixed_scale, y)}).dse.iloc[1]
        for y in (series, np.random.default_rng(0).permutation(series))
    ]
    # Squares of an AR(1) have a long-run variance of (1 + a^2) / (1 - a^2) times their own.
    assert_allclose(errors[0] / errors[1], np.sqrt(1.81 / 0.19), rtol=0.3)


@pytest.mark.parametrize("method", [nf.ScoreMatching, nf.FisherVI])
def test_families_are_ranked_on_one_scale_in_any_units(method):
    y = np.random.default_rng(0).normal(5, 1, 600)
    tables = [
        nf.compare({m.__name__: method(m).run(0, unit * y) for m in (gamma, normal, log_normal)})
        for unit in (1.0, 0.5)
    ]
    assert list(tables[0].index) == ["normal", "gamma", "log_normal"]
    assert_allclose(tables[0].fic, tables[1].fic, atol=0.5 if method is nf.FisherVI else 1e-5)
    assert "common scale" in tables[0].note["normal"]


def test_elpd_stands_beside_fic():
    import arviz as az

    x, y = line_data()
    fits = {"line": nf.FisherVI(line).run(0, x, y), "flat": nf.FisherVI(normal).run(0, y)}
    table, loo = nf.compare(fits), az.loo(fits["line"].to_inference_data())
    assert_allclose(table.elpd["line"], loo.elpd)
    assert list(table.index) == ["line", "flat"]


@pytest.mark.parametrize("method", [nf.ScoreMatching, nf.FisherVI])
def test_saved_fits_compare_without_their_models(method, tmp_path):
    x, y = line_data()
    fits = {"line": method(line).run(0, x, y), "flat": method(normal).run(0, y)}
    for name, fit in fits.items():
        fit.save(tmp_path / name)
    assert nf.compare({name: nf.load(tmp_path / name) for name in fits}).equals(nf.compare(fits))
    assert fits["line"].to_inference_data(scores=True).scores.sizes["scored_row"] == 200
    fits["line"].save(tmp_path / "bare", scores=False)
    with pytest.raises(nf.ModelError, match="saved without scores"):
        nf.fic(nf.load(tmp_path / "bare"))


def test_a_collapsed_fit_ranks_last():
    y = np.append(Y10, [0.2] * 8)
    with pytest.warns(nf.FitWarning):
        spike = estimate(student, y)
    table = nf.compare({"spike": spike, "normal": estimate(normal, y)})
    assert list(table.index) == ["normal", "spike"]
    assert list(table.trusted) == [True, False]


def test_scores_of_different_things_are_not_compared():
    y = np.random.default_rng(0).poisson(20, 60)

    def poisson(y):
        numpyro.sample("y", dist.Poisson(positive("rate")), obs=y)

    def refused(other, message):
        with pytest.raises(nf.ModelError, match=message):
            nf.compare({"normal": estimate(normal, y), "other": other})

    refused(estimate(normal, y[1:]), "other data or other rows: 59 values of 'y'")
    refused(estimate(normal, y[::-1]), "other data")
    refused(estimate(normal, np.log(y)), "other data")
    refused(estimate(poisson, y), "Discrete and continuous")
    refused(estimate(normal, y, standardize=False), "standardize")
    refused(posterior := nf.FisherVI(normal).run(0, y), "allow_mixed")
    assert len(nf.compare({"a": estimate(normal, y), "b": posterior}, allow_mixed=True)) == 2


def test_the_past_and_all_the_others_are_different_conditions():
    y = ar_series(30, [0.5])

    def state_space(y):
        def step(last, value):
            state = numpyro.sample("state", dist.Normal(0.5 * last, 1.0))
            numpyro.sample("y", dist.Normal(state, 1.0), obs=value)
            return state, None

        scan(step, 0.0, y[1:])

    fits = {
        "smoothed": nf.FisherVI(state_space).run(0, y),
        "filtered": nf.FisherVI(autoregression).run(0, y, 1, 1),
    }
    with pytest.raises(nf.ModelError, match=r"'filtered'.*given its past.*'smoothed'"):
        nf.compare(fits)
    gaps = np.eye(29) - 0.5 * np.eye(29, k=-1)
    precision = np.linalg.inv(np.linalg.inv(gaps.T @ gaps) + np.eye(29))
    exact = -((precision @ y[1:]) ** 2) + 2 * np.diag(precision)
    assert_within_error(nf.fic(fits["smoothed"], standardize=False), exact.sum())


def test_a_posterior_with_a_kinked_likelihood_is_refused_and_still_saves(tmp_path):
    def model(y):
        numpyro.sample("y", dist.Laplace(real("mu"), 1.0), obs=y)

    fit = nf.FisherVI(model).run(0, Y10)
    with pytest.raises(nf.ModelError, match="'y' has a kink"):
        nf.fic(fit)
    fit.save(tmp_path / "fit.nc")
    assert nf.load(tmp_path / "fit.nc").verdict == fit.verdict
