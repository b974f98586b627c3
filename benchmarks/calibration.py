"""How often a trusted result is wrong, on random problems with known answers."""

import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd

import numpyro_fisher as nf
from benchmarks.harness import main, show
from benchmarks.interval_calibration import intervals
from benchmarks.posteriors.random_models import LEVELS, Problem, model

SEEDS = range(200_000, 202_000)  # the methods were tuned on seeds below 102,000
MAX_DISTANCE, MAX_SD_ERROR, MAX_TAIL_RATIO = 0.15, 0.15, 2.0


def measure_errors(samples, marginals):
    """The worst Wasserstein-1 distance in sds, relative sd error, and ratio of a 1% tail's mass."""
    errors = [(0.0, 0.0, 1.0)]
    for site, (percentiles, sd) in marginals.items():
        draws = samples[site].reshape(len(samples[site]), -1)
        distance = np.abs(np.quantile(draws, LEVELS, axis=0) - percentiles).mean(0) / sd
        tails = np.stack([draws < percentiles[0], draws > percentiles[-1]]).mean(1) / 0.01
        ratio = np.maximum(tails, 1 / np.maximum(tails, 1e-3))
        errors.append((distance.max(), np.abs(draws.std(0) / sd - 1).max(), ratio.max()))
    return np.max(errors, axis=0)


def run_problem(problem):
    arguments, hard, nuisance = problem.draw()
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=nf.FitWarning):
        fit = nf.FisherVI(model).run(problem.seed, *arguments)
    seconds = time.perf_counter() - start
    hard_errors, nuisance_errors = (measure_errors(fit.get_samples(), x) for x in (hard, nuisance))
    distance, sd_error, _ = np.maximum(hard_errors, nuisance_errors)
    return problem._asdict() | {
        "stage": fit.verdict.stage,
        "trusted": fit.verdict.trusted,
        "wrong": distance > MAX_DISTANCE
        or sd_error > MAX_SD_ERROR
        or hard_errors[2] > MAX_TAIL_RATIO,
        "distance": distance,
        "sd_error": sd_error,
        "tail_ratio": hard_errors[2],
        "nuisance_tail_ratio": nuisance_errors[2],
        "evaluations": fit.num_gradients,
        "seconds": seconds,
    }


def run_problems(seeds):
    """Sorted by model and shape, so that each process compiles each program about once."""
    problems, records = sorted(map(Problem.from_seed, seeds)), []
    with ProcessPoolExecutor(os.process_cpu_count(), get_context("spawn")) as pool:
        for record in pool.map(run_problem, problems, chunksize=25):
            print(record, file=sys.stderr, flush=True)
            records.append(record)
    return pd.DataFrame(records)


def posteriors():
    runs = run_problems(SEEDS)
    show(
        {
            "Family": family,
            "Posteriors": len(group),
            "Trusted": f"{group.trusted.mean():.1%}",
            "Trusted and wrong": (group.trusted & group.wrong).sum(),
            "Trusted, with a nuisance tail off": (
                group.trusted & (group.nuisance_tail_ratio > MAX_TAIL_RATIO)
            ).sum(),
            "Median evaluations": f"{group.evaluations.median():,.0f}",
        }
        for family, group in [*runs.groupby("family"), ("All", runs)]
    )


if __name__ == "__main__":
    main(posteriors, intervals)
