"""The intervals in which cleaning has changed the samples, and their BIDS events file."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streambss.artifacts.dsp import find_runs
from streambss.block import Array


class ArtifactEvent(NamedTuple):
    """One corrected interval. The fields are named as the columns of a BIDS events file.

    Attributes
    ----------
    onset, duration : float
        In seconds from the stream's first sample, or NaN if the stream has no sample rate.
    trial_type : str
        The name of the artefact.
    sample : int
        The index of the first corrected sample.
    sample_count : int
    channels : tuple of str
        The channels that were changed.
    """

    onset: float
    duration: float
    trial_type: str
    sample: int
    sample_count: int
    channels: tuple[str, ...]


class EventLog:
    """Counts the runs of rows in which one artefact's correction is not zero.

    Parameters
    ----------
    channel_count : int
    keeps_intervals : bool
        Store every interval, and not only the latest. The state then grows with their number.

    Attributes
    ----------
    event_count : int
    channel_sample_counts : ndarray of int, shape (channels,)
        The number of corrected samples in each channel.
    sample_count : int
        The number of rows with a corrected sample.
    """

    def __init__(self, channel_count: int, keeps_intervals: bool) -> None:
        self._keeps_intervals = keeps_intervals
        self.event_count = self.sample_count = 0
        self.channel_sample_counts = np.zeros(channel_count, int)
        # The start, the stop, and the changed channels as the bits of an integer.
        self._intervals = [(-1, -1, 0)]

    def add_rows(self, start: int, is_changed: Array) -> None:
        """Add the mask of the changed samples in the rows from the stream index `start`."""
        self.channel_sample_counts += np.count_nonzero(is_changed, axis=0)
        for first, stop in find_runs(is_changed.any(axis=1)).tolist():
            bits = np.packbits(is_changed[first:stop].any(axis=0), bitorder="little")
            interval = start + first, start + stop, int.from_bytes(bits.tobytes(), "little")
            self.sample_count += stop - first
            last_start, last_stop, last_channels = self._intervals[-1]
            if last_stop == interval[0]:
                self._intervals[-1] = last_start, interval[1], last_channels | interval[2]
                continue
            self.event_count += 1
            self._intervals = self._intervals if self._keeps_intervals else []
            self._intervals.append(interval)

    def list_events(
        self, name: str, samplerate: float | None, channel_names: Sequence[str]
    ) -> tuple[ArtifactEvent, ...]:
        """Return the stored intervals, or none if they are not kept."""
        period = 1 / samplerate if samplerate else np.nan
        return tuple(
            ArtifactEvent(
                start * period,
                (stop - start) * period,
                name,
                start,
                stop - start,
                tuple(each for index, each in enumerate(channel_names) if channels >> index & 1),
            )
            for start, stop, channels in self._intervals[1:]
        )

    def get_state(self) -> dict[str, Array]:
        return {
            "counts": np.r_[self.event_count, self.sample_count, self.channel_sample_counts],
            "intervals": np.frombuffer(json.dumps(self._intervals).encode(), np.uint8),
        }

    def set_state(self, state: Mapping[str, Array]) -> None:
        self.event_count, self.sample_count = state["counts"][:2].tolist()
        self.channel_sample_counts = state["counts"][2:].copy()
        self._intervals = [tuple(each) for each in json.loads(state["intervals"].tobytes())]


def format_events(events: Iterable[ArtifactEvent]) -> str:
    """Return `events` in order of time, as a BIDS events file: tab-separated, with a header."""
    text = io.StringIO()
    writer = csv.writer(text, "excel-tab", lineterminator="\n")
    writer.writerow(["onset", "duration", "trial_type", "sample", "sample_count", "channel"])
    for event in sorted(events, key=lambda event: (event.sample, event.trial_type)):
        times = ["n/a" if np.isnan(seconds) else f"{seconds:.6f}" for seconds in event[:2]]
        writer.writerow([*times, *event[2:5], ",".join(event.channels)])
    return text.getvalue()
