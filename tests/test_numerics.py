"""The array-level pieces, against their defining equations and against ArviZ and SciPy."""

import arviz as az
import numpy as np
import pytest
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, signal, stats

from numpyro_fisher.core import lbfgs
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.core.score_steps import match_scores
from numpyro_fisher.sampling import importance, reweighting
from numpyro_fisher.sampling.convergence import mixing

seeded = settings(max_examples=25, deadline=None, derandomize=True)


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(2, 12), st.floats(0.01, 1e3))
@seeded
def test_a_match_step_solves_its_equations(seed, dim, count, step):
    rng = np.random.default_rng(seed)
    mean, factor = rng.normal(size=dim), np.tril(rng.normal(size=(dim, dim)), -1) + np.eye(dim)
    old, (noise, scores) = Gaussian(mean, factor), rng.normal(size=(2, count, dim))
    new = match_scores(old, noise, old.whiten_scores(scores), step)

    draws, share = old.place(noise), step / (1 + step)
    offset, pull = mean - draws.mean(0), scores.mean(0)
    u = step * np.cov(scores.T, bias=True) + share * np.outer(pull, pull)
    v = factor @ factor.T + step * np.cov(draws.T, bias=True) + share * np.outer(offset, offset)
    s = new.factor @ new.factor.T
    np.testing.assert_allclose(s @ u @ s + s, v, atol=1e-7 * np.abs(v).max())
    np.testing.assert_allclose(new.mean, mean + share * (s @ pull - offset), atol=1e-8)


def test_paths_climb_rosenbrocks_valley():
    def objective(points):
        return -optimize.rosen(points.T), -np.array([optimize.rosen_der(p) for p in points])

    starts = np.random.default_rng(0).uniform(-2, 2, (5, 2))
    paths = lbfgs.ascend(objective, starts, *objective(starts), max_steps=200, tolerance=1e-12)
    np.testing.assert_allclose(paths.position, 1.0, atol=1e-4)


@pytest.mark.parametrize("shape", [0.2, 0.6, 1.0])
def test_pareto_smoothing_agrees_with_arviz(shape):
    log_ratios = np.log(stats.genpareto(shape).rvs(4000, random_state=1))
    ours = importance.smooth(log_ratios)
    log_weights, k = array_stats.psislw(-log_ratios)
    assert ours.pareto_k == pytest.approx(float(k), abs=0.01)
    np.testing.assert_allclose(ours.weights, np.exp(log_weights), rtol=0.05)


def test_the_proposals_density_is_a_student_t():
    rng = np.random.default_rng(0)
    proposal = importance.HeavyTailed(Gaussian(rng.normal(size=3), rng.normal(size=(3, 3))))
    core, noise = proposal.core, proposal.noise(rng, 4000)
    exact = stats.multivariate_t(core.mean, core.factor @ core.factor.T, proposal.df)
    np.testing.assert_allclose(proposal.log_density(noise), exact.logpdf(core.place(noise)))
    assert stats.kstest(noise[:, 0], stats.t(proposal.df).cdf).pvalue > 1e-3


@given(st.integers(0, 10**6))
@seeded
def test_marginal_distances_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    values, (weights, other) = rng.gamma(2, size=50), rng.dirichlet(np.ones(50), 2)
    sd = np.sqrt(np.cov(values, aweights=weights, bias=True))
    ours = reweighting.marginal_distances(np.column_stack([values, np.ones(50)]), weights, other)
    np.testing.assert_allclose(
        ours[0], [stats.wasserstein_distance(values, values, weights, other) / sd, 0]
    )
    other_sd = np.sqrt(np.cov(values, aweights=other, bias=True))
    np.testing.assert_allclose(ours[1], [abs(other_sd / sd - 1), 0])


@pytest.mark.parametrize(("correlation", "offset"), [(0.0, 0.0), (0.8, 0.0), (0.5, 0.3)])
def test_ess_and_r_hat_agree_with_arviz(correlation, offset):
    chains = signal.lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=(4, 1000)))
    chains[0] += offset
    bulk, tail, r_hat = (x[0] for x in mixing(chains[..., None]))
    assert bulk == pytest.approx(float(az.ess(chains, method="bulk")), rel=0.03)
    assert tail == pytest.approx(float(az.ess(chains, method="tail", prob=(0.05, 0.95))), rel=0.05)
    assert r_hat == pytest.approx(float(az.rhat(chains)), abs=1e-3)
