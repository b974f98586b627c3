"""Memory use over many fits, and the size limit on outputs at its real value."""

import pytest
from support import regression, regression_data
from test_invariance import assert_no_leak

import numpyro_fisher as nf


def test_two_hundred_fits_leak_nothing():
    assert_no_leak(fit_count=200)


def test_outputs_that_cannot_fit_are_refused_at_once():
    x, y = regression_data(rows=300_000, columns=1)
    fit = nf.FisherVI(regression).run(0, x, y)
    with pytest.raises(nf.ModelError, match=r"10 GB.*'y'.*log_likelihood=False.*3,333"):
        fit.to_inference_data()
    with pytest.raises(nf.ModelError, match="fewer rows"):
        fit.predict(0)
    assert fit.predict(0, x[:10])["y"].shape == (4000, 10)
    assert fit.to_inference_data(log_likelihood=False).observed_data["y"].size == len(y)
