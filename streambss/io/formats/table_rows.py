"""Classification of a text table's records as samples or as other lines."""

import importlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as pa_csv

from streambss.block import Array
from streambss.errors import InputError, wrap_file_errors
from streambss.io.formats.arrow import to_numpy
from streambss.io.formats.table_cells import (
    MALFORMED,
    NUMBER,
    WORD,
    Cells,
    decode_cells,
    match_texts,
)
from streambss.io.formats.tabular import FillValues
from streambss.io.reader import ColumnIndices

# Large enough to amortise the library calls, and small enough for the CPU cache.
BATCH_BYTES = 1 << 18
# A line of 1,024 channels with every digit is a fortieth of this.
MAX_LINE_BYTES = 1 << 20
MAX_QUOTED_CELL_LINES = 64
# Beyond this, the overhead of Arrow's CSV reader for each column outweighs its speed.
MAX_ARROW_COLUMNS = 64
COMMENT_PREFIXES = ("#", "%", "//")
# A word that matches is a time such as "Jan 1 10:00:00", or digits of another script: not a label.
TIME_IN_WORD = re.compile(r"\d[^\w\s-]\d|^\W?\d+$")
TRANSPOSE_ADVICE = "each row must be one sample, so transpose a table with a row for each channel"


@dataclass(frozen=True)
class TableLayout:
    """The dialect of a text table, and the location of its samples.

    Attributes
    ----------
    compression : The module that decompresses the file, if any.
    decimal : The decimal mark, or "" for either.
    preamble : The text before the first sample.
    signals : The columns in which a sample has numbers.
    sparse_columns : The companion columns that most rows leave empty.
    has_time_first : The first column is a clock or a counter, so a word there is a label.
    setting_keys : The first cells of the preamble, which some loggers repeat further down.
    header : The cells of the row of names.
    other_record_types : If sensors' rows are interleaved, the type column and the types to skip.
    has_other_lines : There are lines other than the header and the samples.
    """

    path: Path
    compression: str | None
    delimiter: str
    column_count: int
    signals: ColumnIndices
    has_time_first: bool
    decimal: str = ""
    preamble: str = ""
    sparse_columns: ColumnIndices = ()
    setting_keys: frozenset[str] = frozenset()
    header: tuple[str, ...] = ()
    other_record_types: tuple[int, frozenset[str]] | None = None
    has_other_lines: bool = False
    fill_values: FillValues | None = None


