"""Solving EM's equations for a model, and judging the solution."""

from dataclasses import dataclass

import numpy as np

from numpyro_fisher.core import newton
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.progress import Progress
from numpyro_fisher.estimation import soundness
from numpyro_fisher.estimation.em.completed import Completed
from numpyro_fisher.expectation.guesses import guesses
from numpyro_fisher.expectation.joint import Density
from numpyro_fisher.expectation.linearised import Linearised
from numpyro_fisher.expectation.solver import Solution, Solver
from numpyro_fisher.expectation.units import find_units
from numpyro_fisher.model.search_domain import build_search_domain
from numpyro_fisher.scoring import shape

_MOST_PARAMETERS = 1000
_MOST_GRADIENT_ENTRIES = 50_000_000  # units times parameters


@dataclass
class Fit:
    completed: Completed
    solution: Solution
    values: np.ndarray  # constrained, and flat
    has_sandwich: bool
    is_unknown: np.ndarray  # which of the values have no standard error
    reasons: list[str]
    notes: list[str]

    @property
    def error_factor(self) -> np.ndarray:
        """``F`` with ``F F'`` the covariance of the unconstrained estimate, where there is one."""
        if self.solution.system is None or self.is_unknown.all():
            return np.zeros((len(self.solution.position), 0))
        return self.solution.system.error_factor


def fit(
    completed: Completed,
    density: Density,
    start: np.ndarray,
    rng: np.random.Generator,
    progress: Progress,
    max_iterations: int,
) -> Fit:
    joint, terms, dim = completed.joint, completed.terms, len(start)
    units = find_units(joint, density, rng)
    if dim > _MOST_PARAMETERS or dim * units.count > _MOST_GRADIENT_ENTRIES:
        raise ModelError(
            f"{quoted(joint.parameters.latent)} hold {dim:,} parameters, for {units.count:,} "
            f"independent units. The limits are {_MOST_PARAMETERS:,}, and "
            f"{_MOST_GRADIENT_ENTRIES:,} for the product. Use a smaller model, or fewer rows."
        )
    smoothness = shape.Smoothness(terms, twice=True)
    smoothness.require(terms.subject.example)
    has_sandwich = units.suit_a_sandwich(dim)
    # Without a sandwich, only the likelihood's own equations come with standard errors.
    use_w = has_sandwich or not joint.is_normalised
    solver = Solver(joint, units, density, rng, progress, use_w, max_iterations)
    start = start + 1e-6 * rng.standard_normal(dim)
    table, arrays = terms.table(), [*terms.subject.model.bound.data, *density.program.constants]
    domain = build_search_domain(joint.parameters, start, table[:, -1], arrays)
    position, conditional = solver.begin(start, guesses(joint, units, table, rng), domain)
    if use_w and joint.has_true_priors and not any(field.is_discrete for field in terms.fields):
        w = solver.expected.data_w(position, conditional.rough_nodes()[0].hidden)
        solver.expected.balance = 2 * w / terms.num_entries if w > 0 else 1.0
    # Rows often come stacked by class, which only looks like dependence.
    has_classes = bool(completed.completion.model.survey.discrete)
    ordered = terms.is_ordered and not (units.is_grouped or has_classes)
    solution = solver.solve(position, conditional, sandwich=has_sandwich, ordered=ordered)

    values = solver.expected.values(solution.position)
    point = terms.subject.example._replace(position=solution.position)
    is_unknown = np.full(len(values), use_w and not has_sandwich)
    reasons = [*solution.reasons, *soundness.density_reasons(terms, point)]
    found = Fit(completed, solution, values, has_sandwich, is_unknown, reasons, [])
    if solution.system is not None:
        _judge_identification(found, solution.system)
        reasons[:0] = _blind_spots(completed, solution.system) if has_sandwich else []
    if not reasons:
        smoothness.require(point)
    if not has_sandwich:
        outcome = "no standard errors" if use_w else "the likelihood's estimate and errors"
        found.notes.append(f"Too few groups are independent for a sandwich, so this has {outcome}.")
    if not joint.has_true_priors:
        _judge_constant(found)
    return found


def _judge_constant(fit: Fit) -> None:
    """Free weights can take in each component's constant. A Normal prior, say, cannot."""
    completion = fit.completed.completion
    survey = completion.model.survey
    fit.notes.append("The latents' prior and the data's density share one unknown constant.")
    names = set(completion.latent_names) & survey.latent.keys() - set(survey.unnormalized)
    if names:
        fit.reasons.append(
            f"The unknown constant of {quoted(survey.unnormalized)} changes with "
            f"{quoted(sorted(names))}, so this is the fit of their joint density, in which that "
            "prior is not the latent's distribution. If that is meant, write the prior with "
            "Unnormalized too."
        )


def _blind_spots(completed: Completed, system: Linearised) -> list[str]:
    moments, terms, reason = system.moments, completed.terms, None
    if len(moments.w) == len(terms.counts):
        reason = soundness.collapse_reason(terms, moments.w)
    if not (reason or (completed.joint.has_true_priors and completed.completion.latent_names)):
        arrays = (moments.w, moments.gradients, moments.density_gradients)
        reason = soundness.mass_reason(terms, completed.joint.parameters.owners(), *arrays)
    return [reason] if reason else []


def _judge_identification(fit: Fit, system: Linearised) -> None:
    """Refuse an unidentified parameter, unless it is a rotation, which only loses its errors."""
    joint, has_latents = fit.completed.joint, bool(fit.completed.completion.latent_names)
    sites, jacobian, at_edge = (
        joint.parameters.latent,
        system.moments.jacobian,
        fit.solution.at_edge,
    )
    values, vectors, _ = newton.spectrum(system.moments.curvature)
    flat = soundness.involved(joint.parameters.owners(), vectors[:, np.abs(values) < 1e-13])
    if flat and not at_edge.any():
        hidden = "a parameter of a latent's prior, which an unknown constant hides, "
        raise soundness.unidentified_error(flat, "" if joint.has_true_priors else hidden)
    is_exact = fit.solution.conditional.is_exact
    along, size = (
        np.linalg.norm(jacobian @ x, axis=1) for x in (system.flat_directions, system.root)
    )
    is_flat = along > (1e-3 if is_exact else 0.1) * size
    fit.is_unknown |= is_flat | (jacobian[:, at_edge] != 0).any(1)
    if not is_flat.any():
        return
    names = np.repeat(list(sites), [site.size for site in sites.values()])[is_flat].tolist()
    is_rotation = has_latents and all(sites[name].size > 2 for name in names)
    if not (is_rotation or fit.reasons):
        if is_exact or not has_latents:
            apart = "two columns that are never seen together, "
            raise soundness.unidentified_error(names, "" if has_latents else apart)
        fit.reasons.append(f"The data says next to nothing of {quoted(names)}. Fix or remove it.")
    fit.notes.append(f"Not identified, as under a rotation, so without errors: {quoted(names)}.")
