"""Mains hum."""

import numpy as np
import pytest
from scipy import signal

from streambss.artifacts.mains import HumCanceller, MainsModel
from tests.support import synthetic_eeg as eeg
from tests.support.synthetic_eeg import clean_samples, compute_residual_ratio


@pytest.mark.parametrize(
    ("samplerate", "frequency", "harmonics", "listed"),
    [
        (200, 50.03, (1,), "50"),
        (500, 59.95, (1, 3), "60, 180"),
        (500, 50.0, (2, 4), "100, 200"),
        (128, 50.02, (1, 2, 3), "50, 28, 22"),
        (100, 60.02, (1,), "40"),
    ],
)
def test_hum_is_removed_with_its_harmonics_and_aliases(
    rng, samplerate, frequency, harmonics, listed
):
    expected = eeg.generate_background(rng, 30, samplerate)
    hum = eeg.generate_hum(rng, len(expected), samplerate, frequency, harmonics)
    result = clean_samples(expected + hum, "mains", samplerate=samplerate)
    assert compute_residual_ratio(result.samples, expected, hum) < 0.12
    assert f"hum at {listed} Hz" in result.artifacts["mains"].reason


def test_pulse_train_is_removed_with_all_its_harmonics(rng):
    times = np.arange(30_000) / 5000
    phases = (50.01 * times % 1 - 0.5) / 50.01
    hum = np.outer(phases / 3e-4 * np.exp(-0.5 * (phases / 3e-4) ** 2), [12, -9, 6, 15])
    expected = rng.normal(size=hum.shape)
    cleaned = clean_samples(expected + hum, "mains", [""] * 4, 5000).samples
    assert compute_residual_ratio(cleaned, expected, hum) ** 2 < 0.05


def test_rhythm_at_the_alias_of_a_harmonic_stays(rng):
    expected = eeg.generate_background(rng, samplerate=250)
    sections = signal.butter(2, [9.8, 10.2], "bandpass", fs=250, output="sos")
    rhythm = signal.sosfilt(sections, rng.normal(size=len(expected)))
    expected += 30 * rhythm[:, None] / rhythm.std()
    hum = eeg.generate_hum(rng, len(expected), 250, 60.0)
    result = clean_samples(expected + hum, "mains", samplerate=250)
    assert "hum at 60 Hz," in result.artifacts["mains"].reason
    assert compute_residual_ratio(result.samples, expected, hum) < 0.15


@pytest.mark.parametrize(("frequency", "note_seconds"), [(49.0, 12), (50.0, 0.5), (50.1, 1.7)])
def test_bass_notes_are_not_changed(rng, frequency, note_seconds):
    elapsed = np.arange(48_000) / 4000 % note_seconds
    phases = rng.uniform(0, 7, 100)[(np.arange(48_000) / 4000 // note_seconds).astype(int)]
    phases = phases + 2 * np.pi * frequency * elapsed
    notes = np.exp(-2 * elapsed / note_seconds) * sum(np.sin(k * phases) / k for k in range(1, 6))
    samples = np.outer(notes, [1, 0.4]) + rng.normal(0, 0.01, (48_000, 2))
    np.testing.assert_array_equal(clean_samples(samples, "mains", [""] * 2, 4000).samples, samples)


def test_step_does_not_make_the_canceller_ring(rng):
    expected = eeg.generate_background(rng, 30)
    hum = eeg.generate_hum(rng, len(expected))
    expected[3000:] += 1e5
    assert np.abs(clean_samples(expected + hum, "mains").samples - expected).max() < 10


def test_canceller_equals_a_second_order_notch(rng):
    samples = rng.uniform(-1, 1, (2000, 1))
    samples[:2, 0] = 0, 1
    model = MainsModel("", 0.0, np.array([50]), np.array([50.0]), np.ones((1, 1)), np.zeros((1, 1)))
    canceller = HumCanceller(1, 400)
    canceller.set_model(model)
    hum = np.concatenate([canceller.estimate_hum(part) for part in np.split(samples, [1, 700])])
    expected = signal.lfilter(*signal.iirnotch(50, 50, 400), samples, axis=0)
    np.testing.assert_allclose(samples - hum, expected, atol=1e-5)
