"""The longer studies that go with `tests/test_numpyro_plugs.py`."""

import numpy as np
import numpyro.distributions as dist
from support import prior_only
from test_numpyro_plugs import run_nuts

import numpyro_fisher as nf


def test_from_mcmc_ignores_rounding_on_a_fixed_diagonal():
    mcmc = run_nuts(prior_only(dist.LKJ(3, 20.0)), draws=2000, chains=2)
    assert np.ptp(mcmc.get_samples()["x"][:, 2, 2]) > 0
    assert nf.Posterior.from_mcmc(mcmc).verdict.trusted
