"""The global search on arrays, and the concavity analysis that decides what it skips."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import factor, param, sample
from numpyro.contrib.control_flow import scan

from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.model.arguments import bind_as_given
from numpyro_fisher.model.sites import survey
from numpyro_fisher.search.global_search import search_globally
from numpyro_fisher.search.space import SearchSpace

X = np.linspace(-1, 1, 6)


def observe_in_scan(a, b):
    def step(state, y):
        sample("y", dist.Normal(state), obs=y)
        return jnp.sin(state + a), None

    scan(step, b, X)


LIKELIHOODS = {
    "linear": (lambda a, b: dist.Normal(a + b * X), "ab"),
    "bilinear": (lambda a, b: dist.Normal(a * b * X), "ab"),
    "square": (lambda a, b: dist.Normal(a * a + b * X), "b"),
    "reciprocal": (lambda a, b: dist.Normal(b / a * X), "b"),
    "periodic": (lambda a, b: dist.Normal(a * jnp.sin(b * X)), "a"),
    "step": (lambda a, b: dist.Normal(jnp.where(b > X, a, 0.0)), "a"),
    "index": (lambda a, b: dist.Normal((a * X)[b.astype(int)]), "a"),
    "scale": (lambda a, b: dist.Normal(a * X, jnp.exp(b)), "a"),
    "heavy tail": (lambda a, b: dist.Cauchy(a * X), "b"),
    "logit link": (lambda a, b: dist.Bernoulli(jax.nn.sigmoid(a + b * X)), "ab"),
    "guessing rate": (lambda a, b: dist.Bernoulli(0.2 + 0.8 * jax.nn.sigmoid(a * X)), "b"),
    "log link": (lambda a, b: dist.Poisson(2 * jnp.exp(a + b * X)), "ab"),
    "sum of exponentials": (lambda a, b: dist.Poisson(1 + jnp.exp(a * X)), "b"),
    "factor": (lambda a, b: factor("f", jnp.cos(a)), "b"),
    "recurrence": (observe_in_scan, ""),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
@pytest.mark.parametrize("is_param", [False, True])
def test_concavity_is_proved_only_where_it_holds(name, is_param):
    make_likelihood, expected = LIKELIHOODS[name]

    def model():
        a = sample("a", dist.Normal())
        b = param("b", 1.0) if is_param else sample("b", dist.Normal())
        if (likelihood := make_likelihood(a, b)) is not None:
            sample("y", likelihood, obs=np.ones(6, int))

    concave_sites = survey(bind_as_given(model, (), {})).concavity.concave_sites
    assert concave_sites <= set(expected)
    assert is_param or concave_sites == set(expected)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    dim=st.integers(1, 300),
    location=st.floats(4, 11),
    sign=st.sampled_from([-1, 1]),
    seed=st.integers(0, 99),
)
def test_narrow_mode_is_found_among_any_number_of_dimensions(dim, location, sign, seed):
    rng = np.random.default_rng(seed)
    index, location = rng.integers(dim), sign * location

    def evaluate(points):
        offset = (points[:, index] - location) / 0.1
        log_ratio = np.logaddexp(0, (points[:, index] ** 2 - offset**2) / 2)
        gradients = -points.copy()
        gradients[:, index] += -np.expm1(-log_ratio) * (points[:, index] - offset / 0.1)
        return log_ratio - (points**2).sum(1) / 2, gradients

    zeros = np.zeros(dim)
    space = SearchSpace(zeros, zeros + 5, zeros > 0, [np.arange(dim)], [])
    result = search_globally(evaluate, Gaussian(zeros, zeros + 1), space, rng)
    assert result.maxima[0, index] == pytest.approx(location, abs=0.05)
