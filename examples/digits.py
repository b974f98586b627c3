"""Generate and inpaint scikit-learn's 8 x 8 digits (Alpaydin and Kaynak, UCI, CC BY 4.0)."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import numpyro_fisher as nf

rng = np.random.default_rng(0)
held_out, train = np.split(rng.permutation(load_digits().images), [360])
network = nf.ScoreModel().run(0, train)
print(network)

scattered = np.where(rng.random(held_out.shape) < 0.3, np.nan, held_out)
halved = np.where(np.arange(8)[:, None] < 4, held_out, np.nan)
shown = {
    "generated": network.sample(1, 12),
    "held out": held_out,
    "30% lost": scattered,
    "inpainted": network.inpaint(1, scattered),
    "half lost": halved,
    "mean": network.inpaint(1, halved),
    "one draw": network.inpaint(1, halved, num_samples=1)[0],
}

figure, axes = plt.subplots(len(shown), 12, figsize=(9, 5.6), layout="constrained")
colours = plt.get_cmap("gray_r").with_extremes(bad="#f2c48d")
for row, (name, pictures) in zip(axes, shown.items(), strict=True):
    for axis, picture in zip(row, pictures, strict=False):
        axis.imshow(picture, cmap=colours, vmin=0, vmax=16)
        axis.set(xticks=[], yticks=[])
    row[0].set_ylabel(name, fontsize=9)
figure.savefig("digits.png", dpi=90)
