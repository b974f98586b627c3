"""Score-based statistics for NumPyro models: fast posteriors that say when they are wrong."""

from numpyro_fisher import information
from numpyro_fisher.core.errors import FitWarning, ModelError
from numpyro_fisher.core.version import __version__
from numpyro_fisher.diagnostics.diagnosis import diagnose
from numpyro_fisher.estimation.em.gradient_em import GradientEM
from numpyro_fisher.estimation.score_matching import ScoreMatching
from numpyro_fisher.generation.gibbs import GibbsWithGradients
from numpyro_fisher.generation.langevin import Langevin
from numpyro_fisher.generation.score_model import ScoreModel
from numpyro_fisher.loading import load
from numpyro_fisher.model.unnormalized import Unnormalized
from numpyro_fisher.reporting import plots
from numpyro_fisher.reporting.report import report
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.results.verdict import Verdict
from numpyro_fisher.selection.comparison import compare
from numpyro_fisher.selection.criterion import fic
from numpyro_fisher.summaries.informative import InformativeStatistic
from numpyro_fisher.summaries.statistic import Statistic
from numpyro_fisher.variational.baseline import NUTSBaseline
from numpyro_fisher.variational.fisher_vi import FisherVI
from numpyro_fisher.variational.loss import FisherDivergence

__all__ = [
    "Estimate",
    "FisherDivergence",
    "FisherVI",
    "FitWarning",
    "GibbsWithGradients",
    "GradientEM",
    "InformativeStatistic",
    "Langevin",
    "ModelError",
    "NUTSBaseline",
    "Posterior",
    "ScoreMatching",
    "ScoreModel",
    "Statistic",
    "Unnormalized",
    "Verdict",
    "__version__",
    "compare",
    "diagnose",
    "fic",
    "information",
    "load",
    "plots",
    "report",
]
