"""The signal path from the microphones to the tracks: STFT, Wiener filter and overlap-add."""

from typing import NamedTuple

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss._kernels.simd_tiles import F32, TILE_BINS
from streambss._util.state import Stateful
from streambss.audio import stft
from streambss.audio.voice_activity import NO_SPEECH, VoiceActivityDetector, compute_frame_powers
from streambss.block import Array
from streambss.room import wiener
from streambss.room.activity import ActivityTracker
from streambss.room.counting import MAX_SOURCES
from streambss.room.features import compute_directions
from streambss.room.spatial_model import ModelSnapshot
from streambss.room.turns import TurnDetector

# Bins above the model's range take their gain from this many of its highest tiles.
EXTRAPOLATION_TILES = 4
# A talker with a lower mixture weight is not speaking: the track holds leakage or noise.
MIN_SPEAKING_WEIGHT = 0.2


class LabeledSamples(NamedTuple):
    """Output `samples`, and their `speech` labels as in `Block`: each (samples, outputs)."""

    samples: Array
    speech: Array


class WienerSeparator(Stateful):
    """Applies a `ModelSnapshot` to a stream, with a latency of ``len(windows.synthesis) - 1``.

    The output is the tracks or, with `dropped_tracks`, the input channels minus those tracks.
    Only tracks are labelled with speech.

    Attributes
    ----------
    track_power, error_power : ndarray of shape (tracks,)
        The sums so far of each track's power, and of its posterior variance.
    """

    transient_attributes = ("output_count", "_windows", "_dropped_tracks", "_hop_seconds")

    def __init__(
        self,
        model: ModelSnapshot,
        windows: stft.StftWindows,
        samplerate: float,
        dropped_tracks: tuple[int, ...] | None,
    ) -> None:
        channel_count = len(model.gains)
        tile_count = model.covariances.shape[1]
        track_count = len(model.membership)
        analysis, synthesis, hop = windows
        self.output_count = track_count if dropped_tracks is None else channel_count
        self._windows = windows
        self._dropped_tracks = dropped_tracks
        self._hop_seconds = hop / samplerate
        self.framer = stft.Framer(channel_count, hop, len(analysis) - hop)
        self.turns = TurnDetector(track_count, samplerate, hop, hop - len(synthesis) // 2)
        self.track_power = np.zeros(track_count)
        self.error_power = np.zeros(track_count)
        self._activity_tracker = ActivityTracker(tile_count, self._hop_seconds)
        self._recent_power = np.zeros((MAX_SOURCES, tile_count, TILE_BINS))
        self._overlap_adder = stft.OverlapAdder(self.output_count, windows)
        self._last_hop = np.zeros((hop, self.output_count))
        self._voice_activity = VoiceActivityDetector(
            self.output_count, self._hop_seconds, has_shared_noise=True
        )
        self._last_labels = np.full((1, self.output_count), NO_SPEECH, np.int8)
        # A hop is completed by the frame that starts there, which may be centred a hop after it.
        lag_frames = len(synthesis) // (2 * hop) - 1
        self._pending_talkers = np.full((lag_frames, track_count), NO_SPEECH, np.int8)

    def push_samples(self, samples: Array, model: ModelSnapshot) -> LabeledSamples:
        """Separate (samples, channels) with the current `model`, and return as many samples."""
        start, hop = self.framer.buffer.row_count + 1, self._windows.hop_samples
        output, labels = self._last_hop, self._last_labels
        if (blocks := self.framer.push_samples(samples)) is not None:
            mixture = stft.compute_stft(blocks, self._windows.analysis, hop)
            spectra, output_indices, talkers = self._separate_frames(mixture, model)
            completed = self._overlap_adder.push_spectra(spectra, output_indices)
            output = np.concatenate([output, completed.T])
            labels = np.concatenate([labels, self._label_hops(completed, talkers)])
            if self._dropped_tracks is not None:
                output[hop:] += self.framer.dc_offset
            self._last_hop, self._last_labels = output[-hop:].copy(), labels[-1:].copy()
        rows = slice(start, start + len(samples))
        return LabeledSamples(output[rows], labels.repeat(hop, axis=0)[rows])

    def _label_hops(self, completed: Array, talkers: Array) -> Array:
        """Keep the `talkers` of the hops that are loud enough in (outputs, samples).

        A long frame shows who is speaking, but would blur the end of their speech.
        """
        if self._dropped_tracks is not None:
            return np.full((len(talkers), self.output_count), NO_SPEECH, np.int8)
        powers = compute_frame_powers(np.ascontiguousarray(completed), self._windows.hop_samples)
        is_active = self._voice_activity.push_frames(powers)
        talkers = np.concatenate([self._pending_talkers, talkers])
        self._pending_talkers[:] = talkers[len(powers) :]
        return np.where(is_active, talkers[: len(powers)], NO_SPEECH)

    def _separate_frames(self, mixture: Array, model: ModelSnapshot) -> tuple[Array, Array, Array]:
        """Separate (frames, channels, bins).

        Returns
        -------
        spectra : ndarray of shape (frames, len(output_indices), bins)
        output_indices : ndarray
            The outputs that are not zero.
        talkers : ndarray of shape (frames, tracks)
            The label of each track's dominant talker, or `NO_SPEECH`.
        """
        ids = model.source_ids
        weights = np.zeros((len(mixture), len(model.membership)))
        powers = np.zeros_like(weights)
        # Until a source is found, the first track is the first channel.
        output_indices = np.arange(1 if self._dropped_tracks is None else self.output_count)
        spectra = mixture[:, : len(output_indices)]
        talkers = np.zeros(weights.shape, np.int8)
        if len(ids):
            track_membership = model.membership
            tracks = np.flatnonzero(track_membership.any(axis=1))
            membership = track_membership[tracks]
            references = model.reference_channels[tracks]
            if self._dropped_tracks is not None:
                # After the tracks, also estimate the dropped sources' image in every channel.
                is_dropped = track_membership[list(self._dropped_tracks)].any(axis=0)
                membership = np.vstack([membership, np.tile(is_dropped, (self.output_count, 1))])
                references = np.append(references, output_indices)
            source_weights, images, error_power = self._estimate_images(
                mixture, model, membership, references
            )
            modeled = images[:, : len(tracks), : self._recent_power[0].size].view(F32)
            powers[:, tracks] = np.einsum("tnf,tnf->tn", modeled, modeled, dtype=float)
            weights[:] = source_weights @ track_membership.T
            talkers = _find_dominant_talkers(
                source_weights.astype(float), model.labels, track_membership
            )
            self.track_power += powers.sum(axis=0)
            self.error_power[tracks] += error_power[: len(tracks)]
            if self._dropped_tracks is None:
                spectra, output_indices = images, tracks
            else:
                spectra = mixture - images[:, len(tracks) :]
        self.turns.push_frames(weights, powers)
        return spectra, output_indices, talkers

    def _estimate_images(
        self, mixture: Array, model: ModelSnapshot, membership: Array, references: Array
    ) -> tuple[Array, Array, Array]:
        """Estimate the sum of each row of `membership` at the channel in `references`.

        Returns
        -------
        source_weights : ndarray of shape (frames, sources)
        images : ndarray of shape (frames, outputs, bins)
        error_power : ndarray of shape (outputs,)
        """
        ids, covariances = model.source_ids, model.covariances
        tile_count = covariances.shape[1]
        calibrated = mixture[..., : tile_count * TILE_BINS] * model.gains[:, None]
        directions, power = compute_directions(calibrated, model.microphones, tile_count)
        activity = self._activity_tracker.push_frames(
            directions, power, ids, model.precisions, model.is_voice
        )
        recent_power = self._recent_power[ids]
        estimate = wiener.filter_frames(
            directions,
            power,
            model.noise,
            covariances,
            activity,
            recent_power,
            self._hop_seconds,
            wiener.OutputRouting(membership, model.microphones.searchsorted(references)),
        )
        self._recent_power[ids] = recent_power
        images = _assemble_images(mixture, model, membership, references, estimate, power)
        source_weights = activity.weights
        # Noise is diffuse, so in its presence only the powers show which source is active.
        if noise_power := model.noise.power.sum():
            source_power = np.einsum("tkbf,tbf->tk", estimate.variances, power)
            source_weights = source_power / (source_power.sum(axis=1, keepdims=True) + noise_power)
        inverse_gains = (1 / model.gains[references]).astype(float)
        return source_weights, images, estimate.error_power.sum(axis=0) * inverse_gains**2


@jit_kernel
def _find_dominant_talkers(source_weights: Array, labels: Array, membership: Array) -> Array:
    """Return the labels, (frames, tracks), for mixture weights of shape (frames, sources)."""
    talkers = np.full((len(source_weights), len(membership)), NO_SPEECH, np.int8)
    for t in range(len(source_weights)):
        for track in range(len(membership)):
            max_weight = MIN_SPEAKING_WEIGHT
            for label in labels:
                weight = 0.0
                for k in range(len(labels)):
                    weight += source_weights[t, k] * (membership[track, k] and labels[k] == label)
                if weight > max_weight:
                    talkers[t, track], max_weight = label, weight
    return talkers


def _assemble_images(
    mixture: Array,
    model: ModelSnapshot,
    membership: Array,
    references: Array,
    estimate: wiener.WienerEstimate,
    power: Array,
) -> Array:
    """Return full-band images, (frames, outputs, bins), at the scale of the input.

    Bins and channels that the model does not cover get a ratio mask, from each source's power in
    the reference channel.
    """
    noise, ids = model.noise, model.source_ids
    frame_count, _, bin_count = mixture.shape
    modeled = slice(min(power[0].size, bin_count))
    high = slice(modeled.stop, None)
    source_gains = 10 ** (model.levels_db.T[references] / 10)

    top = slice(-EXTRAPOLATION_TILES, None)
    top_power = np.einsum("tkbf,tbf->tk", estimate.variances[:, :, top], power[:, top])
    top_gain = _compute_wiener_gain(
        top_power.sum(axis=1, keepdims=True), noise.power[top].sum(), noise.residual_gain
    )
    member_power = top_power @ (source_gains * membership).T
    high_masks = (top_gain * member_power / (top_power @ source_gains.T)).astype(F32)

    images = np.empty((frame_count, len(membership), bin_count), mixture.dtype)
    inverse_gains = 1 / model.gains[references]
    modeled_channels = model.microphones.tolist()
    for n, channel in enumerate(references.tolist()):
        np.multiply(mixture[:, channel, high], high_masks[:, n, None], out=images[:, n, high])
        if channel in modeled_channels:
            np.multiply(
                estimate.spectra[:, n, modeled], inverse_gains[n], out=images[:, n, modeled]
            )
            continue
        variances = estimate.variances.reshape(frame_count, len(ids), -1)
        mask = (source_gains[n] * membership[n]) @ variances / (source_gains[n] @ variances)
        if noise.residual_gain < 1:
            noise_variance = (noise.power / power).reshape(mask.shape)
            mask *= _compute_wiener_gain(variances.sum(axis=1), noise_variance, noise.residual_gain)
        images[:, n, modeled] = mask[:, modeled] * mixture[:, channel, modeled]
    return images


def _compute_wiener_gain(signal_power: Array, noise_power: Array | float, min_gain: float) -> Array:
    """Return the single-channel Wiener gain, rescaled to the range from `min_gain` to 1."""
    return np.asarray((signal_power + min_gain * noise_power) / (signal_power + noise_power))
