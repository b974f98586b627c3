"""One regression with its rows split over devices, fitted three ways.

Run it alone for four CPU devices in one process. Or start one copy for each host:

    python several_devices.py --coordinator host0:8476 --processes 2 --process 0
"""

import argparse
import json

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.sharding import NamedSharding, PartitionSpec

import numpyro_fisher as nf

ROWS = 2000


def model(x, y):
    beta = numpyro.sample("beta", dist.Normal(0.0, 5.0).expand([x.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def read_rows():
    """Predictors, outcomes, and the outcomes with a fifth of them missing."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, 3))
    y = rng.normal(x @ [1.0, -2.0, 0.5], 0.7)
    return x, y, np.where(rng.random(ROWS) < 0.2, np.nan, y)


def split(whole):
    """Each process gives its own share of the rows, which it could read from its own file."""
    rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
    own = np.array_split(whole, jax.process_count())[jax.process_index()]
    return jax.make_array_from_process_local_data(rows, own)


def analyse(x, y, gappy):
    fit = nf.FisherVI(model).run(0, x, y)
    return {
        "posterior mean": fit.get_samples()["beta"].mean(0).tolist(),
        "fic": float(nf.fic(fit).value),
        "score matching": nf.ScoreMatching(model).run(0, x, y).params["beta"].tolist(),
        "gradient-EM": nf.GradientEM(model).run(0, x, gappy).params["beta"].tolist(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int)
    options = parser.parse_args()
    numpyro.enable_x64()  # or JAX rounds the rows to float32 as it places them
    jax.config.update("jax_num_cpu_devices", 1 if options.coordinator else 4)
    if options.coordinator:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process,
            coordinator_bind_address=options.coordinator,
        )
    print(json.dumps(analyse(*map(split, read_rows()))))
