"""`iter_utterances`: exact ranges from given labels, and whole pipelines against known turns."""

import tracemalloc
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import streambss as bss
from streambss.block import Block
from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation
from tests.support.rooms import SAMPLERATE, add_sensor_noise

pytestmark = pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")

# At this rate the margins are 200 and 100 samples, and the default silence is 500.
LABELED_RATE = 1000


def create_labeled_block(length, *runs, start=0):
    """Return a block with `runs` of (label, column, start, stop). Column 1 is minus the index."""
    speech = np.full((length, 2), -1, np.int8)
    for label, column, first, stop in runs:
        speech[first:stop, column] = label
    data = (start + np.arange(length, dtype=float))[:, None] * [1, -1]
    return Block(data, start, LABELED_RATE, speech=speech)


def split_block(block, edges):
    return [block.slice_rows(*rows) for rows in pairwise([0, *sorted(edges), len(block)])]


def get_ranges(utterances):
    return [(item.track, item.start_sample, item.end_sample) for item in utterances]


def test_silence_ends_an_utterance_and_margins_stay_within_the_stream():
    runs = (0, 0, 100, 600), (0, 0, 1099, 1500), (1, 1, 1300, 1700), (0, 0, 2000, 2950)
    utterances = list(bss.iter_utterances([create_labeled_block(3000, *runs, start=7000)]))
    assert get_ranges(utterances) == [(0, 7000, 8600), (1, 8100, 8800), (0, 8800, 10_000)]
    for utterance, sign in zip(utterances, [1, -1, 1], strict=True):
        expected = sign * np.arange(utterance.start_sample, utterance.end_sample)
        np.testing.assert_array_equal(utterance.data, expected)


def test_utterance_arrives_as_soon_as_the_silence_is_complete():
    blocks = iter(split_block(create_labeled_block(2000, (0, 0, 300, 800)), range(10, 2000, 10)))
    next(bss.iter_utterances(blocks, min_silence=0.4))
    assert next(blocks).start == 1200


@pytest.mark.parametrize(("speech_start", "expected_start"), [(499, 7000), (500, 7300)])
def test_speech_just_after_the_first_sample_starts_with_the_stream(speech_start, expected_start):
    block = create_labeled_block(2000, (0, 0, speech_start, 900), start=7000)
    (utterance,) = bss.iter_utterances(split_block(block, range(10, 2000, 10)))
    assert utterance.start_sample == expected_start


def test_click_is_not_an_utterance():
    assert list(bss.iter_utterances([create_labeled_block(2000, (0, 0, 300, 400))])) == []


def test_talker_is_followed_across_columns():
    block = create_labeled_block(2000, (2, 1, 300, 600), (2, 0, 700, 1000))
    (utterance,) = bss.iter_utterances([block])
    assert get_ranges([utterance]) == [(2, 0, 1100)]
    np.testing.assert_array_equal(utterance.data, np.r_[-np.arange(700), 700:1100])


def test_long_utterance_is_split_in_its_longest_pause():
    block = create_labeled_block(6000, (0, 0, 0, 2000), (0, 0, 2300, 2700), (0, 0, 2720, 4000))
    assert get_ranges(bss.iter_utterances([block], max_duration=3)) == [
        (0, 0, 2150),
        (0, 2150, 4100),
    ]


def test_long_utterance_without_a_pause_is_split_where_it_is_quietest():
    block = create_labeled_block(4000, (0, 0, 0, 4000))
    block.data[:, 0] = np.random.default_rng(0).standard_normal(4000)
    block.data[2400:2416] /= 100
    assert get_ranges(bss.iter_utterances([block], max_duration=3)) == [
        (0, 0, 2408),
        (0, 2408, 4000),
    ]


def test_short_loss_is_filled_with_zeros_and_long_loss_ends_the_utterance():
    blocks = [create_labeled_block(500, (0, 0, 0, 500), start=start) for start in (0, 600, 10**12)]
    first, second = bss.iter_utterances(blocks)
    assert get_ranges([first, second]) == [(0, 0, 1100), (0, 10**12, 10**12 + 500)]
    np.testing.assert_array_equal(first.data, np.r_[0:500, np.zeros(100), 600:1100])


@given(
    bounds=st.lists(st.integers(0, 8000), max_size=24, unique=True).map(sorted),
    edges=st.lists(st.integers(0, 8000), max_size=20),
    min_silence=st.sampled_from([0.05, 0.5, 3]),
)
def test_any_chunking_gives_disjoint_utterances_that_cover_the_speech(bounds, edges, min_silence):
    runs = [
        (n % 3, n % 2, *span) for n, span in enumerate(zip(bounds[::2], bounds[1::2], strict=False))
    ]
    block, options = (
        create_labeled_block(8000, *runs),
        {"min_silence": min_silence, "max_duration": 1},
    )
    utterances = list(bss.iter_utterances(split_block(block, edges), **options))
    assert sorted(get_ranges(utterances)) == sorted(
        get_ranges(bss.iter_utterances([block], **options))
    )
    counts = np.zeros((3, 8000), int)
    for utterance in utterances:
        assert 0 < len(utterance.data) == utterance.end_sample - utterance.start_sample <= 1000
        counts[utterance.track, utterance.start_sample : utterance.end_sample] += 1
    assert counts.max() <= 1
    assert all(
        counts[label, start:stop].all() for label, _, start, stop in runs if stop - start > 150
    )


