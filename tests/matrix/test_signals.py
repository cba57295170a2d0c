"""Awkward and bad signals."""

import math

import numpy as np
import pytest

import streambss as bss
from benchmarks import scenes
from benchmarks.accuracy import create_mixture, fit_one_pass
from streambss.metrics import isi, si_sdr


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("extra", ["sum to zero", "copy", "constant"])
def test_rank_deficient_channels(rng, extra, dtype):
    sources = scenes.sources(rng, ["uniform", "laplace", "uniform"], 40_000)
    mixed = scenes.mix_sources(rng, sources)[0] + 20
    added = {"sum to zero": -mixed.sum(1), "copy": mixed[:, 0], "constant": 0 * mixed[:, 0] + 0.1}
    samples = np.column_stack([added[extra], mixed]).astype(dtype)
    live, fitted = bss.Separator(), bss.Separator().fit(samples)
    streamed = live.process(samples)[20_000:]
    assert live.n_sources_ == fitted.n_sources_ == streamed.any(axis=0).sum() == 3
    assert (streamed.shape[1], fitted.components_.shape) == (4, (3, 4))
    assert si_sdr(sources[20_000:], streamed).min() > 30
    for each in (live, fitted):
        np.testing.assert_allclose(
            each.inverse_transform(each.transform(samples)), samples, atol=1e-3
        )


@pytest.mark.parametrize("half_life", ["auto", 20_000])
@pytest.mark.parametrize("offset", [0, 1000])
def test_silence_gives_zeros_and_forgets_nothing(rng, half_life, offset):
    samples, matrix = create_mixture("uniform", 3, 40, rng, 70_000)
    separator, silence = bss.Separator(half_life=half_life), np.zeros((1_000_003, 3))
    assert not separator.process(silence).any()
    separator.process(samples[:60_000] + offset)
    assert not separator.process(silence).any()
    assert isi(separator.components_ @ matrix) < -45
    assert np.abs(separator.process(samples[60_000:] + offset)).max() < 2


def test_long_noise_floor_causes_no_burst(rng):
    samples, matrix = create_mixture("uniform", 3, 40, rng, 70_000)
    separator = bss.Separator().partial_fit(samples[:60_000])
    separator.partial_fit(0.006 * rng.standard_normal((1_000_000, 3)))
    assert np.abs(separator.process(samples[60_000:])).max() < 2.2
    assert isi(separator.components_ @ matrix) < -45
    assert separator.n_changes_ == 0


@pytest.mark.parametrize("half_life", ["auto", math.inf])
def test_sources_are_found_after_a_noise_floor(rng, half_life):
    samples, matrix = create_mixture("laplace", 3, 40, rng, 40_000)
    separator = bss.Separator(half_life=half_life)
    separator.partial_fit(0.006 * rng.standard_normal((300_000, 3))).partial_fit(samples)
    assert isi(separator.components_ @ matrix) < -30


def test_rows_of_zeros_are_samples_for_sources_that_are_never_negative(rng):
    keyed = rng.integers(0, 2, (20_000, 2))
    found = bss.Separator().process(keyed @ [[1.0, 0.4], [0.6, 1.0]])
    assert si_sdr(keyed[10_000:], found[10_000:]).min() > 35


@pytest.mark.parametrize("kind", ["uniform", "laplace"])
@pytest.mark.parametrize("height", [4, 100, 1e9])
def test_clicks_cost_no_accuracy(rng, kind, height):
    samples, matrix = create_mixture(kind, 4, 30, rng, 100_000)
    clean = isi(fit_one_pass(samples).components_ @ matrix)
    samples[rng.choice(100_000, 10), rng.integers(4, size=10)] = height
    samples[5, 0] = height
    separator = fit_one_pass(samples)
    assert isi(separator.components_ @ matrix) < clean + 3
    assert np.median(np.abs(separator.transform(samples))) > 0.4


def test_clicks_in_a_silence_are_no_new_mixing(rng):
    samples, matrix = create_mixture("uniform", 4, 40, rng, 400_000)
    samples[100_000:300_000] = 0
    samples[100_000:300_000:3000] = 100 * rng.standard_normal((67, 4))
    samples[[200_030, 200_060]] = 100 * rng.standard_normal((2, 4))
    before = fit_one_pass(samples[:100_000]).components_ @ matrix
    separator = fit_one_pass(samples)
    assert separator.n_changes_ == 0
    np.testing.assert_allclose(separator.components_ @ matrix, before, atol=0.05)


@pytest.mark.parametrize("length", [40, 300, 2000])
@pytest.mark.parametrize("directions", [1, 4])
@pytest.mark.parametrize("silent", [False, True])
def test_outputs_are_back_at_their_indices_after_a_transient(rng, length, directions, silent):
    sources = scenes.sources(rng, ["uniform", "pam", "laplace", "laplace"], 80_000)
    samples, matrix = scenes.mix_sources(rng, sources, 40)
    samples[45_000:70_000] *= not silent
    transient = rng.standard_normal((length, directions)) @ rng.standard_normal((directions, 4))
    samples[58_000 : 58_000 + length] += 50 * transient * np.geomspace(1, 0.05, length)[:, None]
    separator = fit_one_pass(samples[:45_000])
    before = separator.components_ @ matrix
    after = separator.partial_fit(samples[45_000:]).components_ @ matrix
    assert separator.n_changes_ == 0
    assert isi(after) < -35
    assert np.vecdot(before, after).min() > 0.3


def test_click_does_not_stay_the_bound(rng):
    samples, matrix = create_mixture("uniform", 4, None, rng)
    samples[::9001] *= 2.5
    assert isi(fit_one_pass(samples).components_ @ matrix) < -70


