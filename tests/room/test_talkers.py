"""Source counting, track assignment, and the content of each track."""

import json
import tracemalloc
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from scipy import signal

import streambss as bss
from benchmarks import room_scenes, scenes
from benchmarks.room_scenes import (
    RATE,
    Scene,
    apply_channel_gains,
    apply_clock_drift,
    compute_diarization_error,
    compute_improvements_db,
)
from streambss.errors import FileError, InputError
from streambss.metrics import match, si_sdr
from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation, voices
from tests.support.rooms import separate_aligned


def create_noisy_scene(mixture, images, dry, turns, references=None):
    noise = 0.003 * mixture.std() * np.random.default_rng(0).standard_normal(mixture.shape)
    return Scene(mixture + noise, images, references or [0] * images.shape[1], dry, turns)


@cache
def simulate_array_scene(count, microphones=2, seconds=16, spacing=0.08):
    """Return a synthetic conversation in front of a compact array."""
    dry, turns = conversation(count, seconds)
    recorded = simulate_room(dry, RATE, microphones=microphones, spacing=spacing, rt60=0.3)
    return create_noisy_scene(*recorded, dry, turns)


@cache
def simulate_close_microphone_scene(count=3):
    """Return a conversation in which the last microphone has -6 dB gain, and its talker starts."""
    dry, turns = conversation(count, 16)
    rng = np.random.default_rng(0)
    images = []
    for k in range(count):
        responses = 0.01 * rng.standard_normal((2000, count)) * np.geomspace(1, 0.01, 2000)[:, None]
        responses[rng.integers(50, 90, count), np.arange(count)] = 0.15
        responses[10, count - 1 - k] = 1
        responses[:, -1] /= 2
        images.append(signal.oaconvolve(dry[:, [k]], responses, axes=0)[: len(dry)])
    targets = np.column_stack([image[:, m] for m, image in enumerate(images[::-1])])
    turns = [(count - 1 - talker, start, end) for talker, start, end in turns]
    return create_noisy_scene(sum(images), targets, dry, turns, list(range(count)))


def separate_two_pass(scene, n_sources=None):
    """Return the tracks and the separator after two passes, as for a file."""
    room = bss.RoomSeparator(scene.rate, n_sources).fit_blocks([scene.mixture])
    return separate_aligned(room, scene.mixture), room


@pytest.mark.parametrize(("count", "microphones"), [(2, 2), (3, 2), (2, 4)])
def test_file_has_one_track_per_talker_in_order_of_first_speech(count, microphones):
    scene = simulate_array_scene(count, microphones, spacing=0.16 / microphones)
    tracks, room = separate_two_pass(scene)
    assert tracks.shape == scene.images.shape
    assert compute_improvements_db(scene, tracks).min() > 15
    assert ((tracks - scene.images).var(axis=0) < 0.05 * scene.images.var(axis=0)).all()
    np.testing.assert_allclose(tracks.sum(axis=1), scene.mixture[:, 0], atol=0.02 * tracks.max())
    assert compute_diarization_error(scene, room.take_turns()) < 0.05
    assert room.take_turns() == []
    for talker in room.talkers_:
        speech_seconds = sum(end - start for k, start, end in scene.turns if k == talker.track)
        assert talker.seconds == pytest.approx(speech_seconds, abs=0.8)
        assert talker.voice
        assert not talker.own
    assert room.problems_ == []
    assert all(
        diagnosis.settled and diagnosis.interference < -10 for diagnosis in room.diagnostics_
    )


@pytest.mark.parametrize(("count", "microphones", "min_improvement_db"), [(2, 2, 12), (3, 4, 15)])
def test_recorded_conversation_in_measured_office(data, count, microphones, min_improvement_db):
    scene = room_scenes.simulate_conversation(0, count, microphones, seconds=30)
    tracks, room = separate_two_pass(scene)
    assert room.track_count == count
    assert compute_improvements_db(scene, tracks).mean() > min_improvement_db


@pytest.mark.parametrize("seed", [104, 126])
def test_late_talker_is_not_absorbed_by_first_source(data, seed):
    scene = room_scenes.simulate_conversation(seed, 2, 2)
    assert compute_improvements_db(scene, separate_two_pass(scene)[0]).min() > 12


