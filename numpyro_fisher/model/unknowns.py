"""Which of a model's unknowns are parameters, where they start, and which are latent variables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from numpyro_fisher.core import jaxprs
from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model import replay
from numpyro_fisher.model.coordinates import constrainer, plain_chart
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.fields import row_axis
from numpyro_fisher.model.replay import Message, Trace
from numpyro_fisher.model.sites import Site, Survey, is_data
from numpyro_fisher.model.unnormalized import holds_unnormalized

_DATA, _BENT = ("data",), ("bent",)


def split(model: Model, chosen: Sequence[str] | None) -> tuple[Model, dict[str, str]]:
    """The model with only the unknowns that the data depends on, and its latent variables.

    Each of those comes with the reason that it is one. The other unknowns are its parameters.
    """
    survey = model.survey
    sampled = [name for name in survey.latent if name not in survey.params]
    reasons, program = dict.fromkeys(survey.discrete, "is discrete"), None
    if sampled or reasons:
        program, unbounded = _dependence(model)
    if chosen is not None:
        sites = {name: survey.params.get(name, (name,))[0] for name in survey.latent}
        if unknown := [name for name in chosen if name not in (*sites, *sites.values())]:
            raise ModelError(
                f"parameters= names {quoted(unknown)}, but the model's continuous unknowns are "
                f"{quoted(sites.values(), limit=20)}."
            )
        parameters = [name for name, site in sites.items() if name in chosen or site in chosen]
        reasons |= {name: "is not in parameters=" for name in sampled if name not in parameters}
    elif survey.params or program is None:
        parameters = list(survey.params)
        reasons |= dict.fromkeys(sampled, "is sampled in a model that has numpyro.param sites")
    else:
        reasons |= _hierarchical(model, program, unbounded)
        reasons |= {n: "has a value for each row" for n in sampled if is_per_row(survey, n)}
        parameters = [name for name in sampled if name not in reasons]
    if program is not None and reasons:
        reads = program.points_read()
        needed = set(reads["data"]).union(*(reads[f"support {name}"] for name in parameters))
        for name in reversed([*survey.latent, *survey.discrete] * 2):
            needed |= set(reads[f"prior {name}"]) if name in needed & reasons.keys() else set()
        idle = reasons.keys() - needed
        reasons = {name: reason for name, reason in reasons.items() if name in needed}
        derived = {
            n: s for n, s in survey.deterministic.items() if not idle & {*reads[f"value {n}"]}
        }
        discrete = {name: site for name, site in survey.discrete.items() if name in needed}
        survey = replace(survey, deterministic=derived, discrete=discrete)
    return Model(model.bound, survey.keeping([*parameters, *reasons])), reasons


def starting_points(model: Model, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Where a search begins, and a few points near it that are nothing special."""
    start = _initial_position(model)
    return start, start + rng.uniform(0.01, 0.1, (3, len(start))) / np.arange(1, 4)[:, None] ** 4


def _initial_position(model: Model) -> np.ndarray:
    """Each param's initial value, and the centre of each prior."""
    survey = model.survey
    position = survey.per_coordinate("prior_location")
    if not survey.params:
        return position

    def read(position: jax.Array, data: Any) -> jax.Array:
        constrain = constrainer(survey, position, plain_chart(survey.dim))

        def choose(site: Message, step: Any) -> Any:
            return None if site["type"] == "param" else constrain(site, step)

        sites = model.trace(choose, data)
        for name in survey.params:
            free = biject_to(sites[name]["fn"].support).inv(sites[name]["value"])
            position = position.at[survey.blocks[name].span].set(jnp.ravel(free))
        return position

    data = model.bound.data
    position = Batched(Program(read, position, data), data, 1)(position[None])[0]
    if outside := survey.owners()[~np.isfinite(position)].tolist():
        raise ModelError(
            f"The initial value of {quoted(outside)} must lie strictly inside its constraint."
        )
    return position


