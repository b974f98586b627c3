"""A progress bar that appears only on long runs that somebody is watching."""

import sys
import time
from typing import Self

from tqdm.auto import tqdm

_QUIET_SECONDS = 2.0


def is_watched() -> bool:
    """Whether output goes to a terminal or a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """Counts model evaluations under the name of the current stage."""

    def __init__(self, enabled: bool = False) -> None:
        self.stage = ""
        self._count = 0
        self._show_at = time.monotonic() + _QUIET_SECONDS if enabled and is_watched() else None
        self._bar: tqdm | None = None

    def advance(self, count: int) -> None:
        self._count += count
        if self._bar is not None:
            self._bar.set_description(self.stage, refresh=False)
            self._bar.update(count)
        elif self._show_at is not None and time.monotonic() >= self._show_at:
            self._bar = tqdm(desc=self.stage, initial=self._count, unit=" gradients", leave=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = self._show_at = None
