"""`RoomProcessor` and `separate_room`: alignment, chunking and state."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streambss.block import Block, ChannelInfo, Origin, concatenate_blocks, iter_blocks
from streambss.errors import InputError
from streambss.processor import StreamInfo, process_blocks
from streambss.room.separator import RoomSeparator
from streambss.room.simulate import simulate_room
from streambss.room.stream import RoomProcessor, separate_room
from streambss.synthetic import conversation
from tests.support.rooms import SAMPLERATE, add_sensor_noise, separate_causally


def create_processor(lookahead, channel_count=2, low_delay=False):
    processor = RoomProcessor(RoomSeparator(SAMPLERATE, low_delay=low_delay), lookahead)
    processor.configure_stream(StreamInfo((ChannelInfo(),) * channel_count))
    return processor


def run_stream(processor, *chunks):
    empty = processor.output_info.create_empty_block()
    return np.concatenate([empty, *process_blocks(processor, iter_blocks(chunks))])


@given(
    length=st.sampled_from([0, 1, 3000, 8000, 8001, 2 * SAMPLERATE]),
    split_indices=st.lists(st.integers(0, 2 * SAMPLERATE), max_size=4),
    lookahead=st.sampled_from([0, 700, 8000]),
)
def test_stream_output_has_input_length_for_any_chunking(
    short_mixture, length, split_indices, lookahead
):
    chunked, unchunked = (create_processor(lookahead) for _ in range(2))
    output = run_stream(chunked, *np.split(short_mixture[:length], sorted(split_indices)))
    assert output.shape == (length, 2)
    np.testing.assert_allclose(output, run_stream(unchunked, short_mixture[:length]), atol=1e-4)


@pytest.mark.parametrize("low_delay", [False, True])
@pytest.mark.parametrize("split_index", [100, 20_000, 150_001])
def test_restored_state_continues_bit_identically(array_scene, split_index, low_delay):
    original, restored = (create_processor(SAMPLERATE, 3, low_delay) for _ in range(2))
    head, tail = np.split(array_scene[0][: split_index + 9_999, :3], [split_index])
    tail = Block(tail, split_index)
    original.push_block(Block(head))
    restored.set_state(original.get_state())
    pickled = pickle.loads(pickle.dumps(original))
    expected = run_stream(original, tail)
    np.testing.assert_array_equal(run_stream(restored, tail), expected)
    np.testing.assert_array_equal(run_stream(pickled, tail), expected)


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("checkpoint_index", [0, 5, 9])
def test_analysis_pass_resumes_bit_identically(stereo_scene, checkpoint_index, is_fixed, tmp_path):
    mixture, input_info = stereo_scene[0], StreamInfo((ChannelInfo(),) * 2)
    original, restored = (
        RoomProcessor(RoomSeparator(SAMPLERATE), 0, is_fixed=is_fixed) for _ in range(2)
    )

    def open_with_checkpoint():
        for index, block in enumerate(iter_blocks(np.split(mixture, 10))):
            yield block
            if index == checkpoint_index:
                np.savez(tmp_path / "state.npz", **original.get_state())

    original.analyze_recording(input_info, open_with_checkpoint)
    restored.configure_stream(input_info)
    restored.set_state(dict(np.load(tmp_path / "state.npz")))
    restored.analyze_recording(input_info, lambda: iter_blocks(np.array_split(mixture, 7)))
    restored.analyze_recording(input_info, lambda: pytest.fail("the pass is complete"))
    np.testing.assert_equal(restored.get_state(), original.get_state())
    assert restored.output_info == original.output_info


def test_tracks_are_dropped_before_the_talkers_are_known(stereo_scene):
    head, tail = np.split(stereo_scene[0], [5 * SAMPLERATE])
    original, restored = (
        RoomProcessor(RoomSeparator(SAMPLERATE), 0, select_dropped=lambda _: [0]) for _ in range(2)
    )
    for processor in original, restored:
        processor.configure_stream(StreamInfo((ChannelInfo(),) * 2))
    original.push_block(Block(head))
    restored.set_state(original.get_state())
    output = run_stream(original, Block(tail, len(head)))
    np.testing.assert_array_equal(run_stream(restored, Block(tail, len(head))), output)
    assert restored.get_diagnostics().removed_indices == (0,)
    assert restored.push_block(Block(tail, len(stereo_scene[0])))[0].speech is None
    tracks = separate_causally(stereo_scene[0])[0]
    np.testing.assert_allclose(
        output[:, 0], (stereo_scene[0] - tracks)[-len(output) :, 0], atol=1e-3
    )


def test_generator_preserves_start_and_origin(short_mixture):
    origin = Origin(is_audio=True)
    blocks = [
        Block(short_mixture[i : i + 5000], 7 + i, origin=origin)
        for i in range(0, len(short_mixture), 5000)
    ]
    output_blocks = list(separate_room(blocks, RoomSeparator(SAMPLERATE)))
    assert [block.start for block in output_blocks] == list(
        7 + np.cumsum([0, *map(len, output_blocks[:-1])])
    )
    assert {(block.origin, block.samplerate) for block in output_blocks} == {(origin, SAMPLERATE)}
    np.testing.assert_allclose(
        np.concatenate(output_blocks), separate_causally(short_mixture)[0], atol=1e-4
    )
    assert list(separate_room([], RoomSeparator(SAMPLERATE))) == []


@pytest.mark.parametrize(
    ("invalid_block", "message"),
    [([[0, 0], [0, np.nan]], "sample 9001, channel 1"), (np.ones((4, 3)), "expected 2 channels")],
)
def test_rejected_block_leaves_state_unchanged(short_mixture, invalid_block, message):
    stream = create_processor(4000)
    stream.push_block(Block(short_mixture[:9000]))
    expected_state = stream.get_state()
    with pytest.raises(InputError, match=message):
        stream.push_block(Block(np.array(invalid_block), 9000))
    np.testing.assert_equal(stream.get_state(), expected_state)


def find_turns(blocks, low_delay, lookahead=0):
    room = RoomSeparator(SAMPLERATE, low_delay=low_delay)
    list(separate_room(blocks, room, lookahead=lookahead))
    return np.array(sorted((turn.start, turn.end) for turn in room.take_turns())) * SAMPLERATE


@pytest.mark.parametrize("low_delay", [False, True])
def test_turns_count_the_first_start_and_lost_samples_exactly(conversation_mixture, low_delay):
    expected = find_turns([conversation_mixture], low_delay)
    # The gap begins just after a turn has ended, so that turn's last frames are not complete yet.
    edge, first_start, lost_count = round(expected[1, 1]) + 1, 12_345, 3 * SAMPLERATE + 1
    head, tail = np.split(conversation_mixture, [edge])
    blocks = [Block(head, first_start), Block(tail, first_start + edge + lost_count)]
    turns = find_turns(blocks, low_delay)
    expected += first_start + lost_count * (expected >= edge)
    np.testing.assert_allclose(turns[[0, 1, -1]], expected[[0, 1, -1]], rtol=0, atol=1e-6)


@pytest.mark.parametrize("lookahead", [0, SAMPLERATE])
@pytest.mark.parametrize(("lost_count", "added_turn_count"), [(160, 0), (5 * SAMPLERATE, 1)])
def test_only_a_long_gap_ends_a_turn(conversation_mixture, lost_count, added_turn_count, lookahead):
    unbroken = find_turns([conversation_mixture], True, lookahead)
    edge = round(unbroken[-1].mean())
    head, tail = np.split(conversation_mixture, [edge])
    turns = find_turns([Block(head), Block(tail, edge + lost_count)], True, lookahead)
    assert len(turns) == len(unbroken) + added_turn_count
    assert not ((turns >= edge) & (turns < edge + lost_count)).any()
    assert turns[-1, 1] == pytest.approx(unbroken[-1, 1] + lost_count, abs=1e-6)


def separate_with_speech(blocks, room, **options):
    return concatenate_blocks(list(separate_room(blocks, room, **options)))


@pytest.mark.parametrize("low_delay", [False, True])
def test_talker_beyond_the_track_count_has_a_label(low_delay, tmp_path):
    dry, turns = conversation(3, 24)
    mixture = add_sensor_noise(simulate_room(dry, SAMPLERATE, rt60=0.3)[0])
    room = RoomSeparator(SAMPLERATE, low_delay=low_delay)
    output = separate_with_speech([mixture], room)
    room.save(tmp_path / "room.npz")
    reloaded = separate_with_speech([mixture], RoomSeparator.load(tmp_path / "room.npz"))
    assert output.speech.shape == output.data.shape == mixture.shape
    for speech in output.speech, reloaded.speech:
        assert np.unique(speech).tolist() == [-1, 0, 1, 2]
        assert 1 not in speech[:, 0]
        assert 0 not in speech[:, 1]
        for talker, start, end in turns[3:]:
            labels = speech[round((start + 0.5) * SAMPLERATE) : round((end - 0.5) * SAMPLERATE)]
            assert (labels == talker).any(axis=1).mean() > 0.5
            assert (labels[labels >= 0] == talker).mean() > 0.98


def test_speech_does_not_depend_on_chunking_or_a_restored_state(conversation_mixture):
    whole, original, restored = (create_processor(0, low_delay=True) for _ in range(3))
    expected = concatenate_blocks(list(process_blocks(whole, [Block(conversation_mixture)])))
    blocks = list(iter_blocks(np.array_split(conversation_mixture, 70)))
    outputs = [output for block in blocks[:40] for output in original.push_block(block)]
    restored.set_state(original.get_state())
    outputs += process_blocks(restored, blocks[40:])
    assert np.unique(expected.speech).tolist() == [-1, 0, 1]
    np.testing.assert_array_equal(concatenate_blocks(outputs).speech, expected.speech)


@pytest.mark.parametrize("low_delay", [False, True])
def test_stationary_noise_and_digital_silence_are_not_speech(low_delay):
    noise = np.random.default_rng(0).standard_normal((6 * SAMPLERATE, 2))
    noise[2 * SAMPLERATE : 3 * SAMPLERATE + 77] = 0
    output = separate_with_speech([noise], RoomSeparator(SAMPLERATE, low_delay=low_delay))
    assert (output.speech == -1).all()
