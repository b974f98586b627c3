"""Data as users hold it, and what a second run may reuse."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS
from support import assert_moments, compilations, regression, regression_data, regression_posterior

import numpyro_fisher as nf
from numpyro_fisher.core.compilation import float64
from numpyro_fisher.model.density import read_model
from numpyro_fisher.model.target import Target

X = np.array([1.0, 2.0, 3.0, 5.0])
Y = np.array([2.0, 5.0, 5.0, 11.0])


def line(x, y):
    slope = numpyro.sample("slope", dist.Normal(0.0, 5.0))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(slope * x, 0.5), obs=y)


def slope_draws(model, *args):
    return nf.FisherVI(model).run(0, *args).get_samples()["slope"]


@pytest.mark.parametrize(
    "container",
    [
        np.ndarray.tolist,
        jnp.asarray,
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(int).tolist(),
        lambda x: pd.Series(x, index=list("dcba")),
        lambda x: pd.Series(x).astype("Int64"),
        lambda x: pd.Series(x, dtype=object),
    ],
)
def test_the_container_does_not_matter(container):
    draws = slope_draws(line, container(X), container(Y))
    assert draws.dtype == np.float64
    np.testing.assert_allclose(draws, slope_draws(line, X, Y), rtol=1e-7)


@pytest.mark.parametrize(
    "model",
    [
        lambda frame: line(frame["x"].to_numpy(), frame["y"].values),
        lambda frame: line(frame["x"], frame.y),
        lambda frame: line(frame[:, 0], frame[:, 1]),
    ],
)
def test_a_frame_serves_as_itself_as_columns_or_as_a_matrix(model):
    draws = slope_draws(model, pd.DataFrame({"x": X, "y": Y}))
    np.testing.assert_allclose(draws, slope_draws(line, X, Y), rtol=1e-7)


def test_a_series_keeps_its_own_meaning_where_the_model_relies_on_it():
    draws = slope_draws(lambda x, y: line(jnp.array(np.array(x / x.std())), y), pd.Series(X), Y)
    np.testing.assert_allclose(draws, slope_draws(line, X / X.std(ddof=1), Y), rtol=1e-7)


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_model_may_look_at_its_data(xp):
    def model(x, y):
        if xp.unique(y).size > 1 and int(xp.max(x)) == 5:
            line(x[~xp.isnan(y)], y[~xp.isnan(y)])

    draws = slope_draws(model, xp.array([*X, 0.0]), xp.array([*Y, np.nan]))
    np.testing.assert_allclose(draws, slope_draws(line, X, Y), rtol=1e-7)


def test_new_data_of_the_same_shapes_compiles_nothing():
    with compilations() as first:
        nf.FisherVI(regression).run(0, *regression_data(0, rows=37))
    x, y = regression_data(1, rows=37)
    with compilations() as second:
        fit = nf.FisherVI(regression).run(1, x, y)
    assert (len(first), len(second)) == (1, 0)
    assert_moments(fit.get_samples()["beta"], *regression_posterior(x, y))


@pytest.mark.parametrize("wrap", [float, np.atleast_1d])
def test_a_changed_global_is_never_served_stale(wrap):
    settings = {}

    def model():
        numpyro.sample("slope", dist.Normal(settings["centre"], 1.0))

    for centre in (3.0, 8.0):
        settings["centre"] = wrap(centre)
        assert_moments(slope_draws(model), centre, 1.0)


def test_captured_data_is_kept_as_it_was_when_fitted():
    y = Y
    fit = nf.FisherVI(lambda: line(X, y)).run(0)
    y = -Y
    np.testing.assert_array_equal(fit.to_inference_data().observed_data["y"], Y)


def test_editing_the_data_afterwards_changes_nothing():
    x, y = regression_data()
    fit, before = nf.FisherVI(regression).run(0, x, y), y.copy()
    y[:] = 0
    np.testing.assert_array_equal(fit.to_inference_data().observed_data["y"], before)


@pytest.mark.parametrize("captured", [False, True])
def test_float32_numpyro_runs_on_the_same_arrays_before_and_after(captured):
    x, y = regression_data()
    order = np.arange(len(y))

    def capturing():
        regression(jnp.ones(()) * x[order], y + jnp.zeros(len(y))[order])

    model, args = (capturing, ()) if captured else (regression, (x, y))
    runs = [MCMC(NUTS(model), num_warmup=5, num_samples=5, progress_bar=False) for _ in range(2)]
    runs[0].run(jax.random.key(0), *args)
    fit = nf.FisherVI(model).run(0, *args)
    fit.to_inference_data()
    runs[1].run(jax.random.key(0), *args)
    assert runs[1].get_samples()["beta"].dtype == np.float32
    assert not jax.config.jax_enable_x64
    assert_moments(fit.get_samples()["beta"], *regression_posterior(x, y))


def test_a_corrected_derivative_is_never_served_stale():
    def fit(factor):
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvp(lambda x, dx: (x[0] ** 2, factor * x[0] * dx[0]))

        def model():
            numpyro.factor("pull", -square(numpyro.sample("x", dist.Normal())))

        with float64():
            return Target(*read_model(model, (), {})).evaluate(np.ones((1, 1))).score.item()

    assert [fit(5.0), fit(2.0)] == [-6, -3]
