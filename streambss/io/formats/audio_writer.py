"""Writing audio files at a level that is audible and does not clip."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import soundfile

from streambss.block import Array, Block, find_gaps
from streambss.errors import InputError, wrap_file_errors
from streambss.io.encoder import Encoder, OutputLayout, OutputTotals, pack_integers
from streambss.io.formats import clicks, wav
from streambss.io.formats.audio import encode_path
from streambss.io.formats.audio_metadata import AudioFormat, AudioMetadata, write_metadata
from streambss.io.formats.raw import get_float_dtype
from streambss.io.formats.wav import BYTES_PER_SAMPLE
from streambss.io.recording import BLOCK_VALUE_COUNT

CONTAINERS = {name.lower(): name for name in soundfile.available_formats()} | {
    "aif": "AIFF",
    "bw64": "RF64",
    "bwf": "WAV",
    "oga": "OGG",
    "opus": "OGG",
    "pcm": "RAW",
}
# SD2 consists of two files, so it cannot be renamed atomically.
del CONTAINERS["sd2"]
WAV_CONTAINERS = ("WAV", "WAVEX", "RF64")
# These containers store sizes in at most 32 bits, and have no 64-bit variant such as RF64.
SIZE_LIMITED_CONTAINERS = set(CONTAINERS.values()) - {
    *WAV_CONTAINERS,
    "W64",
    "CAF",
    "AU",
    "RAW",
    "FLAC",
}
FLOAT_SUBTYPES = ("FLOAT", "DOUBLE")
# Vorbis and Opus treat these channel counts as surround sound, and low-pass one channel (LFE).
SURROUND_CHANNEL_COUNTS = {"VORBIS": (6,), "OPUS": (6, 7, 8)}
# From 0 (best quality) to 1. At libsndfile's default, Vorbis and Opus couple two sources as a
# stereo pair, and mix their high frequencies.
OGG_COMPRESSION_LEVEL = 0.2
# Maps unit variance to -24 dBFS, the level of broadcast speech. Peaks up to 16 then fit, so most
# files need no second pass, and a power of two causes no rounding.
SOURCE_GAIN = 1 / 16
# Target of peak normalisation: -1 dBFS, which leaves headroom for resampling.
TARGET_PEAK_AMPLITUDE = 0.89
# A signal whose peak spans fewer quantisation steps than this is lost to rounding.
MIN_PEAK_STEPS = 32


def _count_quantisation_steps(subtype: str) -> float:
    """Return the quantisation steps from zero to full scale. Codecs receive 16-bit samples."""
    if subtype in FLOAT_SUBTYPES:
        return math.inf
    return float(2 ** (8 * BYTES_PER_SAMPLE[subtype] - 1 if subtype.startswith("PCM") else 15))


def _get_initial_gain(totals: OutputTotals) -> float:
    """Return the scale factor from the appended samples to those in the partial file."""
    return SOURCE_GAIN if totals.kind == "sources" else 1.0


class AudioEncoder(Encoder):
    """Encodes audio. The partial file is a float WAV, or headerless floats for raw float output."""

    def __init__(self, layout: OutputLayout) -> None:
        super().__init__(layout)
        self.container = CONTAINERS[layout.format]
        channel_count = len(self.columns)
        is_raw = self.container == "RAW"
        self.samplerate = 1 if is_raw else max(1, round(layout.get_samplerate()))
        input_format = layout.get_metadata(AudioFormat)
        self.input_subtype = input_format.subtype if input_format else None
        input_indices = [column.input_index for column in self.columns]
        has_same_channels = bool(
            input_format and input_indices == list(range(input_format.channels))
        )
        metadata = input_format.audio_metadata if input_format else AudioMetadata()
        self.audio_metadata = metadata.adapt_to_output(layout.start, has_same_channels)
        # The container whose metadata is written: RF64 and WAVEX hold that of a WAV.
        self.family = "WAV" if self.container in WAV_CONTAINERS else self.container
        if order := self.audio_metadata.get_channel_order(self.family):
            self.columns = [self.columns[index] for index in order]
        self.subtype = layout.subtype or self._choose_subtype()
        self.dtype = np.dtype(get_float_dtype(self.subtype)).newbyteorder("<")
        is_direct = self.container in ("WAV", "RAW") and self.subtype in FLOAT_SUBTYPES
        self.spool_suffix = None if is_direct else ".wav"
        self._is_headerless = is_raw and is_direct
        is_surround_copy = has_same_channels and self.input_subtype == self.subtype
        if channel_count in SURROUND_CHANNEL_COUNTS.get(self.subtype, ()) and not is_surround_copy:
            raise InputError(
                f"Ogg treats {channel_count} channels as surround sound, and would low-pass one "
                "of them; write one file for each with --split (split=True in Python), or write "
                "FLAC or WAV"
            )
        try:
            with self._open_soundfile(io.BytesIO(), self.container) as probe:
                probe.write(np.zeros((1, channel_count)))
        except (soundfile.SoundFileError, ValueError, AssertionError) as error:
            raise InputError(
                f"{self.container} cannot hold {channel_count} channels of {self.subtype} at "
                f"{self.samplerate} Hz; write a WAV, or one file for each source with --split, or "
                "choose a subtype from "
                f"{', '.join(soundfile.available_subtypes(self.container))}"
            ) from error

    def _choose_subtype(self) -> str:
        """Return the first preferred subtype that the container supports."""
        preferred = ["OPUS"] if self.layout.format == "opus" else []
        if self.input_subtype and self.layout.kind == "channels":
            preferred.append(self.input_subtype)
        if (
            self.input_subtype
            and self.layout.kind == "auto"
            and get_float_dtype(self.input_subtype) == "float64"
        ):
            preferred.append("DOUBLE")
        preferred += ["FLOAT", "PCM_24", soundfile.default_subtype(self.container)]
        # libsndfile lists MP3 inside WAV, but cannot write it.
        usable = (name for name in preferred if "MPEG" not in name or self.container == "MP3")
        return next(name for name in usable if soundfile.check_format(self.container, name))

    def build_header(self, row_count: int | None) -> bytes:
        subtype = "FLOAT" if self.dtype.itemsize == 4 else "DOUBLE"
        return (
            b""
            if self._is_headerless
            else self._build_wav_header(row_count, subtype, reserve_rf64=True)
        )

    def _build_wav_header(
        self,
        row_count: int | None,
        subtype: str,
        *,
        reserve_rf64: bool = False,
        is_rf64: bool = False,
    ) -> bytes:
        metadata = self.audio_metadata
        return wav.build_header(
            row_count,
            len(self.columns),
            self.samplerate,
            subtype,
            channel_mask=sum(1 << speaker for speaker in metadata.speakers),
            guid_suffix=metadata.guid_suffix,
            chunks=metadata.chunks if metadata.container == "WAV" else (),
            reserve_rf64=reserve_rf64,
            is_rf64=is_rf64,
        )

    def encode_block(self, block: Block, totals: OutputTotals) -> Array:
        rows = self.gather_columns(block)
        peak = max(float(rows.max()), -float(rows.min()))
        if not math.isfinite(peak):
            is_gap = find_gaps(rows, block.origin.gaps, totals.row_count)
            rows = np.where(is_gap[:, None], 0, rows)
            peak = float(np.abs(rows).max())
            totals.unrepresentable_count += int(is_gap.sum())
        if peak > (max_value := float(np.finfo(self.dtype).max)):
            rows = rows.clip(-max_value, max_value)
            peak = max_value
        row_bytes = len(self.columns) * BYTES_PER_SAMPLE.get(self.subtype, 0)
        data_bytes = (totals.row_count + len(rows)) * row_bytes
        if self.container in SIZE_LIMITED_CONTAINERS and data_bytes > wav.MAX_RIFF_BYTES:
            raise InputError(f"{self.container} cannot hold more than 4 GiB; write a WAV")
        totals.peak = max(totals.peak, peak)
        scaled = rows if _get_initial_gain(totals) == 1 else rows * _get_initial_gain(totals)
        return np.ascontiguousarray(scaled, self.dtype)

    def measure_levels(self, partial_paths: Sequence[Path], totals: OutputTotals) -> None:
        """If the gain depends on the peak, measure the peak without clicks, and count them."""
        initial_gain = _get_initial_gain(totals)
        may_be_too_quiet = totals.kind != "sources" and self._loses_resolution(totals)
        totals.signal_peak = totals.peak
        totals.limited_count = 0
        if self._is_float_passthrough(totals) or not (
            may_be_too_quiet or totals.peak * initial_gain > 1
        ):
            return
        chunk_size = clicks.FRAME_SAMPLES * max(
            1, BLOCK_VALUE_COUNT // (clicks.FRAME_SAMPLES * len(self.columns) * len(partial_paths))
        )
        streams = [self.iter_partial_rows(path, chunk_size) for path in partial_paths]
        totals.signal_peak = clicks.measure_signal_peak(streams) / initial_gain
        if totals.signal_peak == float(np.finfo(self.dtype).max):
            raise InputError(
                f"the samples reach {totals.peak:.3g}, which is too large for an audio file"
            )
        if totals.peak * self.compute_gain(totals) > 1:
            streams = [self.iter_partial_rows(path, chunk_size) for path in partial_paths]
            totals.limited_count = clicks.count_rows_above(
                initial_gain / self.compute_gain(totals), streams
            )

    def _is_float_passthrough(self, totals: OutputTotals) -> bool:
        """Return True if float input goes to float output, which may exceed full scale."""
        is_float = self.input_subtype in FLOAT_SUBTYPES and self.subtype in FLOAT_SUBTYPES
        return is_float and totals.kind in ("auto", "channels")

    def _loses_resolution(self, totals: OutputTotals) -> bool:
        """Return True if the output subtype has a lower resolution than the input."""
        input_subtype = (
            self.input_subtype if self.input_subtype and totals.kind != "sources" else "FLOAT"
        )
        return _count_quantisation_steps(input_subtype) > _count_quantisation_steps(self.subtype)

    def compute_gain(self, totals: OutputTotals) -> float:
        peak = totals.peak if totals.signal_peak is None else totals.signal_peak
        level = peak * _get_initial_gain(totals)
        if self._is_float_passthrough(totals):
            return 1.0
        if level > 1 or (
            self._loses_resolution(totals)
            and 0 < level * _count_quantisation_steps(self.subtype) < MIN_PEAK_STEPS
        ):
            return TARGET_PEAK_AMPLITUDE / peak
        return _get_initial_gain(totals)

    def is_partial_final(self, totals: OutputTotals) -> bool:
        is_unchanged = (
            self.compute_gain(totals) == _get_initial_gain(totals) and not totals.limited_count
        )
        return self.spool_suffix is None and is_unchanged

    def convert_partial(self, partial_path: Path, target: Path, totals: OutputTotals) -> None:
        # soundfile reports a short write, as on a full disk, by a bare assertion.
        with wrap_file_errors(
            "finish the output (is the disk full?)", AssertionError, RuntimeError
        ):
            chunks = self._iter_scaled_rows(partial_path, totals)
            if self.family == "WAV" and self.subtype in BYTES_PER_SAMPLE:
                self._write_wav(target, chunks, totals.row_count)
            else:
                self._write_with_soundfile(target, chunks)

    def _iter_scaled_rows(self, partial_path: Path, totals: OutputTotals) -> Iterator[Array]:
        """Yield the rows of the partial file, scaled, limited and quantised for the output."""
        factor = self.compute_gain(totals) / _get_initial_gain(totals)
        steps = _count_quantisation_steps(self.subtype)
        for rows in self.iter_partial_rows(partial_path):
            with np.errstate(over="ignore"):
                rows *= factor
            if totals.limited_count:
                np.clip(rows, -1, 1, out=rows)
            # libsndfile rounds down, which would add a DC offset.
            yield np.rint(rows * steps) / steps if "PCM" in self.subtype else rows

    def _write_wav(self, target: Path, chunks: Iterator[Array], row_count: int) -> None:
        with target.open("wb") as file:
            file.write(
                self._build_wav_header(row_count, self.subtype, is_rf64=self.container == "RF64")
            )
            for rows in chunks:
                file.write(self._encode_wav_samples(rows))
            file.write(bytes(file.tell() % 2))

    def _encode_wav_samples(self, rows: Array) -> memoryview:
        """Encode `rows` for a WAV. For 16 and 24 bits, numpy is much faster than libsndfile."""
        if self.subtype in ("PCM_16", "PCM_24"):
            steps = _count_quantisation_steps(self.subtype)
            integers = np.minimum(rows * steps, steps - 1)
            return pack_integers(integers, BYTES_PER_SAMPLE[self.subtype]).data
        with self._open_soundfile(samples := io.BytesIO(), "RAW") as encoder:
            encoder.write(rows)
        return samples.getbuffer()

    def _write_with_soundfile(self, target: Path, chunks: Iterator[Array]) -> None:
        with self._open_soundfile(encode_path(target), self.container) as file:
            for name, text in self.audio_metadata.get_soundfile_tags(self.family).items():
                with suppress(soundfile.SoundFileError):  # Not every container has every tag.
                    setattr(file, name, text)
            for rows in chunks:
                file.write(rows)
        # libsndfile ignores write errors when it closes a file, so test that the disk is not full.
        with target.open("ab") as appended:
            size = appended.tell()
            appended.write(bytes(1 << 13))
            appended.truncate(size)
        write_metadata(target, self.audio_metadata, self.family)

    def get_warnings(self, totals: OutputTotals, gain: float) -> list[str]:
        messages = []
        if totals.unrepresentable_count:
            messages.append("audio files cannot hold gaps (NaN), so they are written as silence")
        if gain != 1 and totals.kind != "sources":
            messages.append(
                f"the samples are scaled by {gain:.6g} to fit the range of the audio format"
            )
        if totals.limited_count:
            count_text = f"{totals.limited_count:,} sample{'s' * (totals.limited_count != 1)}"
            messages.append(
                f"clicks far above the signal's peak are limited to full scale in {count_text}"
            )
        if gain != self.compute_gain(totals):
            messages.append(
                f"the piped floats reach {totals.peak * gain:.3g} times full scale; "
                "attenuate them before converting them to integers"
            )
        if not math.isclose(self.layout.samplerate or 1, self.samplerate) and self.family != "RAW":
            messages.append(
                f"audio files have integer sample rates, so {self.layout.samplerate:.10g} Hz is "
                f"written as {self.samplerate} Hz"
            )
        unsupported = self.audio_metadata.list_unsupported(self.family)
        if unsupported and self.layout.kind == "channels":
            messages.append(
                f"the input's {' and '.join(unsupported)} cannot be kept in {self.container}"
            )
        return messages

    def _open_soundfile(
        self, target: str | bytes | io.BytesIO, container: str
    ) -> soundfile.SoundFile:
        endian = "LITTLE" if container == "RAW" else None
        format_arguments = (self.samplerate, len(self.columns), self.subtype, endian, container)
        compression_level = OGG_COMPRESSION_LEVEL if container == "OGG" else None
        return soundfile.SoundFile(
            target, "w", *format_arguments, compression_level=compression_level
        )
