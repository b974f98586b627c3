"""Langevin dynamics as a kernel for NumPyro's ``MCMC``."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.gibbs import GIBBS_SITES_KWARG

from numpyro_fisher.core.compilation import Program
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.core.integrator import Scored, langevin_step
from numpyro_fisher.core.options import check_flags, check_number
from numpyro_fisher.generation.kernel import MOST_STARTS, ModelKernel, first_finite
from numpyro_fisher.model.coordinates import constrainer, plain_chart
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.replay import Message
from numpyro_fisher.model.sites import Survey
from numpyro_fisher.sampling.hmc import DIVERGENT_ENERGY

_BEST_ACCEPTANCE, _UNADJUSTED_ACCEPTANCE = 0.574, 0.95
_UNBIASED_ACCEPTANCE = 0.9
_DECAY_AFTER = 1000  # steps


class LangevinState(NamedTuple):
    z: dict[str, jax.Array]  # unconstrained
    potential_energy: jax.Array
    score: jax.Array  # flat
    step_size: jax.Array  # before any decay
    scale: jax.Array  # of each coordinate
    moments: jax.Array  # running means and variances, of the position and of the score
    accept_prob: jax.Array  # for an unadjusted step, what Metropolis would have given it
    diverging: jax.Array
    i: jax.Array
    rng_key: jax.Array


class Langevin(ModelKernel):
    """The step x + a score(x) + sqrt(2a) noise on a model's continuous latents, unconstrained.

    Parameters
    ----------
    model
        A NumPyro model.
    adjusted
        Accept or reject each step by Metropolis, which makes the draws exact. If False, every
        finite step is taken, and a shrinks after warm-up so that the bias does.
    step_size
        The step a. By default warm-up adapts it, and a scale for each coordinate.
    decay
        After t unadjusted steps, the step is a (1 + t / 1000) ** -decay.
    """

    default_fields = ("z", "diverging", "accept_prob")

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        adjusted: bool = True,
        step_size: float | None = None,
        decay: float = 1 / 3,
    ) -> None:
        super().__init__(model)
        check_flags(adjusted=adjusted)
        if step_size is not None:
            check_number("step_size", step_size, 0)
        check_number("decay", decay, 0, 1, brackets="[]")
        self.adjusted, self.step_size, self.decay = adjusted, step_size, decay

    def init(
        self, rng_key: Any, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> Any:
        state = super().init(rng_key, num_warmup, init_params, model_args, model_kwargs)
        if others := (model_kwargs or {}).get(GIBBS_SITES_KWARG):
            self._refuse_moving_bounds(model_args, model_kwargs, others)
        return state

    def _refuse_moving_bounds(self, args: Any, kwargs: Any, others: dict[str, Any]) -> None:
        """``Gibbs`` keeps unconstrained values, which another block's move would then shift."""

        def bounds(others: dict[str, Any], _: Any) -> dict[str, Any]:
            model = self._model(args, kwargs | {GIBBS_SITES_KWARG: others})
            sites = model.trace(lambda *_: None, ())
            return {
                name: jax.tree.leaves(sites[name]["fn"].support) for name in self._survey.blocks
            }

        for name, read in (
            Program(bounds, jax.tree.map(jnp.asarray, others), ()).points_read().items()
        ):
            if read:
                raise ModelError(
                    f"The support of site {name!r} depends on {quoted(read)}, in another block of "
                    "Gibbs. Put them in one block, or sample it on a fixed range and rescale it."
                )

    def get_diagnostics_str(self, state: LangevinState) -> str:
        return f"step size {state.step_size:.2e}, acceptance {state.accept_prob:.2f}"

    def doubts(self, stats: Mapping[str, np.ndarray]) -> list[str]:
        """What ``Posterior.from_mcmc`` should add to its verdict."""
        rate = float(np.mean(stats["acceptance_rate"]))
        if self.adjusted or rate >= _UNBIASED_ACCEPTANCE:
            return []
        return [
            f"The unadjusted steps bias the draws of {quoted(self._survey.latent)}: Metropolis "
            f"would have kept only {rate:.0%} of them. Lower step_size, or use adjusted=True."
        ]

    def _check(self, found: Survey) -> None:
        if found.drawn:
            raise ModelError(
                f"Latent site {quoted(found.drawn)} is discrete, so Langevin has no score for it. "
                "Give it to GibbsWithGradients in a Gibbs sampler, or have it summed out with "
                "infer={'enumerate': 'parallel'}."
            )

    def _chooser(self, z: Any) -> Callable[[Message, Any], Any]:
        return constrainer(self._survey, self._flat(z), plain_chart(self._survey.dim))

    def _flat(self, z: Any) -> jax.Array:
        return jnp.concatenate([jnp.ravel(z[name]) for name in self._survey.blocks], dtype=float)

    def _moved(self, state: LangevinState, to: Scored) -> LangevinState:
        z = {name: to.position[b.span].reshape(b.shape) for name, b in self._survey.blocks.items()}
        return state._replace(z=z, potential_energy=-to.log_density, score=to.score)

    def _start(self, model: Model, key: Any, params: Any) -> LangevinState:
        (key, start_key), dim = jax.random.split(key), model.survey.dim

        def attempt(i: Any) -> Scored:
            # Raw predictors overflow anywhere but near zero, so later starts close in on it.
            reach = 2 * 1e-8 ** (i / MOST_STARTS)
            drawn = reach * jax.random.uniform(jax.random.fold_in(start_key, i), (dim,), minval=-1)
            return _evaluate(model, self._flat(params) if params else drawn)

        zero, zeros = jnp.zeros(()), jnp.zeros(dim)
        start = first_finite(
            attempt, lambda x: jnp.isfinite(x.log_density), Scored(zeros, zero, zeros)
        )
        scale = 1 + zeros if self.step_size else 1 / jnp.maximum(jnp.abs(start.score), 1)
        moments = jnp.array([[start.position, start.score], [zeros, zeros]])
        step_size = zero + (self.step_size or 0.3 * dim ** (-1 / 3))
        rest = (step_size, scale, moments, zero, jnp.array(False), jnp.zeros((), int), key)
        return self._moved(LangevinState({}, zero, zeros, *rest), start)

    def _refresh(self, model: Model, state: LangevinState) -> LangevinState:
        return self._moved(state, _evaluate(model, self._flat(state.z)))

    def _step(self, model: Model, state: LangevinState) -> LangevinState:
        key, noise_key, accept_key = jax.random.split(state.rng_key, 3)
        start = Scored(self._flat(state.z), -state.potential_energy, state.score)
        is_adapting = (state.i < self._num_warmup) & (self.step_size is None)
        step_size = state.step_size
        if not self.adjusted:
            step_size *= (
                1 + jnp.maximum(state.i - self._num_warmup, 0) / _DECAY_AFTER
            ) ** -self.decay
        metric, noise = (
            Gaussian(start.position, state.scale),
            jax.random.normal(noise_key, state.scale.shape),
        )
        end, log_ratio = langevin_step(
            lambda x: _evaluate(model, x), metric, start, noise, step_size
        )
        accept_prob = jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0)))
        is_taken = jax.random.uniform(accept_key) < accept_prob
        if not self.adjusted:
            is_taken |= ~is_adapting & jnp.isfinite(end.log_density)
        here = jax.tree.map(lambda new, old: jnp.where(is_taken, new, old), end, start)
        state = self._moved(state, here)._replace(
            accept_prob=accept_prob,
            diverging=~(log_ratio > -DIVERGENT_ENERGY) & (end.log_density != -jnp.inf),
            i=state.i + 1,
            rng_key=key,
        )
        return jax.lax.cond(is_adapting, lambda: self._adapted(state, here), lambda: state)

    def _adapted(self, state: LangevinState, here: Scored) -> LangevinState:
        """The scales minimise the Fisher divergence from a standard normal, as in ``FisherVI``."""
        (means, variances), weight = state.moments, jnp.minimum(5 / state.i, 0.5)
        offsets = jnp.stack([here.position, here.score]) - means
        variances = (1 - weight) * (variances + weight * offsets**2)
        scale = jnp.sqrt(jnp.sqrt(variances[0]) / jnp.sqrt(variances[1]))
        is_usable = (scale > 0) & jnp.isfinite(scale) & (state.i < 0.8 * self._num_warmup)
        wanted = _BEST_ACCEPTANCE if self.adjusted else _UNADJUSTED_ACCEPTANCE
        excess = jnp.maximum((state.accept_prob - wanted) / (1 - wanted), -3)
        return state._replace(
            step_size=state.step_size * jnp.exp(excess * (1 + state.i / 10) ** -0.7),
            scale=jnp.where(
                is_usable, jnp.clip(scale, state.scale / 2, 2 * state.scale), state.scale
            ),
            moments=jnp.stack([means + weight * offsets, variances]),
        )


def _evaluate(model: Model, position: jax.Array) -> Scored:
    chart = plain_chart(model.survey.dim)
    value, score = jax.value_and_grad(lambda x: model.log_density(x, chart, ())[0])(position)
    is_sound = jnp.isfinite(value + score.sum()) | (value == -jnp.inf)
    return Scored(position, jnp.where(is_sound, value, jnp.nan), score)
