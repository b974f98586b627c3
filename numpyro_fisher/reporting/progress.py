"""Plots of how a fit converged."""

import numpy as np

from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.reporting import canvas
from numpyro_fisher.reporting.canvas import INK, OWN, REFERENCE, SERIES, Canvas
from numpyro_fisher.results.estimate import Estimate
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.results.summary import scalar_columns

_FLOOR = 1e-8
_SCALARS = 200


def convergence(result: Posterior | Estimate) -> Canvas:
    figure, (axes,) = canvas.panels()
    history, entries = result.history, {}
    if isinstance(result, Estimate):
        if history.empty:
            raise ModelError(
                f"This {result.method} fit had nothing hidden, so it has no EM iterations."
            )
        history.index += 1
        remaining = history.remaining.clip(lower=_FLOOR)
        axes.plot(remaining, color=REFERENCE, lw=1)
        for colour, (step, own) in zip(
            SERIES, remaining.groupby(history.step, sort=False), strict=False
        ):
            entries[step] = axes.plot(own, "o", color=colour, ms=4)[0]
        axes.set(xlabel="EM iteration", ylabel="standard errors left to move")
        axes.locator_params(axis="x", integer=True)
    elif not history.empty:
        for i, (_, own) in enumerate(history.groupby("start")):
            divergence = own.fisher_divergence.clip(lower=_FLOOR)
            axes.plot(
                own.evaluations, divergence, "o-", color=REFERENCE if i else OWN, ms=3.5, lw=1.2
            )
            entries["other starts" if i else "first start"] = axes.lines[-1]
        axes.set(xlabel="evaluations of the model", ylabel="Fisher divergence of the Gaussian")
    else:
        return _running_means(result)
    canvas.log_axis(axes)
    if len(entries) > 1:
        canvas.legend(axes, entries)
    return canvas.finished(figure)


def _running_means(posterior: Posterior) -> Canvas:
    """Of each chain, for the scalar on which the chains end furthest apart."""
    figure, (axes,) = canvas.panels()
    labels, draws = scalar_columns(
        {n: posterior.samples[n] for n in posterior.source.latent_names}, _SCALARS
    )
    chains = ((draws - draws.mean(0)) / (draws.std(0) + 1e-300)).reshape(
        posterior.num_chains, -1, len(labels)
    )
    column, steps = chains.mean(1).std(0).argmax(), np.arange(1, chains.shape[1] + 1)
    axes.axhline(0, color=INK, lw=0.8, ls=":")
    for i, chain in enumerate(chains[..., column]):
        axes.plot(steps, chain.cumsum() / steps, color=SERIES[i % len(SERIES)], lw=1.2)
    axes.set(xlabel="draws of each chain", ylabel="running mean (sds)", ylim=(-1.5, 1.5))
    axes.set_title(canvas.label(labels[column]), fontsize=10)
    return canvas.finished(figure)
