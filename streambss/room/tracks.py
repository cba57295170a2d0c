"""The assignment of sources to output tracks, and each track's reference microphone."""

import numpy as np

from streambss._util.state import Stateful
from streambss.block import Array
from streambss.room.counting import MAX_SOURCES, MIN_PERSISTENT_SOFT_COUNT, SourceCounter
from streambss.room.merging import (
    LARGE_MARGIN_DB,
    NO_INDEX,
    SMALL_MARGIN_DB,
    SPAN_TOLERANCE_FRAMES,
    SourceRelations,
    find_overlapping_spans,
)
from streambss.room.voice_features import SAME_VOICE_DISTANCE, VoiceFeatures

# A source is confirmed at this fraction of the total soft count, so that in a long meeting a laugh
# from a slightly different position adds no track.
MIN_COUNT_FRACTION = 0.01
# About 3 s of speech suffices, however long the meeting.
SUFFICIENT_SOFT_COUNT = 10.0
# A source that is not a voice, or is active only with another, needs this many times as much.
DOUBTFUL_COUNT_FACTOR = 3.0
# Two sources whose active spans overlap are one talker, who leans back and forth, only within this
# voice distance. Otherwise `SAME_VOICE_DISTANCE` applies.
ALTERNATING_VOICE_DISTANCE = 0.8


