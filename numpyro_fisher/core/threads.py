"""Keeping NumPy's threads out of XLA's way."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from threadpoolctl import ThreadpoolController

_lock, _limits = threading.Lock(), ExitStack()
_users = 0


@functools.cache
def _numpy_blas() -> ThreadpoolController:
    """Not SciPy's, which JAX calls for a model's own factorisations."""
    controller = ThreadpoolController()
    paths = [library["filepath"] for library in controller.select(user_api="blas").info()]
    return controller.select(filepath=list(filter(_is_bundled_with_numpy, paths)))


def _is_bundled_with_numpy(library_path: str) -> bool:
    """Wheels put shared libraries inside the package, or beside it in ``numpy.libs``."""
    package, library = Path(np.__file__).resolve().parent, Path(library_path).resolve()
    return library.is_relative_to(package) or library.is_relative_to(package.with_suffix(".libs"))


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """After each small product, idle BLAS threads spin on the cores that the model needs.

    The limit holds for the whole process, so the last of any concurrent fits lifts it.
    """
    global _users
    with _lock:
        if not _users:
            _limits.enter_context(_numpy_blas().limit(limits=1))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limits.close()
