"""The front door of the learned statistic."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from numpyro_fisher.core import training
from numpyro_fisher.core.compilation import float64
from numpyro_fisher.core.extras import with_equinox
from numpyro_fisher.core.options import (
    Key,
    check_callable,
    check_count,
    check_flags,
    check_site_names,
    generator,
)
from numpyro_fisher.core.progress import Progress
from numpyro_fisher.core.threads import one_blas_thread
from numpyro_fisher.model.arguments import first_that_works
from numpyro_fisher.model.simulator.prior_predictive import Chosen, Simulator
from numpyro_fisher.results.verdict import Verdict
from numpyro_fisher.summaries.assessment import assess
from numpyro_fisher.summaries.experiment import Experiment
from numpyro_fisher.summaries.learning import NETWORKS, learn
from numpyro_fisher.summaries.statistic import Parts, Statistic

_ROWS_IN_A_STEP = 2**13
_POOL, _HELD_OUT = 12_800, 4096  # simulations


@dataclass(frozen=True)
class InformativeStatistic:
    """Learns the few numbers of a data set that say most about a quantity.

    Parameters
    ----------
    model
        A NumPyro model that can simulate: proper priors, and no factors.
    quantity
        The name of a latent or deterministic site, a list of names, or a function that takes a
        dictionary of the sites' values and returns an array or a dictionary of arrays. The other
        latents are nuisance.
    size
        How many numbers the statistic has.
    data
        The names of the sites that are the data. By default they are the observed sites or, if
        there are none, the sample sites that nothing else depends on.
    max_steps
        Training stops sooner when the information stops rising.
    progress_bar
        Show progress on runs of over two seconds, in a terminal or a notebook.
    """

    model: Callable[..., Any]
    quantity: Chosen
    size: int = 1
    _: KW_ONLY
    data: Sequence[str] | None = None
    max_steps: int = 100_000
    progress_bar: bool = True

    def __post_init__(self) -> None:
        check_callable("model", self.model)
        check_flags(progress_bar=self.progress_bar)
        check_site_names("data", self.data)
        check_count("size", self.size, most=256)
        check_count("max_steps", self.max_steps)
        if not (callable(self.quantity) or isinstance(self.quantity, str | list | tuple)):
            raise TypeError(
                f"quantity must be a site's name, a list of names or a function of the sites, not "
                f"{self.quantity!r}."
            )
        if not callable(self.quantity):
            check_site_names("quantity", self.quantity)

    def run(self, rng_key: Key, /, *args: Any, **kwargs: Any) -> Statistic:
        """Train on simulations with these predictors. Observed data gives its shapes only.

        Raises ``ModelError`` if the model cannot be used, and emits one ``FitWarning`` if the
        result is not trusted.
        """
        with_equinox(NETWORKS)
        rng, build = generator(rng_key), partial(Simulator, quantity=self.quantity, data=self.data)
        with np.errstate(all="ignore"), one_blas_thread(), Progress(self.progress_bar) as progress:
            with float64():
                experiment = Experiment.of(first_that_works(build, self.model, args, kwargs), rng)
            learned, steps, has_settled = self._train(experiment, rng, progress)
            found = assess(experiment, learned, rng)
        if not has_settled:
            found.reasons.insert(
                0, f"Training had not settled after {steps:,} steps. Raise max_steps."
            )
        checks = {"steps": steps, "miscalibration": found.miscalibration.max()}
        verdict = Verdict("statistic", tuple(found.reasons), checks)
        verdict.warn()
        simulator = experiment.simulator
        parts = Parts(
            simulator.data,
            simulator.counted,
            experiment.reader,
            experiment.coding,
            learned,
            found.extent,
            np.column_stack([found.coverage, found.miscalibration]),
        )
        return Statistic(found.information, verdict, parts, experiment)

    def _train(
        self, experiment: Experiment, rng: np.random.Generator, progress: Progress
    ) -> training.Trained:
        networks, axes = with_equinox(NETWORKS), experiment.coding.axes
        fresh = partial(experiment.examples, rng.spawn(1)[0], _POOL)
        (inputs, coded), held_out = (pool := fresh()), experiment.examples(rng, _HELD_OUT)
        contexts = [table.context for table in experiment.reader.tables]
        encoder = networks.Encoder.of(inputs, contexts, coded, self.size, rng)
        linear = inputs.overall @ encoder.start.weight + encoder.start.bias
        start = networks.Learned(encoder, networks.Density.of(linear, coded, axes, rng))
        rows = sum(x.shape[1] for x in inputs.rows) + 1
        options: Any = {
            "batch_size": int(np.clip(_ROWS_IN_A_STEP // rows, 32, 256)),
            "fresh": fresh,
        }
        return learn(start, pool, held_out, rng, progress, max_steps=self.max_steps, **options)
