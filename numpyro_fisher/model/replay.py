"""Running a model with chosen values at its sample sites, inside ``scan`` as well."""

import copy
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK, Messenger, apply_stack

from numpyro_fisher.core.global_state import hold_global_lock
from numpyro_fisher.model import blocking
from numpyro_fisher.model.unnormalized import Unnormalized

Message = dict[str, Any]
Trace = dict[str, Message]

CONTINUED = "_continued"  # marks a scanned site that is conditioned on its first steps only
OBSERVED, UNOBSERVED = "_observed", "_unobserved"  # end the names of the two sites of obs_mask
STEP, SCOPE = "_scan_current_index", "_scope"  # likewise, of its scan
_JACOBIAN = "<log Jacobian>"


class SeriesChooser:
    """A chooser whose arrays each ``scan`` hands to it step by step, in ``current``.

    Were it to index them by the step, every step's gradient would be as long as the series.
    """

    def __init__(self, choose: Callable[[Message, Any], Any], series: dict[str, list[Any]]) -> None:
        self._choose, self._series = choose, series
        self.current: dict[str, list[Any]] = {}

    def __call__(self, site: Message, step: Any) -> Any:
        return self._choose(site, step)

    def feed(self, body: Any, init: Any, xs: Any, length: int, reverse: bool) -> tuple[Any, ...]:
        """The arguments of a ``scan``, with the series of its length among its inputs."""

        def fed(carry: Any, inputs: Any) -> Any:
            self.current = inputs[1]
            try:
                return body(carry, inputs[0])
            finally:
                self.current = {}

        series = {name: arrays for name, arrays in self._series.items() if len(arrays[0]) == length}
        if reverse:  # NumPyro stacks sites in the order of the steps, not of the inputs
            series = jax.tree.map(lambda x: x[::-1], series)
        return fed, init, (xs, series), length, reverse


class NestedHandler(Messenger):
    """A handler that also sees the sites in the bodies of ``scan`` and ``cond``.

    NumPyro runs those bodies under ``block``, and passes only sample sites to ``substitute``.
    """

    def process_site(self, msg: Message, name: str) -> None:
        """Handle a site before it has a value. ``name`` includes the enclosing scopes."""
        raise NotImplementedError

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            forward_body_sites(msg, self.process_site)
        elif "name" in msg and not msg.get("_control_flow_done"):
            self.process_site(msg, msg["name"])


class _BodyHandler(NestedHandler):
    def __init__(self, body: Callable[..., Any], process: Callable[[Message, str], None]) -> None:
        super().__init__(body)
        self._process = process

    def process_site(self, msg: Message, name: str) -> None:
        self._process(msg, _outer_scope() + name)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            _prepare_body_trace(msg)

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            forward_body_sites(msg, self._process)
        elif isinstance(msg, blocking.UnblockableMessage):
            msg.is_blockable = True  # by NumPyro, which records it and sends it on after the body
        else:
            super().process_message(msg)


def forward_body_sites(msg: Message, process: Callable[[Message, str], None]) -> None:
    """Make the bodies of a control-flow message call ``process(site, name)`` on their sites."""
    body_indices = (0,) if is_scan(msg) else (1, 2)
    msg["args"] = tuple(
        _BodyHandler(argument, process) if index in body_indices else argument
        for index, argument in enumerate(msg["args"])
    )


