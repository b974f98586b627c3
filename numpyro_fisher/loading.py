"""Opening a saved result of any kind."""

import os

from numpyro_fisher.generation import score_network
from numpyro_fisher.generation.score_network import ScoreNetwork
from numpyro_fisher.results import estimate, storage
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.summaries import statistic
from numpyro_fisher.summaries.statistic import Statistic


def load(path: str | os.PathLike[str]) -> Posterior | Estimate | ScoreNetwork | Statistic:
    """Read what a result's ``save`` wrote. It needs no model, and runs no code from the file."""
    groups = storage.read(path)
    if statistic.GROUP in groups:
        return Statistic.unpacked(groups)
    if score_network.GROUP in groups:
        return ScoreNetwork.unpacked(groups)
    return (Estimate if estimate.GROUP in groups else Posterior)._unpacked(groups)
