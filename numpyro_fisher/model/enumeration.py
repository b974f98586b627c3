"""Summing out finite discrete latents, and drawing them again, through NumPyro's funsor bridge.

funsor is slow to import and most models never need it, so each function imports what uses it.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from numpyro_fisher.core.errors import EnumerationError, ModelError, quoted
from numpyro_fisher.model import replay
from numpyro_fisher.model.attribution import is_raised_by_library, is_raised_by_model
from numpyro_fisher.model.discrete_tables import AxisKeeper, Table, site_of, steps_of, tables_of
from numpyro_fisher.model.replay import Message, Replay
from numpyro_fisher.model.sites import Site, Survey

Run = Callable[[], None]
Chooser = Callable[[Message, Any], Any]

_LOWEST_LOG_RATIO = -200.0


def _enumerated(run: Run, survey: Survey, choose: Chooser) -> Run:
    from numpyro.contrib.funsor import enum

    def choose_or_shift(site: Message, step: Any) -> Any:
        if site["name"] in survey.discrete and site["value"] is not None:
            # NumPyro counts from 0 whatever the support, which drops its top values.
            return site["value"] + replay.lowest_value(site["fn"])
        return choose(site, step)

    def mark(site: Message) -> dict[str, str]:
        return {"enumerate": "parallel"} if site["name"] in survey.discrete else {}

    def model() -> None:
        marked = AxisKeeper(handlers.infer_config(run, mark), survey.discrete)
        with Replay(choose_or_shift):
            enum(marked, -survey.plate_depth - 1)()

    return model


def refusal(survey: Survey, cause: object) -> ModelError:
    in_scan = (
        " A scan may carry on only the states of its last `history` steps, as they were drawn, and "
        "its data must come as inputs and obs, not by a condition around it."
    ) * any(site.in_scan for site in survey.discrete.values())
    return ModelError(
        f"The discrete latent {quoted(survey.discrete)} cannot be summed out: {cause}\nEach must "
        "only feed sites in its own plates, and the model must broadcast over new leading axes "
        f"(see numpyro.ops.indexing.Vindex).{in_scan} Or sum it out in the model."
    )


@contextmanager
def _refusing(survey: Survey) -> Iterator[None]:
    try:
        yield
    except EnumerationError as error:
        raise refusal(survey, error) from error
    except (ValueError, AssertionError, TypeError, RuntimeError) as error:
        # Other type errors may come from the form of the arguments, and the next form is tried.
        is_of_arguments = isinstance(error, TypeError) and "cannot reshape" not in str(error)
        is_internal = not (is_raised_by_model(error) or is_raised_by_library(error))
        if is_of_arguments or is_internal or isinstance(error, ModelError):
            raise
        raise refusal(survey, error) from error


def _tables(run: Run, survey: Survey, choose: Chooser) -> dict[str, Table]:
    with _refusing(survey):
        return tables_of(_enumerated(run, survey, choose))


def _summed(terms: Mapping[str, Any], tables: dict[str, Table], survey: Survey) -> jax.Array:
    """With ``terms`` in place of those tables' own."""
    from numpyro_fisher.model import elimination

    changed = {name: tables[name]._replace(terms=x) for name, x in terms.items()}
    with _refusing(survey):
        return elimination.log_marginal(tables | changed, survey.discrete)


def log_marginal(run: Run, survey: Survey, choose: Chooser) -> jax.Array:
    """The log joint density with the discrete latents summed out."""
    return _summed({}, _tables(run, survey, choose), survey)


def error_of_sum(run: Run, survey: Survey, choose: Chooser) -> jax.Array:
    """Zero if the sum, with all but one assignment ruled out, is a plain run's at that one.

    Enumeration mislabels some scans in silence. Terms are squashed, so that any value will serve.
    """
    rng, tables = np.random.default_rng(0), _tables(run, survey, choose)
    states = {n: rng.integers(survey.levels[n], size=x.shape) for n, x in survey.discrete.items()}
    weight = 1 / max(site.size for site in (survey.observed | survey.discrete).values())

    def assign(site: Message, step: Any) -> Any:
        if site["name"] not in states:
            return choose(site, step)
        state = jnp.asarray(states[site["name"]])
        return (state if step is None else state[step]) + replay.lowest_value(site["fn"])

    def squashed(terms: jax.Array) -> jax.Array:
        return weight * jnp.arcsinh(jnp.nan_to_num(terms).clip(-1e3, 1e3))

    terms = {name: squashed(table.terms) for name, table in tables.items()}
    for site, state in states.items():
        steps = steps_of(site, tables)
        path = state if survey.discrete[site].in_scan else state[None]
        for name, part in zip(steps, np.split(path, range(1, len(steps))), strict=True):
            table = tables[name]
            axis = next((axis for axis, n in table.axes.items() if n == name), -1)
            values = np.arange(survey.levels[site]).reshape(-1, *(1,) * (-axis - 1))
            part = np.expand_dims(part, tuple(range(1, 1 + table.terms.ndim - part.ndim)))
            terms[name] += _LOWEST_LOG_RATIO * (values != (part if len(part) > 1 else part[0]))
    plain = [x for x in replay.trace(run, assign).values() if x["type"] == "sample"]
    return _summed(terms, tables, survey) - sum(squashed(replay.log_terms(x)).sum() for x in plain)


