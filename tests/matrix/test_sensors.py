"""Signals as sensors give them, with no settings, and their diagnostics."""

import warnings
from functools import partial

import numpy as np
import pytest
from scipy import signal

import streambss as bss
from benchmarks import baselines, recordings, scenes, sensor_scenes
from benchmarks.accuracy import create_mixture, fit_one_pass
from benchmarks.sensors import (
    compute_scene_isi,
    compute_worst_si_sdr,
    fit_both_ways,
    fit_informed_fastica,
)
from streambss.metrics import isi, si_sdr

pytestmark = pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")


@pytest.fixture(params=[11, 12])
def rng(request):
    return np.random.default_rng(request.param)


def get_settled_flags(separator):
    return [output.settled for output in separator.diagnostics_ if output.live]


def test_few_spare_channels_do_not_hide_a_source_in_their_noise():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        matrix = rng.standard_normal((6, 5))
        clean = scenes.sources(rng, ["pam"] * 5, 2000) @ matrix.T
        audible = np.linalg.svd(matrix)[1] ** 2 > 2 * clean.var(axis=0).mean() / 10**1.2
        assert bss.Separator().fit(scenes.add_noise(rng, clean, 12)).n_sources_ >= audible.sum()


def test_wide_stream_is_as_accurate_between_whitener_updates():
    scene = sensor_scenes.create_two_units(np.random.default_rng(2), 4, 600)
    fitted, streamed = (
        compute_scene_isi(scene, each.components_) for each in fit_both_ways(scene.samples[:30_000])
    )
    assert streamed < fitted + 4


def test_gaussian_resonances_separate(rng):
    scene = sensor_scenes.create_resonances(rng, 6)
    for separator in fit_both_ways(scene.samples):
        assert compute_scene_isi(scene, separator.components_) < -36
        assert {(each.kind, each.settled) for each in separator.diagnostics_} == {
            ("coloured", True)
        }


@pytest.mark.parametrize(("kind", "size"), [("walk", 10), ("steps", 30), ("ramp", 30)])
def test_drift_needs_no_filter(rng, kind, size):
    scene = sensor_scenes.create_drift(rng, kind, size)
    for separator in fit_both_ways(scene.samples):
        assert compute_scene_isi(scene, separator.components_) < -32
        assert separator.n_changes_ == 0


@pytest.mark.parametrize("name", ["pause", "dropouts", "spikes", "transient"])
def test_no_loss_to_fastica(rng, name):
    scene = getattr(sensor_scenes, f"create_{name}")(rng)
    for separator in fit_both_ways(scene.samples):
        assert (
            compute_worst_si_sdr(scene, separator.components_)
            > compute_worst_si_sdr(scene, fit_informed_fastica(scene)) - 1
        )


def test_outputs_have_unit_level_after_a_transient(rng):
    scene = sensor_scenes.create_transient(rng)
    for separator in fit_both_ways(scene.samples):
        np.testing.assert_allclose(separator.transform(scene.samples[5000:]).std(axis=0), 1, 0.15)


@pytest.mark.parametrize("value", [1e6, 1e30])
def test_one_out_of_range_value_does_not_set_the_level(rng, value):
    samples = create_mixture("laplace", 3, 40, rng, 30_000)[0].astype(np.float32)
    samples[rng.integers(20_000), 1] = value
    found = bss.Separator().process(samples)
    assert np.abs(found).max() < 30
    np.testing.assert_allclose(found[25_000:].std(axis=0), 1, 0.15)


def test_source_that_starts_in_noise_causes_no_burst(rng):
    scene = sensor_scenes.create_onset(rng)
    found = bss.Separator().process(scene.samples)
    assert np.abs(found).max() < 20
    assert si_sdr(scene.sources[-5000:], found[-5000:]).min() > 35


def test_limit_on_bursts_lets_known_spikes_through(rng):
    scene = sensor_scenes.create_spikes(rng)
    assert (
        si_sdr(scene.sources[150_000:], bss.Separator().process(scene.samples)[150_000:]).min() > 25
    )


def test_dependent_sources_with_spare_channels(rng):
    scene = sensor_scenes.create_dependent(rng, 0.5)
    best = np.linalg.lstsq(scene.samples, scene.sources)[0].T
    for separator in fit_both_ways(scene.samples):
        assert get_settled_flags(separator) == [True] * 5
        assert (
            compute_worst_si_sdr(scene, separator.components_)
            > compute_worst_si_sdr(scene, best) - 4
        )


@pytest.mark.parametrize(("correlation", "seed"), [(0.5, 2), (0.7, 6)])
def test_box_that_is_slow_to_shrink_is_found_and_kept(correlation, seed):
    scene = sensor_scenes.create_dependent(np.random.default_rng([129488, seed]), correlation)
    assert compute_worst_si_sdr(scene, fit_one_pass(scene.samples).components_) > 20


