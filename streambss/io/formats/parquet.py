"""Reading and writing Parquet files with pyarrow."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streambss.block import Array, Block
from streambss.errors import wrap_file_errors
from streambss.io.encoder import Encoder, OutputLayout, OutputTotals
from streambss.io.formats.arrow import to_arrow, to_numpy
from streambss.io.formats.table_rows import TableLayout
from streambss.io.formats.tabular import ColumnReader

ROW_GROUP_BYTES = 1 << 22
READ_BUFFER_BYTES = 1 << 16


class ParquetReader(ColumnReader):
    """Reads a Parquet file page by page. `metadata` is its Arrow schema."""

    def __init__(self, path: Path) -> None:
        self.paths = (path,)
        with wrap_file_errors(f"read {path}", ValueError), pq.ParquetFile(path) as file:
            self.metadata, self.length = file.schema_arrow, file.metadata.num_rows
            self.samplerate = float((self.metadata.metadata or {}).get(b"samplerate", 0)) or None
        self.names, self.column_count = tuple(self.metadata.names), len(self.metadata)
        self.units = tuple(
            (field.metadata or {}).get(b"unit", b"").decode() for field in self.metadata
        )
        self.classify_preview()

    def iter_columns(self, start: int, chunk_size: int) -> Iterator[list[Array]]:
        path = self.paths[0]
        with (
            wrap_file_errors(f"read {path}", pa.ArrowException),
            pq.ParquetFile(path, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file,
        ):
            for group in range(file.num_row_groups):
                if start >= (row_count := file.metadata.row_group(group).num_rows):
                    start -= row_count
                    continue
                for batch in file.iter_batches(chunk_size, [group], use_threads=False):
                    if start < len(batch):
                        yield list(map(_convert_to_numpy, batch.slice(start).columns))
                    start = max(start - len(batch), 0)


def _convert_to_numpy(column: pa.Array) -> Array:
    if (
        pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
    ) and not column.null_count:
        return to_numpy(column)
    is_null_boolean = pa.types.is_boolean(column.type) and column.null_count
    is_cast = is_null_boolean or pa.types.is_decimal(column.type)
    return (column.cast("f8") if is_cast else column).to_numpy(zero_copy_only=False)


class ParquetEncoder(Encoder):
    """Spools each block as an Arrow stream, since a Parquet file cannot be appended to."""

    spool_suffix = ".arrows"
    keeps_companions, supports_range_writes = True, False

    def __init__(self, layout: OutputLayout) -> None:
        super().__init__(layout)
        # Parquet readers reject duplicate names, and tables repeat names such as "Other".
        names = [column.name for column in self.columns]
        self._names = [
            f"{name} ({index + 1})" if name in names[:index] else name
            for index, name in enumerate(names)
        ]

    def encode_block(self, block: Block, totals: OutputTotals) -> bytes:
        schema, arrays = self.layout.get_metadata(pa.Schema), []
        for column in self.columns:
            values = column.get_values(block)
            with wrap_file_errors(
                f"write the column {column.name!r}", pa.ArrowException, ValueError
            ):
                array = (
                    pa.array(list(values), from_pandas=True)
                    if values.dtype == object
                    else to_arrow(values)
                )
                arrays.append(
                    array.cast(schema.field(column.input_index).type)
                    if schema and column.is_carried
                    else array
                )
        batch, sink = pa.record_batch(arrays, self._names), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write(batch)
        return bytes(sink.getvalue())

    def convert_partial(self, partial_path: Path, target: Path, totals: OutputTotals) -> None:
        schemas = {self._parse_texts(table).schema for table in _iter_tables(partial_path)}
        fields = []
        for index, column in enumerate(self.columns):
            variants = [pa.schema([schema.field(index)]) for schema in schemas]
            # A carried column is text if it is in any block.
            variants = [
                variant for variant in variants if variant.types == [pa.string()]
            ] or variants
            field = pa.unify_schemas(variants, promote_options="permissive")[0]
            fields.append(field.with_metadata({"unit": self.layout.get_column_info(column).unit}))
        schema = pa.schema(fields, {"samplerate": repr(self.layout.samplerate or 0)})
        tables = (
            self._parse_texts(table, schema).cast(schema) for table in _iter_tables(partial_path)
        )
        with pq.ParquetWriter(target, schema, use_dictionary=False) as writer:
            for first in tables:
                group, byte_count = [first], first.nbytes
                while byte_count < ROW_GROUP_BYTES and (table := next(tables, None)):
                    group.append(table)
                    byte_count += table.nbytes
                writer.write_table(pa.concat_tables(group))

    def _parse_texts(self, table: pa.Table, schema: pa.Schema | None = None) -> pa.Table:
        """Convert a text table's carried cells to numbers, unless `schema` has them as text."""
        if not (source := self.layout.get_metadata(TableLayout)):
            return table
        for index, column in enumerate(table.columns):
            if column.type == pa.string() and not (schema and schema.types[index] == pa.string()):
                texts = pc.replace_substring(column, source.decimal, ".")
                for number_type in ("i8", "f8"):
                    with suppress(pa.ArrowInvalid):
                        numbers = pc.if_else(pc.equal(texts, ""), None, texts).cast(number_type)
                        table = table.set_column(index, self._names[index], numbers)
                        break
        return table


def _iter_tables(partial_path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(partial_path)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()
