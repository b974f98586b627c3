"""Twenty posteriordb problems written as NumPyro models.

Sixteen have reference draws and four more, marked ``large``, are stress tests.
The reference draws were made in double precision, so enable x64 to compare.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.experimental.ode import odeint
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints

from .catalog import Data, Posterior, design, floats


def flat(support: constraints.Constraint, *event_shape: int) -> dist.Distribution:
    return dist.ImproperUniform(support, (), event_shape)


def half_student_t(df: float | Array, scale: float | Array) -> dist.Distribution:
    return dist.FoldedDistribution(dist.StudentT(df, 0.0, scale))


# Regressions


def flat_regression(x: Array, y: Array | None = None) -> None:
    """Linear regression with flat priors throughout."""
    beta = numpyro.sample("beta", flat(constraints.real_vector, x.shape[1]))
    sigma = numpyro.sample("sigma", flat(constraints.positive))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def cauchy_noise_regression(x: Array, y: Array | None = None) -> None:
    """Linear regression with flat coefficients and a half-Cauchy noise scale."""
    beta = numpyro.sample("beta", flat(constraints.real_vector, x.shape[1]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def diamonds(x: Array, y: Array | None = None) -> None:
    """Log price on 24 centred, strongly collinear predictors."""
    with numpyro.plate("predictors", x.shape[1]):
        b = numpyro.sample("b", dist.Normal())
    intercept = numpyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = numpyro.sample("sigma", half_student_t(3.0, 10.0))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(intercept + x @ b, sigma), obs=y)


def kilpisjarvi(x: Array, prior_loc: Array, prior_scale: Array, y: Array | None = None) -> None:
    """Temperature trend; x is far from zero, so intercept and slope lock together."""
    alpha = numpyro.sample("alpha", dist.Normal(prior_loc[0], prior_scale[0]))
    beta = numpyro.sample("beta", dist.Normal(prior_loc[1], prior_scale[1]))
    sigma = numpyro.sample("sigma", flat(constraints.positive))
    with numpyro.plate("years", len(x)):
        numpyro.sample("y", dist.Normal(alpha + beta * x, sigma), obs=y)


def sparse_logistic(
    x: Array,
    intercept_scale: float,
    global_df: float,
    global_scale: float,
    local_df: float,
    slab_df: float,
    slab_scale: float,
    y: Array | None = None,
) -> None:
    """Logistic regression under a non-centred regularised horseshoe prior."""
    beta0 = numpyro.sample("beta0", dist.Normal(0.0, intercept_scale))
    tau = numpyro.sample("tau", half_student_t(global_df, global_scale))
    caux = numpyro.sample("caux", dist.InverseGamma(slab_df / 2, slab_df / 2))
    with numpyro.plate("predictors", x.shape[1]):
        spike = tau * numpyro.sample("lambda", half_student_t(local_df, 1.0))
        scale = spike / jnp.sqrt(1 + (spike / slab_scale) ** 2 / caux)
        beta = numpyro.deterministic("beta", scale * numpyro.sample("z", dist.Normal()))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=beta0 + x @ beta), obs=y)


# Time series and dynamics


def autoregression(lags: Array, y: Array | None = None) -> None:
    """AR(K); column k of ``lags`` is the series k + 1 steps before ``y``."""
    alpha = numpyro.sample("alpha", dist.Normal(0.0, 10.0))
    with numpyro.plate("order", lags.shape[1]):
        beta = numpyro.sample("beta", dist.Normal(0.0, 10.0))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    with numpyro.plate("time", len(lags)):
        numpyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y)


def garch11(y: Array, sigma1: Array) -> None:
    """GARCH(1, 1), flat on the stationary region: beta1's support moves with alpha1."""
    mu = numpyro.sample("mu", flat(constraints.real))
    alpha0 = numpyro.sample("alpha0", flat(constraints.positive))
    alpha1 = numpyro.sample("alpha1", dist.Uniform())
    beta1 = numpyro.sample("beta1", flat(constraints.interval(0.0, 1 - alpha1)))

    def step(variance: Array, y_t: Array) -> tuple[Array, None]:
        y_t = numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=y_t)
        return alpha0 + alpha1 * (y_t - mu) ** 2 + beta1 * variance, None

    scan(step, jnp.square(sigma1), y)


