"""Every public call, and what a user would do without this library.

Each function takes a ``Study`` and returns the two ways as functions of nothing. Whatever it reads
from the study is made before the clock starts.
"""

import tempfile
from functools import cached_property, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, log_likelihood
from numpyro.infer.autoguide import AutoDelta, AutoMultivariateNormal
from numpyro.infer.util import log_density

import numpyro_fisher as nf

KEY, CALLS = partial(jax.random.key, 0), {}


def claims(x, y, shape=None):
    """Sizes of insurance claims: a Gamma regression, on predictors in raw units."""
    level = numpyro.sample("level", dist.Normal(0.0, 10.0))
    effect = numpyro.sample("effect", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    shape = shape or numpyro.sample("shape", dist.HalfNormal(10.0))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Gamma(shape, shape / jnp.exp(level + x @ effect)), obs=y)


def with_gaps(x, y):
    """NUTS gets a latent for each gap in the predictor, and GradientEM gets NaN."""
    centre, slope = (numpyro.sample(name, dist.Normal(0.0, 10.0)) for name in ("centre", "slope"))
    spread, noise = (numpyro.sample(name, dist.HalfNormal(10.0)) for name in ("spread", "noise"))
    if isinstance(x, tuple):
        seen = numpyro.sample("x", dist.Normal(centre, spread), obs=x[0])
        x = jnp.append(seen, numpyro.sample("gaps", dist.Normal(centre, spread).expand([x[1]])))
    else:
        x = numpyro.sample("x", dist.Normal(centre, spread), obs=x)
    numpyro.sample("y", dist.Normal(slope * x, noise), obs=y)


def waits(y):
    scale = numpyro.sample("scale", dist.LogNormal())
    shape = numpyro.sample("shape", dist.LogNormal(0.5, 0.3))
    numpyro.sample("y", dist.Weibull(scale, shape), obs=y)


def switches(y):
    on = numpyro.sample("on", dist.Bernoulli(0.3).expand([len(y)]))
    numpyro.sample("y", dist.Normal(on + 0.5 * jnp.roll(on, 1)), obs=y)


def chains(kernel, *args, count=4, draws=1000):
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=draws, num_chains=count, progress_bar=False)
    mcmc.run(KEY(), *args)
    jax.block_until_ready(mcmc.get_samples())
    return mcmc


class Study:
    def __init__(self, rows):
        rng, self.rows, self.folder = np.random.default_rng(rows), rows, Path(tempfile.mkdtemp())
        self.x = rng.normal(0, 1, (rows, 8)) * np.geomspace(0.3, 10, 8)
        self.y = rng.gamma(4, np.exp(5 + self.x @ (0.2 / self.x.std(0))) / 4)
        self.waits = rng.weibull(1.5, rows)

    @cached_property
    def fit(self):
        return nf.FisherVI(claims).run(0, self.x, self.y)

    @cached_property
    def fits(self):
        return {"free": self.fit, "fixed": nf.FisherVI(claims).run(1, self.x, self.y, 3.0)}

    @cached_property
    def statistic(self):
        return nf.InformativeStatistic(waits, "shape").run(0, self.waits)

    def idata(self, fit):
        """By NumPyro and ArviZ alone."""
        import arviz as az

        draws = fit.get_samples()
        terms = log_likelihood(claims, draws, self.x, self.y, None if "shape" in draws else 3.0)
        groups = {"posterior": draws, "log_likelihood": terms}
        groups = {n: jax.tree.map(lambda x: np.asarray(x)[None], g) for n, g in groups.items()}
        return az.from_dict(groups)


def call(name, alternative=""):
    return lambda function: CALLS.setdefault(name, (function, alternative))


@call("FisherVI", "NUTS")
def _(s):
    return lambda: nf.FisherVI(claims).run(0, s.x, s.y), lambda: chains(NUTS(claims), s.x, s.y)


@call("NUTSBaseline", "NUTS")
def _(s):
    return lambda: nf.NUTSBaseline(claims).run(0, s.x, s.y), lambda: chains(NUTS(claims), s.x, s.y)


@call("Posterior.from_mcmc", "az.from_numpyro, az.summary")
def _(s):
    import arviz as az

    mcmc = chains(NUTS(claims), s.x, s.y)
    ours = partial(nf.Posterior.from_mcmc, mcmc, s.x, s.y)
    return ours, lambda: az.summary(az.from_numpyro(mcmc, log_likelihood=False))


@call("summary", "numpyro.diagnostics.summary")
def _(s):
    return s.fit.summary, partial(numpyro.diagnostics.summary, s.fit.get_samples(True))


@call("predict", "Predictive")
def _(s):
    predictive = Predictive(claims, s.fit.get_samples())
    return partial(s.fit.predict, 0, s.x, None), lambda: predictive(KEY(), s.x, None)


@call("to_inference_data", "log_likelihood, az.from_dict")
def _(s):
    return s.fit.to_inference_data, partial(s.idata, s.fit)


@call("save", "log_likelihood, to_netcdf")
def _(s):
    fit, path = s.fit, s.folder / "fit.nc"
    return lambda: fit.save(path), lambda: s.idata(fit).to_netcdf(path)


@call("load", "az.from_netcdf")
def _(s):
    import arviz as az

    s.fit.save(path := s.folder / "fit.nc")
    return lambda: nf.load(path), lambda: az.from_netcdf(path).log_likelihood["y"].values


@call("fic", "log_likelihood, az.loo")
def _(s):
    import arviz as az

    return partial(nf.fic, fit := s.fit), lambda: az.loo(s.idata(fit))