@pytest.mark.parametrize(("seed", "geometry"), [(110, {}), (101, {"facing": True})])
def test_reverberation_separates_talkers_in_one_direction(data, seed, geometry):
    """The office's microphones are 3 cm apart and collinear with both sources."""
    scene = room_scenes.simulate_conversation(seed, 2, 2, seconds=30, **geometry)
    tracks, room = separate_two_pass(scene)
    assert (room.track_count, room.problems_) == (2, [])
    assert compute_improvements_db(scene, tracks).min() > 12


def test_leaning_talker_stays_on_one_track(data):
    scene = room_scenes.simulate_leaning(101, 1)
    tracks, room = separate_two_pass(scene)
    assert room.track_count == 1
    assert si_sdr(scene.images, tracks) > 40


@pytest.mark.parametrize("gain_db", [-10, 12])
def test_gain_change_does_not_add_track(data, gain_db):
    scene = room_scenes.simulate_conversation(2, 2, 2)
    scene = apply_channel_gains(
        scene, lambda times: np.where(times > 30, [1, 10 ** (gain_db / 20)], 1)
    )
    tracks, room = separate_two_pass(scene)
    assert [talker.own for talker in room.talkers_] == [False, False]
    assert compute_improvements_db(scene, tracks).min() > 15


@pytest.mark.parametrize(
    "scene", [simulate_array_scene(2), simulate_close_microphone_scene(2)], ids=["array", "close"]
)
def test_muted_channel_does_not_add_track(scene):
    scene = apply_channel_gains(scene, lambda times: np.where(abs(times - 10) < 2, [1, 0], 1))
    tracks, room = separate_two_pass(scene)
    assert room.track_count == 2
    assert compute_improvements_db(scene, tracks).min() > 0


@pytest.mark.parametrize("effect", ["gate", "compressor"])
def test_close_microphone_tracks_survive_gate_and_compressor(data, effect):
    scene = room_scenes.simulate_conversation(3, 2, 2, seconds=30, own=True)
    smooth_envelope = partial(signal.lfilter, [1e-3], [1, -0.999], axis=0)
    level = np.sqrt(smooth_envelope(scene.mixture**2)) / scene.mixture.std()
    gain = (
        smooth_envelope(level > 0.1)
        if effect == "gate"
        else smooth_envelope(level.clip(0.25) ** -0.7)
    )
    room = separate_two_pass(apply_channel_gains(scene, lambda _: gain))[1]
    assert [(talker.microphone, talker.own) for talker in room.talkers_] == [(0, True), (1, True)]


def test_signal_is_preserved_while_first_channel_is_muted():
    scene = apply_channel_gains(
        simulate_array_scene(2), lambda times: np.where(abs(times - 10) < 2, [0, 1], 1)
    )
    muted_span = slice(9 * RATE, 11 * RATE)
    track_sum = separate_two_pass(scene)[0][muted_span].sum(axis=1)
    assert (track_sum - scene.mixture[muted_span, 1]).var() < 0.01 * scene.mixture[
        muted_span, 1
    ].var()


def test_close_microphone_talker_preempts_earlier_source():
    scene = simulate_close_microphone_scene(2)
    intro = simulate_room(voices(1, 4, seed=9), RATE, microphones=2)[0] * scene.mixture.std()
    room = bss.RoomSeparator(RATE)
    tracks = separate_aligned(room, np.vstack([intro, scene.mixture]))[len(intro) :]
    assert [(talker.microphone, talker.own) for talker in room.talkers_] == [(0, True), (1, True)]
    assert ((tracks - scene.images).var(axis=0) < 0.05 * scene.images.var(axis=0)).all()


@pytest.mark.parametrize("drift_ppm", [20, 100])
def test_close_microphone_tracks_survive_clock_drift(drift_ppm):
    scene = apply_clock_drift(simulate_close_microphone_scene(2), drift_ppm)
    tracks, room = separate_two_pass(scene)
    assert [talker.microphone for talker in room.talkers_] == [0, 1]
    assert si_sdr(scene.images[:, :1], tracks[:, :1]) > 25


def test_clock_drift_in_compact_array_is_reported(data):
    room = separate_two_pass(
        apply_clock_drift(room_scenes.simulate_conversation(2, 2, 2, seconds=20), 50)
    )[1]
    assert any("separate clocks" in problem for problem in room.problems_)


