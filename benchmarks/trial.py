"""One method on one posterior, in this fresh process: prints a line of JSON."""

import json
import os
import resource
import sys
import time
import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.methods import METHODS, import_package
from benchmarks.posteriors.catalog import error, percentiles
from benchmarks.posteriors.models import POSTERIORS


def logistic(x, y):
    with numpyro.plate("predictors", x.shape[1]):
        beta = numpyro.sample("beta", dist.Normal(0.0, 2.5))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def logistic_data(rows=20_000, columns=50):
    """Predictors whose neighbours have correlation 0.9."""
    rng = np.random.default_rng(0)
    lags = np.abs(np.subtract.outer(np.arange(columns), np.arange(columns)))
    x = rng.multivariate_normal(np.zeros(columns), 0.9**lags, rows)
    logits = x @ rng.normal(0, columns**-0.5, columns)
    return {"x": x, "y": (rng.logistic(size=rows) < logits).astype(int)}


def perturbed(kwargs):
    """New data of the same shapes."""
    return {
        name: 1.001 * value if name in ("x", "y") and value.dtype.kind == "f" else value
        for name, value in kwargs.items()
    }


def main(method, name, seed):
    warnings.simplefilter("ignore")
    if method != "fisher":  # the peers need both settings, and FisherVI neither
        numpyro.enable_x64()
        numpyro.set_host_device_count(4 if method == "nuts" else 1)
    if method == "pathfinder":  # its batched LAPACK calls deadlock a pool of two threads
        os.environ["PJRT_NPROC"] = "16"
    import_package(method)
    if name == "logistic":
        model, kwargs = logistic, logistic_data()
    else:
        model, kwargs = POSTERIORS[name].model, POSTERIORS[name].kwargs()

    start = time.perf_counter()
    samples, fit = METHODS[method](model, kwargs, seed)
    samples = jax.tree.map(np.asarray, samples)
    record = {"seconds": time.perf_counter() - start}
    record["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    reference = percentiles().get(name)
    if reference:
        record["error"] = error(samples, reference)
    if name == "logistic":
        record["percentiles"] = np.quantile(samples["beta"], np.arange(1, 100) / 100, 0).tolist()
    if fit:
        record |= {"trusted": fit.verdict.trusted, "stage": fit.verdict.stage}
        record["gradients"] = fit.num_gradients
        if reference:
            record["plain_error"] = error(fit.variational.get_samples(), reference)
            record["plain_trusted"] = fit.variational.verdict.trusted
    if fit and seed == 0:
        events = []
        jax.monitoring.register_event_duration_secs_listener(lambda e, *_, **__: events.append(e))
        start = time.perf_counter()
        METHODS[method](model, perturbed(kwargs), seed + 1)
        record["second_seconds"] = time.perf_counter() - start
        record["second_compilations"] = sum("backend_compile" in event for event in events)
    print(json.dumps(record))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
