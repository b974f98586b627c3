"""Separate modes: whether they can be weighed against each other, and what to say if not."""

import math

import numpy as np
from scipy import special

from numpyro_fisher.approximation.fit import Approximation
from numpyro_fisher.approximation.hierarchy import scatter
from numpyro_fisher.approximation.matching import Fit
from numpyro_fisher.approximation.race import MAX_RIVALS, NEGLIGIBLE_NATS, in_other_basins
from numpyro_fisher.core.errors import quoted
from numpyro_fisher.core.gaussian import LOG_TWO_PI, Gaussian
from numpyro_fisher.model.starts import more_starts
from numpyro_fisher.model.target import BATCH_SIZE, Target
from numpyro_fisher.sampling.climb import climb
from numpyro_fisher.sampling.importance import Mixture
from numpyro_fisher.sampling.pilot import Pilot
from numpyro_fisher.sampling.recentring import members

_FURTHER_CLIMBS = 6  # of 16 starts each
_ENOUGH_ESS, _MOST_UNREACHED = 150, 0.05  # ten times what a run that passes leaves by chance
_MAX_MISSED_DRAWS = 8.0  # expected in a region with none: chance does that once in 3,000 runs
_LEAST_SHARE = 0.1  # of the proposals, for a light mode


def covering_mixture(target: Target, modes: list[Fit], rng: np.random.Generator) -> Mixture | None:
    """A proposal for all the modes, or None if there may be others than these."""
    if len(modes) > MAX_RIVALS or find_relabelled_sites(target, modes):
        return None
    for _ in range(_FURTHER_CLIMBS):
        starts = more_starts(target, rng)
        paths = climb(target, scatter(target, starts, modes[0]) if target.is_recentred else starts)
        waiting = list(range(len(paths.value)))
        for mode in modes:
            waiting = in_other_basins(target, mode.gaussian, paths, waiting)
        if waiting:
            return None
    shares = np.maximum(special.softmax([mode.elbo for mode in modes]), _LEAST_SHARE)
    return Mixture([mode.gaussian for mode in modes], shares / shares.sum())


def mode_reasons(target: Target, modes: list[Fit]) -> list[str]:
    if len(modes) == 1:
        return []
    if relabelled := find_relabelled_sites(target, modes):
        return [
            f"The starts found {len(modes)} separate modes that are relabelled components: "
            f"the entries of {quoted(relabelled)} swap places. These draws do not weigh the "
            "labellings equally. Break the symmetry with an ordered prior."
        ]
    best = modes[0].gaussian
    sites = _differing_sites(target, best, [mode.gaussian.mean for mode in modes[1:]])
    return [
        f"The starts found {len(modes)} separate modes of comparable mass, which differ in "
        f"{sites}, and these draws do not weigh them correctly. If they are flipped signs, break "
        "the symmetry with a positive prior; otherwise choose among them with a narrower one."
    ]


def missed_mass_reasons(
    target: Target, found: Approximation, positions: np.ndarray, ess: float
) -> list[str]:
    """For a sampler's draws, with no latent recentred. Chains that miss the same part agree."""
    pilot, modes, *_ = found
    plain = [_as_written(target, mode) for mode in modes]
    reach = 2 + 1.2 * math.sqrt(target.dim)
    if all(np.linalg.norm(q.whiten(positions), axis=1).min() < reach for q in plain):
        unreached = _unreached_reasons(target, pilot, positions)
        return unreached or check_line_coverage(target, found, positions, ess, is_recentred=False)
    if len(modes) > 1:
        return mode_reasons(target, modes)
    if modes[0].elbo < _most_log_mass(target.as_written(), positions) - NEGLIGIBLE_NATS:
        return []
    sites = _differing_sites(target, plain[0], [positions.mean(0)])
    return [
        f"The chains never came near a mode that holds real mass, at other values of {sites}. "
        "Start them from scattered points, or fit with FisherVI."
    ]


def check_line_coverage(
    target: Target,
    approximation: Approximation,
    positions: np.ndarray,
    ess: float,
    *,
    is_recentred: bool = True,
) -> list[str]:
    """Failure messages if the line scans show mass that ``ess`` draws would have reached.

    Unless ``is_recentred``, ``positions`` are in NumPyro's coordinates and the scans may not be.
    """
    search, failure_messages = approximation.search, []
    is_comparable = is_recentred | ~(members(target) & target.is_recentred)
    missed: dict[int, float] = {}
    for line in search.lines:
        values = positions[:, line.coordinate]
        is_beyond = (line.values < values.min()) | (line.values > values.max())
        masses = line.compute_masses()
        # Draws that left the line's own mode have found a far heavier one.
        mass = masses @ is_beyond if masses @ is_beyond < 0.999 else 0.0
        if line.coordinate in search.tail_coordinates and is_comparable[line.coordinate]:
            missed |= {line.coordinate: mass} if mass > _MAX_MISSED_DRAWS / ess else {}
    if missed:
        failure_messages.append(
            f"About {max(missed.values()):.1%} of the posterior lies in a distant tail of "
            f"{quoted(target.owners[list(missed)].tolist())} that the draws did not reach. Give it "
            "a narrower prior or, if these draws are from another sampler, use FisherVI."
        )
    if search.unresolved_coordinates:
        sites = quoted(target.owners[search.unresolved_coordinates].tolist())
        failure_messages.append(
            f"The density oscillates along {sites} faster than the search can resolve, so a "
            "higher mode may be missed. Give it a narrower prior."
        )
    return failure_messages


