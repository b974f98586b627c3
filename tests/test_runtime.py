"""Contracts with XLA and with NumPy's BLAS, and the setup script's interpreter check."""

import os
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from numpyro_fisher.core import compilation, threads

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("work", [1, 10**9])
def test_xla_accepts_each_compiler_option(work):
    lowered = jax.jit(lambda x: x + 1).lower(1.0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_unknown_option"):
        lowered.compile({"xla_unknown_option": True})
    for name, value in compilation._compiler_options(work).items():
        assert lowered.compile({name: value})(1.0) == 2.0


@pytest.mark.parametrize(
    ("library_path", "expected"),
    [
        ("numpy.libs/libopenblas.so", True),
        ("numpy/.dylibs/libopenblas.dylib", True),
        ("scipy.libs/libopenblas.so", False),
    ],
)
def test_numpy_blas_is_identified_under_any_directory_name(library_path, expected, monkeypatch):
    site_packages = Path("/numpyro_fisher/.venv/site-packages")
    monkeypatch.setattr(np, "__file__", str(site_packages / "numpy/__init__.py"))
    assert threads._is_bundled_with_numpy(str(site_packages / library_path)) is expected


@pytest.mark.parametrize("script", ["quickstart", "test"])
def test_script_rejects_another_python_before_installing(script, tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / ".python-version", tmp_path)
    interpreter = tmp_path / "python"
    interpreter.write_text("#!/bin/sh\necho 3.15\n")
    interpreter.chmod(0o755)
    environment = os.environ | {"PYTHON": str(interpreter)}
    result = subprocess.run(
        tmp_path / "scripts" / script, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "needs Python 3.14" in result.stderr
    assert not (tmp_path / ".venv").exists()
