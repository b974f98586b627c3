"""The front door of the score network: its schedule, its training and its check."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_fisher.core import training
from numpyro_fisher.core.errors import quoted
from numpyro_fisher.core.options import Key, check_count, check_flags, check_optimizer, generator
from numpyro_fisher.core.progress import Progress
from numpyro_fisher.generation.columns import Columns
from numpyro_fisher.generation.score_network import HIGH_CEILING, ScoreNetwork, in_chunks, networks
from numpyro_fisher.results.verdict import Verdict

_MOST_HELD_OUT, _HELD_OUT_EXAMPLES = 2000, 4096
_DROPOUT, _PLENTY = 0.25, 100  # none is needed with so many rows for each column
_IMPUTE_FROM, _IMPUTE_EVERY, _MOST_IMPUTED = 2000, 500, 4096  # steps, and rows each time
_LEAST_FOR_A_TREND = 30  # gaps in a column
_GAUSSIAN_SWEEPS = 25
_CHECKED = 1024  # samples
_MOST_ERROR = 0.2  # in a column's mean or sd, over its scale


@dataclass(frozen=True, kw_only=True)
class ScoreModel:
    """A noise-conditioned score network for rows of continuous data, which may hold NaN.

    Parameters
    ----------
    noise_levels
        How many levels the sampler passes through, or their sds in units of each column's scale.
    width, depth
        The units in each layer, and the residual blocks. The width follows the columns by default.
    optimizer
        An Optax optimiser, in place of AdamW.
    batch_size
        Rows in each step.
    max_steps
        Training stops sooner when the loss on held-out rows stops falling.
    progress_bar
        Show progress on runs of over two seconds, in a terminal or a notebook.
    """

    noise_levels: int | Sequence[float] = 40
    width: int | None = None
    depth: int = 3
    optimizer: Any = None
    batch_size: int = 128
    max_steps: int = 100_000
    progress_bar: bool = True

    def __post_init__(self) -> None:
        check_flags(progress_bar=self.progress_bar)
        check_optimizer(self.optimizer)
        for name in ("depth", "batch_size", "max_steps", *["width"] * (self.width is not None)):
            check_count(name, getattr(self, name))
        levels = np.asarray(self.noise_levels)
        if not levels.ndim:
            check_count("noise_levels", levels.item(), least=2)
        elif (
            levels.dtype.kind not in "iuf"
            or len(np.unique(levels)) < 2
            or not ((levels > 0) & (levels < np.inf)).all()
        ):
            raise ValueError(f"noise_levels must hold two or more positive sds, not {levels}.")

    def run(self, rng_key: Key, rows: Any) -> ScoreNetwork:
        """Train on an array or DataFrame, rows first. The same key gives the same network.

        Raises ``ModelError`` if the rows cannot be used, and emits one ``FitWarning`` if the result
        is not trusted.
        """
        networks()
        rng, columns = generator(rng_key), Columns.of(rows)
        data = columns.standardised(columns.read(rows)[0])
        data = rng.permutation(data[~np.isnan(data).all(1)])
        levels, held_out = self._schedule(data), int(np.clip(len(data) // 10, 10, _MOST_HELD_OUT))
        with jax.enable_x64(False), Progress(self.progress_bar) as progress:
            network, steps, has_settled = self._train(data, held_out, levels, rng, progress)
            whole = in_chunks(partial(networks().anneal, network, levels), rng, data[:held_out])
            level = _best_level(network, levels, whole)
        result = ScoreNetwork(
            Verdict("network"), levels, level, columns, jax.tree.map(np.asarray, network)
        )
        error, reasons = _check(result, data, rng)
        if not has_settled:
            reasons.insert(0, f"Training had not settled after {steps:,} steps. Raise max_steps.")
        verdict = Verdict(
            "network", tuple(reasons), {"rows": len(data), "steps": steps, "moment_error": error}
        )
        verdict.warn()
        return replace(result, verdict=verdict)

    def _schedule(self, data: np.ndarray) -> np.ndarray:
        """From noise that hides the widest direction, to noise well inside the rows' spacing."""
        if not isinstance(self.noise_levels, int | np.integer):
            return np.unique(np.array(self.noise_levels, np.float32))[::-1].copy()
        some = np.nan_to_num(data[:500]).astype(float)
        widest = np.linalg.norm(some, 2) / math.sqrt(len(some))
        squares = np.vecdot(some, some)
        distances = np.sqrt(np.maximum(squares + squares[:, None] - 2 * some @ some.T, 0))
        spacing = np.median(np.sort(distances, 1)[:, 1]) / math.sqrt(some.shape[1])
        lowest = np.clip(spacing / 10, 0.005, 0.03)
        return np.geomspace(max(8 * widest, 4.0), lowest, self.noise_levels, dtype=np.float32)

    def _train(
        self,
        data: np.ndarray,
        held_out: int,
        levels: np.ndarray,
        rng: np.random.Generator,
        progress: Progress,
    ) -> training.Trained:
        """Gaps are filled by stochastic EM, which is right if they are missing at random."""
        import optax

        module, is_seen = networks(), ~np.isnan(data)
        # Held-out rows are judged by what was seen of them, and the others are learned whole.
        counted = is_seen | (np.arange(len(data)) >= held_out)[:, None]
        filled = _filled_as_gaussian(data, rng)
        is_scarce = len(data) < _PLENTY * data.shape[1]
        gappy = np.flatnonzero(~is_seen.all(1))

        def loss(network: Any, rows: Any, key: Any, shared: Any) -> Any:
            dropout = _DROPOUT if is_scarce and rows is not examples else 0.0
            return module.denoising_loss(
                network, shared[0][rows], shared[1][rows], levels, key, dropout
            )

        def impute(network: Any, steps: int) -> Any:
            if steps < _IMPUTE_FROM or steps % _IMPUTE_EVERY or not len(gappy):
                return None
            rows = rng.permutation(gappy)[:_MOST_IMPUTED]
            drawn = in_chunks(partial(module.anneal, network, levels), rng, data[rows])
            means = in_chunks(partial(module.conditional_means, network), None, data[rows])
            filled[rows] = _centred_on(means, drawn, ~is_seen[rows])
            return jax.device_put((filled.copy(), counted))

        def batches() -> np.ndarray:
            return rng.integers(held_out, len(data), (training.STEPS, self.batch_size), np.int32)

        size = data.shape[1]
        width = self.width or int(np.clip(32 * math.sqrt(size), 64, 1024))
        # Scarce rows have many columns, whose joint shape still shows through heavy noise.
        ceiling = HIGH_CEILING if is_scarce else math.log(levels[0] / 3)
        start = module.Denoiser(size, width, self.depth, ceiling).initialised(rng)
        examples = np.resize(np.arange(held_out, dtype=np.int32), _HELD_OUT_EXAMPLES)
        judge = jax.jit(lambda network, shared: loss(network, examples, jax.random.key(0), shared))
        task = training.Task(loss, batches, judge, (filled.copy(), counted), impute)
        default = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(2e-3, weight_decay=0.02))
        options: Any = {
            "max_steps": self.max_steps,
            "patience": 16 if len(gappy) else 8,
            "averaging": 0.995,
        }
        return training.train(
            task, start, rng, progress, optimizer=self.optimizer or default, **options
        )


