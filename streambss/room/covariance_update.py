"""One fixed-point step of a spatial covariance R towards its maximum a posteriori estimate.

With A and B the `observed` and `expected` sums of `wiener.WienerEstimate`, the likelihood is
stationary where ``A = B``. The step is ``R <- T (R A R) T^H``, where
``T = chol(R) inv(chol(R B R))``. It has that fixed point, keeps R positive definite, and needs no
matrix square root. Earlier frames enter as an inverse Wishart prior centred on the current R.

The subroutines work on unpacked complex matrices, (2, size, size): real, then imaginary parts.
"""

import numpy as np

from streambss._kernels.jit import jit_kernel, jit_subroutine
from streambss._kernels.simd import larger
from streambss._kernels.simd_tiles import (
    SUBTILE_COUNT,
    allocate_float64_subtiles,
    as_tiles,
    get_subtiles,
    smooth_bins,
    sqrt_bins,
)
from streambss.block import Array


@jit_kernel
def update_covariance(
    covariance: Array, observed: Array, expected: Array, prior_frames: float, smoothing: float
) -> Array:
    """Return one source's next covariance.

    Parameters
    ----------
    covariance, observed, expected : ndarray of shape (tiles, microphones, microphones, TILE_BINS)
        R, A and B, packed.
    prior_frames : float
        The weight of the prior, in frames.
    smoothing : float
        From 0 to 1: how far the prior is moved from R to its average over neighbouring bins.
    """
    tile_count, size = covariance.shape[:2]
    out = np.empty_like(covariance)
    r = allocate_float64_subtiles((2, size, size))
    rar = allocate_float64_subtiles((2, size, size))
    rbr = allocate_float64_subtiles((2, size, size))
    scratch = allocate_float64_subtiles((2, size, size))
    for b in range(tile_count):
        current = as_tiles(covariance)[b]
        prior = as_tiles(out)[b]  # The result overwrites it, one subtile at a time.
        for i in range(size):
            for j in range(size):
                prior[i, j] = current[i, j] + smoothing * (
                    smooth_bins(current[i, j]) - current[i, j]
                )
        terms = (as_tiles(observed)[b], prior, rar), (as_tiles(expected)[b], current, rbr)
        for p in range(SUBTILE_COUNT):
            _unpack_matrix(get_subtiles(current, p), r, 0.0)
            for statistic, prior_term, result in terms:
                _unpack_matrix(get_subtiles(statistic, p), result, 0.0)
                _apply_congruence(r, result, scratch)
                _unpack_matrix(get_subtiles(prior_term, p), result, prior_frames)
            for matrix in r, rbr:
                _factor_cholesky(matrix)
            _divide_triangular(r, rbr)  # r is now T.
            _apply_congruence(r, rar, scratch)
            for i in range(size):
                for j in range(size):
                    get_subtiles(as_tiles(out), p)[b, i, j] = rar[int(j > i), max(i, j), min(i, j)]
    return out


@jit_subroutine
def _unpack_matrix(matrix: Array, out: Array, weight: float) -> None:
    """Unpack `matrix` into `out`; or, if `weight` is not zero, ``out += weight * matrix``."""
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            row, column = max(i, j), min(i, j)
            sign = int(i > j) - int(i < j)
            if weight:
                out[0, i, j] += weight * matrix[row, column]
                out[1, i, j] += sign * weight * matrix[column, row]
            else:
                out[0, i, j] = matrix[row, column]
                out[1, i, j] = sign * matrix[column, row]


@jit_subroutine
def _add_product(out: Array, i: int, j: int, a: Array, m: int, b: Array, sign: float) -> None:
    """``out[i, j] += sign * a[i, m] * conj(b[j, m])``."""
    out[0, i, j] += sign * (a[0, i, m] * b[0, j, m] + a[1, i, m] * b[1, j, m])
    out[1, i, j] += sign * (a[1, i, m] * b[0, j, m] - a[0, i, m] * b[1, j, m])


@jit_subroutine
def _apply_congruence(transform: Array, matrix: Array, scratch: Array) -> None:
    """``matrix <- transform matrix transform^H``, for a Hermitian `matrix`."""
    size = len(transform[0])
    for right, out, is_hermitian in (matrix, scratch, False), (scratch, matrix, True):
        for i in range(size):
            for j in range(i + 1 if is_hermitian else size):
                out[0, i, j] = out[1, i, j] = 0
                for m in range(size):
                    _add_product(out, i, j, transform, m, right, 1.0)
                if is_hermitian and j < i:
                    out[0, j, i] = out[0, i, j]
                    out[1, j, i] = 0 - out[1, i, j]


@jit_subroutine
def _factor_cholesky(a: Array) -> None:
    """Replace `a` with its lower triangular Cholesky factor."""
    size = len(a[0])
    for j in range(size):
        for i in range(j, size):
            for m in range(j):
                _add_product(a, i, j, a, m, a, -1.0)
            if i == j:
                a[0, j, j] = sqrt_bins(larger(a[0, j, j], 1e-12))
                a[1, j, j] = 0
            for component in range(2 if i > j else 0):
                a[component, i, j] /= a[0, j, j]
                a[component, j, i] = 0


@jit_subroutine
def _divide_triangular(a: Array, lower: Array) -> None:
    """``a <- a inv(lower)``, for two lower triangular matrices."""
    for i in range(len(a[0])):
        for j in range(i, -1, -1):
            for m in range(j + 1, i + 1):
                a[0, i, j] -= a[0, i, m] * lower[0, m, j] - a[1, i, m] * lower[1, m, j]
                a[1, i, j] -= a[0, i, m] * lower[1, m, j] + a[1, i, m] * lower[0, m, j]
            for component in range(2):
                a[component, i, j] /= lower[0, j, j]
