"""ScoreMatching and GradientEM return the global maximum, or do not trust their result."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import param, plate, sample
from numpyro.distributions import constraints

import numpyro_fisher as nf
from numpyro_fisher.expectation.conditional import Node

METHODS = [nf.ScoreMatching, nf.GradientEM]


def fit_model(method, model, x, y, **options):
    """One missing value makes GradientEM use its own solver."""
    is_missing = (np.arange(len(y)) == 5) & (method is nf.GradientEM)
    return method(model, **options).run(0, x, np.where(is_missing, np.nan, y))


def compute_sinusoid(t, shape=()):
    a, b = (sample(name, dist.Normal(0, 2).expand(shape)) for name in "ab")
    phase = t[:, None] * sample("frequency", dist.Uniform(0, 3).expand(shape))
    return (a * jnp.sin(phase) + b * jnp.cos(phase)).sum(1)


def sinusoid(t, y):
    sample("y", dist.Normal(compute_sinusoid(t), sample("noise", dist.HalfNormal())), obs=y)


def unnormalized_sinusoid(t, y):
    mean, precision = compute_sinusoid(t), sample("precision", dist.HalfNormal())
    with plate("row", len(t)):
        sample("y", nf.Unnormalized(lambda v, m: -precision * (v - m) ** 2, mean), obs=y)


def sinusoid_with_group_effects(t, y):
    effects = sample("effects", dist.Normal().expand([260]))[np.arange(len(t)) % 260]
    sample("y", dist.Normal(compute_sinusoid(t) + effects, 0.3), obs=y)


def simulate_sinusoid(row_count, frequency):
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 30, row_count)
    return t, np.sin(frequency * t + 1) + 0.3 * rng.normal(size=row_count)


@pytest.mark.parametrize(
    ("method", "model", "row_count"),
    [
        (nf.GradientEM, sinusoid, 200),
        (nf.ScoreMatching, unnormalized_sinusoid, 200),
        (nf.ScoreMatching, sinusoid_with_group_effects, 1040),  # by conjugate gradients
    ],
)
def test_frequency_is_found(method, model, row_count):
    fit = fit_model(method, model, *simulate_sinusoid(row_count, 2.45))
    assert fit.params["frequency"] == pytest.approx(2.45, abs=0.02)


def test_several_frequencies_are_found():
    def model(t, y):
        sample(
            "y", dist.Normal(compute_sinusoid(t, (3,)), sample("noise", dist.HalfNormal())), obs=y
        )

    rng = np.random.default_rng(2)
    t, expected = rng.uniform(0, 50, 300), np.array([0.57, 1.47, 2.6])
    y = np.sin(t[:, None] * expected + [1, 2, 3]) @ [1, 0.5, 0.3] + 0.3 * rng.normal(size=300)
    fit = fit_model(nf.ScoreMatching, model, t, y)
    np.testing.assert_allclose(np.sort(fit.params["frequency"]), expected, atol=0.02)


def bump(x, y):
    height, location = sample("height", dist.Normal(0, 5)), sample("location", dist.Normal(0, 10))
    mean = height * jnp.exp(-(((x - location) / sample("width", dist.HalfNormal())) ** 2))
    sample("y", dist.Normal(mean, sample("noise", dist.HalfNormal())), obs=y)


@pytest.mark.parametrize(("height", "location"), [(3, 83), (-3, 41)])
def test_narrow_bump_outside_prior_range_is_found(height, location):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 100, 500)
    y = height * np.exp(-(((x - location) / 0.7) ** 2)) + 0.5 * rng.normal(size=500)
    fit = fit_model(nf.ScoreMatching, bump, x, y)
    assert fit.params["location"] == pytest.approx(location, abs=0.3)


def test_change_point_far_from_initial_value_is_found():
    def model(year, y):
        step = param("size", 1.0) * jax.nn.sigmoid((year - param("year", 0.0)) / 2)
        sample("y", dist.Normal(step, param("noise", 1.0, constraint=constraints.positive)), obs=y)

    year = np.arange(1800.0, 2020)
    y = -2 * (year > 1871) + 0.5 * np.random.default_rng(0).normal(size=220)
    assert fit_model(nf.GradientEM, model, year, y).params["year"] == pytest.approx(1871, abs=3)


@pytest.mark.parametrize("method", METHODS)
def test_comparable_maximum_is_untrusted(method):
    """The data has two frequencies of equal amplitude, and the model has one."""
    t = np.arange(200) * np.pi / 20
    y = np.sin(0.8 * t) + np.sin(2.2 * t) + 0.01 * np.random.default_rng(0).normal(size=200)
    with pytest.warns(nf.FitWarning, match="another maximum in .*'frequency'"):
        fit_model(method, sinusoid, t, y)


def test_unresolved_oscillation_is_untrusted():
    t, y = simulate_sinusoid(200, 2.45)
    with pytest.warns(nf.FitWarning, match="oscillates in 'frequency'"):
        fit_model(nf.ScoreMatching, sinusoid, 1e5 * t, y)


def test_small_mixture_components_are_recovered(monkeypatch):
    """From one poor start, so that only the global search can separate them."""

    def model(y):
        weights = sample("weights", dist.Dirichlet(jnp.ones(4)))
        means = sample("means", dist.Normal(0, 20).expand([4, 2]).to_event(2))
        with plate("row", len(y)):
            label = sample("label", dist.Categorical(weights))
            sample("y", dist.Normal(means[label]).to_event(1), obs=y)

    expected, labels = (
        8.0 * np.array([[0, 0], [2, 1], [3, 2], [4, 3]]),
        np.repeat(range(4), [150, 30, 10, 10]),
    )
    y = expected[labels] + np.random.default_rng(0).normal(size=(200, 2))

    def guess_merged_labels(joint, units, *_):
        hidden = np.where(labels == 0, np.arange(200) % 3, 3).astype(float)
        return [Node(hidden, np.ones(units.count), 0)]

    monkeypatch.setattr("numpyro_fisher.estimation.em.fitting.guesses", guess_merged_labels)
    means = nf.GradientEM(model).run(0, y).params["means"]
    np.testing.assert_allclose(means[np.argsort(means[:, 0])], expected, atol=1)
