"""Summing tables of log densities over the discrete latents, with funsor.

NumPyro's own ``log_density`` is wrong in silence for a Markov chain in a ``scan``, unless every
other discrete latent there is local to a step, follows the chain and leaves its moves alone, and
every site lies in the chain's plates. So the factors are grouped here.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import funsor
import jax
from numpyro.contrib.funsor.infer_util import compute_markov_factors

from numpyro_fisher.core.errors import EnumerationError, quoted
from numpyro_fisher.model.discrete_tables import EARLIER_STEP, TIME, Table, site_of

_SUM, _PRODUCT = funsor.ops.logaddexp, funsor.ops.add


def log_marginal(tables: Mapping[str, Table], discrete: Collection[str]) -> jax.Array:
    """Raises ``ValueError`` where the sum cannot be taken."""
    summed = frozenset(name for name in tables if site_of(name) in discrete)
    plates = frozenset().union(*(table.plates for table in tables.values()))
    scans: dict[Any, dict[str, Any]] = defaultdict(dict)
    for name, (terms, axes, *_) in tables.items():
        if any(n not in summed | plates and not n.startswith(TIME) for n in axes.values()):
            raise EnumerationError(f"site {site_of(name)!r} has an axis that no plate declares.")
        times = ((n, funsor.Bint[terms.shape[i]]) for i, n in axes.items() if n.startswith(TIME))
        factor = funsor.to_funsor(terms if axes else terms.squeeze(), funsor.Real, axes)
        scans[next((funsor.Variable(*time) for time in times), None)][name] = factor
    factors = list(scans.pop(None, {}).values())
    for time, steps in scans.items():
        factors += _over_time(time, steps, tables, summed, plates)
    plates |= {time.name for time in scans}
    with funsor.interpretations.lazy:
        lazy = funsor.sum_product.sum_product(_SUM, _PRODUCT, factors, summed | plates, plates)
    return funsor.optimizer.apply_optimizer(lazy).data


def _over_time(
    time: Any,
    steps: dict[str, Any],
    tables: Mapping[str, Table],
    summed: frozenset[str],
    plates: frozenset[str],
) -> list[Any]:
    """A scan's factors, with those of its Markov chains multiplied out. Else time is a plate."""
    own = summed & steps.keys()
    coupled = {n: f for n, f in steps.items() if own.intersection(map(site_of, f.inputs))}
    read = summed & {name for factor in coupled.values() for name in factor.inputs}
    earlier = frozenset(name for name in read - own if site_of(name) in own)
    if not earlier:
        return list(steps.values())
    chains, outer = set(map(site_of, earlier)), read - own - earlier
    shared = frozenset().union(*(tables[name].plates for name in chains | outer))
    if astray := [name for name in own if not shared <= tables[name].plates]:
        raise EnumerationError(
            f"{quoted(astray)} couples the entries of {quoted(shared)} at each step."
        )
    kept = chains | earlier | outer | shared | {time.name}
    history = max(name.count(EARLIER_STEP) for name in earlier)
    arguments = ({time: x} for x in (list(coupled.values()), earlier, kept))
    product = compute_markov_factors(*arguments, summed, plates, history, _SUM, _PRODUCT)
    return [*product, *(factor for name, factor in steps.items() if name not in coupled)]
