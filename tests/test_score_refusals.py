"""What score matching must refuse, or must not trust."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scored_models import (
    estimate,
    gamma,
    line,
    line_data,
    mixture,
    normal,
    positive,
    quartic,
    real,
    student,
)

import numpyro_fisher as nf

Y = np.random.default_rng(0).normal(3.0, 0.6, 100)
GROUPS = np.arange(100) % 5
CIRCLE = dist.constraints.circular


def observing(make):
    def model(y):
        numpyro.sample("y", make(), obs=y)

    return model


def shaped(function):
    return observing(
        lambda: nf.Unnormalized(lambda v, m, s: function((v - m) / s), real("m"), positive("s"))
    )


def huber(r):
    return -jnp.where(jnp.abs(r) < 1, r**2 / 2, jnp.abs(r) - 0.5)


def centred(y):
    effects = numpyro.sample("effect", dist.Normal(real("m"), positive("tau")).expand([5]))
    numpyro.sample("y", dist.Normal(effects[GROUPS], positive("s")), obs=y)


def non_centred(y):
    effects = real("m") + positive("tau") * real("offset", 5)[GROUPS]
    numpyro.sample("y", dist.Normal(effects, positive("s")), obs=y)


def per_row(y):
    sigma = positive("s")
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(real("z"), sigma), obs=y)


def as_factor(y):
    numpyro.factor("likelihood", dist.Normal(real("m"), positive("s")).log_prob(y).sum())


def tobit(y):
    fn = dist.Normal(real("m"), positive("s"))
    numpyro.sample("y", fn.mask(y > 2.5), obs=y)
    numpyro.factor("censored", jnp.where(y > 2.5, 0.0, jnp.log(fn.cdf(2.5))))


def with_gaps(y):
    fn = dist.Normal(real("m"), positive("s"))
    with numpyro.plate("row", len(y)):
        filled = numpyro.sample("y", fn, obs=y, obs_mask=y > 2.5)
        numpyro.sample("other", dist.Normal(filled), obs=Y)


def residual(y):
    numpyro.sample("y", dist.Normal(0.0, positive("s")), obs=y - real("m"))


def shifted_gamma():
    shift = dist.transforms.AffineTransform(real("shift"), 1.0)
    return dist.TransformedDistribution(dist.Gamma(positive("shape"), 1.0), shift)


REFUSED = {
    "laplace": (observing(lambda: dist.Laplace(real("m"), positive("s"))), Y, "'y' has a kink"),
    "far laplace": (observing(lambda: dist.Laplace(real("m"), positive("s"))), Y + 1e4, "kink"),
    "asymmetric": (
        observing(lambda: dist.AsymmetricLaplace(real("m"), positive("s"), 2.0)),
        Y,
        "kink",
    ),
    "slight kink": (shaped(lambda r: -(r**2) - 0.1 * jnp.abs(r)), Y, "'y' has a kink"),
    "root": (shaped(lambda r: -jnp.sqrt(r**2)), Y, "'y' has a kink"),
    "edge": (
        observing(
            lambda: nf.Unnormalized(
                lambda v, m: jnp.where(v > 1, -((v - m) ** 2), -jnp.inf), real("m")
            )
        ),
        Y,
        "'y' jumps",
    ),
    "huber": (shaped(huber), Y, "second derivative"),
    "uniform": (observing(lambda: dist.Uniform(0.0, 9 + positive("b"))), Y, "support of site 'y'"),
    "pareto": (observing(lambda: dist.Pareto(positive("low"), 2.0)), Y, "support of site 'y'"),
    "shifted": (observing(shifted_gamma), Y, "support of site 'y'"),
    "torn circle": (
        observing(lambda: nf.Unnormalized(lambda v, k: -k * v**2, positive("k"), support=CIRCLE)),
        Y - 3,
        "'y' is circular",
    ),
    "censored": (
        observing(lambda: dist.RightCensoredDistribution(dist.Normal(real("m"), 1.0), Y > 3.5)),
        np.minimum(Y, 3.5),
        "'y' is censored",
    ),
    "tobit": (tobit, Y, "'censored' is a factor"),
    "zero": (gamma, np.append(Y, 0.0), "'y' lies exactly on the edge.*row 100"),
    "negative": (gamma, np.append(Y, -1.0), "'y' lies outside"),
    "fraction": (observing(lambda: dist.Poisson(positive("r"))), Y, "'y' lies outside"),
    "degrees": (observing(lambda: dist.VonMises(0.0, positive("k"))), 30 * Y, "radians"),
    "constant": (normal, np.full(20, 0.1), "'y' is constant"),
    "constant column": (normal, np.column_stack([Y, 0 * Y]), "constant in column 1"),
    "no successes": (observing(lambda: dist.Bernoulli(logits=real("a"))), 0 * GROUPS, "constant"),
    "sum": (
        observing(lambda: dist.Normal(real("a") + real("b"), positive("s"))),
        Y,
        "identify 'a', 'b':",
    ),
    "product": (
        observing(lambda: dist.Normal(real("a") * positive("b"), 1.0)),
        Y,
        "identify 'a', 'b'",
    ),
    "constant only": (
        observing(lambda: nf.Unnormalized(lambda v, m, c: c - (v - m) ** 2, real("m"), real("c"))),
        Y,
        "identify 'c':",
    ),
    "constant factor": (
        observing(
            lambda: nf.Unnormalized(
                lambda v, m, c: jnp.log(c / (1 + (v - m) ** 2)), real("m"), positive("c")
            )
        ),
        Y,
        "identify 'c':",
    ),
    "nan": (normal, np.append(Y, np.nan), "'y' holds NaN.*GradientEM"),
    "obs_mask": (with_gaps, Y, "'y' has gaps.*GradientEM"),
    "centred": (centred, Y, "'effect' has a prior that depends.*GradientEM"),
    "non-centred": (non_centred, Y, "'offset' enters scaled by 'tau'.*GradientEM"),
    "per row": (per_row, Y, "'z' has a value for each row.*GradientEM"),
    "factor": (as_factor, Y, "factor.*Unnormalized"),
    "residual": (residual, Y, "data, mask or scale of site 'y'"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    model, y, message = REFUSED[case]
    with pytest.raises(nf.ModelError, match=message):
        estimate(model, y)


def test_a_missing_predictor_is_named():
    x, y = line_data()
    x[7] = np.nan
    with pytest.raises(nf.ModelError, match=r"'x' has nan at index 7.*GradientEM"):
        estimate(line, x, y)


@pytest.mark.parametrize("family", [dist.SoftLaplace, dist.Logistic, dist.Gumbel, dist.Cauchy])
def test_smooth_densities_are_not_taken_for_kinked(family):
    assert estimate(observing(lambda: family(real("m"), positive("s"))), Y).verdict.trusted


def test_fixed_effects_are_estimated_when_named():
    fit = estimate(centred, Y, parameters=["effect", "s"])
    np.testing.assert_allclose(fit.params["effect"], Y.reshape(-1, 5).mean(0))


@pytest.mark.parametrize("method", [nf.FisherVI, nf.NUTSBaseline])
def test_a_posterior_needs_the_constant(method):
    with pytest.raises(nf.ModelError, match=r"'y' is Unnormalized.*'a', 'b'.*ScoreMatching"):
        method(quartic).run(0, Y)
    with pytest.raises(nf.ModelError, match="ScoreMatching"):
        method(shaped(lambda r: -(r**2))).run(0, Y)


def test_an_unnormalised_prior_with_a_fixed_constant_is_fine():
    def model():
        numpyro.sample("x", nf.Unnormalized(lambda v: -((v - 2) ** 2) / 2))

    assert abs(nf.FisherVI(model).run(0).get_samples()["x"].mean() - 2) < 0.1


def separated(distance, count=1000, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=count) + distance * (rng.random(count) < 0.7)


def unnormalised_mixture(y):
    def density(v, weight, mu):
        return jnp.logaddexp(weight - (v - mu[0]) ** 2 / 2, -((v - mu[1]) ** 2) / 2)

    fn = nf.Unnormalized(
        density, numpyro.param("weight", 0.0), numpyro.param("mu", np.array([1, 6.0]))
    )
    numpyro.sample("y", fn, obs=y)


def inflated(y):
    gate = numpyro.sample("gate", dist.Uniform())
    numpyro.sample("y", dist.ZeroInflatedPoisson(gate, positive("rate")), obs=y)


def extra_zeros(rate, seed):
    rng = np.random.default_rng(seed)
    return rng.poisson(rate, 1000) * (rng.random(1000) > 0.3)


def test_extra_zeros_beside_small_counts_are_estimated():
    fit = estimate(inflated, extra_zeros(3, 0))
    assert abs(fit.params["gate"] - 0.3) < 3 * fit.standard_errors["gate"]


UNTRUSTED = {
    "ties": (
        observing(lambda: dist.Cauchy(real("m"), positive("s"))),
        np.append(Y[:8], [3.0] * 6),
        "collapsed",
    ),
    "improper": (quartic, np.random.default_rng(0).standard_t(5, 500), "cannot be normalised"),
    "no maximum": (student, np.random.default_rng(0).uniform(size=200), "no maximum in 'df'"),
    "separable": (
        observing(lambda: dist.Bernoulli(logits=real("b") * (Y - 3))),
        Y > 3,
        "no maximum in 'b'",
    ),
    **{f"{d} sds apart": (mixture, separated(d), "'weight' shifts mass") for d in (6, 10, 100)},
    "many rows": (mixture, separated(6, 50_000), "'weight' shifts mass"),
    "unnormalised mixture": (unnormalised_mixture, separated(8), "'weight' shifts mass"),
    "two rows": (normal, Y[:2], "no more values"),
    **{f"extra zeros {s}": (inflated, extra_zeros(8, s), "'gate'") for s in range(3)},
    "one event": (
        observing(lambda: dist.GaussianRandomWalk(positive("s"), 100)),
        np.cumsum(Y - 3),
        "single event",
    ),
}


@pytest.mark.parametrize("case", UNTRUSTED)
def test_untrusted(case):
    model, y, message = UNTRUSTED[case]
    with pytest.warns(nf.FitWarning, match=message) as caught:
        fit = estimate(model, y)
    assert len(caught) == 1
    assert not fit.verdict.trusted
    assert "NOT TRUSTED" in repr(fit)


def test_an_indefinite_precision_is_found_among_many_columns():
    x = np.random.default_rng(0).normal(size=(300, 30))
    tilt = np.eye(30) - 1.05 * np.ones((30, 30)) / 30

    def model(x):
        fn = nf.Unnormalized(lambda v, c: -c * v @ tilt @ v, positive("c"), event_shape=30)
        numpyro.sample("x", fn, obs=x)

    with pytest.warns(nf.FitWarning, match="cannot be normalised"):
        estimate(model, x)