class Replay(handlers.substitute):
    """Gives each sample site the value ``choose(site, step)``, unless that is None.

    A latent that it leaves open gets ``fallback(site)``.
    Each array of a ``param`` site is offered too, dressed as a sample site with a flat prior.
    ``step`` is the site's position in its ``scan``'s stack, and None outside one. Subsampled
    plates are restored to their full size. It derives from ``substitute`` because that is
    the only kind of handler that ``scan`` and ``cond`` pass on to their bodies, and it wraps
    those bodies to reach the sites that are not sample sites.
    """

    def __init__(
        self,
        choose: Callable[[Message, Any], Any],
        fallback: Callable[[Message], Any] | None = None,
    ) -> None:
        super().__init__(substitute_fn=self._fill_in_body)
        self._choose, self._fallback = choose, fallback
        self._continued: set[str] = set()
        self._body_parameter_shapes: dict[str, Any] = {}
        self.parameters: Trace = {}
        self.mutable_sites: Trace = {}
        self.body_unknowns: set[str] = set()  # the latents and params in scan and cond

    def __enter__(self) -> Replay:
        super().__enter__()
        return self

    def process_message(self, msg: Message) -> None:
        if is_scan(msg):
            (body, init, xs, _, reverse), length = msg["args"], scan_length(msg)
            if isinstance(self._choose, SeriesChooser):
                msg["args"] = self._choose.feed(body, init, xs, length, reverse)
            self._continued = {
                name
                for kind, given in msg["kwargs"]["substitute_stack"]
                if kind == "condition" and isinstance(given, dict)
                for name, value in given.items()
                if jnp.ndim(value) and len(value) < length
            }
        elif msg["type"] == "prng_key" and msg["kwargs"]["rng_key"] is None:
            if hidden := blocking.find_hidden_message(_get_body_blocks()):
                _process_hidden(hidden)
            msg["kwargs"]["rng_key"] = jax.random.key(0)  # as network modules ask for
        elif msg["type"] == "sample" and is_jacobian(msg["name"]):
            # The user's masks and scales weigh a density, not our change of coordinates.
            msg["fn"], msg["scale"] = innermost(msg["fn"]), None
            if isinstance(msg, blocking.UnblockableMessage):
                msg.is_blockable = True  # it has passed the model's own handlers
        if msg["type"] == "control_flow":
            super().process_message(msg)
            forward_body_sites(msg, self._process_body_site)
        elif not msg.get("_control_flow_done"):
            self._fill(msg)
        elif msg["type"] == "param" and msg["name"] in self._body_parameter_shapes:
            self._record_body_parameter(msg)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            _prepare_body_trace(msg)

    def _process_body_site(self, site: Message, name: str) -> None:
        if site["type"] == "param" and site["value"] is None:
            initial = site["fn"](*site["args"], **site["kwargs"])
            site["value"] = self._choose_parameter({**site, "name": name}, initial)[0]
            self._body_parameter_shapes[name] = [jnp.shape(x) for x in jax.tree.leaves(initial)]
            self.body_unknowns.add(name)
        elif site["type"] == "mutable":
            self.mutable_sites[name] = {"type": "mutable", "name": name, "value": None}
        elif site["type"] == "plate":
            _restore_plate(site)

    def _record_body_parameter(self, site: Message) -> None:
        """Choose its value again, because the one in the body is a tracer of that body."""
        initial = take_first_step(site["value"], self._body_parameter_shapes[site["name"]])
        self.parameters |= self._choose_parameter(site, initial)[1]

    def _fill_in_body(self, site: Message) -> None:
        """A site of a ``scan`` or ``cond`` comes here before the scopes around that name it."""
        own, scope = site["name"], _outer_scope()
        if STEP in site.get("infer", ()):
            marks = {CONTINUED: own in self._continued, SCOPE: scope}
            site["infer"].update({name: mark for name, mark in marks.items() if mark})
        site["name"] = scope + own
        if site["type"] == "sample" and site["value"] is None:
            self.body_unknowns.add(site["name"])
        self._fill(site)
        site["name"] = own

    def _fill(self, site: Message) -> None:
        if site["type"] == "param" and site["value"] is None:
            initial = site["fn"](*site["args"], **site["kwargs"])
            site["value"], arrays = self._choose_parameter(site, initial)
            self.parameters |= arrays
        elif site["type"] == "plate":
            _restore_plate(site)
        if site["type"] != "sample" or is_jacobian(site["name"]):
            return
        if site["is_observed"] and not isinstance(site["value"], jax.Array):
            # A copy, because JAX remembers the precision at which it first saw a NumPy array.
            site["value"] = jnp.asarray(jax.tree.map(copy.copy, site["value"]))
        step = site["infer"].get(STEP)
        value = self._choose(site, step)
        if value is None and self._fallback and not site["is_observed"]:
            value = self._fallback(site)
        if value is not None:
            site["value"] = value
        base = innermost(site["fn"])
        if step is not None and isinstance(base, Unnormalized) and site["value"] is not None:
            base.expose_closure(site["value"])

    def _choose_parameter(self, site: Message, initial: Any) -> tuple[Any, Trace]:
        """The value of a ``param`` site, and a site for each of its arrays."""
        structure, arrays = jax.tree.structure(initial), {}
        support = site["kwargs"].get("constraint", dist.constraints.real)
        for name, leaf in named_arrays({site["name"]: initial}).items():
            shape = jnp.shape(leaf)
            arrays[name] = part = {
                **site,
                "name": name,
                "fn": dist.ImproperUniform(support, (), shape),
                "value": jnp.asarray(copy.copy(leaf), float),
                "is_observed": False,
                "kwargs": {"sample_shape": ()},
                "infer": {},
                "tree": (site["name"], structure),
            }
            chosen = self._choose(part, None)
            part["value"] = part["value"] if chosen is None else chosen
        return jax.tree.unflatten(structure, [part["value"] for part in arrays.values()]), arrays


