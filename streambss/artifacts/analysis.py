"""The part of a stream from which artefacts are detected, in bounded memory."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from streambss._util.buffers import BlockBuffer
from streambss.artifacts.dsp import fill_gaps
from streambss.artifacts.montage import Montage
from streambss.block import Array

# A frame resolves mains hum to a third of a hertz. A live stream is analysed at most once a frame.
FRAME_SECONDS = 3
# Samples are averaged down to between this rate and twice it, which still resolves a QRS complex.
MIN_DECIMATED_RATE_HZ = 125
# Consecutive decimated frames that are kept together: 30 s hold a few dozen heartbeats.
SEGMENT_FRAMES = 10
# The least and the most frames, and between those the most values, that are kept. Ten minutes
# hold some blinks of any person who is awake. The full-rate statistics need much less.
DECIMATED_LIMITS = 40, 200, 3 << 20
FULL_RATE_LIMITS = 4, 100, 1 << 21
# A live stream keeps at most its last 150 s, so that the models follow a cap that slips.
MAX_LIVE_FRAMES = 50


@dataclass(frozen=True, eq=False)
class AnalysisData:
    """An excerpt of a stream, without gaps.

    Attributes
    ----------
    montage : Montage
    samples : ndarray of shape (samples, channels)
        Decimated segments of the stream, joined without steps.
    samplerate : float
        Of `samples`, in hertz.
    frames : ndarray of shape (frames, frame length, channels)
        Frames at the stream's own rate, which need not be adjacent.
    frame_samplerate : float
    """

    montage: Montage
    samples: Array
    samplerate: float
    frames: Array
    frame_samplerate: float

    @property
    def duration_seconds(self) -> float:
        return len(self.samples) / self.samplerate


def join_frames(frames: Array) -> Array:
    """Return `frames` as (samples, channels), each continuing from the end of the one before."""
    steps = np.diff(frames, axis=1, prepend=frames[:, :1])
    return np.cumsum(steps.reshape(-1, frames.shape[2]), axis=0)


class _FrameReservoir:
    """Keeps the latest frames of a live stream, or evenly spaced segments of a recording."""

    def __init__(
        self,
        shape: tuple[int, int],
        limits: tuple[int, int, int],
        segment_frames: int,
        is_live: bool,
    ) -> None:
        min_frames, max_frames, max_values = limits
        max_frames = min(max_frames, MAX_LIVE_FRAMES) if is_live else max_frames
        self._capacity = int(np.clip(max_values // np.prod(shape), min_frames, max_frames))
        self._shape, self._segment_frames, self._is_live = shape, segment_frames, is_live
        self._stride = 1
        self.frames: dict[int, Array] = {}

    def is_selected(self, frame_index: int) -> bool:
        return frame_index // self._segment_frames % self._stride == 0

    def add_frame(self, frame_index: int, frame: Array) -> None:
        self.frames[frame_index] = frame
        if len(self.frames) <= self._capacity:
            return
        if self._is_live:
            del self.frames[min(self.frames)]
        else:
            self._stride *= 2
            self.frames = {k: frame for k, frame in self.frames.items() if self.is_selected(k)}

    def get_state(self, prefix: str) -> dict[str, Array]:
        indices, frames = np.full(self._capacity, -1), np.zeros((self._capacity, *self._shape))
        for position, (index, frame) in enumerate(self.frames.items()):
            indices[position], frames[position] = index, frame
        return {f"{prefix}_indices": indices, f"{prefix}_frames": frames}

    def set_state(self, prefix: str, state: Mapping[str, Array]) -> None:
        pairs = zip(state[f"{prefix}_indices"].tolist(), state[f"{prefix}_frames"], strict=True)
        self.frames = {index: frame.copy() for index, frame in pairs if index >= 0}


class AnalysisBuffer:
    """Collects frames of a stream, in which NaN marks a gap.

    Attributes
    ----------
    frame_count : int
        The number of frames that have been completed.
    """

    def __init__(self, montage: Montage, samplerate: float, *, is_live: bool) -> None:
        self._montage, self._samplerate = montage, samplerate
        self._factor = max(int(samplerate // MIN_DECIMATED_RATE_HZ), 1)
        # At low rates a frame is longer, so that it has enough samples for a covariance.
        length = round(FRAME_SECONDS * max(samplerate / self._factor, 32))
        channel_count = len(montage.names)
        self._pending = BlockBuffer(length * self._factor, channel_count)
        self._decimated = _FrameReservoir(
            (length, channel_count), DECIMATED_LIMITS, SEGMENT_FRAMES, is_live
        )
        self._full_rate = _FrameReservoir(
            (length * self._factor, channel_count), FULL_RATE_LIMITS, 1, is_live
        )
        self.frame_count = 0

    @property
    def remaining_capacity(self) -> int:
        """The number of samples until the current frame is complete."""
        return self._pending.remaining_capacity

    def push_samples(self, samples: Array) -> None:
        for frame in self._pending.push_rows(samples):
            self._add_frame(frame, is_complete=True)

    def flush_samples(self) -> None:
        """Add the incomplete frame at the end of a recording."""
        if len(frame := self._pending.flush_rows()) >= self._factor:
            self._add_frame(frame, is_complete=False)

    def _add_frame(self, frame: Array, is_complete: bool) -> None:
        index = self.frame_count
        self.frame_count += 1
        if np.isnan(frame).all():
            return
        if self._full_rate.is_selected(index) and (is_complete or not self._full_rate.frames):
            self._full_rate.add_frame(index, fill_gaps(frame.copy()))
        if self._decimated.is_selected(index):
            groups = frame[: len(frame) // self._factor * self._factor]
            groups = fill_gaps(groups).reshape(-1, self._factor, frame.shape[1])
            decimated = groups.mean(axis=1)
            decimated[np.isnan(frame[: len(groups) * self._factor : self._factor])] = np.nan
            self._decimated.add_frame(index, decimated)

    def take_snapshot(self) -> AnalysisSnapshot:
        """Return the current contents. This copies no samples, so a live call stays short."""
        return AnalysisSnapshot(
            self._montage,
            dict(self._decimated.frames),
            list(self._full_rate.frames.values()),
            self._samplerate,
            self._factor,
        )

    def get_state(self) -> dict[str, Array]:
        return {
            "counts": np.array([self.frame_count, self._pending.row_count]),
            "pending": self._pending.buffer.copy(),
            **self._decimated.get_state("decimated"),
            **self._full_rate.get_state("full_rate"),
        }

    def set_state(self, state: Mapping[str, Array]) -> None:
        self.frame_count, self._pending.row_count = state["counts"].tolist()
        self._pending.buffer[:] = state["pending"]
        self._decimated.set_state("decimated", state)
        self._full_rate.set_state("full_rate", state)


@dataclass(frozen=True, eq=False)
class AnalysisSnapshot:
    """The frames of an `AnalysisBuffer` at one time. The decimated ones may have gaps."""

    montage: Montage
    decimated_frames: dict[int, Array]
    frames: list[Array]
    frame_samplerate: float
    decimation_factor: int

    @property
    def samplerate(self) -> float:
        """Of the decimated frames."""
        return self.frame_samplerate / self.decimation_factor

    def join_decimated_frames(self) -> Array:
        """Return the decimated frames as one array, with each segment's offset removed."""
        joined: list[Array] = []
        offset = np.zeros(len(self.montage.names))
        for index, frame in self.decimated_frames.items():
            if joined and index - 1 not in self.decimated_frames:
                offset = fill_gaps(frame)[0] - fill_gaps(joined[-1])[-1]
            joined.append(frame - offset)
        return np.concatenate(joined)
