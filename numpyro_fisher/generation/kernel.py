"""What a kernel needs to run in NumPyro's ``MCMC``, alone or as a block of its ``Gibbs``."""

import copy
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.options import key_of
from numpyro_fisher.model.arguments import bind_as_given
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.faults import bad_arguments
from numpyro_fisher.model.replay import Message
from numpyro_fisher.model.sites import Survey, survey

MOST_STARTS = 100


class ModelKernel(MCMCKernel):
    """Subclasses write one chain. Their states have ``z``, ``potential_energy`` and ``rng_key``."""

    sample_field = "z"

    def __init__(self, model: Callable[..., Any]) -> None:
        if not callable(model):
            raise TypeError(f"{type(self).__name__} takes a NumPyro model, not {model!r}.")
        self.model, self._num_warmup = model, 0
        self._survey: Any = None

    def init(
        self, rng_key: Any, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> Any:
        bound = bind_as_given(self.model, model_args, model_kwargs or {})
        found = survey(bound, is_drawn=self._is_drawn)
        # As in NumPyro's own kernels, param sites keep their initial values.
        self._survey = found.keeping(found.latent.keys() - found.params.keys())
        self._num_warmup, model = num_warmup, Model(bound, self._survey)
        self._check(self._survey)
        if init_params and (missing := self._survey.latent.keys() - init_params.keys()):
            raise ModelError(f"init_params has no value for {quoted(sorted(missing))}. Give all.")

        def start(key: Any, params: Any) -> Any:
            return self._start(model, key, params)

        state = jax.jit(start if is_prng_key(rng_key) else jax.vmap(start))(rng_key, init_params)
        energy = state.potential_energy
        if not isinstance(energy, jax.core.Tracer) and not jnp.isfinite(energy).all():
            raise ModelError(
                f"The model has no finite density at any start of {quoted(self._survey.latent)}"
                f"{bad_arguments(bound)}. Check the data against its support, or pass init_params."
            )
        return state

    def sample(self, state: Any, model_args: Any, model_kwargs: Any) -> Any:
        return self._for_each_chain(self._step, state, model_args, model_kwargs)

    def refresh(self, state: Any, model_args: Any, model_kwargs: Any) -> Any:
        return self._for_each_chain(self._refresh, state, model_args, model_kwargs)

    def postprocess_fn(self, model_args: Any, model_kwargs: Any) -> Callable[[Any], Any]:
        def values(z: Any) -> dict[str, Any]:
            model = self._model(model_args, model_kwargs)
            sites = model.trace(self._chooser(z), ())
            return {name: sites[name]["value"] for name in model.survey.returned}

        return jax.jit(values)  # MCMC calls it once outside its own loop

    def wrap_model(self, wrapper: Callable[[Any], Any]) -> Self:
        kernel = copy.copy(self)
        kernel.model, kernel._survey = wrapper(self.model), None
        return kernel

    def _model(self, args: Any, kwargs: Any) -> Model:
        return Model(bind_as_given(self.model, args, kwargs or {}), self._survey)

    def _for_each_chain(self, method: Any, state: Any, args: Any, kwargs: Any) -> Any:
        def one(state: Any) -> Any:
            return method(self._model(args, kwargs), state)

        return one(state) if is_prng_key(state.rng_key) else jax.vmap(one)(state)

    def _is_drawn(self, site: Message) -> bool:
        """Whether a discrete latent is not to be summed out."""
        return site["infer"].get("enumerate") != "parallel"

    def _check(self, found: Survey) -> None:
        raise NotImplementedError

    def _start(self, model: Model, key: Any, params: Any) -> Any:
        raise NotImplementedError

    def _step(self, model: Model, state: Any) -> Any:
        raise NotImplementedError

    def _refresh(self, model: Model, state: Any) -> Any:
        raise NotImplementedError

    def _chooser(self, z: Any) -> Callable[[Message, Any], Any]:
        raise NotImplementedError


def first_finite(attempt: Callable[[Any], Any], is_finite: Callable[[Any], Any], like: Any) -> Any:
    """``attempt(i)`` for the first i at which it is finite, or else for the last."""

    def goes_on(carry: Any) -> Any:
        return (carry[0] == 0) | ((carry[0] < MOST_STARTS) & ~is_finite(carry[1]))

    return jax.lax.while_loop(goes_on, lambda c: (c[0] + 1, attempt(c[0])), (0, like))[1]


def uniforms(key: Any, step: Any, block: Any, shape: tuple[int, ...]) -> jax.Array:
    """Those of one block of one step. It hashes once, as each hash takes long to compile."""
    words = jax.random.key_data(key).ravel()
    own = jnp.stack(
        [
            words[0] + jnp.asarray(step).astype("uint32"),
            words[-1] + jnp.asarray(block).astype("uint32"),
        ]
    )
    return jax.random.uniform(key_of(own), shape)