def take_first_step(stacked: Any, shapes: list[tuple[int, ...]]) -> Any:
    """A tree that ``scan`` may have stacked, with leaves of these shapes again."""
    leaves, structure = jax.tree.flatten(stacked)
    pairs = zip(leaves, shapes, strict=True)
    first = [x if jnp.shape(x) == shape else x[(0,) * (x.ndim - len(shape))] for x, shape in pairs]
    return jax.tree.unflatten(structure, first)


def _restore_plate(site: Message) -> None:
    if site["value"] is None:
        site["value"], site["args"] = jnp.arange(site["args"][0]), (site["args"][0], None)


def _process_hidden(msg: Message) -> None:
    """Handle a message that the model's own ``block`` would draw at random, once for all runs."""

    def process_site(site: Message, name: str) -> None:
        if site["type"] == "plate":
            _restore_plate(site)
        elif site["type"] == "sample" and site["value"] is None:
            raise blocking.create_hidden_site_error([name])

    if msg["type"] != "control_flow":
        process_site(msg, msg["name"])
        return

    def restore_plates(site: Message, name: str) -> None:
        if site["type"] == "plate":
            _restore_plate(site)

    forward_body_sites(msg, restore_plates)
    # Last in the stack, so that the model's own condition and substitute come first.
    msg["kwargs"]["substitute_stack"].append(("substitute", lambda x: process_site(x, x["name"])))


def _prepare_body_trace(msg: Message) -> None:
    """NumPyro sends the sites of a finished ``scan`` or ``cond`` through every handler again."""
    sites = (msg["value"][1][0] if is_scan(msg) else msg["value"][1]).trace
    sites.update({n: blocking.UnblockableMessage(x) for n, x in sites.items() if is_jacobian(n)})
    if msg["kwargs"].get("enum"):  # an enumerated scan raises KeyError on a param site
        for name in [name for name, site in sites.items() if site["type"] == "param"]:
            del sites[name]


def is_scan(msg: Message) -> bool:
    return msg["type"] == "control_flow" and "history" in msg["kwargs"]


def scan_length(msg: Message) -> int:
    _, _, xs, length, _ = msg["args"]
    return len(jax.tree.leaves(xs)[0]) if length is None else length


def _get_body_blocks() -> list[Messenger]:
    """The ``block`` under which NumPyro runs each enclosing body, outermost first."""
    blocks, last_block = [], None
    for handler in _PYRO_STACK:
        if isinstance(handler, handlers.block):
            last_block = handler
        elif isinstance(handler, _BodyHandler) and last_block is not None:
            blocks.append(last_block)
    return blocks


def _outer_scope() -> str:
    """The prefix of the scopes outside the ``block`` in which the current body runs."""
    end = max(map(_PYRO_STACK.index, _get_body_blocks()), default=0)
    scopes = (x for x in _PYRO_STACK[:end] if isinstance(x, handlers.scope))
    return "".join(x.prefix + x.divider for x in scopes if "sample" not in x.hide_types)


