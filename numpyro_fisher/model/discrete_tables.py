"""A run with its discrete latents enumerated, as a table of log densities for each site.

NumPyro's names for the axes cannot be taken as they come. Those inside a ``scan`` lack the scopes
around it, its time axis can take another's name, and its last state has none.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from numpyro_fisher.model import replay
from numpyro_fisher.model.replay import Message

EARLIER_STEP = "_PREV_"  # an enumerated scan unrolls its first steps under this prefix
TIME = "_time"  # starts the name of a scan's axis
_LAST, _AXES = "<last>", "_axes"


class Table(NamedTuple):
    """Each axis is a plate, a latent's values, or a scan's later steps in the order they run."""

    terms: jax.Array
    axes: dict[int, str]
    plates: frozenset[str]
    lowest: Any  # the first value of a discrete support


def site_of(name: str) -> str:
    return name.replace(EARLIER_STEP, "")


def steps_of(site: str, tables: Collection[str]) -> list[str]:
    """The tables of a site, in the order that they run."""
    return sorted((name for name in tables if site_of(name) == site), key=len, reverse=True)


def tables_of(model: Callable[[], None]) -> dict[str, Table]:
    """For a model that has ``AxisKeeper`` inside its ``enum``."""
    from numpyro.contrib.funsor import plate_to_enum_plate, trace

    with plate_to_enum_plate():
        found = trace(model).get_trace()
    sites = {_earlier_first(name): site for name, site in found.items() if site["type"] == "sample"}
    return {name: _table(site, sites) for name, site in sites.items()}


def _earlier_first(name: str) -> str:
    return EARLIER_STEP * name.count(EARLIER_STEP) + site_of(name)


def _table(site: Message, sites: Collection[str]) -> Table:
    infer, terms = site["infer"], replay.log_terms(site)
    scope = infer.get(replay.SCOPE, "")

    def scoped(axis: str) -> str:
        if axis.startswith(_LAST):
            return _earlier_first(axis.removeprefix(_LAST))
        if axis.startswith(TIME):
            return axis + scope
        return next((n for n in map(_earlier_first, (scope + axis, axis)) if n in sites), axis)

    plates = {frame.dim: frame.name for frame in site["cond_indep_stack"] if frame.dim is not None}
    axes = {dim: scoped(axis) for dim, axis in infer.get(_AXES, infer["dim_to_name"]).items()}
    axes |= {dim: name for dim, name in plates.items() if dim in axes}
    lowest = replay.lowest_value(site["fn"])
    return Table(terms, axes, frozenset(plates.values()), lowest)


class AxisKeeper(Messenger):
    """Keeps a scan's own names for its axes, and names those on which it returns its states."""

    def __init__(self, fn: Callable[[], None], discrete: Collection[str]) -> None:
        super().__init__(fn)
        self._discrete, self._length = discrete, 0
        self._returned: dict[str, tuple[int, str]] = {}

    def process_message(self, msg: Message) -> None:
        from numpyro.contrib.funsor import to_funsor

        if "dim_to_name" in msg.get("infer", ()):  # the later steps of a scan, stacked
            msg["infer"][_AXES] = dict(msg["infer"]["dim_to_name"])
        is_after_scan = not _is_scanned(msg) and msg["type"] in ("sample", "control_flow")
        while is_after_scan and self._returned:
            dim, name = self._returned.popitem()[1]
            shape = (2,) + (1,) * (-dim - 1)
            to_funsor(np.zeros(shape), dim_to_name=OrderedDict({dim: _LAST + name}))
        if replay.is_scan(msg):
            self._length = replay.scan_length(msg) if msg["kwargs"]["history"] == 1 else 0

    def postprocess_message(self, msg: Message) -> None:
        """A state takes turns on two axes: that of the first step, and that of the second."""
        if not (self._length and _is_scanned(msg) and site_of(msg["name"]) in self._discrete):
            return
        is_stacked, name = _AXES in msg["infer"], site_of(msg["name"])
        shape = jnp.shape(msg["value"])[is_stacked:]
        if is_stacked != bool(self._length % 2) and max(shape, default=1) > 1:
            dim = int(np.argmax(shape)) - len(shape)
            self._returned[name] = dim, msg["name"] if self._length == 1 else name


def _is_scanned(msg: Message) -> bool:
    return msg["type"] == "sample" and replay.STEP in msg["infer"]
