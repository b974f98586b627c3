"""Threads, and state that changes after a fit."""

import collections
import dataclasses
import functools
import gc
import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers

import numpyro_fisher as nf
from numpyro_fisher.core.compilation import collector_paused
from numpyro_fisher.model.captured import Snapshot, create_data_view

X = np.linspace(-1, 1, 12)
Y = 2 * X + 0.1 * np.cos(40 * X)
OFFSET = 0.0


def line_model(x, y=None, offset=0.0):
    slope = numpyro.sample("slope", dist.Normal(0.0, 5.0))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(slope * x + offset, 0.5), obs=y)


def fit_model(model, *args):
    return nf.FisherVI(model, num_samples=200).run(0, *args)


def assert_fitted_prediction(fit):
    expected = fit_model(line_model, X, Y).predict(0)["y"]
    np.testing.assert_allclose(fit.predict(0)["y"], expected, atol=1e-6)


def test_concurrent_calls_equal_serial_calls():
    def fit_and_predict(shift):
        fit = fit_model(line_model, X, Y + shift * X)
        return fit.predict(0, X)["y"], fit.to_inference_data().log_likelihood["y"].values

    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(fit_and_predict, range(8)))
    np.testing.assert_equal(concurrent, list(map(fit_and_predict, range(8))))
    assert gc.isenabled()


def test_site_from_another_thread_is_rejected():
    def model(x, y):
        thread = threading.Thread(target=lambda: numpyro.factor("foreign", 0.0))
        thread.start()
        thread.join()
        line_model(x, y)

    with pytest.raises(nf.ModelError, match="Another thread"):
        fit_model(model, X, Y)


def test_nested_pause_does_not_disable_the_collector(monkeypatch):
    with collector_paused():
        monkeypatch.setattr(gc, "disable", lambda: pytest.fail("disabled twice"))
        with collector_paused():
            pass
    assert gc.isenabled()


@dataclasses.dataclass(slots=True)
class LineModel:
    offset: float = 0.0

    def __call__(self, x, y=None):
        self.run(x, y)

    def run(self, x, y=None):
        line_model(x, y, self.offset)


class GlobalModel:
    def __call__(self, x, y=None):
        line_model(x, y, OFFSET)


@pytest.mark.parametrize(
    "create_model",
    [
        lambda state: state,
        lambda state: state.run,
        lambda state: handlers.condition(state, {"y": Y}),
        lambda state: functools.partial(LineModel.run, state),
        lambda state: lambda x, y, states=[{"a": state}]: line_model(x, y, states[0]["a"].offset),
    ],
    ids=["callable", "method", "handler", "partial", "nested"],
)
def test_result_ignores_changed_attribute(create_model):
    state = LineModel()
    fit = fit_model(create_model(state), X, Y)
    state.offset = 9.0
    assert_fitted_prediction(fit)


def test_result_ignores_changed_argument():
    options = types.SimpleNamespace(offset=0.0, rows=[X.copy()])
    fit = fit_model(lambda a, y: line_model(a.rows[0], y, a.offset), options, Y)
    options.offset, options.rows[0][:] = 9.0, 0.0
    assert_fitted_prediction(fit)
    assert fit.predict(0, options, None)["y"].mean() == pytest.approx(9.0, abs=0.1)


def test_result_ignores_changed_class_module_and_global(monkeypatch):
    class Options:
        offset = 0.0

    module = types.ModuleType("project_settings")
    module.offset = 0.0
    models = [GlobalModel(), lambda x, y: line_model(x, y, Options.offset + module.offset)]
    fits = [fit_model(model, X, Y) for model in models]
    Options.offset = module.offset = 9.0
    monkeypatch.setitem(globals(), "OFFSET", 9.0)
    for fit in fits:
        assert_fitted_prediction(fit)


def test_jitted_helper_ignores_changed_state_on_new_shapes():
    options = {"offset": 0.0}
    get_offset = jax.jit(lambda x: 0 * x + options["offset"])
    fit = fit_model(lambda x, y=None: line_model(x, y, get_offset(x)), X, Y)
    options["offset"] = 9.0
    assert abs(fit.predict(0, np.zeros(3))["y"].mean()) < 0.1


def test_host_callback_shares_no_state():
    options = {"offset": 0.0}
    callback, _ = Snapshot(lambda: (lambda: options["offset"], jax.pure_callback))()
    options["offset"] = 9.0
    assert callback() == 0.0


