"""Gradient-EM: bias, coverage and speed with missing data. Prints Markdown tables."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy import optimize, special

import numpyro_fisher as nf
from benchmarks.harness import fresh, main, median_of_three, peak_gb, show
from benchmarks.scoring import positive, real

DATA_SETS, ROWS, COLUMNS, DF = 200, 1000, 2, 5.0
QUARTIC = {"tilt": np.zeros(3), "square": np.ones(3), "coupling": np.full(2, 0.5), "wall": 1.0}


def location_and_root(size):
    root = positive("scale", size)[:, None] * numpyro.sample("root", dist.LKJCholesky(size))
    return real("mean", size), root


def gaussian(x, mask=True):
    mean, root = location_and_root(x.shape[1])
    numpyro.sample("x", dist.MultivariateNormal(mean, scale_tril=root).mask(mask), obs=x)


def student(x, mask=True):
    numpyro.sample(
        "x", dist.MultivariateStudentT(DF, *location_and_root(x.shape[1])).mask(mask), obs=x
    )


def quartic_energy(x, tilt, square, coupling, wall):
    chain = (x[..., 1:] * x[..., :-1]) @ coupling
    return x @ tilt - x**2 @ square / 2 + chain - wall * (x**4).sum(-1)


def quartic(x, mask=True):
    params = real("tilt", 3), real("square", 3), real("coupling", 2), positive("wall")
    fn = nf.Unnormalized(lambda row: quartic_energy(row, *params), event_shape=3)
    numpyro.sample("x", fn.mask(mask), obs=x)


def true_root(size):
    return np.linalg.cholesky(0.6 ** np.abs(np.arange(size) - np.arange(size)[:, None]))


def simulate(model, rng, rows=ROWS, size=COLUMNS):
    if model is quartic:  # by rejection from its Gaussian part
        precision = np.eye(3) - 0.5 * (np.eye(3, k=1) + np.eye(3, k=-1))
        x = rng.multivariate_normal(np.zeros(3), np.linalg.inv(precision), 30 * rows)
        return x[rng.random(len(x)) < np.exp(-(x**4).sum(1))][:rows]
    x = rng.normal(size=(rows, size)) @ true_root(size).T
    return x if model is gaussian else x / np.sqrt(rng.chisquare(DF, (rows, 1)) / DF)


def with_gaps(x, share, rng, at_random=False):
    """At random, the first column is always seen, and drives the gaps in the others."""
    chance = np.full(x.shape, share)
    if at_random:
        push = 1.5 * x[:, :1] / x[:, 0].std()
        level = optimize.brentq(lambda a: special.expit(a + push).mean() - share, -9, 9)
        chance = special.expit(level + push) * (np.arange(x.shape[1]) > 0)
    return np.where(rng.random(x.shape) < chance, np.nan, x)


def free_parameters(by_site):
    below = np.tril_indices(COLUMNS, -1)
    return np.hstack([x[below] if name == "root" else x for name, x in sorted(by_site.items())])


def complete_cases(model, x):
    is_whole = ~np.isnan(x).any(1)  # masked, not dropped, so that nothing is compiled again
    return nf.ScoreMatching(model).run(0, np.nan_to_num(x), is_whole)


def without_gaps(model, x):
    return complete_cases(model, x)


def mean_imputation(model, x):
    filled = np.where(np.isnan(x), np.nanmean(x, 0), x)
    return nf.ScoreMatching(model).run(0, filled, np.ones(len(x), bool))


def gradient_em(model, x):
    return nf.GradientEM(model).run(0, x)


def outcome(method, model, x):
    try:
        fit = method(model, x)
    except nf.ModelError:
        return None
    return free_parameters(fit.params), free_parameters(fit.standard_errors), fit.verdict.trusted


def coverage_of(model):
    """Bias is the worst parameter's, in sds of its estimate. A refused fit covers nothing."""
    elliptical = {"mean": np.zeros(COLUMNS), "scale": np.ones(COLUMNS), "root": true_root(COLUMNS)}
    truth, rows = free_parameters(QUARTIC if model is quartic else elliptical), []
    for at_random, share in itertools.product((False, True), (0.3, 0.6)):
        rng = np.random.default_rng([at_random, int(100 * share)])
        whole = [simulate(model, rng) for _ in range(DATA_SETS)]
        gappy = [with_gaps(x, share, rng, at_random) for x in whole]
        row = {"Model": model.__name__, "Gaps": f"{share:.0%} {'MAR' if at_random else 'MCAR'}"}
        for method in (gradient_em, without_gaps, complete_cases, mean_imputation):
            sets = whole if method is without_gaps else gappy
            found = filter(None, (outcome(method, model, x) for x in sets))
            values, errors, trusted = map(np.array, zip(*found, strict=True))
            covered = (np.abs(values - truth) < 1.96 * errors).sum(0) / DATA_SETS
            bias = np.abs(values.mean(0) - truth) / (values.std(0) + 1e-12)
            row[method.__name__] = f"{covered.mean():.1%}, bias {min(bias.max(), 99):.2f}"
            if method is gradient_em:
                worst = np.abs(covered - 0.95).max() / np.sqrt(0.95 * 0.05 / DATA_SETS)
                row |= {"Worst, in binomial se": f"{worst:.1f}", "Trusted": trusted.sum()}
        rows.append(row)
    show(rows)


