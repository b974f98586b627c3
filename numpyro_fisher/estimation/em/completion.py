"""A model's data with its gaps filled and its latents given, as a function of those values."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro

from numpyro_fisher.core import jaxprs
from numpyro_fisher.core.compilation import Program
from numpyro_fisher.expectation.joint import Hidden, separate_terms
from numpyro_fisher.model import replay
from numpyro_fisher.model.coordinates import constrainer, plain_chart
from numpyro_fisher.model.density import Model
from numpyro_fisher.model.fields import Field, Subject, read_fields
from numpyro_fisher.model.links import find_column
from numpyro_fisher.model.replay import Message, Trace
from numpyro_fisher.scoring.columns import Supports
from numpyro_fisher.scoring.terms import Terms


class Point(NamedTuple):
    position: Any
    latents: Any  # flat: the continuous ones, unconstrained, and then the discrete ones
    values: dict[str, Any]  # the rows of each field that has gaps


class Completion:
    """The hidden vector holds the latents, and then every entry of each field that has gaps.

    Its length therefore stays the same for new data, and nothing is compiled again.
    """

    def __init__(
        self, model: Model, latents: list[str], examples: np.ndarray, rng: np.random.Generator
    ) -> None:
        survey, self.model = model.survey, model
        self.parameters = survey.keeping(survey.latent.keys() - latents)
        self._latents, self.latent_names = survey.keeping(latents), latents
        self.sites, self._size = [], 0
        shapes = {name: block.shape for name, block in self._latents.blocks.items()}
        for name, site in (self._latents.latent | survey.discrete).items():
            free = shapes.get(name, site.shape)
            self.sites.append(Hidden.of_latent(site, self._size, free, survey.levels.get(name, 0)))
            self._size += math.prod(free)
        flat = rng.normal(0, 0.3, (len(examples), self._size))
        for hidden in (hidden for hidden in self.sites if hidden.levels):
            flat[:, hidden.coordinates] = rng.integers(
                hidden.levels, size=flat[:, hidden.coordinates].shape
            )
        self._gappy: dict[str, Field] = {}
        self._examples = Point(examples, flat, {})
        self.fields = read_fields(Subject(model, self._chooser, self._examples), rng)
        self._gappy = {field.name: field for field in self.fields if field.missing is not None}

    @property
    def is_needed(self) -> bool:
        return bool(self.sites or self._gappy)

    def read(self, *, standardize: bool, supports: Supports) -> tuple[Terms, list[Any]]:
        bound, count = self.model.bound, len(self._examples.position)
        copies, data = self._find_copies(), [np.array(x) for x in bound.data]
        for i, name, column, positions in copies:
            field = self._gappy[name]
            gaps = (
                np.isnan(data[i].flat[positions])
                & field.gaps.reshape(len(positions), -1)[:, column]
            )
            data[i].flat[positions[gaps]] = field.values.reshape(len(positions), -1)[gaps, column]
        values = {
            n: np.broadcast_to(f.values, (count, *f.values.shape)) for n, f in self._gappy.items()
        }
        filled = Model(bound.with_data(data), self.model.survey)
        subject = Subject(
            filled, self._chooser, self._examples._replace(values=values), tuple(self.latent_names)
        )
        terms = Terms(subject, self.fields, standardize=standardize, supports=supports)
        return terms, copies

    def latent_terms(self, sites: Trace, flat: Any) -> list[jax.Array]:
        blocks = self._latents.blocks
        free = {name: flat[block.span].reshape(block.shape) for name, block in blocks.items()}
        return [separate_terms(sites[site.name], free.get(site.name)) for site in self.sites]

    def _find_copies(self) -> list[tuple[int, str, int, np.ndarray]]:
        """Where the model's arguments hold a column with gaps: it may read them as predictors."""
        found = []
        for i, array in enumerate(self.model.bound.data):
            if array.dtype.kind != "f" or not np.isnan(array).any():
                continue
            for name, field in self._gappy.items():
                is_known = (field.weights[..., None] > 0) & ~field.gaps
                columns = (x.reshape(len(x), -1).T for x in (field.values, is_known, field.gaps))
                for column, (values, known, gaps) in enumerate(zip(*columns, strict=True)):
                    runs = find_column(array, values, known) if gaps.any() else []
                    found += [
                        (i, name, column, x) for x in runs if np.isnan(array.flat[x[gaps]]).all()
                    ]
        examined = self._examined_for_nan() if found else set()
        return [copy for copy in found if copy[0] not in examined]

    def _examined_for_nan(self) -> set[int]:
        """The arguments that keep their gaps, as the model looks for them with ``jnp.isnan``."""
        values = {name: field.values for name, field in self._gappy.items()}
        point = Point(self._examples.position[0], self._examples.latents[0], values)
        data = self.model.bound.data
        found: set[int] = set()

        def terms(point: Point, data: Any) -> list[jax.Array]:
            sites = self.model.trace(self._chooser(point), data)
            return [field.log_terms(sites, field.values) for field in self.fields]

        def visit(primitive: str, operands: list[frozenset[int]], _: Any) -> None:
            if primitive in ("ne", "is_finite") and all(x and -1 not in x for x in operands):
                found.update(*operands)

        with numpyro.validation_enabled(False):
            program = Program(terms, point, data)
        labels = [
            *[()] * len(program.constants),
            *[(-1,)] * len(jax.tree.leaves(point)),
            *zip(range(len(data))),
        ]
        jaxprs.propagate(program.jaxpr, [frozenset(x) for x in labels], visit)
        return found

    def _chooser(self, point: Point) -> Callable[[Message, Any], Any]:
        survey, gappy = self.model.survey, self._gappy
        choosers = [
            constrainer(own, flat, plain_chart(len(flat)))
            for own, flat in ((self.parameters, point.position), (self._latents, point.latents))
        ]
        spans = {site.name: site.coordinates for site in self.sites if site.levels}
        aliases = {alias: name for name in point.values for alias in gappy[name].aliases}

        def choose(site: Message, step: Any) -> Any:
            name = site["name"]
            if name in spans:
                flat = point.latents[spans[name][0] : spans[name][-1] + 1]
                value = flat.reshape(survey.discrete[name].shape).astype(int)
                return replay.lowest_value(site["fn"]) + (value if step is None else value[step])
            if name in aliases:
                value = gappy[aliases[name]].to_site(point.values[aliases[name]])
                return value if step is None else value[step]
            return choosers[name in self._latents.blocks](site, step)

        return choose
