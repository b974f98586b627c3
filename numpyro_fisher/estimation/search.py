"""Finding the maximum of W that estimates the truth.

With heavy tails or mixtures W is unbounded, so that maximum is a local one. The global search
therefore runs on the likelihood where there is one, whose maximum leads to it from raw units.
"""

from functools import partial

import numpy as np

from numpyro_fisher.core import newton
from numpyro_fisher.core.batch_gradient import BatchGradient, Term
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.estimation.objective import Objective
from numpyro_fisher.estimation.peak import Peak
from numpyro_fisher.estimation.soundness import Findings, examine
from numpyro_fisher.model.faults import bad_arguments
from numpyro_fisher.model.search_domain import build_search_domain
from numpyro_fisher.search.candidates import Surface
from numpyro_fisher.search.maximization import Optimum, maximize_globally

_JITTER = 1e-6  # some of NumPyro's gradients are wrong at exactly zero
_BRIEF_STEPS = 8
_MOST_PRODUCTS = 200
_DIAGONAL_PROBES = 8
# In nats of log likelihood: what a failed check of the maximum of W costs a candidate.
_FAILED_CHECK_PENALTY, _COLLAPSE_PENALTY = 1.0, 10.0
_MIN_SPIKE_NATS = 10.0  # of one row's log density above the median


