"""Looking along a density for what derivatives at the data cannot show: kinks and rising tails."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core import hyvarinen, lbfgs
from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import ModelError
from numpyro_fisher.scoring.terms import Terms, View

_ROWS = 32
_LINES = 8
_HALVINGS = 34
_RADII = 4.0 ** np.arange(1, 10)  # in spreads of the data

_BREAKS = (
    "jumps, or ends, inside its declared support. Scores cannot see an edge. Declare a fixed "
    "edge as the support, or smooth it.",
    "has a kink, as Laplace and abs or relu have, and automatic derivatives miss it. Use a smooth "
    "form: SoftLaplace, StudentT, or softplus in place of relu.",
    "has a second derivative that jumps at a point which moves with the parameters, as Huber's "
    'loss has. Use a smooth form, or objective="denoising".',
)


class Probe:
    """One field's log density at shifts from a few of its rows, shaped (lines, paths, -1)."""

    def __init__(
        self, terms: Terms, index: int, point: Any, *, curved: bool, max_rows: int = _ROWS
    ) -> None:
        self.field, self._shared = terms.fields[index], terms.shared()
        field, at = self.field, terms.placed[index].at
        self._rng = np.random.default_rng(0)
        counted = np.flatnonzero(field.weights.any(1))
        self.rows = self._rng.permutation(counted)[:max_rows]
        if field.is_one_event:
            self.rows = np.arange(len(at))
        self._shape = (len(self.rows), *at.shape[1:])
        self.paths = 1 if field.is_one_event else len(self.rows)
        self.start = at[self.rows].reshape(self.paths, -1)
        others = self._rng.choice(counted, (_LINES, len(self.rows)))
        self.others = at[others].reshape(_LINES, self.paths, -1)

        def along(view: View, line: Any) -> tuple[Any, jax.Array]:
            shift, direction = line
            if field.is_discrete:
                return (shift, shift), view.density(view.placed.at + shift)
            gradient, at = hyvarinen.gradient(view.density), view.placed.at + shift
            if not curved:
                slope, value = gradient(at)
                return (slope, direction), value
            slope, change, value = jax.jvp(gradient, (at,), (direction,), has_aux=True)
            return (slope, change), value

        def function(line: Any, shared: Any) -> Any:
            point, rows, arrays = shared
            sites = terms.trace(point, arrays)
            derivatives, value = terms.visit(index, along, point, arrays, sites, line, rows)
            counts = arrays[2][index][rows][:, : value.shape[1]] > 0
            return jnp.where(counts, value, 0.0).sum(-1), *derivatives

        shared, line = (point, self.rows, self._shared), (np.zeros(self._shape),) * 2
        self._compiled = Batched(Program(function, line, shared), shared, _LINES)

    def move_to(self, point: Any) -> None:
        self._compiled.share((point, self.rows, self._shared))

    def __call__(self, shift: np.ndarray, direction: np.ndarray) -> tuple[np.ndarray, ...]:
        """The log density, its gradient, and if ``curved`` that one's change in ``direction``."""
        lines = len(shift)
        value, *derivatives = self._compiled(
            (shift.reshape(lines, *self._shape), direction.reshape(lines, *self._shape))
        )
        return value[:, : self.paths], *(x.reshape(shift.shape) for x in derivatives)

    def random_directions(self) -> np.ndarray:
        return self._rng.standard_normal(self.others.shape)


class _Bracket(NamedTuple):
    low: np.ndarray  # (lines, paths), in units of the direction
    high: np.ndarray
    broken: np.ndarray


class Smoothness:
    """Refuses a density that is not smooth in the data.

    A jump in the second derivative is harmless to W, and spoils W's gradient only if it moves
    with the parameters. ``twice`` looks for that too.
    """

    def __init__(self, terms: Terms, *, twice: bool) -> None:
        indices = [i for i, field in enumerate(terms.fields) if not field.is_discrete]
        point = terms.subject.example
        unnormalized = terms.subject.model.survey.unnormalized
        self._circles = [f for f in terms.fields if f.family == "circle" and f.name in unnormalized]
        self._probes = [
            Probe(terms, i, point, curved=True)
            for i in indices
            if terms.links.may_be_rough or terms.fields[i] in self._circles
        ]
        self._orders = range(3 if twice else 2)

    def require(self, point: Any) -> None:
        for probe in self._probes:
            probe.move_to(point)
            if probe.field in self._circles:
                _require_periodic(probe)
            direction = probe.others - probe.start + 0.1 * probe.random_directions()
            direction[0], direction[1] = -probe.start, 3 * probe.random_directions()[0]
            for order in self._orders:
                low, high, broken = _zoom(probe, direction, order)
                if order == 2 and broken.any():
                    before = _gap(probe, direction, low, high, order)
                    probe.move_to(jax.tree.map(_nudged, point))
                    broken &= _gap(probe, direction, low, high, order) < before / 100
                if broken.any():
                    raise ModelError(f"The density of site {probe.field.name!r} {_BREAKS[order]}")


def _nudged(x: np.ndarray) -> np.ndarray:
    return x + 1e-3 * np.cos(np.arange(x.size)).reshape(x.shape)


def _require_periodic(probe: Probe) -> None:
    dim = probe.start.shape[-1]
    turns = np.arange(probe.paths * _LINES).reshape(_LINES, probe.paths, 1)
    marked = np.arange(dim) == turns % dim
    ends = [probe(marked * (end - probe.start), 1.0 * marked)[:2] for end in (-np.pi, np.pi)]
    if not all(np.allclose(a, b, 1e-6, 1e-6, equal_nan=True) for a, b in zip(*ends, strict=True)):
        raise ModelError(
            f"The density of site {probe.field.name!r} is circular, but does not join up smoothly "
            "at pi. Write it in sines and cosines, or give it an interval as its support."
        )


