"""The longer studies that go with `tests/test_docs.py`."""

import runpy

import pytest
from test_docs import ROOT, run_pages


def test_the_page_on_generating_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="never change"):
        names = run_pages("docs/generation.md")
    assert names["mean"] == pytest.approx([12, 0.8], abs=0.15)
    assert (names["fit"].get_samples()["is_used"].mean(0) > 0.5).nonzero()[0].tolist() == [0, 1, 2]


def test_the_example_without_a_constant_finds_two_peaks():
    names = runpy.run_path(str(ROOT / "examples/unknown_constant.py"))
    assert names["fits"]["quartic"].params["powers"][1] > 0


def test_the_example_with_real_gaps_fills_them():
    names = runpy.run_path(str(ROOT / "examples/fertility_gaps.py"))
    assert names["births"].isna().any(axis=None)
    assert (names["completed"] > 0).all()
