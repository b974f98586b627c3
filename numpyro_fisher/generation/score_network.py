"""What ``ScoreModel`` returns: a trained network that samples, scores and fills gaps."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.core.extras import with_equinox
from numpyro_fisher.core.options import Key, check_count, generator
from numpyro_fisher.generation.columns import Columns
from numpyro_fisher.model.observations import refuse_too_many_draws
from numpyro_fisher.results import records, storage
from numpyro_fisher.results.inference_data import Groups, provenance
from numpyro_fisher.results.verdict import Verdict, warn_untrusted

GROUP = "score_model"
_ROWS_AT_ONCE = 1024
HIGH_CEILING = 5.0  # above any level of noise; that of every network in format 3
_FAR = 8.0  # scales, in root mean square over a row; the training rows all lie within 4


def networks() -> Any:
    return with_equinox("numpyro_fisher.generation.denoiser")


def in_chunks(function: Callable[..., Any], rng: Any, rows: np.ndarray) -> np.ndarray:
    """``function([key], rows, given)`` on standardised rows, at one of a few compiled sizes."""
    size, found = (
        min(4 ** int(np.ceil(np.log2(max(len(rows), 16)) / 2)), _ROWS_AT_ONCE),
        np.empty_like(rows),
    )
    with jax.enable_x64(False):
        for start in range(0, len(rows), size):
            chunk = np.resize(rows[start : start + size], (size, rows.shape[1]))
            key = [] if rng is None else [jax.random.key(rng.integers(2**31))]
            result = function(*key, np.nan_to_num(chunk), ~np.isnan(chunk))
            found[start : start + size] = np.asarray(result)[: len(rows) - start]
    return found


@dataclass(frozen=True, eq=False, repr=False)
class ScoreNetwork:
    """A trained score model. Its methods take and give rows in the data's own units.

    Attributes
    ----------
    verdict
        Whether training settled, and its samples have the data's means and spreads.
    noise_levels
        The sds of the noise, falling, in units of each column's scale.
    score_level
        The one at which ``score`` is read, which fitted held-out rows best.
    """

    verdict: Verdict
    noise_levels: np.ndarray
    score_level: float
    columns: Columns
    network: Any

    def sample(self, rng_key: Key, n: int) -> np.ndarray:
        """``n`` new rows, by annealed Langevin dynamics."""
        check_count("n", n)
        return self.inpaint(rng_key, np.full(self.columns.shape, np.nan), num_samples=n)

    def score(self, x: Any) -> np.ndarray:
        """The gradient of the log density at one row or many; zero in a constant column."""
        flat, shape = self._read(x)
        if np.isnan(flat).any():
            raise ModelError("A row with NaN has no score. Fill its gaps with inpaint first.")
        level, scale, found = np.float32(self.score_level), self.columns.scale, np.zeros_like(flat)

        def scores(rows: Any, given: Any) -> Any:
            return networks().scores(self.network, rows, ~given, level)

        varies = scale > 0
        standard = in_chunks(scores, None, self.columns.standardised(flat))
        found[:, varies] = standard / scale[varies]
        return found.reshape(shape)

    def inpaint(self, rng_key: Key, rows: Any, num_samples: int | None = None) -> np.ndarray:
        """The rows with each NaN replaced by its conditional mean.

        With ``num_samples``, that many conditional draws instead, along a new first axis.
        """
        (flat, shape), rng = self._read(rows), generator(rng_key)
        fill: Any = partial(in_chunks, partial(networks().conditional_means, self.network), None)
        if num_samples is not None:
            check_count("num_samples", num_samples)
            refuse_too_many_draws(num_samples * flat.size)
            flat, shape = np.tile(flat, (num_samples, 1)), (num_samples, *shape)
            fill = partial(
                in_chunks, partial(networks().anneal, self.network, self.noise_levels), rng
            )
        filled, gappy = flat.copy(), np.isnan(flat).any(1)
        drawn = self.columns.restored(fill(self.columns.standardised(flat[gappy])))
        filled[gappy] = np.where(np.isnan(flat[gappy]), drawn, flat[gappy])
        if not np.isfinite(filled).all():
            raise ModelError(
                "The network diverged on these rows. Check their units against the data's."
            )
        return filled.reshape(shape)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as netCDF, which ``load`` reads. A failed write leaves an older file whole."""
        arrays = {
            "centre": self.columns.centre,
            "scale": self.columns.scale,
            "levels": self.noise_levels,
        }
        arrays |= {
            f"weights_{i}": np.asarray(x) for i, x in enumerate(jax.tree.leaves(self.network))
        }
        settings = {
            "shape": self.columns.shape,
            "names": self.columns.names,
            "score_level": self.score_level,
            "width": self.network.first.out_features,
            "depth": len(self.network.blocks),
            "ceiling": self.network.ceiling,
        }
        attrs = provenance("ScoreModel", self.verdict)
        storage.write(path, {GROUP: records.to_dataset(settings, arrays, attrs)})

    @classmethod
    def unpacked(cls, groups: Groups) -> Self:
        stored = groups[GROUP]
        settings, arrays = records.from_dataset(stored)
        columns = Columns(
            tuple(settings["shape"]), tuple(settings["names"]), arrays["centre"], arrays["scale"]
        )
        sizes = (
            int(columns.varies.sum()),
            settings["width"],
            settings["depth"],
            settings.get("ceiling", HIGH_CEILING),
        )
        structure: Any = jax.tree.structure(networks().Denoiser(*sizes))
        network = jax.tree.unflatten(
            structure, [arrays[f"weights_{i}"] for i in range(structure.num_leaves)]
        )
        return cls(
            storage.read_verdict(stored.attrs),
            arrays["levels"],
            settings["score_level"],
            columns,
            network,
        )

    def __repr__(self) -> str:
        return f"ScoreModel of rows of shape {self.columns.shape}\n{self.verdict}"

    def _read(self, rows: Any) -> tuple[np.ndarray, tuple[int, ...]]:
        flat, shape = self.columns.read(rows)
        far = (
            np.mean(np.nan_to_num(self.columns.standardised(flat)).astype(float) ** 2, 1) > _FAR**2
        )
        if far.any():
            reason = (
                f"Row {far.argmax()} lies far outside the training data ({far.sum():,} in all)."
            )
            warn_untrusted([f"{reason} Check the units."], depth=4)
        return flat, shape
