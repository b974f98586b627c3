"""xarray objects and pandas extension arrays give the same results as NumPy arrays."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

import numpyro_fisher as nf
from numpyro_fisher.model import labels

if TYPE_CHECKING:
    from jax import Array

X = np.array([1.0, 2.0, 3.0, 5.0])
Y = np.array([2.0, 5.0, 5.0, 11.0])


def line_model(x: Array, y: Array) -> None:
    slope = numpyro.sample("slope", dist.Normal(0.0, 5.0))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(slope * x, 0.5), obs=y)


def create_data_array(values, rows=(0, 1, 2, 3)):
    return xr.DataArray(values, coords={"row": list(rows)})


@cache
def fit_reference():
    return nf.FisherVI(line_model).run(0, X, Y)


def assert_matches_reference(model, *args):
    draws = nf.FisherVI(model).run(0, *args).get_samples()["slope"]
    np.testing.assert_allclose(draws, fit_reference().get_samples()["slope"], rtol=1e-7)


@pytest.mark.parametrize(
    "convert",
    [
        create_data_array,
        pd.array,
        pd.Categorical,
        lambda x: pd.array(x, "Float32"),
        lambda x: create_data_array(pd.array(x)),
    ],
)
def test_container_argument_matches_numpy(convert):
    assert_matches_reference(line_model, convert(X), convert(Y))


def test_arrow_array_matches_numpy():
    pytest.importorskip("pyarrow")
    assert_matches_reference(line_model, pd.array(X, "double[pyarrow]"), Y)


def test_nested_containers_match_numpy():
    dataset = xr.Dataset({"x": create_data_array(X), "y": create_data_array(Y)})
    assert_matches_reference(lambda data: line_model(data.x, data["y"]), dataset)
    assert_matches_reference(lambda data: line_model(**data), {"x": pd.array(X), "y": dataset.y})
    frame = pd.DataFrame({"x": X, "y": Y}, dtype="Float64")
    assert_matches_reference(lambda data: line_model(data.x.values, data.y.values), frame)


def test_captured_containers_match_numpy():
    x, data = create_data_array(X), {"y": pd.array(Y, "Int64"), "name": "line"}
    assert_matches_reference(lambda: line_model(x, data["y"]))


def test_predict_accepts_containers():
    fit = fit_reference()
    actual = fit.predict(0, create_data_array(X), pd.array(Y))
    np.testing.assert_allclose(actual["y"], fit.predict(0, X, Y)["y"])


@pytest.mark.parametrize("rows", [(3, 2, 1, 0), (1, 2, 3, 4)])
def test_misaligned_coordinates_are_reported(rows):
    x, y = create_data_array(X), create_data_array(Y, rows)
    with pytest.raises(nf.ModelError, match=r"'x' and 'y' have misaligned coordinates.*'row'"):
        nf.FisherVI(line_model).run(0, x, y)
    with pytest.raises(nf.ModelError, match=r"'data\.x' and 'data\.y' have misaligned"):
        nf.FisherVI(lambda data: line_model(**data)).run(0, {"x": x, "y": y})
    with pytest.raises(nf.ModelError, match=r"captured.*misaligned"):
        nf.FisherVI(lambda: line_model(x, y)).run(0)


def test_transposed_square_arrays_are_reported():
    x = xr.DataArray(np.eye(2), dims=("a", "b"))
    with pytest.raises(nf.ModelError, match="same dimensions in different orders"):
        nf.FisherVI(line_model).run(0, x, x.T)


def test_new_data_is_reordered_like_fitted_data():
    x = xr.DataArray(np.arange(6).reshape(3, 2), {"term": ["a", "b"]}, ("row", "term"))
    reordered = x.sel(term=["b", "a"]).T
    xr.testing.assert_equal(labels.like(reordered, labels.without_rows(x)), x)
    fitted = labels.without_rows(x.to_dataset(name="x"))
    xr.testing.assert_equal(labels.like(reordered.to_dataset(name="x"), fitted).x, x)
