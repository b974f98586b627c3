"""The front door of the report."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpyro_fisher.core.errors import FitWarning, ModelError, quoted
from numpyro_fisher.core.files import replace_atomically
from numpyro_fisher.core.global_state import ignore_warnings
from numpyro_fisher.core.options import Key, describe_key
from numpyro_fisher.diagnostics.diagnosis import Diagnosis, diagnose
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.selection.comparison import rank

if TYPE_CHECKING:
    from numpyro_fisher.reporting.page import Ranking

_MOST_FITS = 50


def report(
    path: str | os.PathLike[str],
    results: Mapping[str, Posterior | Estimate],
    /,
    references: Mapping[str, Any] | None = None,
    *,
    title: str = "Model report",
    rng_key: Key = 0,
) -> Path:
    """Write one self-contained HTML file: the verdict, the comparison, and each fit's checks.

    ``references`` gives baselines for some of the posteriors, by the same names, in any form
    that ``diagnose`` takes. A write that fails leaves an older file at ``path`` whole.
    """
    from numpyro_fisher.reporting import page  # matplotlib is slow to import

    if not (
        isinstance(results, Mapping)
        and results
        and all(isinstance(x, Posterior | Estimate) for x in results.values())
    ):
        raise TypeError('report takes posteriors or estimates by name, as in {"normal": fit, ...}.')
    if len(results) > _MOST_FITS:
        raise ValueError(f"A report holds at most {_MOST_FITS} fits. Rank them with compare first.")
    if not isinstance(references, Mapping | None):
        raise TypeError('references are given by the name of their fit, as in {"normal": nuts}.')
    references = references or {}
    if unknown := [name for name in references if not isinstance(results.get(name), Posterior)]:
        raise ModelError(
            f"references names {quoted(unknown)}, which is not a posterior among {quoted(results)}."
        )
    with (
        replace_atomically(path) as temporary_path,
        ignore_warnings(FitWarning),
    ):  # the page states each one
        entries = {
            name: page.Entry(
                fit, references.get(name), *_checked(name, fit, references.get(name), rng_key)
            )
            for name, fit in results.items()
        }
        text = page.page(title, entries, [*_rankings(results)], describe_key(rng_key))
        temporary_path.write_text(text, "utf-8", "replace")
    return Path(path)


def _checked(
    name: str, fit: Posterior | Estimate, reference: Any, rng_key: Key
) -> tuple[Diagnosis | None, list[str]]:
    if isinstance(fit, Estimate):
        return None, []
    try:
        diagnosis = diagnose(fit, reference, rng_key)
    except ModelError as error:
        if reference is not None:
            raise ModelError(f"Fit {name!r}: {error}") from error
        return None, [f"It could not be diagnosed. {error}"]
    return diagnosis, [diagnosis.stein_finding]


def _rankings(results: Mapping[str, Posterior | Estimate]) -> Iterator[Ranking | str]:
    """Posteriors and estimates apart, each ranked, or with the reason that they cannot be."""
    from numpyro_fisher.reporting.page import Ranking

    for kind in (Posterior, Estimate):
        fits = {name: fit for name, fit in results.items() if isinstance(fit, kind)}
        try:
            if len(fits) > 1:
                yield Ranking(*rank(fits))
        except ModelError as error:
            yield f"The {kind.__name__.lower()}s cannot be ranked. {error}"
