"""Finding the site to blame when the density is not finite.

This costs a second compilation, which only a failing fit pays.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import IntervalCensoredDistribution

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model import replay
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.coordinates import constrainer
from numpyro_fisher.model.replay import Message
from numpyro_fisher.model.sites import is_data
from numpyro_fisher.model.target import BATCH_SIZE, Draws, Target

_Findings = dict[str, dict[str, np.ndarray]]


def no_start_error(target: Target, draws: Draws) -> ModelError:
    """Why none of these points has a finite density and score."""
    if (failures := target.program.callback_failures).count >= len(draws.position):
        return ModelError(
            f"A callback or solver in the model raised at all {len(draws.position)} initial values "
            f"of {quoted(target.owners.tolist())}, last with {failures.last_message} Correct the "
            "callback, or raise the solver's step limit."
        )
    findings, arguments = _inspect(target, draws.position), bad_arguments(target.model.bound)
    for name, found in findings.items():
        if name in target.model.survey.observed and found["not_finite"].all():
            return ModelError(
                f"Observed site {name!r} holds NaN or infinity in {found['not_finite'].min()} of "
                f"its entries{arguments}. {_get_nonfinite_data_advice(found)}"
            )
    # A site that fails everywhere is to blame before one that fails at wild starts alone.
    name = max(findings, key=lambda name: findings[name]["failed"].sum())
    found = findings[name]
    if not found["failed"].all() and (culprits := _nan_scores(target, draws)):
        has_states = bool(target.model.survey.discrete)
        return ModelError(
            f"The density is finite but its gradient in {culprits} is NaN or infinite at every "
            f"start{arguments}. A common cause is a jnp.where whose unused branch is "
            "NaN, or a square root or norm at zero: make the input of that branch safe too."
            + " So is a Markov chain's probability of 0: write 1e-300."
            * has_states
        )
    if arguments and found["bad_parameters"].all():
        return ModelError(
            f"The distribution of site {name!r} has NaN or infinite parameters at every start"
            f"{arguments}. Drop those rows, or give the missing predictor a "
            "distribution. Then impute it with obs_mask for a posterior, or use GradientEM, which "
            "reads NaN as missing, for a point estimate."
        )
    if found["outside"].all():
        if _moves(found["bounds"]):
            return _wall_error(name)
        return ModelError(
            f"Observed site {name!r} has {found['outside'].min()} values outside the support of "
            "its distribution. Correct or drop them (look for zeros, negative or fractional "
            "values, and categories counted from 1), or choose a distribution that allows them."
        )
    return ModelError(
        f"There is no finite start: the log density of site {name!r} is NaN or infinite at "
        f"{found['failed'].sum()} of {len(found['failed'])} points tried{arguments}. "
        "Check that its parameters are valid (a scale must be positive) and that its data has a "
        "positive density, and constrain the latents that feed it."
    )


def _get_nonfinite_data_advice(findings: dict[str, np.ndarray]) -> str:
    if not findings["has_nan"].any():
        return "Correct or drop those rows, or leave them out with numpyro.handlers.mask."
    if findings["has_partial_event"].any():  # masks apply to whole events
        return (
            "Some rows are only partly missing. Use GradientEM, which reads NaN as missing and "
            "keeps the rest of each row, or drop those rows."
        )
    return (
        "Use GradientEM, which reads NaN as missing, for a point estimate. For a posterior, drop "
        "those rows or leave them out with numpyro.handlers.mask."
    )


def refuse_walls(target: Target, beyond: np.ndarray) -> None:
    """Raise if these points have no density because the data leaves a moving support."""
    for name, found in _inspect(target, beyond).items():
        sound = found["bad_parameters"] + found["not_finite"] == 0
        if (sound & (found["outside"] > 0)).mean() > 0.5:
            raise _wall_error(name)


def _wall_error(name: str) -> ModelError:
    return ModelError(
        f"The support of observed site {name!r} depends on a latent, and the posterior presses "
        "against that edge: a wall that scores cannot see. Put the bound in the latent's prior "
        "instead, for example Uniform(0, y.min()) for a lower limit of the data."
    )


def _moves(bounds: np.ndarray) -> bool:
    return len(np.unique(bounds[np.isfinite(bounds)])) > 1


def _inspect(target: Target, positions: np.ndarray) -> _Findings:
    model = target.model
    order: list[str] = []

    def findings(position: jax.Array, shared: Any) -> dict[str, Any]:
        chart, data = shared
        sites = model.trace(constrainer(model.survey, position, chart), data)
        order.extend(n for n, s in sites.items() if s["type"] == "sample")
        return {name: _examine(sites[name]) for name in order}

    shared = (target.chart, target.data)
    program = Program(findings, np.zeros(model.survey.dim), shared)
    found = Batched(program, shared, BATCH_SIZE)(target.embed(positions[: 4 * BATCH_SIZE]))
    return {name: found[name] for name in order if not replay.is_jacobian(name)}


def _examine(site: Message) -> dict[str, Any]:
    fn = site["fn"]
    base = replay.innermost(fn)
    bounds = jax.tree.leaves(base.support) if is_data(site) else []
    is_invalid = ~jnp.isfinite(site["value"])
    if isinstance(base, IntervalCensoredDistribution):
        is_invalid &= ~replay.in_support(site)[..., None]
    is_nan, event_axes = jnp.isnan(site["value"]), tuple(range(-fn.event_dim, 0))
    is_nan = jnp.broadcast_to(is_nan, jnp.broadcast_shapes(is_nan.shape, fn.event_shape))
    return {
        "has_nan": is_nan.any(),
        "has_partial_event": (is_nan.any(event_axes) & ~is_nan.all(event_axes)).any(),
        "failed": ~jnp.isfinite(replay.log_terms(site).sum()),
        "not_finite": jnp.sum(is_invalid & replay.entry_mask(fn)),
        "outside": jnp.sum(~jnp.asarray(replay.in_support(site))) if is_data(site) else 0,
        "bad_parameters": sum(jnp.sum(~jnp.isfinite(x)) for x in jax.tree.leaves(base)),
        "bounds": sum(jnp.sum(jnp.where(jnp.isfinite(x), x, 0.0)) for x in bounds),
    }


def _nan_scores(target: Target, draws: Draws) -> str:
    return quoted(target.owners[~np.isfinite(draws.score).any(0)].tolist())


def bad_arguments(bound: BoundModel) -> str:
    notes = [
        f"argument {name!r} has {array[index]} at index {', '.join(map(str, index)) or 0}"
        for name, array in bound.arrays().items()
        for index in map(tuple, np.argwhere(~np.isfinite(array))[:1])
    ]
    return f" ({'; '.join(notes[:3])})" if notes else ""
