"""The one integrator, behind HMC and every Langevin step. NumPy runs it and JAX traces it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Metric(Protocol):
    def stretch(self, noise: Any, /) -> Any: ...

    def whiten_scores(self, scores: Any, /) -> Any: ...


class Scored(NamedTuple):
    position: Any  # (..., dim)
    log_density: Any  # (...)
    score: Any


class HasScore(Protocol):
    @property
    def score(self) -> Any: ...


def leapfrog[End: HasScore](
    evaluate: Callable[[Any], End], metric: Metric, position: Any, momentum: Any, sizes: Any
) -> tuple[End, Any]:
    """Drift with a momentum that has had its first kick, to an end and the kick from there.

    ``sizes`` are those of the drift and of a kick.
    """
    end = evaluate(position + sizes[0] * metric.stretch(momentum))
    return end, sizes[1] * metric.whiten_scores(end.score)


def langevin_step(
    evaluate: Callable[[Any], Scored], metric: Metric, start: Scored, noise: Any, step_size: Any
) -> tuple[Scored, Any]:
    """x + a score + sqrt(2a) noise, whitened, with the log of its Metropolis ratio.

    That is one leapfrog step of size sqrt(2a), with the noise as its momentum.
    """
    size = (2 * step_size) ** 0.5
    momentum = noise + size / 2 * metric.whiten_scores(start.score)
    end, kick = leapfrog(evaluate, metric, start.position, momentum, (size, size / 2))
    kinetic = (noise**2 - (momentum + kick) ** 2).sum(-1) / 2
    return end, end.log_density - start.log_density + kinetic