def _filled_as_gaussian(data: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Stochastic EM under a Gaussian, which gives the network's own slow EM a near start."""
    is_gap, filled = np.isnan(data), np.nan_to_num(data)
    for _ in range(_GAUSSIAN_SWEEPS if is_gap.any() else 0):
        mean, ridge = filled.mean(0), 0.1 * data.shape[1] / len(data)
        precision = np.linalg.inv(np.cov(filled.T) + ridge * np.eye(len(mean)))
        for j in np.flatnonzero(is_gap.any(0)):
            rows, variance = is_gap[:, j], 1 / precision[j, j]
            pull = filled[rows] @ precision[j] - mean @ precision[j]
            filled[rows, j] += rng.normal(-pull * variance, math.sqrt(variance))
    return filled


def _centred_on(means: np.ndarray, drawn: np.ndarray, is_gap: np.ndarray) -> np.ndarray:
    """The draws, without any linear trend in their gap from the conditional means.

    The sampler shrinks a little toward the centre. Training on its draws would multiply that by the
    odds of a gap.
    """
    for j in np.flatnonzero(is_gap.sum(0) >= _LEAST_FOR_A_TREND):
        rows = is_gap[:, j]
        design = np.column_stack([np.ones(rows.sum()), means[rows, j]])
        drawn[rows, j] -= design @ np.linalg.lstsq(design, drawn[rows, j] - means[rows, j])[0]
    return drawn


def _best_level(network: Any, levels: np.ndarray, rows: np.ndarray) -> float:
    """The highest level whose scores fit held-out rows as well as any, within their noise."""
    errors = np.asarray(networks().score_errors(network, levels, jax.random.key(0), rows), float)
    excess = errors - errors[np.nan_to_num(errors.mean(1), nan=np.inf).argmin()]
    is_as_good = excess.mean(1) <= 0.5 * excess.std(1) / math.sqrt(len(rows))
    return float(levels[is_as_good.argmax()])


def _check(
    result: ScoreNetwork, data: np.ndarray, rng: np.random.Generator
) -> tuple[float, list[str]]:
    """How far the samples' moments are from those of the rows, once the network has filled them."""
    fill = partial(in_chunks, partial(networks().anneal, result.network, result.noise_levels), rng)
    drawn, rows = (
        fill(np.full((_CHECKED, data.shape[1]), np.nan, np.float32)),
        fill(data[:_CHECKED]),
    )
    errors = np.maximum(np.abs(drawn.mean(0) - rows.mean(0)), np.abs(drawn.std(0) - rows.std(0)))
    errors = np.nan_to_num(errors, nan=np.inf)
    wrong = errors > _MOST_ERROR + 3 * rows.std(0) * math.sqrt(1 / _CHECKED + 1 / len(rows))
    if not wrong.any():
        return float(errors.max()), []
    names = np.array(result.columns.names or range(len(result.columns.scale)), str)[
        result.columns.varies
    ]
    return float(errors.max()), [
        f"The samples miss the mean or the spread of column {quoted(names[wrong].tolist())} by "
        f"up to {errors.max():.2f} of its scale. Use more rows, the default noise levels, or a "
        "transform that shortens its tails."
    ]
