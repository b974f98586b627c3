"""Hierarchical, high-dimensional and large-data posteriors, beside NUTS and nutpie."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import numpyro
import pandas as pd
from scipy.stats import gmean

import numpyro_fisher as nf
from benchmarks import harness, trial
from benchmarks.methods import METHODS, import_package
from benchmarks.posteriors import catalog, hierarchies
from benchmarks.posteriors.hierarchies import HIERARCHIES
from benchmarks.posteriors.models import POSTERIORS

PEER_LIMIT = 240  # seconds


def measure(method, name, seed, reference_file=None):
    if method != "fisher":
        numpyro.enable_x64()
        numpyro.set_host_device_count(4 if method == "nuts" else 1)
    import_package(method)
    problem = HIERARCHIES.get(name) or POSTERIORS[name]
    kwargs, start = problem.kwargs(), time.perf_counter()
    samples, fit = METHODS[method](problem.model, kwargs, seed)
    samples = jax.tree.map(np.asarray, samples)
    record = {"seconds": time.perf_counter() - start, "peak_gb": harness.peak_gb()}
    if reference_file:
        record["error"] = hierarchies.error(problem, samples, np.load(reference_file))
    elif name in catalog.percentiles():
        record["error"] = catalog.error(samples, catalog.percentiles()[name])
    else:
        record["ess"] = least_ess(samples)
    if fit:
        record |= {"trusted": fit.verdict.trusted, "gradients": fit.num_gradients}
        record |= {"stage": fit.verdict.stage, "reasons": fit.verdict.reasons}
    return record


def least_ess(samples):
    """ArviZ's bulk ESS of the worst scalar, from four chains that lie end to end."""
    import arviz
    import xarray

    columns = np.hstack([x.reshape(len(x), -1) for x in samples.values()])
    draws = (("chain", "draw", "scalar"), columns.reshape(4, -1, columns.shape[1]))
    return float(arviz.ess(xarray.Dataset({"all": draws}))["all"].min())


def race(name, seeds, nuts_seeds=1):
    """By method, a table of its runs."""
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "exact.npz")) if name in HIERARCHIES else None
        if file:
            harness.fresh(save_exact, name, file)
        runs = {}
        counts = {"fisher": seeds, "nuts": nuts_seeds, "nutpie": 1}
        for method, seed in [(m, seed) for m, count in counts.items() for seed in range(count)]:
            try:
                run = harness.fresh(measure, method, name, seed, file, limit=PEER_LIMIT)
            except (subprocess.TimeoutExpired, subprocess.CalledProcessError) as failure:
                is_slow = isinstance(failure, subprocess.TimeoutExpired)
                run = {"failure": f"over {PEER_LIMIT} s" if is_slow else "failed"}
            print(name, method, run, file=sys.stderr, flush=True)
            runs.setdefault(method, []).append(run)
    return {method: pd.DataFrame(own) for method, own in runs.items()}


def save_exact(name, file):
    np.savez(file, **hierarchies.percentiles(HIERARCHIES[name]))


def peer_cell(runs):
    if "seconds" not in runs:
        return runs.failure[0]
    return f"{runs.seconds.median():.1f} ({runs.error.median():.2f})"


def accuracy_table(names, seeds, nuts_seeds=1):
    rows, speeds = [], []
    for name in names:
        peers = race(name, seeds, nuts_seeds)
        ours = peers.pop("fisher")
        speeds.append(peers["nuts"].seconds.median() / ours.seconds.median())
        rows.append(
            {
                "Posterior": name,
                "Right and trusted": f"{(ours.trusted & (ours.error <= 0.1)).sum()} of {seeds}",
                "Worst error": f"{ours.error.max():.3f}",
                "Seconds": f"{ours.seconds.median():.2f}",
                "Peak GB": f"{ours.peak_gb.max():.2f}",
                **{f"{peer}: seconds (error)": peer_cell(runs) for peer, runs in peers.items()},
                "Speed against NUTS": f"{speeds[-1]:.1f}",
            }
        )
    harness.show(rows)
    print(f"Geometric mean of the speeds: {gmean(speeds):.1f}\n")


def centred():
    radon = "radon_hierarchical_intercept_centered"
    accuracy_table(["eight_schools_centered", radon, "irt_2pl", "centred_funnel"], 5, 3)


def funnels():
    accuracy_table(["funnel_10", "funnel_100", "grunfeld"], 5)


def large():
    accuracy_table(["groups_10000", "state_space_2000"], 3)


def horseshoe():
    def listed(values, digits):
        return ", ".join(f"{value:.{digits}f}" for value in values)

    harness.show(
        {
            "Method": method,
            "Seconds": listed(runs.seconds, 0),
            "Least bulk ESS": listed(runs.ess, 0),
            "ESS a second": listed(runs.ess / runs.seconds, 1),
            "Trusted": f"{runs.trusted.sum()} of {len(runs)}" if "trusted" in runs else "",
        }
        if "seconds" in runs
        else {"Method": method, "Seconds": runs.failure[0]}
        for method, runs in race("ovarian_horseshoe", 3, 3).items()
    )


def logistic(rows):
    kwargs, start = trial.logistic_data(rows), time.perf_counter()
    fit = nf.FisherVI(trial.logistic).run(0, **kwargs)
    seconds = time.perf_counter() - start
    return {
        "Rows": f"{rows:,}",
        "Seconds": f"{seconds:.1f}",
        "Peak GB": f"{harness.peak_gb():.2f}",
        "Trusted": fit.verdict.trusted,
    }


def many_rows():
    harness.show(harness.fresh(logistic, rows) for rows in (100_000, 300_000, 1_000_000))


def fit_two_modes(seed):
    fit = nf.FisherVI(hierarchies.two_modes).run(seed)
    levels, draws = hierarchies.LEVELS, fit.get_samples()["x"]
    rng = np.random.default_rng(0)
    exact = rng.normal(rng.choice([-5.0, 5.0], 10**6, p=[0.3, 0.7]))
    error = np.abs(np.quantile(draws, levels) - np.quantile(exact, levels)).mean() / exact.std()
    return {"trusted": fit.verdict.trusted, "error": error}


def modes():
    runs = pd.DataFrame([fit_two_modes(seed) for seed in range(20)])
    counts = {
        "Right and trusted": (runs.trusted & (runs.error <= 0.1)).sum(),
        "Untrusted": (~runs.trusted).sum(),
        "Trusted but not right": (runs.trusted & (runs.error > 0.1)).sum(),
        "Worst error": f"{runs.error.max():.3f}",
    }
    harness.show([counts])


if __name__ == "__main__":
    harness.main(centred, funnels, large, horseshoe, many_rows, modes)
