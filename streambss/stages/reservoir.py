"""A bounded sample of a stream, in segments of consecutive samples."""

from typing import NamedTuple

import numpy as np

from streambss.block import Array
from streambss.contrasts.representations import SEGMENT_SAMPLES
from streambss.stages.windows import Window

MIN_CAPACITY_SAMPLES = 1 << 15
MAX_CAPACITY_VALUES = 1 << 25
# Multiples of this, modulo 1, are evenly spread and have no period.
GOLDEN_RATIO = (5**0.5 - 1) / 2


def get_capacity(output_count: int, channel_count: int) -> int:
    """Return the number of samples to solve on. Many sources need twice their count squared."""
    return min(max(MIN_CAPACITY_SAMPLES, 2 * output_count**2), MAX_CAPACITY_VALUES // channel_count)


class Segment(NamedTuple):
    start: int
    key: float
    samples: Array


class SegmentReservoir:
    """Keeps the segments with the lowest keys, which depend only on their index and priority.

    Attributes
    ----------
    segments : list of Segment
        In the order of time.
    max_key : float
        A segment is admitted if its key is below this, which is infinite until one is dropped.
    """

    def __init__(self, max_key: float = np.inf) -> None:
        self.segments: list[Segment] = []
        self.max_key = max_key

    @property
    def sample_count(self) -> int:
        return sum(segment.samples.shape[1] for segment in self.segments)

    @property
    def is_complete(self) -> bool:
        return self.max_key == np.inf

    def add_window(
        self, window: Window, start: int, capacity: int, priorities: Array | float = 1.0
    ) -> None:
        """Offer the segments of a window, each with a probability in proportion to its priority."""
        offsets = np.arange(0, window.length, SEGMENT_SAMPLES)
        keys = ((start + offsets) * (GOLDEN_RATIO / SEGMENT_SAMPLES) + 0.5) % 1 / priorities
        admitted = [
            Segment(
                start + offset,
                key,
                window.samples[:, offset : offset + SEGMENT_SAMPLES] + window.mean[:, None],
            )
            for offset, key in zip(offsets.tolist(), keys.tolist(), strict=True)
            if key < self.max_key
        ]
        if admitted:
            self.add_segments(admitted, capacity)

    def add_segments(self, segments: list[Segment], capacity: int) -> None:
        """Append later segments, and drop those with the highest keys beyond `capacity` samples."""
        self.segments += segments
        if (excess := self.sample_count - capacity) > 0:
            for segment in sorted(self.segments, key=lambda segment: -segment.key):
                self.max_key, excess = segment.key, excess - segment.samples.shape[1]
                if excess <= 0:
                    break
            self.segments = [segment for segment in self.segments if segment.key < self.max_key]

    def concatenate_samples(self, start: float = 0, stop: float = np.inf) -> Array:
        """Return the segments that start in a range of indices, as (channels, samples)."""
        arrays = [segment.samples for segment in self.segments if start <= segment.start < stop]
        if not self.is_complete:  # Short segments go last, so that the others stay aligned.
            arrays.sort(key=lambda samples: samples.shape[1] < SEGMENT_SAMPLES)
        return np.concatenate(arrays, axis=1) if arrays else np.zeros((0, 0))
