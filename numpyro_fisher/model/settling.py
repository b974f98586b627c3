"""How long the chains of ``Unnormalized`` sites must run before they forget their starts."""

import warnings
from collections.abc import Callable, Mapping

import numpy as np

from numpyro_fisher.core.errors import FitWarning, ModelError, quoted
from numpyro_fisher.model.observations import Values
from numpyro_fisher.model.unnormalized_chains import HIGH, LOW, SCATTERED, UNBOUNDED

# From the draws to use, a side and a number of steps, to each site's values
Simulate = Callable[[np.ndarray, int, int], Values]

_STEPS = (4, 8, 16, 32, 64, 128, 256, 512)
_PAIRS = 4000  # of events, compared between two starts
_LEAST_DRAWS = 32
_POOLED_LIMIT, _EVENT_LIMIT = 4.0, 5.3  # standard errors


def settled_steps(simulate: Simulate, count: int, events: Mapping[str, tuple[int, int]]) -> int:
    """Twice the steps after which low and high starts agree with longer, scattered ones.

    ``events`` holds each site's number of events and their size. It warns if no length will do.
    """
    fewest = min(number for number, _ in events.values())
    draws = np.linspace(0, count - 1, max(_PAIRS // (2 * fewest), _LEAST_DRAWS)).astype(int)
    for steps in _STEPS:
        *sides, longer = (
            simulate(np.tile(draws, 2), side, steps * (1 + (side == SCATTERED)))
            for side in (LOW, HIGH, SCATTERED)
        )
        refuse_infinite_mass(longer, events)
        unsettled = [
            name
            for name, shape in events.items()
            if not all(
                _agree(*(x[name].reshape(2, -1, *shape) for x in (side, longer))) for side in sides
            )
        ]
        if not unsettled:
            return 2 * steps
    warnings.warn(
        f"These predictions are not trusted. The chains that draw {quoted(unsettled)} still depend "
        f"on their starts after {steps} steps, as when a density has separate modes or never falls "
        "away. Their modes may have the wrong weights.",
        FitWarning,
        stacklevel=5,
    )
    return 2 * steps


def refuse_infinite_mass(values: Values, names: Mapping[str, object]) -> None:
    for name in names:
        draws = values[name].reshape(len(values[name]), -1)
        share = (np.isnan(draws) | (draws == UNBOUNDED)).any(1).mean()
        if share:
            raise ModelError(
                f"The density of site {name!r} cannot be normalised in {share:.1%} of draws: "
                "it does not fall away far from the data, so nothing can be drawn from it. "
                "Constrain the parameters that govern its tails, or give it a bounded support."
            )


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Sign tests of place and spread, on arrays shaped (2, draws, events, size).

    The sum over an event is tested too, since its spread shows the entries' correlations.
    """
    scale = np.nanstd(second, (0, 1, 2)) + 1e-300
    a, b = (np.concatenate([x, (x / scale).sum(-1, keepdims=True)], -1) for x in (first, second))
    spreads = np.abs(a[0] - a[1]) - np.abs(b[0] - b[1])
    for signs in (np.sign(a - b).sum(0), np.sign(spreads)):
        for sums, limit in ((signs.sum(1), _POOLED_LIMIT), (signs, _EVENT_LIMIT)):
            if not (np.abs(sums.sum(0)) <= limit * np.sqrt((sums**2).sum(0))).all():
                return False
    return True
