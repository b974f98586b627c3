"""The complete-data objective, averaged over the nodes of an E-step."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core import newton
from numpyro_fisher.core.newton import Slope
from numpyro_fisher.core.row_sum import Rows, RowSum
from numpyro_fisher.expectation.conditional import Node
from numpyro_fisher.expectation.joint import Density, Joint
from numpyro_fisher.expectation.units import Units

_COSTLY_WORK = 10_000_000


class Moments(NamedTuple):
    """With g a unit's gradient of the objective, and u that of its log density."""

    curvature: np.ndarray  # the objective's, with the hidden values held still
    missing: np.ndarray  # the sum of cov(g, u): the part of it that hidden values take away
    batches: np.ndarray  # (batches, units, parameters): the mean of g
    density_gradients: np.ndarray  # (units, parameters): the mean of u
    w: np.ndarray  # each unit's mean objective
    jacobian: np.ndarray  # of the constrained parameters

    @property
    def gradients(self) -> np.ndarray:
        return self.batches.mean(0)


class Expected:
    """Each unit's objective: W of its rows, and the log density of its latents.

    Where an unknown constant depends on the latents, their prior is not their distribution. That
    term is then left out, and W is that of the density summed over the discrete latents.
    """

    def __init__(self, joint: Joint, units: Units, density: Density) -> None:
        self._joint, self._units, self.num_rows = joint, units, max(joint.num_rows, 1)
        position, hidden = joint.example
        states = None if joint.has_true_priors else _latent_states(joint, units)
        shared = (joint.shared, units.of_term, states, np.float64(1), hidden)
        self.sum = RowSum(self._rows, shared, len(position), np.ones(units.count))
        self.sum.use(density.prepared(self.sum.inputs))
        self.is_logarithmic = joint.parameters.per_coordinate("is_logarithmic")
        self.balance = 1.0  # W is about this many times the log likelihood
        self.last_curvature: Any = None

    @property
    def is_costly(self) -> bool:
        """Whether curvatures should be few, and gradients computed without them."""
        return self.sum.dim * self.sum.work > _COSTLY_WORK

    def values(self, position: np.ndarray) -> np.ndarray:
        return self.sum.at(position).values

    def data_w(self, position: np.ndarray, hidden: np.ndarray) -> float:
        self.sum.use_last(np.float64(0), hidden)
        return self.sum.slope(position, alone=self.is_costly).value

    def slope(
        self, position: np.ndarray, nodes: Iterable[Node], *, use_w: bool, alone: bool = False
    ) -> Slope:
        parts = (
            self.sum.slope(position, node.weights, use_w=use_w, alone=alone or self.is_costly)
            for node in self._using(nodes)
        )
        return _total(parts)

    def maximise(
        self, position: np.ndarray, nodes: list[Node], *, use_w: bool, is_first: bool
    ) -> np.ndarray | None:
        """The M-step, or None if the objective is not finite at its start.

        Only a first one goes all the way. A later one, if costly, keeps the curvature it has.
        """
        known: dict[bytes, Any] = {}
        # A guess at discrete latents would have no effect on a density that sums them out.
        self.balance = 0.0 if is_first and use_w and not self._joint.has_true_priors else 1.0

        def slope(position: np.ndarray) -> Slope:
            if position.tobytes() not in known:
                known[position.tobytes()] = self._slope_and_curvature(position, nodes, use_w)
            return known[position.tobytes()][0]

        def curvature(position: np.ndarray) -> Any:
            if not self.is_costly:
                self.last_curvature = known[position.tobytes()][1]
            elif is_first or self.last_curvature is None:
                self.last_curvature = self.compute_curvature(position, nodes, use_w=use_w)
            return self.last_curvature

        if slope(position).value == -np.inf:
            return None
        enough = 1e-6 * slope(position).size if use_w else 0.5 + 1e-3 * self._units.count
        steps = 100 if is_first else 3
        return newton.maximise(
            slope, curvature, position, self.is_logarithmic, enough, steps
        ).position

    def compute_curvature(self, position: np.ndarray, nodes: list[Node], *, use_w: bool) -> Any:
        return sum(self.sum.curvature(position, x.weights, use_w=use_w) for x in self._using(nodes))

    def moments(
        self, position: np.ndarray, nodes: Iterable[Node], batches: int, *, use_w: bool
    ) -> Moments:
        return _average(self.sum, position, self._using(nodes), batches, use_w=use_w)

    def _slope_and_curvature(
        self, position: np.ndarray, nodes: list[Node], use_w: bool
    ) -> tuple[Slope, Any]:
        if self.is_costly:
            return self.slope(position, nodes, use_w=use_w), None
        slopes, curvature = [], np.zeros((len(position),) * 2)
        for _, weights, _ in self._using(nodes):
            slopes.append(self.sum.slope(position, weights, use_w=use_w))
            curvature += self.sum.curvature(position, weights, use_w=use_w)
        return _total(slopes), curvature

    def _using(self, nodes: Iterable[Node]) -> Iterator[Node]:
        for node in nodes:
            self.sum.use_last(np.float64(self.balance), node.hidden)
            yield node

    def _rows(self, position: jax.Array, shared: Any) -> Rows:
        arrays, of_term, states, balance, hidden = shared
        joint, count = self._joint, self._units.count

        def totals(terms: jax.Array) -> jax.Array:
            return jax.ops.segment_sum(terms, of_term, count) if count > 1 else terms.sum()[None]

        w, terms, values = joint.parts(position, hidden, arrays)
        if w is None:
            return Rows(totals(terms), totals(terms), values)
        if states is not None:
            each = jnp.where(jnp.isnan(states[0]), hidden, states[0])
            heights = jax.vmap(lambda h: totals(joint.density(position, h, arrays)))(each)
            shares = jax.nn.softmax(jnp.where(states[1], heights, -jnp.inf), 0)[:, of_term]
            w = jnp.where(balance > 0, joint.mixed_w(position, each, shares, arrays), w)
        rest = balance * terms[len(w) :] * joint.has_true_priors
        return Rows(totals(jnp.concatenate([w, rest])), totals(terms), values)


