"""Gradient-EM against closed forms and independent implementations."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hidden_models import (
    NAN,
    ROWS12,
    components,
    correlated,
    em,
    gaussian,
    grouped_data,
    intercepts,
    likelihood_em,
    quartic_energy,
    with_gaps,
)
from scipy import stats
from scored_models import estimate, line, line_data, positive, real
from support import fit_with_plain_covariance

import numpyro_fisher as nf

GRID = np.linspace(-3, 3, 601)


def assert_within(fit, name, expected, errors):
    assert (np.abs(fit.params[name] - expected) <= errors * fit.standard_errors[name]).all()


@pytest.mark.filterwarnings("ignore:.*Too few rows inform")
def test_twelve_rows_give_the_reference_values():
    fit, covariance = fit_with_plain_covariance(em, gaussian, ROWS12, standardize=False)
    np.testing.assert_allclose(fit.params["mean"], [0.25931316, 0.24231914], atol=1e-7)
    np.testing.assert_allclose(
        fit.params["cov"][np.triu_indices(2)], [1.45226328, 1.06357668, 1.04677098], atol=1e-7
    )
    np.testing.assert_allclose(np.diag(covariance)[:2] ** 0.5, [0.34994416, 0.30001532], atol=1e-5)
    score = nf.fic(fit, correction="trace")
    assert score.penalty == pytest.approx(27.27941300, abs=1e-3)
    assert score.value + score.penalty == pytest.approx(48.94710505, abs=1e-5)


@pytest.mark.parametrize(
    ("fn", "expected", "mean"),
    [
        (
            lambda: dist.MultivariateStudentT(5.0, 0.0, np.array([[1, 0], [0.6, 0.8]])),
            1.2103476764,
            0.42,
        ),
        (
            lambda: nf.Unnormalized(quartic_energy, 1.0, 0.5, 1.0, event_shape=2),
            9.5280734768,
            0.0972194847,
        ),
    ],
    ids=["t", "quartic"],
)
def test_a_row_with_a_gap_has_the_reference_score(fn, expected, mean):
    def model(x, y):
        numpyro.sample("x", fn(), obs=x)
        numpyro.sample("y", dist.Normal(real("m")), obs=y)

    has_gap = np.random.default_rng(0).random(1000) < 0.5
    x = np.where(has_gap[:, None], [0.7, NAN], correlated(1000, 2) / 3 + [0.7, 0])
    fit = em(model, x, np.arange(1000) % 2 * 2.0, standardize=False)
    found = fit.row_scores().fitted[has_gap] - 1  # which is the W of every y
    assert abs(found.mean() - expected) < 4 * stats.sem(found) < 0.05
    drawn = fit.get_samples()["x"][:, has_gap, 1].mean(0)
    assert abs(drawn.mean() - mean) < 4 * stats.sem(drawn)


def test_imputations_follow_the_conditional_t():
    shape = np.array([[2, 0.5, 0.3], [0.5, 1, -0.2], [0.3, -0.2, 1.5]])
    x, slope = np.array([0.7, -0.4]), np.linalg.solve(shape[:2, :2], shape[:2, 2])

    def conditional(x, z):
        stretch = (5 + x @ jnp.linalg.solve(shape[:2, :2], x)) / 7
        return dist.StudentT(
            7.0, x @ slope, jnp.sqrt(stretch * (1.5 - shape[2, :2] @ slope))
        ).log_prob(z)

    value, (in_x, in_z) = jax.value_and_grad(conditional, (0, 1))(x, 1.2)
    np.testing.assert_allclose(
        [value, *in_x, in_z], [-1.4143734, 0.1761993, -0.2441960, -0.8573572], atol=1e-5
    )

    def model(rows, y):
        numpyro.sample(
            "x", dist.MultivariateStudentT(5.0, 0.0, np.linalg.cholesky(shape)), obs=rows
        )
        numpyro.sample("y", dist.Normal(real("m")), obs=y)

    rows = np.vstack([np.tile([*x, NAN], (2000, 1)), correlated(50, 3)])
    drawn = em(model, rows, np.sin(np.arange(2050)), num_samples=3).get_samples()["x"][-1, :2000, 2]
    grid = np.linspace(-30, 30, 6001)
    mass = np.cumsum(np.exp(conditional(x, grid + 0.005))) / 100
    assert stats.kstest(drawn, lambda z: np.interp(z, grid, mass)).pvalue > 0.001


def test_a_bivariate_gaussian_in_raw_units_equals_likelihood_em():
    x = with_gaps(correlated(200, 2), 0.3) * [100, 0.01] + [5000, 7]
    fit, (mean, cov) = em(gaussian, x), likelihood_em(x)
    assert_within(fit, "mean", mean, 1e-3)
    assert_within(fit, "cov", cov, 1e-3)


@pytest.mark.parametrize(("groups", "centred"), [(100, True), (100, False), (8, True)])
def test_random_intercepts_match_statsmodels(groups, centred):
    from statsmodels.regression.mixed_linear_model import MixedLM

    group, x, y = grouped_data(groups, 500 // groups)
    fit = em(intercepts, group, x, y, centred)
    peer = MixedLM(y, np.column_stack([np.ones_like(x), x]), group).fit(reml=False)
    expected = [*peer.fe_params, peer.cov_re.item() ** 0.5, peer.scale**0.5]
    for name, value in zip(["mean", "slope", "tau", "sigma"], expected, strict=True):
        assert_within(fit, name, value, 0.01)
    errors = [fit.standard_errors[name] for name in ("mean", "slope")]
    # The mean has a degree of freedom for each group, and the slope one for each other row.
    df = np.array([groups, 500 - groups])
    widening = stats.t.ppf(0.975, df) / stats.norm.ppf(0.975) * np.sqrt(df / (df - 1))
    np.testing.assert_allclose(errors, widening * peer.bse_fe, 0.2 if groups > 8 else 0.01)


@pytest.mark.parametrize("distance", [3, 10])
def test_a_mixture_stacked_by_class_matches_scikit_learn(distance):
    from sklearn.mixture import GaussianMixture

    y = np.random.default_rng(0).normal(size=1000) + distance * (np.arange(1000) >= 300)
    fit = em(components, y)
    peer = GaussianMixture(2, tol=1e-12, reg_covar=0, max_iter=5000, random_state=0).fit(y[:, None])
    np.testing.assert_allclose(np.sort(fit.params["weights"]), np.sort(peer.weights_), atol=1e-4)
    np.testing.assert_allclose(
        np.sort(fit.params["means"]), np.sort(peer.means_.ravel()), atol=1e-3
    )
    if distance == 10:
        assert fit.standard_errors["weights"][0] == pytest.approx((0.21 / 1000) ** 0.5, 0.01)


def test_missing_responses_change_nothing():
    x, y = line_data()
    seen = ~np.isnan(y := with_gaps(y, 0.3))
    np.testing.assert_allclose(
        em(line, x, y).summary(), estimate(line, x[seen], y[seen]).summary(), 1e-5
    )


def test_with_nothing_missing_it_is_score_matching():
    assert em(line, *line_data()).summary().equals(estimate(line, *line_data()).summary())


def test_the_scale_of_effects_under_unnormalised_errors_is_estimated():
    def model(group, y):
        effect = numpyro.sample("effect", dist.Normal(real("m"), positive("tau")).expand([200]))
        fn = nf.Unnormalized(
            lambda v, c, k: -k * (v - c) ** 4 - (v - c) ** 2, effect[group], positive("k")
        )
        numpyro.sample("y", fn, obs=y)

    rng, group = np.random.default_rng(0), np.arange(1000) % 200
    errors = rng.normal(0, 0.5**0.5, 5000)
    errors = errors[rng.random(5000) < np.exp(-(errors**4))][:1000]
    fit = em(model, group, rng.normal(3, 1.5, 200)[group] + errors)
    for name, truth in {"m": 3, "tau": 1.5, "k": 1}.items():
        assert_within(fit, name, truth, 3)
