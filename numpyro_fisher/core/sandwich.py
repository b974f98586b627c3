"""The sandwich covariance of an estimating equation's root, calibrated for finite samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from numpyro_fisher.core import leverage, long_run, serial
from numpyro_fisher.core.sampling_distribution import (
    CRITICAL_VALUE,
    SamplingDistribution,
    compute_asymmetry_ratio,
    invert_box_cox,
)

MIN_DEGREES_OF_FREEDOM = 2.5
_MIN_SCALE_DEGREES_OF_FREEDOM = 10
_STEP = 0.01  # of central differences, in standard errors
_MAX_EXACT_ENTRIES = 2_000_000  # rows times squared parameters
_MAX_EXACT_OPERATIONS = 2e9
_NEGLIGIBLE_LOG_ERROR = 0.02
_NEGLIGIBLE_BIAS = 0.1  # in standard errors
# W is quadratic in a precision, but the exponent -2 overstates the skewness of a scale's error.
_MIN_EXPONENT, _MAX_EXPONENT = -1.0, 2.0
_MAX_HAT_VALUE = 0.99


@dataclass(frozen=True, kw_only=True)
class EstimatingEquation:
    """A sum of the rows' gradients, near its root. The functions take an offset from that root."""

    gradients: np.ndarray  # (rows, parameters)
    counts: np.ndarray
    root: np.ndarray  # columns span the free parameters
    solver: np.ndarray  # ``gradient @ solver`` is the Newton step, in multiples of those columns
    compute_row_gradients: Callable[[np.ndarray], np.ndarray]
    compute_total_gradient: Callable[[np.ndarray], np.ndarray] | None  # None if it is stochastic
    operation_count: float  # of one call of ``compute_row_gradients``
    is_logarithmic: np.ndarray
    is_ordered: bool
    excess_covariance: np.ndarray | None = None  # Monte Carlo noise in the rows' Newton steps
    known_bias: np.ndarray | float = 0.0  # of each parameter, and not reduced by more rows


class Calibration(NamedTuple):
    """The arrays have an entry for each parameter, which is infinite where no limit applies."""

    distribution: SamplingDistribution
    degrees_of_freedom: np.ndarray  # how many rows hold the information on the parameter
    effective_row_counts: np.ndarray  # under serial dependence
    bandwidth: int = 0  # of the autocovariances used for the correlations between parameters

    @property
    def has_failed(self) -> np.ndarray:
        return (self.degrees_of_freedom < MIN_DEGREES_OF_FREEDOM) | (
            self.effective_row_counts < long_run.MIN_EFFECTIVE_ROW_COUNT
        )


