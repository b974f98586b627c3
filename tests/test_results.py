"""InferenceData, prediction, printing and files."""

import pickle
from pathlib import Path

import arviz as az
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray
from cases import CASES
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats
from support import assert_moments, prior_only, regression, regression_data

import numpyro_fisher as nf

matplotlib.use("Agg")
X, Y = regression_data()


@pytest.fixture(scope="module")
def fit():
    return nf.FisherVI(regression).run(0, X, y=Y)


def fit_case(name):
    case = CASES[name]
    return nf.FisherVI(case.model).run(0, *case.args, **case.kwargs)


def test_groups_dimensions_and_attributes(fit):
    data = fit.to_inference_data(posterior_predictive=True)
    assert data.posterior["beta"].dims == ("chain", "draw", "term")
    assert data.posterior_predictive["y"].dims == ("chain", "draw", "row")
    assert set(data.sample_stats.data_vars) == {"lp", "log_q"}
    assert set(data.constant_data.data_vars) == {"x"}
    assert data.constant_data["x"].dims == ("row", "term")
    np.testing.assert_array_equal(data.observed_data["y"], Y)
    exact = stats.norm(fit.get_samples()["beta"] @ X.T, 0.5).logpdf(Y)
    np.testing.assert_allclose(data.log_likelihood["y"][0], exact)
    attrs = data.posterior.attrs
    assert (attrs["method"], attrs["trusted"], attrs["format_version"]) == ("FisherVI", 1, 4)


def test_own_dimensions_and_labels(fit):
    data = fit.to_inference_data({"predictor": list("abc")}, {"beta": ["predictor"]})
    np.testing.assert_array_equal(
        data.posterior["beta"].sel(predictor="b")[0], fit.get_samples()["beta"][:, 1]
    )
    with pytest.raises(ValueError, match="'term', which has 3"):
        fit.to_inference_data(coords={"term": ["a"]})
    with pytest.raises(ValueError, match="'gamma'"):
        fit.to_inference_data(dims={"gamma": ["a"]})


def test_arviz_reads_it_as_it_is(fit):
    data = fit.to_inference_data(posterior_predictive=True)
    assert az.summary(data)["r_hat"].astype(float).isna().all()
    worse = nf.FisherVI(regression).run(0, X[:, :1], Y).to_inference_data()
    assert az.compare({"worse": worse, "full": data}).index[0] == "full"
    loo = az.loo(data)
    assert (loo.p if hasattr(loo, "p") else loo.p_loo) == pytest.approx(3, abs=1.5)
    for plot in (az.plot_trace, az.plot_forest, az.plot_ppc_dist):
        thinned = data.sel(draw=slice(50))
        assert plot(thinned) is not None


def test_factors_are_not_data_and_slashes_survive_a_file(tmp_path):
    scoped = fit_case("scoped_names_and_factor")
    data = scoped.to_inference_data()
    assert set(data.log_likelihood.data_vars) == set(data.observed_data.data_vars) == {"target"}
    assert set(data.posterior.data_vars) == {"net.kernel", "total"}
    scoped.save(tmp_path / "fit.nc")
    assert set(nf.load(tmp_path / "fit.nc").get_samples()) == {"net/kernel", "total"}


def test_masked_entries_are_left_out_and_keep_their_indices():
    data = fit_case("obs_mask_imputation").to_inference_data(posterior_predictive=True)
    seen = data.log_likelihood["dose_observed"]
    assert seen["dose_observed_observation"].values.tolist() == [0, 2, 3]
    assert np.isfinite(seen).all()
    assert data.observed_data["dose_observed"].values.tolist() == [1.2, 0.4, 2.1]


def test_a_site_named_like_a_dimension_stays_a_variable():
    def model():
        with numpyro.plate("unit", 2):
            numpyro.sample("unit_size", dist.Normal())
        numpyro.sample("draw", dist.Normal())
        numpyro.sample("unit_size_dim_0", dist.Normal())

    data = nf.FisherVI(model).run(0).to_inference_data()
    assert set(data.posterior.data_vars) == {"unit_size", "draw_", "unit_size_dim_0"}


def test_predict_redraws_and_takes_new_predictors(fit):
    beta = fit.get_samples()["beta"]
    for predicted, x in [
        (fit.predict(0), X),
        (fit.predict(0, X, y=Y), X),
        (fit.predict(0, 3 * X[:7]), 3 * X[:7]),
        (fit.predict(0, X[:7].tolist(), Y), X[:7]),
    ]:
        assert_moments(predicted["y"] - beta @ x.T, 0.0, 0.5)
    with pytest.raises(nf.ModelError, match=r"'beta' was fitted with shape \(3,\)"):
        fit.predict(0, X[:, :2])


