"""An evenly spaced sample of a recording, for learning again once all its sources are known."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from streambss.block import Array
from streambss.processor import extract_state, prefix_state
from streambss.room.onsets import Onsets

# A segment is half a second.
MAX_SEGMENTS = 64
# This many consecutive segments are retained or discarded together.
RUN_SEGMENTS = 4


class Segment(NamedTuple):
    """Consecutive long frames, with fields as in `FrameBuffer`, and the onsets within them."""

    directions: Array
    power: Array
    centers: Array
    onsets: Onsets


class FrameReservoir:
    """Retains every run of segments until it is full, then every second run, and so on."""

    def __init__(self) -> None:
        self.segments: dict[int, Segment] = {}
        self._segment_count = 0
        self._stride = 1

    def add_segment(self, segment: Segment) -> None:
        self.segments[self._segment_count] = segment
        self._segment_count += 1
        while len(retained := self._get_retained_indices()) > MAX_SEGMENTS:
            self._stride *= 2
        self.segments = {index: self.segments[index] for index in retained}

    def concatenate_segments(self) -> Segment:
        directions, power, centers, onsets = zip(*self.segments.values(), strict=True)
        all_onsets = Onsets(*map(np.concatenate, zip(*onsets, strict=True)))
        return Segment(
            np.concatenate(directions), np.concatenate(power), np.concatenate(centers), all_onsets
        )

    def get_state(self) -> dict[str, Array]:
        """Return a copy of the segments and counters, as named arrays."""
        state = {"counters": np.array([self._segment_count, self._stride, *self.segments])}
        for index, (*frames, onsets) in self.segments.items():
            arrays = {str(n): np.array(array) for n, array in enumerate([*frames, *onsets])}
            state |= prefix_state(str(index), arrays)
        return state

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Replace the contents by the result of `get_state`."""
        self._segment_count, self._stride, *indices = state["counters"].tolist()
        self.segments = {}
        for index in indices:
            arrays = extract_state(str(index), state)
            directions, power, centers, *onsets = (arrays[str(n)] for n in range(len(arrays)))
            self.segments[index] = Segment(directions, power, centers, Onsets(*onsets))

    def _get_retained_indices(self) -> list[int]:
        return [index for index in self.segments if index // RUN_SEGMENTS % self._stride == 0]