def test_major_source_is_not_removed_as_reflection(data):
    scene = room_scenes.simulate_simultaneous_speech(5001, 2, 2)
    room = bss.RoomSeparator(RATE)
    counts = [room.partial_fit(block).n_sources_ for block in np.split(scene.mixture, 60)[:16]]
    assert counts == sorted(counts)
    assert counts[-1] == 2


def test_five_seconds_of_recorded_simultaneous_speech_are_separated(data):
    recording = room_scenes.load_recorded_pair()
    for channels in slice(None), slice(2):
        scene = replace(recording, mixture=recording.mixture[:, channels])
        assert compute_improvements_db(scene, separate_two_pass(scene)[0]).min() > 10


def test_simultaneous_speech_in_measured_office(data):
    scene = room_scenes.simulate_simultaneous_speech(2, 2, 2, 16)
    assert compute_improvements_db(scene, separate_two_pass(scene)[0]).min() > 6


@pytest.mark.parametrize("channels", [(0, 1), (0, 2), (1, 5), (0, 2, 4, 6)])
def test_single_recorded_talker_gives_one_undistorted_track(data, channels):
    """The floor and ceiling reflections arrive from directions of their own."""
    paths = [sorted(data.glob("arrays/one-talker/*.wav"))[k] for k in channels]
    tracks = np.concatenate(list(bss.separate(bss.read(paths))))
    first_block = next(iter(bss.read(paths[0])))
    assert tracks.shape[1] == 1
    assert si_sdr(first_block.data, tracks[: len(first_block)]) > 40


def test_single_talker_is_reported_only_if_more_were_requested():
    scene = simulate_array_scene(1, 3, 6)
    tracks, room = separate_two_pass(scene)
    assert tracks.shape[1] == 1
    assert si_sdr(scene.images, tracks) > 40
    assert room.problems_ == []
    tracks, room = separate_two_pass(scene, 2)
    assert not tracks[:, 1].any()
    assert room.problems_ == ["Only 1 of the 2 talkers asked for were found."]


def test_level_is_preserved_at_turn_starts_and_within_turns():
    scene = simulate_array_scene(2)
    tracks = separate_two_pass(scene)[0]
    for talker, start, end in scene.turns:
        for window_start in [start, *np.arange(start + 0.8, end - 0.8, 0.1)]:
            span = slice(round(window_start * RATE), round((window_start + 0.1) * RATE))
            image, track = scene.images[span, talker], tracks[span, talker]
            if image.std() > 0.1 * scene.images.std():
                level_db = 20 * np.log10(track @ image / (image @ image))
                assert abs(level_db) < (2 if window_start == start else 0.3)


@pytest.mark.parametrize("is_prefitted", [True, False])
def test_close_microphone_tracks_match_channel_order_and_level(is_prefitted):
    scene = simulate_close_microphone_scene()
    room = bss.RoomSeparator(RATE)
    tracks = separate_aligned(
        room.fit_blocks([scene.mixture]) if is_prefitted else room, scene.mixture
    )
    assert [(talker.track, talker.microphone, talker.own) for talker in room.talkers_] == [
        (k, k, True) for k in range(3)
    ]
    assert ((tracks - scene.images).var(axis=0) < 0.003 * scene.images.var(axis=0)).all()


def test_live_tracks_are_stable_and_report_activity():
    scene = simulate_array_scene(3, 2, 24)
    room = bss.RoomSeparator(RATE, 4, low_delay=True)
    delayed, speaking = [], []
    for block in np.split(scene.mixture, 240):
        delayed.append(room.process(block))
        speaking.append(room.speaking_)
    tracks = np.concatenate([*delayed, room.flush()])[room.latency :]
    assert not tracks[:, 3].any()
    assert si_sdr(scene.images[12 * RATE :], tracks[12 * RATE :, :3]).min() > 12
    for talker, start, end in scene.turns[3:]:
        active_fractions = np.mean(speaking[round(10 * start) + 10 : round(10 * end) - 5], axis=0)
        assert active_fractions[talker] > 0.7
        assert np.delete(active_fractions, talker).max() < 0.1


