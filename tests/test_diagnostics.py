"""Bounds, distances and the Stein test, against closed forms and their nominal rates."""

import math

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.infer import MCMC, NUTS
from scipy import signal, special, stats
from support import prior_only, regression, regression_data

import numpyro_fisher as nf
from numpyro_fisher.core.gaussian import Gaussian
from numpyro_fisher.diagnostics.bounds import from_nodes
from numpyro_fisher.diagnostics.stein import stein_test

GRID = np.sinh(np.linspace(-7, 7, 40_001))


def bounds_by_quadrature(log_density, mean, variance):
    heights = log_density(GRID)
    weights = special.softmax(heights + np.log(np.gradient(GRID)))
    gaussian = Gaussian(np.array([mean]), np.array([variance**0.5]))
    scores = (log_density(GRID + 1e-6) - log_density(GRID - 1e-6)) / 2e-6
    used = weights > 0
    found = from_nodes(
        gaussian, np.array(["x"]), GRID[used, None], scores[used, None], weights[used], kind="true"
    )
    centre = weights @ GRID
    return (
        found,
        (centre - mean) / variance**0.5,
        (weights @ (GRID - centre) ** 2 / variance) ** 0.5,
    )


@pytest.mark.parametrize(
    ("log_density", "mean", "variance", "raw", "each"),
    [
        (stats.norm(1, 1).logpdf, 0.0, 1.0, 1.0, 1.0),
        (stats.norm(0, 2).logpdf, 0.0, 1.0, 1.5, 1.5),
        (lambda x: 5 * x - np.exp(np.minimum(x, 50)), math.log(5), 0.2, 0.178880, 0.399988),
        (stats.t(5).logpdf, 0.0, 5 / 6, 0.7216, 0.7905),
        (stats.logistic.logpdf, 0.0, math.pi**2 / 3, 0.563805, 0.310842),
        (lambda x: np.logaddexp(-(x**2) / 2, -((x - 10) ** 2) / 2), 0.0, 1.0, 7.0711, 7.0711),
    ],
)
def test_reference_bounds_in_one_dimension(log_density, mean, variance, raw, each):
    found, _, _ = bounds_by_quadrature(log_density, mean, variance)
    np.testing.assert_allclose([found.totals.value.raw_wasserstein, *found.each], [raw, each], 3e-4)


def test_reference_bounds_in_two_dimensions():
    nodes, weights = special.roots_hermitenorm(8)
    z, weights = (
        np.dstack(np.meshgrid(nodes, nodes)).reshape(-1, 2),
        np.outer(weights, weights).ravel() / (2 * np.pi),
    )

    def bounds(points, scores, sds):
        return from_nodes(
            Gaussian(np.zeros(2), np.diag(sds)),
            np.array(["a", "b"]),
            points,
            scores,
            weights,
            kind="true",
        )

    root = np.linalg.cholesky([[1, 0.8], [0.8, 1]])
    tied = bounds(z @ root.T, -z @ np.linalg.inv(root), [0.6, 0.6])
    np.testing.assert_allclose(
        [tied.totals.value.wasserstein**2, *tied.each], [32 / 9, 4 / 3, 4 / 3]
    )
    a, e = z.T
    banana = bounds(
        np.column_stack([a, e + 0.2 * a**2]), np.column_stack([0.4 * a * e - a, -e]), [1.0, 1.0]
    )
    np.testing.assert_allclose(
        [banana.totals.value.wasserstein**2, *banana.each], [0.28, 0.4, 0.346410], 1e-5
    )
    assert banana.by_site.fisher_divergence.to_dict() == pytest.approx({"a": 0.08, "b": 0.06})
    narrow = bounds(z * [1, 0.25], -z / [1, 0.25], [1, 0.2])
    np.testing.assert_allclose(
        [*narrow.totals.value[["raw_wasserstein", "wasserstein"]], *narrow.each],
        [2.25, 0.45, 0, 0.45],
        atol=1e-12,
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(-4, 4), st.floats(-2, 2), st.floats(0.2, 5))
def test_the_bound_covers_both_mean_and_sd(skew, mean, variance):
    found, shift, ratio = bounds_by_quadrature(
        lambda x: special.log_ndtr(skew * x) - x**2 / 2, mean, variance
    )
    assert shift**2 + (ratio - 1 / ratio) ** 2 <= found.each[0] ** 2 + 1e-5


