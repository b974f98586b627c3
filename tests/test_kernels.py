"""Langevin and GibbsWithGradients in NumPyro's MCMC, against enumeration and quadrature."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, Gibbs
from scipy import special, stats
from support import prior_only, regression, regression_data, regression_posterior

import numpyro_fisher as nf
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.core.integrator import Scored, langevin_step
from numpyro_fisher.generation import gibbs


def run(kernel, *args, warmup=500, draws=8000, **options):
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False, **options)
    mcmc.run(jax.random.key(0), *args)
    return mcmc


def assert_means(values, exact):
    """Within 4.5 standard errors, of a chain that is not so slow that any mean would pass."""
    values = np.asarray(values, float).reshape(len(values), -1)
    ess = np.minimum(effective_sample_size(values[None]), len(values))
    assert ess.min() > 100
    np.testing.assert_array_less(
        np.abs(values.mean(0) - np.ravel(exact)), 4.5 * values.std(0) / np.sqrt(ess)
    )


def quartic(x):
    return 1.5 * x**2 - 0.5 * x**4 + 0.4 * x


@pytest.mark.parametrize(
    "options", [{}, {"step_size": 0.3}, {"adjusted": False, "step_size": 0.03}]
)
def test_langevin_samples_a_quartic(options):
    mcmc = run(nf.Langevin(prior_only(nf.Unnormalized(quartic)), **options), draws=60_000)
    x, grid = np.array(mcmc.get_samples()["x"]), np.linspace(-5, 5, 2001)
    powers = np.arange(1, 5)
    assert_means(x[:, None] ** powers, special.softmax(quartic(grid)) @ grid[:, None] ** powers)


@given(st.integers(0, 10**6))
@settings(max_examples=20, deadline=None, derandomize=True)
def test_a_langevin_step_is_equation_2_4_with_its_metropolis_ratio(seed):
    rng = np.random.default_rng(seed)
    (x, noise), step = rng.normal(size=(2, 3)), rng.uniform(0.01, 0.5)

    def evaluate(x):
        return Scored(x, quartic(x).sum(), 3 * x - 2 * x**3 + 0.4)

    def log_proposal(start, end):
        return stats.norm.logpdf(
            end.position, start.position + step * start.score, np.sqrt(2 * step)
        ).sum()

    start = evaluate(x)
    end, log_ratio = langevin_step(evaluate, Gaussian(0, np.ones(3)), start, noise, step)
    np.testing.assert_allclose(end.position, x + step * start.score + np.sqrt(2 * step) * noise)
    exact = (
        end.log_density - start.log_density + log_proposal(end, start) - log_proposal(start, end)
    )
    assert log_ratio == pytest.approx(exact)


def test_langevin_adapts_to_raw_units_and_constraints_in_vectorised_chains():
    def model():
        numpyro.sample("wide", dist.Normal(3e3, 1e3))
        numpyro.deterministic("twice", 2 * numpyro.sample("narrow", dist.Normal(0.02, 1e-3)))
        numpyro.sample("positive", dist.Gamma(3.0, 1.0))

    mcmc = run(nf.Langevin(model), num_chains=4, chain_method="vectorized", draws=4000)
    draws = nf.Posterior.from_mcmc(mcmc).get_samples()
    assert_means(np.c_[draws["wide"], draws["twice"], draws["positive"]], [3e3, 0.04, 3])


def test_langevin_is_a_block_of_gibbs():
    def model(x, y):
        regression(x, y)
        numpyro.sample("other", dist.Normal(1.0, 2.0))

    x, y = regression_data()
    draws = run(Gibbs([(nf.Langevin(model), ["beta"]), (NUTS(model), None)]), x, y).get_samples()
    assert_means(draws["beta"], regression_posterior(x, y)[0])


@pytest.mark.parametrize(
    ("density", "options", "cause"),
    [
        (dist.Normal(), {"adjusted": False, "step_size": 1.5, "decay": 0}, "bias"),
        (nf.Unnormalized(quartic), {"adjusted": False, "step_size": 5.0}, "never moved|diverged"),
        (nf.Unnormalized(lambda x: 0.0 * x), {}, "normalised"),
    ],
)
def test_a_failed_langevin_run_is_not_trusted(density, options, cause):
    mcmc = run(nf.Langevin(prior_only(density), **options), draws=2000)
    with pytest.warns(nf.FitWarning, match=cause):
        nf.Posterior.from_mcmc(mcmc)


FIELD = np.linspace(-0.4, 0.3, 9).reshape(3, 3)


def neighbours(x, product):
    return product(x[1:], x[:-1]).sum() + product(x[:, 1:], x[:, :-1]).sum()


def ising(z):
    spins = 2 * z - 1
    return 0.35 * neighbours(spins, jnp.multiply) + (FIELD * spins).sum()


def potts(z):
    return 0.9 * neighbours(z, jnp.equal) + 0.3 * z[0, 0]


def selection(z):
    x = np.random.default_rng(0).normal(size=(12, 8)) + 0.3
    return -jnp.sum((x @ (z - np.array([1, 1, 0.5, 0.5, 0.5, 0.4, 0, 0]))) ** 2) / 8


def at_most_two(z):
    return jnp.where(z.sum() <= 2, z[0] * 1.0, -jnp.inf)


@pytest.mark.parametrize(
    ("energy", "shape", "levels", "options", "method"),
    [
        (ising, (3, 3), 2, {}, "gradient"),
        (ising, (3, 3), 2, {"single_flip": True}, "gradient"),
        (potts, (2, 3), 3, {}, None),
        (potts, (2, 3), 3, {"single_flip": True}, None),
        (selection, (8,), 2, {}, "gradient"),
        (at_most_two, (6,), 2, {}, None),
    ],
)
def test_gibbs_leaves_its_target_invariant(energy, shape, levels, options, method):
    def model():
        z = numpyro.sample("z", dist.DiscreteUniform(0, levels - 1).expand(shape).to_event())
        numpyro.factor("energy", energy(z))

    def compute_energies(states):
        return np.array(jax.jit(jax.vmap(energy))(states), float)

    def features(states):
        marks = (states.reshape(len(states), -1, 1) == np.arange(1, levels)).reshape(
            len(states), -1
        )
        return np.c_[marks, marks[:, 1:] == marks[:, :-1], compute_energies(states).clip(-1e3)]

    states = np.array(list(itertools.product(range(levels), repeat=np.prod(shape)))).reshape(
        -1, *shape
    )
    exact = special.softmax(compute_energies(states)) @ features(states)
    kernel = nf.GibbsWithGradients(model, **options)
    mcmc = run(kernel, draws=60_000 if options else 20_000)
    assert_means(features(np.array(mcmc.get_samples()["z"])), exact)
    assert method in (None, kernel.methods(mcmc.last_state)["z"])


Y = np.random.default_rng(0).normal(np.repeat([-1.0, 0, 2], 20))


def test_a_site_that_indexes_gets_exact_conditionals_and_a_posterior(tmp_path):
    means, weights = jnp.array([-1.0, 0, 2]), np.array([0.2, 0.5, 0.3])

    def model(y):
        with numpyro.plate("rows", len(y)):
            z = numpyro.sample("z", dist.Categorical(weights))
            numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", means[z])), obs=y)

    kernel = nf.GibbsWithGradients(model)
    mcmc = run(kernel, Y, draws=1000, num_chains=2, chain_method="sequential")
    fit = nf.Posterior.from_mcmc(mcmc, Y)
    chances = special.softmax(np.log(weights) + stats.norm.logpdf(Y[:, None], means), 1)
    assert kernel.methods(mcmc.last_state) == {"z": "aligned terms"}
    assert_means(fit.get_samples()["mean"], chances @ means)
    assert_means(fit.predict(0)["y"], chances @ means)
    fit.save(tmp_path / "fit.nc")
    assert nf.load(tmp_path / "fit.nc").to_inference_data().log_likelihood["y"].shape == (
        2,
        1000,
        60,
    )


def test_gibbs_with_gradients_beside_nuts():
    def model(y):
        shift = numpyro.sample("shift", dist.Normal(1.0, 1.0))
        z = numpyro.sample("z", dist.Bernoulli(0.4).expand([len(y)]).to_event(1))
        numpyro.sample("y", dist.Normal(shift * z).to_event(1), obs=y)

    y, grid = Y[20:], np.linspace(-3, 6, 1000)[:, None]
    on, off = 0.4 * stats.norm.pdf(y, grid), 0.6 * stats.norm.pdf(y)
    weights = special.softmax(np.log(on + off).sum(1) - (grid[:, 0] - 1) ** 2 / 2)
    draws = run(
        Gibbs([(nf.GibbsWithGradients(model), ["z"]), (NUTS(model), None)]), y
    ).get_samples()
    assert_means(np.c_[draws["shift"], draws["z"]], weights @ np.c_[grid, on / (on + off)])


@pytest.mark.parametrize("single_flip", [False, True])
def test_a_move_that_gains_hundreds_of_nats_is_taken(single_flip):
    def model():
        z = numpyro.sample("z", dist.Bernoulli(0.5).expand([4]))
        numpyro.sample("y", dist.Normal(z[:2].sum(), 0.03), obs=1.0)

    kernel = nf.GibbsWithGradients(model, single_flip=single_flip)
    z = run(kernel, draws=50, num_chains=16, chain_method="vectorized").get_samples()["z"]
    assert (z[:, :2].sum(1) == 1).all()


def test_a_support_that_another_block_moves_is_refused():
    def model():
        numpyro.sample("b", dist.Uniform(0.0, 1.0 + numpyro.sample("z", dist.Bernoulli(0.5))))

    with pytest.raises(nf.ModelError, match="'b' depends on 'z'"):
        run(Gibbs([(nf.GibbsWithGradients(model), ["z"]), (nf.Langevin(model), None)]))


def test_chains_frozen_in_different_states_are_not_trusted():
    model = prior_only(
        nf.Unnormalized(
            lambda z: (2.0 * z - 1).sum() ** 2, event_shape=21, support=dist.constraints.boolean
        )
    )
    mcmc = run(nf.GibbsWithGradients(model), draws=200, num_chains=8, chain_method="vectorized")
    with pytest.warns(nf.FitWarning, match="disagree on 'x'"):
        nf.Posterior.from_mcmc(mcmc)


def test_a_slow_site_is_named(monkeypatch):
    def model():
        z = numpyro.sample("z", dist.DiscreteUniform(0, 2).expand([6, 6]))
        numpyro.factor("energy", 2.0 * neighbours(z, jnp.equal))

    monkeypatch.setattr(gibbs, "_SLOW", 50)
    with pytest.warns(nf.FitWarning, match="'z' has no useful gradient"):
        jax.block_until_ready(run(nf.GibbsWithGradients(model), warmup=100, draws=10).get_samples())


@pytest.mark.parametrize(
    ("kernel", "density", "cause"),
    [
        (nf.Langevin, dist.Bernoulli(0.5), "'x' is discrete"),
        (nf.GibbsWithGradients, dist.Normal(), "'x' is continuous"),
        (nf.GibbsWithGradients, dist.Poisson(3.0), "'x' has no fixed, finite"),
        (nf.Langevin, nf.Unnormalized(lambda x: x * jnp.nan), "no finite density"),
    ],
)
def test_a_site_of_the_wrong_kind_is_refused(kernel, density, cause):
    with pytest.raises(nf.ModelError, match=cause):
        run(kernel(prior_only(density)))


def test_the_fisher_divergence_is_the_rate_at_which_noise_shrinks_kl():
    def kl(time):
        p, q = dist.Normal(0.0, jnp.sqrt(1 + time)), dist.Normal(1.0, jnp.sqrt(4 + time))
        return dist.kl_divergence(p, q)

    found = nf.information.fisher_divergence(dist.Normal(), dist.Normal(1.0, 2.0)).value
    assert found == pytest.approx(0.3125)
    assert found == pytest.approx(-float(jax.grad(kl)(0.0)), rel=1e-5)
