"""First guesses at the latents, from the rows that read them.

With latents at their prior's centre, loadings and mixture components are equal, and EM leaves
such a point slowly or never.
"""

import warnings
from collections.abc import Iterator

import numpy as np

from numpyro_fisher.expectation.conditional import Node
from numpyro_fisher.expectation.joint import Hidden, Joint
from numpyro_fisher.expectation.units import Units

_MOST_GUESSES = 8
_CLUSTERED_ROWS = 2000


def guesses(
    joint: Joint, units: Units, columns: np.ndarray, rng: np.random.Generator
) -> Iterator[Node | None]:
    """``columns`` holds each row's unconstrained data, in its own units. None is no guess."""
    latents = [site for site in joint.hidden if site.is_latent]
    centre, spread = columns.mean(0), columns.std(0) + 1e-300
    means = [
        _group_means(x, units.row_groups[x.name], (columns - centre) / spread) for x in latents
    ]
    # A centred latent may have the units of the data, and its location too.
    placings = [(0.0, 1.0)]
    if any(not site.levels for site in latents) and np.abs(np.log(spread[0])) + abs(centre[0]) > 2:
        placings += [(0.0, spread[0]), (centre[0], spread[0])]
    for turn in range(_MOST_GUESSES if any(site.levels for site in latents) else len(placings)):
        hidden, weights, (location, scale) = (
            joint.example[1].copy(),
            np.ones(units.count),
            placings[turn % len(placings)],
        )
        for site, own in zip(latents, means, strict=True):
            if not site.levels:
                hidden[site.coordinates] = location + scale * _components(site, own, rng)
            elif turn % 2 == 0:
                hidden[site.coordinates] = _clusters(own, site.levels, rng, 1 if turn else 10)[
                    site.groups
                ]
            else:  # classes that overlap, as crossing lines do, are parted by a few chance rows
                hidden[site.coordinates] = rng.integers(site.levels, size=len(site.groups))
                few = rng.permutation(units.count) < 2 * joint.parameters.dim + 4
                weights = np.where(few, 1.0, 1 / units.count)
        yield Node(hidden, weights, 0)
    if latents:
        yield None


def _group_means(site: Hidden, groups: np.ndarray, columns: np.ndarray) -> np.ndarray:
    sums, is_read = np.zeros((site.groups.max() + 1, columns.shape[1])), groups >= 0
    np.add.at(sums, groups[is_read], columns[is_read])
    return sums / np.maximum(np.bincount(groups[is_read], minlength=len(sums)), 1)[:, None]


def _components(site: Hidden, means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A group's coordinates follow its principal components in turn, and the rest are noise."""
    left, values, right = np.linalg.svd(means - means.mean(0), full_matrices=False)
    signs = np.sign(right[:, 0] + 1e-300)
    scores = (np.sqrt(len(means)) * left * signs)[:, values > 1e-9]
    order, place = np.argsort(site.groups, kind="stable"), np.empty(len(site.groups), int)
    place[order] = np.arange(len(order)) % (len(order) // len(means))
    guess, has_score = rng.standard_normal(len(place)), place < scores.shape[1]
    guess[has_score] = (
        0.4 * guess[has_score] + 0.9 * scores[site.groups[has_score], place[has_score]]
    )
    return guess


def _clusters(means: np.ndarray, count: int, rng: np.random.Generator, tries: int) -> np.ndarray:
    """The best of a few runs of k-means, blurred so that no component starts empty or certain."""
    from scipy.cluster import vq

    some = rng.permutation(means)[:_CLUSTERED_ROWS]
    some = some + 1e-3 * rng.standard_normal(some.shape)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of an empty cluster
        runs = [vq.kmeans2(some, count, minit="++", seed=rng)[0] for _ in range(tries)]
    centres = min(runs, key=lambda found: (vq.vq(some, found)[1] ** 2).sum())
    labels = vq.vq(means, centres)[0]
    return np.where(rng.random(len(labels)) < 0.02, rng.integers(count, size=len(labels)), labels)
