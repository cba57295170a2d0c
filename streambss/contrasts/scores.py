"""Piecewise-linear score functions, one for each output.

The score ``psi = -(log p)'`` of a source's density is the nonlinearity under which interference is
measured with the least variance. Its least-squares fit needs no density estimate ("Blind separation
of mixture of independent sources through a quasi-maximum likelihood approach").
"""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from streambss._kernels.jit import jit_kernel, jit_subroutine
from streambss.block import Array

# The lower half of the knots, as quantiles. They are dense at the ends, where a bounded density has
# its edges. The score is constant beyond the outer knots, which bounds the influence of outliers.
KNOT_QUANTILES = (0.0005, 0.004, 0.03, 0.15, 0.4)
KNOT_COUNT = 2 * len(KNOT_QUANTILES)
# With fewer samples between two knots, a chance cluster would be fitted as an edge. A solver can
# align one more sample for each output, so twice the output count is added.
MIN_SEGMENT_SAMPLES = 8
MIN_FIT_SAMPLES, MAX_FIT_SAMPLES = 128, 4096
# Outputs are float32, so a smaller dither would be lost in rounding.
MIN_DITHER = 1e-5
# The width of the outer segment over its fraction of the samples: 3.5 for a uniform source, and
# twice that with noise at 40 dB SNR.
MAX_HARD_EDGE_SPACING = 6.0
# The knots of the extended-infomax scores, in standard deviations.
TANH_KNOTS = np.array([-1e3, -2.2, -1.4, -0.85, -0.4, 0.4, 0.85, 1.4, 2.2, 1e3])


class Scores(NamedTuple):
    """``psi(y) = np.interp(y, knots[i], values[i])`` for output i; both are (outputs, knots)."""

    knots: Array
    values: Array

    def find_hard_edges(self, sample_count: int) -> Array:
        """Return a mask, of shape (outputs, 2), of the unit-variance outputs' unblurred bounds."""
        indices, _, ranks = _plan_subsample(len(self.knots), sample_count)
        widths = self.knots[:, [1, -1]] - self.knots[:, [0, -2]]
        return np.asarray(widths < MAX_HARD_EDGE_SPACING * (ranks[1] - ranks[0]) / len(indices))

    def find_edge_samples(self, outputs: Array, is_tracked: Array) -> Array:
        """Return a mask of the samples in the outer two segments of a side in `is_tracked`.

        A sample far beyond the outer knot is an outlier, and not part of the edge.
        """
        is_edge = np.zeros(outputs.shape[1], bool)
        for i, side in np.argwhere(is_tracked).tolist():
            outer, _, inner = self.knots[i, :: 1 - 2 * side][:3].tolist()
            is_edge |= np.abs(outputs[i] - outer) < abs(outer - inner)
        return is_edge


#: Maps zero-mean float32 (outputs, samples) and each one's relative dither to their scores.
type ScoreFitter = Callable[[Array, Array], Scores]


def fit_adaptive_scores(outputs: Array, dither: Array) -> Scores:
    """Return the least-squares scores of float32 `outputs`, of shape (outputs, samples).

    They are fitted on a subsample with added noise of `dither` times each output's standard
    deviation. A mixture of discrete sources has sharp clusters at any angle; noise as large as the
    remaining error hides them.
    """
    indices, noise, ranks = _plan_subsample(*outputs.shape)
    ordered = np.empty((len(outputs), len(indices)), np.float32)
    _draw_dithered(outputs, indices, dither, noise, ordered)
    ordered.sort()
    knots, values, pivots = np.zeros((3, len(outputs), KNOT_COUNT))
    _solve_knot_values(ordered, ranks, knots, values, pivots)
    return Scores(knots, values)


def fit_infomax_scores(outputs: Array, dither: Array) -> Scores:
    """Return ``u + tanh(u)`` or ``u - tanh(u)`` for each output, where u has unit variance.

    See "Independent component analysis using an extended infomax algorithm for mixed subgaussian
    and supergaussian sources". These scores are smooth, and need no `dither`.
    """
    std = outputs.std(axis=1, keepdims=True) + MIN_DITHER**2
    tanh = np.tanh(standardized := outputs / std)
    sign = np.sign(np.mean(1 - tanh * (tanh + standardized), axis=1, keepdims=True))
    return Scores(std * TANH_KNOTS, TANH_KNOTS + sign * np.tanh(TANH_KNOTS))


@cache
def _get_random_values() -> tuple[Array, Array]:
    rng = np.random.default_rng(0)
    return rng.random(MAX_FIT_SAMPLES), rng.standard_normal(MAX_FIT_SAMPLES, np.float32)


