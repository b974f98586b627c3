"""The sum of W over complete rows."""

from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_fisher.core import newton
from numpyro_fisher.core.compilation import Batched, Compiled, Program
from numpyro_fisher.core.row_sum import Rows, RowSum
from numpyro_fisher.model import gaps
from numpyro_fisher.scoring.terms import Terms

OBJECTIVES = ("exact", "sliced", "denoising")
_MOST_DENSE = 250  # parameters; past it, a Hessian costs more than the fit
_FIRST_NOISE_SCALE = 0.05


class Objective(RowSum):
    def __init__(self, terms: Terms, method: str, rng: np.random.Generator) -> None:
        self.terms, self.method = terms, method
        survey = terms.subject.model.survey
        self.owners, self.is_logarithmic = survey.owners(), survey.per_coordinate("is_logarithmic")
        noise = None if method == "exact" else [rng.normal(size=x.at.shape) for x in terms.placed]
        shared = (terms.shared(), noise, np.float64(_FIRST_NOISE_SCALE))
        is_dense = survey.dim <= _MOST_DENSE
        super().__init__(self._rows, shared, survey.dim, terms.counts, is_dense=is_dense)
        self._has_log_density = is_dense or not survey.unnormalized
        small = None if is_dense or method != "exact" else terms.condensed()
        # What gives the same totals at the least cost. Only this object's rows are the data's.
        self.summary: Objective = self if small is None else Objective(small, method, rng)

    @property
    def noise_scale(self) -> float:
        return float(self.shared[2])

    @noise_scale.setter
    def noise_scale(self, value: float) -> None:
        self.shared = (*self.shared[:2], np.float64(value))
        self.use_last(self.shared[2])

    @property
    def has_likelihood(self) -> bool:
        """Whether the log density is a normalised one that can be maximised."""
        _ = self._narrow  # compiling it shows whether it has derivatives
        return self._has_log_density and not self.terms.subject.model.survey.unnormalized

    def maximise(
        self, start: np.ndarray, counts: Any = None, *, use_w: bool = True, **limits: Any
    ) -> newton.End:
        if not use_w:  # stop before a parameter such as a t's df runs off to where W is flat
            limits["enough"] = 0.02
        source = self.summary if counts is None else self
        slope = partial(source.slope, counts=counts, use_w=use_w)
        curvature = partial(source.curvature, counts=counts, use_w=use_w)
        return newton.maximise(slope, curvature, start, self.is_logarithmic, **limits)

    def rows_in_reverse(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's W and its gradient, with a pass for each row and not for each parameter.

        That is quick only where a row can be scored without the rest, as any with a summary can.
        """
        count = len(self.counts)

        def of_row(row: jax.Array, shared: Any) -> Any:
            def w(position: jax.Array) -> jax.Array:
                found = self.terms.w_of_subset(position, shared[1], {count: row[None]}, [None])
                return found[count][0]

            return jax.value_and_grad(w)(shared[0])

        shared = (position, self.shared[0])
        return Batched(Program(of_row, np.zeros((), int), shared), shared, 250)(np.arange(count))

    def fill_masked_gaps(self, position: np.ndarray) -> None:
        def w(inputs: list[Any]) -> np.ndarray:
            self.use([x if isinstance(x, jax.Array) else jax.device_put(x) for x in inputs])
            return self.at(position).w

        gaps.fill_ignored(self.inputs, w)

    def _rows(self, position: jax.Array, shared: Any) -> Rows:
        arrays, noise, noise_scale = shared
        sites = self.terms.trace(position, arrays)
        options = {"objective": self.method, "noise_scale": noise_scale}
        w, log_density = self.terms.w(position, arrays, sites, noise, **options)
        values = self.terms.subject.model.survey.flat_values(sites)
        return Rows(w, log_density if self._has_log_density else None, values)

    def _compile(self, width: int) -> Compiled:
        try:
            return super()._compile(width)
        except NotImplementedError, ValueError, TypeError:
            if not self._has_log_density:
                raise
        # Some normalising constants have no second derivative, and W needs none.
        self._has_log_density = False
        for stale in ("program", "inputs", "work"):
            vars(self).pop(stale, None)
        return super()._compile(width)