def sample_discrete(
    run: Run, survey: Survey, choose: Chooser, key: jax.Array, names: Collection[str]
) -> dict[str, jax.Array]:
    """Draw these discrete latents given the data and the continuous latents."""
    from numpyro.contrib.funsor import infer_discrete

    if any(site.in_scan for site in survey.discrete.values()):  # where ``infer_discrete`` fails
        return _sample_in_turn(run, survey, choose, key, names)
    model = _enumerated(run, survey, choose)
    sites = handlers.trace(infer_discrete(model, -survey.plate_depth - 1, rng_key=key)).get_trace()
    return {
        name: sites[name]["value"].reshape(survey.discrete[name].shape)
        + replay.lowest_value(sites[name]["fn"])
        for name in names
    }


def _sample_in_turn(
    run: Run, survey: Survey, choose: Chooser, key: jax.Array, names: Collection[str]
) -> dict[str, jax.Array]:
    """From the outermost plate inward, which leaves each site's plate entries independent."""
    drawn: dict[str, jax.Array] = {}

    def given_drawn(site: Message, step: Any) -> Any:
        return drawn[site["name"]] if site["name"] in drawn else choose(site, step)

    def advance(state: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
        state = jax.random.categorical(step[1], jnp.log(step[0][jnp.arange(len(state)), state]))
        return state, state

    wanted = sorted((survey.discrete[n] for n in names), key=lambda x: (x.in_scan, x.size))
    for site, own_key in zip(wanted, jax.random.split(key, len(wanted)), strict=True):
        left = {name: x for name, x in survey.discrete.items() if name not in drawn}
        tables = _tables(run, replace(survey, discrete=left), given_drawn)
        pairs = _pair_posteriors(tables, replace(survey, discrete=left), site)
        start, keys = jnp.zeros(pairs.shape[1], int), jax.random.split(own_key, len(pairs))
        first = tables[steps_of(site.name, tables)[0]]
        path = jax.lax.scan(advance, start, (pairs, keys))[1]
        drawn[site.name] = first.lowest + path.reshape(site.shape)
    return drawn


def _pair_posteriors(tables: dict[str, Table], survey: Survey, site: Site) -> jax.Array:
    """Shaped (steps, plate entries, earlier state, state).

    They are the gradient of the log marginal with respect to the site's table of log priors.
    """
    steps = steps_of(site.name, tables)
    if site.in_scan and (len(survey.discrete) > 1 or len(steps) > 2):
        raise ModelError(
            f"The summed-out {quoted(survey.discrete)} cannot be drawn given the data. In a scan "
            "that takes one discrete site, which looks one step back. Merge them into one state, "
            "or predict without passing the data."
        )
    posterior = jax.grad(_summed)({n: tables[n].terms for n in steps}, tables, survey)
    levels, entries, pairs = survey.levels[site.name], math.prod(site.shape[site.in_scan :]), []
    for step in steps:
        axes = {name: axis for axis, name in tables[step].axes.items()}
        own = [axes[name] for name in steps if name in axes]
        others = tuple(axes[n] for n in axes if site_of(n) in survey.discrete and n not in steps)
        table = jnp.moveaxis(posterior[step].sum(others, keepdims=True), own, range(-len(own), 0))
        table = table.reshape(-1, entries, levels ** (len(own) > 1), levels)
        pairs.append(jnp.broadcast_to(table, (len(table), entries, levels, levels)))
    return jnp.concatenate(pairs)


def pointwise_log_likelihood(run: Run, survey: Survey, choose: Chooser) -> dict[str, jax.Array]:
    """log p(y_i | other data, continuous latents) for each observation.

    With a discrete latent for each row, that is the row's mixture density. In general it is
    ``1 / E[1 / p(y_i | z)]`` under the posterior of the discrete ``z``, whose probabilities
    are the gradient of the log marginal with respect to the table of ``log p(y_i | z)``.
    """
    tables, terms, summed_axes = _tables(run, survey, choose), {}, {}
    for name, table in tables.items():
        if site_of(name) in survey.observed:
            axes = tuple(axis for axis, n in table.axes.items() if site_of(n) in survey.discrete)
            # A floor keeps probabilities from underflowing where 1 / p would overflow.
            floor = jnp.max(table.terms, axes, keepdims=True) + _LOWEST_LOG_RATIO
            terms[name], summed_axes[name] = jnp.maximum(table.terms, floor), axes
    posterior, pointwise = jax.grad(_summed)(terms, tables, survey), {}
    for name, observed in survey.observed.items():
        steps = steps_of(name, terms)
        parts = [-jax.nn.logsumexp(jnp.log(posterior[n]) - terms[n], summed_axes[n]) for n in steps]
        whole = jnp.concatenate([part.ravel() for part in parts]).reshape(observed.batch_shape)
        pointwise[name] = whole
    return pointwise
