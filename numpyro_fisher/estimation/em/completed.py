"""The joint density of a model's data and hidden values, on the scales chosen for its scores."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.estimation.em.completion import Completion, Point
from numpyro_fisher.expectation.joint import Density, Hidden, Joint
from numpyro_fisher.expectation.units import changed_terms
from numpyro_fisher.model.faults import bad_arguments
from numpyro_fisher.model.fields import Field
from numpyro_fisher.scoring import predictive, shape
from numpyro_fisher.scoring.columns import Supports


class Completed:
    """The joint density of a completion on its chosen scales, with ``joint`` for EM."""

    def __init__(self, completion: Completion, *, standardize: bool, supports: Supports) -> None:
        terms, copies = completion.read(standardize=standardize, supports=supports)
        self.completion, self.terms, self._copies = completion, terms, [x[:3] for x in copies]
        position, flat, _ = terms.subject.example
        self._spans, parts, self.gaps = {}, [flat], {}
        for i, (field, placed) in enumerate(zip(terms.fields, terms.placed, strict=True)):
            if field.missing is not None:
                start = sum(map(len, parts))
                self._spans[i] = slice(start, start + placed.at.size)
                self.gaps[i] = _gap(field, start, placed.at.shape)
                parts.append((placed.at - _origin(field)).ravel())
        self._num_latent = len(flat)
        masks = {field.name: field.missing for field in terms.fields if field.missing is not None}
        self.joint = Joint(
            density=lambda *point: partial(self._parts, with_w=False)(*point)[1],
            parts=self._parts,
            shared=(terms.shared(), masks, [x[3] for x in copies]),
            parameters=completion.parameters,
            hidden=[*completion.sites, *self.gaps.values()],
            example=(position, np.concatenate(parts)),
            num_rows=len(terms.counts),
            is_normalised=not completion.model.survey.unnormalized,
            has_true_priors=self._has_true_priors(),
            mixed_w=self._mixed_w,
        )
        self.dropped: list[int] = []  # fields whose gaps nothing reads, and that EM leaves out
        self._refuse_unsupported()

    def compile(self) -> Density:
        density = Density(self.joint)
        self._fill_ignored(density)
        self._drop_unread_gaps(density)
        return density

    def complete(self, position: Any, hidden: Any, shared: Any) -> tuple[Point, Any, list[Any]]:
        """The point and the arrays that ``Terms`` takes, then each field's values and Jacobian."""
        ((data, placed, weights, links), masks, positions), terms = shared, self.terms
        placed, data = list(placed), list(data)
        for i, span in self._spans.items():
            origin = placed[i].lower if np.any(_origin(terms.fields[i])) else 0.0
            placed[i] = placed[i]._replace(at=hidden[span].reshape(placed[i].at.shape) + origin)
        constrained = [
            scale.constrain(x, x.at) for scale, x in zip(terms.scales, placed, strict=True)
        ]
        values = {terms.fields[i].name: constrained[i][0] for i in self._spans}
        for (i, name, column), where in zip(self._copies, positions, strict=True):
            new, is_gap = (
                x.reshape(len(where), -1)[:, column] for x in (values[name], masks[name])
            )
            flat = data[i].ravel()
            data[i] = flat.at[where].set(jnp.where(is_gap, new, flat[where])).reshape(data[i].shape)
        links = terms.links.updated(links, {i: data[i] for i, _, _ in self._copies}, values)
        point = Point(position, hidden[: self._num_latent], values)
        return point, (tuple(data), placed, weights, links), constrained

    def _parts(
        self, position: Any, hidden: Any, shared: Any, with_w: bool = True
    ) -> tuple[Any, Any, Any]:
        terms = self.terms
        point, arrays, constrained = self.complete(position, hidden, shared)
        sites = terms.trace(point, arrays)
        with numpyro.validation_enabled(False):
            own = [
                (field.log_terms(sites, values) / (len(values) if field.is_one_event else 1))
                + jacobian
                for field, (values, jacobian) in zip(terms.fields, constrained, strict=True)
            ]
            density = [
                terms.rows(own, arrays[2]),
                *self.completion.latent_terms(sites, point.latents),
            ]
        w = terms.w(point, arrays, sites, None)[0] if with_w else None
        if with_w and (classes := self._classes):
            weights = [x * (i in classes) for i, x in enumerate(arrays[2])]
            w += terms.rows(own, weights)
        return w, jnp.concatenate(density), self.completion.parameters.flat_values(sites)

    @property
    def _classes(self) -> list[int]:
        """Discrete predictors with gaps, whose likelihood counts as that of a latent class does.

        Their W is blind to the share of a class that the response tells apart from the rest.
        """
        terms, unnormalized = self.terms, self.completion.model.survey.unnormalized
        parents = [i for i in self.gaps if terms.fields[i].is_discrete and i in terms.links.of]
        return [i for i in parents if terms.fields[i].name not in unnormalized]

    def features(self, position: Any, hidden: Any, shared: Any) -> list[Any]:
        """For each field, the arrays whose means give W of a mixture over hidden values."""
        terms, (point, arrays, _) = self.terms, self.complete(position, hidden, shared)
        sites = terms.trace(point, arrays)
        return [
            terms.visit(i, predictive.features, point, arrays, sites)[0]
            for i in range(len(terms.fields))
        ]

    def weighted(self, features: list[Any], shares: Any) -> list[Any]:
        """The features, times the share of each row's term."""
        found = []
        for field, pair in zip(self.terms.fields, features, strict=True):
            start = self.terms.block_starts[len(field.values)]
            own = shares[start : start + len(field.values)]
            found.append(tuple(own.reshape(-1, *(1,) * (x.ndim - 1)) * x for x in pair))
        return found

    def _mixed_w(self, position: Any, states: Any, shares: Any, shared: Any) -> jax.Array:
        each = jax.vmap(lambda h, s: self.weighted(self.features(position, h, shared), s))(
            states, shares
        )
        means = zip(
            jax.tree.map(lambda x: x.sum(0), each), predictive.pair_weights(self.terms), strict=True
        )
        return self.terms.rows(
            [predictive.w_of_means(a, b, pairs).sum(-1) for (a, b), pairs in means], shared[0][2]
        )

    def _has_true_priors(self) -> bool:
        terms, survey = self.terms, self.completion.model.survey
        if not (survey.unnormalized and self._num_latent):
            return True
        if survey.discrete or set(survey.unnormalized) & set(self.completion.latent_names):
            return False
        before = terms.subject.example
        after = before._replace(latents=before.latents + 1e-4 * np.cos(np.arange(self._num_latent)))
        indices = [i for i, field in enumerate(terms.fields) if field.name in survey.unnormalized]
        return all(shape.only_shifts(terms, i, before, after) for i in indices)

    def _refuse_unsupported(self) -> None:
        terms, unnormalized = self.terms, self.completion.model.survey.unnormalized
        for field in terms.fields:
            if not np.isin(field.weights, (0, 1)).all():
                raise ModelError(
                    f"Site {field.name!r} has a scale, which has no one meaning for hidden values. "
                    "Repeat its rows instead."
                )
        for name, point in terms.links.factor_reads().items():
            if point.latents:
                raise ModelError(
                    f"Site {name!r} is a factor on latent variables, which leaves their density "
                    "without its constant. Put that term in their prior, using Unnormalized."
                )
        for i in self.gaps if unnormalized else ():
            field, given = terms.fields[i], terms.links.given[i]
            if "held" in given or ("past" in given and field.name in unnormalized):
                raise ModelError(
                    f"The gaps in {field.name!r} feed the Unnormalized site "
                    f"{quoted(unnormalized)}, whose unknown constant would then decide their "
                    "distribution. Put them in one Unnormalized event, or drop those rows."
                )

    def _fill_ignored(self, density: Density) -> None:
        pair = np.stack([self.joint.example[1]] * 2)
        before = density(pair)[0]
        rows = before[0, : self.joint.num_rows]
        where = bad_arguments(self.terms.subject.model.bound)
        if np.isnan(rows).any() and (
            where or any(np.isnan(np.asarray(x)).any() for x in density.program.constants)
        ):
            raise ModelError(
                f"Row {np.isnan(rows).argmax()} of {quoted(f.name for f in self.terms.fields)} has "
                f"a predictor that is missing{where}, and that the model does not describe. Give "
                "it a distribution, as in x = numpyro.sample('x', ..., obs=x), and compute with "
                "the x that is returned. Or drop those rows."
            )
        density.fills_gaps = True
        density.share(self.joint.shared, self.joint.example[0])
        density.fills_gaps = np.array_equal(density(pair)[0], before, equal_nan=True)

    def _drop_unread_gaps(self, density: Density) -> None:
        """A missing response says nothing, so it is left out and simulated afterwards."""
        joint, survey = self.joint, self.completion.model.survey
        (data, placed, weights, links), *rest = joint.shared
        for i, gap in self.gaps.items():
            field = self.terms.fields[i]
            is_whole = (field.gaps.all(-1) == field.gaps.any(-1)).all() and not field.is_one_event
            is_endless = field.is_discrete and (
                field.family == "multinomial" or np.isinf(field.upper).any()
            )
            is_plain = field.name not in survey.unnormalized and field is self.terms.declared[i]
            # Imputing the response of a modelled predictor makes the equations those of one event.
            is_joint = any(i in link.children for link in self.terms.links.of.values())
            if is_whole and is_plain and (is_endless or not is_joint):
                fewer = [*weights[:i], weights[i] * ~field.gaps[..., 0], *weights[i + 1 :]]
                density.share(((data, placed, fewer, links), *rest), joint.example[0])
                if not changed_terms(density, joint.example[1], gap, True).any():
                    weights = fewer
                    self.dropped.append(i)
                    continue
            if is_endless:
                raise ModelError(
                    f"Site {field.name!r} has gaps in counts that other terms depend on, and they "
                    "cannot be summed out. Give it a finite support, or drop those rows."
                )
        kept = [
            site for site in joint.hidden if all(site is not self.gaps[i] for i in self.dropped)
        ]
        self.joint = replace(joint, shared=((data, placed, weights, links), *rest), hidden=kept)
        density.share(self.joint.shared, joint.example[0])


def _origin(field: Field) -> Any:
    """Discrete hidden values are counted from 0."""
    return field.lower if field.is_discrete and np.isfinite(field.lower).all() else 0.0


def _gap(field: Field, start: int, shape: tuple[int, ...]) -> Hidden:
    is_gap = (
        field.gaps if field.gaps.shape == shape else np.broadcast_to(field.gaps[..., :1], shape)
    )
    levels: Any = 0
    if field.is_discrete:  # unbounded counts get levels only so that they can be probed
        spans = np.minimum(field.upper - field.lower + 1, 1e6)
        levels = np.broadcast_to(spans, shape)[is_gap].astype(int)
    return Hidden(field.name, start + np.flatnonzero(is_gap), np.nonzero(is_gap)[0], levels, False)
