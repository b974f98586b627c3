"""Gibbs with gradients as a kernel for NumPyro's ``MCMC``."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.infer.gibbs import GIBBS_SITES_KWARG

from numpyro_fisher.core.errors import FitWarning, ModelError, quoted
from numpyro_fisher.core.options import check_flags, check_number
from numpyro_fisher.generation import flips
from numpyro_fisher.generation.differences import (
    MOST_COLOURS,
    Calibration,
    Differences,
    overlap,
)
from numpyro_fisher.generation.flips import Informed
from numpyro_fisher.generation.kernel import ModelKernel, first_finite, uniforms
from numpyro_fisher.model.coordinates import fixer
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.replay import Message, log_joint
from numpyro_fisher.model.sites import Survey

METHODS = ("gradient", "aligned terms", "exact differences")
_GRADIENT, _TERMS, _EXACT = range(3)
_CHUNK = 32  # entries whose exact differences are computed together
_ACCEPTANCE, _MOST_RATE = 0.6, 0.9
_USEFUL, _PERFECT = 0.4, 0.98  # overlaps of a cheap table with the exact one
_SLOW = 4096  # runs of the model for one table
_SAFEGUARD_EVERY = 4  # draws

Draw = Callable[[Any, tuple[int, ...]], jax.Array]  # uniforms, for a block's number and a shape


class Tuning(NamedTuple):
    log_rates: jax.Array  # of redrawing an entry: with a cheap table, and with the exact one
    overlaps: jax.Array  # running sums, (2, 2): for each cheap method, shared and in all
    calibration: Calibration
    colours: jax.Array

    @property
    def quality(self) -> jax.Array:
        """Of the gradient and of the terms; zero until measured."""
        return self.overlaps[..., 0] / (self.overlaps[..., 1] + 1e-30)

    @property
    def method(self) -> jax.Array:
        """An index of ``METHODS``."""
        return jnp.where(self.quality.max(-1) > _USEFUL, self.quality.argmax(-1), _EXACT)


class GibbsWithGradientsState(NamedTuple):
    z: dict[str, jax.Array]
    potential_energy: jax.Array
    tuning: dict[str, Tuning]
    i: jax.Array
    rng_key: jax.Array


class GibbsWithGradients(ModelKernel):
    """Informed moves on a model's binary and categorical latents.

    Warm-up finds, for each site, the cheapest way to tell which changes are likely, and how many
    entries can change at once. A Metropolis step keeps the draws exact.

    Parameters
    ----------
    model
        A NumPyro model whose latents are all discrete, unless this is a block of ``Gibbs``.
    sweeps
        About how many times each entry is redrawn between two draws.
    single_flip
        Propose one change in each site for each draw, as the original method does.
    """

    def __init__(
        self, model: Callable[..., Any], *, sweeps: float = 4.0, single_flip: bool = False
    ) -> None:
        super().__init__(model)
        check_number("sweeps", sweeps, 0, 1000, brackets="(]")
        check_flags(single_flip=single_flip)
        self.sweeps, self.single_flip = sweeps, single_flip
        self._is_block = False

    def init(
        self, rng_key: Any, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> Any:
        self._is_block = GIBBS_SITES_KWARG in (model_kwargs or {})
        return super().init(rng_key, num_warmup, init_params, model_args, model_kwargs)

    def methods(self, state: GibbsWithGradientsState) -> dict[str, str]:
        """What warm-up chose for each site, in the first chain."""
        return {n: METHODS[int(jnp.ravel(x.method)[0])] for n, x in state.tuning.items()}

    def get_diagnostics_str(self, state: GibbsWithGradientsState) -> str:
        return ", ".join(f"{name}: {method}" for name, method in self.methods(state).items())

    def _is_drawn(self, site: Message) -> bool:
        return not self._is_block or super()._is_drawn(site)

    def _check(self, found: Survey) -> None:
        if found.blocks:
            raise ModelError(
                f"Latent site {quoted(found.blocks)} is continuous, and GibbsWithGradients moves "
                "only discrete ones. Use numpyro.infer.Gibbs([(GibbsWithGradients(model), "
                f"{list(found.drawn)}), (NUTS(model), None)])."
            )
        if found.discrete:
            raise ModelError(
                f"Latent site {quoted(found.discrete)} is marked to be summed out, which "
                "GibbsWithGradients does not do. Remove its infer={'enumerate': 'parallel'}."
            )
        for name, support in found.drawn.items():
            if not support:
                raise ModelError(
                    f"Latent site {name!r} has no fixed, finite list of values for each entry. "
                    "Give it a support such as Bernoulli's or Categorical's."
                )

    def _chooser(self, z: Any) -> Callable[[Message, Any], Any]:
        return fixer(z)

    def _start(self, model: Model, key: Any, params: Any) -> GibbsWithGradientsState:
        # Hashed, because ``uniforms`` counts up from it and users' keys are often neighbours.
        key, sites = jax.random.fold_in(key, 0), model.survey.latent

        def attempt(i: Any) -> tuple[Any, Any]:
            z = {}
            for n, (name, support) in enumerate(model.survey.drawn.items()):
                # Later starts lie nearer the lowest level, which hard constraints tend to allow.
                share = uniforms(key, -1 - n, i, sites[name].shape) ** (1.3**i)
                drawn = support.start + (share * len(support)).astype(int)
                z[name] = jnp.asarray(params[name], int) if params else drawn
            return z, -log_joint(model.trace(fixer(z), ()))

        like = {name: jnp.zeros(site.shape, int) for name, site in sites.items()}, jnp.zeros(())
        z, energy = first_finite(attempt, lambda x: jnp.isfinite(x[1]), like)
        tuning = {
            name: Tuning(
                jnp.full(2, -1.0, float),
                jnp.zeros((2, 2)),
                Calibration.empty(site.size),
                jnp.full(site.size, MOST_COLOURS, int),
            )
            for name, site in sites.items()
        }
        return GibbsWithGradientsState(z, energy, tuning, jnp.zeros((), int), key)

    def _refresh(self, model: Model, state: GibbsWithGradientsState) -> GibbsWithGradientsState:
        return state._replace(potential_energy=-log_joint(model.trace(fixer(state.z), ())))

    def _step(self, model: Model, state: GibbsWithGradientsState) -> GibbsWithGradientsState:
        z, tuning = dict(state.z), dict(state.tuning)
        for n, (name, support) in enumerate(model.survey.drawn.items()):
            site, levels = Differences(model, dict(z), name), z[name].ravel() - support.start
            if len(support) > 1:
                draw = partial(uniforms, state.rng_key, state.i * len(z) + n)
                levels, tuning[name] = self._update(site, levels, tuning[name], state.i, draw)
            z[name] = site.value(levels)
            if len(levels) * (len(support) - 1) >= _SLOW:
                is_slow = (state.i == self._num_warmup // 2) & (tuning[name].method == _EXACT)
                report = partial(jax.debug.callback, partial(_warn_if_slow, name), is_slow)
                jax.lax.cond(is_slow, report, lambda: None)
        return self._refresh(model, state._replace(z=z, tuning=tuning, i=state.i + 1))

    def _update(
        self, site: Differences, levels: jax.Array, tuning: Tuning, i: jax.Array, draw: Draw
    ) -> tuple[jax.Array, Tuning]:
        is_warming_up, size, terms = i < self._num_warmup, len(levels), site.by_terms()
        tuning = jax.lax.cond(
            is_warming_up, lambda: _measured(site, levels, terms, tuning, i), lambda: tuning
        )
        method, rates, chunk = tuning.method, jnp.exp(tuning.log_rates), min(size, _CHUNK)
        # Entries of one colour can all move at once, as on the two squares of a chessboard.
        colours = tuning.colours * ((tuning.colours < MOST_COLOURS).all() & (method == _GRADIENT))
        classes, line = colours.max() + 1, tuning.calibration.line()
        cheap_steps, exact_steps = jnp.ceil(self.sweeps / rates * jnp.array([1, size / chunk]))
        if self.single_flip:
            cheap_steps, exact_steps, classes = jnp.ones(3, int)
        # An imperfect table could leave some entry out for good, so a few also move by the exact.
        safeguard = (
            (tuning.quality.max() < _PERFECT) & (i % _SAFEGUARD_EVERY == 0) & (not self.single_flip)
        )
        steps = jnp.where(
            method == _EXACT,
            jnp.array([0, exact_steps]),
            jnp.array([classes * cheap_steps, safeguard]),
        ).astype(int)

        def inform(levels: jax.Array) -> Informed:
            def by_terms() -> Informed:
                own = jnp.take_along_axis(terms, levels[None], 0)
                return Informed(levels, site.log_density(levels), terms - own)

            if not site.has_gradient:
                return by_terms()
            return jax.lax.cond(
                method == _GRADIENT, lambda: site.by_gradient(line, levels), by_terms
            )

        def rate(step: Any) -> Any:
            return None if self.single_flip else rates[0] * (colours == step % classes)

        levels, cheap = _cheap_moves(inform, levels, rate, steps[0], draw)
        levels, exact = _exact_moves(
            site, levels, None if self.single_flip else rates[1], steps[1], draw
        )
        gain = is_warming_up * (steps > 0) * 1.5 * (1 + i / 10) ** -0.6
        log_rates = tuning.log_rates + gain * (jnp.stack([cheap, exact]) - _ACCEPTANCE)
        least = -jnp.log(jnp.array([size, chunk]))
        # Tied entries that always moved together could swap between two poor states for good.
        most = jnp.log(jnp.array([jnp.where(classes > 1, 1.0, _MOST_RATE), _MOST_RATE]))
        return levels, tuning._replace(log_rates=jnp.clip(log_rates, least, most))


def _measured(
    site: Differences, levels: jax.Array, terms: jax.Array, tuning: Tuning, i: jax.Array
) -> Tuning:
    """Set both cheap tables against the exact one, on the next few entries."""
    chunk = min(len(levels), _CHUNK)
    entries = (i * chunk + jnp.arange(chunk)) % len(levels)
    (*_, calibration, colours), own, of_gradient = tuning, levels[entries], jnp.zeros(2)
    if site.has_gradient:
        calibration, colours, guess, truth = site.learned(
            tuning.calibration, colours, levels, entries
        )
        of_gradient = overlap(guess, truth, own)
    else:
        truth = site.exactly(levels, entries, own).table
    found = jnp.stack([of_gradient, overlap(terms[:, entries], truth, own)])
    return tuning._replace(
        overlaps=0.97 * tuning.overlaps + found, calibration=calibration, colours=colours
    )


def _cheap_moves(
    inform: Callable[[jax.Array], Informed], levels: jax.Array, rate: Any, steps: Any, draw: Draw
) -> tuple[jax.Array, jax.Array]:
    """The levels after some moves, and the mean acceptance probability."""
    block = max(min(4096 // len(levels), 8), 1)  # a call for random numbers costs more than a move

    def run_block(n: Any, carry: Any) -> Any:
        drawn = draw(2 * n, (block, len(levels) + 1))

        def step(k: Any, carry: Any) -> Any:
            state, probability = flips.move(inform, carry[0], rate(n * block + k), drawn[k])
            return state, carry[1] + probability / steps

        return jax.lax.fori_loop(0, jnp.minimum(steps - n * block, block), step, carry)

    end, mean = jax.lax.fori_loop(0, -(-steps // block), run_block, (inform(levels), jnp.zeros(())))
    return end.levels, mean


def _exact_moves(
    site: Differences, levels: jax.Array, rate: Any, steps: Any, draw: Draw
) -> tuple[jax.Array, jax.Array]:
    """The same, each on a few entries that lie evenly spread from a random first one."""
    size, chunk = len(levels), min(len(levels), _CHUNK)

    def step(n: Any, carry: Any) -> Any:
        levels, drawn = carry[0], draw(2 * n + 1, (chunk + 2,))
        entries = ((drawn[0] * size).astype(int) + jnp.arange(chunk) * size // chunk) % size
        inform = partial(site.exactly, levels, entries)
        end, probability = flips.move(inform, inform(levels[entries]), rate, drawn[1:])
        return levels.at[entries].set(end.levels), carry[1] + probability / steps

    return jax.lax.fori_loop(0, steps, step, (levels, jnp.zeros(())))


def _warn_if_slow(name: str, is_slow: Any) -> None:
    if is_slow:
        warnings.warn(
            f"Site {name!r} has no useful gradient, so each of its many entries takes a run of the "
            "model, which is slow. A binary site is far faster if the model multiplies by it, and "
            "does not index or compare with it.",
            FitWarning,
            stacklevel=1,
        )
