"""Onset detection: the bins of short frames whose power has just risen.

In such a bin the direct path has arrived and most reflections have not, and one talker seldom masks
another. Onsets therefore locate sources even in a reverberant room with everyone talking. Silence,
stationary noise and the decay of a word contain none.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from streambss._kernels.jit import jit_kernel
from streambss._kernels.simd_tiles import F32, TILE_BINS
from streambss._util.state import Stateful
from streambss.audio import stft
from streambss.block import Array
from streambss.room import reverberation
from streambss.room.features import (
    FRAME_LENGTH_RATIO,
    POWER_FLOOR,
    compute_directions,
    select_microphones,
)

# A bin's onset weight is the fraction of its power above the sum of these multiples of its recent
# power and of the noise floor.
RECENT_POWER_FACTOR = 2.0
NOISE_FLOOR_FACTOR = 5.0
# The mean bin weight of a frame with an onset. Stationary noise stays below 0.01.
MIN_MEAN_WEIGHT = 0.025
# The mean bin weight of a typical onset in clean speech.
TYPICAL_MEAN_WEIGHT = 0.15
# The update rate of the recent power per frame: a time constant of about 60 ms.
RECENT_POWER_RATE = 0.25
# The noise floor is tracked by minimum statistics: the minimum, over this many calls (about 3 s),
# of the power averaged over this many frames.
FLOOR_HISTORY_CALLS = 6
FLOOR_AVERAGE_FRAMES = 4
# The mean power of stationary noise over that minimum.
FLOOR_BIAS_FACTOR = 1.5
# A higher SNR indicates digital silence, which says nothing about the noise.
MAX_SNR_BELS = 8.0
# Bins below 90 Hz hold rumble and hum.
MIN_BIN_INDEX = 3
# An onset is vowel-like if this fraction of its power is in the bins below 1 kHz.
MIN_VOWEL_POWER_FRACTION = 0.8
VOWEL_BINS = 32


class Onsets(NamedTuple):
    """The short frames that contain an onset.

    Attributes
    ----------
    directions : ndarray of shape (frames, tiles, 2, microphones, TILE_BINS)
    bin_weights : ndarray of shape (frames, tiles, TILE_BINS)
        From 0 to 1: the fraction of each bin's power that is new.
    frame_weights : ndarray of shape (frames,)
        Each frame's contribution to a soft count. It grows with the square root of the bin
        weights, so that a voice with little high-frequency power is not undercounted.
    levels_db : ndarray of shape (frames, channels)
        The onset's level in each channel, relative to the loudest.
    frame_indices : ndarray of shape (frames,)
        Counted from the start of the stream.
    is_vowel : ndarray of shape (frames,)
    reverberation_features : ndarray of shape (frames, feature size)
        Of the long frame that contains each onset.
    """

    directions: Array
    bin_weights: Array
    frame_weights: Array
    levels_db: Array
    frame_indices: Array
    is_vowel: Array
    reverberation_features: Array

    def select_frames(self, selection: slice | Array) -> Onsets:
        return Onsets(*(field[selection] for field in self))


class OnsetDetector(Stateful):
    """Finds onsets and tracks the noise floor, in short frames with 50% overlap, up to 8 kHz."""

    transient_attributes = ("_window", "_microphones", "bin_count", "tile_count")

    def __init__(self, channel_count: int, frame_samples: int) -> None:
        self._window = stft.create_hann_window(frame_samples)
        self._microphones = select_microphones(channel_count)
        self.bin_count = min(frame_samples // 2, 2 * TILE_BINS)
        self.tile_count = -(-self.bin_count // TILE_BINS)
        self.frame_count = 0
        # The onset frames so far, and the sums over them of the SNR and of the floor's variation.
        self._onset_count = 0.0
        self._snr_sum_bels = 0.0
        self._variation_sum_bels = 0.0
        # Row 0 is the smoothed power. Row 1 is the last frame's, which is not included yet,
        # because that frame overlaps the next.
        self._recent_power = np.zeros((2, self.tile_count * TILE_BINS))
        self._floor_history = np.full((FLOOR_HISTORY_CALLS, self.tile_count * TILE_BINS), np.inf)

    @property
    def snr_db(self) -> float:
        """The mean level above the noise floor, up to 4 kHz, of the signal around the onsets."""
        return 10 * self._snr_sum_bels / self._onset_count if self._onset_count else np.inf

    @property
    def floor_variation_db(self) -> float:
        """The mean difference between the two lowest noise floors in the history."""
        return 10 * self._variation_sum_bels / self._onset_count if self._onset_count else 0.0

    def estimate_noise_power(self, window: Array) -> Array:
        """Return the stationary noise power in each short-frame bin, scaled for `window`."""
        scale = FLOOR_BIAS_FACTOR * float(window @ window) / float(self._window @ self._window)
        return np.asarray(scale * np.nan_to_num(self._floor_history.min(axis=0), posinf=0))

    def find_onsets(
        self, samples: Array, long_directions: Array, long_power: Array, is_counting: bool
    ) -> Onsets:
        """Return the onsets in the next segment of the stream.

        Parameters
        ----------
        samples : ndarray of shape (channels, samples)
            Of the same length in every call, and overlapping the last segment by half a frame.
        long_directions, long_power : ndarray
            From `compute_directions`, for the long frames that end within `samples`.
        is_counting : bool
            If False, `levels_db` and `is_vowel` are not computed, and are zeros.
        """
        spectra = stft.compute_stft(samples, self._window, len(self._window) // 2)
        spectra = np.ascontiguousarray(spectra[..., : self.bin_count])
        directions, power = compute_directions(spectra, self._microphones, self.tile_count)
        power = power.reshape(len(power), -1)
        self._floor_history[:-1] = self._floor_history[1:]
        # Digital silence and its edges set no floor, or the noise after it would be an onset.
        is_silent = ndimage.maximum_filter1d(
            power.max(axis=1) <= POWER_FLOOR, FLOOR_AVERAGE_FRAMES + 3
        )
        weights, floor = _compute_weights(power, is_silent, self._recent_power, self._floor_history)
        selected = np.flatnonzero(weights.sum(axis=1) > MIN_MEAN_WEIGHT * self.bin_count)
        self._update_noise_statistics(power, floor, len(selected))
        weights = weights[selected]
        frame_indices = self.frame_count + selected
        self.frame_count += len(power)

        levels_db = np.zeros((len(selected), len(samples)))
        is_vowel = np.zeros(len(selected), bool)
        if is_counting:
            onset_power = weights * power[selected]
            low_power = onset_power[:, :VOWEL_BINS].sum(axis=1)
            is_vowel = low_power > MIN_VOWEL_POWER_FRACTION * onset_power.sum(axis=1)
            levels_db = _compute_levels_db(spectra[selected], weights[:, : self.bin_count])
        long_indices = np.minimum(selected // FRAME_LENGTH_RATIO, len(long_directions) - 2)
        features = _compute_reverberation_features(long_directions, long_power, floor)
        return Onsets(
            directions=directions[selected],
            bin_weights=weights.reshape(-1, self.tile_count, TILE_BINS),
            frame_weights=np.sqrt(TYPICAL_MEAN_WEIGHT * weights.sum(axis=1) / self.bin_count),
            levels_db=levels_db,
            frame_indices=frame_indices,
            is_vowel=is_vowel,
            reverberation_features=features[long_indices],
        )

    def _update_noise_statistics(self, power: Array, floor: Array, onset_count: int) -> None:
        band = slice(MIN_BIN_INDEX, min(self.bin_count, TILE_BINS))
        second_floor = np.sort(self._floor_history[:, band], axis=0)[int(self.frame_count > 0)]
        ratios = [power.mean(axis=0)[band], second_floor] / floor[band]
        snr_bels, variation_bels = np.log10(ratios).mean(axis=1).tolist()
        if snr_bels < MAX_SNR_BELS:
            self._onset_count += onset_count
            self._snr_sum_bels += onset_count * snr_bels
            self._variation_sum_bels += onset_count * min(variation_bels, 1)


def _compute_levels_db(spectra: Array, weights: Array) -> Array:
    """Return the weighted mean, (frames, channels), of the level below each bin's loudest."""
    magnitude = np.abs(spectra)
    relative_power = np.square(magnitude / (magnitude.max(axis=1, keepdims=True) + F32(1e-37)))
    sums_bels = np.einsum("tcf,tf->tc", np.log10(relative_power + F32(1e-6)), weights)
    return np.asarray(10 * sums_bels / weights.sum(axis=1, keepdims=True))