@call("compare", "log_likelihood, az.compare")
def _(s):
    import arviz as az

    ours = partial(nf.compare, fits := s.fits)
    return ours, lambda: az.compare({name: s.idata(fit) for name, fit in fits.items()})


@call("diagnose", "az.summary twice, SciPy's distances")
def _(s):
    import arviz as az
    from scipy import stats

    fit, other = s.fit, nf.FisherVI(claims).run(1, s.x, s.y)

    def by_hand():
        tables = [az.summary(x.to_inference_data(log_likelihood=False)) for x in (fit, other)]
        columns = (np.column_stack([*x.get_samples().values()]).T for x in (fit, other))
        return tables, list(map(stats.wasserstein_distance, *columns, strict=False))

    return partial(nf.diagnose, fit, other), by_hand


@call("report", "az.compare, az.summary, az.plot_trace")
def _(s):
    import arviz as az
    import matplotlib.pyplot as plt

    fits = s.fits

    def by_hand():
        data = {name: s.idata(fit) for name, fit in fits.items()}
        tables = [az.compare(data), *map(az.summary, data.values())]
        (s.folder / "tables.html").write_text("".join(table.to_html() for table in tables))
        for name, idata in data.items():
            az.plot_trace(idata)
            plt.savefig(s.folder / f"{name}.png")

    return partial(nf.report, s.folder / "report.html", fits), by_hand


@call("plots.marginals", "az.plot_trace")
def _(s):
    import arviz as az
    import matplotlib.pyplot as plt

    fit, idata, path = s.fit, s.fit.to_inference_data(log_likelihood=False), s.folder / "plot.png"
    return lambda: nf.plots.marginals(fit).savefig(path), lambda: (
        az.plot_trace(idata),
        plt.savefig(path),
    )


@call("ScoreMatching", "SVI to the mode, jax.hessian")
def _(s):
    def by_hand():
        guide = AutoDelta(claims)
        svi = SVI(claims, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
        mode = guide.median(svi.run(KEY(), 3000, s.x, s.y, progress_bar=False).params)
        return jax.jit(jax.hessian(lambda x: log_density(claims, (s.x, s.y), {}, x)[0]))(mode)

    return lambda: nf.ScoreMatching(claims).run(0, s.x, s.y).standard_errors, by_hand


@call("GradientEM", "NUTS with a latent for each gap")
def _(s):
    x, y, seen = s.x[:, 3].copy(), s.x[:, 3] + s.x[:, 2], s.rows * 7 // 10
    x[seen:] = np.nan
    theirs = partial(chains, NUTS(with_gaps), (x[:seen], s.rows - seen), y)
    return lambda: nf.GradientEM(with_gaps).run(0, x, y).get_samples(), theirs


@call("FisherDivergence", "Trace_ELBO with as many particles")
def _(s):
    def fit(loss):
        svi = SVI(claims, AutoMultivariateNormal(claims), numpyro.optim.Adam(0.01), loss)
        return svi.run(KEY(), 2000, s.x, s.y, progress_bar=False).params

    return partial(fit, nf.FisherDivergence()), partial(fit, Trace_ELBO(8))


@call("Langevin", "NUTS, for a fifth of the draws")
def _(s):
    ours = partial(chains, nf.Langevin(claims), s.x, s.y, count=1, draws=5000)
    return ours, partial(chains, NUTS(claims), s.x, s.y, count=1)


@call("GibbsWithGradients", "DiscreteGibbs")
def _(s):
    run = lambda kernel: chains(kernel(switches), s.x[:, 3], count=1)  # noqa: E731
    return partial(run, nf.GibbsWithGradients), partial(run, numpyro.infer.DiscreteGibbs)


@call("ScoreModel")
def _(s):
    return lambda: nf.ScoreModel().run(0, np.c_[s.x[:, :3], np.log(s.y)]).sample(0, s.rows), None


@call("InformativeStatistic")
def _(s):
    return lambda: nf.InformativeStatistic(waits, "shape").run(0, s.waits), None


@call("Statistic.posterior", "NUTS")
def _(s):
    return partial(s.statistic.posterior, 0, s.waits), lambda: chains(NUTS(waits), s.waits)


@call("Statistic.compare")
def _(s):
    return partial(s.statistic.compare, {"sd": lambda y: np.log(y).std()}), None


@call("information.f_entropy", "vmap of jax.grad")
def _(s):
    fit, measures = s.fit, nf.information

    def by_hand():
        score = jax.grad(lambda x: log_density(claims, (s.x, s.y), {}, x)[0])
        scores = jax.jit(jax.vmap(score))(fit.get_samples())
        return sum((np.asarray(x) ** 2).sum() for x in scores.values()) / fit.num_samples

    return partial(measures.f_entropy, fit), by_hand


@call("information.f_mutual_information")
def _(s):
    return partial(nf.information.f_mutual_information, s.fit, "level", "shape"), None


@call("information.best_summary")
def _(s):
    return partial(nf.information.best_summary, s.fit), None


@call("information.cauchy_location", "SciPy's quad and minimize_scalar")
def _(s):
    from scipy import integrate, optimize

    x = s.x[:, 3] / s.x[:, 4]

    def by_hand():
        centre = np.median(x)
        peak = np.log1p((x - centre) ** 2).sum()

        def term(q, r):
            return np.log1p((r - q) ** 2) * np.exp(peak - np.log1p((x - q) ** 2).sum())

        loss = lambda r: integrate.quad(term, centre - 1, centre + 1, (r,))[0]  # noqa: E731
        return optimize.minimize_scalar(loss).x

    return partial(nf.information.cauchy_location, x), by_hand
