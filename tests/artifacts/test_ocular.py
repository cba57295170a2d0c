"""Blinks and horizontal eye movements, and the signals that resemble them."""

import numpy as np
import pytest
from scipy import signal

from streambss.artifacts.dsp import subtract_baseline
from streambss.artifacts.montage import Montage
from streambss.block import describe_channel
from tests.support import synthetic_eeg as eeg
from tests.support.synthetic_eeg import NAMES, SAMPLERATE, clean_samples, compute_residual_ratio


@pytest.mark.parametrize("names", [NAMES, eeg.NUMBERED_NAMES])
def test_blinks_are_corrected_only_in_their_intervals_and_band(rng, names):
    expected = eeg.generate_background(rng)
    blinks = eeg.generate_blinks(rng, len(expected))
    result = clean_samples(expected + blinks, "blinks", names)
    assert compute_residual_ratio(result.samples, expected, blinks) < 0.2
    peaks, _ = signal.find_peaks(blinks[:, 0], 100)
    is_listed = np.zeros(len(expected), bool)
    for event in result.artifacts["blinks"].events:
        is_listed[event.sample : event.sample + event.sample_count] = True
    correction = expected + blinks - result.samples
    np.testing.assert_array_equal(correction.any(axis=1), is_listed)
    assert is_listed[peaks].all() and is_listed.sum() < 1.1 * SAMPLERATE * len(peaks)
    frequencies, powers = signal.welch(np.c_[correction[:, 0], expected[:, 0]].T, SAMPLERATE)
    assert (powers[0] < 0.01 * powers[1])[frequencies > 25].all()


def test_blink_with_two_components_is_removed_whole(rng):
    expected = eeg.generate_background(rng)
    blinks = eeg.generate_blinks(rng, len(expected), centre=(-0.1, 1.2))
    blinks += np.outer(np.gradient(blinks[:, 0]), 6 * eeg.create_topography((0.5, 1), 0.3))
    result = clean_samples(expected + blinks, "blinks")
    assert compute_residual_ratio(result.samples, expected, blinks) < 0.22


def test_blinks_are_removed_between_movements(rng):
    expected = eeg.generate_background(rng)
    blinks = eeg.generate_blinks(rng, len(expected))
    samples, is_still = expected + blinks, np.arange(len(expected)) // SAMPLERATE % 10 > 1
    movement = 30 * eeg.generate_background(rng) @ rng.normal(size=(len(NAMES),) * 2)
    samples[~is_still] += movement[~is_still]
    cleaned = clean_samples(samples, "blinks").samples
    assert compute_residual_ratio(cleaned[is_still], expected[is_still], blinks[is_still]) < 0.3


@pytest.mark.parametrize("gain", [1, -1e-6])
@pytest.mark.parametrize("reference", [slice(None), slice(8, 9), slice(0, 2)])
def test_blinks_are_removed_in_any_reference_polarity_and_unit(rng, reference, gain):
    expected, blinks = (
        gain * (samples - samples[:, reference].mean(axis=1, keepdims=True))
        for samples in (eeg.generate_background(rng), eeg.generate_blinks(rng, 60 * SAMPLERATE))
    )
    cleaned = clean_samples(expected + blinks, "blinks").samples
    assert compute_residual_ratio(cleaned, expected, blinks) < 0.25


def test_blinks_are_removed_despite_a_zero_row_offsets_drift_and_hum(rng):
    expected = eeg.generate_background(rng) + rng.uniform(-5e4, 5e4, len(NAMES))
    expected += np.outer(np.arange(len(expected)) / SAMPLERATE, rng.normal(0, 100, len(NAMES)))
    expected += 20 * eeg.generate_hum(rng, len(expected))
    blinks = eeg.generate_blinks(rng, len(expected))
    samples = expected + blinks
    samples[0] = 0
    cleaned = clean_samples(samples, "blinks", eeg.NUMBERED_NAMES).samples
    assert not cleaned[0].any()
    assert compute_residual_ratio(cleaned[1:], expected[1:], blinks) < 0.2


def generate_k_complexes(times, length):
    waveform = 0.6 * eeg.generate_pulses(times + 0.4, 0.15, length)
    waveform -= eeg.generate_pulses(times, 0.1, length)
    return np.outer(waveform, 200 * eeg.create_topography((0, 0.5), 1.2))


@pytest.mark.parametrize("names", [NAMES, ["Fp1", "Oz"]])
def test_k_complexes_stay_in_a_recording_that_also_has_blinks(rng, names):
    samples = eeg.generate_background(rng, 90)
    samples[: 45 * SAMPLERATE] += eeg.generate_blinks(rng, 45 * SAMPLERATE)
    complexes = generate_k_complexes(np.arange(50, 88, 7), len(samples))
    columns = [NAMES.index(name) for name in names]
    samples, waveform = (samples + complexes)[:, columns], complexes[:, 0]
    result = clean_samples(samples, "blinks", names)
    assert result.artifacts["blinks"].variance_removed > 0.2
    assert abs((samples - result.samples)[:, 0] @ waveform) < 0.05 * waveform @ waveform


