"""Failed channels: their repair, and that their faults do not reach the other channels."""

import numpy as np
import pytest

import streambss as bss
from benchmarks import eeg_scenes
from streambss.artifacts.sources import SourceSubspace
from tests.support import synthetic_eeg as eeg
from tests.support.synthetic_eeg import NAMES, SAMPLERATE, clean_samples, compute_residual_ratio

pytestmark = pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")


@pytest.mark.parametrize("rows", [slice(None), slice(4000, 8000)])
@pytest.mark.parametrize("fault", ["flat", "railed", "noisy", "popping", "NaN"])
def test_failed_channel_is_predicted_and_no_other_changes(rng, fault, rows):
    expected, channel = eeg.generate_background(rng), NAMES.index("C3")
    scene = eeg_scenes.Scene(expected, tuple(NAMES), SAMPLERATE)
    samples = eeg_scenes.inject_fault(rng, scene, channel, fault, rows).samples
    result = clean_samples(samples, "bad-channels")
    assert np.corrcoef(result.samples[rows, channel], expected[rows, channel])[0, 1] > 0.85
    np.testing.assert_array_equal(
        *(np.delete(each, channel, 1) for each in (result.samples, samples))
    )
    assert {event.channels for event in result.artifacts["bad-channels"].events} == {("C3",)}


def test_blinks_and_glances_are_not_channel_faults(rng):
    samples = eeg.generate_background(rng)
    samples += eeg.generate_blinks(rng, len(samples)) + eeg.generate_glances(rng, len(samples))
    np.testing.assert_array_equal(clean_samples(samples, "bad-channels").samples, samples)


def test_dead_channel_without_a_position_is_reported_and_not_invented(rng):
    samples = eeg.generate_background(rng, 20)
    samples[:, 3] = 0
    result = clean_samples(samples, "bad-channels", eeg.NUMBERED_NAMES)
    np.testing.assert_array_equal(result.samples, samples)
    assert result.diagnostics.problems[0].endswith("not predictable from the other channels: E3.")


@pytest.mark.parametrize("rows", [slice(None), slice(3000, 5100), slice(None, None, 7)])
def test_nan_in_one_channel_stays_there_and_the_others_are_cleaned(rng, rows):
    expected = eeg.generate_background(rng) + 5000
    added = eeg.generate_three_artifacts(rng, len(expected))
    samples = expected + added
    samples[rows, 4] = np.nan
    cleaned = clean_samples(samples, "blinks,heart,mains").samples
    np.testing.assert_array_equal(np.isnan(cleaned), np.isnan(samples))
    others = (np.delete(each, 4, axis=1)[rows] for each in (cleaned, expected, added))
    assert compute_residual_ratio(*others) < 0.25


@pytest.mark.parametrize("has_model", [False, True])
@pytest.mark.parametrize("fault", ["noise", "rail", "gap", "two"])
def test_failed_sensor_does_not_spread_in_a_live_stream(rng, fault, has_model):
    expected = eeg.generate_background(rng)
    blinks = eeg.generate_blinks(rng, len(expected))
    samples, rows, sources = expected + blinks, slice(40 * SAMPLERATE, None), None
    failed = [0, 5] if fault == "two" else [0]
    if has_model:
        separator = bss.Separator().fit(samples)
        sources = SourceSubspace.from_separator(separator, [np.abs(separator.mixing_[0]).argmax()])
    noise = 2000 * rng.normal(size=(20 * SAMPLERATE, len(failed)))
    samples[rows, failed] = {"rail": 1e5, "gap": np.nan}.get(fault, noise)
    result = clean_samples(samples, "" if has_model else "blinks", is_live=True, sources=sources)
    others = (np.delete(each[rows], failed, axis=1) for each in (result.samples, expected, blinks))
    assert compute_residual_ratio(*others) < 0.4
    (problem,) = result.diagnostics.problems
    assert problem.endswith(f": {', '.join(NAMES[index] for index in failed)}.")
