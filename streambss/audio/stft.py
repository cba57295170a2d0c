"""The streaming short-time Fourier transform (STFT): windows, framing and overlap-add."""

from typing import NamedTuple

import numpy as np
from scipy import fft

from streambss._kernels.jit import jit_kernel
from streambss._util.buffers import BlockBuffer
from streambss._util.state import Stateful
from streambss.block import Array


class StftWindows(NamedTuple):
    """A pair of windows that gives perfect reconstruction at a hop of `hop_samples`.

    The synthesis window is aligned with the end of the analysis window, so its length alone
    determines the latency.
    """

    analysis: Array
    synthesis: Array
    hop_samples: int


def create_hann_window(length: int) -> Array:
    """Return a periodic Hann window, as float32."""
    return np.hanning(length + 1)[:-1].astype(np.float32)


def create_symmetric_windows(frame_samples: int) -> StftWindows:
    """Return Hann windows with 75% overlap. `frame_samples` must be a multiple of 4."""
    window = create_hann_window(frame_samples)
    # Squared Hann windows at this overlap sum to 1.5.
    return StftWindows(window, window / np.float32(1.5), frame_samples // 4)


def create_low_delay_windows(frame_samples: int, hop_samples: int) -> StftWindows:
    """Return an analysis window that peaks one hop before its end, and a synthesis window of two.

    The design follows "A low delay, variable resolution, perfect reconstruction spectral
    analysis-synthesis system for speech enhancement".
    """
    rise_samples = frame_samples - hop_samples
    rise = create_hann_window(2 * rise_samples)[:rise_samples]
    product = create_hann_window(2 * hop_samples)
    analysis = np.sqrt(np.concatenate([rise, product[hop_samples:]]))
    return StftWindows(analysis, product / analysis[-2 * hop_samples :], hop_samples)


class Framer(Stateful):
    """Buffers a stream into blocks of `block_samples`, preceded by `overlap_samples` of history.

    Attributes
    ----------
    sample_count : int
        The samples pushed so far.
    dc_offset : ndarray of shape (channels,)
        Subtracted from every sample, since a large offset would exhaust float32 precision. It is
        the first block's mean where that exceeds the block's standard deviation. Elsewhere it is
        zero, because a smaller mean may belong to the signal.
    """

    def __init__(self, channel_count: int, block_samples: int, overlap_samples: int) -> None:
        self.buffer = BlockBuffer(block_samples, channel_count)
        self.sample_count = 0
        self.dc_offset = np.zeros(channel_count)
        self._history = np.zeros((channel_count, overlap_samples), np.float32)

    def push_samples(self, samples: Array) -> Array | None:
        """Append (samples, channels), and return the completed blocks, or None if there is none.

        The result is float32, of shape (channels, overlap_samples + blocks * block_samples).
        """
        segments: list[Array] = [self._history]
        for block in self.buffer.push_rows(samples):
            is_first_block = self.sample_count < len(block) and len(segments) == 1
            if is_first_block:
                mean = block.mean(axis=0)
                self.dc_offset[:] = np.where(np.abs(mean) > block.std(axis=0), mean, 0)
            segments.append(np.empty(block.T.shape, np.float32))
            np.subtract(block.T, self.dc_offset[:, None], out=segments[-1], casting="same_kind")
        self.sample_count += len(samples)
        if len(segments) == 1:
            return None
        joined = np.concatenate(segments, axis=1)
        self._history[:] = joined[:, -self._history.shape[1] :]
        return joined


def compute_stft(samples: Array, window: Array, hop_samples: int) -> Array:
    """Return complex64 spectra, (frames, channels, bins), of float32 (channels, samples)."""
    return np.asarray(fft.rfft(_extract_frames(np.ascontiguousarray(samples), window, hop_samples)))


@jit_kernel
def _extract_frames(samples: Array, window: Array, hop_samples: int) -> Array:
    """Return the windowed frames, (frames, channels, len(window))."""
    frame_count = (samples.shape[1] - len(window)) // hop_samples + 1
    frames = np.empty((frame_count, len(samples), len(window)), np.float32)
    for t in range(frame_count):
        for channel in range(len(samples)):
            segment = samples[channel, t * hop_samples :]
            for n in range(len(window)):
                frames[t, channel, n] = segment[n] * window[n]
    return frames


class OverlapAdder(Stateful):
    """The inverse STFT of a stream, by weighted overlap-add."""

    transient_attributes = ("_windows",)

    def __init__(self, channel_count: int, windows: StftWindows) -> None:
        self._windows = windows
        overlap_samples = len(windows.synthesis) - windows.hop_samples
        self._overlap = np.zeros((channel_count, overlap_samples), np.float32)

    def push_spectra(self, spectra: Array, channel_indices: Array) -> Array:
        """Add the next frames, and return the completed samples, (channels, frames * hop).

        `spectra` has shape (frames, len(channel_indices), bins). The other channels are silent
        in these frames, and cost no transform.
        """
        analysis, synthesis, hop = self._windows
        frames = fft.irfft(spectra, len(analysis))[..., -len(synthesis) :] * synthesis
        completed_count = len(frames) * hop
        padding = np.zeros((len(self._overlap), completed_count), np.float32)
        output = np.concatenate([self._overlap, padding], axis=1)
        for t, frame in enumerate(frames):
            for channel, samples in zip(channel_indices.tolist(), frame, strict=True):
                output[channel, t * hop : t * hop + len(synthesis)] += samples
        self._overlap[:] = output[:, completed_count:]
        return output[:, :completed_count]
