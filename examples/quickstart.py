"""Food spending against income for 235 Belgian households (Engel, 1857), in raw francs."""

import arviz as az
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from statsmodels.datasets import engel

import numpyro_fisher as nf


def proportional_noise(income, food=None):
    intercept = numpyro.sample("intercept", dist.Normal(0.0, 10.0))
    elasticity = numpyro.sample("elasticity", dist.Normal(0.0, 2.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("household", len(income)):
        log_median = intercept + elasticity * jnp.log(income)
        numpyro.sample("food", dist.LogNormal(log_median, spread), obs=food)


def constant_noise(income, food=None):
    intercept = numpyro.sample("intercept", dist.Normal(0.0, 1000.0))
    slope = numpyro.sample("slope", dist.Normal(0.0, 2.0))
    spread = numpyro.sample("spread", dist.HalfNormal(500.0))
    with numpyro.plate("household", len(income)):
        numpyro.sample("food", dist.Normal(intercept + slope * income, spread), obs=food)


data = engel.load_pandas().data
fit = nf.FisherVI(proportional_noise).run(0, data["income"], food=data["foodexp"])
print(fit)

predicted = fit.predict(1, [500.0, 2000.0])["food"]
print("\nExpected food spending at incomes of 500 and 2,000:", predicted.mean(0).round(), "\n")

other = nf.FisherVI(constant_noise).run(0, data["income"], food=data["foodexp"])
print(az.compare({"proportional": fit.to_inference_data(), "constant": other.to_inference_data()}))
