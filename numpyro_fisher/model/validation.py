"""The checks of a model's arguments that every method makes before it fits."""

from typing import Any

from numpyro_fisher.core.compilation import Program
from numpyro_fisher.model.arguments import BoundModel
from numpyro_fisher.model.broadcasting import validate_dimensions, validate_single_rows
from numpyro_fisher.model.indices import validate_indices


def validate_data(bound: BoundModel, density: tuple[Program, Any] | None = None) -> None:
    """``density``, the model's program with its shared argument, saves a trace."""
    validate_dimensions(bound)
    validate_single_rows(bound)
    validate_indices(bound, density=density)
