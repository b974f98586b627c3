"""Births per woman in 219 countries and regions, with the gaps that the World Bank's data has.

Small states were often not counted in early years, so dropping incomplete rows drops them.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist
from statsmodels.datasets import fertility

import numpyro_fisher as nf

YEARS = ["1960", "1985", "2000", "2010"]


def model(log_births):
    size = log_births.shape[1]
    mean = numpyro.sample("mean", dist.Normal(1.0, 1.0).expand([size]))
    sd = numpyro.sample("sd", dist.HalfNormal(1.0).expand([size]))
    root = sd[:, None] * numpyro.sample("root", dist.LKJCholesky(size))
    with numpyro.plate("country", len(log_births)):
        numpyro.sample("log_births", dist.MultivariateNormal(mean, scale_tril=root), obs=log_births)


births = fertility.load_pandas().data.set_index("Country Name")[YEARS]
fit = nf.GradientEM(model).run(0, np.log(births))
print(fit.verdict, fit.summary(["mean", "sd"]).round(3), sep="\n")
print("Means of the complete rows:", np.log(births).dropna().mean().round(3).to_list())

completed = np.exp(fit.get_samples()["log_births"])
for row in np.flatnonzero(births["1960"].isna() & births["1985"].notna()):
    low, middle, high = np.quantile(completed[:, row, 0], [0.05, 0.5, 0.95])
    print(f"{births.index[row]} in 1960: {middle:.1f} ({low:.1f} to {high:.1f})")
