"""A model's joint density of its data and its hidden values, as EM sees it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.devices import place, to_host
from numpyro_fisher.core.hyvarinen import gradient
from numpyro_fisher.model import replay
from numpyro_fisher.model.replay import Message
from numpyro_fisher.model.sites import Site, Survey


class Hidden(NamedTuple):
    """One site's part of the flat vector of hidden values."""

    name: str
    coordinates: np.ndarray
    groups: np.ndarray  # of each coordinate: its row, or its place along the site's longest axis
    levels: Any  # of each, if it is discrete and counted from 0; otherwise 0
    is_latent: bool  # and not a gap in the data

    @classmethod
    def of_latent(cls, site: Site, start: int, shape: tuple[int, ...], levels: int) -> Hidden:
        batch = shape[: len(site.batch_shape)] or shape
        axis = 0 if site.in_scan or not batch else int(np.argmax(batch))
        groups = np.indices(shape)[axis].ravel() if shape else np.zeros(1, int)
        return cls(site.name, start + np.arange(math.prod(shape)), groups, levels, True)


@dataclass(frozen=True)
class Joint:
    """Both functions take the parameters, the hidden values and ``shared``."""

    density: Callable[[Any, Any, Any], jax.Array]  # a vector of terms
    # W of the first terms, which are the rows of data; then the density and the parameters' values
    parts: Callable[[Any, Any, Any], tuple[jax.Array | None, jax.Array, jax.Array]]
    shared: Any
    parameters: Survey
    hidden: list[Hidden]
    example: tuple[np.ndarray, np.ndarray]  # parameters and hidden values that are nothing special
    num_rows: int
    is_normalised: bool
    has_true_priors: bool = True  # no unknown constant depends on a latent
    # W of each row under a mixture of hidden values, given each one's share of each term
    mixed_w: Any = None


def _with_gradient(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda hidden: gradient(function)(hidden)[::-1]


class Density:
    """A joint's terms, and the gradient of their sum, at two vectors of hidden values at once."""

    def __init__(self, joint: Joint) -> None:
        position, hidden = joint.example
        shared = (joint.shared, position)
        self.program = Program(lambda h, s: joint.density(s[1], h, s[0]), hidden, shared)
        self._compiled = Batched(self.program, shared, 2, _with_gradient)
        self.fills_gaps = False

    def share(self, shared: Any, position: np.ndarray) -> None:
        self._compiled.inputs = self.prepared(self.program.inputs((shared, position)))

    def prepared(self, inputs: list[Any]) -> list[Any]:
        """Without any NaN that only masked terms read, which would still poison gradients."""
        if not self.fills_gaps:
            return inputs
        return place(
            [np.nan_to_num(x, nan=1.0, posinf=np.inf, neginf=-np.inf) for x in map(to_host, inputs)]
        )

    def move_to(self, position: np.ndarray) -> None:
        self._compiled.inputs[-1] = jax.device_put(position)

    def __call__(self, pair: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        terms, gradient = self._compiled.run(pair)
        return np.asarray(terms), np.asarray(gradient)


def separate_terms(site: Message, free: Any = None) -> jax.Array:
    """A site's log density in as many terms as it has, and of ``free`` if that is given."""
    fn, value = site["fn"], site["value"]
    base = replay.innermost(fn)
    terms = base.log_prob(value)
    terms = jnp.broadcast_to(
        terms, jnp.broadcast_shapes(terms.shape, fn.shape()[: len(fn.shape()) - base.event_dim])
    )
    if site["scale"] is not None:
        scale = jnp.asarray(site["scale"])
        terms = terms * scale.reshape(scale.shape + (1,) * (fn.event_dim - base.event_dim))
    if free is not None and not replay.is_unbounded(base):
        log_jacobian = biject_to(base.support).log_abs_det_jacobian(free, value)
        terms += log_jacobian.reshape(*terms.shape, -1).sum(-1)
    mask = replay.entry_mask(fn)
    if mask is not True:
        terms = jnp.where(jnp.any(mask, tuple(range(-base.event_dim, 0))), terms, 0.0)
    return terms.ravel()
