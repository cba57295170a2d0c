"""The data records of an EDF or BDF file, through edfio.

edfio loads whole files, so it is given one window at a time: the header and a few data records.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from streambss.block import Array
from streambss.errors import FileError, import_optional, wrap_file_errors
from streambss.io.formats.edf_header import SAMPLE_BYTES, EdfHeader, Fields, is_annotation_label
from streambss.io.reader import ColumnIndices
from streambss.io.timeline import Annotation

# Values passed to edfio at once: enough that parsing the header for each window is negligible.
WINDOW_VALUE_COUNT = 1 << 18
# Rounding error that is tolerated in a record's onset.
ONSET_TOLERANCE_SECONDS = 1e-3
# The onset, duration and descriptions of an annotation. edfio's parser rejects Latin-1 text.
ANNOTATION_PATTERN = re.compile(rb"([+-]\d+\.?\d*)(?:\x15(\d+\.?\d*)?)?\x14+([^\0\x14][^\0]*)")


@dataclass(frozen=True)
class EdfFile:
    """An EDF or BDF file. Iteration reads its annotations.

    Attributes
    ----------
    path : Path
    header : EdfHeader
    stored_header : bytes
        The header as it is in the file, which shows whether the file has been replaced.
    record_count : int
    code_signals : tuple of int
        Signals whose integers are bit patterns, which must not be scaled.
    """

    path: Path
    header: EdfHeader
    stored_header: bytes
    record_count: int
    code_signals: ColumnIndices = ()

    @property
    def format(self) -> str:
        return "bdf" if self.header.fields["version"].startswith("\xff") else "edf"

    @property
    def record_seconds(self) -> float:
        return float(self.header.fields["duration"])

    @cached_property
    def signals(self) -> list[Fields]:
        """The fields of the signals that hold samples."""
        return [each for each in self.header.signals if not is_annotation_label(each["label"])]

    @property
    def has_annotation_signal(self) -> bool:
        return len(self.signals) < len(self.header.signals)

    @cached_property
    def signal_bytes(self) -> list[int]:
        """The size in a data record of each signal, including annotation signals."""
        sample_bytes = SAMPLE_BYTES[self.format]
        return [sample_bytes * int(signal["record_length"]) for signal in self.header.signals]

    @property
    def records_per_window(self) -> int:
        return max(1, 2 * WINDOW_VALUE_COUNT // sum(self.signal_bytes))

    def iter_windows(self, first_record: int = 0) -> Iterator[tuple[int, int]]:
        """Yield the first record and the record count of each window from `first_record`."""
        for record in range(first_record, self.record_count, self.records_per_window):
            yield record, min(self.records_per_window, self.record_count - record)

    def _read_records(self, first_record: int, count: int) -> bytes:
        record_bytes = sum(self.signal_bytes)
        with wrap_file_errors(f"read {self.path}"), self.path.open("rb") as file:
            if file.read(self.header.size) != self.stored_header:
                raise FileError(f"{self.path} has changed since it was opened")
            file.seek(self.header.size + first_record * record_bytes)
            content = file.read(count * record_bytes)
        if len(content) < count * record_bytes:
            raise FileError(f"{self.path} has become shorter since it was opened")
        return content

    def read_window(self, first_record: int, count: int) -> Any:
        """Return `count` data records as an edfio recording with a record duration of 1 s.

        edfio requires durations to divide exactly, which other values can fail through rounding.
        """
        header = self.header.encode_fields(record_count=count, duration=1)
        content = header + self._read_records(first_record, count)
        parse_file = getattr(import_optional("edfio", "edf"), f"read_{self.format}")
        return parse_file(content, header_encoding="latin-1")

    def read_annotation_bytes(self, first_record: int, count: int) -> list[Array]:
        """Return the text of each annotation signal, as uint8 of shape (count, bytes)."""
        if not self.has_annotation_signal:
            return []
        records = np.frombuffer(self._read_records(first_record, count), np.uint8)
        contents = np.split(records.reshape(count, -1), np.cumsum(self.signal_bytes)[:-1], axis=1)
        pairs = zip(self.header.signals, contents, strict=True)
        return [content for signal, content in pairs if is_annotation_label(signal["label"])]

    def read_onsets(self, first_record: int, count: int) -> Array:
        """Return the onset of each record in seconds, from its first annotation."""
        texts = self.read_annotation_bytes(first_record, count)[0]
        with wrap_file_errors(f"read the times of the records of {self.path}", ValueError):
            return np.array([float(text.tobytes().partition(b"\x14")[0]) for text in texts])

    @cached_property
    def first_onset(self) -> float:
        """The seconds from the header's start time, which has no fraction, to the first sample."""
        try:
            return float(self.read_onsets(0, 1)[0]) if self.has_annotation_signal else 0.0
        except FileError:  # Some recorders leave the annotation signal empty.
            return 0.0

    @cached_property
    def breaks(self) -> list[tuple[int, float]]:
        """The index of each record that follows a discontinuity, and the gap in seconds."""
        if not (self.header.fields["variant"][3:5] == "+D" and self.has_annotation_signal):
            return []
        breaks = list[tuple[int, float]]()
        previous_onset = self.first_onset - self.record_seconds
        for first_record, count in self.iter_windows():
            onsets = self.read_onsets(first_record, count)
            gap_seconds = np.diff(onsets, prepend=previous_onset) - self.record_seconds
            for index in np.flatnonzero(np.abs(gap_seconds) > ONSET_TOLERANCE_SECONDS):
                breaks.append((first_record + int(index), round(float(gap_seconds[index]), 9)))
            previous_onset = onsets[-1]
        return breaks

    def __iter__(self) -> Iterator[Annotation]:
        # The seconds without samples, and all elapsed seconds, at both ends of each segment.
        records, gap_seconds = np.array([(0, self.first_onset), *self.breaks]).T
        edges = np.column_stack([records, [*records[1:], self.record_count]]).ravel()
        missing_seconds = np.repeat(np.cumsum(gap_seconds), 2)
        elapsed_seconds = edges * self.record_seconds + missing_seconds
        for window in self.iter_windows():
            texts = (content.tobytes() for content in self.read_annotation_bytes(*window))
            for onset, duration, descriptions in ANNOTATION_PATTERN.findall(b"\0".join(texts)):
                times = float(onset) + np.array([0, float(duration or 0)])
                start, end = (times - np.interp(times, elapsed_seconds, missing_seconds)).tolist()
                for description in filter(None, descriptions.split(b"\x14")):
                    yield Annotation(start, end - start, _decode_text(description))

    @cached_property
    def digital_extents(self) -> Array:
        """Each signal's actual digital minimum and maximum, with shape (signals, 2)."""
        extents = np.empty((len(self.signals), 0))
        for window in self.iter_windows():
            signals = self.read_window(*window).signals
            limits = [(signal.digital.min(), signal.digital.max()) for signal in signals]
            extents = np.sort(np.hstack([extents, limits]))[:, [0, -1]]
        return extents


def _decode_text(content: bytes) -> str:
    """Decode an annotation. EDF+ specifies UTF-8, but older recorders write Latin-1."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("latin-1")
