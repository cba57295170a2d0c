"""Reading WFDB records, the format of PhysioNet, with wfdb."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from streambss.block import Array
from streambss.errors import InputError, import_optional, wrap_file_errors
from streambss.io.formats.tabular import ColumnReader
from streambss.io.reader import warn_input


class WfdbReader(ColumnReader):
    """Reads the record that a .hea file describes, in physical units."""

    def __init__(self, path: Path) -> None:
        wfdb = import_optional("wfdb", "wfdb")
        # wfdb would take a relative path such as "http://..." for a URL.
        self._header_path = path.absolute()
        with wrap_file_errors(f"read {path} as a WFDB header", Exception):
            header = wfdb.read_header(self._header_path)
            is_single = hasattr(header, "signals")
            segment_paths = (
                []
                if is_single
                else [
                    path.with_name(f"{segment.name}.hea")
                    for segment in header.segments
                    if segment.name != "~"
                ]
            )
            segments = (
                [header]
                if is_single
                else [wfdb.read_header(name.absolute()) for name in segment_paths]
            )
        signals = [signal for segment in segments for signal in segment.signals]
        signal_paths = [
            path.parent / signal.file_name for signal in signals if signal.file_name != "~"
        ]
        self.paths = tuple(dict.fromkeys([path, *segment_paths, *signal_paths]))
        if not header.n_frames:
            raise InputError(f"{path} declares no samples; add their count to its first line")
        if averaged := sorted(
            {str(signal.name) for signal in signals if signal.samples_per_frame > 1}
        ):
            message = f"the signals {averaged} of {path} are averaged down to {header.fs:g} Hz"
            warn_input(message)
        channels = self._read_frames(0, 1).metadata.signals
        self.length, self.samplerate, self.column_count = (
            header.n_frames,
            float(header.fs),
            len(channels),
        )
        self.names = tuple(channel.name or "" for channel in channels)
        self.units = tuple(channel.units or "" for channel in channels)
        self.classify_preview()

    def _read_frames(self, start: int, stop: int) -> Any:
        wfdb = import_optional("wfdb", "wfdb")
        with wrap_file_errors(f"read frames {start} to {stop} of {self.paths[0]}", Exception):
            return wfdb.read_record(self._header_path, layout="uniform", start=start, stop=stop)

    def iter_columns(self, start: int, chunk_size: int) -> Iterator[list[Array]]:
        length = self.length or 0
        for row in range(start, length, chunk_size):
            yield list(self._read_frames(row, min(row + chunk_size, length)).signals.values.T)
