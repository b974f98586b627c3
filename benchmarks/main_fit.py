"""FisherVI beside its peers, each run in a fresh process: prints Markdown tables."""

import argparse
import json
import subprocess
import sys

import numpy as np
import pandas as pd
from scipy.stats import gmean, norm

from benchmarks.harness import show
from benchmarks.methods import METHODS
from benchmarks.posteriors.catalog import database
from benchmarks.posteriors.models import POSTERIORS

SMALL = [name for name, posterior in POSTERIORS.items() if not posterior.large]
RIGHT, WRONG = 0.1, 0.15


def trial(method, name, seed, limit):
    command = [sys.executable, "-m", "benchmarks.trial", method, name, str(seed)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=limit, check=True)
        record = json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        record = {"seconds": limit, "error": np.inf, "failure": "timed out"}
    except subprocess.CalledProcessError as failure:
        record = {"seconds": np.nan, "error": np.inf, "failure": failure.stderr[-200:]}
    record = {"method": method, "name": name, "seed": seed} | record
    print({k: v for k, v in record.items() if k != "percentiles"}, file=sys.stderr, flush=True)
    return record


def report_small(runs):
    ours = runs[runs.method == "fisher"]
    seconds = runs.pivot_table("seconds", "name", "method", "median").reindex(SMALL)
    errors = runs.pivot_table("error", "name", "method", "max")
    speed = seconds.rdiv(seconds["nuts"], axis=0)
    show(
        [
            {
                "Method": method,
                "Right": f"{(errors[method] <= RIGHT).sum()} of {len(SMALL)}",
                "Median seconds": f"{seconds[method].median():.2f}",
                "Speed against NUTS": f"{gmean(speed[method].dropna()):.1f}",
            }
            for method in METHODS
            if method in seconds
        ]
    )
    show(
        [
            {
                "Posterior": name,
                "Stages": ", ".join(sorted(set(own.stage), reverse=True)),
                "Worst error": f"{own.error.max():.3f}",
                "Unrefined error": f"{own.plain_error.median():.3f}",
                "Evaluations": f"{own.gradients.median():,.0f}",
                "Seconds": f"{seconds.fisher[name]:.2f}",
                "Second run": f"{own.second_seconds.max():.2f}",
                "NUTS seconds": f"{seconds.nuts[name]:.1f}",
                "Speed": f"{speed.fisher[name]:.1f}",
            }
            for name in SMALL
            for own in [ours[ours.name == name]]
        ]
    )
    trusted, plain_trusted = ours.trusted.astype(bool), ours.plain_trusted.astype(bool)
    misled = (trusted & (ours.error > WRONG)) | (plain_trusted & (ours.plain_error > WRONG))
    plain_right = (ours.plain_error <= RIGHT).groupby(ours.seed).sum()
    figures = {
        "Right and trusted": f"{(trusted & (ours.error <= RIGHT)).sum()} of {len(ours)}",
        "Trusted but wrong, refined or not": misled.sum(),
        "Right without refinement, by seed": ", ".join(map(str, plain_right)),
        "Speed against NUTS, geometric mean": f"{gmean(speed.fisher):.1f}",
        "Speed against NUTS, least": f"{speed.fisher.min():.1f}",
        "Evaluations, median": f"{ours.gradients.median():,.0f}",
        "Compilations in second runs": f"{ours.second_compilations.sum():.0f}",
        "Peak memory, GB": f"{ours.peak_gb.max():.2f}",
    }
    show([{"Figure": name, "Measured": value} for name, value in figures.items()])


def report_logistic(ours, theirs):
    ours_q, theirs_q = np.array(ours["percentiles"]), np.array(theirs["percentiles"])
    sd = (theirs_q[83] - theirs_q[15]) / (2 * norm.ppf(0.84))
    row = {
        "Seconds": f"{ours['seconds']:.2f}",
        "NUTS seconds": f"{theirs['seconds']:.0f}",
        "Speed": f"{theirs['seconds'] / ours['seconds']:.0f}",
        "Distance from NUTS": f"{(np.abs(ours_q - theirs_q).mean(0) / sd).max():.3f}",
        "Trusted": ours["trusted"],
        "Peak GB": f"{ours['peak_gb']:.2f}",
    }
    show([row])


def main():
    parts = ["small", "logistic"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--peers", nargs="*", choices=list(METHODS)[2:], default=list(METHODS)[2:])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--limit", type=float, default=3600, help="seconds for any one run")
    options = parser.parse_args()
    database()
    if "small" in options.parts:
        plan = [("fisher", seed) for seed in range(options.seeds)]
        plan += [(method, 0) for method in ("nuts", *options.peers)]
        runs = [trial(m, name, seed, options.limit) for name in SMALL for m, seed in plan]
        report_small(pd.DataFrame(runs))
    if "logistic" in options.parts:
        ours = [trial("fisher", "logistic", seed, options.limit) for seed in range(options.seeds)]
        median = sorted(ours, key=lambda run: run["seconds"])[len(ours) // 2]
        report_logistic(median, trial("nuts", "logistic", 0, options.limit))


if __name__ == "__main__":
    main()
