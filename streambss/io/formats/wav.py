"""Locating the end of a WAV file's samples, and building WAV headers.

Headers are built here because libsndfile cannot resume a file that it did not close, convert a WAV
to RF64, or copy chunks that it does not know.
"""

import re
import struct
from collections.abc import Iterable
from pathlib import Path

from streambss.io.reader import format_input_name, warn_input

#: Sample size of the subtypes that encode each sample independently.
BYTES_PER_SAMPLE = {
    **dict.fromkeys(["PCM_S8", "PCM_U8", "ULAW", "ALAW"], 1),
    **{"PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8},
}
FORMAT_TAGS = {"FLOAT": 3, "DOUBLE": 3, "ALAW": 6, "ULAW": 7}
EXTENSIBLE_FORMAT_TAG = 0xFFFE
# The subformat GUID of an extensible WAV, after its format tag. Ambisonic B-format has another.
GUID_SUFFIX = bytes.fromhex("000000001000800000aa00389b71")
# Programs that pipe a WAV declare a size just under 2 or 4 GiB to mean "unknown".
UNKNOWN_SIZE_BYTES = (1 << 31) - (1 << 16)
# The largest size that fits a 32-bit field, less a margin for the fixed part of the header.
MAX_RIFF_BYTES = (1 << 32) - (1 << 16)
# Metadata after the samples is assumed to be shorter than this, unless it declares its size.
MAX_TRAILER_BYTES = 1 << 24
# The end of a file that is searched for tags if the header does not say where the samples end.
MAX_TAG_BYTES = 1 << 20
TAG_SIGNATURES = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
TRAILING_CHUNK_PATTERN = re.compile(rb"LIST|id3 |ID3 |cue |bext|iXML")


def is_trailer(tail: bytes) -> bool:
    """Return True if `tail`, the bytes after the samples, is padding or starts a chunk or tag."""
    content = tail.lstrip(b"\0")
    if len(content) < 8:
        return len(tail) < MAX_TRAILER_BYTES
    has_chunk_id = (
        content[:4].replace(b" ", b"").replace(b"_", b"").isalnum() and content[:4] != b"RIFF"
    )
    size = min(int.from_bytes(content[4:8], byte_order) for byte_order in ("little", "big"))
    has_valid_size = size <= len(content) or (
        len(tail) == MAX_TRAILER_BYTES and size < 16 * MAX_TRAILER_BYTES
    )
    return content.startswith(TAG_SIGNATURES) or (has_chunk_id and has_valid_size)


def warn_unread_tail(path: Path | None, tail: bytes) -> None:
    """Warn if the bytes after a WAV's data chunk are not metadata, as they may be samples."""
    if not is_trailer(tail):
        warn_input(
            f"{format_input_name(path)} has {len(tail):,} bytes after the end that its header "
            "declares, which are not read; if they are samples, pipe it through: sox "
            "--ignore-length"
        )


def has_undeclared_samples(tail: bytes, data_size: int, riff_size: int = 0) -> bool:
    """Return True if `tail`, the bytes after the declared `data_size`, holds more samples.

    That requires an invalid header: `data_size` was never filled in, contradicts `riff_size`,
    overflowed 32 bits, or was last updated long before the recording ended. A `riff_size` of 0
    is unknown.
    """
    if not tail:
        return False
    if is_trailer(tail):
        return not data_size and not tail.strip(b"\0")
    return (
        is_placeholder_size(data_size)
        or len(tail) == MAX_TRAILER_BYTES
        or riff_size - data_size > len(tail)
    )


def is_placeholder_size(size: int) -> bool:
    """Return True if a declared `size` in bytes means "unknown"."""
    return not size or size % (1 << 31) >= UNKNOWN_SIZE_BYTES - (1 << 13)


def strip_trailing_tags(tail: bytes) -> bytes:
    """Return `tail`, the last bytes of a file, without the ID3v1, APE and RIFF tags at its end."""
    if tail[-128:-125] == b"TAG" and len(tail) >= 128:
        return strip_trailing_tags(tail[:-128])
    if tail[-32:-24] == b"APETAGEX":
        size, _, flags = struct.unpack("<3I", tail[-20:-8])
        return strip_trailing_tags(tail[: -max(size + 32 * (flags >> 31), 32)])
    for match in TRAILING_CHUNK_PATTERN.finditer(tail):
        size = int.from_bytes(tail[match.end() : match.end() + 4], "little")
        if size and len(tail) - match.end() - 4 in (size, size + size % 2):
            return strip_trailing_tags(tail[: match.start()])
    return tail


def build_chunk(name: bytes, content: bytes) -> bytes:
    """Return a RIFF chunk, padded to an even size."""
    return struct.pack("<4sI", name, len(content)) + content + bytes(len(content) % 2)


def build_header(
    row_count: int | None,
    channel_count: int,
    samplerate: int,
    subtype: str,
    *,
    channel_mask: int,
    guid_suffix: bytes,
    chunks: Iterable[tuple[bytes, bytes]],
    reserve_rf64: bool = False,
    is_rf64: bool = False,
) -> bytes:
    """Return all bytes that precede the samples. `row_count` is None for a pipe.

    With `reserve_rf64`, a JUNK chunk reserves space for the sizes of RF64 (EBU Tech 3306).
    """
    format_tag = FORMAT_TAGS.get(subtype, 1)
    bits_per_sample = 8 * BYTES_PER_SAMPLE[subtype]
    max_uint32 = 0xFFFFFFFF
    bytes_per_row = channel_count * bits_per_sample // 8
    format_fields = struct.pack(
        "<HIIHH",
        channel_count,
        samplerate,
        min(samplerate * bytes_per_row, max_uint32),
        bytes_per_row,
        bits_per_sample,
    )
    if channel_mask or channel_count > 2 or bits_per_sample > 16:
        extension = (
            struct.pack("<HHIH", 22, bits_per_sample, channel_mask, format_tag) + guid_suffix
        )
        format_fields = struct.pack("<H", EXTENSIBLE_FORMAT_TAG) + format_fields + extension
    else:
        format_fields = struct.pack("<H", format_tag) + format_fields + bytes(2 * (format_tag != 1))
    # Every format but integer PCM needs a fact chunk, which holds the sample count.
    fact = struct.pack("<I", max_uint32 if row_count is None else min(row_count, max_uint32))
    all_chunks = [(b"fmt ", format_fields), *[(b"fact", fact)] * (format_tag != 1), *chunks]
    header_chunks = b"".join(build_chunk(*chunk) for chunk in all_chunks)
    data_size = (row_count or 0) * bytes_per_row
    is_rf64 = is_rf64 or data_size + len(header_chunks) > MAX_RIFF_BYTES
    riff_size = 12 + 36 * (is_rf64 or reserve_rf64) + len(header_chunks) + data_size + data_size % 2
    if is_rf64:
        header_chunks = (
            build_chunk(b"ds64", struct.pack("<QQQI", riff_size, data_size, row_count or 0, 0))
            + header_chunks
        )
    elif reserve_rf64:
        header_chunks = build_chunk(b"JUNK", bytes(28)) + header_chunks
    if is_rf64 or row_count is None:
        riff_size = data_size = max_uint32
    riff_header = struct.pack("<4sI4s", b"RF64" if is_rf64 else b"RIFF", riff_size, b"WAVE")
    return riff_header + header_chunks + struct.pack("<4sI", b"data", data_size)