def _derivatives(probe: Probe, direction: np.ndarray, times: np.ndarray) -> np.ndarray:
    value, slope, change = probe(times[..., None] * direction, direction)
    return np.stack([value, np.vecdot(slope, direction), np.vecdot(change, direction)])


def _gap(probe: Probe, direction: np.ndarray, low: Any, high: Any, order: int) -> np.ndarray:
    return np.abs(_derivatives(probe, direction, high) - _derivatives(probe, direction, low))[order]


def _zoom(probe: Probe, direction: np.ndarray, order: int) -> _Bracket:
    """Halve each line toward where this derivative changes most: only a jump survives that."""
    low, high = np.full(direction.shape[:2], -0.3137), np.full(direction.shape[:2], 1.2913)
    left, right = (_derivatives(probe, direction, times) for times in (low, high))
    level = _derivatives(probe, direction, 0 * low)[0]
    size, gaps = np.nan_to_num(np.abs(left) + np.abs(right), posinf=0.0)[order], []

    def surprise(a: np.ndarray, b: np.ndarray, width: np.ndarray) -> np.ndarray:
        expected = (a[order + 1] + b[order + 1]) / 2 * width if order < 2 else 0.0
        miss = np.abs(b[order] - a[order] - expected)
        ends = np.isfinite(a[0]) != np.isfinite(b[0])
        return np.where(ends, np.inf, np.nan_to_num(miss, posinf=0.0))

    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        centre = _derivatives(probe, direction, middle)
        is_left = surprise(left, centre, middle - low) >= surprise(centre, right, high - middle)
        low, left = np.where(is_left, low, middle), np.where(is_left, left, centre)
        high, right = np.where(is_left, middle, high), np.where(is_left, centre, right)
        gaps.append(surprise(left, right, high - low))
    # Far out in a tail, overflow and a library's clipping look like breaks and do no harm.
    matters = np.fmax(left[0], right[0]) > level - 20 if order == 0 else np.isfinite(gaps[-1])
    size += np.nan_to_num(np.abs(left[order]), posinf=0.0) + 1e-3
    return _Bracket(low, high, (gaps[-1] >= gaps[-8] / 2) & (gaps[-1] > 1e-6 * size) & matters)


def only_shifts(terms: Terms, index: int, before: Any, after: Any) -> bool:
    """Whether a small move of the point slides a field's density, and so keeps its constant."""
    if terms.fields[index].is_discrete or terms.fields[index].is_one_event:
        return False
    probe, ends = Probe(terms, index, before, curved=False), []
    shifts = 0.5 * np.vstack(
        [probe.random_directions() for _ in range(probe.start.shape[1] // _LINES + 2)]
    )
    for point in (before, after):
        probe.move_to(point)
        ends.append(probe(shifts, shifts)[:2])
    change, slopes = (
        (ends[1][0] - ends[0][0]).T[..., None],
        (ends[0][1] + ends[1][1]).swapaxes(0, 1),
    )
    if not np.isfinite(change.sum() + slopes.sum()):
        return False
    misfit = change - slopes @ (np.linalg.pinv(slopes) @ change)
    return bool(np.linalg.norm(misfit) <= 1e-4 * np.linalg.norm(change))


def improper_sites(terms: Terms, point: Any) -> list[str]:
    """The ``Unnormalized`` sites whose density fails to fall off in some direction."""
    names = []
    for index, field in enumerate(terms.fields):
        is_open = field.family == "count" and np.isinf(field.upper).any()
        is_bounded = field.family == "circle" or (field.is_discrete and not is_open)
        is_normalised = field.name not in terms.subject.model.survey.unnormalized
        if not (is_bounded or is_normalised) and _has_rising_tail(
            Probe(terms, index, point, curved=False)
        ):
            names.append(field.name)
    return names


def _has_rising_tail(probe: Probe) -> bool:
    directions = probe.random_directions()
    dim = directions.shape[-1]
    turns = np.arange(probe.paths * _LINES // 2).reshape(-1, probe.paths)
    directions[::2] = (np.arange(dim) == turns[..., None] // 2 % dim) * (turns[..., None] % 2 - 0.5)
    if probe.field.is_discrete:
        directions = np.ceil(np.abs(directions))
    else:
        if dim > 1:  # a rising ridge among many falling directions must be climbed to be found
            directions[1] = _summits(probe) + 1e-9 * directions[1]
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    heights = np.stack([probe(radius * directions, directions)[0] for radius in _RADII])
    # Overflow ends a ray early, so each is judged where it was last finite.
    reached = np.cumprod(np.isfinite(heights), 0).sum(0)[None]
    last, before = (np.take_along_axis(heights, np.maximum(reached - i, 0), 0) for i in (1, 2))
    return bool(((reached > 1) & (last - before > -np.log(4.0))).any())


def _summits(probe: Probe) -> np.ndarray:
    def objective(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shift = points.reshape(probe.paths, -1, points.shape[-1]).swapaxes(0, 1)
        value, slope, _ = probe(shift, shift)
        value, slope = value.T.ravel(), slope.swapaxes(0, 1).reshape(points.shape)
        return np.where(np.isfinite(value + slope.sum(1)), value, -np.inf), slope

    start = np.zeros_like(probe.start)
    return lbfgs.ascend(objective, start, *objective(start), max_steps=30, tolerance=1e-3).position
