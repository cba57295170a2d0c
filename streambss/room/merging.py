"""Detection of close microphones, and of sources that duplicate a known one.

One talker produces several sources when a microphone is attenuated, muted, gated or compressed, or
has its own sample clock. Such a duplicate gets no track, and shares that of its merge target.
"""

import numpy as np

from streambss.block import Array
from streambss.room.candidates import MIN_NEW_SOURCE_DISTANCE
from streambss.room.counting import SAME_DIRECTION_DISTANCE, SAME_TALKER_DISTANCE, SourceCounter
from streambss.room.reverberation import MIN_MATCH_CORRELATION, normalize_features
from streambss.room.voice_features import VoiceFeatures, are_different_talkers

# A source's close microphone exceeds all the others by this level, after gain compensation.
# A quarter of the distance gives 12 dB.
CLOSE_MARGIN_DB = 6.0
# The end of a compact array can lead by 9 dB, so no other microphone may be within 25 cm.
MIN_CLOSE_DELAY_RADIANS_PER_BIN = 0.15
# A level difference that is significant even if the gains are unknown, as with a single source.
LARGE_MARGIN_DB = 9.0
# Microphones within this margin receive a source equally well.
SMALL_MARGIN_DB = 3.0
# A microphone this far below the loudest is muted, since its self-noise alone would be louder.
MUTED_MARGIN_DB = 45.0
# Two sources with one close microphone are two talkers only beyond this voice distance, and once
# both voices are known from this many frames, about 4 s.
MIN_SHARED_VOICE_DISTANCE = 2.0
MIN_SHARED_VOICE_FRAMES = 36
# Above this correlation of reverberation features, one source is a fragment of the other.
MIN_FRAGMENT_CORRELATION = 0.85
# The uncertainty of an active span, half a second, in short frames.
SPAN_TOLERANCE_FRAMES = 30
# No source, track or microphone.
NO_INDEX = -1


def find_overlapping_spans(active_spans: Array) -> Array:
    """Return (sources, sources): whether each of two sources was active after the other began."""
    ends_later = active_spans[:, None, 1] > active_spans[:, 0] + SPAN_TOLERANCE_FRAMES
    return np.asarray(ends_later & ends_later.T)


