"""Bad input gets a ModelError that names the site and the cause."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample
from numpyro.distributions import constraints
from support import regression, regression_data

import numpyro_fisher as nf

X, Y = regression_data()


def flat(name, *shape, support=constraints.real):
    return sample(name, dist.ImproperUniform(support, (), shape))


def spoil(array, value):
    array = array.copy()
    array[3] = value
    return array


def counts(y):
    sample("y", dist.Poisson(sample("rate", dist.Exponential())), obs=y)


def unused(support):
    flat("spare", support=support)
    regression(X, Y)


def collinear():
    x = np.column_stack([X, X[:, 0] - 2 * X[:, 1]])
    sample("y", dist.Normal(x @ flat("beta", 4), sample("sd", dist.HalfNormal())), obs=Y)


def two_intercepts():
    sample("y", dist.Normal(flat("a") + flat("b"), 1.0), obs=Y)


def separated():
    sample("y", dist.Bernoulli(logits=flat("a") + flat("b") * Y), obs=Y > 0.3)


def perfect_fit():
    sample("y", dist.Normal(flat("mu"), flat("sd", support=constraints.positive)), obs=np.ones(5))


def column(mean_shape, data_shape):
    mean = sample("slope", dist.Normal()) * X[:, 0].reshape(mean_shape)
    sample("y", dist.Normal(mean, 1.0), obs=Y.reshape(data_shape))


def never_finite():
    sample("y", dist.Normal(0.0, -sample("sd", dist.HalfNormal())), obs=1.0)


def nan_gradient():
    x = sample("x", dist.Normal())
    sample("y", dist.Normal(jnp.where(x < 1e9, x, jnp.sqrt(-1 - x**2)), 1.0), obs=1.0)


def branches():
    if sample("x", dist.Normal()) > 0:
        sample("y", dist.Normal(), obs=1.0)


def undeclared_batch():
    shift = sample("shift", dist.Normal())
    sample("y", dist.Normal(shift * sample("z", dist.Bernoulli(np.full(2, 0.5)))), obs=Y[:2])


def uniform_wall():
    sample("y", dist.Uniform(0.0, sample("top", dist.HalfNormal(10.0))), obs=np.abs(Y))


def groups(index):
    with numpyro.plate("group", 3):
        level = sample("level", dist.Normal())
    sample("y", dist.Normal(level[index], 1.0), obs=Y[:4])


REFUSALS = {
    "nan data": (regression, (X, spoil(Y, np.nan)), "'y'.*NaN.*index 3"),
    "infinite data": (regression, (X, spoil(Y, np.inf)), "'y'.*infinity"),
    "pandas NA": (regression, (X, pd.Series(spoil(Y, np.nan), dtype="Float64")), "'y'.*NaN"),
    "masked array": (regression, (X, np.ma.masked_greater(Y, 1.0)), "'y'.*NaN"),
    "infinite predictor": (regression, (spoil(X, np.inf), Y), "'y'.*argument 'x' has inf"),
    "negative count": (counts, (np.array([2, -1]),), "'y'.*outside the support"),
    "fractional count": (counts, ([2.0, 0.5],), "'y'.*outside the support"),
    "column of data": (column, ((-1,), (-1, 1)), "'y'.*broadcast.*column"),
    "column of means": (column, ((-1, 1), (-1,)), "'y'.*broadcast.*column"),
    "unused real": (unused, (constraints.real,), "improper.*'spare'"),
    "unused positive": (unused, (constraints.positive,), "improper.*'spare'"),
    "collinear": (collinear, (), "improper.*'beta'"),
    "two intercepts": (two_intercepts, (), "improper.*'a', 'b'"),
    "separation": (separated, (), "improper.*'[ab]'"),
    "perfect fit": (perfect_fit, (), "improper.*'sd'"),
    "no finite start": (never_finite, (), "no finite start.*'y'"),
    "nan gradient": (nan_gradient, (), "gradient in 'x'"),
    "no latent": (lambda: sample("y", dist.Normal(), obs=1.0), (), "no latent.*'y'"),
    "only discrete": (lambda: sample("z", dist.Bernoulli(0.5)), (), "no continuous.*'z'"),
    "python branch": (branches, (), "'x'.*jnp.where"),
    "undeclared batch": (undeclared_batch, (), "'z' cannot be summed out.*plate"),
    "point mass": (lambda: sample("x", dist.Delta(1.0)), (), "'x' has no density"),
    "wall": (uniform_wall, (), "support of observed site 'y' depends on a latent"),
    "text": (groups, (pd.Series(list("abca")),), "not numeric: 'index'"),
    "index from one": (groups, (np.array([1, 2, 3, 1]),), "index 3.*3 entries.*'index'"),
    "mismatched rows": (regression, (X, Y[:-1]), "'y'"),
    "many latents": (lambda: flat("x", 300_000), (), "300,000 in 'x'"),
    "huge draws": (
        lambda: numpyro.deterministic("mu", flat("x") * jnp.ones(10**6)),
        (),
        "32 GB.*'mu'",
    ),
    "no rows": (regression, (X[:0], Y[:0]), "plate"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal(name):
    model, args, pattern = REFUSALS[name]
    with pytest.raises(nf.ModelError, match=f"(?s){pattern}"):
        nf.FisherVI(model).run(0, *args)


def test_data_is_checked_with_numpyros_validation_off():
    with numpyro.validation_enabled(False), pytest.raises(nf.ModelError, match="outside"):
        nf.FisherVI(counts).run(0, np.array([2.0, 0.5]))


def test_a_vague_but_proper_prior_is_not_called_improper():
    def model():
        a, b = (sample(name, dist.Normal(0.0, 1e5)) for name in "ab")
        sample("y", dist.Normal(a + b, 1.0), obs=Y)

    assert nf.FisherVI(model).run(0).get_samples()["a"].std() == pytest.approx(1e5 / 2**0.5, 0.05)


@pytest.mark.parametrize("option", [{"family": "full"}, {"num_samples": 0}, {"num_samples": 1e3}])
def test_bad_option(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        nf.FisherVI(regression, **option)


def test_forgotten_key():
    with pytest.raises(TypeError, match="key"):
        nf.FisherVI(regression).run(X, y=Y)