def named_arrays(params: Mapping[str, Any]) -> dict[str, Any]:
    """Each array of these param sites, named by its site and its path within that."""
    return {
        ".".join([site, *(jax.tree_util.keystr((key,), simple=True) for key in path)]): leaf
        for site, tree in params.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


@hold_global_lock
def trace(
    run: Callable[[], None],
    choose: Callable[[Message, Any], Any],
    fallback: Callable[[Message], Any] | None = None,
) -> Trace:
    """The sites of one run, with a ``param`` site for each array of a nested one."""
    with handlers.trace() as sites, Replay(choose, fallback) as replay:
        run()
    if hidden := replay.body_unknowns - sites.keys():
        raise blocking.create_hidden_site_error(sorted(hidden))
    others = {name: site for name, site in sites.items() if site["type"] != "param"}
    return replay.mutable_sites | others | replay.parameters


def add_jacobian(name: str, log_jacobian: jax.Array) -> None:
    """Add a term with the site's batch shape. Only a site can carry one out of a ``scan``."""
    fn = dist.Unit(log_jacobian)
    apply_stack(
        blocking.UnblockableMessage(  # otherwise as numpyro.factor builds it
            type="sample",
            name=f"{_JACOBIAN} {name}",
            fn=fn,
            args=(),
            kwargs={"rng_key": None, "sample_shape": ()},
            value=fn.sample(None),
            scale=None,
            is_observed=True,
            intermediates=[],
            cond_indep_stack=[],
            infer={"is_auxiliary": True},
        )
    )


def is_jacobian(name: str) -> bool:
    return _JACOBIAN in name


def innermost(fn: dist.Distribution) -> dist.Distribution:
    """The distribution under any masks, plates and ``to_event``."""
    while isinstance(fn, dist.MaskedDistribution | dist.ExpandedDistribution | dist.Independent):
        fn = fn.base_dist
    return fn


def base_support(fn: dist.Distribution) -> Any:
    support = fn.support
    while isinstance(support, dist.constraints.independent):
        support = support.base_constraint
    return support


def is_known(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real | np.ndarray | jax.Array)
    return is_number and not isinstance(value, jax.core.Tracer)


def any_value(site: Message) -> Any:
    """A value in a latent's support."""
    shape, support = site["kwargs"]["sample_shape"] + site["fn"].shape(), site["fn"].support
    if support.is_discrete:
        return jnp.full(shape, lowest_value(site["fn"]))
    return support.feasible_like(jnp.zeros(shape))


def is_unbounded(fn: dist.Distribution) -> bool:
    return base_support(fn) == dist.constraints.real


def lowest_value(fn: dist.Distribution) -> Any:
    """Where a finite discrete support starts."""
    return getattr(innermost(fn).support, "lower_bound", 0)


def finite_values(fn: dist.Distribution) -> range:
    """What each entry of a discrete site can be; empty unless that is a known, finite list."""
    support = base_support(fn)
    if support == dist.constraints.boolean:
        return range(2)
    low, high = (getattr(support, side, None) for side in ("lower_bound", "upper_bound"))
    if support.event_dim or any(x is None or isinstance(x, jax.core.Tracer) for x in (low, high)):
        return range(0)
    return range(int(np.min(np.asarray(low))), int(np.max(np.asarray(high))) + 1)


def entry_mask(fn: dist.Distribution) -> Any:
    """Which entries of a site's value count, broadcastable to it; True with no mask."""
    mask: Any = True
    event_dim = fn.event_dim
    while fn is not innermost(fn):
        if isinstance(fn, dist.MaskedDistribution) and fn._mask is not True:
            own = jnp.reshape(fn._mask, jnp.shape(fn._mask) + (1,) * fn.event_dim)
            mask = own if mask is True else mask & own
        fn = fn.base_dist
    if mask is True or jnp.ndim(mask) >= event_dim:
        return mask
    return jnp.reshape(mask, (1,) * (event_dim - jnp.ndim(mask)) + jnp.shape(mask))


def term_mask(fn: dist.Distribution) -> Any:
    """Which terms of a site's log density count: those with any entry that counts."""
    mask = entry_mask(fn)
    return mask if mask is True else jnp.any(mask, tuple(range(-fn.event_dim, 0)))


def log_terms(site: Message) -> jax.Array:
    """A site's log density, a term for each batch element, masked and scaled."""
    fn, value = site["fn"], site["value"]
    terms = fn.log_prob(value)
    if site["is_observed"] and not innermost(fn)._validate_args:
        terms = jnp.where(in_support(site), terms, -jnp.inf)
    return terms if site["scale"] is None else site["scale"] * terms


def log_joint(sites: Trace) -> jax.Array:
    terms = [log_terms(site).sum() for site in sites.values() if site["type"] == "sample"]
    return sum(terms[1:], terms[0])


def in_support(site: Message) -> Any:
    """For each term, whether the entries that count lie in the distribution's support."""
    fn, base = site["fn"], innermost(site["fn"])
    if base.support is None or dist.constraints.is_dependent(base.support):
        return True
    if isinstance(base, dist.IntervalCensoredDistribution):
        return _has_valid_bounds(base, site["value"]) | ~jnp.asarray(term_mask(fn))
    inside = base.support(site["value"])
    mask = entry_mask(fn)
    if mask is not True:
        inside = inside | ~jnp.any(mask, tuple(range(-base.support.event_dim, 0)))
    return jnp.all(inside, tuple(range(base.support.event_dim - fn.event_dim, 0)))


def _has_valid_bounds(fn: dist.IntervalCensoredDistribution, bounds: jax.Array) -> jax.Array:
    """A censored side is ignored. The others may lie on the support's boundary, or at infinity."""
    lower, upper = bounds[..., 0], bounds[..., 1]
    support = fn.base_dist.support
    is_lower_valid = lower >= getattr(support, "lower_bound", -jnp.inf)
    is_upper_valid = upper > getattr(support, "lower_bound", -jnp.inf) - support.is_discrete
    return jnp.where(
        fn.left_censored == fn.right_censored,
        is_lower_valid & is_upper_valid & (lower <= upper),
        jnp.where(fn.left_censored, is_upper_valid, is_lower_valid),
    )
