"""The sections of the report."""

import importlib.metadata
import importlib.resources
import platform
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from numpyro_fisher.core.errors import quoted
from numpyro_fisher.core.version import __version__
from numpyro_fisher.diagnostics.diagnosis import Diagnosis
from numpyro_fisher.reporting import marginals, progress, ranking
from numpyro_fisher.reporting.markup import Markup, figure, table, tag
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.results.result import Result
from numpyro_fisher.results.summary import summarise

_ROWS, _PANELS = 12, 6
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_HEADINGS = {
    "fic": "FIC",
    "fic_diff": "behind the best",
    "dse": "se of that",
    "mcse": "Monte Carlo error",
    "w1": "W1",
    "noise_floor": "noise floor",
    "differs": "beyond noise",
    "mean_error": "error of mean",
    "sd_ratio": "ratio of sds",
    "error_bound": "bound on error of mean",
    "ess_bulk": "ESS",
    "r_hat": "R-hat",
}


class Entry(NamedTuple):
    result: Posterior | Estimate
    reference: Any
    diagnosis: Diagnosis | None
    remarks: list[str]  # on what could not be checked, and the Stein test


class Ranking(NamedTuple):
    table: pd.DataFrame
    pointwise: pd.DataFrame


def page(title: str, entries: Mapping[str, Entry], rankings: list[Ranking | str], key: str) -> str:
    style = importlib.resources.files(__package__).joinpath("page.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        tag("title", title),
        tag("style", Markup(style)),
    )
    sections = [
        _verdict(entries, rankings),
        *(tag("section", *_comparison(x)) for x in rankings if isinstance(x, Ranking)),
        *(tag("section", *_fit(name, entry)) for name, entry in entries.items()),
        _provenance(entries, key),
    ]
    return "<!doctype html>" + tag(
        "html", head, tag("body", tag("main", tag("h1", title), *sections)), lang="en"
    )


def _verdict(entries: Mapping[str, Entry], rankings: list[Ranking | str]) -> Markup:
    doubts = [(name, doubt) for name, entry in entries.items() for doubt in _doubts(entry)]
    lines = [tag("li", tag("strong", name), f" {doubt}") for name, doubt in doubts]
    if doubts:
        headline = f"Do not rely on {quoted(name for name, _ in doubts)} yet."
    else:
        headline = f"{'The fit' if len(entries) == 1 else 'Every fit'} passed its checks."
    compared = {n: x.diagnosis for n, x in entries.items() if x.diagnosis and x.diagnosis.reference}
    if close := [name for name in compared if name not in dict(doubts)]:
        worst = max(compared[name].table.w1.max() for name in close)
        each = "Each of " if len(close) > 1 else ""
        lines.append(
            tag(
                "li",
                f"{each}{quoted(close)} is within {worst:.2f} sd of its baseline throughout.",
            )
        )
    lines += [tag("li", x if isinstance(x, str) else _outcome(x.table)) for x in rankings]
    caveat = "These checks are of the computation. They cannot show that a model suits the data."
    return tag(
        "section",
        tag("h2", headline),
        tag("ul", *lines),
        tag("p", caveat, kind="aside"),
        kind="verdict doubt" if doubts else "verdict",
    )


def _doubts(entry: Entry) -> Iterator[str]:
    if not entry.result.verdict.trusted:
        yield f"is not trusted. {' '.join(entry.result.verdict.reasons)}"
    if entry.diagnosis is None or entry.diagnosis.reference is None:
        return
    found, joint = entry.diagnosis.table, entry.diagnosis.wasserstein
    large = found[found.differs & (found.w1 > 0.1)]
    excuse = ""
    if isinstance(entry.reference, Result) and not entry.reference.verdict.trusted:
        excuse = " The baseline is not trusted itself."
    if len(large):
        size, name = large.w1.iloc[0], large.index[0]
        yield f"differs from its baseline by {size:.2f} sd in {name!r}.{excuse}"
    elif joint.differs and joint > 0.2:
        yield f"differs from its baseline by {joint:.2f} sd in a combination of parameters.{excuse}"
    elif noisy := entry.diagnosis.unjudged:
        yield (
            f"could not be checked against its baseline: the draws of {quoted(noisy, 3)} are too "
            f"few, slow or heavy-tailed.{excuse}"
        )


def _outcome(ranked: pd.DataFrame) -> str:
    (best, _), *others = ranked.iterrows()
    close = [name for name, row in others if row.fic_diff <= 2 * row.dse]
    text = f"{best!r} predicts best"
    if close:
        text += f", but the data does not separate it from {quoted(close)}."
    elif others[0][1].dse > 0:
        name, row = others[0]
        text += f", ahead of {name!r} by {row.fic_diff / row.dse:.1f} standard errors."
    if untrusted := [*ranked.index[~ranked.trusted]]:
        text = f"{text.rstrip('.')}. The score of {quoted(untrusted)} is not trusted."
    return text


