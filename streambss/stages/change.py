"""Change detection: whether a window shows that the mixing has jumped, or that it drifts."""

import math

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss.block import Array
from streambss.contrasts import newton
from streambss.contrasts.estimate import FAINT_ACTIVITY, Estimate, Measurement
from streambss.diagnostics import MAX_SETTLED_INTERFERENCE

# A window does not fit if its information per sample has fallen by this factor. That also shows a
# rotation by exactly 45 degrees, where the gradient is zero.
MAX_INFORMATION_LOSS = 5.0
# The information per sample of a pair is clipped to this range. A pair of uniform sources in equal
# parts has about 1.
MIN_INFORMATION, MAX_INFORMATION = 0.03, 16.0
# The factors by which the trend, and the running means of the detector, decay in each window.
TREND_DECAY, MEAN_DECAY = 0.75, 0.875
# A constant mixing is taken for a drifting one in at most exp(-this) of its windows.
# A drift tends to continue, so the second value applies once one has been found.
FALSE_ALARM_EXPONENTS = 8.0, 0.4
# The gradient's variance is itself an estimate, so for many pairs an alarm needs at least this.
MIN_TREND_POWER = 1.25
MIN_DRIFT_ALARM_RATE = 0.06
# An error below this power (-70 dB) is not worth tracking.
NEGLIGIBLE_ERROR = 1e-7
# In a probe of a stationary stream, the outputs' covariances are within the first value of the
# identity, and their shapes within the second of the last probe's. Mixing two uniform sources in
# equal parts changes a shape by 0.05.
MAX_COVARIANCE_CHANGE, MAX_SHAPE_CHANGE = 0.35, 0.04


@jit_kernel
def _compare_moments(outputs: Array, variances: Array, shapes: Array) -> bool:
    """Return True if zero-mean `outputs` have the expected moments, and update `shapes`."""
    (count, length), is_stationary = outputs.shape, True
    for i in range(count):
        y, magnitude, product = outputs[i], 0.0, 0.0
        for j in range(i + 1):
            other, product = outputs[j], 0.0
            for t in range(length):
                product += y[t] * other[t]
            is_stationary &= (
                abs(product / length / np.sqrt(variances[i] * variances[j]) - (i == j))
                < MAX_COVARIANCE_CHANGE
            )
        for t in range(length):
            magnitude += abs(y[t])
        change = magnitude / np.sqrt(product * length + 1e-30) - shapes[i]
        is_stationary &= abs(change) < MAX_SHAPE_CHANGE
        shapes[i] += change * (1 - TREND_DECAY if shapes[i] else 1.0)
    return is_stationary


@jit_kernel
def _assess_window(
    step: Array, variance: Array, known_variance: Array, powers: Array, length: float
) -> tuple[bool, float]:
    """Return whether most settled outputs have significant leakage, and the mean log information.

    A change of the mixing affects most outputs. A chance correlation affects only a pair.
    """
    balance, total, pair_count = 0, 0.0, 0
    for i in range(len(step)):
        leakage = known = 0.0
        for j in range(len(step)):
            known += known_variance[i, j]
            if i != j and powers[j] > FAINT_ACTIVITY:
                leakage += max(step[i, j] ** 2 - 9 * variance[i, j], 0.0) * min(powers[j], 1.0)
                information = 1 / (variance[i, j] * length + 1e-30)
                total += np.log(min(max(information, MIN_INFORMATION), MAX_INFORMATION))
                pair_count += 1
        if known < MAX_SETTLED_INTERFERENCE:
            balance += 1 if leakage > MAX_SETTLED_INTERFERENCE else -1
    return balance > 0, total / pair_count if pair_count else np.nan


