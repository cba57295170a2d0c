"""The contract of `Processor`, checked on every implementation."""

import pickle
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streambss as bss
from streambss.artifacts import ArtifactRemover
from streambss.artifacts.names import ARTIFACT_NAMES
from streambss.block import Block, Origin, concatenate_blocks
from streambss.matrix.processor import FixedMatrixProcessor, MatrixProcessor
from streambss.pipeline.latency import FixedLatencyBuffer
from streambss.pipeline.lookahead import LookaheadProcessor
from streambss.pipeline.scaling import InputLevelScaler
from streambss.processor import ProcessorChain, describe_stream, process_blocks, run_analysis_pass
from streambss.room.simulate import simulate_room
from streambss.room.stream import RoomProcessor
from streambss.synthetic import voices
from tests.support import synthetic_eeg as eeg

pytestmark = pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")

SAMPLERATE = 8000
FIRST_INDEX = 700


@cache
def create_stream(scene):
    """Return a whole stream as one block. Its carried column holds each sample's index."""
    samplerate, names = SAMPLERATE, None
    if scene == "eeg":
        rng, samplerate, names = np.random.default_rng(0), eeg.SAMPLERATE, tuple(eeg.NAMES[:6])
        samples = eeg.generate_background(rng, 200) + eeg.generate_three_artifacts(rng, 40_000)
        samples += eeg.generate_muscle(rng, 40_000) + eeg.generate_glances(rng, 40_000)
        samples[24_000:26_000, 3] += 2000 * rng.normal(size=2000)
        samples = samples[:, :6].copy()
    elif scene == "room":
        samples = simulate_room(voices(2, 5, SAMPLERATE), SAMPLERATE)[0]
    else:
        rng = np.random.default_rng(0)
        sources = np.column_stack([rng.uniform(-1, 1, 40_000), rng.laplace(size=40_000)])
        samples = sources @ [[1.0, 0.5], [0.7, -1.0]]
    indices = FIRST_INDEX + np.arange(len(samples), dtype=float)[:, None]
    return Block(samples, FIRST_INDEX, samplerate, names, carried=indices)


def create_fixed_matrix():
    return FixedMatrixProcessor(bss.Separator(), bss.Separator.fit_blocks)


def create_room(lookahead=4000, **options):
    return RoomProcessor(bss.RoomSeparator(SAMPLERATE), lookahead, **options)


def select_first_track(_track_count):
    return [0]


# Name: (constructor, scene, input). A "file" is read twice, a "pipe" once, and "live" in real time.
CASES = {
    "matrix": (lambda: MatrixProcessor(bss.Separator()), "matrix", "live"),
    "lookahead": (lambda: LookaheadProcessor(bss.Separator(), 6000), "matrix", "pipe"),
    "fixed matrix": (create_fixed_matrix, "matrix", "file"),
    "room": (create_room, "room", "pipe"),
    "fixed room": (lambda: create_room(0, is_fixed=True), "room", "file"),
    "room cleaning": (lambda: create_room(select_dropped=select_first_track), "room", "file"),
    "detected live matrix": (bss.Separation, "matrix", "live"),
    "detected live room": (bss.Separation, "room", "live"),
    "detected piped matrix": (lambda: bss.Separation(lookahead=6000), "matrix", "pipe"),
    "detected piped room": (lambda: bss.Separation(lookahead=6000), "room", "pipe"),
    "detected room file": (lambda: bss.Separation(lookahead=6000), "room", "file"),
    "source remover": (lambda: bss.Separation(mixing="instant", drop=[0]), "matrix", "live"),
    "artefacts": (lambda: ArtifactRemover(ARTIFACT_NAMES, keeps_events=True), "eeg", "file"),
    "scaler": (InputLevelScaler, "matrix", "live"),
    "chain": (lambda: ProcessorChain([create_room(), create_fixed_matrix()]), "room", "file"),
}
each_case = pytest.mark.parametrize("case", CASES)


def get_input(case):
    _, scene, input_type = CASES[case]
    return replace(
        create_stream(scene), origin=Origin(scene != "eeg", is_recorded=input_type != "live")
    )


def split_input(case, edges):
    stream = get_input(case)
    return [stream.slice_rows(*rows) for rows in pairwise([0, *sorted(edges), len(stream)])]


def create_processor(case, is_analyzed=True):
    create, _, input_type = CASES[case]
    processor, input_info = create(), describe_stream(get_input(case))
    if is_analyzed and input_type == "file":
        run_analysis_pass(processor, input_info, lambda: [get_input(case)])
    processor.configure_stream(input_info)
    return processor


@cache
def pickle_processor(case):
    return pickle.dumps(create_processor(case))


def copy_processor(case):
    """Return a configured processor, without repeating its analysis pass."""
    return pickle.loads(pickle_processor(case))


