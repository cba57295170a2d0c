"""Batched algebra on small Hermitian matrices, one for each frequency, in a layout for SIMD.

The bin within a tile is always the last_diagonal axis. A complex vector has shape (2, microphones,
TILE_BINS): real parts, then imaginary parts. A *packed* matrix is real, of shape (microphones,
microphones, TILE_BINS). For i >= j, element [i, j] is the real part of entry (i, j); for i > j,
element [j, i] is its imaginary part.
"""

import numpy as np

from streambss._kernels.jit import jit_subroutine
from streambss._kernels.simd_tiles import F32
from streambss.block import Array

# Relative to the trace. It keeps duplicated channels from being amplified, and the condition number
# within the reach of float32.
DIAGONAL_LOADING = 2e-5


def unpack_matrices(matrices: Array) -> Array:
    """Convert packed (..., size, size, TILE_BINS) to complex (..., TILE_BINS, size, size)."""
    packed = np.moveaxis(matrices, -1, -3).astype(float)
    lower = np.tril(packed, -1) + 1j * np.triu(packed, 1).swapaxes(-1, -2)
    return np.asarray(lower + lower.conj().swapaxes(-1, -2) + packed * np.eye(packed.shape[-1]))


def pack_matrices(matrices: Array) -> Array:
    """Convert complex matrices to packed float32: the inverse of `unpack_matrices`."""
    real = np.tril(matrices.real) + np.tril(matrices.imag, -1).swapaxes(-1, -2)
    return np.ascontiguousarray(np.moveaxis(real, -3, -1), F32)


def normalize_trace(matrices: Array, loading: float = DIAGONAL_LOADING) -> Array:
    """Return packed matrices scaled to unit trace, with `loading` then added to the diagonal."""
    trace = np.einsum("...iil->...l", matrices)[..., None, None, :]
    identity = np.eye(matrices.shape[-2], dtype=F32)[..., None]
    return np.asarray(matrices / (trace + F32(1e-30)) + F32(loading) * identity)


@jit_subroutine
def compute_outer(x: Array, out: Array) -> None:
    """``out = x x^H``."""
    for i in range(len(out)):
        out[i, i] = x[0, i] * x[0, i] + x[1, i] * x[1, i]
        for j in range(i):
            out[i, j] = x[0, i] * x[0, j] + x[1, i] * x[1, j]
            out[j, i] = x[1, i] * x[0, j] - x[0, i] * x[1, j]


@jit_subroutine
def copy_column(matrix: Array, j: int, out: Array) -> None:
    """``out = matrix[:, j]``."""
    for i in range(len(matrix)):
        lower_row, lower_column = max(i, j), min(i, j)
        out[0, i] = matrix[lower_row, lower_column]
        out[1, i] = (int(i > j) - int(i < j)) * matrix[lower_column, lower_row]


@jit_subroutine
def multiply_vector(matrix: Array, x: Array, out: Array) -> None:
    """``out = matrix x``."""
    for i in range(len(matrix)):
        out[0, i] = matrix[i, i] * x[0, i]
        out[1, i] = matrix[i, i] * x[1, i]
        for j in range(i):
            out[0, i] += matrix[i, j] * x[0, j] - matrix[j, i] * x[1, j]
            out[1, i] += matrix[i, j] * x[1, j] + matrix[j, i] * x[0, j]
            out[0, j] += matrix[i, j] * x[0, i] + matrix[j, i] * x[1, i]
            out[1, j] += matrix[i, j] * x[1, i] - matrix[j, i] * x[0, i]


@jit_subroutine
def compute_product_trace(a: Array, b: Array) -> Array:
    """Return ``trace(a b)``."""
    trace = a[0, 0] * b[0, 0]
    for i in range(1, len(a)):
        trace += a[i, i] * b[i, i]
        for j in range(i):
            trace += 2 * (a[i, j] * b[i, j] + a[j, i] * b[j, i])
    return trace


@jit_subroutine
def add_scaled(weight: Array, term: Array, out: Array, overwrite: bool = False) -> None:
    """``out += weight * term`` for a vector or a matrix. With `overwrite`, assign instead."""
    for i in range(len(out)):
        for j in range(len(out[0])):
            if overwrite:
                out[i, j] = weight * term[i, j]
            else:
                out[i, j] += weight * term[i, j]


@jit_subroutine
def invert_matrix(matrix: Array, pivots: Array, column: Array) -> None:
    """Invert a positive definite matrix in place, by the sweep operator.

    `pivots` receives one reciprocal pivot for each microphone, whose product is the determinant of
    the inverse. `column` is a scratch vector.
    """
    size = len(matrix)
    if size == 2:
        off_diagonal_power = matrix[1, 0] * matrix[1, 0] + matrix[0, 1] * matrix[0, 1]
        pivots[0] = 1 / (matrix[0, 0] * matrix[1, 1] - off_diagonal_power)
        pivots[1] = 1
        last_diagonal = pivots[0] * matrix[0, 0]
        matrix[0, 0] = pivots[0] * matrix[1, 1]
        matrix[1, 1] = last_diagonal
        matrix[1, 0] *= 0 - pivots[0]
        matrix[0, 1] *= 0 - pivots[0]
        return
    for n in range(size):
        copy_column(matrix, n, column)
        pivots[n] = 1 / column[0, n]
        for i in range(size):
            if i == n:
                continue
            matrix[i, n] *= pivots[n]
            matrix[n, i] *= pivots[n]
            squared_norm = column[0, i] * column[0, i] + column[1, i] * column[1, i]
            matrix[i, i] -= squared_norm * pivots[n]
            for j in range(i):
                if j != n:
                    real = column[0, i] * column[0, j] + column[1, i] * column[1, j]
                    imaginary = column[1, i] * column[0, j] - column[0, i] * column[1, j]
                    matrix[i, j] -= real * pivots[n]
                    matrix[j, i] -= imaginary * pivots[n]
        matrix[n, n] = 0 - pivots[n]
    for i in range(size):
        for j in range(size):
            matrix[i, j] = 0 - matrix[i, j]