@pytest.mark.parametrize("kind", ["uniform", "laplace"])
def test_clipped_segments_cost_no_accuracy(rng, kind):
    samples, matrix = create_mixture(kind, 4, 30, rng, 150_000)
    clean, limit = isi(fit_one_pass(samples).components_ @ matrix), np.abs(samples).max()
    for start in (30_000, 100_000):
        samples[start : start + 12_000] = (5 * samples[start : start + 12_000]).clip(-limit, limit)
    separator = fit_one_pass(samples)
    assert isi(separator.components_ @ matrix) < clean + 4
    assert separator.n_changes_ == 0


@pytest.mark.parametrize("snr", [None, 40])
@pytest.mark.parametrize("quiet", [slice(0, 60_000), slice(40_000, 110_000)])
def test_source_that_starts_late_or_pauses_disturbs_no_other(rng, snr, quiet):
    sources = scenes.sources(rng, ["uniform", "laplace", "uniform"], 160_000)
    sources[quiet, 2] = 0
    samples, matrix = scenes.mix_sources(rng, sources, snr)
    separator = bss.Separator()
    separator.process(samples[:30_000])
    before = separator.components_ @ matrix[:, :2]
    separator.process(samples[30_000:])
    after = separator.components_ @ matrix
    assert isi(after) < -35
    indices = np.abs(before).argmax(axis=0)
    assert (np.abs(after[:, :2]).argmax(axis=0) == indices).all()
    assert (before[indices, [0, 1]] * after[indices, [0, 1]] > 0).all()
    assert separator.n_changes_ == 0


def test_gaps_are_not_learned_from_and_are_counted(rng):
    samples, matrix = create_mixture("uniform", 3, 30, rng, 60_000)
    samples[10_000:30_000:3, 1] = samples[40_000:50_000] = np.nan
    for separator in (fit_one_pass(samples, gaps="keep"), bss.Separator(gaps="keep").fit(samples)):
        assert separator.n_gaps_ == 6667 + 10_000
        assert isi(separator.components_ @ matrix) < -45


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.zeros((3, 500)), "transpose"),
        (np.zeros(500), "2-D"),
        (np.zeros((500, 2), complex), "complex"),
        (np.zeros((500, 1)), "at least 2 channels"),
        (np.broadcast_to(0.0, (10**9, 1025)), "limit of 1024"),
        (np.full((500, 2), "a"), "real numbers"),
        (np.full((500, 2), 1e200), "limit"),
        (np.ma.masked_less(np.eye(2), 1), "sample 0, channel 1"),
    ],
)
def test_unusable_arrays_raise(samples, cause):
    with pytest.raises(bss.InputError, match=cause):
        bss.Separator().fit(samples)


def test_wrong_counts_raise(rng):
    with pytest.raises(bss.InputError, match="4 sources need as many channels"):
        bss.Separator(4).process(np.zeros((10, 3)))
    with pytest.raises(bss.InputError, match="expected 3 channels"):
        bss.Separator().partial_fit(np.zeros((10, 3))).process(np.zeros((10, 2)))
    with pytest.raises(bss.NotFittedError):
        bss.Separator().transform(np.zeros((10, 3)))


def test_counters_pass_two_to_the_31(rng):
    samples, matrix = create_mixture("uniform", 3, None, rng, 100_000)
    separator = bss.Separator().partial_fit(samples[:50_000])
    separator.refiner.collector.sample_count += 2**33
    separator.refiner.scheduler.age += 2**33
    assert separator.partial_fit(samples[50_000:]).n_samples_seen_ == 2**33 + 100_000
    assert isi(separator.components_ @ matrix) < -70


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda rng: rng.standard_normal((50_000, 3)), "Gaussian"),
        (lambda rng: rng.uniform(size=(40, 3)), "Too few samples"),
        (lambda rng: rng.uniform(size=(9000, 1)) * [1, 1], "only one signal"),
        (lambda rng: np.ones((9000, 2)), "No signal"),
    ],
)
def test_what_cannot_be_separated_is_reported(rng, make, cause):
    samples = make(rng)
    with pytest.warns(bss.SeparationWarning, match=cause):
        separator = bss.Separator().fit(samples)
    assert not any(output.settled for output in separator.diagnostics_)
    for lookahead in (0, 10_000):
        with pytest.warns(bss.SeparationWarning, match=cause):
            found = np.concatenate(list(bss.separate([samples], lookahead=lookahead)))
        assert found.shape == samples.shape
        assert np.isfinite(found).all()


@pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("contrast", ["auto", "linf", "infomax"])
@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_odd_segments_gives_finite_output(contrast, seed):
    rng = np.random.default_rng(seed)
    channels = rng.integers(2, 6)
    segments = []
    for _ in range(8):
        length = int(10 ** rng.uniform(0, 4.5))
        sources = scenes.sources(rng, rng.choice(list(scenes.KINDS), channels), length)
        sources *= rng.random(channels) < 0.7
        if rng.random() < 0.3:
            sources = np.repeat(sources, 50, axis=0)[:length] * (rng.random((length, 1)) < 0.5)
        mixed = scenes.mix_sources(rng, sources)[0] * 10 ** rng.uniform(-3, 3)
        segments.append(mixed.round() if rng.random() < 0.3 else mixed)
    samples = np.vstack(segments)
    settings = rng.choice(np.array([None, "auto", 2], object)), contrast
    half_life = rng.choice(np.array(["auto", "auto", 30, 3000, math.inf], object))
    assert np.isfinite(bss.Separator(*settings, half_life).process(samples)).all()
    for length in (channels, 30, len(samples)):
        assert np.isfinite(bss.Separator(*settings).fit_transform(samples[:length])).all()