@pytest.mark.parametrize("method", [nf.FisherVI, nf.ScoreMatching])
def test_changed_state_that_cannot_be_copied_is_rejected(method, monkeypatch):
    monkeypatch.setenv("LINE_OFFSET", "0")
    fit = method(lambda x, y: line_model(x, y, float(os.environ["LINE_OFFSET"]))).run(0, X, Y)
    monkeypatch.setenv("LINE_OFFSET", "9")
    for call in (lambda: fit.predict(0, X, None), fit.to_inference_data):
        with pytest.raises(nf.ModelError, match="no longer gives the density"):
            call()


def test_handler_around_the_fit_is_required_afterwards():
    with handlers.scale(scale=2.0):
        fit = fit_model(line_model, X, Y)
    with pytest.raises(nf.ModelError, match="enclosing effect handler"):
        fit.to_inference_data()


def test_model_may_change_its_data_in_place():
    x = X / 2

    def model(y):
        np.multiply(x, 2, out=x)
        line_model(x, y)

    assert_fitted_prediction(fit_model(model, Y))
    np.testing.assert_array_equal(x, X / 2)


def test_stein_test_ignores_changes_after_diagnose():
    draws, y = {"slope": fit_model(line_model, X, Y).get_samples()["slope"].copy()}, Y.copy()
    first, second = (nf.diagnose(draws, model=line_model, model_args=(X, y)) for _ in range(2))
    expected = first.stein.statistic
    draws["slope"] += 1
    y += 3 * X
    assert second.stein.statistic == expected


def test_diagnosis_reports_a_missed_mode():
    def model(x, y):
        slope = numpyro.sample("slope", dist.Normal(0.0, 5.0))
        numpyro.sample("y", dist.Normal(abs(slope) * x, 0.5), obs=y)

    draws = fit_model(line_model, X, Y).get_samples()
    assert nf.diagnose(draws, model=line_model, model_args=(X, Y)).reasons == ()
    assert "NOT TRUSTED" in str(nf.diagnose(draws, model=model, model_args=(X, Y)))


def test_restore_shares_data_and_keeps_unchanged_objects():
    def model():
        return state.rows, state.frame, state.link, state.options

    state = types.SimpleNamespace(rows=X, frame=pd.DataFrame({"x": X}), link=LineModel())
    state.options, state.unread = {"degree": 2}, np.zeros(3)
    snapshot = Snapshot(model)
    first, second = (snapshot.restore(create_data_view)() for _ in range(2))
    assert np.shares_memory(first[0], second[0])
    assert np.shares_memory(first[1]["x"].values, second[1]["x"].values)
    assert not np.shares_memory(first[0], X)
    assert first[2] is state.link
    assert first[3] is state.options
    assert sum(isinstance(x, np.ndarray) for x in snapshot.list_data()) == 1


Pair = collections.namedtuple("Pair", "value other")
WRAPPERS = [  # each puts a value in a container, and gives the function that reads it
    lambda x: ([x], lambda c: c[0]),
    lambda x: ({"key": x}, lambda c: c["key"]),
    lambda x: (collections.defaultdict(list, key=x), lambda c: c["key"]),
    lambda x: (collections.OrderedDict(key=x), lambda c: c["key"]),
    lambda x: (collections.UserDict(key=x), lambda c: c["key"]),
    lambda x: (collections.deque([x], 2), lambda c: c[0]),
    lambda x: (Pair(x, None), lambda c: c.value),
    lambda x: (types.SimpleNamespace(value=x), lambda c: c.value),
    lambda x: (LineModel(x), lambda c: c.offset),
    lambda x: (lambda: x, lambda c: c()),
    lambda x: (functools.partial(lambda value: value, x), lambda c: c()),
]


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(st.sampled_from(WRAPPERS), max_size=6), st.booleans())
def test_snapshot_restores_any_nesting(wrappers, is_array):
    value = innermost = np.array(["old"]) if is_array else ["old"]
    readers = []
    for wrap in wrappers:
        value, read = wrap(value)
        readers.insert(0, read)
    cycle = {"value": value}
    cycle["self"] = cycle
    snapshot = Snapshot(
        lambda: functools.reduce(lambda x, f: f(x), readers, cycle["self"]["value"])
    )
    innermost[0] = "new"
    assert snapshot()[0] == "old"
