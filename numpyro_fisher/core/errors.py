"""The two ways in which the library objects: a refusal and a warning."""

from collections.abc import Iterable


class ModelError(ValueError):
    """The model or its data cannot be used. The message gives site, cause and remedy."""


class EnumerationError(ValueError):
    """Why discrete latents cannot be summed out. It reaches the user inside a ``ModelError``."""


class FitWarning(UserWarning):
    """A result failed its checks. Its verdict holds the reasons."""


def quoted(names: Iterable[str], limit: int = 5) -> str:
    """Distinct names for a message: ``'a', 'b' and 3 more``."""
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(map(repr, distinct[:limit]))
    return shown + (f" and {len(distinct) - limit} more" if len(distinct) > limit else "")
