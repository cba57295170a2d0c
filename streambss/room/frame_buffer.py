"""The ring buffer of long frames from which the spatial covariances are learned."""

import numpy as np

from streambss._kernels.simd_tiles import F32, TILE_BINS
from streambss._util.state import Stateful
from streambss.block import Array
from streambss.room.counting import MAX_SOURCES


class FrameBuffer(Stateful):
    """Holds the newest `capacity` frames.

    Attributes
    ----------
    directions, power : ndarray
        From `features.compute_directions`.
    centers : ndarray of shape (capacity,)
        The centre of each frame, as a short frame index.
    onset_weights : ndarray of shape (capacity, MAX_SOURCES)
        Each source's mixture weight among the onsets near each frame.
    frame_count : int
        The frames appended so far.
    """

    def __init__(self, capacity: int, tile_count: int, microphone_count: int) -> None:
        self.directions = np.zeros((capacity, tile_count, 2, microphone_count, TILE_BINS), F32)
        self.power = np.zeros((capacity, tile_count, TILE_BINS))
        self.centers = np.zeros(capacity, int)
        self.onset_weights = np.zeros((capacity, MAX_SOURCES))
        self.frame_count = 0

    def append_frames(self, directions: Array, power: Array, centers: Array) -> None:
        self.frame_count += len(directions)
        indices = self.get_indices(len(directions))
        self.directions[indices] = directions
        self.power[indices] = power
        self.centers[indices] = centers

    def get_indices(self, count: int | None = None, lag: int = 0) -> Array:
        """Return the indices, oldest first, of `count` frames (or all) before the newest `lag`."""
        capacity = len(self.directions)
        stop = self.frame_count - lag
        return np.arange(max(stop - (count or capacity), 0), stop) % capacity
