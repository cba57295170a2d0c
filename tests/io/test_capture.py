"""The capture queue, replay, the peak limiter and the jitter buffer."""

import time
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streambss as bss
from streambss.block import Block, Origin
from streambss.io.devices import limiter
from streambss.io.devices.capture import Capture
from streambss.io.devices.playout import JitterBuffer
from streambss.io.devices.replay import Replay
from streambss.io.devices.speakers import scale_to_input_level

SAMPLERATE = 1000.0


class ManualCapture(Capture):
    """A live source into which the test enqueues samples directly."""

    def __init__(self, duration=None):
        super().__init__("the source", Block(np.empty((0, 2)), samplerate=SAMPLERATE), duration)

    def _run_producer(self):
        return nullcontext()


def make_ramp(start, stop):
    return np.arange(start, stop)[:, None] * [1.0, -1.0]


def test_delayed_consumer_gets_newest_samples_in_one_block():
    source = ManualCapture(duration=10)
    for start in range(0, 12_000, 10):
        source._enqueue_samples(make_ramp(start, start + 10))
    with pytest.warns(bss.InputWarning, match=r"8,000 samples \(8.00 s\)"):
        (block,) = source
    assert block.start == source.lost == 8000
    np.testing.assert_array_equal(block, make_ramp(8000, 10_000))


def test_device_overflow_splits_blocks():
    source = ManualCapture()
    source._enqueue_samples(make_ramp(0, 10))
    source._enqueue_samples(make_ramp(15, 20), dropped_count=5)
    source.stop()
    with pytest.warns(bss.InputWarning, match="5 samples"):
        assert [(block.start, len(block)) for block in source] == [(0, 10), (15, 5)]


def test_timeout_raises_after_queued_samples():
    source = ManualCapture()
    source.timeout_seconds = 0.2
    source._enqueue_samples(make_ramp(0, 10))
    blocks = iter(source)
    assert len(next(blocks)) == 10
    with pytest.raises(bss.DeviceError, match="frozen"):
        next(blocks)
    with pytest.raises(bss.InputError, match="read already"):
        list(source)


def make_recorded_block(length):
    times = np.arange(length)[:, None] / SAMPLERATE
    return Block(
        make_ramp(0, length),
        0,
        SAMPLERATE,
        ("a", "b"),
        carried=times,
        origin=Origin(is_recorded=True),
    )


def test_replay_delivers_every_sample_and_none_early():
    recording = make_recorded_block(305)
    start_time = time.monotonic()
    blocks = []
    for block in Replay([recording.slice_rows(0, 123), recording.slice_rows(123, 305)], "a file"):
        assert (block.start + len(block)) / SAMPLERATE <= time.monotonic() - start_time + 1e-6
        blocks.append(block)
    np.testing.assert_array_equal(np.concatenate(blocks), recording)
    np.testing.assert_array_equal(
        np.concatenate([block.carried for block in blocks]), recording.carried
    )
    assert {(block.origin.is_recorded, block.channel_names) for block in blocks} == {
        (False, ("a", "b"))
    }


def test_replay_raises_reader_error_after_queued_samples():
    def generate_then_raise():
        yield make_recorded_block(50)
        raise bss.FileError("damaged")

    blocks = []
    with pytest.raises(bss.FileError, match="damaged"):
        blocks.extend(Replay(generate_then_raise(), "a file"))
    assert sum(map(len, blocks)) == 50


def test_replay_requires_samples_and_samplerate():
    with pytest.raises(bss.InputError, match="no samples"):
        Replay([], "a file")
    with pytest.raises(bss.InputError, match="no sample rate"):
        Replay([Block(make_ramp(0, 5))], "a file")


def limit_peaks_reference(samples):
    """A sample-by-sample reference implementation of `PeakLimiter`."""
    gain = 1.0
    output = []
    for row in samples:
        gain = min(
            1,
            gain * 10 ** (limiter.RELEASE_DB_PER_SECOND / SAMPLERATE / 20),
            limiter.CEILING_AMPLITUDE / max(abs(row)),
        )
        output.append(row * gain)
    return output


@given(st.lists(st.integers(0, 3000), max_size=6), st.floats(0.01, 1e6))
def test_limiter_matches_reference_for_any_chunking(split_indices, burst_gain):
    samples = np.random.default_rng(0).uniform(-0.2, 0.2, (3000, 2))
    samples[500:600] *= burst_gain
    peak_limiter = limiter.PeakLimiter(SAMPLERATE)
    output = np.concatenate(
        [peak_limiter.limit_peaks(chunk) for chunk in np.split(samples, sorted(split_indices))]
    )
    np.testing.assert_allclose(output, limit_peaks_reference(samples), rtol=1e-9)
    np.testing.assert_array_equal(output[:500], samples[:500])
    assert np.abs(output).max() <= limiter.CEILING_AMPLITUDE * (1 + 1e-9)


def test_sources_are_scaled_to_their_loudest_channel():
    mixing = np.array([[0.02, -0.3], [0.01, 0.1]])
    block = Block(np.ones((1, 2)), unmixing=np.linalg.inv(mixing))
    np.testing.assert_allclose(scale_to_input_level(block), [[0.02, 0.3]])


def simulate_playback(block_sizes):
    """Append blocks of `block_sizes`, one per period, and return the output and queue lengths."""
    queue = JitterBuffer(SAMPLERATE, 2)
    played = []
    lengths = []
    next_index = 1
    for block_size in block_sizes:
        if block_size:
            queue.append_live_samples(make_ramp(next_index, next_index + block_size))
        next_index += block_size
        played.append(queue.pop_samples(10))
        lengths.append(len(queue))
    return np.concatenate(played)[:, 0], lengths


def test_jitter_loses_no_samples():
    played, _ = simulate_playback([10, 0, 20] * 1000)
    np.testing.assert_array_equal(played[20:], np.arange(1, 29_981))


@pytest.mark.parametrize("periods", [8, 100])
def test_latency_recovers_after_stall(periods):
    _, lengths = simulate_playback([10] * 50 + [0] * periods + [10 * periods + 10] + [10] * 700)
    assert max(lengths) <= 200
    assert lengths[-1] <= lengths[49] == 20


def test_latency_is_bounded_with_slower_playback_clock():
    _, lengths = simulate_playback(([10] * 99 + [11]) * 300)
    assert max(lengths) < 50
