"""Splitting of a text table into cells, and parsing of their numbers, with Arrow and `csv`.

Text is read as Latin-1, which maps each byte to one character. An offset is therefore a byte
offset, and a copy keeps bytes of any encoding. `decode_text` gives the UTF-8 reading.
"""

import csv
import io
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streambss.block import Array
from streambss.io.formats.arrow import to_arrow, to_numpy, to_scalar

#: Cell types. A malformed cell starts like a number, as "1.5x" and "12:00" do.
EMPTY, MISSING, NUMBER, MALFORMED, WORD = range(5)
NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
# Includes spreadsheet errors, the C library's non-finite values, and the UTF-8 bytes of infinity.
MISSING_PATTERN = (
    r"(?i)^(-+|[._]+|\?|[-+]?(nan|inf|\xe2\x88\x9e|infinity|1[._]#[a-z]+0*)|na|n/a|null|none"
    r"|#(n/a|div/0!|value!|ref!|num!|name\?|null!))$"
)
PADDING = " \t\"'"


def decode_text(text: str) -> str:
    """Decode Latin-1 `text` as UTF-8. Invalid bytes become surrogates, and so are not lost."""
    return text if text.isascii() else text.encode("latin-1").decode(errors="surrogateescape")


class Cells:
    """The records of `text`, split into cells. A record is a line, unless quotes span several.

    Attributes
    ----------
    texts : pyarrow.StringArray
        All cells, followed by an empty one that stands for those that a short record lacks.
    offsets, counts : ndarray
        For each record, the index in `texts` of its first cell, and its number of cells.
    """

    def __init__(self, text: str, delimiter: str) -> None:
        self._text, self.has_quotes = text, '"' in text
        if self.has_quotes:
            pairs = list(_split_quoted(self.records, delimiter))
            self.records = [record for record, _ in pairs]
            offsets = to_arrow(np.cumsum([0, *(len(cells) for _, cells in pairs)]))
            rows = pa.ListArray.from_arrays(
                offsets, to_arrow([cell for _, cells in pairs for cell in cells])
            )
        else:
            unified = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
            lines = to_arrow(unified.removesuffix("\n").split("\n") if text else [])
            if delimiter == " ":
                rows = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
            else:
                rows = pc.split_pattern(lines, delimiter)
        self.texts = pa.concat_arrays([rows.values, to_arrow([""])])
        self.offsets, self.counts = to_numpy(rows.offsets)[:-1], np.diff(to_numpy(rows.offsets))
        is_padded = any(character in text for character in PADDING.replace(delimiter, ""))
        self._trimmed = pc.ascii_trim(self.texts, PADDING) if is_padded else self.texts
        self.is_filled = to_numpy(pc.binary_length(self._trimmed)) > 0

    @cached_property
    def records(self) -> list[str]:
        """The original text of each record, with its line end."""
        return io.StringIO(self._text, newline="").readlines()

    def get_indices(self, columns: Sequence[int], rows: Array | slice = slice(None)) -> Array:
        """Return the indices in `texts` of these cells, with shape (rows, columns)."""
        positions = np.array(columns, np.int32)
        indices = self.offsets[rows, None] + positions
        if self.counts.min(initial=len(self.texts)) <= positions.max(initial=0):
            indices[positions >= self.counts[rows, None]] = len(self.texts) - 1
        return indices

    def parse_numbers(self, indices: Array, decimal: str = "") -> tuple[Array, Array]:
        """Return the cells' types, and their values or NaN. `decimal` "" accepts either mark."""
        is_filled = self.is_filled.take(indices)
        texts = self._trimmed.take(to_arrow(indices[is_filled]))
        if decimal == ",":
            texts = pc.replace_substring(texts, ".", "_")
        if decimal != ".":
            texts = pc.replace_substring(texts, ",", ".")
        try:
            numbers = to_numpy(texts.cast("f8"))
        except pa.ArrowInvalid:
            is_number = pc.match_substring_regex(texts, NUMBER_PATTERN)
            numbers = to_numpy(pc.if_else(is_number, texts, to_scalar("nan")).cast("f8"))
        types, values = is_filled * np.int8(NUMBER), np.full(indices.shape, np.nan)
        values[is_filled] = numbers
        if (is_invalid := is_filled & ~np.isfinite(values)).any():
            texts = texts.take(to_arrow(np.flatnonzero(is_invalid[is_filled])))
            matches = [match_texts(texts, pattern) for pattern in (MISSING_PATTERN, r"^[-+._\d]")]
            types[is_invalid] = np.select(matches, [MISSING, MALFORMED], WORD)
            values[is_invalid] = np.nan
        return types, values

    def get_texts(self, indices: Array) -> list[str]:
        """Return the decoded text of these cells, in row-major order."""
        return decode_cells(self.texts.take(to_arrow(indices.ravel())))

    def count_filled(self, rows: Array, first_column: int) -> Array:
        """Return the number of non-empty cells from `first_column` on, in each of `rows`."""
        totals = np.cumsum(np.append(0, self.is_filled))
        return (
            totals[self.offsets[rows] + self.counts[rows]]
            - totals[self.offsets[rows] + first_column]
        )

    def get_row(self, row: int) -> list[str]:
        """Return the decoded cells of one record."""
        texts = self._trimmed.slice(self.offsets[row], self.counts[row]).to_pylist()
        return list(map(decode_text, texts))


def decode_cells(texts: pa.Array) -> list[str]:
    """Return the decoded `texts`, without surrounding spaces."""
    cells = pc.ascii_trim(texts, " \t").to_pylist()
    return cells if "".join(cells).isascii() else list(map(decode_text, cells))


def match_texts(texts: pa.Array, pattern: str) -> Array:
    """Return a mask of the `texts` that contain the regular expression `pattern`."""
    return to_numpy(pc.match_substring_regex(texts, pattern))


def _split_quoted(lines: list[str], delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each record and its cells. In a line that is not valid CSV, quotes are plain text."""
    start = 0
    while start < len(lines):
        first_line = start
        reader = csv.reader(
            islice(lines, start, None), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            for cells in reader:
                yield "".join(lines[start : (start := first_line + reader.line_num)]), cells
        except csv.Error:
            yield lines[start], lines[start].rstrip("\r\n").split(delimiter.strip(" ") or None)
            start += 1