def process_all(processor, blocks):
    return concatenate_blocks(list(process_blocks(processor, blocks)))


@cache
def get_expected_output(case):
    return process_all(copy_processor(case), [get_input(case)]).data


def assert_matches_expected(case, output):
    expected = get_expected_output(case)
    # A room computes in float32.
    tolerance = 1e-4 if CASES[case][1] == "room" or "live" in case else 1e-9
    np.testing.assert_allclose(output.data, expected, atol=tolerance * np.abs(expected).max())


@each_case
@settings(max_examples=4)
@given(edges=st.lists(st.integers(0, 40_000) | st.integers(60, 70), min_size=1, max_size=10))
def test_output_does_not_depend_on_chunking(case, edges):
    assert_matches_expected(case, process_all(copy_processor(case), split_input(case, edges)))


@each_case
def test_output_is_time_aligned_within_the_stated_latency(case):
    processor, outputs, pending_count = copy_processor(case), [], 0
    for block in split_input(case, range(1500, 40_000, 1500)):
        ready = processor.push_block(block)
        pending_count += len(block) - sum(map(len, ready))
        assert 0 <= pending_count <= processor.latency_samples
        outputs += ready
    outputs += processor.flush_blocks()
    for block in outputs:
        np.testing.assert_array_equal(block.carried[:, 0], block.start + np.arange(len(block)))
        assert block.data.shape[1] == processor.output_info.channel_count
    whole, stream = concatenate_blocks(outputs), get_input(case)
    np.testing.assert_array_equal(whole.carried, stream.carried)
    # The cross-correlation with the first input channel peaks at lag 0. It is whitened (GCC-PHAT),
    # or the input's hum would give it a peak in every cycle.
    spectra = np.fft.rfft(whole.data, axis=0) * np.fft.rfft(stream.data[:, :1], axis=0).conj()
    spectra = np.sign(spectra)
    assert np.abs(np.fft.irfft(spectra, axis=0)).max(axis=1).argmax() == 0


@each_case
def test_lost_samples_keep_later_indices(case):
    blocks = split_input(case, range(4000, 40_000, 4000))
    del blocks[5]
    outputs = list(process_blocks(copy_processor(case), blocks))
    indices = np.concatenate([block.start + np.arange(len(block)) for block in outputs])
    np.testing.assert_array_equal(indices, concatenate_blocks(blocks).carried[:, 0])


@each_case
def test_input_arrays_are_neither_modified_nor_retained(case):
    def reuse_buffers():
        data, carried = np.empty((4000, get_input(case).data.shape[1])), np.empty((4000, 1))
        for block in split_input(case, range(4000, 40_000, 4000)):
            data[:], carried[:] = block.data, block.carried
            yield replace(block, data=data, carried=carried)
            np.testing.assert_array_equal(data, block.data)
            data.fill(np.nan)

    assert_matches_expected(case, process_all(copy_processor(case), reuse_buffers()))


@each_case
@pytest.mark.parametrize("edge", [3000, 25_001])
def test_state_round_trip_continues_exactly(case, edge, tmp_path):
    head, tail = split_input(case, [edge])
    original, restored = copy_processor(case), create_processor(case, is_analyzed=False)
    original.push_block(head)
    np.savez(tmp_path / "state.npz", **original.get_state())
    restored.set_state(dict(np.load(tmp_path / "state.npz")))
    expected, actual = (process_all(processor, [tail]) for processor in (original, restored))
    np.testing.assert_array_equal(actual.data, expected.data)
    np.testing.assert_array_equal(actual.carried, expected.carried)
    assert actual.start == expected.start
    assert restored.get_diagnostics().problems == original.get_diagnostics().problems


@each_case
def test_state_size_is_bounded(case):
    processor, stream, sizes = copy_processor(case), replace(get_input(case), carried=None), []
    for repetition in range(6):
        processor.push_block(replace(stream, start=FIRST_INDEX + repetition * len(stream)))
        sizes.append(len(pickle.dumps(processor)))
    # Unbounded buffering would add the size of the stream at every repetition.
    assert sizes[-1] < max(sizes[:2]) + stream.data.nbytes / 2


def test_fixed_latency_buffer_delays_by_exactly_the_latency():
    processor, stream = copy_processor("room"), get_input("room")
    buffer = FixedLatencyBuffer(processor.output_info, processor.latency_samples)
    blocks = split_input("room", [1, 500, 9000, 9001])
    delayed = [
        buffer.delay_outputs([output.data for output in processor.push_block(block)], len(block))
        for block in blocks
    ]
    assert list(map(len, delayed)) == list(map(len, blocks))
    expected = np.pad(get_expected_output("room"), ((processor.latency_samples, 0), (0, 0)))
    np.testing.assert_allclose(np.concatenate(delayed), expected[: len(stream)], atol=1e-3)
