"""Where a result finds everything but its draws: in its model, or in the file it came from."""

import json
import math
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_fisher.core.compilation import float64
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.model import observations, prediction
from numpyro_fisher.model.captured import Snapshot, copy_writable_data
from numpyro_fisher.model.density import Model, read_model
from numpyro_fisher.model.integrity import install_density_check
from numpyro_fisher.model.replay import named_arrays
from numpyro_fisher.model.starts import find_starts
from numpyro_fisher.model.target import Target
from numpyro_fisher.scoring.columns import Supports
from numpyro_fisher.scoring.scores import Scores

Samples = Mapping[str, np.ndarray]

SCORES, NESTING = "scores", "nesting"


class Variable(NamedTuple):
    """An array with a name, where one is known, for each axis but that of the draws."""

    values: np.ndarray
    axes: tuple[str | None, ...]
    rows: np.ndarray | None = None  # flat indices of a masked site's terms, along its first axis


def nesting(params: Mapping[str, Any]) -> dict[str, str]:
    """The attribute that gives stored params their structure back, if JSON can hold it."""
    outline = {
        site: jax.tree.unflatten(jax.tree.structure(tree), named_arrays({site: tree}))
        for site, tree in params.items()
    }
    try:
        return {NESTING: json.dumps(outline)}
    except TypeError:
        return {}


class DeferredTarget:
    """Builds a target later, from the model and the arguments as they are at construction."""

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Any) -> None:
        with float64():
            self._snapshot = Snapshot(partial(model, *args, **kwargs))

    def __call__(self) -> Target:
        return _prepared(self.build_unprepared(recentres=False))

    def build_unprepared(self, *, recentres: bool) -> Target:
        call = self._snapshot.restore(copy_writable_data)
        return Target(*read_model(call.func, call.args, call.keywords, recentres=recentres))


def _prepared(target: Target) -> Target:
    find_starts(target, np.random.default_rng(0))
    return target


