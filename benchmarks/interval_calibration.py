"""The coverage of trusted 95% intervals from ScoreMatching and GradientEM, with default options.

Each regime has one model and one shape of data, so its data sets share a compilation.
"""

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import signal, special

import numpyro_fisher as nf
from benchmarks.harness import main, show

DEFAULT_SEED = 2028  # the corrections were tuned on seeds 0, 1 and 2027
TARGET_COVERAGE = 0.92


class Regime(NamedTuple):
    model: Callable
    simulate: Callable  # from a generator to the model's arguments and the flat true parameters
    data_set_count: int = 90  # fewer where a fit is slow or has many intervals
    method: type = nf.ScoreMatching


def sample_real(name, *shape):
    return numpyro.sample(name, dist.Normal(0.0, 10.0).expand(shape))


def sample_positive(name):
    return numpyro.sample(name, dist.HalfNormal(5.0))


def regression(x, y):
    numpyro.sample(
        "y", dist.Normal(x @ sample_real("beta", x.shape[1]), sample_positive("sd")), obs=y
    )


def student_t(y):
    df = numpyro.sample("df", dist.Gamma(2.0, 0.1))
    numpyro.sample("y", dist.StudentT(df, sample_real("loc"), sample_positive("scale")), obs=y)


def positive_slope(x, y):
    numpyro.sample("y", dist.Normal(sample_positive("slope") * x, sample_positive("sd")), obs=y)


def saturating_curve(dose, y):
    mean = sample_real("maximum") * dose / (dose + sample_positive("ec50"))
    numpyro.sample("y", dist.Normal(mean, sample_positive("sd")), obs=y)


def truncated_graphical_model(x):
    size = x.shape[1]
    edges = numpyro.param("edges", jnp.zeros(math.comb(size, 2)))
    upper = jnp.zeros((size, size)).at[np.triu_indices(size, 1)].set(edges)
    precision = upper + upper.T + jnp.diag(numpyro.param("diagonal", jnp.ones(size)))
    density = nf.Unnormalized(
        lambda row: -row @ precision @ row / 2, event_shape=size, support=dist.constraints.positive
    )
    numpyro.sample("x", density, obs=x)


def compute_quartic_energy(y, theta):
    return theta[0] * y + theta[1] * y**2 + theta[2] * y**4


def quartic(y):
    numpyro.sample("y", nf.Unnormalized(compute_quartic_energy, sample_real("theta", 3)), obs=y)


def modelled_predictor(x, y):
    x_density = dist.Normal(sample_real("x_mean"), sample_positive("x_sd"))
    slope, sd = sample_real("slope"), sample_positive("sd")
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(slope * numpyro.sample("x", x_density, obs=x), sd), obs=y)


