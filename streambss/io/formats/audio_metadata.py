"""Metadata of audio files: the channel layout, the time reference and tags.

soundfile exposes neither of the first two, so the chunks that hold them are copied verbatim.
"""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import soundfile

from streambss.io.formats.wav import EXTENSIBLE_FORMAT_TAG, GUID_SUFFIX, MAX_TRAILER_BYTES


class ChunkFraming(NamedTuple):
    """A container's first chunk offset, `struct` format of chunk headers, and chunk alignment."""

    first_offset: int
    header_format: str
    alignment: int


CHUNK_FRAMINGS = {
    "WAV": ChunkFraming(12, "<4sI", 2),
    "AIFF": ChunkFraming(12, ">4sI", 2),
    "CAF": ChunkFraming(8, ">4sQ", 1),
}
CONTAINERS_BY_SIGNATURE = dict.fromkeys((b"RIFF", b"RF64", b"BW64"), "WAV")
CONTAINERS_BY_SIGNATURE |= {b"FORM": "AIFF", b"caff": "CAF", b"fLaC": "FLAC", b"OggS": "OGG"}
# WAV chunks that are not copied, because they depend on the samples or are padding.
UNCOPIED_WAV_CHUNKS = {
    b"fmt ",
    b"fact",
    b"ds64",
    b"PEAK",
    b"levl",
    b"MD5 ",
    b"JUNK",
    b"PAD ",
    b"FLLR",
}
# The field of a bext chunk that counts samples from midnight to the start (EBU Tech 3285).
TIME_REFERENCE_FIELD = slice(338, 346)
# The loudspeakers that each container assigns to each channel count, as bits of a WAV channel mask.
DEFAULT_SPEAKERS: dict[str, dict[int, tuple[int, ...]]] = {
    "FLAC": {3: (0, 1, 2), 4: (0, 1, 4, 5), 5: (0, 1, 2, 9, 10), 6: (0, 1, 2, 3, 9, 10)}
    | {7: (0, 1, 2, 3, 8, 9, 10), 8: (0, 1, 2, 3, 4, 5, 9, 10)},
    "OGG": {3: (0, 2, 1), 4: (0, 1, 4, 5), 5: (0, 2, 1, 4, 5), 6: (0, 2, 1, 4, 5, 3)}
    | {7: (0, 2, 1, 9, 10, 8, 3), 8: (0, 2, 1, 9, 10, 4, 5, 3)},
}
# Every program assumes the mono and stereo layouts, so they need not be stored.
IMPLICIT_SPEAKERS = ((), (2,), (0, 1))
# The FLAC comment that declares any other layout.
FLAC_MASK_KEY = "WAVEFORMATEXTENSIBLE_CHANNEL_MASK"
FLAC_MASK_PATTERN = re.compile(FLAC_MASK_KEY.encode() + rb"=0x([0-9a-f]{1,8})", re.IGNORECASE)
FLAC_PADDING_TYPE = 1
FLAC_COMMENT_TYPE = 4
FLAC_LAST_BLOCK_FLAG = 128


