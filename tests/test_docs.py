import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_quickstart_finds_engels_law():
    names = runpy.run_path(str(ROOT / "examples/quickstart.py"))
    assert names["fit"].get_samples()["elasticity"].mean() == pytest.approx(0.856, abs=0.005)


def run_pages(*pages):
    text, names = "".join((ROOT / page).read_text() for page in pages), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    return names


def test_the_readme_and_the_guide_run_as_one_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_pages("README.md", "docs/results.md")["fit"].verdict.trusted


def test_prediction_page_runs():
    names = run_pages("docs/prediction.md")
    assert names["same_units"].std(0).mean() < names["new_units"].std(0).mean() / 2


def test_the_page_on_hierarchies_runs():
    assert "recentred 'effect'" in run_pages("docs/hierarchies.md")["fit"].verdict.notes[0]


def test_the_pages_on_scores_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_pages("docs/score-matching.md", "docs/comparison.md")
    assert names["estimate"].params["depth"] > 0
    assert names["later"].equals(names["table"])


def test_the_page_on_gradient_em_runs():
    assert run_pages("docs/gradient-em.md")["fit"].params["slope"] == pytest.approx(2, abs=0.25)


def test_the_pages_on_diagnostics_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_pages("docs/diagnostics.md", "docs/report.md", "docs/information.md")
    assert names["tie"].value == pytest.approx(1.125)
    assert {x.name for x in tmp_path.iterdir()} == {"report.html", "marginals.png"}


def test_the_page_on_statistics_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_pages("docs/statistics.md")
    assert names["table"].loc["centre", "loc"] == pytest.approx(names["best"], abs=0.2)
    # The median keeps about 2.42 nats, and equation 32 about 2.51. The standard error is 0.007.
    assert names["statistic"].information > 2.47


def test_the_interface_page_has_every_public_name():
    page = (ROOT / "docs/interface.md").read_text()
    names = run_pages("docs/interface.md")["nf"].__all__
    assert [name for name in names if f"`{name}" not in page] == []


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", x.replace(" ", "-")) for x in titles]
