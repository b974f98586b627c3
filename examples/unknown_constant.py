"""Petal lengths and widths of 150 irises (Anderson, 1935), by a density with no known normaliser.

A Gaussian has one peak. A quartic term in the length allows a second, at the price of an integral
that has no closed form and that score matching never needs.
"""

import numpyro
import numpyro.distributions as dist
from sklearn.datasets import load_iris

import numpyro_fisher as nf


def energy(petal, powers, slope, offset, noise):
    length, width = petal
    polynomial = sum(weight * (length - 3.5) ** (k + 1) for k, weight in enumerate(powers))
    return polynomial - ((width - offset - slope * length) / noise) ** 2 / 2


def model(degree, petals):
    powers = numpyro.sample("powers", dist.Normal(0.0, 1.0).expand([degree]))
    slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
    offset = numpyro.sample("offset", dist.Normal(0.0, 1.0))
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    density = nf.Unnormalized(energy, powers, slope, offset, noise, event_shape=(2,))
    with numpyro.plate("flower", len(petals)):
        numpyro.sample("petal", density, obs=petals)


flowers = load_iris(as_frame=True).data.sample(frac=1, random_state=0)  # it comes sorted by species
petals = flowers[["petal length (cm)", "petal width (cm)"]].to_numpy()
fits = {
    name: nf.ScoreMatching(model).run(0, degree, petals)
    for name, degree in (("Gaussian", 2), ("quartic", 4))
}
table = nf.compare(fits)
print(fits["quartic"], table.round(1).to_string(), sep="\n\n")
