"""Measuring the user's own summaries on the same simulations as the learned statistic."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.core.progress import Progress
from numpyro_fisher.model.observations import Values
from numpyro_fisher.summaries.assessment import Nats
from numpyro_fisher.summaries.experiment import Experiment
from numpyro_fisher.summaries.learning import Examples, learn
from numpyro_fisher.summaries.scales import Standard, both_ways

LEARNED = "learned"
_MOST_STEPS = 20_000

Summary = Callable[..., Any]


def information_table(
    experiment: Experiment,
    learned: Any,
    summaries: Mapping[str, Summary],
    count: int,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Half of the simulations train each summary's density, a tenth stop it, and the rest judge."""
    values: dict[str, list[np.ndarray]] = {name: [] for name in summaries}
    parts = []
    for chunk in experiment.chunks(rng, count):
        for name, summary in summaries.items():
            values[name].append(_apply(name, summary, chunk.data))
        inputs, coded = experiment.prepared(chunk, rng)
        parts.append((coded, *learned.log_densities(inputs, coded)))
    coded, own, prior = map(np.concatenate, zip(*parts, strict=True))
    trained, held_out, judged = np.split(np.arange(count), [count // 2, count * 6 // 10])
    found = {LEARNED: (learned.encoder.start.sd.size, own[judged])}
    for name, chunks in values.items():
        raw = np.concatenate(chunks)
        examples = Examples(both_ways(Standard.of(raw[trained])(raw)), coded)
        pool = examples.take(trained)
        density = type(learned.density).of(*pool, experiment.coding.axes, rng)
        start = type(learned)(None, density)
        rival = learn(
            start,
            pool,
            examples.take(held_out),
            rng,
            Progress(),
            max_steps=_MOST_STEPS,
            batch_size=256,
        ).params
        found[name] = raw.shape[1], rival.log_densities(*examples.take(judged))[0]
    best, rows = max((terms for _, terms in found.values()), key=np.mean), {}
    for name, (size, terms) in found.items():
        kept, lost = Nats.mean_of(terms - prior[judged]), Nats.mean_of(best - terms)
        rows[name] = (size, kept.value, kept.se, lost.value, lost.se)
    columns = ["size", "information", "se", "information_diff", "dse"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).sort_values("information_diff")


def _apply(name: str, summary: Summary, data: Values) -> np.ndarray:
    """One row of numbers for each data set."""
    found = []
    try:
        with jax.enable_x64(True):
            for sites in zip(*(x.copy() for x in data.values()), strict=True):
                named = dict(zip(data, sites, strict=True))
                value = summary(*sites) if len(sites) == 1 else summary(**named)
                found.append(np.hstack([np.ravel(x) for x in jax.tree.leaves(value)]))
        stacked = np.array(found, float)
    except Exception as error:
        raise ModelError(
            f"The summary {name!r} raised {type(error).__name__}: {error}\nIt gets one data set, "
            "as one array or as keywords if there are several sites, and must return the same "
            "count of numbers for each."
        ) from error
    if not np.isfinite(stacked).all():
        raise ModelError(
            f"The summary {name!r} is NaN or infinite on some simulated data. Give it a finite "
            "value for every data set."
        )
    return stacked
