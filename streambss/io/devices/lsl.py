"""Lab Streaming Layer streams as a source and a sink of blocks."""

import math
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from streambss.block import Array, Block
from streambss.errors import DeviceError, InputError, import_optional
from streambss.io.columns import CLOCK, CODES, find_companions
from streambss.io.devices.capture import POLL_INTERVAL_SECONDS, PolledCapture, create_template
from streambss.io.encoder import OutputKind
from streambss.io.layout import BlockSchema, plan_columns
from streambss.io.reader import FormatReader
from streambss.io.recording import ChannelPick

# pylsl recommends 1 s for discovering all streams. Several attempts allow for a busy network.
RESOLVE_SECONDS = 1.0
RESOLVE_ATTEMPT_COUNT = 5
# Delay before closing an outlet, which discards the samples that it has not yet sent.
LINGER_SECONDS = 0.5
# Capacity of liblsl's buffer for a stalled consumer. Its default is six minutes.
MAX_BUFFERED_SECONDS = 30
# Duration of the first samples, which are used to classify the channels and then delivered.
PREVIEW_SECONDS = 1.0
# Maximum number of samples in one pull from liblsl.
MAX_PULL_SAMPLES = 1024
# The dtype for each of LSL's numeric channel format codes.
DTYPES_BY_CHANNEL_FORMAT = {1: "f4", 2: "f8", 4: "i4", 5: "i2", 6: "i1", 7: "i8"}
# liblsl drops samples in silence, so a dropout shows only as a step in the timestamps. The step
# must exceed twice the stream's jitter, within these limits, and most of one sample period.
DROPOUT_THRESHOLD_LIMITS_SECONDS = (0.02, 0.25)
MIN_DROPOUT_SAMPLES = 0.75
# A sender that has only stalled catches up within this time, so its step is no dropout.
CATCH_UP_SECONDS = 0.25
# A longer step is taken for a reset of the sender's clock.
MAX_DROPOUT_SECONDS = 600


@dataclass(frozen=True)
class LslMetadata:
    """A stream's content type and source id, and each column's type. Column 0 is the timestamp."""

    type: str
    source_id: str
    types: tuple[str, ...]


def _import_pylsl() -> Any:
    try:
        return import_optional("pylsl", "lsl")
    except RuntimeError as error:
        raise DeviceError(f"pylsl cannot load its library: {error}") from error


def resolve_streams() -> list[Any]:
    """Return the `pylsl.StreamInfo` of each stream on the local network."""
    return list(_import_pylsl().resolve_streams(RESOLVE_SECONDS))


def _find_stream(name: str) -> Any:
    """Return the `pylsl.StreamInfo` of the one stream whose name or source id is `name`."""
    for _ in range(RESOLVE_ATTEMPT_COUNT):
        available = resolve_streams()
        matches = [info for info in available if name in (info.name(), info.source_id())]
        if len(matches) == 1:
            return matches[0]
        if matches:
            ids = ", ".join(f"{info.source_id()!r} on {info.hostname()}" for info in matches)
            raise DeviceError(f"several LSL streams are named {name!r}; give a source id: {ids}")
    available_names = ", ".join(sorted(repr(info.name()) for info in available)) or "none"
    raise DeviceError(f"no LSL stream is named {name!r}; the streams found are: {available_names}")


def _read_channel_field(info: Any, field: str) -> list[str]:
    """Return the value of `field` for each channel in the stream's XML description."""
    # For an incomplete description, pylsl's getters print to stdout and return the wrong count.
    values = []
    channel = info.desc().child("channels").child("channel")
    for _ in range(info.channel_count()):
        values.append(channel.child_value(field))
        channel = channel.next_sibling("channel")
    return values


def _is_audio_stream(info: Any) -> bool:
    return bool(info.type().casefold() == "audio")


def _describe_stream(info: Any, preview: Array) -> FormatReader:
    """Return a reader that describes the stream's columns, classified from `preview`."""
    labels, types, units = (_read_channel_field(info, field) for field in ("label", "type", "unit"))
    # Drivers identify a trigger or status channel by its label or by its type.
    hints = [
        channel_type if CODES.fullmatch(channel_type) else name
        for name, channel_type in zip(labels, types, strict=True)
    ]
    companions = find_companions([preview[:, 1:]], hints)
    reader = FormatReader()
    reader.column_count = len(labels) + 1
    reader.companions = {0: CLOCK} | {index + 1: reason for index, reason in companions.items()}
    reader.names = (
        "time",
        *(label or f"channel {index + 1}" for index, label in enumerate(labels)),
    )
    reader.units = ("s", *units)
    reader.sensor_types = ("", *map(str.lower, types))
    reader.samplerate = info.nominal_srate()
    reader.is_audio = _is_audio_stream(info)
    reader.metadata = LslMetadata(info.type(), info.source_id(), ("", *types))
    return reader


