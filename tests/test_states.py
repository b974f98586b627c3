"""Predictions that depend on summed-out states, against Bayes' rule and the forward filter."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

import numpyro_fisher as nf

MOVES, LEVELS = np.array([[0.95, 0.05], [0.2, 0.8]]), np.array([0.0, 3.0])
SERIES = np.array([[0.1, 2.9], [-0.4, 3.3], [1.4, 0.2], [3.1, 1.6], [2.2, -0.3]])


def known_noise():
    return sample("noise", dist.Normal(1.0, 1e-6))


def assert_shares(events, exact):
    error = np.sqrt(exact * (1 - exact) / len(events))
    assert np.all(np.abs(events.mean(0) - exact) <= 4 * error + 1e-3), (events.mean(0), exact)


def smoothed(series, future):
    """The chance of the second state at each step."""
    likelihoods = np.vstack([stats.norm.pdf(series[:, None], LEVELS), np.ones((future, 2))])
    forward, backward = [np.array([1.0, 0.0])], [np.ones(2)]
    for early, late in zip(likelihoods, likelihoods[::-1], strict=True):
        forward.append(forward[-1] @ MOVES * early)
        backward.insert(0, MOVES @ (late * backward[0]))
    joint = np.array(forward[1:]) * backward[1:]
    return joint[:, 1] / joint.sum(1)


def test_an_open_site_follows_the_class_that_the_passed_data_implies():
    def model(x, y=None):
        noise = known_noise()
        with plate("row", len(x)):
            level = jnp.asarray(LEVELS)[sample("class", dist.Bernoulli(0.3))]
            x = sample("x", dist.Normal(level, noise), obs=x)
            sample("y", dist.Normal(x + 10 * level, 0.1), obs=y)

    new = np.array([-1.0, 1.5, 2.0, 4.0])
    fit = nf.FisherVI(model).run(0, np.array([0.0, 3.0]), np.array([0.0, 33.0]))
    predicted = fit.predict(1, new)
    odds = 3 / 7 * stats.norm.pdf(new, 3) / stats.norm.pdf(new)
    assert_shares(predicted["class"], odds / (1 + odds))
    np.testing.assert_allclose(predicted["y"], new + 30 * predicted["class"], atol=0.6)


def hidden_markov(y, future=0):
    def step(state, seen, prefix=""):
        with plate("series", y.shape[1]):
            state = sample(f"{prefix}state", dist.Categorical(jnp.asarray(MOVES)[state]))
            sample(f"{prefix}y", dist.Normal(jnp.asarray(LEVELS)[state], noise), obs=seen)
        return state, None

    noise = known_noise()
    state, _ = scan(step, jnp.zeros(y.shape[1], int), y)
    if future:
        scan(partial(step, prefix="next_"), state, None, length=future)


@pytest.mark.parametrize("history", [SERIES, SERIES[:3, ::-1], SERIES[3:4, :1]])
def test_a_forecast_starts_from_the_states_that_its_history_implies(history):
    predicted = nf.FisherVI(hidden_markov).run(0, SERIES).predict(1, history, future=3)
    exact = np.column_stack([smoothed(series, 3) for series in history.T])
    assert_shares(np.hstack([predicted["state"], predicted["next_state"]]), exact)
    residuals = predicted["next_y"] - LEVELS[predicted["next_state"]]
    assert stats.kstest(residuals.ravel(), "norm").pvalue > 1e-3


def test_a_reversed_scan_keeps_each_state_beside_its_data():
    def model(x, y=None):
        def step(state, seen):
            state = sample("state", dist.Categorical(jnp.asarray(MOVES)[state]))
            sample("x", dist.Normal(jnp.asarray(LEVELS)[state], noise), obs=seen[0])
            sample("y", dist.Normal(state, 0.01), obs=seen[1])
            return state, None

        noise = known_noise()
        scan(step, 0, (x, y), reverse=True)

    predicted = nf.FisherVI(model).run(0, np.zeros(2), np.zeros(2)).predict(1, SERIES[:, 1])
    # NumPyro stacks the sites of a reversed scan from the last input.
    assert_shares(predicted["y"] > 0.5, smoothed(SERIES[::-1, 1], 0))


def test_a_shared_latent_beside_a_chain_is_drawn_from_its_posterior():
    def model(y):
        def step(state, seen):
            state = sample("state", dist.Categorical(jnp.asarray(MOVES)[state]))
            sample("y", dist.Normal(jnp.asarray(LEVELS)[state] + shift, noise), obs=seen)
            return state, None

        noise, shift = known_noise(), sample("shift", dist.DiscreteUniform(1, 2))
        deterministic("is_high", shift == 2)
        scan(step, 0, y)

    def evidence(series):
        forward = np.array([1.0, 0.0])
        for value in series:
            forward = forward @ MOVES * stats.norm.pdf(value, LEVELS)
        return forward.sum()

    y = SERIES[:, 0] + 1.5
    low, high = evidence(y - 1), evidence(y - 2)
    assert_shares(nf.FisherVI(model).run(0, y).predict(1)["is_high"], high / (low + high))


def test_two_chains_are_replicated_but_not_forecast():
    def model(y, future=0):
        def step(states, seen):
            moves = (dist.Categorical(jnp.asarray(MOVES)[state]) for state in states)
            first, second = map(sample, ("first", "second"), moves, strict=False)
            sample("y", dist.Normal(first + 2.0 * second, noise), obs=seen)
            return (first, second), None

        noise = known_noise()
        (first, _), _ = scan(step, (0, 0), y)
        if future:
            sample("next", dist.Normal(first))

    fit = nf.FisherVI(model).run(0, SERIES[:, 0])
    assert_shares(fit.predict(1)["first"][:, 0], MOVES[0, 1])
    with pytest.raises(nf.ModelError, match=r"'first'.*one discrete site"):
        fit.predict(1, SERIES[:, 0], future=2)


def test_a_log_likelihood_lets_the_model_read_what_a_site_returns():
    def model(y):
        def step(carry, seen):
            state = sample("state", dist.Categorical(jnp.asarray(MOVES)[carry[0]]))
            mean = carry[1] + jnp.asarray(LEVELS)[state]
            return (state, sample("y", dist.Normal(mean, noise), obs=seen)), None

        noise = known_noise()
        scan(step, (0, 0.0), y)

    steps = SERIES[:, 0]
    found = nf.FisherVI(model).run(0, steps.cumsum()).to_inference_data().log_likelihood["y"]
    chance = smoothed(steps[:-1], 1)[-1]
    last = stats.norm.pdf(steps[-1], LEVELS) @ [1 - chance, chance]
    np.testing.assert_allclose(found[..., -1], np.log(last), atol=1e-3)
