"""What both estimators report of a calibrated sandwich: intervals, checks and failure messages."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import quoted
from numpyro_fisher.core.long_run import MIN_EFFECTIVE_ROW_COUNT, estimate_serial_dependence
from numpyro_fisher.core.sandwich import MIN_DEGREES_OF_FREEDOM, Calibration
from numpyro_fisher.model.fields import Subject
from numpyro_fisher.model.sites import Survey
from numpyro_fisher.scoring.terms import Terms

_BATCH_SIZE = 3  # the estimate and two bounds, which is all that most models need


def has_row_order(terms: Terms) -> bool:
    """False for rows sorted by their outcome, unless a predictor such as time is sorted with it."""
    if terms.is_ordered:
        return True
    row_count = len(terms.fields[0].values)
    arguments = [x for x in terms.subject.model.bound.data if x.shape[:1] == (row_count,)]
    outcome_count = sum(_count_monotonic_columns(field.values) for field in terms.fields)
    return sum(map(_count_monotonic_columns, arguments)) > outcome_count


def _count_monotonic_columns(array: Any) -> int:
    differences = np.diff(np.asarray(array, float), axis=0)
    return int(np.sum((differences >= 0).all(0) ^ (differences <= 0).all(0)))


def build_constrainer(
    subject: Subject, parameters: Survey, position: np.ndarray, to_point: Callable[[Any], Any]
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from rows of offsets from ``position`` to rows of flat constrained values."""
    data = subject.model.bound.data

    def read_values(position: Any, data: Any) -> Any:
        return parameters.flat_values(subject.trace(to_point(position), data))

    return lambda offsets: Batched(Program(read_values, position, data), data, _BATCH_SIZE)(
        position + offsets
    )


def get_calibration_checks(calibration: Calibration) -> dict[str, float]:
    checks = {
        "degrees_of_freedom": calibration.degrees_of_freedom.min(),
        "effective_rows": calibration.effective_row_counts.min(),
        "dependent_rows": calibration.bandwidth or np.inf,
    }
    return {name: value for name, value in checks.items() if value < 1e12}


def list_calibration_failures(calibration: Calibration, site_names: np.ndarray) -> list[str]:
    """``site_names`` holds the site of each unconstrained coordinate."""
    degrees_of_freedom, row_counts = (
        calibration.degrees_of_freedom,
        calibration.effective_row_counts,
    )
    messages = []
    if names := site_names[degrees_of_freedom < MIN_DEGREES_OF_FREEDOM].tolist():
        messages.append(
            f"Too few rows inform {quoted(names)}: the standard error has "
            f"{degrees_of_freedom.min():.1f} degrees of freedom (at least {MIN_DEGREES_OF_FREEDOM})"
            ". The cause is few rows for each parameter, a level with few rows, or a row with high "
            "leverage. Fit fewer parameters, or use FisherVI with priors."
        )
    if names := site_names[row_counts < MIN_EFFECTIVE_ROW_COUNT].tolist():
        messages.append(_describe_dependence(names, row_counts.min()))
    return messages


def list_dependence_failures(terms: Terms, series: np.ndarray) -> list[str]:
    """The check of serial dependence alone, on ``series``, which has a row for each row of data."""
    series = series[terms.counts > 0]
    is_scale = np.zeros(series.shape[1], bool)
    row_count = estimate_serial_dependence(
        series - series.mean(0), is_scale
    ).effective_row_counts.min()
    if row_count >= MIN_EFFECTIVE_ROW_COUNT or not has_row_order(terms):
        return []
    return [_describe_dependence([field.name for field in terms.fields], row_count)]


def _describe_dependence(site_names: list[str], row_count: float) -> str:
    return (
        f"Serial dependence leaves {row_count:.1f} effective rows for {quoted(site_names)} (at "
        f"least {MIN_EFFECTIVE_ROW_COUNT}), so standard errors do not hold. The cause is a unit "
        "root, or a trend or group that the model omits. Difference the series, or add its lags, "
        "trend or groups to the model."
    )
