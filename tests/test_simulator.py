"""What is read from a model before any statistic is trained."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan

import numpyro_fisher as nf
from numpyro_fisher.core.compilation import float64
from numpyro_fisher.model.arguments import first_that_works
from numpyro_fisher.model.simulator.prior_predictive import Simulator, Variable
from numpyro_fisher.summaries.experiment import Experiment
from numpyro_fisher.summaries.quantity import Coding

Y, NORMAL = np.linspace(1, 2, 6), dist.Normal()


def experiment(model, *args, quantity="a", data=None):
    build = partial(Simulator, quantity=quantity, data=data)
    with float64(), np.errstate(all="ignore"):
        return Experiment.of(first_that_works(build, model, args, {}), np.random.default_rng(0))


def with_likelihood(likelihood, prior=NORMAL):
    return lambda y: sample("y", likelihood(sample("a", prior)), obs=y)


def series(y):
    a = sample("a", dist.Uniform(-1, 1))
    scan(lambda last, now: (sample("y", dist.Normal(a * last), obs=now), None), y[0], y[1:])


def groups(y):
    a = sample("a", NORMAL)
    with numpyro.plate("group", len(y)):
        sample("y", dist.Normal(sample("effect", dist.Normal(a))), obs=y)


def pairs(y):
    x = sample("x", NORMAL.expand([6]), obs=y)
    sample("y", dist.Normal(sample("a", NORMAL) * x), obs=y)


def columns(table):
    sample("y", dist.Normal(sample("a", NORMAL) * table["x"]), obs=table["y"])


def hidden_noise(y):
    numpyro.deterministic("y", sample("a", NORMAL) + sample("noise", NORMAL.expand([6])) ** 3)


class OnlySampled(dist.Normal):
    def log_prob(self, value):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("model", "data", "options", "expected"),
    [
        (with_likelihood(dist.Normal), Y, {}, [({"y": 0}, True)]),
        (with_likelihood(lambda a: dist.Normal(a * Y)), Y, {}, [({"y": 0}, False)]),
        (with_likelihood(lambda a: dist.Normal(a * Y)), np.zeros((3, 6)), {}, [({"y": 0}, True)]),
        (with_likelihood(OnlySampled), Y, {}, [({"y": 0}, True)]),
        (with_likelihood(lambda a: OnlySampled(a * Y)), Y, {}, [({"y": 0}, False)]),
        (series, Y, {}, [({"y": 0}, False)]),
        (groups, Y, {}, [({"y": 0}, True)]),
        (groups, Y, {"quantity": lambda sites: sites["effect"][0]}, [({"y": 0}, False)]),
        (pairs, Y, {}, [({"x": 0, "y": 0}, True)]),
        (columns, pd.DataFrame({"x": Y, "y": Y}), {}, [({"y": 0}, False)]),
        (hidden_noise, None, {"data": "y"}, [({"y": 0}, True)]),
    ],
)
def test_rows_are_pooled_only_where_their_order_says_nothing(model, data, options, expected):
    assert [table.layout for table in experiment(model, data, **options).reader.tables] == expected


def lagged(y):
    sample("y", dist.Normal(sample("a", NORMAL) * y[:-1]), obs=y[1:])


def with_factor(y):
    numpyro.factor("penalty", -(sample("a", NORMAL) ** 2))


def with_param(y):
    sample("y", dist.Normal(sample("a", NORMAL), numpyro.param("sd", 1.0)), obs=y)


def backward(y):
    a = sample("a", NORMAL)
    scan(
        lambda last, now: (sample("y", dist.Normal(a + last), obs=now), None), 0.0, y, reverse=True
    )


FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (with_likelihood(dist.Normal, FLAT), {}, "'a' has an improper prior"),
        (with_likelihood(dist.Normal, NORMAL.mask(False)), {}, "'a' has an improper prior"),
        (with_likelihood(lambda a: nf.Unnormalized(lambda y: -(y**2))), {}, "'y' is Unnormalized"),
        (with_factor, {}, "'penalty' is a factor"),
        (with_param, {}, "'sd' is a numpyro.param"),
        (handlers.scale(groups, 2.0), {}, "is scaled"),
        (hidden_noise, {}, "the data may be 'noise' or 'y'"),
        (with_likelihood(lambda a: dist.Normal(a).mask(a > 0)), {}, "mask of 'y' depends"),
        (backward, {}, "'y' lies in a reversed scan"),
        (lagged, {}, "reads the data of 'y' outside obs"),
        (lambda _: lagged(Y), {}, "reads the data of 'y' outside obs"),
        (groups, {"quantity": "b"}, "no site 'b'. Its sites are 'a', 'effect', 'y'"),
        (groups, {"quantity": lambda sites: sites["b"]}, "no site 'b'"),
        (groups, {"quantity": lambda sites: np.exp(sites["a"])}, "jax.numpy"),
        (groups, {"quantity": "y"}, "both the quantity and the data"),
        (groups, {"quantity": lambda sites: 1.0}, "the same in every simulation"),
        (groups, {"quantity": lambda x: [x["a"], jnp.exp(x["a"])]}, "follows exactly"),
        (with_likelihood(lambda a: dist.Normal(jnp.log(a - 1))), {}, "not finite.* site 'y'"),
        (with_likelihood(lambda a: dist.Normal(0.0, a - 1)), {}, "out of range.* site 'y'"),
        (with_likelihood(lambda a: dist.Normal(a).expand([10**5, 6])), {}, "600,000 values"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(nf.ModelError, match=message):
        nf.InformativeStatistic(model, **{"quantity": "a"} | options).run(0, Y)


@pytest.mark.parametrize(
    ("values", "variable"),
    [
        (lambda rng: rng.standard_cauchy(4000) * 1e9, Variable((), False)),
        (lambda rng: rng.lognormal(-30, 3, 4000), Variable((), False, 0.0)),
        (lambda rng: -rng.exponential(size=4000), Variable((), False, high=0.0)),
        (lambda rng: rng.beta(0.5, 20, 4000), Variable((), False)),
        (lambda rng: rng.poisson(40, 4000), Variable((), True, 0.0)),
        (lambda rng: rng.choice([-1.5, 0.2, 7], 4000), Variable((), False)),
        (lambda rng: rng.dirichlet([1, 2, 3], 4000), Variable((3,), False, tied_support="simplex")),
    ],
)
def test_a_quantity_is_coded_at_unit_size_and_comes_back(values, variable):
    rng = np.random.default_rng(0)
    drawn = {"q": values(rng)}
    coding = Coding.of({"q": variable}, drawn, rng)
    coded = coding.encode(drawn, rng)
    assert np.abs(coded).max() < 12
    np.testing.assert_allclose(coding.decode(coded)["q"], drawn["q"], rtol=1e-7)
