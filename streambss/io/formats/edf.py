"""Reading the signals of one sample rate from an EDF or BDF file."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from streambss.block import Array
from streambss.errors import FileError, InputError, wrap_file_errors
from streambss.io.columns import CLOCK, CODES, SELDOM, find_companions
from streambss.io.formats.edf_file import EdfFile
from streambss.io.formats.edf_header import UNKNOWN_START_TIME, EdfHeader
from streambss.io.reader import (
    Chunk,
    ColumnIndices,
    FormatReader,
    Subject,
    rechunk_rows,
    warn_input,
    warn_truncated,
)

# Number of segments, about one window in total, from which the signals are classified.
PREVIEW_SEGMENT_COUNT = 8


def _parse_start_time(edf: EdfFile) -> datetime | None:
    """Return the time of the first sample, or None if the header's is a placeholder or invalid."""
    digits = re.sub(r"\D+", ".", "{date} {time}".format_map(edf.header.fields))
    with suppress(ValueError, OverflowError):
        if (start_time := datetime.strptime(digits, "%d.%m.%y.%H.%M.%S")) != UNKNOWN_START_TIME:
            return start_time + timedelta(seconds=edf.first_onset)
    return None


def _parse_subject(edf: EdfFile, patient: Any) -> Subject:
    """Return the subject from edfio's `patient`. Only EDF+ has subfields, with "X" for unknown."""
    if not edf.has_annotation_signal:
        text = edf.header.fields["patient"]
        return Subject(text if text.strip("X ") else "")
    birthdate = None
    with suppress(ValueError):
        birthdate = patient.birthdate
    code, name = ("" if text == "X" else text for text in (patient.code, patient.name))
    sex: Any = patient.sex if patient.sex in ("M", "F") else ""
    return Subject(code, name.replace("_", " "), sex, birthdate)


