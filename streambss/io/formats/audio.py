"""Opening audio files and pipes. libsndfile parses the header, and decodes compressed samples."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
import soundfile

from streambss.block import Array
from streambss.errors import FileError, wrap_file_errors
from streambss.io.formats import wav
from streambss.io.formats.audio_metadata import AudioFormat, read_audio_format
from streambss.io.formats.raw import RawReader, get_float_dtype
from streambss.io.reader import FormatReader, format_input_name, warn_input, warn_truncated

# A length or size from this on means that the header declares none.
UNKNOWN_LENGTH = 1 << 60


class SizeField(NamedTuple):
    """The header field that declares the size of the samples, plus `overhead` bytes.

    It follows `prefix_bytes` that start with `chunk_id`, and these are at `position`, which counts
    from the first sample if it is negative.
    """

    chunk_id: bytes
    position: int
    prefix_bytes: int
    size: int
    overhead: int = 0


# The containers whose uncompressed samples are consecutive rows. libsndfile replaces their declared
# size in silence if the file is shorter, and obeys a placeholder if the file is longer.
SIZE_FIELDS = {
    **dict.fromkeys(("WAV", "WAVEX"), SizeField(b"data", -8, 4, 4)),
    "RF64": SizeField(b"ds64", 12, 16, 8),
    "W64": SizeField(b"data", -24, 16, 8, overhead=24),
    "AIFF": SizeField(b"SSND", -16, 4, 4, overhead=8),
    "CAF": SizeField(b"data", -16, 4, 8, overhead=4),
    "AU": SizeField(b".snd", 0, 8, 4),
}
SIGNATURES = {b"RIFF", b"RIFX", b"RF64", b"BW64", b"riff", b"FORM", b"caff", b".snd"}
BIG_ENDIAN_CONTAINERS = ("AIFF", "CAF", "AU")
FILE_ADVICE = "Convert it to 16-bit, 24-bit or float WAV, or give the format if it is not audio."
PIPE_ADVICE = (
    "A pipe can hold plain WAV, AU, Ogg, or raw samples with --input-format raw; for other "
    "formats, name the file."
)


class _SequentialSoundFile(soundfile.SoundFile):
    """A `SoundFile` that does not seek after reading."""

    def seekable(self) -> bool:
        # soundfile's seek after every read fails in a FLAC of unknown length.
        return False


class _PatchedFile(io.FileIO):
    """Replaces two header fields that libsndfile would reject, as it reads them."""

    _previous_field = b""

    def readinto(self, buffer: memoryview, /) -> int:  # type: ignore[override]
        count = super().readinto(buffer) or 0
        field = bytes(buffer[:count])
        # BW64 differs from RF64 only in its signature.
        if field.startswith(b"BW64") and self.tell() == count:
            buffer[:4] = b"RF64"
        # The data chunk of a CAF that is truncated, or was never closed, exceeds the file.
        if self._previous_field == b"data" and count == 8:
            available_bytes = os.fstat(self.fileno()).st_size - self.tell()
            buffer[:8] = min(int.from_bytes(field), available_bytes).to_bytes(8)
        self._previous_field = field
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        # A damaged header gives invalid offsets, and a callback of libsndfile must not raise.
        try:
            return super().seek(offset, whence)
        except OSError:
            return super().seek(0, os.SEEK_END)


def encode_path(path: Path) -> str | bytes:
    """Return `path` in the form in which soundfile accepts a name that is not valid UTF-8."""
    return str(path) if os.name == "nt" else os.fsencode(path)


def open_audio(path: Path | None, pipe: BinaryIO | None) -> FormatReader:
    """Return a reader for `pipe` if given, or else for the audio file `path`."""
    name = format_input_name(path)
    with wrap_file_errors(f"read {name}", soundfile.SoundFileError):
        try:
            return _open_pipe(path, pipe) if pipe else _open_file(Path(str(path)))
        except soundfile.LibsndfileError as error:
            advice = PIPE_ADVICE if pipe else FILE_ADVICE
            raise FileError(
                f"cannot read {name} as audio: {error.error_string} {advice}"
            ) from error


def _open_pipe(path: Path | None, pipe: BinaryIO) -> FormatReader:
    file = _SequentialSoundFile(pipe.fileno(), closefd=False)
    if file.format in ("WAV", "WAVEX") and file.subtype in wav.BYTES_PER_SAMPLE:
        # libsndfile would stop at the declared length even if that is a placeholder.
        reader = _create_raw_reader(file, path, pipe)
        reader.declared_length = file.frames
        return reader
    # On a pipe, libsndfile drops the first bytes of some other formats, or stops early.
    if not pipe.seekable() and file.format not in ("AU", "OGG"):
        raise FileError(
            f"{format_input_name(path)} holds {file.format} ({file.subtype}). {PIPE_ADVICE}"
        )
    return SoundFileReader(file, path, pipe)


def _open_file(path: Path) -> FormatReader:
    with path.open("rb") as stream:
        has_size_field = stream.read(4) in SIGNATURES
    # libsndfile needs the name of some other files, such as an MP3 that starts with padding.
    with (
        _PatchedFile(path) as patched,
        _SequentialSoundFile(patched if has_size_field else encode_path(path)) as file,
    ):
        reader: FormatReader
        if has_size_field and file.format in SIZE_FIELDS and file.subtype in wav.BYTES_PER_SAMPLE:
            reader = _create_raw_reader(file, path, None)
            # After opening, the file position is at the first sample.
            _locate_samples(reader, path, file, patched.tell())
        else:
            reader = SoundFileReader(file, path, None, _read_declared_length(file, path))
        reader.metadata = read_audio_format(path, file)
    return reader


def _create_raw_reader(
    file: soundfile.SoundFile, path: Path | None, pipe: BinaryIO | None
) -> RawReader:
    default_endian = "BIG" if file.format in BIG_ENDIAN_CONTAINERS else "LITTLE"
    endian = default_endian if file.endian == "FILE" else file.endian
    reader = RawReader(path, pipe, file.channels, file.subtype, endian)
    reader.samplerate = file.samplerate
    return reader


def _locate_samples(reader: RawReader, path: Path, file: soundfile.SoundFile, offset: int) -> None:
    """Set the bytes that `reader` reads, which start at `offset`. Warn if some are missing."""
    field, is_wav = SIZE_FIELDS[file.format], file.format in ("WAV", "WAVEX")
    is_big = file.format in BIG_ENDIAN_CONTAINERS or reader.endian == "BIG"
    byte_order: Literal["big", "little"] = "big" if is_big else "little"
    declared_bytes = file.frames * reader.bytes_per_row
    with path.open("rb") as stream:
        riff_size = int.from_bytes(stream.read(8)[4:], byte_order)
        stream.seek(max(field.position + (offset if field.position < 0 else 0), 0))
        if stream.read(field.prefix_bytes).startswith(field.chunk_id):
            size = int.from_bytes(stream.read(field.size), byte_order)
            declared_bytes = max(size - field.overhead, 0)
        available_bytes = stream.seek(0, os.SEEK_END) - offset
        stream.seek(offset + min(declared_bytes, available_bytes))
        tail = stream.read(wav.MAX_TRAILER_BYTES)
        is_unknown = declared_bytes >= UNKNOWN_LENGTH or wav.is_placeholder_size(declared_bytes)
        if declared_bytes > available_bytes and not is_unknown:
            warn_truncated(
                path,
                available_bytes // reader.bytes_per_row,
                declared_bytes // reader.bytes_per_row,
            )
            size = available_bytes
        elif declared_bytes > available_bytes or (
            (is_wav or is_unknown) and wav.has_undeclared_samples(tail, declared_bytes, riff_size)
        ):
            size = stream.seek(offset + max(available_bytes - wav.MAX_TAG_BYTES, 0)) - offset
            size += len(wav.strip_trailing_tags(stream.read()))
        else:
            size = declared_bytes
            if is_wav:
                wav.warn_unread_tail(path, tail)
    reader.set_byte_range(offset, size if is_unknown else size - size % reader.bytes_per_row)


def _read_declared_length(file: soundfile.SoundFile, path: Path) -> int:
    """Return the sample count that the header declares, or 0 if it has none."""
    with path.open("rb") as stream:
        header = stream.read(10)
        # Skip an ID3 tag, whose size is stored in 7 bits per byte.
        tag_size = sum(byte << 7 * index for index, byte in enumerate(header[:5:-1])) + 10
        stream.seek(tag_size * header.startswith(b"ID3"))
        header = stream.read(1024)
    if header.startswith(b"RIFF") and not wav.is_placeholder_size(
        size := int.from_bytes(header[4:8], "little")
    ):
        # Compressed samples in a WAV have a constant bit rate.
        return int(file.frames * max(size / path.stat().st_size, 1))
    if file.format == "NIST" and (match := re.search(rb"sample_count -i (\d+)", header)):
        return int(match[1])
    # An MP3's length is only an estimate, unless a Xing or Info tag declares it.
    is_estimate = file.format == "MP3" and not re.search(rb"Xing|Info", header[:48])
    return 0 if is_estimate or file.frames >= UNKNOWN_LENGTH else int(file.frames)


class SoundFileReader(FormatReader):
    """Reads any audio format that libsndfile decodes. A `declared_length` of 0 is unknown."""

    is_audio = True

    def __init__(
        self,
        file: soundfile.SoundFile,
        path: Path | None,
        pipe: BinaryIO | None,
        declared_length: int = 0,
    ) -> None:
        self.path = path
        self.paths = (path,) if path else ()
        self.column_count = file.channels
        self.samplerate = file.samplerate
        self.metadata = AudioFormat(file.subtype, file.channels)
        self._pipe_handles = (file, pipe) if pipe else None
        self._declared_length = declared_length
        self.rereadable = pipe is None
        # Lossy and adaptive codecs decode to different values after a seek.
        is_exact_after_seek = file.subtype in wav.BYTES_PER_SAMPLE
        self.seekable = self.rereadable and is_exact_after_seek and _can_seek_to_end(file)
        self.length = file.frames if self.seekable else None
        # An Ogg file declares no length, and only libsndfile's log shows that its end is missing.
        if self.rereadable and "lacks an end-of-stream" in file.extra_info:
            warn_input(f"{path} is truncated after {file.frames:,} samples")

    def iter_rows(self, start: int, chunk_size: int) -> Iterator[Array]:
        with (
            wrap_file_errors(f"read {format_input_name(self.path)}", soundfile.SoundFileError),
            self._pipe_handles[0]
            if self._pipe_handles
            else _SequentialSoundFile(encode_path(self.paths[0])) as file,
        ):
            if start:
                file.seek(start)
            is_full_chunk = True
            while is_full_chunk:
                rows = np.empty((chunk_size, self.column_count), get_float_dtype(file.subtype))
                rows = (
                    file.read(out=rows)
                    if self.seekable
                    else self._read_until_error(file, rows, start)
                )
                start += len(rows)
                is_full_chunk = len(rows) == chunk_size
                yield rows
        if start < self._declared_length:
            warn_truncated(self.path, start, self._declared_length)

    def _read_until_error(self, file: soundfile.SoundFile, rows: Array, start: int) -> Array:
        """Fill `rows`, and return those that were decoded before the end or a decoder error."""
        rows.fill(np.nan)
        try:
            return np.asarray(file.read(out=rows))
        except soundfile.LibsndfileError:
            rows = rows[~np.isnan(rows[:, 0])]
            if not start + len(rows):
                raise
            if not self._declared_length:
                name = format_input_name(self.path)
                warn_input(f"{name} is truncated after {start + len(rows):,} samples")
            return rows


def _can_seek_to_end(file: soundfile.SoundFile) -> bool:
    """Return False for a FLAC that is truncated or does not declare its length."""
    try:
        return bool(file.frames < UNKNOWN_LENGTH and file.seek(max(file.frames - 1, 0)) >= 0)
    except soundfile.LibsndfileError:
        return False
