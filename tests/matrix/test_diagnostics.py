"""Failed channels, single sources, delayed mixing, source order and concurrent calls."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

import streambss as bss
from benchmarks import scenes, sweep
from streambss.metrics import si_sdr
from streambss.room.simulate import simulate_room
from streambss.synthetic import voices

pytestmark = pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")
FAILURE = slice(20_000, 27_500)


@pytest.fixture
def rng():
    return np.random.default_rng(4)


def create_failure(rng, channel_count, value):
    sources = scenes.sources(rng, ["laplace", "uniform", "skewed", "sine"], 40_000)
    samples = scenes.add_noise(rng, sources @ scenes.mixing_matrix(rng, channel_count)[:4], 40)
    samples[FAILURE, 2] = samples[FAILURE.start, 2] if value is None else value
    return sources, samples


@pytest.mark.parametrize("value", [None, 0.0, 9.0, np.nan])
@pytest.mark.parametrize("method", ["process", "fit_transform"])
def test_spare_channels_replace_a_failed_channel(rng, method, value):
    sources, samples = create_failure(rng, 7, value)
    separator = bss.Separator(gaps="impute")
    outputs = getattr(separator, method)(samples)
    # A stream recognizes a stuck value after 32 samples.
    rows = slice(FAILURE.start + 32, FAILURE.stop)
    assert si_sdr(sources[rows], outputs[rows]).min() > 25
    assert "channel 3 may have failed" in " ".join(separator.problems_)


@pytest.mark.parametrize("value", [None, 0.0, np.nan])
def test_failed_channel_without_a_spare_unsettles_outputs_until_it_recovers(rng, value):
    sources, samples = create_failure(rng, 4, value)
    separator = bss.Separator(gaps="impute").partial_fit(samples[: FAILURE.start])
    before = separator.components_
    outputs = separator.process(samples[FAILURE])
    is_settled = [output.settled for output in separator.diagnostics_]
    assert not all(is_settled)
    assert (sweep.measure_outputs(sources[FAILURE], outputs)[1][is_settled] < -10).all()
    assert "channel 3 may have failed" in " ".join(separator.problems_)
    separator.partial_fit(samples[FAILURE.stop :])
    assert all(output.settled for output in separator.diagnostics_)
    np.testing.assert_allclose(separator.components_, before, atol=0.2)


@pytest.mark.parametrize("case", ["dither", "hiss", "codec"])
@pytest.mark.parametrize("method", ["process", "fit_transform"])
def test_one_source_in_two_channels_gives_one_output(rng, tmp_path, method, case):
    voice = 0.05 * voices(1, 5)
    samples = voice * [1, case != "hiss"] + 3e-5 * rng.normal(size=(len(voice), 2))
    if case == "codec":
        soundfile.write(tmp_path / "panned.ogg", voice * [1, 0.6], 16_000)
        samples = soundfile.read(tmp_path / "panned.ogg")[0]
    separator = bss.Separator()
    outputs = getattr(separator, method)(samples)[40_000:]
    assert separator.n_sources_ == outputs.any(axis=0).sum() == 1
    assert "nothing to separate" in " ".join(separator.problems_)


def test_delayed_mixing_is_named_with_its_remedy():
    mixture, refiner = simulate_room(voices(2, 6), 16_000)[0], bss.Refiner()
    with pytest.warns(bss.SeparationWarning, match='delayed mixing.*samplerate=.*mixing="room"'):
        list(bss.refine(bss.whiten(bss.covariance(scenes.iter_chunks(mixture))), state=refiner))
    for separator in bss.Separator().fit(mixture), bss.Separator().partial_fit(mixture):
        assert not any(output.settled for output in separator.diagnostics_)


@pytest.mark.parametrize("seed", range(3))
def test_separate_numbers_a_files_sources_as_fit_does(tmp_path, seed):
    rng = np.random.default_rng(seed)
    talkers = voices(3, 6, seed=seed) * np.linspace([0.3, 1, 1], [2, 1, 0.5], 96_000)
    samples = (0.05 * scenes.mix_sources(rng, talkers)[0]).astype(np.float32)
    soundfile.write(tmp_path / "mix.wav", samples, 16_000, "FLOAT")
    streamed = np.concatenate(list(bss.separate(bss.read(tmp_path / "mix.wav"), lookahead=20_000)))
    correlations = np.corrcoef(streamed.T, bss.Separator().fit_transform(samples).T)[:3, 3:]
    assert correlations.diagonal().min() > 0.9


def test_concurrent_call_raises(rng):
    separator, samples = bss.Separator(), rng.uniform(size=(5000, 2))

    def read_partition(_index):
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(separator.process, samples)
        with pytest.raises(bss.InputError, match="in use by another call"):
            future.result()
        return samples

    assert separator.fit_parts(read_partition, 1).process(samples).shape == samples.shape


def test_lookahead_memory_does_not_grow_with_the_piece_count(rng):
    samples = rng.laplace(size=(6000, 3)) @ rng.normal(size=(3, 128))
    list(bss.separate([samples[:1000]], lookahead=16_384))
    tracemalloc.start()
    for _ in bss.separate(scenes.iter_chunks(samples, 10), lookahead=16_384):
        pass
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10 * samples.nbytes


def test_random_scenes_are_not_behind_fastica():
    for figures in sweep.run_sweep(seed=0, scene_count=40, max_sample_count=10_000):
        behind, lead_db, mixed, unsettled = figures.values()
        assert behind <= 5
        assert lead_db > 1
        assert max(mixed, unsettled) < 8
