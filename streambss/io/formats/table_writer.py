"""Writing CSV and other text tables."""

import gzip
import importlib
import shutil
from collections.abc import Iterator
from itertools import compress, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streambss.block import Array, Block
from streambss.errors import FileError
from streambss.io.encoder import Encoder, OutputLayout, OutputTotals
from streambss.io.formats.arrow import to_arrow, to_scalar
from streambss.io.formats.table_cells import NUMBER_PATTERN
from streambss.io.formats.table_rows import RowBatch, TableLayout, iter_texts
from streambss.io.formats.tabular import COMPRESSION_MODULES


class TableEncoder(Encoder):
    """Writes a text table. A copy of a table is its own text, with the changed cells replaced."""

    keeps_companions, supports_range_writes = True, False

    def __init__(self, layout: OutputLayout) -> None:
        super().__init__(layout)
        extension, _, compression = layout.format.partition(".")
        self._compression = COMPRESSION_MODULES.get(compression)
        self.spool_suffix = f".{extension}" if compression else None
        self._delimiter, self._decimal = "," if extension == "csv" else "\t", "."
        self._input = source = layout.get_metadata(TableLayout)
        input_indices = [column.input_index for column in self.columns]
        self._is_whole = source is not None and input_indices == list(range(source.column_count))
        self._is_copy = (
            source is not None and self._is_whole and source.delimiter == self._delimiter
        )
        if source and (self._is_copy or f".{extension}" in map(str.lower, source.path.suffixes)):
            self._delimiter, self._decimal = source.delimiter, source.decimal
            self._is_copy = self._is_whole
        self._is_text = np.array(
            [column.is_carried and column.is_companion for column in self.columns]
        )
        # A row of empty cells would read as a blank line, and spaces cannot delimit an empty cell.
        self._gap = "" if self._is_text.any() and self._delimiter != " " else "NaN"
        self._next_sample: int | None = None

    def build_header(self, row_count: int | None) -> bytes:
        if self._input and self._is_copy:
            return self._input.preamble.encode("latin-1")
        names = self._format_texts([column.name for column in self.columns]).to_pylist()
        return f"{self._delimiter.join(names)}\n".encode("latin-1")

    def encode_block(self, block: Block, totals: OutputTotals) -> bytes:
        columns = [column.get_values(block) for column in self.columns]
        # Blocks that are out of order no longer correspond to the input's lines.
        if self._input and self._is_copy and block.start == self.layout.start + totals.row_count:
            return self._copy_records(self._input, columns, block.start).encode("latin-1")
        lines = pc.binary_join_element_wise(
            *self._format_columns(columns), to_scalar(self._delimiter)
        )
        return "\n".join([*lines.to_pylist(), ""]).encode("latin-1")

    def _copy_records(self, source: TableLayout, columns: list[Array], start: int) -> str:
        """Reread the input from sample `start`, and replace the cells that `columns` change."""
        if start != self._next_sample:  # The first block, also of a resumed job.
            self._sample_texts = islice(_iter_sample_texts(source), start, None)
        self._next_sample = start + len(columns[0])
        text = "".join(islice(self._sample_texts, len(columns[0])))
        batch = RowBatch(text, source)
        if len(batch.rows) != len(columns[0]):
            raise FileError(f"{source.path} has fewer rows than the output; has it changed?")
        cells, signals = batch.cells, tuple(np.flatnonzero(~self._is_text).tolist())
        old, new = (
            batch.get_numbers(signals),
            np.array([columns[index] for index in signals], float).T,
        )
        if source.fill_values:
            old[source.fill_values.find_cells(old, signals)] = np.nan
        # NaN in a row that had a gap means that the row could not be processed, so it is kept.
        is_changed = np.zeros((len(old), len(columns)), bool)
        is_changed[:, signals] = (new != old) & ~(
            np.isnan(new) & np.isnan(old).any(axis=1, keepdims=True)
        )
        for index in np.flatnonzero(self._is_text).tolist():
            is_changed[:, index] = columns[index] != np.array(
                batch.get_texts(index, batch.rows), object
            )
        is_changed &= np.arange(len(columns)) < cells.counts[batch.rows, None]
        texts = self._quote_cells(cells.texts) if cells.has_quotes else cells.texts
        indices = cells.get_indices(range(len(columns)), batch.rows).T
        # `replacements` holds every cell of the block, column by column.
        replacements = pa.concat_arrays(self._format_columns(columns))
        if f"{self._delimiter} " in text:  # Keep the space that follows a delimiter.
            is_padded = pc.starts_with(texts.take(to_arrow(indices.ravel())), " ")
            replacements = pc.if_else(is_padded, _add_prefix(replacements, " "), replacements)
        order = np.arange(len(texts))
        order[indices[is_changed.T]] = len(texts) + np.flatnonzero(is_changed.T)
        merged = pa.concat_arrays([texts, replacements]).take(to_arrow(order))
        rows = pa.ListArray.from_arrays(to_arrow(np.cumsum(np.append(0, cells.counts))), merged)
        lines, records = pc.binary_join(rows, to_scalar(self._delimiter)).to_pylist(), cells.records
        for row in batch.rows[is_changed.any(axis=1)].tolist():
            records[row] = lines[row] + records[row][len(records[row].rstrip("\r\n")) :]
        return "".join(records)

    def _format_columns(self, columns: list[Array]) -> list[pa.Array]:
        """Format the cells of each column. The numbers take one call, since there can be 1,024."""
        numbers, row_count = (
            np.concatenate(list(compress(columns, ~self._is_text))),
            len(columns[0]),
        )
        texts = self._format_numbers(numbers.astype(float) if numbers.dtype == object else numbers)
        slices = (texts.slice(start, row_count) for start in range(0, len(texts), row_count))
        return [
            self._format_carried(values) if is_text else next(slices)
            for values, is_text in zip(columns, self._is_text, strict=True)
        ]

    def _format_numbers(self, values: Array) -> pa.Array:
        """Format `values` with the fewest digits that read back exactly."""
        texts = to_arrow(values).cast(pa.string())
        if np.isnan(values).any():
            texts = pc.replace_substring(texts, "nan", self._gap)
        if self._decimal == ".":
            return texts
        return self._quote_cells(pc.replace_substring(texts, ".", self._decimal))

    def _format_carried(self, values: Array) -> pa.Array:
        if values.dtype != object:
            return self._format_numbers(values)
        cells = ["" if cell is None or cell != cell else str(cell) for cell in values.tolist()]
        return self._format_texts(cells, self._input.decimal if self._input else ".")

    def _format_texts(self, cells: list[str], decimal: str = "") -> pa.Array:
        """Format text, in which numbers have the mark `decimal`. A formula gets an apostrophe."""
        if not "".join(cells).isascii():
            cells = [cell.encode(errors="surrogateescape").decode("latin-1") for cell in cells]
        texts = to_arrow(cells)
        is_number = pc.match_substring_regex(pc.replace_substring(texts, ",", "."), NUMBER_PATTERN)
        if decimal not in ("", self._decimal):
            texts = pc.if_else(
                is_number, pc.replace_substring(texts, decimal, self._decimal), texts
            )
        is_formula = pc.and_not(pc.match_substring_regex(texts, r"(?s)^\s*[-=+@]."), is_number)
        return self._quote_cells(pc.if_else(is_formula, _add_prefix(texts, "'"), texts))

    def _quote_cells(self, texts: pa.Array) -> pa.Array:
        """Put the `texts` that need them in quotes, as RFC 4180 specifies."""
        pattern = f'.*["\r\n{self._delimiter}].*' + ("|" if self._delimiter == " " else "")
        escaped = pc.replace_substring(texts, '"', '""')
        return pc.replace_substring_regex(escaped, f"(?s)^({pattern})$", r'"\1"')

    def convert_partial(self, partial_path: Path, target: Path, totals: OutputTotals) -> None:
        with partial_path.open("rb") as source, target.open("wb") as file:
            if self._compression == "gzip":
                # Higher levels are several times slower and gain little on digits. With no name or
                # time in the header, a resumed job gives the same bytes.
                output = gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0)
            else:
                output = importlib.import_module(str(self._compression)).open(file, "wb")
            with output:
                shutil.copyfileobj(source, output)

    def get_warnings(self, totals: OutputTotals, gain: float) -> list[str]:
        is_converted = self._is_whole and not self._is_copy and self.layout.kind == "channels"
        message = "the lines that are not samples are left out; the input's own format keeps them"
        return [message] if is_converted and self._input and self._input.has_other_lines else []


def _add_prefix(texts: pa.Array, prefix: str) -> pa.Array:
    return pc.binary_replace_slice(texts, 0, 0, prefix)


def _iter_sample_texts(layout: TableLayout) -> Iterator[str]:
    """Yield each sample's record, followed by the lines between it and the next sample."""
    pending, has_sample = "", False
    for text, _ in iter_texts(layout):
        batch = RowBatch(text, layout)
        for record, is_sample in zip(batch.cells.records, batch.is_sample.tolist(), strict=True):
            if is_sample and has_sample:
                yield pending
                pending = ""
            pending, has_sample = pending + record, has_sample or is_sample
    yield pending
