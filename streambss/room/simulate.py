"""Simulation of a linear microphone array in a rectangular room."""

import numpy as np
from numpy.typing import ArrayLike

from streambss.block import Array
from streambss.errors import InputError

SOUND_SPEED_METERS_PER_SECOND = 343.0
# A living room, with the first microphone on a table.
ROOM_SIZE_METERS = np.array([5.2, 4.3, 2.7])
ARRAY_POSITION_METERS = np.array([2.4, 1.3, 1.1])
SOURCE_DISTANCE_METERS = 1.1
# Reflections are placed on an oversampled grid, for fractional delays.
DELAY_OVERSAMPLING = 16
# Reflections that are all positive add up near 0 Hz, where no real talker or microphone responds.
HIGHPASS_HZ = 50


def simulate_room(
    sources: ArrayLike,
    samplerate: float,
    *,
    microphones: int | None = None,
    spacing: float = 0.08,
    rt60: float = 0.2,
    seed: int = 0,
) -> tuple[Array, Array]:
    """Position the sources on an arc in front of a linear array, and return its recording.

    The impulse responses follow "Image method for efficiently simulating small-room acoustics".

    Parameters
    ----------
    sources : array_like of shape (samples, sources)
    samplerate : float
        In Hz.
    microphones : int, optional
        The microphone count. The default is the source count.
    spacing : float
        The distance between adjacent microphones, in metres.
    rt60 : float
        The reverberation time, from 0.12 to 1 s.
    seed : int
        Of the jitter in the sources' angles.

    Returns
    -------
    mixture : ndarray of shape (samples, microphones)
    images : ndarray of shape (samples, sources)
        Each source alone at the first microphone. They sum to that microphone's signal.
    """
    dry = np.asarray(sources, dtype=float)
    if dry.ndim != 2 or not dry.size:
        raise InputError(f"sources has shape {dry.shape}; expected nonempty (samples, sources)")
    if not 0.12 <= rt60 <= 1:
        raise InputError(f"rt60 is {rt60}; expected 0.12 to 1 s")
    sample_count, source_count = dry.shape
    microphone_offsets = np.outer(np.arange(microphones or source_count), [spacing, 0, 0])
    microphone_positions = ARRAY_POSITION_METERS + microphone_offsets
    jitter = np.random.default_rng(seed).uniform(0.35, 0.65, source_count)
    angles = np.pi * (np.arange(source_count) + jitter) / source_count
    directions = np.column_stack([np.cos(angles), np.sin(angles), np.full(source_count, 0.2)])
    fft_size = 1 << (sample_count + round(rt60 * samplerate)).bit_length()
    mixture = np.zeros((sample_count, len(microphone_positions)))
    images = np.empty_like(dry)
    for k, source_position in enumerate(
        ARRAY_POSITION_METERS + SOURCE_DISTANCE_METERS * directions
    ):
        responses = [
            _compute_impulse_response(source_position, position, samplerate, rt60)
            for position in microphone_positions
        ]
        image = np.fft.irfft(np.fft.rfft(responses, fft_size) * np.fft.rfft(dry[:, k], fft_size))
        mixture += image[:, :sample_count].T
        images[:, k] = image[0, :sample_count]
    return mixture, images


def _compute_impulse_response(
    source_position: Array, microphone_position: Array, samplerate: float, rt60: float
) -> Array:
    surface_area = 2 * (ROOM_SIZE_METERS * np.roll(ROOM_SIZE_METERS, 1)).sum()
    absorption = 0.161 * ROOM_SIZE_METERS.prod() / (surface_area * rt60)  # Sabine's formula
    reflection_coefficient = np.sqrt(1 - absorption)
    max_distance = SOUND_SPEED_METERS_PER_SECOND * rt60
    squared_distances = np.zeros(())
    reflection_counts = np.zeros(())
    for length, source, microphone in zip(
        ROOM_SIZE_METERS, source_position, microphone_position, strict=True
    ):
        orders = np.arange(-int(max_distance / length) - 1, int(max_distance / length) + 2)
        image_coordinates = orders * length + np.where(orders % 2, length - source, source)
        squared_distances = np.add.outer(squared_distances, (image_coordinates - microphone) ** 2)
        reflection_counts = np.add.outer(reflection_counts, np.abs(orders))
    distances = np.sqrt(squared_distances.ravel())
    amplitudes = reflection_coefficient ** reflection_counts.ravel() / distances
    delays = np.rint(distances / SOUND_SPEED_METERS_PER_SECOND * samplerate * DELAY_OVERSAMPLING)
    tap_count = round(rt60 * samplerate)
    oversampled = np.bincount(delays.astype(int), amplitudes)
    spectrum = np.fft.rfft(oversampled, tap_count * DELAY_OVERSAMPLING)[: tap_count // 2 + 1]
    s = 1j * np.fft.rfftfreq(tap_count, 1 / samplerate) / HIGHPASS_HZ
    return np.fft.irfft(spectrum * s / (1 + s), tap_count)
