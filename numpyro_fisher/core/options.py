"""Reading the options that every method takes."""

import dataclasses
import difflib
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from numpyro_fisher.core.errors import ModelError, quoted

Key = int | np.integer | np.ndarray | jax.Array


def generator(rng_key: Key) -> np.random.Generator:
    """A NumPy generator for a JAX key or an int; ``0`` and ``jax.random.key(0)`` agree.

    Random numbers are drawn on the host because each new use of ``jax.random`` costs a
    compilation, which takes longer than a whole fit of a small model.
    """
    check_not_transformed()
    return np.random.default_rng(_words(rng_key))


def seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    """For compiled code, which turns each into a key with ``key_of``."""
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def key_of(seed: Any) -> jax.Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def describe_call(method: Any, rng_key: Key) -> str:
    """A method's run as code, with its key and the options that differ from their defaults."""
    model, *options = dataclasses.fields(method)
    name = getattr(method.model, "__name__", model.name)
    given = {
        x.name: getattr(method, x.name) for x in options if getattr(method, x.name) is not x.default
    }
    shown = [f"{k}={'...' if k == 'optimizer' else repr(v)}" for k, v in given.items()]
    return f"{type(method).__name__}({', '.join([name, *shown])}).run({describe_key(rng_key)}, ...)"


def describe_key(rng_key: Key) -> str:
    """As the int that gives the same numbers, where there is one."""
    words = _words(rng_key)
    return str(words[0] * 2**32 + words[1]) if len(words) == 2 else f"numpy.uint32({words})"


def _words(rng_key: Key) -> list[int]:
    if isinstance(rng_key, numbers.Integral):
        return list(divmod(int(rng_key) % 2**64, 2**32))
    if isinstance(rng_key, jax.Array) and jax.dtypes.issubdtype(rng_key.dtype, jax.dtypes.prng_key):
        rng_key = jax.random.key_data(rng_key)
    if getattr(rng_key, "dtype", None) != np.uint32 or np.ndim(rng_key) != 1:
        raise TypeError(
            f"The first argument must be one JAX key or an int, not {type(rng_key).__name__}. "
            "The model's own arguments follow it, as in run(0, x, y=y)."
        )
    return np.asarray(rng_key).tolist()


def check_count(name: str, value: int, least: int = 1, most: float = np.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    if value > most:
        raise ValueError(f"{name} may be at most {most:,}, not {value:,}.")


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {value!r}.")


def check_number(
    name: str, value: Any, lower: float, upper: float = np.inf, *, brackets: str = "()"
) -> None:
    """``brackets`` says which bounds are included, as in interval notation."""
    is_scalar = isinstance(value, numbers.Real | np.ndarray | jax.Array) and not getattr(
        value, "ndim", 0
    )
    if not (
        is_scalar
        and not isinstance(value, bool)
        and (value >= lower if brackets[0] == "[" else value > lower)
        and (value <= upper if brackets[1] == "]" else value < upper)
    ):
        interval = f"{brackets[0]}{lower:g}, {upper:g}{brackets[1]}"
        expected = (
            "positive and finite"
            if interval == "(0, inf)"
            else f"between {lower:g} and {upper:g}, in {interval}"
        )
        raise ValueError(f"{name} must be a number that is {expected}, not {value!r}.")


def check_callable(name: str, value: Any, description: str = "a NumPyro model") -> None:
    if not callable(value):
        raise TypeError(f"{name} must be {description}, which is a function, not {value!r}.")


def check_optimizer(optimizer: Any) -> None:
    is_optax = all(hasattr(optimizer, name) for name in ("init", "update"))
    if optimizer is not None and (not is_optax or hasattr(optimizer, "get_params")):
        raise TypeError("optimizer must be an Optax optimiser, such as optax.adam(1e-3).")


def check_site_names(name: str, value: Any) -> None:
    is_names = isinstance(value, Collection) and all(isinstance(x, str) for x in value)
    if value is not None and not is_names:
        raise TypeError(f"{name} must be a site's name or a list of names, not {value!r}.")


def select_sites(sites: Any, available: Collection[str]) -> list[str]:
    """The names in ``sites``, which is one name, several, or None for all of ``available``."""
    names = [sites] if isinstance(sites, str) else [] if sites is None else list(sites)
    if unknown := [str(name) for name in names if name not in available]:
        matches = difflib.get_close_matches(unknown[0], list(available), n=1)
        suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
        raise ValueError(
            f"This result has no site {quoted(unknown)}. Its sites are "
            f"{quoted(available, limit=20)}.{suggestion}"
        )
    return names or list(available)


def check_not_transformed() -> None:
    trace_state = get_opaque_trace_state()
    with jax.core.eval_context():
        is_transformed = trace_state != get_opaque_trace_state()
    if is_transformed:
        raise ModelError(
            "This method cannot run under jax.jit, jax.vmap, jax.grad or another JAX "
            "transformation: it compiles the model itself, and its control flow needs concrete "
            "values. Call it outside the transformation, in a Python loop for several keys or "
            "data sets. Data of the same shape reuses the compiled model."
        )
