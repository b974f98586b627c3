"""Discrete latents summed out of a scan, against a sum over every assignment of them."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import special

import numpyro_fisher as nf

Y = np.array([[0.3, 2.4], [2.9, -0.6], [1.1, 3.2], [-0.2, 1.7]])


def flag(name, chance):
    return sample(name, dist.Bernoulli(chance))


def shared_shift(level, y):
    def step(state, seen):
        state = flag("state", 0.1 + 0.7 * state)
        sample("y", dist.Normal(level + 2 * state + shift), obs=seen)
        return state, None

    shift = flag("shift", 0.3)
    scan(step, 0, y[:, 0])


def outlier_first(level, y):
    def step(state, seen):
        outlier, state = flag("outlier", 0.1), flag("state", 0.1 + 0.7 * state)
        sample("y", dist.Normal(level + 2 * state, 1 + 3 * outlier), obs=seen)
        return state, None

    scan(step, 0, y[:, 0])


def random_resets(level, y):
    def step(state, seen):
        state = flag("state", 0.1 + 0.8 * state * (1 - flag("reset", 0.3)))
        sample("y", dist.Normal(level + 2 * state), obs=seen)
        return state, None

    scan(step, 0, y[:, 0])


def site_outside_the_plate(level, y):
    def step(state, seen):
        with plate("series", 2):
            state = flag("state", 0.1 + 0.7 * state)
            sample("y", dist.Normal(level + 2 * state), obs=seen)
        sample("total", dist.Normal(level), obs=seen.sum())
        return state, None

    scan(step, jnp.zeros(2, int), y)


def second_order(level, y):
    def step(states, seen):
        state = flag("state", 0.1 + 0.5 * states[0] + 0.3 * states[1])
        sample("y", dist.Normal(level + 2 * state + shift), obs=seen)
        return (state, states[0]), None

    shift = flag("shift", 0.3)
    scan(step, (0, 0), y.ravel(), history=2)


def emits_from_the_last_state(level, y):
    def step(last, seen):
        state = flag("state", 0.4)
        sample("y", dist.Normal(level + state + 2 * last), obs=seen)
        return state, None

    scan(step, 0, y[:, 0])


def two_scans(level, y):
    def plain(carry, seen):
        sample("x", dist.Normal(level + shift), obs=seen)
        return carry, None

    shift = flag("shift", 0.3)
    scan(chain(level), 0, y[:, 0])
    scan(plain, 0, y[:, 1])


def chain(level, prefix=""):
    def step(state, seen):
        state = flag(f"{prefix}state", 0.1 + 0.7 * state)
        sample(f"{prefix}y", dist.Normal(level + 2 * state + 0.3 * len(prefix)), obs=seen)
        return state, None

    return step


def backward(level, y):
    sample("after", dist.Normal(3.0 * scan(chain(level), 0, y[:, 0], reverse=True)[0]), obs=2.0)


def continued(level, y):
    scan(chain(level, "next_"), scan(chain(level), 0, y[:, 0])[0], y[:, 1])


def scoped(level, y):
    for prefix, series in zip("ab", y.T, strict=True):
        with handlers.scope(prefix=prefix):
            scan(chain(level), 0, series)


def coupled_with_noise(level, y):
    def step(states, seen):
        first = flag("first", 0.1 + 0.7 * (states[0] ^ states[1]))
        second = flag("second", 0.2 + 0.3 * states[1] + 0.4 * first)
        sample("x", dist.Normal(0.3 * first), obs=seen[1])
        sample("y", dist.Normal(level + first + 2 * second), obs=seen[0])
        return (first, second), None

    scan(step, (0, 1), y)


def with_level(part):
    return lambda y: part(sample("level", dist.Normal()), y)


@pytest.mark.parametrize(
    ("part", "rows", "shapes"),
    [
        (shared_shift, 4, {"shift": (), "state": (4,)}),
        (shared_shift, 2, {"shift": (), "state": (2,)}),
        (outlier_first, 4, {"outlier": (4,), "state": (4,)}),
        (random_resets, 4, {"reset": (4,), "state": (4,)}),
        (site_outside_the_plate, 4, {"state": (4, 2)}),
        (second_order, 4, {"shift": (), "state": (8,)}),
        (emits_from_the_last_state, 4, {"state": (4,)}),
        (two_scans, 4, {"shift": (), "state": (4,)}),
        (continued, 3, {"state": (3,), "next_state": (3,)}),
        (scoped, 4, {"a/state": (4,), "b/state": (4,)}),
        (coupled_with_noise, 4, {"first": (4,), "second": (4,)}),
    ],
)
def test_the_density_is_the_sum_over_all_assignments(part, rows, shapes):
    model, y = with_level(part), Y[:rows]
    fit = nf.FisherVI(model).run(0, y)
    level, sizes = fit.get_samples()["level"][0], [int(np.prod(x)) for x in shapes.values()]

    def joint(bits):
        parts = zip(shapes.items(), jnp.split(bits, np.cumsum(sizes)[:-1]), strict=True)
        values = {name: x.reshape(shape) for (name, shape), x in parts}
        if part is scoped:  # NumPyro gives no values to a scan in a scope
            runs = (partial(scan, chain(level), 0, series) for series in y.T)
            pairs = zip(runs, values.values(), strict=True)
            terms = (log_density(run, (), {}, {"state": x})[0] for run, x in pairs)
            return sum(terms, dist.Normal().log_prob(level))
        return log_density(model, (y,), {}, values | {"level": level})[0]

    assignments = np.array(list(itertools.product((0, 1), repeat=sum(sizes))))
    exact = special.logsumexp(jax.jit(jax.vmap(joint))(assignments))
    assert fit.sample_stats["lp"][0] == pytest.approx(exact, abs=1e-4)


def test_a_state_that_couples_many_chains_is_refused():
    def coupled(level, y):
        def step(state, seen):
            shock = flag("shock", 0.2)
            with plate("series", 2):
                state = flag("state", 0.1 + 0.7 * state)
                sample("y", dist.Normal(level + state + shock), obs=seen)
            return state, None

        scan(step, jnp.zeros(2, int), y)

    with pytest.raises(nf.ModelError, match="'shock' couples the entries of 'series'"):
        nf.FisherVI(with_level(coupled)).run(0, Y)


def test_a_reversed_scan_is_the_forward_one_on_reversed_data():
    def forward(level, y):
        sample("after", dist.Normal(3.0 * scan(chain(level), 0, y[::-1, 0])[0]), obs=2.0)

    ours, theirs = (nf.FisherVI(with_level(x)).run(0, Y) for x in (backward, forward))
    np.testing.assert_allclose(ours.sample_stats["lp"], theirs.sample_stats["lp"], atol=1e-6)
    terms = [fit.to_inference_data().log_likelihood["y"].values for fit in (ours, theirs)]
    np.testing.assert_allclose(*terms, atol=1e-6)


def test_a_sum_that_disagrees_with_a_plain_run_is_refused():
    def last_of_independent_states(level, y):
        def step(_, seen):
            state = flag("state", 0.3)
            sample("y", dist.Normal(level + 2 * state), obs=seen)
            return state, None

        sample("after", dist.Normal(3.0 * scan(step, 0, y[:, 0])[0]), obs=2.0)

    with pytest.raises(nf.ModelError, match="'state' cannot be summed out"):
        nf.FisherVI(with_level(last_of_independent_states)).run(0, Y)


def test_a_scope_leaves_the_latents_of_a_scan_alone():
    def walk(y):
        def step(level, seen):
            level = sample("level", dist.Normal(level, spread))
            sample("y", dist.Normal(level, 0.3), obs=seen)
            return level, None

        spread = sample("spread", dist.LogNormal(0.0, 0.1))
        scan(step, 0.0, y)

    plain, named = (nf.FisherVI(x).run(0, Y[:, 0]) for x in (walk, handlers.scope(walk, "a")))
    np.testing.assert_allclose(named.get_samples()["a/level"], plain.get_samples()["level"])
    np.testing.assert_allclose(named.predict(1)["a/y"], plain.predict(1)["y"])
