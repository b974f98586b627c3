"""The map from the flat, unconstrained vector to each latent's own value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

from numpyro_fisher.model import replay
from numpyro_fisher.model.centring import Centring, prior_of
from numpyro_fisher.model.replay import Message
from numpyro_fisher.model.sites import Survey


class Chart(NamedTuple):
    """Choices of coordinates, one for each entry of the flat vector.

    They are inputs of the compiled density, so changing them compiles nothing.
    """

    turn: Any  # rotation of an angle, which moves its seam away from the posterior's mass
    wraps: Any  # True to treat CircularReparam's real, periodic latent as an angle
    in_use: Any  # False for a masked entry that nothing reads
    centring: Centring | None = None  # None in a program that cannot recentre


def plain_chart(dim: int, *, may_recentre: bool = False) -> Chart:
    """NumPyro's own coordinates."""
    centring = Centring(np.False_, np.zeros(dim), np.zeros(dim)) if may_recentre else None
    return Chart(np.zeros(dim), np.zeros(dim, bool), np.ones(dim, bool), centring)


def constrainer(survey: Survey, position: jax.Array, chart: Chart) -> Callable[[Message, Any], Any]:
    """A chooser for ``Replay`` that constrains each latent and adds its log Jacobian."""

    def own(name: str) -> list[jax.Array]:
        """The site's part of the position and then, if it is recentred, of the centring."""
        block, flats = survey.blocks[name], [position]
        if block.is_recentred and chart.centring:
            flats += [jnp.broadcast_to(x, position.shape) for x in chart.centring[1:]]
        return [jnp.reshape(flat[block.span], block.shape) for flat in flats]

    def choose(site: Message, step: Any) -> Any:
        name, fn, block = site["name"], site["fn"], survey.blocks.get(site["name"])
        if block is None:
            return None

        def at_step(whole: jax.Array) -> jax.Array:
            return whole if step is None else whole[step]

        def part(flat: Any) -> jax.Array:
            return at_step(jnp.reshape(flat[block.span], block.shape))

        free, *factor = chooser.current.get(name) or map(at_step, own(name))
        is_real, log_sd = replay.is_unbounded(fn), None
        if factor and chart.centring and (prior := prior_of(fn)):
            free, log_sd = prior.place(free, Centring(chart.centring.is_on, *factor))
            log_sd = jnp.sum(log_sd, tuple(range(-fn.event_dim, 0)))
        if is_real and block.circle_start is None:
            if log_sd is not None:
                replay.add_jacobian(site["name"], log_sd)
            return free
        # The support is read on every run, because its bounds may depend on other latents.
        transform = biject_to(constraints.circular if is_real else fn.support)
        value = transform(free)
        batch_ndim = jnp.ndim(value) - fn.event_dim
        log_jacobian = transform.log_abs_det_jacobian(free, value)
        if is_real:
            log_jacobian = jnp.where(part(chart.wraps), log_jacobian, 0.0)
        log_jacobian = jnp.sum(log_jacobian, tuple(range(batch_ndim, jnp.ndim(log_jacobian))))
        if block.is_masked:
            in_use = jnp.any(part(chart.in_use), tuple(range(batch_ndim, free.ndim)))
            log_jacobian = jnp.where(in_use | replay.term_mask(fn), log_jacobian, 0.0)
        if site["type"] == "sample":
            log_jacobian = jnp.broadcast_to(log_jacobian, value.shape[:batch_ndim])
            replay.add_jacobian(site["name"], log_jacobian + (0 if log_sd is None else log_sd))
        if block.circle_start is None:
            return value
        turned = value + part(chart.turn) - block.circle_start
        angle = block.circle_start + jnp.remainder(turned, 2 * jnp.pi)
        return jnp.where(part(chart.wraps), angle, free) if is_real else angle

    scanned = [name for name in survey.blocks if survey.latent[name].in_scan]
    chooser = replay.SeriesChooser(choose, {name: own(name) for name in scanned})
    return chooser


def unconstrained(survey: Survey, sites: replay.Trace, chart: Chart) -> jax.Array:
    """The position at which ``constrainer``, with no centring, gives this run's values."""
    parts = []
    for name, block in survey.blocks.items():
        fn, value = sites[name]["fn"], sites[name]["value"]
        if block.circle_start is None:
            free = (transform := biject_to(fn.support)).inv(value)
            # An inverse may ignore an entry, as the simplex's does, and so miss that it is wrong.
            is_inside = block.is_entrywise or jnp.allclose(transform(free), value, 1e-3, 1e-4)
            parts.append(jnp.where(is_inside, free, jnp.nan))
            continue
        turn, wraps = (x[block.span].reshape(block.shape) for x in (chart.turn, chart.wraps))
        share = jnp.remainder(value - turn - block.circle_start, 2 * jnp.pi) / (2 * jnp.pi)
        parts.append(
            jnp.where(wraps | (not replay.is_unbounded(fn)), jax.scipy.special.logit(share), value)
        )
    return jnp.concatenate([jnp.ravel(part) for part in parts])


def prior_probes(survey: Survey, sites: replay.Trace, position: jax.Array) -> list[jax.Array]:
    """A run's position in NumPyro's own coordinates, and each prior's pull and variance there."""
    columns = []
    for name, block in survey.blocks.items():
        fn = sites[name]["fn"]
        found: tuple[Any, ...] = (position[block.span].reshape(block.shape), 0.0, 0.0)
        if block.is_recentred and (prior := prior_of(fn)):
            free = biject_to(fn.support).inv(sites[name]["value"]).reshape(block.shape)
            found = (free, prior.pull(free), prior.variance)
        columns.append([jnp.broadcast_to(x, block.shape).ravel() for x in found])
    return [jnp.concatenate(parts) for parts in zip(*columns, strict=True)]


def recentred(
    survey: Survey, sites: replay.Trace, plain: jax.Array, centring: Centring
) -> tuple[jax.Array, jax.Array]:
    """The position for a run at ``plain``, and the log Jacobian of the way back."""
    parts, log_jacobian = [], jnp.zeros(())
    for name, block in survey.blocks.items():
        free, *own = (x[block.span].reshape(block.shape) for x in (plain, *centring[1:3]))
        if block.is_recentred and (prior := prior_of(sites[name]["fn"])):
            free, log_sd = prior.locate(free, Centring(True, *own))
            log_jacobian += log_sd.sum()
        parts.append(free.ravel())
    return jnp.concatenate(parts), log_jacobian


def angle_from_centre(position: np.ndarray) -> np.ndarray:
    """How far the angles at these coordinates lie from the middle of their support."""
    return np.pi * np.tanh(position / 2)


def fixer(values: dict[str, Any]) -> Callable[[Message, Any], Any]:
    """A chooser for ``Replay`` that gives latents their constrained values."""

    def choose(site: Message, step: Any) -> Any:
        value = None if site["is_observed"] else values.get(site["name"])
        if value is None or step is None:
            return value
        return value[step]

    return choose
