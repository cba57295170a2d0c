"""A source's direct-path model: the covariance of its onsets' directions, smoothed over frequency.

The direct path reaches each microphone with its own delay. Once the delays are compensated, the
covariance varies slowly with frequency, and can be averaged over a wide band. The estimate is then
reliable after a few syllables, and has no permutation ambiguity between frequencies.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import fft

from streambss._kernels.jit import jit_kernel
from streambss._kernels.simd_tiles import (
    F32,
    SUBTILE_COUNT,
    TILE_BINS,
    allocate_subtiles,
    as_tiles,
    get_subtiles,
    sqrt_bins,
    to_complex,
)
from streambss.block import Array
from streambss.room import hermitian

# 250 Hz, in bins of a short frame.
BAND_BINS = 8
# The standard deviation of the Gaussian average over frequency.
SMOOTHING_BANDS = 3.0
# Each bin's prior, in isotropic onsets, which keeps an estimate from a few real ones broad.
PRIOR_ONSET_COUNT = 0.015
# The fraction of the power that is attributed to sensor noise, however many onsets there are.
SENSOR_NOISE_FRACTION = 1e-3
# An eigenvalue below this fraction of the largest indicates linearly dependent channels.
RANK_TOLERANCE = 3e-5
# Head movements spread the directions by this much even in an anechoic room.
MIN_DISPERSION = 0.01
# The oversampling of the cross-correlation whose peak gives a delay.
DELAY_OVERSAMPLING = 4


class DirectPathModel(NamedTuple):
    """The direct-path models of several sources.

    Attributes
    ----------
    delays : ndarray of shape (sources, microphones)
        Phase slopes relative to each source's loudest microphone, in radians per bin.
    band_covariances : ndarray of shape (sources, microphones, microphones, bands)
        Packed, of unit trace, with the delays compensated.
    band_counts : ndarray of shape (sources, bands)
        The total weight of the onsets in and near each band.
    projection : ndarray of shape (microphones, microphones)
        Onto the subspace that the channels span. One may be dead, or a combination of others.
    """

    delays: Array
    band_covariances: Array
    band_counts: Array
    projection: Array

    def compute_covariances(self, length_ratio: int = 1, loading: float = 0.0) -> Array:
        """Return packed covariances, for frames `length_ratio` times as long as a short frame.

        `loading` is added to the diagonal, to stand for diffuse sound.
        """
        source_count, size = self.band_covariances.shape[:2]
        diagonal = F32(loading + SENSOR_NOISE_FRACTION / size) * np.eye(size, dtype=F32)[..., None]
        band_bins = BAND_BINS * length_ratio
        bands = self.band_covariances + diagonal
        tiled = bands.reshape(source_count, size, size, -1, TILE_BINS // band_bins)
        covariances = np.repeat(tiled.transpose(0, 3, 1, 2, 4), band_bins, axis=-1)
        _apply_delays(covariances, self.delays / length_ratio)
        if np.trace(self.projection) < size - 0.5:
            projected = self.projection @ hermitian.unpack_matrices(covariances) @ self.projection
            return hermitian.pack_matrices(projected + hermitian.DIAGONAL_LOADING * np.eye(size))
        return covariances

    def normalize_levels(self) -> DirectPathModel:
        """Return the model with each source at the same level in every microphone."""
        scale = 1 / np.sqrt(np.einsum("kiib->ki", self.band_covariances) + 1e-9)
        scales = (scale[:, None] * scale[..., None])[..., None]
        return self._replace(band_covariances=self.band_covariances * scales)

    def compute_distances(self) -> Array:
        """Return the spatial distances, (sources, sources), from 0 (one position) to 1.

        In each band, the squared sine of the angle between two principal eigenvectors is compared
        with the dispersion about them. Bands are weighted by their onset counts.
        """
        # A microphone with a low gain is as informative as the others, so bring it within 10 dB.
        power = np.einsum("kiib->i", self.band_covariances) + 1e-9
        gain = np.sqrt((0.1 * power.max() / power).clip(1))
        covariances = hermitian.unpack_matrices(self.band_covariances) * gain * gain[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(covariances)
        eigenvalues /= eigenvalues.sum(axis=2, keepdims=True)
        center_bins = BAND_BINS * (np.arange(eigenvalues.shape[1]) + 0.5)
        steering = eigenvectors[..., -1] * np.exp(1j * self.delays[:, None] * center_bins[:, None])
        squared_sine = 1 - np.abs(np.einsum("jbm,kbm->jkb", steering, steering.conj())) ** 2
        eigengap = eigenvalues[..., -1] - eigenvalues[..., -2]
        dispersion = 1 - eigenvalues[..., -1]
        separation = squared_sine * np.minimum(eigengap, eigengap[:, None])
        mean_dispersion = (dispersion + dispersion[:, None]) / 2
        distances = separation / (separation + mean_dispersion + MIN_DISPERSION)
        weights = np.minimum(self.band_counts, self.band_counts[:, None]) + 1e-9
        weights /= weights + 5
        return np.asarray((distances * weights).sum(axis=2) / weights.sum(axis=2))


def fit_model(scatter: Array) -> DirectPathModel:
    """Fit the model to scatter matrices from `cacgmm.compute_scatter`."""
    source_count, tile_count, size = scatter.shape[:3]
    bin_count = tile_count * TILE_BINS
    broadband = scatter.sum(axis=(1, 4))

    # Each delay is the peak of the generalized cross-correlation with the loudest microphone.
    loudest = np.einsum("kii->ki", broadband).argmax(axis=1)
    lag_count = 2 * DELAY_OVERSAMPLING * bin_count
    cross_spectra = np.empty((source_count, size, tile_count, TILE_BINS), np.complex64)
    _extract_cross_spectra(scatter, loudest, cross_spectra)
    correlations = fft.irfft(cross_spectra.reshape(source_count, size, -1), lag_count)
    peak_lags = np.abs(correlations).argmax(axis=2)
    delays = -2 * np.pi * ((peak_lags / lag_count + 0.5) % 1 - 0.5)

    # eigh reads only the lower triangle, which holds the real parts.
    eigenvalues, eigenvectors = np.linalg.eigh(broadband.sum(axis=0))
    basis = eigenvectors[:, eigenvalues >= RANK_TOLERANCE * eigenvalues[-1]]
    projection = basis @ basis.T
    prior = F32(PRIOR_ONSET_COUNT / size) * np.tri(size, dtype=F32) * projection
    aligned = scatter + prior[..., None]
    _apply_delays(aligned, -delays)
    bands = aligned.transpose(0, 2, 3, 1, 4).reshape(-1, bin_count) @ _get_band_weights(bin_count)
    bands = bands.reshape(source_count, size, size, -1)
    band_counts = np.einsum("kiib->kb", bands)
    return DirectPathModel(delays, bands / band_counts[:, None, None], band_counts, projection)


@jit_kernel
def _extract_cross_spectra(scatter: Array, references: Array, out: Array) -> None:
    """Write column ``references[k]`` of each scatter matrix, over ``sqrt(1 + trace)``, to `out`."""
    source_count, tile_count, size = scatter.shape[:3]
    column = allocate_subtiles((2, size))
    for k in range(source_count):
        for n in range(tile_count * SUBTILE_COUNT):
            b, p = divmod(n, SUBTILE_COUNT)
            matrix = get_subtiles(as_tiles(scatter)[k, b], p)
            hermitian.copy_column(matrix, references[k], column)
            trace = 1 + matrix[0, 0]
            for i in range(1, size):
                trace += matrix[i, i]
            scale = 1 / sqrt_bins(trace)
            for i in range(size):
                cross_spectrum = to_complex(column[0, i] * scale, column[1, i] * scale)
                get_subtiles(as_tiles(out), p)[k, i, b] = cross_spectrum


def _apply_delays(matrices: Array, delays: Array) -> None:
    """Multiply each source's entry (i, j) by ``exp(1j * (delays[i] - delays[j]) * bin)``."""
    bins = np.arange(matrices.shape[1] * TILE_BINS).reshape(-1, 1, TILE_BINS)
    phases = (delays[:, None, :, None] * bins).astype(F32)
    _apply_phasors(matrices, np.stack([np.cos(phases), np.sin(phases)], axis=2))


