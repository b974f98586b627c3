"""A handler for ``param`` sites: their fitted values, and the initial values of network modules."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpyro import handlers

from numpyro_fisher.model import replay
from numpyro_fisher.model.replay import Message, Trace


class ParameterValues(replay.NestedHandler):
    """Gives each ``param`` array its value in ``fitted``, or else leaves its initial value.

    ``numpyro.module`` and ``flax_module`` first read a param that has no initial value. If they
    get None, they initialise it and discard whatever a handler substitutes. So the first read
    gets the initial value from a separate run of the model, ``run_model``.
    """

    def __init__(self, fitted: Mapping[str, Any], run_model: Callable[[], None]) -> None:
        super().__init__()
        self._fitted, self._run_model = replay.named_arrays(fitted), run_model
        self._has_initialized_module = False

    def process_site(self, msg: Message, name: str) -> None:
        if msg["type"] not in ("param", "mutable") or msg["value"] is not None:
            return
        has_no_initial_value = len(msg["args"]) == 1 and msg["args"][0] is None
        if has_no_initial_value and (msg["type"] == "param" or self._has_initialized_module):
            self._has_initialized_module = True
            initial_value = self._initial_sites.get(name, msg)["value"]
            msg["args"] = (jax.tree.map(lambda x: x, initial_value),)  # modules mutate containers
        if msg["type"] == "param" and self._fitted:
            initial_value = msg["fn"](*msg["args"], **msg["kwargs"])
            arrays = replay.named_arrays({name: initial_value})
            # Copies, because JAX remembers the precision at which it first saw a NumPy array.
            leaves = [np.array(self._fitted[n]) if n in self._fitted else arrays[n] for n in arrays]
            msg["value"] = jax.tree.unflatten(jax.tree.structure(initial_value), leaves)

    @cached_property
    def _initial_sites(self) -> Trace:
        def choose_value(site: Message) -> Any:
            is_latent = site["type"] == "sample" and site["value"] is None
            return replay.any_value(site) if is_latent else None

        shapes: dict[str, Any] = {}
        with (
            handlers.block(),
            handlers.trace() as sites,
            handlers.seed(rng_seed=0),
            handlers.substitute(substitute_fn=choose_value),
            _ShapeRecorder(shapes),
        ):
            self._run_model()
        for name, site in sites.items():
            if name in shapes and site.get("_control_flow_done"):
                site["value"] = replay.take_first_step(site["value"], shapes[name])
        return sites


class _ShapeRecorder(replay.NestedHandler):
    """Records the shapes of each param's initial value, before a ``scan`` stacks it."""

    def __init__(self, shapes: dict[str, Any]) -> None:
        super().__init__()
        self._shapes = shapes

    def process_site(self, msg: Message, name: str) -> None:
        if msg["type"] == "param" and msg["args"]:
            self._shapes[name] = [np.shape(x) for x in jax.tree.leaves(msg["args"][0])]
