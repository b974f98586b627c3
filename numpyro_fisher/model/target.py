"""The compiled posterior density that every fit, check and sampler calls."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core import jaxprs
from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.devices import place
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.core.progress import Progress
from numpyro_fisher.model.centring import Centring
from numpyro_fisher.model.coordinates import Chart, fixer, unconstrained
from numpyro_fisher.model.density import Model, Point
from numpyro_fisher.model.observations import MOST_VALUES
from numpyro_fisher.search.space import SearchSpace

BATCH_SIZE = 32
WIDE = 5000  # dimensions, past which moving arrays about costs more than compiling
_MOST_DIMENSIONS = 200_000
_COSTLY, _SPECIAL_COST = 250_000, 150  # an evaluation, and a log gamma with its gradient
_WATCHED_DERIVED = 128  # deterministic values kept with each draw, for the checks


class Draws(NamedTuple):
    """Points with what the model says of them, one in each row."""

    position: np.ndarray  # (count, dim), unconstrained
    log_density: np.ndarray  # (count,); -inf outside the support, NaN where the model fails
    score: np.ndarray  # (count, dim)
    watched: np.ndarray  # (count, width): constrained latents, then some deterministic values

    @property
    def usable(self) -> np.ndarray:
        return np.isfinite(self.log_density)

    def take(self, rows: Any) -> Draws:
        return Draws(*(field[rows] for field in self))

    def usable_batch(self) -> Draws:
        """One batch of the usable rows, repeated if need be."""
        return self.take(np.resize(np.flatnonzero(self.usable), BATCH_SIZE))

    @staticmethod
    def join(*parts: Draws) -> Draws:
        return Draws(*map(np.concatenate, zip(*parts, strict=True)))


class Probe(NamedTuple):
    """What choosing a centring needs to know of some points. Each array is (count, dim)."""

    usable: np.ndarray  # (count,)
    score: np.ndarray  # of each recentred latent's own value, with later coordinates held
    plain: np.ndarray  # the points in NumPyro's own coordinates
    prior_pull: np.ndarray
    prior_variance: np.ndarray


def at_rest(function: Any, position: jax.Array) -> Point:
    nudge = function.program.point.nudge
    return Point(position, None if nudge is None else jnp.zeros_like(position))


def _with_probes(function: Any) -> Callable[[Any], Any]:
    def packed(position: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        point = at_rest(function, position)
        (value, (values, probes)), score = jax.value_and_grad(function, has_aux=True)(point)
        probes = [jnp.stack([score.nudge, *probes])] if probes else []
        return jnp.concatenate([value[None], score.position, *values]), probes

    return packed


def _with_score(function: Any) -> Callable[[Any], Any]:
    return lambda position: (_with_probes(function)(position)[0], [])


def _values_only(function: Any) -> Callable[[Any], Any]:
    return lambda position: jnp.concatenate(function(at_rest(function, position))[1][0])


def _count_real_values(site: Any) -> int:
    return site.size * (2 if site.dtype.kind == "c" else 1)


class Target:
    """A model's posterior over the coordinates in use. Use it inside ``float64()``."""

    def __init__(self, model: Model, program: Program, progress: Progress | None = None) -> None:
        self.model, self.program = model, program
        self.progress = progress or Progress()
        self.evaluations = 0
        self._failure_count = 0  # of the program's callbacks, when a batch was last unpacked
        self.steps: list[tuple[int, int, float]] = []  # of fits: start, evaluations, divergence
        survey = self.model.survey
        self.chart, self.data = model.first_chart(program), self.model.bound.data
        self._placed_data = place(self.data)
        # In a wide model the probes would slow every call by more than their own compilation takes.
        self._compiled = self._batched(_with_score if survey.dim > WIDE else _with_probes)
        self._probing = None if survey.dim > WIDE else self._compiled
        self.has_large_data = self._compiled.has_large_data
        self.work = self._compiled.work // BATCH_SIZE  # numbers computed in one evaluation
        self.cost = jaxprs.work(program.jaxpr, _SPECIAL_COST)
        self.is_costly = self.has_large_data or self.cost > _COSTLY  # beside compiling again
        self._free: Any = slice(0, survey.dim)
        self.owners = survey.owners()

        sizes = [_count_real_values(site) for site in survey.returned.values()]
        latent, self._width = sum(sizes[: len(survey.latent)]), sum(sizes)
        count = min(self._width - latent, _WATCHED_DERIVED)
        derived = np.linspace(latent, self._width - 1, count).round().astype(int)
        watched = np.concatenate([np.arange(latent), derived])
        self.watched_owners = np.repeat(list(survey.returned), sizes)[watched]
        self._watched = slice(None) if len(watched) == self._width else watched

    @property
    def dim(self) -> int:
        return len(self.owners)

    @property
    def is_recentred(self) -> bool:
        return bool(self.chart.centring and self.chart.centring.is_on)

    @property
    def shared(self) -> Any:
        """The program's shared argument, with the data on the device."""
        return self.chart, self._placed_data

    @property
    def free_coordinates(self) -> np.ndarray | None:
        """Where positions lie in the model's whole flat vector, if not in all of it."""
        return None if isinstance(self._free, slice) else self._free

    def refuse_oversized(self, num_samples: int) -> None:
        """Refuse at once what would otherwise run out of memory after a long wait."""
        survey = self.model.survey
        if survey.dim > _MOST_DIMENSIONS:
            largest = max(survey.latent.values(), key=lambda site: site.size)
            raise ModelError(
                f"The latents have {survey.dim:,} dimensions ({largest.size:,} in "
                f"{largest.name!r}), and the limit is {_MOST_DIMENSIONS:,}. Integrate some out."
            )
        if self._width * num_samples > MOST_VALUES:
            largest = max(survey.returned.values(), key=lambda site: site.size)
            raise ModelError(
                f"{num_samples:,} draws would take {8e-9 * self._width * num_samples:.0f} GB, "
                f"mostly for site {largest.name!r}, and the limit is {8e-9 * MOST_VALUES:.0f} GB. "
                "Lower num_samples, or do not record that value with numpyro.deterministic."
            )

    def configure(self, chart: Chart, data: Any = None) -> None:
        """Change the coordinates, or the data's values, without compiling again."""
        self.chart = chart
        if data is not None:
            self.data, self._placed_data = data, place(data, self._compiled.layout)
        self._compiled.share((chart, self._placed_data))

    def recentre(self, precision: np.ndarray, pull: np.ndarray) -> None:
        centring = Centring(np.True_, self.embed(precision), self.embed(pull))
        self.configure(self.chart._replace(centring=centring))

    def frozen(self) -> Target:
        """A copy that keeps these coordinates, whatever becomes of this one's."""
        frozen = copy.copy(self)
        frozen._compiled, frozen._probing = copy.copy(self._compiled), copy.copy(self._probing)
        return frozen

    def as_written(self) -> Target:
        """A copy with no latent recentred."""
        plain = self.frozen()
        plain.configure(self.chart._replace(centring=self.model.first_chart(self.program).centring))
        return plain

    def pin_unused(self) -> None:
        """Leave out of every position the entries that the chart marks as not in use."""
        self._free = np.flatnonzero(self.chart.in_use)
        self.owners = self.model.survey.owners()[self._free]

    def restrict(self, full: np.ndarray) -> np.ndarray:
        return full[..., self._free]

    def embed(self, positions: np.ndarray) -> np.ndarray:
        """Positions in the model's whole flat vector, with zeros where it is pinned."""
        if isinstance(self._free, slice):
            return positions
        full = np.zeros((*positions.shape[:-1], self.model.survey.dim))
        full[..., self._free] = positions
        return full

    def embed_gaussian(self, gaussian: Gaussian) -> Gaussian:
        """A Gaussian on the model's whole flat vector, standard where that is pinned."""
        pinned = 1 - self.embed(np.ones(self.dim))
        factor = self.embed(gaussian.factor)
        if gaussian.is_dense:
            return Gaussian(self.embed(gaussian.mean), self.embed(factor.T).T + np.diag(pinned))
        axes = self.embed(gaussian.axes.T).T if gaussian.is_low_rank else None
        return Gaussian(self.embed(gaussian.mean), factor + pinned, axes, gaussian.spreads)

    def restrict_gaussian(self, gaussian: Gaussian) -> Gaussian:
        factor = self.restrict(gaussian.factor)
        factor = self.restrict(factor.T).T if gaussian.is_dense else factor
        axes = self.restrict(gaussian.axes.T).T if gaussian.is_low_rank else None
        return Gaussian(self.restrict(gaussian.mean), factor, axes, gaussian.spreads)

    def positions_of(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """The inverse of ``values`` with no latent recentred."""
        survey = self.model.survey
        for name, site in survey.latent.items():
            if name not in values or values[name].shape[1:] != site.shape:
                raise ModelError(
                    f"The model has a latent site {name!r} of shape {site.shape}, and the draws do "
                    "not. Pass the model and the arguments that they were drawn with."
                )
        latents = {name: np.asarray(values[name], float) for name in survey.latent}

        def position(point: Any, shared: Any) -> jax.Array:
            return unconstrained(survey, self.model.trace(fixer(point), shared[1]), shared[0])

        shared = (self.chart, self.data)
        program = Program(position, {name: x[0] for name, x in latents.items()}, shared)
        return self.restrict(Batched(program, shared, 8 * BATCH_SIZE)(latents))

    def locate(self, values: Mapping[str, np.ndarray]) -> Draws:
        """Any draws, evaluated."""
        draws = self.evaluate(positions := self.positions_of(values))
        if not draws.usable.all():
            blamed = self.owners[~np.isfinite(positions).all(0)].tolist() or self.owners.tolist()
            raise ModelError(
                f"The model has no finite density at {(~draws.usable).sum():,} of the draws. Check "
                f"that those of {quoted(blamed)} are constrained values, inside their support."
            )
        return draws

    def evaluate(self, positions: np.ndarray, *, keep_scores: bool = True) -> Draws:
        full = self.embed(positions)
        if len(positions) == BATCH_SIZE:
            return self._unpack(positions, np.asarray(self._compiled.run(full)[0]))
        widths = ((), (self.dim * keep_scores,), self.watched_owners.shape)
        whole = Draws(positions, *(np.empty((len(positions), *width)) for width in widths))
        for rows, (packed, _) in self._compiled.batches(full):
            _, whole.log_density[rows], score, whole.watched[rows] = self._unpack(
                positions[rows], packed
            )
            whole.score[rows] = score[:, : whole.score.shape[1]]
        return whole

    def compute_value_and_grad(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density, -inf wherever it or the score is not finite, and the score."""
        draws = self.evaluate(positions)
        return np.where(draws.usable, draws.log_density, -np.inf), draws.score

    def compute_conditional(
        self, position: np.ndarray, indices: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same as a function of ``values``, which replace ``position[indices]``."""
        positions = np.tile(position, (len(values), 1))
        positions[:, indices] = values
        log_density, score = self.compute_value_and_grad(positions)
        return log_density, score[:, indices]

    def get_search_space(self) -> SearchSpace:
        return self.model.survey.get_search_space(self.free_coordinates)

    def probe(self, positions: np.ndarray) -> Probe:
        self._probing = self._probing or self._batched(_with_probes)
        self._probing.inputs = self._compiled.inputs
        packed, (probes,) = self._probing(self.embed(positions))
        usable = self._unpack(positions, packed).usable & np.isfinite(probes.sum((1, 2)))
        return Probe(usable, *self.restrict(probes).swapaxes(0, 1))

    def count(self, evaluations: int) -> None:
        self.evaluations += evaluations
        self.progress.advance(evaluations)

    def raw_log_density(self, positions: np.ndarray) -> np.ndarray:
        """The log density of one batch, kept even where the score is not finite."""
        return np.asarray(self._compiled.run(self.embed(positions))[0])[:, 0]

    def values(self, positions: np.ndarray, watched: np.ndarray) -> dict[str, np.ndarray]:
        """Each latent and deterministic site's constrained values.

        ``watched`` saves computing them again, and may be empty.
        """
        sites = self.model.survey.returned
        ends = np.cumsum([_count_real_values(site) for site in sites.values()])
        count = len(positions)
        values = {name: np.empty((count, site.size), site.dtype) for name, site in sites.items()}
        parts: Any = [(slice(None), watched)]
        is_complete = watched.shape == (count, self._width)
        if not is_complete and (self.is_costly or self.dim > WIDE):
            parts = self._batched(_values_only).batches(self.embed(positions))  # with no likelihood
        elif not is_complete:
            batches = self._compiled.batches(self.embed(positions))
            parts = ((rows, packed) for rows, (packed, _) in batches)
        for rows, packed in parts:
            columns = np.split(packed[:, packed.shape[1] - self._width :], ends[:-1], axis=1)
            for value, column in zip(values.values(), columns, strict=True):
                value.view(value.real.dtype)[rows] = column
        return {name: values[name].reshape(count, *site.shape) for name, site in sites.items()}

    def _batched(self, transform: Callable[[Any], Any]) -> Batched:
        shared, position = self.shared, self.program.point.position
        return Batched(self.program, shared, BATCH_SIZE, transform, position)

    def _unpack(self, positions: np.ndarray, packed: np.ndarray) -> Draws:
        self.count(len(positions))
        split = packed.shape[1] - self._width
        value, score = packed[:, 0], packed[:, 1:split][:, self._free]
        if not np.isfinite(value.sum() + score.sum()):
            sound = np.isfinite(value + score.sum(1)) | (value == -np.inf)
            has_raised = self.program.callback_failures.count > self._failure_count
            value = np.where(sound, value, -np.inf if has_raised else np.nan)
        self._failure_count = self.program.callback_failures.count
        if not isinstance(self._watched, slice):  # let go of the wide buffer
            value, score = value.copy(), score.copy()
        return Draws(positions, value, score, packed[:, split:][:, self._watched])
