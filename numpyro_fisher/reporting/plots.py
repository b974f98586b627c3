"""Plots of fits, diagnoses and comparisons. Each returns a matplotlib ``Figure``.

Where a plot takes ``posterior`` and ``reference``, a ``Diagnosis`` may stand for both. It shows
the ``count`` worst scalars, of ``sites`` if those are given.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.core.options import check_count
from numpyro_fisher.diagnostics.diagnosis import Diagnosis, diagnose
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.selection.comparison import compare, rank

if TYPE_CHECKING:  # matplotlib is slow to import, so each plot imports what draws it
    from matplotlib.figure import Figure

__all__ = ["comparison", "convergence", "errors", "marginals", "pointwise", "quantiles"]

_WITHOUT_ELPD: dict[str, Any] = {"elpd": False}


def marginals(
    posterior: Any, reference: Any = None, *, sites: Sequence[str] | None = None, count: int = 9
) -> Figure:
    """The fit's density of each scalar, over that of the reference."""
    from numpyro_fisher.reporting.marginals import densities

    return densities(*_chosen(posterior, reference, sites, count))


def quantiles(
    posterior: Any, reference: Any = None, *, sites: Sequence[str] | None = None, count: int = 6
) -> Figure:
    """The fit's quantiles against the reference's, a line for each scalar."""
    from numpyro_fisher.reporting.marginals import quantiles

    diagnosis, labels = _chosen(posterior, reference, sites, count)
    if diagnosis.reference is None:
        raise ModelError("A quantile plot needs a reference, such as NUTSBaseline's posterior.")
    return quantiles(diagnosis, labels)


def errors(
    posterior: Any, reference: Any = None, *, sites: Sequence[str] | None = None, count: int = 15
) -> Figure:
    """Each scalar's distance from the reference, or else its bound, against its noise floor."""
    from numpyro_fisher.reporting.marginals import errors

    return errors(*_chosen(posterior, reference, sites, count))


def convergence(result: Posterior | Estimate) -> Figure:
    """The steps of ``FisherVI`` or of ``GradientEM``, or the running means of other chains."""
    from numpyro_fisher.reporting.progress import convergence

    return convergence(result)


def comparison(
    results: Mapping[str, Posterior | Estimate] | pd.DataFrame, **options: Any
) -> Figure:
    """Each fit's distance from the best, from ``compare``'s table or from its arguments."""
    from numpyro_fisher.reporting.ranking import gaps

    return gaps(
        results
        if isinstance(results, pd.DataFrame)
        else compare(results, **_WITHOUT_ELPD | options)
    )


def pointwise(results: Mapping[str, Posterior | Estimate], **options: Any) -> Figure:
    """The best fit's lead in each row, which shows the rows that decide the comparison."""
    from numpyro_fisher.reporting.ranking import deciding_rows

    if len(results) < 2:
        raise ModelError("Differences need at least two fits.")
    return deciding_rows(rank(results, **_WITHOUT_ELPD | options)[1])


def _chosen(
    posterior: Any, reference: Any, sites: Sequence[str] | None, count: int
) -> tuple[Diagnosis, list[str]]:
    from numpyro_fisher.reporting.marginals import worst

    check_count("count", count)
    if isinstance(posterior, Diagnosis) and (reference is not None or sites is not None):
        raise TypeError("A Diagnosis has its reference and sites already. Pass them to diagnose.")
    found = (
        posterior
        if isinstance(posterior, Diagnosis)
        else diagnose(posterior, reference, sites=sites)
    )
    return found, worst(found, count)