@dataclass(frozen=True)
class AudioMetadata:
    """The metadata to copy from an audio input to its output.

    Attributes
    ----------
    container : str
        The input's container, such as "WAV"; empty if its chunks are not parsed.
    speakers : tuple of int
        Each channel's loudspeaker, as a bit of a WAV channel mask; empty if unknown.
    guid_suffix : bytes
        See `wav.GUID_SUFFIX`.
    chunks : tuple of (bytes, bytes)
        The id and content of each chunk, in the container's own encoding.
    tags : dict of str to str
        The text tags, as soundfile names them.
    """

    container: str = ""
    speakers: tuple[int, ...] = ()
    guid_suffix: bytes = GUID_SUFFIX
    chunks: tuple[tuple[bytes, bytes], ...] = ()
    tags: dict[str, str] = field(default_factory=dict)

    def adapt_to_output(self, start: int, has_same_channels: bool) -> AudioMetadata:
        """Return the metadata that is valid for an output that begins at sample `start`."""
        if has_same_channels and not start:
            return self
        kept_chunks = []
        for chunk_id, content in self.chunks:
            if chunk_id == b"bext" and len(content) >= TIME_REFERENCE_FIELD.stop:
                shifted = bytearray(content)
                time_reference = int.from_bytes(content[TIME_REFERENCE_FIELD], "little") + start
                shifted[TIME_REFERENCE_FIELD] = (time_reference % (1 << 64)).to_bytes(8, "little")
                kept_chunks.append((chunk_id, bytes(shifted)))
        base = self if has_same_channels else AudioMetadata(self.container, tags=self.tags)
        return replace(base, chunks=tuple(kept_chunks))

    def get_channel_order(self, container: str) -> list[int]:
        """Return the channels in the order in which `container` keeps their loudspeakers, or []."""
        if container not in ("WAV", "FLAC", "OGG"):
            return []
        order = sorted(self.speakers)
        if container == "OGG":
            order = list(DEFAULT_SPEAKERS[container].get(len(order), ()))
            # Ogg has one layout of 5.0 or 5.1, whether the surrounds are at the side or the back.
            if len(order) in (5, 6) and 9 in self.speakers:
                order = [{4: 9, 5: 10}.get(speaker, speaker) for speaker in order]
        is_same_set = set(order) == set(self.speakers)
        return [self.speakers.index(speaker) for speaker in order] if is_same_set else []

    def list_unsupported(self, container: str) -> list[str]:
        """Return the names of the metadata that editors need and `container` cannot store."""
        names = {chunk_id.lower() for chunk_id, _ in self.chunks if container != self.container}
        loses_layout = (
            (self.speakers not in IMPLICIT_SPEAKERS and not self.get_channel_order(container))
            or (self.guid_suffix != GUID_SUFFIX and container != "WAV")
            or b"chan" in names
        )
        return ["channel layout"] * loses_layout + ["time reference"] * (b"bext" in names)

    def build_flac_comments(self) -> bytes:
        """Return the comment block of a FLAC output, or b"" if libsndfile's own is enough."""
        if self.container == "FLAC" and self.chunks:
            return self.chunks[0][1]
        speakers = tuple(sorted(self.speakers))
        if speakers in (*IMPLICIT_SPEAKERS, *DEFAULT_SPEAKERS["FLAC"].values()):
            return b""
        tags = self.tags | {FLAC_MASK_KEY: hex(sum(1 << speaker for speaker in speakers))}
        entries = [f"{name}={text}".encode() for name, text in tags.items()]
        sized_entries = (struct.pack("<I", len(entry)) + entry for entry in entries)
        return struct.pack("<II", 0, len(entries)) + b"".join(sized_entries)

    def get_soundfile_tags(self, container: str) -> dict[str, str]:
        """Return the tags for libsndfile. In FLAC, they may only reserve space for the comments."""
        if container == "FLAC" and (comments := self.build_flac_comments()):
            return {"comment": "-" * len(comments)}
        return self.tags


@dataclass(frozen=True)
class AudioFormat:
    """The sample type, channel count and metadata of an audio input."""

    subtype: str
    channels: int = field(default=0, compare=False)
    audio_metadata: AudioMetadata = field(default_factory=AudioMetadata, compare=False)


def read_audio_format(path: Path, audio_file: soundfile.SoundFile) -> AudioFormat:
    """Return the format and metadata of `path`, which libsndfile has opened as `audio_file`."""
    # libsndfile would append its name to the software tag in every copy.
    tags = {name: text for name, text in audio_file.copy_metadata().items() if name != "software"}
    with path.open("rb") as file:
        container = CONTAINERS_BY_SIGNATURE.get(file.read(4), "")
        framing = CHUNK_FRAMINGS.get(container)
        chunks = list(_iter_chunks(file, framing)) if framing else []
        if container == "FLAC" and (size := _seek_flac_comments(file)):
            chunks = [(b"tags", file.read(size))]
    mask, guid_suffix = None, GUID_SUFFIX
    if container == "WAV":
        fields = dict(chunks).get(b"fmt ", b"")
        if len(fields) >= 40 and int.from_bytes(fields[:2], "little") == EXTENSIBLE_FORMAT_TAG:
            mask, guid_suffix = struct.unpack_from("<I2x14s", fields, 20)
        chunks = [chunk for chunk in chunks if chunk[0] not in UNCOPIED_WAV_CHUNKS]
    elif container != "FLAC":
        chunks = [chunk for chunk in chunks if chunk[0].lower() == b"chan"]
    elif chunks and (match := FLAC_MASK_PATTERN.search(chunks[0][1])):
        mask = int(match[1], 16)
    speakers = DEFAULT_SPEAKERS.get(container, {}).get(audio_file.channels, ())
    if mask is not None:
        speakers = tuple(bit for bit in range(32) if mask >> bit & 1)
    if len(speakers) != audio_file.channels:
        speakers = ()
    metadata = AudioMetadata(container, speakers, guid_suffix, tuple(chunks), tags)
    return AudioFormat(audio_file.subtype, audio_file.channels, metadata)


