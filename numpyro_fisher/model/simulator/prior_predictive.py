"""Drawing a quantity and a data set together from a model's prior."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.options import key_of, seeds
from numpyro_fisher.model import replay
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.coordinates import fixer
from numpyro_fisher.model.observations import Values
from numpyro_fisher.model.prediction import draw_site
from numpyro_fisher.model.replay import Message, Trace
from numpyro_fisher.model.sites import is_data
from numpyro_fisher.model.unnormalized import holds_unnormalized
from numpyro_fisher.model.validation import validate_data

Chosen = str | Sequence[str] | Callable[[dict[str, Any]], Any]

_MOST_IN_A_DATA_SET = 50_000  # in one data set
_KEYS = 8
_VALUES_AT_ONCE = 2**17
_BACKWARD = "_backward"  # marks a site of a reversed scan
# Their entries are tied or ordered, so a density is learned in NumPyro's free coordinates.
TIED_SUPPORTS = (
    *("simplex", "corr_cholesky", "corr_matrix", "lower_cholesky", "positive_definite"),
    *("ordered_vector", "positive_ordered_vector"),
)


class Variable(NamedTuple):
    """What the model declares of a data site, or of a part of the quantity."""

    shape: tuple[int, ...]
    is_whole: bool
    low: float = -math.inf
    high: float = math.inf
    tied_support: str = ""


class Simulations(NamedTuple):
    quantity: Values
    data: Values  # with zeros where a site is masked


class Simulator:
    """A model with its predictors, compiled to simulate. Build it inside ``float64()``."""

    def __init__(self, bound: BoundModel, quantity: Chosen, data: Sequence[str] | None) -> None:
        self.bound, self._quantity = bound, quantity
        self.sites: Trace = {}
        seed = np.zeros((_KEYS, 2), np.uint32)
        Program(lambda seed, data: self._survey(bound, seed, data), seed, bound.data)
        self.data_sites = self._find_data(data)
        if backward := [n for n, x in self.data_sites.items() if self.sites[x].get(_BACKWARD)]:
            raise ModelError(
                f"The data of {quoted(backward)} lies in a reversed scan, so new data could be "
                "meant in either order. Scan forward, and pass the series from its end."
            )
        program = self.program(bound)
        shapes, data_shapes, *_ = program.output
        self.quantity = {name: self._describe(name, x) for name, x in shapes.items()}
        self.data = {name: self._describe(name, data_shapes[name]) for name in self.data_sites}
        self.size = sum(math.prod(x.shape) for x in self.data.values())
        if not 0 < self.size <= _MOST_IN_A_DATA_SET:
            raise ModelError(
                f"A data set of {quoted(self.data)} has {self.size:,} values, and from 1 to "
                f"{_MOST_IN_A_DATA_SET:,} are taken. Fit larger data directly, with FisherVI."
            )
        validate_data(bound)
        width = sum(x.size for x in program.output[-1].values())
        self.batch_size = int(np.clip(_VALUES_AT_ONCE // max(width, self.size), 8, 2048))
        self._compiled = Batched(program, bound.data, self.batch_size)
        self.counted = {n: x[0] for n, x in self._compiled(seed[None])[2].items()}

    def __call__(self, rng: np.random.Generator, count: int) -> Simulations:
        """About ``count`` of them. Real data is finite, so dropping the others biases nothing."""
        batches = [batch[:4] for _, batch in self._compiled.batches(draw_seeds(rng, count))]
        quantity, data, counted, sound = jax.tree.map(lambda *x: np.concatenate(x), *batches)
        if varying := [name for name, x in counted.items() if (x != self.counted[name]).any()]:
            raise ModelError(
                f"The mask of {quoted(varying)} depends on a latent, so new data could not be "
                "read. Use a fixed mask, or code the gaps in a deterministic site named in data=."
            )
        usable = np.logical_and.reduce(list(sound.values()))
        if usable.mean() <= 0.5:
            worst = min(sound, key=lambda name: sound[name].mean())
            raise ModelError(
                f"{1 - usable.mean():.0%} of simulations are not finite, or have parameters out "
                f"of range, above all at site {worst!r}. Narrow the priors until they give "
                "plausible data, and look for a log, a root or a scale of a negative number."
            )
        return Simulations(
            {name: quantity[name][usable] for name in self.quantity},
            {name: data[name][usable] for name in self.data},
        )

    def draws(self, rng: np.random.Generator, count: int) -> Values:
        """Of every sample site."""
        return self._compiled(draw_seeds(rng, count))[-1]

    def program(self, bound: BoundModel) -> Program:
        """A seed to the quantity, the data, its masks, each site's soundness, and every draw."""

        def simulate(seed: jax.Array, arguments: Any) -> Any:
            sites = self.trace(bound, seed, arguments)
            quantity, data, counted = self.read_quantity(sites), {}, {}
            for name, source in self.data_sites.items():
                site = sites[source]
                mask = replay.entry_mask(site["fn"]) if site["type"] == "sample" else True
                counted[name] = jnp.broadcast_to(mask, jnp.shape(site["value"]))
                data[name] = jnp.where(counted[name], site["value"], 0)
            sound = {n: jnp.isfinite(x).all() for n, x in (quantity | data).items()}
            for name, site in sites.items():
                if site["type"] == "sample":
                    sound[name] = sound.get(name, True) & _has_valid_parameters(site["fn"])
            drawn = {n: site["value"] for n, site in sites.items() if site["type"] == "sample"}
            return quantity, data, counted, sound, drawn

        return Program(simulate, np.zeros((_KEYS, 2), np.uint32), bound.data)

    def trace(self, bound: BoundModel, seed: jax.Array, arguments: Any) -> Trace:
        """One run in which every site is drawn, observed or not."""

        def draw(site: Message, _: Any) -> Any:
            _refuse_unsimulable(site)
            return draw_site(site) if site["type"] == "sample" else None

        return replay.trace(_Directions(_Keys(lambda: bound.run(arguments), seed)), draw)

    def read_quantity(self, sites: Trace) -> dict[str, jax.Array]:
        values = _Sites({n: jnp.asarray(x["value"]) for n, x in sites.items() if _has_value(x)})
        if not callable(self._quantity):
            names = [self._quantity] if isinstance(self._quantity, str) else self._quantity
            return {name: values[name] for name in names}
        try:
            found = self._quantity(values)
            parts = found if isinstance(found, Mapping) else {"quantity": found}
            return {str(name): jnp.asarray(part) for name, part in parts.items()}
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"The quantity's function raised {type(error).__name__}: {error}\nIt gets one "
                "dictionary of the sites' values, and must compute an array from them with "
                "jax.numpy."
            ) from error

    def _survey(self, bound: BoundModel, seed: jax.Array, arguments: Any) -> None:
        self.sites = {n: x for n, x in self.trace(bound, seed, arguments).items() if _has_value(x)}

    def _find_data(self, chosen: Sequence[str] | None) -> dict[str, str]:
        """The site that holds each part of the data, by the name that users know."""
        known = {name.removesuffix(replay.OBSERVED): name for name in sorted(self.sites, key=len)}
        if chosen is None:
            chosen = [name for name, source in known.items() if _is_data(self.sites[source])]
        chosen = [chosen] if isinstance(chosen, str) else chosen or self._last_sites()
        if not chosen:
            raise ModelError(
                f"The model has no data: none of {quoted(known)} is observed, or comes after the "
                "quantity. Pass data of the right shape to run, or name its sites in data=."
            )
        found = {name: _Sites(known)[name] for name in chosen}
        if not callable(self._quantity) and (both := set(np.ravel(self._quantity)) & set(found)):
            raise ModelError(
                f"Site {quoted(map(str, both))} is both the quantity and the data. Name a latent "
                "or deterministic site as the quantity."
            )
        return found

    def _last_sites(self) -> list[str]:
        """Where nothing is observed: the sample sites that no other, nor the quantity, reads."""
        samples = {n: x["value"] for n, x in self.sites.items() if x["type"] == "sample"}

        def inputs(values: Values, arguments: Any) -> dict[str, Any]:
            sites = replay.trace(lambda: self.bound.run(arguments), fixer(values))
            laws = {name: jax.tree.leaves(sites[name]["fn"]) for name in samples}
            derived = {name: sites[name]["value"] for name in self.sites if name not in samples}
            return laws | derived | {"": list(self.read_quantity(sites).values())}

        example = {name: np.zeros(x.shape, x.dtype) for name, x in samples.items()}
        reads = Program(inputs, example, self.bound.data).points_read()
        read = {name for reader in (*samples, "") for name in reads[reader] if name != reader}
        last = [name for name in samples if name not in read]
        if rivals := [n for n in self.sites if n not in samples and set(reads[n]) & set(last)]:
            raise ModelError(
                f"No site is observed, and the data may be {quoted(last)} or {quoted(rivals)}. "
                "Pass data of the right shape to run, or name its sites in data=."
            )
        return last

    def _describe(self, name: str, output: Any) -> Variable:
        found = Variable(output.shape, output.dtype.kind in "biu")
        site = self.sites.get(self.data_sites.get(name, name))
        is_site = name in self.data_sites or not callable(self._quantity)
        if not is_site or site is None or site["type"] != "sample" or site["fn"].support is None:
            return found
        own = replay.innermost(site["fn"]).support
        tied = next((x for x in TIED_SUPPORTS if own is getattr(constraints, x)), "")
        support = replay.base_support(site["fn"])
        if support is constraints.boolean:
            return found._replace(low=0.0, high=1.0)
        low, high = (getattr(support, side, None) for side in ("lower_bound", "upper_bound"))
        return found._replace(
            low=float(np.min(np.asarray(low))) if replay.is_known(low) else -math.inf,
            high=float(np.max(np.asarray(high))) if replay.is_known(high) else math.inf,
            tied_support=tied,
        )


