"""Results and the loss inside NumPyro's own tools."""

from contextlib import nullcontext

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import MCMC, NUTS, SVI, HMCGibbs, Predictive, autoguide
from numpyro.infer.reparam import NeuTraReparam
from scipy import optimize, stats
from support import assert_moments, prior_only, regression, regression_data, regression_posterior

import numpyro_fisher as nf

KEY = jax.random.key(0)
X, Y = regression_data()


def run_nuts(model, *args, draws=1000, chains=1, start=None, **kwargs):
    settings = {"num_chains": chains, "chain_method": "sequential", "progress_bar": False}
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=draws, **settings)
    mcmc.run(KEY, *args, init_params=start, **kwargs)
    return mcmc


def run_svi(model, guide, *args, steps, rate=0.05):
    optimiser = optax.adam(optax.cosine_decay_schedule(rate, steps))
    svi = SVI(model, guide, optimiser, nf.FisherDivergence())
    return svi.run(KEY, steps, *args, progress_bar=False)


@pytest.mark.parametrize("prior", [dist.Gamma(0.5, 1.0), dist.LogNormal()])
def test_predictive_picks_among_the_returned_draws(prior):
    model = prior_only(prior)
    fit = nf.FisherVI(model).run(0)
    predictive = Predictive(
        model, guide=fit.guide, params=fit.params, num_samples=4000, return_sites=["x"]
    )
    picked, own = np.asarray(predictive(KEY)["x"]), fit.get_samples()["x"]
    assert np.isin(picked, own.astype(np.float32)).all()
    assert stats.ks_2samp(picked, own).pvalue > 1e-3


@pytest.mark.parametrize("family", ["dense", "diagonal"])
def test_neutra_samples_in_the_gaussians_coordinates(family):
    gaussian = nf.FisherVI(regression, family=family).run(0, X, Y).variational
    neutra = NeuTraReparam(gaussian.guide, gaussian.params)
    draws = run_nuts(neutra.reparam(regression), X, Y, draws=4000).get_samples()
    beta = neutra.transform_sample(draws["auto_shared_latent"])["beta"]
    np.testing.assert_allclose(beta, draws["beta"], atol=1e-5)
    assert_moments(np.asarray(beta), *regression_posterior(X, Y))
    if family == "dense":
        assert_moments(np.asarray(draws["auto_shared_latent"]), 0.0, 1.0)


def test_from_mcmc_keeps_the_draws_and_checks_the_arguments():
    mcmc = run_nuts(regression, X, Y, chains=2)
    fit = nf.Posterior.from_mcmc(mcmc, X, y=Y)
    assert fit.verdict.trusted
    np.testing.assert_array_equal(fit.get_samples()["beta"], mcmc.get_samples()["beta"])
    assert fit.to_inference_data().log_likelihood["y"].shape == (2, 1000, 40)
    with pytest.warns(nf.FitWarning, match="another density"):
        nf.Posterior.from_mcmc(mcmc, X, y=Y + 1)
    with pytest.raises(nf.ModelError, match="'beta'"):
        nf.Posterior.from_mcmc(mcmc, X[:, :2], y=Y)


def test_from_mcmc_sees_draws_mapped_with_a_stale_bound():
    def model():
        top = numpyro.sample("top", dist.Normal(7.0, 0.5))
        numpyro.sample("x", dist.TruncatedNormal(7.0, 1.0, high=top))

    with pytest.warns(nf.FitWarning, match="'x' on the wrong scale"):
        nf.Posterior.from_mcmc(run_nuts(model))


@pytest.mark.parametrize(
    ("weight", "reason"), [(0.4, "2 separate modes"), (1e-9, "never came near"), (1 - 1e-6, None)]
)
def test_from_mcmc_sees_a_chain_that_stays_in_one_mode(weight, reason):
    def model():
        parts = dist.Normal(np.array([-3.0, 3.0]), 0.3)
        shares = dist.Categorical(np.array([weight, 1 - weight]))
        numpyro.sample("x", dist.MixtureSameFamily(shares, parts))

    mcmc = run_nuts(model, draws=3000, start={"x": -3.0})
    assert mcmc.get_samples()["x"].max() < 0
    with pytest.warns(nf.FitWarning, match=f"{reason}.*'x'") if reason else nullcontext():
        assert nf.Posterior.from_mcmc(mcmc).verdict.trusted == (reason is None)


def test_from_mcmc_sees_a_chain_on_one_side_of_an_angles_cut():
    mcmc = run_nuts(prior_only(dist.VonMises(np.pi, 70.0)), draws=5000, start={"x": 4.0})
    assert mcmc.get_samples()["x"].min() > 0
    with pytest.warns(nf.FitWarning, match=r"About [45]\d% of the posterior lies beyond.*'x'"):
        nf.Posterior.from_mcmc(mcmc)


def test_from_mcmc_sees_a_site_that_never_moves():
    def model():
        numpyro.sample("moving", dist.Normal(numpyro.sample("stuck", dist.Normal())))

    kernel = HMCGibbs(NUTS(model), lambda gibbs_sites, **_: gibbs_sites, ["stuck"])
    mcmc = MCMC(kernel, num_warmup=300, num_samples=3000, progress_bar=False)
    mcmc.run(KEY)
    with pytest.warns(nf.FitWarning, match="never moved in 'stuck'"):
        nf.Posterior.from_mcmc(mcmc)


@pytest.mark.parametrize(
    "make_guide",
    [
        autoguide.AutoMultivariateNormal,
        lambda model: autoguide.AutoLowRankMultivariateNormal(model, rank=3),
        autoguide.AutoBNAFNormal,
    ],
)
def test_the_loss_finds_a_gaussian_posterior(make_guide):
    guide = make_guide(regression)
    result = run_svi(regression, guide, X, Y, steps=8000, rate=0.02)
    draws = guide.sample_posterior(KEY, result.params, sample_shape=(4000,))["beta"]
    assert_moments(np.asarray(draws), *regression_posterior(X, Y))


@pytest.mark.parametrize("guide_class", [autoguide.AutoNormal, autoguide.AutoDiagonalNormal])
def test_the_loss_contracts_onto_heavy_tails_from_a_wide_start(guide_class):
    model = prior_only(dist.StudentT(2.0, 3.0, 1.0))
    guide = guide_class(model, init_scale=30.0)
    result = run_svi(model, guide, steps=4000)
    draws = guide.sample_posterior(KEY, result.params, sample_shape=(4000,))["x"]

    def imbalance(sd):  # the fixed point has variance(score) * sd**2 = 1
        return stats.norm(0, sd).expect(lambda x: (3 * x / (2 + x**2)) ** 2) * sd**2 - 1

    assert_moments(np.asarray(draws), 3.0, optimize.brentq(imbalance, 0.1, 10))


def test_the_loss_refuses_a_point_mass():
    with pytest.raises(nf.ModelError, match="AutoDelta"):
        run_svi(regression, autoguide.AutoDelta(regression), X, Y, steps=1)
