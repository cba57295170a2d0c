"""A summary of some channels in bounded memory: their envelopes, spectra and one excerpt."""

from collections.abc import Callable

import numpy as np
from scipy import fft

from streambss._util.buffers import BlockBuffer
from streambss._util.state import Stateful
from streambss.block import Array

# At least half of the bins are in use, which is more than a screen has pixel columns.
ENVELOPE_BIN_COUNT = 4096
# For Welch's method: a resolution of 1 Hz or finer for EEG, and of 47 Hz at 48 kHz.
SPECTRUM_FRAME_SAMPLES = 1024


class Trace(Stateful):
    """Consumes samples in windows of `window_length`, so the result does not depend on chunking.

    Arrays have shape (channels, time), along which numpy reduces fastest.
    """

    def __init__(
        self, channel_count: int, window_length: int, dtype: np.dtype, *, has_spectra: bool
    ) -> None:
        self.has_spectra = has_spectra
        self._buffer = BlockBuffer(window_length, channel_count, dtype)
        self.sample_count = 0  # Excludes the samples in the buffer.
        self.bin_width = 1
        self.minima = np.full((channel_count, ENVELOPE_BIN_COUNT), np.nan)
        self.maxima = np.full((channel_count, ENVELOPE_BIN_COUNT), np.nan)
        self.power = np.zeros((channel_count, SPECTRUM_FRAME_SAMPLES // 2 + 1))
        self.excerpt_buffer = np.zeros((channel_count, window_length), dtype)
        self.excerpt_start = self.excerpt_length = 0

    def add_samples(self, samples: Array, is_excerpt: Callable[[int, Array], bool]) -> None:
        """``is_excerpt(start, window)`` decides whether a complete window replaces the excerpt."""
        for rows in self._buffer.push_rows(samples):
            window = np.ascontiguousarray(rows.T)
            self._add_window(window, is_excerpt(self.sample_count, window))

    def flush_samples(self) -> None:
        if len(rows := self._buffer.flush_rows()):
            self._add_window(rows.T, is_excerpt=not self.excerpt_length)

    @property
    def excerpt(self) -> Array:
        return self.excerpt_buffer[:, : self.excerpt_length]

    @property
    def envelope(self) -> tuple[Array, Array]:
        """The minimum and the maximum in each of some equal segments of the recording."""
        bin_count = -(-self.sample_count // self.bin_width)
        return self.minima[:, :bin_count], self.maxima[:, :bin_count]

    def _add_window(self, window: Array, is_excerpt: bool) -> None:
        if is_excerpt:
            self.excerpt_start, self.excerpt_length = self.sample_count, window.shape[1]
            self.excerpt[:] = window
        self._extend_envelope(window)
        if self.has_spectra:
            self._add_spectra(window)
        self.sample_count += window.shape[1]

    def _extend_envelope(self, window: Array) -> None:
        end, half = self.sample_count + window.shape[1], ENVELOPE_BIN_COUNT // 2
        reductions = ((np.fmin, self.minima), (np.fmax, self.maxima))
        while end > ENVELOPE_BIN_COUNT * self.bin_width:
            self.bin_width *= 2
            for ufunc, bins in reductions:
                bins[:, :half] = ufunc(bins[:, ::2], bins[:, 1::2])
                bins[:, half:] = np.nan
        indices = np.arange(self.sample_count // self.bin_width, -(-end // self.bin_width))
        edges = np.maximum(indices * self.bin_width - self.sample_count, 0)
        for ufunc, bins in reductions:
            bins[:, indices] = ufunc(bins[:, indices], ufunc.reduceat(window, edges, axis=1))

    def _add_spectra(self, window: Array) -> None:
        length = min(SPECTRUM_FRAME_SAMPLES, window.shape[1])
        frames = center_rows(window)[:, : window.shape[1] // length * length]
        frames = frames.reshape(len(window), -1, length)
        spectra = fft.rfft(frames * np.hanning(length).astype(frames.dtype), SPECTRUM_FRAME_SAMPLES)
        self.power += (np.abs(spectra).astype(float) ** 2).sum(axis=1)


def center_rows(rows: Array) -> Array:
    """Return each row minus its mean, with zeros in its gaps."""
    is_finite = np.isfinite(rows)
    rows = np.where(is_finite, rows, 0)
    mean = rows.sum(axis=1, keepdims=True) / np.maximum(is_finite.sum(axis=1, keepdims=True), 1)
    return (rows - mean.astype(rows.dtype)) * is_finite
