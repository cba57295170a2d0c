"""Symmetric FastICA, from which every solve starts, with a Givens rotation off each saddle point.

See "Fast and robust fixed-point algorithms for independent component analysis".
"""

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss.block import Array
from streambss.contrasts.estimate import Steps

# With b = 1 / (1 + y^2 / 2) and Gaussian y: the mean of b, and the variances of b and of y b after
# the parts that standardization explains are removed.
GAUSSIAN_MEAN, EVEN_VARIANCE, ODD_VARIANCE = 0.75787, 0.00926, 0.03911
# The variances of the two parts of the nonlinearity, without their means and linear parts.
EVEN_SCORE_VARIANCE, ODD_SCORE_VARIANCE = 0.03215, 0.02522
# Iteration ends when the contrast has grown by less than this factor. Newton steps do the rest.
MIN_GROWTH = 1.005
MIN_ITERATION_LIMIT = 20
# The chi-square of an output's departure from a Gaussian, below which chance can explain it.
MAX_CHANCE_DEPARTURE = 100
MAX_SADDLE_TEST_SAMPLES = 2048


@jit_kernel
def apply_nonlinearity(outputs: Array, mean_slopes: Array) -> None:
    """Replace each white output y by ``g(y)`` in place, and fill `mean_slopes` with ``E[g'(y)]``.

    With ``r = 1 / sqrt(1 + y^2)``, g is the least-squares score in ``y r``, which resembles tanh,
    and r. It suits sub-Gaussian, super-Gaussian and skewed outputs, and gives Gaussian ones no
    weight.
    """
    one = np.float32(1)
    for i in range(len(outputs)):
        y = outputs[i]
        odd_slope = odd_product = even_slope = even_product = np.float32(0)
        for t in range(len(y)):
            r = one / np.sqrt(one + y[t] * y[t])
            odd_slope += r * r * r
            odd_product += y[t] * y[t] * r
            even_slope -= y[t] * r * r * r
            even_product += y[t] * r
        odd = np.float32((odd_slope - odd_product) / len(y) / ODD_SCORE_VARIANCE)
        even = np.float32((even_slope - even_product) / len(y) / EVEN_SCORE_VARIANCE)
        for t in range(len(y)):
            y[t] = (odd * y[t] + even) / np.sqrt(one + y[t] * y[t])
        mean_slopes[i] = (odd * odd_slope + even * even_slope) / len(y)


@jit_kernel
def rotate_saddle_pairs(outputs: Array, rotation: Array) -> bool:
    """Rotate by 45 degrees each pair of white outputs that this makes clearly less Gaussian.

    Both arguments are modified. Return True if any pair was rotated.
    """
    (count, sample_count), has_rotated = outputs.shape, False
    one, half, root_half = np.float32(1), np.float32(0.5), np.float32(np.sqrt(0.5))
    for i in range(count):
        for j in range(i + 1, count):
            first, second, gain = outputs[i], outputs[j], 0.0
            for k in range(4):  # y_i and y_j, and then their sum and their difference
                cos = np.float32(k == 0) if k < 2 else root_half
                sin = np.float32(k == 1) if k < 2 else root_half * np.float32(5 - 2 * k)
                even = odd = np.float32(0)
                for t in range(sample_count):
                    y = cos * first[t] + sin * second[t]
                    b = one / (one + half * y * y)
                    even, odd = even + b, odd + y * b
                departure = (even - GAUSSIAN_MEAN * sample_count) ** 2 / EVEN_VARIANCE
                gain += (departure + odd * odd / ODD_VARIANCE) * (-1 if k < 2 else 1)
            if gain > MAX_CHANCE_DEPARTURE / 4 * sample_count:
                has_rotated = True
                for t in range(sample_count):
                    first[t], second[t] = (
                        root_half * (first[t] + second[t]),
                        root_half * (first[t] - second[t]),
                    )
                for t in range(count):
                    a, b = rotation[i, t], rotation[j, t]
                    rotation[i, t], rotation[j, t] = root_half * (a + b), root_half * (a - b)
    return has_rotated


def _iterate_fixed_point(white: Array, rotation: Array) -> Steps[tuple[Array, Array]]:
    count, sample_count = white.shape
    best, stall_count, mean_slopes = 0.0, 0, np.empty(count)
    for _ in range(MIN_ITERATION_LIMIT + count):
        outputs = rotation.astype(np.float32).dot(white)
        apply_nonlinearity(outputs, mean_slopes)
        update = mean_slopes[:, None] * rotation - outputs.dot(white.T) / sample_count
        left, _, right = np.linalg.svd(update + 1e-9 * rotation)
        departures = np.abs(np.vecdot(update, rotation))
        is_gaussian = departures < MAX_CHANCE_DEPARTURE / sample_count
        rotation, contrast = left.dot(right), np.sqrt(departures).sum()
        yield sample_count // 2
        stall_count, best = (stall_count + 1) * (contrast < MIN_GROWTH * best), max(best, contrast)
        # Many sources emerge one by one, with stalls in between.
        if stall_count > np.count_nonzero(is_gaussian) // 16:
            break
    return rotation, is_gaussian


def solve_fastica(white: Array, start: Array) -> Steps[tuple[Array, Array]]:
    """Return the rotation that separates float32 `white`, and a mask of Gaussian outputs.

    `white` has shape (outputs, samples), and the iteration begins at the rotation `start`.
    """
    rotation, is_gaussian = yield from _iterate_fixed_point(white, start)
    subsample = white[:, :: -(-white.shape[1] // MAX_SADDLE_TEST_SAMPLES)]
    if rotate_saddle_pairs(rotation.astype(np.float32).dot(subsample), rotation):
        return (yield from _iterate_fixed_point(white, rotation))
    return rotation, is_gaussian
