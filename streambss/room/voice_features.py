"""Long-term voice features: whether a source is a voice, and whether two are the same talker."""

import numpy as np
from scipy import fft

from streambss._util.state import Stateful
from streambss.block import Array
from streambss.room.counting import MAX_SOURCES
from streambss.room.features import POWER_FLOOR

# Pitch is estimated from the harmonics below 1.2 kHz. A bin of a long frame is about 4 Hz.
HARMONIC_BINS = 320
MIN_PITCH_HZ = 65
MAX_PITCH_HZ = 400
# The size of the pitch histogram.
PITCH_SEMITONES = 32
# The bands of the spectral envelope, from 250 Hz to 8 kHz.
BAND_EDGE_BINS = np.geomspace(64, 2048, 21).round().astype(int)
# The voicing score is the fraction of vowel-like onsets times the mean pitch salience. Speech gives
# 0.05 to 0.25, and kitchen noise with leakage from speech 0.01 to 0.05.
MIN_VOICING_SCORE = 0.05
# A higher salience is no further evidence: leakage into a quiet source can reach 0.7.
MAX_PITCH_SALIENCE = 0.3
# The differences that each make a voice distance of 1: in pitch (semitones), in the envelope (dB)
# and in its slope (dB per band). Among eight voices, different ones were at least 1.3 apart, and
# six of seven talkers who moved were within 1 of themselves.
DISTANCE_SCALES = (2.0, 5.0, 3.2)
# The distance to a source that has no features yet.
UNKNOWN_VOICE_DISTANCE = 10.0
# One talker's voice at two positions is within this distance.
SAME_VOICE_DISTANCE = 1.1
# In 95% of cases, one talker in two rooms is within BASE + SAMPLING / sqrt(frames).
BASE_VOICE_DISTANCE = 0.9
SAMPLING_VOICE_DISTANCE = 6.5
# That test needs more frames than this.
MIN_TEST_FRAMES = 6


class VoiceFeatures(Stateful):
    """Accumulates features by source id, from long frames whose bins are `bin_hz` apart.

    Attributes
    ----------
    pitch_histograms : ndarray of shape (MAX_SOURCES, PITCH_SEMITONES)
        Weighted by salience, the height of the pitch's peak in the autocorrelation.
    envelopes : ndarray of shape (MAX_SOURCES, bands)
        Sums of normalized spectral envelopes.
    frame_counts, active_frame_counts : ndarray of shape (MAX_SOURCES,)
        The weight of the frames in those sums, and of all frames in which the source was active.
    """

    transient_attributes = ("_bin_hz",)

    def __init__(self, bin_hz: float) -> None:
        self._bin_hz = bin_hz
        self.pitch_histograms = np.zeros((MAX_SOURCES, PITCH_SEMITONES))
        self.envelopes = np.zeros((MAX_SOURCES, len(BAND_EDGE_BINS) - 1))
        self.frame_counts = np.zeros(MAX_SOURCES)
        self.active_frame_counts = np.zeros(MAX_SOURCES)

    def reset_sources(self, selection: Array) -> None:
        for array in (
            self.pitch_histograms,
            self.envelopes,
            self.frame_counts,
            self.active_frame_counts,
        ):
            array[selection] = 0

    def add_frames(
        self, source_id: int, power: Array, total_power: Array, active_frame_count: float
    ) -> None:
        """Add a source's `power`, given that of all sources: (frames, tiles, TILE_BINS)."""
        self.active_frame_counts[source_id] += active_frame_count
        # Where other sources dominate below 1 kHz, their leakage would be taken for this pitch.
        fractions = power[:, :2].sum(axis=(1, 2)) / total_power[:, :2].sum(axis=(1, 2))
        is_dominant = fractions > 0.5
        if not is_dominant.any():
            return
        power = power[is_dominant].reshape(is_dominant.sum(), -1)
        padding = (0, 0), (0, BAND_EDGE_BINS[-1] - power.shape[1])
        magnitude = np.sqrt(np.pad(power, padding) + POWER_FLOOR)
        harmonics = magnitude[:, :HARMONIC_BINS]
        # Pauses and decays describe the room rather than the voice.
        weights = fractions[is_dominant] ** 4
        levels = harmonics.sum(axis=1)
        weights = weights * (levels > 0.5 * np.average(levels, weights=weights))

        lag_count = 8 * HARMONIC_BINS
        autocorrelation = fft.irfft(harmonics, lag_count)
        pitches_hz = np.geomspace(MIN_PITCH_HZ, MAX_PITCH_HZ, 4 * PITCH_SEMITONES)
        lags = (lag_count * self._bin_hz / pitches_hz).round().astype(int) % lag_count
        salience = autocorrelation[:, lags] / autocorrelation[:, :1]
        self.pitch_histograms[source_id] += np.bincount(
            salience.argmax(axis=1) // 4, weights * salience.max(axis=1).clip(0), PITCH_SEMITONES
        )
        band_sums = np.add.reduceat(magnitude, BAND_EDGE_BINS[:-1], axis=1)
        bands = np.sqrt(band_sums / np.diff(BAND_EDGE_BINS))
        self.envelopes[source_id] += weights @ (bands / bands.sum(axis=1, keepdims=True))
        self.frame_counts[source_id] += weights.sum()

    def detect_voices(self, vowel_counts: Array) -> Array:
        """Return whether each source id is a voice, given `SourceStatistics.vowel_counts`.

        The pseudocounts make a source a voice until there is evidence against it.
        """
        vowel_fraction = (vowel_counts[:, 0] + 4) / (vowel_counts[:, 1] + 10)
        frame_counts = self.frame_counts + 1 + self.active_frame_counts / 100
        salience = (self.pitch_histograms.sum(axis=1) + 0.3) / frame_counts
        return np.asarray(
            vowel_fraction * salience.clip(max=MAX_PITCH_SALIENCE) > MIN_VOICING_SCORE
        )

    def compute_distances(self, source_id: int, other_ids: Array) -> Array:
        """Return the voice distance from one source to each of the others."""
        ids = np.append(other_ids, source_id)
        cdfs = self.pitch_histograms[ids].cumsum(axis=1) + 1e-9
        cdfs /= cdfs[:, -1:]
        pitch_distance = np.abs(cdfs[:-1] - cdfs[-1]).sum(axis=1)  # The earth mover's distance.
        envelopes_db = 40 * np.log10(self.envelopes[ids] + 1e-9)
        difference_db = envelopes_db[:-1] - envelopes_db[-1]
        components = np.column_stack(
            [pitch_distance, difference_db.std(axis=1), np.diff(difference_db).std(axis=1)]
        )
        distances = np.linalg.norm(components / DISTANCE_SCALES, axis=1)
        has_features = np.minimum(self.frame_counts[other_ids], self.frame_counts[source_id]) > 0
        return np.where(has_features, distances, UNKNOWN_VOICE_DISTANCE)


def are_different_talkers(distances: Array, frame_counts: Array) -> Array:
    """Return which voice distances are significant, given the frames that they rest on."""
    thresholds = BASE_VOICE_DISTANCE + SAMPLING_VOICE_DISTANCE / np.sqrt(frame_counts.clip(1))
    return np.asarray((frame_counts > MIN_TEST_FRAMES) & (distances > thresholds))
