"""Public recordings: the artefacts that are removed, and the neural signal that is retained."""

from dataclasses import replace

import numpy as np
import pytest

import streambss as bss
from benchmarks import eeg_scenes as scenes
from tests.support.synthetic_eeg import clean_samples

pytestmark = pytest.mark.usefixtures("data")


def clean_scene(scene, drop="blinks,heart,mains"):
    return clean_samples(scene.samples, drop, scene.names, scene.samplerate)


def load_first_minute(name):
    scene = scenes.load_scene(name)
    return replace(scene, samples=scene.samples[: round(60 * scene.samplerate)])


@pytest.mark.parametrize("name", scenes.DENSE_CAPS)
def test_dense_caps_lose_blinks_and_added_heart_and_hum(rng, name):
    scene = scenes.load_scene(name)
    cleaned, (oz,) = clean_scene(scene, "blinks").samples, scene.find_channels("Oz")
    assert scenes.compute_blink_reduction(scene, cleaned) >= 0.85
    assert np.corrcoef(scene.samples[:, oz], cleaned[:, oz])[0, 1] >= 0.97
    assert (cleaned.var(axis=0) < 1.001 * scene.samples.var(axis=0)).all()

    scene = load_first_minute(name)
    heart, hum = scenes.generate_heart(rng, scene, 3, True), scenes.generate_hum(rng, scene, 50)
    cleaned = clean_scene(scene.add_samples(heart + hum), "heart,mains").samples
    for added in heart, hum:
        assert scenes.compute_locked_reduction(scene, added, cleaned) >= 0.8


@pytest.mark.parametrize("name", scenes.EYES_CLOSED[:2])
def test_alpha_and_neural_events_are_retained(rng, name):
    scene = load_first_minute(name).pick_channels(scenes.TEN_TWENTY_NAMES)
    drop = "blinks,eyes,heart,mains,muscle"
    assert scenes.compute_alpha_ratios(scene, clean_scene(scene, drop).samples).min() > 0.95
    for events in scenes.generate_neural_events(rng, scene).values():
        cleaned = clean_scene(scene.add_samples(events), drop).samples
        assert scenes.compute_retained_fraction(events, scene.samples + events, cleaned) > 0.9


def test_seizure_is_retained():
    scene = scenes.load_scene(scenes.SEIZURE)
    cleaned = clean_scene(scene, "blinks,eyes,heart,mains,muscle,bad-channels").samples
    assert ((cleaned - scene.samples).std(axis=0) < 0.02 * scene.samples.std(axis=0))[:19].all()


@pytest.mark.parametrize("name", scenes.HEADBAND[:3])
def test_headband_loses_blinks_and_nothing_between_them(name):
    scene = scenes.load_scene(name)
    cleaned = clean_scene(scene).samples
    assert scenes.compute_blink_reduction(scene, cleaned) > 0.85
    assert scenes.compute_change_outside_blinks(scene, cleaned) < 0.05


def test_strong_hum_falls_to_the_background():
    scene = scenes.load_scene(scenes.OPENBCI)
    assert scenes.compute_line_prominence(scene, scene.samples, 60) > 40
    assert scenes.compute_line_prominence(scene, clean_scene(scene).samples, 60) < 6


def test_like_finds_blinks_through_an_unpicked_eog_channel(data, tmp_path):
    scene = scenes.load_scene("eeglab_data.set")
    pick = [name for name in scene.names if "EOG" not in name]
    bss.clean(data / "eeg/eeglab_data.set", tmp_path / "out.npy", drop="like:EOG1", pick=pick)
    cleaned, (oz,) = 1e6 * np.load(tmp_path / "out.npy"), scene.find_channels("Oz")
    assert scenes.compute_blink_reduction(scene, cleaned) >= 0.85
    assert np.corrcoef(scene.samples[:, oz], cleaned[:, oz])[0, 1] >= 0.97


def test_ecg_channel_of_an_edf_is_copied_unless_it_is_picked(data, tmp_path):
    path = data / "eeg" / scenes.EYES_CLOSED[0]
    before = np.concatenate(list(bss.read(path)))
    bss.clean(path, tmp_path / "copied.edf", drop="heart")
    copied = np.concatenate(list(bss.read(tmp_path / "copied.edf")))
    np.testing.assert_array_equal(copied[:, -1], before[:, -1])
    assert copied[:, -2].var() < 0.95 * before[:, -2].var()
    bss.clean(path, tmp_path / "picked.edf", drop="heart", pick=range(21))
    picked = np.concatenate(list(bss.read(tmp_path / "picked.edf")))
    assert picked[:, -1].var() < 0.3 * before[:, -1].var()
