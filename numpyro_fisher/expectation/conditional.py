"""The E-step: each unit's hidden values given its data, exactly where that can be done."""

import copy
import itertools
import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from numpyro_fisher.core.batch_gradient import Term
from numpyro_fisher.expectation import laplace
from numpyro_fisher.expectation.joint import Density
from numpyro_fisher.expectation.laplace import Gaussians
from numpyro_fisher.expectation.units import Units
from numpyro_fisher.model.target import Draws
from numpyro_fisher.sampling import hmc

_ROTATIONS = 1024
_JUMP_DF = 4
_JUMP_WIDTHS = (1.0, 4.0)


class Node(NamedTuple):
    hidden: np.ndarray
    weights: np.ndarray  # of each unit; over the nodes of one batch they sum to 1
    batch: int  # batches are independent of each other, or nearly


class Conditional:
    """Quadrature where hidden values are Gaussian or finite, and otherwise two chains a unit."""

    def __init__(
        self, density: Density, units: Units, hidden: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.density, self.units, self._rng = density, units, rng
        self._hidden, self._size = hidden, units.slots.shape[1]
        unit_factor = np.tile(np.eye(self._size), (units.count, 1, 1))
        self._states = [Gaussians(units.gather(hidden), unit_factor)] * int(units.num_states.max())
        self._is_padding = units.slots < 0
        self._chains: np.ndarray | None = None
        self._step_size = min(0.7, 1.1 * max(self._size, 1) ** -0.25)
        self.is_exact, self.log_evidence, self.unmixed_share = True, -np.inf, 0.0
        self.noise_share = 0.0  # the variance of the last run's means, over that of its draws

    def fork(self, rng: np.random.Generator | None = None) -> Conditional:
        """A copy that moves on its own, so that what it gives does not depend on other uses."""
        other = copy.copy(self)
        other._rng = rng or self._rng
        return other

    def condition(self, position: np.ndarray) -> bool:
        """Move to these parameters. False, with nothing changed, if they give no proper density."""
        self.density.move_to(position)
        fits = []
        for state, start in enumerate(self._states):
            if (fit := laplace.fit(partial(self._in_state, state), start)) is None:
                return False
            fits.append(fit)
        masses = self._possible(np.stack([fit.log_mass for fit in fits]))
        total = special.logsumexp(masses, 0)
        if not np.isfinite(total).all():
            return False
        self._states, self._shares = [fit.gaussians for fit in fits], np.exp(masses - total)
        self.is_exact, self.log_evidence = all(fit.is_exact for fit in fits), float(total.sum())
        self.unit_log_evidence = total
        self._means, self._factors = (np.stack(x) for x in zip(*self._states, strict=True))
        self._likeliest = self._of_state(self._shares.argmax(0))
        vars(self).pop("_inverses", None)
        return True

    @property
    def num_batches(self) -> int:
        return 1 if self.is_exact else 2 if self.units.count >= 40 else 16

    @property
    def is_rule_complete(self) -> bool:
        """Whether the rule is exact for covariances of quadratics, and not just for their means."""
        return self.is_exact and self._size <= 2

    @property
    def rule_size(self) -> int:
        """How many nodes the exact rule has for each state."""
        return 3**self._size if self._size <= 2 else 2 * self._size + 1

    def nodes(self, draws: int) -> Iterator[Node]:
        """For expectations. Chains give about ``draws`` draws, and a rule what it needs."""
        if not self.is_exact:
            return self._chain_nodes(draws, self.num_batches)
        return (node for noise, weight in self._rule() for node in self._rule_nodes(noise, weight))

    def random_nodes(self, draws: int, batches: int = 2) -> Iterator[Node]:
        """About ``draws`` draws, whether or not there is a rule."""
        if not self.is_exact:
            yield from self._chain_nodes(draws, batches)
            return
        pairs = math.ceil(draws / (2 * batches))
        for batch in np.repeat(range(batches), pairs):
            noise = self._rng.standard_normal((self.units.count, self._size))
            for signed in (noise, -noise):
                yield from self._rule_nodes(signed, 1 / (2 * pairs), batch)

    def rough_nodes(self) -> list[Node]:
        """Few nodes, in one batch, for the first steps: the more units, the fewer are needed."""
        draws = 2 * min(math.ceil(200 / self.units.count), 8)
        if not self.is_exact:
            return [Node(hidden, weights / 2, 0) for hidden, weights, _ in self.random_nodes(draws)]
        is_small = self._size <= 1 or (self._size == 2 and draws > 2)
        return list(self.nodes(0) if is_small else self.random_nodes(draws, 1))

    def build_likelihood_terms(self) -> list[Term]:
        """A stand-in for the log likelihood at any parameters, which needs no further E-step.

        It sums over each unit's discrete states, and averages over draws of its continuous values
        from their Gaussians here. With none of those it is exact.
        """
        count, states = self.units.count, np.arange(len(self._states))
        offsets = self._possible(np.linalg.slogdet(self._factors)[1])
        noise = self._rng.standard_normal((1 if count >= 100 else 2, count, self._size))
        noise = np.vstack([noise, -noise]) if self._size else noise[:1]

        def place_states(draw: np.ndarray) -> np.ndarray:
            values = self._means + np.einsum("suij,uj->sui", self._factors, draw)
            return np.stack([self.units.place(self._hidden, values[s], s) for s in states])

        return [Term(np.full(count, 1 / len(noise)), place_states(x), offsets) for x in noise]

    def draw(self, position: np.ndarray) -> np.ndarray | None:
        """One draw of every hidden value under these parameters, if they give a proper density."""
        if self.is_exact:
            if not self.condition(position):
                return None
            state = _pick(self._rng, self._shares)
            chosen = self._of_state(state)
            values = chosen.mean + chosen.stretch(self._rng.standard_normal(chosen.mean.shape))
            return self.units.place(self._hidden, values, state)
        self.density.move_to(position)
        chains = self._burn_in()
        if not chains.usable.all():
            return None
        own = chains.take(slice(self.units.count))
        return self.units.place(self._hidden, own.position, _pick(self._rng, own.watched.T))

    def evaluate(self, positions: np.ndarray) -> Draws:
        """Both chains of every unit, with the states summed out and their shares watched."""
        pair = positions.reshape(2, self.units.count, -1)
        found = [self._in_state(state, pair) for state in range(len(self._states))]
        if len(found) == 1:
            total, slope, shares = *found[0], np.ones(len(positions))
        else:
            heights = self._possible(np.stack([height for height, _ in found]))
            total = special.logsumexp(heights, 0)
            shares = np.exp(heights - total)
            slopes = np.stack([slope for _, slope in found])
            slope = np.where(shares[..., None] > 0, shares[..., None] * slopes, 0).sum(0)
        watched = shares.reshape(len(found), -1).T
        return Draws(positions, total.ravel(), slope.reshape(positions.shape), watched)

    def _in_state(self, state: int, pair: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        units = self.units
        terms, gradient = self.density(
            np.stack([units.place(self._hidden, x, state) for x in pair])
        )
        padding = pair * self._is_padding  # given a standard Normal density, so it needs no care
        heights = np.stack([units.totals(x) for x in terms]) - np.vecdot(padding, padding) / 2
        return heights, units.gather(gradient) - padding

    def _possible(self, heights: np.ndarray) -> np.ndarray:
        """A unit with fewer states than the most repeats them, and the repeats must not count."""
        states = np.arange(len(heights)).reshape(-1, *(1,) * (heights.ndim - 1))
        return np.where(states < self.units.num_states, heights, -np.inf)

    def _of_state(self, state: np.ndarray) -> Gaussians:
        if len(self._states) == 1:
            return self._states[0]
        units = np.arange(self.units.count)
        return Gaussians(self._means[state, units], self._factors[state, units])

    def _rule(self) -> Iterator[tuple[Any, float]]:
        """Standard Normal nodes: exact for cubics, and for quartics exact or right on average."""
        size, count = self._size, self.units.count
        if size <= 2:
            for signs in itertools.product((0, 1, -1), repeat=size):
                noise = np.broadcast_to(math.sqrt(3) * np.array(signs), (count, size))
                yield noise, math.prod(1 / 6 if sign else 2 / 3 for sign in signs)
            return
        yield np.zeros((count, size)), 2 / (size + 2)
        for arm, sign in itertools.product(range(size), (1, -1)):
            noise = np.resize(self._rotations[:, :, arm], (count, size))
            yield sign * math.sqrt(size + 2) * noise, 1 / (2 * (size + 2))

    @cached_property
    def _rotations(self) -> np.ndarray:
        shape = (min(self.units.count, _ROTATIONS), self._size, self._size)
        return np.linalg.qr(np.random.default_rng(0).standard_normal(shape)).Q

    def _rule_nodes(self, noise: np.ndarray, weight: float, batch: int = 0) -> Iterator[Node]:
        for state, shares in self._live_states(self._shares):
            chosen = self._of_state(state)
            values = chosen.mean + chosen.stretch(noise) if self._size else chosen.mean
            yield Node(self.units.place(self._hidden, values, state), weight * shares, batch)

    def _live_states(self, shares: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each state with its shares, but for units that it rules out: zero times NaN is NaN."""
        best = shares.argmax(0)
        return ((np.where(own > 0, state, best), own) for state, own in enumerate(shares))

    def _chain_nodes(self, draws: int, batches: int) -> Iterator[Node]:
        count, each = self.units.count, batches // 2
        length = math.ceil(draws / (2 * each))
        chains, sums = self._burn_in(), np.zeros((2, 2 * count, self._size))
        for step in range(each * length):
            chains = self._move(chains, jumps=step % 2 == 0)
            offset = (chains.position.reshape(2, count, -1) - self._likeliest.mean).reshape(
                sums[0].shape
            )
            sums += np.stack([offset, offset**2]) / (each * length)
            for chain in (0, 1):
                own = chains.take(slice(chain * count, (chain + 1) * count))
                for state, shares in self._live_states(own.watched.T):
                    hidden = self.units.place(self._hidden, own.position, state)
                    yield Node(hidden, shares / length, chain * each + step // length)
        means, squares = sums.reshape(2, 2, count, -1)
        gaps, within = (
            x[~self._is_padding]
            for x in ((means[0] - means[1]) ** 2 / 4, (squares - means**2).mean(0))
        )
        self.unmixed_share = float(np.mean(gaps > within))
        self.noise_share = float(np.mean(gaps / (gaps + within + 1e-300)))

    def _burn_in(self) -> Draws:
        count, is_new = self.units.count, self._chains is None
        if self._chains is None:  # one of each pair starts wide, so that they can disagree
            noise = self._rng.standard_normal((2, count, self._size)) * np.reshape(
                [1, 3], (2, 1, 1)
            )
            self._chains = (self._likeliest.mean + self._likeliest.stretch(noise)).reshape(
                2 * count, -1
            )
        chains = self.evaluate(self._chains)
        if not chains.usable.all():
            centres = np.tile(self._likeliest.mean, (2, 1))
            chains = self.evaluate(np.where(chains.usable[:, None], chains.position, centres))
        for _ in range((2 + round(12 / math.sqrt(count))) * (3 if is_new else 1)):
            chains = self._move(chains, jumps=True, adapts=True)
        return chains

    def _move(self, chains: Draws, *, jumps: bool, adapts: bool = False) -> Draws:
        chains = self._jump(chains) if jumps else chains
        kernel = hmc.Kernel(
            self._likeliest, self._step_size, min(math.pi / 2, 20 * self._step_size)
        )
        chains, info = hmc.transition(self, kernel, chains, self._rng)
        if adapts:
            is_active = np.tile(~self._is_padding.all(1), 2)
            gain = 1.0 if self.units.count >= 40 else 0.3
            change = gain * (info.acceptance_rate[is_active].mean() - 0.8)
            self._step_size = min(self._step_size * math.exp(change), 0.9)
        self._chains = chains.position
        return chains

    def _jump(self, chains: Draws) -> Draws:
        """An independent, heavy-tailed proposal, which crosses between modes and out of tails."""
        rng, count = self._rng, self.units.count
        chosen = [self._of_state(_pick(rng, self._shares)) for _ in range(2)]
        noise = rng.standard_normal((2, count, self._size)) * rng.choice(
            _JUMP_WIDTHS, (2, count, 1)
        )
        noise *= np.sqrt(_JUMP_DF / rng.chisquare(_JUMP_DF, (2, count, 1)))
        proposed = self.evaluate(
            np.vstack([g.mean + g.stretch(x) for g, x in zip(chosen, noise, strict=True)])
        )
        gain = proposed.log_density - self._log_proposal(proposed.position)
        gain -= chains.log_density - self._log_proposal(chains.position)
        accepted = (np.log(rng.random(2 * count)) < gain) & np.isfinite(proposed.score).all(1)
        return Draws.join(chains, proposed).take(np.arange(2 * count) + 2 * count * accepted)

    @cached_property
    def _inverses(self) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.inv(self._factors), np.log(self._shares) - np.linalg.slogdet(
            self._factors
        )[1]

    def _log_proposal(self, positions: np.ndarray) -> np.ndarray:
        inverses, log_shares = self._inverses
        offsets = positions.reshape(2, 1, self.units.count, -1) - self._means
        white = np.einsum("suij,csuj->csui", inverses, offsets)
        squares, power = np.vecdot(white, white) / _JUMP_DF, (_JUMP_DF + self._size) / 2
        parts = [-self._size * math.log(w) - power * np.log1p(squares / w**2) for w in _JUMP_WIDTHS]
        return np.logaddexp.reduce(np.logaddexp(*parts) + log_shares, 1).ravel()


def _pick(rng: np.random.Generator, shares: np.ndarray) -> np.ndarray:
    """A state for each unit, from shares shaped (states, units)."""
    return (shares.cumsum(0) > rng.random(shares.shape[1]) * shares.sum(0)).argmax(0)
