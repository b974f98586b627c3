"""How much of what five Cauchy values say of their centre is kept by one number."""

import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_fisher as nf


def model(y=None):
    centre = numpyro.sample("centre", dist.Normal(0.0, 10.0))
    with numpyro.plate("row", 5):
        numpyro.sample("y", dist.Cauchy(centre, 1.0), obs=y)


def maximum_likelihood(y):
    """Reweighted means from each value, since the likelihood may have several peaks."""
    found = y
    for _ in range(25):
        weights = 1 / (1 + (y - found[:, None]) ** 2)
        found = weights @ y / weights.sum(1)
    return found[np.log(weights).sum(1).argmax()]


statistic = nf.InformativeStatistic(model, "centre").run(0, y=np.zeros(5))
summaries = {
    "mean": np.mean,
    "median": np.median,
    "maximum likelihood": maximum_likelihood,
    "equation 32": nf.information.cauchy_location,
}
table = statistic.compare(summaries)
print(table.round(3))

figure, axes = plt.subplots(figsize=(6.5, 2.6), layout="constrained")
bars = axes.barh(table.index, table["information"], xerr=2 * table["se"], color="#7aa6c8")
axes.bar_label(bars, fmt="%.2f", padding=4)
axes.invert_yaxis()
axes.margins(x=0.1)
axes.spines[["top", "right"]].set_visible(False)
axes.set(
    xlabel="Information on the centre, in nats (± 2 se)", title="One number from five Cauchy values"
)
figure.savefig("cauchy_summaries.png", dpi=110)
