"""Finding censoring that is written by hand in the ``log_prob`` of a custom distribution."""

from typing import Any

import numpy as np

from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.scoring.shape import Probe
from numpyro_fisher.scoring.terms import Terms

_MAX_ROWS = 1000
_GRID = np.linspace(-19, 19, 384)  # its sinh spans shifts of 1e-3 to 1e5 standard deviations
_TOLERANCE, _MIN_DEVIATION = 1e-3, 0.05  # of the log of an integral


def validate_uncensored(terms: Terms, point: Any) -> None:
    """Reject a site that has a normalised density in some rows and not in others."""
    for index, field in enumerate(terms.fields):
        is_scalar = field.family == "line" and field.values[0].size == 1
        is_declared = field is terms.declared[index] and index not in terms.links.of
        if not (field.has_custom_density and is_scalar and is_declared) or field.is_one_event:
            continue
        probe = Probe(terms, index, point, curved=False, max_rows=_MAX_ROWS)
        deviations = np.abs(_compute_log_integrals(terms, index, probe))
        is_censored = deviations > _MIN_DEVIATION
        if is_censored.any() and (deviations < _TOLERANCE).sum() > max(1, 0.05 * len(deviations)):
            raise ModelError(
                f"The log_prob of site {field.name!r} integrates to 1 in some rows and not in "
                f"others, such as row {probe.rows[is_censored].min()}, so those are censored. A "
                "censored value has a probability and no density, so it has no score. Fit it with "
                "FisherVI, or use Unnormalized if every row does have a density."
            )


def _compute_log_integrals(terms: Terms, index: int, probe: Probe) -> np.ndarray:
    """For each probed row; NaN where the trapezoid rule has not converged."""
    field, spread = terms.fields[index], terms.placed[index].spread.item()
    unit = 1e-3 * np.std(terms.placed[index].at)
    shifts = np.broadcast_to(unit * np.sinh(_GRID)[:, None, None], (len(_GRID), probe.paths, 1))
    log_density = np.nan_to_num(probe(shifts, shifts)[0], nan=-np.inf, neginf=-np.inf)
    log_weights = np.log(spread * unit * np.cosh(_GRID) * (_GRID[1] - _GRID[0]))
    log_terms = log_density + log_weights[:, None]
    even, odd = (np.logaddexp.reduce(log_terms[start::2]) for start in (0, 1))
    # The logit's Jacobian omits the width of the interval.
    widths = np.broadcast_to(field.upper - field.lower, field.values.shape)[probe.rows, 0, 0]
    log_integrals = np.logaddexp(even, odd) + np.log(np.where(np.isfinite(widths), widths, 1.0))
    has_converged = np.abs(even - odd) <= np.maximum(_TOLERANCE, 0.1 * np.abs(log_integrals))
    has_converged &= (np.abs(even - odd) < 0.2) & np.isfinite(log_integrals)
    return np.where(has_converged, log_integrals, np.nan)
