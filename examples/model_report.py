"""From a DataFrame to a report: three models of 235 Belgian households' food spending.

Writes report.html and marginals.png to the current folder. The data is Engel's (1857).
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from statsmodels.datasets import engel

import numpyro_fisher as nf


def proportional(income, food):
    """Food takes the same share of every income."""
    share = numpyro.sample("share", dist.Beta(2.0, 2.0))
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    numpyro.sample("food", dist.LogNormal(jnp.log(share * income), spread), obs=food)


def typical_spending(income):
    share = numpyro.sample("share", dist.Beta(2.0, 2.0))
    elasticity = numpyro.sample("elasticity", dist.Normal(1.0, 1.0))
    return 1000 * share * (income / 1000) ** elasticity


def elastic(income, food):
    """Its share changes with income, as Engel's law has it."""
    typical, spread = typical_spending(income), numpyro.sample("spread", dist.HalfNormal(1.0))
    numpyro.sample("food", dist.LogNormal(jnp.log(typical), spread), obs=food)


def elastic_gamma(income, food):
    """The same, with a lighter right tail."""
    typical, spread = typical_spending(income), numpyro.sample("spread", dist.HalfNormal(1.0))
    numpyro.sample("food", dist.Gamma(spread**-2, spread**-2 / typical), obs=food)


data = engel.load_pandas().data
models = {model.__name__: model for model in (proportional, elastic, elastic_gamma)}
fits = {name: nf.FisherVI(m).run(0, data.income, data.foodexp) for name, m in models.items()}
baselines = {
    name: nf.NUTSBaseline(m).run(1, data.income, data.foodexp) for name, m in models.items()
}

diagnosis = nf.diagnose(fits["elastic"], reference=baselines["elastic"])
print(diagnosis, nf.compare(fits).round(1).to_string(), sep="\n\n")
nf.plots.marginals(diagnosis).savefig("marginals.png", dpi=110)
nf.report("report.html", fits, references=baselines, title="Food spending and income")