def _iter_chunks(file: BinaryIO, framing: ChunkFraming) -> Iterator[tuple[bytes, bytes]]:
    """Yield the id and content of each chunk except the samples.

    Stop at the first damaged chunk, or when the total size is implausible for metadata.
    """
    header_size = struct.calcsize(framing.header_format)
    remaining_bytes = 4 * MAX_TRAILER_BYTES
    rf64_data_size = 0
    file_size = file.seek(0, os.SEEK_END)
    offset = file.seek(framing.first_offset)
    while len(header := file.read(header_size)) == header_size:
        chunk_id, size = struct.unpack(framing.header_format, header)
        size = rf64_data_size or size if chunk_id == b"data" else size
        if (
            not (chunk_id.isascii() and chunk_id.decode().isprintable())
            or offset + header_size + size > file_size
        ):
            return
        if chunk_id not in (b"data", b"SSND"):
            if (remaining_bytes := remaining_bytes - size - 1024) < 0:
                return
            yield chunk_id, (content := file.read(size))
            rf64_data_size = (
                int.from_bytes(content[8:16], "little") if chunk_id == b"ds64" else rf64_data_size
            )
        offset = file.seek(offset + header_size + size + -size % framing.alignment)


def _seek_flac_comments(file: BinaryIO) -> int:
    """Position `file` at the content of its comment block, and return the size, or 0 if none."""
    file.seek(4)
    while len(header := file.read(4)) == 4:
        size = int.from_bytes(header[1:], "big")
        if header[0] % FLAC_LAST_BLOCK_FLAG == FLAC_COMMENT_TYPE:
            return size
        if header[0] >= FLAC_LAST_BLOCK_FLAG:
            break
        file.seek(size, os.SEEK_CUR)
    return 0


def write_metadata(path: Path, metadata: AudioMetadata, container: str) -> None:
    """Write the chunks into a file that libsndfile has finished, and make it reproducible."""
    chunks = metadata.chunks if container == metadata.container else ()
    with path.open("r+b") as file:
        if container == "FLAC" and (comments := metadata.build_flac_comments()):
            padding = bytes(_seek_flac_comments(file) - len(comments) - 4)
            file.seek(-4, os.SEEK_CUR)
            padding_type = FLAC_PADDING_TYPE | file.read(1)[0] & FLAC_LAST_BLOCK_FLAG
            file.seek(-1, os.SEEK_CUR)
            for block_type, block in ((FLAC_COMMENT_TYPE, comments), (padding_type, padding)):
                file.write(bytes([block_type]) + len(block).to_bytes(3, "big") + block)
        if container in CHUNK_FRAMINGS:
            framing = CHUNK_FRAMINGS[container]
            for chunk_id, content in _iter_chunks(file, framing):
                # Zero the timestamp that follows the version field.
                if chunk_id == b"PEAK":
                    file.seek(4 - len(content), os.SEEK_CUR)
                    file.write(bytes(4))
            file.seek(0, os.SEEK_END)
            for chunk_id, content in chunks:
                file.write(struct.pack(framing.header_format, chunk_id, len(content)) + content)
                file.write(bytes(-len(content) % framing.alignment))
            if chunks and container != "CAF":
                size = file.tell() - 8
                file.seek(4)
                file.write(struct.pack(f"{framing.header_format[0]}I", size))
