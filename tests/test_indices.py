"""An index that JAX would clamp, wrap or drop, and an accidental broadcast, are errors."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan

import numpyro_fisher as nf
from numpyro_fisher.core.compilation import float64
from numpyro_fisher.core.interpreter import evaluate_jaxpr
from numpyro_fisher.model.density import read_model

GROUP = np.array([0, 1, 2, 0, 1, 2, 2])
PADDED = np.array([0, 1, 2, 0, 1, 2, 3])
Y = np.linspace(-1.0, 2.0, 7)


def validate_model(model, *args):
    """The checks of a fit, without the fit."""
    with float64():
        read_model(model, args, {})


def create_model(compute_mean):
    def model(group, y=Y):
        table = sample("table", dist.Normal().expand([3, 3]))
        sample("y", dist.Normal(compute_mean(table, group)), obs=y)

    return model


def sum_by_group(table, group):
    return jax.ops.segment_sum(table[0, 0] * Y, group, 3) @ table[1]


LOOKUPS = {
    "first axis": lambda b, g: b[g, 0],
    "second axis": lambda b, g: b[:, g].sum(0),
    "computed": lambda b, g: b.ravel()[g * 3 + 2],
    "take": lambda b, g: jnp.take(b[0], g),
    "jit and vmap": lambda b, g: jax.jit(jax.vmap(lambda i: b[i, 1]))(g),
    "scan": lambda b, g: jax.lax.scan(lambda _, i: (None, b[i, 0]), None, g)[1],
    "triangle": lambda b, g: b[jnp.triu_indices(3)][g + 3],
    "carry": lambda b, g: jax.lax.fori_loop(0, 7, lambda i, x: x + b[jnp.array(g)[i], 0], 0.0),
    "cond": lambda b, g: jax.lax.cond(b[0, 0] > 9, lambda: b[g, 0], lambda: b[g, 1]),
    "segment_sum": sum_by_group,
    "set": lambda b, g: jnp.zeros(3).at[g].set(b[0, 0] * Y).sum(),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_out_of_range_index_is_rejected(name):
    validate_model(create_model(LOOKUPS[name]), GROUP)
    with pytest.raises(nf.ModelError, match=r"uses index (3|6|11) on axis"):
        validate_model(create_model(LOOKUPS[name]), PADDED)


GUARDS = {
    "product": lambda b, g: b[g, 0] * (g < 3),
    "negative": lambda b, g: jnp.where(g < 3, b[0][jnp.where(g < 3, g, -1)], 0.0),
    "minimum": lambda b, g: b[jnp.minimum(g, 2), 0],
    "clip": lambda b, g: jnp.take(b[0], g, mode="clip"),
    "fill": lambda b, g: b[0].at[g].get(mode="fill", fill_value=0.0),
    "drop": lambda b, g: b[0].at[g].add(1.0, mode="drop").sum(),
    "repeat": lambda b, g: jnp.repeat(b[0], g[:3] * 9, total_repeat_length=7),
    "ring": lambda b, g: (b[0, 0] * Y)[np.arange(7) - 1],
    "cond": lambda b, g: jax.lax.map(lambda i: jax.lax.cond(i < 3, lambda: b[i, 0], float), g),
}


@pytest.mark.parametrize("name", GUARDS)
def test_guarded_index_is_valid(name):
    validate_model(create_model(GUARDS[name]), PADDED)


def test_random_indices_are_rejected_exactly_if_unmasked_and_out_of_range():
    def model(row, column, mask):
        table = sample("table", dist.Normal().expand([3, 4]))
        mean = deterministic("mean", table[row - 1, column])
        sample("y", dist.Normal(mean).mask(mask), obs=Y)

    rng = np.random.default_rng(0)
    for _ in range(10):
        row, column, mask = rng.integers(1, 4, 7), rng.integers(0, 4, 7), rng.random(7) < 0.5
        index = rng.integers(7)
        if rng.random() < 0.5:
            row[index] = rng.choice([4, 50, -99])
        else:
            column[index] = rng.choice([4, 50])
        column = column.astype(rng.choice(["int8", "uint8", "uint32", "int64"]))
        if mask[index]:
            with pytest.raises(nf.ModelError, match="on axis"):
                validate_model(model, row, column, mask)
        else:
            validate_model(model, row, column, mask)


def test_missing_code_made_inside_model_is_rejected():
    model = create_model(lambda b, labels: b[pd.factorize(labels)[0], 0])
    with pytest.raises(nf.ModelError, match="holds -1"):
        validate_model(model, pd.Series([*"abcabc", None]))


def test_index_in_numpyro_scan_and_in_deterministic_site_is_checked():
    def model(group, new_group):
        def step(_, inputs):
            sample("y", dist.Normal(effect[inputs[0]]), obs=inputs[1])
            return None, None

        effect = sample("effect", dist.Normal().expand([3]))
        scan(step, None, (group, Y))
        deterministic("new", effect[new_group])

    for arguments in [(PADDED, GROUP), (GROUP, PADDED)]:
        with pytest.raises(nf.ModelError, match="index 3"):
            validate_model(model, *arguments)


@pytest.mark.parametrize("method", [nf.ScoreMatching, nf.GradientEM])
def test_estimators_check_indices(method):
    def model(group, y):
        table = sample("table", dist.Normal().expand([3, 1]))
        with plate("row", len(y)):
            sample("y", dist.Normal(table[group, 0]), obs=y)

    y = np.append(Y[:-1], np.nan) if method is nf.GradientEM else Y
    with pytest.raises(nf.ModelError, match=r"index 3.*'group'"):
        method(model).run(0, PADDED, y)


def test_array_of_length_one_is_not_broadcast_but_scalar_is():
    model = create_model(lambda b, x: b[0, 0] * x)
    for arguments in [(Y[:1], Y), (Y, Y[:1]), ([1.0], Y), (pd.Series([1.0]), Y)]:
        with pytest.raises(nf.ModelError, match="length 1"):
            validate_model(model, *arguments)
    with pytest.raises(nf.ModelError, match="'group' has length 1"):
        validate_model(create_model(lambda b, x: x @ b[0]), np.ones((1, 3)))
    validate_model(model, 1.0, Y)
    validate_model(model, Y, 1.0)
    validate_model(create_model(lambda b, x: b[0, 0] * x[0]), Y[:1])


def test_dimensions_with_different_names_are_not_paired_by_position():
    def product_model(x, z):
        sample("y", dist.Normal(sample("b", dist.Normal()) * x * z), obs=np.ones((3, 3)))

    def group_model(data):
        effect = sample("b", dist.Normal()) * data["u"]
        sample("y", dist.Normal(effect[data["group"]]), obs=data["y"])

    x, z = xr.DataArray(Y[:3], dims="row"), xr.DataArray(Y[3:6], dims="column")
    with pytest.raises(nf.ModelError, match=r"'row' of 'x'.*'column' of 'z'"):
        validate_model(product_model, x, z)
    with pytest.raises(nf.ModelError, match="broadcasts by name"):
        validate_model(lambda d: product_model(d.x, d.z), xr.Dataset({"x": x, "z": z}))
    with pytest.raises(nf.ModelError, match="broadcasts by name"):
        validate_model(lambda: product_model(x, z))
    validate_model(group_model, xr.Dataset({"u": z, "group": ("row", GROUP[:3]), "y": x}))


def test_interpreter_matches_numpy():
    def compute(x, i):
        return x[i, 1:3], x[:, i[:, None], i], x[::-2].T.cumsum(1), (i - 2) // 2, (i - 2) % 3

    inputs = np.random.default_rng(0).normal(size=(3, 4, 3)), GROUP
    with float64():
        actual = evaluate_jaxpr(jax.make_jaxpr(compute)(*inputs), inputs)
    for output, expected in zip(actual, compute(*inputs), strict=True):
        np.testing.assert_allclose(output, expected)