class LslInlet(PolledCapture):
    """A live source for the LSL stream whose name or source id is `name`.

    The first column of `Block.carried` holds timestamps on this machine's LSL clock, and the
    channels that are not signals follow it. Integer audio is scaled to a full scale of 1. `pick`
    and `carry_unpicked` are as for `read`. Lost samples are counted in `lost`, and delivered as
    rows of NaN, or of zeros for audio, so that later samples keep their indices.
    """

    # Sensors have low rates and may send in bursts, and lost samples matter more than latency.
    max_queue_seconds = timeout_seconds = 10.0

    def __init__(
        self,
        name: str,
        *,
        duration: float | None = None,
        pick: ChannelPick = None,
        carry_unpicked: bool = False,
    ) -> None:
        pylsl = _import_pylsl()
        resolved = _find_stream(name)
        label = f"the LSL stream {name!r}"
        if resolved.channel_format() == pylsl.cf_string or not resolved.nominal_srate():
            raise InputError(f"{label} holds events or text, not samples at a regular rate")
        # With recover=True, a disconnected stream would return empty chunks indefinitely.
        self._inlet = pylsl.StreamInlet(
            resolved, MAX_BUFFERED_SECONDS, recover=False, processing_flags=pylsl.proc_clocksync
        )
        self._lsl_errors = (pylsl.util.LostError, pylsl.util.TimeoutError)
        self._buffer = np.empty(
            (MAX_PULL_SAMPLES, resolved.channel_count()),
            DTYPES_BY_CHANNEL_FORMAT[resolved.channel_format()],
        )
        is_integer_audio = _is_audio_stream(resolved) and self._buffer.dtype.kind == "i"
        self._scale = 2.0 ** (1 - 8 * self._buffer.itemsize) if is_integer_audio else 1.0
        try:
            info = self._inlet.info(self.timeout_seconds)
            # The first estimate of the clock offset is slow, so compute it before samples arrive.
            self._inlet.time_correction(self.timeout_seconds)
            self._preview = np.empty((0, 1 + resolved.channel_count()))
            if not _is_audio_stream(resolved):
                self._inlet.open_stream(self.timeout_seconds)
                self._preview = self._pull_period(PREVIEW_SECONDS, resolved.nominal_srate())
        except self._lsl_errors as error:
            raise DeviceError(
                f"{label} does not respond; check the firewall of its host"
            ) from error
        reader = _describe_stream(info, self._preview)
        dtype = np.float32 if resolved.channel_format() == pylsl.cf_float32 else np.float64
        super().__init__(label, create_template(reader, dtype, pick, carry_unpicked), duration)
        if 0 in self.origin.header.channels:
            raise InputError(f"cannot pick the timestamps of {label}; pick only its channels")
        self._jitter_seconds = 0.0
        self._last_timestamp: float | None = None
        # The index and timestamp of the last sample delivered, and the block that follows a gap.
        self._last_delivered: tuple[int, float | None] = (-1, None)
        self._postponed_block: Block | None = None

    def _pull_rows(self) -> Array:
        """Wait up to one poll interval, and return the available rows with timestamps first."""
        _, timestamps = self._inlet.pull_chunk(POLL_INTERVAL_SECONDS, 1, self._buffer[:1])
        if len(timestamps):
            timestamps = [
                *timestamps,
                *self._inlet.pull_chunk(0.0, MAX_PULL_SAMPLES - 1, self._buffer[1:])[1],
            ]
        return np.column_stack([timestamps, self._buffer[: len(timestamps)] * self._scale])

    def _pull_period(self, seconds: float, rate: float) -> Array:
        """Return the rows that arrive within `seconds`, up to about that duration at `rate`."""
        chunks = [np.empty((0, 1 + self._buffer.shape[1]))]
        row_count = 0
        deadline = time.monotonic() + seconds
        while row_count < seconds * rate and time.monotonic() < deadline:
            chunks.append(self._pull_rows())
            row_count += len(chunks[-1])
        return np.concatenate(chunks)

    def _produce_samples(self) -> None:
        try:
            self._enqueue_with_dropouts(self._preview)
            self._inlet.open_stream(self.timeout_seconds)
            while not self._is_stopped:
                self._enqueue_with_dropouts(self._pull_rows())
        except self._lsl_errors as error:
            raise DeviceError(
                f"{self.name} has gone: its program exited or the network failed"
            ) from error
        finally:
            self._inlet.close_stream()

    def _enqueue_with_dropouts(self, rows: Array) -> None:
        """Queue `rows`, and count as dropped the samples that their timestamps skip."""
        if not len(rows):
            return
        dropped_counts = self._count_dropped_samples(rows[:, 0])
        if dropped_counts.any():
            # If the stream has gone, the next pull raises again, after these rows are queued.
            with suppress(*self._lsl_errors):
                rows = np.vstack([rows, self._pull_period(CATCH_UP_SECONDS, math.inf)])
            dropped_counts = self._count_dropped_samples(rows[:, 0])
        self._last_timestamp = rows[-1, 0]
        for start, stop in pairwise([0, *np.flatnonzero(dropped_counts[1:]) + 1, len(rows)]):
            self._enqueue_rows(rows[start:stop], dropped_counts[start])

    def _count_dropped_samples(self, timestamps: Array) -> Array:
        """Return the number of samples that are missing before each of `timestamps`."""
        period = 1 / self.samplerate
        previous = timestamps[0] - period if self._last_timestamp is None else self._last_timestamp
        lags = np.append(previous, timestamps) - period * np.arange(len(timestamps) + 1)
        self._jitter_seconds = max(self._jitter_seconds, -np.diff(lags).min())
        threshold = np.clip(2 * self._jitter_seconds, *DROPOUT_THRESHOLD_LIMITS_SECONDS)
        # Only an increase in the lag that all later samples share is a dropout.
        steps = np.diff(np.minimum.accumulate(lags[::-1])[::-1])
        is_dropout = steps > max(threshold, MIN_DROPOUT_SAMPLES * period)
        return np.where(
            is_dropout & (steps < MAX_DROPOUT_SECONDS), np.rint(steps / period), 0
        ).astype(int)

    def _dequeue_block(self) -> Block | None:
        """Like the base method, but fill each skipped range of indices with a gap."""
        block, self._postponed_block = self._postponed_block, None
        if block is None and (block := super()._dequeue_block()) is None:
            return None
        assert block.carried is not None
        last_index, last_timestamp = self._last_delivered
        if missing_count := block.start - last_index - 1:
            self._postponed_block, end_timestamp = block, block.carried[0, 0]
            if last_timestamp is None:
                last_timestamp = end_timestamp - (missing_count + 1) / self.samplerate
            indices = np.arange(last_index + 1, block.start)[:MAX_PULL_SAMPLES]
            carried = np.full((len(indices), block.carried.shape[1]), np.nan)
            carried[:, 0] = np.interp(
                indices, (last_index, block.start), (last_timestamp, end_timestamp)
            )
            fill_value = 0 if self.origin.is_audio else np.nan
            data = np.full((len(indices), self.channels), fill_value, block.data.dtype)
            block = replace(block, data=data, start=last_index + 1, carried=carried)
        self._last_delivered = (block.start + len(block) - 1, np.asarray(block.carried)[-1, 0])
        return block


