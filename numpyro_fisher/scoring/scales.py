"""The coordinates in which data is scored, which its support and spread decide."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to
from scipy import linalg

from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.model.fields import ENTRYWISE, Field


class Placed(NamedTuple):
    """A field's arrays in its scale. Those that all rows share have one row."""

    at: Any  # the standardised, unconstrained data; discrete data as it is
    spread: Any
    lower: Any
    upper: Any


@dataclass(frozen=True, eq=False)
class Scale:
    field: Field

    def place(self, *, standardize: bool) -> Placed:
        field = self.field
        if field.is_discrete:
            return Placed(field.values, np.ones((1, 1, 1)), field.lower, field.upper)
        free, weights = self._free(), field.seen
        weights = weights if field.family in ENTRYWISE else weights[..., :1]
        totals = np.maximum(weights.sum(0, keepdims=True), 1e-300)
        mean = (weights * free).sum(0, keepdims=True) / totals
        variance = (weights * (free - mean) ** 2).sum(0, keepdims=True) / totals
        if field.family == "simplex":  # one spread, so that the order of columns cannot matter
            variance = variance.mean(-1, keepdims=True)
        is_flat = variance <= (1e-13 * np.abs(mean).max(-1, keepdims=True)) ** 2
        if (constant := is_flat & ((weights > 0).sum(0) > 1)).any():
            which = f" in column {np.argmax(constant.ravel())}" if constant.size > 1 else ""
            raise ModelError(
                f"Site {field.name!r} is constant{which}, so it has no density to score. Leave "
                "that column out."
            )
        is_scaled = standardize and field.family != "circle"
        spread = np.sqrt(np.where(is_flat | (not is_scaled), 1.0, variance))
        return Placed(free / spread, spread, field.lower, field.upper)

    def constrain(self, placed: Placed, at: jax.Array) -> tuple[jax.Array, Any]:
        """The values at these coordinates, and the log Jacobian of each factor."""
        field = self.field
        if field.is_discrete:
            return at, 0.0
        free = at * placed.spread
        if field.family == "circle":
            return free, 0.0
        if field.family == "simplex":
            logs = jax.nn.log_softmax(self._events(free, -1) @ self._contrasts().T)
            logs = logs.reshape(*free.shape[:-1], -1)
            return jnp.exp(logs), logs.sum(-1)
        if field.family != "line":
            transform = biject_to(field.support)
            events = free.reshape(*free.shape[:-1], *transform.inverse_shape(field.event_shape))
            values = transform(events)
            log_jacobian = transform.log_abs_det_jacobian(events, values)
            lead = free.shape[:-1]
            return values.reshape(*lead, -1), log_jacobian.reshape(*lead, -1).sum(-1)
        values, log_jacobian = free, jnp.zeros_like(free)
        for below, above in self._kinds() - {(False, False)}:
            applies = (jnp.isfinite(placed.lower) == below) & (jnp.isfinite(placed.upper) == above)
            pick = _first if len(self._kinds()) == 1 else jnp.where
            u, low, high = (pick(applies, x, 0.0) for x in (free, placed.lower, placed.upper))
            if below and above:
                value = low + (high - low) * jax.nn.sigmoid(u)
                term = jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)
            else:
                value, term = (low + jnp.exp(u) if below else high - jnp.exp(u)), u
            values, log_jacobian = pick(applies, value, values), pick(applies, term, log_jacobian)
        return values, log_jacobian.sum(-1)

    @property
    def move_kinds(self) -> int:
        """How many neighbours each entry of a discrete value has, at most."""
        field = self.field
        if field.family == "multinomial":
            return field.event_shape[-1] - 1
        span = (field.upper - field.lower).max()
        return int(span) if field.family == "category" or span == 1 else 2

    def move(self, placed: Placed, entry: Any, kind: Any, xp: Any = jnp) -> tuple[Any, Any]:
        """The neighbour of this kind in the marked entry, and every entry's weight for that kind.

        Weights are symmetric between neighbours, which makes the pairwise score proper.
        """
        at, lower, upper = placed.at, placed.lower, placed.upper
        if self.field.family == "multinomial":

            def shifted(x: Any, by: Any) -> Any:
                return xp.roll(self._events(xp.broadcast_to(x, at.shape), 0), by, -1).reshape(
                    at.shape
                )

            weight = xp.where(at > 0, xp.maximum(at, shifted(at, -kind - 1) + 1), 0.0)
            taken = entry * (at > 0)
            return at - taken + shifted(taken, kind + 1), weight
        if self.field.family == "category" or self.move_kinds == 1:
            other, weight = lower + (at - lower + kind + 1) % (upper - lower + 1), xp.ones_like(at)
            weight *= other != at
        else:
            other = xp.clip(at + 2 * kind - 1, lower, upper)
            weight = xp.where(other == at, 0.0, xp.maximum(xp.abs(at), xp.abs(other)))
        return at + entry * (other - at), weight

    def _kinds(self) -> set[tuple[bool, bool]]:
        below, above = np.broadcast_arrays(*map(np.isfinite, (self.field.lower, self.field.upper)))
        return {(bool(code & 2), bool(code & 1)) for code in np.unique(2 * below + above)}

    def _contrasts(self) -> np.ndarray:
        return linalg.helmert(self.field.event_shape[-1]).T

    def _events(self, flat: Any, surplus: int) -> Any:
        return flat.reshape(*flat.shape[:-1], -1, self.field.event_shape[-1] + surplus)

    def _free(self) -> np.ndarray:
        field, values = self.field, self.field.values
        lead = values.shape[:-1]
        if field.family == "circle" or (
            field.family == "line" and self._kinds() == {(False, False)}
        ):
            return values
        if field.family == "line":
            gaps = (values - field.lower, field.upper - values)
            below, above = (np.log(np.where(np.isfinite(gap), gap, 1.0)) for gap in gaps)
            one_sided = np.where(np.isfinite(field.upper), above, values)
            return np.where(np.isfinite(field.lower), below - above, one_sided)
        if field.family == "simplex":
            return (self._events(np.log(values), 0) @ self._contrasts()).reshape(*lead, -1)
        try:
            inverse = biject_to(field.support).inv
        except NotImplementedError:
            raise ModelError(
                f"Site {field.name!r} has a support ({field.family}) with no unconstrained "
                "coordinates, so it cannot be scored. Model the data's angles or coordinates."
            ) from None
        return np.asarray(inverse(values.reshape(*lead, *field.event_shape))).reshape(*lead, -1)


def _first(_: Any, value: Any, __: Any) -> Any:
    return value
