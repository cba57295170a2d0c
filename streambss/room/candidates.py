"""Clustering of onsets by source, and the test of a candidate for one more source.

A candidate is initialized from a few onsets: those that the known sources explain worst, or the
newest, in case a known source has become a blend of two. It is accepted if, after EM, its
direct-path model is far from all the others and it does not behave like a reflection.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from streambss._kernels.simd_tiles import F32
from streambss.block import Array
from streambss.room import cacgmm, direct_path
from streambss.room.onsets import Onsets
from streambss.room.scheduling import Steps

Initialization = Literal["worst_fit", "newest"]

# The onset frames that initialize a candidate, about a syllable.
INITIAL_FRAME_COUNT = 4
EM_STEP_COUNT = 4
# Added to the mixture weights before each EM step, so that a source can still gain any frame.
RESTART_WEIGHT = 0.05
# The soft count that a candidate needs, about a syllable.
MIN_SOFT_COUNT = 0.35
# For that count, mixture weights are raised to this power: a reflection has small weights in many
# frames, and a talker large weights in a few.
COUNT_EXPONENT = 1.5
# Dominance is the fraction of a soft count that remains with the weights raised to the fourth
# power. It is a third or more for a talker, and below a tenth for a reflection.
MIN_DOMINANCE = 0.25
# The precedence ratio is a source's count of frames that start a run of onsets, over the count
# expected by chance. In a real room a reflection has below 0.5, and a talker 0.85 or more.
MIN_PRECEDENCE_RATIO = 0.65
# That test is waived for a source that has no other within this spatial distance, and that has this
# fraction of the largest soft count.
NEIGHBOR_DISTANCE = 0.5
MAJOR_COUNT_FRACTION = 0.3
# Talkers in different directions are 0.3 to 0.8 apart, and two estimates of one talker up to 0.2.
MIN_NEW_SOURCE_DISTANCE = 0.25
# Estimation error adds this much to a distance, divided by the smaller soft count.
DISTANCE_BIAS = 0.05


class Clustering(NamedTuple):
    """The mixture weights, (frames, sources), and the scatter matrices of some onsets."""

    weights: Array
    scatter: Array


class KnownSources(NamedTuple):
    """The sources' scatter matrices in the onset buffer, and their statistics from before it."""

    scatter: Array
    past_scatter: Array
    past_soft_counts: Array


def cluster_onsets(
    onsets: Onsets, precisions: Array, presence: Array, initial_weights: Array | None = None
) -> Clustering:
    """Run EM on the mixture weights, which each step multiplies by `presence`."""
    likelihoods = cacgmm.compute_likelihoods(onsets.directions, precisions)
    step_count = 2
    if initial_weights is None:
        initial_weights = presence
        step_count = 3
    weights = cacgmm.estimate_mixture_weights(
        likelihoods, onsets.bin_weights, initial_weights, presence, step_count
    )
    scatter = cacgmm.compute_scatter(onsets.directions, likelihoods, weights, onsets.bin_weights)
    return Clustering(weights, scatter)


def estimate_sparse_weights(onsets: Onsets, precisions: Array, presence: Array) -> Array:
    """Return only the mixture weights, after more EM steps, so a silent source's is nearer 0."""
    likelihoods = cacgmm.compute_likelihoods(onsets.directions, precisions)
    return cacgmm.estimate_mixture_weights(likelihoods, onsets.bin_weights, presence, presence, 5)


def count_run_starts(is_run_start: Array, weights: Array) -> Array:
    """Return each source's observed and expected count of run starts, (sources, 2).

    `is_run_start` covers the whole onset buffer. `weights` may cover only its oldest frames.
    """
    observed = is_run_start[: len(weights)] @ weights
    expected = is_run_start.mean() * weights.sum(axis=0)
    return np.column_stack([observed, expected])


def find_new_source(
    onsets: Onsets,
    is_run_start: Array,
    presence: Array,
    known: KnownSources,
    initializations: Iterable[Initialization],
) -> Steps[Clustering | None]:
    """Return the clustering with an accepted candidate as its last source, or None."""
    empty_scatter = np.zeros_like(known.scatter[:1])
    past_scatter = np.concatenate([known.past_scatter, empty_scatter])
    presence = np.column_stack([presence, np.ones(len(presence), F32)])
    # With no onsets, the last source is isotropic, and takes what the others explain badly.
    precisions = _fit_precisions(past_scatter + np.concatenate([known.scatter, empty_scatter]))
    for initialization in initializations:
        yield
        priority = onsets.frame_indices
        if initialization == "worst_fit":
            outlier_weights = estimate_sparse_weights(onsets, precisions, presence)[:, -1]
            priority = outlier_weights * np.sqrt(onsets.frame_weights)
        seed = onsets.select_frames(priority.argsort()[-INITIAL_FRAME_COUNT:])
        seed_presence = np.ones((len(seed.directions), 1), F32)
        seed_scatter = cluster_onsets(seed, precisions[:1], seed_presence).scatter
        scatter = np.concatenate([known.scatter, seed_scatter])
        clustering = yield from _refine_candidate(onsets, presence, past_scatter, scatter)
        if clustering and _is_new_source(
            onsets,
            is_run_start,
            clustering.weights,
            past_scatter + clustering.scatter,
            known.past_soft_counts,
        ):
            return clustering
    return None


def _fit_precisions(scatter: Array) -> Array:
    return cacgmm.compute_precisions(direct_path.fit_model(scatter).compute_covariances())


def _refine_candidate(
    onsets: Onsets, presence: Array, past_scatter: Array, scatter: Array
) -> Steps[Clustering | None]:
    """Run EM on all the sources. Return None as soon as the last one's soft count is too low."""
    initial_weights = None
    for step in range(EM_STEP_COUNT):
        yield
        precisions = _fit_precisions(past_scatter + scatter)
        yield
        weights, scatter = cluster_onsets(onsets, precisions, presence, initial_weights)
        initial_weights = weights + F32(RESTART_WEIGHT)
        required_count = MIN_SOFT_COUNT * (step / (EM_STEP_COUNT - 1)) ** 2
        if step and onsets.frame_weights @ weights[:, -1] ** COUNT_EXPONENT < required_count:
            return None
    yield
    return Clustering(weights, scatter)


def _is_new_source(
    onsets: Onsets, is_run_start: Array, weights: Array, scatter: Array, past_soft_counts: Array
) -> bool:
    """Return whether the last source is distinct from the others, and is not a reflection."""
    dominant_count = onsets.frame_weights @ weights[:, -1] ** 4
    if dominant_count < MIN_DOMINANCE * (onsets.frame_weights @ weights[:, -1]):
        return False
    counts = onsets.frame_weights @ weights**COUNT_EXPONENT
    bias = DISTANCE_BIAS / np.minimum(counts[-1], counts[:-1] + past_soft_counts)
    distance = (direct_path.fit_model(scatter).compute_distances()[-1, :-1] - bias).min()
    observed_starts, expected_starts = count_run_starts(is_run_start, weights)[-1]
    is_direct = observed_starts >= MIN_PRECEDENCE_RATIO * expected_starts or (
        distance > NEIGHBOR_DISTANCE and counts[-1] > MAJOR_COUNT_FRACTION * counts.max()
    )
    return bool(is_direct and distance > MIN_NEW_SOURCE_DISTANCE)
