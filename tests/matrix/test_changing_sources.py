"""Recordings in which sources come and go, and other things that real ones do."""

import numpy as np
import pytest
from scipy import signal

import streambss as bss
from benchmarks import scenes
from benchmarks.accuracy import create_mixture, fit_one_pass
from streambss.block import Origin
from streambss.metrics import isi, si_sdr

RATE = 16_000


@pytest.fixture
def rng():
    return np.random.default_rng(8)


def separate_as_file(samples, **settings):
    """Separate as a 16-bit recording would be."""
    rounded = np.rint(samples * 30_000 / np.abs(samples).max()) / 32_768
    blocks = (
        bss.Block(b, origin=Origin(is_recorded=True)) for b in scenes.iter_chunks(rounded, 5000)
    )
    separation = bss.Separation(**settings)
    found = np.concatenate(list(bss.separate(blocks, state=separation)))
    assert np.abs(found).max() < 20
    return found, separation.separator


def test_late_talker(rng, data):
    talkers = scenes.talkers(70 * RATE)
    talkers[: 45 * RATE, 2] = 0
    assert si_sdr(talkers, separate_as_file(scenes.mix_sources(rng, talkers)[0])[0]).min() > 25


@pytest.mark.parametrize("seconds", [5, 15])
def test_talkers_who_take_turns(rng, data, seconds):
    talkers = scenes.talkers(90 * RATE)
    talkers *= (np.arange(len(talkers)) // (seconds * RATE) % 3)[:, None] == np.arange(3)
    found, separator = separate_as_file(scenes.mix_sources(rng, talkers)[0])
    assert si_sdr(talkers, found).min() > 20
    assert separator.n_changes_ == 0


@pytest.mark.parametrize("seconds", [2, 30, 40])
def test_noise_floor_before_and_between(rng, data, seconds):
    clip = scenes.talkers()
    talkers = np.vstack([np.zeros((seconds * RATE, 3)), clip, np.zeros((5 * RATE, 3)), clip])
    samples = scenes.mix_sources(rng, talkers)[0] + 1e-3 * rng.standard_normal(talkers.shape)
    found = separate_as_file(samples)[0]
    assert si_sdr(talkers[seconds * RATE :], found[seconds * RATE :]).min() > 25


def test_model_of_another_mixing_does_no_harm(rng, data):
    talkers = scenes.talkers()
    model = bss.Separator().fit(scenes.mix_sources(rng, talkers)[0])
    assert (
        si_sdr(
            talkers, separate_as_file(scenes.mix_sources(rng, talkers)[0], separator=model)[0]
        ).min()
        > 40
    )


def test_glitch_of_many_rows(rng):
    samples, matrix = create_mixture("uniform", 3, None, rng, 120_000)
    samples[50_000:50_020, 0] = samples[70_000:70_020] = -9999
    for separator in (fit_one_pass(samples), bss.Separator().fit(samples)):
        transfer = separator.components_ @ matrix
        assert isi(transfer) < -70
        np.testing.assert_allclose(np.abs(transfer).max(axis=1), 1, atol=0.03)


def test_rare_spikes_in_several_channels_are_a_source(rng):
    sources = scenes.sources(rng, ["gaussian", "uniform", "uniform"], 120_000)
    sources[:, 0] *= rng.random(120_000) < 0.001
    samples, _ = scenes.mix_sources(rng, scenes.standardise(sources), 50)
    assert si_sdr(sources, bss.Separator().fit_transform(samples)).min() > 25


@pytest.mark.parametrize("gain", [3, 10])
def test_change_of_level(rng, gain):
    samples, matrix = create_mixture("uniform", 3, None, rng, 120_000)
    samples[60_000:] *= gain
    assert isi(bss.Separator().fit(samples).components_ @ matrix) < -25


def test_rounding_is_no_source(rng):
    samples = scenes.sources(rng, ["uniform"] * 3, 50_000) @ scenes.mixing_matrix(rng, 6)[:3]
    assert bss.Separator().fit((8000 * samples).astype(np.int16)).n_sources_ == 3


def test_sparse_sources_that_are_never_negative(rng):
    sources = 1.0 * (rng.random((60_000, 3)) < 0.05)
    found = bss.Separator().process(scenes.mix_sources(rng, sources)[0])
    assert si_sdr(sources[-5000:], found[-5000:]).min() > 30


def test_stream_that_is_nearly_all_gaps(rng):
    samples, matrix = create_mixture("uniform", 3, None, rng)
    samples[np.arange(len(samples)) % 100 > 0, 2] = np.nan
    assert isi(fit_one_pass(samples, gaps="keep").components_ @ matrix) < -30


def test_new_mixing_of_fewer_sources_than_channels(rng):
    sources = scenes.sources(rng, ["uniform"] * 3, 90_000)
    samples = np.vstack(
        [part @ scenes.mixing_matrix(rng, 6)[:3] for part in np.split(sources, [60_000])]
    )
    assert si_sdr(sources[75_000:], bss.Separator().process(samples)[75_000:]).min() > 30


def test_many_bounded_sources_in_one_pass(rng):
    samples, matrix = create_mixture("uniform", 96, None, rng, 60_000)
    assert isi(fit_one_pass(samples).components_ @ matrix) < -35


def test_fit_says_that_it_has_no_output_for_a_new_source(rng):
    sources = scenes.sources(rng, ["uniform"] * 3, 60_000)
    sources[:30_000, 2] = 0
    before, after = np.split(scenes.mix_sources(rng, sources)[0], 2)
    assert "new source" in " ".join(bss.Separator().fit(before).partial_fit(after).problems_)


@pytest.mark.parametrize("case", ["shared level", "slow", "two mixings"])
def test_fit_that_cannot_be_right_is_not_called_settled(rng, case):
    noise = rng.standard_normal((120_000, 3))
    samples = {
        "shared level": noise * (1.1 + np.sin(np.arange(120_000) * 0.007))[:, None],
        "slow": signal.lfilter([1], [1, -0.999], noise, axis=0),
        "two mixings": np.vstack(
            [create_mixture("uniform", 3, None, rng, 60_000)[0] for _ in range(2)]
        ),
    }[case]
    with pytest.warns(bss.SeparationWarning):
        separator = bss.Separator().fit(samples)
    assert not any(output.settled for output in separator.diagnostics_)


def test_edit_between_stages_counts(rng):
    def muted(blocks):
        for block in blocks:
            block.data = block.data * [1, 1, 0]
            yield block

    *_, last = bss.refine(
        muted(bss.whiten(scenes.iter_chunks(create_mixture("uniform", 3, None, rng, 9000)[0])))
    )
    assert last.data.any(axis=0).sum() == 2


@pytest.mark.parametrize("count", [2, 3, 6])
@pytest.mark.parametrize("size", [5, 30])
def test_source_that_a_noisy_sensor_covered_is_found_once_it_is_repaired(count, size):
    rng = np.random.default_rng(count)
    mixture, matrix = scenes.mix_sources(rng, scenes.sources(rng, ["laplace"] * count, 200_000), 40)
    mixture[30_000:100_000, 0] += size * rng.standard_normal(70_000)
    assert isi(bss.Separator().partial_fit(mixture).components_ @ matrix) < -30


def test_outputs_of_noise_do_not_let_a_pause_overrule_the_settled_ones():
    for rng in map(np.random.default_rng, range(8)):
        sources = scenes.sources(rng, ["uniform", "laplace", "sine", "skewed"], 220_000)
        sources[40_000:140_000] = 0
        mixture = sources @ scenes.mixing_matrix(rng, 6)[:, :4].T
        outputs = bss.Separator().process(mixture + 0.01 * rng.standard_normal(mixture.shape))
        assert si_sdr(sources[-60_000:], outputs[-60_000:]).min() > 25
