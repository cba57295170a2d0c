"""Muscle bursts."""

import numpy as np
import pytest
from scipy import signal

from tests.support import synthetic_eeg as eeg
from tests.support.synthetic_eeg import NAMES, SAMPLERATE, clean_samples, compute_residual_ratio


def test_bursts_are_corrected_only_in_their_intervals_and_band(rng):
    expected = eeg.generate_background(rng)
    muscle = eeg.generate_muscle(rng, len(expected))
    result = clean_samples(expected + muscle, "muscle")
    assert compute_residual_ratio(result.samples, expected, muscle) < 0.2
    events = result.artifacts["muscle"].events
    np.testing.assert_allclose([event.onset for event in events], np.arange(5, 60, 8), atol=0.3)
    assert all(event.duration < 1.6 and "T7" in event.channels for event in events)
    correction = (expected + muscle - result.samples)[:, 6]
    frequencies, powers = signal.welch(np.array([correction, expected[:, 6]]), SAMPLERATE)
    assert (powers[0] < 0.01 * powers[1])[frequencies < 11].all()


@pytest.mark.parametrize("frequency", [14, 22])
def test_spindles_and_beta_bursts_are_not_changed(rng, frequency):
    samples = eeg.generate_background(rng)
    envelope = eeg.generate_pulses(np.arange(3, 60, 6), 0.3, len(samples))
    waveform = envelope * np.sin(2 * np.pi * frequency * np.arange(len(samples)) / SAMPLERATE)
    samples += np.outer(waveform, 80 * eeg.create_topography((0, 0), 0.6))
    np.testing.assert_array_equal(clean_samples(samples, "muscle").samples, samples)


def test_emg_channel_is_copied(rng):
    samples = eeg.generate_background(rng, 30) + eeg.generate_muscle(rng, 30 * SAMPLERATE)
    result = clean_samples(np.c_[samples, 3 * samples[:, 6]], "muscle", [*NAMES, "EMG chin"])
    assert result.artifacts["muscle"].most_changed_channel == "T7"
    np.testing.assert_array_equal(result.samples[:, -1], 3 * samples[:, 6])