@dataclass(frozen=True)
class ModelSource:
    model: Model
    gaussian: Gaussian | None = None
    target: Target | None = None  # the fit's own, in whose coordinates the Gaussian lies
    has_likelihood: bool = True  # False where hidden values leave the data's own unknown

    def __post_init__(self) -> None:
        install_density_check(self.model)

    @property
    def model_source(self) -> ModelSource:
        return self

    @property
    def pickled_model(self) -> bytes | None:
        """The model and its data, or None if they hold something that cannot be pickled."""
        import cloudpickle

        try:
            return cloudpickle.dumps(ModelSource(self.model, has_likelihood=self.has_likelihood))
        except Exception:  # a user's __reduce__ can raise anything
            return None

    def validate_density(self) -> None:
        """Raise ``ModelError`` if the model has changed since the fit."""
        install_density_check(self.model)()

    @property
    def latent_names(self) -> list[str]:
        return list(self.model.survey.latent)

    @property
    def num_observed(self) -> int:
        return sum(math.prod(site.batch_shape) for site in self.model.survey.observed.values())

    def posterior_target(self) -> Target:
        """With no latent recentred. Use it inside ``float64()``."""
        self.require_scores()
        if self.target is None:
            return _prepared(Target(self.model, self.model.density_program()))
        return self.target.as_written() if self.target.is_recentred else self.target

    def require_scores(self) -> None:
        if self.model.survey.drawn:
            raise ModelError(
                f"The draws of {quoted(self.model.survey.drawn)} are discrete, so the posterior "
                "has no score. Fit with FisherVI, which sums them out."
            )

    def nested(self, arrays: Samples) -> dict[str, Any]:
        return self.model.survey.nested(arrays)

    def predict(
        self, samples: Samples, rng: np.random.Generator, arguments: prediction.Arguments | None
    ) -> dict[str, np.ndarray]:
        with float64():
            return prediction.predict(self.model, dict(samples), rng, arguments)

    def data_groups(
        self, samples: Samples, log_likelihood: bool, posterior_predictive: bool
    ) -> dict[str, dict[str, Variable]]:
        """The data, and what the draws say of it. Masked terms are left out of all of them."""
        with float64():
            seen = observations.observations(self.model, dict(samples))
            pointwise = {}
            if log_likelihood and self.has_likelihood:
                pointwise = observations.log_likelihood(self.model, dict(samples))
        for name in self.model.survey.unnormalized:  # no likelihood without its constant
            pointwise.pop(name, None)
        predicted = {}
        if posterior_predictive:
            predicted = self.predict(samples, np.random.default_rng(0), None)

        def counted(arrays: Mapping[str, Any], lead: int) -> dict[str, Variable]:
            return {
                name: self._counted(name, arrays[name], mask, lead)
                for name, (_, mask) in seen.items()
                if arrays.get(name) is not None and mask.any()
            }

        data = {name: observation.value for name, observation in seen.items()}
        return {
            "log_likelihood": counted(pointwise, 1),
            "posterior_predictive": counted(predicted, 1),
            "observed_data": counted(data, 0),
            "constant_data": self._constants([x for x in data.values() if x is not None]),
        }

    def _counted(self, name: str, values: np.ndarray, mask: np.ndarray, lead: int) -> Variable:
        plates = self.model.survey.observed[name].plates[: values.ndim - lead]
        if mask.all():
            return Variable(values, plates)
        kept = values[(slice(None),) * lead + (mask,)]
        return Variable(kept, (f"{name}_observation", *plates[mask.ndim :]), np.flatnonzero(mask))

    def _constants(self, observed: list[np.ndarray]) -> dict[str, Variable]:
        plates = self.model.survey.plates

        def axes(shape: tuple[int, ...]) -> tuple[str | None, ...]:
            matches = [[name for name in plates if plates[name] == size] for size in shape]
            return tuple(m[0] if len(m) == 1 == matches.count(m) else None for m in matches)

        return {
            name: Variable(array.copy(), axes(array.shape))
            for name, array in self.model.bound.arrays().items()
            if not any(np.array_equal(array, value, equal_nan=True) for value in observed)
        }


@dataclass(frozen=True)
class StoredSource:
    groups: Mapping[str, Any]  # xarray datasets
    latent_names: list[str]
    gaussian: Gaussian | None
    pickled_model: bytes | None = field(default=None, repr=False)  # a file never has one

    @cached_property
    def model_source(self) -> ModelSource | None:
        """Unpickled on first use, so that the draws open where the model cannot be imported."""
        if self.pickled_model is None:
            return None
        try:
            with float64():
                return pickle.loads(self.pickled_model)
        except Exception:
            return None

    @property
    def num_observed(self) -> int:
        if self.model_source:
            return self.model_source.num_observed
        return sum(x[0, 0].size for x in self.groups.get("log_likelihood", {}).values())

    def nested(self, arrays: Samples) -> dict[str, Any]:
        outline = json.loads(self.groups["posterior"].attrs.get(NESTING, "null"))
        if not outline:
            return dict(arrays)
        return {site: jax.tree.map(arrays.__getitem__, tree) for site, tree in outline.items()}

    def scores(self, supports: Supports | None) -> Scores:
        if SCORES not in self.groups:
            raise ModelError(
                "This result was saved without scores, and has no model to compute them. Fit it "
                "again, and save it with scores=True."
            )
        if supports:
            raise ModelError(
                "This result was saved with scores on a wider support than the others have, and "
                "has no model to score on theirs. Compare it before saving, or fit it again."
            )
        return Scores.from_dataset(self.groups[SCORES])

    def predict(self, *arguments: Any, **options: Any) -> dict[str, np.ndarray]:
        if self.model_source:
            return self.model_source.predict(*arguments, **options)
        raise ModelError(
            "A loaded result has no model to predict with. Use numpyro.infer.Predictive(model, "
            "result.get_samples()), or save it with posterior_predictive=True."
        )
