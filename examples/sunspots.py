"""The order of an autoregression for yearly sunspots (1700-2008), by FIC, AIC and BIC."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from statsmodels.datasets import sunspots
from statsmodels.tsa.ar_model import AutoReg

import numpyro_fisher as nf

ORDERS = range(1, 13)


def autoregression(lags, spots):
    level = numpyro.sample("level", dist.Normal(0.0, 100.0))
    weights = numpyro.sample("weights", dist.Normal(0.0, 1.0).expand([lags.shape[1]]))
    noise = numpyro.sample("noise", dist.HalfNormal(50.0))
    with numpyro.plate("year", len(spots)):
        numpyro.sample("spots", dist.Normal(level + lags @ weights, noise), obs=spots)


series = sunspots.load_pandas().data["SUNACTIVITY"].to_numpy()
skipped = max(ORDERS)  # every order must be scored on the same years
lags = np.column_stack([series[skipped - k : -k] for k in ORDERS])
fits = {p: nf.ScoreMatching(autoregression).run(0, lags[:, :p], series[skipped:]) for p in ORDERS}

table = nf.compare(fits)[["fic", "penalty", "fic_diff", "dse"]]
table["consistent"] = nf.compare(fits, criterion="consistent")["fic"]
for order in ORDERS:
    classical = AutoReg(series, order, hold_back=skipped).fit()
    table.loc[order, ["aic", "bic"]] = classical.aic, classical.bic

chosen = {**table[["fic", "consistent"]].idxmax(), **table[["aic", "bic"]].idxmin()}
print(table.sort_index().round(1), "\n")
print("Order chosen by", ", ".join(f"{name}: {order}" for name, order in chosen.items()))
