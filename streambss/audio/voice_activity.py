"""Voice activity detection from the power of short frames."""

import numpy as np

from streambss._kernels.jit import jit_kernel, jit_subroutine
from streambss._util.state import Stateful
from streambss.block import Array

#: The value of `Block.speech` where nobody is speaking.
NO_SPEECH = -1
# The peak and the noise floor are the extremes over this window. Speech has a dip within it, and a
# click or a change in the noise is forgotten after it.
WINDOW_SECONDS = 3.0
# Reverberation falls below this fraction of the peak power within 0.2 s in an ordinary room.
MIN_PEAK_FRACTION = 0.01
# The floor is the minimum of the power averaged over this time. Stationary noise stays below this
# multiple of it.
FLOOR_AVERAGE_SECONDS = 0.08
NOISE_FLOOR_FACTOR = 3.0
# A frame below this fraction of the peak is digital silence, which says nothing about the noise.
SILENCE_FRACTION = 1e-8


class VoiceActivityDetector(Stateful):
    """Causally finds the frames that are near their column's peak, and above the noise floor.

    Parameters
    ----------
    column_count : int
    frame_seconds : float
    has_shared_noise : bool
        One noise is divided among the columns in varying parts, so the floor is that of their sum.
    """

    transient_attributes = ("_average_frames", "_has_shared_noise")

    def __init__(self, column_count: int, frame_seconds: float, *, has_shared_noise: bool) -> None:
        self._has_shared_noise = has_shared_noise
        self._average_frames = max(round(FLOOR_AVERAGE_SECONDS / frame_seconds), 2)
        self._history = np.zeros((max(round(WINDOW_SECONDS / frame_seconds), 1), column_count))

    def push_frames(self, powers: Array) -> Array:
        """Return whether each of the next frames' `powers`, (frames, columns), is active."""
        powers = np.concatenate([self._history, powers])
        window_frames = len(self._history)
        self._history[:] = powers[-window_frames:]
        noisy_powers = powers.sum(axis=1, keepdims=True) if self._has_shared_noise else powers
        return _detect_activity(powers, noisy_powers, window_frames, self._average_frames)


@jit_kernel
def compute_frame_powers(samples: Array, frame_samples: int) -> Array:
    """Return the variances, (frames, columns), of the whole frames of (columns, samples)."""
    powers = np.empty((samples.shape[1] // frame_samples, len(samples)))
    for t in range(len(powers)):
        for column in range(len(samples)):
            frame = samples[column, t * frame_samples : (t + 1) * frame_samples]
            total = square_total = 0.0
            for n in range(frame_samples):
                deviation = np.float64(frame[n]) - frame[0]
                total += deviation
                square_total += deviation * deviation
            powers[t, column] = (square_total - total * total / frame_samples) / frame_samples
    return powers


@jit_kernel
def _detect_activity(
    powers: Array, noisy_powers: Array, window_frames: int, average_frames: int
) -> Array:
    """Return the activity after the first `window_frames`. `noisy_powers` may have one column."""
    is_active = np.empty((len(powers) - window_frames, powers.shape[1]), np.bool_)
    floor = np.inf
    for t in range(len(is_active)):
        stop = t + window_frames + 1
        for column in range(powers.shape[1]):
            if column < noisy_powers.shape[1]:
                floor = _compute_floor(noisy_powers, column, t, stop, average_frames)
            peak = _compute_peak(powers, column, t, stop)
            threshold = max(MIN_PEAK_FRACTION * peak, NOISE_FLOOR_FACTOR * floor)
            is_active[t, column] = powers[stop - 1, column] > threshold
    return is_active


@jit_subroutine
def _compute_peak(powers: Array, column: int, start: int, stop: int) -> float:
    peak = 0.0
    for t in range(start, stop):
        peak = max(peak, powers[t, column])
    return peak


@jit_subroutine
def _compute_floor(powers: Array, column: int, start: int, stop: int, average_frames: int) -> float:
    """Return the least mean of `average_frames` consecutive frames with no digital silence."""
    silent_power = SILENCE_FRACTION * _compute_peak(powers, column, start, stop)
    floor = np.inf
    run_length = 0
    for t in range(start, stop):
        run_length = run_length + 1 if powers[t, column] > silent_power else 0
        if run_length >= average_frames:
            total = 0.0
            for lag in range(average_frames):
                total += powers[t - lag, column]
            floor = min(floor, total / average_frames)
    return floor