@pytest.mark.parametrize("kind", ["pop", "spikes", "slow wave", "k-complex", "alpha", "tone"])
def test_signals_that_resemble_artifacts_are_not_changed(rng, kind):
    samples = eeg.generate_background(rng)
    length, times = len(samples), np.cumsum(rng.uniform(0.4, 5, 30))
    phases = 2 * np.pi * np.arange(length) / SAMPLERATE
    waveform, centre, decay_distance = {
        "pop": (eeg.generate_pulses(times, 0.07, length), (-0.3, 0.95), 0.01),
        "spikes": (eeg.generate_pulses(times, 0.012, length), (0, 1), 0.5),
        "slow wave": (eeg.generate_pulses(times, 0.12, length), (0, 0.3), 0.8),
        "k-complex": (generate_k_complexes(times[::3], length)[:, 3] / 200, (0, 0.5), 1.2),
        "alpha": (np.sin(10 * phases) / 5, (0, -1), 0.5),
        "tone": (np.sin(40 * phases) / 5, (0, 0), 1),
    }[kind]
    samples += 300 * np.outer(waveform, eeg.create_topography(centre, decay_distance))
    result = clean_samples(samples, "blinks,eyes,heart,mains,muscle")
    assert not result.artifacts
    np.testing.assert_array_equal(result.samples, samples)


def test_glances_are_eye_movements_and_not_blinks(rng):
    expected = eeg.generate_background(rng)
    glances = eeg.generate_glances(rng, len(expected))
    result = clean_samples(expected + glances, "blinks,eyes")
    assert list(result.artifacts) == ["eyes"]
    assert compute_residual_ratio(result.samples, expected, glances) < 0.2


def test_eyes_leaves_the_blinks(rng):
    expected = eeg.generate_background(rng) + eeg.generate_blinks(rng, 60 * SAMPLERATE)
    glances = eeg.generate_glances(rng, len(expected))
    cleaned = clean_samples(expected + glances, "eyes").samples
    assert compute_residual_ratio(cleaned, expected, glances) < 0.25


def test_horizontal_eog_channel_finds_glances_without_a_montage_and_is_copied(rng):
    expected = eeg.generate_background(rng)
    glances = eeg.generate_glances(rng, len(expected))
    eog = 3 * glances[:, 5] + rng.normal(0, 5, len(expected))
    result = clean_samples(np.c_[expected + glances, eog], "eyes", [*eeg.NUMBERED_NAMES, "HEOG"])
    assert compute_residual_ratio(result.samples[:, :-1], expected, glances) < 0.2
    np.testing.assert_array_equal(result.samples[:, -1], eog)


def test_accelerometers_have_no_blinks(rng):
    samples = (eeg.generate_background(rng) + eeg.generate_blinks(rng, 60 * SAMPLERATE))[:, :6]
    names = [f"{sensor}_{axis}" for sensor in ("Accel", "gyro") for axis in "xyz"]
    result = clean_samples(samples, "blinks,heart", names)
    assert result.diagnostics.missing_artifacts == ("blinks", "heart")
    assert "no channel is a sensor on the head" in result.diagnostics.notes[0]


def test_baseline_is_the_minimum_of_its_cost(rng):
    samples, mask = rng.normal(size=(40, 2)).cumsum(axis=0), rng.random(40) < 0.7
    mask[[0, -1]] = True
    differences = np.diff(np.eye(40), axis=0)
    design = np.vstack([differences[:, mask], np.eye(mask.sum()) / 5])
    targets = np.vstack([differences @ samples, np.zeros((mask.sum(), 2))])
    deviations = subtract_baseline(samples, mask, 5)
    np.testing.assert_allclose(deviations[mask], np.linalg.lstsq(design, targets)[0])
    assert not deviations[~mask].any()


@pytest.mark.parametrize(
    ("names", "labels", "located_count"),
    [
        (["EEG FP1-REF", "EEG T3-LE", "C3-M2", "Oz.."], ["fp1", "t3", "c3", "oz"], 4),
        (["Fp1-F7", "F7-T3", "Fpz-Cz", "A2-A1"], [], 4),
        (["TP9", "AF7", "Force", "EOG Fp1"], ["tp9", "af7"], 2),
        (["F1", "F2", "F31", "C32"], [], 0),
        (["A1", "A2", "A3", "A4"], [], 0),
    ],
)
def test_montage_parses_names_as_recorders_write_them(names, labels, located_count):
    montage = Montage([describe_channel(name) for name in names], len(names))
    assert (list(montage.labels.values()), montage.is_located.sum()) == (labels, located_count)