def test_talker_beyond_track_count_shares_track_and_is_reported():
    scene = simulate_array_scene(3)
    room = bss.RoomSeparator(RATE)
    tracks = separate_aligned(room, scene.mixture)
    np.testing.assert_allclose(tracks.sum(axis=1), scene.mixture[:, 0], atol=0.02 * tracks.max())
    assert "--sources" in room.problems_[0]


def test_talker_keeps_track_after_changing_position(data):
    scene = room_scenes.simulate_position_change(2, seconds=44)
    tracks, room = separate_two_pass(scene)
    assert room.track_count == 2
    assert compute_improvements_db(scene, tracks).min() > 12


def test_impulsive_noise_gets_track_after_talkers():
    dry, turns = conversation(2, 16)
    rng = np.random.default_rng(0)
    envelope = signal.lfilter([1], [1, -0.998], rng.random(len(dry)) < 3 / RATE)
    impulsive_noise = envelope * rng.standard_normal(len(dry))
    sources = np.c_[dry[:, 0], impulsive_noise, dry[:, 1]]
    mixture, images = simulate_room(sources, RATE, microphones=3)
    tracks, room = separate_two_pass(create_noisy_scene(mixture, images, dry, turns))
    assert [talker.voice for talker in room.talkers_] == [True, True, False]
    assert si_sdr(images, tracks).min() > 10
    tracks, _ = separate_two_pass(create_noisy_scene(mixture, images, dry, turns), 2)
    assert si_sdr(images[:, [0, 2]], tracks).min() > 15


@pytest.mark.parametrize("microphones", [2, 10])
def test_dropped_talker_is_removed_from_every_channel(microphones):
    scene = simulate_array_scene(2, microphones, 9, spacing=0.16 / microphones)
    room = bss.RoomSeparator(RATE).fit_blocks([scene.mixture + 50], fixed=True)
    room.rewind(drop=[1])
    cleaned = separate_aligned(room, scene.mixture + 50, fixed=True) - 50
    retained_speech = scene.dry * [1, 0]
    expected, _ = simulate_room(
        retained_speech, RATE, microphones=microphones, spacing=0.16 / microphones, rt60=0.3
    )
    assert ((cleaned - expected).var(axis=0) < 0.04 * expected.var(axis=0)).all()
    assert abs(cleaned.mean()) < 0.05
    with pytest.raises(InputError, match="no track with index 2"):
        room.rewind(drop=[2])


def test_white_noise_is_not_learned_as_talker(data):
    """The office's microphones are 3 cm apart and collinear with both sources."""
    scene = room_scenes.simulate_conversation(110, 2, 2)
    noisy = room_scenes.add_white_noise(scene, 20)
    tracks = separate_two_pass(noisy)[0]
    assert compute_improvements_db(noisy, tracks).min() > 12
    assert (tracks.sum(axis=1) - noisy.mixture[:, 0]).var() < 1e-3 * noisy.mixture.var()


def test_white_noise_after_digital_silence_is_detected(data):
    scene = room_scenes.simulate_conversation(2, 2, 2, seconds=40)
    noisy = room_scenes.add_white_noise(scene, 5).mixture
    noisy[: 2 * RATE] = noisy[20 * RATE : 25 * RATE] = 0
    room = separate_two_pass(replace(scene, mixture=noisy))[1]
    assert room.track_count == 2
    assert any("Steady noise" in problem for problem in room.problems_)


def test_loud_white_noise_produces_no_turns(data):
    scene = room_scenes.simulate_conversation(2, 2, 2)
    noisy = room_scenes.add_white_noise(scene, 5)
    assert compute_diarization_error(scene, separate_two_pass(noisy)[1].take_turns()) < 0.1


def test_two_talkers_at_one_close_microphone_get_separate_tracks(data):
    rng = np.random.default_rng(1)
    responses = room_scenes.simulate_shoebox(rng, 2, 2, (0.2, 0.4), own=True, sway=0.15)
    turns = room_scenes.draw_turns(rng, 3, 45, False)
    dry = room_scenes.apply_turn_gates(room_scenes.draw_speech(rng, 0, 3, 45), turns, RATE)
    talker_responses = responses[0, [0]], responses[0, [3]], responses[1, [0]]
    mixture = sum(map(room_scenes.convolve_responses, dry.T, talker_responses, strict=True))
    room = bss.RoomSeparator(RATE).fit_blocks([scenes.add_noise(rng, mixture, 45)])
    assert sorted(talker.microphone for talker in room.talkers_) == [0, 0, 1]


