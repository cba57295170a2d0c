"""Separation of known sources with default settings."""

import math

import numpy as np
import pytest
from scipy import signal

import streambss as bss
from benchmarks import baselines, recordings, scenes
from benchmarks.accuracy import compute_sinr, create_mixture, fit_one_pass
from streambss.block import Origin
from streambss.metrics import isi, isi_per_output, psnr, si_sdr


@pytest.fixture
def rng():
    return np.random.default_rng(2)


def compute_lead_db(samples, matrix):
    """By how many dB one pass beats FastICA."""
    return isi(baselines.fit_fastica(samples) @ matrix) - isi(
        fit_one_pass(samples).components_ @ matrix
    )


@pytest.mark.parametrize("kind", ["uniform", "pam"])
@pytest.mark.parametrize(("snr", "margin"), [(None, 25), (30, 5)])
def test_bounded_sources_beat_fastica(rng, kind, snr, margin):
    assert (
        np.median([compute_lead_db(*create_mixture(kind, 8, snr, rng)) for _ in range(5)]) > margin
    )


@pytest.mark.parametrize("snr", [20, 10])
def test_in_noise_the_matrix_is_nearly_the_best_linear_filter(rng, snr):
    samples, matrix = create_mixture("uniform", 6, snr, rng)
    power = (matrix**2).sum(axis=1).mean() / 10 ** (snr / 10)
    best = matrix.T @ np.linalg.inv(matrix @ matrix.T + power * np.eye(6))
    assert (
        compute_sinr(fit_one_pass(samples).components_, matrix, power)
        > compute_sinr(best, matrix, power) - 0.2
    )


def test_correlated_sources_separate_under_any_mixing(rng):
    samples, matrix = scenes.mix_sources(rng, scenes.correlated_uniform(rng, 5, 100_000, 0.5), 30)
    assert isi(fit_one_pass(samples).components_ @ matrix) < -30
    assert isi(bss.Separator().fit(samples).components_ @ matrix) < -30


def test_linf_rotates_correlated_sources_straight_from_the_input(rng):
    matrix = scenes.rotation(rng, 3)
    samples = scenes.correlated_uniform(rng, 3, 30_000, 0.5) @ matrix.T
    *_, last = bss.refine(scenes.iter_chunks(samples), contrast="linf")
    np.testing.assert_allclose(last.unmixing @ last.unmixing.T, np.eye(3), atol=1e-9)
    assert isi(last.unmixing @ matrix) < -35


def test_linf_reaches_a_cost_no_higher_than_the_published_search(rng):
    samples, _ = create_mixture("uniform", 5, None, rng, 3000)
    ours = bss.Separator(contrast="linf").fit(samples).components_
    baseline = baselines.fit_published(samples)
    assert (
        baselines.compute_max_abs_cost(ours @ samples.T)
        <= baselines.compute_max_abs_cost(baseline @ samples.T) + 2e-3
    )


def test_linf_handles_lopsided_ranges(rng):
    samples, matrix = scenes.mix_sources(rng, scenes.standardise(rng.beta(0.5, 1, (50_000, 3))))
    assert isi(fit_one_pass(samples, contrast="linf").components_ @ matrix) < -35


def test_infomax_serves_peaked_and_flat_sources(rng):
    samples, matrix = scenes.mix_sources(
        rng, scenes.sources(rng, ["laplace", "laplace", "uniform"], 50_000)
    )
    assert isi(fit_one_pass(samples, contrast="infomax").components_ @ matrix) < -35


def test_talkers_beat_fastica(rng, data):
    assert compute_lead_db(*scenes.mix_sources(rng, scenes.talkers())) > 20


def test_several_kinds_at_once_are_separated_and_named(rng):
    kinds = {"uniform": "bounded", "laplace": "peaked", "skewed": "skewed", "gaussian": "gaussian"}
    sources = scenes.sources(rng, [*kinds, "gaussian"], 200_000)
    sources[:, -1] *= np.repeat(rng.uniform(0.05, 1, 400) ** 2, 500)
    samples, matrix = scenes.mix_sources(rng, scenes.standardise(sources))
    assert compute_lead_db(samples, matrix) > 3
    separator = fit_one_pass(samples)
    indices = np.abs(separator.components_ @ matrix).argmax(axis=0)
    assert [separator.diagnostics_[k].kind for k in indices] == [*kinds.values(), "bursty"]
    assert all(output.settled for output in separator.diagnostics_)
    np.testing.assert_allclose(separator.transform(samples).var(axis=0), 1, rtol=0.21)


