"""The longer studies that go with `tests/test_em_references.py`."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hidden_models import (
    NAN,
    correlated,
    em,
    factor_data,
    factors,
    gaussian,
    likelihood_em,
    modelled_predictor,
    quartic_pair,
    with_gaps,
)
from scipy import optimize, special, stats
from scored_models import estimate, line_data, positive, real
from test_em_references import GRID, assert_within

import numpyro_fisher as nf
from numpyro_fisher.core import sandwich


def test_jacobian_reuse_matches_full_update():
    x = with_gaps(correlated(8000, 6), 0.3)
    fit, (mean, cov) = em(gaussian, x), likelihood_em(x, 60)
    assert_within(fit, "mean", mean, 0.05)
    assert_within(fit, "cov", cov, 0.05)
    information = np.zeros((6, 6))
    for seen in ~np.isnan(x):
        information[np.ix_(seen, seen)] += np.linalg.inv(cov[np.ix_(seen, seen)])
    np.testing.assert_allclose(
        fit.standard_errors["mean"], np.diag(np.linalg.inv(information)) ** 0.5, 0.06
    )


@pytest.mark.parametrize("rank", [1, 3])
def test_factor_analysis_matches_scikit_learn(rank):
    from sklearn.decomposition import FactorAnalysis

    x = factor_data(400, 8, rank)
    fit = em(factors, x, rank)
    peer = FactorAnalysis(rank, tol=1e-10, svd_method="lapack", max_iter=10_000).fit(x)
    assert_within(fit, "noise", peer.noise_variance_**0.5, 0.02)
    loadings = fit.params["loadings"]
    np.testing.assert_allclose(
        loadings.T @ loadings, peer.components_.T @ peer.components_, atol=2e-3
    )
    assert np.isnan(fit.standard_errors["loadings"]).all() == (rank > 1)
    assert nf.fic(fit).trusted


def test_crossed_groups_get_the_likelihoods_errors():
    def model(i, j, y):
        first = numpyro.sample("first", dist.Normal(0, positive("a")).expand([12]))
        second = numpyro.sample("second", dist.Normal(0, positive("b")).expand([9]))
        numpyro.sample("y", dist.Normal(real("m") + first[i] + second[j], positive("s")), obs=y)

    rng = np.random.default_rng(0)
    i, j = rng.integers(12, size=150), rng.integers(9, size=150)
    y = 5 + rng.normal(size=12)[i] + 2 * rng.normal(size=9)[j] + rng.normal(size=150)

    def covariance(p):
        shared = p[0] ** 2 * (i == i[:, None]) + p[1] ** 2 * (j == j[:, None])
        return shared + p[3] ** 2 * np.eye(150)

    def loss(p):
        return -stats.multivariate_normal(np.full(150, p[2]), covariance(p)).logpdf(y)

    def w(p):
        precision = np.linalg.inv(covariance(p))
        return y.var() * (2 * np.trace(precision) - ((precision @ (y - p[2])) ** 2).sum())

    from statsmodels.tools.numdiff import approx_hess

    with mock.patch.object(
        sandwich, "calibrate_likelihood", wraps=sandwich.calibrate_likelihood
    ) as spy:
        fit, best = em(model, i, j, y), optimize.minimize(loss, [1, 2, 5, 1]).x
    factor, _, is_logarithmic = spy.call_args.args
    plain_errors = np.linalg.norm(factor, axis=1) * np.where(is_logarithmic, best, 1)
    assert (fit.summary().se > plain_errors).all()
    np.testing.assert_allclose(fit.summary().estimate, best, 1e-4)
    np.testing.assert_allclose(
        plain_errors, np.diag(np.linalg.inv(approx_hess(best, loss))) ** 0.5, 1e-2
    )
    score, spread = nf.fic(fit), np.linalg.inv(approx_hess(best, loss))
    assert score.value + score.penalty == pytest.approx(w(best), 1e-4)
    assert score.penalty == pytest.approx(-np.trace(spread @ approx_hess(best, w)), 1e-2)


def test_chains_find_the_root_that_quadrature_finds():
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal([0, 0], np.linalg.inv([[1, -0.5], [-0.5, 1]]), 5000)
    x = x[rng.random(5000) < np.exp(-(x**4).sum(1))][:600]
    has_gap = rng.random(600) < special.expit(3 * x[:, 0])
    a, b = np.broadcast_arrays(x[:, :1], np.where(has_gap[:, None], GRID, x[:, 1:]))
    slopes = np.array([[-a, -b], [b, a], [-4 * a**3, -4 * b**3]])
    laplacians = np.array([-2 + 0 * a, 0 * a, -12 * (a**2 + b**2)])
    theta = np.array([1, 0.5, 1])
    for _ in range(60):
        weights = special.softmax(
            np.tensordot(theta, [-(a**2 + b**2) / 2, a * b, -(a**4) - b**4], 1), 1
        )
        gram = (slopes * weights).reshape(3, -1) @ slopes.reshape(3, -1).T
        theta = -np.linalg.solve(gram, (laplacians * weights).sum((1, 2)))
    fit = em(quartic_pair, np.where(has_gap[:, None] * [0, 1], NAN, x), standardize=False)
    table = fit.summary()
    assert (
        np.abs(table.estimate - theta) < 4 * fit.verdict.checks["sampling_error"] * table.se
    ).all()


def test_two_ways_of_writing_a_gaussian_agree():
    x, y = line_data()
    x, y = with_gaps(x, 0.3), with_gaps(y, 0.2, 1)
    chained, whole = em(modelled_predictor, x, y), em(gaussian, np.column_stack([x, y]))
    cov = whole.params["cov"]
    assert chained.params["b"] == pytest.approx(cov[0, 1] / cov[0, 0], 1e-6)
    assert nf.compare({"chained": chained, "whole": whole}).fic_diff.max() < 1e-2


def test_unnormalised_components_are_summed():
    def latent(y):
        weight, means = numpyro.sample("weight", dist.Uniform()), real("means", 2)
        with numpyro.plate("row", len(y)):
            z = numpyro.sample("z", dist.Bernoulli(weight))
            numpyro.sample("y", nf.Unnormalized(lambda v, m: -((v - m) ** 2) / 2, means[z]), obs=y)

    def summed(y):
        weight, means = numpyro.sample("weight", dist.Uniform()), real("means", 2)
        mixing = dist.Categorical(jnp.stack([1 - weight, weight]))
        numpyro.sample("y", dist.MixtureSameFamily(mixing, dist.Normal(means)), obs=y)

    rng = np.random.default_rng(0)
    y = rng.normal(size=1000) + 3 * (rng.random(1000) < 0.7)
    np.testing.assert_allclose(
        *(np.sort(f.params["means"]) for f in (em(latent, y), estimate(summed, y))), 1e-4
    )
