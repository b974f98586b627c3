"""Evaluating EM's fixed-point equation, with as few of its costly derivatives as will do."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from numpyro_fisher.expectation.conditional import Conditional
from numpyro_fisher.expectation.linearised import Linearised
from numpyro_fisher.expectation.moments import Expected

# Over all units. The second gives standard errors that are good to about 3%.
_DRAWS_TO_STEER, DRAWS_FOR_ERRORS = 16_000, 80_000
_DRAWS_FOR_FLATNESS = 32
_STEP = 1e-5  # relative
_WORK_OF_MANY = 1_500_000  # for a Hessian at each of hundreds of draws
_STALE = 0.025  # in standard errors of a single unit


@dataclass
class Equation:
    """Its value takes many nodes and a gradient at each; its slope takes few, and a Hessian."""

    expected: Expected
    conditional: Conditional
    use_w: bool
    scale: float | None  # as for ``Linearised``
    ordered: bool
    at_edge: np.ndarray  # parameters that have run to the edge of their support, and stay there

    def __post_init__(self) -> None:
        self._count, self._steepest = self.conditional.units.count, np.zeros(len(self.at_edge))
        total = self.expected.sum
        is_many = not self.conditional.is_exact and total.dim * total.work > _WORK_OF_MANY
        self.is_thrifty = (self.expected.is_costly or is_many) and self._count >= 40
        self.most_slope_draws = max(
            _DRAWS_FOR_FLATNESS, 2 * DRAWS_FOR_ERRORS // max(self._count, 500)
        )
        self._enough = min(DRAWS_FOR_ERRORS, 5000 * total.dim)
        self._slope_draws = max(4, math.ceil(_DRAWS_TO_STEER / self._count))
        self._kept: tuple[np.ndarray, Linearised, float] | None = None
        self._is_near = False

    def at(self, position: np.ndarray, draws: int, *, is_near: bool) -> Linearised | None:
        """None if it is not finite. The conditional must be at this position."""
        conditional, self._is_near = self.conditional, is_near
        if not self.is_thrifty:
            return self._linearise(position, draws, is_full=True)
        is_rough = is_near and (self._kept is None or not self.is_reliable(self._kept[1]))
        if is_rough:
            share = 1.0 if self._kept is None else max(self._kept[1].shares.min(initial=1.0), 0.01)
            clear = min(math.ceil(500 / share**2 / self._count), self.most_slope_draws)
            doubled = self._slope_draws * (2 if self._kept else 1)
            self._slope_draws = max(doubled, clear, math.ceil(self._enough / self._count))
        if self._kept is None or is_rough or self._is_stale(position, *self._kept[:2]):
            is_full = self._slope_draws >= (
                conditional.rule_size if conditional.is_exact else draws
            )
            system = self._linearise(
                position, draws if is_full else self._slope_draws, is_full=is_full
            )
            if system is None:
                return None
            self._kept = position, system, conditional.noise_share
            if is_full:
                return system
        _, system, noise_share = self._kept
        slope = self.expected.slope(
            position, conditional.nodes(draws), use_w=self.use_w, alone=True
        )
        if slope.value == -np.inf:
            return None
        ratio = 0.0 if conditional.is_exact else conditional.noise_share / max(noise_share, 1e-300)
        return system.with_gradient(slope.gradient / conditional.num_batches, ratio)

    def is_reliable(self, system: Linearised) -> bool:
        """Whether its slope has had enough draws, which is more the less the data says."""
        if not system.noise:
            return True
        total = 4 / system.noise**2 * 1.01
        is_clear = system.noise <= 0.1 * system.shares.min(initial=1.0) and not system.num_flat
        if is_clear and total >= self._enough:
            return True
        has_many = total >= self._count * (
            self.most_slope_draws if self.is_thrifty else _DRAWS_FOR_FLATNESS
        )
        return has_many and not self.conditional.is_exact

    def _is_stale(self, position: np.ndarray, origin: np.ndarray, system: Linearised) -> bool:
        return bool(
            system.in_errors(position - origin).max() > _STALE * math.sqrt(system.informative_units)
        )

    def _linearise(self, position: np.ndarray, draws: int, *, is_full: bool) -> Linearised | None:
        conditional, expected = self.conditional, self.expected
        nodes = conditional.nodes(draws) if is_full else conditional.random_nodes(draws)
        batches = conditional.num_batches if is_full else 2
        moments = expected.moments(position, nodes, batches, use_w=self.use_w)
        if not all(np.isfinite(x).all() for x in moments):
            return None
        # Toward the edge of a support, the slope in a logarithm dies away.
        slopes = np.abs(np.diag(moments.curvature - moments.missing))
        self._steepest = np.maximum(self._steepest, slopes)
        at_edge = self.at_edge | (expected.is_logarithmic & (slopes < 1e-6 * self._steepest))
        self.at_edge = self.at_edge if at_edge.all() else at_edge
        size = conditional.rule_size if conditional.is_exact and is_full else draws
        noise = (
            0.0 if is_full and conditional.is_rule_complete else 2 / math.sqrt(self._count * size)
        )
        options: Any = {"scale": self.scale, "ordered": self.ordered}
        system = Linearised(moments, ~self.at_edge, noise=noise, **options)
        is_unclear = noise > 0.1 * system.shares.min(initial=1.0) or system.num_flat
        if conditional.is_exact and is_full and noise and (is_unclear or self._is_near):
            slope = self._slope_by_differences(position, moments.curvature)
            if slope is not None:
                moments = moments._replace(missing=moments.curvature - slope)
                return Linearised(moments, ~self.at_edge, noise=0.0, **options)
        return system

    def _slope_by_differences(
        self, position: np.ndarray, curvature: np.ndarray
    ) -> np.ndarray | None:
        """A rule that is exact for the equation's value, though not its slope, still gives that."""
        conditional, columns = self.conditional.fork(), []
        size = self.expected.num_rows * (self.expected.balance if self.use_w else 1.0)
        steps = _STEP * np.sqrt(size / (np.abs(np.diag(curvature)) + 1e-300))
        steps = np.where(self.expected.is_logarithmic, np.minimum(steps, 100 * _STEP), steps)
        for shift in np.vstack([np.diag(steps), -np.diag(steps)]):
            if not (conditional.condition(position + shift) and conditional.is_exact):
                break
            nodes = conditional.nodes(0)
            columns.append(
                self.expected.slope(position + shift, nodes, use_w=self.use_w, alone=True).gradient
            )
        conditional.density.move_to(position)
        if len(columns) < 2 * len(position) or not np.isfinite(np.array(columns)).all():
            return None
        up, down = np.split(np.transpose(columns), 2, axis=1)
        return (down - up) / (2 * steps)
