"""Deciding whether an exception is the model's or this package's, and explaining the model's.

An exception is the model's if it was raised after this package passed control to the model or
to one of its distributions, and before control came back through one of our handlers. Any other
exception is ours, unless NumPyro also fails on the model without our handlers: mismatched shapes,
for example, may first fail in our code.
"""

import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.infer import init_to_uniform
from numpyro.infer.util import log_density

from numpyro_fisher.core import devices
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model.containers import convert_to_array, is_complex, is_numeric
from numpyro_fisher.model.unnormalized import Unnormalized

_PACKAGE_PREFIX = __name__.partition(".")[0] + "."
_LIBRARIES = ("funsor", "jax", "numpy", "numpyro", "opt_einsum")


def call_model(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In a traceback, this frame marks where control passes to the model."""
    return model(*args, **kwargs)


def is_raised_by_model(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_in_model = False
    for caller, frame in zip([None, *frames], frames, strict=False):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code is call_model.__code__:
            is_in_model = True
        elif module == Unnormalized.__module__:  # a distribution that calls the user's function
            is_in_model = frame is not frames[-1]
        elif module.startswith(_PACKAGE_PREFIX) or _is_package_handler_call(caller, frame):
            is_in_model = False
        elif isinstance(frame.f_locals.get("self"), dist.Distribution):
            is_in_model = is_in_model or frame.f_code.co_name != "__init__"
    return is_in_model


def is_raised_by_library(error: BaseException) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def _is_package_handler_call(caller: FrameType | None, frame: FrameType) -> bool:
    """Whether NumPyro called one of our handlers, wherever the method is defined."""
    if caller is None or caller.f_code.co_name != "apply_stack":
        return False
    is_package_handler = type(caller.f_locals.get("handler")).__module__.startswith(_PACKAGE_PREFIX)
    return is_package_handler and frame.f_globals is not caller.f_globals


def find_model_error(error: Exception, run: Callable[[Any], None], data: Any) -> Exception | None:
    """The model's own exception that accounts for ``error``, or None if ``error`` is ours."""
    if is_raised_by_model(error):
        return error
    model_errors: list[Exception] = []

    def compute_log_density(offset: jax.Array, key: jax.Array, data: Any) -> jax.Array:
        def initialize_site(site: dict[str, Any]) -> Any:
            value = call_model(init_to_uniform, site)
            is_continuous = value is not None and jnp.result_type(value).kind == "f"
            return value + offset if is_continuous else value

        model = handlers.substitute(handlers.seed(run, key), substitute_fn=initialize_site)
        try:
            return jnp.asarray(call_model(log_density, model, (data,), {}, {})[0], float)
        except Exception as reproduced:  # caught before JAX filters its traceback
            if is_raised_by_model(reproduced):
                model_errors.append(reproduced)
            return offset

    try:
        jax.make_jaxpr(jax.grad(compute_log_density))(0.0, jax.random.key(0), data)
    except Exception as reproduced:
        # A model may be valid with no reverse-mode derivative, so only the same error counts.
        if type(reproduced) is type(error) and str(reproduced) == str(error):
            return error
    return next(iter(model_errors), None)


def create_complex_error(site_name: str) -> ModelError:
    return ModelError(
        f"Site {site_name!r} has complex data or parameters, and a log density must be real. "
        "Model the real and imaginary parts separately, with .real and .imag, or take abs()."
    )


def create_empty_data_error(site_names: list[str]) -> ModelError:
    return ModelError(
        f"The data is empty: observed site {quoted(site_names)} has no rows, so there is nothing "
        "to fit. Check the filter or query that produced the data."
    )


def explain_model_error(sites: list[str], cause: Exception, arguments: dict[str, Any]) -> str:
    where = f"at or after site {sites[-1]!r}" if sites else "before its first site"
    if isinstance(cause, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        if split := [name for name, value in arguments.items() if devices.is_split(value)]:
            return (
                f"The model needs a concrete value {where}, of a latent or of the sharded "
                f"{quoted(split)}. Use jax.numpy alone, and pass sizes such as the number of "
                "groups as Python ints."
            )
        return (
            f"The model needs the concrete value of a latent {where}: a Python `if`, `int` or "
            "loop, a NumPy function or a NumPy array indexed by it. That cannot be compiled or "
            "differentiated. Use jax.numpy, with jnp.where in place of `if`."
        )
    message = f"The model raised {type(cause).__name__} {where}: {str(cause).strip()}"
    arrays = {name: convert_to_array(value) for name, value in arguments.items()}
    empty = [name for name, array in arrays.items() if getattr(array, "size", None) == 0]
    if "size of plate should be positive" in str(cause):
        source = f"argument {quoted(empty)} has no rows, and " * bool(empty)
        return (
            f"The data is empty: {source}a plate {where} has size 0, which NumPyro does not "
            "allow. Check the filter or query that produced the data."
        )
    if empty:
        message += f"\nArgument {quoted(empty)} is empty: it has no rows."
    if complex_names := [name for name, array in arrays.items() if is_complex(array)]:
        message += (
            f"\nArgument {quoted(complex_names)} is complex. If the model needs real values, "
            "pass .real and .imag separately."
        )
    if "same dtypes" in str(cause) or "equal types" in str(cause):
        return (
            f"{message}\nThe fit runs in float64. Remove fixed dtypes from the model, and pass as "
            "arguments any arrays that it keeps in an object, or call numpyro.enable_x64() first."
        )
    text = [
        name
        for name, array in arrays.items()
        if isinstance(array, np.ndarray) and not (is_numeric(array) or is_complex(array))
    ]
    if text and not isinstance(cause, AttributeError | KeyError):
        return (
            f"These arguments are not numeric: {quoted(text)}. If the model computes with them, "
            f"convert them first, as pandas.factorize does for categories. {message}"
        )
    if "must have integer" in str(cause) or "must be of integer" in str(cause):
        return f"{message}\nPass each index as integers, with .astype(int), and without gaps."
    if not sites and isinstance(cause, TypeError):
        return f"{message}\nThe model's arguments go to run, and a method's options to its class."
    return f"{message}\nCheck the model's names and shapes there against its arguments."
