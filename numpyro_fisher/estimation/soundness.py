"""Whether a maximum of W is an estimate, or one of the ways that score matching fails."""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from numpyro_fisher.core import newton
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.estimation.peak import Peak
from numpyro_fisher.scoring import shape
from numpyro_fisher.scoring.terms import Terms

_MOST_STEP = 0.01  # in standard errors
_LEAST_BLIND_SHARE = 0.75  # what two Normals about five sds apart give
_LEAST_ROWS = 15  # that a parameter may rest on, when others could have told more


class Findings(NamedTuple):
    reasons: list[str]
    flat: list[str]  # sites that the data does not identify
    has_collapsed: bool = False
    remaining_step: float = np.nan

    @property
    def is_sound(self) -> bool:
        return not (self.reasons or self.flat)


def examine(peak: Peak) -> Findings:
    owners, is_finite = peak.objective.owners, np.isfinite(peak.curvature).all()
    terms = peak.objective.terms
    if reason := collapse_reason(terms, peak.w):
        return Findings([reason], [], has_collapsed=True)
    if not is_finite or not np.isfinite(peak.gradients).all():
        # Rounding error alone can drive a parameter that W ignores until it overflows.
        if ignored := owners[_is_ignored(Peak(peak.objective, terms.subject.example))].tolist():
            return Findings([], ignored)
        sites = owners[~np.isfinite(peak.curvature).all(0)].tolist() or owners.tolist()
        return Findings([f"The derivatives of W in {quoted(sites)} are not finite at the end."], [])
    if peak.density_gradients is not None:
        rows = np.flatnonzero(peak.counts)[:: max(1, len(peak.counts) // 20_000)]
        arrays = (x[rows] for x in (peak.w, peak.gradients, peak.density_gradients))
        if reason := mass_reason(terms, owners, *arrays) or _thin_bridge_reason(peak):
            return Findings([reason], [])
    if _is_ignored(peak).any():
        elsewhere = Peak(peak.objective, peak.objective.terms.subject.example)
        if ignored := owners[_is_ignored(peak) & _is_ignored(elsewhere)].tolist():
            return Findings([], ignored)
    values, vectors, units = newton.spectrum(peak.curvature)
    step = peak.root @ (peak.root.T @ peak.slope.gradient)
    floor = 1e-6 * np.linalg.norm(peak.root, axis=1) * np.sqrt(peak.slope.size / peak.counts.sum())
    remaining = np.abs(step) / (np.linalg.norm(peak.error_factor, axis=1) + floor + 1e-300)
    is_moving = (remaining > _MOST_STEP) | (peak.objective.is_logarithmic & (np.abs(step) > 0.3))
    reasons = []
    if is_moving.any():
        sites = owners[np.argsort(-remaining)[: is_moving.sum()]].tolist()
        reasons.append(
            f"W has no maximum in {quoted(sites)}: it still rises toward the edge of the support, "
            "or toward infinity. The data prefers a limit of this model, such as a Normal for a "
            "StudentT, or is perfectly separated. Fit that limit, or use FisherVI with a prior."
        )
    elif values[0] < -1e-6:
        sites = involved(owners, vectors[:, :1])
        reasons.append(
            f"W has a saddle in {quoted(sites)}, not a maximum. Give other initial values."
        )
    is_flat = np.abs(values) < 1e-13 * np.abs(values).max(initial=1.0)
    for i in np.flatnonzero(np.abs(values) < 1e-6):  # along a curved ridge, the rows show it best
        direction = units * vectors[:, i]
        size = np.linalg.norm(np.linalg.norm(peak.gradients, axis=0) * direction)
        is_flat[i] |= np.linalg.norm(peak.gradients @ direction) <= 1e-7 * size
    flat = involved(owners, vectors[:, is_flat])
    return Findings(reasons, flat, remaining_step=float(remaining.max()))


def unidentified_error(sites: list[str], suspect: str = "") -> ModelError:
    return ModelError(
        f"The data does not identify {quoted(sites)}: W is flat along some direction of them. Look "
        f"for {suspect}collinear predictors (centre high powers), a level with no rows, a "
        "redundant intercept or scale, a matrix that should be symmetric, a parameter that only "
        "the normalising constant holds, or a start on a curve's plateau. Fix or remove it; a "
        "prior sets the start, and has no other effect here."
    )


def density_reasons(terms: Terms, point: Any) -> list[str]:
    """What is wrong with the fitted density, or with its rows, however well it was fitted."""
    reasons = []
    if improper := shape.improper_sites(terms, point):
        reasons.append(
            f"The fitted density of {quoted(improper)} does not fall off in every direction, "
            "so it cannot be normalised. Constrain its leading term, as a positive parameter."
        )
    if events := [field.name for field in terms.fields if field.is_one_event]:
        reasons.append(
            f"Site {quoted(events)} is a single event, so there are no independent rows to "
            "give standard errors. Write it as each value given those before it."
        )
    return reasons


def _is_ignored(peak: Peak) -> np.ndarray:
    """Where W's gradient is mere rounding error, which rescaling would pass off as a signal."""
    reach = np.abs(peak.gradients).max(0) * np.maximum(np.abs(peak.position), 1)
    return reach <= 1e-12 * np.abs(peak.w).max()


def _data(terms: Terms) -> str:
    return quoted(field.name for field in terms.fields)


def involved(owners: np.ndarray, directions: np.ndarray) -> list[str]:
    share = (directions**2).sum(1)
    return list(dict.fromkeys(owners[share > 1e-4 * share.max()].tolist())) if share.any() else []


def collapse_reason(terms: Terms, all_w: np.ndarray) -> str | None:
    w, counts = all_w[terms.counts > 0], terms.counts[terms.counts > 0]
    top, sizes = int(np.argmax(w)), np.abs(w)
    is_spike = w[top] > 20 * np.median(sizes) and counts[top] * w[top] > 0.5 * (counts @ sizes)
    # With ties, several rows share the spike, and it shows against the spread of the data.
    unit = max(np.max(1 / np.maximum(np.var(x.at, 0), 1e-300)) for x in terms.placed)
    is_unbounded = w[top] > 1e22 * unit or w[top] > 1e8 * max(np.quantile(sizes, 0.1), unit)
    if not (w[top] > 0 and (is_spike or is_unbounded)):
        return None
    return (
        f"A scale has collapsed onto row {np.flatnonzero(terms.counts)[top]} of {_data(terms)}, "
        "where W grows without bound. It happens with heavy tails, mixtures, ties and few rows. "
        "Use FisherVI with a prior on that scale. For a mixture, sample its class, and use "
        "GradientEM."
    )


def mass_reason(
    terms: Terms, owners: np.ndarray, w: np.ndarray, seen: np.ndarray, moved: np.ndarray
) -> str | None:
    """For parameters that change most rows' density, each by its own amount, and not their W.

    ``seen`` and ``moved`` hold each row's gradients of W and of the log density.
    """
    is_continuous = not all(field.is_discrete for field in terms.fields)
    if not (
        is_continuous and len(owners) <= 50 and len(w) > _LEAST_ROWS and np.isfinite(moved).all()
    ):
        return None
    spread = moved.std(0)
    is_moved = spread > 1e-9 * np.abs(moved).max(0)
    if not is_moved.any():
        return None
    seen, moved = (x[:, is_moved] / spread[is_moved] for x in (seen, moved - moved.mean(0)))
    identity, rounding = np.eye(is_moved.sum()), 1e-8 * np.abs(w).mean()
    _, least_seen = linalg.eigh(seen.T @ seen, moved.T @ moved + 1e-6 * len(w) * identity)
    for direction in np.hstack([identity, least_seen[:, :2]]).T:
        change, shift = seen @ direction, moved @ direction
        is_blind = np.abs(change) <= max(0.01 * np.sqrt(np.mean(change**2)), rounding * shift.std())
        is_real = shift.std() > 1e-3 * np.linalg.norm(direction)
        if (
            is_real
            and is_blind.mean() > _LEAST_BLIND_SHARE
            and shift[is_blind].std() > shift.std() / 2
        ):
            return _shifts_mass(
                terms, owners[is_moved][np.abs(direction) > 0.3 * np.abs(direction).max()]
            )
    return None


def _thin_bridge_reason(peak: Peak) -> str | None:
    """The same in discrete data, as with extra zeros far below the other counts.

    There a parameter rests on a few rows, where the likelihood would draw on many.
    """
    terms, moved = peak.objective.terms, np.asarray(peak.density_gradients)
    has_discrete = any(field.is_discrete for field in terms.fields)
    if not (has_discrete and peak.objective.dim <= 50 and np.isfinite(moved).all()):
        return None
    moved = moved - np.average(moved, 0, peak.counts)
    roots = (peak.root, newton.inverse_root(peak.counts * moved.T @ moved))
    squares = [
        (x @ root @ root.T) ** 2 for x, root in zip((peak.gradients, moved), roots, strict=True)
    ]
    own, best = ((peak.counts @ x) ** 2 / (peak.counts @ x**2) for x in squares)
    is_thin = (own < _LEAST_ROWS) & (best > 3 * _LEAST_ROWS)
    return _shifts_mass(terms, peak.objective.owners[is_thin]) if is_thin.any() else None


def _shifts_mass(terms: Terms, sites: np.ndarray) -> str:
    return (
        f"{quoted(sites.tolist())} shifts mass between well-separated parts of {_data(terms)}, as "
        "a mixture weight does. Scores see only the slope within each part, so the estimate rests "
        "on the few rows between them. Use FisherVI, or GradientEM with a discrete latent site."
    )
