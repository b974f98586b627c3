"""What GradientEM takes, returns and refuses, and param sites in FisherVI."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hidden_models import (
    NAN,
    components,
    correlated,
    em,
    gaussian,
    grouped_data,
    intercepts,
    student_t,
    with_gaps,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats
from scored_models import line, line_data, positive, real

import numpyro_fisher as nf

X = with_gaps(correlated(200, 2), 0.3)  # data of this shape reuses the same executables


@pytest.fixture(scope="module")
def fit():
    return em(gaussian, X)


@pytest.mark.parametrize(
    "held",
    [
        np.ma.masked_array(np.nan_to_num(X), np.isnan(X)),
        pd.DataFrame(X).astype("Float64"),
        X.astype(np.float32),
    ],
    ids=["masked array", "pandas NA", "float32"],
)
def test_gaps_may_be_held_in_any_way(fit, held):
    np.testing.assert_allclose(em(gaussian, held).summary(), fit.summary(), atol=1e-5)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.floats(-4, 4), st.floats(-1e3, 1e3))
def test_row_order_and_units_change_nothing(fit, seed, power, shift):
    moved = em(gaussian, (np.random.default_rng(seed).permutation(X) + shift) * 10**power)
    np.testing.assert_allclose(moved.params["cov"], fit.params["cov"] * 100**power, 1e-4)
    assert nf.fic(moved).value == pytest.approx(nf.fic(fit).value, 1e-4)


def test_imputations_keep_the_data_and_obey_rubins_rules():
    x = with_gaps(correlated(len(X), 2), [0, 0.7])
    fit = em(gaussian, x, num_samples=1000)
    completed = fit.get_samples()["x"]
    assert (completed[:, ~np.isnan(x)] == x[~np.isnan(x)]).all()
    second = completed[..., 1]
    total = second.var(1).mean() / len(x) + second.mean(1).var()
    assert total**0.5 == pytest.approx(fit.standard_errors["mean"][1], 0.1)


def test_the_missing_information_of_a_mean_is_the_share_of_gaps():
    def model(x):
        numpyro.sample("x", dist.MultivariateNormal(real("m", 2), jnp.eye(2)), obs=x)

    np.testing.assert_allclose(
        em(model, X).missing_information, np.sort(np.isnan(X).mean(0))[::-1], 1e-6
    )


def test_a_result_converts_predicts_and_reloads(tmp_path):
    group, x, y = grouped_data(60)
    fit = em(intercepts, group, x, with_gaps(y, 0.2))
    assert "Latent variables: 'effect'" in repr(fit)
    data = fit.to_inference_data(posterior_predictive=True)
    assert data.posterior["effect"].shape == (1, 200, 60)
    assert data.posterior["y"].dims[2:] == ("row",)
    assert np.isfinite(data.posterior["y"]).all()
    assert np.corrcoef(fit.predict(0, group, x, y)["y"].mean(0), y)[0, 1] > 0.9
    fit.save(tmp_path / "fit.nc")
    loaded = nf.load(tmp_path / "fit.nc")
    assert repr(loaded) == repr(fit)
    assert loaded.history.equals(fit.history)
    assert fit.history.remaining.iloc[-1] < 1e-4
    assert nf.fic(loaded).value == nf.fic(fit).value


T_ROWS = with_gaps(correlated(300, 2, df=5), 0.3)


@pytest.fixture(scope="module")
def student_t_fit():
    return em(student_t, T_ROWS, num_samples=5)


def test_student_t_location_is_within_four_standard_errors(student_t_fit):
    mean, errors = student_t_fit.params["mean"], student_t_fit.standard_errors["mean"]
    assert (np.abs(mean) < 4 * errors).all()


def test_draws_do_not_depend_on_what_was_read_first(student_t_fit):
    first, second = student_t_fit, em(student_t, T_ROWS, num_samples=5)
    assert nf.fic(second).mcse > 0
    np.testing.assert_array_equal(first.get_samples()["x"], second.get_samples()["x"])


def test_classes_are_drawn():
    truth = np.arange(300) % 3 == 0
    fit = em(components, np.random.default_rng(0).normal(size=300) + 10 * truth)
    assert ((fit.get_samples()["z"] == fit.params["means"].argmax()) == truth).all()


def test_fic_holds_fixed_a_column_that_drives_the_gaps():
    x = correlated(len(X), 2)
    x[np.random.default_rng(1).random(len(x)) < special.expit(2 * x[:, 0]), 1] = NAN
    fit = em(gaussian, x, standardize=False)
    mean, precision = fit.params["mean"], np.linalg.inv(fit.params["cov"])
    score = nf.fic(fit)
    expected = np.nansum(2 * precision[1, 1] - ((x - mean) @ precision[1]) ** 2)
    assert score.value + score.penalty == pytest.approx(expected)


def tilted(y):
    wall = positive("wall")
    with numpyro.plate("row", len(y)):
        z = numpyro.sample("z", dist.Normal())
        numpyro.sample("y", nf.Unnormalized(lambda v, z: 0.5 * z * v - wall * v**4, z), obs=y)


def two_noises(y):
    inner, outer = positive("inner"), positive("outer")
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(0, inner)), outer), obs=y)


Y = line_data()[1]
APART = np.where((np.arange(200) % 2)[:, None] == [0, 1], NAN, correlated(200, 2))
REFUSED = {
    "never observed": (gaussian, [X * [1, NAN]], "'x' is never observed in column 1"),
    "never together": (gaussian, [APART], "identify 'cov'.*never seen together"),
    "predictor": (line, [X[:, 0], Y], "'x' has nan.*observed sites"),
    "predictor and response": (line, [*X.T], "predictor that is missing.*'x'"),
    "unidentified": (two_noises, [Y], "identify 'inner', 'outer'"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    model, args, message = REFUSED[case]
    with pytest.raises(nf.ModelError, match=message):
        em(model, *args)


GROUP, PREDICTOR, _ = grouped_data(100)
UNTRUSTED = {
    "cut short": (student_t, [with_gaps(correlated(300, 2, df=5), 0.5)], 1, "not converged"),
    "no variance": (
        intercepts,
        [GROUP, PREDICTOR, np.random.default_rng(3).normal(size=500)],
        100,
        "'tau' runs",
    ),
    "unknown constant": (tilted, [Y / 4], 100, "constant of 'y' changes with 'z'"),
}


@pytest.mark.parametrize("case", UNTRUSTED)
def test_untrusted_results_keep_their_last_iterate(case):
    model, args, iterations, message = UNTRUSTED[case]
    with pytest.warns(nf.FitWarning, match=message) as caught:
        fit = em(model, *args, max_iterations=iterations)
    assert len(caught) == 1
    assert np.isfinite(fit.summary().estimate).all()


def counts(y=None):
    shape = numpyro.param("shape", 1.0, constraint=dist.constraints.positive)
    rate = numpyro.param("rate", 1.0, constraint=dist.constraints.positive)
    with numpyro.plate("row", 60):
        numpyro.sample("y", dist.Poisson(numpyro.sample("mean", dist.Gamma(shape, rate))), obs=y)


def test_fisher_vi_fits_params_by_marginal_likelihood():
    y = np.random.default_rng(0).negative_binomial(6, 0.3, 60)
    best = optimize.minimize(
        lambda p: -stats.nbinom(p[0], p[1] / (1 + p[1])).logpmf(y).sum(), [6, 0.4]
    )
    found = nf.FisherVI(counts).run(0, y).params
    errors = np.sqrt(np.diag(best.hess_inv))
    assert (np.abs([found["shape"], found["rate"]] - best.x) < 0.5 * errors).all()


def test_later_quantities_use_the_fitted_params(tmp_path):
    def model(x, y=None):
        sigma = numpyro.param("sigma", 30.0, constraint=dist.constraints.positive)
        numpyro.sample("y", dist.Normal(real("b") * x, sigma), obs=y)

    x, y = line_data()
    fit = nf.FisherVI(model).run(0, x, y)
    sigma, slopes = fit.params["sigma"], fit.get_samples()["b"]

    def loss(s):
        return -stats.multivariate_normal(cov=100 * np.outer(x, x) + s**2 * np.eye(200)).logpdf(y)

    assert sigma == pytest.approx(optimize.minimize_scalar(loss, bounds=(0.1, 5)).x, 1e-4)
    pointwise = fit.to_inference_data().log_likelihood["y"][0, 0]
    np.testing.assert_allclose(pointwise, stats.norm(slopes[0] * x, sigma).logpdf(y))
    predictive = numpyro.infer.Predictive(model, guide=fit.guide, params=fit.params, num_samples=50)
    for predicted in (fit.predict(0, 0 * x), predictive(jax.random.key(0), 0 * x)):
        assert predicted["y"].std() == pytest.approx(sigma, 0.03)
    fit.save(tmp_path / "fit.nc")
    assert nf.load(tmp_path / "fit.nc").params["sigma"] == sigma


def test_fisher_vi_does_not_trust_unidentified_params():
    def model(y):
        mean = numpyro.param("a", 0.0) + numpyro.param("b", 1.0)
        numpyro.sample("y", dist.Normal(mean, positive("s")), obs=y)

    with pytest.warns(nf.FitWarning, match="does not identify all of 'a', 'b'"):
        nf.FisherVI(model).run(0, Y)


def test_a_model_that_looks_for_the_gaps_still_finds_them():
    def model(x, y, xp):
        filled = numpyro.sample("x", dist.Normal(real("m"), positive("s")), obs=x)
        mean = real("a") + real("b") * (filled - xp.nanmean(x)) + real("c") * xp.isnan(x)
        numpyro.sample("y", dist.Normal(mean, positive("sigma")), obs=y)

    x, y = line_data()
    x[y > 2] = NAN
    np.testing.assert_allclose(*(em(model, x, y, xp).summary() for xp in (np, jnp)), atol=1e-4)


def test_categories_with_gaps_can_index():
    def model(kind, y):
        kind = numpyro.sample(
            "kind", dist.Categorical(numpyro.sample("p", dist.Dirichlet(jnp.ones(3)))), obs=kind
        )
        numpyro.sample("y", dist.Normal(real("means", 3)[kind], positive("s")), obs=y)

    rng = np.random.default_rng(0)
    kind = rng.integers(3, size=300)
    held = pd.Series(with_gaps(kind, 0.3)).astype("Int64")
    fit = em(model, held, 10 * kind + rng.normal(size=300))
    assert (fit.get_samples()["kind"] == kind).all()
    assert np.isnan(fit.to_inference_data().observed_data["kind"]).sum() == held.isna().sum()


def test_a_latent_may_switch_a_rate_off():
    def model(y):
        share, rate = numpyro.sample("share", dist.Uniform()), positive("rate")
        with numpyro.plate("row", len(y)):
            numpyro.sample(
                "y", dist.Poisson(numpyro.sample("z", dist.Bernoulli(share)) * rate), obs=y
            )

    rng = np.random.default_rng(0)
    table = em(model, rng.poisson(4, 800) * (rng.random(800) < 0.6)).summary()
    assert (np.abs(table.estimate - [0.6, 4]) < 3 * table.se).all()