def test_loud_noise_is_attenuated_in_tracks_and_kept_in_cleaned_channels(tmp_path):
    scene = simulate_array_scene(2)
    noise = (
        0.4 * scene.mixture.std() * np.random.default_rng(1).standard_normal(scene.mixture.shape)
    )
    noisy = scene.mixture + noise
    bss.RoomSeparator(RATE).fit_blocks([noisy], fixed=True).save(tmp_path / "room.npz")
    room = bss.RoomSeparator.load(tmp_path / "room.npz")
    tracks = separate_aligned(room, noisy, fixed=True)
    assert (tracks.sum(axis=1) - scene.mixture[:, 0]).var() < 0.4 * noise.var()
    room.rewind(drop=[1])
    cleaned = separate_aligned(room, noisy, fixed=True)
    np.testing.assert_allclose(cleaned[:, 0], noisy[:, 0] - tracks[:, 1], atol=0.01 * noise.std())


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    room = bss.RoomSeparator(RATE)
    room.check_channel_names(["ann", "bob", "cy"])
    room.fit_blocks([simulate_close_microphone_scene().mixture], fixed=True)
    tracks = separate_aligned(room, simulate_close_microphone_scene().mixture, fixed=True)
    room.save(path := tmp_path_factory.mktemp("room") / "room.npz")
    return path, room, tracks


def test_loaded_model_reproduces_output_and_adapts_at_low_delay(saved_model):
    path, room, tracks = saved_model
    loaded = bss.RoomSeparator.load(path)
    scene = simulate_close_microphone_scene()
    assert loaded.diagnostics_ == room.diagnostics_
    np.testing.assert_allclose(
        separate_aligned(loaded, scene.mixture, fixed=True), tracks, atol=1e-3
    )
    assert loaded.talkers_ == room.talkers_
    loaded.rewind(low_delay=True)
    assert si_sdr(scene.images, separate_aligned(loaded, scene.mixture, 0)).min() > 18
    with pytest.raises(InputError, match="order ann, bob, cy"):
        loaded.check_channel_names(["bob", "ann", "cy"])
    with pytest.raises(FileError, match="holds a room"):
        bss.Separator.load(path)


@pytest.mark.parametrize(
    ("key", "corrupt_value"),
    [
        ("covariances", lambda array: array[:, :100]),
        ("covariances", lambda array: -array),
        ("signatures", lambda array: array.real),
        ("levels_db", lambda array: array * np.nan),
        ("gains", lambda array: 0 * array),
        ("noise", lambda array: array - 1),
        ("channels", lambda count: 10**9),
        ("tracks", lambda count: 1),
        ("talkers", lambda talkers: [talker | {"reference": 7} for talker in talkers]),
    ],
)
def test_corrupt_model_file_raises(saved_model, tmp_path, key, corrupt_value):
    with np.load(saved_model[0]) as archive:
        arrays = dict(archive)
    metadata = json.loads(str(arrays.pop("header")))
    container = arrays if key in arrays else metadata
    container[key] = corrupt_value(container[key])
    np.savez(tmp_path / "bad.npz", header=json.dumps(metadata), **arrays)
    with pytest.raises(FileError, match="not a usable"):
        bss.RoomSeparator.load(tmp_path / "bad.npz")


def test_talker_is_recognized_after_long_absence_in_bounded_memory():
    scene = simulate_array_scene(2)
    room = bss.RoomSeparator(RATE)
    room.process(scene.mixture)
    monologue = simulate_room(voices(2, 5, seed=1) * [1, 0], RATE, rt60=0.3)[0]
    tracemalloc.start()
    allocated_bytes = []
    for _ in range(8):
        room.process(monologue)
        room.get_state()  # This completes the update in progress, which holds temporary arrays.
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert allocated_bytes[-1] < allocated_bytes[1] + 500_000
    tracks = room.process(scene.mixture)[room.latency :]
    images = scene.images[: len(tracks)]
    assert si_sdr(images, tracks).min() > 15
    np.testing.assert_allclose(match(images, tracks), tracks, atol=0.1 * tracks.max())
