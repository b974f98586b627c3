"""Learned statistics of Cauchy samples, against the median and equation 32."""

import numpy as np
import numpyro.distributions as dist
import pytest
from support import assert_moments, regression, regression_posterior
from test_statistic import location, mixture

import numpyro_fisher as nf


def test_a_cauchy_location_beats_the_median_and_matches_equation_32():
    statistic = nf.InformativeStatistic(location, "theta").run(0, np.zeros(5), dist.Cauchy, 10.0)
    summaries = {"median": np.median, "equation 32": nf.information.cauchy_location}
    kept = statistic.compare(summaries, num_simulations=12_000)["information"]
    assert kept["learned"] > kept["median"] + 0.05
    assert kept["learned"] == pytest.approx(kept["equation 32"], abs=0.03)
    # Under a flat prior the two lose 0.205 and 0.110. The difference has an se of 0.006 here.
    assert kept["equation 32"] - kept["median"] == pytest.approx(0.095, abs=0.025)


def test_no_key_leaves_a_cauchy_statistic_at_the_median():
    """The median keeps about 2.42 nats, and equation 32 about 2.51. The se is 0.007."""
    method = nf.InformativeStatistic(location, "theta")
    for key in (1, 2, 3):
        assert method.run(key, np.zeros(5), dist.Cauchy, 10.0).information > 2.47


def test_it_finds_what_mean_and_variance_do_not_say():
    statistic = nf.InformativeStatistic(mixture, "theta").run(0)
    assert 0.39 <= statistic.information <= 0.425 + 4 * np.hypot(0.006, statistic.se)
    y = np.random.default_rng(0).normal(size=(10, 3))
    y[:, 0] = np.sign(y[:, 0]) * 0.96 + 0.27 * y[::-1, 1]
    draws = statistic.sample(0, y)["theta"]
    assert np.mean(draws > 0) == pytest.approx(0.5, abs=0.05)
    assert np.mean(np.abs(draws) < 1) < 0.1
    assert statistic(y[::-1]) == pytest.approx(statistic(y), abs=1e-5)


def test_a_regression_in_raw_units_keeps_its_order():
    rng = np.random.default_rng(0)
    x = rng.normal([0, 50], [0.1, 10], (40, 2))
    statistic = nf.InformativeStatistic(regression, "beta", size=2).run(0, x, y=np.zeros(40))
    exact = np.linalg.slogdet(np.eye(2) + 100 * x.T @ x)[1] / 2
    assert statistic.information == pytest.approx(exact, abs=0.02 + 4 * statistic.se)
    y = rng.normal(x @ [2, -3], 0.5)
    assert_moments(statistic.sample(0, y)["beta"], *regression_posterior(x, y))
    with pytest.warns(nf.FitWarning, match="far outside"):
        statistic(y[::-1])
