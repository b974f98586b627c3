"""Warming up a batch of HMC chains, and running them until their draws are good enough."""

import math
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.core.score_steps import match_scores
from numpyro_fisher.model.target import BATCH_SIZE, WIDE, Draws, Target
from numpyro_fisher.sampling import hmc, tails
from numpyro_fisher.sampling.block_gibbs import BlockGibbs
from numpyro_fisher.sampling.convergence import Mixing, mixing, slowest_columns
from numpyro_fisher.sampling.recentring import refit_centring

REPORTED_CHAINS = 4
MAX_R_HAT = 1.01
MAX_DIVERGENT_SHARE = 1e-3

_WINDOWS: tuple[int, ...] = (8, 12, 20, 40, 80, 160)

_ACCEPTANCE_RATES = (0.8, 0.93, 0.98, 0.995)  # tried in turn while trajectories diverge
_LEAST_LENGTH = 125  # draws of each chain
_MAX_PAIRED_DIM = 256
_MOST_KEPT = 512  # draws of each chain; a longer run is thinned
_MOST_HELD = 10**7  # numbers in a window of warm-up, and about a fifth of those in a long run
_MOST_JUDGED = 64  # coordinates
_CALL_WORK, _WORK_WORTH_COMPILING = 5000, 1.5e10  # as ``Target.work`` counts; a few seconds
_HARMLESS_SPREAD = 1.3  # an axis of the metric that stretches less costs more than it gains
_WORTH_RECENTRING = 0.1  # a change in the log of the latents' sds


class Convergence(NamedTuple):
    mixing: Mixing  # for each column that was judged
    owners: np.ndarray  # their sites
    divergent_share: float

    @property
    def needed_ess(self) -> np.ndarray:
        """The k slowest parameters must each have the ESS that k parameters need."""
        bulk, tail, _ = self.mixing
        return needed_ess(1 + np.minimum(bulk, 2 * tail).argsort().argsort())

    @property
    def shortfall(self) -> float:
        """About how many times longer the run must be."""
        bulk, tail, r_hat = self.mixing
        by_ess = float((self.needed_ess / np.minimum(bulk, 2 * tail)).max())
        return max(by_ess, 1.3) if r_hat.max() > MAX_R_HAT else by_ess


class Run(NamedTuple):
    draws: Draws  # chain after chain, without scores
    transitions: hmc.Transition
    convergence: Convergence
    out_of_budget: bool


def needed_ess(count: Any) -> Any:
    """The worst of more parameters strays further, so each needs more effective draws."""
    return 1200 + 600 * np.log10(np.maximum(count, 10))


def sample(
    target: Target,
    metric: Gaussian,
    state: Draws,
    rng: np.random.Generator,
    *,
    num_samples: int,
    budget: int,
    may_recentre: bool = False,
    gibbs: BlockGibbs | None = None,
) -> Run:
    """Draws from chains started at ``state``, spending about ``budget`` evaluations at most.

    With ``gibbs``, HMC moves only the coordinates outside its block.
    """
    chains = _Chains(target, metric, state, rng, target.evaluations + budget, gibbs)
    patience = 1.0  # how many times longer than the fitted sds suggest a trajectory runs
    rates, windows = list(_ACCEPTANCE_RATES), _WINDOWS
    while True:
        target.progress.stage = "Warming up"
        chains.warm_up(windows, rates[0], patience, may_recentre=may_recentre)
        target.progress.stage = "Sampling"
        least = max(_LEAST_LENGTH, math.ceil(num_samples / BATCH_SIZE))
        # A pair of states for each returned draw halves the variance of each tail's mass.
        is_paired = target.dim <= _MAX_PAIRED_DIM
        length = max(least, 2 * _LEAST_LENGTH) if is_paired else least
        history, windows = _History(target, least, is_paired, gibbs is not None), _WINDOWS[2:]
        while True:
            can_restart = chains.transitions_left > length + 4 * least
            can_slow_down = can_restart and len(rates) > 1
            chains.extend(history, length, stop_if_divergent=can_slow_down)
            is_divergent = history.divergent_share > MAX_DIVERGENT_SHARE
            if is_divergent and can_slow_down:
                del rates[0]
                chains.scale_step(0.65)
                break
            convergence = history.judge(num_samples, chains.metric)
            shortfall, left = convergence.shortfall, chains.transitions_left
            if is_divergent or shortfall <= 1:
                return history.run(num_samples, convergence, is_divergent and not can_restart)
            is_slow = shortfall * history.length > 8 * least
            if is_slow and patience < 8 and can_restart and history.gains_from_length():
                patience *= 2
                break
            if (shortfall - 1) * history.length > 10 * left or left < 1:
                return history.run(num_samples, convergence, out_of_budget=True)
            length = math.ceil(history.length * np.clip(1.1 * shortfall - 1, 0.2, 1.5))


