"""Every public call at two sizes, beside its alternative. Set CALLS to time only some by name."""

import gc
import os
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
import numpyro

import numpyro_fisher as nf
from benchmarks import harness
from benchmarks.calls import CALLS, Study, claims

SIZES = (500, 5000)  # rows
_REPEATED_BELOW = 10  # seconds; a longer call is all work, and is not run again


def timed(name, rows, side):
    """Lazy imports count for neither side, and ``imports`` times them."""
    import arviz  # noqa: F401
    import equinox  # noqa: F401
    import matplotlib.pyplot  # noqa: F401
    import optax  # noqa: F401
    import ot  # noqa: F401

    numpyro.enable_x64()
    numpyro.set_host_device_count(4 if "NUTS" in CALLS[name][1] + name else 1)
    study, seconds = Study(rows), []
    function = CALLS[name][0](study)[side]
    while len(seconds) < 2 and sum(seconds) < _REPEATED_BELOW:
        gc.collect()
        start = time.perf_counter()
        jax.block_until_ready(function())
        seconds.append(time.perf_counter() - start)
    shutil.rmtree(study.folder)
    times = " / ".join(f"{x:.2g}" if x < 10 else f"{x:.0f}" for x in seconds)
    return f"{times}, {harness.peak_gb():.1f}"


def calls():
    """A cell is the first call's seconds / the second's, and the process's peak GB."""
    chosen, rows = os.environ.get("CALLS", "").split(), []
    for name, (_, alternative) in CALLS.items():
        if chosen and name not in chosen:
            continue
        row = {"Call": f"`{name}`"} | {
            f"{n:,} rows": harness.fresh(timed, name, n, 0) for n in SIZES
        }
        if alternative:
            row["Alternative"] = alternative
            row |= {f"Its {n:,}": harness.fresh(timed, name, n, 1) for n in SIZES}
        rows.append(row)
        print(row, file=sys.stderr, flush=True)
    harness.show(rows)


def imports():
    def seconds(modules):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"import {modules}"], check=True, capture_output=True)
        return time.perf_counter() - start

    chosen = ("numpyro_fisher", "numpyro", "numpyro, arviz")
    harness.show([{x: f"{np.median([seconds(x) for _ in range(5)]):.2f} s" for x in chosen}])


def many_fits(is_resized):
    """With a new size each time, every fit compiles and an old program must be let go."""
    peaks = {}
    for i in range(1, 201):
        study = Study(100 + i * is_resized)
        nf.FisherVI(claims).run(i, study.x, study.y).predict(0)
        shutil.rmtree(study.folder)
        if i % 50 == 0:
            gc.collect()
            peaks[f"GB after {i} fits"] = round(harness.peak_gb(), 3)
    return {"Data": "of a new size" if is_resized else "of one size", **peaks}


def leaks():
    harness.show([harness.fresh(many_fits, is_resized) for is_resized in (False, True)])


if __name__ == "__main__":
    harness.main(imports, calls, leaks)
