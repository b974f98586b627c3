"""GibbsWithGradients beside NumPyro's discrete Gibbs sampler, and ScoreModel beside its peers."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import ot
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, DiscreteGibbs
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.impute import KNNImputer

import numpyro_fisher as nf
from benchmarks import harness

KERNELS = {
    "GibbsWithGradients": nf.GibbsWithGradients,
    "DiscreteGibbs": DiscreteGibbs,
    "DiscreteGibbs, modified": lambda model: DiscreteGibbs(model, modified=True),
}


def ising():
    spins = 2 * numpyro.sample("z", dist.Bernoulli(0.5).expand([20, 20])) - 1
    numpyro.factor("energy", 0.3 * (spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1))).sum())


def selection_data():
    """A hundred rows of 200 predictors, whose neighbours have correlation 0.5. Ten are in use."""
    rng, lags = np.random.default_rng(0), np.subtract.outer(np.arange(200), np.arange(200))
    x = rng.multivariate_normal(np.zeros(200), 0.5 ** np.abs(lags), 100)
    effects = rng.choice([-1, 1], 200) * rng.uniform(0.1, 0.4, 200)
    return x, effects, rng.normal(x[:, ::20] @ effects[::20])


X, EFFECTS, Y = selection_data()


def known_effects():
    z = numpyro.sample("z", dist.Bernoulli(0.05).expand([200]))
    numpyro.sample("y", dist.Normal(X @ (z * EFFECTS)), obs=Y)


def summed_out_effects():
    z = numpyro.sample("z", dist.Bernoulli(0.05).expand([200]))
    root = jnp.linalg.cholesky(0.1 * (X * z) @ X.T + jnp.eye(100))
    numpyro.sample("y", dist.MultivariateNormal(0.0, scale_tril=root, validate_args=False), obs=Y)


PROBLEMS = {ising: 20_000, known_effects: 20_000, summed_out_effects: 2000}


def sample(kernel, problem, draws):
    """Timed as a user's run is, with compilation and warm-up."""
    start, sampler = time.perf_counter(), KERNELS[kernel](globals()[problem])
    mcmc = MCMC(sampler, num_warmup=500, num_samples=draws, progress_bar=False)
    mcmc.run(jax.random.key(0))
    z = np.array(mcmc.get_samples()["z"], float).reshape(draws, -1)
    seconds = time.perf_counter() - start
    ess = effective_sample_size(np.c_[z[:, z.std(0) > 0.15], z.sum(1)][None])
    # A chain that alternates has a huge or negative estimate, and counts as independent.
    ess = np.where((ess > 0) & (ess < draws), ess, draws)
    return {
        "Seconds": f"{seconds:.1f}",
        "ESS a second: median, least": f"{np.median(ess) / seconds:.0f}, {ess.min() / seconds:.0f}",
        "Mean entries on": f"{z.sum(1).mean():.1f}",
    }


def discrete():
    harness.show(
        {"Problem": problem.__name__, "Kernel": kernel}
        | harness.fresh(sample, kernel, problem.__name__, draws)
        for problem, draws in PROBLEMS.items()
        for kernel in KERNELS
    )


def modes():
    """Plain Langevin follows the exact score, from NumPyro's usual starts."""
    centres, weights = jnp.array([[-5.0, -5.0], [5.0, 5.0]]), jnp.array([0.2, 0.8])
    mixture = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(centres).to_event(1))
    kernel = nf.Langevin(lambda: numpyro.sample("x", mixture), adjusted=False, step_size=0.1)
    mcmc = MCMC(
        kernel,
        num_warmup=2000,
        num_samples=1,
        num_chains=2000,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0))
    found = {"Plain Langevin": [mcmc.get_samples()["x"]], "ScoreModel": []}
    for seed in range(3):
        rows = mixture.sample(jax.random.key(seed), (2000,))
        found["ScoreModel"].append(nf.ScoreModel().run(seed, rows).sample(seed, 4000))
    harness.show(
        {
            "Method": name,
            "Weight of the lighter mode": ", ".join(f"{(x.sum(1) < 0).mean():.3f}" for x in runs),
        }
        for name, runs in found.items()
    )


def digits():
    rng = np.random.default_rng(1)
    held_out, train = np.split(rng.permutation(load_digits().data), [360])
    networks = {}
    for seed in range(3):
        start = time.perf_counter()
        networks[f"ScoreModel, seed {seed}"] = network = nf.ScoreModel().run(seed, train)
        print(f"{network}\nTrained in {time.perf_counter() - start:.0f} s\n")
    sliced = partial(ot.sliced_wasserstein_distance, n_projections=2000, seed=0)
    sources = {name: network.sample(1, 5000) for name, network in networks.items()} | {
        "Fitted Gaussian": rng.multivariate_normal(train.mean(0), np.cov(train.T), 5000),
        "Held-out rows": held_out,
    }
    harness.show(
        {
            "Rows": name,
            "Sliced W2 from held-out rows": f"{sliced(rows, held_out):.3f}",
            "To the nearest training row: 5%, 50%": "{:.1f}, {:.1f}".format(
                *np.quantile(cdist(rows, train).min(1), [0.05, 0.5])
            ),
        }
        for name, rows in sources.items()
    )
    table = []
    for name, lost in {
        "30% at random": rng.random((360, 64)) < 0.3,
        "Lower half": np.tile(np.arange(64) >= 32, (360, 1)),
    }.items():
        gappy = np.where(lost, np.nan, held_out)
        filled = {label: network.inpaint(1, gappy) for label, network in networks.items()}
        for k in (1, 5, 10):
            filled[f"{k} nearest"] = (
                KNNImputer(n_neighbors=k, weights="distance").fit(train).transform(gappy)
            )
        table.append(
            {"Missing": name}
            | {n: f"{((x - held_out)[lost] ** 2).mean():.2f}" for n, x in filled.items()}
        )
    harness.show(table)


if __name__ == "__main__":
    harness.main(discrete, modes, digits)
