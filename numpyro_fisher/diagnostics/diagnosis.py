"""The front door of the diagnostics, and their result."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from numpyro_fisher.core.compilation import float64
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.options import Key, generator
from numpyro_fisher.diagnostics import marginals
from numpyro_fisher.diagnostics.bounds import Bounds, bound
from numpyro_fisher.diagnostics.joint import max_sliced
from numpyro_fisher.diagnostics.stein import SteinTest, stein_test
from numpyro_fisher.results.draws import Sample, read_sample, shared_sites
from numpyro_fisher.results.numpyro_run import check_missed_modes
from numpyro_fisher.results.posterior import Posterior
from numpyro_fisher.results.printing import Printed
from numpyro_fisher.results.sources import DeferredTarget, ModelSource
from numpyro_fisher.results.summary import scalar_labels
from numpyro_fisher.results.verdict import Verdict

_SHOWN_ROWS = 10
_TOO_NOISY = 0.25  # sds


class Distance(float):
    """A joint distance, in sds. ``kind`` says what it is."""

    kind: str
    noise_floor: float
    differs: bool

    def __new__(
        cls, value: float, kind: str = "", noise_floor: float = np.nan, differs: bool = False
    ) -> Self:
        self = super().__new__(cls, value)
        self.kind, self.noise_floor, self.differs = kind, noise_floor, differs
        return self

    @property
    def value(self) -> float:
        return float(self)


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Printed):
    """How wrong a posterior is, and where.

    Attributes
    ----------
    table
        A row for each scalar, worst first.
    wasserstein
        The joint distance from the reference, or without one the bound on that from the posterior.
    bounds
        For a Gaussian fit: its ``kind``, its ``condition``, the ``totals``, and the Fisher
        divergence ``by_site``. Otherwise None.
    """

    _whole = ".table"

    table: pd.DataFrame
    wasserstein: Distance
    bounds: Bounds | None
    sample: Sample
    reference: Sample | None
    labels: Mapping[str, tuple[str, int]]  # each scalar's site, and its flat place there
    seed: int
    verdict: Verdict | None  # of a Posterior

    def draws_of(self, label: str) -> list[np.ndarray]:
        """One scalar's draws, and the reference's if there is one."""
        site, place = self.labels[label]
        sides = filter(None, (self.sample, self.reference))
        return [side.values[site].reshape(side.count, -1)[:, place].astype(float) for side in sides]

    @cached_property
    def stein(self) -> SteinTest:
        """The kernel Stein test of the draws against the model's posterior, run when first read."""
        with float64(), np.errstate(all="ignore"):
            _, draws = self.sample.located()
            ess = np.median(self.sample.ess(draws.position).min(0))
            return stein_test(draws.position, draws.score, ess, np.random.default_rng(self.seed))

    @cached_property
    def reasons(self) -> tuple[str, ...]:
        """Why not to trust the draws whatever the table shows, such as a mode that they missed."""
        if self.verdict is not None:
            return self.verdict.reasons
        if not isinstance(deferred := self.sample.find_target, DeferredTarget):
            return ()
        try:
            with float64(), np.errstate(all="ignore"):
                target = deferred.build_unprepared(recentres=True)
            return check_missed_modes(Verdict("mcmc"), target, dict(self.sample.values)).reasons
        except ModelError as error:
            return (f"The search for other modes failed. {error}",)

    @property
    def stein_finding(self) -> str:
        try:
            return str(self.stein)
        except ModelError as error:
            return f"There is no Stein test. {error}"

    @property
    def findings(self) -> list[str]:
        """The outcome in plain sentences."""
        found = [] if self.reference is None else self._against_reference()
        if self.bounds is None:
            return found or [f"There is no error bound: {self.table.note.iloc[0]}."]
        largest, joint = self.bounds.by_site.error_bound, self.bounds.totals.value.wasserstein
        sizes = (
            f"Unconstrained means are off by at most {largest.max():.2f} sd (in "
            f"{largest.idxmax()!r}), and the joint W2 is at most {joint:.2f} sd."
        )
        return [*found, f"{sizes} {self.bounds.condition}"]

    @property
    def unjudged(self) -> list[str]:
        """The scalars whose noise floor could hide an error that matters."""
        if self.reference is None:
            return []
        return [*self.table.index[~self.table.differs & (self.table.noise_floor > _TOO_NOISY)]]

    def _against_reference(self) -> list[str]:
        table, joint = self.table, self.wasserstein
        names, worst = table.index[table.differs], table.iloc[0]
        outcome = "Each parameter alone agrees with the reference, within the noise of the draws."
        if len(names):
            outcome = (
                f"{len(names):,} of {len(table):,} parameters differ from the reference by more "
                f"than noise: {quoted(names, 3)}."
            )
        if noisy := self.unjudged:
            doubt = f"The draws of {quoted(noisy, 3)} are too few, slow or heavy-tailed to judge."
            outcome = f"{outcome} {doubt}" if len(names) else f"No difference shows. {doubt}"
        return [
            outcome,
            f"The furthest is {table.index[0]!r}, at {worst.w1:.2f} sd (noise floor "
            f"{worst.noise_floor:.2f}). Along the worst joint direction the distance is "
            f"{joint:.2f} sd (noise floor {joint.noise_floor:.2f}), which is "
            f"{'more than' if joint.differs else 'within'} noise.",
        ]

    def _preview(self) -> tuple[str, pd.DataFrame, int]:
        lines = [*(f"NOT TRUSTED: {x}" for x in self.reasons), *self.findings, self.stein_finding]
        shown = self.table.drop(columns=["note", "bound_se", "w2_floor"], errors="ignore")
        header = "\n".join(textwrap.fill(line, 96) for line in lines)
        return header, shown.dropna(axis=1, how="all").head(_SHOWN_ROWS), len(shown)


