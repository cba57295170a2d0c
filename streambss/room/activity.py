"""Source activity: which sources are present in each frame, and their mixture weights.

Reverberation and noise are diffuse, so by direction alone they would be attributed to the source
with the broadest covariance. Speech, however, has frequent onsets. A voice is therefore present
only if it had some of the recent onset power, and in a pause the last talker stays present.
A source that is not a voice may continue without onsets, so it is always present.
"""

import math
from typing import NamedTuple

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss._kernels.simd import larger
from streambss._kernels.simd_tiles import F32, TILE_BINS, as_tiles
from streambss._util.state import Stateful
from streambss.block import Array
from streambss.room import cacgmm
from streambss.room.counting import MAX_SOURCES

# Only the tiles up to 5 kHz count, since they carry speech in any recording.
SPEECH_TILES = 10
# A bin has an onset where its power exceeds this multiple of its recent average.
ONSET_POWER_FACTOR = 4.0
RECENT_POWER_SECONDS = 0.1
# A source gets this mixture weight of the onsets by chance.
CHANCE_WEIGHT = 0.02
# The time constant of a source's onset envelope: about a syllable and its reverberation.
RELEASE_SECONDS = 0.3
# Presence is 0 up to this evidence, and rises linearly to 1 over the range that follows.
MIN_EVIDENCE = 0.01
EVIDENCE_RANGE = 0.1
EM_STEP_COUNT = 4


class Activity(NamedTuple):
    """The cACGMM `likelihoods`, and the `presence` and mixture `weights`: (frames, sources)."""

    likelihoods: Array
    presence: Array
    weights: Array


class ActivityTracker(Stateful):
    """Estimates the activity causally, in consecutive frames that are `hop_seconds` apart."""

    transient_attributes = ("_hop_seconds",)

    def __init__(self, tile_count: int, hop_seconds: float) -> None:
        self._hop_seconds = hop_seconds
        self._recent_power = np.zeros((min(tile_count, SPEECH_TILES), TILE_BINS))
        self._envelopes = np.zeros(MAX_SOURCES)

    def push_frames(
        self, directions: Array, power: Array, source_ids: Array, precisions: Array, is_voice: Array
    ) -> Activity:
        """Return the activity of the given sources in the next frames."""
        likelihoods = cacgmm.compute_likelihoods(directions, precisions)
        power_decay = math.exp(-self._hop_seconds / RECENT_POWER_SECONDS)
        bin_weights = _compute_onset_weights(power, self._recent_power, power_decay)
        uniform = np.ones((len(directions), len(source_ids)), F32)
        weights = cacgmm.estimate_mixture_weights(
            likelihoods, bin_weights, uniform, uniform, EM_STEP_COUNT + 1
        )
        frame_strengths = np.sqrt(bin_weights.sum(axis=(1, 2)))
        strengths = np.maximum(weights - CHANCE_WEIGHT, 0) * frame_strengths[:, None]
        release_decay = math.exp(-self._hop_seconds / RELEASE_SECONDS)
        evidence = _follow_envelopes(strengths, source_ids, self._envelopes, release_decay)
        return estimate_activity(likelihoods, compute_presence(evidence), is_voice)


def compute_presence(evidence: Array) -> Array:
    """Map each source's relative onset evidence to a presence from 0 to 1."""
    return np.minimum(np.maximum(evidence - MIN_EVIDENCE, 0) / EVIDENCE_RANGE, 1)


def estimate_activity(likelihoods: Array, presence: Array, is_voice: Array) -> Activity:
    """Estimate mixture weights over the voices that are present and all the other sources."""
    presence = np.where(is_voice, presence, 1).astype(F32)
    tile_count = min(likelihoods.shape[1], SPEECH_TILES)
    bin_weights = np.ones((len(likelihoods), tile_count, TILE_BINS), F32)
    weights = cacgmm.estimate_mixture_weights(
        likelihoods, bin_weights, presence, presence, EM_STEP_COUNT
    )
    return Activity(likelihoods, presence, weights)


@jit_kernel
def _compute_onset_weights(power: Array, recent_power: Array, decay: float) -> Array:
    """Return the fraction of each bin's power that is new. Updates `recent_power` in place."""
    weights = np.empty((len(power), len(recent_power), TILE_BINS), F32)
    recent = as_tiles(recent_power)
    for t in range(len(power)):
        for b in range(len(recent_power)):
            current = as_tiles(power)[t, b]
            as_tiles(weights)[t, b] = larger(1 - ONSET_POWER_FACTOR * recent[b] / current, 0)
            recent[b] = current + decay * (recent[b] - current)
    return weights


@jit_kernel
def _follow_envelopes(strengths: Array, source_ids: Array, envelopes: Array, decay: float) -> Array:
    """Return each source's peak envelope over the largest. Updates `envelopes` in place."""
    evidence = np.zeros(strengths.shape, F32)
    for t in range(len(strengths)):
        largest = 0.0
        for k, source_id in enumerate(source_ids):
            envelopes[source_id] = max(decay * envelopes[source_id], strengths[t, k], 1e-100)
            largest = max(largest, envelopes[source_id])
        for k, source_id in enumerate(source_ids):
            evidence[t, k] = envelopes[source_id] / largest
    return evidence
