"""The interface of format readers, and the header that they pass on to the writers."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from streambss._util.buffers import BlockBuffer
from streambss.block import Array, ChannelInfo
from streambss.errors import InputWarning
from streambss.io.timeline import Annotation, Breaks, Timeline

#: The file name that means standard input or standard output.
PIPE_PATH = "-"

ColumnIndices = tuple[int, ...]
#: The samples of the channels, and those of the carried columns (None if there are none).
Chunk = tuple[Array, Array | None]


@dataclass(frozen=True)
class Companion:
    """A column that is not separated, such as a timestamp or a marker.

    Attributes
    ----------
    column : int
        The column's number in the file, counted from 1.
    name : str
    reason : str
        Its classification, such as "counter".
    """

    column: int
    name: str
    reason: str


@dataclass(frozen=True)
class Subject:
    """The person who was recorded. An empty string or None means unknown."""

    code: str = ""
    name: str = ""
    sex: Literal["", "M", "F"] = ""
    birthdate: date | None = None


@dataclass(frozen=True)
class Header:
    """A recording's layout, which `Origin.header` takes from the reader to the writer.

    Attributes
    ----------
    paths : tuple of Path
        The input files.
    names : tuple of str, or None
        The names of all columns of the file, or None if the format has no names.
    channels, carried : tuple of int
        The file's column index for each column of `Block.data` and of `Block.carried`.
    companions : mapping of int to str
        The classification of each column that is not a signal, by column index.
    metadata : object
        Format-specific metadata, for the encoder of that format.
    carries_unpicked : bool
        Whether `carried` includes the unpicked channels, so that the file can be reassembled.
    column_infos : tuple of ChannelInfo
        One for each column of the file.
    timeline : Timeline
    subject : Subject
    uncarried : tuple of int
        The columns that belong in `carried` but cannot be, such as signals at another sample rate.
    """

    paths: tuple[Path, ...]
    names: tuple[str, ...] | None
    channels: ColumnIndices
    carried: ColumnIndices
    companions: Mapping[int, str]
    metadata: Any
    carries_unpicked: bool
    column_infos: tuple[ChannelInfo, ...]
    timeline: Timeline
    subject: Subject
    uncarried: ColumnIndices

    def get_column_name(self, column: int) -> str:
        """Return the name of the column with index `column`, or "column N" if it has none."""
        return (self.names and self.names[column]) or f"column {column + 1}"

    def list_companions(self) -> list[Companion]:
        """Return a `Companion` for each column that is not a signal."""
        return [
            Companion(index + 1, self.get_column_name(index), reason)
            for index, reason in self.companions.items()
        ]


class FormatReader:
    """Base class of the readers. A file's reader holds no open handle, so it can be pickled.

    A subclass sets the attributes that apply to it, and overrides `iter_rows` or `iter_chunks`.

    Attributes
    ----------
    paths : tuple of Path
        The input files; empty for standard input.
    column_count : int
        The number of columns, including those that are not signals.
    names, companions, metadata
        See `names`, `companions` and `metadata` in `Header`.
    breaks, length, samplerate, rereadable, seekable
        See `Recording`.
    is_audio : bool
    units, sensor_types : tuple of str, or None
        For each column, the `ChannelInfo.unit` and `ChannelInfo.sensor_type`, or "" if unknown.
    positions : ndarray of shape (columns, 3), or None
        For each column, the `ChannelInfo.position`, or NaN if unknown.
    start_time : datetime or None
        The time of the first sample.
    annotations : iterable of Annotation
        It must allow repeated iteration and pickling, and may read the file on each iteration.
    subject : Subject
    """

    paths: tuple[Path, ...] = ()
    column_count: int
    names: tuple[str, ...] | None = None
    units: tuple[str, ...] | None = None
    sensor_types: tuple[str, ...] | None = None
    positions: Array | None = None
    companions: Mapping[int, str] = MappingProxyType({})
    breaks: Breaks = ()
    start_time: datetime | None = None
    annotations: Iterable[Annotation] = ()
    subject = Subject()
    length: int | None = None
    samplerate: float | None = None
    metadata: Any = None
    is_audio = False
    rereadable = True
    seekable = True

    def select_columns(self, channels: ColumnIndices, candidates: ColumnIndices) -> ColumnIndices:
        """Configure the reader for `channels`, and return the `candidates` that it can carry."""
        return candidates

    def iter_chunks(
        self, channels: ColumnIndices, carried: ColumnIndices, start: int, chunk_size: int
    ) -> Iterator[Chunk]:
        """Yield chunks of at most `chunk_size` rows from row `start` (0 unless `seekable`)."""
        for rows in self.iter_rows(start, chunk_size):
            is_all_columns = channels == tuple(range(self.column_count))
            yield (
                rows if is_all_columns else rows.take(channels, axis=1),
                rows.take(carried, axis=1) if carried else None,
            )

    def iter_rows(self, start: int, chunk_size: int) -> Iterator[Array]:
        """Like `iter_chunks`, but yield all columns, for formats that cannot read a subset."""
        raise NotImplementedError


def rechunk_rows(arrays: Iterable[Array], chunk_size: int) -> Iterator[Array]:
    """Regroup `arrays` into new arrays of `chunk_size` rows. The last may be shorter."""
    buffer = None
    for array in arrays:
        buffer = buffer or BlockBuffer(chunk_size, array.shape[1], array.dtype)
        yield from (block.copy() for block in buffer.push_rows(array))
    if buffer and buffer.row_count:
        yield buffer.flush_rows().copy()


def format_input_name(path: Path | None) -> str:
    """Return the name of an input for use in messages. None means standard input."""
    return "standard input" if path is None else str(path)


def warn_input(message: str) -> None:
    """Issue an `InputWarning` that is attributed to the code that called streambss."""
    warnings.warn(
        message, InputWarning, skip_file_prefixes=(f"{Path(__file__).parents[1]}{os.sep}",)
    )


def warn_truncated(
    path: Path | None, actual_count: int, expected_count: int, unit: str = "samples"
) -> None:
    """Warn that a file holds `actual_count` units where its header declares `expected_count`."""
    warn_input(
        f"{format_input_name(path)} is truncated: it holds {actual_count:,} of the "
        f"{expected_count:,} {unit} that its header declares, so {expected_count - actual_count:,} "
        "are missing"
    )
