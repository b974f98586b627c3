"""Random models with one to three hard parameters, and their posteriors by quadrature.

Each family has a NumPyro model and a function that draws its data and integrates its posterior in
NumPy. Priors are arguments, so that one compiled program serves every draw of a family.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from scipy import special, stats

LEVELS = np.arange(1, 100) / 100
NUISANCE_COUNTS = (0, 3, 20, 60, 200)


class Marginal(NamedTuple):
    percentiles: np.ndarray  # (99, entries)
    sd: np.ndarray  # (entries,)


def summarize(log_weights, means, variances=0.0):
    """The marginal of a mixture of Gaussians, or of points, with one component per grid cell."""
    weights = special.softmax(log_weights.ravel())
    means, variances = (np.broadcast_to(x, log_weights.shape).ravel() for x in (means, variances))
    sd = np.sqrt(weights @ (variances + (means - weights @ means) ** 2))
    levels = (np.arange(100_000) + 0.5) / 100_000
    cells = np.searchsorted(np.cumsum(weights), levels)
    noise = special.ndtri((np.arange(100_000) * (np.sqrt(5) - 1) / 2 + 0.3) % 1)
    percentiles = np.quantile(means[cells] + np.sqrt(variances[cells]) * noise, LEVELS)
    return Marginal(percentiles[:, None], sd[None])


def stack(marginals):
    return Marginal(*map(np.hstack, zip(*marginals, strict=True)))


def make_grid(centre, width, radius, count):
    """Points that are dense within ``width`` of ``centre``, and the log of each cell's size."""
    grid = centre + width * np.sinh(np.linspace(-1, 1, count) * np.arcsinh(radius / width))
    return grid, np.log(np.gradient(grid))


def integrate_coefficients(design, y, noise, prior_sd):
    """For designs shaped (grid, rows, terms): the log evidence, and each coefficient's moments."""
    precision = design.mT @ design / noise**2 + np.eye(design.shape[-1]) / prior_sd**2
    covariance, projection = np.linalg.inv(precision), y @ design / noise**2
    means = np.matvec(covariance, projection)
    log_evidence = (np.vecdot(means, projection) - np.linalg.slogdet(precision)[1]) / 2
    return log_evidence, means.T, np.diagonal(covariance, axis1=1, axis2=2).T


def draw_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def saturating(dose, noise, prior_sd, term_count, y):
    response = dose / (dose + jnp.exp(sample("log_ec50", dist.Normal(0, prior_sd))))
    if term_count:
        b = sample("b", dist.Normal(0, 2).expand([term_count]))
        response = b[0] * response + b[1:].sum()
    sample("y", dist.Normal(response, noise), obs=y)


def draw_saturating(rng, size):
    dose, noise = 2.0 ** np.arange(8), draw_log_uniform(rng, 0.03, 0.3)
    y = dose / (dose + draw_log_uniform(rng, 0.2, 200)) + noise * rng.normal(size=8)
    prior_sd = rng.uniform(2, 10)
    grid, log_weights = make_grid(2, 1, 8 * prior_sd, 6001)
    response = dose / (dose + np.exp(grid[:, None]))
    log_weights, exact = log_weights - (grid / prior_sd) ** 2 / 2, {}
    if size == 1:
        log_weights -= ((y - response) ** 2).sum(1) / (2 * noise**2)
    else:
        design = np.stack([response, np.ones_like(response)], -1)[..., : size - 1]
        log_evidence, *moments = integrate_coefficients(design, y, noise, 2)
        log_weights += log_evidence
        exact["b"] = stack([summarize(log_weights, *x) for x in zip(*moments, strict=True)])
    return (dose, noise, prior_sd, size - 1, y), exact | {"log_ec50": summarize(log_weights, grid)}


def periodic(t, noise, term_count, y):
    angle = sample("frequency", dist.Uniform(0.1, 3)) * t
    mean = jnp.sin(angle)
    if term_count:
        b = sample("b", dist.Normal(0, 1).expand([term_count]))
        mean = b[0] * mean + b[1:].sum() * jnp.cos(angle)
    sample("y", dist.Normal(mean, noise), obs=y)