class _Chains:
    """A batch of chains with their kernel, and a limit on the target's count of evaluations."""

    def __init__(
        self,
        target: Target,
        metric: Gaussian,
        state: Draws,
        rng: np.random.Generator,
        limit: int,
        gibbs: BlockGibbs | None,
    ) -> None:
        if gibbs:
            state, metric = gibbs.start(state, metric)
        self._target, self._state, self._rng, self._limit = target, state, rng, limit
        self._gibbs, self._owners = gibbs, (gibbs or target).owners
        self._surface: hmc.Surface | hmc.OnDevice = gibbs or target
        self._started = target.evaluations
        gaps = metric.whiten(state.position) + metric.whiten_scores(state.score)
        roughness = np.clip(np.nan_to_num(4 * np.median(np.vecdot(gaps, gaps))), 1, target.dim)
        self._kernel = hmc.Kernel(metric, 0.8 * float(roughness) ** -0.25, math.pi / 2)

    @property
    def metric(self) -> Gaussian:
        return cast(Gaussian, self._kernel.metric)

    @property
    def transitions_left(self) -> float:
        return (self._limit - self._target.evaluations) / (BATCH_SIZE * self._kernel.leapfrogs)

    def scale_step(self, factor: float) -> None:
        self._kernel = self._kernel._replace(step_size=min(self._kernel.step_size * factor, 1.5))

    def warm_up(
        self, windows: tuple[int, ...], acceptance_rate: float, patience: float, may_recentre: bool
    ) -> None:
        """Refit the metric to the chains' own draws and scores, until it stops changing."""
        target = self._target
        for length in windows:
            states, heights = self._adapt(length, acceptance_rate, 0.25)
            window, old = Draws.join(*states), self.metric
            noise, scores = old.whiten(window.position), old.whiten_scores(window.score)
            step = len(noise) / (target.dim if old.is_dense else 1)
            metric = match_scores(old, noise, scores, step).without_axes_within(_HARMLESS_SPREAD)
            widest = _widest(metric, window.position)
            self._kernel = hmc.Kernel(
                metric,
                self._kernel.step_size,
                patience * math.pi / 2 * widest,
            )
            changes = np.abs(np.log(metric.sd / old.sd))
            # In a large site a few entries always stray.
            change = max(
                np.quantile(changes[self._owners == s], 0.99) for s in np.unique(self._owners)
            )
            has_settled = change < 0.25 and _is_level(heights)
            if may_recentre and length < windows[-1] and self._recentre(window):
                has_settled = False
            if (length > _WINDOWS[0] and has_settled) or self.transitions_left <= 0:
                break
        self._adapt(6, acceptance_rate, 0.2)
        self._adapt(10, acceptance_rate, 0.06)

    def extend(self, history: _History, length: int, *, stop_if_divergent: bool) -> None:
        self._plan(length)
        allowed = MAX_DIVERGENT_SHARE * (history.length + length) * BATCH_SIZE
        for _ in range(length):
            info = self._move()
            history.add(self._gibbs.record(self._state) if self._gibbs else self._state, info)
            if self.transitions_left <= 0 and history.length >= 8:
                break
            if stop_if_divergent and history.divergences > allowed:
                break

    def _plan(self, length: int) -> None:
        """Compile the trajectories once that will pay. No clock decides, so draws repeat."""
        target, planned = self._target, length * BATCH_SIZE * self._kernel.leapfrogs
        work = (target.evaluations - self._started + planned) * (
            target.work + 20 * target.dim + _CALL_WORK
        )
        # Only the host can tell a callback's exception, which is zero density, from a divergence.
        if (
            self._surface is target
            and not target.program.callback_failures.count
            and (
                (work > _WORK_WORTH_COMPILING and self._kernel.leapfrogs > 4)
                or jax.default_backend() != "cpu"
            )
        ):
            self._surface = hmc.OnDevice(target)

    def _move(self) -> hmc.Transition:
        self._state, info = hmc.transition(self._surface, self._kernel, self._state, self._rng)
        if self._gibbs:
            self._state = self._gibbs.update(self._state)
        return info

    def _adapt(
        self, length: int, acceptance_rate: float, gain: float
    ) -> tuple[list[Draws], np.ndarray]:
        """Tune the step. It returns some of the later states, and every state's log density."""
        self._plan(length)
        states, heights = [], []
        spacing = math.ceil(length / max(_MOST_HELD // self._state.position.size, 6))
        for done in range(length):
            rejected = 1 - self._move().acceptance_rate.mean()
            excess = (rejected + 0.005) / (1 - acceptance_rate + 0.005)
            self.scale_step(math.exp(gain * np.clip(1 - excess, -3, 1)))
            heights.append(self._state.log_density)
            if done % spacing == 0:
                states.append(self._state._replace(watched=self._state.watched[:, :0]))
            if self.transitions_left <= 0:
                break
        return states[len(states) // 4 :], np.array(heights)

    def _recentre(self, window: Draws) -> bool:
        """Refit the centring to the chains, and keep it if that changes much."""
        target, chart = self._target, self._target.chart
        rows = np.linspace(0, len(window.position) - 1, 2 * BATCH_SIZE).astype(int)
        change = refit_centring(target, window.position[rows], self._rng)
        if change.size > _WORTH_RECENTRING:
            moved = target.evaluate(change.move(self._state.position))
            if moved.usable.all():
                self._state = moved
                self._kernel = self._kernel._replace(metric=change.carry(self.metric))
                return True
        target.configure(chart)
        return False


def _widest(metric: Gaussian, positions: np.ndarray) -> float:
    """How many times the metric's sd the draws spread, along a coordinate or one of its axes."""
    along_axes = metric.whiten(positions).std(0).max()
    if metric.is_dense:  # its axes are fitted to these draws, and find their chance extremes
        along_axes /= 1 + math.sqrt(len(metric.mean) / len(positions))
    return float(max(along_axes, (positions.std(0) / metric.sd).max(), 1.0))


def _is_level(heights: np.ndarray) -> bool:
    """Whether the chains' log density has stopped drifting."""
    half = max(len(heights) // 2, 1)
    drift = heights[-half:].mean(0) - heights[:half].mean(0)
    return bool(abs(drift.mean()) <= 3 * drift.std() / math.sqrt(len(drift)))


class _History:
    """The states of one fixed kernel, thinned as they grow so that memory stays bounded."""

    def __init__(self, target: Target, length: int, is_paired: bool, has_block: bool) -> None:
        self._target, self.length, self.divergences = target, 0, 0
        self._is_paired, self._has_block = is_paired, has_block
        self._kept: list[tuple[Draws, hmc.Transition]] = []
        affordable = 5 * _MOST_HELD // (BATCH_SIZE * target.dim)
        self._thinning, self._capacity = 1, max(min(_MOST_KEPT, affordable), 2 * length)

    @property
    def divergent_share(self) -> float:
        return self.divergences / (self.length * BATCH_SIZE)

    def add(self, state: Draws, info: hmc.Transition) -> None:
        self.divergences += int(info.diverging.sum())
        if self.length % self._thinning == 0:
            nothing = np.empty((BATCH_SIZE, 0))
            watched = nothing if self._target.dim > WIDE else state.watched
            self._kept.append((state._replace(score=nothing, watched=watched), info))
        self.length += 1
        if len(self._kept) > self._capacity:
            self._kept, self._thinning = self._kept[::2], 2 * self._thinning

    def judge(self, num_samples: int, metric: Gaussian) -> Convergence:
        """Judged by as many evenly spaced draws as are returned or, if they are few, by 4,000."""
        count = min(max(math.ceil(num_samples / BATCH_SIZE), _LEAST_LENGTH), len(self._kept))
        states, owners = [state.position for state, _ in self._spaced(count)], self._target.owners
        columns = np.arange(len(owners))
        if len(columns) > _MOST_JUDGED:
            columns = slowest_columns(states, _MOST_JUDGED)
        judged, sites = np.stack([state[:, columns] for state in states], axis=1), owners[columns]
        # A ridge shared by many coordinates shows in none of them.
        if metric.is_low_rank and len(metric.mean) == len(owners):
            ridges = metric.axes[:, metric.spreads > 1]
            along = np.stack([state @ (ridges.T / metric.factor).T for state in states], axis=1)
            judged = np.concatenate([judged, along], axis=2)
            sites = np.append(sites, owners[np.abs(ridges).argmax(0)])
        found = mixing(judged, REPORTED_CHAINS)
        self._slowest = columns[found.bulk_ess[: len(columns)].argsort()[:3]]
        return Convergence(found, sites, self.divergent_share)

    def gains_from_length(self) -> bool:
        """Whether the longer trajectories moved the slowest columns further for each step."""
        if self._thinning > 1:
            return False
        positions = np.stack([state.position[:, self._slowest] for state, _ in self._kept])
        jumps = (np.diff(positions, axis=0) ** 2 / positions.var((0, 1))).mean((1, 2))
        steps = np.array([info.n_steps[0] for _, info in self._kept[1:]])
        is_long = steps > steps.mean()
        return bool(
            jumps[is_long].sum() / steps[is_long].sum()
            > jumps[~is_long].sum() / steps[~is_long].sum()
        )

    def run(self, num_samples: int, convergence: Convergence, out_of_budget: bool) -> Run:
        """Evenly spaced draws or, where there are enough, one from each pair of them."""
        count = math.ceil(num_samples / BATCH_SIZE)
        copies = 2 if self._is_paired and 2 * count <= len(self._kept) else 1
        states, infos = zip(*self._spaced(copies * count), strict=True)
        self._kept.clear()
        draws = Draws(*_chain_after_chain(states, copies * num_samples))
        transitions = _chain_after_chain(infos, copies * num_samples)
        if copies == 2:
            # With a block, the watched values are its candidates and not the latents.
            values = draws.position if self._has_block else draws.watched
            rows = tails.thin_pairs(values, *np.arange(2 * num_samples).reshape(-1, 2).T)
            draws, transitions = draws.take(rows), [field[rows] for field in transitions]
        return Run(draws, hmc.Transition(*transitions), convergence, out_of_budget)

    def _spaced(self, count: int) -> list[tuple[Draws, hmc.Transition]]:
        return [self._kept[i] for i in np.linspace(len(self._kept) - 1, 0, count).astype(int)[::-1]]


def _chain_after_chain(records: tuple[tuple[np.ndarray, ...], ...], count: int) -> list[np.ndarray]:
    total = len(records) * BATCH_SIZE
    rows = slice(None) if count == total else np.linspace(0, total - 1, count).round().astype(int)
    fields = (np.stack(field, axis=1) for field in zip(*records, strict=True))
    return [field.reshape(total, *field.shape[2:])[rows] for field in fields]
