"""Draws of the parameters, each with the latents and the completed data that go with it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.options import key_of, seeds
from numpyro_fisher.core.sampling_distribution import SamplingDistribution
from numpyro_fisher.estimation.em.fitting import Fit
from numpyro_fisher.model import replay
from numpyro_fisher.model.fields import Field

_TRIES = 50


def impute(
    fit: Fit, distribution: SamplingDistribution | None, rng: np.random.Generator, count: int
) -> dict[str, np.ndarray]:
    completed, position = fit.completed, fit.solution.position
    conditional = fit.solution.conditional.fork(rng)
    terms, joint, survey = completed.terms, completed.joint, completed.completion.model.survey

    # Where there are gaps, the whole data set is completed. Under obs_mask it is a derived site.
    data = [n for n in survey.observed if completed.gaps and not n.endswith(replay.OBSERVED)]
    names = [*survey.returned, *survey.discrete, *data]

    def read(point: Any, shared: Any) -> dict[str, jax.Array]:
        position, hidden, seed = point
        point, arrays, _ = completed.complete(position, hidden, shared)
        sites, values = terms.trace(point, arrays), dict(point.values)
        keys = jax.random.split(key_of(seed), len(terms.fields))
        for i in completed.dropped:
            field = terms.fields[i]
            base = replay.innermost(sites[field.name]["fn"])
            shape = field.sites[0].shape[: len(field.sites[0].shape) - base.event_dim]
            drawn = field.to_rows(base.expand(shape).sample(keys[i])[None], jnp)
            values[field.name] = jnp.where(shared[1][field.name], drawn, values[field.name])
        sites = terms.trace(point._replace(values=values), arrays) if completed.dropped else sites
        return {name: jnp.asarray(sites[name]["value"]) for name in names}

    example = (position, joint.example[1], np.zeros(2, np.uint32))
    program = Program(read, example, joint.shared)
    compiled = Batched(program, joint.shared, 1)
    compiled.inputs = conditional.density.prepared(compiled.inputs)
    draws = {name: np.empty((count, *x.shape), x.dtype) for name, x in program.output.items()}
    conditional.condition(position)
    for i in range(count):
        # A draw of unconstrained parameters may give no proper density; the estimate always does.
        for size in [1.0] * _TRIES + [0.0]:
            error = 0.0 if distribution is None else distribution.draw_errors(rng, 1)[0]
            drawn = position + size * error
            if (hidden := conditional.draw(drawn)) is not None:
                break
        point = (drawn, hidden, seeds(rng, 1)[0])
        for name, value in compiled.run(jax.tree.map(lambda x: x[None], point)).items():
            draws[name][i] = np.asarray(value)[0]
    for field in (x for x in terms.declared if x.missing is not None and x.name in draws):
        draws[field.name] = _with_data(field, draws[field.name])
    return {name: draws[name] for name in names}


def _with_data(field: Field, drawn: np.ndarray) -> np.ndarray:
    """With the data itself, not rounded by a trip through its scale, and NaN where it is masked."""
    is_masked = np.broadcast_to(field.weights[..., None] == 0, field.values.shape)
    known, is_gap, is_masked = (
        np.asarray(field.to_site(x)) for x in (field.values, field.gaps, is_masked)
    )
    completed = np.where(is_gap > 0, drawn, known)
    return np.where(is_masked > 0, np.nan, completed) if is_masked.any() else completed