def gaussian_hmm(y: Array) -> None:
    """Two hidden states with unit-variance emissions, the path summed out."""
    rows = [numpyro.sample(f"theta{k}", dist.Dirichlet(jnp.ones(2))) for k in (1, 2)]
    mu = numpyro.sample("mu", flat(constraints.positive_ordered_vector, 2))
    numpyro.factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0])).log_prob(mu).sum())
    log_moves = jnp.log(jnp.stack(rows))
    log_emissions = dist.Normal(mu).log_prob(y[:, None])

    def step(belief: Array, emission: Array) -> tuple[Array, None]:
        return jax.nn.logsumexp(belief[:, None] + log_moves, axis=0) + emission, None

    belief, _ = jax.lax.scan(step, log_emissions[0], log_emissions[1:])
    numpyro.factor("y", jax.nn.logsumexp(belief))


def lotka_volterra(times: Array, y: Array | None = None) -> None:
    """Hare and lynx counts. ``odeint`` allows reverse-mode derivatives only."""

    def velocity(log_z: Array, _: Array, theta: Array) -> Array:
        hare, lynx = jnp.exp(log_z)  # solving in logs keeps both populations positive
        return jnp.stack([theta[0] - theta[1] * lynx, theta[3] * hare - theta[2]])

    loc, scale = jnp.array([[1.0, 0.05, 1.0, 0.05], [0.5, 0.05, 0.5, 0.05]])
    theta = numpyro.sample("theta", dist.TruncatedNormal(loc, scale, low=0).to_event(1))
    with numpyro.plate("species", 2):
        z_init = numpyro.sample("z_init", dist.LogNormal(jnp.log(10.0), 1.0))
        sigma = numpyro.sample("sigma", dist.LogNormal(-1.0, 1.0))
        log_z = odeint(velocity, jnp.log(z_init), times, theta, rtol=1e-6, atol=1e-6, mxstep=1000)
        with numpyro.plate("years", len(times)):
            numpyro.sample("y", dist.LogNormal(log_z, sigma), obs=y)


# Hierarchical models, a Gaussian process and a mixture


def eight_schools_noncentered(sigma: Array, y: Array | None = None) -> None:
    """Partial pooling of eight effects through standardised offsets."""
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("schools", len(sigma)):
        offset = numpyro.sample("theta_trans", dist.Normal())
        theta = numpyro.deterministic("theta", mu + tau * offset)
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def eight_schools_centered(sigma: Array, y: Array | None = None) -> None:
    """The same posterior with the effects sampled directly: a funnel."""
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("schools", len(sigma)):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def radon(x: Array, county: Array, n_counties: int, y: Array | None = None) -> None:
    """Log radon with centred county intercepts and two shared slopes."""
    mu_alpha = numpyro.sample("mu_alpha", dist.Normal(0.0, 10.0))
    sigma_alpha = numpyro.sample("sigma_alpha", dist.HalfNormal())
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal())
    with numpyro.plate("predictors", x.shape[1]):
        beta = numpyro.sample("beta", dist.Normal(0.0, 10.0))
    with numpyro.plate("counties", n_counties):
        alpha = numpyro.sample("alpha", dist.Normal(mu_alpha, sigma_alpha))
    with numpyro.plate("homes", len(x)):
        numpyro.sample("y", dist.Normal(alpha[county] + x @ beta, sigma_y), obs=y)