def test_predict_draws_each_datum_of_a_site_without_a_plate():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1.0), obs=y)

    predicted = nf.FisherVI(model).run(0, Y).predict(0, Y)["y"]
    assert_moments(predicted[:, 0] - predicted[:, 1], 0.0, 2**0.5)


def conditioned_forecast(y, future=0):
    def step(last, _):
        value = numpyro.sample("y", dist.Normal(weight * last, 1.0))
        return value, value

    weight = numpyro.sample("weight", dist.Normal(0.8, 1e-3))
    with handlers.condition(data={"y": y}):
        _, path = scan(step, 0.0, None, length=len(y) + future)
    if future:
        numpyro.deterministic("next", path[len(y)])


def appended_forecast(y, future=0):
    def step(last, y_t):
        return numpyro.sample("y", dist.Normal(weight * last, 1.0), obs=y_t), None

    weight = numpyro.sample("weight", dist.Normal(0.8, 1e-3))
    last, _ = scan(step, 0.0, y)
    if future:
        numpyro.sample("next", dist.Normal(weight * last, 1.0))


@pytest.mark.parametrize("model", [conditioned_forecast, appended_forecast])
def test_a_forecast_continues_the_observed_history(model):
    y = np.array([1.0, 3.0, 4.0, 5.0])
    assert_moments(nf.FisherVI(model).run(0, y).predict(0, y, future=2)["next"], 4.0, 1.0)


def test_scanned_latents_continue_from_their_prior():
    def model(steps):
        def step(level, _):
            level = numpyro.sample("level", dist.Normal(level + 1, 0.5))
            return level, level

        numpyro.deterministic("path", scan(step, 0.0, None, length=steps)[1])

    fit = nf.FisherVI(model).run(0, 3)
    path = fit.predict(0, 4)["path"]
    np.testing.assert_array_equal(path[:, :3], fit.get_samples()["level"])
    assert_moments(path[:, 3] - path[:, 2], 1.0, 0.5)


def test_predict_refuses_an_unseen_group():
    def model(group, y=None):
        level = numpyro.sample("level", dist.Normal(np.zeros(2)))
        numpyro.sample("y", dist.Normal(level[group]), obs=y)

    fit = nf.FisherVI(model).run(0, np.array([0, 1]), Y[:2])
    with pytest.raises(nf.ModelError, match=r"index 2.*'group'"):
        fit.predict(0, np.array([0, 2]))


def test_a_result_crosses_processes_and_keeps_odd_labels(fit, tmp_path):
    copy = pickle.loads(pickle.dumps(fit))
    assert copy.verdict == pickle.loads(pickle.dumps(fit.verdict))
    np.testing.assert_equal(copy.get_samples(), fit.get_samples())
    months = pd.period_range("2020-01", periods=3, freq="M")
    copy.save(tmp_path / "fit.nc", dims={"beta": "month"}, coords={"month": months})
    labels = nf.load(tmp_path / "fit.nc").to_inference_data().posterior["month"]
    assert labels.values.tolist() == ["2020-01", "2020-02", "2020-03"]


def test_results_are_immutable_and_print_safely():
    result = nf.FisherVI(lambda: numpyro.sample("<b>", dist.Normal(np.zeros(30)))).run(0)
    with pytest.raises(ValueError, match="read-only"):
        result.get_samples()["<b>"][0] = 1
    assert "Trusted" in str(result)
    assert "10 more" in str(result)
    assert "<b>" not in result._repr_html_()
    assert len(result.summary()) == 30


@pytest.mark.parametrize("name", ["subsampled_plate", "improper_ordered_cutpoints", "skewed"])
def test_save_and_load_keep_a_result_whole(name, tmp_path):
    skewed = prior_only(dist.Gamma(0.1, 1.0))
    result = nf.FisherVI(skewed).run(0) if name == "skewed" else fit_case(name)
    path = tmp_path / "fit.nc"
    result.save(path)
    nf.load(path).save(path)
    loaded = nf.load(path)
    for ours, theirs in [(result, loaded), (result.variational, loaded.variational)]:
        assert (ours.verdict, ours.num_gradients) == (theirs.verdict, theirs.num_gradients)
        np.testing.assert_equal(ours.get_samples(), theirs.get_samples())
        np.testing.assert_equal(dict(ours.sample_stats), dict(theirs.sample_stats))
        np.testing.assert_equal(ours.params, theirs.params)
    data = result.to_inference_data()
    for other in (loaded.to_inference_data(), az.from_netcdf(path)):
        for group in ("posterior", "log_likelihood")[: 1 + (name != "skewed")]:
            assert dict(other[group].data_vars).keys() == dict(data[group].data_vars).keys()
            for site in data[group].data_vars:
                xarray.testing.assert_equal(other[group][site], data[group][site])


