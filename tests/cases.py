"""Small NumPyro models shaped like faults that users report, with known answers.

All models and data here are made up.

``expect`` is either ``{site: (mean, sd)}``, the exact posterior moments on the
constrained scale (closed form or quadrature), or a ``Refusal``
whose words must all occur in the error message (ignore letter case). These are
the moments of the true posterior, not of its best Gaussian approximation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.distributions import constraints

nan = float("nan")


@dataclass(frozen=True)
class Refusal:
    words: list[str]


@dataclass(frozen=True)
class Case:
    model: Callable
    args: tuple
    kwargs: dict[str, Any]
    expect: dict[str, tuple[Any, Any]] | Refusal


def far_from_prior(y):
    """A Gaussian posterior thousands of its own sds away from any default start."""
    level = sample("level", dist.Normal(0.0, 50.0))
    with plate("row", len(y)):
        sample("reading", dist.Normal(level, 0.05), obs=y)


def raw_polynomial_frame(frame):
    """A DataFrame argument and a raw quadratic: Gaussian, but badly conditioned."""
    age = frame["age"].to_numpy()
    design = np.stack([np.ones_like(age), age, age**2], axis=1)
    with plate("term", 3):
        coef = sample("coef", dist.Normal(0.0, 100.0))
    with plate("row", len(frame)):
        sample("wage", dist.Normal(design @ coef, 1.5), obs=frame["wage"].to_numpy())


def poisson_raw_predictor(altitude, y):
    """A log link on a predictor in the thousands: exp overflows at usual starts."""
    base = sample("base", dist.Normal(0.0, 5.0))
    slope = sample("slope", dist.Normal(0.0, 1.0))
    with plate("row", len(y)):
        sample("nests", dist.Poisson(jnp.exp(base + slope * altitude)), obs=y)


def large_counts(y):
    """Counts near 4e7, where float32 log densities are rounding noise."""
    rate = sample("rate", dist.Gamma(2.0, 1e-7))
    with plate("row", len(y)):
        sample("visits", dist.Poisson(rate), obs=y)


def improper_ordered_cutpoints(y):
    """An ordered vector under ImproperUniform, which has no sample method."""
    cuts = sample("cuts", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    with plate("row", len(y)):
        sample("grade", dist.OrderedLogistic(0.0, cuts), obs=y)


def obs_mask_imputation(x, y):
    """obs_mask makes a latent whose observed entries have no density: zero score."""
    centre = sample("centre", dist.Normal(0.0, 3.0))
    with plate("row", len(x)):
        dose = sample("dose", dist.Normal(centre, 1.0), obs=x, obs_mask=~np.isnan(x))
        sample("response", dist.Normal(2.0 * dose, 0.7), obs=y)


def subsampled_plate(y, batch=None):
    """A subsampled data plate: the answer is the posterior given all the rows."""
    centre = sample("centre", dist.Normal(0.0, 10.0))
    with plate("row", len(y), subsample_size=batch):
        sample("value", dist.Normal(centre, 2.0), obs=numpyro.subsample(jnp.asarray(y), 0))


def enumerated_mixture(y):
    """A finite discrete latent marked for enumeration, which must be summed out."""
    prevalence = sample("prevalence", dist.Beta(2.0, 2.0))
    shift = sample("shift", dist.Normal(3.0, 1.0))
    with plate("row", len(y)):
        ill = sample("ill", dist.Bernoulli(prevalence), infer={"enumerate": "parallel"})
        sample("marker", dist.Normal(shift * ill, 1.0), obs=y)


def scoped_names_and_factor(x, y):
    """Flax-style names with a slash, a deterministic, and a factor that is not data."""
    with handlers.scope(prefix="net"):
        kernel = sample("kernel", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
    factor("tie", -2.0 * (kernel[0] - kernel[1]) ** 2)
    deterministic("total", kernel.sum())
    with plate("row", len(y)):
        sample("target", dist.Normal(x @ kernel, 0.5), obs=y)


def param_empirical_bayes(y):
    """A param site must be fitted by marginal likelihood (spread=1.8398), not left at 0.2."""
    spread = numpyro.param("spread", 0.2, constraint=constraints.positive)
    with plate("unit", len(y)):
        effect = sample("effect", dist.Normal(0.0, spread))
        sample("score", dist.Normal(effect, 1.0), obs=y)


def centred_funnel(y, se):
    """A centred hierarchy with weak data: get these moments or flag the fit as poor."""
    grand = sample("grand", dist.Normal(0.0, 5.0))
    tau = sample("tau", dist.HalfNormal(3.0))
    with plate("clinic", len(y)):
        effect = sample("effect", dist.Normal(grand, tau))
        sample("estimate", dist.Normal(effect, se), obs=y)


def _line(x, y):
    slope = sample("slope", dist.Normal(0.0, 5.0))
    with plate("row", len(x)):
        sample("outcome", dist.Normal(slope * x, 0.5), obs=y)


def nan_predictor(x, y):
    """An unmasked NaN in a predictor makes the density NaN at every start."""
    _line(x, y)


def unbounded_discrete_latent(y):
    """A latent count has no score and cannot be enumerated."""
    herd = sample("herd_size", dist.Poisson(30.0))
    detection = sample("detection", dist.Beta(4.0, 4.0))
    with plate("row", len(y)):
        sample("seen", dist.Normal(herd * detection, 2.0), obs=y)


def likelihood_wall(y):
    """The data's support depends on a latent: a wall no score sees (truth 1.891 +- 0.103)."""
    floor = sample("floor", dist.LogNormal(0.0, 1.0))
    with plate("row", len(y)):
        sample("claim", dist.Pareto(floor, 3.0), obs=jnp.asarray(y))