def calibrate_sandwich(equation: EstimatingEquation) -> Calibration:
    """Correct for leverage, skewness, bias, degrees of freedom and serial dependence."""
    root, counts = equation.root, equation.counts
    steps = equation.gradients @ equation.solver
    steps -= counts @ steps / counts.sum()
    covariance = steps.T @ (counts[:, None] * steps)
    exponents, asymmetries = _estimate_skewness(equation, covariance)
    row_leverage, bias = _estimate_leverage_and_bias(equation, exponents, steps, covariance)
    hat_values = np.clip(np.minimum(counts, 1) * row_leverage.hat_values, 0, _MAX_HAT_VALUE)
    degrees_of_freedom, informing_counts = _compute_degrees_of_freedom(
        row_leverage.information_shares, hat_values, counts
    )
    del row_leverage  # as large as the gradients
    steps *= np.sqrt(counts / (1 - hat_values))[:, None]  # HC2
    steps, counts = steps[counts > 0], counts[counts > 0]
    covariance, bandwidth = serial.sum_covariance(
        steps, np.ones(len(steps)), ordered=equation.is_ordered
    )
    influence = root @ steps.T  # (parameters, rows)
    variances = np.vecdot(influence, influence)
    dependence = long_run.estimate_serial_dependence(
        influence.T if equation.is_ordered else influence.T[:0], equation.is_logarithmic
    )
    # Heavy tails also make a variance imprecise, which the kurtosis of the influence measures.
    influence /= np.sqrt(variances + 1e-300)[:, None]
    influence *= influence
    kurtosis_limits = 2 / (np.square(influence, out=influence) @ (1 / counts) + 1e-300)
    if equation.compute_total_gradient is None:
        # The leverage is that of complete data, so only the influence shows what was observed.
        informing_counts = np.minimum(informing_counts, kurtosis_limits)
    if equation.excess_covariance is not None:
        covariance -= equation.excess_covariance
        variances = np.abs(variances - np.vecdot(root @ equation.excess_covariance, root))
    bounded_exponents = np.maximum(exponents, _MIN_EXPONENT)
    bias = root @ bias + (bounded_exponents - exponents) * variances / 2
    errors = np.sqrt(variances * dependence.variance_ratios + bias**2 + equation.known_bias**2)
    # Shares that cancel can push the degrees of freedom toward 1, where the ratio is 6.5.
    degrees_of_freedom = np.maximum(degrees_of_freedom, MIN_DEGREES_OF_FREEDOM)
    errors *= compute_t_ratio(np.minimum(degrees_of_freedom, kurtosis_limits + 2))
    errors *= compute_asymmetry_ratio(asymmetries)
    factor = widen_marginals(root @ factorize_covariance(covariance), errors)
    return Calibration(
        SamplingDistribution(factor, bounded_exponents, equation.is_logarithmic),
        informing_counts,
        dependence.effective_row_counts,
        bandwidth,
    )


def calibrate_likelihood(
    factor: np.ndarray,
    compute_total_gradient: Callable[[np.ndarray], np.ndarray] | None,
    is_logarithmic: np.ndarray,
) -> Calibration:
    """For an inverse information ``factor @ factor.T``, with Satterthwaite's degrees of freedom.

    Those follow from how much each variance changes within the errors of the other parameters.
    """
    errors = np.linalg.norm(factor, axis=1)
    exponents, degrees_of_freedom = np.zeros(len(errors)), np.full(len(errors), np.inf)
    if compute_total_gradient is None:
        # At worst, each variance is proportional to the square of the least precise scale.
        worst_case = 0.5 / (errors[is_logarithmic].max(initial=0.0) ** 2 + 1e-300)
        degrees_of_freedom[:] = max(worst_case, 2 * MIN_DEGREES_OF_FREEDOM)
    else:
        centre = compute_total_gradient(0 * errors)
        second_derivatives = np.zeros(factor.shape)
        for index in np.flatnonzero(errors):
            direction = factor @ factor[index] / errors[index]
            first, second = _differentiate(
                compute_total_gradient, centre, direction, is_logarithmic
            )
            slope = first @ direction
            skewness = second @ direction / slope
            exponents[index] = is_logarithmic[index] * skewness / (3 * errors[index])
            second_derivatives[index] = (second - skewness * first) @ factor / slope
        degrees_of_freedom[:] = 2 / (np.nan_to_num(second_derivatives**2).sum(1) + 1e-300)
    # Maximum likelihood also underestimates a variance, by about one degree of freedom.
    # That shifts a scale too, by about its squared relative error.
    scale_limits = np.maximum(1 / (errors**2 + 1e-300), _MIN_SCALE_DEGREES_OF_FREEDOM)
    bounded = np.clip(degrees_of_freedom, 2.0, np.where(is_logarithmic, scale_limits, np.inf))
    errors = errors * compute_t_ratio(bounded) / np.sqrt(1 - 1 / bounded)
    exponents = np.nan_to_num(exponents).clip(_MIN_EXPONENT, _MAX_EXPONENT)
    distribution = SamplingDistribution(widen_marginals(factor, errors), exponents, is_logarithmic)
    return Calibration(distribution, degrees_of_freedom, np.full(len(errors), np.inf))