def diagnose(
    posterior: Any,
    reference: Any = None,
    rng_key: Key = 0,
    *,
    sites: Sequence[str] | None = None,
    model: Callable[..., Any] | None = None,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
) -> Diagnosis:
    """How wrong a posterior is, and where, with or without a reference.

    Parameters
    ----------
    posterior, reference
        Each a ``Posterior``, a NumPyro ``MCMC``, InferenceData, or a dictionary of draws.
    sites
        The sites of the table, if not all that the two share.
    model, model_args, model_kwargs
        For the Stein test of draws that come without their model.
    """
    rng, sample = generator(rng_key), read_sample(posterior, "posterior")
    other = None if reference is None else read_sample(reference, "reference")
    if model is not None:
        sample = replace(sample, find_target=DeferredTarget(model, model_args, model_kwargs or {}))
    elif sample.find_target is None and other is not None:
        sample = replace(sample, find_target=other.find_target)
    names = shared_sites(sample, other, sites)
    labels = scalar_labels({name: sample.values[name] for name in names})
    with float64(), np.errstate(all="ignore"):
        table = marginals.table(sample, other, names).set_axis(labels)
        bounds, columns = _bounds(posterior, sample, names, rng)
        table = table.assign(**columns)
        if other is not None:
            known = sample.latent or other.latent or names
            value, floor, differs = max_sliced(
                sample, other, [n for n in names if n in known] or names
            )
            joint = Distance(value, "held-out max-sliced W1", floor, differs)
        elif bounds is not None:
            joint = Distance(bounds.totals.value.wasserstein, f"{bounds.kind} bound on W2")
        else:
            joint = Distance(np.nan, "not available without a reference")
    worst_first = [name for name in ("w1", "error_bound", "mcse") if name in table]
    table = table.sort_values(worst_first, ascending=False, kind="stable")
    places = ((name, i) for name in names for i in range(sample.values[name][0].size))
    return Diagnosis(
        table,
        joint,
        bounds,
        sample,
        other,
        dict(zip(labels, places, strict=True)),
        int(rng.integers(2**62)),
        posterior.verdict if isinstance(posterior, Posterior) else None,
    )


def _bounds(
    posterior: Any, sample: Sample, names: list[str], rng: np.random.Generator
) -> tuple[Bounds | None, dict[str, Any]]:
    columns: dict[str, Any] = dict.fromkeys(("error_bound", "bound_se", "sd_ratio_bound"), np.nan)
    if not (isinstance(posterior, Posterior) and posterior.verdict.stage == "variational"):
        return None, columns | {"note": "these are not the draws of a Gaussian fit"}
    source = posterior.source
    if not isinstance(source, ModelSource) or source.gaussian is None:
        return None, columns | {"note": "a loaded fit has no model"}
    target, blocks = source.target or source.posterior_target(), source.model.survey.blocks
    bounds = bound(target, target.restrict_gaussian(source.gaussian), rng)
    whole, parts, notes = target.embed(np.stack([bounds.each, bounds.errors])), [], []
    for name in names:
        size, block = sample.values[name][0].size, blocks.get(name)
        has_own = block is not None and block.is_entrywise
        parts.append(whole[:, block.span] if block and has_own else np.full((2, size), np.nan))
        other = (
            "its entries constrain each other: see bounds.by_site" if block else "a derived value"
        )
        notes += [f"{bounds.kind} bound" if has_own else other] * size
    each, errors = np.hstack(parts)
    ratio = (each + np.hypot(each, 2)) / 2
    return bounds, {"error_bound": each, "bound_se": errors, "sd_ratio_bound": ratio, "note": notes}
