"""Score matching and FIC: coverage, selection and speed. Prints Markdown tables."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from scipy import signal, stats

import numpyro_fisher as nf
from benchmarks.harness import fresh, main, median_of_three, peak_gb, show

DATA_SETS, COVERAGE_SETS = 400, 2000
COLUMNS, ROWS = 50, 5000
UPPER = np.triu_indices(COLUMNS)


def real(name, *shape):
    return numpyro.sample(name, dist.Normal(0.0, 10.0).expand(shape))


def positive(name, *shape):
    return numpyro.sample(name, dist.HalfNormal(10.0).expand(shape))


def regression(x, y):
    mean = real("intercept") + x @ real("slopes", x.shape[1]) if x.shape[1] else real("intercept")
    numpyro.sample("y", dist.Normal(mean, positive("sigma")), obs=y)


def normal(y):
    numpyro.sample("y", dist.Normal(real("mu"), positive("sigma")), obs=y)


def log_normal(y):
    numpyro.sample("y", dist.LogNormal(real("mu"), positive("sigma")), obs=y)


def gamma(y):
    numpyro.sample("y", dist.Gamma(positive("shape"), positive("rate")), obs=y)


def quartic_energy(y, theta):
    return theta[0] * y + theta[1] * y**2 + theta[2] * y**4


def quartic(y):
    numpyro.sample("y", nf.Unnormalized(quartic_energy, real("theta", 3)), obs=y)


def fit(model, *args):
    return nf.ScoreMatching(model).run(0, *args)


def coverage():
    rng, theta, grid = np.random.default_rng(0), [0.3, 1.0, -0.5], np.linspace(-4, 4, 200_001)
    mass = np.cumsum(np.exp(quartic_energy(grid, theta)))

    def linear():
        x = rng.normal([50, 0], [10, 0.01], (1000, 2))
        return x, 3 + x @ [0.2, 100] + 2 * rng.normal(size=1000)

    cases = {
        "regression": (regression, linear, [3, 0.2, 100, 2]),
        "Gamma": (gamma, lambda: (rng.gamma(2.0, 1 / 3, 1000),), [2, 3]),
        "quartic": (quartic, lambda: (np.interp(rng.random(1000), mass / mass[-1], grid),), theta),
    }
    rows = []
    for name, (model, draw, truth) in cases.items():
        fits = (fit(model, *draw()) for _ in range(COVERAGE_SETS))
        tables, trusted = zip(*((x.summary(), x.verdict.trusted) for x in fits), strict=True)
        covered = np.mean([(t["2.5%"] <= truth) & (truth <= t["97.5%"]) for t in tables], 0)
        worst = np.abs(covered - 0.95).max() / np.sqrt(0.95 * 0.05 / COVERAGE_SETS)
        rows.append(
            {
                "Model": name,
                "Trusted": sum(trusted),
                "Coverage": f"{covered.mean():.1%}",
                "By parameter": ", ".join(f"{x:.1%}" for x in covered),
                "Worst, in binomial se": f"{worst:.1f}",
            }
        )
    show(rows)


def order():
    rng, picks = np.random.default_rng(1), {"consistent": [], "fic": []}
    for _ in range(DATA_SETS):
        series = signal.lfilter([1], [1, -0.6, 0.3], rng.normal(size=608))[100:]
        lags = np.column_stack([series[8 - k : -k] for k in range(1, 9)])
        fits = {p: fit(regression, lags[:, :p], series[8:]) for p in range(9)}
        for criterion, picked in picks.items():
            picked.append(nf.compare(fits, criterion=criterion).index[0])
    show(
        [
            {"Criterion": c, "Picks order 2": f"{np.mean(np.equal(p, 2)):.1%}"}
            for c, p in picks.items()
        ]
    )


def families():
    rng, rows = np.random.default_rng(2), []
    truths = {"normal": stats.norm(5, 1), "log_normal": stats.lognorm(0.5), "gamma": stats.gamma(5)}
    for name, truth in truths.items():
        samples = (truth.rvs(300, random_state=rng) for _ in range(DATA_SETS))
        picked = [
            nf.compare({m.__name__: fit(m, y) for m in (normal, log_normal, gamma)}).index[0]
            for y in samples
        ]
        rows.append({"Truth": name, "Picked": f"{picked.count(name) / DATA_SETS:.1%}"})
    show(rows)


def precision_of(entries):
    half = jnp.zeros((COLUMNS, COLUMNS)).at[UPPER].set(entries)
    return half + half.T - jnp.diag(jnp.diag(half))


def gaussian_energy(x, precision):
    return -x @ precision @ x / 2


def graphical(x):
    precision = precision_of(numpyro.param("entries", np.eye(COLUMNS)[UPPER]))
    numpyro.sample("x", nf.Unnormalized(gaussian_energy, precision, event_shape=COLUMNS), obs=x)


def graphical_data():
    """A chain graph, with the closed form of the estimate."""
    precision = np.eye(COLUMNS) + 0.4 * (np.eye(COLUMNS, k=1) + np.eye(COLUMNS, k=-1))
    x = np.random.default_rng(0).multivariate_normal(
        np.zeros(COLUMNS), np.linalg.inv(precision), ROWS
    )
    return x, np.linalg.inv(x.T @ x / ROWS)[UPPER]


def time_graphical():
    x, exact = graphical_data()
    start = time.perf_counter()
    estimate = nf.ScoreMatching(graphical, standardize=False).run(0, x)
    found = {"seconds": time.perf_counter() - start}
    found["error"] = np.abs(estimate.params["entries"] - exact).max()
    assert np.isfinite(estimate.standard_errors["entries"]).all()
    return found | {"with_errors": time.perf_counter() - start}


def time_plain(rate, decays):
    """Seconds until each accuracy is first reached, which a real run could not know."""
    numpyro.enable_x64()
    x, exact = graphical_data()
    start = time.perf_counter()
    optimizer = optax.adam(optax.exponential_decay(rate, 1000, 0.1) if decays else rate)

    def loss(entries, x):
        def of_row(row):
            score = jax.grad(gaussian_energy)(row, precision)
            return score @ score + 2 * jnp.trace(jax.hessian(gaussian_energy)(row, precision))

        precision = precision_of(entries)
        return jax.vmap(of_row)(x).mean()

    @jax.jit
    def step(entries, state, x):
        change, state = optimizer.update(jax.grad(loss)(entries, x), state)
        return entries + change, state

    entries, x, reached = jnp.asarray(np.eye(COLUMNS)[UPPER]), jnp.asarray(x), {}
    state = optimizer.init(entries)
    for _ in range(10_000):
        entries, state = step(entries, state, x)
        error = np.abs(np.asarray(entries) - exact).max()
        for digits in (d for d in (3, 5, 8) if error < 10.0**-d):
            reached.setdefault(digits, time.perf_counter() - start)
        if len(reached) == 3:
            break
    return reached | {"ran": time.perf_counter() - start}


def regression_data(rows, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    return x, 1 + x @ rng.normal(size=columns) + rng.normal(size=rows)


def time_criterion(method):
    import arviz as az

    x, y = regression_data(10_000, 3)
    posterior = nf.FisherVI(regression).run(0, x, y)
    data = posterior.to_inference_data(log_likelihood=False)
    start = time.perf_counter()
    if method == "fic":
        nf.fic(posterior)
    else:
        import xarray

        terms = np.asarray(
            numpyro.infer.log_likelihood(regression, posterior.get_samples(), x, y)["y"]
        )
        group = xarray.Dataset({"y": (("chain", "draw", "row"), terms[None])})
        if isinstance(data, xarray.DataTree):
            data["log_likelihood"] = group
        else:
            data.add_groups(log_likelihood=group)
        az.loo(data)
    return {"seconds": time.perf_counter() - start}


def time_rows(rows):
    found, events = {}, []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    x, y = regression_data(rows, 8)
    for run in ("first", "second"):
        events.clear()
        start, y = time.perf_counter(), y + 1
        nf.fic(fit(regression, x, y))
        found[run] = time.perf_counter() - start
    found["compilations"] = sum("backend_compile" in event for event in events)
    return found | {"gb": peak_gb()}


def speed():
    ours = median_of_three(time_graphical)
    print(f"Graphical model: {ours.round(10).to_dict()}\n")
    rows = []
    for rate, decays in ((0.001, False), (0.01, False), (0.01, True), (0.1, True)):
        plain = fresh(time_plain, rate, decays)
        row = {"Adam's rate": f"{rate}{', decaying' * decays}"}
        for digits in ("3", "5", "8"):
            seconds, mark = plain.get(digits, plain["ran"]), "" if digits in plain else "over "
            row[f"1e-{digits}"] = f"{mark}{seconds:.1f} s ({seconds / ours.seconds:.1f}x)"
        rows.append(row)
    show(rows)
    ours, peer = (median_of_three(time_criterion, method).seconds for method in ("fic", "loo"))
    show(
        [
            {
                "fic": f"{ours:.2f} s",
                "log_likelihood and az.loo": f"{peer:.2f} s",
                "Speed": f"{peer / ours:.1f}",
            }
        ]
    )
    show(
        [
            {"rows": n} | {k: round(v, 2) for k, v in fresh(time_rows, n).items()}
            for n in (10**4, 10**5, 10**6)
        ]
    )


if __name__ == "__main__":
    main(coverage, order, families, speed)
