"""Reading and judging a run of NumPyro's own ``MCMC``."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from numpyro_fisher.approximation.fit import Approximation, approximate, first_starts
from numpyro_fisher.approximation.modes import missed_mass_reasons, mode_reasons
from numpyro_fisher.core.compilation import float64, in_float64
from numpyro_fisher.core.errors import ModelError, quoted
from numpyro_fisher.core.threads import one_blas_thread
from numpyro_fisher.model import sites
from numpyro_fisher.model.arguments import BoundModel, first_that_works
from numpyro_fisher.model.density import Model, read_model
from numpyro_fisher.model.replay import UNOBSERVED
from numpyro_fisher.model.target import Target
from numpyro_fisher.model.validation import validate_data
from numpyro_fisher.results.sources import ModelSource
from numpyro_fisher.results.summary import scalar_labels
from numpyro_fisher.results.verdict import Verdict, judge_chains
from numpyro_fisher.sampling.convergence import LEAST_DRAWS, mixing

_NEEDED_ESS = 400
STATISTICS = {  # NumPyro's names, and ArviZ's
    "diverging": "diverging",
    "energy": "energy",
    "num_steps": "n_steps",
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
    "potential_energy": "lp",
}


def sample_stats(mcmc: Any) -> dict[str, np.ndarray]:
    fields = mcmc.get_extra_fields()
    stats = {new: np.array(fields[old]) for old, new in STATISTICS.items() if old in fields}
    return {name: -values if name == "lp" else values for name, values in stats.items()}


def judge_run(
    draws: np.ndarray, owners: np.ndarray, num_chains: int, stats: Mapping[str, np.ndarray]
) -> Verdict:
    """The usual standards for a NUTS run, on draws shaped (draws, columns)."""
    if len(draws) < LEAST_DRAWS * num_chains:
        return Verdict("mcmc", ("The chains are too short to check. Raise num_samples.",))
    if (draws == draws[0]).all():
        return Verdict("mcmc", (f"The chains never moved in {quoted(owners.tolist())}.",))
    return judge_chains(
        mixing(draws.reshape(num_chains, -1, len(owners))),
        owners,
        needed_ess=_NEEDED_ESS,
        divergent_share=float(np.mean(stats.get("diverging", 0.0))),
        remedy="Raise num_warmup and num_samples. If that fails, reparameterise, and check that "
        "the density can be normalised.",
    )


def with_modes(
    verdict: Verdict, fitted: Target, found: Approximation, positions: np.ndarray
) -> Verdict:
    """Separate modes explain a run that fails its checks, and may undo one that passes."""
    verdict = verdict.with_callback_failures(fitted.program.callback_failures)
    if verdict.trusted:
        ess = verdict.checks.get("ess_tail", _NEEDED_ESS)
        return verdict.with_reasons(missed_mass_reasons(fitted, found, positions, ess))
    return verdict.with_reasons(mode_reasons(fitted, found.modes))


def read_run(mcmc: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The fields of a ``Posterior`` for a user's finished run."""
    model = getattr(mcmc.sampler, "model", None)
    if model is None:
        raise ModelError("This MCMC has no model. Build its kernel from one, not a potential_fn.")
    if mcmc.last_state is None or mcmc.get_samples() is None:
        raise ModelError("This MCMC has no draws. Call its run method first.")
    with float64(), np.errstate(all="ignore"):
        drawn = mcmc.get_samples()
        surveyed, target = _read(model, args, kwargs, drawn)
        survey = surveyed.survey
        for name, site in survey.latent.items():
            if name not in drawn or drawn[name].shape[1:] != site.shape:
                raise ModelError(
                    f"With these arguments, latent site {name!r} has shape {site.shape}, but the "
                    "run has no such draws. Pass the same arguments as to mcmc.run."
                )
        samples = {n: np.array(drawn[n], s.dtype) for n, s in survey.returned.items() if n in drawn}
        mismatches = _mismatches(target, mcmc, samples) if target else []

    stats = sample_stats(mcmc)
    # Entries that a mask leaves without any density wander, and nothing reads them.
    judged = [name for name in survey.latent if not name.endswith(UNOBSERVED)]
    judged += [name for name in samples if name + UNOBSERVED in survey.latent]
    columns = [_columns(drawn[name], survey.blocks.get(name)) for name in judged]
    owners = np.repeat(judged, [column.shape[1] for column in columns])
    doubts = mcmc.sampler.doubts(stats) if hasattr(mcmc.sampler, "doubts") else []
    verdict = judge_run(np.hstack(columns), owners, mcmc.num_chains, stats)
    if verdict.trusted and (stuck := _never_moved(surveyed, samples)):
        doubts.append(f"The chains never moved in {quoted(stuck)}.")
    if constant := _list_constant_entries(surveyed, samples):
        doubts.append(
            f"The discrete draws of {quoted(constant)} never change, so the chains cannot show "
            "whether that value is certain or they are stuck. Sum the site out, as FisherVI does, "
            "or run longer chains."
        )
    target = target or _build_marginal_target(surveyed, args, kwargs)
    if target and not mismatches:
        verdict = check_missed_modes(verdict, target, samples)
    elif not target:
        note = "The discrete sites cannot be summed out, so no other modes are looked for."
        verdict = replace(verdict, notes=(note,))
    return {
        "method": type(mcmc.sampler).__name__,
        "verdict": verdict.with_reasons(mismatches + doubts),
        "num_gradients": int(np.sum(stats.get("n_steps", 0))),
        "num_chains": mcmc.num_chains,
        "samples": samples,
        "statistics": stats,
        "source": ModelSource(surveyed),
    }


