"""How the rows of a prediction relate to the fitted rows.

A model is opaque, so it is run on several arrangements of both, and its features are compared:

- A feature that is equal for duplicates of a row is an encoding of that row. It must not depend on
  the other rows, or else the new rows are appended to the fitted ones and take their encoding.
- A feature that differs between duplicates depends on position, as a lag does.
- A latent that grows when the rows are duplicated has an entry for each row.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from numpyro_fisher.core.devices import to_host
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model import replay, rows
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.containers import convert_to_array, is_numeric
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.observations import Values
from numpyro_fisher.model.row_features import FeatureProgram, Features

_SAMPLE_SIZE = 1000  # fitted rows, on which a large data set is compared first


@dataclass(frozen=True)
class PredictionPlan:
    """The arguments to run the model on, and what to do with its latents and outputs."""

    bound: BoundModel
    redrawn: frozenset[str] = frozenset()  # latents drawn from their prior
    extended: frozenset[str] = frozenset()  # latents drawn given their fitted entries
    repeated: Mapping[str, int] = field(default_factory=dict)  # latents tiled along an axis
    # For each observed site, the redrawn or extended latents that it depends on.
    parents: Mapping[str, set[str]] = field(default_factory=dict)
    # If the fitted rows were prepended: arguments of those rows alone, and their number.
    prepended: tuple[BoundModel, int] | None = None


def plan_prediction(
    model: Model, bound: BoundModel, draws: Values, *, same_units: bool
) -> PredictionPlan:
    """Raise ``ModelError`` if the new rows cannot get the encoding that the fitted ones had."""
    plan = PredictionPlan(bound)
    sizes = (size for site in model.survey.observed.values() for size in site.shape)
    for row_count in dict.fromkeys(sizes):
        comparison = _RowComparison(model, plan.bound, draws, row_count)
        if comparison.has_new_rows and not comparison.is_rowwise_on_sample():
            plan = comparison.update_plan(plan, same_units)
    return plan


class _RowComparison:
    """The arguments that had ``row_count`` rows in the fit, beside their new values."""

    def __init__(self, model: Model, bound: BoundModel, draws: Values, row_count: int) -> None:
        self._model, self._bound, self._draws, self._row_count = model, bound, draws, row_count
        fitted = {name: model.bound.leaves[i] for name, i in rows.name_leaves(model.bound).items()}
        self._fitted: dict[int, Any] = {}
        self._new: dict[int, Any] = {}
        self._axes: dict[int, int] = {}  # of the rows, for an array that does not have them first
        self._names: list[str] = []  # of the arguments that changed
        lengths, counts = {}, {}
        observed_sizes = {size for site in model.survey.observed.values() for size in site.shape}
        for name, index in rows.name_leaves(bound).items():
            old: Any = fitted.get(name)
            new = bound.leaves[index]
            is_array = is_numeric(old) and is_numeric(new) and old.ndim == new.ndim
            if is_array and row_count in old.shape[1:] and len(old) not in observed_sizes:
                self._axes[index] = axis = old.shape.index(row_count)
                old, new = (np.moveaxis(to_host(x), axis, 0) for x in (old, new))
            if _is_integer(old) and old == row_count and _is_integer(new):
                counts[index] = int(new)
            elif rows.count_rows(old) == row_count and (length := rows.count_rows(new)):
                self._fitted[index], self._new[index], lengths[index] = old, new, length
                if not rows.has_equal_rows(old, new):
                    self._names.append(name)
        new_lengths = {*(lengths.values() if self._names else counts.values())}
        if new_lengths - {row_count}:  # what keeps its length is then old data, or not rows
            new_lengths.discard(row_count)
        self._lengths = {i: n for i, n in (lengths | counts).items() if n in new_lengths}
        self._fitted = {i: x for i, x in self._fitted.items() if i in self._lengths}
        self.has_new_rows = bool(self._names or new_lengths - {row_count})
        self._permutation = np.random.default_rng(0).permutation(row_count)

    def is_rowwise_on_sample(self) -> bool:
        """Whether a sample of many fitted rows shows that each row is computed on its own.

        That is conclusive only for traced arrays, whose values cannot change the program.
        """
        if self._row_count <= 2 * _SAMPLE_SIZE or not self._fitted.keys() <= {*self._bound.traced}:
            return False
        arrays = [np.asarray(convert_to_array(x)) for x in self._fitted.values()]
        extremes = [np.ravel(find(x, 0)) for x in arrays for find in (np.argmin, np.argmax)]
        sample = np.unique(np.concatenate([self._permutation[:_SAMPLE_SIZE], *extremes]))
        new_indices = np.arange(max(self._lengths.values())) + self._row_count
        runs, point = [], self._get_point({})
        for indices in (sample, np.r_[sample, new_indices], new_indices):
            program = self._trace(indices)
            if not program or any(point[n].shape != x for n, x in program.latent_shapes.items()):
                return False
            runs.append(_try_evaluate(program, point, ()))
        return all(runs) and all(
            joined is not None
            and direct is not None
            and len(joined) == len(fitted) + len(direct)
            and _is_close(joined, np.r_[fitted, direct]).all()
            for _, _, (fitted, joined, direct) in _align_features(runs)
        )

    def update_plan(self, plan: PredictionPlan, same_units: bool) -> PredictionPlan:
        indices, row_count = np.arange(self._row_count), self._row_count
        fitted = self._trace(indices)
        duplicated = fitted and self._trace(np.r_[self._permutation, indices])
        if not (fitted and duplicated):
            return self._update_fixed_size_plan(plan, fitted, same_units)
        axes = {
            name: axis
            for name, shape in fitted.latent_shapes.items()
            if (axis := _find_row_axis(shape, duplicated.latent_shapes[name])) is not None
        }
        is_extension = self._is_prefix and min(self._lengths.values()) >= row_count
        new_indices = np.arange(max(self._lengths.values())) + row_count
        joined_indices = new_indices if is_extension else np.r_[indices, new_indices]
        joined = self._trace(joined_indices)
        if joined is None or not self._has_fitted_shapes(joined, axes):
            if joined is None and self._arrange(joined_indices) is not None:
                FeatureProgram(self._bound, self._model.survey)  # the model's own error comes first
                raise self._create_encoding_error()
            direct = joined and self._trace(new_indices)
            if direct and self._has_fitted_shapes(direct, axes):
                raise self._create_encoding_error()
            return plan  # the prediction reports the latent or argument whose shape differs
        point = self._get_point(axes)
        features = [_try_evaluate(x, point, axes) for x in (fitted, duplicated, joined)]
        if not all(features):
            return self._update_fixed_size_plan(plan, None, same_units)
        must_prepend = self._compare_features(features, axes, new_indices, is_extension)
        prepended = None
        if must_prepend:
            prepended = (self._arrange(indices), row_count)
        if same_units:
            repeated = axes if must_prepend else {}
            plan = replace(plan, repeated={**plan.repeated, **repeated})
        elif axes:
            coupled = self._find_coupled(axes, fitted, *features[:2])
            if coupled and not self._is_prefix and not must_prepend:
                # A Gaussian process at new inputs is conditional on its fitted values.
                if not fitted.factorizes_matrix(row_count):
                    raise _create_coupling_error(coupled, "its entries form a series")
                prepended = (self._arrange(indices), row_count)
            extended = axes if is_extension or prepended else coupled
            plan = self._add_latents(plan, axes, extended, fitted)
        if prepended is None:
            return plan
        if plan.prepended:
            raise self._create_encoding_error()
        return replace(plan, bound=self._arrange(joined_indices), prepended=prepended)

    def _add_latents(
        self,
        plan: PredictionPlan,
        names: Collection[str],
        extended: Collection[str],
        program: FeatureProgram,
    ) -> PredictionPlan:
        parents = {
            site: {*plan.parents.get(site, ()), *{*program.parents.get(site, ())} & {*names}}
            for site in self._model.survey.observed
        }
        redrawn = plan.redrawn | {*names} - {*extended}
        return replace(plan, redrawn=redrawn, extended=plan.extended | {*extended}, parents=parents)

    @cached_property
    def _is_prefix(self) -> bool:
        """Whether the new and the fitted rows are equal as far as both go."""
        for index, old in self._fitted.items():
            shared = np.arange(min(self._row_count, self._lengths[index]))
            pair = (rows.take_rows(x, shared) for x in (old, self._new[index]))
            if not rows.has_equal_rows(*pair):
                return False
        return True

    @cached_property
    def _concatenated(self) -> dict[int, Any] | None:
        try:
            return {i: rows.concatenate_rows(old, self._new[i]) for i, old in self._fitted.items()}
        except ValueError, TypeError:  # other columns, or a matrix of rows by rows
            return None

    def _arrange(self, indices: np.ndarray) -> Any:
        """The arguments with these rows, where the new ones are numbered after the fitted ones."""
        if (concatenated := self._concatenated) is None:
            return None
        leaves: dict[int, Any] = {}
        for index, length in self._lengths.items():
            own = indices[indices < self._row_count + length]
            is_count = index not in concatenated
            leaves[index] = len(own) if is_count else rows.take_rows(concatenated[index], own)
            if index in self._axes:
                leaves[index] = np.moveaxis(leaves[index], 0, self._axes[index])
        return rows.replace_leaves(self._bound, leaves)

    def _trace(self, indices: np.ndarray) -> FeatureProgram | None:
        try:
            return (bound := self._arrange(indices)) and FeatureProgram(bound, self._model.survey)
        except Exception:  # the model may raise anything on rows that it was not written for
            return None

    def _has_fitted_shapes(self, program: FeatureProgram, axes: Mapping[str, int]) -> bool:
        latents = self._model.survey.latent
        return all(
            name in axes or latents[name].in_scan or latents[name].shape == shape
            for name, shape in program.latent_shapes.items()
        )

    def _get_point(self, axes: Mapping[str, int]) -> Values:
        """A draw in which all rows have the latents of the first, so that duplicates are equal."""
        point = {name: x[0] for name, x in self._draws.items()}
        for name, axis in axes.items():
            point[name] = np.broadcast_to(point[name].take([0], axis), point[name].shape)
        return point

    def _compare_features(
        self,
        features: list[Features],
        axes: Mapping[str, int],
        new_indices: np.ndarray,
        is_extension: bool,
    ) -> bool:
        """Whether the new rows get the fitted encoding only if they follow the fitted rows."""
        point, row_count = self._get_point(axes), self._row_count

        def evaluate_rows(indices: np.ndarray) -> Features | None:
            program = self._trace(indices)
            is_valid = program and self._has_fitted_shapes(program, axes)
            return (program and is_valid and _try_evaluate(program, point, axes)) or None

        direct = features[2] if is_extension else evaluate_rows(new_indices)
        must_prepend, needs_own_start, prepended = direct is None, False, None
        for key, axis, (fitted, duplicated, joined) in _align_features(features):
            if joined is None:
                raise self._create_encoding_error()
            shared_count = min(len(fitted), row_count)
            is_changed = ~_is_close(joined[:shared_count], fitted[:shared_count])
            is_encoding = np.zeros(fitted.shape[1], bool)
            if len(fitted) == row_count:
                copies = duplicated[:row_count], duplicated[row_count:][self._permutation]
                # NaN shows only that the model does not take rows in this order.
                is_defined = np.isnan(duplicated[row_count:]) == np.isnan(fitted)
                is_encoding = (_is_close(*copies) & is_defined).all(0)
            if is_changed[:, is_encoding].any():
                raise self._create_encoding_error()
            own = _get_rows(direct, key, axis, fitted)
            is_mostly_changed = is_changed.mean(0) > 0.5
            if own is not None and own.shape == fitted.shape:
                is_mostly_changed &= ~_is_close(own, fitted).all(0)
            if is_mostly_changed.any():  # valid only for a series that runs backward
                prepended = prepended or evaluate_rows(np.r_[new_indices, :row_count])
                if (other := _get_rows(prepended, key, axis, fitted)) is not None:
                    ends = (other[: len(fitted)], other[-len(fitted) :])
                    changes = [(~_is_close(end, fitted)).mean(0) for end in ends]
                    if (np.minimum(*changes)[is_mostly_changed] > 0.5).any():
                        raise self._create_encoding_error()
            if own is not None and len(own) <= len(joined):
                is_different = ~_is_close(joined[len(joined) - len(own) :], own).all(0)
                must_prepend |= bool(is_different[is_encoding].any())
                needs_own_start |= bool(is_different[~is_encoding].any())
            else:
                must_prepend |= bool(is_encoding.all()) and direct is not None and key in direct
                needs_own_start |= not is_encoding.all()
        if must_prepend and needs_own_start:
            raise self._create_encoding_error()
        return must_prepend

    def _find_coupled(
        self,
        axes: Mapping[str, int],
        program: FeatureProgram,
        fitted: Features,
        duplicated: Features,
    ) -> list[str]:
        in_factors = {name for site in program.factor_names for name in program.parents[site]}
        if unsupported := sorted(in_factors & axes.keys()):
            raise _create_coupling_error(unsupported, "a factor depends on it")
        return [x for x in axes if self._couples_rows(x, axes, program, fitted, duplicated)]

    def _couples_rows(
        self,
        name: str,
        axes: Mapping[str, int],
        program: FeatureProgram,
        fitted: Features,
        duplicated: Features,
    ) -> bool:
        """Whether the entries of a latent depend on each other, or one affects several rows."""
        if name.endswith(replay.UNOBSERVED):
            return False
        site, axis = self._model.survey.latent[name], axes[name]
        if axis >= len(site.shape) - program.event_ranks[name]:
            return True
        point = self._get_point(axes)
        point[name], entry = point[name].copy(), (slice(None),) * axis + (site.shape[axis] // 2,)
        point[name][entry] = self._draws[name][-1][entry]
        changed = program.evaluate(point, axes)
        return any(
            (~_is_close(before, after)).any(1).sum() > (key[0] != name)
            for key, _, (before, _, after) in _align_features([fitted, duplicated, changed])
        )

    def _update_fixed_size_plan(
        self, plan: PredictionPlan, fitted: FeatureProgram | None, same_units: bool
    ) -> PredictionPlan:
        """For a model that takes no other number of rows: half of them are replaced at a time."""
        row_count, survey = self._row_count, self._model.survey
        observed = survey.observed.values()
        plates = {plate for site in observed for plate in site.plates if plate}
        axes = {
            name: site.shape.index(row_count)
            for name, site in survey.latent.items()
            if row_count in site.shape
            and (
                any(survey.plates[plate] == row_count for plate in plates & {*site.plates})
                or (site.shape == (row_count,) and not any(site.plates))
            )
        }
        if set(self._lengths.values()) != {row_count}:
            return plan  # the prediction reports any latent whose shape differs
        if fitted:
            point, indices = self._get_point(axes), np.arange(row_count)
            is_first = indices < row_count // 2
            # The first half is kept, so that a feature that reads only earlier rows is unchanged.
            for offset in (0, row_count):
                pure = self._trace(indices + offset)
                mixed = self._trace(indices + np.where(is_first, offset, row_count - offset))
                before, after = (_try_evaluate(x, point, axes) if x else {} for x in (pure, mixed))
                for key in before.keys() & after.keys():
                    x, y = before[key], after[key]
                    if x.shape == y.shape and x.shape[:1] == (row_count,) != x.shape[1:2]:
                        x, y = (z[is_first].reshape(is_first.sum(), -1) * 1.0 for z in (x, y))
                        if (~_is_close(x, y)).any(1).mean() > 0.5:
                            raise self._create_encoding_error()
        if same_units or not axes:
            return plan
        program = FeatureProgram(self._bound, survey)
        features = program.evaluate(self._get_point(axes), axes)
        doubled = {
            key: x.repeat(2, x.shape.index(row_count)) if row_count in x.shape else x
            for key, x in features.items()
        }
        if coupled := self._find_coupled(axes, program, features, doubled):
            raise _create_coupling_error(coupled, "its entries depend on each other")
        return self._add_latents(plan, axes, (), program)

    def _create_encoding_error(self) -> ModelError:
        return ModelError(
            f"The model encodes or standardises {quoted(self._names) or 'its rows'} using all the "
            "rows that it is passed, so the new rows cannot get the encoding that the fitted rows "
            "had. Compute the codes, means, scales or knots once, outside the model, and pass them "
            "as arguments. Give any new group a site of its own."
        )


def _create_coupling_error(names: list[str], cause: str) -> ModelError:
    return ModelError(
        f"Latent site {quoted(names)} has an entry for each row and {cause}, so it cannot be "
        "drawn for unrelated rows. To forecast, pass the fitted rows and then the new ones. For "
        "the fitted rows at other predictor values, use predict_same_units."
    )


def _try_evaluate(program: FeatureProgram, point: Values, row_latents: Collection[str]) -> Features:
    """No features if a solver or callback raises, as one may on times that are out of order."""
    try:
        return program.evaluate(point, row_latents)
    except RuntimeError:
        return {}


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _is_close(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    tolerance = 1e-9 * np.abs(y).max(0, initial=0.0, where=np.isfinite(y))
    return np.isclose(x, y, rtol=0, atol=tolerance, equal_nan=True)


def _find_row_axis(shape: tuple[int, ...], longer: tuple[int, ...]) -> int | None:
    """The only axis on which the shapes differ."""
    axes = [
        axis for axis, sizes in enumerate(zip(shape, longer, strict=False)) if len({*sizes}) > 1
    ]
    return axes[0] if len(axes) == 1 and len(shape) == len(longer) else None


def _align_features(runs: list[Features]) -> Iterator[tuple[Any, int, list[Any]]]:
    """Each feature with one row axis, as a matrix for each run, or None if its columns differ.

    The first two runs differ in their number of rows, which shows the row axis.
    """
    for key, first in runs[0].items():
        if first.size and all(key in run for run in runs):
            axis = _find_row_axis(first.shape, runs[1][key].shape)
            if axis is not None and (matrix := _get_rows(runs[0], key, axis)) is not None:
                yield key, axis, [matrix, *(_get_rows(x, key, axis, matrix) for x in runs[1:])]


def _get_rows(
    features: Features | None, key: Hashable, axis: int, example: np.ndarray | None = None
) -> np.ndarray | None:
    """A feature as a matrix of rows, if it exists and has the columns of ``example``."""
    if features is None or key not in features or features[key].ndim <= axis:
        return None
    array = np.moveaxis(features[key], axis, 0)
    matrix = array.reshape(len(array), np.prod(array.shape[1:], dtype=int)).astype(
        np.result_type(array, float), copy=False
    )
    return matrix if example is None or matrix.shape[1] == example.shape[1] else None
