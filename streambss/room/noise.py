"""Stationary noise: its power in the model, and its attenuation in the tracks."""

import numpy as np

from streambss._kernels.simd_tiles import TILE_BINS
from streambss._util.state import Stateful
from streambss.block import Array
from streambss.room.features import FRAME_LENGTH_RATIO
from streambss.room.onsets import OnsetDetector

# These thresholds apply to `OnsetDetector.snr_db`. It is 8 dB in white noise at 10 dB SNR, and
# 13 dB at 20 dB SNR or in a real meeting room.
# Above this the floor is mostly reverberation, and is not modeled.
MAX_MODELED_SNR_DB = 22.0
# Above this the noise is not attenuated, so that a single talker passes unchanged.
MAX_ATTENUATED_SNR_DB = 11.0
# Both take full effect this far below their threshold.
TRANSITION_DB = 2.0
# A lower gain would leave musical noise.
MIN_RESIDUAL_GAIN = 0.25
# A floor that varies more is not modeled. Noise gives 1 or 2 dB, and continuous speech 4 dB.
MAX_FLOOR_VARIATION_DB = 3.5


class NoiseModel(Stateful):
    """Spatially white, stationary noise.

    Attributes
    ----------
    power : ndarray of shape (tiles, TILE_BINS)
        In each bin of a long frame, summed over the microphones.
    residual_gain : float
        The fraction of the noise's amplitude that remains in the tracks.
    """

    def __init__(self, tile_count: int) -> None:
        self.power = np.zeros((tile_count, TILE_BINS))
        self.residual_gain = 1.0

    def update_estimate(self, detector: OnsetDetector, window: Array) -> None:
        """Adopt the detector's noise floor, for long frames with the analysis window `window`."""
        margins_db = np.subtract([MAX_MODELED_SNR_DB, MAX_ATTENUATED_SNR_DB], detector.snr_db)
        modeled_fraction, attenuation = np.clip(margins_db / TRANSITION_DB, 0, 1)
        modeled_fraction *= np.clip(MAX_FLOOR_VARIATION_DB - detector.floor_variation_db, 0, 1)
        power = modeled_fraction * detector.estimate_noise_power(window)
        self.power.flat[:] = np.repeat(power, FRAME_LENGTH_RATIO)[: self.power.size]
        self.residual_gain = float(1 - (1 - MIN_RESIDUAL_GAIN) * attenuation)
