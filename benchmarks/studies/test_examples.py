"""The examples that take too long for the test suite."""

import runpy

from test_docs import ROOT


def test_the_ising_example_chooses_the_stripes():
    assert runpy.run_path(str(ROOT / "examples/ising.py"))["table"].index[0] == "striped"