class RowBatch:
    """Consecutive records of a table, which follow `line_offset` lines.

    Attributes
    ----------
    types, values : The cell types and the numbers in each record's signal columns.
    number_counts : The count of those numbers.
    is_sample, rows : A mask and the indices of the records that are samples.
    is_labelled : The record begins with a word.
    is_invalid : It would be a sample, but has a cell that is not a number.
    is_overlong : It has too many numbers to assign them to columns, so it is a row of gaps.
    """

    def __init__(self, text: str, layout: TableLayout, line_offset: int = 0) -> None:
        self.layout, self._line_offset = layout, line_offset
        self.cells = cells = Cells(text, layout.delimiter)
        signal_count, width = len(layout.signals), layout.column_count
        self.types, self.values = cells.parse_numbers(
            cells.get_indices(layout.signals), layout.decimal
        )
        other_counts, malformed_counts, word_counts = (
            np.bincount(np.flatnonzero(is_type) // signal_count, minlength=len(self.types))
            for is_type in (self.types != NUMBER, self.types == MALFORMED, self.types == WORD)
        )
        self.number_counts = signal_count - other_counts
        self.is_labelled, is_annotation = self._find_labels()
        has_extra, self.is_overlong = np.zeros((2, len(self.types)), bool)
        if len(long_rows := np.flatnonzero(cells.counts > width)):
            has_extra[long_rows] = cells.count_filled(long_rows, width) > 0
            # An integer after the last column is an event code, and a fraction is a measurement.
            extra_values = cells.parse_numbers(cells.offsets[long_rows] + width)[1]
            self.is_overlong[long_rows] = extra_values % 1 > 0
            self.is_overlong |= has_extra & (malformed_counts > 0)
            self.is_overlong &= (word_counts == 0) & ~is_annotation
        # Any other record with text among its signals is an event, a heading or a footer.
        has_text = word_counts + malformed_counts > 0
        is_full = other_counts == word_counts + malformed_counts
        is_full &= (self.number_counts > 0) | ~self.is_labelled
        self.is_invalid = has_text & (is_full | (word_counts == 0)) & ~has_extra & ~is_annotation
        has_note = has_extra | cells.is_filled[cells.get_indices(layout.sparse_columns)].any(axis=1)
        is_event = has_note & (2 * self.number_counts < signal_count)
        # A row of empty cells is a gap, unless the table has a time column and that is empty too.
        if (is_blank := self.number_counts == 0).any():
            is_blank[is_blank] = cells.count_filled(np.flatnonzero(is_blank), 0) == 0
        if width <= signal_count + len(layout.sparse_columns):
            is_blank &= cells.counts <= max(layout.signals[-1], 1)
        is_blank |= (cells.counts == 1) & (width > 1)
        self.is_sample = self.is_overlong | ~(is_annotation | has_text | is_event | is_blank)
        self.rows = np.flatnonzero(self.is_sample)

    def _find_labels(self) -> tuple[Array, Array]:
        """Return masks of the records that begin with a word, and of comments and settings."""
        cells, layout = self.cells, self.layout
        is_labelled, is_annotation = np.zeros((2, len(cells.counts)), bool)
        first_cells = cells.get_indices([0])[:, 0]
        types = self.types[:, 0] if layout.signals[0] == 0 else cells.parse_numbers(first_cells)[0]
        rows = np.flatnonzero(types == WORD)
        for row, word in zip(rows, self.get_texts(0, rows), strict=True):
            is_known = word.startswith(COMMENT_PREFIXES) or word in layout.setting_keys
            is_labelled[row] = is_known or not TIME_IN_WORD.search(word)
            is_annotation[row] = is_known or (layout.has_time_first and is_labelled[row])
        if layout.other_record_types:
            column, other_types = layout.other_record_types
            is_annotation |= np.isin(self.get_texts(column, slice(None)), list(other_types))
        return is_labelled, is_annotation

    def check_rows(self) -> None:
        """Raise an `InputError` for an unreadable sample, or for the header of a second table."""
        if self.is_invalid.any():
            row = int(self.is_invalid.argmax())
            raise self._create_cell_error(
                row, self.layout.signals[np.argmax(self.types[row] > NUMBER)]
            )
        if header := self.layout.header:
            for row in np.flatnonzero(self.is_labelled & ~self.is_sample).tolist():
                cells = tuple(filter(None, self.cells.get_row(row)))
                if len(cells) > 2 and cells[0] == header[0] and cells != header:
                    raise InputError(
                        f"{self.describe_row(row)}: a second table with other columns starts here; "
                        "save each table in a file of its own"
                    )

    def describe_row(self, row: int) -> str:
        """Return the file name and the line number of a record, for messages."""
        line_count = self._line_offset + count_lines("".join(self.cells.records[:row]))
        return f"{self.layout.path}, line {line_count + 1}"

    def _create_cell_error(self, row: int, column: int) -> InputError:
        return InputError(
            f"{self.describe_row(row)}, column {column + 1}: "
            f"{self.cells.get_row(row)[column][:40]!r} is not a number like "
            f"-1{self.layout.decimal}5; correct it, or empty the cell to mark a gap"
        )

    def get_numbers(self, columns: ColumnIndices) -> Array:
        """Return the samples' values in `columns`, with shape (samples, columns)."""
        types, values = self.types, self.values
        if columns != self.layout.signals:
            types, values = self.cells.parse_numbers(
                self.cells.get_indices(columns), self.layout.decimal
            )
        types, values = types.take(self.rows, axis=0), values.take(self.rows, axis=0)
        overlong = np.flatnonzero(self.is_overlong[self.rows])
        types[overlong], values[overlong] = NUMBER, np.nan
        if types.max(initial=NUMBER) > NUMBER:
            row, index = np.argwhere(types > NUMBER)[0]
            raise self._create_cell_error(self.rows[row], columns[index])
        return values

    def get_texts(self, column: int, rows: Array | slice) -> list[str]:
        """Return the text of `column` in the records `rows`."""
        return self.cells.get_texts(self.cells.get_indices([column], rows))


def count_lines(text: str) -> int:
    """Return the number of line ends in `text`, which uses LF, CR or CRLF."""
    return text.count("\n") or text.count("\r")


@contextmanager
def open_text(path: Path, compression: str | None) -> Iterator[io.TextIOWrapper]:
    """Open a table as Latin-1 text. Each decompressor has exception types of its own."""
    module = importlib.import_module(compression or "io")
    with (
        wrap_file_errors(f"read {path}", Exception if compression else OSError),
        module.open(path, "rt", encoding="latin-1", newline="") as file,
    ):
        yield file


def read_records(file: io.TextIOWrapper, byte_count: int, path: Path) -> str:
    """Read `byte_count` bytes, and on to the end of the line and of any open quoted cell."""
    text = file.read(byte_count)
    for _ in range(MAX_QUOTED_CELL_LINES):
        if len(line := file.readline(MAX_LINE_BYTES)) == MAX_LINE_BYTES:
            raise InputError(
                f"{path} has a line of more than {MAX_LINE_BYTES:,} characters; {TRANSPOSE_ADVICE}"
            )
        text += line
        if text.count('"') % 2 == 0:
            break
    return text


def iter_texts(layout: TableLayout) -> Iterator[tuple[str, int]]:
    """Yield batches of records after the preamble, each with the number of lines before it."""
    with open_text(layout.path, layout.compression) as file:
        line_offset = count_lines(file.read(len(layout.preamble)))
        while text := read_records(file, BATCH_BYTES, layout.path):
            yield text, line_offset
            line_offset += count_lines(text)


def read_regular_rows(
    text: str, layout: TableLayout, numeric: ColumnIndices, textual: ColumnIndices
) -> tuple[Array, list[list[str]]] | None:
    """Return the `numeric` and `textual` columns, or None unless every line is a complete sample.

    Arrow's CSV reader takes less than half the time of `RowBatch`, but cannot skip or pad lines.
    """
    if (
        layout.delimiter == " "
        or layout.other_record_types
        or ' "' in text
        or layout.column_count > MAX_ARROW_COLUMNS
    ):
        return None
    types = {
        str(index): "f8" if index in {*numeric, *layout.signals} else "string"
        for index in range(layout.column_count)
    }
    try:
        table = pa_csv.read_csv(
            pa.py_buffer(text.encode()),
            pa_csv.ReadOptions(use_threads=False, column_names=list(types)),
            pa_csv.ParseOptions(delimiter=layout.delimiter),
            pa_csv.ConvertOptions(column_types=types, null_values=[], decimal_point=layout.decimal),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) < max(count_lines(text), 1):
        return None
    (columns,) = table.combine_chunks().to_batches()
    values = np.column_stack([to_numpy(columns[index]) for index in numeric])
    has_labels = types["0"] == "string" and match_texts(columns[0], r"^ *[^-+\d ]").any()
    if has_labels or not np.isfinite(values).all():
        return None
    return values, [decode_cells(columns[index]) for index in textual]
