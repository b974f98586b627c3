"""The plots, and the report as a file and in a browser."""

import base64
import pathlib
import re
import shutil

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hidden_models import correlated, em, gaussian, with_gaps
from scored_models import estimate, line, line_data, positive, real

import numpyro_fisher as nf

NAME = "_<script>alert(1)</script>"
SITE = r"$\nope$<img src=x>"
X, Y = line_data(100)


def flat(x, y):
    numpyro.sample("y", dist.Normal(real(SITE), positive("sigma")), obs=y)


@pytest.fixture(scope="module")
def fits():
    return {NAME: nf.FisherVI(flat).run(7, X, Y), "line": nf.FisherVI(line).run(0, X, Y)}


@pytest.fixture(scope="module")
def page(fits, tmp_path_factory):
    draws = fits[NAME].get_samples()
    others = {
        "gaps": em(gaussian, with_gaps(correlated(200, 2), 0.3)),
        "point": estimate(line, X, Y),
    }
    references = {NAME: draws | {SITE: draws[SITE] + 0.2}}
    return nf.report(
        tmp_path_factory.mktemp("page") / "report.html", fits | others, references, title=SITE
    )


def test_the_page_leads_with_the_verdict_and_ends_with_the_keys(page):
    text = page.read_text()
    assert text.index("Do not rely on") < text.index("predicts best") < text.index("<table")
    assert re.search(r"differs from its baseline by (0\.9|1\.)", text)
    assert "The estimates cannot be ranked" in text
    assert "FisherVI(flat).run(7, ...)" in text
    assert f"numpyro {numpyro.__version__}" in text


def test_names_stay_text_in_the_page_and_its_pictures(page):
    text = page.read_text()
    pictures = "".join(base64.b64decode(x).decode() for x in re.findall(r'base64,([^"]+)', text))
    for content in (text, pictures):
        assert "<script" not in content
        assert "<img src=x" not in content
        assert "_&lt;script&gt;" in content
        assert r"$\nope$" in content


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_it_whole_on_a_laptop_a_phone_and_paper(page):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        tab, events = (
            driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(),
            [],
        )
        tab.on(
            "request",
            lambda request: (
                request.url.startswith(("data:", page.as_uri())) or events.append(request.url)
            ),
        )
        tab.on("console", lambda message: events.append(message.text))
        tab.on("dialog", events.append)
        tab.goto(page.as_uri())
        assert tab.inner_text("h1") == SITE
        assert tab.evaluate(
            "document.images.length > 8 && [...document.images].every(x => x.naturalWidth)"
        )
        for width, media in ((1280, "screen"), (360, "screen"), (680, "print")):
            tab.set_viewport_size({"width": width, "height": 800})
            tab.emulate_media(media=media)
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            assert tab.locator(".verdict h2").bounding_box()["y"] < 300
        assert not events


def test_a_thousand_parameters_show_their_worst(tmp_path):
    def model():
        numpyro.sample("x", dist.Normal(np.zeros(1000)))

    fit = nf.FisherVI(model, num_samples=400).run(0)
    reference = np.random.default_rng(0).normal(size=(400, 1000)) + 2 * (np.arange(1000) == 777)
    text = nf.report(tmp_path / "r.html", {"wide": fit}, {"wide": {"x": reference}}).read_text()
    assert "x[777]" in text
    assert "of 1,000 parameters" in text
    assert text.count("<tr>") < 30


def test_a_failed_write_leaves_the_old_file(fits, tmp_path, monkeypatch):
    path = tmp_path / "report.html"
    path.write_text("old")

    def fail(self, text, *_):
        self.write_bytes(text[:10].encode())
        raise OSError("disk full")

    monkeypatch.setattr(pathlib.Path, "write_text", fail)
    with pytest.raises(OSError, match="disk full"):
        nf.report(path, {"line": fits["line"]})
    assert [(x, x.read_text()) for x in tmp_path.iterdir()] == [(path, "old")]


def test_a_reference_needs_a_posterior_of_its_name(fits, tmp_path):
    with pytest.raises(nf.ModelError, match="'lime'"):
        nf.report(tmp_path / "r.html", fits, {"lime": fits["line"]})


def test_plots_draw_the_numbers_that_they_claim(fits, tmp_path):
    table = nf.compare(fits, elpd=False)
    points = nf.plots.pointwise(fits).axes[0].lines[1].get_ydata()
    assert points.sum() == pytest.approx(table.fic_diff.iloc[1])
    assert [x.lines[0].get_xdata()[0] for x in nf.plots.comparison(table).axes[0].containers] == [
        *-table.fic_diff
    ]
    fit = fits[NAME]
    x, y = nf.plots.quantiles(fit, fit).axes[0].lines[1].get_data()
    np.testing.assert_array_equal(x, y)
    assert (
        nf.plots.convergence(fit).axes[0].lines[0].get_ydata()[-1]
        == fit.history.fisher_divergence.iloc[-1]
    )
    for plot in (nf.plots.marginals, nf.plots.errors):
        plot(fit, sites=[SITE]).savefig(tmp_path / "plot.png")
