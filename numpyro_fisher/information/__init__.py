"""The F-entropy family, and the most informative summaries that need no training."""

from numpyro_fisher.information.cauchy import cauchy_location
from numpyro_fisher.information.estimation import Quantity
from numpyro_fisher.information.families import best_summary
from numpyro_fisher.information.measures import (
    f_conditional_entropy,
    f_cross_entropy,
    f_entropy,
    f_information_matrix,
    f_joint_entropy,
    f_mutual_information,
    f_mutual_information_matrix,
    f_partial_information,
    fisher_divergence,
)

__all__ = [
    "Quantity",
    "best_summary",
    "cauchy_location",
    "f_conditional_entropy",
    "f_cross_entropy",
    "f_entropy",
    "f_information_matrix",
    "f_joint_entropy",
    "f_mutual_information",
    "f_mutual_information_matrix",
    "f_partial_information",
    "fisher_divergence",
]
