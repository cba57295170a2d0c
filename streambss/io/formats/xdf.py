"""Reading one stream of an XDF file, the recording format of Lab Streaming Layer, with pyxdf."""

import logging
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from streambss.block import Array
from streambss.errors import InputError, import_optional, wrap_file_errors
from streambss.io.columns import CLOCK, CODES, MARKER
from streambss.io.formats.tabular import ColumnReader, check_loaded_size
from streambss.io.reader import warn_input


class XdfReader(ColumnReader):
    """Reads a numeric stream. The first column holds its synchronised timestamps."""

    def __init__(self, path: Path, stream: str | int | None = None) -> None:
        self.paths = (path,)
        selected = _select_stream(path, _load_streams(path), stream)
        info, self._samples, self._times = (
            selected["info"],
            selected["time_series"],
            selected["time_stamps"],
        )
        self.length, channel_count = self._samples.shape
        self.column_count = channel_count + 1
        labels, types, units = (
            _read_channel_field(info, field, channel_count) for field in ("label", "type", "unit")
        )
        self.names = (
            "time",
            *(label or f"channel {index + 1}" for index, label in enumerate(labels)),
        )
        self.units = ("s", *units)
        self.samplerate = float(info["nominal_srate"][0]) or None
        self.companions = {0: CLOCK} | {
            index + 1: MARKER for index, name in enumerate(types) if CODES.fullmatch(name)
        }
        self.classify_preview()
        # The format declares these as channels, so read them even if none behaves like a signal.
        if len(self.companions) == self.column_count:
            self.companions = {0: CLOCK}

    def iter_columns(self, start: int, chunk_size: int) -> Iterator[list[Array]]:
        for row in range(start, len(self._times), chunk_size):
            yield [self._times[row : row + chunk_size], *self._samples[row : row + chunk_size].T]


def _load_streams(path: Path) -> list[dict[str, Any]]:
    """Load the streams that have samples. pyxdf only logs corruption, so warn of it."""
    pyxdf = import_optional("pyxdf", "xdf")
    check_loaded_size(str(path), path.stat().st_size, "convert the stream to Parquet, EDF or FIF")
    logger, handler = logging.getLogger("pyxdf"), BufferingHandler(capacity=1 << 30)
    handler.setLevel(logging.ERROR)
    logger.addHandler(handler)
    try:
        with wrap_file_errors(f"read {path}", Exception), path.open("rb") as file:
            streams = pyxdf.load_xdf(file)[0]
    finally:
        logger.removeHandler(handler)
    if handler.buffer:
        message = f"{path} is damaged, so samples may be missing: {handler.buffer[0].getMessage()}"
        warn_input(message)
    return [stream for stream in streams if len(stream["time_stamps"])]


def _select_stream(
    path: Path, streams: list[dict[str, Any]], requested: str | int | None
) -> dict[str, Any]:
    """Return the numeric stream with the `requested` name or id, or else the only regular one."""
    numeric = [stream for stream in streams if stream["info"]["channel_format"] != ["string"]]
    if requested is None:
        matches = [
            stream for stream in numeric if float(stream["info"]["nominal_srate"][0])
        ] or numeric
    else:
        matches = [
            stream
            for stream in numeric
            if str(requested) in (*stream["info"]["name"], str(stream["info"]["stream_id"]))
        ]
    if len(matches) != 1:
        condition = "" if requested is None else f" with the name or id {requested!r}"
        raise InputError(
            f"{path} has {len(matches)} numeric streams{condition}; select one by --stream "
            f"(stream= in Python): {_describe_streams(numeric) or 'there are none'}"
        )
    if requested is None and (others := [stream for stream in streams if stream is not matches[0]]):
        message = f"these streams of {path} are not read: {_describe_streams(others)}"
        warn_input(message)
    return matches[0]


def _describe_streams(streams: list[dict[str, Any]]) -> str:
    return ", ".join(
        f"{info['name'][0]!r} (id {info['stream_id']}, {info['channel_count'][0]} channels, "
        f"{float(info['nominal_srate'][0]):g} Hz)"
        for info in (stream["info"] for stream in streams)
    )


def _read_channel_field(info: dict[str, Any], field: str, channel_count: int) -> list[str]:
    """Return one field of each channel's description, which is optional at every level."""
    try:
        values = [
            (channel.get(field) or [""])[0] or ""
            for channel in info["desc"][0]["channels"][0]["channel"]
        ]
    except AttributeError, LookupError, TypeError:
        values = []
    return values if len(values) == channel_count else [""] * channel_count