class SourceRelations:
    """The relations among the sources `source_ids`, whose order indexes all the arrays here.

    Parameters
    ----------
    counter : SourceCounter
    voices : VoiceFeatures
    gains : ndarray of shape (channels,)
        The calibration gains.
    source_ids : ndarray of shape (sources,)
    is_established : ndarray of shape (sources,)
        The sources whose levels are reliable enough to show the microphones' gains.

    Attributes
    ----------
    close_microphones : ndarray of shape (sources,)
        A channel index, or `NO_INDEX`.
    levels_db : ndarray of shape (sources, channels)
        The highest level in each channel among a source and its copies at other gains.
    is_muted : ndarray of shape (sources, channels)
    """

    def __init__(
        self,
        counter: SourceCounter,
        voices: VoiceFeatures,
        gains: Array,
        source_ids: Array,
        is_established: Array,
    ) -> None:
        statistics = counter.statistics
        self._counter = counter
        self._voices = voices
        self._source_ids = source_ids
        self._is_voice = voices.detect_voices(statistics.vowel_counts)[source_ids]
        features = normalize_features(statistics.reverberation_features[source_ids])
        self._correlations = features @ features.T
        self._spans_overlap = find_overlapping_spans(statistics.active_spans[source_ids])
        self._is_gain_copy = self._find_gain_copies()

        levels_db = statistics.levels_db[source_ids]
        self.levels_db = np.where(self._is_gain_copy[..., None], levels_db, -np.inf).max(axis=1)
        calibrated_db = levels_db + 20 * np.log10(gains)
        self._deficits_db = calibrated_db.max(axis=1, keepdims=True) - calibrated_db
        self.is_muted = self._deficits_db > MUTED_MARGIN_DB
        self.close_microphones = self._find_close_microphones(levels_db, is_established)

    def find_merge_target(self, index: int, target_indices: Array) -> int:
        """Return the id of the source, among `target_indices`, that source `index` duplicates.

        Return `NO_INDEX` if there is none. The first rule that matches any target decides, and
        the voice distance breaks ties.
        """
        source_id = self._source_ids[index]
        target_ids = self._source_ids[target_indices]
        correlations = self._correlations[index, target_indices]
        voice_distances = self._voices.compute_distances(source_id, target_ids)
        frame_counts = np.minimum(
            self._voices.frame_counts[source_id], self._voices.frame_counts[target_ids]
        )
        voices_differ = are_different_talkers(voice_distances, frame_counts)

        microphone = self.close_microphones[index]
        has_microphone = self.close_microphones[target_indices] != NO_INDEX
        shares_microphone = has_microphone & (self.close_microphones[target_indices] == microphone)
        is_fragment = shares_microphone | (has_microphone & (microphone == NO_INDEX))
        is_fragment &= (correlations > MIN_FRAGMENT_CORRELATION) & self._is_voice[index]
        is_second_talker = (
            voices_differ
            & (voice_distances > MIN_SHARED_VOICE_DISTANCE)
            & (frame_counts > MIN_SHARED_VOICE_FRAMES)
        )
        is_same_type = self._is_voice[target_indices] == self._is_voice[index]
        # A talker who leans is briefly a nearby source with another reverberation feature.
        counts = self._counter.statistics.soft_counts
        is_lean = (2 * counts[source_id] < counts[target_ids]) & (
            correlations < MIN_MATCH_CORRELATION
        )
        max_distances = np.where(is_lean, SAME_TALKER_DISTANCE, SAME_DIRECTION_DISTANCE)
        for matches in (
            self._is_gain_copy[index, target_indices] | is_fragment,
            shares_microphone & ~is_second_talker & is_same_type,
            (self._counter.get_distances(source_id, target_ids) < max_distances) & ~voices_differ,
            self._match_muted_copy(index, target_indices),
        ):
            if matches.any():
                return int(target_ids[np.where(matches, voice_distances, np.inf).argmin()])
        return NO_INDEX

    def _find_gain_copies(self) -> Array:
        """Return (sources, sources): whether two are one position before and after a gain change.

        A gain change preserves the reverberation feature and the delays. The diagonal is True.
        """
        has_span = self._counter.statistics.active_spans[self._source_ids, 0] >= 0
        is_copy = (self._correlations > MIN_MATCH_CORRELATION) & ~self._spans_overlap
        is_copy &= has_span & has_span[:, None]
        if np.triu(is_copy, 1).any():
            distances = self._counter.compute_gain_invariant_distances(self._source_ids)
            is_copy &= distances < MIN_NEW_SOURCE_DISTANCE
        return np.asarray(is_copy | np.eye(len(is_copy), dtype=bool))

    def _find_close_microphones(self, levels_db: Array, is_established: Array) -> Array:
        # Element [j, k]: source k shows the microphone gains that applied to source j.
        has_same_muting = (self.is_muted == self.is_muted[:, None]).all(axis=2)
        is_comparable = is_established & has_same_muting & ~self._is_gain_copy
        # A fragment of a larger source, such as a gate lets through, does not show the gains.
        counts = self._counter.statistics.soft_counts[self._source_ids]
        loudest = levels_db.argmax(axis=1)
        is_fragment = (self._correlations > MIN_FRAGMENT_CORRELATION) & (counts < counts[:, None])
        is_comparable &= ~(is_fragment & (loudest == loudest[:, None])).any(axis=0)
        # If the gains have changed, prefer the sources that were active in the same period.
        is_concurrent = is_comparable & self._spans_overlap & np.triu(self._is_gain_copy, 1).any()
        references = np.where(is_concurrent.any(axis=1)[:, None], is_concurrent, is_comparable)
        microphones = _find_dominant_channels(_remove_gains(levels_db, references), CLOSE_MARGIN_DB)
        min_delays = self._counter.get_min_delays(self._source_ids)
        microphones[min_delays < MIN_CLOSE_DELAY_RADIANS_PER_BIN] = NO_INDEX

        # Raw levels count only if one channel still leads after calibration, or if there is no
        # other source to compare with.
        has_one_loudest = (self._deficits_db < SMALL_MARGIN_DB).sum(axis=1) == 1
        uses_raw_levels = (has_one_loudest | ~is_comparable.any(axis=1)) & (microphones == NO_INDEX)
        raw_microphones = _find_dominant_channels(levels_db, LARGE_MARGIN_DB)
        microphones = np.where(uses_raw_levels, raw_microphones, microphones)
        copies_disagree = (self._is_gain_copy & (microphones != microphones[:, None])).any(axis=1)
        return np.where(copies_disagree, NO_INDEX, microphones)

    def _match_muted_copy(self, index: int, target_indices: Array) -> Array:
        """Return which targets source `index` may be, with more microphones muted."""
        muted = self.is_muted[index]
        target_muted = self.is_muted[target_indices]
        has_more_muted = (muted >= target_muted).all(axis=1) & (muted > target_muted).any(axis=1)
        loudest = self._deficits_db[index].argmin()
        is_audible = self._deficits_db[target_indices, loudest] < LARGE_MARGIN_DB
        # If the target's reference microphone is muted, its track would lose this source.
        has_reference = ~muted[self.close_microphones[target_indices].clip(0)]
        return np.asarray(has_more_muted & is_audible & has_reference)


def _remove_gains(levels_db: Array, references: Array) -> Array:
    """Compensate (sources, channels) levels for the gains that each source's `references` show."""
    centered_db = levels_db - levels_db.mean(axis=1, keepdims=True)
    # A microphone's gain is estimated as its level for the source that is furthest from it.
    gains_db = np.where(references[..., None], centered_db, centered_db[:, None]).min(axis=1)
    return np.asarray(centered_db - np.minimum(gains_db, centered_db))


def _find_dominant_channels(levels_db: Array, margin_db: float) -> Array:
    """Return each source's loudest channel if it leads by `margin_db`, or else `NO_INDEX`."""
    second_db, first_db = np.sort(levels_db, axis=1)[:, -2:].T
    return np.where(first_db - second_db > margin_db, levels_db.argmax(axis=1), NO_INDEX)
