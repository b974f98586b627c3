"""Models with gaps or latent variables, their data, and independent answers."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scored_models import positive, real

import numpyro_fisher as nf

NAN = np.nan
ROWS12 = np.array(
    [
        [-1.2, 0.3, 0.8, 1.9, -0.4, 0.1, 2.6, -0.9, 1.1, NAN, NAN, -0.3],
        [-0.7, 0.9, 0.2, 1.4, -1.1, 0.5, NAN, NAN, NAN, -1.5, 0.6, 0.4],
    ]
).T


def em(model, *args, **options):
    return nf.GradientEM(model, **options).run(0, *args)


def gaussian(x):
    size = x.shape[1]
    mean = numpyro.param("mean", np.zeros(size))
    cov = numpyro.param("cov", np.eye(size), constraint=dist.constraints.positive_definite)
    with numpyro.plate("row", len(x)):
        numpyro.sample("x", dist.MultivariateNormal(mean, cov), obs=x)


def student_t(x, df=5.0):
    size = x.shape[1]
    root = positive("scale", size)[:, None] * numpyro.sample("root", dist.LKJCholesky(size))
    fn = dist.MultivariateStudentT(df, real("mean", size), root)
    with numpyro.plate("row", len(x)):
        numpyro.sample("x", fn, obs=x)


def quartic_energy(x, square, coupling, wall):
    return -square * x @ x / 2 + coupling * x[0] * x[1] - wall * (x**4).sum()


def quartic_pair(x):
    params = real("square"), real("coupling"), positive("wall")
    numpyro.sample("x", nf.Unnormalized(quartic_energy, *params, event_shape=2), obs=x)


def factors(x, count=1):
    size = x.shape[1]
    mean, loadings, noise = (
        real("mean", size),
        real("loadings", count, size),
        positive("noise", size),
    )
    with numpyro.plate("row", len(x)):
        z = numpyro.sample("z", dist.Normal().expand([count]).to_event(1))
        numpyro.sample("x", dist.Normal(mean + z @ loadings, noise).to_event(1), obs=x)


def intercepts(group, x, y, centred=True):
    mean, tau, sigma, slope = real("mean"), positive("tau"), positive("sigma"), real("slope")
    with numpyro.plate("group", int(np.max(group)) + 1):
        if centred:
            effect = numpyro.sample("effect", dist.Normal(mean, tau))
        else:
            effect = mean + tau * numpyro.sample("offset", dist.Normal())
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(effect[group] + slope * x, sigma), obs=y)


def components(y, count=2):
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(count)))
    means, sds = real("means", count), positive("sds", count)
    with numpyro.plate("row", len(y)):
        z = numpyro.sample("z", dist.Categorical(weights))
        numpyro.sample("y", dist.Normal(means[z], sds[z]), obs=y)


def modelled_predictor(x, y):
    centre, spread, a, b, sigma = real("m"), positive("s"), real("a"), real("b"), positive("sigma")
    with numpyro.plate("row", len(y)):
        x = numpyro.sample("x", dist.Normal(centre, spread), obs=x)
        numpyro.sample("y", dist.Normal(a + b * x, sigma), obs=y)


def correlated(count, size, seed=0, df=None):
    rng, index = np.random.default_rng(seed), np.arange(size)
    x = rng.multivariate_normal(np.zeros(size), 0.6 ** np.abs(index - index[:, None]), count)
    return x if df is None else x / np.sqrt(rng.chisquare(df, (count, 1)) / df)


def with_gaps(x, share, seed=0):
    return np.where(np.random.default_rng(seed + 100).random(x.shape) < share, NAN, x)


def factor_data(count, size, rank, seed=0):
    rng = np.random.default_rng(seed)
    loadings = rng.uniform(0.5, 1.5, (rank, size)) * rng.choice([-1, 1], (rank, size))
    return 3 + rng.normal(size=(count, rank)) @ loadings + 0.7 * rng.normal(size=(count, size))


def grouped_data(groups, each=5, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.permutation(
        np.append(np.arange(groups), rng.integers(groups, size=groups * (each - 1)))
    )
    x = rng.normal(size=len(group))
    return group, x, 10 + 1.5 * rng.normal(size=groups)[group] + 2 * x + rng.normal(size=len(x))


def likelihood_em(x, steps=500):
    """The textbook EM for a Gaussian's mean and covariance."""
    mean, cov = np.nanmean(x, 0), np.diag(np.nanvar(x, 0))
    patterns, which = np.unique(np.isnan(x), axis=0, return_inverse=True)
    for _ in range(steps):
        filled, extra = x.copy(), np.zeros_like(cov)
        for i, gap in enumerate(patterns):
            rows, seen = which.ravel() == i, ~gap
            slope = np.linalg.solve(cov[np.ix_(seen, seen)], cov[np.ix_(seen, gap)])
            filled[np.ix_(rows, gap)] = mean[gap] + (x[np.ix_(rows, seen)] - mean[seen]) @ slope
            extra[np.ix_(gap, gap)] += rows.sum() * (
                cov[np.ix_(gap, gap)] - cov[np.ix_(gap, seen)] @ slope
            )
        mean, cov = filled.mean(0), np.cov(filled.T, ddof=0) + extra / len(x)
    return mean, cov
