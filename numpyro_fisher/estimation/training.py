"""Maximising W by minibatches and an Optax optimiser, for models with many parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core import training
from numpyro_fisher.core.progress import Progress
from numpyro_fisher.estimation.objective import Objective

_MOST_HELD_OUT = 2000


def train(
    objective: Objective,
    start: np.ndarray,
    rng: np.random.Generator,
    progress: Progress,
    *,
    optimizer: Any,
    batch_size: int,
    max_steps: int,
) -> training.Trained:
    """Step until W of held-out rows stops rising."""
    import optax

    terms = objective.terms
    orders = {
        len(f.values): rng.permutation(np.flatnonzero(terms.counts_of(f))) for f in terms.fields
    }
    cuts = {n: min(max(len(rows) // 10, 1), _MOST_HELD_OUT) for n, rows in orders.items()}
    held_out = {n: rows[: cuts[n]] for n, rows in orders.items()}
    used = {n: rows[cuts[n] :] for n, rows in orders.items()}
    counts = {len(field.values): terms.counts_of(field) for field in terms.fields}

    def loss(position: jax.Array, rows: Any, key: jax.Array, shared: Any) -> jax.Array:
        (arrays, _, noise_scale), counts = shared
        keys = jax.random.split(key, len(terms.fields))
        noise = [
            jax.random.normal(own, (len(rows[len(x.at)]), *x.at.shape[1:]))
            for own, x in zip(keys, arrays[1], strict=True)
        ]
        options = {"objective": objective.method, "noise_scale": noise_scale}
        by_length = terms.w_of_subset(position, arrays, rows, noise, **options)
        return (
            -sum(len(used[n]) * jnp.mean(counts[n][rows[n]] * w) for n, w in by_length.items())
            / terms.counts.sum()
        )

    def batches(rows: np.ndarray) -> np.ndarray:
        return np.stack(
            [
                rng.choice(rows, min(batch_size, len(rows)), replace=False)
                for _ in range(training.STEPS)
            ]
        )

    judge = jax.jit(lambda position, shared: loss(position, held_out, jax.random.key(0), shared))
    task = training.Task(
        loss, lambda: jax.tree.map(batches, used), judge, (objective.shared, counts)
    )
    optimizer = optimizer or optax.adam(1e-2)
    found = training.train(task, start, rng, progress, optimizer=optimizer, max_steps=max_steps)
    return found._replace(params=np.asarray(found.params))
