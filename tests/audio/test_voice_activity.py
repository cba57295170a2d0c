"""The voice activity detector against a numpy reference, and on known signals."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from streambss.audio import voice_activity
from streambss.audio.voice_activity import VoiceActivityDetector, compute_frame_powers

FRAME_SECONDS = 0.02
WINDOW_FRAMES, AVERAGE_FRAMES = 150, 4


def test_frame_powers_are_variances_despite_an_offset():
    samples = 1e6 + np.random.default_rng(0).standard_normal((3, 1000))
    expected = samples[:, :960].reshape(3, -1, 64).var(axis=2).T
    np.testing.assert_allclose(compute_frame_powers(samples, 64), expected)


@pytest.mark.parametrize("has_shared_noise", [False, True])
def test_activity_matches_the_reference_for_any_chunking(has_shared_noise):
    powers = 10 ** np.random.default_rng(0).uniform(-3, 0, (500, 2))
    detector = VoiceActivityDetector(2, FRAME_SECONDS, has_shared_noise=has_shared_noise)
    is_active = np.concatenate([detector.push_frames(part) for part in np.split(powers, [1, 290])])
    windows = sliding_window_view(powers, WINDOW_FRAMES + 1, axis=0)
    noisy = windows.sum(axis=1, keepdims=True) if has_shared_noise else windows
    floors = sliding_window_view(noisy, AVERAGE_FRAMES, axis=2).mean(axis=3).min(axis=2)
    thresholds = np.maximum(
        voice_activity.MIN_PEAK_FRACTION * windows.max(axis=2),
        voice_activity.NOISE_FLOOR_FACTOR * floors,
    )
    np.testing.assert_array_equal(is_active[WINDOW_FRAMES:], powers[WINDOW_FRAMES:] > thresholds)


def test_click_is_forgotten_after_the_window():
    powers = np.tile(np.repeat([1e-3, 1.0], 10), 20)[:, None]
    is_speech = powers == 1
    powers[15] = 1e4
    is_active = VoiceActivityDetector(1, FRAME_SECONDS, has_shared_noise=False).push_frames(powers)
    np.testing.assert_array_equal(is_active[16 + WINDOW_FRAMES :], is_speech[16 + WINDOW_FRAMES :])
