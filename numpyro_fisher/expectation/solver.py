"""Plain EM steps from several starts, a global search, and Newton's method on EM's fixed point."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.progress import Progress
from numpyro_fisher.expectation.ascent import ascend
from numpyro_fisher.expectation.conditional import Conditional, Node
from numpyro_fisher.expectation.equation import Equation
from numpyro_fisher.expectation.joint import Density, Joint
from numpyro_fisher.expectation.linearised import Linearised
from numpyro_fisher.expectation.moments import Expected
from numpyro_fisher.expectation.pace import Iteration, Pace
from numpyro_fisher.expectation.problem import EMProblem, LocalFit
from numpyro_fisher.expectation.units import Units
from numpyro_fisher.search.domain import Domain
from numpyro_fisher.search.maximization import maximize_globally

_TRIAL_STEPS = 2
_MIN_STARTS = 4
_MOST_PLAIN_STEPS = 12
_MOST_SAMPLING_ERROR = 0.5  # in standard errors
_MOST_UNMIXED = 0.01


class Solution(NamedTuple):
    position: np.ndarray
    system: Linearised | None  # None if no iteration gave finite moments
    conditional: Conditional
    history: list[Iteration]
    reasons: list[str]
    at_edge: np.ndarray
    has_converged: bool
    expected: Expected


@dataclass
class Solver:
    """``use_w`` chooses between the equations of W and those of the likelihood."""

    joint: Joint
    units: Units
    density: Density
    rng: np.random.Generator
    progress: Progress
    use_w: bool
    max_iterations: int
    convergence_advice: str = (
        "Raise max_iterations, give other initial values, or simplify the model."
    )

    def __post_init__(self) -> None:
        self.expected = Expected(self.joint, self.units, self.density)
        self._owners = self.joint.parameters.owners()
        self._at_edge = np.zeros(len(self._owners), bool)
        self._search_reasons: list[str] = []
        self._path: list[tuple[str, int, np.ndarray]] = []

    def begin(
        self, position: np.ndarray, guesses: Iterable[Node | None], domain: Domain
    ) -> tuple[np.ndarray, Conditional]:
        """Start from each guess at the hidden values, or for None from ``position``; keep the best.

        A global search over ``domain`` follows.
        These steps use the likelihood if there is one, which has no spikes to fall into.
        """
        self.progress.stage = "Starting"
        found: list[tuple[float, np.ndarray, Conditional]] = []
        for guess in guesses:
            if (trial := self._trial(position, guess)) is not None:
                found.append(trial)
            heights = sorted(height for height, *_ in found)
            is_confirmed = len(found) >= _MIN_STARTS and heights[-2] > heights[-1] - 1
            if is_confirmed or (found and not self.joint.is_normalised):  # nothing could rank those
                break
        if not found:
            raise ModelError(
                f"No start gives the hidden values of {quoted(s.name for s in self.joint.hidden)} "
                "a finite, proper density. Give every latent a proper prior, and constrain each "
                "parameter so that the density is valid."
            )
        _, position, conditional = max(found, key=lambda trial: trial[0])
        conditional.condition(position)
        first = self._converge(position, conditional, None)
        problem = EMProblem(self.expected, self._refit, use_w=not self.joint.is_normalised)
        self.progress.stage = "Searching"
        best, self._search_reasons = maximize_globally(
            problem, problem.describe_fit(first), domain, self.rng
        )
        position, conditional, self._at_edge, _ = best.state
        # The E-steps of all candidates share one compiled density.
        self.density.move_to(position)
        if best.state is not first:
            self._record("search", position)
        return position, conditional

    def solve(
        self, position: np.ndarray, conditional: Conditional, *, sandwich: bool, ordered: bool
    ) -> Solution:
        self.progress.stage = "Accelerating"
        scale = None if sandwich else self.expected.balance if self.use_w else 1.0
        equation = Equation(self.expected, conditional, self.use_w, scale, ordered, self._at_edge)
        pace = Pace(equation, is_near=conditional.is_exact and self.joint.is_normalised)
        system = None
        while not pace.has_converged and len(pace.history) < self.max_iterations:
            if (found := equation.at(position, pace.draws, is_near=pace.is_near)) is None:
                break
            system = found
            self.progress.advance(1)
            if (moved := self._advance(position, pace.step(system), system, conditional)) is None:
                break
            position = moved
        early = [
            Iteration(
                step, draws, float(system.in_errors(x - position).max()) if system else np.nan
            )
            for step, draws, x in self._path
        ]
        reasons = self._reasons(system, conditional, equation.at_edge, pace.has_converged)
        reasons = reasons or list(self._search_reasons)
        history = early + pace.history
        if system is not None and pace.has_converged and not conditional.is_exact:
            history.append(Iteration("end", history[-1].draws, float(system.sampling_error.max())))
        return Solution(
            position,
            system,
            conditional,
            history,
            reasons,
            equation.at_edge,
            pace.has_converged,
            self.expected,
        )

    def _trial(
        self, position: np.ndarray, guess: Node | None
    ) -> tuple[float, np.ndarray, Conditional] | None:
        """Where a start leads, and how high. Only classes have rival maxima worth climbing."""
        start = position if guess is None else self._maximise(position, [guess], is_first=True)
        hidden = self.joint.example[1] if guess is None else guess.hidden
        conditional = Conditional(self.density, self.units, hidden, self.rng)
        if start is None or not conditional.condition(start):
            return None
        end, handicap = self._plain_steps(start, conditional, _TRIAL_STEPS), 0.0
        has_classes = any(site.is_latent and site.levels for site in self.joint.hidden)
        if has_classes and self._can_ascend(conditional):
            end, at_edge = ascend(
                self.expected, conditional, end, lambda _: self.progress.advance(1), is_rough=True
            )
            handicap = 1e6 * _is_spike(conditional, start, end, at_edge)
        return conditional.log_evidence - handicap, end, conditional

    def _converge(
        self, position: np.ndarray, conditional: Conditional, origin: np.ndarray | None
    ) -> LocalFit:
        """The local maximum from ``position``. For a candidate, ``origin`` is the best so far."""

        def record(step: str, position: np.ndarray, draws: int = 0) -> None:
            if origin is None:
                self._record(step, position, draws)

        draws, start = 0 if conditional.is_exact else 2, position if origin is None else origin
        record("plain", position, draws)
        if self._can_ascend(conditional):
            end, at_edge = ascend(
                self.expected, conditional, position, partial(record, "quasi-Newton"), origin=start
            )
            return LocalFit(end, conditional, at_edge, _is_spike(conditional, start, end, at_edge))
        for _ in range(_MOST_PLAIN_STEPS):
            before = conditional.log_evidence
            position = self._plain_steps(position, conditional, 1)
            record("plain", position, draws)
            if (
                not self.joint.is_normalised
                or conditional.log_evidence - before < 0.02 * self.expected.num_rows
            ):
                break
        return LocalFit(position, conditional, np.zeros(len(position), bool), False)

    def _refit(self, position: np.ndarray, best: LocalFit) -> LocalFit | None:
        self.progress.advance(1)
        conditional = best.conditional.fork()
        if not conditional.condition(position):
            return None
        position = self._plain_steps(position, conditional, _TRIAL_STEPS)
        return self._converge(position, conditional, best.position)

    def _can_ascend(self, conditional: Conditional) -> bool:
        has_curvature = self.expected.last_curvature is not None
        return conditional.is_exact and self.joint.is_normalised and has_curvature

    def _record(self, step: str, position: np.ndarray, draws: int = 0) -> None:
        self._path.append((step, draws, position))
        self.progress.advance(1)

    def _maximise(
        self, position: np.ndarray, nodes: list[Node], *, is_first: bool
    ) -> np.ndarray | None:
        use_w = not self.joint.is_normalised
        return self.expected.maximise(position, nodes, use_w=use_w, is_first=is_first)

    def _plain_steps(
        self, position: np.ndarray, conditional: Conditional, count: int
    ) -> np.ndarray:
        for _ in range(count):
            moved = self._maximise(position, conditional.rough_nodes(), is_first=False)
            if moved is None or not conditional.condition(moved):
                conditional.condition(position)
                break
            position = moved
        return position

    def _advance(
        self, position: np.ndarray, step: np.ndarray, system: Linearised, conditional: Conditional
    ) -> np.ndarray | None:
        """Shorten the step until it stays where a linear model of the equation could hold."""
        expected, before = self.expected, conditional.log_evidence
        divergence = abs(step @ system.moments.curvature @ step) / (
            expected.balance if self.use_w else 1
        )
        longest = np.abs(step[expected.is_logarithmic]).max(initial=0.0)
        step = step / max(1.0, math.sqrt(divergence / (expected.num_rows + 10)), longest)
        for _ in range(6):
            is_proper = conditional.condition(position + step)
            loss = before - conditional.log_evidence if self.joint.is_normalised else 0.0
            if is_proper and loss < 5 + 0.05 * expected.num_rows:
                return position + step
            step = step / 3
        conditional.condition(position)
        return None

    def _reasons(
        self,
        system: Linearised | None,
        conditional: Conditional,
        at_edge: np.ndarray,
        has_converged: bool,
    ) -> list[str]:
        owners, hidden = self._owners, quoted(site.name for site in self.joint.hidden)
        if system is None:
            return [
                f"The derivatives in {quoted(owners.tolist())} are not finite. Simplify the model."
            ]
        reasons = []
        if at_edge.any():
            reasons.append(
                f"{quoted(owners[at_edge].tolist())} runs to the edge of its support, as a "
                "variance that the data does not need runs to zero, and standard errors fail "
                "there. Fit the simpler model."
            )
        remaining, errors = system.remaining, system.sampling_error
        if not has_converged:
            worst = owners[np.argsort(-remaining)[: (remaining >= remaining.max() / 2).sum()]]
            reasons.append(
                f"EM has not converged in {quoted(worst.tolist())}: {remaining.max():.2g} standard "
                f"errors of movement remain. {self.convergence_advice}"
            )
        elif errors.max() > _MOST_SAMPLING_ERROR:
            worst = owners[errors > _MOST_SAMPLING_ERROR]
            reasons.append(
                f"The E-step's sampling error in {quoted(worst.tolist())} is {errors.max():.2f} "
                f"standard errors (at most {_MOST_SAMPLING_ERROR}). The data says too little of "
                "them: simplify the model, or use FisherVI with priors."
            )
        if not conditional.is_exact and conditional.unmixed_share > _MOST_UNMIXED:
            reasons.append(
                f"The E-step is poor: two chains disagree on {conditional.unmixed_share:.0%} of "
                f"the hidden values of {hidden}. Look for separate modes, such as a sign that the "
                "data cannot tell, and constrain them away."
            )
        return reasons


def _is_spike(
    conditional: Conditional, start: np.ndarray, end: np.ndarray, at_edge: np.ndarray
) -> bool:
    """Whether a scale is collapsing onto a few rows, where the likelihood has no bound."""
    if not at_edge.any():
        return False
    level = conditional.log_evidence
    is_proper = conditional.condition(end + at_edge * np.sign(end - start))
    is_bounded = is_proper and conditional.log_evidence < level + 0.5
    conditional.condition(end)
    return not is_bounded
