"""A peak limiter for audio playback."""

import numpy as np

from streambss.block import Array

# -6 dBFS: leaves headroom for the device's resampling, and limits acoustic feedback.
CEILING_AMPLITUDE = 0.5
# Slow enough that the gain does not track single cycles of a voice, which would distort it.
RELEASE_DB_PER_SECOND = 40.0


class PeakLimiter:
    """Keeps samples within `CEILING_AMPLITUDE`, with instant attack and slow release."""

    def __init__(self, samplerate: float) -> None:
        self._release_db_per_sample = RELEASE_DB_PER_SECOND / samplerate
        self._reduction_db = 0.0

    def limit_peaks(self, samples: Array) -> Array:
        """Limit `samples` of shape (samples, channels), with linked gain and no latency."""
        if not len(samples):
            return samples
        required_db = 20 * np.log10(np.maximum(np.abs(samples).max(axis=1) / CEILING_AMPLITUDE, 1))
        # reduction[n] = max(required[n], reduction[n - 1] - release), as one cumulative maximum.
        ramp_db = self._release_db_per_sample * np.arange(1, len(samples) + 1)
        reduction_db = (
            np.maximum(np.maximum.accumulate(required_db + ramp_db), self._reduction_db) - ramp_db
        )
        self._reduction_db = reduction_db[-1]
        return samples * 10 ** (-reduction_db[:, None] / 20)