def compute_t_ratio(degrees_of_freedom: np.ndarray) -> np.ndarray:
    """The 97.5% quantile of Student's t over that of the Normal."""
    return special.stdtrit(np.clip(degrees_of_freedom, 1.0, 1e9), 0.975) / CRITICAL_VALUE


def widen_marginals(factor: np.ndarray, target_errors: np.ndarray) -> np.ndarray:
    """A factor whose rows have norms of at least about ``target_errors``.

    Scaling the rows alone would inflate a precise combination of collinear parameters, such as a
    prediction, without bound. So the more collinear a parameter is, the more of its variance is
    added along its regression direction instead.
    """
    errors = np.linalg.norm(factor, axis=1)
    ratios = np.maximum(target_errors / np.where(errors > 0, errors, np.inf), 1.0)
    units = factor / np.where(errors > 0, errors, 1.0)[:, None]
    squares = units @ units.T
    inflation_factors = np.abs(np.diag(np.linalg.inv(squares + 1e-12 * np.eye(len(squares)))))
    row_scales = ratios ** (1 / np.sqrt(np.maximum(inflation_factors, 1.0)))
    squares **= 2
    deficits = (ratios / row_scales) ** 2 - 1
    weights = deficits.copy()
    for _ in range(30):  # multiplicative updates solve for non-negative weights
        weights *= deficits / (squares @ weights + 1e-300)
    added = units.T * np.sqrt(weights)
    return row_scales[:, None] * factor @ factorize_covariance(np.eye(len(added)) + added @ added.T)