def is_per_row(survey: Survey, name: str) -> bool:
    latent = (survey.latent | survey.discrete)[name]
    return latent.in_scan or any(_spans_rows(latent, site) for site in survey.observed.values())


def couples_rows(survey: Survey, latents: Sequence[str]) -> bool:
    """Whether some latent has a value for each row, and no plate says that they are independent."""
    sites = survey.latent | survey.discrete
    return any(
        is_per_row(survey, name) and (sites[name].in_scan or not any(sites[name].plates))
        for name in latents
    )


def _spans_rows(latent: Site, observed: Site) -> bool:
    axis = row_axis(observed)
    if axis is None:
        return False
    if observed.plates[axis] is not None and any(latent.plates):
        return observed.plates[axis] in latent.plates
    return observed.shape[axis] > 1 and observed.shape[axis] in latent.shape


def _dependence(model: Model) -> tuple[Program, set[str]]:
    """What each part of the model reads, and which latents are real vectors."""
    survey, unbounded = model.survey, set()

    def read(sites: Trace) -> dict[str, Any]:
        found = {f"value {name}": sites[name]["value"] for name in survey.deterministic}
        for name, site in (survey.latent | survey.discrete).items():
            base = replay.innermost(sites[name]["fn"])
            found[f"prior {name}"] = jax.tree.leaves(base)
            found[f"support {name}"] = jax.tree.leaves(base.support)
            if replay.is_unbounded(base) and site.size > 1:
                unbounded.add(name)
        data = [site for site in sites.values() if site["type"] == "sample" and site["is_observed"]]
        return found | {"data": [_inputs(site) for site in data if is_data(site)]}

    return model.latent_program(read), unbounded


def _inputs(site: Message) -> Any:
    """What a site's density depends on. Only a closure needs the density itself to show it."""
    if holds_unnormalized(site["fn"]) or not replay.innermost(site["fn"]).__module__.startswith(
        "numpyro."
    ):
        return site["fn"].log_prob(site["value"])
    return jax.tree.leaves(site["fn"]), site["value"]


def _hierarchical(model: Model, program: Program, unbounded: set[str]) -> dict[str, str]:
    reads, reasons, survey = program.points_read(), {}, model.survey
    sites = survey.latent | survey.discrete

    def is_factor(name: str, loadings: str) -> bool:
        """Whether, of two unknowns that scale each other, this one is the latent variable."""
        is_larger = name in unbounded and sites[name].size > sites[loadings].size
        return is_larger or is_per_row(survey, name)

    for name in model.survey.latent:
        if parents := set(reads[f"prior {name}"]) - set(reads[f"support {name}"]) - {name}:
            reasons[name] = f"has a prior that depends on {quoted(sorted(parents))}"

    def visit(primitive: str, operands: list[frozenset[Any]], _: Any) -> Any:
        if primitive in ("mul", "dot_general"):
            for offset, scale in (operands, operands[::-1]):
                others = sorted(scale - offset - {_BENT}, key=str)
                if len(offset) == 1 and offset <= unbounded and others and _DATA not in scale:
                    (name,) = offset
                    if not any(is_factor(other, name) for other in others):
                        reasons.setdefault(name, f"enters scaled by {quoted(others)}")
        is_mixed = primitive not in jaxprs.REARRANGEMENTS and any(x - {_DATA} for x in operands)
        return {_BENT} if is_mixed else None

    def labels(arrays: Any) -> list[frozenset[Any]]:
        is_data = [jnp.size(x) > 1 and jnp.result_type(x).kind == "f" for x in arrays]
        return [frozenset({_DATA} if flag else ()) for flag in is_data]

    unknowns = [frozenset({name}) for name in sorted(program.point)]
    inputs = [*labels(program.constants), *unknowns, *labels(model.bound.data)]
    jaxprs.propagate(program.jaxpr, inputs, visit)
    return reasons
