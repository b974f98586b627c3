"""F-entropy and its relatives.

A distribution is measured on its own scale, and a posterior on its unconstrained one. Parts are
named by flat coordinates for a distribution, and by sites for a posterior.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from numpyro_fisher.core import hyvarinen
from numpyro_fisher.core.compilation import in_float64
from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.core.options import Key
from numpyro_fisher.information.estimation import Measure, Part, Quantity, read_cloud, read_pair

_SAMPLES = 20_000
_MOST_SITES = 30


@in_float64
def f_entropy(
    p: Any, x: Part | None = None, *, rng_key: Key = 0, num_samples: int = _SAMPLES
) -> Quantity:
    """The mean squared score of ``p``, or of its marginal in ``x``. It grows with concentration."""
    measure = Measure(read_cloud(p, rng_key, num_samples))
    return measure.quantity(measure.partials(*measure.parts(x)).sum(1))


@in_float64
def f_partial_information(
    p: Any, x: Part | None = None, *, rng_key: Key = 0, num_samples: int = _SAMPLES
) -> Quantity:
    """Each coordinate's share of ``f_entropy``."""
    measure = Measure(read_cloud(p, rng_key, num_samples))
    return measure.quantity(measure.partials(*measure.parts(x)))


@in_float64
def f_information_matrix(p: Any, *, rng_key: Key = 0, num_samples: int = _SAMPLES) -> Quantity:
    """The mean outer product of the score, which for a Gaussian is its precision."""
    cloud = read_cloud(p, rng_key, num_samples)
    if cloud.scores.ndim > 2 and cloud.scores.shape[2] > 1:
        raise ModelError("Counts and categories have no one direction, so no F-information matrix.")
    scores = cloud.scores.reshape(cloud.points.shape)
    if cloud.scores.ndim > 2:  # a flip of a 1 is a step down
        scores = scores * np.where(cloud.points > cloud.points.min(0), -1, 1)
    return Measure(cloud).quantity(cloud.means(lambda rows, w: (scores[rows].T * w) @ scores[rows]))


@in_float64
def f_joint_entropy(
    p: Any, x: Part, y: Part, *, rng_key: Key = 0, num_samples: int = _SAMPLES
) -> Quantity:
    """H(x, y)."""
    measure = Measure(read_cloud(p, rng_key, num_samples))
    return measure.quantity(measure.partials(*measure.parts(x, y)).sum(1))


@in_float64
def f_conditional_entropy(
    p: Any, y: Part, given: Part, *, rng_key: Key = 0, num_samples: int = _SAMPLES
) -> Quantity:
    """H(y, given) - H(given). Unlike Shannon's, it is at least H(y)."""
    measure = Measure(read_cloud(p, rng_key, num_samples))
    own, other = measure.parts(y, given)
    return measure.quantity(measure.partials(own, other).sum(1) - measure.partials(other).sum(1))


@in_float64
def f_mutual_information(
    p: Any, x: Part, y: Part, *, rng_key: Key = 0, num_samples: int = _SAMPLES
) -> Quantity:
    """H(x, y) - H(x) - H(y), which is zero only under independence, and changes with units."""
    measure = Measure(read_cloud(p, rng_key, num_samples))
    return measure.quantity(measure.gains(*measure.parts(x, y)).sum(1))


@in_float64
def f_mutual_information_matrix(
    p: Any, sites: Sequence[Part] | None = None, *, rng_key: Key = 0, num_samples: int = _SAMPLES
) -> Quantity:
    """DataFrames of the mutual information of each pair of sites, each scaled to unit sd."""
    cloud = read_cloud(p, rng_key, num_samples)
    every = (
        range(cloud.points.shape[1])
        if cloud.owners is None
        else dict.fromkeys(cloud.owners.tolist())
    )
    names, measure = list(every if sites is None else sites), Measure(cloud)
    if not 2 <= len(names) <= _MOST_SITES:
        raise ModelError(
            f"The matrix needs 2 to {_MOST_SITES} sites, not {len(names)}. Name them in sites=."
        )
    parts, centred = (
        measure.parts(*names),
        cloud.points - np.average(cloud.points, 0, cloud.weights),
    )
    variances = (
        np.average(centred**2, 0, cloud.weights)
        if cloud.scores.ndim == 2
        else np.ones(centred.shape[1])
    )
    blocks = np.full((len(cloud.blocks), len(names), len(names)), np.nan)
    for (i, x), (j, y) in itertools.combinations(enumerate(parts), 2):
        blocks[:, i, j] = blocks[:, j, i] = measure.gains(x, y) @ variances[np.append(x, y)]
    value, se, method = measure.quantity(blocks)
    labels = [str(name) if isinstance(name, list | tuple) else name for name in names]
    return Quantity(pd.DataFrame(value, labels, labels), pd.DataFrame(se, labels, labels), method)


@in_float64
def f_cross_entropy(p: Any, q: Any, *, rng_key: Key = 0, num_samples: int = _SAMPLES) -> Quantity:
    """The mean of W of ``q`` under ``p``, largest at ``q = p``. ``q`` may be unnormalised."""
    cloud, scores = read_pair(p, q, rng_key, num_samples)
    # The Laplacian is taken by parts, which also counts a kink in q.
    terms = hyvarinen.w(cloud.products(scores, scores), -cloud.products(scores, cloud.scores))
    return Measure(cloud).quantity(terms.sum(1))


@in_float64
def fisher_divergence(p: Any, q: Any, *, rng_key: Key = 0, num_samples: int = _SAMPLES) -> Quantity:
    """Half the mean squared gap between the two scores, under ``p``. ``q`` may be unnormalised."""
    cloud, scores = read_pair(p, q, rng_key, num_samples)
    gaps = cloud.scores - scores
    return Measure(cloud).quantity(cloud.products(gaps, gaps).sum(1) / 2)
