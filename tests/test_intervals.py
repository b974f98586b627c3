"""Standard errors and intervals: their finite-sample corrections, and when they are untrusted."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hidden_models import em
from numpy.testing import assert_allclose
from scipy import signal, stats
from scored_models import estimate, line, normal, student

import numpyro_fisher as nf
from benchmarks import interval_calibration
from numpyro_fisher.core import long_run, sandwich

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_fisher.FitWarning")


def build_least_squares_equation(x, y):
    coefficients, root = np.linalg.lstsq(x, y)[0], np.linalg.inv(np.linalg.qr(x).R)

    def compute_row_gradients(offset):
        return x * (y - x @ (coefficients + offset))[:, None]

    return sandwich.EstimatingEquation(
        gradients=compute_row_gradients(0.0),
        counts=np.ones(len(y)),
        root=root,
        solver=root,
        compute_row_gradients=compute_row_gradients,
        compute_total_gradient=lambda offset: compute_row_gradients(offset).sum(0),
        operation_count=1,
        is_logarithmic=np.zeros(x.shape[1], bool),
        is_ordered=False,
    )


def compute_errors(equation):
    return np.linalg.norm(sandwich.calibrate_sandwich(equation).distribution.factor, axis=1)


def test_interval_of_a_mean_is_students():
    y = np.linspace(-1, 1, 8)
    (error,) = compute_errors(build_least_squares_equation(np.ones((8, 1)), y))
    assert_allclose(stats.norm.ppf(0.975) * error, stats.t.ppf(0.975, 7) * stats.sem(y), rtol=1e-6)


@pytest.mark.parametrize("operation_count", [1, np.inf], ids=["exact", "randomized"])
def test_balanced_groups_get_hc2_errors(operation_count):
    import statsmodels.api as sm

    x, y = np.repeat(np.eye(3), 6, axis=0), np.tile([-1.0, 1.0], 9) * np.repeat([1, 2, 3], 6)
    equation = replace(build_least_squares_equation(x, y), operation_count=operation_count)
    t_ratio = stats.t.ppf(0.975, 1 / (1 / 6 + 1 / (5 * 18))) / stats.norm.ppf(0.975)
    assert_allclose(compute_errors(equation), t_ratio * sm.OLS(y, x).fit().HC2_se, rtol=1e-5)


def test_widening_keeps_a_collinear_prediction_precise():
    years = np.linspace(2000, 2020, 30)
    x = np.column_stack([np.ones(30), years, np.random.default_rng(0).normal(1e4, 1, 30)])
    factor = np.linalg.inv(np.linalg.qr(x).R)
    widened = sandwich.widen_marginals(factor, np.linalg.norm(factor, axis=1) * [1.1, 1.3, 1.2])
    assert np.linalg.norm(x.mean(0) @ widened) < 1.3 * np.linalg.norm(x.mean(0) @ factor)


def test_long_run_variance_of_an_autoregression():
    noise = np.random.default_rng(0).normal(size=(20_000, 2))
    series = np.column_stack([signal.lfilter([1], [1, -0.8], noise[:, 0]), noise[:, 1]])
    result = long_run.estimate_serial_dependence(series - series.mean(0), np.zeros(2, bool))
    assert_allclose(result.variance_ratios, [1.8 / 0.2, 1], rtol=0.1)


@pytest.mark.parametrize(
    ("name", "data_set_count", "min_trusted_fraction"),
    [
        ("Regression, 50 rows", 8, 1.0),
        ("2 rows per parameter", 8, 0.5),
        ("Unnormalised, 2 rows per parameter", 6, 0.5),
        ("AR(1), correlation 0.7", 10, 0.8),
    ],
)
def test_trusted_intervals_cover(name, data_set_count, min_trusted_fraction):
    coverages = interval_calibration.measure_coverage(name, data_set_count, seed=1)
    assert len(coverages) >= min_trusted_fraction * data_set_count
    assert coverages.mean(0).min() >= interval_calibration.TARGET_COVERAGE


def test_random_walks_are_untrusted():
    rng = np.random.default_rng(0)
    monotonic_series = np.arange(400.0), rng.exponential(size=400).cumsum()
    for x, y in (rng.normal(size=(2, 400)).cumsum(1), monotonic_series):
        assert "Serial dependence leaves" in estimate(line, x, y).verdict.reasons[0]


def test_heteroscedasticity_along_the_rows_is_trusted():
    x = np.linspace(0.2, 2, 400)
    assert estimate(line, x, x + x * np.random.default_rng(0).normal(size=400)).verdict.trusted


@pytest.mark.parametrize("max_exact_entries", [np.inf, 0], ids=["exact", "randomized"])
def test_level_with_one_row_is_untrusted(monkeypatch, max_exact_entries):
    monkeypatch.setattr(sandwich, "_MAX_EXACT_ENTRIES", max_exact_entries)
    fit = estimate(line, 1.0 * (np.arange(400) == 7), np.random.default_rng(0).normal(size=400))
    assert "Too few rows inform 'b'" in fit.verdict.reasons[0]


def test_interval_is_in_the_support_and_matches_draws_and_copies(tmp_path):
    fit = estimate(student, stats.t.rvs(5, size=150, random_state=0))
    table = fit.summary()
    assert table.loc["df", "2.5%"] > 0
    for name, draws in fit.get_samples().items():
        levels = [np.mean(draws < table.loc[name, bound]) for bound in ("2.5%", "97.5%")]
        assert_allclose(levels, [0.025, 0.975], atol=0.01)  # four Monte Carlo standard errors
    fit.save(tmp_path / "fit.nc", scores=False)
    assert nf.load(tmp_path / "fit.nc").summary().equals(table)


def test_simplex_intervals_are_in_the_unit_interval():
    def model(y):
        probabilities = numpyro.sample("probabilities", dist.Dirichlet(np.ones(3)))
        numpyro.sample("y", dist.Categorical(probabilities), obs=y)

    fit = estimate(model, np.repeat([0, 1, 2], [3, 3, 94]))
    table = fit.summary()
    assert ((table["2.5%"] > 0) & (table["2.5%"] < table["estimate"]) & (table["97.5%"] < 1)).all()
    assert pickle.loads(pickle.dumps(fit)).summary().equals(table)


def test_earlier_file_keeps_its_symmetric_intervals():
    table = nf.load(Path(__file__).parent / "data/format_2.nc").summary()
    assert_allclose(table["97.5%"], table["estimate"] + stats.norm.ppf(0.975) * table["se"])


def test_denoising_errors_include_its_bias():
    y = np.random.default_rng(0).normal(0, 3, 20_000)
    table = estimate(normal, y, objective="denoising", noise_scale=0.5).summary()
    assert table.loc["sigma", "2.5%"] < 3 < table.loc["sigma", "estimate"] - 0.25


def test_mean_of_eight_groups_gets_students_interval():
    (y,), _ = interval_calibration.simulate_groups(np.random.default_rng(0))
    row = em(interval_calibration.random_intercepts, y).summary().loc["mean"]
    expected = stats.t.ppf(0.975, 7) * stats.sem(y.reshape(8, 5).mean(1))
    # The approximation has 8 degrees of freedom, whose quantile is 2.5% below that of 7.
    assert_allclose(row["97.5%"] - row["estimate"], expected, rtol=0.03)
