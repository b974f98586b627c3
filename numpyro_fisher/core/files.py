"""Writing a file so that a failure or an interrupt leaves the old one whole."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path to write, which replaces ``path`` only if the block completes.

    The new file gets the permissions of the old one and, where that is allowed, its owners.
    """
    destination = Path(path).expanduser().resolve()
    destination.parent.resolve(strict=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, destination.name)
        with _propagate_interrupts():
            yield temporary_path
        if destination.exists():
            _copy_permissions(destination, temporary_path)
        temporary_path.replace(destination)


def _copy_permissions(source: Path, destination: Path) -> None:
    status = source.stat()
    for owners in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(destination, *owners)
    shutil.copystat(source, destination)  # which includes access control lists
    os.utime(destination)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Deliver Ctrl-C after the block. Interrupted, xarray can leave its HDF5 lock acquired."""
    deferred: list[Callable[[], None]] = []
    try:
        with _wrap_interrupt_handler(deferred.append):
            yield
    finally:
        if deferred:
            deferred[0]()


@contextmanager
def _propagate_interrupts() -> Iterator[None]:
    """Python discards an interrupt that it raises inside a finalizer, so raise that one again."""
    interrupts: list[BaseException] = []

    def record_interrupt(handle_signal: Callable[[], None]) -> None:
        try:
            handle_signal()
        except BaseException as interrupt:
            interrupts.append(interrupt)
            raise

    with _wrap_interrupt_handler(record_interrupt):
        yield
    if interrupts:
        raise interrupts[0]


@contextmanager
def _wrap_interrupt_handler(wrapper: Callable[[Callable[[], None]], None]) -> Iterator[None]:
    """On SIGINT, pass ``wrapper`` a call to the present handler. Only the main thread has one."""
    handler: Any = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: wrapper(lambda: handler(*arguments)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
