"""How many factors lie behind ten simulated test scores, a tenth of them missing?"""

import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_fisher as nf


def model(scores, count):
    size = scores.shape[1]
    mean = numpyro.sample("mean", dist.Normal(0.0, 100.0).expand([size]))
    loadings = numpyro.sample("loadings", dist.Normal(0.0, 10.0).expand([count, size]))
    noise = numpyro.sample("noise", dist.HalfNormal(10.0).expand([size]))
    with numpyro.plate("person", len(scores)):
        factors = numpyro.sample("factors", dist.Normal().expand([count]).to_event(1))
        numpyro.sample(
            "scores", dist.Normal(mean + factors @ loadings, noise).to_event(1), obs=scores
        )


rng = np.random.default_rng(0)
scores = 100 + rng.normal(size=(400, 2)) @ rng.normal(0, 8, (2, 10)) + rng.normal(0, 6, (400, 10))
scores[rng.random(scores.shape) < 0.1] = np.nan

table = nf.compare({count: nf.GradientEM(model).run(0, scores, count) for count in (1, 2, 3)})
print(table.round(1).to_string())
