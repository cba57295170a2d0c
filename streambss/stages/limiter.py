"""A limiter for outputs whose gains were learned before their source began."""

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss.block import Array

# An output is limited to this many standard deviations, or to a multiple of its learned peaks.
MIN_CEILING, PEAK_HEADROOM = 16.0, 3.0
# The factor by which an overload decays in each sample.
RELEASE_FACTOR = 0.99
# An output that is loud in most of a window's last samples has an onset, and not a peak.
ONSET_SAMPLES = 16


@jit_kernel
def _limit_rows(flat: Array, ceilings: Array, overloads: Array) -> bool:
    """Attenuate flattened rows in place. Return True if any value exceeded `MIN_CEILING`."""
    loud_count, is_recovering = 0, False
    for k in range(len(flat)):
        loud_count += abs(flat[k]) > np.float32(MIN_CEILING)
    for i in range(len(overloads)):
        is_recovering |= overloads[i] > 1
    for row in range(0, len(flat) * (loud_count > 0 or is_recovering), len(ceilings)):
        for i in range(len(ceilings)):
            overloads[i] = max(overloads[i] * RELEASE_FACTOR, 1.0)
            if abs(flat[row + i]) > overloads[i] * ceilings[i]:
                overloads[i] = abs(flat[row + i]) / ceilings[i]
            flat[row + i] /= (
                4 * overloads[i] - 3
            )  # A large overload ends at a quarter of the ceiling.
    return loud_count > 0


class Limiter:
    """Bounds each output, with instant attack.

    Attributes
    ----------
    ceilings, overloads : ndarray of shape (outputs,)
        The largest magnitude to emit, and the factor by which the input exceeds it.
    has_peaks : bool
        An output has exceeded `MIN_CEILING` since the ceilings were last updated.
    is_recovering : bool
        An output is still attenuated.
    """

    def __init__(self, width: int) -> None:
        self.ceilings, self.overloads = np.full(width, MIN_CEILING), np.ones(width)
        self.has_peaks = self.is_recovering = False

    def limit_outputs(self, outputs: Array, peak: float) -> None:
        """Limit (samples, outputs) in place. `peak` is an upper bound on their magnitudes."""
        if peak > MIN_CEILING or self.is_recovering:
            self.has_peaks |= _limit_rows(outputs.ravel(), self.ceilings, self.overloads)
            self.is_recovering = max(self.overloads.tolist()) > 1

    def learn_peaks(self, outputs: Array) -> None:
        """Raise the ceilings above the peaks of (outputs, samples) that have been learned from."""
        magnitudes = np.abs(outputs)
        has_onset = np.median(magnitudes[:, -ONSET_SAMPLES:], axis=1) > MIN_CEILING / 8
        peaks = PEAK_HEADROOM * magnitudes.max(axis=1) * ~has_onset
        self.ceilings, self.has_peaks = (
            np.maximum(0.9 * self.ceilings, peaks).clip(MIN_CEILING),
            False,
        )
