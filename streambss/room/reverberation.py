"""The reverberation feature, which distinguishes sources that lie in one direction.

In a long frame, reflections make each bin's direction deviate from the average of its neighbours,
in a way that depends on the whole room response. The feature is that deviation below 2 kHz. The
features of two half seconds correlate by 0.3 to 0.8 if they come from one source, even as a head
sways, and by about 0 if they come from two.
"""

import numpy as np
from scipy import ndimage

from streambss._kernels.simd_tiles import F32, TILE_BINS
from streambss.block import Array

# Up to 2 kHz.
FEATURE_TILES = 4
# The direct path is estimated by a moving average over 100 Hz.
DIRECT_PATH_BINS = 25
# The residual is whitened by its power over this many bins.
WHITENING_BINS = 5
# Half a second, in short frames.
SEGMENT_FRAMES = 32
# Two segments match above this correlation. Chance gives 0.04.
MIN_SEGMENT_CORRELATION = 0.17
# Two features below this correlation belong to different sources.
MAX_DISTINCT_CORRELATION = 0.3
# Two sources above this correlation are one, or are active at the same time.
MIN_MATCH_CORRELATION = 0.35
# A single frame's correlation with a source is uninformative below this. Vowels reach 0.3 or more.
FRAME_CORRELATION_FLOOR = 0.02


def get_feature_size(microphone_count: int) -> int:
    return 2 * (microphone_count - 1) * FEATURE_TILES * TILE_BINS


def compute_features(directions: Array, bin_weights: Array) -> Array:
    """Return features, (frames, feature size), from the lowest `FEATURE_TILES` of long frames.

    A frame in which every bin has weight 1 gives a feature of about unit norm.
    """
    frame_count, _, _, microphone_count, _ = directions.shape
    vectors = (directions[:, :, 0] + 1j * directions[:, :, 1]).swapaxes(1, 2)
    vectors = vectors.reshape(frame_count, microphone_count, -1)
    weights = bin_weights.reshape(frame_count, 1, -1).astype(F32)
    cross_spectra = weights * vectors[:, 1:] * vectors[:, :-1].conj()
    mean_weights = _smooth_bins(weights, DIRECT_PATH_BINS) + F32(1e-3)
    residual = (
        cross_spectra - weights * _smooth_bins(cross_spectra, DIRECT_PATH_BINS) / mean_weights
    )
    residual *= weights / np.sqrt(_smooth_bins(np.abs(residual) ** 2, WHITENING_BINS).clip(1e-9))
    features = np.zeros(
        (frame_count, microphone_count - 1, FEATURE_TILES * TILE_BINS), np.complex64
    )
    features[..., : residual.shape[2]] = residual
    return features.reshape(frame_count, -1).view(F32) / F32(np.sqrt(features[0].size))


def normalize_features(features: Array) -> Array:
    """Scale each row to unit norm, so that inner products are correlations."""
    return np.asarray(features / (np.linalg.norm(features, axis=1, keepdims=True) + F32(1e-20)))


def find_new_source_frames(
    features: Array, frame_indices: Array, past_feature: Array, other_features: Array
) -> Array | None:
    """Test whether the newest frames that were attributed to one source belong to a new source.

    Parameters
    ----------
    features : ndarray of shape (frames, feature size)
    frame_indices : ndarray of shape (frames,)
    past_feature : ndarray of shape (feature size,)
        The source's sum from before these frames. The newest frames are compared with it if the
        remaining frames are not consistent enough.
    other_features : ndarray of shape (other sources, feature size)
        Segments that match one of these are ignored.

    Returns
    -------
    ndarray of shape (frames,), or None
        A mask of the new source's frames, if there is one.
    """
    # A vowel, a fricative and a decay differ even for one source, so segments are compared.
    _, segment_starts, segment_of_frame = np.unique(
        frame_indices // SEGMENT_FRAMES, return_index=True, return_inverse=True
    )
    if len(segment_starts) < 2:
        return None
    segments = normalize_features(np.add.reduceat(features, segment_starts))
    correlations = segments @ segments.T
    other_correlations = segments @ normalize_features(other_features).T
    is_unmatched = other_correlations.max(axis=1, initial=0) < MIN_SEGMENT_CORRELATION
    is_new = is_unmatched & (correlations[-1] > MIN_SEGMENT_CORRELATION)
    is_old = is_unmatched & ~is_new
    new_consistency = _compute_mean_correlation(correlations, is_new)
    if not is_new[-1] or is_new.sum() < 3 or new_consistency < MIN_SEGMENT_CORRELATION:
        return None
    # Dividing a mean by the root of its consistency corrects for the attenuation by noise.
    new_feature = segments[is_new].mean(axis=0) / np.sqrt(new_consistency)
    old_consistency = _compute_mean_correlation(correlations, is_old)
    if old_consistency > MIN_SEGMENT_CORRELATION:
        correlation = new_feature @ segments[is_old].mean(axis=0) / np.sqrt(old_consistency)
    elif past_feature.any():
        correlation = new_feature @ past_feature / np.linalg.norm(past_feature)
    else:
        return None
    return is_new[segment_of_frame] if correlation < MAX_DISTINCT_CORRELATION else None


def _compute_mean_correlation(correlations: Array, mask: Array) -> float:
    """Return the mean off-diagonal correlation among the segments in `mask`."""
    count = mask.sum()
    return float((correlations[np.ix_(mask, mask)].sum() - count) / max(count * (count - 1), 1))


def _smooth_bins(spectra: Array, bin_count: int) -> Array:
    return np.asarray(ndimage.uniform_filter1d(spectra, bin_count))
