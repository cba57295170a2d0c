"""Tests for temporal structure, and the label of each output's kind of source."""

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss.block import Array
from streambss.contrasts.newton import CHANCE_INFORMATION, SOLVER_CHANCE_INFORMATION
from streambss.contrasts.scores import Scores
from streambss.diagnostics import KINDS

# An autocorrelation counts if it exceeds this, plus 4 standard deviations of chance.
MIN_AUTOCORRELATION = 0.03
# Magnitudes that are correlated at this lag show a varying level.
ENVELOPE_LAG_SAMPLES = 32
# For a Gaussian, the range of the second knots over that of the fourth.
GAUSSIAN_TAIL_RATIO = 2.56
# A coloured output is taken to have one independent value in about this many samples.
COLOURED_CORRELATION_SAMPLES = 4
MIN_SKEWED_RATIO = 1.5
MIN_BOUNDED_INFORMATION = 3.0


@jit_kernel
def _correlate_lags(outputs: Array, correlations: Array) -> None:
    length = outputs.shape[1] - ENVELOPE_LAG_SAMPLES
    for i in range(len(outputs)):
        y, next_y, second_y, later_y = (
            outputs[i],
            outputs[i, 1:],
            outputs[i, 2:],
            outputs[i, ENVELOPE_LAG_SAMPLES:],
        )
        energy = magnitude = first = second = envelope = np.float32(1e-30)
        for t in range(length):
            energy, magnitude = energy + y[t] * y[t], magnitude + abs(y[t])
            first, second = first + y[t] * next_y[t], second + y[t] * second_y[t]
            envelope += abs(y[t] * later_y[t])
        correlations[0, i] = max(abs(first), abs(second)) / energy
        correlations[1, i] = (envelope - magnitude * magnitude / length) / energy * 2


def measure_temporal_structure(outputs: Array) -> Array:
    """Return two masks for zero-mean float32 outputs: their spectrum, and their level, varies."""
    _correlate_lags(outputs, correlations := np.empty((2, len(outputs))))
    return np.asarray(correlations > MIN_AUTOCORRELATION + 4 / np.sqrt(outputs.shape[1]))


def find_gaussian_outputs(information: Array, sample_count: float | Array) -> Array:
    """Return a mask of the outputs whose Fisher information a solver could find in noise."""
    return np.asarray(
        (information - 1) * sample_count
        < 4 * CHANCE_INFORMATION + SOLVER_CHANCE_INFORMATION * len(information)
    )


def classify_outputs(outputs: Array, scores: Scores, information: Array) -> Array:
    """Return each output's index in `KINDS`, given its adaptive score and Fisher information."""
    is_coloured, is_modulated = measure_temporal_structure(outputs)
    low, inner_low, inner_high, high = scores.knots[:, [1, 3, -4, -2]].T
    middle = (inner_low + inner_high) / 2
    is_heavy_tailed = high - low > GAUSSIAN_TAIL_RATIO * (inner_high - inner_low)
    is_gaussian = find_gaussian_outputs(
        information, outputs.shape[1] / (1 + COLOURED_CORRELATION_SAMPLES * is_coloured)
    )
    conditions = {
        "coloured": is_gaussian & is_coloured,
        "gaussian": is_gaussian,
        "bursty": is_modulated & is_heavy_tailed,
        "skewed": np.maximum(high - middle, middle - low)
        > MIN_SKEWED_RATIO * np.minimum(high - middle, middle - low),
        "peaked": is_heavy_tailed,
        "bounded": information > MIN_BOUNDED_INFORMATION,
        "flat": ~is_gaussian,
    }
    return np.array([KINDS.index(kind) for kind in conditions])[
        np.argmax(list(conditions.values()), axis=0)
    ]