def test_noise_floor_is_found_in_any_units(rng):
    scene = sensor_scenes.create_two_units(rng, 8, 48, 20_000)
    for separator in fit_both_ways(scene.samples):
        assert (separator.n_sources_, separator.problems_) == (8, [])
        assert compute_scene_isi(scene, separator.components_) < -28


def test_weak_sources_are_not_taken_for_a_noise_floor(rng):
    matrix = scenes.rotation(rng, 10) * np.where(np.arange(10) < 2, 1, 0.02)
    scene = sensor_scenes.create_scene(rng, rng.uniform(size=(30_000, 10)), None, matrix)
    for separator in fit_both_ways(scene.samples):
        assert get_settled_flags(separator) == [True] * 10


def test_rounding_leaves_no_spurious_source(rng):
    for separator in fit_both_ways(sensor_scenes.create_average_reference(rng).samples):
        assert separator.n_sources_ == 6


def test_twelve_leads_hold_eight_sources(data):
    leads = np.fromfile(data / "ecg/s0010_re.dat", "<i2").reshape(-1, 12)
    assert [separator.n_sources_ for separator in fit_both_ways(leads)] == [8, 8]


def test_slow_waves_separate_without_a_warning(rng):
    time = np.linspace(0, 10, 2500)
    waves = np.c_[np.sin(1.9 * time), signal.square(2.9 * time), signal.sawtooth(6 * time)]
    scene = sensor_scenes.create_scene(rng, waves + rng.normal(0, 0.2, waves.shape), None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert compute_worst_si_sdr(scene, bss.Separator().fit(scene.samples).components_) > 20


@pytest.mark.parametrize(
    "make",
    [
        sensor_scenes.create_underdetermined,
        partial(sensor_scenes.create_underdetermined, kind="voices", channels=2),
        sensor_scenes.create_shared_part,
    ],
)
def test_outputs_that_belong_together_are_linked(rng, make):
    for separator in fit_both_ways(make(rng).samples):
        assert not all(get_settled_flags(separator))
        assert "more sources than channels" in " ".join(separator.problems_)
        pairs = {(k, j) for k, output in enumerate(separator.diagnostics_) for j in output.linked}
        assert pairs and pairs == {(j, k) for k, j in pairs}


def test_estimate_that_means_nothing_is_unknown(rng):
    found = bss.Separator().fit(rng.standard_normal((20_000, 6))).diagnostics_
    assert np.isnan([output.interference for output in found]).all()


@pytest.mark.parametrize("fault", ["flat", "railed", "noisy"])
def test_failed_sensor_is_named(rng, fault):
    samples = scenes.sources(rng, ["laplace"] * 5, 40_000) @ rng.standard_normal((5, 6))
    noise, own = 5 * rng.standard_normal(40_000), samples[:, 2]
    samples[:, 2] = {"flat": 3.0, "railed": own.clip(max=own.std()), "noisy": noise}[fault]
    for learn in (bss.Separator.fit, bss.Separator.partial_fit):
        separator = bss.Separator()
        separator.check_channel_names(tuple("ABCDEF"))
        (named,) = (text for text in learn(separator, samples).problems_ if "failed" in text)
        assert named.startswith("The sensor of C ")


def test_new_mixing_of_talkers_is_reported(rng, data):
    talkers = scenes.talkers(360_000)
    samples, matrix = scenes.mix_sources(rng, talkers[200_000:])
    separator = fit_one_pass(np.vstack([scenes.mix_sources(rng, talkers[:200_000])[0], samples]))
    assert separator.n_changes_ == 1
    assert isi(separator.components_ @ matrix) < -50


def test_fit_puts_the_strongest_source_first(rng):
    strengths = rng.permutation([1, 2, 3, 4, 5])
    samples = scenes.sources(rng, ["laplace"] * 5, 20_000) * strengths @ scenes.rotation(rng, 5)
    np.testing.assert_allclose(bss.Separator().fit(samples).strengths_, [5, 4, 3, 2, 1], 0.05)


def test_abdominal_leads_give_the_foetus(data):
    leads, beats = recordings.abdominal()
    for separator in fit_both_ways(leads):
        assert (
            max(recordings.beat_f1(trace, beats) for trace in separator.transform(leads).T) > 0.95
        )
        assert "bounded" not in {output.kind for output in separator.diagnostics_}


def test_eeg_needs_no_filter(data):
    samples, _, rate = recordings.eeg("S002R01")
    filtered = signal.sosfiltfilt(signal.butter(4, 1, "high", fs=rate, output="sos"), samples, 0)
    seen, unseen = np.array_split(filtered, 2)
    first, second = (bss.Separator().fit(half).components_ for half in np.array_split(samples, 2))
    bits = [
        recordings.information_removed(each, unseen)
        for each in (first, baselines.fit_fastica(seen))
    ]
    assert bits[0] > bits[1] - 0.5
    assert (np.abs(np.corrcoef(first @ filtered.T, second @ filtered.T)[:64, 64:]) > 0.9).sum() >= 8