@lru_cache(maxsize=16)
def _plan_subsample(output_count: int, sample_count: int) -> tuple[Array, Array, Array]:
    """Return the indices to draw, unit noise for them, and the ranks of the knots among them."""
    count = min(sample_count, MAX_FIT_SAMPLES)
    jitter, noise = _get_random_values()
    # A constant stride would alias with a periodic source.
    indices = ((np.arange(count) + jitter[:count]) * (sample_count / count)).astype(np.int64)
    spacing = min(MIN_SEGMENT_SAMPLES + 2 * output_count, count // KNOT_COUNT)
    lower = [max(int(q * count), 1 + k * spacing) for k, q in enumerate(KNOT_QUANTILES)]
    return indices, noise, np.array(lower + [count - 1 - rank for rank in reversed(lower)])


@jit_kernel
def _draw_dithered(outputs: Array, indices: Array, dither: Array, noise: Array, out: Array) -> None:
    for i in range(len(outputs)):
        source, drawn, power = outputs[i], out[i], np.float32(0)
        for t in range(len(drawn)):
            drawn[t] = source[np.uint64(indices[t])]
        for t in range(len(drawn)):
            power += drawn[t] * drawn[t]
        std = np.sqrt(power / len(drawn)) + MIN_DITHER
        level = np.float32(max(dither[i], MIN_DITHER) * std)
        for t in range(len(drawn)):
            drawn[t] += level * noise[t]


@jit_kernel
def _solve_knot_values(
    ordered: Array, ranks: Array, knots: Array, values: Array, pivots: Array
) -> None:
    """Solve ``E[f f^T] values = E[f']`` for the hat functions f, which is tridiagonal."""
    for i in range(len(ordered)):
        knot, value, pivot = knots[i], values[i], pivots[i]
        # Forward elimination. `pivot` gets the superdiagonal over the diagonal.
        knot[0], diagonal = ordered[i, ranks[0]], float(ranks[0])
        for k in range(KNOT_COUNT - 1):
            segment = ordered[i, ranks[k] : ranks[k + 1]]
            knot[k + 1] = max(ordered[i, ranks[k + 1]], knot[k] + MIN_DITHER**2)
            width, first, second = knot[k + 1] - knot[k], 0.0, 0.0
            for t in range(len(segment)):
                position = max(segment[t] - knot[k], 0.0) / width
                first, second = first + position, second + position * position
            diagonal += len(segment) - 2 * first + second + 1
            value[k] = (value[k] - len(segment) / width) / diagonal
            pivot[k] = (first - second) / diagonal
            value[k + 1] = len(segment) / width - (first - second) * value[k]
            diagonal = second - (first - second) * pivot[k]
        value[-1] /= diagonal + ranks[0] + 1
        largest = abs(value[-1])
        for k in range(KNOT_COUNT - 2, -1, -1):
            value[k] -= pivot[k] * value[k + 1]
            largest = max(largest, abs(value[k]))
        for k in range(KNOT_COUNT):  # The scale is free. This one keeps float32 products finite.
            value[k] /= largest


def apply_scores(scores: Scores, outputs: Array, block_count: int) -> tuple[Array, Array]:
    """Evaluate `scores` on float32 `outputs`.

    Returns
    -------
    values : ndarray of shape (2 * outputs, samples)
        The zero-mean scores psi, stacked on the outputs y.
    block_sums : ndarray of shape (3 * outputs, block_count)
        The sums of psi', y^2 and y psi over equal blocks of samples.
    """
    count, sample_count = outputs.shape
    values = np.empty((2 * count, sample_count), np.float32)
    block_sums = np.empty((3 * count, block_count), np.float32)
    _evaluate_scores(outputs, *scores, np.empty((2, KNOT_COUNT), np.float32), values, block_sums)
    return values, block_sums


@jit_subroutine
def _to_tuple(row: Array) -> tuple[np.float32, ...]:
    """Return `KNOT_COUNT` values as a tuple, which stays in registers, unlike an array."""
    return row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7], row[8], row[9]


@jit_kernel
def _evaluate_scores(
    outputs: Array, knots: Array, knot_values: Array, table: Array, values: Array, block_sums: Array
) -> None:
    (count, sample_count), block_count, zero = outputs.shape, block_sums.shape[1], np.float32(0)
    for i in range(count):
        for k in range(KNOT_COUNT):
            after = min(k + 1, KNOT_COUNT - 1)
            rise, width = knot_values[i, after] - knot_values[i, k], knots[i, after] - knots[i, k]
            table[0, k], table[1, k] = knots[i, k], rise / width if width else 0.0
        knot, slope = _to_tuple(table[0]), _to_tuple(table[1])
        first_value, total = np.float32(knot_values[i, 0]), zero
        for block in range(block_count):
            start, stop = (
                block * sample_count // block_count,
                (block + 1) * sample_count // block_count,
            )
            y, psi, copy = (
                outputs[i, start:stop],
                values[i, start:stop],
                values[count + i, start:stop],
            )
            slope_sum = square_sum = product_sum = zero
            for t in range(len(y)):
                value, score, derivative = y[t], first_value, zero
                for k in range(KNOT_COUNT - 1):
                    is_above = value > knot[k]
                    inside = (value if value < knot[k + 1] else knot[k + 1]) - knot[k]
                    score += slope[k] * inside if is_above else zero
                    derivative = slope[k] if is_above else derivative
                slope_sum += derivative if value < knot[-1] else zero
                psi[t], copy[t], total = score, value, total + score
                square_sum, product_sum = square_sum + value * value, product_sum + value * score
            block_sums[i, block], block_sums[count + i, block] = slope_sum, square_sum
            block_sums[2 * count + i, block] = product_sum
        psi, mean = values[i], total / np.float32(sample_count)
        for t in range(sample_count):
            psi[t] -= mean
