"""Errors name their cause, and the package's own exceptions are not reported as the model's."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import numpyro_fisher as nf
from numpyro_fisher.model import enumeration, replay, sites

X = np.array([1.0, 2.0, 3.0, 5.0])
Y = np.array([2.0, 5.0, 5.0, 11.0])
METHODS = [nf.FisherVI, nf.NUTSBaseline, nf.ScoreMatching, nf.GradientEM]


def line_model(x, y):
    slope = numpyro.sample("slope", dist.Normal(0.0, 5.0))
    numpyro.sample("y", dist.Normal(slope * x, 0.5), obs=y)


def plate_model(x, y):
    with numpyro.plate("row", len(x)):
        line_model(x, y)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
def test_run_under_transformation_is_reported(method, transform):
    with pytest.raises(nf.ModelError, match=r"jax\.jit, jax\.vmap.*Python loop"):
        transform(lambda y: method(line_model).run(0, X, y))(Y)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("model", "args", "pattern"),
    [
        (line_model, (X[:0], Y[:0]), "empty.*'y'"),
        (plate_model, (X[:0], Y[:0]), "empty.*'x', 'y'"),
        (line_model, ([], []), "empty.*'y'"),
        (line_model, (X, Y + 1j), "'y' has complex"),
        (line_model, (X + 1j, Y), "'y' has complex"),
        (line_model, (X, Y[:3]), "The model raised.*'y'"),
        (line_model, (X,), "The model raised TypeError"),
    ],
)
def test_invalid_data_is_reported(method, model, args, pattern):
    with pytest.raises(nf.ModelError, match=pattern):
        method(model).run(0, *args)


def test_discrete_event_is_reported():
    def model():
        z = numpyro.sample("z", dist.Bernoulli(0.5).expand([4]).to_event(1))
        line_model(X * z, Y)

    with pytest.raises(nf.ModelError, match=r"'z' is discrete.*to_event.*plate"):
        nf.FisherVI(model).run(0)


def test_partly_missing_rows_recommend_gradient_em():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("y", dist.Normal(mean).expand([2]).to_event(1), obs=y)

    with pytest.raises(nf.ModelError, match=r"partly missing.*GradientEM") as error:
        nf.FisherVI(model).run(0, np.array([[1.0, np.nan], [2.0, 3.0]]))
    assert "obs_mask" not in str(error.value)


@pytest.mark.parametrize("method", [nf.FisherVI, nf.ScoreMatching])
@pytest.mark.filterwarnings("ignore::numpyro_fisher.FitWarning")
def test_unknown_summary_site_is_reported(method):
    with pytest.raises(ValueError, match=r"no site 'slop'.*Did you mean 'slope'"):
        method(line_model).run(0, X, Y).summary(["slop"])


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        (nf.FisherVI, "refine", "no"),
        (nf.NUTSBaseline, "target_accept_prob", 2),
        (nf.NUTSBaseline, "max_tree_depth", 0),
        (nf.NUTSBaseline, "dense_mass", "yes"),
        (nf.ScoreMatching, "noise_scale", "small"),
        (nf.ScoreMatching, "parameters", 3),
        (nf.GradientEM, "standardize", None),
        (nf.Langevin, "decay", np.nan),
        (nf.GibbsWithGradients, "sweeps", "4"),
        (nf.Unnormalized, "support", "positive"),
    ],
)
def test_invalid_option_is_reported(method, name, value):
    with pytest.raises((ValueError, TypeError), match=f"{name} must be"):
        method(line_model, **{name: value})


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (replay.Replay, "process_message"),
        (replay.Replay, "_fill"),
        (replay, "log_terms"),
        (sites, "describe"),
    ],
)
@pytest.mark.parametrize("needs_concrete_data", [False, True])
def test_internal_exception_propagates(monkeypatch, owner, name, needs_concrete_data):
    def raise_error(*args):
        raise AttributeError("injected")

    def model(x, y):
        line_model(np.unique(x) if needs_concrete_data else x, y)

    monkeypatch.setattr(owner, name, raise_error)
    with pytest.raises(AttributeError, match="injected"):
        nf.FisherVI(model).run(0, X, Y)


def test_internal_misuse_of_jax_propagates(monkeypatch):
    monkeypatch.setattr(replay, "log_terms", lambda site: jnp.ones(2) + jnp.ones(3))
    with pytest.raises(TypeError, match="broadcast"):
        nf.FisherVI(line_model).run(0, X, Y)


def test_exception_in_user_log_density_is_reported():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("y", nf.Unnormalized(lambda value, mean: {}["key"], mean), obs=y)

    with pytest.raises(nf.ModelError, match="The model raised KeyError"):
        nf.ScoreMatching(model).run(0, Y)


def test_internal_exception_in_enumeration_propagates(monkeypatch):
    def raise_error(*args):
        raise ValueError("injected")

    def model():
        line_model(numpyro.sample("z", dist.Bernoulli(0.5)), 1.0)

    monkeypatch.setattr(enumeration, "tables_of", raise_error)
    with pytest.raises(ValueError, match=r"^injected"):
        nf.FisherVI(model).run(0)