@pytest.mark.filterwarnings("ignore::numpyro_fisher.FitWarning")
def test_a_gaussian_posterior_gets_a_true_bound():
    x, y = regression_data()
    fit = nf.FisherVI(regression, family="diagonal", refine=False).run(0, x, y)
    found, precision = nf.diagnose(fit), x.T @ x / 0.25 + np.eye(3) / 25
    mean, sd = fit.params["auto_loc"], fit.params["auto_scale"]
    gap, cov = np.linalg.solve(precision, x.T @ y / 0.25) - mean, np.linalg.inv(precision)
    slope = np.eye(3) - sd[:, None] ** 2 * precision
    expected = np.sqrt(gap**2 + np.diag(slope @ cov @ slope.T)) / sd
    assert found.bounds.kind == "true"
    np.testing.assert_allclose(found.table.error_bound.sort_index(), expected)
    assert found.stein.rejects


@pytest.mark.filterwarnings("ignore::numpyro_fisher.FitWarning")
def test_an_estimated_bound_agrees_with_quadrature():
    def model():
        numpyro.deterministic("twice", 2 * numpyro.sample("x", dist.Gamma(5.0)))
        numpyro.sample("shares", dist.Dirichlet(np.full(3, 30.0)))

    fit = nf.FisherVI(model, family="diagonal", refine=False).run(0)
    found, (mean, sd) = nf.diagnose(fit), (fit.params[n][0] for n in ("auto_loc", "auto_scale"))
    exact = bounds_by_quadrature(lambda x: 5 * x - np.exp(np.minimum(x, 50)), mean, sd**2)[0].each[
        0
    ]
    assert found.bounds.kind == "estimated"
    assert abs(found.table.error_bound.x - exact) < 4 * found.table.bound_se.x
    assert found.table.error_bound.drop("x").isna().all()
    assert found.table.note.twice == "a derived value"


def normal_draws(seed, width=1, count=4000, memory=0.0):
    noise = np.random.default_rng(seed).normal(size=(count, width))
    return signal.lfilter([(1 - memory**2) ** 0.5], [1, -memory], noise, axis=0)


def test_distances_equal_scipys_and_the_closed_form():
    own, reference = 0.5 + 2 * normal_draws(0)[:, 0], normal_draws(1, count=3000)[:, 0]
    row = nf.diagnose({"x": own}, {"x": reference}).table.iloc[0]
    scale = min(reference.std(ddof=1), stats.iqr(reference) / 1.349)
    assert row.w1 == pytest.approx(stats.wasserstein_distance(own, reference) / scale)
    np.testing.assert_allclose(
        [row.w2, row.mean_error, row.sd_ratio], [1.25**0.5, 0.5, 2], atol=0.11
    )
    assert row.differs


@pytest.mark.parametrize(
    ("memory", "bend"), [(0.0, np.positive), (0.9, np.positive), (0.0, np.exp)]
)
def test_honest_samples_lie_at_their_noise_floor(memory, bend):
    found = nf.diagnose(*({"x": bend(normal_draws(seed, 200, 2000, memory))} for seed in (0, 1)))
    table = found.table
    assert table.w1.mean() == pytest.approx(table.noise_floor.mean(), 0.15)
    assert table.w2.mean() == pytest.approx(table.w2_floor.mean(), 0.3)
    assert not table.differs.any()
    assert not found.wasserstein.differs


def test_repeated_draws_raise_the_floor():
    resampled = np.random.default_rng(0).permutation(np.repeat(normal_draws(0, 50, 400), 10, 0))
    found = nf.diagnose({"x": resampled}, {"x": normal_draws(1, 50)})
    assert found.table.w1.mean() == pytest.approx(found.table.noise_floor.mean(), 0.2)
    assert not found.wasserstein.differs


@pytest.mark.parametrize("shift", [np.eye(100)[7], np.full(100, 0.1)], ids=["in one", "spread"])
def test_a_shift_of_one_sd_is_seen_among_a_hundred(shift):
    joint = nf.diagnose(
        {"x": normal_draws(0, 100) + shift}, {"x": normal_draws(1, 100)}
    ).wasserstein
    assert joint == pytest.approx(1, abs=0.15)
    assert joint.differs


