"""The online model of a room: its sources, their spatial covariances, and their tracks."""

import copy
from typing import NamedTuple

import numpy as np

from streambss._kernels.simd_tiles import F32, TILE_BINS
from streambss._util.state import Stateful
from streambss.audio import stft
from streambss.block import Array
from streambss.room import (
    activity,
    cacgmm,
    direct_path,
    gain_calibration,
    hermitian,
    permutation,
    wiener,
)
from streambss.room.counting import (
    MAX_SOURCES,
    SAME_DIRECTION_DISTANCE,
    SAME_TALKER_DISTANCE,
    SourceCounter,
)
from streambss.room.covariance_update import update_covariance
from streambss.room.features import FRAME_LENGTH_RATIO, compute_directions, select_microphones
from streambss.room.frame_buffer import FrameBuffer
from streambss.room.frame_reservoir import FrameReservoir, Segment
from streambss.room.noise import NoiseModel
from streambss.room.onsets import OnsetDetector
from streambss.room.scheduling import Steps, StepScheduler, run_steps
from streambss.room.tracks import TrackAssignment
from streambss.room.voice_features import SAME_VOICE_DISTANCE, VoiceFeatures

# Long frames overlap by half here, so a segment is half a second, and the buffer holds 8 s.
SEGMENT_FRAMES = 4
BUFFER_FRAMES = 64
# Learning advances by one step at this many evenly spaced samples of each segment, so a block of
# 10 ms runs at most two steps. Half as many delay a new talker's separation, by 2 dB at 4 to 7 s.
SEGMENT_STEPS = 100
# An analysis pass has no output to hurry, and more steps gave a moving talker a second track.
ANALYSIS_SEGMENT_STEPS = 50
# One step filters this many frames times tiles.
STEP_FRAME_TILES = 128
# A pass of a reinitialization has at most this many steps, and starts only if they fit.
MAX_PASS_STEPS = 14
# The model extends to 8 kHz. Speech has little power above that.
MAX_TILES = 16
# A segment is active if, in one frame, the power of this many bands has risen by this factor.
MIN_RISING_BANDS = 3
RISE_POWER_FACTOR = 5.0
BAND_BINS = 32

# The warm-up is the period after a source is added. It updates the covariances in every segment.
WARMUP_SEGMENTS = 15
WARMUP_UPDATE_FRAMES = 16
# After it they are updated in every second segment, and one segment late, so that a new source is
# detected before the others adapt to it.
STEADY_UPDATE_FRAMES = 8
# The extra updates at the end of a recording that ends in a warm-up.
FINAL_UPDATE_COUNT = 4
# A covariance's effective frame count is at most this, so that it follows small movements.
MEMORY_FRAMES = 80.0
# A new source discounts the others' frame counts by this factor, since they may have adapted to it.
NEW_SOURCE_DISCOUNT = 0.3
# An update moves about a third of the way to the optimum, so the prior is weighted by this factor.
PRIOR_WEIGHT_FACTOR = 0.3
# The weight of the prior that draws each bin's covariance towards those of its neighbours.
SMOOTHING_FRAMES = 1.0
# An initial covariance is the direct-path model plus this diagonal loading, for reverberation.
INITIAL_LOADING = 0.2

# Below 2 kHz the sources' covariances are similar, and a permutation that is learned from a few
# frames would persist. Those tiles are therefore reinitialized from the direct-path models, after
# these segments of the warm-up, and relearned in this many passes over the buffer.
REINITIALIZED_TILES = 4
REINITIALIZATION_SEGMENTS = (1, 3, 5, 9, WARMUP_SEGMENTS)
REINITIALIZATION_PASSES = 8
# Permutations are aligned when this many passes remain.
ALIGNMENT_REMAINING_PASSES = (3, 0)
# A source is reinitialized if the buffer holds this many of its frames, about a second of speech.
MIN_REINITIALIZATION_FRAMES = 8.0
# Two voices are compared once each has been active in this many frames.
MIN_VOICE_FRAMES = 12


class ActiveSources(NamedTuple):
    """The ids in use at one `SourceCounter.revision`, and their packed matrices."""

    revision: int
    ids: Array
    covariances: Array
    precisions: Array


