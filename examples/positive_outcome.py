"""Three likelihoods for the food spending of 235 Belgian households (Engel, 1857)."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from statsmodels.datasets import engel

import numpyro_fisher as nf

LIKELIHOODS = {
    "Normal": lambda typical, spread: dist.Normal(typical, spread * typical),
    "LogNormal": lambda typical, spread: dist.LogNormal(jnp.log(typical), spread),
    "Gamma": lambda typical, spread: dist.Gamma(spread**-2, spread**-2 / typical),
}


def spending(likelihood, income, food):
    intercept = numpyro.sample("intercept", dist.Normal(0.0, 10.0))
    elasticity = numpyro.sample("elasticity", dist.Normal(0.0, 2.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("household", len(income)):
        typical = jnp.exp(intercept + elasticity * jnp.log(income))
        numpyro.sample("food", LIKELIHOODS[likelihood](typical, spread), obs=food)


data = engel.load_pandas().data
tables = {}
for method in (nf.ScoreMatching, nf.FisherVI):
    fits = {name: method(spending).run(0, name, data.income, data.foodexp) for name in LIKELIHOODS}
    tables[method] = nf.compare(fits)
    print(f"{method.__name__}\n{tables[method].round(1).to_string()}\n")