def check_tail_masses(
    target: Target, approximation: Approximation, positions: np.ndarray, ess: float
) -> list[str]:
    """Failure messages if HMC draws have far less mass in a distant tail than its profile shows.

    In a hierarchy the profile overstates the neck of a funnel, so it is no evidence there.
    """
    search, centre = approximation.search, approximation.modes[0].gaussian.mean
    missed = []
    for point, index, mass in zip(
        search.tail_points, search.tail_coordinates, search.tail_masses, strict=True
    ):
        is_beyond = (positions[:, index] - point[index]) * (point[index] - centre[index]) > 0
        if mass * ess > _MAX_MISSED_DRAWS / 2 and is_beyond.mean() < min(mass, 0.02) / 3:
            missed.append(index)
    if not missed or target.is_recentred:
        return []
    return [
        f"The chains seldom reached a distant tail of {quoted(target.owners[missed].tolist())}, "
        "so its mass and the sd are probably too small. Give it a narrower prior."
    ]


def _unreached_reasons(target: Target, pilot: Pilot, positions: np.ndarray) -> list[str]:
    """Mass beyond the draws' range, as on the other side of an angle's cut."""
    if pilot.weights.ess < _ENOUGH_ESS:
        return []
    points = pilot.draws.position
    points = target.probe(points).plain if target.is_recentred else points
    shares = pilot.weights.weights @ ((points < positions.min(0)) | (points > positions.max(0)))
    if shares.max() <= _MOST_UNREACHED:
        return []
    return [
        f"About {shares.max():.0%} of the posterior lies beyond the values that the chains reached "
        f"in {quoted(target.owners[shares > _MOST_UNREACHED].tolist())}. Fit with FisherVI."
    ]


def _as_written(target: Target, mode: Fit) -> Gaussian:
    if not target.is_recentred:
        return mode.gaussian
    plain = target.probe(mode.gaussian.place(mode.noise)).plain
    return Gaussian(plain.mean(0), plain.std(0))


def _most_log_mass(target: Target, positions: np.ndarray) -> float:
    """Of the region that draws cover, since no shape has more entropy than a Gaussian."""
    some = positions[np.linspace(0, len(positions) - 1, 4 * BATCH_SIZE).astype(int)]
    log_volume = np.log(positions.std(0)).sum()
    if 1 < target.dim < len(positions) / 10:
        log_volume += np.linalg.slogdet(np.corrcoef(positions.T))[1] / 2
    return target.evaluate(some).log_density.mean() + log_volume + target.dim / 2 * (1 + LOG_TWO_PI)


def _differing_sites(target: Target, mode: Gaussian, others: list[np.ndarray]) -> str:
    gaps = np.max(np.abs(np.array(others) - mode.mean) / mode.sd, axis=0)
    return quoted(target.owners[np.argsort(-gaps)[: (gaps > gaps.max() / 2).sum()]].tolist())


def find_relabelled_sites(target: Target, modes: list[Fit]) -> list[str]:
    """The sites whose values change places between the heaviest mode and one as heavy."""
    latent = np.isin(target.watched_owners, list(target.model.survey.latent))

    def marginals(mode: Fit) -> tuple[np.ndarray, np.ndarray]:
        values = target.evaluate(mode.gaussian.place(mode.noise)).watched[:, latent]
        return values.mean(0), values.std(0)

    mean, sd = marginals(modes[0])
    for mode in modes[1:]:
        other = marginals(mode)[0]
        moved = np.argsort(-np.abs(other - mean) / (sd + 1e-300))[:100]
        moved = moved[np.abs(other - mean)[moved] > 3 * sd[moved]]
        swaps = np.abs(mean[moved, None] - other[moved]) < sd[moved, None]
        owners = target.watched_owners[latent][moved]
        # Entries of different sites can meet by chance, so they must change places exactly.
        has_twin = (swaps & (swaps.T | (owners[:, None] == owners))).any(1)
        is_as_heavy = modes[0].elbo - mode.elbo < 0.5 + 3 * (mode.elbo_error + modes[0].elbo_error)
        if is_as_heavy and has_twin.sum() >= max(2, len(moved) / 2):
            return owners[has_twin].tolist()
    return []