class TrackAssignment(Stateful):
    """Gives each source a permanent track once it is confirmed.

    Attributes
    ----------
    track_count : int
    has_fixed_count : bool
        The user gave the number of talkers, so a noise source with no free track is discarded.
    source_tracks : ndarray of shape (MAX_SOURCES,)
        By source id: its track, or `NO_INDEX`. An unconfirmed source shares the track of its merge
        target, or of the nearest confirmed source.
    is_confirmed, is_voice : ndarray of shape (MAX_SOURCES,)
        By source id.
    is_overflow : ndarray of shape (MAX_SOURCES,)
        By source id: it shares a track only because none was free.
    reference_channels, nearest_channels : ndarray of shape (MAX_SOURCES,)
        By track: the channel at which it is imaged, and the one in which it is loudest.
    has_close_microphone : ndarray of shape (MAX_SOURCES,)
        By track: its nearest channel is a close microphone.
    """

    def __init__(self, track_count: int) -> None:
        self.track_count = track_count
        self.has_fixed_count = False
        self.source_tracks = np.full(MAX_SOURCES, NO_INDEX)
        self.is_confirmed = np.zeros(MAX_SOURCES, bool)
        self.is_overflow = np.zeros(MAX_SOURCES, bool)
        self.is_voice = np.ones(MAX_SOURCES, bool)
        self.reference_channels = np.zeros(MAX_SOURCES, int)
        self.nearest_channels = np.zeros(MAX_SOURCES, int)
        self.has_close_microphone = np.zeros(MAX_SOURCES, bool)
        # By source id: the source from which its talker appears to have moved.
        self._predecessors = np.full(MAX_SOURCES, NO_INDEX)
        # By source id: the first source of the same talker, which may be itself.
        self._primary_ids = np.arange(MAX_SOURCES)
        # By source id: the number, from 0, of a source that has overflowed.
        self._overflow_numbers = np.full(MAX_SOURCES, NO_INDEX)

    @property
    def used_tracks(self) -> Array:
        return np.unique(self.source_tracks[self.source_tracks != NO_INDEX])

    def get_membership(self, source_ids: Array) -> Array:
        """Return (tracks, sources): whether each track contains each source."""
        is_discarded = self.has_fixed_count & (self.is_overflow & ~self.is_voice)[source_ids]
        is_member = self.source_tracks[source_ids] == np.arange(self.track_count)[:, None]
        return np.asarray(is_member & ~is_discarded)

    def get_labels(self, source_ids: Array) -> Array:
        """Return each source's talker label: its track, or a higher one if the talker has none."""
        numbers = self._overflow_numbers[self._primary_ids[source_ids]]
        tracks = self.source_tracks[source_ids]
        return np.where(numbers == NO_INDEX, tracks, self.track_count + numbers)

    def update_labels(self) -> None:
        """Number the sources that have overflowed. Each keeps its number until it gets a track."""
        numbers = self._overflow_numbers
        numbers[~self.is_overflow] = NO_INDEX
        for source_id in np.flatnonzero(self.is_overflow & (numbers == NO_INDEX)):
            numbers[source_id] = np.setdiff1d(np.arange(MAX_SOURCES), numbers)[0]

    def update_tracks(self, counter: SourceCounter, voices: VoiceFeatures, gains: Array) -> None:
        """Assign new sources, and reassign those whose assignment no longer holds."""
        statistics = counter.statistics
        self.is_voice[:] = voices.detect_voices(statistics.vowel_counts)
        self._unassign_sources(~counter.is_used)
        orphan_ids = np.flatnonzero(~counter.is_used[self._primary_ids])
        self._primary_ids[orphan_ids] = orphan_ids
        if len(self.used_tracks) < self.track_count:
            # If a predecessor is active again, the two sources were two talkers.
            starts, ends = statistics.active_spans.T
            has_returned = ends[self._predecessors] > starts + SPAN_TOLERANCE_FRAMES
            has_returned &= self._predecessors != NO_INDEX
            self._unassign_sources(self.is_overflow | has_returned)
        # It takes a few seconds to show which talker has left their position.
        is_recent = statistics.soft_counts < SUFFICIENT_SOFT_COUNT
        self._unassign_sources(self.is_overflow & self.is_voice & is_recent)
        self._assign_sources(counter, voices, gains, counter.source_ids)

    def rebuild_tracks(self, counter: SourceCounter, voices: VoiceFeatures, gains: Array) -> None:
        """Assign all sources anew after a whole recording, and drop unused tracks if allowed."""
        ids = counter.source_ids
        self._unassign_sources(np.ones(MAX_SOURCES, bool))
        if not self.has_fixed_count:
            self.track_count = MAX_SOURCES
        # If there are too few tracks, voices have priority, by descending soft count.
        priority = np.lexsort([-counter.statistics.soft_counts[ids], ~self.is_voice[ids]])
        self._assign_sources(counter, voices, gains, ids[priority])
        self._sort_tracks(counter)
        if not self.has_fixed_count:
            self.track_count = max(len(self.used_tracks), 1)

    def _sort_tracks(self, counter: SourceCounter) -> None:
        """Renumber: by close microphone, then voices before noise, then by first activity."""
        ids, tracks = counter.source_ids, self.used_tracks
        membership = (self.source_tracks[ids] == tracks[:, None]) & self.is_confirmed[ids]
        source_starts = counter.statistics.active_spans[ids, 0]
        starts = np.where(membership, source_starts, np.inf).min(axis=1, initial=np.inf)
        is_noise = ~(membership & self.is_voice[ids]).any(axis=1)
        channels = np.where(self.has_close_microphone, self.nearest_channels, np.inf)[tracks]
        order = tracks[np.lexsort([starts, is_noise, channels])]
        new_indices = np.full(MAX_SOURCES + 1, NO_INDEX)  # The last element maps NO_INDEX.
        new_indices[order] = np.arange(len(order))
        self.source_tracks[:] = new_indices[self.source_tracks]
        self._predecessors[:] = NO_INDEX
        for array in self.reference_channels, self.nearest_channels, self.has_close_microphone:
            array[: len(order)] = array[order]
            array[len(order) :] = 0

    def _unassign_sources(self, selection: Array) -> None:
        self.source_tracks[selection] = self._predecessors[selection] = NO_INDEX
        self.is_confirmed[selection] = self.is_overflow[selection] = False

    def _find_established_sources(self, counter: SourceCounter, ids: Array) -> Array:
        """Return a mask of the sources in `ids` that have enough evidence for a track."""
        counts = counter.statistics.soft_counts[ids]
        is_doubtful = ~self.is_voice
        is_doubtful[counter.is_used] |= counter.find_dependent_sources()
        required = np.clip(
            MIN_COUNT_FRACTION * counts.sum(), MIN_PERSISTENT_SOFT_COUNT, SUFFICIENT_SOFT_COUNT
        ) * np.where(is_doubtful[ids], DOUBTFUL_COUNT_FACTOR, 1)
        has_evidence = (counts > required) & counter.is_direct[ids]
        return np.asarray(has_evidence | self.is_confirmed[ids] | (counts == counts.max()))

    def _assign_sources(
        self, counter: SourceCounter, voices: VoiceFeatures, gains: Array, ids: Array
    ) -> None:
        """Give every source a track. Those that come first in `ids` are confirmed first."""
        if not len(ids):
            return
        is_established = self._find_established_sources(counter, ids)
        relations = SourceRelations(counter, voices, gains, ids, is_established)
        close_microphones = np.full(MAX_SOURCES, NO_INDEX)
        close_microphones[ids] = relations.close_microphones
        for k in np.flatnonzero(is_established & ~self.is_confirmed[ids]).tolist():
            if relations.find_merge_target(k, np.flatnonzero(self.is_confirmed[ids])) == NO_INDEX:
                self._confirm_source(
                    ids[k], counter, voices, close_microphones, relations.is_muted[k]
                )

        confirmed_ids = np.flatnonzero(self.is_confirmed)
        confirmed_indices = np.flatnonzero(self.is_confirmed[ids])
        for k in np.flatnonzero(~self.is_confirmed[ids]).tolist():
            target_id = relations.find_merge_target(k, confirmed_indices)
            if target_id == NO_INDEX:
                target_id = confirmed_ids[counter.get_distances(ids[k], confirmed_ids).argmin()]
            self._join_talker(ids[k], target_id)
        self.update_labels()

        # In a compact array the first microphone stays the reference unless it is much weaker.
        # Among close microphones it has no such priority.
        has_close = (close_microphones[confirmed_ids] != NO_INDEX).any()
        margin_db = SMALL_MARGIN_DB if has_close else LARGE_MARGIN_DB
        for track in self.used_tracks:
            member_ids = confirmed_ids[self.source_tracks[confirmed_ids] == track]
            keys = [counter.statistics.soft_counts[member_ids], ~self.is_overflow[member_ids]]
            main_id = member_ids[np.lexsort(keys)[-1]]
            levels_db = relations.levels_db[ids == main_id][0]
            self._update_reference(track, levels_db, close_microphones[main_id], margin_db)

    def _join_talker(self, source_id: int, target_id: int) -> None:
        self.source_tracks[source_id] = self.source_tracks[target_id]
        self._primary_ids[source_id] = self._primary_ids[target_id]

    def _confirm_source(
        self,
        source_id: int,
        counter: SourceCounter,
        voices: VoiceFeatures,
        close_microphones: Array,
        is_muted: Array,
    ) -> None:
        """Assign a source to the same talker's track, or else to its own, or else as overflow."""
        other_ids = np.flatnonzero(self.is_confirmed)
        other_tracks = self.source_tracks[other_ids]
        self.is_confirmed[source_id] = True
        self._primary_ids[source_id] = source_id
        microphone = close_microphones[source_id]
        other_microphones = close_microphones[other_ids]
        voice_distances = voices.compute_distances(source_id, other_ids)
        spans = counter.statistics.active_spans
        active_tracks = other_tracks[find_overlapping_spans(spans)[source_id, other_ids]]
        is_idle = ~np.isin(other_tracks, active_tracks)
        may_have_moved = is_idle & (np.minimum(spans[other_ids, 0], spans[source_id, 0]) >= 0)
        max_distances = np.where(may_have_moved, SAME_VOICE_DISTANCE, ALTERNATING_VOICE_DISTANCE)
        is_same_talker = voice_distances < max_distances
        if microphone != NO_INDEX:
            is_same_talker &= np.isin(other_microphones, [NO_INDEX, microphone])
        # A track whose reference microphone is muted would lose this source.
        is_same_talker &= ~is_muted[other_microphones.clip(0)]

        free_tracks = np.setdiff1d(np.arange(self.track_count), other_tracks)
        # A voice may preempt a track of noise, or the track with its close microphone's index.
        preemptible_tracks = np.setdiff1d(other_tracks, other_tracks[self.is_voice[other_ids]])
        if microphone in other_tracks and microphone not in other_microphones:
            preemptible_tracks = np.array([microphone])

        if is_same_talker.any():
            best = np.where(is_same_talker, voice_distances, np.inf).argmin()
            self._join_talker(source_id, other_ids[best])
            self._predecessors[source_id] = other_ids[best] if may_have_moved[best] else NO_INDEX
        elif len(free_tracks) or (len(preemptible_tracks) and self.is_voice[source_id]):
            first_available = [*free_tracks, *preemptible_tracks][0]
            track = microphone if microphone in free_tracks else first_available
            preempted_ids = other_ids[other_tracks == track]
            self.is_overflow[preempted_ids] = True
            self._unassign_sources(preempted_ids[self.is_voice[preempted_ids]])
            self.source_tracks[source_id] = track
            self.has_close_microphone[track] = False
            self.reference_channels[track] = 0
        else:
            # Prefer, tenfold, a track whose talker has stopped.
            best = (voice_distances / (1 + 9 * is_idle)).argmin()
            self.source_tracks[source_id] = other_tracks[best]
            self.is_overflow[source_id] = True

    def _update_reference(
        self, track: int, levels_db: Array, close_microphone: int, margin_db: float
    ) -> None:
        """Choose a track's reference, with hysteresis, since a change alters the track's level."""
        deficit_db = levels_db.max() - levels_db[self.reference_channels[track]]
        if close_microphone != NO_INDEX:
            self.has_close_microphone[track] = True
            self.reference_channels[track] = close_microphone
        elif not self.has_close_microphone[track] and deficit_db > margin_db:
            self.reference_channels[track] = (
                levels_db > levels_db.max() - SMALL_MARGIN_DB
            ).argmax()
        is_close = self.has_close_microphone[track]
        nearest = self.reference_channels[track] if is_close else levels_db.argmax()
        self.nearest_channels[track] = nearest