class EdfReader(FormatReader):
    """Reads an EDF or BDF file. A discontinuous file gets a time column after its signals."""

    metadata: EdfFile

    def __init__(self, path: Path) -> None:
        self.paths = (path,)
        parse_errors = (ValueError, ArithmeticError, UnboundLocalError)
        with wrap_file_errors(f"read the header of {path} as EDF or BDF", *parse_errors):
            edf = self.metadata = self._open_file(path)
            window = edf.read_window(0, 1)
            self._record_lengths = [int(signal["record_length"]) for signal in edf.signals]
            self._has_range = [
                bool(np.ptp(signal.physical_range) and np.ptp(signal.digital_range))
                for signal in window.signals
            ]
        self.names = tuple(signal.label for signal in window.signals)
        self.units = tuple(signal.physical_dimension for signal in window.signals)
        self.start_time = _parse_start_time(edf)
        self.subject = _parse_subject(edf, window.patient)
        self.companions = self._find_companions()
        code_signals = tuple(
            index
            for index in self.companions
            if CODES.fullmatch(self.names[index]) or not self._has_range[index]
        )
        self.annotations = self.metadata = replace(edf, code_signals=code_signals)
        if self.metadata.breaks:
            self.companions = {**self.companions, len(self.names): CLOCK}
            self.names, self.units = (*self.names, "time"), (*self.units, "s")
        self.column_count = len(self.names)

    def _open_file(self, path: Path) -> EdfFile:
        """Validate the header, and count the whole data records that the file holds."""
        with path.open("rb") as file:
            header = EdfHeader.read_from(file)
            file.seek(0)
            edf = EdfFile(path, header, file.read(header.size), 0)
        if min(edf.signal_bytes) < 1:
            raise ValueError("a signal has no samples")
        if not 0 < edf.record_seconds < np.inf:
            raise ValueError(f"the record duration is {edf.record_seconds:g}; expected above 0")
        record_count = (path.stat().st_size - edf.header.size) // sum(edf.signal_bytes)
        if not record_count:
            raise FileError(f"{path} is truncated before its first whole data record")
        # An unfinished recording declares a count of -1.
        self._declared_records = int(edf.header.fields["record_count"])
        if 0 < self._declared_records < record_count:
            warn_input(
                f"{path} holds {record_count - self._declared_records:,} data records past its "
                "declared end, which are read too"
            )
        return replace(edf, record_count=record_count)

    def _find_companions(self) -> dict[int, str]:
        """Classify the signals, separately for each sample rate."""
        edf = self.metadata
        names = self.names or ()
        segment_records = min(
            max(1, edf.records_per_window // PREVIEW_SEGMENT_COUNT),
            -(-edf.record_count // PREVIEW_SEGMENT_COUNT),
        )
        if edf.record_count <= edf.records_per_window:
            windows = [(0, edf.record_count)]
        else:
            starts = np.linspace(0, edf.record_count - segment_records, PREVIEW_SEGMENT_COUNT)
            windows = [(int(start), segment_records) for start in starts]
        segments = [edf.read_window(*window).signals for window in windows]
        lengths = self._record_lengths
        main_length = max(lengths, key=lambda length: (lengths.count(length), length))
        companions: dict[int, str] = {}
        for record_length in set(lengths):
            group = [index for index, length in enumerate(lengths) if length == record_length]
            values = [
                np.array([signals[index].digital for index in group], float).T
                for signals in segments
            ]
            if record_length != main_length and record_length > SELDOM * main_length:
                # There is no mixture at this rate that could confirm a square wave as a signal, so
                # classify by name only.
                values = [values[0][:0]]
            reasons = find_companions(
                values, [names[index] for index in group], aside=record_length != main_length
            )
            companions |= {group[index]: reason for index, reason in reasons.items()}
        return dict(sorted(companions.items()))

    def select_columns(self, channels: ColumnIndices, candidates: ColumnIndices) -> ColumnIndices:
        edf = self.metadata
        names = self.names or ()
        names_by_rate = dict[float, list[str]]()
        for index in channels:
            if index == len(self._record_lengths):
                raise InputError(f"cannot pick the time column of {edf.path}; pick only signals")
            rate = self._record_lengths[index] / edf.record_seconds
            names_by_rate.setdefault(rate, []).append(names[index])
            if not self._has_range[index]:
                raise InputError(
                    f"cannot pick {names[index]!r}: its physical or digital range in "
                    f"{edf.path} is empty"
                )
        if len(names_by_rate) > 1:
            groups = "; ".join(f"{rate:g} Hz: {group}" for rate, group in names_by_rate.items())
            raise InputError(
                f"{edf.path} has channels at different sample rates ({groups}); "
                "choose those of one rate with --pick, or pick= in Python"
            )
        (self.samplerate,) = names_by_rate
        length = self._record_lengths[channels[0]]
        self.length = edf.record_count * length
        if edf.record_count < self._declared_records:
            warn_truncated(edf.path, self.length, self._declared_records * length)
        self.breaks = tuple((record * length, seconds) for record, seconds in edf.breaks)
        if self.breaks:
            sample, seconds = self.breaks[0]
            count_text = f"{len(self.breaks):,} break{'s' * (len(self.breaks) > 1)}"
            warn_input(
                f"{edf.path} is discontinuous, with {count_text}, the first of {seconds:g} s after "
                f"{sample:,} samples"
            )
        # The last entry is for the time column, which has the rate of the picked channels.
        lengths = [*self._record_lengths, length]
        return tuple(index for index in candidates if lengths[index] == length)

    def iter_chunks(
        self, channels: ColumnIndices, carried: ColumnIndices, start: int, chunk_size: int
    ) -> Iterator[Chunk]:
        channel_count = len(channels)
        for rows in rechunk_rows(self._iter_window_rows(channels, carried, start), chunk_size):
            yield (
                np.ascontiguousarray(rows[:, :channel_count]),
                rows[:, channel_count:] if carried else None,
            )

    def _iter_window_rows(
        self, channels: ColumnIndices, carried: ColumnIndices, start: int
    ) -> Iterator[Array]:
        """Yield the columns ``channels + carried`` of each window, from sample `start`."""
        edf = self.metadata
        length = self._record_lengths[channels[0]]
        first_record, skipped_rows = divmod(start, length)
        for window in edf.iter_windows(first_record):
            signals = edf.read_window(*window).signals
            columns = []
            for index in channels + carried:
                if index == len(signals):
                    time_offsets = np.arange(length) * edf.record_seconds / length
                    times = edf.read_onsets(*window)[:, None] + time_offsets
                    columns.append(times.ravel().round(9))
                else:
                    is_code = index in edf.code_signals and index in carried
                    columns.append(signals[index].digital if is_code else signals[index].data)
            yield np.array(columns, float).T[skipped_rows:]
            skipped_rows = 0
