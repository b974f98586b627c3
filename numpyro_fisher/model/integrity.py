"""Detecting that a fitted model no longer gives the density that was fitted.

A model can read state that no snapshot holds: a file, an environment variable, an extension type
or an enclosing effect handler. So each trace made for a result is followed by a trace of the
density, whose digest must equal the one recorded with the result.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.extend.core import Jaxpr, Literal

from numpyro_fisher.core.compilation import float64
from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.core.global_state import hold_global_lock
from numpyro_fisher.model import replay
from numpyro_fisher.model.density import Model

_MESSAGE = (
    "The model no longer gives the density that was fitted. It reads state that has changed since "
    "the fit and that could not be copied, such as a file, a random number generator, a library's "
    "object or an enclosing effect handler. Restore that state, or pass it to the model as an "
    "argument and fit again."
)


class DensityCheck:
    """Calling it raises ``ModelError`` unless the model traces as it did at construction."""

    def __init__(self, model: Model) -> None:
        self._model, self._is_running = model, False
        self._digest = _compute_density_digest(model)

    @hold_global_lock
    def __call__(self) -> None:
        if self._is_running:  # its own trace schedules it again
            return
        self._is_running = True
        try:
            digest = _compute_density_digest(self._model)
        except Exception as error:
            raise ModelError(f"{_MESSAGE} It now raises {error!r}.") from error
        finally:
            self._is_running = False
        if digest != self._digest:
            raise ModelError(_MESSAGE)


@hold_global_lock
def install_density_check(model: Model) -> Callable[[], None]:
    """Make every later trace of ``model``, on any arguments, check its density."""
    snapshot = model.bound.model
    snapshot.check = snapshot.check or DensityCheck(model)
    return snapshot.check


def _compute_density_digest(model: Model) -> bytes:
    def read_sites(sites: replay.Trace) -> dict[str, Any]:
        terms = {n: replay.log_terms(x) for n, x in sites.items() if x["type"] == "sample"}
        return terms | {n: jnp.asarray(sites[n]["value"]) for n in model.survey.deterministic}

    # Validation is a global setting, and a change to it is not a change to the model.
    with float64(), np.errstate(all="ignore"), numpyro.validation_enabled(False):
        program = model.latent_program(read_sites)
    digest = hashlib.sha1(repr(sorted(program.output)).encode(), usedforsecurity=False)
    _hash_value((program.jaxpr, program.constants), digest.update)
    return digest.digest()


def _hash_value(value: Any, update: Callable[[Any], None]) -> None:
    """Unlike ``jaxprs.fingerprint``, it skips closures, so it is equal in another process."""
    if isinstance(value, Jaxpr):
        indices: dict[Any, int] = {}
        groups: list[Any] = [("inputs", [*value.constvars, *value.invars], value.consts)]
        for equation in value.eqns:
            parameters = [x for name, x in sorted(equation.params.items()) if name != "name"]
            groups.append((equation.primitive.name, equation.invars + equation.outvars, parameters))
        groups.append(("outputs", value.outvars, []))
        for name, atoms, parameters in groups:
            literals = [np.asarray(x.val) for x in atoms if isinstance(x, Literal)]
            operands = [
                None if isinstance(x, Literal) else indices.setdefault(x, len(indices))
                for x in atoms
            ]
            update(repr((name, operands)).encode())
            _hash_value((literals, parameters), update)
    elif isinstance(value, tuple | list):
        for item in value:
            _hash_value(item, update)
    elif isinstance(value, jax.core.Tracer):
        return
    elif isinstance(value, jax.Array):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = jax.random.key_data(value) if is_key else value
        _hash_value([np.asarray(shard.data) for shard in array.addressable_shards], update)
    elif isinstance(value, np.ndarray):
        update(np.ravel(value).view(np.uint8))
    elif isinstance(value, int | float | np.number | np.dtype):
        update(str(value).encode())
