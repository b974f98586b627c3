"""The paper's multivariate t, with gaps that depend on its first column."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_fisher as nf

SHAPE = np.array([[2.0, 0.5, 0.3], [0.5, 1.0, -0.2], [0.3, -0.2, 1.5]])


def model(x):
    mean = numpyro.param("mean", np.zeros(3))
    root = numpyro.param("root", np.eye(3), constraint=dist.constraints.lower_cholesky)
    numpyro.sample("x", dist.MultivariateStudentT(5.0, mean, root), obs=x)


rng = np.random.default_rng(0)
x = rng.multivariate_normal(np.zeros(3), SHAPE, 1000) / np.sqrt(rng.chisquare(5, (1000, 1)) / 5)
x[:, 1:][rng.logistic(size=(1000, 2)) < x[:, :1]] = np.nan

fit = nf.GradientEM(model).run(0, x)
complete = nf.ScoreMatching(model).run(0, x[~np.isnan(x).any(1)])
print(fit, fit.history, sep="\n\n")
print("\nThe true mean is 0. The complete rows alone give", complete.params["mean"].round(2))
print("Shape matrix:", (fit.params["root"] @ fit.params["root"].T).round(2), sep="\n")