@pytest.mark.parametrize(
    ("kind", "snr"), [("uniform", None), ("uniform", 30), ("laplace", None), ("skewed", 30)]
)
@pytest.mark.parametrize("length", [5000, 100_000])
def test_estimated_interference_is_near_the_truth(rng, kind, snr, length):
    samples, matrix = create_mixture(kind, 8, snr, rng, length)
    for separator in (fit_one_pass(samples), bss.Separator().fit(samples)):
        estimated = np.array([output.interference for output in separator.diagnostics_])
        true = isi_per_output(separator.components_ @ matrix)
        assert abs(estimated.mean() - true.mean()) < 4
        assert (true - estimated).max() < 9


def test_only_the_gaussian_outputs_are_called_inseparable(rng):
    samples, matrix = scenes.mix_sources(
        rng, scenes.sources(rng, ["uniform", *["gaussian"] * 2], 200_000)
    )
    separator = fit_one_pass(samples)
    index = np.abs(separator.components_ @ matrix[:, 0]).argmax()
    assert [output.settled for output in separator.diagnostics_] == [k == index for k in range(3)]


def test_photographs(rng):
    pictures = scenes.photographs(["camera", "gravel"])
    found = bss.Separator().fit_transform(scenes.mix_sources(rng, pictures)[0])
    assert psnr(pictures, found).min() > 50


def test_strong_sources_are_counted_and_measured(rng):
    strengths = np.where(np.arange(40) < 5, np.arange(40) + 3.0, 0.05)
    matrix = scenes.rotation(rng, 40) * strengths
    samples = scenes.sources(rng, ["uniform"] * 40, 40_000) @ matrix.T
    for separator in (fit_one_pass(samples, n_sources="auto"), bss.Separator("auto").fit(samples)):
        assert separator.n_sources_ == 5
        assert isi(separator.components_ @ matrix[:, :5]) < -45
        for measure in (separator.strengths_, separator.inverse_strengths_):
            np.testing.assert_allclose(np.sort(measure)[-5:], strengths[:5], rtol=0.03)
    assert bss.Separator("auto").fit(create_mixture("uniform", 6, 30, rng, 9000)[0]).n_sources_ == 6


def test_ranking_scores_follow_the_paper(rng):
    sources = scenes.sources(rng, ["uniform", "skewed"], 400_000)
    samples = sources * [2, 3] @ scenes.rotation(rng, 2)
    separator = bss.Separator().fit(samples)
    order = separator.strengths_.argsort()
    information, noise = separator.ranking(samples)
    expected = [1.2**2 / 48 - math.log(2), 4 / 3 / 12 + 2**2 / 48 - math.log(3)]
    np.testing.assert_allclose(information[order], expected, atol=0.02)
    np.testing.assert_allclose(noise[order], [0, 4 / 3 / 9], atol=0.01)


@pytest.mark.parametrize("half_life", ["auto", 2000])
def test_drift_is_followed_without_swaps(rng, half_life):
    samples, matrix_at = scenes.turning(rng, 480_000)
    blocks = list(bss.separate(scenes.iter_chunks(samples), half_life=half_life))[40:]
    transfers = np.array([block.unmixing @ matrix_at(block.start + 1536) for block in blocks])
    assert np.mean([isi(transfer) for transfer in transfers]) < -36
    assert (np.rint(transfers) == np.rint(transfers[0])).all()


@pytest.mark.parametrize("at", range(100_000, 108_000, 1100))
def test_new_mixing_is_found_and_reported(rng, at):
    separator = fit_one_pass(create_mixture("uniform", 4, 40, rng, at)[0])
    samples, matrix = create_mixture("uniform", 4, 40, rng, 10_000)
    assert isi(separator.partial_fit(samples).components_ @ matrix) < -25
    assert separator.n_changes_ == 1


def create_steady_separator(rng, sources, matrix):
    """A separator at a random index of a steady stream, and the samples it has taken."""
    samples = scenes.add_noise(rng, sources @ matrix.T, 40)
    separator, at = bss.Separator().partial_fit(samples[:300_000]), 300_000
    end = at + rng.integers(100_000)
    return separator.partial_fit(samples[at:end]), samples[:end]


@pytest.mark.parametrize("turned", [False, True])
def test_long_steady_stream_finds_a_new_mixing_as_soon(rng, turned):
    sources, matrix = scenes.sources(rng, ["uniform"] * 4, 500_000), scenes.mixing_matrix(rng, 4)
    turn = np.kron(np.eye(2), [[1, 1], [-1, 1]]) / 2**0.5
    for _ in range(3):
        separator, _ = create_steady_separator(rng, sources, matrix)
        new = matrix @ turn if turned else scenes.mixing_matrix(rng, 4)
        separator.partial_fit(scenes.add_noise(rng, sources[:10_000] @ new.T, 40))
        assert isi(separator.components_ @ new) < -25
        assert separator.n_changes_ == 1


