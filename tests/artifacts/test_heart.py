"""The heartbeat."""

import numpy as np
import pytest

from benchmarks import eeg_scenes
from tests.support import synthetic_eeg as eeg
from tests.support.synthetic_eeg import NAMES, SAMPLERATE, clean_samples, compute_residual_ratio


def get_rate_bpm(result):
    return int(result.artifacts["heart"].reason.split()[0])


@pytest.mark.parametrize(("samplerate", "interval"), [(200, 0.8), (500, 0.5), (128, 1.3)])
def test_heart_is_removed_at_its_own_rate(rng, samplerate, interval):
    expected = eeg.generate_background(rng, samplerate=samplerate)
    heart, _ = eeg.generate_heart(rng, len(expected), samplerate, interval)
    result = clean_samples(expected + heart, "heart", samplerate=samplerate)
    # Most of that error is the noise in an average of so few beats.
    assert compute_residual_ratio(result.samples, expected, heart) < 0.35
    scene = eeg_scenes.Scene(expected, tuple(NAMES), samplerate)
    assert eeg_scenes.compute_locked_reduction(scene, heart, result.samples) > 0.8
    assert abs(get_rate_bpm(result) - 60 / interval) <= 2


def test_ecg_channel_finds_a_weak_heart_and_is_copied(rng):
    background = eeg.generate_background(rng)
    heart, lead = eeg.generate_heart(rng, len(background))
    samples = np.c_[background + heart / 20, lead]
    assert not clean_samples(samples[:, :-1], "heart").artifacts
    result = clean_samples(samples, "heart", [*NAMES, "EKG"])
    assert result.artifacts["heart"].reason == "75 beats a minute, timed by EKG"
    np.testing.assert_array_equal(result.samples[:, -1], lead)


def test_second_heart_is_removed_too(rng):
    expected = eeg.generate_background(rng)
    hearts = sum(eeg.generate_heart(rng, len(expected), interval=each)[0] for each in (0.7, 0.95))
    result = clean_samples(expected + hearts, "heart")
    assert "second rhythm" in result.artifacts["heart"].reason
    assert compute_residual_ratio(result.samples, expected, hearts) < 0.35


def test_responses_to_a_stimulus_train_are_not_heartbeats(rng):
    samples = eeg.generate_background(rng)
    # A few other transients of the same shape fall between the responses.
    times = np.r_[np.arange(1, 59, 0.731), 1.365 + 0.731 * np.array([10, 30, 50, 70])]
    waveform = eeg.generate_pulses(times, 0.012, len(samples))
    samples += np.outer(waveform, 80 * eeg.create_topography((0, -1), 0.5))
    result = clean_samples(samples, "heart")
    assert "have a constant rate" in result.diagnostics.notes[0]
    np.testing.assert_array_equal(result.samples, samples)


def test_twelve_lead_ecg_has_one_heart_and_no_blinks(data):
    leads = np.fromfile(data / "ecg/s0010_re.dat", "<i2").reshape(-1, 12).astype(float)
    result = clean_samples(leads, "blinks,heart", [""] * 12, 1000)
    assert {name: each.reason for name, each in result.artifacts.items()} == {
        "heart": "82 beats a minute"
    }
    scene = eeg_scenes.Scene(leads, (), 1000)
    before, after = (scene.filter_band(each, 1, 40).std() for each in (leads, result.samples))
    assert after < 0.15 * before


def test_foetal_heartbeat_stays_when_the_maternal_one_is_removed(rng):
    foetal, _ = eeg.generate_heart(rng, 40 * SAMPLERATE, interval=0.44)
    maternal = 5 * eeg.generate_heart(rng, len(foetal))[0]
    samples = maternal + foetal + rng.normal(size=foetal.shape)
    result = clean_samples(samples, "heart", eeg.NUMBERED_NAMES)
    assert abs(get_rate_bpm(result) - 75) <= 1
    assert compute_residual_ratio(result.samples, foetal, foetal) < 0.4
