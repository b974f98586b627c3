"""Equation 32 and the best summary in a family, against the reference values."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, stats

import numpyro_fisher as nf
from numpyro_fisher.information import best_summary, cauchy, cauchy_location

# The sample, equation 32, its loss, and the posterior's mean and sd.
REFERENCES = [
    ([0, 1, 5], 0.8710684630, 0.6660860486, 1.1818181818, 1.4132392505),
    ([-1.2, 0.3, 0.8, 4], 0.4030227715, 0.4248423856, 0.4433704080, 0.9184775932),
    ([-3, -0.5, 0.2, 1.1, 7], 0.0983958749, 0.3741558587, 0.0735334741, 0.8212198215),
    ([-6, -5, 4, 6.5], -5.0777119272, 1.9012249856, -1.8093343848, 4.6807945780),
]


@pytest.mark.parametrize(("sample", "location", "loss", "mean", "sd"), REFERENCES)
def test_reference_values(sample, location, loss, mean, sd):
    assert cauchy_location(sample) == pytest.approx(location, abs=1e-9)
    points, weights = cauchy._posterior(np.array(sample, float))
    assert np.log1p((points - location) ** 2) @ weights == pytest.approx(loss, abs=1e-9)
    assert points @ weights == pytest.approx(mean, abs=1e-9)
    assert np.sqrt((points - mean) ** 2 @ weights) == pytest.approx(sd, abs=1e-7)


def test_a_tie_is_reported_and_the_maximum_between_is_not_taken():
    with pytest.warns(nf.FitWarning, match=r"-4\.1231.*, 4\.1231"):
        assert cauchy_location([-5, 5]) == pytest.approx(-4.1231056256, abs=1e-9)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([1, 3, 7, 200]), st.floats(-8, 8))
def test_it_follows_a_change_of_units_and_ignores_order(seed, count, power):
    rng, scale = np.random.default_rng(seed), 10**power
    sample = rng.standard_cauchy(count)
    moved = cauchy_location(scale * (50 - rng.permutation(sample)), scale)
    assert 50 - moved / scale == pytest.approx(cauchy_location(sample), abs=1e-7)


def test_a_large_sample_with_a_wild_value_gives_the_likelihoods_peak():
    sample = np.append(np.random.default_rng(0).standard_cauchy(5000), 1e200)
    peak = optimize.minimize_scalar(lambda q: -stats.cauchy.logpdf(sample[:-1], q).sum()).x
    assert cauchy_location(sample) == pytest.approx(peak, abs=5 / len(sample))


@pytest.mark.parametrize("sample", [[], [1.0, np.nan], [[1.0, 2.0]], 3.0])
def test_a_bad_sample_is_refused(sample):
    with pytest.raises(nf.ModelError, match="flat list"):
        cauchy_location(sample)


def location(y):
    centre = numpyro.sample("centre", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("y", dist.Cauchy(centre, 1.0), obs=y)


def test_the_inverted_divergence_of_a_fit_is_the_reference():
    fit = nf.FisherVI(location).run(0, np.array([0.0, 1.0, 5.0]))
    row = best_summary(fit).loc["centre"]
    assert row["inverted_loc"] == pytest.approx(0.913321, abs=2e-6)
    assert row["inverted_scale"] == pytest.approx(1.000213, abs=2e-6)
    assert row["loc"] == pytest.approx(1.1818181818, abs=4 * 1.41 / np.sqrt(1500))


def test_each_family_from_draws_alone():
    grid = np.tan(np.linspace(-1.5707, 1.5707, 200_001))
    density = stats.cauchy.pdf(grid[:, None], [0, 1, 5]).prod(1)
    cdf = integrate.cumulative_trapezoid(density, grid, initial=0)
    draws = {"q": np.interp((np.arange(100_000) + 0.5) / 100_000, cdf / cdf[-1], grid)}
    expected = [1.1818181818, 1.4132392505, 0.913321, 1.000213]
    assert best_summary(draws).loc["q"].tolist() == pytest.approx(expected, abs=0.02)
    assert best_summary(draws, "cauchy", scale=1).loc["q", "loc"] == pytest.approx(
        0.87107, abs=1e-4
    )
    for family, law in {"cauchy": stats.cauchy, "laplace": stats.laplace}.items():
        found = best_summary({"q": draws["q"][25::50]}, family).loc["q"].tolist()
        assert found == pytest.approx(law.fit(draws["q"][25::50]), abs=1e-3)


def test_the_inverted_answer_takes_one_peak_and_the_direct_one_both():
    rng = np.random.default_rng(0)
    draws = {
        "two": rng.normal(rng.choice([-10, 10], 4000, p=[0.3, 0.7])),
        "one": rng.normal(size=4000),
    }
    table = best_summary(draws | {"count": rng.poisson(3, 4000)})
    assert table.loc["two"].tolist() == pytest.approx([4, 9.2, 10, 1], abs=0.45)
    assert table.loc["one"].tolist() == pytest.approx([0, 1, 0, 1], abs=0.06)
    assert np.isnan(table.loc["count", "inverted_loc"])


def test_masked_values_are_left_out():
    sample = np.ma.array([0, 1, 5, 50, 50], mask=[0, 0, 0, 1, 1])
    assert cauchy_location(sample) == pytest.approx(0.8710684630, abs=1e-9)
