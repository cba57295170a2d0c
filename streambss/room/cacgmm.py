"""A complex angular central Gaussian mixture model (cACGMM) of the bins' directions.

The model is that of "Complex angular central Gaussian mixture model for directional statistics in
mask-based microphone array signal processing". Its mixture weights vary from frame to frame, and
all frequencies share them. Covariances and precisions are packed, of shape (sources, tiles,
microphones, microphones, TILE_BINS), and directions come from `features.compute_directions`.
"""

import numpy as np

from streambss._kernels.jit import jit_kernel, jit_subroutine
from streambss._kernels.simd import larger, smaller
from streambss._kernels.simd_tiles import (
    F32,
    SUBTILE_COUNT,
    TILE_BINS,
    allocate_subtiles,
    allocate_tiles,
    as_tiles,
    get_subtiles,
    sum_bins,
)
from streambss.block import Array
from streambss.room import hermitian

# The likelihood's exponent is the microphone count, up to this. A higher one would be overconfident
# with covariances that are estimated from a few seconds.
MAX_LIKELIHOOD_EXPONENT = 4
# Each EM step raises the mixture weights to this power, so a silent source's decays faster.
SPARSITY_EXPONENT = 1.3
# For a source that is present, so that it is never ruled out.
MIN_MIXTURE_WEIGHT = 1e-5


def compute_precisions(covariances: Array) -> Array:
    """Return the inverses of the covariances, scaled to unit determinant."""
    inverses = covariances.copy()
    pivots = np.empty_like(covariances[:, :, 0], order="C")
    _invert_matrices(inverses, pivots)
    inverses *= np.exp(-np.log(pivots).mean(axis=2))[:, :, None, None]
    return inverses


@jit_kernel
def _invert_matrices(matrices: Array, pivots: Array) -> None:
    scratch = allocate_subtiles((2, matrices.shape[2]))
    for k in range(len(matrices)):
        for b in range(matrices.shape[1]):
            for p in range(SUBTILE_COUNT):
                matrix = get_subtiles(as_tiles(matrices)[k, b], p)
                hermitian.invert_matrix(matrix, get_subtiles(as_tiles(pivots)[k, b], p), scratch)


@jit_kernel
def compute_likelihoods(directions: Array, precisions: Array) -> Array:
    """Return the likelihoods, (frames, tiles, sources, TILE_BINS), over each bin's largest."""
    source_count, tile_count, size = precisions.shape[:3]
    likelihoods = np.empty((len(directions), tile_count, source_count, TILE_BINS), F32)
    outer = allocate_subtiles((size, size))
    quadratic_forms = allocate_subtiles((source_count,))
    for b in range(tile_count):
        for t in range(len(directions)):
            for p in range(SUBTILE_COUNT):
                hermitian.compute_outer(get_subtiles(as_tiles(directions)[t, b], p), outer)
                for k in range(source_count):
                    precision = get_subtiles(as_tiles(precisions)[k, b], p)
                    form = hermitian.compute_product_trace(precision, outer)
                    quadratic_forms[k] = larger(form, 1e-9)
                min_form = quadratic_forms[0]
                out = get_subtiles(as_tiles(likelihoods)[t, b], p)
                for k in range(1, source_count):
                    min_form = smaller(min_form, quadratic_forms[k])
                for k in range(source_count):
                    ratio = larger(min_form / quadratic_forms[k], 1e-3)
                    out[k] = ratio * ratio
                    for _ in range(min(size, MAX_LIKELIHOOD_EXPONENT) - 2):
                        out[k] *= ratio
    return likelihoods


@jit_subroutine
def compute_posterior(
    likelihoods: Array, prior: Array, bin_weights: Array | float, out: Array
) -> None:
    """Write each source's posterior in one tile, times `bin_weights`, to `out`."""
    evidence = 1e-30 + prior[0] * likelihoods[0]
    for k in range(1, len(prior)):
        evidence += prior[k] * likelihoods[k]
    scale = bin_weights / evidence
    for k in range(len(prior)):
        out[k] = prior[k] * likelihoods[k] * scale


@jit_kernel
def estimate_mixture_weights(
    likelihoods: Array, bin_weights: Array, initial_weights: Array, presence: Array, step_count: int
) -> Array:
    """Return the mixture weights, (frames, sources), after `step_count` steps of EM.

    `bin_weights` has shape (frames, tiles, TILE_BINS), and may cover only the lowest tiles.
    Every step multiplies the mixture weights by `presence`, (frames, sources).
    """
    frame_count, source_count = initial_weights.shape
    weights = np.empty((frame_count, source_count), F32)
    posterior = allocate_tiles((source_count,))
    prior = np.empty(source_count, F32)
    counts = np.empty(source_count, F32)
    for t in range(frame_count):
        for k in range(source_count):
            prior[k] = initial_weights[t, k]
        for _ in range(step_count):
            for k in range(source_count):
                counts[k] = 1e-9
            for b in range(bin_weights.shape[1]):
                tile_weights = as_tiles(bin_weights)[t, b]
                compute_posterior(as_tiles(likelihoods)[t, b], prior, tile_weights, posterior)
                for k in range(source_count):
                    counts[k] += sum_bins(posterior[k])
            total = F32(0)
            for k in range(source_count):
                counts[k] = counts[k] ** F32(SPARSITY_EXPONENT) * presence[t, k]
                total += counts[k]
            for k in range(source_count):
                prior[k] = max(counts[k] / total, MIN_MIXTURE_WEIGHT * presence[t, k])
                weights[t, k] = prior[k]
    return weights


@jit_kernel
def compute_scatter(
    directions: Array, likelihoods: Array, mixture_weights: Array, bin_weights: Array
) -> Array:
    """Return each source's scatter matrices: the posterior-weighted sums of ``z z^H``, packed."""
    _, tile_count, _, size, _ = directions.shape
    source_count = mixture_weights.shape[1]
    scatter = np.zeros((source_count, tile_count, size, size, TILE_BINS), F32)
    outer = allocate_subtiles((size, size))
    posterior = allocate_subtiles((source_count,))
    for b in range(tile_count):
        for t in range(len(directions)):
            prior = mixture_weights[t]
            for p in range(SUBTILE_COUNT):
                hermitian.compute_outer(get_subtiles(as_tiles(directions)[t, b], p), outer)
                compute_posterior(
                    get_subtiles(as_tiles(likelihoods)[t, b], p),
                    prior,
                    get_subtiles(as_tiles(bin_weights), p)[t, b],
                    posterior,
                )
                for k in range(source_count):
                    out = get_subtiles(as_tiles(scatter)[k, b], p)
                    hermitian.add_scaled(posterior[k], outer, out)
    return scatter