class LslOutlet:
    """Publishes blocks shaped like `template` to the local network, until `close`.

    The columns are those of a file of the same `kind`. Timestamps from an `LslInlet` are kept;
    other samples are stamped with their capture time.
    """

    def __init__(self, name: str, template: Block, kind: OutputKind) -> None:
        if not name:
            raise InputError("the name of an LSL output stream must not be empty")
        pylsl = _import_pylsl()
        header = template.origin.header
        metadata = header.metadata if isinstance(header.metadata, LslMetadata) else None
        columns = plan_columns(BlockSchema.from_block(template, kind, None), header)
        self._timestamp_column = next(
            (column for column in columns if metadata and column.input_index == 0), None
        )
        # A table's timestamps and labels are carried as text, which a numeric stream cannot hold.
        is_carried_text = template.carried is not None and template.carried.dtype == object
        self._columns = [
            column
            for column in columns
            if column is not self._timestamp_column
            and not (is_carried_text and column.is_companion)
        ]
        if kind != "channels":
            # Put the carried columns last, so that source k is channel k of the stream.
            self._columns.sort(key=lambda column: column.is_carried)
        content_type = metadata.type if metadata and kind == "channels" else "Sources"
        self._dtype, self._samplerate = template.data.dtype, template.samplerate or 1
        channel_format = "float32" if self._dtype == np.float32 else "double64"
        # An inlet that loses its stream reconnects to any other with the same source id.
        source_id = f"streambss {name} on {socket.gethostname()}"
        source_id += f" from {metadata.source_id}" if metadata else ""
        info = pylsl.StreamInfo(
            name,
            "Audio" if template.origin.is_audio else content_type,
            len(self._columns),
            template.samplerate,
            channel_format,
            source_id,
        )
        info.set_channel_labels([column.name for column in self._columns])
        indices = [column.input_index for column in self._columns]
        info.set_channel_units(
            ["" if index is None else header.column_infos[index].unit for index in indices]
        )
        if metadata:
            info.set_channel_types(
                ["" if index is None else metadata.types[index] for index in indices]
            )
        self._clock_offset = pylsl.local_clock() - time.monotonic()
        try:
            self._outlet = pylsl.StreamOutlet(info, max_buffered=MAX_BUFFERED_SECONDS)
        except RuntimeError as error:
            raise DeviceError(f"cannot publish the LSL stream {name!r}: {error}") from error

    def append(self, block: Block, start_time: float) -> None:
        """Send a block of a stream whose sample 0 was captured at `time.monotonic` `start_time`."""
        if not len(block):
            return
        # liblsl takes a single timestamp as that of the last sample.
        last_seconds = (block.start + len(block) - 1) / self._samplerate
        rows = np.column_stack([column.get_values(block) for column in self._columns])
        timestamps = (
            self._timestamp_column.get_values(block).tolist()
            if self._timestamp_column
            else start_time + self._clock_offset + last_seconds
        )
        self._outlet.push_chunk(rows.astype(self._dtype), timestamps)

    def close(self) -> None:
        if self._outlet.have_consumers():
            time.sleep(LINGER_SECONDS)
        del self._outlet
