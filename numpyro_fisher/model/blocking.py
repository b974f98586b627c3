"""Messages that a model's own ``numpyro.handlers.block`` hides, or must not hide."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from numpyro import handlers

from numpyro_fisher.core.errors import ModelError, quoted


class UnblockableMessage(dict[str, Any]):
    """A message that no handler can stop, until ``is_blockable`` is set."""

    is_blockable = False

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "stop" or self.is_blockable:
            super().__setitem__(key, value)


def find_hidden_message(ignored_blocks: Collection[Any]) -> dict[str, Any] | None:
    """The message for which a ``block`` is now requesting a PRNG key, if one is.

    That request is all that outer handlers see of a hidden latent, subsampled plate or ``scan``.
    It does not refer to the message, so the message is read from the call stack.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not handlers.block.process_message.__code__:
        frame = frame.f_back
    if frame is None or frame.f_locals["self"] in ignored_blocks:
        return None
    return frame.f_locals["msg"]


def create_hidden_site_error(names: Sequence[str]) -> ModelError:
    return ModelError(
        f"Site {quoted(names)} has no value and is hidden by numpyro.handlers.block, so it can be "
        "neither fitted nor integrated out. Expose it, or fix its value with condition inside the "
        "block. block(expose=...) also hides every scan and cond; use block(hide=...) around those."
    )