def draw_periodic(rng, size):
    t, noise = rng.uniform(0, draw_log_uniform(rng, 5, 100), 20), draw_log_uniform(rng, 0.3, 1.2)
    y = np.sin(rng.uniform(0.2, 2.9) * t + (size == 3) * rng.uniform(0, 6))
    y += noise * rng.normal(size=20)
    grid, exact = np.linspace(0.1, 3, 2 * int(200 * t.max()) + 4001)[1::2], {}
    design = np.stack([np.sin(grid[:, None] * t), np.cos(grid[:, None] * t)], -1)
    if size == 1:
        log_weights = -((y - design[..., 0]) ** 2).sum(1) / (2 * noise**2)
    else:
        log_weights, *moments = integrate_coefficients(design[..., : size - 1], y, noise, 1)
        exact["b"] = stack([summarize(log_weights, *x) for x in zip(*moments, strict=True)])
    # Spreading each cell's mass over the cell keeps a narrow mode's percentiles accurate.
    exact["frequency"] = summarize(log_weights, grid, (grid[1] - grid[0]) ** 2 / 12)
    return (t, noise, size - 1, y), exact


def heavy_tailed(df, prior_sd, has_scale, y):
    loc = sample("loc", dist.Normal(0, prior_sd))
    scale = sample("scale", dist.LogNormal(0, 0.7)) if has_scale else 1.0
    sample("y", dist.StudentT(df, loc, scale), obs=y)


def draw_heavy_tailed(rng, size):
    df, prior_sd = float(rng.choice([1, 2, 3])), draw_log_uniform(rng, 2, 30)
    y = rng.standard_t(df, 4) + draw_log_uniform(rng, 1, 30) * rng.integers(2, size=4)
    y = np.clip(y + rng.normal(0, 5), -40, 40)
    loc = np.linspace(-7 * prior_sd - 40, 7 * prior_sd + 40, 201)
    loc = np.unique(np.append(loc, [make_grid(x, 0.3, 30, 201)[0] for x in y]))[:, None]
    log_scale = np.linspace(-4, 6, 161) if size == 2 else np.zeros(1)
    log_weights = np.log(np.gradient(loc, axis=0)) - (loc / prior_sd) ** 2 / 2
    log_weights = log_weights - (log_scale / 0.7) ** 2 / 2 - 4 * log_scale
    for value in y:
        log_weights -= (df + 1) / 2 * np.log1p(((value - loc) / np.exp(log_scale)) ** 2 / df)
    exact = {"loc": summarize(log_weights, loc)}
    if size == 2:
        exact["scale"] = summarize(log_weights, np.exp(log_scale))
    return (df, prior_sd, size == 2, y), exact


def separated(x, prior_sd, has_intercept, y):
    logits = sample("slope", dist.Normal(0, prior_sd)) * x
    logits += sample("intercept", dist.Normal(0, prior_sd)) if has_intercept else 0
    sample("y", dist.Bernoulli(logits=logits), obs=y)


def draw_separated(rng, size):
    x, prior_sd = rng.normal(size=12), draw_log_uniform(rng, 2, 100)
    y = (x > (size == 2) * rng.normal(0, 0.7)).astype(int)
    slope, log_cells = make_grid(0, prior_sd / 3, 6 * prior_sd, 401)
    intercept = slope[:, None] if size == 2 else np.zeros((1, 1))
    log_weights = log_cells - (slope**2 + intercept**2) / (2 * prior_sd**2)
    log_weights += log_cells[:, None] if size == 2 else 0
    for value, sign in zip(x, 2 * y - 1, strict=True):
        log_weights += special.log_expit(sign * (intercept + slope * value))
    exact = {"slope": summarize(log_weights, slope, np.exp(2 * log_cells) / 12)}
    if size == 2:
        exact["intercept"] = summarize(log_weights, intercept, np.exp(2 * log_cells[:, None]) / 12)
    return (x, prior_sd, size == 2, y), exact


def bounded(se, prior_sd, has_scale, y):
    mean = sample("mean", dist.HalfNormal(prior_sd))
    tau = sample("tau", dist.HalfNormal(prior_sd)) if has_scale else 0.0
    sample("y", dist.Normal(mean, jnp.hypot(se, tau)), obs=y)


