"""`separate` on audio, where it selects between a matrix and a room."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import streambss as bss
from benchmarks import scenes
from streambss.block import Origin
from streambss.errors import InputError
from streambss.metrics import si_sdr
from streambss.processor import describe_stream
from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation, voices

SAMPLERATE = 16_000
both_mixings = pytest.mark.parametrize("mixing", ["instant", "room"])


@cache
def create_scene(mixing):
    talkers = voices(2, seconds=10)
    if mixing == "room":
        return simulate_room(talkers, SAMPLERATE)
    return talkers @ [[1.0, 0.5], [0.7, -1.0]], talkers


def separate_chunks(samples, size, recorded):
    origin, state = Origin(is_audio=True, is_recorded=recorded), bss.Separation()
    blocks = (
        bss.Block(data, k * size, SAMPLERATE, origin=origin)
        for k, data in enumerate(scenes.iter_chunks(samples, size))
    )
    outputs = list(bss.separate(blocks, state=state))
    assert [b.start for b in outputs] == np.cumsum([0, *map(len, outputs[:-1])]).tolist()
    return np.concatenate(outputs), state


@both_mixings
@pytest.mark.parametrize("recorded", [True, False])
def test_detection_and_output_do_not_depend_on_chunking(mixing, recorded):
    samples, truth = create_scene(mixing)
    outputs, state = separate_chunks(samples, 777, recorded)
    np.testing.assert_allclose(outputs, separate_chunks(samples, 50_000, recorded)[0], atol=1e-4)
    assert (state.mixing, outputs.shape) == (mixing, samples.shape)
    assert recorded or state.latency_samples <= 0.032 * SAMPLERATE
    start = 0 if recorded else 6 * SAMPLERATE
    scores = si_sdr(truth[start:], outputs[start:])
    assert scores.min() > (8 if mixing == "room" else 20)


@both_mixings
def test_resuming_after_any_block_gives_the_same_bits(mixing):
    rng = np.random.default_rng(0)
    wide = scenes.mix_sources(rng, scenes.sources(rng, ["uniform"] * 8, 150_000), 30)[0]
    samples = (wide if mixing == "instant" else create_scene(mixing)[0]).astype(np.float32)
    blocks = [
        bss.Block(data, k * 16_001, SAMPLERATE, origin=Origin(is_audio=True, is_recorded=True))
        for k, data in enumerate(scenes.iter_chunks(samples, 16_001))
    ]
    unbroken, outputs, saved = bss.Separation(mixing=mixing, lookahead=40_000), [], []
    unbroken.configure_stream(describe_stream(blocks[0]))
    for block in blocks:
        outputs.append(unbroken.push_block(block))
        saved.append(unbroken.get_state())
    outputs.append(unbroken.flush_blocks())
    for done, arrays in enumerate(saved, 1):
        state = bss.Separation(mixing=mixing, lookahead=40_000)
        state.configure_stream(describe_stream(blocks[0]))
        state.set_state(arrays)
        rest = np.concatenate(list(bss.separate(blocks[done:], state=state)))
        np.testing.assert_array_equal(rest, np.concatenate([b for o in outputs[done:] for b in o]))


@cache
def simulate_three_talkers():
    return simulate_room(conversation(3, 12)[0], SAMPLERATE, microphones=2)


def create_blocks(samples, recorded=True):
    origin = Origin(is_audio=True, is_recorded=recorded)
    return [
        bss.Block(data, k * 30_000, SAMPLERATE, origin=origin)
        for k, data in enumerate(scenes.iter_chunks(samples, 30_000))
    ]


def test_a_file_has_more_tracks_than_microphones_and_a_stream_needs_n_sources(tmp_path):
    mixture, truth = simulate_three_talkers()
    bss.write(tmp_path / "talk.wav", 0.05 * mixture, samplerate=SAMPLERATE)
    for outputs in (
        bss.separate(bss.read(tmp_path / "talk.wav")),
        bss.separate(create_blocks(mixture), 3),
    ):
        tracks = np.concatenate(list(outputs))
        assert tracks.shape == truth.shape
        assert si_sdr(truth, tracks).min() > 12


@pytest.mark.parametrize("drop", [None, [2]])
def test_a_previewed_room_resumes_with_the_same_bits(drop):
    blocks, unbroken = create_blocks(simulate_three_talkers()[0]), bss.Separation(drop=drop)
    unbroken.preview(blocks)
    unbroken.configure_stream(describe_stream(blocks[0]))
    for block in blocks[:4]:
        unbroken.push_block(block)
    resumed = bss.Separation(mixing="room", drop=drop)
    resumed.configure_stream(describe_stream(blocks[0]))
    resumed.set_state(unbroken.get_state())
    first, second = (list(bss.separate(blocks[4:], state=state)) for state in (unbroken, resumed))
    np.testing.assert_array_equal(np.concatenate(first), np.concatenate(second))
    assert first[0].data.shape[1] == (2 if drop else 3)
    assert unbroken.separator.talkers_ == resumed.separator.talkers_


def test_a_room_with_too_many_microphones_is_rejected():
    mixture = create_scene("room")[0][: 3 * SAMPLERATE]
    wide = np.column_stack([np.roll(mixture[:, k % 2], k) for k in range(33)])
    with pytest.raises(InputError, match=r"at most 32 microphones.*--pick"):
        list(bss.separate(create_blocks(wide)))


@pytest.mark.parametrize(
    ("state", "setting"),
    [
        (bss.Separator, {"n_sources": 2}),
        (bss.Separator, {"contrast": "linf"}),
        (bss.Separator, {"half_life": 100}),
        (bss.Separator, {"highpass": 1}),
        (bss.Separation, {"n_sources": 2}),
        (bss.Separation, {"mixing": "room"}),
        (bss.Separation, {"lookahead": 0}),
        (bss.Separation, {"gaps": "keep"}),
        (lambda: bss.RoomSeparator(SAMPLERATE, 3), {"n_sources": 2}),
    ],
)
def test_a_setting_that_conflicts_with_the_state_is_rejected(state, setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))}=.* would be ignored"):
        bss.separate([], state=state(), **setting)


def test_a_setting_that_agrees_with_the_state_is_accepted():
    samples = np.random.default_rng(0).uniform(-1, 1, (5000, 4))
    assert next(bss.separate([samples], 2, state=bss.Separator(2))).data.shape == (5000, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixing": "room", "gaps": "keep"}, "a room takes no"),
        ({"mixing": "instant", "separator": bss.RoomSeparator(SAMPLERATE)}, "holds a room"),
        ({"separator": bss.RoomSeparator(8000)}, "learned at 8000 Hz"),
    ],
)
def test_invalid_room_setting_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        next(bss.separate(create_blocks(create_scene("room")[0]), state=bss.Separation(**settings)))


def test_turns_keep_their_times_after_a_long_silence_in_a_pipe():
    mixture = np.pad(simulate_three_talkers()[0][: 2 * SAMPLERATE], ((40 * SAMPLERATE, 0), (0, 0)))
    state = bss.Separation(lookahead=SAMPLERATE)
    assert sum(map(len, bss.separate(create_blocks(mixture), state=state))) == len(mixture)
    assert state.separator.take_turns()[0].start == pytest.approx(40, abs=0.3)


def test_utterances_follow_a_long_silence_in_a_pipe():
    mixture = np.pad(simulate_three_talkers()[0][: 3 * SAMPLERATE], ((40 * SAMPLERATE, 0), (0, 0)))
    tracks = bss.separate(iter(create_blocks(mixture)), lookahead=SAMPLERATE)
    assert next(bss.iter_utterances(tracks)).start_sample / SAMPLERATE == pytest.approx(40, abs=0.3)


def test_cleaned_channels_keep_their_names():
    blocks = [
        replace(b, channel_names=("ann", "bob"))
        for b in create_blocks(simulate_three_talkers()[0])[:2]
    ]
    state = bss.Separation(drop=[0])
    state.preview(iter(blocks))
    assert {block.channel_names for block in bss.separate(blocks, state=state)} == {("ann", "bob")}
