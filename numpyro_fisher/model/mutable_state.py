"""Rejecting ``mutable`` state that makes the density change from one run to the next."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from numpyro_fisher.core.compilation import Program
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.model import replay
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.replay import Message, Trace


class _StateTracker(replay.NestedHandler):
    """Adds a traced zero to each site's state, which shows what reads that state."""

    def __init__(self, zeros: dict[str, jax.Array]) -> None:
        super().__init__()
        self._zeros = zeros
        self._top_level_names: set[str] = set()  # a body's tracers cannot be outputs
        self._states: list[tuple[str, Any, list[Any]]] = []

    def process_site(self, msg: Message, name: str) -> None:
        if msg["type"] != "mutable" or name not in self._zeros:
            return

        def add_zero(leaf: Any) -> Any:
            is_numeric = replay.is_known(leaf) or isinstance(leaf, jax.Array)
            if not is_numeric or jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key):
                return leaf
            return leaf + self._zeros[name].astype(jax.typeof(leaf).dtype)

        state = msg["args"][0] if msg["value"] is None else msg["value"]
        msg["value"] = jax.tree.map(add_zero, state)
        self._states.append((name, msg["value"], jax.tree.leaves(msg["value"])))

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "mutable":
            self._top_level_names.add(msg["name"])
        super().process_message(msg)

    def list_changes(self) -> tuple[set[str], dict[str, Any]]:
        """The sites that were updated, and the leaves before and after of any that may be."""
        updated, undecided = set(), {}
        for name, state, initial in self._states:
            final = jax.tree.leaves(state)
            if list(map(id, final)) == list(map(id, initial)):
                continue
            is_traceable = name in self._top_level_names and len(final) == len(initial)
            if is_traceable and name not in undecided:
                undecided[name] = (initial, final)
            else:
                updated.add(name)
        return updated, undecided


def _list_changed_states(program: Program) -> Iterator[str]:
    """Flax returns even an unchanged state through ``stop_gradient``, which makes new tracers."""
    sources = {
        id(equation.outvars[0]): id(equation.invars[0])
        for equation in program.jaxpr.eqns
        if equation.primitive.name == "stop_gradient"
    }

    def find_source(variable: int) -> int:
        return find_source(sources[variable]) if variable in sources else variable

    variables = [find_source(id(variable)) for variable in program.jaxpr.outvars]
    states = jax.tree.unflatten(jax.tree.structure(program.output), variables)["states"]
    return (name for name, (initial, final) in states.items() if initial != final)


def validate_sites(sites: Trace, bound: BoundModel) -> None:
    """Every run starts from the initial state, which is right unless it is updated and read."""
    names = [name for name, site in sites.items() if site["type"] == "mutable"]
    if not names:
        return
    updated: set[str] = set()

    def compute_log_joint(zeros: dict[str, jax.Array], data: Any) -> dict[str, Any]:
        tracker = _StateTracker(zeros)

        def run_model() -> None:
            with tracker:
                bound.run(data)

        traced_sites = replay.trace(run_model, lambda *_: None, replay.any_value)
        updated_names, states = tracker.list_changes()
        updated.update(updated_names)
        return {"log_joint": replay.log_joint(traced_sites), "states": states}

    program = Program(compute_log_joint, dict.fromkeys(names, np.zeros(())), bound.data)
    updated.update(_list_changed_states(program))
    if stateful := [name for name in program.points_read()["log_joint"] if name in updated]:
        raise ModelError(
            f"Site {quoted(stateful)} is a mutable site that the model updates and that its "
            "density reads, so the density changes from one run to the next. Pass the state's "
            "final value as an argument, or fit the model with numpyro.infer.SVI."
        )
