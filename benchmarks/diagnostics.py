"""The diagnostics: coverage of the bound, level and power of the Stein test, and speed."""

import time
from dataclasses import replace

import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_fisher as nf
from benchmarks.harness import fresh, main, median_of_three, peak_gb, show
from benchmarks.posteriors.models import POSTERIORS
from numpyro_fisher.core.compilation import float64
from numpyro_fisher.diagnostics.bounds import bound
from numpyro_fisher.results.draws import read_sample

SAMPLES = 400
FAULTS = {"as fitted": (0.0, 1.0), "shifted by 0.5 sd": (0.5, 1.0), "narrowed to 0.7": (0.0, 0.7)}


def coverage():
    """Of every unconstrained coordinate. Where posteriordb lacks a latent, NUTS gives the truth."""
    rng, found = np.random.default_rng(0), {name: [] for name in FAULTS}
    for posterior in (x for x in POSTERIORS.values() if not x.large):
        kwargs = posterior.kwargs()
        source = nf.FisherVI(posterior.model, refine=False).run(0, **kwargs).source
        reference = replace(read_sample(posterior.reference_draws(), "reference"), num_chains=10)
        if not set(source.latent_names) <= reference.values.keys():
            nuts = nf.NUTSBaseline(posterior.model, num_samples=2500, target_accept_prob=0.95)
            reference = read_sample(nuts.run(0, **kwargs), "reference")
        with float64(), np.errstate(all="ignore"):
            target, fitted = source.target, source.gaussian
            truth = target.locate(reference.values).position
            error = truth.std(0) / np.sqrt(reference.ess(truth)[0])
            for name, (shift, width) in FAULTS.items():
                move = shift * fitted.sd * (np.arange(target.dim) == rng.integers(target.dim))
                move = fitted.stretch(fitted.whiten_scores(move / fitted.sd**2))
                gaussian = fitted._replace(mean=fitted.mean + move, factor=width * fitted.factor)
                bounds, gap = bound(target, gaussian, rng), np.abs(truth.mean(0) - gaussian.mean)
                reach = bounds.each * gaussian.sd
                found[name] += zip(
                    gap <= reach + 3 * error,
                    reach / gap,
                    bounds.each,
                    [bounds.kind] * target.dim,
                    strict=True,
                )
    rows = []
    for name, records in found.items():
        covered, looseness, sizes, kinds = map(np.array, zip(*records, strict=True))
        rows.append(
            {
                "Fit": name,
                "Covered": f"{covered.sum()} of {len(covered)}",
                "Median bound": f"{np.median(sizes):.2f} sd",
                "Median looseness": f"{np.median(looseness):.1f}",
                "Marked unreliable": (kinds == "unreliable").sum(),
            }
        )
    show(rows)


def banana():
    numpyro.sample("y", dist.Normal(0.5 * numpyro.sample("x", dist.Normal()) ** 2))


def skewed():
    numpyro.sample("x", dist.Gamma(np.full(5, 3.0)))


def heavy():
    numpyro.sample("x", dist.StudentT(np.full(5, 4.0)))


def wide():
    numpyro.sample("x", dist.Normal(np.zeros(25)))


def bent(rng):
    x = rng.normal(size=1000)
    return {"x": x, "y": 0.5 * x**2 + rng.normal(size=1000)}


def stein():
    """One coordinate is shifted: the Gamma's on the log scale, to stay in its support."""
    first, rng, rows = np.eye(25)[0], np.random.default_rng(0), []
    cases = {
        banana: (bent, lambda x: x + 0.3),
        skewed: (
            lambda rng: {"x": rng.gamma(3, size=(1000, 5))},
            lambda x: x * np.exp(0.3 * np.log(x).std() * first[:5]),
        ),
        heavy: (
            lambda rng: {"x": rng.standard_t(4, (1000, 5))},
            lambda x: x + 0.3 * 2**0.5 * first[:5],
        ),
        wide: (lambda rng: {"x": rng.normal(size=(1000, 25))}, lambda x: x + 0.3 * first),
    }
    for model, (draw, shift) in cases.items():
        samples = [draw(rng) for _ in range(SAMPLES)]
        shifted = [x | {"x": shift(x["x"])} for x in samples[:100]]
        rates = [
            np.mean(
                [nf.diagnose(x, model=model, rng_key=i).stein.rejects for i, x in enumerate(group)]
            )
            for group in (samples, shifted)
        ]
        rows.append(
            {
                "Density": model.__name__,
                "Rejects exact": f"{rates[0]:.1%}",
                "Rejects shifted": f"{rates[1]:.0%}",
            }
        )
    show(rows)


def time_diagnose(width):
    def model():
        numpyro.sample("x", dist.Normal(np.zeros(width)))

    rng = np.random.default_rng(0)
    reference = {"x": rng.standard_normal((4000, width))}
    fit = nf.FisherVI(model).run(0) if width <= 100 else {"x": rng.standard_normal((4000, width))}
    start = time.perf_counter()
    nf.diagnose(fit, reference)
    found = {"diagnose": time.perf_counter() - start, "GB": peak_gb()}
    if width <= 100:
        import arviz

        data = arviz.convert_to_dataset({"x": reference["x"].reshape(4, 1000, width)})
        start = time.perf_counter()
        arviz.summary(data)
        found["az.summary"] = time.perf_counter() - start
    return found


def speed():
    small, large = median_of_three(time_diagnose, 100), fresh(time_diagnose, 10_000)
    show(
        [
            {"Parameters": 100, **small.round(2)},
            {"Parameters": 10_000} | {k: round(v, 2) for k, v in large.items()},
        ]
    )


if __name__ == "__main__":
    main(coverage, stein, speed)