@jit_kernel
def _apply_phasors(matrices: Array, phasors: Array) -> None:
    """Multiply each matrix elementwise, in place, by the outer product of its unit phasors."""
    source_count, tile_count, size = matrices.shape[:3]
    outer = allocate_subtiles((size, size))
    for k in range(source_count):
        for n in range(tile_count * SUBTILE_COUNT):
            b, p = divmod(n, SUBTILE_COUNT)
            hermitian.compute_outer(get_subtiles(as_tiles(phasors)[k, b], p), outer)
            matrix = get_subtiles(as_tiles(matrices)[k, b], p)
            for i in range(size):
                for j in range(i):
                    real = matrix[i, j] * outer[i, j] - matrix[j, i] * outer[j, i]
                    matrix[j, i] = matrix[i, j] * outer[j, i] + matrix[j, i] * outer[i, j]
                    matrix[i, j] = real


@cache
def _get_band_weights(bin_count: int) -> Array:
    """Return Gaussian weights, (bins, bands), about the centre of each band."""
    bin_positions = (np.arange(bin_count)[:, None] + 0.5) / BAND_BINS - 0.5
    offsets = bin_positions - np.arange(bin_count // BAND_BINS)
    return (np.exp(-0.5 * (offsets / SMOOTHING_BANDS) ** 2) / SMOOTHING_BANDS + 1e-9).astype(F32)
