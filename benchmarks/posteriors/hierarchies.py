"""Hierarchical posteriors whose percentiles come from quadrature and conjugacy, not from MCMC."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from scipy import special, stats

LEVELS = np.arange(1, 100) / 100
EXACT_DRAWS = 40_000


class Problem(NamedTuple):
    model: Callable
    kwargs: Callable
    exact: Callable  # from a generator and the arguments to pairs of a site and some columns' draws
    judged: Callable = dict  # from draws by site to the values that ``exact`` gives


def percentiles(problem):
    """By site: the exact percentiles, with the sd as a last row."""
    parts = {}
    for site, draws in problem.exact(np.random.default_rng(0), **problem.kwargs()):
        draws = np.sort(draws.reshape(EXACT_DRAWS, -1).T).T
        rows = (LEVELS * EXACT_DRAWS).astype(int)
        parts.setdefault(site, []).append(np.vstack([draws[rows], draws.std(0)]))
    return {site: np.hstack(columns) for site, columns in parts.items()}


def error(problem, samples, reference):
    """The worst marginal Wasserstein-1 distance, in exact sds."""
    samples, distances = problem.judged(samples), []
    for site, exact in reference.items():
        draws = np.sort(samples[site].reshape(len(samples[site]), -1).T).T
        gaps = np.abs(draws[(LEVELS * len(draws)).astype(int)] - exact[:-1])
        distances.append((gaps.mean(0) / exact[-1]).max())
    return float(np.max(np.nan_to_num(distances, nan=np.inf)))


def draw_from_grid(rng, log_density, lows, highs, points):
    """Draws of a few coordinates, from a grid that closes in on where the density is high."""
    for _ in range(5):
        axes = np.linspace(lows, highs, points).T
        grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))
        heights, cell = log_density(*grid.T), axes[:, 1] - axes[:, 0]
        high = grid[heights > heights.max() - 14]
        lows, highs = high.min(0) - cell, high.max(0) + cell
    drawn = rng.choice(grid, EXACT_DRAWS, p=special.softmax(heights))
    return (drawn + cell * rng.uniform(-0.5, 0.5, drawn.shape)).T


def funnel(size):
    v = numpyro.sample("v", dist.Normal(0.0, 3.0))
    numpyro.sample("x", dist.Normal(0.0, jnp.exp(v / 2)).expand([size - 1]).to_event(1))


def exact_funnel(rng, size):
    yield "v", rng.normal(0, 3, EXACT_DRAWS)
    yield "x", rng.normal(size=(EXACT_DRAWS, size - 1))


def standardised_funnel(samples):
    return {"v": samples["v"], "x": samples["x"] * np.exp(-samples["v"][:, None] / 2)}


def clinics(y, se):
    grand = numpyro.sample("grand", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfNormal(3.0))
    with numpyro.plate("clinic", len(y)):
        effect = numpyro.sample("effect", dist.Normal(grand, tau))
        numpyro.sample("estimate", dist.Normal(effect, se), obs=y)


def clinic_data():
    return {"y": np.array([4, -1.5, 2.2, 0.3, 6.1, 1]), "se": np.array([3, 2.5, 4, 2, 3.5, 3])}


def exact_clinics(rng, y, se):
    def log_density(grand, log_tau):
        spread = np.hypot(se, np.exp(log_tau)[:, None])
        prior = log_tau - np.exp(2 * log_tau) / 18 - grand**2 / 50
        return prior + stats.norm.logpdf(y, grand[:, None], spread).sum(1)

    grand, log_tau = draw_from_grid(rng, log_density, [-30, -15], [30, 4], 300)
    prior_precision = np.exp(-2 * log_tau)[:, None]
    precision = prior_precision + se**-2.0
    mean = (prior_precision * grand[:, None] + y / se**2) / precision
    yield "grand", grand
    yield "tau", np.exp(log_tau)
    yield "effect", rng.normal(mean, precision**-0.5)


def intercepts(x, group, y, unit):
    mu = numpyro.sample("mu", dist.Normal(0.0, 5 * unit))
    beta = numpyro.sample("beta", dist.Normal(0.0, 5 * unit).expand([x.shape[1]]).to_event(1))
    tau = numpyro.sample("tau", dist.HalfNormal(unit))
    sigma = numpyro.sample("sigma", dist.HalfNormal(unit))
    with numpyro.plate("groups", int(group.max()) + 1):
        alpha = numpyro.sample("alpha", dist.Normal(mu, tau))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(alpha[group] + x @ beta, sigma), obs=y)


def grunfeld():
    from statsmodels.datasets import grunfeld

    table = grunfeld.load_pandas().data
    x, firm = table[["value", "capital"]].to_numpy(), table.firm.factorize()[0]
    return {"x": x, "group": firm, "y": table.invest.to_numpy(), "unit": 200.0}


def many_groups(groups=10_000):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(groups), 1 + rng.poisson(4, groups))
    x = rng.normal(size=(len(group), 1))
    y = rng.normal(rng.normal(1, 0.5, groups)[group] + 0.7 * x[:, 0], 1)
    return {"x": x, "group": group, "y": y, "unit": 2.0}


def exact_intercepts(rng, x, group, y, unit):
    table, sizes = np.column_stack([np.ones(len(y)), x, y]), np.bincount(group)
    sums = np.column_stack([np.bincount(group, column) for column in table.T])
    distinct, counts = np.unique(sizes, return_counts=True)
    between = np.array([sums[sizes == n].T @ sums[sizes == n] for n in distinct])

    def regression(log_tau, log_sigma):
        """With the intercepts integrated out: the coefficients' precision, mean and evidence."""
        ratio, noise = np.exp(2 * (log_tau - log_sigma))[:, None], np.exp(2 * log_sigma)
        pooled = np.tensordot(ratio / (1 + distinct * ratio), between, 1)
        moments = (table.T @ table - pooled) / noise[:, None, None]
        precision = moments[:, :-1, :-1] + np.eye(x.shape[1] + 1) / (5 * unit) ** 2
        mean = np.linalg.solve(precision, moments[:, :-1, -1:])[..., 0]
        squares = moments[:, -1, -1] - np.vecdot(mean, moments[:, :-1, -1])
        volume = np.log1p(distinct * ratio) @ counts + np.linalg.slogdet(precision)[1]
        return precision, mean, -len(y) * log_sigma - (squares + volume) / 2

    def log_density(*logs):
        return regression(*logs)[2] + sum(s - np.exp(2 * s) / (2 * unit**2) for s in logs)

    logs = draw_from_grid(rng, log_density, [-6, -6], [8, 8], 150)
    (precision, mean, _), (tau, sigma) = regression(*logs), np.exp(logs)
    noise = rng.normal(size=(*mean.shape, 1))
    slopes = mean + np.linalg.solve(np.linalg.cholesky(precision).mT, noise)[..., 0]
    yield from {"mu": slopes[:, 0], "beta": slopes[:, 1:], "tau": tau, "sigma": sigma}.items()
    for part in np.array_split(np.arange(len(sizes)), 1 + len(sizes) // 200):
        precision = tau[:, None] ** -2 + sizes[part] / sigma[:, None] ** 2
        pull = (sums[part, -1] - slopes @ sums[part, :-1].T) / sigma[:, None] ** 2
        yield "alpha", rng.normal(slopes[:, :1] + pull / precision, precision**-0.5)


def state_space(y):
    phi = numpyro.sample("phi", dist.Uniform(-1.0, 1.0))
    tau = numpyro.sample("tau", dist.HalfNormal(1.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))

    def step(previous, seen):
        state = numpyro.sample("state", dist.Normal(phi * previous, tau))
        numpyro.sample("y", dist.Normal(state, sigma), obs=seen)
        return state, None

    scan(step, 0.0, y)


def noisy_autoregression(steps=2000):
    rng, states = np.random.default_rng(0), [0.0]
    for _ in range(steps):
        states.append(0.95 * states[-1] + 0.3 * rng.normal())
    return {"y": rng.normal(states[1:], 0.5)}


def exact_state_space(rng, y):
    def kalman(phi, log_tau, log_sigma):
        mean, variance, noise = 0.0, 0.0, np.exp(2 * log_sigma)
        for seen in y:
            mean, variance = phi * mean, phi**2 * variance + np.exp(2 * log_tau)
            total, surprise = variance + noise, seen - mean
            mean, variance = mean + variance / total * surprise, variance * noise / total
            yield mean, variance, -(np.log(total) + surprise**2 / total) / 2

    def log_density(phi, *logs):
        prior = sum(s - np.exp(2 * s) / 2 for s in logs) + np.where(np.abs(phi) < 1, 0, -np.inf)
        return prior + sum(term for *_, term in kalman(phi, *logs))

    phi, *logs = draw_from_grid(rng, log_density, [-0.99, -4, -4], [0.99, 1, 1], 40)
    (tau, sigma), filtered = np.exp(logs), [step[:2] for step in kalman(phi, *logs)]
    states = [rng.normal(filtered[-1][0], filtered.pop()[1] ** 0.5)]
    while filtered:
        mean, variance = filtered.pop()
        precision = 1 / variance + (phi / tau) ** 2
        centre = (mean / variance + phi * states[-1] / tau**2) / precision
        states.append(rng.normal(centre, precision**-0.5))
    yield from {"phi": phi, "tau": tau, "sigma": sigma}.items()
    yield from (("state", state) for state in reversed(states))


def two_modes():
    """The posterior is 0.3 N(-5, 1) + 0.7 N(5, 1)."""
    x = numpyro.sample("x", prior := dist.Normal(0.0, 10.0))
    parts = jnp.log(jnp.array([0.3, 0.7])) + dist.Normal(jnp.array([-5.0, 5.0])).log_prob(x)
    numpyro.factor("modes", jnp.logaddexp(*parts) - prior.log_prob(x))


HIERARCHIES = {
    "centred_funnel": Problem(clinics, clinic_data, exact_clinics),
    "funnel_10": Problem(funnel, partial(dict, size=10), exact_funnel, standardised_funnel),
    "funnel_100": Problem(funnel, partial(dict, size=100), exact_funnel, standardised_funnel),
    "grunfeld": Problem(intercepts, grunfeld, exact_intercepts),
    "groups_10000": Problem(intercepts, many_groups, exact_intercepts),
    "state_space_2000": Problem(state_space, noisy_autoregression, exact_state_space),
}