def irt_2pl(y: Array) -> None:
    """Item response: a discrimination and a difficulty per item, an ability each."""
    sigma_theta = numpyro.sample("sigma_theta", dist.HalfCauchy(2.0))
    sigma_a = numpyro.sample("sigma_a", dist.HalfCauchy(2.0))
    sigma_b = numpyro.sample("sigma_b", dist.HalfCauchy(2.0))
    mu_b = numpyro.sample("mu_b", dist.Normal(0.0, 5.0))
    with numpyro.plate("items", y.shape[0]):
        a = numpyro.sample("a", dist.LogNormal(0.0, sigma_a))
        b = numpyro.sample("b", dist.Normal(mu_b, sigma_b))
    with numpyro.plate("people", y.shape[1]):
        theta = numpyro.sample("theta", dist.Normal(0.0, sigma_theta))
        answers = dist.Bernoulli(logits=a * (theta[:, None] - b)).to_event(1)
        numpyro.sample("y", answers, obs=y.T)


def poisson_gp(x: Array, k: Array | None = None) -> None:
    """Counts whose log rate is a whitened squared-exponential Gaussian process."""
    rho = numpyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2.0))
    kernel = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)
    root = jnp.linalg.cholesky(kernel + 1e-10 * jnp.eye(len(x)))
    with numpyro.plate("points", len(x)):
        f = numpyro.deterministic("f", root @ numpyro.sample("f_tilde", dist.Normal()))
        numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def gaussian_mixture(y: Array) -> None:
    """Two normal components, told apart by ordering their means."""
    mu = numpyro.sample("mu", flat(constraints.ordered_vector, 2))
    numpyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    with numpyro.plate("components", 2):
        sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    theta = numpyro.sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(jnp.stack([theta, 1 - theta]))
    mixture = dist.MixtureSameFamily(weights, dist.Normal(mu, sigma))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", mixture, obs=y)


# From posteriordb's data fields to model arguments


def _regression(y: np.ndarray, *columns: np.ndarray) -> Data:
    return {"x": design(*columns), "y": y.astype(float)}


def _logearn_interaction_z(d: Data) -> Data:
    height = (d["height"] - d["height"].mean()) / d["height"].std(ddof=1)
    return _regression(np.log(d["earn"]), height, d["male"], height * d["male"])


def _kidscore_interaction_c(d: Data) -> Data:
    school, iq = (d[k] - d[k].mean() for k in ("mom_hs", "mom_iq"))
    return _regression(d["kid_score"], school, iq, school * iq)


def _logmesquite(d: Data) -> Data:
    sizes = ("diam1", "diam2", "canopy_height", "total_height", "density")
    return _regression(np.log(d["weight"]), *(np.log(d[k]) for k in sizes), d["group"])


def _logmesquite_logvolume(d: Data) -> Data:
    volume = d["diam1"] * d["diam2"] * d["canopy_height"]
    return _regression(np.log(d["weight"]), np.log(volume))


def _nes(d: Data) -> Data:
    ages = [d["age_discrete"] == band for band in (2, 3, 4)]
    others = [d[k] for k in ("educ1", "gender", "income")]
    return _regression(d["partyid7"], d["real_ideo"], d["race_adj"], *ages, *others)


def _diamonds(d: Data) -> Data:
    x = d["X"][:, 1:]
    return {"x": x - x.mean(axis=0), "y": d["Y"]}


def _kilpisjarvi(d: Data) -> Data:
    return floats(d, "x", "y") | {
        "prior_loc": np.array([d["pmualpha"], d["pmubeta"]]),
        "prior_scale": np.array([d["psalpha"], d["psbeta"]]),
    }


def _lagged(d: Data) -> Data:
    order, y = d["K"], d["y"]
    lags = [y[order - k : -k] for k in range(1, order + 1)]
    return {"lags": np.column_stack(lags), "y": y[order:]}


def _pelts(d: Data) -> Data:
    return {"times": np.append(0.0, d["ts"]), "y": np.vstack([d["y_init"], d["y"]])}


