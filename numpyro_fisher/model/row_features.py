"""The values that a model computes for its rows, for comparing runs on different arguments."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers

from numpyro_fisher.core import dataflow, jaxprs
from numpyro_fisher.core.compilation import Program
from numpyro_fisher.core.devices import to_host
from numpyro_fisher.core.interpreter import evaluate_jaxpr
from numpyro_fisher.model import replay
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.replay import Message
from numpyro_fisher.model.sites import Survey, is_data

Features = dict[Hashable, np.ndarray]


class FeatureProgram:
    """A trace of the model in which a fitted latent may have any shape.

    Its features are the parameters of each site's distribution, and the arrays that the model
    derives from the data alone before it combines them with latents.
    """

    def __init__(self, bound: BoundModel, survey: Survey) -> None:
        self.latent_shapes: dict[str, tuple[int, ...]] = {}
        self.event_ranks: dict[str, int] = {}  # without axes that to_event adds
        self.factor_names: list[str] = []
        self._data = bound.data

        def read_parameters(latents: Mapping[str, jax.Array], data: Any) -> dict[str, Any]:
            def choose_value(site: Message, step: Any) -> Any:
                if site["is_observed"] or site["name"] not in latents:
                    return None
                value = latents[site["name"]] if step is None else latents[site["name"]][step]
                shape = site["kwargs"]["sample_shape"] + site["fn"].shape()
                pairs = zip(value.shape, shape, strict=True)
                first = tuple(slice(None if old == new else 1) for old, new in pairs)
                return jnp.broadcast_to(value[first], shape)

            with handlers.seed(rng_seed=0):
                sites = replay.trace(lambda: bound.run(data), choose_value, replay.any_value)
            parameters = {}
            for name, site in sites.items():
                if name in latents:
                    self.latent_shapes[name] = jnp.shape(site["value"])
                    self.event_ranks[name] = replay.innermost(site["fn"]).event_dim
                if site["type"] == "sample":
                    leaves = jax.tree.leaves(site["fn"])
                    parameters[name] = [x for x in leaves if replay.is_known(x) or _is_array(x)]
                    if site["is_observed"] and not is_data(site):
                        self.factor_names.append(name)
            return parameters

        point = {name: np.zeros(site.shape, site.dtype) for name, site in survey.latent.items()}
        self._program = Program(read_parameters, point, self._data)

    @cached_property
    def parents(self) -> dict[str, list[str]]:
        """The latents that each site's distribution depends on."""
        return self._program.points_read()

    def factorizes_matrix(self, size: int) -> bool:
        def is_cholesky(equation: Any) -> bool:
            return equation.primitive.name == "cholesky" and size in equation.invars[0].aval.shape

        return jaxprs.contains(self._program.jaxpr, is_cholesky)

    def evaluate(self, latents: Mapping[str, np.ndarray], row_latents: Collection[str]) -> Features:
        """The features, without those of factors and of the priors of the other latents."""
        program, omitted = self._program, {*latents, *self.factor_names} - set(row_latents)
        keys = [(path[0].key, path[1].idx) for path, _ in jax.tree.leaves_with_path(program.output)]
        is_kept = [name not in omitted for name, _ in keys]
        jaxpr = dce_jaxpr(program.jaxpr, is_kept, instantiate=True)[0]
        values = jax.tree.leaves(dict(latents))
        data = [to_host(x) for x in self._data]
        outputs = evaluate_jaxpr(jaxpr, [*program.constants, *values, *data])
        kept = (key for key in keys if key[0] not in omitted)
        features: Features = dict(zip(kept, map(np.asarray, outputs), strict=True))

        def is_mixed(node: dataflow.Node) -> bool:
            return any(node.operands) and not all(node.operands)

        inputs = [*program.constants, *[None] * len(values), *data]
        counts: Counter[Hashable] = Counter()
        for node in dataflow.find_nodes(jaxpr, inputs, is_mixed, unroll_scans=False):
            for index, (operand, atom) in enumerate(
                zip(node.operands, node.equation.invars, strict=True)
            ):
                if operand and _is_array(atom.aval) and atom.aval.shape:
                    key = (*dataflow.find_source_line(node.caller), node.equation.primitive, index)
                    features[key, counts[key]] = np.asarray(operand.evaluate())
                    counts[key] += 1
        return features


def _is_array(value: Any) -> bool:
    return isinstance(getattr(value, "dtype", None), np.dtype)
