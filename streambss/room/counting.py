"""Source counting: which spatial sources exist, estimated from a sliding buffer of onsets.

Each update first tests whether the most recently active source is two sources in one direction,
which their reverberation features distinguish. If not, it tests a candidate in another direction.
"""

from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from streambss._kernels.simd_tiles import F32, TILE_BINS
from streambss._util.state import Stateful
from streambss.block import Array
from streambss.room import cacgmm, candidates, direct_path, reverberation
from streambss.room.candidates import (
    MAJOR_COUNT_FRACTION,
    MIN_PRECEDENCE_RATIO,
    MIN_SOFT_COUNT,
    NEIGHBOR_DISTANCE,
    Clustering,
)
from streambss.room.onsets import Onsets
from streambss.room.reverberation import MIN_MATCH_CORRELATION, normalize_features
from streambss.room.scheduling import Steps

MAX_SOURCES = 32
# In onset frames: about 4 s of speech.
BUFFER_FRAMES = 128
UPDATE_INTERVAL_FRAMES = 24
# For this many updates after a source is added, both initializations of a candidate are tested.
FULL_SEARCH_UPDATES = 12
# After that one is tested, at this interval or whenever the reverberation feature is unfamiliar.
SEARCH_INTERVAL_UPDATES = 3
# A source with a lower dominance (see `candidates`) is removed as a reflection.
MIN_RETAINED_DOMINANCE = 0.15
# So is a minor source with a low precedence ratio, after this is added to both of its counts.
PRECEDENCE_PSEUDOCOUNT = 2.0
# Two sources within this spatial distance lie in one direction.
SAME_DIRECTION_DISTANCE = 0.22
# Two sources within this spatial distance are one talker if their voices match.
SAME_TALKER_DISTANCE = 0.35
# In short frames: the widths of the Gaussian that weights the onsets before and after a given time.
# The first is wider, because of reverberation.
LOOKBACK_FRAMES = 32
LOOKAHEAD_FRAMES = 16
# Statistics decay over about a minute of speech, so that they follow a slow movement.
MEMORY_SOFT_COUNT = 200.0
# A source with a lower soft count is removed once its onsets have left the buffer.
MIN_PERSISTENT_SOFT_COUNT = 1.2


class SourceStatistics(Stateful):
    """Statistics of the onsets, indexed by source id.

    Attributes
    ----------
    scatter : ndarray of shape (MAX_SOURCES, tiles, microphones, microphones, TILE_BINS)
        The input of `direct_path.fit_model`.
    soft_counts : ndarray of shape (MAX_SOURCES,)
        The sum of frame weight times mixture weight. Speech adds 3 to 5 per second.
    levels_db : ndarray of shape (MAX_SOURCES, channels)
        Relative to the loudest channel.
    active_spans : ndarray of shape (MAX_SOURCES, 2)
        The indices of the first and last frames that the source dominated, or -1.
    reverberation_features : ndarray of shape (MAX_SOURCES, feature size)
        Weighted sums.
    vowel_counts : ndarray of shape (MAX_SOURCES, 2)
        Of the frames that the source dominated: the vowel-like ones, and all.
    """

    def __init__(self, channel_count: int, microphone_count: int, tile_count: int) -> None:
        matrix_shape = (microphone_count, microphone_count, TILE_BINS)
        self.scatter = np.zeros((MAX_SOURCES, tile_count, *matrix_shape), F32)
        self.soft_counts = np.zeros(MAX_SOURCES)
        self.levels_db = np.zeros((MAX_SOURCES, channel_count))
        self.active_spans = np.full((MAX_SOURCES, 2), -1)
        feature_size = reverberation.get_feature_size(microphone_count)
        self.reverberation_features = np.zeros((MAX_SOURCES, feature_size), F32)
        self.vowel_counts = np.zeros((MAX_SOURCES, 2))


class _FittedSources(NamedTuple):
    """The direct-path model of the sources in use, and what is derived from it."""

    model: direct_path.DirectPathModel
    precisions: Array
    distances: Array


