"""Reading the audio tracks of phone and camera files, through PyAV."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from streambss.block import Array
from streambss.errors import FileError, InputError, import_optional, wrap_file_errors
from streambss.io.formats.audio_metadata import AudioFormat, AudioMetadata
from streambss.io.formats.raw import get_float_dtype
from streambss.io.multi_file import MultiFileReader
from streambss.io.reader import FormatReader, rechunk_rows, warn_input, warn_truncated

# The demuxer for each extension. Forcing it stops FFmpeg from treating a file as a playlist.
DEMUXERS = dict.fromkeys(("m4a", "m4b", "mp4", "m4v", "mov", "3gp"), "mov")
DEMUXERS |= dict.fromkeys(("mkv", "mka", "webm"), "matroska")
DEMUXERS |= {"aac": "aac", "avi": "avi", "mxf": "mxf", "mts": "mpegts", "m2ts": "mpegts"}
# FFmpeg's names for the bits of a WAV channel mask, from the least significant.
SPEAKER_NAMES = "FL FR FC LFE BL BR FLC FRC BC SL SR TC TFL TFC TFR TBL TBC TBR"
# Containers round their timestamps to this at most. A larger step is a dropout.
TIMESTAMP_ROUNDING_SECONDS = 0.002
MIN_DROPOUT_SECONDS = 0.005
# A dropout delays all later timestamps, whereas jitter ends within this many frames.
LOOKAHEAD_FRAME_COUNT = 8
# The timestamps may drift this far from the sample count before silence corrects it. The declared
# duration may exceed the actual one by as much, as it can include the encoder delay.
MAX_DRIFT_SECONDS = 0.1
# A longer jump is taken for a damaged timestamp.
MAX_DROPOUT_SECONDS = 3600


def open_media(path: Path, format: str) -> FormatReader:
    """Open the audio tracks that have the default track's sample rate, as one recording."""
    av = import_optional("av", "media")
    with (
        wrap_file_errors(f"read {path}", av.FFmpegError),
        _open_container(path, format) as container,
    ):
        streams = [stream for stream in container.streams.audio if stream.cctx and stream.cctx.rate]
        if not streams:
            raise InputError(f"{path} has no audio track that can be decoded")
        default = max(streams, key=lambda each: av.stream.Disposition.default in each.disposition)
        tracks = [
            MediaTrackReader(path, format, stream)
            for stream in streams
            if stream.cctx.rate == default.cctx.rate
        ]
        if len(tracks) < len(streams):
            warn_input(
                f"{path} has {len(streams)} audio tracks, of which only the {len(tracks)} at "
                f"{default.cctx.rate} Hz are read; pipe it through ffmpeg to read another"
            )
        file_start = max((container.start_time or 0) / av.time_base, 0)
    first_frames = (frame for track in tracks for frame in islice(track.iter_frames(), 1))
    audio_start = min((frame.time or 0 for frame in first_frames), default=0)
    # A start time that is negative or just before the audio is the delay of its encoder.
    is_delayed = audio_start - file_start > MIN_DROPOUT_SECONDS
    for track in tracks:
        track.start_seconds = file_start if is_delayed else audio_start
    return MultiFileReader(tracks) if len(tracks) > 1 else tracks[0]


def _open_container(path: Path, format: str) -> Any:
    """Open `path` with PyAV. It must be a `Path`: a string with a colon is parsed as a URL."""
    return import_optional("av", "media").open(path, format=DEMUXERS[format])


def _get_declared_end(stream: Any) -> float:
    """Return the declared end time in seconds, or 0. Matroska has it only in a tag."""
    if match := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3])
    return float(((stream.start_time or 0) + (stream.duration or 0)) * stream.time_base)


def _choose_gap_length(total_lag: int, lag_increase: int, frame: Any) -> int:
    """Return the samples of silence to insert before `frame`, whose timestamp lags `total_lag`."""
    length = (
        total_lag if total_lag > MAX_DRIFT_SECONDS * frame.rate else min(total_lag, lag_increase)
    )
    if length <= MIN_DROPOUT_SECONDS * frame.rate:
        return 0
    # Usually whole packets are lost, which gives the exact length despite rounded timestamps.
    packets_length: int = round(length / frame.samples) * frame.samples
    is_whole = abs(packets_length - length) < TIMESTAMP_ROUNDING_SECONDS * frame.rate
    return packets_length if is_whole else length


