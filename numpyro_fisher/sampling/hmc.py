"""Hamiltonian Monte Carlo on a batch of chains that step together.

Every chain takes the same number of leapfrog steps, so each step is one call of the compiled
density and no chain waits for another. A step of size h drifts by sin h and kicks by tan(h / 2).
That is exact on a standard normal, so the step need not shrink with the dimension, but only
with how far the posterior is from its metric.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.core.integrator import Metric, leapfrog
from numpyro_fisher.model.target import Draws, Target
from numpyro_fisher.sampling.forces import Forces

DIVERGENT_ENERGY = 1000.0
_MAX_LEAPFROGS = 512
_HARMLESS_FORCE = 0.02  # the norm of an error in the whitened score
_RANKS = (0, 4, 16, 64)  # a low-rank metric is padded to one of these, so that few are compiled


class Surface(Protocol):
    def evaluate(self, positions: np.ndarray) -> Draws: ...


class Kernel(NamedTuple):
    metric: Metric  # the chains move in its whitened coordinates
    step_size: float
    duration: float  # of a typical trajectory

    @property
    def leapfrogs(self) -> float:
        return min(self.duration / self.step_size, _MAX_LEAPFROGS)


class Transition(NamedTuple):
    acceptance_rate: np.ndarray
    diverging: np.ndarray
    energy: np.ndarray
    step_size: np.ndarray
    n_steps: np.ndarray


class _Launch(NamedTuple):
    """All that is random in a trajectory."""

    steps: np.ndarray
    size: np.ndarray  # (chains,)
    momentum: np.ndarray


class _Flight(NamedTuple):
    step: Any
    end: Draws
    momentum: Any
    kick: Any
    alive: Any
    diverging: Any


class OnDevice:
    """A target whose trajectories each run as one compiled loop, which takes a compilation."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._forces: Forces | None = None
        self._loops: dict[int, Callable[..., Any]] = {}

    def fly(self, metric: Any, state: Draws, launch: _Launch) -> _Flight:
        rank = len(metric.spreads) if metric.is_low_rank else 0
        padded = min(size for size in _RANKS if size >= rank)
        if padded > rank:
            axes = np.pad(metric.axes, ((0, 0), (0, padded - rank)))
            spreads = np.append(metric.spreads, np.ones(padded - rank))
            metric = metric._replace(axes=axes, spreads=spreads)
        if self._forces is None:
            self._choose_precision(padded, metric, state, launch)
        if padded not in self._loops and self._forces:
            self._loops[padded] = self._forces.compile(_on_device, metric, state.position, launch)
        flight = jax.tree.map(np.asarray, self._loops[padded](metric, state.position, launch))
        self._target.count(int(launch.steps) * len(launch.size))
        ends = np.where(flight.alive[:, None], flight.end.position, state.position)
        return flight._replace(end=self._target.evaluate(ends))

    def _choose_precision(self, rank: int, metric: Any, state: Draws, launch: _Launch) -> None:
        with contextlib.suppress(Exception):  # some models run in float64 alone
            forces = Forces(self._target, is_single=True)
            loop = forces.compile(_on_device, metric, state.position, launch)
            at_start = loop(metric, state.position, launch._replace(steps=0 * launch.steps)).end
            errors = metric.whiten_scores(np.asarray(at_start.score) - state.score)
            if np.linalg.norm(errors, axis=1).max() < _HARMLESS_FORCE:
                self._forces, self._loops[rank] = forces, loop
                return
        self._forces = Forces(self._target, is_single=False)


