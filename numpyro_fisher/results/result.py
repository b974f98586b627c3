"""What a posterior and an estimate have in common."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.options import Key, generator
from numpyro_fisher.model.prediction import Arguments
from numpyro_fisher.results import inference_data, storage
from numpyro_fisher.results.printing import Printed
from numpyro_fisher.results.sources import SCORES, ModelSource, StoredSource
from numpyro_fisher.results.verdict import Verdict, warn_untrusted
from numpyro_fisher.scoring.columns import Supports
from numpyro_fisher.scoring.scores import Scores


class Result(Printed):
    """Draws of a model's unknowns, with a verdict, that convert to InferenceData and to a file."""

    method: str
    verdict: Verdict
    source: ModelSource | StoredSource
    num_chains: int
    call: str  # the method, its options and its key, as code

    @property
    def num_samples(self) -> int:
        return len(next(iter(self._draws.values())))

    def get_samples(self, group_by_chain: bool = False) -> dict[str, np.ndarray]:
        """Read-only, constrained draws of each latent and deterministic site, draws first."""
        lead = (self.num_chains, -1) if group_by_chain else (self.num_samples,)
        return {name: x.reshape(*lead, *x.shape[1:]) for name, x in self._draws.items()}

    def predict(self, rng_key: Key, /, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        """Simulate the observed and deterministic sites, once for each draw.

        Pass the model's arguments, with new predictors if you like, or none to reuse those of
        the fit. Observed sites are redrawn even if their data is passed again. New rows are new
        units: a latent with an entry for each row is redrawn for them.
        """
        return self._predict(rng_key, Arguments(args, kwargs) if args or kwargs else None)

    def predict_same_units(
        self, rng_key: Key, /, *args: Any, **kwargs: Any
    ) -> dict[str, np.ndarray]:
        """``predict`` for the fitted rows at new predictor values, keeping each row's latents."""
        return self._predict(rng_key, Arguments(args, kwargs, same_units=True))

    def _predict(self, rng_key: Key, arguments: Arguments | None) -> dict[str, np.ndarray]:
        found = self.source.predict(self._draws, generator(rng_key), arguments)
        if gappy := [name for name, x in found.items() if arguments and np.isnan(x[:8]).any()]:
            warn_untrusted(
                [f"Predictions of {quoted(gappy)} are NaN. Look for gaps in the predictors."]
            )
        return found

    def to_inference_data(
        self,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        log_likelihood: bool = True,
        posterior_predictive: bool = False,
        scores: bool = False,
    ) -> Any:
        """ArviZ's InferenceData, which is an ``xarray.DataTree``.

        Dimensions are named after plates. ``dims`` renames a site's and ``coords`` labels a
        dimension. The log likelihood takes 8 bytes for each draw and observation. ``scores``
        adds each row's score, with which a loaded copy can go to ``fic`` and ``compare``.
        """
        groups = self._groups(coords, dims, log_likelihood, posterior_predictive, scores=scores)
        return inference_data.tree(groups)

    def save(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write ``to_inference_data(**options)`` as netCDF, which ``load`` and ArviZ both read.

        Scores are included by default, if the model has any. A write that fails leaves an older
        file at ``path`` whole.
        """
        storage.write(path, lambda: self._packed(**options))

    def row_scores(self, standardize: bool = True, supports: Supports | None = None) -> Scores:
        """What ``fic`` and ``compare`` read, on the declared supports unless others are given."""
        source: Any = self.source
        if source.model_source is None:
            return source.scores(supports)
        key = (standardize, tuple((supports or {}).items()))
        if key not in self._known_scores:
            self._known_scores[key] = self._score(source.model_source, standardize, supports or {})
        return self._known_scores[key]

    @cached_property
    def _known_scores(self) -> dict[Any, Scores]:
        return {}

    @property
    def _draws(self) -> Mapping[str, np.ndarray]:
        raise NotImplementedError

    def _score(self, source: ModelSource, standardize: bool, supports: Supports) -> Scores:
        raise NotImplementedError

    def _contents(self) -> inference_data.Contents:
        raise NotImplementedError

    def _groups(
        self, *args: Any, scores: bool | None = None, **options: Any
    ) -> inference_data.Groups:
        groups = inference_data.groups(self._contents(), *args, **options)
        groups.pop(SCORES, None)
        try:
            if scores is not False:
                groups[SCORES] = self.row_scores().to_dataset()
        except ModelError:
            if scores:
                raise
        return groups

    def _packed(self, **options: Any) -> inference_data.Groups:
        return self._groups(**options)

    def _pack_for_pickle(self, **options: Any) -> inference_data.Groups:
        return self._packed(**options)

    def __reduce__(self) -> tuple[Any, ...]:
        """The draws, the data and the model, which computes the log likelihood on request."""
        source = self.source
        is_loaded = isinstance(source, StoredSource) and source.model_source is None
        groups = self._pack_for_pickle(log_likelihood=is_loaded)
        return type(self)._unpickle, (groups, source.pickled_model)

    @classmethod
    def _unpickle(cls, groups: inference_data.Groups, pickled_model: bytes | None) -> Self:
        result: Any = cls._unpacked(groups)
        return replace(result, source=replace(result.source, pickled_model=pickled_model))

    @classmethod
    def _unpacked(cls, groups: inference_data.Groups) -> Self:
        raise NotImplementedError

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: Any) -> Self:
        return self


def read_only(arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    frozen = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    for array in frozen.values():
        array.flags.writeable = False
    return MappingProxyType(frozen)
