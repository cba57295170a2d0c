"""The streaming STFT against numpy, and its perfect reconstruction."""

import numpy as np
import pytest

from streambss.audio import stft


@pytest.mark.parametrize("channel_count", [2, 5])
def test_stft_equals_fft_of_windowed_frames(channel_count):
    samples = np.random.default_rng(0).random((channel_count, 100), np.float32)
    window = stft.create_hann_window(32)
    expected = np.fft.rfft([samples[:, start : start + 32] * window for start in range(0, 69, 8)])
    tolerance = 2e-4 * np.abs(expected).max()
    actual = stft.compute_stft(samples, window, 8)
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=tolerance)


@pytest.mark.parametrize(
    "windows",
    [stft.create_symmetric_windows(64), stft.create_low_delay_windows(64, 4)],
    ids=["symmetric", "low_delay"],
)
def test_overlap_add_reconstructs_chunked_stream(windows):
    samples = np.random.default_rng(0).standard_normal((640, 2))
    samples[: windows.hop_samples] = 0  # So that no DC offset is detected.
    hop = windows.hop_samples
    framer = stft.Framer(2, hop, len(windows.analysis) - hop)
    adder = stft.OverlapAdder(2, windows)
    outputs = []
    for chunk in np.split(samples, [1, 3, 70, 71, 300]):
        if (blocks := framer.push_samples(chunk)) is not None:
            spectra = stft.compute_stft(blocks, windows.analysis, hop)
            outputs.append(adder.push_spectra(spectra, np.arange(2)).T)
    delay = len(windows.synthesis) - hop
    np.testing.assert_allclose(np.concatenate(outputs)[delay:], samples[:-delay], atol=1e-5)
