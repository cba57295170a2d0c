"""Detection of a device that sends one microphone on all its channels."""

import numpy as np

from streambss._util.buffers import BlockBuffer
from streambss.block import Array

FRAME_SECONDS = 0.032
# Below this band, closely spaced microphones hardly differ. Above it, hiss outweighs speech.
BAND_HERTZ = 600, 3000
# Real microphones differ within a sample or two, because of their noise. The rest of this time is a
# margin for a device that starts with a test tone or a fade-in.
MAX_IDENTICAL_SECONDS = 1.0
# Copies with their own gain and noise are recognized from this much sound above the noise.
MAX_COPIED_SECONDS = 3.0
# A frame holds sound if the first channel's power is this multiple of the regression's noise floor.
MIN_SOUND_POWER_RATIO = 8.0
# The fraction of that sound that a gain cannot predict in the other channels. Microphones 2 cm
# apart leave 0.3% or more, even broadside in a dry room. A copy at 15 dB SNR leaves under 0.08%.
MAX_UNPREDICTED_FRACTION = 1.5e-3
# A channel with less of the first one's power is another input that is silent, and not a copy.
MIN_COPY_POWER_RATIO = 1e-2


class MonoDetector:
    """Decides whether every channel is the first one times a gain, plus stationary noise.

    Attributes
    ----------
    is_mono : bool or None
        None until there is enough evidence. After that it does not change.
    """

    def __init__(self, samplerate: float, channel_count: int) -> None:
        self.is_mono: bool | None = None
        self._buffer = BlockBuffer(max(round(FRAME_SECONDS * samplerate), 64), channel_count)
        self._frame_seconds = self._buffer.length / samplerate
        self._window = np.hanning(self._buffer.length)[:, None]
        self._band = slice(*(round(frequency * self._frame_seconds) for frequency in BAND_HERTZ))
        self._identical_seconds = 0.0
        # The smallest residual power that any frame has had, for each channel after the first.
        self._noise_powers = np.full(channel_count - 1, np.inf)
        self._sound_covariances: list[Array] = []

    def add_samples(self, samples: Array) -> None:
        for frame in self._buffer.push_rows(samples):
            if self.is_mono is None and frame.any():
                self._add_frame(frame)

    def _add_frame(self, frame: Array) -> None:
        if (frame == frame[:, :1]).all():
            self._identical_seconds += self._frame_seconds
            if self._identical_seconds >= MAX_IDENTICAL_SECONDS:
                self.is_mono = True
            return
        spectra = np.fft.rfft(frame * self._window, axis=0)[self._band]
        covariance = (spectra.T @ spectra.conj()).real
        self._noise_powers = np.minimum(self._noise_powers, _compute_residual_powers(covariance))
        if covariance[0, 0] > MIN_SOUND_POWER_RATIO * self._noise_powers.max():
            self._sound_covariances.append(covariance)
        if len(self._sound_covariances) * self._frame_seconds >= MAX_COPIED_SECONDS:
            self.is_mono = self._are_channels_copied(np.array(self._sound_covariances))
            self._sound_covariances.clear()

    def _are_channels_copied(self, covariances: Array) -> bool | None:
        """The residual of a copy is noise, so it does not grow with the power of the sound."""
        by_power = covariances[np.argsort(covariances[:, 0, 0])]
        quiet, loud = (half.mean(axis=0) for half in np.array_split(by_power, 2))
        if loud[0, 0] < 2 * quiet[0, 0]:
            return None  # Stationary sound gives no evidence.
        power_increases = (loud - quiet).diagonal()[1:]
        residual_increases = _compute_residual_powers(loud) - _compute_residual_powers(quiet)
        has_signal = loud.diagonal()[1:] > MIN_COPY_POWER_RATIO * loud[0, 0]
        is_predicted = residual_increases < MAX_UNPREDICTED_FRACTION * power_increases
        return bool(has_signal.all() and is_predicted.all())


def _compute_residual_powers(covariance: Array) -> Array:
    """Return each other channel's power that is left after regression on the first."""
    predicted = covariance[0, 1:] ** 2 / (covariance[0, 0] + np.finfo(float).tiny)
    return np.asarray(covariance.diagonal()[1:] - predicted)