class MediaTrackReader(FormatReader):
    """Reads one audio track of a media file, from time `start_seconds` on the file's clock."""

    is_audio = True
    seekable = False
    start_seconds = 0.0

    def __init__(self, path: Path, format: str, stream: Any) -> None:
        self.path = path
        self.paths = (path,)
        self.format = format
        self.stream_index = stream.index
        codec = stream.cctx
        self.column_count = codec.channels
        self.samplerate = codec.rate
        subtype = {"u8": "PCM_16", "s16": "PCM_16", "s32": "PCM_24"}.get(codec.format.packed.name)
        if codec.name.startswith("pcm_s32"):
            subtype = "PCM_32"
        bits = {name: bit for bit, name in enumerate(SPEAKER_NAMES.split())}
        speakers = tuple(bits[each.name] for each in codec.layout.channels if each.name in bits)
        metadata = AudioMetadata(speakers=speakers if len(speakers) == codec.channels > 2 else ())
        self.metadata = AudioFormat(subtype or "FLOAT", self.column_count, metadata)
        # The duration of a raw AAC stream is only an estimate from its bit rate.
        self._end_seconds = 0 if format == "aac" else _get_declared_end(stream)

    def iter_rows(self, start: int, chunk_size: int) -> Iterator[Array]:
        return rechunk_rows(self._iter_decoded_rows(chunk_size), chunk_size)

    def iter_frames(self) -> Iterator[Any]:
        """Yield the track's frames, without those of damaged packets."""
        av = import_optional("av", "media")
        with (
            wrap_file_errors(f"read {self.path}", av.FFmpegError),
            _open_container(self.path, self.format) as container,
        ):
            for packet in container.demux(container.streams[self.stream_index]):
                try:
                    yield from packet.decode()
                except av.InvalidDataError:
                    warn_input(f"{self.path} has damaged audio packets, which are skipped")

    def _iter_lagged_frames(self, rate: float) -> Iterator[tuple[Any, int]]:
        """Yield each frame, and the least lag in samples of its and the next few timestamps."""
        pending = deque[tuple[Any, int]]()

        def pop_frame() -> tuple[Any, int]:
            least_lag = min(lag for _, lag in pending)
            return pending.popleft()[0], least_lag

        sample_count = lag = 0
        for frame in self.iter_frames():
            if frame.time is not None:
                lag = round((frame.time - self.start_seconds) * rate) - sample_count
            sample_count += frame.samples
            pending.append((frame, lag))
            if len(pending) > LOOKAHEAD_FRAME_COUNT:
                yield pop_frame()
        while pending:
            yield pop_frame()

    def _iter_decoded_rows(self, chunk_size: int) -> Iterator[Array]:
        """Yield the samples of each frame, with silence before the first and in each dropout."""
        rate = float(self.samplerate or 0)
        sample_count = silence_count = missing_count = previous_lag = 0
        for frame, lag in self._iter_lagged_frames(rate):
            if (frame.rate, frame.layout.nb_channels) != (rate, self.column_count):
                raise FileError(
                    f"{self.path} changes to {frame.layout.nb_channels} channels at {frame.rate} "
                    f"Hz; expected {self.column_count} channels at {rate:g} Hz throughout"
                )
            gap_length = lag - silence_count
            if gap_length > MAX_DROPOUT_SECONDS * rate:
                raise FileError(
                    f"the timestamps of {self.path} jump by {gap_length / rate:,.0f} s at "
                    f"{sample_count / rate:,.1f} s, and the limit is {MAX_DROPOUT_SECONDS:,} s; "
                    "pipe it through ffmpeg to read its samples without their times"
                )
            if sample_count:
                gap_length = _choose_gap_length(gap_length, lag - previous_lag, frame)
            gap_length, previous_lag = max(gap_length, 0), lag
            for offset in range(0, gap_length, chunk_size):
                yield np.zeros(
                    (min(chunk_size, gap_length - offset), self.column_count), np.float32
                )
            yield self._convert_frame(frame)
            missing_count += gap_length if sample_count else 0
            silence_count += gap_length
            sample_count += gap_length + frame.samples
        if missing_count:
            warn_input(
                f"{self.path} lacks {missing_count / rate:.3f} s of audio, which is read as silence"
            )
        declared_length = round((self._end_seconds - self.start_seconds) * rate)
        if declared_length - sample_count > MAX_DRIFT_SECONDS * rate:
            warn_truncated(self.path, sample_count, declared_length)

    def _convert_frame(self, frame: Any) -> Array:
        """Return a frame's samples as floats of shape (samples, channels), with full scale 1."""
        values = frame.to_ndarray()
        values = values.T if frame.format.is_planar else values.reshape(-1, self.column_count)
        if values.dtype.kind != "f":
            values = values / 2.0 ** (8 * values.itemsize - 1) - (values.dtype.kind == "u")
        return np.asarray(values, get_float_dtype(self.metadata.subtype))
