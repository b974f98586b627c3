"""Recentring: the map is exact, and centred models come out right as they are written."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import NeuTraReparam
from numpyro.infer.util import log_density
from scipy import special, stats
from support import assert_follows, assert_moments, compilations

import numpyro_fisher as nf
from numpyro_fisher.core.compilation import Program, float64
from numpyro_fisher.model.density import read_model
from numpyro_fisher.model.target import Target
from numpyro_fisher.model.uncentring import from_plain, to_plain


def steps(loc, scale, reverse=False):
    def step(previous, _):
        level = numpyro.sample(
            "x", dist.Normal(loc + jnp.tanh(previous), scale * jnp.ones(2)).to_event(1)
        )
        return level, level

    return scan(step, jnp.zeros(2), None, length=3, reverse=reverse)[1]


def joint(size):
    lower = np.tril(np.ones((size, size))) / 2
    return lambda loc, scale: numpyro.sample(
        "x", dist.MultivariateNormal(loc, scale_tril=scale * lower).expand([2])
    )


def entries(family):
    return lambda loc, scale: numpyro.sample("x", family(loc, scale).expand([3]).to_event(1))


LATENTS = {
    "normal": entries(dist.Normal),
    "lognormal": entries(dist.LogNormal),
    "student": entries(lambda loc, scale: dist.StudentT(3.0, loc, scale)),
    "zero sum": lambda _, scale: numpyro.sample("x", dist.ZeroSumNormal(scale, (4,))),
    "walk": lambda _, scale: numpyro.sample("x", dist.GaussianRandomWalk(scale * jnp.ones(2), 4)),
    "small joint": joint(3),
    "large joint": joint(7),
    "scan": steps,
    "reversed scan": lambda loc, scale: steps(loc, scale, reverse=True),
}


@pytest.mark.parametrize("name", LATENTS)
def test_any_centring_is_a_change_of_variables(name):
    def model():
        loc = numpyro.sample("loc", dist.Normal())
        x = LATENTS[name](loc, numpyro.sample("scale", dist.HalfNormal()))
        numpyro.factor("data", jnp.sin(x).sum())

    with float64():
        target = Target(*read_model(model, (), {}, recentres=True))
        plain_target = target.as_written()

        @jax.jit
        def both_ways(chart, position):
            def forward(position):
                return to_plain(target.model, chart, (), position)

            log_det = jnp.linalg.slogdet(jax.jacfwd(forward)(position))[1]
            return (
                forward(position),
                log_det,
                *from_plain(target.model, chart, (), forward(position)),
            )

        @given(st.integers(0, 10**6))
        @settings(max_examples=10, deadline=None, derandomize=True)
        def check(seed):
            position, pull, logs = np.random.default_rng(seed).normal(size=(3, target.dim))
            with compilations() as seen:
                target.recentre(np.exp(2 * logs), pull)
                here = target.evaluate(position[None])
            plain, log_det, back, log_jacobian = both_ways(target.chart, position)
            there = plain_target.evaluate(np.array(plain)[None])
            assert not seen
            assert not np.allclose(plain, position)
            np.testing.assert_allclose(here.watched, there.watched, atol=1e-10)
            np.testing.assert_allclose(here.log_density, there.log_density + log_det)
            np.testing.assert_allclose(back, position, atol=1e-8)
            np.testing.assert_allclose(log_jacobian, log_det)

        check()


def funnel(size):
    v = numpyro.sample("v", dist.Normal(0.0, 3.0))
    numpyro.sample("x", dist.Normal(0.0, jnp.exp(v / 2)).expand([size - 1]).to_event(1))


@pytest.mark.parametrize("size", [10, 100])
def test_neals_funnel_needs_no_refinement(size):
    fit = nf.FisherVI(funnel, refine=False).run(0, size)
    v, x = fit.get_samples().values()
    assert_follows(v, stats.norm(0, 3))
    assert_moments(x * np.exp(-v[:, None] / 2), 0, 1)
    assert "recentred 'x'" in str(fit.verdict)


def groups(y, se, unit=1.0):
    mu = numpyro.sample("mu", dist.Normal(0.0, 5 * unit))
    tau = numpyro.sample("tau", dist.HalfNormal(3 * unit))
    with numpyro.plate("groups", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), se), obs=y)


def moments(weights, means, variances):
    mean = weights @ means
    return mean, np.sqrt(weights @ (variances + means**2) - mean**2)


def exact_groups(y, se):
    """Given tau all is Gaussian, so one grid gives every mean and sd."""
    tau = np.linspace(1e-3, 15, 3000)[:, None]
    total = tau**2 + se**2
    precision = 1 / 25 + (1 / total).sum(1, keepdims=True)
    mu = (y / total).sum(1, keepdims=True) / precision
    squares = (y**2 / total + np.log(total)).sum(1, keepdims=True) - mu**2 * precision
    weights = special.softmax(-(squares + np.log(precision) + tau**2 / 9).ravel() / 2)
    pooling = se**2 / total
    theta = (y + pooling * (mu - y), pooling * tau**2 + pooling**2 / precision)
    parts = {"mu": (mu, 1 / precision), "tau": (tau, 0), "theta": theta}
    return {name: moments(weights, *part) for name, part in parts.items()}


@pytest.mark.parametrize(("seed", "unit"), [(0, 1.0), (1, 1e-5), (2, 1e6), (3, 30.0)])
def test_groups_measured_well_and_badly_in_any_units(seed, unit):
    rng = np.random.default_rng(seed)
    se = 10 ** rng.uniform(-0.7, 1, 12)
    y = rng.normal(rng.normal(1, 0.5, 12), se)
    draws = nf.FisherVI(groups).run(seed, unit * y, unit * se, unit).get_samples()
    assert list(draws) == ["mu", "tau", "theta"]
    for name, exact in exact_groups(y, se).items():
        assert_moments(draws[name] / unit, *exact)


def latent_series(kind, y):
    tau = numpyro.sample("tau", dist.HalfNormal(0.5))

    def step(previous, _):
        level = numpyro.sample("x", dist.Normal(previous, tau))
        return level, level

    if kind == "scan":
        x = scan(step, 0.0, None, length=len(y))[1]
    elif kind == "walk":
        x = numpyro.sample("x", dist.GaussianRandomWalk(tau, len(y)))
    else:
        x = numpyro.sample("x", dist.MultivariateNormal(0.0, scale_tril=tau * np.tri(len(y))))
    numpyro.sample("y", dist.Normal(x, 1.0), obs=y)


@pytest.mark.parametrize(("kind", "length"), [("scan", 400), ("walk", 400), ("joint", 12)])
def test_a_latent_walk_however_it_is_written(kind, length):
    rng = np.random.default_rng(0)
    y = rng.normal(np.cumsum(rng.normal(0, 0.1, length)))
    values, vectors = np.linalg.eigh(np.tri(length) @ np.tri(length).T)
    tau = np.linspace(1e-4, 2.5, 2500)[:, None]
    signal, turned = tau**2 * values, y @ vectors
    heights = stats.norm.logpdf(turned, 0, np.sqrt(1 + signal)).sum(1) - 2 * tau[:, 0] ** 2
    weights, gain = special.softmax(heights), signal / (1 + signal)
    fit = nf.FisherVI(latent_series).run(0, kind, y)
    assert_moments(fit.get_samples()["tau"], *moments(weights, tau, 0))
    assert_moments(
        fit.get_samples()["x"], *moments(weights, gain * turned @ vectors.T, gain @ vectors.T**2)
    )
    assert fit.num_gradients < 150_000


def test_a_thinned_scan_computes_the_same():
    def function(point, xs):
        def step(carry, x):
            new = (jnp.tanh(point[0] * carry[0] + jnp.exp(x * point[1])), carry[0], 2.0)
            return new, (new[0] * carry[1] + carry[2], x, point)

        return [jax.lax.scan(step, (0.1, 0.2, 0.3), xs, reverse=flag) for flag in (False, True)]

    point, xs = np.array([0.5, -0.3], "f"), np.linspace(-1, 1, 300, dtype="f")
    program = Program(function, point, xs)
    found, expected = program.apply(point, program.inputs(xs)), function(point, xs)
    assert program._fast_jaxpr.eqns != program.jaxpr.eqns
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_a_scale_that_a_discrete_latent_chooses_is_left_as_written():
    def model():
        width = numpyro.sample("width", dist.LogNormal(0.0, 0.1))
        wide = numpyro.sample("wide", dist.Bernoulli(0.5))
        numpyro.sample("x", dist.Normal(0.0, width * (1 + 0.5 * wide)))
        numpyro.sample("z", dist.Normal(0.0, width))

    fit = nf.FisherVI(model).run(0)
    assert "recentred 'z'," in fit.verdict.notes[0]
    assert_moments(fit.get_samples()["x"], 0, np.sqrt(1.625 * np.exp(0.02)))


Y, SE = np.array([4, -1.5, 2.2, 0.3, 6.1, 1]), np.array([3, 2.5, 4, 2, 3.5, 3])


def test_a_param_beside_a_weakly_measured_hierarchy():
    def model():
        mu, tau = numpyro.param("mu", 0.0), numpyro.sample("tau", dist.HalfNormal(3.0))
        with numpyro.plate("groups", len(Y)):
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
            numpyro.sample("y", dist.Normal(theta, SE), obs=Y)

    mu, tau = np.linspace(-2, 5, 701), np.linspace(0, 15, 500)[:, None, None]
    terms = stats.norm.logpdf(Y, mu[:, None], np.hypot(SE, tau)).sum(2) - tau[..., 0] ** 2 / 18
    best = mu[special.logsumexp(terms, 0).argmax()]  # whose standard error is 1.4
    assert nf.FisherVI(model).run(0).params["mu"] == pytest.approx(best, abs=0.14)


@pytest.fixture(scope="module")
def fit():
    return nf.FisherVI(groups).run(0, Y, SE)


@pytest.mark.parametrize("family", ["dense", "low_rank"])
def test_the_guide_of_a_recentred_gaussian_serves_neutra(family):
    fit = nf.FisherVI(funnel, family=family, refine=False).run(0, 4)
    neutra = NeuTraReparam(fit.guide, fit.params)
    warped = handlers.seed(neutra.reparam(funnel), 0)
    for noise in np.random.default_rng(0).normal(size=(3, 4)).astype("f"):
        found = log_density(warped, (4,), {}, {"auto_shared_latent": noise})[0]
        assert found == pytest.approx(stats.norm.logpdf(noise).sum(), abs=0.05)
    draws = neutra.transform_sample(np.random.default_rng(1).normal(size=(4000, 4)).astype("f"))
    assert_moments(np.array(draws["x"] * np.exp(-draws["v"][:, None] / 2)), 0, 1)


def test_information_is_measured_in_the_models_own_coordinates():
    def mild():
        v = numpyro.sample("v", dist.Normal(0.0, 0.3))
        numpyro.sample("x", dist.Normal(0.0, jnp.exp(v)))

    fit = nf.FisherVI(mild).run(0)
    found = nf.information.f_information_matrix(fit)
    exact = np.diag([1 / 0.09 + 2, np.exp(0.18)])
    assert fit.verdict.notes
    assert (np.abs(found.value - exact) < 4 * found.se).all()


def test_bounds_cover_the_latents_as_written(fit):
    table = nf.diagnose(fit.variational).table.sort_index().filter(like="theta", axis=0)
    draws = fit.variational.get_samples()["theta"]
    errors = np.abs(draws.mean(0) - exact_groups(Y, SE)["theta"][0]) / draws.std(0)
    assert (errors < table.error_bound + 4 / np.sqrt(len(draws))).all()
    assert table.error_bound.between(0.01, 1).all()


def test_refined_draws_pass_the_stein_test_and_reload_with_their_note(fit, tmp_path):
    assert nf.diagnose(fit).stein.p_value > 0.001
    fit.save(tmp_path / "fit.nc")
    loaded = nf.load(tmp_path / "fit.nc")
    assert loaded.verdict == fit.verdict
    assert loaded.variational.verdict.notes == fit.verdict.notes != ()


def test_the_baseline_samples_the_model_as_written():
    y, se = np.array([4, -3, 2.2, 0.3, 6.1, -1]), np.full(6, 0.3)
    fit = nf.NUTSBaseline(groups).run(0, y, se)
    assert not fit.verdict.notes
    assert_moments(fit.get_samples()["theta"], *exact_groups(y, se)["theta"])
