"""Each observation's value and log likelihood, given constrained draws."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.model import enumeration, replay
from numpyro_fisher.model.coordinates import fixer
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.gaps import decoded

Values = dict[str, np.ndarray]

MOST_VALUES = 10**9  # in any one result
_NUMBERS_PER_BATCH = 2**20
_DRAWS_COMPARED = 8


class Observation(NamedTuple):
    value: np.ndarray | None  # None if it changes from draw to draw, and so is not data
    counted: np.ndarray  # batch-shaped; False where masked


def batch_size(model: Model) -> int:
    """How many draws to process at once, so that memory stays bounded."""
    sites = model.survey.observed | model.survey.returned
    return int(np.clip(_NUMBERS_PER_BATCH // max(1, sum(s.size for s in sites.values())), 1, 250))


def refuse_too_many_draws(values: int) -> None:
    if values > MOST_VALUES:
        raise ModelError(f"That is over {8e-9 * MOST_VALUES:.0f} GB of draws. Ask for fewer.")


def refuse_oversized(program: Program, count: int, what: str, remedy: str) -> None:
    """Refuse at once outputs that would run out of memory after a long wait."""
    sizes = {n: sum(x.size for x in jax.tree.leaves(site)) for n, site in program.output.items()}
    if (total := count * sum(sizes.values())) > MOST_VALUES:
        raise ModelError(
            f"The {what} of {count:,} draws would take {8e-9 * total:.0f} GB, mostly for site "
            f"{max(sizes, key=sizes.__getitem__)!r}, and the limit is {8e-9 * MOST_VALUES:.0f} GB. "
            f"{remedy}, or fit with num_samples at most {count * MOST_VALUES // total:,}."
        )


def observations(model: Model, draws: Values) -> dict[str, Observation]:
    """What each observed site holds, and which of its terms count."""

    def read(latents: Values, data: Any) -> dict[str, Any]:
        sites = model.trace(fixer(latents), data)
        return {
            name: (
                jnp.broadcast_to(sites[name]["value"], site.shape),
                jnp.broadcast_to(replay.term_mask(sites[name]["fn"]), site.batch_shape),
            )
            for name, site in model.survey.observed.items()
        }

    count = len(next(iter(draws.values())))
    rows = np.linspace(0, count - 1, _DRAWS_COMPARED).astype(int)
    found = _map(read, model, {name: value[rows] for name, value in draws.items()}, _DRAWS_COMPARED)
    return {
        name: Observation(
            decoded(values[0].copy()) if _is_constant(values) else None, counted.any(0)
        )
        for name, (values, counted) in ((name, found[name]) for name in model.survey.observed)
    }


def log_likelihood(model: Model, draws: Values) -> Values:
    """Each term's log density for each draw: scaled, and zero where masked."""

    def pointwise(latents: Values, data: Any) -> dict[str, jax.Array]:
        survey, choose = model.survey, fixer(latents)
        if survey.discrete:
            return enumeration.pointwise_log_likelihood(
                lambda: model.bound.run(data), survey, choose
            )
        sites = model.trace(choose, data)
        return {
            name: jnp.broadcast_to(replay.log_terms(sites[name]), site.batch_shape)
            for name, site in survey.observed.items()
        }

    return _map(pointwise, model, draws, batch_size(model)) if model.survey.observed else {}


def _map(function: Any, model: Model, draws: Values, size: int) -> Any:
    latents = {
        name: np.asarray(draws[name], site.dtype) for name, site in model.survey.latent.items()
    }
    program = Program(function, {n: value[0] for n, value in latents.items()}, model.bound.data)
    count = len(next(iter(latents.values())))
    refuse_oversized(program, count, "log likelihood", "Pass log_likelihood=False")
    return Batched(program, model.bound.data, size)(latents)


def _is_constant(values: np.ndarray) -> bool:
    return all(np.array_equal(values[0], other, equal_nan=True) for other in values[1:])
