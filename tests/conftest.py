"""Process-wide settings that reduce the CPU time of the tests, most of which is compilation."""

import os
import tempfile

import pytest

# NumPy and JAX read these variables when they load, and subprocesses inherit them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers already use every core
# This is only a default: the options that the library passes to `compile` take precedence, and so
# does a later flag. Level 0 compiles faster still, but doubles the run time of training loops.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=1 {os.environ.get('XLA_FLAGS', '')}"

CACHE_DIRECTORY = pytest.StashKey[str]()


def pytest_configure(config):
    """Share one JAX compilation cache among the workers, for the duration of this run.

    JAX reports a cache hit as a compilation, so tests that count compilations are unaffected.
    """
    import jax

    directory = getattr(config, "workerinput", {}).get("jax_cache_directory")
    if directory is None:
        temporary_directory = tempfile.TemporaryDirectory(prefix="jax-cache-")
        config.add_cleanup(temporary_directory.cleanup)
        directory = config.stash[CACHE_DIRECTORY] = temporary_directory.name
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["jax_cache_directory"] = node.config.stash[CACHE_DIRECTORY]
