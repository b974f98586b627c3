"""The log likelihood of the observed entries at an EM estimate, for checking a ranking."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.estimation.em.completed import Completed
from numpyro_fisher.expectation.conditional import Conditional
from numpyro_fisher.scoring.log_predictive import LogPredictive
from numpyro_fisher.scoring.scales import Placed, Scale


def compute_log_evidence(completed: Completed, conditional: Conditional) -> LogPredictive | None:
    """With AIC's penalty. A unit's total is divided equally among its rows.

    Where the E-step is not exact this is Laplace's approximation, whose error is small beside
    that of ignoring a mixture's weights, but not beside other differences.
    """
    terms, units = completed.terms, conditional.units
    has_components = units.num_states.max() > 1
    if not completed.joint.is_normalised or not (conditional.is_exact or has_components):
        return None
    rows = terms.counted_rows
    row_units = units.of_term[rows]
    log_evidence = conditional.unit_log_evidence + _compute_constants(units.slots)
    log_density = log_evidence[row_units] / np.bincount(row_units)[row_units]
    log_density -= _compute_log_jacobians(completed)[rows]
    penalty = np.full(len(rows), completed.completion.parameters.dim / len(rows))
    return LogPredictive(log_density, penalty, np.zeros(len(rows), bool))


def _compute_constants(slots: np.ndarray) -> np.ndarray:
    """The E-step leaves out the constant of each Gaussian integral."""
    return (slots >= 0).sum(1) * np.log(2 * np.pi) / 2


def _compute_log_jacobians(completed: Completed) -> np.ndarray:
    """Of each row's observed entries, from the scale that EM works on to the data's units."""
    terms = completed.terms

    def compute_by_field(_: Any, placed: list[Placed]) -> list[jax.Array]:
        return [_compute_entry_terms(*pair) for pair in zip(terms.scales, placed, strict=True)]

    program = Program(compute_by_field, np.zeros(()), terms.placed)
    by_field = Batched(program, terms.placed, 1)(np.zeros(1))
    parts = []
    for field, placed, entry_terms in zip(terms.fields, terms.placed, by_field, strict=True):
        is_gap = field.gaps if field.gaps.shape == placed.at.shape else field.gaps[..., :1]
        # A gap is integrated over standardised coordinates, and the density omits their scale.
        parts.append(np.where(is_gap, -np.log(placed.spread), entry_terms[0]).sum(-1))
    for index in completed.dropped:
        parts[index] = np.where(terms.fields[index].gaps[..., 0], 0.0, parts[index])
    return terms.rows(parts, terms.weights, np)


def _compute_entry_terms(scale: Scale, placed: Placed) -> jax.Array:
    entry_count = placed.at.shape[-1]
    if scale.field.family != "line":  # whose entries are missing together, or have no Jacobian
        total = scale.constrain(placed, placed.at)[1] + jnp.zeros(placed.at.shape[:-1])
        return jnp.broadcast_to(total[..., None] / entry_count, placed.at.shape)
    separate = jax.tree.map(lambda x: x[..., None], placed)
    return scale.constrain(separate, separate.at)[1]
