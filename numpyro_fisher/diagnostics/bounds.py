"""Bounds on the errors of a Gaussian fit, from its scores and the posterior's.

With D the gap between the two scores and M = E[D D'] under the posterior, all follow from M.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpyro
import pandas as pd

from numpyro_fisher.core import jaxprs
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.model.target import Target
from numpyro_fisher.sampling.importance import MOST_PARETO_K
from numpyro_fisher.sampling.pilot import Pilot, polish

_DRAWS, _FEWER_DRAWS, _CHEAP = 4096, 1024, 50_000  # the last is a ``Target.cost``
_LEAST_ESS = 200
_MOST_EXACT = 2000  # dimensions
_SMALL = 1e-5

Moves = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Bounds(NamedTuple):
    """``kind`` is ``"true"``, ``"estimated"``, or ``"unreliable"`` if the estimate is poor."""

    kind: str
    pareto_k: float
    ess: float
    totals: pd.DataFrame
    by_site: pd.DataFrame
    each: np.ndarray  # for each coordinate in use
    errors: np.ndarray  # their standard errors

    @property
    def condition(self) -> str:
        if self.kind == "true":
            return "True bounds: the model's posterior is exactly Gaussian, so they are computed."
        quality = f"Pareto k {self.pareto_k:.2f}, ESS {self.ess:,.0f}"
        if self.kind == "unreliable":
            return f"UNRELIABLE bounds, which may be far too small: the weights fail ({quality})."
        return (
            f"Estimated bounds ({quality}). They hold if the posterior is smooth, and has no mode "
            "that the draws missed."
        )


def bound(target: Target, gaussian: Gaussian, rng: np.random.Generator) -> Bounds:
    to_plain = _plain_moves(target, gaussian, rng) if target.is_recentred else None
    exact = _exact_nodes(target, gaussian)
    if exact is not None:
        return from_nodes(gaussian, target.owners, *exact, kind="true", to_plain=to_plain)
    count = _FEWER_DRAWS if target.has_large_data or target.cost > _CHEAP else _DRAWS
    pilot = Pilot.draw(target, gaussian, rng, count)
    for _ in range(4):  # the expectation is under the posterior, so move the draws toward it
        if pilot.weights.share > 0.4:
            break
        other = Pilot.draw(target, polish(target, pilot.gaussian, rng).gaussian, rng, count)
        pilot = max(pilot, other, key=lambda x: x.weights.ess)
    weights, used = pilot.weights, pilot.weights.weights > 0
    is_sound = weights.ess >= _LEAST_ESS and weights.pareto_k <= MOST_PARETO_K
    nodes = (x[used] for x in (pilot.draws.position, pilot.draws.score, weights.weights))
    found = from_nodes(
        gaussian,
        target.owners,
        *nodes,
        kind="estimated" if is_sound else "unreliable",
        to_plain=to_plain,
    )
    return found._replace(pareto_k=weights.pareto_k, ess=weights.ess)


def from_nodes(
    gaussian: Gaussian,
    owners: np.ndarray,
    points: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray,
    *,
    kind: str,
    to_plain: Moves | None = None,
) -> Bounds:
    """The bounds, from weighted points of the posterior and its scores there."""

    def mean(squares: np.ndarray) -> np.ndarray:
        value = weights @ squares
        return np.stack([value, np.sqrt(weights**2 @ (squares - value) ** 2) * (kind != "true")])

    def root(squares: np.ndarray) -> np.ndarray:
        value, error = mean(squares)
        return np.stack([np.sqrt(value), error / (2 * np.sqrt(value) + 1e-300)])

    white, sd = gaussian.whiten_scores(scores) + gaussian.whiten(points), gaussian.sd
    if gaussian.is_dense:
        # Of all whitenings, the symmetric one stays closest to the coordinates themselves.
        left, _, right = np.linalg.svd(gaussian.factor / sd[:, None])
        split, widest = white @ (left @ right).T, np.linalg.norm(gaussian.factor, 2)
    else:
        split, widest = (
            white,
            gaussian.factor.max()
            * np.max(gaussian.spreads if gaussian.is_low_rank else 1, initial=1),
        )
    moves = gaussian.stretch(white)
    each, errors = root((to_plain(points, moves) if to_plain else moves / sd) ** 2)
    squares, raw = np.vecdot(white, white), gaussian.unwhiten_scores(white)
    totals = {
        "fisher_divergence": mean(squares / 2),
        "wasserstein": root(squares),
        "raw_fisher_divergence": mean(np.vecdot(raw, raw) / 2),
        "raw_wasserstein": widest**2 * root(np.vecdot(raw, raw)),
    }
    by_site = {
        site: (*mean((split[:, owners == site] ** 2).sum(1) / 2), each[owners == site].max())
        for site in dict.fromkeys(owners.tolist())
    }
    sites = pd.DataFrame.from_dict(
        by_site, "index", columns=["fisher_divergence", "se", "error_bound"]
    )
    table = pd.DataFrame.from_dict(totals, "index", columns=["value", "se"])
    return Bounds(
        kind,
        math.nan,
        math.nan,
        table,
        sites.sort_values("fisher_divergence", ascending=False),
        each,
        errors,
    )


def _plain_moves(target: Target, gaussian: Gaussian, rng: np.random.Generator) -> Moves:
    """Carries moves of a recentred fit to the latents as written, in sds and to first order."""
    sd = np.nanstd(target.probe(gaussian.place(rng.standard_normal((1024, target.dim)))).plain, 0)

    def carry(points: np.ndarray, moves: np.ndarray) -> np.ndarray:
        change = target.probe(points + _SMALL * moves).plain - target.probe(points).plain
        return change / (_SMALL * sd)

    return carry


def _exact_nodes(target: Target, gaussian: Gaussian) -> tuple[np.ndarray, ...] | None:
    """If the log density is a quadratic, points with the posterior's mean and covariance."""
    with numpyro.validation_enabled(False):  # its guards would read as edges
        program, dim = target.model.density_program(), target.dim
    marked = np.arange(len(program.jaxpr.invars)) == len(program.constants)
    if dim > _MOST_EXACT or jaxprs.degree(program.jaxpr, marked.tolist(), slice(1)) > 2:
        return None
    slopes = gaussian.whiten_scores(target.evaluate(gaussian.place(np.eye(dim + 1, dim, -1))).score)
    values, vectors = np.linalg.eigh(slopes[0] - slopes[1:])
    mean, arms = vectors @ (slopes[0] @ vectors / values), (vectors * np.sqrt(dim / values)).T
    nodes = target.evaluate(gaussian.place(mean + np.vstack([arms, -arms])))
    return nodes.position, nodes.score, np.full(2 * dim, 1 / (2 * dim))