def transition(
    target: Surface | OnDevice, kernel: Kernel, state: Draws, rng: np.random.Generator
) -> tuple[Draws, Transition]:
    """Move every chain by one Metropolis-corrected trajectory."""
    chains = len(state.position)
    steps = max(1, int(kernel.leapfrogs * rng.uniform(0.6, 1.4) + rng.random()))
    # Now and then a chain takes far shorter steps, which lets it into and out of narrow places.
    jitter = rng.uniform(0.75, 1.25, chains) * np.where(rng.random(chains) < 0.06, 0.3, 1.0)
    momentum = rng.standard_normal(state.position.shape)
    launch = _Launch(np.array(steps), kernel.step_size * jitter, momentum)
    if isinstance(target, OnDevice):
        flight = target.fly(kernel.metric, state, launch)
    else:
        flight = _fly(target.evaluate, _host_loop, kernel.metric, state, launch)

    start_energy = _energy(state, momentum)
    error = _energy(flight.end, flight.momentum) - start_energy
    alive, diverging = _survivors(flight, flight.end, error)
    probability = np.where(alive, np.exp(-np.maximum(error, 0)), 0.0)
    accepted = rng.random(chains) < probability
    energy = start_energy + np.where(accepted, error, 0.0)
    info = Transition(probability, diverging, energy, launch.size, np.full(chains, steps))
    pairs = zip(flight.end, state, strict=True)
    return Draws(*(np.where(accepted, new.T, old.T).T for new, old in pairs)), info


def _host_loop(goes_on: Callable[[Any], Any], advance: Callable[[Any], Any], carry: Any) -> Any:
    while goes_on(carry):
        carry = advance(carry)
    return carry


def _on_device(force: Callable[[Any], Any], metric: Gaussian, start: Any, launch: _Launch) -> Any:
    """The density is left for the end, so on the way a divergence shows in the momentum alone."""
    level: Any = jnp.zeros(len(start))

    def evaluate(positions: Any) -> Draws:
        return Draws(positions, level, force(positions), start[:, :0])

    # The first force comes from inside the loop too, by a step of length zero, to compile it once.
    def leap_after_start(goes_on: Any, leap: Any, flight: _Flight) -> _Flight:
        return jax.lax.while_loop(goes_on, leap, flight._replace(step=-1))

    unknown = Draws(start, level, 0 * start, start[:, :0])
    return _fly(evaluate, leap_after_start, metric, unknown, launch)


def _fly(
    evaluate: Callable[[Any], Draws], loop: Any, metric: Metric, state: Draws, launch: _Launch
) -> _Flight:
    """Written against the array API, so that NumPy runs it and JAX traces it."""
    xp = launch.momentum.__array_namespace__()
    drift, push = xp.sin(launch.size)[:, None], xp.tan(launch.size / 2)[:, None]
    start_energy = _energy(state, launch.momentum)

    def leap(flight: _Flight) -> _Flight:
        momentum, is_under_way = flight.momentum + flight.kick, flight.step >= 0
        is_moving = (flight.alive & is_under_way)[:, None]  # a lost chain's wild values stay out

        def guarded(moved: Any) -> Draws:
            return evaluate(xp.where(is_moving, moved, state.position))

        end, kick = leapfrog(guarded, metric, flight.end.position, momentum, (drift, push))
        momentum = momentum + is_under_way * kick
        survivors = _survivors(flight, end, _energy(end, momentum) - start_energy)
        return _Flight(flight.step + 1, end, momentum, kick, *survivors)

    kick, everyone = push * metric.whiten_scores(state.score), xp.ones(len(drift), dtype=bool)
    flight = _Flight(0, state, launch.momentum, kick, everyone, ~everyone)
    return loop(lambda now: (now.step < launch.steps) & now.alive.any(), leap, flight)


def _energy(state: Draws, momentum: Any) -> Any:
    return 0.5 * momentum.__array_namespace__().vecdot(momentum, momentum) - state.log_density


def _survivors(flight: _Flight, end: Draws, error: Any) -> tuple[Any, Any]:
    """Which chains are still alive, and which have diverged. Leaving the support is no fault."""
    alive = flight.alive & (error < DIVERGENT_ENERGY)
    return alive, flight.diverging | ((flight.alive ^ alive) & (end.log_density != -np.inf))
