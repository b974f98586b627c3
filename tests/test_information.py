"""The paper's identities for F-entropy, and closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from support import prior_only

import numpyro_fisher as nf
from numpyro_fisher import information as info

quick = settings(max_examples=5, deadline=None, derandomize=True)
SHAPE = np.array([[2, 0.5, 0.3], [0.5, 1, -0.2], [0.3, -0.2, 1.5]])
STUDENT = dist.MultivariateStudentT(5.0, np.zeros(3), np.linalg.cholesky(SHAPE))


def assert_near(found, expected, slack=1e-5):
    assert (
        np.abs(found.value - expected) <= 4 * found.se + slack * (1 + np.abs(expected))
    ).all(), found


def student_entropy(kept):
    size = len(kept)
    return (5 + size) / (7 + size) * np.trace(np.linalg.inv(SHAPE[np.ix_(kept, kept)]))


@quick
@given(st.floats(-0.9, 0.9), st.floats(0.2, 5), st.floats(0.2, 5), st.floats(-3, 3))
def test_the_papers_gaussian_example(rho, sx, sy, shift):
    cov = np.array([[sx**2, rho * sx * sy], [rho * sx * sy, sy**2]])
    p, both = dist.MultivariateNormal(np.zeros(2), cov), 1 / sx**2 + 1 / sy**2
    assert_near(info.f_entropy(p), both / (1 - rho**2))
    assert_near(info.f_information_matrix(p), np.linalg.inv(cov))
    assert_near(info.f_mutual_information(p, [0], [1]), rho**2 / (1 - rho**2) * both)
    assert_near(info.f_conditional_entropy(p, [1], [0]), both / (1 - rho**2) - 1 / sx**2)
    assert_near(
        info.f_cross_entropy(dist.Normal(0.0, sx), dist.Normal(shift, sy)),
        (2 - (sx**2 + shift**2) / sy**2) / sy**2,
    )
    assert info.f_mutual_information_matrix(p).value[0][1] == pytest.approx(
        2 * rho**2 / (1 - rho**2), 1e-4, 1e-5
    )
    assert_near(
        info.fisher_divergence(p, dist.Normal(0.0, np.array([sx, sy]))),
        rho**2 / (1 - rho**2) * both / 2,
    )


@quick
@given(st.floats(3, 30), st.floats(0.3, 3), st.floats(-2, 2), st.floats(0.5, 3))
def test_theorem_1_and_propositions_1_to_3(df, scale, mean, sd):
    """The mean of W is taken by quadrature, with the Laplacian itself."""
    p, q = dist.StudentT(df, 0.0, scale), dist.Logistic(mean, sd)
    entropy, cross = info.f_entropy(p), info.f_cross_entropy(p, q)

    def w(x):
        slope = np.tanh((x - mean) / (2 * sd))
        return (1 - 2 * slope**2) / sd**2

    assert_near(entropy, (df + 1) / (df + 3) / scale**2)
    assert_near(cross, stats.t(df, 0, scale).expect(w))
    assert info.fisher_divergence(p, q).value == pytest.approx((entropy.value - cross.value) / 2)
    assert info.f_cross_entropy(p, p).value == pytest.approx(entropy.value)
    assert cross.value < entropy.value


def test_a_t_has_its_own_marginals():
    matrix, partial = info.f_information_matrix(STUDENT), info.f_partial_information(STUDENT)
    assert_near(matrix, 0.8 * np.linalg.inv(SHAPE))
    np.testing.assert_allclose(partial.value, np.diag(matrix.value))
    assert_near(info.f_entropy(STUDENT, [0]), student_entropy([0]))
    assert_near(info.f_joint_entropy(STUDENT, 0, 2), student_entropy([0, 2]))
    assert_near(
        info.f_conditional_entropy(STUDENT, [0, 1], 2),
        student_entropy([0, 1, 2]) - student_entropy([2]),
    )


def test_theorem_2_holds_with_estimated_marginals():
    hidden = dist.TransformedDistribution(STUDENT, dist.transforms.AffineTransform(0.0, 1.0))
    found = info.f_mutual_information(hidden, [0], [1])
    assert found.method == "estimated"
    assert_near(found, student_entropy([0, 1]) - student_entropy([0]) - student_entropy([1]), 0.005)
    pair = dist.MultivariateStudentT(5.0, np.zeros(2), np.linalg.cholesky(SHAPE[:2, :2]))
    assert_near(
        info.fisher_divergence(pair, dist.StudentT(5.0, 0.0, np.diag(SHAPE)[:2] ** 0.5)),
        found.value / 2,
        0.005,
    )


def test_a_mixture_is_not_taken_for_a_gaussian():
    parts = dist.Normal(np.array([[-5.0, 0], [5, 0]])).to_event(1)
    p = dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), parts)
    assert_near(info.f_entropy(p, 0), 1.0)
    assert_near(info.f_mutual_information(p, 0, 1), 0.0)


@pytest.mark.parametrize(
    ("p", "expected"),
    [
        (dist.Gamma(3.0, 2.0), 4.0),
        (dist.Beta(3.0, 3.0), 40.0),
        (dist.Laplace(0.0, 0.5), 4.0),
        (dist.VonMises(0.0, 2.0), 2 * special.i1(2) / special.i0(2)),
        (dist.Bernoulli(logits=np.array([2.0, -1.0])), 5.0),
        (dist.Geometric(0.3), np.log(0.7) ** 2),
    ],
    ids=lambda x: type(x).__name__,
)
def test_closed_forms(p, expected):
    assert_near(info.f_entropy(p), expected)


def test_the_discrete_entropy_ignores_how_the_mass_is_written():
    def ising(power):
        return nf.Unnormalized(
            lambda x: 0.7 * (x[0] * x[1]) ** power, event_shape=2, support=dist.constraints.boolean
        )

    total, marginal = 3 + np.exp(0.7), np.log((1 + np.exp(0.7)) / 2) ** 2
    joint = 2 * 0.49 * (1 + np.exp(0.7)) / total
    for power in (1, 2):
        assert_near(info.f_entropy(ising(power)), joint)
        assert_near(info.f_mutual_information(ising(power), 0, 1), joint - 2 * marginal)


def test_a_kink_in_q_counts():
    assert_near(info.f_cross_entropy(dist.Normal(), dist.Laplace()), 4 * stats.norm.pdf(0) - 1)


def test_the_cross_term_of_equation_4_13():
    cov = np.array([[2, 0.5], [0.5, 1]])
    whole = (
        2
        * info.fisher_divergence(
            dist.Normal(np.zeros(2)), dist.MultivariateNormal(np.zeros(2), cov)
        ).value
    )
    assert whole / 2 == pytest.approx(0.1836734694, 1e-5)
    first = info.fisher_divergence(dist.Normal(), dist.Normal(0.0, 2**0.5)).value
    assert first + 0.0433673469 + 0.0510204082 - 0.0357142857 == pytest.approx(whole / 2, 1e-5)


def test_noise_shrinks_the_kl_divergence_at_the_rate_of_the_fisher_divergence():
    def kl(t):
        return ((2 + t) / (4 + t) - 1 - np.log((1 + t) / (4 + t))) / 2

    assert_near(
        info.fisher_divergence(dist.Normal(), dist.Normal(1.0, 2.0)), (kl(-1e-5) - kl(1e-5)) / 2e-5
    )


def test_a_posterior_shows_a_tie_that_correlation_misses():
    def model():
        a = numpyro.sample("a", dist.Normal())
        numpyro.sample("b", dist.Normal(0.5 * a**2))
        numpyro.sample("c", dist.Gamma(4.0))

    fit = nf.FisherVI(model).run(0)
    assert_near(info.f_joint_entropy(fit, "a", "b"), 3.0, 0.01)
    assert_near(info.f_entropy(fit, "c"), 4.0, 0.01)
    matrix = info.f_mutual_information_matrix(fit).value
    assert matrix.a.b > 1 > 0.05 > matrix.c.abs().max()
    gaussian = nf.FisherVI(prior_only(dist.Normal(3.0, 2.0))).run(0)
    assert_near(info.fisher_divergence(gaussian, dist.Normal(4.0, 2.0)), 1 / 32)
    assert_near(info.fisher_divergence(dist.Normal(4.0, 2.0), gaussian), 1 / 32, 1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: info.f_entropy(dist.Uniform()), "Uniform has no F-entropy.*edge 0"),
        (lambda: info.f_entropy(dist.Exponential()), "no F-entropy"),
        (lambda: info.f_entropy(dist.Gamma(2.0)), "no F-entropy"),
        (lambda: info.f_entropy(dist.Dirichlet(jnp.full(3, 9.0))), "no density on an open set"),
        (lambda: info.f_entropy(nf.Unnormalized(lambda x: -(x**4))), "cannot be sampled"),
        (lambda: info.fisher_divergence(dist.Normal(), dist.LogNormal()), "support that covers"),
        (lambda: info.fisher_divergence(dist.Normal(), STUDENT), "1 coordinates and q has 3"),
        (lambda: info.f_mutual_information(STUDENT, [0, 1], [1]), "overlap"),
        (lambda: info.f_entropy(STUDENT, [3]), "coordinates 0 to 2"),
    ],
)
def test_refused(call, message):
    with pytest.raises(nf.ModelError, match=message):
        call()


def test_a_jump_is_refused_and_an_infinite_mean_is_flagged():
    parts = [dist.Normal(), dist.Uniform(-1, 1)]
    with pytest.raises(nf.ModelError, match="jumps"):
        info.f_entropy(
            dist.MixtureGeneral(
                dist.Categorical(np.full(2, 0.5)), parts, support=dist.constraints.real
            )
        )
    with pytest.warns(nf.FitWarning, match="heavy tail"):
        info.fisher_divergence(dist.Cauchy(), dist.Normal())


@pytest.mark.filterwarnings("ignore::numpyro_fisher.FitWarning")
def test_a_gaussian_fit_stands_for_its_gaussian():
    fit = nf.FisherVI(prior_only(dist.Logistic()), refine=False).run(0)
    assert_near(info.f_entropy(fit), fit.params["auto_scale_tril"].item() ** -2)
    assert_near(info.fisher_divergence(fit, fit), 0)
