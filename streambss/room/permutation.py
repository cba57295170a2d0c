"""Permutation alignment of the sources' covariances in the lowest tile, below 500 Hz.

There the sources' directions are similar, so two covariances may be learned in swapped order. Two
cues resolve this: a source's fraction of the magnitude is correlated across frequencies, and a
harmonic is correlated with its multiples. Both are from "A robust and precise method for solving
the permutation problem of frequency-domain blind source separation".
"""

from itertools import combinations

import numpy as np
from scipy import ndimage

from streambss._kernels.simd_tiles import TILE_BINS
from streambss.block import Array
from streambss.room.features import POWER_FLOOR
from streambss.room.scheduling import Steps

# Scores are averaged over about the width of a harmonic.
SMOOTHING_BINS = 3
# Frames are weighted by their magnitude to this power. In a bin where only one talker has any
# power, the frames in which they pause are the ones that identify them.
FRAME_WEIGHT_EXPONENT = -0.2


def compute_scores(spectra: Array) -> Steps[Array]:
    """Score the assignments of low bins to sources, from separated (frames, sources, bins).

    Element [j, k, f] of the result, (sources, sources, TILE_BINS), measures how well bin f of
    source k correlates with the higher bins of source j.
    """
    magnitude = np.abs(spectra).astype(float) + POWER_FLOOR
    scores = _correlate_ratios(magnitude)
    yield
    scores += _correlate_harmonics(magnitude)
    return np.asarray(ndimage.uniform_filter1d(scores, SMOOTHING_BINS))


def find_permutations(scores: Array) -> tuple[Array, Array]:
    """Maximize each bin's total score by greedy pairwise swaps.

    Returns
    -------
    permutations : ndarray of shape (sources, TILE_BINS)
        The index of the covariance that each source should take.
    total_scores : ndarray of shape (TILE_BINS,)
    """
    grid: Array = np.indices(scores.shape[1:])
    order, bins = grid[0], grid[1]
    for j, k in combinations(range(len(order)), 2):
        preference = scores[j] - scores[k]
        swap = preference[order[k], bins[k]] > preference[order[j], bins[j]]
        order[j, swap], order[k, swap] = order[k, swap], order[j, swap]
    return order, np.take_along_axis(scores, order[:, None], axis=1).sum(axis=(0, 1))


def _correlate_ratios(magnitude: Array) -> Array:
    total = magnitude.sum(axis=1, keepdims=True)
    ratios = magnitude / total
    weights = total[..., :TILE_BINS] ** FRAME_WEIGHT_EXPONENT
    references = ratios[..., TILE_BINS:].mean(axis=2, keepdims=True)
    low_ratios = ratios[..., :TILE_BINS]
    low_mean = (low_ratios * weights).sum(axis=0) / weights.sum(axis=0)
    return _correlate_over_time(references, (low_ratios - low_mean) * weights)


def _correlate_harmonics(magnitude: Array) -> Array:
    whitened = magnitude / magnitude.sum(axis=1).mean(axis=0)
    harmonics = (
        ndimage.uniform_filter1d(whitened, n | 1).take(n * np.arange(TILE_BINS), 2, mode="clip")
        for n in (2, 3, 4)
    )
    low_bins = whitened[..., :TILE_BINS]
    return _correlate_over_time(np.asarray(sum(harmonics)), low_bins - low_bins.mean(axis=0))


def _correlate_over_time(references: Array, centered: Array) -> Array:
    """Correlate each source's reference with each source's `centered` low bins."""
    references = references - references.mean(axis=0)
    norm = np.sqrt((references**2).sum(axis=0).mean(axis=0) * (centered**2).sum(axis=(0, 1)))
    return np.asarray(np.einsum("tjf,tkf->jkf", references, centered) / (norm + POWER_FLOOR))