A = np.array
_X = A([-1.5, -0.7, 0.1, 0.6, 1.1, 1.9])
_Y = A([-2.8, -1.6, 0.5, 1.0, 2.5, 3.6])
_FRAME = pd.DataFrame(
    {
        "age": [24.0, 29.0, 33.0, 38.0, 41.0, 47.0, 52.0, 56.0, 61.0, 64.0],
        "wage": [14.1, 19.0, 20.2, 25.3, 24.6, 28.1, 26.0, 27.2, 23.9, 23.0],
    },
    index=list("abcdefghij"),
)
_KERNEL_X = A([[1.0, 0.2], [0.3, -1.1], [-0.8, 0.5], [1.4, 1.0], [-0.2, -0.6]])

CASES: dict[str, Case] = {
    case.model.__name__: case
    for case in [
        Case(
            far_from_prior,
            (A([312.41, 312.52, 312.47, 312.38]),),
            {},
            {"level": (312.444922, 0.025)},
        ),
        Case(
            raw_polynomial_frame,
            (_FRAME,),
            {},
            {"coef": (A([-22.191, 1.9842, -0.019986]), A([6.181, 0.2953, 0.003299]))},
        ),
        Case(
            poisson_raw_predictor,
            (A([900.0, 1150, 1400, 1700, 1950, 2300, 2600]), A([31, 22, 24, 13, 12, 6, 5])),
            {},
            {"base": (4.4012, 0.2838), "slope": (-0.0010488, 0.0001901)},
        ),
        Case(
            large_counts,
            (A([41_203_311, 41_195_870, 41_210_052, 41_199_437]),),
            {},
            {"rate": (41202167.0, 3209.0)},
        ),
        Case(
            improper_ordered_cutpoints,
            (np.repeat([0, 1, 2], [9, 17, 14]),),
            {},
            {"cuts": (A([-1.2947, 0.64703]), A([0.3881, 0.3367]))},
        ),
        Case(
            obs_mask_imputation,
            (A([1.2, nan, 0.4, 2.1, nan]), A([2.0, 5.1, 1.3, 4.4, -0.6])),
            {},
            {
                "centre": (1.1659, 0.4521),
                "dose": (A([1.2, 2.3989, 0.4, 2.1, -0.14003]), A([0.0, 0.334, 0.0, 0.0, 0.334])),
            },
        ),
        Case(
            subsampled_plate,
            (np.linspace(-1.0, 6.0, 60),),
            {"batch": 10},
            {"centre": (2.4983, 0.2581)},
        ),
        Case(
            enumerated_mixture,
            (A([-0.6, 0.3, 3.9, 0.9, -1.2, 4.4, 0.1, 2.8, -0.2, 3.5, 1.6, 0.5]),),
            {},
            {"prevalence": (0.40225, 0.127), "shift": (3.3589, 0.4961)},
        ),
        Case(
            scoped_names_and_factor,
            (_KERNEL_X, A([1.7, 0.6, -1.3, 2.0, -0.1])),
            {},
            {"net/kernel": (A([1.1983, 0.28094]), A([0.2284, 0.2525])), "total": (1.4792, 0.3408)},
        ),
        Case(
            param_empirical_bayes,
            (A([2.7, -1.9, 0.4, 3.3, -2.6, 1.2, -0.3, -2.2]),),
            {},
            {
                "effect": (
                    A([2.0843, -1.4667, 0.30878, 2.5474, -2.0071, 0.92634, -0.23158, -1.6983]),
                    A([0.8786, 0.8786, 0.8786, 0.8786, 0.8786, 0.8786, 0.8786, 0.8786]),
                )
            },
        ),
        Case(
            centred_funnel,
            (A([4.0, -1.5, 2.2, 0.3, 6.1, 1.0]), A([3.0, 2.5, 4.0, 2.0, 3.5, 3.0])),
            {},
            {
                "grand": (1.374, 1.346),
                "tau": (1.5317, 1.18),
                "effect": (
                    A([1.9195, 0.59487, 1.4831, 0.99567, 2.1957, 1.2757]),
                    A([1.809, 1.699, 1.896, 1.452, 2.018, 1.711]),
                ),
            },
        ),
        Case(nan_predictor, (np.where(_X == 0.1, nan, _X), _Y), {}, Refusal(["outcome", "nan"])),
        Case(
            unbounded_discrete_latent,
            (A([14.0, 17.5, 15.2]),),
            {},
            Refusal(["herd_size", "discrete"]),
        ),
        Case(
            likelihood_wall, (A([2.3, 2.1, 3.4, 2.6, 2.0, 4.9]),), {}, Refusal(["claim", "support"])
        ),
    ]
}
