"""The longer studies that go with `tests/test_score_matching.py`."""

import jax
import numpy as np
import numpyro
import pytest
from scored_models import (
    estimate,
    gamma,
    mixture,
    student,
)
from test_score_matching import assert_near

import numpyro_fisher as nf


@pytest.mark.parametrize("unit", [1e-5, 1.0, 1e6])
def test_raw_units_need_no_starting_values(unit):
    rng = np.random.default_rng(0)
    assert_near(
        estimate(student, unit * (50 + rng.standard_t(4, 800))), df=4, mu=50 * unit, sigma=unit
    )
    assert_near(estimate(gamma, unit * rng.gamma(0.7, size=800)), shape=0.7, rate=1 / unit)
    fit = estimate(mixture, unit * (20 + rng.normal(size=3000) + 3 * (rng.random(3000) < 0.5)))
    assert_near(fit, weight=0.5, sigma=unit)


def test_a_neural_energy_learns_the_score():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(4000, 1)) + rng.choice([-1.5, 1.5], (4000, 1))
    start = {"w": rng.normal(size=(1, 16)), "b": rng.normal(size=16), "v": np.zeros(16)}

    def energy(v, net):
        return jax.nn.softplus(v @ net["w"] + net["b"]) @ net["v"] - v @ v / 2

    def model(y):
        numpyro.sample(
            "y", nf.Unnormalized(energy, numpyro.param("net", start), event_shape=1), obs=y
        )

    fit = estimate(model, y, objective="denoising")
    learnt = jax.vmap(jax.grad(energy), (0, None))(y, fit.params["net"])
    truth = 1.5 * np.tanh(1.5 * y) - y
    assert np.mean((learnt - truth) ** 2) < 0.05 * np.mean(truth**2)
    assert fit.verdict.stage == "point"
    assert np.isnan(fit.standard_errors["net"]["v"]).all()