def _read(model: Any, args: Any, kwargs: Any, drawn: Any) -> tuple[Model, Target | None]:
    """The model, with its target unless the run drew discrete latents."""

    def surveyed(bound: BoundModel) -> Model:
        return Model(bound, sites.survey(bound, is_drawn=lambda site: site["name"] in drawn))

    if any(x.dtype.kind != "f" for x in drawn.values()):
        found = first_that_works(surveyed, model, args, kwargs)
        if found.survey.drawn:
            validate_data(found.bound)
            return found, None
    target = Target(*read_model(model, args, kwargs, recentres=True))
    return target.model, target


@in_float64
def _build_marginal_target(model: Model, args: Any, kwargs: Any) -> Target | None:
    """The posterior of the continuous latents, if the discrete ones can be summed out."""
    if not model.survey.blocks:
        return None
    try:
        return Target(*read_model(model.bound.model, args, kwargs, recentres=True))
    except ModelError:
        return None


def _list_constant_entries(model: Model, samples: dict[str, np.ndarray]) -> list[str]:
    """Entries of discrete latents that have several possible values and were drawn at one."""
    labels: list[str] = []
    for name, support in model.survey.drawn.items():
        if len(support) != 1 and not name.endswith(UNOBSERVED):
            is_constant = (samples[name] == samples[name][0]).all(0)
            labels += compress(scalar_labels({name: samples[name]}), is_constant.ravel())
    return labels


def _columns(draws: Any, block: sites.Block | None) -> np.ndarray:
    """A correlation matrix's diagonal, say, moves by rounding alone, and is made constant."""
    columns = np.asarray(draws).reshape(len(draws), -1)
    if block is None or block.is_entrywise:
        return columns.astype(float)
    is_fixed = np.ptp(columns, axis=0) <= 16 * np.finfo(columns.dtype).eps * np.abs(columns[0])
    return np.where(is_fixed, columns[0], columns).astype(float)


def _never_moved(model: Model, samples: dict[str, np.ndarray]) -> list[str]:
    names = []
    for name, block in model.survey.blocks.items():
        is_constant = (samples[name] == samples[name][0]).all(0)
        is_stuck = is_constant.any() if block.is_entrywise else is_constant.all()
        if is_stuck and np.prod(block.shape) and not block.is_masked:
            names.append(name)
    return names


def check_missed_modes(verdict: Verdict, target: Target, samples: dict[str, np.ndarray]) -> Verdict:
    """With what a fit from scattered starts shows, and no run of chains can."""
    rng = np.random.default_rng(0)
    try:
        with float64(), np.errstate(all="ignore"), one_blas_thread():
            found = approximate(target, first_starts(target, rng), rng)
    except ModelError as refusal:
        return verdict.with_reasons([str(refusal)])
    with float64(), np.errstate(all="ignore"):
        return with_modes(verdict, target, found, target.as_written().positions_of(samples))


def _mismatches(target: Target, mcmc: Any, samples: dict[str, np.ndarray]) -> list[str]:
    """Check the run's last state against the model: NumPyro can differ from it in silence."""
    survey, state = target.model.survey, mcmc.last_state
    energy = getattr(state, "potential_energy", None)
    if energy is None or set(state.z) != set(survey.latent):
        return []
    free = [np.reshape(state.z[name], (mcmc.num_chains, -1)) for name in survey.latent]
    target.configure(target.chart._replace(in_use=~target.model.survey.per_coordinate("is_masked")))
    last = target.evaluate(np.hstack(free, dtype=float))
    has_chain = any(site.in_scan for site in survey.discrete.values())
    if not np.allclose(last.log_density, -np.ravel(energy), rtol=1e-3, atol=0.05):
        return [
            f"The run sampled {quoted(survey.latent)} from another density than this model has on "
            "these arguments. Pass the same arguments as to mcmc.run."
            + " NumPyro can also sum a scan wrongly, which NUTSBaseline does not."
            * has_chain
        ]
    values = target.values(last.position, last.watched)
    wrong = [
        name
        for name, site in survey.latent.items()
        if not np.allclose(
            samples[name].reshape(mcmc.num_chains, -1, *site.shape)[:, -1],
            values[name],
            rtol=1e-4,
            atol=1e-3 * samples[name].std(),
        )
    ]
    if not wrong:
        return []
    return [
        f"NumPyro returned the draws of {quoted(wrong)} on the wrong scale, as it does when only "
        "an upper bound depends on another latent. Use NUTSBaseline, which maps them correctly."
    ]
