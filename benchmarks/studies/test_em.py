"""Gradient-EM over several seeds, against exact quadrature, and in model comparisons."""

import functools

import jax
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
    student_t,
    with_gaps,
)
from scored_models import line, line_data, positive, real
from test_em_references import assert_within

import numpyro_fisher as nf


@pytest.mark.parametrize("seed", range(3))
def test_a_gaussian_in_raw_units_equals_likelihood_em(seed):
    x = with_gaps(correlated(300, 4, seed), 0.4, seed) * [1, 100, 0.01, 1] + [0, 5000, 0, 7]
    fit, (mean, cov) = em(gaussian, x), likelihood_em(x)
    assert_within(fit, "mean", mean, 1e-3)
    assert_within(fit, "cov", cov, 1e-3)


def test_a_t_with_most_entries_missing_has_the_errors_of_exact_quadrature():
    """With so little information, a last step of one standard error would spoil them."""
    x = with_gaps(correlated(1000, 2, df=5), 0.6)
    fit, steps = em(student_t, x, standardize=False), np.linspace(-4.5, 4.5, 61)

    def log_density(point, p):
        a, b = (point - p[:2]) / p[2:4]
        return -3.5 * jnp.log1p((a**2 - 2 * p[4] * a * b + b**2) / (1 - p[4] ** 2) / 5)

    def w(point, p):
        slope = jax.grad(log_density)(point, p)
        return -slope @ slope - 2 * jnp.trace(jax.hessian(log_density)(point, p))

    def equation(row, p):
        points = jnp.where(jnp.isnan(row), np.sinh(steps)[:, None], row)
        weights = jax.nn.softmax(
            jax.vmap(log_density, (0, None))(points, p) + np.log(np.cosh(steps))
        )
        return weights @ jax.vmap(jax.grad(w, 1), (0, None))(points, p)

    def flat(by_site):
        return np.array([*by_site["mean"], *by_site["scale"], by_site["root"][1, 0]])

    with jax.enable_x64(True):
        each = functools.partial(jax.vmap(equation, (0, None)), x[~np.isnan(x).all(1)])
        slopes, rows = jax.jit(jax.jacfwd(lambda p: (each(p),) * 2, has_aux=True))(flat(fit.params))
    influence = np.linalg.solve(np.sum(np.array(slopes), 0), np.array(rows).T)
    errors = np.linalg.norm(influence, axis=1)
    assert (np.abs(influence.sum(1)) < 0.5 * errors).all()
    np.testing.assert_allclose(flat(fit.standard_errors), errors, 0.2)


def test_obs_mask_and_a_predictor_read_from_its_argument_equal_nan():
    def by_mask(x, y, seen):
        centre, spread, a, b, sigma = (
            real("m"),
            positive("s"),
            real("a"),
            real("b"),
            positive("sigma"),
        )
        with numpyro.plate("row", len(y)):
            x = numpyro.sample("x", dist.Normal(centre, spread), obs=x, obs_mask=seen)
            numpyro.sample("y", dist.Normal(a + b * x, sigma), obs=y)

    def by_argument(x, y):
        numpyro.sample("x", dist.Normal(real("m"), positive("s")), obs=x)
        line(x, y)

    x, y = line_data()
    seen = ~np.isnan(x := with_gaps(x, 0.3))
    expected = em(modelled_predictor, x, y).summary()
    for other in (em(by_mask, np.nan_to_num(x), y, seen), em(by_argument, x, y)):
        np.testing.assert_allclose(other.summary(), expected, atol=1e-5)
        np.testing.assert_allclose(other.get_samples()["x"][0, seen], x[seen])


def test_compare_finds_the_number_of_factors():
    x = with_gaps(factor_data(400, 6, 2), 0.1)
    assert nf.compare({k: em(factors, x, k) for k in (1, 2)}).index[0] == 2


def test_fic_is_not_trusted_when_gaps_depend_on_a_column_with_gaps():
    x = with_gaps(correlated(2000, 2), [0.3, 0])
    x[x[:, 0] > 0.3, 1] = NAN
    with pytest.warns(nf.FitWarning, match="no valid FIC"):
        assert not nf.fic(em(gaussian, x)).trusted


@pytest.mark.parametrize("seed", range(3))
def test_crossing_lines_are_parted(seed):
    def model(x, y):
        a, b, sigma, weight = (
            real("a", 2),
            real("b", 2),
            positive("sigma"),
            numpyro.sample("w", dist.Uniform()),
        )
        z = numpyro.sample("z", dist.Bernoulli(weight).expand([len(x)]))
        numpyro.sample("y", dist.Normal(a[z] + b[z] * x, sigma), obs=y)

    rng = np.random.default_rng(seed)
    x = rng.normal(size=400)
    fit = em(model, x, rng.choice([-1, 2], 400) * x + 0.5 * rng.normal(size=400))
    np.testing.assert_allclose(np.sort(fit.params["b"]), [-1, 2], atol=0.15)


def test_families_with_gaps_are_compared_on_one_scale():
    def model(family, x, y):
        line(numpyro.sample("x", family(real("m"), positive("s")), obs=x), y)

    rng = np.random.default_rng(0)
    x = rng.lognormal(1, 0.4, 300)
    args = with_gaps(x, 0.3), x + rng.normal(size=300)
    fits = {f.__name__: em(model, f, *args) for f in (dist.Normal, dist.LogNormal)}
    with pytest.warns(nf.FitWarning, match="outside the support"):
        table = nf.compare(fits)
    assert table.index[0] == "LogNormal"
    assert "refitted" in table.note.Normal
    assert (fits["Normal"].get_samples()["y"] == args[1]).all()
