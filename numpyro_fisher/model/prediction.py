"""New data from a fitted model."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import Distribution, ImproperUniform
from numpyro.primitives import Messenger

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.options import key_of, seeds
from numpyro_fisher.model import enumeration, replay, settling, states, unnormalized_chains
from numpyro_fisher.model.arguments import BoundModel, first_that_works
from numpyro_fisher.model.broadcasting import (
    validate_columns,
    validate_dimensions,
    validate_single_rows,
)
from numpyro_fisher.model.continuation import continue_latent, validate_proper
from numpyro_fisher.model.coordinates import fixer
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.indices import validate_indices
from numpyro_fisher.model.new_rows import PredictionPlan, plan_prediction
from numpyro_fisher.model.observations import Values, batch_size, refuse_oversized
from numpyro_fisher.model.replay import Message
from numpyro_fisher.model.sites import is_data
from numpyro_fisher.model.unnormalized import Unnormalized
from numpyro_fisher.model.unnormalized_chains import SCATTERED, Chains

_CHAINED_AT_ONCE = 64  # draws; the check of the chains runs about so many

_Simulator = Callable[[Any, Any], dict[str, jax.Array]]


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    same_units: bool = False  # whether new rows keep the latents of the fitted rows


def predict(
    model: Model, draws: Values, rng: np.random.Generator, arguments: Arguments | None
) -> Values:
    """Redraw every observed site for each draw, on new arguments or, if None, the fitted ones."""
    same_units = bool(arguments and arguments.same_units)
    arguments = arguments if arguments and (arguments.args or arguments.kwargs) else None
    latents = {n: np.asarray(draws[n], site.dtype) for n, site in model.survey.latent.items()}
    count = len(next(iter(latents.values())))
    event_sizes: dict[str, int] = {}  # of the Unnormalized sites that tracing meets

    def stage(bound: BoundModel) -> tuple[Batched, Any]:
        bound = replace(bound, params=model.bound.params)
        plan = PredictionPlan(bound)
        if arguments:
            validate_columns(bound, model.bound)
            validate_single_rows(bound, model.survey.observed)
            plan = plan_prediction(model, bound, latents, same_units=same_units)
        shared = (plan.bound.data, model.bound.data, Chains(np.array(0), np.array(0)))
        point = {name: x[0] for name, x in latents.items()}, np.zeros(2, np.uint32)
        simulate = _simulator(model, plan, event_sizes, same_units=same_units)
        if plan.prepended:
            simulate = _drop_fitted_rows(simulate, model, plan, point, shared)
        program = Program(simulate, point, shared)
        if arguments:
            _validate_not_empty(model, program.output)
            validate_dimensions(plan.bound)
            validate_indices(plan.bound, model.bound)
        refuse_oversized(program, count, "predictions", "Predict for fewer rows at a time")
        size = min(batch_size(model), _CHAINED_AT_ONCE) if event_sizes else batch_size(model)
        return Batched(program, shared, size), shared[:2]

    compiled, data = (
        first_that_works(
            stage, model.bound.model, *model.bound.labelled_alike(*arguments[:2]), allow_empty=True
        )
        if arguments
        else stage(model.bound)
    )
    if not event_sizes:
        return compiled((latents, seeds(rng, count)))

    def simulate(rows: np.ndarray, side: int, steps: int) -> Values:
        compiled.share((*data, Chains(np.array(side), np.array(steps))))
        return compiled(({name: x[rows] for name, x in latents.items()}, seeds(rng, len(rows))))

    events = {
        name: (math.prod(compiled.output[name].shape) // size, size)
        for name, size in event_sizes.items()
    }
    values = simulate(np.arange(count), SCATTERED, settling.settled_steps(simulate, count, events))
    settling.refuse_infinite_mass(values, events)
    return values


def _validate_not_empty(model: Model, outputs: dict[str, Any]) -> None:
    sizes = {n: x.size for n, x in outputs.items() if n not in model.survey.deterministic}
    if sizes and not any(sizes.values()):
        raise ModelError(
            f"The arguments are empty: site {quoted(sizes)} has no rows, so there is nothing to "
            "predict. Check the filter or query that produced them."
        )


def _drop_fitted_rows(
    simulate: _Simulator, model: Model, plan: PredictionPlan, point: Any, shared: Any
) -> _Simulator:
    """Remove the prepended rows from each axis that is longer than for the fitted rows alone."""
    assert plan.prepended
    fitted, row_count = plan.prepended
    simulate_fitted = _simulator(model, PredictionPlan(fitted), {})
    outputs = Program(simulate_fitted, point, (fitted.data, *shared[1:])).output

    def drop_rows(name: str, value: jax.Array) -> jax.Array:
        pairs = zip(value.shape, outputs.get(name, value).shape, strict=True)
        return value[tuple(slice(0 if new == old else row_count, None) for new, old in pairs)]

    return lambda *inputs: {name: drop_rows(name, x) for name, x in simulate(*inputs).items()}


def _simulator(
    model: Model, plan: PredictionPlan, event_sizes: dict[str, int], *, same_units: bool = False
) -> _Simulator:
    survey, bound = model.survey, plan.bound
    # A discrete latent for each observation is redrawn with it. One that observations share,
    # such as a change point, is a parameter, and is drawn from its posterior. So are all of
    # them for the same units.
    sizes = {
        site.batch_shape for site in survey.observed.values() if site.size > 1 and not same_units
    }
    shared = [n for n, s in survey.discrete.items() if not s.in_scan and s.shape not in sizes]

    def simulate(point: Any, data: Any) -> dict[str, jax.Array]:
        (latents, seed), (new_data, fitted_data, chains) = point, data
        key, discrete_key, state_key = jax.random.split(key_of(seed), 3)
        if shared:
            latents = latents | enumeration.sample_discrete(
                lambda: model.bound.run(fitted_data), survey, fixer(latents), discrete_key, shared
            )

        def run() -> None:
            with handlers.seed(rng_seed=key):
                bound.run(new_data)

        fitted_sites = model.trace(fixer(latents), fitted_data) if survey.unnormalized else {}

        for name, axis in plan.repeated.items():
            latents = latents | {name: jnp.concatenate([latents[name]] * 2, axis)}

        def by_chains(site: Message, shape: tuple[int, ...]) -> jax.Array:
            name = site["name"]
            event_sizes[name] = math.prod(replay.innermost(site["fn"]).event_shape)
            seen = fitted_sites[name]["value"] if name in survey.observed else None
            return unnormalized_chains.simulate(site, shape, seen, numpyro.prng_key(), chains)

        def keep_data(site: Message, step: Any) -> Any:
            if site["name"] in plan.redrawn - inferred.keys() and not site["is_observed"]:
                validate_proper(site)
                value = None
            else:
                value = _fitted_value(site, step, latents | inferred, plan)
            if value is None and site["value"] is None and _is_unnormalized(site):
                return by_chains(site, site["kwargs"]["sample_shape"] + site["fn"].shape())
            return value

        def redraw_data(site: Message, step: Any) -> Any:
            if not is_data(site) or replay.CONTINUED in site["infer"]:
                return keep_data(site, step)
            redrawn.add(site["name"])
            if _is_unnormalized(site):
                return by_chains(site, _as_large_as_its_data(site).shape())
            return draw_site(site)

        redrawn: set[str] = set()
        inferred: dict[str, Any] = {}
        with _HistoryShapes() as history:
            sites = replay.trace(run, redraw_data)
        _validate_conditioning(model, plan, history.shapes)
        replicated = _simulated(sites, latents)
        hidden = [name for name in survey.discrete if name in replicated and name not in redrawn]
        # What is left open, such as a forecast, follows from the data and not from a replicate.
        is_open = bool(survey.observed.keys() - redrawn)
        fitted = {name: site.shape for name, site in survey.deterministic.items() if not is_open}
        new = [n for n, x in replicated.items() if n not in redrawn and fitted.get(n) != x.shape]
        is_continued = any(replay.CONTINUED in site.get("infer", ()) for site in sites.values())
        if not (new and (redrawn or (is_continued and hidden))):
            return replicated
        if any(sites[n]["type"] == "sample" and n not in hidden for n in new):
            _validate_conditioning(model, plan, {n: replicated[n].shape for n in redrawn})
        inferred |= {n: sites[n]["value"] for n in plan.redrawn | plan.extended if n in sites}
        if hidden:
            if all(n in hidden or sites[n]["type"] != "sample" for n in new):
                return replicated
            inferred |= states.given_data(run, survey, sites, hidden, latents, state_key)
        given_data = _simulated(replay.trace(run, keep_data), latents)
        return replicated | {name: given_data[name] for name in new}

    return simulate


class _HistoryShapes(Messenger):
    """Records the shape of the data on which a forecast conditions the first steps of a scan."""

    def __enter__(self) -> _HistoryShapes:
        super().__enter__()
        self.shapes: dict[str, tuple[int, ...]] = {}
        return self

    def process_message(self, msg: Message) -> None:
        for kind, data in msg["kwargs"]["substitute_stack"] if replay.is_scan(msg) else ():
            if kind == "condition" and isinstance(data, dict):
                shapes = {name: jnp.shape(value) for name, value in data.items()}
                self.shapes |= {
                    n: x for n, x in shapes.items() if x[:1] < (replay.scan_length(msg),)
                }


def _validate_conditioning(
    model: Model, plan: PredictionPlan, data_shapes: dict[str, tuple[int, ...]]
) -> None:
    """A site without data is drawn given the data, which entries drawn from a prior ignore."""
    for name, shape in data_shapes.items():
        latents = plan.parents.get(name, set())
        if latents and (latents & plan.redrawn or shape > model.survey.observed[name].shape):
            raise ModelError(
                f"Site {name!r} has data for new rows, and latent site {quoted(sorted(latents))} "
                "has an entry for each row, which predict cannot condition on that data. Fit the "
                "model to the old and new rows together, and mask the values to be predicted."
            )


def _simulated(sites: replay.Trace, latents: Values) -> dict[str, jax.Array]:
    for name, draw in latents.items():
        if name in sites and jnp.shape(sites[name]["value"]) > draw.shape:
            validate_proper(sites[name])
    return {
        name: jnp.asarray(site["value"])
        for name, site in sites.items()
        if name not in latents and _is_simulated(site)
    }


def _fitted_value(site: Message, step: Any, latents: Values, plan: PredictionPlan) -> Any:
    """A latent's draw, continued from its prior where a scan runs past the fitted steps."""
    if site["is_observed"] or site["name"] not in latents:
        return None
    draw, sample_shape = latents[site["name"]], site["kwargs"]["sample_shape"]
    value = draw if step is None else draw[step]
    shape = sample_shape + site["fn"].shape()
    if shape != value.shape:
        if site["name"].endswith(replay.UNOBSERVED):  # the gaps of other rows, under obs_mask
            return None
        if site["name"] in plan.extended:
            return continue_latent(site, value, shape)
        raise ModelError(
            f"Latent site {site['name']!r} was fitted with shape {value.shape}, but these "
            f"arguments give it shape {shape}. Keep its size as fitted, and give new groups a "
            "site of their own, which predict draws from its prior."
        )
    if step is None or isinstance(replay.innermost(site["fn"]), ImproperUniform):
        return value
    return jnp.where(step < len(draw), value, site["fn"].sample(numpyro.prng_key(), sample_shape))