def random_intercepts(y):
    mean, tau, sd = sample_real("mean"), sample_positive("tau"), sample_positive("sd")
    with numpyro.plate("group", len(y) // 5):
        effects = numpyro.sample("effect", dist.Normal(mean, tau))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(effects[np.arange(len(y)) // 5], sd), obs=y)


def build_regression_data(rng, predictors, noise, sd=1.0):
    x = np.column_stack([np.ones(len(noise)), predictors])
    beta = rng.normal(size=x.shape[1])
    return (x, x @ beta + noise), [*beta, sd]


def simulate_regression(rng, row_count, parameter_count):
    predictors = rng.normal(size=(row_count, parameter_count - 2))
    return build_regression_data(rng, predictors, rng.normal(size=row_count))


def simulate_heteroscedastic(rng, has_high_leverage):
    predictors = rng.normal(size=(50, 2))
    predictors = np.exp(predictors) if has_high_leverage else predictors
    sds = np.abs(predictors[:, 0]) ** (0.5 if has_high_leverage else 1)
    noise = sds * rng.normal(size=50)
    return build_regression_data(rng, predictors, noise, np.sqrt(np.mean(sds**2)))


def simulate_autoregressive(rng, correlation):
    """The predictors and the noise are independent AR(1) series. A random walk has no true sd."""
    innovations = rng.normal(size=(3, 400))
    if correlation < 1:
        innovations[:, 1:] *= math.sqrt(1 - correlation**2)
    series = signal.lfilter([1], [1, -correlation], innovations)
    return build_regression_data(rng, series[1:].T, series[0], 1.0 if correlation < 1 else np.nan)


def simulate_heavy_tailed_noise(rng):
    noise = rng.standard_t(4, 400)
    return build_regression_data(rng, rng.normal(size=(400, 2)), noise, math.sqrt(2))


def simulate_student_t(rng):
    df = rng.uniform(3, 8)
    return (rng.standard_t(df, 150),), [df, 0, 1]


def simulate_positive_slope(rng):
    x, slope = rng.normal(size=100), rng.uniform(0.03, 0.3)  # 0.3 to 3 standard errors
    return (x, slope * x + rng.normal(size=100)), [slope, 1]


def simulate_saturating_curve(rng):
    dose, ec50 = np.tile(2.0 ** np.arange(6), 5), 2 ** rng.uniform(0, 5.5)
    return (dose, dose / (dose + ec50) + 0.1 * rng.normal(size=30)), [1, ec50, 0.1]


def simulate_truncated_gaussian(rng, row_count):
    return (np.abs(rng.normal(size=(row_count, 6))),), [0] * 15 + [1] * 6


def simulate_quartic(rng):
    theta, grid = [rng.normal(0, 0.3), rng.uniform(-1, 1), -0.5], np.linspace(-4, 4, 8001)
    mass = np.cumsum(np.exp(compute_quartic_energy(grid, theta)))
    return (np.interp(rng.random(100), mass / mass[-1], grid),), theta


def simulate_missing_predictor(rng):
    x = rng.normal(size=50)
    y = x + rng.normal(size=50)
    return (np.where(rng.random(50) < special.expit(y - 0.5), np.nan, x), y), [0, 1, 1, 1]


def simulate_groups(rng):
    return (np.repeat(rng.normal(size=8), 5) + rng.normal(size=40),), [0, 1, 1]


REGIMES = {
    "2 rows per parameter": Regime(
        regression, partial(simulate_regression, row_count=24, parameter_count=12), 50
    ),
    "5 rows per parameter": Regime(
        regression, partial(simulate_regression, row_count=50, parameter_count=10), 50
    ),
    "Regression, 50 rows": Regime(
        regression, partial(simulate_regression, row_count=50, parameter_count=4)
    ),
    "Heteroscedastic": Regime(
        regression, partial(simulate_heteroscedastic, has_high_leverage=False)
    ),
    "Heteroscedastic, high leverage": Regime(
        regression, partial(simulate_heteroscedastic, has_high_leverage=True)
    ),
    **{
        f"AR(1), correlation {correlation}": Regime(
            regression, partial(simulate_autoregressive, correlation=correlation)
        )
        for correlation in (0.2, 0.7, 0.95)
    },
    "Unit root": Regime(regression, partial(simulate_autoregressive, correlation=1)),
    "Heavy tails, Normal model": Regime(regression, simulate_heavy_tailed_noise),
    "Heavy tails, Student t model": Regime(student_t, simulate_student_t, 50),
    "Slope near its boundary": Regime(positive_slope, simulate_positive_slope),
    "Saturating mean": Regime(saturating_curve, simulate_saturating_curve),
    "Unnormalised quartic": Regime(quartic, simulate_quartic),
    "Unnormalised, 2 rows per parameter": Regime(
        truncated_graphical_model, partial(simulate_truncated_gaussian, row_count=42), 30
    ),
    "Unnormalised, 10 rows per parameter": Regime(
        truncated_graphical_model, partial(simulate_truncated_gaussian, row_count=210), 30
    ),
    "GradientEM, missing predictor": Regime(
        modelled_predictor, simulate_missing_predictor, 50, nf.GradientEM
    ),
    "GradientEM, 8 groups": Regime(random_intercepts, simulate_groups, 200, nf.GradientEM),
}


def measure_coverage(name, data_set_count, seed=DEFAULT_SEED):
    """For each trusted fit, the coverage of its intervals, and of estimate ± 1.96 se."""
    regime, coverages = REGIMES[name], []
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    for key in range(data_set_count):
        arguments, truth = regime.simulate(rng)
        try:
            estimate = regime.method(regime.model).run(key, *arguments)
        except nf.ModelError:
            continue
        if estimate.verdict.trusted:
            table = estimate.summary().assign(truth=truth).dropna(subset="truth")
            is_covered = table["truth"].between(table["2.5%"], table["97.5%"])
            is_near = (table["estimate"] - table["truth"]).abs() <= 1.96 * table["se"]
            coverages.append([is_covered.mean(), is_near.mean()])
    return np.reshape(coverages, (-1, 2))


def intervals(seed=DEFAULT_SEED):
    rows = []
    for name, regime in REGIMES.items():
        data_set_count = regime.data_set_count
        coverages = measure_coverage(name, data_set_count, seed)
        row = {
            "Regime": name,
            "Data sets": data_set_count,
            "Trusted": f"{len(coverages) / data_set_count:.0%}",
        }
        if len(coverages):
            # The intervals of one fit are dependent, so the standard error is over data sets.
            means, errors = (
                coverages.mean(0),
                coverages.std(0) / math.sqrt(max(len(coverages) - 1, 1)),
            )
            row["Coverage"] = f"{means[0]:.1%} ± {errors[0]:.1%}"
            row["Of ±1.96 se"] = f"{means[1]:.1%} ± {errors[1]:.1%}"
            row[f"At least {TARGET_COVERAGE:.0%}"] = (
                "yes" if means.min() >= TARGET_COVERAGE else "NO"
            )
        rows.append(row)
    show(rows)


if __name__ == "__main__":
    main(intervals)
