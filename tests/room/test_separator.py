"""The stream guarantees of `RoomSeparator`. test_talkers.py covers counting and tracks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import room_scenes, scenes
from streambss import metrics
from streambss.errors import InputError, NotFittedError
from streambss.room.separator import RoomSeparator
from streambss.room.simulate import simulate_room
from streambss.synthetic import voices
from tests.support.rooms import (
    SAMPLERATE,
    add_sensor_noise,
    compute_improvement_db,
    separate_aligned,
    separate_causally,
)

for_both_latencies = pytest.mark.parametrize("low_delay", [False, True])


@for_both_latencies
def test_tracks_equal_images_at_first_microphone(stereo_scene, low_delay):
    mixture, images = stereo_scene
    output, room = separate_causally(mixture, low_delay=low_delay)
    assert compute_improvement_db(mixture, images, output, 4) > 12
    converged = slice(4 * SAMPLERATE, None)
    error = min((output[converged, ::step] - images[converged]).var() for step in (1, -1))
    assert error < 0.07 * images.var()
    assert (room.n_sources_, room.problems_) == (2, [])
    assert all(diagnosis.live and diagnosis.settled for diagnosis in room.diagnostics_)


def simulate_office_scene(seed, count, microphones, snr_db=None):
    """Return (mixture, images) of simultaneous recorded speech in the measured office."""
    rng = np.random.default_rng([seed, 1])
    dry = scenes.talkers()[:, rng.permutation(3)]
    responses = room_scenes.load_office_responses(np.random.default_rng(seed), 3, microphones)
    responses = responses[..., : SAMPLERATE // 5]
    images = np.array(
        [room_scenes.convolve_responses(dry[:, k], responses[k]) for k in range(count)]
    )
    mixture = scenes.add_noise(rng, images.sum(axis=0), 40)
    return scenes.add_noise(np.random.default_rng(seed), mixture, snr_db), images[:, :, 0].T


@pytest.mark.parametrize(("count", "min_improvement_db"), [(2, 6), (3, 7)])
def test_recorded_speech_in_measured_office(data, count, min_improvement_db):
    improvements_db = [
        compute_improvement_db(mixture, images, separate_causally(mixture)[0], 8)
        for mixture, images in (simulate_office_scene(seed, count, count) for seed in range(3))
    ]
    assert np.mean(improvements_db) > min_improvement_db


@pytest.mark.parametrize("n_sources", ["auto", 2])
def test_extra_microphones_add_no_track(array_scene, n_sources):
    mixture, images = array_scene
    output, room = separate_causally(mixture, n_sources)
    assert output.shape[1] == (2 if n_sources == 2 else 4)
    assert room.n_sources_ == 2
    assert not output[6 * SAMPLERATE :, 2:].any()
    assert compute_improvement_db(mixture, images, output, 6) > 7


def test_extra_microphones_improve_separation(data):
    improvements_db = [
        [
            compute_improvement_db(mixture, images, separate_causally(mixture[:, :m])[0], 8)
            for m in (2, 4)
        ]
        for mixture, images in (simulate_office_scene(seed, 2, 4) for seed in range(3))
    ]
    assert np.diff(improvements_db).mean() > 2


expect_missed_talker = pytest.mark.xfail(
    strict=True, reason="masked by a louder talker who never pauses"
)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(n, marks=expect_missed_talker) if n in (1003, 1005, 1007) else n
        for n in range(1000, 1008)
    ],
)
def test_quiet_talker_is_detected(data, seed):
    mixture, images = simulate_office_scene(seed, 3, 3)
    output, room = separate_causally(mixture)
    assert room.n_sources_ == 3
    assert compute_improvement_db(mixture, images, output, 8) > 0


@pytest.fixture(scope="module", params=[0, 10])
def low_snr_results(data, request):
    """(mixture, images, tracks, separator) of four scenes at one SNR in dB."""
    office_scenes = [simulate_office_scene(seed, 2, 2, request.param) for seed in range(4)]
    return [(*scene, *separate_causally(scene[0])) for scene in office_scenes]


def test_loud_noise_is_reported_and_not_amplified(low_snr_results):
    for mixture, _, output, room in low_snr_results:
        assert output.var(axis=0).sum() < 1.01 * mixture[:, 0].var()
        assert room.problems_
        assert not any(diagnosis.settled for diagnosis in room.diagnostics_)


@pytest.mark.xfail(strict=True, reason="the noise masks the quieter talker's onsets")
def test_separation_improves_in_loud_noise(low_snr_results):
    assert np.mean([compute_improvement_db(*result[:3], 8) for result in low_snr_results]) > 1


@pytest.mark.parametrize("snr_db", [20, None])
def test_mean_interference_estimate_is_accurate(data, snr_db):
    estimated, actual = [], []
    for seed in range(3):
        noisy, images = simulate_office_scene(seed, 2, 2, snr_db)
        clean, _ = simulate_office_scene(seed, 2, 2)
        room = RoomSeparator(SAMPLERATE).fit_blocks([noisy])
        separate_aligned(room, noisy)
        estimated.extend(diagnosis.interference for diagnosis in room.diagnostics_)
        room.rewind()  # Residual noise is not interference.
        actual.extend(-metrics.si_sdr(images, separate_aligned(room, clean, fixed=True)))
    assert np.mean(estimated) == pytest.approx(np.mean(actual), abs=2)


def test_unseparated_talkers_are_reported(data):
    room = separate_causally(simulate_office_scene(2001, 2, 2, 10)[0])[1]
    assert "noise" in room.problems_[0]
    worst = max(room.diagnostics_, key=lambda diagnosis: diagnosis.interference)
    assert not worst.settled
    assert f"{worst.problem}.".lower() in map(str.lower, room.problems_)


@pytest.mark.parametrize("samplerate", [8_000, 44_100])
def test_separation_at_other_samplerates(samplerate):
    mixture, images = simulate_room(voices(2, 7, samplerate), samplerate)
    output, _ = separate_causally(mixture, samplerate=samplerate, low_delay=True)
    assert metrics.si_sdr(images[4 * samplerate :], output[4 * samplerate :]).min() > 9


@for_both_latencies
@pytest.mark.parametrize("samplerate", [1_000, 11_025, 16_000, 48_000, 192_000])
def test_latency_is_exact(samplerate, low_delay):
    room = RoomSeparator(samplerate, low_delay=low_delay)
    click = np.zeros((room.latency + 50, 2))
    click[20] = 1
    output = room.process(click)
    assert np.abs(output[:, 0]).argmax() == 20 + room.latency
    assert output[:, 0].max() == pytest.approx(1, abs=0.02)
    assert room.latency <= (0.032 if low_delay else 0.27) * samplerate


@settings(max_examples=8)
@given(split_indices=st.lists(st.integers(0, 2 * SAMPLERATE), max_size=6), low_delay=st.booleans())
def test_output_is_chunking_invariant(short_mixture, split_indices, low_delay):
    boundaries = sorted([*split_indices, *(index + 1 for index in split_indices), 4096, 4096])
    room = RoomSeparator(SAMPLERATE, low_delay=low_delay)
    chunks = np.split(short_mixture, boundaries)
    outputs = [room.process(chunk) for chunk in chunks]
    assert list(map(len, outputs)) == list(map(len, chunks))
    expected = RoomSeparator(SAMPLERATE, low_delay=low_delay).process(short_mixture)
    np.testing.assert_allclose(np.concatenate(outputs), expected, atol=1e-4)


@for_both_latencies
@pytest.mark.parametrize(
    ("scale", "offset"), [((1e-12, 1e-12), 0), ((1e12, 1e12), 0), ((1, 1), 1e6)]
)
def test_output_is_scale_and_offset_invariant(short_mixture, scale, offset, low_delay):
    output = separate_causally(short_mixture * scale + offset, low_delay=low_delay)[0] / scale[0]
    # An offset is known only to within the mean of the first block.
    tolerance = 0.02 * np.abs(short_mixture).max() if offset else 1e-3
    expected, _ = separate_causally(short_mixture, low_delay=low_delay)
    np.testing.assert_allclose(output, expected, atol=tolerance)


@for_both_latencies
@pytest.mark.parametrize("scale", [(1, 1e-6), (1, 0.03), (1, 1e6)])
def test_separation_tolerates_gain_mismatch(stereo_scene, scale, low_delay):
    mixture, images = stereo_scene
    output, room = separate_causally(mixture * scale, low_delay=low_delay)
    assert (room.n_sources_, room.problems_) == (2, [])
    if scale[1] < 1:
        assert compute_improvement_db(mixture, images, output, 4) > 12
    else:  # The louder microphone then becomes the reference.
        swapped = separate_causally((mixture * scale)[:, ::-1], low_delay=low_delay)[0]
        assert metrics.si_sdr(swapped[4 * SAMPLERATE :], output[4 * SAMPLERATE :]).min() > 20


def test_output_is_dtype_invariant(short_mixture):
    integers = (short_mixture * 32767 / np.abs(short_mixture).max()).astype(np.int16)
    expected = separate_causally(integers.astype(float))[0]
    np.testing.assert_array_equal(separate_causally(integers)[0], expected)
    float32_output = separate_causally(integers.astype(np.float32))[0]
    np.testing.assert_array_equal(float32_output, expected.astype(np.float32), strict=True)


@for_both_latencies
@pytest.mark.parametrize("redundancy", ["copy", "sum", "constant", "dead first"])
def test_redundant_channel_does_not_degrade_separation(stereo_scene, redundancy, low_delay):
    mixture, images = stereo_scene
    column = {"copy": mixture[:, 1], "sum": -mixture.sum(axis=1)}.get(redundancy, 3.0)
    extended_mixture = np.insert(mixture, 0 if redundancy == "dead first" else 2, column, axis=1)
    output, room = separate_causally(extended_mixture, low_delay=low_delay)
    assert room.n_sources_ == 2
    assert compute_improvement_db(mixture, images, output, 4) > 12


def test_duplicate_channels_are_reported(stereo_scene):
    mono = stereo_scene[0][:, :1]
    output, room = separate_causally(mono[:, [0, 0]])
    assert metrics.si_sdr(mono, output[:, :1]) > 25
    assert not output[:, 1].any()
    assert "copies of one microphone" in room.problems_[0]


def test_stationary_noise_and_short_input_are_reported(short_mixture):
    _, room = separate_causally(add_sensor_noise(np.zeros((5 * SAMPLERATE, 2))))
    assert "steady" in room.problems_[0]
    room = separate_causally(short_mixture[: 2 * SAMPLERATE // 3])[1]
    assert "too briefly" in room.diagnostics_[0].problem
    assert not room.diagnostics_[0].settled


@pytest.mark.parametrize("noise_gain", [0, 1])
def test_model_is_retained_through_silence(stereo_scene, noise_gain):
    mixture, images = stereo_scene
    _, room = separate_causally(mixture)
    silence = noise_gain * add_sensor_noise(np.zeros((30 * SAMPLERATE, 2)))
    silent_output = room.process(silence)[SAMPLERATE:]
    assert np.abs(silent_output).max() <= noise_gain * 0.2
    resumed_output = room.process(mixture[: 3 * SAMPLERATE])[room.latency :]
    assert compute_improvement_db(mixture, images, resumed_output, 0, 2) > 12


def test_track_order_is_stable_through_solo_and_move(dry_speech):
    speech = dry_speech.copy()
    speech[6 * SAMPLERATE : 16 * SAMPLERATE, 1] = 0
    is_before_move = np.arange(len(dry_speech))[:, None] < 21 * SAMPLERATE
    # Of four positions, the first talker stays at one, and the second moves between two.
    source_signals = np.column_stack(
        [speech[:, 0], speech[:, 1:] * np.c_[0 * is_before_move, is_before_move, ~is_before_move]]
    )
    mixture, images = simulate_room(source_signals, SAMPLERATE, microphones=2)
    images = np.column_stack([images[:, 0], images[:, 1:].sum(axis=1)])
    output, _ = separate_causally(add_sensor_noise(mixture))
    assert np.abs(output).max() < 1.5 * np.abs(mixture).max()
    correlations = [
        np.corrcoef(images[span].T, output[span].T)[:2, 2:]
        for span in (slice(start * SAMPLERATE, (start + 2) * SAMPLERATE) for start in (4, 19, 26))
    ]
    pairing = correlations[0].argmax(axis=1)
    assert min(matrix[[0, 1], pairing].min() for matrix in correlations) > 0.9


def test_late_talker_is_detected(dry_speech):
    speech = dry_speech[: 16 * SAMPLERATE].copy()
    speech[: 9 * SAMPLERATE, 1] = 0
    mixture, images = simulate_room(speech, SAMPLERATE, microphones=3)
    output, _ = separate_causally(add_sensor_noise(mixture))
    assert compute_improvement_db(mixture, images, output, 13) > 12


def test_click_does_not_corrupt_model(stereo_scene):
    mixture, images = stereo_scene
    mixture_with_click = mixture.copy()
    mixture_with_click[3 * SAMPLERATE, 0] = 1e4
    assert compute_improvement_db(mixture, images, separate_causally(mixture_with_click)[0], 4) > 12
    assert RoomSeparator(SAMPLERATE).fit_blocks([mixture_with_click]).track_count == 2


def test_lookahead_separates_first_and_last_samples(stereo_scene):
    mixture, images = (signals[SAMPLERATE : 9 * SAMPLERATE] for signals in stereo_scene)
    output = separate_aligned(RoomSeparator(SAMPLERATE), mixture)
    assert output.shape == mixture.shape
    assert compute_improvement_db(mixture, images, output, 0, 1) > 12
    error = metrics.match(images, output) - images
    assert max(error[:800].var(), error[-800:].var()) < 0.2 * images.var()


def test_file_with_long_leading_silence_is_separated(stereo_scene):
    mixture, images = (np.pad(signals, ((20 * SAMPLERATE, 0), (0, 0))) for signals in stereo_scene)
    output = separate_aligned(RoomSeparator(SAMPLERATE).fit_blocks([mixture]), mixture)
    assert not output[: 19 * SAMPLERATE].any()
    assert compute_improvement_db(mixture, images, output, 20, 21) > 12


def test_input_arrays_are_not_modified_or_retained(short_mixture):
    room = RoomSeparator(SAMPLERATE, low_delay=True)
    buffer = np.empty((100, 2))
    outputs = []
    for chunk in short_mixture.reshape(-1, 100, 2):
        buffer[:] = chunk
        outputs.append(room.process(buffer))
        np.testing.assert_array_equal(buffer, chunk)
    expected = RoomSeparator(SAMPLERATE, low_delay=True).process(short_mixture)
    np.testing.assert_allclose(np.concatenate(outputs), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "channels", "message"),
    [
        ((None,), 2, "sample rate"),
        ((np.nan,), 2, "sample rate"),
        ((SAMPLERATE, 0), 2, "n_sources"),
        ((SAMPLERATE, 1.5), 2, "n_sources"),
        ((SAMPLERATE, 33), 2, "1 to 32"),
        ((SAMPLERATE,), 1, "at least 2"),
        ((SAMPLERATE,), 33, "at most 32.*--pick"),
    ],
)
def test_invalid_arguments_raise(arguments, channels, message):
    with pytest.raises(InputError, match=message):
        RoomSeparator(*arguments).process(np.zeros((10, channels)))


def test_attribute_access_before_first_block_raises():
    with pytest.raises(NotFittedError):
        _ = RoomSeparator(SAMPLERATE).n_sources_
