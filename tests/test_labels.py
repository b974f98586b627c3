"""Data as pandas holds it: labels, categories, gaps, and numbers of the wrong type."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy import stats
from support import (
    assert_follows,
    assert_moments,
    regression,
    regression_data,
    regression_posterior,
)

import numpyro_fisher as nf

X, Y = regression_data()
CODES, MEANS = np.arange(30) % 3, np.array([0.0, 10.0, 20.0])


def groups(codes, y=None, counted=True):
    means = sample("means", dist.Normal(0.0, 100.0).expand([3]))
    sample("y", dist.Normal(means[codes], 0.1).mask(counted), obs=y)


def test_predictions_follow_the_names_of_columns():
    frame = pd.DataFrame(X, columns=list("abc"))
    fit = nf.FisherVI(regression).run(0, frame, Y)
    np.testing.assert_array_equal(
        fit.predict(1, frame[list("cab")])["y"], fit.predict(1, frame)["y"]
    )
    with pytest.warns(nf.FitWarning, match="Predictions of 'y' are NaN"):
        fit.predict(1, frame.mask(frame > 1))


def test_predictions_follow_the_names_of_categories():
    def model(table, y=None):
        groups(table["kind"].cat.codes.to_numpy(), y)

    def table(names):
        return pd.DataFrame({"kind": pd.Categorical(names)})

    fit = nf.FisherVI(model).run(0, table(np.array(list("abc"))[CODES]), MEANS[CODES])
    assert fit.predict(1, table(["c", "b"]))["y"].mean(0) == pytest.approx([20, 10], abs=0.02)
    with pytest.raises(nf.ModelError, match="new group"):
        fit.predict(1, table(["d"]))
    with pytest.raises(nf.ModelError, match="holds -1"):
        fit.predict(1, table(["a", None]))


def test_a_missing_category_is_refused_unless_it_is_masked():
    codes = np.append(CODES[:-1], -1)
    with pytest.raises(nf.ModelError, match="'codes' holds -1"):
        nf.FisherVI(groups).run(0, codes, MEANS[CODES])
    for model in (lambda c, y: groups(c, y, c >= 0), lambda c, y: groups(c, y, codes >= 0)):
        draws = nf.FisherVI(model).run(0, codes, MEANS[CODES]).get_samples()["means"]
        assert_moments(draws, MEANS, 0.1 / np.sqrt([10, 10, 9]))


def test_rows_in_different_orders_are_refused():
    with pytest.raises(nf.ModelError, match="'x' and 'y' have the same row labels"):
        nf.FisherVI(regression).run(0, pd.DataFrame(X), pd.Series(Y).sort_values())


def test_a_mask_made_by_numpy_hides_gaps_in_the_predictors():
    def rows_masked(x, y):
        beta = sample("beta", dist.Normal(0.0, 5.0).expand([3]))
        sample("y", dist.Normal(x @ beta, 0.5).mask(~np.isnan(y)), obs=y)

    x, y = np.vstack([X, np.full(3, np.nan)]), np.append(Y, np.nan)
    draws = nf.FisherVI(rows_masked).run(0, x, y).get_samples()["beta"]
    assert_moments(draws, *regression_posterior(X, Y))


def test_categories_may_be_floats():
    def model(y):
        sample("y", dist.Categorical(sample("shares", dist.Dirichlet(np.ones(3)))), obs=y)

    fit = nf.FisherVI(model).run(0, pd.Series(CODES * 1.0))
    assert_follows(fit.get_samples()["shares"][:, 0], stats.beta(11, 22))
    with pytest.raises(nf.ModelError, match="outside the support"):
        nf.FisherVI(model).run(0, CODES / 2)
    with pytest.raises(nf.ModelError, match=r"astype\(int\)"):
        nf.FisherVI(groups).run(0, CODES * 1.0, MEANS[CODES])


def test_a_scan_may_start_from_a_32_bit_carry():
    def model(y):
        rate = sample("rate", dist.Uniform())

        def step(last, now):
            state = sample("state", dist.Bernoulli(rate))
            sample("y", dist.Normal(10.0 * state), obs=now)
            return state, None

        scan(step, jnp.zeros((), jnp.int32), y)

    fit = nf.FisherVI(model).run(0, 10.0 * (CODES == 0))
    assert_follows(fit.get_samples()["rate"], stats.beta(11, 21))


def test_an_open_site_is_predicted_from_a_modelled_predictor_as_given():
    def model(x, y=None):
        x = sample("x", dist.Normal(sample("centre", dist.Normal())), obs=x)
        mean = numpyro.deterministic("mean", sample("slope", dist.Normal(0.0, 10.0)) * x)
        sample("y", dist.Normal(mean, 0.01), obs=y)

    predicted = nf.FisherVI(model).run(0, Y, 2 * Y).predict(1, -Y)
    for name in ("mean", "y"):
        np.testing.assert_allclose(predicted[name].mean(0), -2 * Y, atol=0.01)
