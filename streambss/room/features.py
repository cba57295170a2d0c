"""The input of the room model: its microphones, its STFT, and each bin's direction and power."""

import numpy as np
from scipy import fft

from streambss._kernels.jit import jit_kernel
from streambss._kernels.simd_tiles import F32, TILE_BINS
from streambss.audio import stft
from streambss.block import Array

# Half this length costs 2 to 5 dB in ordinary rooms.
LONG_FRAME_SECONDS = 0.256
# The length of a long frame over that of a short one.
FRAME_LENGTH_RATIO = 8
LOW_DELAY_LATENCY_SECONDS = 0.032
# Time grows with the cube of the count, and more microphones add little for a few talkers.
MAX_MODELED_MICROPHONES = 8
# Far below any power that float32 samples can have, and safe to divide by.
POWER_FLOOR = 1e-100


def select_microphones(channel_count: int) -> Array:
    """Return the indices of the modeled channels, evenly spaced from the first to the last."""
    modeled_count = min(channel_count, MAX_MODELED_MICROPHONES)
    return np.linspace(0, channel_count - 1, modeled_count).round().astype(int)


def create_windows(samplerate: float, low_delay: bool) -> stft.StftWindows:
    """Return the windows of the long frames, whose length is a fast FFT size divisible by 32."""
    min_length = max(round(LONG_FRAME_SECONDS / 32 * samplerate), 4)
    frame_samples = 32 * fft.next_fast_len(min_length, real=True)
    if not low_delay:
        return stft.create_symmetric_windows(frame_samples)
    hop_samples = max(int(LOW_DELAY_LATENCY_SECONDS / 2 * samplerate), 1)
    return stft.create_low_delay_windows(frame_samples, hop_samples)


@jit_kernel
def compute_directions(spectra: Array, microphones: Array, tile_count: int) -> tuple[Array, Array]:
    """Split each bin's vector of microphone values into a unit-norm direction and a power.

    Parameters
    ----------
    spectra : ndarray of shape (frames, channels, bins)
    microphones : ndarray
        The indices of the channels to use.
    tile_count : int

    Returns
    -------
    directions : ndarray of shape (frames, tiles, 2, microphones, TILE_BINS)
        Real and imaginary parts. They are zero in a silent bin and past the end of the spectrum.
    power : ndarray of shape (frames, tiles, TILE_BINS)
        The sum over the microphones, at least `POWER_FLOOR`.
    """
    directions = np.zeros((len(spectra), tile_count, 2, len(microphones), TILE_BINS), F32)
    power = np.full((len(spectra), tile_count, TILE_BINS), POWER_FLOOR)
    scale = np.empty(TILE_BINS)
    for t in range(len(spectra)):
        for b in range(tile_count):
            for channel in microphones:
                x = spectra[t, channel, b * TILE_BINS : (b + 1) * TILE_BINS]
                for f in range(len(x)):
                    power[t, b, f] += np.float64(x[f].real) ** 2 + np.float64(x[f].imag) ** 2
            for f in range(TILE_BINS):
                scale[f] = 1 / np.sqrt(power[t, b, f])
            for i, channel in enumerate(microphones):
                x = spectra[t, channel, b * TILE_BINS : (b + 1) * TILE_BINS]
                for f in range(len(x)):
                    directions[t, b, 0, i, f] = x[f].real * scale[f]
                    directions[t, b, 1, i, f] = x[f].imag * scale[f]
    return directions, power
