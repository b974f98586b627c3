"""Ways of writing a model that must get one estimate, and the objectives beside the exact one."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scored_models import (
    ar_series,
    autoregression,
    estimate,
    gamma,
    line,
    line_data,
    normal,
    positive,
    quartic,
    real,
)
from support import compilations

import numpyro_fisher as nf


def assert_same(fit, other, **options):
    for name, value in other.params.items():
        assert_allclose(fit.params[name], value, rtol=1e-6)
        assert_allclose(fit.standard_errors[name], other.standard_errors[name], rtol=1e-5)
    assert_allclose(nf.fic(fit, **options).value, nf.fic(other, **options).value, rtol=1e-6)


def assert_near(fit, **truth):
    for name, value in truth.items():
        assert np.all(np.abs(fit.params[name] - value) < 4 * fit.standard_errors[name]), fit


def scanned(site):
    def model(x):
        a, sigma = real("a", 1), positive("sigma")
        scan(
            lambda last, y: (numpyro.sample("y", site(a[0] * last, sigma), obs=y), None),
            x[0],
            x[1:],
        )

    return model


def conditioned(x):
    a, sigma = real("a", 1), positive("sigma")

    def step(last, _):
        return numpyro.sample("y", dist.Normal(a[0] * last, sigma)), None

    with handlers.condition(data={"y": x[1:]}):
        scan(step, x[0], None, length=len(x) - 1)


def looped(x):
    a, sigma = real("a", 1), positive("sigma")
    for t in range(1, len(x)):
        numpyro.sample(f"y{t}", dist.Normal(a[0] * x[t - 1], sigma), obs=x[t])


def gaussian(v, mean, sigma):
    return -(((v - mean) / sigma) ** 2) / 2


@pytest.mark.parametrize(
    "model",
    [
        scanned(dist.Normal),
        scanned(lambda m, s: nf.Unnormalized(gaussian, m, s)),
        scanned(lambda m, s: nf.Unnormalized(lambda v: gaussian(v, m, s))),
        conditioned,
        looped,
    ],
)
def test_lags_are_held_fixed_however_they_are_written(model):
    x = ar_series(14, [0.6])
    assert_same(estimate(model, x), estimate(autoregression, x, 1, 1), correction="trace")


@pytest.mark.parametrize(
    "site",
    [
        lambda x, a, b, s: nf.Unnormalized(gaussian, a + b * x, s),
        lambda x, a, b, s: nf.Unnormalized(lambda v, u: gaussian(v, a + b * u, s), x),
        lambda x, a, b, s: nf.Unnormalized(
            lambda v, row, c: gaussian(v, jnp.sum(row * c), s),
            jnp.stack([1 + 0 * x, x], 1),
            jnp.stack([a, b]),
        ),
        lambda x, a, b, s: nf.Unnormalized(
            lambda v, u, p: gaussian(v, p["a"] + p["b"] * u, s), x, {"a": a, "b": b}
        ),
    ],
)
def test_unnormalized_takes_predictors_in_any_form(site):
    def model(x, y):
        fn = site(x, real("a"), real("b"), positive("sigma"))
        with numpyro.plate("row", len(x)):
            numpyro.sample("y", fn, obs=y)

    x, y = line_data()
    assert_same(estimate(model, 1000 * x, y + 1e4), estimate(line, 1000 * x, y + 1e4))


def one_event(data):
    mean, slope, s, t = real("m"), real("b"), positive("s"), positive("t")
    factor = jnp.array([[s, 0], [slope * s, t]])
    fn = dist.MultivariateNormal(jnp.stack([mean, slope * mean]), scale_tril=factor)
    numpyro.sample("xy", fn, obs=data)


def chained(source):
    def model(data):
        mean, slope, s, t = real("m"), real("b"), positive("s"), positive("t")
        x = numpyro.sample("x", dist.Normal(mean, s), obs=data[:, 0])
        numpyro.sample("y", dist.Normal(slope * source(x, data), t), obs=data[:, 1])

    return model


@pytest.mark.parametrize("form", ["returned", "argument", "closure", "integers"])
def test_one_density_gets_one_score(form):
    data = np.round(10 * np.column_stack(line_data()))
    sources = {"returned": lambda x, _: x, "closure": lambda *_: data[:, 0].copy()}
    model = chained(sources.get(form, lambda _, data: data[:, 0]))
    fits = {
        "chain": estimate(model, data.astype(int) if form == "integers" else data),
        "event": estimate(one_event, data),
    }
    assert_same(*fits.values())
    assert_allclose(nf.compare(fits).fic_diff, 0, atol=1e-5)


def test_a_row_moves_together_while_its_lags_stay_fixed():
    data = np.column_stack([ar_series(100, [0.5]), ar_series(100, [0.3], seed=1)])

    def chain(data):
        a, b, s = real("a"), real("b"), positive("s")
        x, y = data.T
        numpyro.sample("x", dist.Normal(a * y[:-1], s), obs=x[1:])
        numpyro.sample("y", dist.Normal(b * x[1:] + a * x[:-1], s), obs=y[1:])

    def event(data):
        a, b, s = real("a"), real("b"), positive("s")
        x, y = data[:-1].T
        means = jnp.stack([a * y, b * a * y + a * x], 1)
        fn = dist.MultivariateNormal(means, scale_tril=s * jnp.array([[1, 0], [b, 1]]))
        numpyro.sample("xy", fn, obs=data[1:])

    assert_same(estimate(chain, data), estimate(event, data))


def test_a_precomputed_feature_of_a_modelled_column_leaves_the_estimate_consistent():
    rng = np.random.default_rng(0)
    x = 1 + rng.normal(size=5000)

    def model(x, squares, y):
        numpyro.sample("x", dist.Normal(real("m"), 1.0), obs=x)
        numpyro.sample("y", dist.Normal(real("b") * x + real("c") * squares, 1.0), obs=y)

    assert_near(estimate(model, x, x**2, x + 0.5 * x**2 + rng.normal(size=5000)), m=1, b=1, c=0.5)


def test_masked_rows_are_dropped_whatever_they_hold():
    x, y = line_data()
    kept = np.arange(200) % 7 > 0

    def masked(x, y, kept):
        mean, sigma = real("a") + real("b") * x, positive("sigma")
        numpyro.sample("y", dist.Normal(mean, sigma).mask(kept), obs=y)

    gappy_x, gappy_y = (np.where(kept, v, np.nan) for v in (x, y))
    fits = {
        "subset": estimate(line, x[kept], y[kept]),
        "masked": estimate(masked, gappy_x, gappy_y, kept),
    }
    assert_same(*fits.values())
    assert_allclose(nf.compare(fits).dse, 0, atol=1e-5)


def test_scale_counts_a_row_that_many_times():
    x, y = line_data(40)
    times = 1 + np.arange(40) % 3

    def model(x, y, times):
        mean, sigma = real("a") + real("b") * x, positive("sigma")
        with handlers.scale(scale=times):
            numpyro.sample("y", dist.Normal(mean, sigma), obs=y)

    order = np.random.default_rng(0).permutation(times.sum())
    repeated = (np.repeat(v, times)[order] for v in (x, y))
    assert_same(estimate(model, x, y, times), estimate(line, *repeated))


def test_units_of_a_column_change_neither_estimate_nor_score():
    rng = np.random.default_rng(0)
    data = rng.standard_t(6, (300, 2))

    def model(data, units):
        fn = dist.StudentT(6.0, real("mu") * units, positive("sigma") * units)
        numpyro.sample("y", fn, obs=data * units)

    assert_same(estimate(model, data, np.array([1e4, 1e-3])), estimate(model, data, np.ones(2)))


def test_data_as_users_hold_it():
    x, y = (np.round(100 * v) for v in line_data())
    clean = estimate(line, x, y)
    for form in (pd.Series, list, np.int32, np.float32):
        assert_same(estimate(line, form(x), form(y)), clean)


def test_parameters_are_the_param_sites_or_those_named():
    x, y = line_data()

    def model(x, y):
        weights = numpyro.param("weights", {"a": 0.0, "b": jnp.zeros(1)})
        sigma = numpyro.param("sigma", 2.0, constraint=dist.constraints.positive)
        numpyro.sample("y", dist.Normal(weights["a"] + weights["b"] * x, sigma), obs=y)

    plain, fit = estimate(line, x, y), estimate(model, x, y)
    assert_allclose(fit.params["weights"]["b"], [plain.params["b"]], rtol=1e-8)
    assert_allclose(fit.standard_errors["sigma"], plain.standard_errors["sigma"], rtol=1e-6)
    held = estimate(model, x, y, parameters=["weights"])
    assert list(held.params) == ["weights"]
    assert_allclose(held.predict(0, np.zeros(1), None)["y"].std(), 2, rtol=0.06)
    with pytest.raises(nf.ModelError, match="'sigm'"):
        estimate(model, x, y, parameters=["sigm"])


def test_dependent_rows_widen_the_errors():
    series = ar_series(4000, [0.8])
    # The mean of an AR(1) has a variance of 1 / (n (1 - a)^2); its estimate is good to 10%.
    assert_allclose(estimate(normal, series).standard_errors["mu"], 5 / np.sqrt(4000), rtol=0.3)
    shuffled = estimate(normal, np.random.default_rng(0).permutation(series)).standard_errors["mu"]
    assert_allclose(estimate(normal, np.sort(series)).standard_errors["mu"], shuffled, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "sliced"},
        {"objective": "denoising"},
        {"objective": "sliced", "optimizer": optax.adam(0.03), "batch_size": 64},
    ],
)
def test_cheaper_objectives_agree_within_their_errors(options):
    x, y = line_data(1000)
    fit = estimate(one_event, np.column_stack([x, 2 * x + 0.1 * (y - 1 - 2 * x)]), **options)
    assert_near(fit, m=0, b=2, s=1, t=0.05)


def test_denoising_adds_the_variance_of_its_noise():
    y = np.random.default_rng(0).normal(0, 3, 20_000)
    fit = estimate(normal, y, objective="denoising", noise_scale=0.5)
    assert_near(fit, sigma=3 * np.sqrt(1.25))


def test_new_data_of_the_same_shape_compiles_nothing():
    rng = np.random.default_rng(0)
    for model, draw in ((gamma, rng.exponential), (quartic, lambda size: rng.uniform(-1, 1, size))):
        nf.fic(estimate(model, draw(size=300)))
        with compilations() as seen:
            nf.fic(estimate(model, draw(size=300)))
        assert not seen


def test_an_estimate_prints_predicts_and_converts(tmp_path):
    import arviz as az

    x, y = line_data()
    fit = estimate(line, x, y)
    assert "Parameters: 'a', 'b', 'sigma'" in repr(fit)
    assert "<table" in fit._repr_html_()
    data = fit.to_inference_data(posterior_predictive=True)
    assert "sampling distribution" in data.posterior.attrs["draws"]
    assert_allclose(az.summary(data, round_to=6)["sd"].astype(float), fit.summary().se, rtol=0.06)
    assert data.log_likelihood["y"].dims == ("chain", "draw", "row")
    new = fit.predict(0, np.array([10.0]))["y"]
    assert_allclose(new.mean(), fit.params["a"] + 10 * fit.params["b"], atol=0.05)

    fit.save(tmp_path / "fit.nc")
    for copy in (nf.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
        assert_same(copy, fit)
        assert repr(copy) == repr(fit)
        assert_allclose(copy.get_samples()["b"], fit.get_samples()["b"])
        assert_allclose(copy.covariance, fit.covariance)


def test_an_unnormalised_site_has_no_log_likelihood():
    data = estimate(quartic, np.random.default_rng(0).uniform(-1, 1, 100)).to_inference_data()
    assert not hasattr(data, "log_likelihood")


CURVES = {
    "peak": (lambda x, h, m, w, xp: h * xp.exp(-(((x - m) / w) ** 2)), (0, 100), (5, 70, 1.5)),
    "sine": (lambda x, h, m, w, xp: h * xp.sin(w * x + m), (0, 20), (2, 0.5, 3.7)),
    "growth": (lambda x, h, m, w, xp: h / (1 + xp.exp((m - x) / w)), (1900, 2020), (80, 1970, 9)),
}


@pytest.mark.parametrize("name", CURVES)
def test_a_curve_with_poor_local_maxima_is_fitted_from_raw_units(name):
    curve, span, truth = CURVES[name]
    rng = np.random.default_rng(0)
    x = rng.uniform(*span, 300)
    mean = curve(x, *truth, np)

    def model(x, y):
        fitted = curve(x, positive("height"), real("place"), positive("width"), jnp)
        numpyro.sample("y", dist.Normal(fitted, positive("sigma")), obs=y)

    fit = estimate(model, x, mean + 0.5 * rng.normal(size=300))
    assert abs(fit.params["sigma"] - 0.5) < 0.08