def _comparison(found: Ranking) -> Iterator[Markup]:
    ranked = found.table
    yield tag("h2", "Comparison")
    yield tag(
        "p",
        "FIC estimates how well each fit would score new data, and larger is better. A gap "
        "under about two of its standard errors does not decide.",
    )
    columns = [x for x in ("fic", "fic_diff", "dse", "penalty", "elpd", "trusted") if x in ranked]
    yield table(ranked[columns].dropna(axis=1, how="all").rename(columns=_HEADINGS), "model")
    notes = [tag("li", f"{name}: {note}") for name, note in ranked.note.items() if note]
    yield tag(
        "ul",
        tag("li", f"The data is scored on this scale: {ranked.scale.iloc[0]}."),
        *notes,
        kind="aside",
    )
    yield tag(
        "div",
        figure(ranking.gaps(ranked), "Each model's distance from the best."),
        figure(
            ranking.deciding_rows(found.pointwise),
            "The best model's lead in each row. Numbered rows weigh most.",
        ),
        kind="plots",
    )


def _fit(name: str, entry: Entry) -> Iterator[Markup]:
    result, _, diagnosis, remarks = entry
    yield tag("h2", name)
    verdict = " ".join(str(result.verdict).replace("\n- ", " ").split())
    yield tag("p", f"{result.method}. {verdict}")
    plots = []
    if diagnosis is None:
        _, shown, total = result._preview()
        yield table(shown.head(_ROWS).rename(columns=_HEADINGS), "parameter")
        yield from _rest(total, f"first {_ROWS}")
        yield from (tag("p", x, kind="aside") for x in (*getattr(result, "notes", ()), *remarks))
    else:
        worst = marginals.worst(diagnosis, _ROWS)
        in_order = [label for label in diagnosis.labels if label in worst]
        chains = result.num_chains if result.verdict.stage == "mcmc" else None
        shown = summarise({x: diagnosis.draws_of(x)[0] for x in in_order}, chains)
        yield table(
            shown.drop(columns="ess_tail", errors="ignore").rename(columns=_HEADINGS), "parameter"
        )
        yield from _rest(int((diagnosis.table.mcse > 0).sum()), f"{_ROWS} least accurate")
        panels = [
            figure(
                marginals.densities(diagnosis, [x]), f"The posterior of {x}", shows_caption=False
            )
            for x in in_order
            if x in worst[:_PANELS]
        ]
        yield tag("div", *panels, kind="plots small")
        yield from _accuracy(diagnosis, worst, remarks)
        if diagnosis.reference or diagnosis.bounds:
            plots.append(
                figure(
                    marginals.errors(diagnosis, worst),
                    "Errors, against what the noise of the draws alone would give.",
                )
            )
        if diagnosis.reference:
            plots.append(
                figure(
                    marginals.quantiles(diagnosis, worst[:_PANELS]),
                    "Quantiles against the baseline's. The diagonal is agreement.",
                )
            )
    if isinstance(result, Posterior) or len(result.history):
        plots.append(figure(progress.convergence(result), "How the fit converged."))
    yield tag("div", *plots, kind="plots")


def _accuracy(diagnosis: Diagnosis, worst: list[str], remarks: list[str]) -> Iterator[Markup]:
    yield tag("h3", "Accuracy")
    yield tag("ul", *(tag("li", x) for x in (*diagnosis.findings, *remarks)))
    wanted = ["w1", "noise_floor", "differs", "mean_error", "sd_ratio", "error_bound"]
    shown = diagnosis.table.loc[worst].filter(wanted).dropna(axis=1, how="all")
    if shown.size:
        yield table(shown.round(3).rename(columns=_HEADINGS), "in sds")


def _rest(total: int, which: str) -> Iterator[Markup]:
    if total > _ROWS:
        yield tag("p", f"These are the {which} of {total:,} parameters.", kind="aside")


def _provenance(entries: Mapping[str, Entry], key: str) -> Markup:
    calls = []
    for name, (result, reference, *_) in entries.items():
        calls.append(
            tag(
                "li",
                f"{name}: ",
                tag("code", result.call or f"{result.method}, with no record of its key"),
            )
        )
        if reference is not None:
            call = getattr(reference, "call", "") or f"draws given as {type(reference).__name__}"
            calls.append(tag("li", f"baseline of {name}: ", tag("code", call)))
    versions = [
        f"{x} {importlib.metadata.version(x)}" for x in ("numpyro", "jax", "numpy", "arviz")
    ]
    software = ", ".join(
        [f"numpyro_fisher {__version__}", *versions, f"Python {platform.python_version()}"]
    )
    return tag(
        "section",
        tag("h2", "To repeat this"),
        tag("ul", *calls),
        tag(
            "p",
            f"The diagnostics used the key {key}. The page was made with {software}.",
            kind="aside",
        ),
    )
