"""Training a statistic with its density, on simulations that are drawn as it goes."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_fisher.core import training
from numpyro_fisher.core.extras import with_equinox
from numpyro_fisher.core.progress import Progress

NETWORKS = "numpyro_fisher.summaries.networks"
_TOLERANCE = 1e-3  # nats


class Examples(NamedTuple):
    inputs: Any
    coded: Any  # the quantity

    def take(self, rows: Any) -> Examples:
        return jax.tree.map(lambda x: x[rows], self)


def learn(
    start: Any,
    pool: Examples,
    held_out: Examples,
    rng: np.random.Generator,
    progress: Progress,
    *,
    batch_size: int,
    max_steps: int,
    fresh: Callable[[], Examples] | None = None,
) -> training.Trained:
    """Maximise the mean log density. ``fresh`` replaces the pool, and is called one round ahead."""

    pending: list[Future[Examples | None]] = []

    def batches() -> np.ndarray:
        return rng.integers(len(pool.coded), size=(training.STEPS, batch_size), dtype=np.int32)

    def prepare() -> Examples | None:
        return _single(fresh()) if fresh else None

    def refresh(*_: Any) -> Any:
        ready = pending.pop().result()
        pending.append(worker.submit(prepare))
        return ready and jax.device_put((fixed, ready))

    def whole(packed: Any) -> Any:
        return jax.tree.map(np.array, packed).join(fixed)

    def judge(packed: Any, _: Any) -> float:
        learned, count, size = whole(packed), len(held_out.coded), 2 * batch_size
        chunks = (held_out.take(slice(i, i + size)) for i in range(0, count, size))
        return -sum(learned.log_densities(*chunk).sum(dtype=float) for chunk in chunks) / count

    (packed, fixed), held_out = _single((with_equinox(NETWORKS).Packed.split(start), held_out))
    with ThreadPoolExecutor(1) as worker, jax.enable_x64(False):
        pending.append(worker.submit(prepare))
        task = training.Task(_loss, batches, judge, (fixed, _single(pool)), refresh, True)
        options: Any = {
            "patience": 3,
            "most_slowdowns": 2,
            "averaging": 0.99,
            "tolerance": _TOLERANCE,
        }
        found = training.train(
            task, packed, rng, progress, optimizer=_optimizer(), max_steps=max_steps, **options
        )
    return found._replace(params=whole(found.params))


def _single(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x, np.float32), tree)


def _loss(packed: Any, rows: Any, _: Any, shared: tuple[Any, Examples]) -> Any:
    fixed, pool = shared
    return -packed.join(fixed).log_densities(*pool.take(rows)).sum() / len(rows)


@functools.cache
def _optimizer() -> Any:
    import optax

    # Full steps from the start can switch the network off, and leave least squares alone.
    adam = optax.adam(optax.linear_schedule(1e-3, 2e-2, training.STEPS), b2=0.99)
    return optax.chain(optax.zero_nans(), optax.clip_by_global_norm(2.0), adam)