def _total(slopes: Iterable[Slope]) -> Slope:
    return Slope._make(map(sum, zip(*slopes, strict=True)))


def _average(
    total: RowSum, position: np.ndarray, nodes: Iterable[Node], batches: int, *, use_w: bool
) -> Moments:
    """The moments of a sum whose hidden values follow ``nodes`` as they are read."""
    dim, count = total.dim, len(total.counts)
    curvature, products, w = np.zeros((dim, dim)), np.zeros((dim, dim)), np.zeros(count)
    means = np.zeros((2, batches, dim, count))
    for _, weights, batch in nodes:
        own, rows = total.derivatives(position, None, weights, use_w=use_w)
        here = total.here(position, weights, use_w=use_w)
        weighted = weights * (rows.w if use_w else rows.log_density)
        means[0, batch] += weighted
        means[1, batch] += weights * rows.log_density
        curvature += (own + own.T) / (2 * batches)
        products += weighted @ rows.log_density.T / batches
        w += weights * (here.w if use_w else here.log_density) / batches
    first, second = means.mean(1)
    of_means = first @ second.T
    if batches > 1:  # only products across batches are free of the draws' own noise
        within = (means[0] @ means[1].mT).mean(0)
        of_means = (batches * of_means - within) / (batches - 1)
    return Moments(
        curvature, products - of_means, means[0].mT, second.T, w, np.array(rows.values.T)
    )


def _latent_states(joint: Joint, units: Units) -> tuple[np.ndarray, np.ndarray] | None:
    """Each state of the discrete latents, with NaN elsewhere, and the units that have it."""
    is_latent = np.zeros(len(joint.example[1]) + 1, bool)
    for site in joint.hidden:
        is_latent[site.coordinates] = site.is_latent
    kept = is_latent[units.choices]
    if not kept.any():
        return None
    own = replace(
        units, choices=np.where(kept, units.choices, -1), levels=np.where(kept, units.levels, 1)
    )
    states, blank = np.arange(int(own.num_states.max())), np.full(len(is_latent) - 1, np.nan)
    return np.stack([own.place(blank, np.nan, s) for s in states]), states[:, None] < own.num_states
