"""The member of a family that says most of each scalar of a posterior."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from numpyro_fisher.core.compilation import float64
from numpyro_fisher.core.options import check_choice
from numpyro_fisher.information.cauchy import best_locations
from numpyro_fisher.results.draws import read_sample, shared_sites
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.results.sources import ModelSource
from numpyro_fisher.results.summary import scalar_columns
from numpyro_fisher.results.verdict import warn_untrusted

LogDensity = Callable[[np.ndarray], np.ndarray]

_NODES, _WEIGHTS = special.roots_hermitenorm(96)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()
_STARTS = np.array([0.1, 0.5, 0.9])  # quantiles
_GRID, _REACH = 4096, 16.0  # points, and their extent in robust sds


def best_summary(
    posterior: Posterior,
    family: str = "normal",
    *,
    scale: float | None = None,
    sites: Sequence[str] | None = None,
) -> pd.DataFrame:
    """For each scalar, the ``loc`` and ``scale`` that maximise the family's mean log density.

    ``"normal"`` gives the mean and sd, ``"laplace"`` the median and the mean distance from it, and
    ``"cauchy"`` with ``scale=1`` equation 32. For ``"normal"`` with a free scale, ``inverted_loc``
    and ``inverted_scale`` minimise the KL divergence the other way round, as variational fits do.
    """
    check_choice("family", family, ("normal", "laplace", "cauchy"))
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale must be a positive number or None, not {scale!r}.")
    sample = read_sample(posterior, "posterior")
    labels, draws = scalar_columns({n: sample.values[n] for n in shared_sites(sample, None, sites)})
    warn_untrusted(posterior.verdict.reasons if isinstance(posterior, Posterior) else ())
    if family == "normal":
        loc, spread = draws.mean(0), draws.std(0)
    elif family == "laplace":
        loc = np.median(draws, 0)
        spread = np.abs(draws - loc).mean(0)
    else:
        loc, spread = np.transpose([_cauchy(column, scale) for column in draws.T])
    table = pd.DataFrame({"loc": loc, "scale": scale or spread}, labels)
    if family == "normal" and scale is None:
        with float64(), np.errstate(all="ignore"):
            exact = _exact_density(posterior)
            found = [_inverted(x, exact.get(n)) for n, x in zip(labels, draws.T, strict=True)]
        table[["inverted_loc", "inverted_scale"]] = found
    return table


def _cauchy(draws: np.ndarray, scale: float | None) -> tuple[float, float]:
    if scale is not None:
        starts = np.quantile(draws, np.linspace(0.02, 0.98, 13)) / scale
        weights = np.full(len(draws), 1 / len(draws))
        return scale * best_locations(draws / scale, weights, starts)[0], scale
    loc = np.median(draws)
    spread = np.median(np.abs(draws - loc))
    for _ in range(200 if spread else 0):  # EM, to the only maximum
        weights = 1 / (1 + ((draws - loc) / spread) ** 2)
        before, loc = (loc, spread), np.average(draws, weights=weights)
        spread = math.sqrt(np.average((draws - loc) ** 2, weights=weights))
        if np.allclose((loc, spread), before, 0, 1e-8 * spread):
            break
    return loc, spread


def _exact_density(posterior: Posterior) -> dict[str, LogDensity]:
    """By label. Only a model's sole latent has a marginal density that needs no integral."""
    source = getattr(posterior, "source", None)
    if not isinstance(source, ModelSource) or source.model.survey.dim > 1:
        return {}
    survey = source.model.survey
    if survey.drawn or len(survey.latent) > 1:
        return {}
    target, probes = source.posterior_target(), np.array([[-30.0], [0.0], [30.0]])
    if not np.array_equal(target.evaluate(probes).watched[:, :1], probes):  # it is constrained
        return {}
    (label,), _ = scalar_columns({name: posterior.samples[name] for name in survey.latent})
    return {label: lambda x: target.evaluate(x.reshape(-1, 1)).log_density.reshape(x.shape)}


def _inverted(draws: np.ndarray, exact: LogDensity | None) -> tuple[float, float]:
    """The Gaussian of the highest ELBO, by Newton's method on quadrature from several starts."""
    low, centre, high = np.quantile(draws, [0.25, 0.5, 0.75])
    unit = min((high - low) / 1.349, draws.std())
    if not unit or (draws == np.round(draws)).all():
        return math.nan, math.nan
    standard = (draws - centre) / unit
    log_density = (lambda x: exact(centre + unit * x)) if exact else _kernel_estimate(standard)
    loc, sd = np.tile(np.quantile(standard, _STARTS), 2), np.repeat([0.1, 1.0], len(_STARTS))
    for _ in range(500):
        heights = np.maximum(log_density(loc[:, None] + sd[:, None] * _NODES), -1e12)
        elbo = heights @ _WEIGHTS + np.log(sd)
        slope, bend = heights @ (_WEIGHTS * _NODES), heights @ (_WEIGHTS * (_NODES**2 - 1))
        loc = loc + sd * np.clip(0.7 * slope / np.maximum(-bend, 1), -1, 1)
        sd = sd * np.clip(-bend, 0.25, 4) ** -0.35
        if max(np.abs(slope).max(), np.abs(bend + 1).max()) < (1e-8 if exact else 1e-3):
            break
    return centre + unit * loc[elbo.argmax()], unit * sd[elbo.argmax()]


def _kernel_estimate(draws: np.ndarray) -> LogDensity:
    """The draws are first drawn in by as much as the kernel spreads them."""
    from scipy import ndimage

    # The sd of a Gaussian of the same entropy, which separate peaks do not inflate.
    steps = np.diff(np.quantile(draws, np.linspace(0, 1, 41)))
    sd = np.exp(np.log(40 * np.maximum(steps, 1e-3)).mean()) / math.sqrt(2 * math.pi * math.e)
    width, spacing = 0.9 * min(sd, 1) * len(draws) ** -0.2, 2 * _REACH / _GRID
    counts, edges = np.histogram(draws * math.sqrt(1 - width**2), _GRID, (-_REACH, _REACH))
    smooth = ndimage.gaussian_filter1d(counts / len(draws), width / spacing, mode="constant")
    grid = edges[:-1] + spacing / 2
    # Past the last draw the estimate says nothing, so it falls there as gently as a Gaussian.
    gaps = ndimage.distance_transform_edt(counts == 0) * spacing
    floor = math.log(0.1 * spacing / width / len(draws)) - 3 * gaps - gaps**2 / 2
    heights = np.maximum(np.log(smooth), floor)
    return lambda x: np.interp(x, grid, heights)
