"""Formant synthesis of speech-like signals, for the demo and for tests without recordings."""

import numpy as np

from streambss.block import Array

# The first three formants of five vowels.
VOWEL_FORMANTS_HZ = np.array(
    [[730, 1090, 2440], [530, 1840, 2480], [290, 2250, 3000], [570, 840, 2410], [320, 870, 2240]]
)
FORMANT_BANDWIDTHS_HZ = np.array([110, 130, 190])
# The voices' mean pitches, far enough apart to distinguish by ear. Further voices reuse them.
MEAN_PITCHES_HZ = (115, 215, 160, 260, 95)
# Above this there are only aspiration noise and fricatives.
MAX_HARMONIC_HZ = 4500
# The fade at each end of a turn.
FADE_SECONDS = 0.02


def voices(count: int, seconds: float, samplerate: float = 16_000, seed: int = 0) -> Array:
    """Synthesize independent voices that all speak at once, in phrases of random syllables.

    Parameters
    ----------
    count : int
        The number of voices.
    seconds : float
    samplerate : float
        In Hz.
    seed : int

    Returns
    -------
    ndarray of shape (samples, count)
        Each column has unit variance.
    """
    sample_count = round(seconds * samplerate)
    columns = [
        _synthesize_voice(rng, sample_count, samplerate, MEAN_PITCHES_HZ[k % len(MEAN_PITCHES_HZ)])
        for k, rng in enumerate(np.random.default_rng(seed).spawn(count))
    ]
    return np.column_stack([column / column.std() for column in columns])


def conversation(
    count: int, seconds: float, samplerate: float = 16_000, seed: int = 0
) -> tuple[Array, list[tuple[int, float, float]]]:
    """Synthesize voices that take turns of 2.5 to 5 s, with gaps or overlaps of up to 0.4 s.

    The parameters are those of `voices`.

    Returns
    -------
    speech : ndarray of shape (samples, count)
    turns : list of (talker, start, end)
        The times are in seconds.
    """
    speech = voices(count, seconds, samplerate, seed)
    rng = np.random.default_rng(seed)
    times = np.arange(len(speech)) / samplerate
    gates = np.zeros_like(speech)
    turns: list[tuple[int, float, float]] = []
    start = 0.0
    while start < seconds - 1:
        talker = len(turns) % count
        end = min(start + rng.uniform(2.5, 5), seconds)
        gates[:, talker] += (np.minimum(times - start, end - times) / FADE_SECONDS).clip(0, 1)
        turns.append((talker, start, end))
        start = end + rng.uniform(-0.4, 0.4)
    return speech * gates.clip(max=1), turns


def _synthesize_voice(
    rng: np.random.Generator, sample_count: int, samplerate: float, pitch_hz: float
) -> Array:
    segments: list[Array] = []
    total_length = 0
    while total_length < sample_count:
        # The pitch declines over a phrase, and a pause follows it.
        phrase = []
        for declination in np.linspace(1.15, 0.88, rng.integers(4, 10)):
            if rng.random() < 0.45:
                phrase.append(_synthesize_fricative(rng, samplerate))
            syllable_pitch_hz = pitch_hz * declination * rng.uniform(0.9, 1.1)
            phrase.append(_synthesize_vowel(rng, samplerate, syllable_pitch_hz))
        phrase.append(np.zeros(round(rng.uniform(0.15, 0.5) * samplerate)))
        segments += phrase
        total_length += sum(map(len, phrase))
    return np.concatenate(segments)[:sample_count]


def _synthesize_vowel(rng: np.random.Generator, samplerate: float, pitch_hz: float) -> Array:
    """Return a syllable that glides in pitch, and from one vowel towards another."""
    length = round(rng.uniform(0.12, 0.32) * samplerate)
    progress = np.linspace(0, 1, length)
    glide = rng.uniform(-0.18, 0.18)
    contour_hz = pitch_hz * (1 + glide * progress + 0.04 * np.sin(np.pi * progress))
    phase = 2 * np.pi * np.cumsum(contour_hz) / samplerate
    harmonic_count = max(min(MAX_HARMONIC_HZ, samplerate / 2) // contour_hz.max(), 1)
    harmonics = np.arange(1, harmonic_count + 1)
    # A lower voice has a longer vocal tract, and so lower formants.
    vowels = rng.integers(len(VOWEL_FORMANTS_HZ), size=2)
    formant_pair = VOWEL_FORMANTS_HZ[vowels] * (pitch_hz / 120) ** 0.2
    amplitudes = [
        _compute_tract_gain(harmonics * pitch_hz, formants) / harmonics for formants in formant_pair
    ]
    start_vowel, end_vowel = np.array(amplitudes) @ np.sin(harmonics[:, None] * phase)
    voiced = start_vowel + (end_vowel - start_vowel) * progress**2 / 2
    tract_gain = _compute_tract_gain(np.fft.rfftfreq(length, 1 / samplerate), formant_pair[0])
    aspiration = _synthesize_noise(rng, tract_gain**0.5, length)
    envelope = np.sin(np.pi * progress**0.8) ** 0.8 * rng.uniform(0.4, 1)
    return np.asarray((voiced / voiced.std() + 0.04 * aspiration) * envelope)


def _compute_tract_gain(frequencies_hz: Array, formants_hz: Array) -> Array:
    """Return the magnitude response of a cascade of second-order resonators."""
    ratios = frequencies_hz[..., None] / formants_hz
    denominators = 1 - ratios**2 + 1j * ratios * FORMANT_BANDWIDTHS_HZ / formants_hz
    return np.asarray(1 / np.abs(denominators).prod(axis=-1))


def _synthesize_fricative(rng: np.random.Generator, samplerate: float) -> Array:
    length = round(rng.uniform(0.04, 0.11) * samplerate)
    offsets_hz = np.fft.rfftfreq(length, 1 / samplerate) - rng.uniform(2500, 6000)
    noise = _synthesize_noise(rng, 1 / (1 + (offsets_hz / 1200) ** 2), length)
    return np.asarray(noise * np.hanning(length) * rng.uniform(0.05, 0.2))


def _synthesize_noise(rng: np.random.Generator, magnitude: Array, length: int) -> Array:
    """Return Gaussian noise of unit variance, filtered by the response `magnitude`."""
    noise = np.fft.irfft(np.fft.rfft(rng.standard_normal(length)) * magnitude, length)
    return noise / noise.std()
