"""Gibbs updates of a small block of coordinates from a global proposal, between HMC steps."""

import numpy as np
from scipy import special

from numpyro_fisher.core.gaussian import Gaussian, axis_aligned
from numpyro_fisher.model.target import BATCH_SIZE, Draws, Target
from numpyro_fisher.sampling import tails
from numpyro_fisher.sampling.importance import Mixture
from numpyro_fisher.sampling.tails import WeightedRows

_PROPOSAL_COUNT = 6  # for each chain and update
_UPDATES_PER_BUFFER = 32


class BlockGibbs:
    """The density of the other coordinates given each chain's block, and the block's update.

    The update is iterated sampling importance resampling: each chain picks among its current
    block and new proposals by their weights. It can jump between modes or onto a plateau, whatever
    the number of other coordinates. ``columns`` are the watched values that depend on the block.
    """

    def __init__(
        self,
        target: Target,
        block: np.ndarray,
        proposal: Mixture,
        columns: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._target, self._block, self._proposal = target, block, proposal
        self._columns, self._rng = columns, rng
        self._others = np.delete(np.arange(target.dim), block)
        self.dim, self.owners = len(self._others), target.owners[self._others]
        self._buffer: list[tuple[np.ndarray, np.ndarray]] = []

    def start(self, state: Draws, metric: Gaussian) -> tuple[Draws, Gaussian]:
        """Take each chain's block, and return the state and the metric of the other coordinates."""
        self._values = state.position[:, self._block]
        self._log_proposal = self._proposal.log_density(self._values)
        mean, sd = metric.mean[self._others], metric.sd[self._others]
        if metric.is_dense:
            metric = Gaussian(mean, np.linalg.qr(metric.factor[self._others].T, "r").T)
        else:
            metric = axis_aligned(mean, sd, "low_rank" if metric.is_low_rank else "diagonal")
        return self._restrict(state), metric

    def evaluate(self, positions: np.ndarray) -> Draws:
        return self._restrict(self._target.evaluate(self._embed(positions, self._values)))

    def update(self, state: Draws) -> Draws:
        values, log_proposal = self._draw_proposals()
        positions = self._embed(np.tile(state.position, (_PROPOSAL_COUNT, 1)), values)
        batches = map(self._target.evaluate, np.split(positions, _PROPOSAL_COUNT))
        candidates = Draws.join(state, *map(self._restrict, batches))
        values = np.vstack([self._values, values])
        log_proposal = np.append(self._log_proposal, log_proposal)
        log_ratios = np.where(candidates.usable, candidates.log_density - log_proposal, -np.inf)
        weights = special.softmax(log_ratios.reshape(-1, BATCH_SIZE), axis=0)
        rows = np.arange(BATCH_SIZE) + BATCH_SIZE * _choose(weights.T, self._rng)
        self._values, self._log_proposal = values[rows], log_proposal[rows]
        fields = [weights.reshape(-1, 1), values, candidates.watched]
        self._candidates = np.hstack(np.split(np.hstack(fields), _PROPOSAL_COUNT + 1))
        return candidates.take(rows)

    def record(self, state: Draws) -> Draws:
        """The state in all coordinates, with the last update's candidates as its watched values."""
        position = self._embed(state.position, self._values)
        return state._replace(position=position, watched=self._candidates)

    def resample(self, recorded: Draws) -> tuple[np.ndarray, WeightedRows]:
        """Positions with each block picked again among its candidates, to match their weighted sds.

        The candidates oversample the tails, so those sds are more precise than the chains' own.
        """
        count, size = len(recorded.position), len(self._block)
        candidates = recorded.watched.reshape(count * (_PROPOSAL_COUNT + 1), -1)
        values, weights = candidates[:, 1 + size :], candidates[:, 0] / count
        first_rows = np.arange(count) * (_PROPOSAL_COUNT + 1)
        rows = tails.draw_balanced(
            lambda: first_rows + _choose(weights.reshape(count, -1), self._rng), values, weights
        )
        positions = self._embed(recorded.position[:, self._others], candidates[rows, 1 : 1 + size])
        return positions, WeightedRows(values, weights, rows)

    def _draw_proposals(self) -> tuple[np.ndarray, np.ndarray]:
        if not self._buffer:
            count = _UPDATES_PER_BUFFER * _PROPOSAL_COUNT * BATCH_SIZE
            values = self._proposal.draw_independent(self._rng, count)
            arrays = (values, self._proposal.log_density(values))
            self._buffer = list(
                zip(*(np.split(x, _UPDATES_PER_BUFFER) for x in arrays), strict=True)
            )
        return self._buffer.pop()

    def _embed(self, others: np.ndarray, values: np.ndarray) -> np.ndarray:
        positions = np.empty((len(others), self._target.dim))
        positions[:, self._others], positions[:, self._block] = others, values
        return positions

    def _restrict(self, draws: Draws) -> Draws:
        position, log_density, score, watched = draws
        others = self._others
        return Draws(position[:, others], log_density, score[:, others], watched[:, self._columns])


def _choose(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A column index for each row, with these probabilities."""
    return np.argmax(weights / rng.standard_exponential(weights.shape), axis=1)
