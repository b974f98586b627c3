"""Labelled arrays, convergence figures, saved files and pickles."""

import os
import pickle
import signal
import stat
import threading

import arviz as az
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.infer import MCMC

import numpyro_fisher as nf
from numpyro_fisher.core.files import replace_atomically
from numpyro_fisher.sampling.convergence import mixing

Y = np.random.default_rng(0).normal(size=300)


def model(y):
    for name, size in (("short", 2), ("long", 3)):
        with numpyro.plate("unit", size):
            effect = numpyro.sample(name, dist.Normal())
    numpyro.deterministic("phasor", jnp.exp(1j * effect))
    numpyro.sample("y", dist.Normal(effect[0]), obs=y)


@pytest.fixture(scope="module")
def fit():
    return nf.FisherVI(model, num_samples=500).run(0, Y)


@pytest.fixture
def path(fit, tmp_path):
    fit.save(tmp_path / "fit.nc", scores=False, coords={"unit": ["a", "b"]})
    return tmp_path / "fit.nc"


def test_shapes_and_complex_values_round_trip(fit, path):
    draws = nf.load(path).get_samples()
    np.testing.assert_equal(draws, fit.get_samples())
    np.testing.assert_allclose(draws["phasor"], np.exp(1j * draws["long"]))
    assert az.from_netcdf(path).posterior["long"].dims == ("chain", "draw", "unit_3")
    assert fit.summary().loc["phasor.imag[1]", "mean"] == pytest.approx(
        draws["phasor"][:, 1].imag.mean()
    )
    assert "phasor.real[0]" in nf.diagnose(draws).table.index


def test_renamed_dimensions_are_matched_by_position(fit, path):
    data = nf.load(path).to_inference_data(dims={"short": ["pair"], "long": ["unit"]})
    np.testing.assert_array_equal(data.posterior["long"][0], fit.get_samples()["long"])
    for dims in (
        {"long": ["unit"]},
        {"short": ["unit_3"]},
        {"long": ["draw"]},
        {"long": ["short"]},
    ):
        with pytest.raises(ValueError, match="dims"):
            fit.to_inference_data(dims=dims, log_likelihood=False)


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.integers(0, 1000), st.sampled_from([np.round, np.sign, lambda x: np.maximum(x, 0)]))
def test_tied_draws_agree_with_arviz(seed, create_ties):
    noise = np.random.default_rng(seed).normal(size=(4, 1001))
    chains = create_ties(noise[:, 1:] + noise[:, :-1])
    bulk, tail, r_hat = (x[0] for x in mixing(chains[..., None]))
    assert bulk == pytest.approx(float(az.ess(chains, method="bulk")), rel=0.05)
    assert tail == pytest.approx(float(az.ess(chains, method="tail", prob=(0.05, 0.95))), rel=0.05)
    assert r_hat == pytest.approx(float(az.rhat(chains)), abs=1e-3)


def test_constant_discrete_entry_is_untrusted():
    def duplicate_model():
        included = numpyro.sample("included", dist.Bernoulli(0.5).expand([3]))
        numpyro.sample("y", dist.Normal(included[:2].sum(), 0.01), obs=1.0)

    kernel = nf.GibbsWithGradients(duplicate_model, single_flip=True)
    mcmc = MCMC(kernel, num_warmup=50, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    with pytest.warns(nf.FitWarning, match=r"'included\[0\]', 'included\[1\]' never change"):
        posterior = nf.Posterior.from_mcmc(mcmc)
    assert posterior.summary()["r_hat"].isna().tolist() == [True, True, False]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_replacement_keeps_permissions(mode, tmp_path):
    path = tmp_path / "file"
    path.touch()
    path.chmod(mode)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("new")
    assert (stat.S_IMODE(path.stat().st_mode), path.read_text()) == (mode, "new")


@pytest.mark.parametrize("name", ["posterior/long", "posterior/unit_3", "gaussian/mean"])
@pytest.mark.parametrize("is_zeroed", [False, True])
def test_corrupted_array_is_detected(name, is_zeroed, path):
    with h5py.File(path) as file:
        chunk = file[name].id.get_chunk_info(0)
    content, start = bytearray(path.read_bytes()), chunk.byte_offset
    if is_zeroed:
        content[start : start + chunk.size] = bytes(chunk.size)
    else:
        content[start + chunk.size // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        nf.load(path)


def test_other_tools_check_and_edit_the_file(path):
    with h5py.File(path, "r+") as file:
        assert file["posterior/long"].fletcher32
        file.attrs["comment"] = "edited"
    assert nf.load(path).verdict.trusted


def test_corrupted_attribute_is_detected(path):
    path.write_bytes(path.read_bytes().replace(b"FisherVI", b"FisherVJ"))
    with pytest.raises(ValueError, match="damaged"):
        nf.load(path)


@pytest.mark.parametrize(
    ("owner", "name"), [(xarray.DataTree, "to_netcdf"), (nf.Posterior, "_packed")]
)
def test_interrupt_in_a_finalizer_cancels_save(owner, name, fit, path, monkeypatch):
    class Interrupter:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def interrupt_and_call(*args, **kwargs):
        Interrupter()
        return method(*args, **kwargs)

    method, content = getattr(owner, name), path.read_bytes()
    monkeypatch.setattr(owner, name, interrupt_and_call)
    monkeypatch.setattr("sys.unraisablehook", lambda _: None)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit.save(path, scores=False)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert path.read_bytes() == content
    assert os.listdir(path.parent) == [path.name]


def test_pickle_is_small_and_recomputes_from_its_model(fit):
    content = pickle.dumps(fit)
    assert len(content) < 3 * sum(x.nbytes for x in (Y, *fit.get_samples().values()))
    copy = pickle.loads(pickle.dumps(pickle.loads(content)))
    xarray.testing.assert_equal(
        *(x.to_inference_data().log_likelihood["y"] for x in (copy, fit)),
    )
    np.testing.assert_equal(copy.predict(0), fit.predict(0))
    assert nf.fic(copy).value == nf.fic(fit).value


def test_pickle_keeps_the_draws_of_an_unpicklable_model(fit):
    lock = threading.Lock()

    def locked_model(y):
        with lock:
            model(y)

    copy = pickle.loads(pickle.dumps(nf.FisherVI(locked_model, num_samples=500).run(0, Y)))
    np.testing.assert_equal(copy.get_samples(), fit.get_samples())
    with pytest.raises(nf.ModelError, match="no model"):
        nf.fic(copy)
