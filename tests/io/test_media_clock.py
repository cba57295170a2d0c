"""The audio tracks of a media file stay on the file's clock."""

from fractions import Fraction

import av
import numpy as np
import pytest

import streambss as bss
from tests.support.io_helpers import NOISE, read_all_samples

pytestmark = pytest.mark.filterwarnings("error::streambss.errors.InputWarning")
SAMPLERATE = 16_000
PACKET_LENGTH = 200
INTEGERS = (NOISE * 32768).astype("<i2")
SAMPLES = INTEGERS / 32768
STARTS = np.arange(0, len(NOISE), PACKET_LENGTH)


def write_tracks(path, *tracks):
    """Write PCM tracks, each given as its samples and the time in samples of each packet."""
    with av.open(path, "w") as container:
        layouts = ["stereo" if samples.ndim > 1 else "mono" for samples, _ in tracks]
        streams = [container.add_stream("pcm_s16le", SAMPLERATE, layout=name) for name in layouts]
        for index, start in enumerate(STARTS):
            for stream, (samples, times) in zip(streams, tracks, strict=True):
                if times[index] >= 0:
                    packet = av.Packet(samples[start : start + PACKET_LENGTH].tobytes())
                    packet.stream, packet.time_base = stream, Fraction(1, SAMPLERATE)
                    packet.pts = packet.dts = int(times[index])
                    packet.duration = PACKET_LENGTH
                    container.mux(packet)
    return path


@pytest.mark.parametrize("name", ["a.mkv", "a.mov"])
def test_track_with_a_later_start_stays_aligned(tmp_path, name):
    path = write_tracks(tmp_path / name, (INTEGERS[:, 0], STARTS), (INTEGERS[:, 1], STARTS + 480))
    with pytest.warns(bss.InputWarning, match="differ in length"):
        actual = read_all_samples(path)
    np.testing.assert_array_equal(actual[:, 0], np.pad(SAMPLES[:, 0], (0, 480)))
    np.testing.assert_array_equal(actual[:, 1], np.pad(SAMPLES[:, 1], (480, 0)))


def test_all_stereo_tracks_are_read(tmp_path):
    path = write_tracks(tmp_path / "a.mkv", (INTEGERS[:, :2], STARTS), (INTEGERS[:, 1:], STARTS))
    np.testing.assert_array_equal(read_all_samples(path), SAMPLES[:, [0, 1, 1, 2]])


def test_one_lost_packet_is_read_as_silence(tmp_path):
    times = np.where(STARTS == 5000, -1, STARTS)
    path = write_tracks(tmp_path / "a.mkv", (INTEGERS[:, 0], STARTS), (INTEGERS[:, 1], times))
    expected = SAMPLES[:, :2].copy()
    expected[5000:5200, 1] = 0
    with pytest.warns(bss.InputWarning, match=r"lacks 0\.013 s"):
        np.testing.assert_array_equal(read_all_samples(path), expected)


def test_jitter_and_slow_drift_insert_no_silence(tmp_path):
    delays = np.where(np.arange(len(STARTS)) % 7 == 3, 160, 0) + STARTS // 50
    path = write_tracks(tmp_path / "a.mkv", (INTEGERS[:, :2], STARTS + delays))
    np.testing.assert_array_equal(read_all_samples(path), SAMPLES[:, :2])


def test_jump_of_100_hours_is_refused(tmp_path):
    times = STARTS + (STARTS >= 5000) * 100 * 3600 * SAMPLERATE
    path = write_tracks(tmp_path / "a.mkv", (INTEGERS[:, :2], times))
    with pytest.raises(bss.FileError, match="jump by 360,000 s"):
        read_all_samples(path)


def test_damaged_packet_is_read_as_silence(tmp_path):
    with av.open(path := tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("flac", SAMPLERATE, layout="stereo")
        frame = av.AudioFrame.from_ndarray(INTEGERS[:, :2].reshape(1, -1), "s16", "stereo")
        frame.rate, frame.pts = SAMPLERATE, 0
        packets = [*stream.encode(frame), *stream.encode(None)]
        damaged = slice(packets[3].pts, packets[4].pts)
        packets[3].update(bytes(packets[3].size))
        container.mux(packets)
    expected = SAMPLES[:, :2].copy()
    expected[damaged] = 0
    with pytest.warns(bss.InputWarning, match="damaged|lacks"):
        np.testing.assert_array_equal(read_all_samples(path), expected)