class SourceCounter(Stateful):
    """Adds, merges and removes sources, and allocates the ids that the other classes share.

    Attributes
    ----------
    is_used : ndarray of shape (MAX_SOURCES,)
    is_direct : ndarray of shape (MAX_SOURCES,)
        Whether each source passes the precedence test, which a reflection fails.
    statistics : SourceStatistics
        Of all the onsets up to the last update.
    revision : int
        Incremented whenever a source is added or removed.
    last_evicted_frame : int
        The index of the last frame that left the buffer.
    """

    transient_attributes = ("_fitted",)

    def __init__(self, channel_count: int, microphone_count: int, bin_count: int) -> None:
        tile_count = -(-bin_count // TILE_BINS)
        self.is_used = np.zeros(MAX_SOURCES, bool)
        self.is_direct = np.ones(MAX_SOURCES, bool)
        self.statistics = SourceStatistics(channel_count, microphone_count, tile_count)
        self.revision = 0
        self.last_evicted_frame = -2

        # Statistics of only the onsets that have left the buffer.
        self._past = SourceStatistics(channel_count, microphone_count, tile_count)
        self._past_nondominant_counts = np.zeros(MAX_SOURCES)
        self._past_run_starts = np.zeros((MAX_SOURCES, 2))

        # The buffer: one array for each field of `Onsets`.
        self._directions = np.zeros(
            (BUFFER_FRAMES, tile_count, 2, microphone_count, TILE_BINS), F32
        )
        self._bin_weights = np.zeros((BUFFER_FRAMES, tile_count, TILE_BINS), F32)
        self._frame_weights = np.zeros(BUFFER_FRAMES, F32)
        self._levels_db = np.zeros((BUFFER_FRAMES, channel_count))
        self._frame_indices = np.zeros(BUFFER_FRAMES, np.int64)
        self._is_vowel = np.zeros(BUFFER_FRAMES, bool)
        feature_size = reverberation.get_feature_size(microphone_count)
        self._reverberation_features = np.zeros((BUFFER_FRAMES, feature_size), F32)
        self._buffered_count = 0
        self._frames_since_update = 0
        self._updates_since_addition = 0

    @property
    def source_ids(self) -> Array:
        """The ids in use, in ascending order."""
        return self.is_used.nonzero()[0]

    @property
    def recent_soft_counts(self) -> Array:
        """The soft count of the buffered onsets, by source id."""
        return np.asarray(self.statistics.soft_counts - self._past.soft_counts)

    def interpolate_weights(self, frame_indices: Array, onsets: Onsets | None = None) -> Array:
        """Return the mean mixture weights, (frames, sources), of the onsets near given frames.

        `onsets` defaults to the buffered ones.
        """
        onsets = onsets or self._buffer
        start = np.searchsorted(onsets.frame_indices, frame_indices.min() - 3 * LOOKBACK_FRAMES)
        onsets = onsets.select_frames(slice(start, None))
        weights = candidates.estimate_sparse_weights(
            onsets, self._fitted.precisions, self._compute_presence(onsets)
        )
        lags = frame_indices[:, None] - onsets.frame_indices
        exponents = (lags / np.where(lags > 0, LOOKBACK_FRAMES, LOOKAHEAD_FRAMES)) ** 2
        min_exponents = exponents.min(axis=1, keepdims=True, initial=np.inf)
        kernel = np.exp(min_exponents - exponents) * onsets.frame_weights
        return np.asarray(kernel @ weights / (kernel.sum(axis=1, keepdims=True) + 1e-9))

    def get_distances(self, source_id: int, other_ids: Array) -> Array:
        """Return the spatial distance from one source to each of the others."""
        indices = np.searchsorted(self.source_ids, [source_id, *other_ids])
        return np.asarray(self._fitted.distances[indices[0], indices[1:]])

    def get_min_delays(self, source_ids: Array) -> Array:
        """Return each source's least delay from its loudest microphone to another, in rad/bin."""
        delays = self._fitted.model.delays[np.searchsorted(self.source_ids, source_ids)]
        return np.sort(np.abs(delays), axis=1)[:, 1]

    def compute_gain_invariant_distances(self, source_ids: Array) -> Array:
        """Return pairwise spatial distances that ignore the microphones' gains."""
        indices = np.searchsorted(self.source_ids, source_ids)
        distances = self._fitted.model.normalize_levels().compute_distances()
        return np.asarray(distances[np.ix_(indices, indices)])

    def find_dependent_sources(self) -> Array:
        """Return a mask of the sources that are mostly active with a larger neighbour."""
        features = self._get_unit_features(self.is_used)
        counts = self.statistics.soft_counts[self.is_used]
        is_concurrent = features @ features.T > MIN_MATCH_CORRELATION
        is_neighbor = self._fitted.distances < NEIGHBOR_DISTANCE
        return np.asarray((is_concurrent & is_neighbor & (counts > counts[:, None])).any(axis=1))

    def find_pairs(self, max_distance: float) -> list[list[int]]:
        """Return the pairs of ids within `max_distance`, each with the lower soft count first."""
        ids = self.source_ids.tolist()
        return [
            sorted([ids[j], ids[k]], key=self.statistics.soft_counts.__getitem__)
            for j, k in combinations(range(len(ids)), 2)
            if self._fitted.distances[j, k] < max_distance
        ]

    def merge_sources(self, source_id: int, target_id: int) -> None:
        """Merge a source into the target. Their reverberation features get equal weights."""
        mean_feature = self._get_unit_features([source_id, target_id]).mean(axis=0)
        target_norm = np.linalg.norm(self.statistics.reverberation_features[target_id])
        self._past.reverberation_features[target_id] = mean_feature * target_norm
        for statistics in self.statistics, self._past:
            statistics.scatter[target_id] += statistics.scatter[source_id]
            statistics.soft_counts[target_id] += statistics.soft_counts[source_id]
        self._remove_source(source_id)

    def start_stream(self) -> None:
        """Empty the buffer, and keep all the statistics as the past of a new stream."""
        current, past, is_used = self.statistics, self._past, self.is_used
        past.scatter[is_used] = current.scatter[is_used]
        past.soft_counts[:] = current.soft_counts
        past.levels_db[:] = current.levels_db
        past.reverberation_features[is_used] = current.reverberation_features[is_used]
        past.vowel_counts[:] = current.vowel_counts
        past.active_spans[:] = current.active_spans[:] = 0
        self._buffered_count = 0
        self._frames_since_update = 0

    def add_onsets(self, onsets: Onsets, is_counting: bool) -> Steps[int | None]:
        """Buffer onsets and, if `is_counting`, learn from them. Return any new source's id."""
        added_count = len(onsets.directions)
        previous = self._buffer
        evicted_count = max(self._buffered_count + added_count - BUFFER_FRAMES, 0)
        if evicted_count:
            if is_counting:
                self._accumulate_past(previous.select_frames(slice(evicted_count)))
                yield
            self.last_evicted_frame = int(previous.frame_indices[evicted_count - 1])
        self._buffered_count += added_count - evicted_count
        for field, old, new in zip(self._buffer, previous, onsets, strict=True):
            field[:] = np.concatenate([old[evicted_count:], new])
        self._frames_since_update += added_count
        is_due = self._frames_since_update >= UPDATE_INTERVAL_FRAMES or not self.is_used.any()
        return (yield from self.update_sources()) if is_counting and is_due else None

    def update_sources(self) -> Steps[int | None]:
        """Refit the sources to the buffer, and test for another. Return its id, if there is one."""
        if not self._buffered_count:
            return None
        yield
        onsets = self._buffer
        self._frames_since_update = 0
        new_id = None if self.is_used.any() else self._add_source()
        ids = self.source_ids
        presence = self._compute_presence(onsets)
        weights, scatter = candidates.cluster_onsets(onsets, self._fitted.precisions, presence)
        if new_id is None and not self.is_used.all():
            yield
            clustering = self._split_latest_source(onsets, weights)
            clustering = clustering or (yield from self._test_candidate(onsets, presence, scatter))
            yield
            if clustering:
                new_id = self._add_source()
                ids = np.append(ids, new_id)
                weights, scatter = clustering
        self._combine_statistics(self.statistics, ids, onsets, Clustering(weights, scatter))
        vars(self).pop("_fitted", None)
        yield

        counts = self.statistics.soft_counts[ids]
        run_starts = candidates.count_run_starts(self._is_run_start, weights)
        observed, expected = (self._past_run_starts[ids] + run_starts).T
        is_minor = counts < MAJOR_COUNT_FRACTION * counts.max()
        expected *= is_minor | np.isin(ids, self.find_pairs(NEIGHBOR_DISTANCE))
        self.is_direct[ids] = observed >= MIN_PRECEDENCE_RATIO * expected
        if new_id is None and len(ids) > 1:
            nondominant = self._past_nondominant_counts[ids] + _count_nondominant(onsets, weights)
            lacks_dominance = nondominant > (1 - MIN_RETAINED_DOMINANCE) * counts
            required_starts = MIN_PRECEDENCE_RATIO * (expected + PRECEDENCE_PSEUDOCOUNT)
            lacks_precedence = is_minor & (observed + PRECEDENCE_PSEUDOCOUNT < required_starts)
            self._prune_sources(ids, ids[lacks_dominance | lacks_precedence])
        return new_id

    @property
    def _buffer(self) -> Onsets:
        """Views of the buffered onsets, oldest first."""
        return Onsets(
            self._directions,
            self._bin_weights,
            self._frame_weights,
            self._levels_db,
            self._frame_indices,
            self._is_vowel,
            self._reverberation_features,
        ).select_frames(slice(self._buffered_count))

    @property
    def _is_run_start(self) -> Array:
        """Whether each buffered frame starts a run of consecutive onset frames."""
        return np.asarray(np.diff(self._buffer.frame_indices, prepend=self.last_evicted_frame) > 1)

    @cached_property
    def _fitted(self) -> _FittedSources:
        model = direct_path.fit_model(self.statistics.scatter[self.is_used])
        distances = model.compute_distances() if self.is_used.sum() > 1 else np.zeros((1, 1))
        precisions = cacgmm.compute_precisions(model.compute_covariances())
        return _FittedSources(model, precisions, distances)

    def _get_unit_features(self, selection: Array | list[int]) -> Array:
        return normalize_features(self.statistics.reverberation_features[selection])

    def _compute_presence(self, onsets: Onsets) -> Array:
        """Return (frames, sources): 1, or less where a neighbour's reverberation fits better."""
        if not self.find_pairs(NEIGHBOR_DISTANCE):
            return np.ones((len(onsets.frame_indices), len(self.source_ids)), F32)
        features = self._get_unit_features(self.is_used)
        distances = self._fitted.distances
        scores = (onsets.reverberation_features @ features.T).clip(0)
        scores += reverberation.FRAME_CORRELATION_FLOOR
        # Where the direction is informative, a neighbour must score twice as high to compete.
        competition = np.where(
            distances < SAME_DIRECTION_DISTANCE, 1, (distances < NEIGHBOR_DISTANCE) / 2
        )
        competition *= features @ features.T < MIN_MATCH_CORRELATION
        competing_scores = (scores[:, None] * competition).max(axis=2)
        return np.asarray(scores / np.maximum(competing_scores, scores), F32)

    def _add_source(self) -> int:
        source_id = int(self.is_used.argmin())
        self.is_used[source_id] = True
        self.revision += 1
        self._updates_since_addition = 0
        self._past.active_spans[source_id] = -1
        for array in (
            self.statistics.scatter,
            self._past.scatter,
            self._past.soft_counts,
            self._past.reverberation_features,
            self._past.vowel_counts,
            self._past_nondominant_counts,
            self._past_run_starts,
        ):
            array[source_id] = 0
        return source_id

    def _remove_source(self, source_id: int) -> None:
        self.is_used[source_id] = False
        self.revision += 1
        del self._fitted

    def _split_latest_source(self, onsets: Onsets, weights: Array) -> Clustering | None:
        """As `_test_candidate`, in the direction of the most recently active source."""
        ids = self.source_ids
        latest = weights[-UPDATE_INTERVAL_FRAMES:].sum(axis=0).argmax()
        frames = np.flatnonzero(weights[:, latest] > 0.5)
        past_feature = self._past.reverberation_features[ids[latest]]
        is_new = reverberation.find_new_source_frames(
            onsets.reverberation_features[frames],
            onsets.frame_indices[frames],
            past_feature * (self._past.soft_counts[ids[latest]] > MIN_PERSISTENT_SOFT_COUNT),
            self.statistics.reverberation_features[np.delete(ids, latest)],
        )
        if is_new is None:
            return None
        new_frames = frames[is_new]
        new_feature = _pool_features(onsets.reverberation_features[new_frames])[0]
        past_feature -= (past_feature @ new_feature) * new_feature  # In place.
        presence = np.column_stack([self._compute_presence(onsets), np.zeros(len(weights), F32)])
        presence[new_frames, latest] = 0
        presence[new_frames, -1] = 1
        precisions = self._fitted.precisions[[*range(len(ids)), latest]]
        return candidates.cluster_onsets(onsets, precisions, presence)

    def _test_candidate(
        self, onsets: Onsets, presence: Array, scatter: Array
    ) -> Steps[Clustering | None]:
        """Return the clustering with a new source last, or None if there is no new source."""
        self._updates_since_addition += 1
        update_count = self._updates_since_addition
        initializations: list[candidates.Initialization] = ["worst_fit", "newest"]
        if update_count > FULL_SEARCH_UPDATES:
            newest = _pool_features(onsets.reverberation_features[-UPDATE_INTERVAL_FRAMES:])
            correlation = (self._get_unit_features(self.is_used) @ newest.T).max()
            if correlation > MIN_MATCH_CORRELATION and update_count % SEARCH_INTERVAL_UPDATES:
                return None
            initializations = [initializations[update_count % 2]]
        known = candidates.KnownSources(
            scatter, self._past.scatter[self.is_used], self._past.soft_counts[self.is_used]
        )
        yield
        return (
            yield from candidates.find_new_source(
                onsets, self._is_run_start, presence, known, initializations
            )
        )

    def _combine_statistics(
        self, out: SourceStatistics, ids: Array, onsets: Onsets, clustering: Clustering
    ) -> None:
        """Write the past statistics plus those of `onsets` to `out`, which may be the past."""
        past = self._past
        weights, scatter = clustering
        dominant_weights = weights.T**4 * onsets.frame_weights
        past_weights = past.soft_counts[ids, None].clip(max=MEMORY_SOFT_COUNT)
        level_sums = past_weights * past.levels_db[ids] + dominant_weights @ onsets.levels_db
        total_weights = past_weights + dominant_weights.sum(axis=1, keepdims=True) + 1e-30
        out.levels_db[ids] = level_sums / total_weights
        out.soft_counts[ids] = past.soft_counts[ids] + onsets.frame_weights @ weights
        out.scatter[ids] = past.scatter[ids] + scatter
        features = weights.T**2 @ onsets.reverberation_features
        out.reverberation_features[ids] = past.reverberation_features[ids] + features
        out.vowel_counts[ids] = past.vowel_counts[ids] + _count_vowels(onsets, weights)
        out.active_spans[ids] = _extend_spans(past.active_spans[ids], onsets, weights)

    def _accumulate_past(self, evicted: Onsets) -> None:
        """Add the onsets that leave the buffer to the past statistics, with forgetting."""
        ids, past = self.source_ids, self._past
        presence = self._compute_presence(evicted)
        clustering = candidates.cluster_onsets(evicted, self._fitted.precisions, presence)
        weights = clustering.weights
        counts = past.soft_counts[ids] + evicted.frame_weights @ weights
        decay = np.exp((past.soft_counts[ids] - counts) / MEMORY_SOFT_COUNT).astype(F32)
        past.scatter[ids] *= decay.reshape(-1, 1, 1, 1, 1)
        past.reverberation_features[ids] *= decay[:, None]
        self._combine_statistics(past, ids, evicted, clustering)
        self._past_run_starts[ids] += candidates.count_run_starts(self._is_run_start, weights)
        self._past_nondominant_counts[ids] += _count_nondominant(evicted, weights)

    def _prune_sources(self, ids: Array, reflection_ids: Array) -> None:
        """Merge one pair of duplicates, or else remove one reflection or one transient source."""
        for pair in self.find_pairs(SAME_DIRECTION_DISTANCE):
            if np.dot(*self._get_unit_features(pair)) > MIN_MATCH_CORRELATION:
                self.merge_sources(*pair)
                return
        counts = self.statistics.soft_counts
        smallest_id = ids[counts[ids].argmin()]
        if len(reflection_ids):
            self._remove_source(reflection_ids[counts[reflection_ids].argmin()])
        elif self.recent_soft_counts[smallest_id] < MIN_SOFT_COUNT and (
            counts[smallest_id] < MIN_PERSISTENT_SOFT_COUNT or self.is_used.all()
        ):
            self._remove_source(smallest_id)


def _pool_features(features: Array) -> Array:
    """Return the unit-norm sum, (1, feature size), of some frames' reverberation features."""
    return normalize_features(features.sum(axis=0, keepdims=True))


def _count_vowels(onsets: Onsets, weights: Array) -> Array:
    """Return each source's counts of vowel-like and of all dominated frames, (sources, 2)."""
    dominated = weights.T**10
    return np.column_stack([dominated @ onsets.is_vowel, dominated.sum(axis=1)])


def _count_nondominant(onsets: Onsets, weights: Array) -> Array:
    """Return the part of each soft count that is lost with the weights to the fourth power."""
    return np.asarray(onsets.frame_weights @ (weights - weights**4))


def _extend_spans(spans: Array, onsets: Onsets, weights: Array) -> Array:
    """Return `spans`, (sources, 2), extended to the frames that each source dominates."""
    spans = spans.copy()
    # A frame or two may be misattributed, so only three consecutive frames count.
    is_dominant = ndimage.minimum_filter1d(weights.T, 3, mode="constant") > 0.9
    for span, mask in zip(spans, is_dominant, strict=True):
        if len(frame_indices := onsets.frame_indices[mask]):
            if span[0] < 0:
                span[0] = frame_indices[0]
            span[1] = frame_indices[-1]
    return spans
