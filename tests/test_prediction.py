"""New rows get new latents and the fitted encoding, and series continue."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.handlers import condition

import numpyro_fisher as nf
from numpyro_fisher.core.compilation import float64
from numpyro_fisher.model.density import read_model
from numpyro_fisher.results.sources import ModelSource

X = np.array([0.5, 2.0, 1.0, 4.0, 3.0, 2.5, 0.2, 1.5])
NEW_X = np.array([3.5, 0.7, 2.2])
FRAME = pd.DataFrame({"site": list("bacabcab"), "x": X})
NOISE = 1e-6


def create_posterior(model, *args, draw_count=2, **values):
    """A posterior near the given latents, which costs no fit."""
    with float64():
        fitted, _ = read_model(model, args, {})
    rng = np.random.default_rng(0)
    samples = {
        name: values.get(name, 1.0) + NOISE * rng.normal(size=(draw_count, *site.shape))
        for name, site in fitted.survey.latent.items()
    }
    options = {"method": "", "num_gradients": 0, "num_chains": 1, "statistics": {}}
    return nf.Posterior(
        verdict=nf.Verdict("mcmc"), samples=samples, source=ModelSource(fitted), **options
    )


def create_model(compute_mean):
    def model(x, y=None):
        b = sample("b", dist.Normal().expand([3]))
        sample("y", dist.Normal(compute_mean(b, x), NOISE), obs=y)

    return model


def assert_predicts(predicted, expected):
    np.testing.assert_allclose(predicted["y"][0], expected, atol=1e-3)


def centered_model(x, y=None):
    with plate("row", len(x)):
        sample("y", dist.Normal(sample("effect", dist.Normal(x, 2.0)), NOISE), obs=y)


def noncentered_model(x, y=None):
    effect = sample("effect", dist.Normal().expand(x.shape).to_event(1))
    sample("y", dist.Normal(x + 2 * effect, NOISE), obs=y)


def fixed_size_model(x, y=None):
    with plate("row", 8):
        sample("y", dist.Normal(x + 2 * sample("effect", dist.Normal()), NOISE), obs=y)


def scanned_model(x, y=None):
    def step(_, row):
        sample("y", dist.Normal(sample("effect", dist.Normal(row[0], 2.0)), NOISE), obs=row[1])
        return None, None

    scan(step, None, (x, y))


@pytest.mark.parametrize(
    ("model", "new_x"),
    [
        (centered_model, X + 1),
        (noncentered_model, NEW_X[:1]),
        (fixed_size_model, X + 1),
        (scanned_model, NEW_X),
    ],
)
def test_row_latents_are_redrawn_for_new_rows(model, new_x):
    residuals = create_posterior(model, X, X, draw_count=2000).predict(0, new_x)["y"] - new_x
    np.testing.assert_allclose(residuals.mean(0), 0, atol=0.2)
    np.testing.assert_allclose(residuals.std(0), 2, atol=0.15)


def test_fitted_rows_and_same_units_keep_their_latents():
    fit = create_posterior(noncentered_model, X, X, effect=X)
    assert_predicts(fit.predict(0, X), 3 * X)
    assert_predicts(fit.predict_same_units(0, X + 1), 3 * X + 1)
    assert_predicts({"y": fit.predict(0, np.r_[X, NEW_X])["y"][:, :8]}, 3 * X)
    with pytest.raises(nf.ModelError, match="'effect' was fitted with shape"):
        fit.predict_same_units(0, NEW_X)


ENCODINGS = {
    "factorize": lambda b, d: b[pd.factorize(d["site"])[0]],
    "dummies": lambda b, d: pd.get_dummies(d["site"]).to_numpy(float) @ b,
    "maximum": lambda b, d: b[1] * (d["x"] / d["x"].max()).to_numpy(),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_random_subsets_get_fitted_encoding(name):
    b, rng = np.array([1.0, 2.0, 3.0]), np.random.default_rng(0)
    fit = create_posterior(create_model(ENCODINGS[name]), FRAME, X, b=b)
    for _ in range(2):
        rows = rng.choice(8, 2)
        assert_predicts(fit.predict(0, FRAME.iloc[rows]), ENCODINGS[name](b, FRAME)[rows])
    with pytest.raises(nf.ModelError):
        fit.predict(0, pd.DataFrame({"site": ["a", "b", "aa"], "x": 9.0}))


STANDARDIZATIONS = {
    "mean": lambda b, x: b[0] * (x - x.mean()) / x.std(),
    "latent mean": lambda b, x: b[0] * x - (b[0] * x).mean(),
    "knots": lambda b, x: np.maximum(x[:, None] - np.quantile(x, [0.2, 0.5, 0.8]), 0) @ b,
    "rank": lambda b, x: b[0] * np.argsort(np.argsort(-x)),
    "with lag": lambda b, x: b[0] * (x - x.mean()) + b[1] * jnp.append(0, x[:-1]),
    "fraction of length": lambda b, x: b[0] * np.linspace(0, 1, len(x)) + x,
}


@pytest.mark.parametrize("name", STANDARDIZATIONS)
def test_standardization_inside_model_is_rejected(name):
    fit = create_posterior(create_model(STANDARDIZATIONS[name]), X, X)
    for new_x in (NEW_X, np.r_[X, NEW_X]):
        with pytest.raises(nf.ModelError, match="encodes or standardises 'x'"):
            fit.predict(0, new_x)


SERIES = {
    "lag": lambda b, x: b[0] * x + b[1] * jnp.append(0, x[:-1]),
    "backward": lambda b, x: jnp.cumsum(b[0] * x[::-1])[::-1],
}


@pytest.mark.parametrize("name", SERIES)
def test_series_starts_at_its_own_first_row(name):
    fit = create_posterior(create_model(SERIES[name]), X, X)
    assert_predicts(fit.predict(0, NEW_X), SERIES[name](np.ones(3), NEW_X))


def test_group_level_predictor_may_be_standardized():
    def model(group, u, y=None):
        with plate("group", len(u)):
            effect = sample("effect", dist.Normal())
        sample("y", dist.Normal((effect + u - u.mean())[group], NOISE), obs=y)

    fit = create_posterior(model, np.arange(8) % 3, NEW_X, X)
    assert_predicts(fit.predict(0, np.array([2, 0]), NEW_X), 1 + NEW_X[[2, 0]] - NEW_X.mean())


def test_random_walk_is_continued_but_not_redrawn():
    def model(x, y=None):
        level = sample("level", dist.GaussianRandomWalk(0.01, len(x)))
        sample("y", dist.Normal(level + x, NOISE), obs=y)

    fit = create_posterior(model, X, X, level=X)
    np.testing.assert_allclose(fit.predict(0, np.r_[X, 5])["y"][0], np.r_[2 * X, 6.5], atol=0.05)
    with pytest.raises(nf.ModelError, match=r"'level'.*series"):
        fit.predict(0, X + 1)


def compute_kernel(x, other):
    return np.exp(-np.abs(x[:, None] - other))


@pytest.mark.parametrize("is_centered", [True, False])
def test_gaussian_process_is_conditional_on_fitted_values(is_centered):
    def model(x, y=None):
        covariance = sample("variance", dist.HalfNormal()) * compute_kernel(x, x)
        if is_centered:
            f = sample("f", dist.MultivariateNormal(0.0, covariance))
        else:
            f = jnp.linalg.cholesky(covariance) @ sample("z", dist.Normal().expand(x.shape))
        sample("y", dist.Normal(f, NOISE), obs=y)

    kernel = compute_kernel(X, X)
    z = np.linalg.solve(np.linalg.cholesky(kernel), X)
    predicted = create_posterior(model, X, X, draw_count=1000, f=X, z=z).predict(0, NEW_X)["y"]
    expected = compute_kernel(NEW_X, X) @ np.linalg.solve(kernel, X)
    np.testing.assert_allclose(predicted.mean(0), expected, atol=0.1)


def test_row_latent_that_prior_draws_cannot_represent_is_rejected():
    def measurement_model(x, y=None):
        true_x = sample("true_x", dist.Normal().expand(x.shape))
        sample("x", dist.Normal(true_x), obs=x)
        sample("y", dist.Normal(true_x), obs=y)

    def penalized_model(x, y=None):
        effect = sample("effect", dist.Normal().expand(x.shape))
        factor("smoothness", -jnp.sum(jnp.diff(effect) ** 2))
        sample("y", dist.Normal(x + effect), obs=y)

    for model, message in [(measurement_model, "cannot condition"), (penalized_model, "factor")]:
        with pytest.raises(nf.ModelError, match=message):
            create_posterior(model, X, X).predict(0, NEW_X)


def test_empty_broadcast_and_out_of_range_arguments_are_rejected():
    model = create_model(lambda b, data: b[data["group"]] * data["x"])
    fit = create_posterior(model, {"group": np.arange(8) % 3, "x": X}, X)
    for group, x, message in [
        (np.zeros(0, int), X[:0], "empty"),
        (np.array([1]), NEW_X, "length 1"),
        (np.array([3]), X[:1], "index 3"),
        (np.array([-1]), X[:1], "holds -1"),
    ]:
        with pytest.raises(nf.ModelError, match=message):
            fit.predict(0, {"group": group, "x": x})


def test_fit_without_observed_site_notes_that_it_is_the_prior():
    assert "prior" in create_posterior(centered_model, X).verdict.notes[0]
    assert not create_posterior(centered_model, X, X).verdict.notes


def test_rows_may_be_a_list_of_labels_or_a_later_axis():
    model = create_model(lambda b, labels: b[np.unique(labels, return_inverse=True)[1]])
    fit = create_posterior(model, list(FRAME["site"]), X, b=np.arange(3.0))
    assert_predicts(fit.predict(0, ["c"]), [2.0])
    model = create_model(lambda b, x: b @ (x - x.mean(1, keepdims=True)))
    with pytest.raises(nf.ModelError, match="standardises"):
        create_posterior(model, np.tile(X, (3, 1)), X).predict(0, np.ones((3, 2)))


def test_forecast_rejects_history_beyond_the_fitted_states():
    def model(y, future=0):
        def step(level, _):
            level = sample("level", dist.Normal(level))
            sample("y", dist.Normal(level))
            return level, None

        with condition(data={"y": y}):
            scan(step, 0.0, None, length=len(y) + future)

    with pytest.raises(nf.ModelError, match="cannot condition"):
        create_posterior(model, X).predict(0, np.r_[X, 9.0], future=2)


def test_mask_of_missing_outcomes_does_not_hide_an_unseen_group():
    def model(group, y):
        sample(
            "y",
            dist.Normal(sample("b", dist.Normal().expand([3]))[group]).mask(~jnp.isnan(y)),
            obs=y,
        )

    with pytest.raises(nf.ModelError, match="index 3"):
        create_posterior(model, np.arange(8) % 3, X).predict(
            0, np.array([0, 3]), np.full(2, np.nan)
        )


def test_other_columns_are_not_read_by_position():
    frame = pd.DataFrame(np.tile(X, (3, 1)).T, columns=list("abc"))
    fit = create_posterior(create_model(lambda b, x: x.to_numpy() @ b), frame, X)
    with pytest.raises(nf.ModelError, match="'d' instead of the fitted 'c'"):
        fit.predict(0, frame.rename(columns={"c": "d"}))


def test_same_units_keep_their_discrete_latents():
    def model(x, y=None):
        slope = sample("slope", dist.Normal())
        with plate("row", len(x)):
            mean = slope * x + 10 * sample("label", dist.Bernoulli(0.5))
            sample("y", dist.Normal(mean, 1e-4), obs=y)

    y = X + 10 * (X > 1)
    assert_predicts(create_posterior(model, X, y).predict_same_units(0, X + 1), y + 1)