def test_a_failed_save_leaves_the_old_file(fit, tmp_path, monkeypatch):
    path = tmp_path / "fit.nc"
    fit.save(path)

    def fill_the_disk(_, draft, **__):
        draft.write_bytes(b"half a file")
        raise OSError("disk full")

    monkeypatch.setattr(xarray.DataTree, "to_netcdf", fill_the_disk)
    with pytest.raises(OSError, match="disk full"):
        fit.save(path)
    assert nf.load(path).verdict == fit.verdict
    assert list(tmp_path.iterdir()) == [path]


def test_foreign_damaged_and_future_files_are_refused(fit, tmp_path):
    path = tmp_path / "fit.nc"
    path.write_bytes(b"not netCDF")
    with pytest.raises(ValueError, match="damaged"):
        nf.load(path)
    xarray.Dataset({"a": ("b", [1.0])}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="not saved by"):
        nf.load(path)
    data = fit.to_inference_data()
    data.posterior.attrs["format_version"] += 1
    data.to_netcdf(str(tmp_path / "future.nc"))
    with pytest.raises(ValueError, match="Upgrade"):
        nf.load(tmp_path / "future.nc")


def test_a_file_in_format_version_1_opens_whole():
    loaded = nf.load(Path(__file__).parent / "data/format_1.nc")
    assert (loaded.verdict.stage, loaded.verdict.trusted) == ("importance", True)
    assert not loaded.variational.verdict.trusted
    rate = loaded.get_samples()["bus/rate"]
    pointwise = loaded.to_inference_data().log_likelihood["y"][0]
    np.testing.assert_allclose(pointwise, stats.poisson(rate[:, None]).logpmf([0, 1]))


def test_a_file_in_format_version_2_opens_whole():
    loaded = nf.load(Path(__file__).parent / "data/format_2.nc")
    np.testing.assert_allclose(loaded.params["mu"], 0.48)
    np.testing.assert_allclose(loaded.standard_errors["mu"], 0.3560337063)
    np.testing.assert_allclose(nf.fic(loaded).value, 1.1028928097)
    assert loaded.get_samples()["sigma"].shape == (20,)


def test_an_improper_latent_is_not_continued_past_its_fitted_steps():
    def model(y, steps):
        def step(_, value):
            level = numpyro.sample("level", dist.ImproperUniform(dist.constraints.real, (), ()))
            numpyro.sample("y", dist.Normal(level), obs=value)
            return None, None

        scan(step, None, y, length=steps)

    fit = nf.FisherVI(model).run(0, np.arange(3.0), 3)
    assert fit.predict(0, None, 3)["y"].shape == (4000, 3)
    with pytest.raises(nf.ModelError, match="'level' has an improper prior"):
        fit.predict(0, None, 5)


def test_files_in_format_version_3_open_whole():
    loaded = nf.load(Path(__file__).parent / "data/format_3.nc")
    assert "recentred 'theta'" in loaded.verdict.notes[0]
    assert loaded.params["auto_axes"].shape == (8, 0)
    np.testing.assert_allclose(loaded.get_samples()["tau"][0], 3.7459414332)
    network = nf.load(Path(__file__).parent / "data/format_3_network.nc")
    np.testing.assert_allclose(network.score(0.25), 2.1175, rtol=0.01)


@pytest.mark.parametrize("method", [nf.ScoreMatching, nf.FisherVI])
def test_nested_params_keep_their_structure_in_a_file(method, tmp_path):
    def model(x, y):
        line = numpyro.param("line", {"slope": 1.0, "rest": [0.0]})
        noise = numpyro.sample("noise", dist.HalfNormal()) if method is nf.FisherVI else 1.0
        numpyro.sample("y", dist.Normal(line["slope"] * x + line["rest"][0], noise), obs=y)

    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    fit = method(model).run(0, x, 2 * x + 1 + noise)
    fit.save(tmp_path / "fit.nc")
    line = nf.load(tmp_path / "fit.nc").params["line"]
    assert line == fit.params["line"]
    assert [line["slope"], *line["rest"]] == pytest.approx([2, 1], abs=4 / np.sqrt(200))


def test_labels_under_a_misspelt_dimension_are_not_dropped_in_silence(fit):
    with pytest.warns(UserWarning, match="'terms'.*would fit 'term'") as caught:
        fit.to_inference_data(coords={"terms": list("abc"), "of_another_model": range(7)})
    assert [x.filename for x in caught if "coords" in str(x.message)] == [__file__]
