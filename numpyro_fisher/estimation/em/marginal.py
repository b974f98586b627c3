"""FIC of an EM estimate: W of the observed entries alone, with the hidden values averaged out."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fisher.core import serial
from numpyro_fisher.core.compilation import Batched, Program
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.estimation.em.completed import Completed
from numpyro_fisher.estimation.em.evidence import compute_log_evidence
from numpyro_fisher.estimation.em.fitting import Fit
from numpyro_fisher.estimation.em.imputation import impute
from numpyro_fisher.expectation.conditional import Conditional
from numpyro_fisher.expectation.equation import DRAWS_FOR_ERRORS
from numpyro_fisher.model.fields import ENTRYWISE, Field
from numpyro_fisher.scoring import predictive
from numpyro_fisher.scoring.leakage import leak_reasons
from numpyro_fisher.scoring.scores import Scores

_ROUND = 64  # draws
_MOST_ROUNDS = 40
_LEAST_ROUNDS = 4
_STEP = 0.01  # in standard errors
_WORK = 2e10
_WORK_AT_ONCE = 50_000_000


class _Marginal:
    def __init__(
        self,
        completed: Completed,
        conditional: Conditional,
        position: np.ndarray,
        counted: list[np.ndarray],
    ) -> None:
        self._completed, self._conditional, self._position = completed, conditional, position
        self._counted, self._terms, joint = counted, completed.terms, completed.joint
        self._pairs = predictive.pair_weights(self._terms)
        shared = (joint.shared, position)
        program = Program(
            lambda h, s: self._completed.features(s[1], h, s[0]), joint.example[1], shared
        )
        self._compiled = Batched(program, shared, 1)
        self._compiled.inputs = conditional.density.prepared(self._compiled.inputs)
        self.most_rounds = int(
            np.clip(_WORK / (_ROUND * self._compiled.work), _LEAST_ROUNDS, _MOST_ROUNDS)
        )

    def means(self) -> list[Any]:
        """Each field's features, averaged over one round of nodes."""
        total: Any = None
        conditional = self._conditional
        for hidden, weights, _ in conditional.nodes(_ROUND):
            by_term = weights[conditional.units.of_term] / conditional.num_batches
            features = jax.tree.map(lambda x: np.asarray(x)[0], self._compiled.run(hidden[None]))
            found = self._completed.weighted(features, by_term)
            total = found if total is None else jax.tree.map(np.add, total, found)
        return total

    def w(self, means: list[Any], xp: Any = np) -> Any:
        parts = [
            xp.where(counts, predictive.w_of_means(pair[0], pair[1], weights), 0.0).sum(-1)
            for pair, weights, counts in zip(means, self._pairs, self._counted, strict=True)
        ]
        return self._terms.rows(parts, self._terms.weights, xp)

    def w_at(self, position: np.ndarray) -> np.ndarray:
        """Each row's W under other parameters, for an exact E-step."""
        self._conditional.condition(position)
        self._compiled.inputs[-1] = jax.device_put(position)
        return self.w(self.means())

    def gradients(self, means: list[Any]) -> np.ndarray:
        """Of each unit's W in the parameters, through the features and through their weights.

        The derivative of a conditional mean is the mean derivative, plus a covariance with the
        derivative of the log density.
        """
        joint, conditional = self._completed.joint, self._conditional
        units, dim = conditional.units, len(self._position)

        def along(tangent: jax.Array, shared: Any) -> jax.Array:
            arrays, of_term, centre, position, hidden = shared

            def totals(terms: jax.Array) -> jax.Array:
                return jax.ops.segment_sum(terms, of_term[: len(terms)], units.count)

            def both(position: jax.Array) -> tuple[jax.Array, jax.Array]:
                offsets = jax.tree.map(
                    jnp.subtract, self._completed.features(position, hidden, arrays), centre
                )
                linear = jax.jvp(lambda x: self.w(x, jnp), (centre,), (offsets,))[1]
                return totals(linear), totals(joint.density(position, hidden, arrays))

            (offset, _), (direct, score) = jax.jvp(both, (position,), (tangent,))
            return direct + offset * score

        shared = (joint.shared, units.of_term, means, self._position, joint.example[1])
        width = int(np.clip(_WORK_AT_ONCE // self._compiled.work, 1, dim))
        compiled = Batched(Program(along, self._position, shared), shared, width)
        compiled.inputs = conditional.density.prepared(compiled.inputs)
        nodes, batches = conditional.nodes(2 * _ROUND), conditional.num_batches
        draws = math.ceil(DRAWS_FOR_ERRORS / units.count)
        is_fewer = draws < (conditional.rule_size if conditional.is_exact else 2 * _ROUND)
        if is_fewer and self._compiled.work * dim > _WORK_AT_ONCE / 10:
            nodes, batches = conditional.random_nodes(draws), 2
        total = np.zeros((dim, units.count))
        for hidden, weights, _ in nodes:
            compiled.inputs[-1] = jax.device_put(hidden)
            total += weights * compiled(np.eye(dim)) / batches
        return total.T


def marginal_scores(fit: Fit, rng: np.random.Generator) -> Scores:
    terms, (position, system, *_) = fit.completed.terms, fit.solution
    conditional = fit.solution.conditional.fork(rng)
    if (
        system is None
        or not fit.error_factor.size
        or not (fit.has_sandwich or conditional.is_exact)
    ):
        raise ModelError(
            "FIC's penalty needs standard errors, and either many independent groups or an exact "
            "E-step. Fit the candidates with FisherVI, and compare the posteriors."
        )
    counted, notes, doubts = _counted_entries(terms.fields)
    units, rows = conditional.units, terms.counted_rows
    if units.is_grouped and any("past" in given for given in terms.links.given):
        doubts.append("No valid FIC is known for lagged values beside hidden ones. Use FisherVI.")
    doubts += leak_reasons(terms, lambda: impute(fit, None, rng, 1))
    conditional.condition(position)
    log_predictive = compute_log_evidence(fit.completed, conditional)
    marginal = _Marginal(fit.completed, conditional, position, counted)
    rounds = [marginal.means()]
    w, mcse = marginal.w(rounds[0]), 0.0
    while not conditional.is_exact and len(rounds) < marginal.most_rounds:
        rounds.append(marginal.means())
        if len(rounds) % _LEAST_ROUNDS == 0:
            w, mcse = _jackknife(marginal, rounds, units.of_term[: len(w)])
            if mcse <= 0.02 * serial.sum_error(w, terms.counts, ordered=False):
                break
    if fit.has_sandwich:
        means = jax.tree.map(lambda *x: sum(x) / len(x), *rounds)
        influence = system.moments.gradients @ system.root @ system.inverse.T
        by_unit, of_row = np.vecdot(influence, marginal.gradients(means)), units.of_term[rows]
        penalty = (by_unit / np.maximum(np.bincount(of_row, minlength=units.count), 1))[of_row]
        if system.noise:  # the penalty's terms are drawn too, and their spread bounds that noise
            mcse = math.hypot(mcse, by_unit.std() * math.sqrt(units.count))
    else:  # under the model, the optimism is the trace of W's curvature times the covariance
        shifts = _STEP * np.hstack([fit.error_factor, -fit.error_factor]).T
        penalty = np.sum([w - marginal.w_at(position + x) for x in shifts], 0)[rows] / _STEP**2
    held_out = w[rows] - (penalty if fit.solution.has_converged else np.nan)
    return Scores.of(
        terms,
        held_out={"trace": held_out.copy},
        advised="trace",
        fitted=w[rows],
        mcse=mcse,
        reasons=(*fit.reasons, *doubts),
        notes=tuple(notes),
        get_log_predictive=lambda: log_predictive,
    )


def _jackknife(
    marginal: _Marginal, rounds: list[Any], of_row: np.ndarray
) -> tuple[np.ndarray, float]:
    """W without the bias of a squared mean, and its total's error, which units share out."""
    count, total = len(rounds), jax.tree.map(lambda *x: sum(x), *rounds)
    whole = marginal.w(jax.tree.map(lambda x: x / count, total))
    rest = [
        marginal.w(jax.tree.map(lambda a, b: (a - b) / (count - 1), total, own)) for own in rounds
    ]
    variance = np.var([np.bincount(of_row, x) for x in rest], axis=0).sum()
    return count * whole - (count - 1) * np.mean(rest, 0), math.sqrt((count - 1) * variance)


def _counted_entries(fields: list[Field]) -> tuple[list[np.ndarray], list[str], list[str]]:
    """The entries whose derivatives count, with notes and with reasons for distrust.

    Where gaps depend on a column, the rows of any one pattern are a biased sample of it. Its
    derivatives are then left out, which makes the score one of the other columns given it.
    """
    counted = [(field.weights[..., None] > 0) & ~field.gaps for field in fields]
    notes, doubts = [], []
    for length in {len(field.values) for field in fields if field.missing is not None}:
        members = [i for i, field in enumerate(fields) if len(field.values) == length]
        values, gaps, known = (
            np.hstack([x.reshape(length, -1) for x in arrays])
            for arrays in zip(
                *((fields[i].values, fields[i].gaps, counted[i]) for i in members), strict=True
            )
        )
        owners = np.repeat(
            [fields[i].name for i in members], [fields[i].values[0].size for i in members]
        )
        is_partial = gaps.any(0)
        drives = _drives_gaps(values, gaps[:, is_partial], known)
        if drives[~is_partial].any():
            notes.append("scored given the columns that are always observed")
            for i in members:
                counted[i] = counted[i] & fields[i].gaps.any(0)
            drives = _drives_gaps(values, gaps[:, is_partial], known, values[:, ~is_partial])
        if drives[is_partial].any():
            doubts.append(
                f"The gaps depend on {quoted(owners[drives & is_partial].tolist())}, in a column "
                "that has gaps itself, and no valid FIC is known for that. The estimate holds."
            )
    return (
        [
            x[..., :1] if f.family not in ENTRYWISE else x
            for x, f in zip(counted, fields, strict=True)
        ],
        notes,
        doubts,
    )


def _drives_gaps(
    values: np.ndarray, gaps: np.ndarray, known: np.ndarray, given: Any = None
) -> np.ndarray:
    """For each column, whether its values clearly correlate with some gap, beyond ``given``."""
    threshold, found = 2.5 + math.sqrt(2 * math.log(gaps.shape[1] * values.shape[1] + 1)), []
    for column, rows in zip(values.T, known.T, strict=True):
        design = np.ones((rows.sum(), 1))
        if given is not None:
            white = (given[rows] - given[rows].mean(0)) / (given[rows].std(0) + 1e-300)
            design = np.hstack([design, white, np.tanh(white), np.abs(white)])
        both = np.column_stack([column[rows], gaps[rows]])
        rest = both - design @ np.linalg.lstsq(design, both, rcond=None)[0]
        products = (rest[:, :1] * rest[:, 1:])[:, gaps[rows].std(0) > 0]
        found.append((np.abs(products.sum(0)) > threshold * np.linalg.norm(products, axis=0)).any())
    return np.array(found)
