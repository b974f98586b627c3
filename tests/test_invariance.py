"""Results follow the model and the data, and not how either is written or held."""

import gc
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import threadpoolctl
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_moments

import numpyro_fisher as nf
from numpyro_fisher.core.compilation import Compiled

ROWS = 60
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())
CONTAINERS = [list, pd.Series, np.float32, jax.numpy.asarray, lambda x: pd.Series(x, x)]


def line(x, y, order=("level", "slope", "log_noise")):
    """Under flat priors the posterior is a Student t about least squares, in any units."""
    site = {name: numpyro.sample(name, FLAT) for name in order}
    mean = site["level"] + site["slope"] * x
    numpyro.sample("y", dist.Normal(mean, jax.numpy.exp(site["log_noise"])), obs=y)


def data(seed):
    """In eighths, which float32 holds exactly."""
    rng = np.random.default_rng(seed)
    x = rng.integers(-20, 60, ROWS) / 8
    return x, np.round(8 * rng.normal(1 + 2 * x)) / 8


def least_squares(x, y):
    design = np.column_stack([np.ones(ROWS), x / x.std()])
    found, squares, *_ = np.linalg.lstsq(design, y)
    sd = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squares / (ROWS - 4))
    return found / [1, x.std()], sd / [1, x.std()]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.integers(0, 1000),
    st.sampled_from([("level", "slope", "log_noise"), ("log_noise", "slope", "level")]),
    st.integers(-6, 6),
    st.integers(-6, 6),
)
def test_row_order_site_order_and_units_do_not_matter(seed, order, x_power, y_power):
    x, y = data(seed)
    plain = nf.ScoreMatching(line).run(0, x, y)
    rows = np.random.default_rng(seed).permutation(ROWS)
    x, y, unit = x[rows] * 10.0**x_power, y[rows] * 10.0**y_power, 10.0 ** (y_power - x_power)
    mean, sd = least_squares(x, y)

    draws = nf.FisherVI(line).run(seed, x, y, order).get_samples()
    assert_moments(np.column_stack([draws["level"], draws["slope"]]), mean, sd)
    estimate = nf.ScoreMatching(line).run(0, x, y, order)
    assert estimate.params["slope"] == pytest.approx(mean[1], abs=1e-3 * sd[1])
    expected = unit * plain.standard_errors["slope"]
    assert estimate.standard_errors["slope"] == pytest.approx(expected, rel=1e-3, abs=0)
    assert nf.fic(estimate).value == pytest.approx(nf.fic(plain).value, rel=1e-4)


@pytest.mark.parametrize("method", [nf.FisherVI, nf.ScoreMatching, nf.GradientEM])
@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from(CONTAINERS), st.booleans())
def test_the_container_and_the_float_setting_do_not_matter(method, seed, container, is_x64):
    x, y = data(seed)
    if method is nf.GradientEM:
        y[::7] = np.nan
    expected = method(line).run(seed, x, y).get_samples()
    with jax.enable_x64(is_x64):
        found = method(line).run(seed, container(x), container(y)).get_samples()
    for name, draws in expected.items():
        np.testing.assert_allclose(found[name], draws, rtol=1e-6, atol=1e-6)


def assert_no_leak(fit_count):
    def count_allocations_after_fits(seeds):
        for seed in seeds:
            nf.FisherVI(line, num_samples=100).run(seed, *data(seed))
        gc.collect()
        return np.array([len(jax.live_arrays()), sys.getallocatedblocks()])

    before = count_allocations_after_fits(range(20))
    array_count, block_count = count_allocations_after_fits(range(20, fit_count)) - before
    assert array_count == 0
    assert block_count < (fit_count - 20) * 20  # one retained result or trace has thousands


def test_sixty_fits_leak_nothing():
    assert_no_leak(fit_count=60)


def proper(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=y)


@pytest.mark.parametrize("is_in_model", [True, False])
@pytest.mark.parametrize(
    "method",
    [
        nf.FisherVI,
        nf.NUTSBaseline,
        nf.ScoreMatching,
        nf.GradientEM,
        lambda model: nf.InformativeStatistic(model, "mean"),
    ],
)
def test_an_interrupt_leaves_every_setting_as_it_was(method, is_in_model, monkeypatch):
    def state():
        threads = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        handlers = list(numpyro.primitives._PYRO_STACK)
        return dict(jax.config.values), gc.isenabled(), np.geterr(), threads[:2], handlers

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(*(dist.Normal, "__init__") if is_in_model else (Compiled, "run"), interrupt)
    with threadpoolctl.threadpool_limits(2):
        before = state()
        with pytest.raises(KeyboardInterrupt):
            method(proper).run(0, data(0)[0])
        assert state() == before
    assert jax.numpy.zeros(1).dtype == np.float32