def gaussian_coverage():
    coverage_of(gaussian)


def student_coverage():
    coverage_of(student)


def quartic_coverage():
    coverage_of(quartic)


def imputed_by_nuts(x):
    gaps = np.nonzero(np.isnan(x))
    unseen = numpyro.sample(
        "unseen", dist.ImproperUniform(dist.constraints.real, (), gaps[0].shape)
    )
    student(jnp.asarray(x).at[gaps].set(unseen))


def time_student(method):
    rng = np.random.default_rng(0)
    x = with_gaps(simulate(student, rng, 2000, 5), 0.3, rng)
    if method == "nuts":
        numpyro.set_host_device_count(4)
        numpyro.enable_x64()
    start = time.perf_counter()
    if method == "nuts":
        kernel = NUTS(lambda: imputed_by_nuts(x))
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False)
        mcmc.run(jax.random.key(0))
        scale = np.asarray(mcmc.get_samples()["scale"]).mean(0)
        return {"seconds": time.perf_counter() - start, "scale": scale.mean()}
    fit = gradient_em(student, x)
    assert fit.verdict.trusted
    found = {"fit": time.perf_counter() - start, "scale": fit.params["scale"].mean()}
    fit.get_samples()
    return found | {"seconds": time.perf_counter() - start}


def time_rows(name, rows):
    model, rng = globals()[name], np.random.default_rng(0)
    x = with_gaps(simulate(model, rng, rows, 10), 0.3, rng)
    start = time.perf_counter()
    fit = gradient_em(model, x)
    found = {"trusted": fit.verdict.trusted, "fit": time.perf_counter() - start}
    fit.get_samples()
    return found | {"with draws": time.perf_counter() - start, "GB": peak_gb()}


def speed():
    ours, peer = median_of_three(time_student, "em"), fresh(time_student, "nuts")
    show([{"Method": "GradientEM", **ours.round(3)}, {"Method": "NUTS", **peer}])
    speeds = peer["seconds"] / ours
    print(f"Speed: {speeds.fit:.1f}, or {speeds.seconds:.1f} with draws\n")


def size():
    cases = [("gaussian", 10**4), ("gaussian", 10**5), ("student", 10**4)]
    show(
        [
            {"Model": m, "Rows": n} | {k: round(v, 2) for k, v in fresh(time_rows, m, n).items()}
            for m, n in cases
        ]
    )


if __name__ == "__main__":
    main(gaussian_coverage, student_coverage, quartic_coverage, speed, size)