def draw_bounded(rng, size):
    se, prior_sd = np.exp(rng.normal(0, 0.5, 4)), draw_log_uniform(rng, 1, 30)
    y = rng.normal(rng.normal(0, 1.5), se)
    log_grid = np.linspace(-11, np.log(7 * prior_sd + 10), 601)
    mean, tau = np.exp(log_grid), np.exp(log_grid[:, None]) if size == 2 else np.zeros((1, 1))
    log_weights = log_grid - (mean**2 + tau**2) / (2 * prior_sd**2)
    log_weights += log_grid[:, None] if size == 2 else 0
    for value, variance in zip(y, se**2, strict=True):
        log_weights -= (np.log(variance + tau**2) + (value - mean) ** 2 / (variance + tau**2)) / 2
    exact = {"mean": summarize(log_weights, mean)}
    if size == 2:
        exact["tau"] = summarize(log_weights, tau)
    return (se, prior_sd, size == 2, y), exact


def narrow_mode(offset, width, probability):
    theta = sample("theta", dist.Normal(0, 5).expand(offset.shape).to_event(1))
    scales = jnp.stack([1.0, width])[:, None]
    components = dist.Normal(jnp.stack([theta, theta - offset]), scales).to_event(1)
    mixing = dist.Categorical(jnp.stack([1 - probability, probability]))
    sample("y", dist.MixtureSameFamily(mixing, components), obs=np.zeros(offset.shape))


def draw_narrow_mode(rng, size):
    direction = rng.normal(size=size)
    offset = rng.uniform(3, 10) * direction / np.linalg.norm(direction)
    width, probability = draw_log_uniform(rng, 0.05, 0.5), rng.uniform(0.05, 0.8)
    locs, variances = np.stack([0 * offset, offset]), np.array([[1.0], [width**2]])
    log_weights = stats.norm(0, np.sqrt(25 + variances)).logpdf(locs).sum(1)
    log_weights += np.log([1 - probability, probability])
    shrinkage = 25 / (25 + variances[:, 0])
    marginals = [summarize(log_weights, x * shrinkage, variances[:, 0] * shrinkage) for x in locs.T]
    return (offset, width, probability), {"theta": stack(marginals)}


FAMILIES = {
    "saturating": (saturating, draw_saturating, (1, 2, 3)),
    "periodic": (periodic, draw_periodic, (1, 2, 3)),
    "heavy tails": (heavy_tailed, draw_heavy_tailed, (1, 2)),
    "separation": (separated, draw_separated, (1, 2)),
    "boundary": (bounded, draw_bounded, (1, 2)),
    "narrow mode": (narrow_mode, draw_narrow_mode, (1, 2, 3)),
}


class Problem(NamedTuple):
    family: str
    size: int  # of the hard parameters
    nuisance_count: int
    seed: int

    @classmethod
    def from_seed(cls, seed):
        rng = np.random.default_rng([seed, 0])
        family = list(FAMILIES)[rng.integers(len(FAMILIES))]
        size, nuisance_count = rng.choice(FAMILIES[family][2]), rng.choice(NUISANCE_COUNTS)
        return cls(family, int(size), int(nuisance_count), seed)

    def draw(self):
        """The model's arguments, and the marginals of the hard and of the nuisance parameters."""
        rng = np.random.default_rng([self.seed, 1])
        arguments, hard = FAMILIES[self.family][1](rng, self.size)
        readings = rng.normal(0, 2, (self.nuisance_count + 1) // 2)
        counts = rng.poisson(rng.gamma(3, 2, self.nuisance_count // 2))
        exact = {
            "level": stats.norm(0.8 * readings, 0.8**0.5),
            "rate": stats.gamma(3 + counts, 0, 1 / 1.5),
        }
        nuisance = {n: Marginal(x.ppf(LEVELS[:, None]), x.std()) for n, x in exact.items()}
        return (self.family, arguments, readings, counts), hard, nuisance if len(counts) else {}


def model(family, arguments, readings, counts):
    """A family's model beside Normal-Normal and Gamma-Poisson nuisance parameters."""
    FAMILIES[family][0](*arguments)
    if len(counts):
        level = sample("level", dist.Normal(0, 2).expand(readings.shape))
        sample("readings", dist.Normal(level, 1), obs=readings)
        rate = sample("rate", dist.Gamma(3, 0.5).expand(counts.shape))
        sample("counts", dist.Poisson(rate), obs=counts)