class ModelSnapshot(Stateful):
    """A copy of what separation needs of a `SpatialModel`, which later learning leaves unchanged.

    Attributes
    ----------
    source_ids, covariances, precisions : ndarray
        As in `ActiveSources`.
    is_voice, labels, levels_db : ndarray
        One row for each source.
    membership : bool ndarray of shape (tracks, sources)
    reference_channels : ndarray of shape (tracks,)
    microphones, gains, noise
        As in `SpatialModel`.
    """

    resizable_attributes = (
        "source_ids",
        "covariances",
        "precisions",
        "is_voice",
        "labels",
        "levels_db",
        "membership",
    )

    def __init__(self, model: SpatialModel) -> None:
        _, ids, self.covariances, self.precisions = model.active_sources
        self.source_ids = ids
        self.is_voice = model.tracks.is_voice[ids]
        self.labels = model.tracks.get_labels(ids)
        self.levels_db = model.counter.statistics.levels_db[ids]
        self.membership = model.tracks.get_membership(ids)
        self.reference_channels = model.tracks.reference_channels[: len(self.membership)].copy()
        self.microphones = model.microphones
        self.gains = model.gains.copy()
        self.noise = copy.deepcopy(model.noise)


class SpatialModel(Stateful):
    """Learns the room from a stream, in segments of half a second.

    The update for a segment runs in steps while the next segment arrives. Until it ends, the other
    attributes are partly updated, and only `snapshot` is consistent.

    Attributes
    ----------
    snapshot : ModelSnapshot
        Replaced whenever an update ends.
    scheduler : StepScheduler
        Runs the updates.
    microphones : ndarray
        The indices of the modeled channels.
    covariances : ndarray of shape (MAX_SOURCES, tiles, microphones, microphones, TILE_BINS)
        The spatial covariances by source id, packed and of unit trace.
    frame_counts : ndarray of shape (MAX_SOURCES,)
        The effective number of frames in each covariance, at most `memory_frames`.
    gains : ndarray of shape (channels,)
        Applied to the input before it is modeled. They are constant once `is_calibrated`.
    reservoir : FrameReservoir or None
        If set, it collects a sample of the stream, from which `finalize_estimates` learns.
    is_counting : bool
        Whether the sources and their tracks may still change.
    """

    transient_attributes = ("microphones", "reservoir", "_active", "_window", "_hop_seconds")

    def __init__(
        self, channel_count: int, track_count: int, window: Array, samplerate: float
    ) -> None:
        self.microphones = select_microphones(channel_count)
        microphone_count = len(self.microphones)
        tile_count = min(-(-len(window) // (2 * TILE_BINS)), MAX_TILES)
        matrix_shape = (microphone_count, microphone_count, TILE_BINS)
        self._hop_seconds = len(window) / 2 / samplerate
        self._onset_detector = OnsetDetector(channel_count, len(window) // FRAME_LENGTH_RATIO)
        self.counter = SourceCounter(
            channel_count, microphone_count, self._onset_detector.bin_count
        )
        self.voices = VoiceFeatures(samplerate / len(window))
        self.tracks = TrackAssignment(track_count)
        self.noise = NoiseModel(tile_count)
        self.covariances = np.zeros((MAX_SOURCES, tile_count, *matrix_shape), F32)
        self.frame_counts = np.zeros(MAX_SOURCES)
        self.memory_frames = MEMORY_FRAMES
        self.is_counting = True
        self.gains = np.ones(channel_count, F32)
        self.is_calibrated = False
        # The working copy of a reinitialization, and the sources that it will replace.
        low_tile_count = min(tile_count, REINITIALIZED_TILES)
        self._low_covariances = np.zeros((MAX_SOURCES, low_tile_count, *matrix_shape), F32)
        self._is_reinitialized = np.zeros(MAX_SOURCES, bool)
        self._last_band_power = np.zeros(tile_count * TILE_BINS // BAND_BINS)
        self.scheduler = StepScheduler()
        self.start_stream(window)

    def __getstate__(self) -> object:
        self.scheduler.run_ahead()
        return super().__getstate__()

    def start_stream(self, window: Array) -> None:
        """Start another stream from the same room, with the analysis window `window`."""
        self.scheduler.finish_steps()
        self._window = window
        hop = len(window) // 2
        self.framer = stft.Framer(len(self.gains), SEGMENT_FRAMES * hop, hop)
        self._buffer = FrameBuffer(BUFFER_FRAMES, *self.covariances.shape[1:3])
        self.reservoir: FrameReservoir | None = None
        self._active: ActiveSources | None = None
        self.counter.start_stream()
        self._learned_frame_count = 0
        self._inactive_segment_count = 0
        self._remaining_passes = 0
        self._segments_since_addition = WARMUP_SEGMENTS
        self.snapshot = ModelSnapshot(self)

    @property
    def active_sources(self) -> ActiveSources:
        if not self._active or self._active.revision != self.counter.revision:
            ids = self.counter.source_ids
            covariances = self.covariances[ids]
            precisions = cacgmm.compute_precisions(covariances)
            self._active = ActiveSources(self.counter.revision, ids, covariances, precisions)
        return self._active

    def push_samples(self, samples: Array) -> int:
        """Learn from the first rows of (samples, channels), and return their count.

        They stop at the end of the segment, or where `snapshot` is replaced.
        """
        start, length = self.framer.buffer.row_count, self.framer.buffer.length
        stop = min(start + len(samples), length)
        step_count = ANALYSIS_SEGMENT_STEPS if self.reservoir else SEGMENT_STEPS
        last_step = stop * step_count // length
        for step in range(start * step_count // length + 1, last_step + 1):
            step_row = -(-step * length // step_count)
            if step_row <= stop and self._run_step(step_count - step):
                self.snapshot = ModelSnapshot(self)
                stop = step_row
        if (segment := self.framer.push_samples(samples[: stop - start])) is not None:
            self.scheduler.start_steps(self._process_segment(segment))
        return stop - start

    def _run_step(self, later_step_count: int) -> bool:
        """Run a step of the segment's update or of a pass, if any. Return whether that ended it."""
        if not self.scheduler.is_running:
            if not self._remaining_passes or later_step_count < MAX_PASS_STEPS:
                return False
            self.scheduler.start_steps(self._run_reinitialization_pass())
        if later_step_count:
            self.scheduler.run_step()
        else:
            self.scheduler.finish_steps()
        return not self.scheduler.is_running

    def finalize_estimates(self) -> None:
        """Complete all pending learning, with no bound on the work, as at the end of a file."""
        self.scheduler.finish_steps()
        if self.is_counting:
            run_steps(self._run_final_update())
        self.snapshot = ModelSnapshot(self)

    def _run_final_update(self) -> Steps[None]:
        self._initialize_source((yield from self.counter.update_sources()))
        self._update_onset_weights()
        if self.reservoir and self.reservoir.segments and self.counter.is_used.sum() > 1:
            self._replace_buffer(self.reservoir.concatenate_segments())
        is_warming_up = self._segments_since_addition < WARMUP_SEGMENTS
        if is_warming_up:
            self._start_reinitialization()
        while self._remaining_passes:
            yield from self._run_reinitialization_pass()
        for _ in range(FINAL_UPDATE_COUNT if is_warming_up else 0):
            yield from self._update_covariances()
        self._update_tracks()

    def _process_segment(self, samples: Array) -> Steps[None]:
        """Learn from (channels, samples): one segment, preceded by one hop of overlap."""
        hop = len(self._window) // 2
        if not self.is_calibrated:
            self._calibrate_gains(samples[:, hop:])
        samples = samples * self.gains[:, None]
        spectra = stft.compute_stft(samples[self.microphones], self._window, hop)
        directions, power = compute_directions(
            spectra, np.arange(len(self.microphones)), self.covariances.shape[1]
        )
        self._detect_activity(power)
        yield
        short_hop = hop // FRAME_LENGTH_RATIO
        onsets = self._onset_detector.find_onsets(
            samples[:, hop - short_hop :], directions, power, self.is_counting
        )
        onsets.levels_db[:] -= 20 * np.log10(self.gains)
        self.noise.update_estimate(self._onset_detector, self._window)
        revision = self.counter.revision
        yield
        new_id = yield from self.counter.add_onsets(onsets, self.is_counting)
        # Silence and stationary noise are not learned from, and evict nothing from the buffer.
        if self._inactive_segment_count > 1 and self.counter.revision == revision:
            return

        yield
        offsets = FRAME_LENGTH_RATIO * np.arange(-SEGMENT_FRAMES, 0)
        centers = self._onset_detector.frame_count + offsets
        self._buffer.append_frames(directions, power, centers)
        if self.reservoir:
            self.reservoir.add_segment(Segment(directions, power, centers, onsets))
        self._initialize_source(new_id)
        self._segments_since_addition += 1
        if self._segments_since_addition <= WARMUP_SEGMENTS:
            yield
            self._update_onset_weights()
            if self._segments_since_addition in REINITIALIZATION_SEGMENTS:
                self._start_reinitialization()
            yield from self._update_covariances(WARMUP_UPDATE_FRAMES)
        elif self._buffer.frame_count % (2 * SEGMENT_FRAMES) == 0:
            self._update_onset_weights(STEADY_UPDATE_FRAMES + SEGMENT_FRAMES)
            yield from self._update_covariances(STEADY_UPDATE_FRAMES, lag=SEGMENT_FRAMES)
        if self.is_counting:
            yield
            self._update_tracks()

    def _calibrate_gains(self, samples: Array) -> None:
        if (gains := gain_calibration.estimate_gains(samples)) is not None:
            self.gains[:] = gains
            self.is_calibrated = True

    def _detect_activity(self, power: Array) -> None:
        """Count the consecutive segments in which too few bands have risen in power."""
        band_power = power.reshape(SEGMENT_FRAMES, -1, BAND_BINS).sum(axis=2)
        previous_power = np.vstack([self._last_band_power, band_power[:-1]])
        self._last_band_power[:] = band_power[-1]
        rising_counts = (band_power > RISE_POWER_FACTOR * previous_power).sum(axis=1)
        is_active = rising_counts.max() >= MIN_RISING_BANDS
        self._inactive_segment_count = 0 if is_active else self._inactive_segment_count + 1

    def _update_tracks(self) -> None:
        """Merge at most one pair of nearby sources that are not two voices, and assign tracks."""
        counter, voices = self.counter, self.voices
        is_voice = voices.detect_voices(counter.statistics.vowel_counts)
        same_direction_pairs = counter.find_pairs(SAME_DIRECTION_DISTANCE)
        for pair in counter.find_pairs(SAME_TALKER_DISTANCE):
            if voices.active_frame_counts[pair].min() > MIN_VOICE_FRAMES and (
                voices.compute_distances(pair[0], np.array(pair[1:]))[0] < SAME_VOICE_DISTANCE
                if is_voice[pair].all()
                else pair in same_direction_pairs
            ):
                counter.merge_sources(*pair)
                break
        self.tracks.update_tracks(counter, voices, self.gains)

    def _update_onset_weights(self, frame_count: int | None = None) -> None:
        """Attribute the newest frames to sources, as far back as the counter still has onsets."""
        buffer = self._buffer
        indices = buffer.get_indices(frame_count)
        indices = indices[buffer.centers[indices] > self.counter.last_evicted_frame]
        if len(ids := self.counter.source_ids) and len(indices):
            weights = self.counter.interpolate_weights(buffer.centers[indices])
            buffer.onset_weights[indices[:, None], ids] = weights

    def _replace_buffer(self, segment: Segment) -> None:
        """Replace the buffer with a sample of the whole recording, and restart the warm-up."""
        self._buffer = FrameBuffer(len(segment.directions), *self.covariances.shape[1:3])
        self._buffer.append_frames(segment.directions, segment.power, segment.centers)
        weights = self.counter.interpolate_weights(segment.centers, segment.onsets)
        self._buffer.onset_weights[:, self.counter.is_used] = weights
        self._learned_frame_count = len(segment.directions)
        self._segments_since_addition = 0

    def _compute_initial_covariances(self, mask: Array) -> Array:
        model = direct_path.fit_model(self.counter.statistics.scatter[mask])
        covariances = model.compute_covariances(FRAME_LENGTH_RATIO, INITIAL_LOADING)
        return hermitian.normalize_trace(covariances[:, : self.covariances.shape[1]])

    def _initialize_source(self, new_id: int | None) -> None:
        """Initialize a new source, and the other recent ones, which have adapted to its signal."""
        if new_id is None:
            return
        counter = self.counter
        is_recent = counter.recent_soft_counts > counter.statistics.soft_counts / 2
        is_recent &= counter.is_used
        self.covariances[is_recent] = self._compute_initial_covariances(is_recent)
        self.frame_counts *= NEW_SOURCE_DISCOUNT * ~is_recent
        # Sources that were added moments apart may have swapped. An older one keeps its voice.
        may_be_swapped = self._segments_since_addition <= REINITIALIZATION_SEGMENTS[1]
        self.voices.reset_sources(is_recent if may_be_swapped else np.array([new_id]))
        self._buffer.onset_weights[:, new_id] = 0
        self._segments_since_addition = 0
        self._remaining_passes = 0

    def _start_reinitialization(self) -> None:
        is_used = self.counter.is_used
        min_frames = np.minimum(
            MIN_REINITIALIZATION_FRAMES, self.counter.statistics.soft_counts / 2
        )
        self._is_reinitialized[:] = is_used & (self._buffer.onset_weights.sum(axis=0) > min_frames)
        # A single source has no permutation ambiguity.
        is_needed = self._is_reinitialized.any() and is_used.sum() > 1
        self._remaining_passes = REINITIALIZATION_PASSES if is_needed else 0
        if is_needed:
            initial = self._compute_initial_covariances(self._is_reinitialized)
            self._low_covariances[is_used] = self.covariances[is_used, :REINITIALIZED_TILES]
            self._low_covariances[self._is_reinitialized] = initial[:, :REINITIALIZED_TILES]

    def _run_reinitialization_pass(self) -> Steps[None]:
        """Update the working copy from the whole buffer. The last pass adopts it."""
        ids = self.counter.source_ids
        low = self._low_covariances[ids]
        weights, estimate = yield from self._filter_buffer(
            self._buffer.get_indices(), low, cacgmm.compute_precisions(low)
        )
        has_frames = weights.sum(axis=0) > SMOOTHING_FRAMES
        updated = np.flatnonzero(self._is_reinitialized[ids] & has_frames)
        for k in updated.tolist():
            low[k] = _compute_next_covariance(low[k], estimate, k, 0)
        self._remaining_passes -= 1
        can_align = len(updated) > 1 and low.shape[1] > 1
        if can_align and self._remaining_passes in ALIGNMENT_REMAINING_PASSES:
            scores = yield from self._align_permutations(low, updated)
            if not self._remaining_passes:
                # A reinitialization can fail too, so each bin keeps the better of the two.
                current = self.covariances[ids, :REINITIALIZED_TILES]
                is_current_better = (yield from self._align_permutations(current, updated)) > scores
                low[:, 0] = np.where(is_current_better, current[:, 0], low[:, 0])
        self._low_covariances[ids] = low
        if not self._remaining_passes:
            mask = self._is_reinitialized
            self.covariances[mask, :REINITIALIZED_TILES] = self._low_covariances[mask]
            self._active = None

    def _align_permutations(self, covariances: Array, indices: Array) -> Steps[Array]:
        """Permute the first tile of the sources `indices` in place. Return each bin's score."""
        yield
        loudest = np.einsum("kbiif->i", covariances).argmax()
        routing = wiener.OutputRouting(
            np.eye(len(covariances), dtype=bool)[indices], np.full(len(indices), loudest)
        )
        _, estimate = yield from self._filter_buffer(
            self._buffer.get_indices(), covariances, cacgmm.compute_precisions(covariances), routing
        )
        pair_scores = yield from permutation.compute_scores(estimate.spectra)
        order, scores = permutation.find_permutations(pair_scores)
        first_tile = covariances[indices, 0]
        covariances[indices, 0] = np.take_along_axis(first_tile, order[:, None, None], axis=0)
        return scores

    def _update_covariances(self, frame_count: int | None = None, lag: int = 0) -> Steps[None]:
        """Learn covariances and voices from `frame_count` frames (or all), delayed by `lag`."""
        _, ids, covariances, precisions = self.active_sources
        indices = self._buffer.get_indices(frame_count, lag)
        if not (len(ids) and len(indices)):
            return
        yield
        weights, estimate = yield from self._filter_buffer(indices, covariances, precisions)
        stop = self._buffer.frame_count - lag
        is_new = np.arange(stop - len(indices), stop) >= self._learned_frame_count
        for k in np.flatnonzero(weights.sum(axis=0) > SMOOTHING_FRAMES).tolist():
            source_id = ids[k]
            past_count = self.frame_counts[source_id]
            covariance = _compute_next_covariance(covariances[k], estimate, k, past_count)
            self.covariances[source_id] = covariance
            total_count = past_count + weights[is_new, k].sum()
            self.frame_counts[source_id] = min(total_count, self.memory_frames)
            # A source with no voice features yet learns them from all of these frames.
            mask = is_new | (self.voices.active_frame_counts[source_id] == 0)
            if self.is_counting and mask.any():
                power = estimate.variances[mask] * self._buffer.power[indices[mask], None]
                active_count = weights[mask, k].sum()
                self.voices.add_frames(source_id, power[:, k], power.sum(axis=1), active_count)
            yield
        self._learned_frame_count = max(stop, self._learned_frame_count)
        self._active = None

    def _filter_buffer(
        self,
        indices: Array,
        covariances: Array,
        precisions: Array,
        routing: wiener.OutputRouting | None = None,
    ) -> Steps[tuple[Array, wiener.WienerEstimate]]:
        """Return the mixture weights and the estimate, in the tiles that `covariances` covers."""
        ids = self.counter.source_ids
        tile_count = covariances.shape[1]
        directions = self._buffer.directions[indices, :tile_count]
        power = self._buffer.power[indices, :tile_count]
        # Presence comes from the onsets alone, or one covariance could learn and keep two talkers.
        presence = activity.compute_presence(self._buffer.onset_weights[indices].take(ids, axis=1))
        presence[~presence.any(axis=1)] = 1
        likelihoods = cacgmm.compute_likelihoods(directions, precisions)
        source_activity = activity.estimate_activity(
            likelihoods, presence, self.tracks.is_voice[ids]
        )
        recent_power = np.zeros((len(ids), tile_count, TILE_BINS))
        estimates = []
        step_frames = STEP_FRAME_TILES // tile_count
        for frames in (slice(t, t + step_frames) for t in range(0, len(indices), step_frames)):
            yield
            estimate = wiener.filter_frames(
                directions[frames],
                power[frames],
                self.noise,
                covariances,
                activity.Activity(*(field[frames] for field in source_activity)),
                recent_power,
                self._hop_seconds,
                routing,
            )
            estimates.append(estimate)
        yield
        return source_activity.weights, wiener.combine_estimates(estimates)


def _compute_next_covariance(
    covariance: Array, estimate: wiener.WienerEstimate, index: int, past_frames: float
) -> Array:
    """Return the updated covariance of source `index`, which rests on `past_frames` so far.

    Smoothing and loading decrease with `past_frames`, or they would accumulate over the updates.
    """
    smoothing_frames = SMOOTHING_FRAMES * SEGMENT_FRAMES / (SEGMENT_FRAMES + float(past_frames))
    prior_frames = PRIOR_WEIGHT_FACTOR * float(past_frames) + smoothing_frames
    updated = update_covariance(
        covariance,
        estimate.observed[index],
        estimate.expected[index],
        prior_frames,
        smoothing_frames / prior_frames,
    )
    frame_count = len(estimate.variances)
    loading = hermitian.DIAGONAL_LOADING * frame_count / (frame_count + prior_frames)
    return hermitian.normalize_trace(updated, loading)