@pytest.mark.parametrize("runs", [[], [(0, 0, 0, 1000)]], ids=["silence", "speech"])
def test_memory_is_bounded(runs):
    blocks = (create_labeled_block(1000, *runs, start=1000 * n) for n in range(1000))
    utterances = bss.iter_utterances(blocks, max_duration=5)
    tracemalloc.start()
    total_length = sum(len(utterance.data) for utterance in utterances)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total_length == 1_000_000 * len(runs)
    assert peak_bytes < 2_000_000  # The stream has 16 MB.


def test_reused_input_buffer_does_not_change_an_utterance():
    def reuse_buffer():
        block = create_labeled_block(500, (0, 0, 0, 500))
        for index in range(3):
            block.data[:] = index
            yield block

    (utterance,) = bss.iter_utterances(reuse_buffer())
    np.testing.assert_array_equal(utterance.data, np.repeat([0, 1, 2], 500))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"min_silence": 0}, "min_silence is 0"),
        ({"min_silence": "1"}, "min_silence is '1'"),
        ({"max_duration": np.inf}, "max_duration is inf"),
        ({"max_duration": np.nan}, "max_duration is nan"),
        ({"samplerate": -1}, "-1"),
        ({"blocks": np.zeros((9, 2))}, "single ndarray"),
    ],
)
def test_invalid_argument_raises_at_the_call(arguments, message):
    with pytest.raises(bss.InputError, match=message):
        bss.iter_utterances(**{"blocks": []} | arguments)


def test_missing_sample_rate_is_named_and_empty_stream_has_no_utterances():
    with pytest.raises(bss.InputError, match="samplerate="):
        next(bss.iter_utterances([np.zeros((9, 2))]))
    assert list(bss.iter_utterances([])) == []


def test_closing_closes_the_source():
    source = (create_labeled_block(2000, (0, 0, 0, 500)) for _ in range(9))
    with bss.iter_utterances(source) as utterances:
        next(utterances)
    assert list(utterances) == list(source) == []


@cache
def simulate_conversation():
    """Return the dry speech, the mixture, the images, and each turn's (talker, start, end)."""
    dry, turns = conversation(3, 24)
    mixture, images = simulate_room(dry, SAMPLERATE, rt60=0.3)
    spans = []
    for talker, start, end in turns:
        first = round(start * SAMPLERATE)
        indices = np.flatnonzero(np.abs(dry[first : round(end * SAMPLERATE), talker]) > 0.1)
        spans.append((talker, first + indices[0], first + indices[-1]))
    return dry, add_sensor_noise(mixture), images, spans


def assert_utterances_match(utterances, spans, references, max_lead_seconds=0.3):
    """Each span has one utterance, with its boundaries and its talker's signal, and one label."""
    labels = set()
    for talker, start, end in spans:
        match = min(utterances, key=lambda utterance: abs(utterance.end_sample - end))
        assert start - max_lead_seconds * SAMPLERATE < match.start_sample <= start
        assert end <= match.end_sample < end + 0.3 * SAMPLERATE
        reference = references[match.start_sample : match.end_sample, talker]
        assert abs(np.corrcoef(reference, match.data)[0, 1]) > 0.9
        labels.add((talker, match.track))
    assert len(labels) == len(dict(labels)) == len({track for _, track in labels})


def test_live_arrays_of_three_talkers_on_two_microphones():
    _, mixture, images, spans = simulate_conversation()
    blocks = np.split(mixture, 240)
    utterances = list(bss.iter_utterances(blocks, min_silence=0.7, samplerate=SAMPLERATE))
    assert {utterance.track for utterance in utterances} == {0, 1, 2}
    assert_utterances_match(utterances, spans[3:], images)


@pytest.mark.parametrize("start", [0, 5 * SAMPLERATE])
def test_file_has_every_utterance_at_its_index_in_the_file(start, tmp_path):
    _, mixture, images, spans = simulate_conversation()
    soundfile.write(tmp_path / "room.wav", mixture, SAMPLERATE, "FLOAT")
    recording = bss.read(tmp_path / "room.wav", start=start)
    utterances = list(bss.iter_utterances(recording, min_silence=0.7))
    spans = [(talker, max(first, start), end) for talker, first, end in spans if end > start]
    assert len(utterances) == len(spans)
    # A file's symmetric frames can spread a word half a frame early, in addition to the margin.
    assert_utterances_match(utterances, spans, images, max_lead_seconds=0.4)


def test_sources_of_a_matrix_have_utterances_by_their_own_activity():
    dry, _, _, spans = simulate_conversation()
    mixture = add_sensor_noise(dry @ np.array([[1, 0.6, 0.3], [0.5, -1, 0.4], [0.2, 0.7, 1]]))
    sources = bss.separate(np.split(mixture, 100), mixing="instant", lookahead=len(mixture))
    utterances = list(bss.iter_utterances(sources, min_silence=0.7, samplerate=SAMPLERATE))
    assert len(utterances) == len(spans)
    assert_utterances_match(utterances, spans, dry)