class _Keys(Messenger):
    """As ``handlers.seed``, with the first keys from the host: a split is slow to compile."""

    def __init__(self, fn: Callable[[], None], seed: jax.Array) -> None:
        super().__init__(fn)
        self._seed, self._used = seed, itertools.count()

    def process_message(self, msg: Message) -> None:
        if msg["type"] in ("prng_key", "control_flow") and msg["kwargs"]["rng_key"] is None:
            used = next(self._used)
            key = key_of(self._seed[min(used, _KEYS - 1)])
            msg["kwargs"]["rng_key"] = key if used < _KEYS - 1 else jax.random.fold_in(key, used)


class _Directions(Messenger):
    """Marks each site of a reversed scan, in the message: deterministic sites have no ``infer``."""

    _is_backward = False

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            self._is_backward = replay.is_scan(msg) and msg["args"][-1]
        elif msg.get("_control_flow_done"):
            msg[_BACKWARD] = self._is_backward


def draw_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return seeds(rng, count * _KEYS).reshape(count, _KEYS, 2)


class _Sites(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise ModelError(f"The model has no site {name!r}. Its sites are {quoted(self, 20)}.")


def _has_value(site: Message) -> bool:
    is_array = isinstance(site["value"], jax.Array | np.ndarray | float | int)
    return site["type"] in ("sample", "deterministic") and is_array


def _is_data(site: Message) -> bool:
    return site["type"] == "sample" and is_data(site)


def _has_valid_parameters(fn: dist.Distribution) -> Any:
    """NumPyro draws from a Normal of negative scale without complaint, though it has no density."""
    base, is_valid = replay.innermost(fn), jnp.array(True)
    for name, constraint in base.arg_constraints.items():
        value = vars(base).get(name)
        if value is not None and getattr(constraint, "lower_bound", None) is not None:
            is_valid &= jnp.all(value >= constraint.lower_bound)
            is_valid &= jnp.all(value <= getattr(constraint, "upper_bound", math.inf))
    return is_valid


def _refuse_unsimulable(site: Message) -> None:
    name, fn = site["name"], site["fn"]
    base, masked = replay.innermost(fn), fn
    while masked is not base and getattr(masked, "_mask", None) is not False:
        masked = masked.base_dist
    if site["type"] == "param":
        if name.endswith("_centered"):  # LocScaleReparam's weight leaves the prior as it is
            return
        fault, remedy = "is a numpyro.param, with no prior", "Give it one with numpyro.sample"
    elif isinstance(base, dist.Unit):
        fault, remedy = "is a factor", "Write that term as a distribution that can be sampled"
    elif holds_unnormalized(fn):
        fault, remedy = "is Unnormalized", "Use a distribution that has a sample method"
    elif isinstance(base, dist.ImproperUniform) or (
        masked is not base and not site["is_observed"] and not name.endswith(replay.UNOBSERVED)
    ):
        fault, remedy = "has an improper prior", "Give it a proper one, which may be wide"
    elif site["scale"] is not None and not (replay.is_known(site["scale"]) and site["scale"] == 1):
        fault, remedy = "is scaled", "Remove handlers.scale"
    else:
        return
    raise ModelError(f"The model cannot be simulated: site {name!r} {fault}. {remedy}.")