def _compute_reverberation_features(directions: Array, power: Array, short_floor: Array) -> Array:
    """Return the features of every long frame but the first, which is centred before the segment.

    Only bins whose power has risen count, since a decay depends on what was said before.
    """
    power = power[:, : reverberation.FEATURE_TILES].reshape(len(power), -1)
    floor = FRAME_LENGTH_RATIO * np.repeat(short_floor, FRAME_LENGTH_RATIO)[: power.shape[1]]
    weights = (1 - (NOISE_FLOOR_FACTOR * floor + power[:-1]) / power[1:]).clip(0)
    weights[:, : FRAME_LENGTH_RATIO * MIN_BIN_INDEX] = 0
    return reverberation.compute_features(directions[1:, : reverberation.FEATURE_TILES], weights)


@jit_kernel
def _compute_weights(
    power: Array, is_silent: Array, recent_power: Array, floor_history: Array
) -> tuple[Array, Array]:
    """Return the onset weights, (frames, bins), and the noise floor, (bins,).

    Updates `recent_power` and the last row of `floor_history` in place.
    """
    frame_count, bin_count = power.shape
    smoothed = np.empty(bin_count)
    previous_power = np.empty((frame_count, bin_count))
    floor = np.full(bin_count, np.inf)
    average = np.zeros(bin_count)
    for t in range(frame_count):
        _average_neighbors(power[t], smoothed)
        for f in range(bin_count):
            previous_power[t, f] = recent_power[0, f]
            recent_power[0, f] += RECENT_POWER_RATE * (recent_power[1, f] - recent_power[0, f])
            recent_power[1, f] = smoothed[f]
            average[f] += smoothed[f] / FLOOR_AVERAGE_FRAMES
        if t % FLOOR_AVERAGE_FRAMES == FLOOR_AVERAGE_FRAMES - 1:
            _average_neighbors(average, smoothed)
            for f in range(bin_count):
                floor[f] = floor[f] if is_silent[t - 1] else min(floor[f], smoothed[f])
                average[f] = 0
    weights = np.zeros((frame_count, bin_count), F32)
    for f in range(bin_count):
        floor_history[-1, f] = floor[f]
        for call in range(len(floor_history)):
            floor[f] = min(floor[f], floor_history[call, f])
        floor[f] = floor[f] if floor[f] < np.inf else POWER_FLOOR
    for t in range(frame_count):
        for f in range(MIN_BIN_INDEX, bin_count):
            threshold = RECENT_POWER_FACTOR * previous_power[t, f] + NOISE_FLOOR_FACTOR * floor[f]
            weights[t, f] = max(1 - threshold / power[t, f], 0)
    return weights, floor


@jit_kernel
def _average_neighbors(power: Array, out: Array) -> None:
    """Write the moving average over three bins to `out`."""
    out[0] = (2 * power[0] + power[1]) / 3
    out[-1] = (2 * power[-1] + power[-2]) / 3
    for f in range(1, len(power) - 1):
        out[f] = (power[f - 1] + power[f] + power[f + 1]) / 3
