"""The score network, on distributions whose scores and conditionals are known."""

import sys

import h5py
import numpy as np
import pandas as pd
import pytest

import numpyro_fisher as nf

MEAN, SD, RHO = np.array([5e4, -2e-3]), np.array([1e4, 1e-3]), 0.8


def gaussian_rows(count, seed=0):
    return MEAN + SD * np.random.default_rng(seed).multivariate_normal(
        [0, 0], [[1, RHO], [RHO, 1]], count
    )


@pytest.fixture(scope="module")
def fit():
    """In raw units, beside a constant."""
    rows = gaussian_rows(4000)
    return nf.ScoreModel().run(0, pd.DataFrame({"a": rows[:, 0], "b": rows[:, 1], "c": 7}))


def standard_draws(fit):
    z = (fit.sample(0, 4000)[:, :2] - MEAN) / SD
    # The data and the samples each err by about 0.02.
    np.testing.assert_allclose([z.mean(0), z.std(0) - 1], 0, atol=0.1)
    return z


def test_samples_have_the_datas_moments_and_constants(fit):
    assert np.corrcoef(standard_draws(fit).T)[0, 1] == pytest.approx(RHO, abs=0.04)
    assert (fit.sample(0, 5)[:, 2] == 7).all()


def test_imputation_corrects_the_bias_of_values_missing_at_random():
    rows = gaussian_rows(4000)
    rows[(rows[:, 0] > MEAN[0]) & (np.arange(4000) % 4 > 0), 1] = np.nan
    assert (np.nanmean(rows[:, 1]) - MEAN[1]) / SD[1] < -0.3
    # The network first imputes at step 2,000. Training stops soon after, before it converges.
    with pytest.warns(nf.FitWarning, match="max_steps"):
        network = nf.ScoreModel(max_steps=2600, width=16, depth=1).run(0, rows)
    standard_draws(network)


def test_inpainting_gives_the_conditional_distribution(fit):
    z = np.linspace(-1, 1, 7)
    rows = np.c_[MEAN[0] + SD[0] * z, np.full((7, 2), np.nan)]
    filled, draws = fit.inpaint(0, rows), fit.inpaint(0, rows, num_samples=1000)
    assert (draws[..., 0] == rows[:, 0]).all()
    for found in (filled, draws.mean(0)):
        np.testing.assert_allclose((found[:, 1] - MEAN[1]) / SD[1], RHO * z, atol=0.15)
    np.testing.assert_allclose(draws[..., 1].std(0) / SD[1], 0.6, rtol=0.15)
    assert np.isnan(rows).sum() == 14


def test_scores_are_in_the_datas_units(fit):
    rows = gaussian_rows(500, seed=1)
    exact = -(rows - MEAN) / SD @ np.linalg.inv([[1, RHO], [RHO, 1]])
    found = fit.score(np.c_[rows, np.full(500, 7)])
    assert np.mean((found[:, :2] * SD - exact) ** 2) < 0.05 * np.mean(exact**2)
    np.testing.assert_allclose(fit.score([*rows[0], 7]), found[0], rtol=1e-4)


def test_a_saved_network_is_the_same_and_a_damaged_one_is_refused(fit, tmp_path):
    fit.save(path := tmp_path / "network.nc")
    loaded = nf.load(path)
    np.testing.assert_array_equal(loaded.sample(3, 10), fit.sample(3, 10))
    assert repr(loaded) == repr(fit)
    with h5py.File(path, "r+") as file:
        file["score_model/weights_0"][0, 0] += 1
    with pytest.raises(ValueError, match="damaged"):
        nf.load(path)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (np.ones((10, 2)).cumsum(0), "at least 50 rows"),
        (np.ones((60, 2)), "constant"),
        (np.c_[np.arange(60), np.full(60, np.nan)], "Column '1'"),
        (np.r_[np.arange(60), np.inf], "infinity at index"),
        (pd.DataFrame({"a": ["x"] * 60}), "numbers"),
    ],
)
def test_unusable_rows_are_refused(rows, cause):
    with pytest.raises(nf.ModelError, match=cause):
        nf.ScoreModel().run(0, rows)


def test_new_rows_must_be_like_the_old(fit):
    with pytest.raises(nf.ModelError, match="should have shape"):
        fit.inpaint(0, np.zeros((5, 2)))
    with pytest.raises(nf.ModelError, match="trained on 'a', 'b', 'c'"):
        fit.score(pd.DataFrame({"b": [0], "a": [5e4], "c": [7]}))
    with pytest.raises(nf.ModelError, match="trained on 'a', 'b', 'c'"):
        fit.score(pd.Series({"b": 0, "a": 5e4, "c": 7}))
    with pytest.warns(nf.FitWarning, match="far outside"):
        fit.inpaint(0, [5e7, np.nan, 7])


def test_a_spent_budget_names_the_option():
    values = gaussian_rows(100)[:, 0].tolist()  # a flat list is one column
    with pytest.warns(nf.FitWarning, match="max_steps"):
        network = nf.ScoreModel(max_steps=100, width=8, depth=1).run(0, values)
    assert np.isfinite(network.sample(0, 5)).all()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "equinox", None)
    monkeypatch.delitem(sys.modules, "numpyro_fisher.generation.denoiser", raising=False)
    monkeypatch.delattr("numpyro_fisher.generation.denoiser", raising=False)
    with pytest.raises(ImportError, match=r"numpyro-fisher\[networks\]"):
        nf.ScoreModel().run(0, gaussian_rows(100))
