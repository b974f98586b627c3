"""How far each accelerated step goes, how many draws the next one gets, and when to stop."""

from typing import NamedTuple

import numpy as np

from numpyro_fisher.expectation.equation import Equation
from numpyro_fisher.expectation.linearised import Linearised

_FIRST_DRAWS, _LEAST_DRAWS, _MOST_DRAWS = 8, 32, 4096
_WORK_OF_DRAWS = 3e10  # in one iteration
_SAMPLING_ERROR = 0.15  # in standard errors


class Iteration(NamedTuple):
    step: str
    draws: int  # 0 for an exact E-step
    remaining: float  # in standard errors


class Pace:
    def __init__(self, equation: Equation, *, is_near: bool) -> None:
        self._equation, self._units = equation, equation.conditional.units
        total = equation.expected.sum
        work = total.work * self._units.num_states.max() * (2 if equation.is_thrifty else total.dim)
        self._most_draws = int(np.clip(_WORK_OF_DRAWS / work, _LEAST_DRAWS, _MOST_DRAWS))
        self.draws = max(_FIRST_DRAWS, 256 // self._units.count)
        self.is_near, self.has_converged = is_near, False
        self.history: list[Iteration] = []
        self._damping, self._last_size = 0.1, np.inf

    def step(self, system: Linearised) -> np.ndarray:
        """The step to take from here. The last one leaves a small share of what remained."""
        is_exact, floor = self._equation.conditional.is_exact, max(system.noise, 1e-9)
        remaining, error = float(system.remaining.max()), system.sampling_error.max()
        self.history.append(Iteration("accelerated", 0 if is_exact else self.draws, remaining))
        tolerance, is_reliable = self._tolerance(system), self._equation.is_reliable(system)
        if is_exact:
            self.is_near, is_precise = remaining < 0.3, is_reliable and error <= _SAMPLING_ERROR
        else:
            tolerance += 2 * error
            is_ready = is_reliable and error <= _SAMPLING_ERROR
            is_precise = self.draws >= (_LEAST_DRAWS if is_ready else self._most_draws)
            self.is_near = remaining <= tolerance + 0.3 + 2 * error
            if self.is_near:
                self._add_draws(error, is_precise)
        is_peak = system.shares.min(initial=1.0) > -max(system.noise, 1e-6)
        self.has_converged = bool(remaining <= tolerance and is_peak and is_precise)
        size = float(np.linalg.norm(system.residual))
        is_worse = size > 2 * self._last_size and remaining > 4 * error
        self._damping = max(min(4 * self._damping, 1.0) if is_worse else self._damping / 3, floor)
        self._last_size = size
        return system.step(floor if self.has_converged else self._damping)

    def _add_draws(self, error: float, is_precise: bool) -> None:
        """Called once their noise hides what remains. Most are added only near the end."""
        needed = 1.3 * self.draws * (error / _SAMPLING_ERROR) ** 2
        needed = np.clip(needed, _LEAST_DRAWS, self._most_draws)
        if needed > 10 * self.draws:
            self.draws, self.is_near = 6 * self.draws, False
        elif error > _SAMPLING_ERROR or not (is_precise or self._equation.is_thrifty):
            self.draws = int(min(max(needed, 1.5 * self.draws), self._most_draws))
        else:  # only the slope may still need more
            self.draws = max(self.draws, self._equation.most_slope_draws)

    def _tolerance(self, system: Linearised) -> float:
        if not self._equation.conditional.is_exact:
            # The more that the units say, the more standard errors the equation is linear over.
            return 0.1 + min(0.5, system.informative_units / 2000)
        recent = [iteration.remaining for iteration in self.history[-4:]]
        is_ridge = len(recent) == 4 and max(recent) < 2 * recent[-1]
        return 0.05 if is_ridge or self._equation.expected.is_costly else 1e-5
