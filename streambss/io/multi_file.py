"""Reading several files as the channels of one recording."""

from collections.abc import Iterator, Sequence
from itertools import islice, repeat, takewhile
from tempfile import TemporaryFile

import numpy as np

from streambss.block import Array
from streambss.errors import InputError, wrap_file_errors
from streambss.io.columns import AXIS, CLOCK, COUNTER
from streambss.io.formats.pictures import PictureMetadata
from streambss.io.reader import FormatReader, rechunk_rows, warn_input

# Half of macOS's default limit for a process. More files are read in turn, through a spool.
MAX_OPEN_FILES = 128
FIRST_SPOOL_CHUNKS = 64


class MultiFileReader(FormatReader):
    """Joins the signals of several readers. Short files are padded with 0 (audio) or NaN.

    Tables may have an axis, such as time or wavelength. It must be the same in all, and is column
    0.
    """

    def __init__(self, readers: Sequence[FormatReader]) -> None:
        first = readers[0]
        for reader in readers:
            if not reader.paths:
                raise InputError("standard input cannot be joined with other files")
            if list(reader.companions.values()) not in ([AXIS], [CLOCK], [COUNTER]) and (
                reader.companions or reader.names
            ):
                raise InputError(
                    f"{reader.paths[0]} has named or carried columns, so it cannot be joined with "
                    "other files; expected audio, pictures, arrays, or tables with one shared axis"
                )
            if _describe_content(reader) != _describe_content(first):
                raise InputError(
                    f"the files of one recording must match, but {first.paths[0]} is "
                    f"{_describe_content(first)} and {reader.paths[0]} is "
                    f"{_describe_content(reader)}"
                )
        self.readers = readers
        self.paths = tuple(path for reader in readers for path in reader.paths)
        columns = [
            (first, index, first.names[index] if first.names else "") for index in first.companions
        ]
        for reader in readers:
            signals, stem = _list_signals(reader), reader.paths[0].stem
            for number, index in enumerate(signals, 1):
                name = (reader.names and reader.names[index]) or number
                columns.append((reader, index, f"{stem} {name}" if len(signals) > 1 else stem))
        self.column_count = len(columns)
        # The name of one file does not distinguish its tracks.
        self.names = tuple(name for _, _, name in columns) if len(set(self.paths)) > 1 else None
        self.units = tuple(
            reader.units[index] if reader.units else "" for reader, index, _ in columns
        )
        self.companions = dict(enumerate(first.companions.values()))
        lengths = [reader.length for reader in readers if reader.length is not None]
        self.length = max(lengths) if len(lengths) == len(readers) else None
        self.samplerate = first.samplerate
        self.is_audio = first.is_audio
        if not first.companions and all(reader.metadata == first.metadata for reader in readers):
            self.metadata = first.metadata
        self.rereadable = all(reader.rereadable for reader in readers)
        self.seekable = all(reader.seekable for reader in readers)

    def iter_rows(self, start: int, chunk_size: int) -> Iterator[Array]:
        short_paths = set[str]()
        iter_groups = self._iter_spooled if len(self.readers) > MAX_OPEN_FILES else self._iter_open
        for chunks in iter_groups(start, chunk_size):
            longest = max(chunks, key=len)
            if not len(longest):
                break
            axis_count = len(self.companions)
            for index, (reader, chunk) in enumerate(zip(self.readers, chunks, strict=True)):
                if axis_count and not np.array_equal(
                    chunk[:, 0], longest[: len(chunk), 0], equal_nan=True
                ):
                    raise InputError(
                        f"the files of one recording must share their axis, but that of "
                        f"{reader.paths[0]} differs from the others; interpolate them to one axis"
                    )
                chunks[index] = chunk[:, axis_count:]
                if len(chunk) < len(longest):
                    short_paths.add(str(reader.paths[0]))
                    padding = ((0, len(longest) - len(chunk)), (0, 0))
                    chunks[index] = np.pad(
                        chunks[index], padding, constant_values=0 if self.is_audio else np.nan
                    )
            yield np.concatenate([longest[:, :axis_count], *chunks], axis=1)
        if short_paths:
            warn_input(
                f"the files differ in length: the end of {', '.join(sorted(short_paths))} is "
                f"filled with {'silence' if self.is_audio else 'gaps'}; "
                "check that they start together"
            )

    def _iter_open(self, start: int, chunk_size: int) -> Iterator[list[Array]]:
        """Yield the next chunk of every reader, indefinitely."""
        iterators = [_iter_reader_rows(reader, start, chunk_size) for reader in self.readers]
        return map(list, zip(*iterators, strict=True))

    def _iter_spooled(self, start: int, chunk_size: int) -> Iterator[list[Array]]:
        """Like `_iter_open`, but open one reader at a time.

        Each round is twice as long as the last, so that readers that cannot seek take linear time.
        """
        chunk_count = FIRST_SPOOL_CHUNKS
        while True:
            with wrap_file_errors("spool the input files"), TemporaryFile() as spool:
                parts = []
                for reader in self.readers:
                    offset, row_count, dtype = spool.tell(), 0, np.dtype(np.float32)
                    for rows in takewhile(
                        len, islice(_iter_reader_rows(reader, start, chunk_size), chunk_count)
                    ):
                        spool.write(rows.tobytes())
                        row_count, dtype = row_count + len(rows), rows.dtype
                    parts.append((offset, row_count, np.dtype((dtype, (reader.column_count,)))))
                for row in range(0, chunk_count * chunk_size, chunk_size):
                    chunks = []
                    for offset, row_count, row_dtype in parts:
                        spool.seek(offset + row * row_dtype.itemsize)
                        byte_count = min(max(row_count - row, 0), chunk_size) * row_dtype.itemsize
                        chunks.append(np.frombuffer(spool.read(byte_count), row_dtype))
                    yield chunks
            start, chunk_count = start + chunk_count * chunk_size, 2 * chunk_count


def _list_signals(reader: FormatReader) -> list[int]:
    return [index for index in range(reader.column_count) if index not in reader.companions]


def _iter_reader_rows(reader: FormatReader, start: int, chunk_size: int) -> Iterator[Array]:
    """Yield chunks of `chunk_size` rows with the axis first, and then empty ones indefinitely."""
    if reader.length is None or start < reader.length:
        position = start if reader.seekable else 0
        chunks = reader.iter_chunks(
            (*reader.companions, *_list_signals(reader)), (), position, chunk_size
        )
        yield from islice(
            rechunk_rows((rows for rows, _ in chunks), chunk_size),
            (start - position) // chunk_size,
            None,
        )
    yield from repeat(np.empty((0, reader.column_count), np.float32))


def _describe_content(reader: FormatReader) -> str:
    """Describe the properties that all files of one recording must share."""
    if isinstance(reader.metadata, PictureMetadata):
        height, width, *colours = reader.metadata.shape
        colour_mode = "colour" if colours else "grey"
        return f"a {width} x {height} {colour_mode} picture of {reader.metadata.dtype}"
    if reader.is_audio:
        return f"audio at {reader.samplerate} Hz" if reader.samplerate else "raw audio"
    return "a table with an axis" if reader.companions else "an array"
