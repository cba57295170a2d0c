"""Base classes for formats that do not declare which of their columns are signals."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streambss.block import Array
from streambss.errors import InputError
from streambss.io.columns import CLOCK, COUNTER, MAX_MARKER_LEVELS, TEXT, find_companions
from streambss.io.formats.samplerate import infer_time_unit, measure_samplerate, parse_seconds
from streambss.io.reader import Chunk, ColumnIndices, FormatReader, warn_input

#: The standard library's module for each extension of a compressed table.
COMPRESSION_MODULES = {"gz": "gzip", "bz2": "bz2", "xz": "lzma", "zst": "compression.zstd"}
#: The limit for formats whose library cannot read a part of a file.
MAX_LOADED_BYTES = 1 << 30
# Columns are classified from the first cells, and from segments spread over the rest.
FIRST_SEGMENT_CELLS, SEGMENT_CELLS, SEGMENT_COUNT, MIN_SEGMENT_ROWS = 80_000, 6000, 12, 32
# The libraries have an overhead for each column in each call, which dominates shorter reads.
MIN_READ_ROWS = 2048
# A shorter pause of a clock is jitter, or a few lost samples.
MIN_BREAK_SECONDS = 1.0
UNIT_PATTERN = re.compile(
    r"[munµμk]?(s|v|a|g|t|hz|m|pa|n)|(milli|micro)?(sec(ond)?|volt|amp(ere)?)s?|min|°?c|%",
    re.IGNORECASE,
)
# Values that loggers and archives write for a missing measurement, in double and single precision.
FILL_MAGNITUDES = np.array(
    [10**digits - offset for digits in range(3, 10) for offset in (1, 0.1, 0.01, 0.001)]
    + [999.25, 88888, 88888.88, 1e20, 1e30, 1e31, 1e32, 9.9e37, 9.91e37, 9.96921e36]
)
FILL_CANDIDATES = np.unique(np.outer([-1, 1], [FILL_MAGNITUDES, FILL_MAGNITUDES.astype("f4")]))


class FillValues:
    """The fill values of each column, judged from the (rows, columns) `preview`."""

    def __init__(self, preview: Array) -> None:
        self._is_fill = np.zeros((preview.shape[1], len(FILL_CANDIDATES)), bool)
        for is_fill, column in zip(self._is_fill, preview.T, strict=True):
            levels, counts = np.unique(column[np.isfinite(column)], return_counts=True)
            is_candidate = np.isin(levels, FILL_CANDIDATES)
            # Among a marker's few values, 999 is a code.
            if len(others := levels[~is_candidate]) > MAX_MARKER_LEVELS:
                # A fill value is far outside the column's range, or far more frequent than any
                # measurement. 999 is also an ordinary 10-bit sample, so it must be in the preview.
                distances = np.abs(FILL_CANDIDATES - np.mean(others[[0, -1]]))
                frequent = levels[counts > 10 * counts[~is_candidate].max()]
                is_fill[:] = (distances > 1.5 * np.ptp(others)) | np.isin(FILL_CANDIDATES, frequent)
                is_fill[FILL_CANDIDATES == 999] &= 999 in levels

    def find_cells(self, values: Array, columns: Sequence[int]) -> tuple[Array, Array]:
        """Return the row and column indices of the fill values in `values`, which has `columns`."""
        rows, indices = np.nonzero(np.abs(values) >= FILL_MAGNITUDES[0])
        candidates = np.searchsorted(FILL_CANDIDATES[:-1], values[rows, indices])
        is_fill = self._is_fill[np.take(columns, indices), candidates]
        is_fill &= FILL_CANDIDATES[candidates] == values[rows, indices]
        return rows[is_fill], indices[is_fill]


class _Clock(NamedTuple):
    column: int
    unit: float | None
    rate: float
    min_break_seconds: float


class TabularReader(FormatReader):
    """Infers companions, fill values, units and the sample rate from segments of a recording."""

    def classify_columns(self, segments: list[Array], texts: Mapping[int, list[list[str]]]) -> None:
        """`segments` have NaN in the text columns, and `texts` has their cells in each segment."""
        names = self.names or ("",) * self.column_count
        declared_units = self.units or ("",) * self.column_count
        self.units = tuple(
            unit or _find_unit(name) for unit, name in zip(declared_units, names, strict=True)
        )
        self.fill_values = FillValues(np.concatenate(segments))
        # Rows that lack most of the numbers are events, or belong to another sensor.
        counts = [np.isfinite(segment).sum(axis=1) for segment in segments]
        min_count = np.quantile(np.concatenate([[0], *counts]), 0.9) / 2
        samples = [
            segment[count > min_count] for segment, count in zip(segments, counts, strict=True)
        ]
        for segment in samples:
            segment[self.fill_values.find_cells(segment, range(self.column_count))] = np.nan
        times = {
            column: [parse_seconds(part, None) for part in parts] for column, parts in texts.items()
        }
        reasons = find_companions(samples, names) | dict(self.companions)
        for column, parts in times.items():
            reasons[column] = CLOCK if 2 * np.isfinite(parts[0]).sum() > len(parts[0]) else TEXT
        self.companions = dict(sorted(reasons.items()))
        # Like the length of a text table, the breaks are known only as it is read.
        self.breaks = self._breaks = list[tuple[int, float]]()
        # A row that is entirely empty is a blank line, and takes no time.
        timed = [segment[count > 0] for segment, count in zip(segments, counts, strict=True)]
        self._clock = self._find_clock(timed, times, names, self.units)
        self.samplerate = self.samplerate or (self._clock.rate if self._clock else None)

    def _find_clock(
        self,
        segments: list[Array],
        text_times: Mapping[int, list[Array]],
        names: Sequence[str],
        units: Sequence[str],
    ) -> _Clock | None:
        """Return the first clock whose unit is known and that has a regular rate."""
        for column, reason in self.companions.items():
            unit, seconds = None, text_times.get(column, [])
            if reason in (CLOCK, COUNTER) and not seconds:
                values = [segment[:, column] for segment in segments]
                unit = infer_time_unit(np.concatenate(values), names[column], units[column])
                seconds = [part * unit for part in values] if unit else []
            if reason != TEXT and (rate := measure_samplerate(seconds)):
                # The third-longest step stands for the interval between packets.
                steps = np.sort(
                    np.nan_to_num(np.concatenate([np.zeros(3), *map(np.diff, seconds)]))
                )
                return _Clock(column, unit, rate, max(MIN_BREAK_SECONDS, 3 * steps[-3]))
        return None

    def iter_chunks(
        self, channels: ColumnIndices, carried: ColumnIndices, start: int, chunk_size: int
    ) -> Iterator[Chunk]:
        reported, times = set[float](), np.empty(0, object)
        for data, others in self.iter_unmasked_chunks(channels, carried, start, chunk_size):
            cells = self.fill_values.find_cells(data, channels)
            for value in sorted(set(data[cells].tolist()) - reported):
                reported.add(value)
                warn_input(f"{self._get_name()} has the fill value {value:.9g}, read as a gap")
            data[cells] = np.nan
            start += len(data)
            if self._clock and others is not None and self._clock.column in carried:
                times = np.concatenate([times[-1:], others[:, carried.index(self._clock.column)]])
                self._record_breaks(self._clock, times, start - len(times))
            yield data, others

    def _record_breaks(self, clock: _Clock, times: Array, start: int) -> None:
        """Add the pauses in `times`, which begin at sample `start`, to the shared `breaks`."""
        duration = np.ptp(parse_seconds(times[[0, -1]], clock.unit))
        if not abs(duration - (len(times) - 1) / clock.rate) < clock.min_break_seconds / 2:
            missing = np.diff(parse_seconds(times, clock.unit)) - 1 / clock.rate
            rows = np.flatnonzero(missing > clock.min_break_seconds).tolist()
            found = {start + row + 1: round(float(missing[row]), 6) for row in rows}
            self._breaks[:] = sorted((dict(self._breaks) | found).items())

    def _get_name(self) -> str:
        return str(self.paths[0]) if self.paths else "the DataFrame"

    def iter_unmasked_chunks(
        self, channels: ColumnIndices, carried: ColumnIndices, start: int, chunk_size: int
    ) -> Iterator[Chunk]:
        """Like `iter_chunks`, but yield new arrays that still contain the fill values."""
        raise NotImplementedError


class ColumnReader(TabularReader):
    """A seekable format with typed columns. A subclass overrides `iter_columns`."""

    def iter_columns(self, start: int, chunk_size: int) -> Iterator[Sequence[Array]]:
        """Yield the one-dimensional columns, at most `chunk_size` rows at a time."""
        raise NotImplementedError

    def classify_preview(self) -> None:
        """Read segments and classify the columns. `length` and `column_count` must be set."""
        if not (self.length and self.column_count):
            raise InputError(f"{self._get_name()} has no samples")
        plan = plan_segments(self.length, self.column_count)
        parts = [
            [
                column[:count].copy()
                for column in next(self.iter_columns(start, max(count, MIN_READ_ROWS)))
            ]
            for start, count in plan
        ]
        kinds = [column.dtype.kind for column in parts[0]]
        self.units = tuple(
            "s" if kind in "mM" else self.units[index] if self.units else ""
            for index, kind in enumerate(kinds)
        )
        times = {index: CLOCK for index, kind in enumerate(kinds) if kind in "mM"}
        self.companions = {**self.companions, **times}
        texts = {
            index: [list(map(str, part[index])) for part in parts]
            for index, kind in enumerate(kinds)
            if kind not in "fiubmM"
        }
        self.classify_columns(
            [np.column_stack(list(map(_convert_to_float, part))) for part in parts], texts
        )

    def iter_unmasked_chunks(
        self, channels: ColumnIndices, carried: ColumnIndices, start: int, chunk_size: int
    ) -> Iterator[Chunk]:
        for columns in self.iter_columns(start, chunk_size * -(-MIN_READ_ROWS // chunk_size)):
            for index in channels:
                if columns[index].dtype.kind not in "fiub":
                    name = self.names[index] if self.names else index
                    raise InputError(
                        f"column {name!r} has dtype {columns[index].dtype}; expected real numbers"
                    )
            is_single = all(columns[index].dtype == np.float32 for index in channels)
            data = np.array(
                [columns[index] for index in channels], np.float32 if is_single else float
            )
            # An object array keeps each column's own type, such as 64-bit timestamps.
            others = np.empty((data.shape[1], len(carried)), object)
            for position, index in enumerate(carried):
                others[:, position] = np.fromiter(columns[index], object)
            for row in range(0, len(others), chunk_size):
                rows = slice(row, row + chunk_size)
                yield data.T[rows].copy(), others[rows] if carried else None


def plan_segments(row_count: int, column_count: int) -> list[tuple[int, int]]:
    """Return the first row and the row count of each segment. A short recording is one segment."""
    first_count = max(FIRST_SEGMENT_CELLS // column_count, MIN_SEGMENT_ROWS)
    count = max(SEGMENT_CELLS // column_count, MIN_SEGMENT_ROWS)
    if row_count <= first_count + SEGMENT_COUNT * count:
        return [(0, row_count)]
    starts = np.linspace(first_count, row_count - count, SEGMENT_COUNT, dtype=int).tolist()
    return [(0, first_count), *((start, count) for start in starts)]


def check_loaded_size(description: str, byte_count: int, advice: str) -> None:
    """Raise an `InputError` if something that can only be loaded whole is too large."""
    if byte_count > MAX_LOADED_BYTES:
        raise InputError(
            f"{description} has {byte_count / 2**30:.1f} GiB, but this format is loaded whole and "
            f"is limited to {MAX_LOADED_BYTES / 2**30:g} GiB; {advice}"
        )


def _find_unit(name: str) -> str:
    """Return the unit in a name such as "left (mV)", or "" if there is none."""
    match = re.search(r"[(\[]([^()\[\]]+)[)\]]$", name)
    return match[1] if match and UNIT_PATTERN.fullmatch(match[1]) else ""


def _convert_to_float(column: Array) -> Array:
    """Return numbers as floats, times as seconds from the first, and NaN for anything else."""
    if column.dtype.kind in "mM":
        return np.asarray((column - np.fmin.reduce(column)) / np.timedelta64(1, "s"))
    return column.astype(float) if column.dtype.kind in "fiub" else np.full(len(column), np.nan)
