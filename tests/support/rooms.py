"""Helpers shared by the tests of room separation."""

import numpy as np

from streambss import metrics
from streambss.block import iter_blocks
from streambss.processor import process_stream
from streambss.room.separator import RoomSeparator
from streambss.room.stream import RoomProcessor

SAMPLERATE = 16_000


def separate_aligned(separator, mixture, lookahead=None, fixed=False):
    """Return tracks that are aligned with `mixture`. `lookahead` is in samples; None is 6 s."""
    processor = RoomProcessor(separator, lookahead, is_fixed=fixed, has_talkers=fixed)
    return np.concatenate(list(process_stream(processor, iter_blocks([mixture]))))


def separate_causally(mixture, n_sources=None, *, samplerate=SAMPLERATE, low_delay=False):
    """Return the tracks from `process` with the latency removed, and the separator."""
    room = RoomSeparator(samplerate, n_sources, low_delay=low_delay)
    return np.concatenate([room.process(mixture), room.flush()])[room.latency :], room


def compute_improvement_db(mixture, images, tracks, start_seconds, end_seconds=None):
    """Return the talkers' mean SI-SDR improvement over the first microphone."""
    span = slice(start_seconds * SAMPLERATE, end_seconds and end_seconds * SAMPLERATE)
    input_db = metrics.si_sdr(images[span], mixture[span][:, [0] * images.shape[1]])
    return np.mean(metrics.si_sdr(images[span], tracks[span]) - input_db)


def add_sensor_noise(signals):
    return signals + 0.005 * np.random.default_rng(0).standard_normal(signals.shape)
