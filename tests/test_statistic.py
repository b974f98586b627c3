"""Learned statistics, against exact information and exact posteriors."""

import pickle
from pathlib import Path

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from support import assert_follows, assert_moments

import numpyro_fisher as nf

ROWS = np.random.default_rng(0).normal(0.7, 1, 10)


def location(y, noise=dist.Normal, prior_sd=1.0):
    theta = numpyro.sample("theta", dist.Normal(0.0, prior_sd))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", noise(theta, 1.0), obs=y)


@pytest.fixture(scope="module")
def gaussian():
    return nf.InformativeStatistic(location, "theta").run(0, np.zeros(10))


def test_a_gaussian_location_gives_the_mean_and_all_its_information(gaussian):
    rng = np.random.default_rng(1)
    batch = rng.normal(rng.normal(size=(2000, 1)), 1, (2000, 10))
    assert stats.spearmanr(gaussian(y=batch)[:, 0], batch.mean(1)).statistic > 0.99
    assert gaussian.information == pytest.approx(np.log(11) / 2, abs=0.03)
    # The gain on one data set is a difference of two chi-squares, with variance 10 / 11.
    assert gaussian.se == gaussian.information.se == pytest.approx((10 / 11 / 2**15) ** 0.5, 0.05)
    assert gaussian.calibration.loc["theta", "90%"] == pytest.approx(0.9, abs=0.015)
    assert "10 exchangeable rows" in repr(gaussian)


def test_its_posterior_is_the_exact_one_and_goes_to_arviz(gaussian, tmp_path):
    fit = gaussian.posterior(0, y=ROWS)
    assert_follows(fit.get_samples()["theta"], stats.norm(ROWS.sum() / 11, 11**-0.5))
    idata = fit.to_inference_data()
    assert len(az.summary(idata)) == 1
    np.testing.assert_array_equal(idata.observed_data["y"], ROWS)
    fit.save(tmp_path / "fit.nc")
    assert nf.load(tmp_path / "fit.nc").verdict.checks["miscalibration"] < 0.04
    draws = gaussian.sample(0, np.stack([ROWS, -ROWS]))["theta"]
    assert_moments(draws, ROWS.sum() / 11 * np.array([1, -1]), 11**-0.5)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.permutations(range(10)), st.sampled_from([list, tuple, pd.Series, np.array]))
def test_order_and_container_do_not_matter(gaussian, order, container):
    assert gaussian(container(ROWS[order])) == pytest.approx(gaussian(y=ROWS), abs=1e-9)


@pytest.mark.parametrize("far", [ROWS + 20, 30 * ROWS, np.append(ROWS[1:], 1e300), np.ones(10)])
def test_data_unlike_every_simulation_is_flagged(gaussian, far):
    with pytest.warns(nf.FitWarning, match="Data set 1 .* far outside"):
        gaussian(y=np.stack([ROWS, far]))
    with pytest.warns(nf.FitWarning, match="far outside"):
        assert not gaussian.posterior(0, far).verdict.trusted


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": ROWS[:9]}, r"shape \(9,\).*shape \(10,\)"),
        ({"y": ROWS[:, None]}, r"shape \(10, 1\)"),
        ({"x": ROWS, "y": ROWS}, "only for the predictors"),
        ({"x": ROWS}, "takes the data of 'y'"),
        ({"y": np.append(ROWS[1:], np.nan)}, "holds nan"),
        ({"y": ["a"] * 10}, "not an array of numbers"),
    ],
)
def test_bad_data_is_refused(gaussian, data, message):
    with pytest.raises(nf.ModelError, match=message):
        gaussian(**data)
    if len(data) > 1:
        with pytest.raises(nf.ModelError, match=message):
            gaussian(pd.DataFrame(data))


def test_it_saves_and_travels_without_its_model(gaussian, tmp_path):
    gaussian.save(tmp_path / "statistic.nc")
    for copy in (nf.load(tmp_path / "statistic.nc"), pickle.loads(pickle.dumps(gaussian))):
        assert repr(copy) == repr(gaussian)
        np.testing.assert_array_equal(
            copy.sample(1, ROWS)["theta"], gaussian.sample(1, ROWS)["theta"]
        )
        with pytest.raises(nf.ModelError, match="no model"):
            copy.compare({"mean": np.mean})


def test_a_file_of_format_4_opens():
    loaded = nf.load(Path(__file__).parent / "data/format_4_statistic.nc")
    assert_follows(loaded.sample(0, ROWS)["theta"], stats.norm(ROWS.sum() / 11, 11**-0.5))


def test_own_summaries_are_scored_on_the_same_scale(gaussian):
    table = gaussian.compare({"mean": np.mean, "first two": lambda y: y[:2], "sd": np.std})
    exact = pd.Series(np.log([11, 11, 3, 1]) / 2, ["learned", "mean", "first two", "sd"])
    assert (table["information"] - exact).abs().lt(0.005 + 4 * table["se"]).all()
    assert table["size"][exact.index].tolist() == [1, 1, 2, 1]
    with pytest.raises(nf.ModelError, match="'log' is NaN"):
        gaussian.compare({"log": np.log})


def mixture(y=None):
    shift = jnp.tanh(numpyro.sample("theta", dist.Normal())) * jnp.array([1.0, 0.0, 0.0])
    with numpyro.plate("row", 10):
        sign = 2 * numpyro.sample("side", dist.Bernoulli(0.5))[:, None] - 1
        numpyro.sample("y", dist.Normal(sign * shift, jnp.sqrt(1 - shift**2)).to_event(1), obs=y)


def test_discrete_and_bounded_quantities_together():
    def model(counts):
        share = numpyro.sample("share", dist.Uniform())
        numpyro.sample("counts", dist.Binomial(5, share).expand([4]), obs=counts)
        numpyro.sample("next", dist.Bernoulli(share))

    statistic = nf.InformativeStatistic(model, ["next", "share"]).run(0, np.zeros(4, int))
    # The total is uniform on 0 to 20, and "next" adds nothing once the share is known.
    totals = np.arange(21)
    exact = -stats.beta(totals + 1, 21 - totals).entropy().mean()
    assert statistic.information == pytest.approx(exact, abs=0.01 + 4 * statistic.se)
    draws = statistic.sample(0, [1, 0, 2, 1])
    assert_follows(draws["share"], stats.beta(5, 17))
    assert draws["next"].dtype.kind == "i"
    assert draws["next"].mean() == pytest.approx(5 / 22, abs=0.035)
    with pytest.raises(nf.ModelError, match="holds 6"):
        statistic([1, 0, 6, 1])


def test_a_function_of_the_sites():
    statistic = nf.InformativeStatistic(location, lambda x: x["theta"] > 0).run(0, np.zeros(10))
    chance = stats.norm.cdf(np.sqrt(10) * stats.norm.ppf((np.arange(9999) + 0.5) / 9999))
    exact = np.log(2) - (special.entr(chance) + special.entr(1 - chance)).mean()
    assert statistic.information == pytest.approx(exact, abs=0.003 + 4 * statistic.se)


def test_training_that_is_cut_short_or_finds_nothing_is_not_trusted():
    def model(y):
        numpyro.sample("theta", dist.Normal())
        numpyro.sample("y", dist.Normal().expand([10]), obs=y)

    with pytest.warns(nf.FitWarning, match="Raise max_steps.*No information on 'theta'"):
        nf.InformativeStatistic(model, "theta", max_steps=100).run(0, np.zeros(10))