def _compute_degrees_of_freedom(
    shares: np.ndarray, hat_values: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Satterthwaite's, which are n - 1 for a mean, and the same without cancellation of shares.

    Shares of both signs make the curvature noisy. That widens an interval, but it does not mean
    that few rows inform the parameter.
    """
    shares = np.abs(shares, out=shares)
    magnitudes = np.maximum(counts @ shares, 1.0)
    mean_hat_values = (counts * hat_values) @ shares / magnitudes
    cross_terms = mean_hat_values / (1 - mean_hat_values) / counts.sum() + 1e-300
    squares = np.einsum("i,ij,ij->j", counts, shares, shares)
    return 1 / (squares + cross_terms), 1 / (squares / magnitudes**2 + cross_terms)


def factorize_covariance(covariance: np.ndarray) -> np.ndarray:
    """``F`` with ``F F' = covariance``."""
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:  # with fewer rows than parameters
        values, vectors = np.linalg.eigh(covariance)
        return vectors * np.sqrt(np.abs(values))


def _is_exact_affordable(equation: EstimatingEquation) -> bool:
    row_count, dim = equation.gradients.shape
    is_small = row_count * dim**2 <= _MAX_EXACT_ENTRIES
    return is_small and dim * equation.operation_count <= _MAX_EXACT_OPERATIONS


def _choose_step_length(direction: np.ndarray, is_logarithmic: np.ndarray) -> float:
    return _STEP / max(1.0, np.abs(direction[is_logarithmic]).max(initial=0.0))


def _differentiate(
    function: Callable[[np.ndarray], np.ndarray],
    centre: np.ndarray,
    direction: np.ndarray,
    is_logarithmic: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The first and second derivatives at zero along ``direction``; ``centre`` is the value."""
    length = _choose_step_length(direction, is_logarithmic)
    forward, backward = function(length * direction), function(-length * direction)
    return (forward - backward) / (2 * length), (forward + backward - 2 * centre) / length**2


def _estimate_skewness(
    equation: EstimatingEquation, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The Box-Cox exponent at which each parameter's profile objective has no cubic term.

    A real parameter keeps its scale, and gets that exponent times its standard error instead.
    """
    root, is_logarithmic = equation.root, equation.is_logarithmic
    errors, exponents = np.sqrt(np.abs(np.vecdot(root @ covariance, root))), np.zeros(len(root))
    if (compute_total := equation.compute_total_gradient) is None:
        return exponents, exponents
    is_needed = _is_exact_affordable(equation) | (is_logarithmic & (errors > _NEGLIGIBLE_LOG_ERROR))
    indices = np.flatnonzero(is_needed & (errors > 0))
    centre = compute_total(np.zeros(len(root))) if len(indices) else errors
    for index in indices:
        weights = equation.solver @ root[index]
        direction = _compute_profile_direction(equation, int(index)) * errors[index]
        first, second = _differentiate(compute_total, centre, direction, is_logarithmic)
        exponents[index] = (second @ weights) / (3 * errors[index] * (first @ weights))
    exponents = np.nan_to_num(exponents, posinf=0.0, neginf=0.0)
    return (
        is_logarithmic * exponents.clip(-_MAX_EXPONENT, _MAX_EXPONENT),
        ~is_logarithmic * exponents * errors,
    )


def _compute_profile_direction(equation: EstimatingEquation, index: int) -> np.ndarray:
    """The offset that moves one parameter by 1 and keeps the other equations solved."""
    direction = equation.root @ equation.solver[index]
    return direction / direction[index]


def _estimate_leverage_and_bias(
    equation: EstimatingEquation, exponents: np.ndarray, steps: np.ndarray, covariance: np.ndarray
) -> tuple[leverage.Leverage, np.ndarray]:
    """Both after the Box-Cox transforms, where one Newton step is closest to a refit."""
    root, counts, is_logarithmic = equation.root, equation.counts, equation.is_logarithmic

    def transform(function: Callable[[np.ndarray], np.ndarray]) -> Callable[..., np.ndarray]:
        def compute_steps(offset: np.ndarray) -> np.ndarray:
            solver = equation.solver / (1 + exponents * offset)[:, None]
            return function(invert_box_cox(offset, exponents)) @ solver

        return compute_steps

    compute_row_steps, zero = transform(equation.compute_row_gradients), np.zeros(len(root))
    directions = root / (np.linalg.norm(root, axis=1, keepdims=True) + 1e-300)
    typical_error = np.sqrt(np.trace(covariance) / len(covariance)) + 1e-300
    centre, curvature = compute_row_steps(zero), np.zeros(len(covariance))

    def multiply(probe: np.ndarray) -> np.ndarray:
        scale = typical_error / np.linalg.norm(probe)
        scale *= _STEP * _choose_step_length(scale * root @ probe, is_logarithmic)
        products = compute_row_steps(scale * root @ probe)
        products -= centre
        products /= -scale
        return np.nan_to_num(products, copy=False)

    if _is_exact_affordable(equation):
        variances, axes = np.linalg.eigh(covariance)
        matrices = np.zeros((len(steps), len(axes), len(axes)))
        for index, direction in enumerate((typical_error * root @ axes).T):
            first, second = _differentiate(compute_row_steps, centre, direction, is_logarithmic)
            matrices[:, :, index] = np.nan_to_num(-first / typical_error)
            curvature += counts @ second * variances[index] / typical_error**2
        result = leverage.compute_exact_leverage(matrices @ axes.T, steps, counts, directions)
    else:
        result = leverage.estimate_leverage(multiply, steps, counts, directions)
        is_biased = np.abs(result.first_order_bias).max() > _NEGLIGIBLE_BIAS * typical_error
        if is_biased and equation.compute_total_gradient is not None:
            compute_step = transform(equation.compute_total_gradient)
            signs = np.random.default_rng(1).choice(
                [-1.0, 1.0], (leverage.PROBE_COUNT, len(curvature))
            )
            total = compute_step(zero)
            for direction in signs @ factorize_covariance(covariance).T @ root.T:
                second = _differentiate(compute_step, total, direction, is_logarithmic)[1]
                curvature += second / leverage.PROBE_COUNT
    if equation.compute_total_gradient is None:
        return result, 0 * curvature
    return result, np.nan_to_num(result.first_order_bias + curvature / 2)