def test_steady_stream_can_be_cut_anywhere_and_saved(rng, tmp_path):
    sources = scenes.sources(rng, ["uniform", "laplace"], 500_000)
    separator, samples = create_steady_separator(rng, sources, scenes.mixing_matrix(rng, 2))
    separator.save(tmp_path / "model", include_state=True)
    later = np.vstack([samples[:70_000], 2 * samples[:20_000]])
    later[50_000] = np.nan
    separator.gaps = (loaded := bss.Separator.load(tmp_path / "model")).gaps = "keep"
    whole = bss.Separator(gaps="keep").process(np.vstack([samples, later]))[len(samples) :]
    np.testing.assert_array_equal(found := loaded.process(later), separator.process(later))
    np.testing.assert_allclose(found, whole, atol=1e-9)


def test_turn_of_45_degrees_is_found(rng):
    sources = scenes.sources(rng, ["uniform"] * 2, 90_000)
    turn = np.array([[1, 1], [-1, 1]]) / 2**0.5
    separator = fit_one_pass(np.vstack([sources[:60_000], sources[60_000:] @ turn.T]))
    assert isi(separator.components_ @ turn) < -40


@pytest.mark.parametrize("kind", ["uniform", "pam", "laplace", "skewed", "sine"])
def test_cold_start_locks_by_sample_4000(rng, kind):
    for _ in range(20):
        samples, matrix = create_mixture(kind, 4, None, rng, 4000)
        assert isi(fit_one_pass(samples).components_ @ matrix) < -15


@pytest.mark.parametrize("lead_in", [0, 1e-3])
def test_recording_is_separated_from_the_first_sample_of_its_sources(rng, lead_in):
    sources = scenes.sources(rng, ["uniform", "laplace", "laplace"], 100_000)
    samples = np.vstack(
        [lead_in * rng.standard_normal((50_000, 3)), scenes.mix_sources(rng, sources)[0]]
    )
    blocks = (bss.Block(b, origin=Origin(is_recorded=True)) for b in scenes.iter_chunks(samples))
    found = np.concatenate(list(bss.separate(blocks)))[50_000:]
    assert si_sdr(sources[:2000], found[:2000]).min() > 30


def test_looking_ahead_applies_each_mixing_to_its_own_samples(rng):
    sources = scenes.sources(rng, ["uniform"] * 3, 120_000)
    samples = np.vstack([scenes.mix_sources(rng, half)[0] for half in np.split(sources, 2)])
    found = np.concatenate(list(bss.separate([samples], lookahead=200_000)))
    for part in (slice(0, 50_000), slice(62_000, None)):
        assert si_sdr(sources[part], found[part]).min() > 35


def test_high_pass_learns_through_drift(rng):
    samples, matrix = create_mixture("uniform", 3, None, rng, 60_000)
    samples += np.cumsum(np.cumsum(rng.standard_normal(samples.shape), 0), 0) / 3e4 + 50
    settings = {"highpass": 0.2, "samplerate": 250}
    for separator in (fit_one_pass(samples, **settings), bss.Separator(**settings).fit(samples)):
        assert isi(separator.components_ @ matrix) < -35
    np.testing.assert_allclose(separator.mean_, samples.mean(axis=0))


@pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")
def test_foetal_heartbeat(data):
    found = bss.Separator().fit_transform(recordings.ecg())
    assert {14, 22} <= set(map(recordings.regular_beats, found.T))


@pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")
def test_blink(data):
    samples, names, rate = recordings.eeg()
    samples = signal.sosfiltfilt(signal.butter(4, 1, "highpass", fs=rate, output="sos"), samples, 0)
    baseline = samples @ baselines.fit_fastica(samples).T
    blink = baseline[:, recordings.likeness(baseline, samples[:, names.index("Fp1")]).argmax()]
    assert recordings.likeness(bss.Separator().fit_transform(samples), blink).max() > 0.95


@pytest.mark.parametrize("seed", range(4, 8))
def test_source_that_is_exactly_zero_between_events_hides_in_no_other(seed):
    rng = np.random.default_rng(seed)
    for length in (10_000, 200_000):
        sources = scenes.sources(rng, ["sine", "laplace", "uniform", "uniform"], length)
        sources[:, 3] = 0
        for start in rng.integers(0, length - 100, length // 1000):
            sources[start : start + 80, 3] += np.hanning(80)
        samples, matrix = scenes.mix_sources(rng, scenes.standardise(sources))
        assert isi_per_output(bss.Separator().fit(samples).components_ @ matrix).max() < -30


@pytest.mark.parametrize(("seed", "snr"), [(0, 30), (1, 30), (0, 20), (4, 20)])
def test_pauses_in_noisy_speech_are_not_a_new_mixing(data, seed, snr):
    talkers = np.roll(scenes.talkers(1_500_000), seed * 30_000, axis=0)
    samples, matrix = scenes.mix_sources(np.random.default_rng(seed), talkers, snr)
    separator = fit_one_pass(samples)
    assert separator.n_changes_ == 0
    assert isi(separator.components_ @ matrix) < -snr - 10
