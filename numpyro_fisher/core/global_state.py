"""Exclusive access to process-wide state: NumPyro's handler stack and Python's warning filters."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps

# One lock for all of it, so that there is no lock order to get wrong.
GLOBAL_LOCK = threading.RLock()

_pending_checks: list[set[Callable[[], None]]] = []  # a set for each trace in progress


def hold_global_lock[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a function that enters an effect handler outside ``trace_exclusively``."""

    @wraps(function)
    def call_with_lock(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with GLOBAL_LOCK:
            return function(*args, **kwargs)

    return call_with_lock


@contextmanager
def trace_exclusively() -> Iterator[None]:
    """Hold the lock for one trace, then run the checks that the trace scheduled.

    They also run after an exception, because a failed check is its likely cause.
    """
    with GLOBAL_LOCK:
        _pending_checks.append(set())
        try:
            yield
        finally:
            for check in _pending_checks.pop():
                check()


@hold_global_lock
def schedule_check(check: Callable[[], None]) -> None:
    """Call ``check`` once when the current trace, if any, has removed its handlers."""
    if _pending_checks:
        _pending_checks[-1].add(check)


@contextmanager
def ignore_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Overlapping ``catch_warnings`` blocks in two threads would leave a filter installed."""
    with GLOBAL_LOCK, warnings.catch_warnings(action="ignore", category=category):
        yield
