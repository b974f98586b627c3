"""NumPyro's NUTS behind the same gateway and the same result, to compare a fit with."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC, NUTS

from numpyro_fisher.approximation.fit import approximate, first_starts
from numpyro_fisher.core.compilation import Applied, Program, float64
from numpyro_fisher.core.options import (
    Key,
    check_callable,
    check_count,
    check_flags,
    check_number,
    describe_call,
    generator,
)
from numpyro_fisher.core.progress import Progress, is_watched
from numpyro_fisher.model.target import Draws, Target, at_rest
from numpyro_fisher.results.numpyro_run import STATISTICS, judge_run, sample_stats, with_modes
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.results.sources import ModelSource
from numpyro_fisher.variational.empirical import read_target


@dataclass(frozen=True)
class NUTSBaseline:
    """NumPyro's NUTS on the density that ``FisherVI`` fits, under a verdict.

    A Gaussian is fitted first only to refuse improper posteriors and to look for other modes.
    The sampler uses nothing of it, so the two methods' draws are independent evidence. Chains
    run in parallel if there is a device for each (see ``numpyro.set_host_device_count``).

    Parameters
    ----------
    model
        A NumPyro model.
    num_warmup, num_samples
        Iterations of each chain.
    num_chains, target_accept_prob, dense_mass, max_tree_depth
        As in NumPyro.
    progress_bar
        Show NumPyro's progress bar in a terminal or a notebook.
    """

    model: Callable[..., Any]
    _: KW_ONLY
    num_warmup: int = 1000
    num_samples: int = 1000
    num_chains: int = 4
    target_accept_prob: float = 0.8
    dense_mass: bool = False
    max_tree_depth: int = 10
    progress_bar: bool = True

    def __post_init__(self) -> None:
        check_callable("model", self.model)
        check_flags(dense_mass=self.dense_mass, progress_bar=self.progress_bar)
        check_number("target_accept_prob", self.target_accept_prob, 0, 1)
        depths: Any = self.max_tree_depth  # NumPyro also takes a pair, for warm-up and sampling
        for depth in depths if isinstance(depths, tuple) and len(depths) == 2 else [depths]:
            check_count("max_tree_depth", depth)
        check_count("num_warmup", self.num_warmup, least=0)
        check_count("num_samples", self.num_samples)
        check_count("num_chains", self.num_chains)

    def run(self, rng_key: Key, /, *args: Any, **kwargs: Any) -> Posterior:
        """Sample the posterior. It refuses and warns as ``FisherVI.run`` does."""
        rng = generator(rng_key)
        with float64(), np.errstate(all="ignore"):
            with Progress(self.progress_bar) as progress:
                target, doubts = read_target(self.model, args, kwargs, rng, progress)
                target.refuse_oversized(self.num_samples * self.num_chains)
                starts = first_starts(target, rng)
                found, fitted = approximate(target, starts, rng), target
            target = fitted.as_written()
            mcmc = self._sample(target, starts, rng)
            draws, stats = target.evaluate(np.array(mcmc.get_samples())), sample_stats(mcmc)
            verdict = judge_run(draws.position, target.owners, self.num_chains, stats)
            verdict = with_modes(verdict, fitted, found, draws.position).with_reasons(doubts)
            posterior = Posterior(
                method="NUTSBaseline",
                verdict=verdict,
                num_gradients=int(stats["n_steps"].sum()),
                num_chains=self.num_chains,
                samples=target.values(draws.position, draws.watched),
                statistics=stats,
                source=ModelSource(target.model, target=target),
                call=describe_call(self, rng_key),
                fitted=target.model.bound.params,
            )
        verdict.warn()
        return posterior

    def _sample(self, target: Target, starts: Draws, rng: np.random.Generator) -> MCMC:
        program = target.model.density_program() if target.chart.centring else target.program
        chart = target.chart._replace(centring=None)
        if any(x.dtype == float and np.isnan(np.asarray(x)).any() for x in program.constants):
            program, chart = target.program, target.chart  # whose masked gaps are filled
        program.callback_failures = target.program.callback_failures
        inputs = program.inputs((chart, target.data))
        density = Applied(program, inputs)
        size = target.model.survey.dim
        free = target.restrict(np.arange(size))

        def potential(position: jax.Array) -> jax.Array:
            full = position if len(free) == size else jnp.zeros(size).at[free].set(position)
            return -density(at_rest(density, full))[0]

        kernel = NUTS(
            potential_fn=_guard_potential(potential, program, starts.position[0]),
            target_accept_prob=self.target_accept_prob,
            dense_mass=self.dense_mass,
            max_tree_depth=self.max_tree_depth,
        )
        has_devices = jax.local_device_count() >= self.num_chains
        mcmc = MCMC(
            kernel,
            num_warmup=self.num_warmup,
            num_samples=self.num_samples,
            num_chains=self.num_chains,
            chain_method="parallel" if has_devices else "sequential",
            progress_bar=self.progress_bar and is_watched(),
        )
        near_zero = np.resize(starts.position[2::2], (self.num_chains, target.dim))
        mcmc.run(
            jax.random.key(rng.integers(2**31)),
            init_params=jnp.asarray(near_zero if self.num_chains > 1 else near_zero[0]),
            extra_fields=tuple(STATISTICS),
        )
        return mcmc


def _guard_potential(
    potential: Callable[[jax.Array], jax.Array], program: Program, example: np.ndarray
) -> Callable[[jax.Array], jax.Array]:
    """Return ``potential`` with NaN, which NUTS rejects, wherever a callback raises."""
    value_and_grad = program.guard(jax.value_and_grad(potential), example)
    if value_and_grad is None:
        return potential
    guarded = jax.custom_vjp(lambda position: value_and_grad(position)[0])
    guarded.defvjp(value_and_grad, lambda gradient, cotangent: (cotangent * gradient,))
    return guarded