@jit_kernel
def _update_trend(
    moments: Array, gradient: Array, hessian: Array, past_hessian: Array, limit: float
) -> float:
    """Add a window's standardized gradient to the trend, and return its clipped mean square."""
    trend, previous, jitter, total = moments[0], moments[1], moments[2], 0.0
    for i in range(len(trend)):
        for j in range(len(trend)):
            own = hessian[i, j] + 1
            score = (
                gradient[i, j]
                / own
                / np.sqrt(1 / own + 1 / (past_hessian[i, j] + 1) + NEGLIGIBLE_ERROR)
            )
            # A drift moves successive windows alike, so their difference measures chance alone.
            jitter[i, j] += (1 - MEAN_DECAY) * ((score - previous[i, j]) ** 2 / 2 - jitter[i, j])
            previous[i, j] = score
            score *= np.sqrt((1 - TREND_DECAY**2) / max(jitter[i, j], 1.0))
            trend[i, j] = TREND_DECAY * trend[i, j] + score
            total += min(trend[i, j] ** 2, limit)
    return total / max(len(trend) * (len(trend) - 1), 1)


class ChangeDetector:
    """Compares successive windows with an estimate.

    Attributes
    ----------
    log_information : float
        The running mean of that of the windows that fit.
    alarm_rate : float
        The recent fraction of windows that have shown a drift.
    trend_moments : ndarray of shape (3, outputs, outputs)
        The trend of the standardized gradient, its last value, and its jitter.
    shapes : ndarray of shape (outputs,)
        The running mean of each output's mean magnitude over its standard deviation in the probes.
    """

    def __init__(self, estimate: Estimate) -> None:
        variance, powers = estimate.variance, np.ones(len(estimate.variance))
        self.log_information = _assess_window(
            variance, variance, variance, powers, estimate.sample_count
        )[1]
        self.alarm_rate = 0.0
        self.trend_moments, self.shapes = np.zeros((3, *variance.shape)), np.zeros(len(variance))

    @property
    def is_drifting(self) -> bool:
        """A few alarms only correct a young matrix. Frequent ones show a mixing that moves."""
        return self.alarm_rate > MIN_DRIFT_ALARM_RATE

    def is_stationary(self, outputs: Array, variances: Array) -> bool:
        """Return True if a probe, of shape (outputs, samples), looks like the earlier ones."""
        return _compare_moments(outputs, variances, self.shapes)

    def detect_mismatch(self, estimate: Estimate, measurement: Measurement, powers: Array) -> bool:
        """Return True if a window, in which the outputs have these variances, is not separated."""
        step, variance = newton.compute_newton_step(measurement.derivatives)
        if estimate.is_dependent.any():
            step *= ~estimate.dependent_pairs
        has_leakage, log_information = _assess_window(
            step, variance, estimate.variance, powers, float(measurement.sample_count)
        )
        change = log_information - self.log_information
        if has_leakage or change < -math.log(MAX_INFORMATION_LOSS):
            return True
        self.log_information += 0 if math.isnan(change) else (1 - MEAN_DECAY) * change
        return False

    def compute_forgetting_factor(self, estimate: Estimate, measurement: Measurement) -> float:
        """Return the factor by which to discount earlier samples: 1 unless the mixing drifts."""
        gradient, hessian = measurement.derivatives[: newton.COUPLING]
        if estimate.is_dependent.any():
            gradient = gradient * ~estimate.dependent_pairs
        exponent = FALSE_ALARM_EXPONENTS[self.is_drifting and not estimate.uses_bins]
        margin = exponent / max(gradient.size - len(gradient), 1)
        threshold = max(
            1 + 2 * margin**0.5 + 2 * margin, MIN_TREND_POWER
        )  # a chi-square tail bound
        # With the limit, an alarm needs a trend in a good part of the pairs.
        power = _update_trend(
            self.trend_moments,
            gradient,
            hessian,
            estimate.derivatives[newton.HESSIAN],
            4 * threshold,
        )
        self.alarm_rate += (1 - MEAN_DECAY) / 4 * ((power >= threshold) - self.alarm_rate)
        if power < threshold:
            return 1.0
        self.trend_moments[0] /= power**0.25
        return 1 / power
