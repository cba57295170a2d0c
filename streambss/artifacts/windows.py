"""Overlapping windows on a fixed grid, for the artefacts that are estimated with lookahead."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streambss._util.state import Stateful
from streambss.artifacts.model import ArtifactModel, WindowModel
from streambss.block import Array

# The past that each estimator uses, in seconds. A recording is given as much of the future.
CONTEXT_SECONDS = {"heart": 1.0, "blinks": 3.0, "muscle": 1.0}
DEFAULT_CONTEXT_SECONDS = 8.0
# The future that a live stream waits for. The P wave precedes the QRS complex that reveals it.
LIVE_LOOKAHEAD_SECONDS = {"heart": 0.4}
DEFAULT_LIVE_LOOKAHEAD_SECONDS = 0.3
# The distance between windows. A recording's is long, so that few samples are processed twice,
# but has no more than MAX_HOP_VALUES.
LIVE_HOP_SECONDS, MAX_HOP_SECONDS, MAX_HOP_VALUES = 0.1, 30.0, 1 << 21


class Window(NamedTuple):
    """Buffered rows, of which ``rows[start:stop]`` are due."""

    rows: Array
    start: int
    stop: int


class WindowBuffer(Stateful):
    """Regroups rows into windows that do not depend on how the stream is split into blocks.

    Attributes
    ----------
    fade_length : int
        The number of rows beyond `Window.stop` that a window always has, except at the end.
    """

    def __init__(
        self, names: Sequence[str], samplerate: float, column_count: int, *, is_live: bool
    ) -> None:
        context = max(CONTEXT_SECONDS.get(name, DEFAULT_CONTEXT_SECONDS) for name in names)
        if is_live:
            default = DEFAULT_LIVE_LOOKAHEAD_SECONDS
            lookahead = max(LIVE_LOOKAHEAD_SECONDS.get(name, default) for name in names)
            hop = LIVE_HOP_SECONDS
        else:
            lookahead = context
            hop = max(min(MAX_HOP_VALUES / column_count / samplerate, MAX_HOP_SECONDS), context)
        self._context_length, self._lookahead_length, self._hop_length = (
            int(np.ceil(seconds * samplerate)) for seconds in (context, lookahead, hop)
        )
        self.fade_length = min(round(LIVE_HOP_SECONDS * samplerate), self._lookahead_length)
        capacity = self._context_length + self._hop_length + self._lookahead_length
        self._rows = np.zeros((capacity, column_count))
        self._row_count = self._due_index = 0

    @property
    def latency_samples(self) -> int:
        return self._hop_length + self._lookahead_length - 1

    def push_rows(self, rows: Array) -> Iterator[Window]:
        """Yield each window that `rows` complete, as a view that the next one overwrites."""
        while len(rows):
            stop = self._due_index + self._hop_length
            count = min(stop + self._lookahead_length - self._row_count, len(rows))
            self._rows[self._row_count : self._row_count + count] = rows[:count]
            self._row_count, rows = self._row_count + count, rows[count:]
            if self._row_count == stop + self._lookahead_length:
                yield Window(self._rows[: self._row_count], self._due_index, stop)
                shift = max(stop - self._context_length, 0)
                self._rows[: self._row_count - shift] = self._rows[shift : self._row_count]
                self._row_count, self._due_index = self._row_count - shift, stop - shift

    def flush_rows(self) -> Iterator[Window]:
        """Yield the last window, if any row is still due."""
        if self._row_count > self._due_index:
            yield Window(self._rows[: self._row_count], self._due_index, self._row_count)
        self._row_count = self._due_index = 0


class WindowEstimator(Stateful):
    """Runs the window models in order, each on what the earlier ones have left.

    An estimate fades in from the previous window's, which had less lookahead or an older model.

    Parameters
    ----------
    names : sequence of str
    samplerate : float
    shape : tuple of int
        The length of the fade, and the channel count.
    """

    transient_attributes = ("_samplerate",)

    def __init__(self, names: Sequence[str], samplerate: float, shape: tuple[int, int]) -> None:
        self._names, self._samplerate = names, samplerate
        self._overlaps, self._has_overlaps = np.zeros((len(names), *shape)), False

    def estimate_artifacts(
        self, models: Mapping[str, ArtifactModel], window: Window, faults: Array | None
    ) -> dict[str, Array]:
        """Return the estimate, in the due rows, of each artefact that occurs in `window`.

        `faults` are those that have been subtracted from the window and stay in the output. A burst
        of muscle under one electrode is among them, so they are restored for "muscle".
        """
        estimates, (samples, start, stop) = {}, window
        due_count, fade_length = stop - start, self._overlaps.shape[1]
        for name, overlap in zip(self._names, self._overlaps, strict=True):
            if not isinstance(model := models.get(name), WindowModel):
                continue
            if name == "muscle" and faults is not None:
                samples = samples + np.nan_to_num(faults)
            artifact = model.estimate_artifact(samples, self._samplerate)
            if artifact is None and not overlap.any():
                continue
            estimate = np.zeros((due_count + fade_length, samples.shape[1]))
            if artifact is not None:
                samples = samples - artifact
                estimate[: len(artifact) - start] = artifact[start : stop + fade_length]
            if self._has_overlaps:
                weights = np.linspace(1, 0, fade_length + 2)[1:-1, None]
                estimate[:fade_length] += weights * (overlap - estimate[:fade_length])
            overlap[:], estimates[name] = estimate[due_count:], estimate[:due_count]
        self._has_overlaps = True
        return estimates
