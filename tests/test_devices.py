"""Rows split over CPU devices, and over two processes, against the answer on one device."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[1] / "examples/several_devices.py"
# Every kernel on the rows must have them split, and results must work without the host's copy.
AUDIT = """
import runpy, sys
import jax, numpy as np, pytest
from numpyro_fisher.core import compilation

names = runpy.run_path(sys.argv.pop(1), run_name="__main__")
for executable in compilation._executables.values():
    inputs = jax.tree.leaves(executable.args_info[0][0]), executable.input_shardings[0][0]
    for array, sharding in zip(*inputs):
        assert array.shape != (2000, 3) or sharding is None or not sharding.is_fully_replicated
x, y, _ = map(names["split"], names["read_rows"]())
fit = names["nf"].FisherVI(names["model"], num_samples=40).run(0, x, y=y)
assert fit.to_inference_data(posterior_predictive=True).log_likelihood["y"].shape == (1, 40, 2000)
with pytest.raises(names["nf"].ModelError, match="sharded 'y'"):
    names["nf"].FisherVI(lambda y: names["model"](np.ones((2000, 1)), np.sort(y))).run(0, y)
"""


@pytest.fixture(scope="module")
def alone():
    names = runpy.run_path(str(EXAMPLE))
    return names["analyse"](*names["read_rows"]())


def start(*options):
    command = [sys.executable, "-c", AUDIT, EXAMPLE, *options]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )


def answers(*processes):
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def assert_same(found, alone):
    for name in ("score matching", "gradient-EM"):
        np.testing.assert_allclose(found[name], alone[name], rtol=1e-7)
    # Rounding changes the draws. Each mean has an sd of 0.016, and an error of that over 63.
    np.testing.assert_allclose(found["posterior mean"], alone["posterior mean"], atol=4 * 0.00036)
    assert found["fic"] == pytest.approx(alone["fic"], rel=2e-4)


def test_four_devices(alone):
    assert_same(*answers(start()), alone)


def test_two_processes_on_loopback(alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", "2"]
    first, second = answers(*(start(*options, "--process", rank) for rank in "01"))
    assert first == second
    assert_same(first, alone)
