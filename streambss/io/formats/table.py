"""Reading CSV and other text tables."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from streambss.block import Array
from streambss.errors import FileError, InputError
from streambss.io.columns import CLOCK, COUNTER, SELDOM, TIME_NAME, normalize_name
from streambss.io.formats.samplerate import choose_samplerate, find_declared_samplerate
from streambss.io.formats.table_cells import EMPTY, NUMBER
from streambss.io.formats.table_preamble import MAX_SETTING_ROWS, TablePreamble, detect_layout
from streambss.io.formats.table_rows import (
    TRANSPOSE_ADVICE,
    RowBatch,
    TableLayout,
    count_lines,
    iter_texts,
    open_text,
    read_records,
    read_regular_rows,
)
from streambss.io.formats.tabular import TabularReader, plan_segments
from streambss.io.reader import Chunk, ColumnIndices, warn_input

HEAD_BYTES = 1 << 19
# The most cells of one column or segment that are examined as text.
MAX_TEXT_CELLS = 4000
# A table that has more columns than this, and more columns than rows, is transposed.
MAX_NARROW_COLUMNS = 32
GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
FORMATTED_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}($€£]* ?(\d{1,3}([ ,.'\xa0\u202f]\d{3})+|\d+)([.,]\d+)?(e[-+]?\d+)?"
    r" ?([-%)€]|°?[a-zµ]{1,3})?",
    re.IGNORECASE,
)


class TableReader(TabularReader):
    """Reads a text table. Companion columns are carried as text, so that no digit changes."""

    metadata: TableLayout
    seekable = False

    def __init__(self, path: Path, compression: str | None) -> None:
        self.paths = (path,)
        layout, preamble, batches = _read_preview(path, compression)
        width = max(layout.column_count, *map(_find_recurring_width, batches))
        indices = [batch.cells.get_indices(range(width), batch.rows) for batch in batches]
        parsed = [
            batch.cells.parse_numbers(cells) for batch, cells in zip(batches, indices, strict=True)
        ]
        types = np.concatenate([types for types, _ in parsed])
        names = [*preamble.names, *[""] * width][:width]
        while width > 1 and not types[:, width - 1].any() and not names[width - 1]:
            width -= 1  # Each line ends with a delimiter.
        is_sparse = np.mean(types == EMPTY, axis=0) > 0.5
        is_text = np.sum(types > NUMBER, axis=0) > np.sum(types == NUMBER, axis=0)
        texts = {
            column: [batch.get_texts(column, batch.rows[:MAX_TEXT_CELLS]) for batch in batches]
            for column in np.flatnonzero(is_text[:width]).tolist()
        }
        for column in texts.keys() - set(np.flatnonzero(is_sparse)):
            _check_text_column(path, column, names[column], texts[column][0])
        segments = [np.where(is_text, np.nan, values)[:, :width] for _, values in parsed]
        for batch, segment in zip(batches, segments, strict=True):
            segment[batch.is_overlong[batch.rows]] = np.nan
        self.column_count = width
        self.names = tuple(names[:width]) if preamble.names else None
        self.units = (*preamble.units, *[""] * width)[:width]
        self.classify_columns(segments, texts)
        if not (self.names or self.companions):
            _check_not_wrapped(path, segments[0], preamble)
        declared_rate = find_declared_samplerate(preamble.rows, _list_side_settings(batches[0]))
        self.samplerate = choose_samplerate(self.samplerate, declared_rate)
        line_count = sum(bool(line.strip()) for batch in batches for line in batch.cells.records)
        self.metadata = replace(
            layout,
            decimal=_detect_decimal(batches, [cells[:, ~is_text] for cells in indices]),
            column_count=width,
            signals=tuple(sorted(set(range(width)) - set(self.companions))) or layout.signals,
            sparse_columns=tuple(column for column in self.companions if is_sparse[column]),
            has_other_lines=len(preamble.rows) > 1 or len(types) < line_count,
            has_time_first=layout.has_time_first or self.companions.get(0) in (CLOCK, COUNTER),
            fill_values=self.fill_values,
        )

    def iter_unmasked_chunks(
        self, channels: ColumnIndices, carried: ColumnIndices, start: int, chunk_size: int
    ) -> Iterator[Chunk]:
        layout, has_warned = self.metadata, False
        is_text = np.array([column in self.companions for column in carried], bool)
        numeric = (*channels, *compress(carried, ~is_text))
        textual = tuple(compress(carried, is_text))
        for text, line_offset in iter_texts(layout):
            if not (columns := read_regular_rows(text, layout, numeric, textual)):
                batch = RowBatch(text, layout, line_offset)
                batch.check_rows()
                if not has_warned and (has_warned := bool(batch.is_overlong.any())):
                    row = int(batch.is_overlong.argmax())
                    warn_input(
                        f"{batch.describe_row(row)}: {batch.cells.counts[row]} cells, where the "
                        f"other rows have {self.column_count}; this row and any like it are read "
                        "as gaps"
                    )
                columns = (
                    batch.get_numbers(numeric),
                    [batch.get_texts(column, batch.rows) for column in textual],
                )
            values, texts = columns
            others = np.empty((len(values), len(carried)), object)
            others[:, ~is_text] = values[:, len(channels) :]
            others[:, is_text] = np.array(texts, object).reshape(len(textual), len(values)).T
            for row in range(0, len(values), chunk_size):
                rows = slice(row, row + chunk_size)
                yield values[rows, : len(channels)].copy(), others[rows] if carried else None


def _read_preview(
    path: Path, compression: str | None
) -> tuple[TableLayout, TablePreamble, list[RowBatch]]:
    """Detect the layout, and read segments from across the file."""
    with open_text(path, compression) as file:
        if "\0" in file.read(1 << 12):
            raise FileError(
                f"{path} is not UTF-8 text; if it is UTF-16, save it as CSV UTF-8; for a WFDB "
                "record, give its .hea file; for raw samples, give --input-format raw"
            )
        file.seek(0)
        head = read_records(file, HEAD_BYTES, path)
        layout, preamble = detect_layout(path, compression, head)
        offset = len(layout.preamble)
        line_bytes = (len(head) - offset) / (count_lines(head[offset:]) or 1)
        row_count = round((file.seek(0, os.SEEK_END) - offset) / line_bytes)
        if len(layout.signals) > max(row_count, MAX_NARROW_COLUMNS):
            raise InputError(
                f"{path} has about {row_count:,} rows of {len(layout.signals):,} numbers; "
                f"{TRANSPOSE_ADVICE}"
            )
        batches = []
        for start, count in plan_segments(row_count, layout.column_count):
            file.seek(offset + round(start * line_bytes))
            if start:
                file.readline(HEAD_BYTES)
            text = read_records(file, round((count + 1) * line_bytes), path)
            batches.append(RowBatch(text, layout))
    return layout, preamble, batches


def _find_recurring_width(batch: RowBatch) -> int:
    """Return the most cells in a long run of samples, in case a last sensor starts late."""
    counts = batch.cells.counts[batch.rows]
    runs = np.cumsum(np.diff(counts, prepend=0) != 0)
    return int(counts[np.bincount(runs)[runs] > MAX_SETTING_ROWS].max(initial=0))


def _list_side_settings(batch: RowBatch) -> list[list[str]]:
    """Return the first samples that begin with a word. Oscilloscopes put settings beside them."""
    rows = batch.rows[:MAX_SETTING_ROWS]
    return list(map(batch.cells.get_row, rows[batch.is_labelled[rows]]))


def _check_text_column(path: Path, column: int, name: str, texts: list[str]) -> None:
    """Raise for a signal with units or grouped digits, which would be taken for labels."""
    texts = list(filter(None, texts))
    is_varied = len(set(texts)) > min(SELDOM * len(texts), MAX_SETTING_ROWS)
    is_numeric = sum(bool(FORMATTED_NUMBER.fullmatch(text)) for text in texts) > 0.9 * len(texts)
    if is_varied and is_numeric and not TIME_NAME.search(normalize_name(name)):
        example = next(filter(re.compile(r"[^-+.\deE]|\..*\.").search, texts), texts[0])
        raise InputError(
            f"{path}, column {column + 1}: {example!r} is not a plain number; "
            "save it as in -1234.5, with no units or digit grouping"
        )


def _check_not_wrapped(path: Path, values: Array, preamble: TablePreamble) -> None:
    """Raise if the columns are consecutive samples of one trace, as in seismological listings."""
    is_wrapped = any(re.search(r"\bSLIST\b", " ".join(row)) for row in preamble.rows)
    if len(values) > MAX_SETTING_ROWS and values.shape[1] > 1:
        # Then the step from a row's end to the next row is like that between adjacent columns.
        steps = np.abs(np.diff(values.ravel(), append=values[-1, -1])).reshape(values.shape)
        steps = steps.mean(axis=0)
        row_step = min(np.abs(values[lag:] - values[:-lag]).mean() for lag in (1, 2))
        is_wrapped |= bool(steps.max() < min(1.25 * steps.min(), 0.75 * row_step))
    if is_wrapped:
        raise InputError(
            f"{path} lists {values.shape[1]} consecutive samples of one channel in each row; "
            "save it with one row for each sample and one column for each channel"
        )


def _detect_decimal(batches: list[RowBatch], indices: list[Array]) -> str:
    """Return the decimal mark of the numeric cells that have these `indices` in each batch."""
    layout = batches[0].layout
    excerpts = [cells[:: cells.size // MAX_TEXT_CELLS or 1] for cells in indices]
    texts = np.concatenate(
        [
            np.array(batch.cells.get_texts(cells), "T").reshape(cells.shape)
            for batch, cells in zip(batches, excerpts, strict=True)
        ]
    )
    has_point, has_comma = (np.strings.find(texts, mark) >= 0 for mark in ".,")
    decimal, has_mark = (",", has_comma) if has_comma.sum() > has_point.sum() else (".", has_point)
    is_mixed = has_mark.any(axis=0) & (~has_mark & (texts != "")).any(axis=0)
    may_group = is_mixed.any() and (decimal == "," or layout.delimiter == ";")
    if may_group and all(map(GROUPED_NUMBER.fullmatch, texts[has_mark])):
        raise InputError(
            f"{layout.path}: the {decimal!r} in {texts[has_mark][0]!r} may mark decimals or "
            "thousands; save the table with decimal points and no digit grouping"
        )
    return decimal
