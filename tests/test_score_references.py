"""Closed forms and reference values of W, its penalty and its standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from scored_models import POSITIVE, SERIES, Y10, autoregression, gamma, log_normal, normal
from support import fit_with_plain_covariance

import numpyro_fisher as nf


def raw(model, *args, **options):
    return nf.ScoreMatching(model, standardize=False, **options).run(0, *args)


def totals(fit):
    scores = fit.row_scores()
    return {"w": scores.fitted.sum()} | {k: f().sum() for k, f in scores.held_out.items()}


def test_normal():
    fit, covariance = fit_with_plain_covariance(raw, normal, Y10)
    sigma = fit.params["sigma"]
    assert_allclose([fit.params["mu"], sigma**2], [0.48, 1.2676], rtol=1e-9)
    assert_allclose(np.diag(covariance) ** 0.5, [0.3560337063, 0.1788974608], rtol=1e-8)
    found = totals(fit)
    assert_allclose([found["w"], found["refit_loo"]], [7.8889239508, 1.1028928097], rtol=1e-8)
    assert_allclose(found["linear_loo"], -3.146941007, rtol=1e-6)
    assert_allclose(nf.fic(fit, correction="trace").penalty, 3.5976207947, rtol=1e-8)
    assert_allclose(nf.fic(fit).value, 1.1028928097, rtol=1e-8)


def test_autoregression():
    fit = raw(autoregression, SERIES, 1, 1)
    assert_allclose(fit.params["a"], [0.4794007491], rtol=1e-8)
    assert_allclose(fit.params["sigma"] ** -2, 1.5898018837, rtol=1e-8)
    found = totals(fit)
    expected = [17.487820721, 17.487820721 - 3.3339132796, 12.8297569047, 12.9343700942]
    assert_allclose(list(found.values()), expected, rtol=1e-7)


@pytest.mark.filterwarnings("ignore:.*Too few rows inform")  # there are eight
def test_three_families_on_the_log_scale():
    fits = {model.__name__: raw(model, POSITIVE) for model in (normal, log_normal, gamma)}
    with pytest.warns(nf.FitWarning, match="'normal'.*outside the support"):
        table = nf.compare(fits, correction="trace").loc[list(fits)]
    assert_allclose(table.penalty, [15.0952436794, 11.5357593763, 10.5431611982], rtol=1e-8)
    assert_allclose(table.fic + table.penalty, [21.273764784, 21.8779797707, 20.3147792706])
    assert list(table.scale) == ["log"] * 3
    assert ["refitted" in note for note in table.note] == [True, False, False]
    mu, sigma = fits["log_normal"].params.values()
    assert_allclose([mu / sigma**2, sigma**-2], [0.73895565, 2.73474747], rtol=1e-7)
    assert_allclose(list(fits["gamma"].params.values()), [2.53934741, 1.61228407], rtol=1e-7)


def test_poisson():
    counts = np.array([0, 1, 1, 2, 3, 5, 2, 0])

    def model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Exponential())), obs=y)

    def at_two(y):
        numpyro.sample("y", dist.Poisson(2.0), obs=y)
        numpyro.sample("unused", dist.Normal())

    assert_allclose(raw(model, counts).params["rate"], 1.841276, rtol=1e-6)
    assert_allclose(nf.fic(nf.FisherVI(at_two).run(0, counts)).value, -8.5215759637, rtol=1e-9)


def test_penalty_of_a_gaussian_autoregression_is_2p_plus_4_over_the_variance():
    rng = np.random.default_rng(0)
    noise, series = 2 * rng.normal(size=20_000), np.zeros(20_000)
    for t in range(2, len(series)):
        series[t] = 0.6 * series[t - 1] - 0.3 * series[t - 2] + noise[t]
    # The penalty is a sum of sample moments of degree 4, with a relative error of about 2%.
    assert_allclose(nf.fic(raw(autoregression, series, 2, 2)).penalty, 8 / 4, rtol=0.08)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.floats(-6, 6), st.floats(-1e3, 1e3))
def test_gaussian_regression_is_least_squares_with_whites_errors_in_any_units(seed, power, shift):
    import statsmodels.api as sm

    def model(x, y):
        beta = numpyro.sample("beta", dist.Normal(0.0, 1.0).expand([3]))
        numpyro.sample("y", dist.Normal(x @ beta, numpyro.sample("s", dist.HalfNormal())), obs=y)

    rng = np.random.default_rng(seed)
    x = sm.add_constant(rng.normal(size=(60, 2)) * [1e3, 1e-3] + [5e3, 0])
    y = (shift + x @ [1, 1e-3, 1e3] + rng.normal(size=60)) * 10**power
    fit, covariance = fit_with_plain_covariance(nf.ScoreMatching(model).run, 0, x, y)
    ols = sm.OLS(y, x).fit(cov_type="HC0")
    assert_allclose((fit.params["beta"] - ols.params) / ols.bse, 0, atol=1e-5)
    assert_allclose(fit.params["s"] ** 2, ols.ssr / 60, rtol=1e-6)
    assert_allclose(covariance[:3, :3], ols.cov_params(), rtol=1e-4)
    assert (fit.standard_errors["beta"] > ols.HC2_se).all()
    assert_allclose(fit.row_scores().fitted.sum(), 60 * y.var() / (ols.ssr / 60), rtol=1e-6)


def test_unnormalised_exponential_family_solves_its_linear_system():
    y = np.random.default_rng(1).uniform(-1, 1, 300) + np.random.default_rng(2).normal(0, 0.2, 300)

    def model(y):
        theta = numpyro.param("theta", jnp.zeros(3))
        density = nf.Unnormalized(lambda v, t: t[0] * v + t[1] * v**2 + t[2] * v**4, theta)
        numpyro.sample("y", density, obs=y)

    first = np.stack([1 + 0 * y, 2 * y, 4 * y**3], 1)
    second = np.stack([0 * y, 2 + 0 * y, 12 * y**2], 1)
    expected = -np.linalg.solve(first.T @ first, second.sum(0))
    assert_allclose(nf.ScoreMatching(model).run(0, y).params["theta"], expected, rtol=1e-9)


@pytest.mark.parametrize("size", [4, 24])  # with a Hessian, and by conjugate gradients
def test_graphical_model_is_the_inverse_sample_covariance(size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, size)) + 0.3 * rng.normal(size=(400, 1))
    upper = np.triu_indices(size)

    def model(x):
        half = jnp.zeros((size, size)).at[upper].set(numpyro.param("entries", np.eye(size)[upper]))
        precision = half + half.T - jnp.diag(jnp.diag(half))
        density = nf.Unnormalized(lambda v, p: -v @ p @ v / 2, precision, event_shape=(size,))
        numpyro.sample("x", density, obs=x)

    fit, covariance = fit_with_plain_covariance(raw, model, x)
    expected = np.linalg.inv(x.T @ x / 400)
    assert_allclose(fit.params["entries"], expected[upper], atol=1e-7)
    white = x @ expected  # the influence of a row on the inverse is minus this, squared
    errors = (white[:, upper[0]] * white[:, upper[1]]).std(0) / 20
    assert_allclose(np.diag(covariance) ** 0.5, errors, rtol=1e-5)
    assert (fit.standard_errors["entries"] > errors).all()


def brute_force_w(log_density, free):
    """W from finite differences of a SciPy log density of unconstrained rows."""
    total, here = 0.0, log_density(free)
    for step in 1e-4 * np.eye(free.shape[1]):
        up, down = log_density(free + step), log_density(free - step)
        total += -(((up - down) / 2e-4) ** 2) - 2 * (up - 2 * here + down) / 1e-8
    return total


def fitted(family, initial, y, **options):
    def model(y):
        theta = numpyro.param("theta", jnp.array(initial), constraint=dist.constraints.positive)
        numpyro.sample("y", family(theta), obs=y)

    fit = nf.ScoreMatching(model, **options).run(0, y)
    return fit.params["theta"], fit.row_scores().fitted, fit.standard_errors["theta"]


def test_bounded_data_is_scored_on_the_logit_scale():
    y = np.random.default_rng(0).beta(0.7, 3, 300)
    (a, b), w, errors = fitted(lambda t: dist.Beta(*t), [1.0, 1.0], y, standardize=False)

    def log_density(u):
        return a * special.log_expit(u[:, 0]) + b * special.log_expit(-u[:, 0])

    assert_allclose(w, brute_force_w(log_density, special.logit(y)[:, None]), atol=1e-4)
    assert np.all(np.abs([a - 0.7, b - 3]) < 4 * errors)


def test_simplex_data_is_scored_whatever_the_order_of_its_columns():
    truth = np.array([0.8, 2.0, 5.0])
    y = np.random.default_rng(0).dirichlet(truth, 300)
    theta, w, errors = fitted(dist.Dirichlet, np.ones(3), y)
    turned, other, _ = fitted(dist.Dirichlet, np.ones(3), y[:, [2, 0, 1]])
    assert_allclose(turned, theta[[2, 0, 1]], rtol=1e-7)
    assert_allclose(w, other, atol=1e-6)
    assert np.all(np.abs(theta - truth) < 4 * errors)


def test_angles_are_scored_as_they_are():
    y = stats.vonmises(2.0).rvs(300, random_state=0)
    (kappa,), _, _ = fitted(lambda t: dist.VonMises(0.0, t[0]), [1.0], y)
    assert_allclose(kappa, np.cos(y).sum() / (np.sin(y) ** 2).sum(), rtol=1e-9)


def brier(log_mass, neighbours, y):
    return sum(
        weight * special.expit(log_mass(other) - log_mass(row)) ** 2
        for row in y
        for other, weight in neighbours(row)
    )


def transfers(row):
    for a, b in np.argwhere(~np.eye(3, dtype=bool)):
        if row[a]:
            yield row - np.eye(3)[a] + np.eye(3)[b], max(row[a], row[b] + 1)


def odds(t):
    return jnp.array([1.0, t[0], 2.0]) / (3 + t[0])


DISCRETE = {
    "bernoulli": (lambda t: dist.Bernoulli(t[0] / (1 + t[0])), lambda y: [(1 - y, 1)]),
    "categorical": (
        lambda t: dist.Categorical(odds(t)),
        lambda y: [((y + k) % 3, 1) for k in (1, 2)],
    ),
    "binomial": (
        lambda t: dist.Binomial(4, t[0] / (1 + t[0])),
        lambda y: [(k, max(k, y)) for k in (y - 1, y + 1) if 0 <= k <= 4],
    ),
    "multinomial": (lambda t: dist.Multinomial(3, odds(t)), transfers),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_data_minimises_the_weighted_pairwise_score(name):
    family, neighbours = DISCRETE[name]
    y = np.asarray(family([1.5]).sample(jax.random.key(0), (30,)))
    (theta,), w, _ = fitted(family, [1.0], y)

    def loss(t):
        fn = family([t])
        seen = {}
        return brier(
            lambda v: seen.get(str(v)) or seen.setdefault(str(v), float(fn.log_prob(jnp.int32(v)))),
            neighbours,
            y,
        )

    assert_allclose(-w.sum(), loss(theta), rtol=1e-5)
    assert_allclose(optimize.minimize_scalar(loss, bounds=(0.2, 6)).x, theta, rtol=5e-3)


def test_ising_couplings_are_recovered():
    states = np.array(list(np.ndindex(2, 2, 2, 2)))

    def energy(x, coupling, field):
        return coupling * ((2 * x[1:] - 1) * (2 * x[:-1] - 1)).sum() + field * x.sum()

    masses = special.softmax([energy(x, 0.5, -0.3) for x in states])
    x = states[np.random.default_rng(0).choice(16, 2000, p=masses)].astype(bool)

    def model(x):
        theta = numpyro.param("coupling", 0.0), numpyro.param("field", 0.0)
        fn = nf.Unnormalized(energy, *theta, event_shape=(4,), support=dist.constraints.boolean)
        numpyro.sample("x", fn, obs=x)

    table = nf.ScoreMatching(model).run(0, x).summary()
    assert np.all(np.abs(table.estimate - [0.5, -0.3]) < 4 * table.se)
    assert np.all(table.se < 0.04)
