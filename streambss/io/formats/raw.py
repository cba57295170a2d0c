"""Reading interleaved samples, from a headerless file or from an uncompressed audio file."""

import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import soundfile

from streambss.block import Array
from streambss.errors import FileError, InputError, wrap_file_errors
from streambss.io.formats import wav
from streambss.io.formats.audio_metadata import AudioFormat
from streambss.io.formats.wav import BYTES_PER_SAMPLE
from streambss.io.reader import FormatReader, format_input_name, warn_input, warn_truncated


def get_float_dtype(subtype: str) -> str:
    """Return the smallest float dtype that represents every value of `subtype` exactly."""
    return "float64" if subtype in ("PCM_32", "DOUBLE", "ALAC_32") else "float32"


def open_bytes(path: Path | None) -> BinaryIO:
    """Open `path` in binary mode, or a duplicate of standard input for None."""
    return os.fdopen(os.dup(0), "rb") if path is None else path.open("rb")


class RawReader(FormatReader):
    """Reads the samples of a file, or of `pipe` from its current position."""

    is_audio = True
    #: For a piped WAV, the sample count in its header.
    declared_length: int | None = None

    def __init__(
        self,
        path: Path | None,
        pipe: BinaryIO | None,
        column_count: int | None,
        subtype: str,
        endian: str = "LITTLE",
    ) -> None:
        if column_count is None:
            raise InputError(
                "raw samples have no header; give the channel count with --channels (channels= "
                "in Python)"
            )
        if subtype not in BYTES_PER_SAMPLE:
            raise InputError(
                f"subtype of raw samples must be one of {', '.join(BYTES_PER_SAMPLE)}, not "
                f"{subtype!r}"
            )
        self.path = path
        self.pipe = pipe
        self.column_count = column_count
        self.subtype = subtype
        self.endian = endian
        self.metadata = AudioFormat(subtype, column_count)
        self.bytes_per_row = column_count * BYTES_PER_SAMPLE[subtype]
        self.paths = (path,) if path else ()
        self.rereadable = self.seekable = pipe is None
        if path and pipe is None:
            self.set_byte_range(0, path.stat().st_size)

    def set_byte_range(self, offset: int, size: int) -> None:
        """Set the bytes of the file that hold the samples, and update `length`."""
        self._offset, self._end = offset, offset + size
        self.length = size // self.bytes_per_row

    def iter_rows(self, start: int, chunk_size: int) -> Iterator[Array]:
        with (
            wrap_file_errors(f"read {format_input_name(self.path)}"),
            self.pipe or open_bytes(self.path) as file,
        ):
            for chunk in self._iter_byte_chunks(
                file, start * self.bytes_per_row, chunk_size * self.bytes_per_row
            ):
                if extra_bytes := len(chunk) % self.bytes_per_row:
                    warn_input(
                        f"{format_input_name(self.path)} ends in the middle of a sample, so its "
                        f"last {extra_bytes} bytes are skipped; it is truncated, or has another "
                        "layout"
                    )
                yield self._decode_samples(chunk[: len(chunk) - extra_bytes])

    def _decode_samples(self, chunk: Array) -> Array:
        """Decode bytes to floats. For common subtypes, numpy is much faster than libsndfile."""
        if self.endian == "LITTLE" == sys.byteorder.upper():
            if self.subtype in ("FLOAT", "DOUBLE"):
                return chunk.view(get_float_dtype(self.subtype)).reshape(-1, self.column_count)
            if self.subtype == "PCM_16":
                return chunk.view(np.int16).reshape(-1, self.column_count) * np.float32(2**-15)
            # Read each sample as an int32 with the preceding byte, and shift that byte out.
            if self.subtype == "PCM_24":
                padded = np.concatenate([np.zeros(1, np.uint8), chunk])
                integers: Array = np.ndarray(len(chunk) // 3, np.int32, padded, strides=3)
                rows = (integers >> 8).astype(np.float32).reshape(-1, self.column_count)
                return rows * np.float32(2**-23)
        rows, _ = soundfile.read(
            io.BytesIO(chunk.data),
            dtype=get_float_dtype(self.subtype),
            always_2d=True,
            format="RAW",
            samplerate=1,
            channels=self.column_count,
            subtype=self.subtype,
            endian=self.endian,
        )
        return np.asarray(rows)

    def _iter_byte_chunks(self, file: BinaryIO, start: int, chunk_bytes: int) -> Iterator[Array]:
        """Yield new uint8 arrays of at most `chunk_bytes`, from byte `start` of the samples."""
        if self.pipe:
            yield from (
                np.frombuffer(bytearray(data), np.uint8)
                for data in self._iter_pipe_bytes(file, chunk_bytes)
            )
            return
        for offset in range(file.seek(self._offset + start), self._end, chunk_bytes):
            chunk = np.empty(min(chunk_bytes, self._end - offset), np.uint8)
            if cast(io.BufferedReader, file).readinto(chunk.data) < len(chunk):
                raise FileError(f"{self.path} has become shorter since it was opened")
            yield chunk

    def _iter_pipe_bytes(self, file: BinaryIO, chunk_bytes: int) -> Iterator[bytes]:
        """Yield a pipe's sample bytes, continuing past the declared length if that is invalid."""
        lookahead = io.BytesIO()
        declared_bytes = (self.declared_length or 0) * self.bytes_per_row
        if self.declared_length and not wav.is_placeholder_size(declared_bytes):
            remaining_bytes = declared_bytes
            while remaining_bytes and (chunk := file.read(min(chunk_bytes, remaining_bytes))):
                remaining_bytes -= len(chunk)
                yield chunk
            if remaining_bytes:
                warn_truncated(
                    self.path,
                    (declared_bytes - remaining_bytes) // self.bytes_per_row,
                    self.declared_length,
                )
            lookahead = io.BytesIO(file.read(wav.MAX_TRAILER_BYTES))
            if not wav.has_undeclared_samples(lookahead.getvalue(), declared_bytes):
                wav.warn_unread_tail(self.path, lookahead.getvalue())
                return
        while chunk := (buffered := lookahead.read(chunk_bytes)) + file.read(
            chunk_bytes - len(buffered)
        ):
            yield (
                wav.strip_trailing_tags(chunk)
                if self.declared_length is not None and len(chunk) < chunk_bytes
                else chunk
            )