def finite_start(objective: Objective, centre: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    starts = [centre + size * rng.standard_normal(len(centre)) for size in (_JITTER, 1e-12)]
    starts += [centre + size * rng.uniform(-0.2, 1, len(centre)) for size in (1e-3, 0.1, 1) * 4]
    for start in starts:
        if objective.slope(start).value == -np.inf and np.isfinite(objective.at(start).w).all():
            objective.fill_masked_gaps(start)
        if objective.slope(start).value > -np.inf:
            return start
    terms = objective.terms
    raise ModelError(
        f"The score of {quoted(f.name for f in terms.fields)} is NaN or infinite at every start"
        f"{bad_arguments(terms.subject.model.bound)}. Drop rows whose predictors are missing, or "
        "make those predictors observed sites, whose gaps GradientEM fills. Otherwise constrain "
        "each parameter so that the density is valid."
    )


def briefly(objective: Objective, start: np.ndarray) -> tuple[Peak, Findings]:
    """A few of Newton's steps: enough near a proper maximum, and little lost on a network."""
    peak = Peak(objective, objective.maximise(start, most_steps=_BRIEF_STEPS).position)
    return peak, examine(peak)


def maximize_with_newton(
    objective: Objective, start: np.ndarray, rng: np.random.Generator
) -> tuple[Peak, Findings]:
    problem = _NewtonProblem(objective, start, rng)
    best, reasons = problem.search(problem.fit_locally(start))
    peak, findings = best.state
    if findings.is_sound:
        findings = findings._replace(reasons=reasons)
    return peak, findings


def maximize_with_conjugate_gradients(
    objective: Objective, start: np.ndarray, rng: np.random.Generator
) -> tuple[Peak, Findings] | None:
    """The maximum without a Hessian, or None unless it is a well-conditioned and identified one."""
    problem, summary = _MatrixFreeProblem(objective, start, rng), objective.summary
    if not (best := problem.fit_locally(start)).state:
        return None
    best, reasons = problem.search(best)
    position, has_converged = best.position, best.state
    if has_converged and not problem.use_w:
        position, has_converged = _ascend_matrix_free(summary, position, use_w=True)
    if not has_converged:
        return None
    # Only then does solving for a random vector from its image give that vector back.
    product = partial(summary.curvature_times, position, use_w=True)
    known = rng.choice([-1.0, 1.0], len(position))
    solved = newton.conjugate_gradients(product, product(known), 1e-5, _MOST_PRODUCTS)
    if solved is None or not np.abs(solved - known).max() < 0.01:
        return None
    return Peak(objective, position), Findings(reasons, [])


class _Problem:
    """The log likelihood of complete rows, or their W if there is none, for a global search."""

    def __init__(self, objective: Objective, start: np.ndarray, rng: np.random.Generator) -> None:
        self._objective, self._summary = objective, objective.summary
        self._start, self._rng = start, rng
        self.use_w = not (
            self._summary.has_likelihood and self._summary.slope(start, use_w=False).value > -np.inf
        )
        self._batch = BatchGradient(self._summary, use_w=self.use_w)

    def search(self, optimum: Optimum) -> tuple[Optimum, list[str]]:
        # A plateau is quadratic too, so only a proper maximum proves anything.
        if self._is_proper(optimum) and self._summary.is_quadratic(optimum.position, self._rng):
            return optimum, []
        terms = self._objective.terms
        model, arrays = terms.subject.model, self._summary.program.constants
        domain = build_search_domain(
            model.survey, self._start, terms.table()[:, -1], [*model.bound.data, *arrays]
        )
        return maximize_globally(self, optimum, domain, self._rng)

    def build_surface(self, optimum: Optimum) -> Surface:
        def evaluate(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            heights, gradients = self._batch.evaluate(points, [Term(self._summary.counts)])
            return heights / optimum.temperature, gradients / optimum.temperature

        # Nothing is visible from the top of a spike.
        centre = self._start if self._is_spike(optimum) else optimum.position
        return Surface(evaluate, centre, self._compute_curvature(centre) / optimum.temperature)

    def refit(self, position: np.ndarray, best: Optimum, min_height: float) -> Optimum | None:
        raise NotImplementedError

    def _compute_curvature(self, position: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _is_proper(self, optimum: Optimum) -> bool:
        return bool(optimum.state)

    def _is_spike(self, optimum: Optimum) -> bool:
        return False

    def _evaluate_optimum(self, position: np.ndarray) -> Optimum:
        summary = self._summary
        height = summary.slope(position, use_w=self.use_w).value
        rows = summary.here(position, None, use_w=self.use_w)
        terms = rows.w if self.use_w else rows.log_density
        return Optimum(position, height, np.sqrt(summary.counts) * terms)


class _NewtonProblem(_Problem):
    """An optimum's state is the maximum of W that it leads to, with the checks of that."""

    def fit_locally(self, position: np.ndarray) -> Optimum:
        return self._attach_peak(self._ascend(position))

    def refit(self, position: np.ndarray, best: Optimum, min_height: float) -> Optimum | None:
        if self._summary.slope(position, use_w=self.use_w).value == -np.inf:
            return None
        optimum = self._ascend(position)
        if optimum.height < min_height or self._summary.slope(optimum.position).value == -np.inf:
            return None
        optimum = self._attach_peak(optimum)
        # W is unbounded, so a greater value counts only at a proper maximum.
        return None if self.use_w and not optimum.state[1].is_sound else optimum

    def _ascend(self, position: np.ndarray) -> Optimum:
        return self._evaluate_optimum(self._objective.maximise(position, use_w=self.use_w).position)

    def _attach_peak(self, optimum: Optimum) -> Optimum:
        position = optimum.position
        if not self.use_w:
            is_finite = self._summary.slope(position).value > -np.inf
            position = self._objective.maximise(position if is_finite else self._start).position
        peak = Peak(self._objective, position)
        findings = examine(peak)
        optimum = optimum._replace(state=(peak, findings))
        if self._is_spike(optimum):
            return optimum._replace(height=-np.inf)
        if not self.use_w:
            penalty = _COLLAPSE_PENALTY if findings.has_collapsed else _FAILED_CHECK_PENALTY
            return optimum._replace(height=optimum.height - penalty * (not findings.is_sound))
        if not np.isfinite(peak.curvature).all():
            return optimum
        # The optimism of a log likelihood is one nat for each parameter.
        optimism = peak.counts @ np.sum((peak.gradients @ peak.root) ** 2, 1)
        return optimum._replace(temperature=optimism / len(position) if optimism > 0 else 1.0)

    def _is_proper(self, optimum: Optimum) -> bool:
        return optimum.state[1].is_sound

    def _is_spike(self, optimum: Optimum) -> bool:
        has_outlier = optimum.rows.max() > np.median(optimum.rows) + _MIN_SPIKE_NATS
        return optimum.state[1].has_collapsed and bool(self.use_w or has_outlier)

    def _compute_curvature(self, position: np.ndarray) -> np.ndarray:
        return self._summary.curvature(position, use_w=self.use_w)


class _MatrixFreeProblem(_Problem):
    """An optimum's state is whether conjugate gradients converged to it."""

    def fit_locally(self, position: np.ndarray) -> Optimum:
        position, has_converged = _ascend_matrix_free(self._summary, position, use_w=self.use_w)
        optimum = self._evaluate_optimum(position)._replace(state=has_converged)
        if not self.use_w:
            return optimum
        # For a Normal, W is the log likelihood times twice the mean W of an entry.
        temperature = 2 * abs(optimum.height) / self._objective.terms.num_entries
        return optimum._replace(temperature=temperature or 1.0)

    def refit(self, position: np.ndarray, best: Optimum, min_height: float) -> Optimum | None:
        return self.fit_locally(position)

    def _compute_curvature(self, position: np.ndarray) -> np.ndarray:
        """Hutchinson's estimate of the diagonal."""
        probes = self._rng.choice([-1.0, 1.0], (_DIAGONAL_PROBES, len(position)))
        product = partial(self._summary.curvature_times, position, use_w=self.use_w)
        return np.mean([probe * product(probe) for probe in probes], 0)


def _ascend_matrix_free(
    objective: Objective, position: np.ndarray, *, use_w: bool
) -> tuple[np.ndarray, bool]:
    """Newton's method by conjugate gradients: its last position, and whether it converged."""
    for _ in range(50):
        slope = objective.slope(position, use_w=use_w)
        product = partial(objective.curvature_times, position, use_w=use_w)
        step = newton.conjugate_gradients(
            product, slope.gradient, 1e-9 if use_w else 1e-2, _MOST_PRODUCTS
        )
        if step is None:
            break
        step /= max(1.0, np.abs(step[objective.is_logarithmic]).max(initial=0) / 3)
        promise = step @ slope.gradient
        moved = newton.search(partial(objective.slope, use_w=use_w), position, step, slope, 1.0)
        if moved is None:
            return position, True
        position = position + moved[0] * step
        left = np.linalg.norm(moved[1].gradient) / np.linalg.norm(slope.gradient)
        if promise * min(float(left), 1.0) ** 2 < (1e-14 * slope.size if use_w else 0.1):
            return position, True
    return position, False
