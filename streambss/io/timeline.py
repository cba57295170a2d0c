"""The start time, annotations and breaks of a recording, independent of its format."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

#: For each discontinuity, the index of the sample after it and the missing time in seconds.
#: A reader that finds them only as it reads may fill a list in place.
Breaks = Sequence[tuple[int, float]]
# MNE's description of the point at which two recordings have been joined.
BOUNDARY_DESCRIPTION = "BAD boundary"


class Annotation(NamedTuple):
    """An event. `onset` is in seconds of samples from the first, so it does not count breaks."""

    onset: float
    duration: float
    description: str
    channel_names: tuple[str, ...] = ()
    extras: Mapping[str, object] | None = None


@dataclass(frozen=True)
class Timeline:
    """The timing of a recording. See the attributes of the same names in `FormatReader`."""

    samplerate: float | None = None
    length: int | None = None
    start_time: datetime | None = None
    annotations: Iterable[Annotation] = ()
    breaks: Breaks = ()

    def crop_rows(self, start: int, length: int, samplerate: float | None) -> Timeline:
        """Return the timeline of `length` samples from index `start`, played at `samplerate`."""
        breaks = tuple(
            (index - start, seconds)
            for index, seconds in self.breaks
            if start < index < start + length
        )
        if not self.samplerate or not samplerate:
            return Timeline(samplerate, length, None if start else self.start_time, (), breaks)
        # Annotations before the first sample or after the last stay with that end of the recording.
        first = start / self.samplerate if start else -math.inf
        last = math.inf if start + length == self.length else (start + length) / self.samplerate
        offset, scale = start / self.samplerate, self.samplerate / samplerate
        annotations = []
        for annotation in self.annotations:
            onset = max(annotation.onset, first)
            end = min(annotation.onset + annotation.duration, last)
            if onset < end or first <= annotation.onset < last:
                annotations.append(
                    annotation._replace(
                        onset=(onset - offset) * scale, duration=(end - onset) * scale
                    )
                )
        elapsed = offset + sum(seconds for index, seconds in self.breaks if index <= start)
        start_time = self.start_time and self.start_time + timedelta(seconds=elapsed)
        return Timeline(samplerate, length, start_time, annotations, breaks)

    def annotate_breaks(self) -> list[Annotation]:
        """Return the annotations, and one at each break, for a file that cannot hold breaks."""
        boundaries = (
            Annotation(index / (self.samplerate or 1), 0.0, BOUNDARY_DESCRIPTION)
            for index, _ in self.breaks
        )
        return [*self.annotations, *boundaries]
