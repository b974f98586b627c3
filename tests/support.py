"""Models and assertions that several test files share."""

import contextlib
from unittest import mock

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_fisher.core import sandwich

# A trusted result may be off by 0.05 sd, and 2,000 effective draws add a standard error of
# 0.022 sd to a mean. Four of those, alone, or two beside the bias, come to 0.1.
TOLERANCE = 0.1


def assert_moments(draws, mean, sd):
    sd = np.asarray(sd, float)
    assert np.all(np.abs(draws.mean(0) - mean) <= TOLERANCE * sd + 1e-9), (draws.mean(0), mean)
    assert np.all(np.abs(draws.std(0) - sd) <= TOLERANCE * sd + 1e-9), (draws.std(0), sd)


def assert_follows(draws, exact):
    """The Wasserstein-1 distance from a frozen SciPy distribution is small."""
    levels = np.arange(1, 100) / 100
    assert np.abs(np.quantile(draws, levels) - exact.ppf(levels)).mean() <= TOLERANCE * exact.std()


def grid_moments(grid, log_density):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weights)
    return mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights))


def regression(x, y=None):
    with numpyro.plate("term", x.shape[1]):
        beta = numpyro.sample("beta", dist.Normal(0.0, 5.0))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(x @ beta, 0.5), obs=y)


def regression_data(seed=0, rows=40, columns=3):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    return x, x @ rng.normal(size=columns) + 0.5 * rng.normal(size=rows)


def regression_posterior(x, y):
    covariance = np.linalg.inv(x.T @ x / 0.25 + np.eye(x.shape[1]) / 25)
    return covariance @ x.T @ y / 0.25, np.sqrt(np.diag(covariance))


def prior_only(distribution):
    def model():
        numpyro.sample("x", distribution)

    return model


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def fit_with_plain_covariance(fit_model, *args, **options):
    """The fit, and the unconstrained sandwich before calibration, which references give."""
    with mock.patch.object(
        sandwich, "calibrate_sandwich", wraps=sandwich.calibrate_sandwich
    ) as spy:
        fit = fit_model(*args, **options)
    (equation,) = spy.call_args.args
    influence = equation.gradients @ equation.solver @ equation.root.T
    return fit, influence.T @ influence
