"""Application of an unmixing matrix to rows of samples."""

import math

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss._kernels.matmul import MAX_LOOP_DEPTH, VECTOR_WIDTH, multiply_flat
from streambss._kernels.simd import larger
from streambss.block import Array

# The values that the kernel transforms at once, which stay in the first-level cache.
TILE_VALUES = 768
BLAS_TILE_ROWS = 512
# If zero is this many standard deviations from the mean, it is an ordinary value, as it is for
# non-negative sources. Otherwise a row of zeros is silence.
ORDINARY_ZERO_RANGE = 0.03, 8


@jit_kernel
def _transform_rows(
    rows: Array, means: Array, weights: Array, keeps_zeros: bool, out: Array
) -> float:
    """Transform one tile at a time. `means` repeats the mean for each row of a tile."""
    channel_count, count, flat, flat_out = rows.shape[1], out.shape[1], rows.ravel(), out.ravel()
    centred, product = (
        np.empty(len(means), rows.dtype),
        np.empty(len(means) + VECTOR_WIDTH, rows.dtype),
    )
    peak, tile_rows = rows.dtype.type(0), len(means) // channel_count
    for start in range(0, len(rows), tile_rows):
        tile, zero_count = flat[start * channel_count : (start + tile_rows) * channel_count], 0
        for k in range(len(tile)):
            centred[k] = tile[k] - means[k]
            zero_count += tile[k] == 0
        for row in range(
            0, len(tile) * (keeps_zeros and zero_count >= channel_count), channel_count
        ):
            c = 0
            while c < channel_count and tile[row + c] == 0:
                c += 1
            for k in range(channel_count * (c == channel_count)):
                centred[row + k] = 0
        multiply_flat(centred, weights, product, len(tile) // channel_count, channel_count, count)
        out_tile = flat_out[start * count : (start + tile_rows) * count]
        for k in range(len(out_tile)):
            out_tile[k], peak = product[k], larger(peak, abs(product[k]))
    return float(peak)


class LinearTransform:
    """The immutable transform ``(x - mean) @ unmixing.T``."""

    def __init__(self, unmixing: Array, mean: Array) -> None:
        self.unmixing, self.mean = unmixing, mean
        self._layouts: dict[np.dtype, tuple[Array, Array, bool]] = {}

    def _create_layout(self, dtype: np.dtype) -> tuple[Array, Array, bool]:
        count, channel_count = self.unmixing.shape
        low, high = ORDINARY_ZERO_RANGE
        is_zero_silence = not low < max(map(abs, self.unmixing.dot(self.mean).tolist())) < high
        if channel_count > MAX_LOOP_DEPTH:  # Wide input may have few sources.
            return (
                self.mean,
                self.unmixing[self.unmixing.any(axis=1)].T.astype(dtype),
                is_zero_silence,
            )
        padded = np.zeros((channel_count, -(-count // VECTOR_WIDTH) * VECTOR_WIDTH), dtype)
        padded[:, :count] = self.unmixing.T
        means = self.mean[None].repeat(TILE_VALUES // channel_count, 0)
        return means.ravel(), padded.ravel(), is_zero_silence

    def write_outputs(
        self, samples: Array, out: Array, keeps_silence: bool, has_gaps: bool
    ) -> float:
        """Transform `samples` into `out`, and return an upper bound on the finite magnitudes.

        Both are C-contiguous, of one dtype. With `keeps_silence`, rows of zeros may stay zeros.
        With `has_gaps`, a row that is not finite gives NaN in every output.
        """
        if has_gaps:
            with np.errstate(invalid="ignore"):
                self.write_outputs(samples, out, keeps_silence, False)
            out[~np.isfinite(samples).all(axis=1)] = math.nan
            return math.inf
        if out.dtype not in self._layouts:
            self._layouts[out.dtype] = self._create_layout(out.dtype)
        means, weights, is_zero_silence = self._layouts[out.dtype]
        if samples.shape[1] <= MAX_LOOP_DEPTH:
            return _transform_rows(samples, means, weights, keeps_silence and is_zero_silence, out)
        is_live = slice(None) if weights.shape[1] == out.shape[1] else self.unmixing.any(axis=1)
        out.fill(0)
        for start in range(0, len(samples), BLAS_TILE_ROWS):
            rows = samples[start : start + BLAS_TILE_ROWS]
            centred = np.subtract(rows, means, np.empty_like(rows))
            if keeps_silence and is_zero_silence:
                centred[~rows.any(axis=1)] = 0
            out[start : start + BLAS_TILE_ROWS, is_live] = centred.dot(weights)
        return math.inf

    def compute_outputs(
        self, samples: Array, keeps_silence: bool = False, has_gaps: bool = False
    ) -> Array:
        """Return the transform of validated (samples, channels), as `write_outputs` gives it."""
        out = np.empty((len(samples), len(self.unmixing)), samples.dtype)
        self.write_outputs(samples, out, keeps_silence, has_gaps)
        return out
