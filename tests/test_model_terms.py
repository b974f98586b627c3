"""Every term of a model is used, listed as ignored, or rejected; so is every guess printed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.example_libraries import stax
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from numpyro import factor, handlers, param, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.primitives import mutable
from scipy import stats

import numpyro_fisher as nf
from numpyro_fisher.core.compilation import float64
from numpyro_fisher.model.arguments import first_that_works
from numpyro_fisher.model.density import Model, read_model
from numpyro_fisher.model.factors import classify_factors
from numpyro_fisher.model.sites import survey
from numpyro_fisher.scoring.log_predictive import LogPredictive

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_fisher.FitWarning")

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, 200))
Y = np.abs(0.5 + 2 * NOISE)


def compute_log_density(model, position, *args):
    with float64():
        surveyed, program = read_model(model, args, {}, allow_params=True)
        assert surveyed.survey.dim == len(position)
        point = program.point._replace(position=np.array(position))
        inputs = program.inputs((surveyed.first_chart(program), surveyed.bound.data))
        return float(jax.jit(program.apply)(point, inputs)[0])


# Handlers and control flow


def run_in_scan(body):
    scan(lambda carry, _: (carry, body()), None, None, length=1)


def run_in_cond(body):
    cond(jnp.array(True), lambda _: body(), lambda _: body(), None)


def run_under(handler_factory):
    return lambda body: handler_factory(body)()


def is_auxiliary(site):
    return site["type"] == "sample" and site.get("infer", {}).get("is_auxiliary", False)


WRAPPERS = {
    "scope": run_under(partial(handlers.scope, prefix="outer")),
    "block": run_under(partial(handlers.block, hide_fn=is_auxiliary)),
    "mask": run_under(partial(handlers.mask, mask=True)),
    "seed": run_under(partial(handlers.seed, rng_seed=0)),
    "scan": run_in_scan,
    "cond": run_in_cond,
}


def observe_subsample():
    rate, location = sample("rate", dist.Gamma(2.0, 1.0)), param("location", 0.0)
    with plate("row", 10, subsample_size=2):
        sample("y", dist.Normal(location, rate), obs=numpyro.subsample(jnp.asarray(Y[:10]), 0))


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(list(WRAPPERS)), min_size=2, max_size=4, unique=True))
def test_density_is_invariant_under_handlers_and_control_flow(names):
    model = observe_subsample
    for name in names:
        model = partial(WRAPPERS[name], model)
    rate = np.exp(0.7)
    expected = stats.gamma(2).logpdf(rate) + 0.7 + stats.norm(0.7, rate).logpdf(Y[:10]).sum()
    assert compute_log_density(model, [0.7, 0.7]) == pytest.approx(expected)


def test_expose_keeps_jacobian_and_all_rows():
    exposed = handlers.block(observe_subsample, expose=["rate", "location", "y"])
    expected = compute_log_density(observe_subsample, [0.7, 0.2])
    assert compute_log_density(exposed, [0.7, 0.2]) == pytest.approx(expected)


@pytest.mark.parametrize("method", [nf.FisherVI, nf.ScoreMatching])
def test_param_inside_scan_is_fitted(method):
    def model(y):
        sd = sample("sd", dist.HalfNormal(10)) if method is nf.FisherVI else 1.0

        def step(carry, value):
            sample("y", dist.Normal(param("location", 0.0), sd), obs=value)
            return carry, None

        scan(step, None, y)

    assert_allclose(method(model).run(0, Y).params["location"], Y.mean(), atol=0.02)


def test_module_inside_enumerated_scan_is_fitted():
    def model(y):
        def step(state, value):
            state = sample("state", dist.Bernoulli(0.5))
            mean = numpyro.module("layer", stax.Dense(1), (1,))(jnp.ones(1))[0]
            sample("y", dist.Normal(mean + state), obs=value)
            return state, None

        scan(step, 0, y)

    expected = np.log(stats.norm.pdf(Y[:4, None], [0.5, 1.5]).mean(1)).sum()
    assert compute_log_density(model, [0.2, 0.3], Y[:4]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("wrapper", "options"),
    [
        ("mask", {"hide": ["rate"]}),
        ("scan", {"hide": ["rate"]}),
        ("scan", {"hide": ["location"]}),
        ("scan", {"expose": ["rate", "location", "y"]}),
        ("cond", {"expose": ["y"]}),
    ],
)
def test_unknown_hidden_by_block_is_rejected(wrapper, options):
    model = handlers.block(partial(WRAPPERS[wrapper], observe_subsample), **options)
    with pytest.raises(nf.ModelError, match=r"'(rate|location)' .*hidden by .*block"):
        nf.FisherVI(model).run(0)


def test_block_removes_conditioned_and_observed_sites():
    def model():
        sample(
            "y", dist.Normal(sample("mean", dist.Normal()), sample("sd", dist.Gamma(2))), obs=1.0
        )
        sample("other", dist.Normal(), obs=5.0)

    blocked = handlers.block(handlers.condition(model, {"sd": 2.0}), hide=["sd", "other"])
    expected = stats.norm.logpdf(0.3) + stats.norm(0.3, 2).logpdf(1)
    assert compute_log_density(blocked, [0.3]) == pytest.approx(expected)


@pytest.mark.parametrize("wrapper", ["mask", "scan"])
@pytest.mark.parametrize(("is_updated", "is_read"), [(True, True), (True, False), (False, True)])
def test_mutable_state_is_rejected_if_updated_and_read(wrapper, is_updated, is_read):
    def body():
        state, mean = mutable("state", {"offset": 0.0}), sample("mean", dist.Normal())
        sample("y", dist.Normal(mean + state["offset"] if is_read else mean), obs=1.0)
        if is_updated:
            state["offset"] = mean
        elif wrapper != "scan":
            state["offset"] = jax.lax.stop_gradient(state["offset"])

    model = partial(WRAPPERS[wrapper], body)
    if is_updated and is_read:
        with pytest.raises(nf.ModelError, match=r"'state' is a mutable site"):
            compute_log_density(model, [0.0])
    else:
        assert compute_log_density(model, [0.0]) == pytest.approx(stats.norm.logpdf([0, 1]).sum())


# Factors


def create_factor_model(compute_factor):
    def model(y, *args):
        mean, sd = sample("mean", dist.Normal(0, 10)), sample("sd", dist.HalfNormal(5))
        sample("y", dist.Normal(mean, sd), obs=jnp.asarray(y))
        factor("term", compute_factor(mean, sd, y, *args))

    return model


def classify_term(model, *args):
    with float64(), numpyro.validation_enabled(False):
        return first_that_works(
            lambda bound: classify_factors(Model(bound, survey(bound)), ["term"]), model, args, {}
        )


DATA_FACTORS = {
    "length": (lambda m, s, y: -len(y) * norm.logcdf(m / s), Y),
    "series length": (lambda m, s, y: -0.5 * len(y) * m**2, pd.Series(Y)),
    "integer argument": (lambda m, s, y, n: -n * norm.logcdf(m / s), Y, len(Y)),
    "NumPy statistic": (lambda m, s, y: -((m - np.median(np.asarray(y) ** 2)) ** 2), Y),
    "broadcast": (lambda m, s, y: jnp.full(y.shape, -norm.logcdf(m / s)), Y),
    "other floats": (lambda m, s, y, limits: norm.logsf(limits, m, s).sum(), Y, X[:7]),
    "other counts": (lambda m, s, y, k: dist.Poisson(s).log_prob(k).sum(), Y, np.arange(7)),
}


@pytest.mark.parametrize("name", DATA_FACTORS)
def test_factor_that_depends_on_data_is_rejected(name):
    compute_factor, *args = DATA_FACTORS[name]
    with pytest.raises(nf.ModelError, match=r"'term' is a factor .* part of the likelihood"):
        classify_term(create_factor_model(compute_factor), *args)


def test_prior_with_arrays_and_indices_is_accepted():
    def model(group, y, left, right, weight):
        effect = sample("effect", dist.ImproperUniform(dist.constraints.real, (), (4,)))
        differences = effect[left] - effect[right]
        factor("term", -weight * differences @ differences - ((effect - np.ones(4)) ** 2).sum())
        sample("y", dist.Normal(effect[group]), obs=y)

    (prior,) = classify_term(model, np.arange(200) % 4, Y, np.arange(3), np.arange(1, 4), 2.0)
    assert prior == ("term", 4, False)


@pytest.mark.parametrize(
    "compute_factor",
    [lambda m, s, y: -1e6 * m**2, lambda m, s, y: -200 * norm.logcdf(m / s)],
    ids=["penalty", "truncation"],
)
def test_factor_that_would_move_estimate_is_rejected(compute_factor):
    with pytest.raises(nf.ModelError, match="'term' is a factor that would move the estimate"):
        nf.ScoreMatching(create_factor_model(compute_factor)).run(0, Y)


def test_weak_prior_factor_is_listed_as_ignored():
    printed = repr(nf.ScoreMatching(create_factor_model(lambda m, s, y: -(m**2) / 8)).run(0, Y))
    assert "Priors ignored: 'mean', 'sd'." in printed
    assert "Factors ignored as priors: 'term'." in printed


def test_posterior_with_prior_factor_is_scored():
    score = nf.fic(nf.FisherVI(create_factor_model(lambda m, s, y: -3 * jnp.log(s))).run(0, Y))
    assert score.trusted
    assert "factor 'term' counts as a prior" in repr(score)


def test_posterior_with_constant_censoring_count_is_rejected():
    fit = nf.FisherVI(create_factor_model(lambda m, s, y: 40 * norm.logsf(6.0, m, s))).run(0, Y)
    with pytest.raises(nf.ModelError, match="'term' is a factor that moves the posterior"):
        nf.fic(fit)


class CensoredExponential(dist.Distribution):
    support = dist.constraints.positive
    pytree_data_fields = ("rate", "is_censored")

    def __init__(self, rate, is_censored):
        self.rate, self.is_censored = rate, is_censored
        super().__init__(jnp.shape(is_censored))

    def log_prob(self, value):
        return jnp.where(self.is_censored, 0.0, jnp.log(self.rate)) - self.rate * value


def test_censoring_inside_custom_distribution_is_rejected():
    def model(y, is_censored):
        sample("y", CensoredExponential(sample("rate", dist.Gamma(2.0)), is_censored), obs=y)

    y = np.random.default_rng(0).exponential(5, 200)
    assert nf.ScoreMatching(model).run(0, y, np.zeros(200, bool)).verdict.trusted
    with pytest.raises(nf.ModelError, match=r"'y' integrates to 1 in some rows .* censored"):
        nf.ScoreMatching(model).run(0, np.minimum(y, 9), y > 9)


# Rows and conditioning


def observe_table(y):
    sample("y", dist.Normal(sample("mean", dist.Normal(0, 10))), obs=y)


def observe_pair(x, y):
    x = sample("x", dist.Normal(sample("mean", dist.Normal(0, 10))), obs=x)
    sample("y", dist.Normal(sample("slope", dist.Normal(0, 10)) * x), obs=y)


def test_row_axis_is_printed_and_can_be_set():
    table = X.reshape(4, 50)
    assert "50 along axis 1 of 'y'" in repr(nf.ScoreMatching(observe_table).run(0, table))
    assert "4 along axis 0 of 'y'" in repr(nf.GradientEM(observe_table, row_axis=0).run(0, table))
    score = nf.fic(nf.FisherVI(observe_table).run(0, table), row_axis={"y": -2})
    assert len(score.pointwise) == 4
    assert "4 along axis 0 of 'y'" in repr(score)


@pytest.mark.parametrize("row_axis", [2, {"z": 0}, "rows", 0.0])
def test_invalid_row_axis_is_rejected(row_axis):
    with pytest.raises(ValueError, match="row_axis"):
        nf.ScoreMatching(observe_table, row_axis=row_axis).run(0, X.reshape(4, 50))


def test_scoring_is_printed_and_can_be_set():
    y = X + NOISE
    assert "'y' jointly with 'x'" in repr(nf.ScoreMatching(observe_pair).run(0, X, y))
    conditional = nf.ScoreMatching(observe_pair, scoring="conditional").run(0, X, y)
    assert "'y' conditional on 'x'" in repr(conditional)
    assert_allclose(conditional.params["slope"], X @ y / (X @ X), rtol=1e-6)


def test_impossible_joint_scoring_is_rejected():
    def model(x, y):
        x = sample("x", dist.Normal(), obs=x)
        sample("y", nf.Unnormalized(lambda v, m: -((v - m) ** 2), param("slope", 1.0) * x), obs=y)

    with pytest.raises(nf.ModelError, match=r"scoring=\"joint\" cannot differentiate 'y' in 'x'"):
        nf.ScoreMatching(model, scoring="joint").run(0, X, Y)


# Rankings


def observe_mixture(weight, sd, y, has_label):
    means = sample("shift", dist.Normal()) + jnp.array([0.0, 10.0])
    mixing = dist.Categorical(jnp.array([1 - weight, weight]))
    with plate("row", len(y)):
        if has_label:
            sample("y", dist.Normal(means[sample("label", mixing)], sd), obs=y)
        else:
            sample("y", dist.MixtureSameFamily(mixing, dist.Normal(means, sd)), obs=y)


@pytest.mark.parametrize("method", [nf.FisherVI, nf.ScoreMatching, nf.GradientEM])
def test_order_that_ignores_mixture_weights_is_untrusted(method, tmp_path):
    y, has_label = 10 * (X > 0.7) + NOISE, method is nf.GradientEM
    fits = {
        "right weight": method(observe_mixture).run(0, 0.25, 1.6, y, has_label),
        "right sd": method(observe_mixture).run(0, 0.9, 1.0, y, has_label),
    }
    if method is nf.FisherVI:
        fits["right sd"].save(tmp_path / "fit.nc")
        fits["right sd"] = nf.load(tmp_path / "fit.nc")
        fits["right weight"].save(tmp_path / "older.nc")
        fits["right weight"] = older = nf.load(tmp_path / "older.nc")
        for name in LogPredictive._fields:
            del older.source.groups["scores"][name]
    with pytest.warns(nf.FitWarning, match="above 'right weight', but its elpd is lower"):
        table = nf.compare(fits, elpd=False)
    assert not table.trusted.any()


def test_log_evidence_of_em_matches_closed_form():
    def model(x, y):
        x = sample("x", dist.LogNormal(sample("mean", dist.Normal(0, 10)), 2.0), obs=x)
        sample("y", dist.Normal(jnp.log(x), 1.0), obs=y)

    x, y = np.exp(2 * X), 2 * X + NOISE
    x[:50] = np.nan
    fit = nf.GradientEM(model).run(0, x, y)
    mean = fit.params["mean"]
    complete = stats.lognorm(2, scale=np.exp(mean)).logpdf(x) + stats.norm(2 * X).logpdf(y)
    expected = np.where(np.isnan(x), stats.norm(mean, 5**0.5).logpdf(y), complete)
    assert_allclose(fit.row_scores().get_log_predictive().log_density, expected, atol=1e-5)