def _radon(d: Data) -> Data:
    return {
        "x": np.column_stack([d["log_uppm"], d["floor_measure"]]),
        "county": d["county_idx"] - 1,
        "n_counties": d["J"],
        "y": d["log_radon"],
    }


def _ovarian(d: Data) -> Data:
    return {
        "x": d["x"],
        "y": d["y"],
        "intercept_scale": float(d["scale_icept"]),
        "global_df": float(d["nu_global"]),
        "global_scale": 2.0 * d["scale_global"],
        "local_df": float(d["nu_local"]),
        "slab_df": float(d["slab_df"]),
        "slab_scale": float(d["slab_scale"]),
    }


_ALL = (
    Posterior(
        "earn_height",
        flat_regression,
        lambda d: _regression(d["earn"], d["height"]),
        "earnings-earn_height",
    ),
    Posterior(
        "logearn_interaction_z",
        flat_regression,
        _logearn_interaction_z,
        "earnings-logearn_interaction_z",
    ),
    Posterior(
        "kidscore_momhsiq",
        cauchy_noise_regression,
        lambda d: _regression(d["kid_score"], d["mom_hs"], d["mom_iq"]),
        "kidiq-kidscore_momhsiq",
    ),
    Posterior(
        "kidscore_interaction_c",
        flat_regression,
        _kidscore_interaction_c,
        "kidiq_with_mom_work-kidscore_interaction_c",
    ),
    Posterior("logmesquite", flat_regression, _logmesquite, "mesquite-logmesquite"),
    Posterior(
        "logmesquite_logvolume",
        flat_regression,
        _logmesquite_logvolume,
        "mesquite-logmesquite_logvolume",
    ),
    Posterior("nes2000", flat_regression, _nes, "nes2000-nes"),
    Posterior("diamonds", diamonds, _diamonds, "diamonds-diamonds"),
    Posterior("kilpisjarvi", kilpisjarvi, _kilpisjarvi, "kilpisjarvi_mod-kilpisjarvi"),
    Posterior("arK", autoregression, _lagged, "arK-arK"),
    Posterior("garch11", garch11, lambda d: floats(d, "y", "sigma1"), "garch-garch11"),
    Posterior("hmm_example", gaussian_hmm, lambda d: floats(d, "y"), "hmm_example-hmm_example"),
    Posterior("lotka_volterra", lotka_volterra, _pelts, "hudson_lynx_hare-lotka_volterra"),
    Posterior(
        "eight_schools_noncentered",
        eight_schools_noncentered,
        lambda d: floats(d, "sigma", "y"),
        "eight_schools-eight_schools_noncentered",
    ),
    Posterior(
        "gp_pois_regr",
        poisson_gp,
        lambda d: floats(d, "x") | {"k": d["k"]},
        "gp_pois_regr-gp_pois_regr",
    ),
    Posterior(
        "low_dim_gauss_mix",
        gaussian_mixture,
        lambda d: floats(d, "y"),
        "low_dim_gauss_mix-low_dim_gauss_mix",
    ),
    Posterior(
        "eight_schools_centered",
        eight_schools_centered,
        lambda d: floats(d, "sigma", "y"),
        "eight_schools-eight_schools_noncentered",  # both forms share their draws
        large=True,
    ),
    Posterior(
        "radon_hierarchical_intercept_centered",
        radon,
        _radon,
        "radon_mn-radon_hierarchical_intercept_centered",
        large=True,
    ),
    Posterior("irt_2pl", irt_2pl, lambda d: {"y": d["y"]}, "irt_2pl-irt_2pl", large=True),
    Posterior(
        "ovarian_horseshoe",
        sparse_logistic,
        _ovarian,
        "ovarian-logistic_regression_rhs",
        large=True,
    ),
)

POSTERIORS: dict[str, Posterior] = {p.name: p for p in _ALL}
