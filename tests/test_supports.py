"""Every kind of support, against its known marginals."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer.reparam import CircularReparam
from scipy import stats
from support import assert_follows, assert_moments, prior_only

import numpyro_fisher as nf

ORDERED = dist.TransformedDistribution(
    dist.Normal(np.array([1.0, 0.0]), 0.3).to_event(1), dist.transforms.OrderedTransform()
)


@pytest.mark.parametrize(
    ("prior", "index", "exact"),
    [
        (dist.Gamma(0.7, 2.0), (), stats.gamma(0.7, scale=0.5)),
        (dist.Beta(2.0, 9.0), (), stats.beta(2, 9)),
        (dist.Uniform(-3.0, 40.0), (), stats.uniform(-3, 43)),
        (dist.StudentT(4.0, 1e4, 50.0), (), stats.t(4, 1e4, 50)),
        (dist.Laplace(0.0, 1e-4), (), stats.laplace(0, 1e-4)),
        (dist.Dirichlet(np.array([1.0, 4.0, 2.0])), (1,), stats.beta(4, 3)),
        (dist.LKJ(3, 2.0), (2, 1), stats.beta(2.5, 2.5, -1, 2)),
        (dist.LKJCholesky(3, 2.0), (1, 0), stats.beta(2.5, 2.5, -1, 2)),
        (dist.Wishart(6.0, np.eye(2)), (1, 1), stats.chi2(6)),
        (dist.ZeroSumNormal(1.0, (4,)), (0,), stats.norm(0, 0.75**0.5)),
        (ORDERED, (0,), stats.norm(1, 0.3)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_prior_alone_is_recovered(prior, index, exact):
    draws = nf.FisherVI(prior_only(prior)).run(0).get_samples()["x"]
    assert_follows(draws[:, *index], exact)


def test_an_upper_bound_follows_another_latent():
    def model():
        top = numpyro.sample("top", dist.Uniform())
        numpyro.sample("x", dist.ImproperUniform(constraints.interval(0.0, 1 - top), (), ()))

    draws = nf.FisherVI(model).run(0).get_samples()
    assert (draws["top"] + draws["x"] < 1).all()
    assert_follows(draws["x"], stats.beta(1, 2))  # uniform on the triangle


@pytest.mark.parametrize("method", [nf.FisherVI, nf.NUTSBaseline])
@pytest.mark.parametrize("prior", [dist.VonMises(0.0, 1e-6), dist.Uniform(-np.pi, np.pi)])
def test_an_angle_may_straddle_the_seam(prior, method):
    def model(y):
        angle = numpyro.sample("angle", prior)
        numpyro.sample("y", dist.VonMises(angle, 4.0), obs=y)

    y = np.array([3.0, -2.9, 2.7, -3.1, -2.8])
    resultant = 4 * np.exp(1j * y).sum()
    angle = method(model).run(0, y).get_samples()["angle"]
    assert np.abs(angle).max() <= np.pi
    offsets = np.angle(np.exp(1j * angle) / resultant)
    assert_moments(offsets, 0.0, stats.vonmises(abs(resultant)).rvs(10**5, random_state=0).std())


def test_circular_reparam_is_not_taken_for_an_improper_posterior():
    model = handlers.reparam(prior_only(dist.VonMises(3.0, 2.0)), {"x": CircularReparam()})
    offsets = np.angle(np.exp(1j * (nf.FisherVI(model).run(0).get_samples()["x"] - 3.0)))
    assert_moments(offsets, 0.0, stats.vonmises(2.0).rvs(10**5, random_state=0).std())


def test_a_diffuse_angle_stays_proper():
    draws = nf.FisherVI(prior_only(dist.VonMises(3.0, 0.3))).run(0).get_samples()["x"]
    exact = stats.vonmises(0.3).rvs(10**5, random_state=0)
    assert_moments(np.cos(draws - 3.0), np.cos(exact).mean(), np.cos(exact).std())


def test_a_moving_support_is_fine_when_the_prior_keeps_the_data_inside():
    def model(y):
        top = numpyro.sample("top", dist.Pareto(y.max(), 2.0))
        numpyro.sample("y", dist.Uniform(0.0, top), obs=y)

    y = np.array([0.4, 2.0, 1.1, 1.7, 0.2, 1.5])
    assert_follows(nf.FisherVI(model).run(0, y).get_samples()["top"], stats.pareto(8, scale=2))


def test_a_hard_constraint_by_factor_is_respected():
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("positive", jnp.where(x > -0.5, 0.0, -jnp.inf))

    assert_follows(nf.FisherVI(model).run(0).get_samples()["x"], stats.truncnorm(-0.5, np.inf))
