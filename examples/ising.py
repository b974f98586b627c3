"""Fit Ising models to binary images by score matching, choose one, and simulate it."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
from numpyro.distributions import constraints
from numpyro.infer import MCMC

import numpyro_fisher as nf

SIDE, IMAGES = 8, 60


def agreements(image):
    """Sums of the products of neighbouring spins: down the columns, and along the rows."""
    spins = 2 * image - 1
    return jnp.stack([(spins[1:] * spins[:-1]).sum(), (spins[:, 1:] * spins[:, :-1]).sum()])


def lattice(couplings):
    return nf.Unnormalized(
        lambda image: (couplings * agreements(image)).sum(),
        event_shape=(SIDE, SIDE),
        support=constraints.boolean,
    )


def isotropic(images):
    numpyro.sample("images", lattice(numpyro.param("coupling", 0.0)), obs=images)


def striped(images):
    numpyro.sample("images", lattice(numpyro.param("couplings", jnp.zeros(2))), obs=images)


def truth():
    numpyro.sample("image", lattice(jnp.array([0.1, 0.6])))


mcmc = MCMC(
    nf.GibbsWithGradients(truth, sweeps=50), num_warmup=100, num_samples=IMAGES, progress_bar=False
)
mcmc.run(jax.random.key(0))
images = np.array(mcmc.get_samples()["image"])

fits = {
    m.__name__: nf.ScoreMatching(m, num_samples=200).run(0, images) for m in (isotropic, striped)
}
table = nf.compare(fits)
print(table, fits[table.index[0]], sep="\n\n")
simulated = {name: fit.predict(1)["images"] for name, fit in fits.items()}

if __name__ == "__main__":
    figure, axes = plt.subplots(3, 8, figsize=(8, 3.2), layout="constrained")
    shown = {"data": images, **{name: draws[0] for name, draws in simulated.items()}}
    for row, (name, pictures) in zip(axes, shown.items(), strict=True):
        for axis, picture in zip(row, pictures, strict=False):
            axis.imshow(picture, cmap="gray_r", vmin=0, vmax=1)
            axis.set(xticks=[], yticks=[])
        row[0].set_ylabel(name)
    figure.savefig("ising.png", dpi=90)