def test_a_lost_correlation_is_seen_jointly_alone():
    tied = normal_draws(0, 2) @ np.linalg.cholesky([[1, 0.9], [0.9, 1]]).T
    found = nf.diagnose({"x": normal_draws(1, 2)}, {"x": tied})
    assert not found.table.differs.any()
    assert found.wasserstein == pytest.approx((10**0.5 - 1) * (2 / np.pi) ** 0.5, 0.1)


def test_every_source_is_read_and_constants_raise_no_alarm(tmp_path):
    def model():
        numpyro.sample("matrix", dist.LKJ(2, 5.0))
        numpyro.sample("root", dist.LKJCholesky(2, 5.0))
        numpyro.sample("angle", dist.VonMises(3.0, 20.0))
        numpyro.sample("below", dist.Uniform(0, numpyro.sample("top", dist.Gamma(9.0))))

    fit = nf.FisherVI(model).run(0)
    mcmc = MCMC(
        NUTS(prior_only(dist.LKJ(2, 5.0))), num_warmup=200, num_samples=1000, progress_bar=False
    )
    mcmc.run(jax.random.key(0))
    found = nf.diagnose(mcmc, {"x": fit.get_samples()["matrix"]})
    assert not found.table.differs.any()
    assert not found.wasserstein.differs
    assert found.table.w1["x[0, 0]"] == 0
    assert found.stein.p_value > 0.001

    fit.save(tmp_path / "fit.nc")
    for source in (fit.to_inference_data(), nf.load(tmp_path / "fit.nc"), fit.get_samples()):
        assert nf.diagnose(source, fit).table.w1.max() == 0
    with jax.enable_x64(True):
        exact = jax.jit(numpyro.infer.Predictive(model, num_samples=1000))(jax.random.key(0))
    assert nf.diagnose(exact, fit).stein.p_value > 0.001
    assert nf.diagnose(exact | {"top": 1.2 * exact["top"]}, model=model).stein.p_value < 0.001


@pytest.mark.parametrize("memory", [0.0, 0.8])
def test_the_stein_test_keeps_its_level(memory):
    rng, draws = (
        np.random.default_rng(0),
        (normal_draws(seed, 3, 400, memory) for seed in range(200)),
    )
    rejected = sum(stein_test(x, -x, 400 * (1 - memory) / (1 + memory), rng).rejects for x in draws)
    assert stats.binomtest(rejected, 200, 0.05).pvalue > 0.001


X = normal_draws(0, 2, 100)
REFUSED = {
    "sites": ({"a": X}, {"b": X}, "has no site 'b'"),
    "shapes": ({"a": X}, {"a": X[:, 0]}, r"'a' has shape \(2,\).*\(\)"),
    "few": ({"a": X}, {"a": X.reshape(4, 25, 2)}, "too few draws: 4"),
    "uneven": ({"a": X, "b": X[:50]}, None, "'b' has another number"),
    "nan": ({"a": X}, {"a": X * [1, np.nan]}, "reference, 'a' has draws that are not finite"),
    "text": ({"a": ["x"] * 100}, None, "not an array of numbers"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    own, reference, message = REFUSED[case]
    with pytest.raises(nf.ModelError, match=message):
        nf.diagnose(own, reference)


def test_the_stein_test_needs_a_model_and_constrained_draws():
    with pytest.raises(nf.ModelError, match="model="):
        _ = nf.diagnose({"x": X[:, 0]}).stein
    with pytest.raises(nf.ModelError, match="'x' are constrained"):
        _ = nf.diagnose({"x": X[:, 0]}, model=prior_only(dist.HalfNormal())).stein


def test_heavy_tails_hide_no_shift_and_a_drifting_chain_is_not_passed():
    own, reference = np.random.default_rng(0).standard_cauchy((2, 2000))
    assert nf.diagnose({"x": own + 1}, {"x": reference}).table.differs.all()
    assert not nf.diagnose({"x": own}, {"x": reference}).table.differs.any()
    assert nf.diagnose({"x": np.linspace(0, 4, 1000)}, {"x": X[:, 0]}).unjudged == ["x"]


def test_draws_off_the_simplex_are_refused():
    draws = np.random.default_rng(0).dirichlet(np.ones(3), 100) * [1, 1, 5]
    with pytest.raises(nf.ModelError, match="inside their support"):
        _ = nf.diagnose({"x": draws}, model=prior_only(dist.Dirichlet(np.ones(3)))).stein