def _is_simulated(site: Message) -> bool:
    if site["type"] == "sample":
        return is_data(site) or not site["is_observed"]
    return site["type"] == "deterministic" and isinstance(site["value"], jax.Array | np.ndarray)


def _is_unnormalized(site: Message) -> bool:
    return isinstance(replay.innermost(site["fn"]), Unnormalized)


def _as_large_as_its_data(site: Message) -> Distribution:
    fn = site["fn"]
    data_batch = jnp.shape(site["value"])[: jnp.ndim(site["value"]) - fn.event_dim]
    pairs = zip(reversed(data_batch), reversed(fn.batch_shape), strict=False)
    if all(new in (1, old) for old, new in pairs):  # else the data is older than the predictors
        fn = fn.expand(jnp.broadcast_shapes(data_batch, fn.batch_shape))
    return fn


def draw_site(site: Message) -> jax.Array:
    """A fresh value, as large as any data that the site holds."""
    try:
        if site["is_observed"]:
            return _as_large_as_its_data(site).sample(numpyro.prng_key())
        return site["fn"].sample(numpyro.prng_key(), site["kwargs"]["sample_shape"])
    except NotImplementedError:
        raise ModelError(
            f"Site {site['name']!r} cannot be simulated or predicted: "
            f"{type(replay.innermost(site['fn'])).__name__} cannot be sampled. Use a distribution "
            "that has a sample method."
        ) from None
