"""Reading and writing .npy files in chunks. A memory map would become resident in full."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from streambss.block import Array, Block
from streambss.errors import InputError, wrap_file_errors
from streambss.io.encoder import Encoder, OutputLayout, OutputTotals
from streambss.io.reader import FormatReader, warn_truncated


class NpyReader(FormatReader):
    """Reads a 1-D or 2-D array. `metadata` is its dtype."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.paths = (path,)
        with wrap_file_errors(f"read {path} as .npy", Exception), path.open("rb") as file:
            is_version_1 = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            shape, self.is_fortran_order, self.metadata = read_header(file)
            self.offset = file.tell()
        if self.metadata.kind not in "fiub":
            raise InputError(f"{path} has dtype {self.metadata}; expected real numbers")
        if len(shape) not in (1, 2) or min(shape) < 1:
            raise InputError(
                f"{path} has shape {shape}; expected a non-empty (samples, channels) array"
            )
        self.declared_length, self.column_count = (*shape, 1)[:2]
        value_count = (path.stat().st_size - self.offset) // self.metadata.itemsize
        actual_length = (
            value_count - (self.column_count - 1) * self.declared_length
            if self.is_fortran_order
            else value_count // self.column_count
        )
        self.length = min(self.declared_length, max(actual_length, 0))
        if not self.length:
            raise InputError(f"{path} is truncated before its first whole sample")
        if self.length < self.declared_length:
            warn_truncated(path, self.length, self.declared_length)

    def iter_rows(self, start: int, chunk_size: int) -> Iterator[Array]:
        length = self.length or 0
        dtype = self.metadata
        with wrap_file_errors(f"read {self.path}", ValueError), self.path.open("rb") as file:

            def read_values(first_index: int, count: int) -> Array:
                file.seek(self.offset + first_index * dtype.itemsize)
                return np.fromfile(file, dtype, count)

            for row in range(start, length, chunk_size):
                count = min(chunk_size, length - row)
                if self.is_fortran_order:
                    columns = [
                        read_values(index * self.declared_length + row, count)
                        for index in range(self.column_count)
                    ]
                    rows = np.stack(columns, axis=1)
                else:
                    values = read_values(row * self.column_count, count * self.column_count)
                    rows = values.reshape(count, self.column_count)
                yield rows.astype(np.float32 if dtype.char == "f" else np.float64, copy=False)


class NpySpoolEncoder(Encoder):
    """Base class of the encoders whose partial file is a .npy array of floats."""

    spool_suffix: str | None = ".npy"

    def build_header(self, row_count: int | None) -> bytes:
        return self._build_npy_header(row_count or 0, self.dtype)

    def _build_npy_header(self, row_count: int, dtype: np.dtype) -> bytes:
        # numpy pads the header so that the first dimension can grow in place.
        header = io.BytesIO()
        shape = (row_count, len(self.columns))
        npy.write_array_header_1_0(
            header, {"descr": dtype.str, "fortran_order": False, "shape": shape}
        )
        return header.getvalue()

    def compute_column_limits(self, partial_path: Path) -> tuple[Array, Array]:
        """Return each column's minimum and maximum finite value, or zeros if it has none."""
        low = high = np.full(len(self.columns), np.nan)
        for rows in self.iter_partial_rows(partial_path):
            # numpy reduces along the last axis many times faster.
            columns = rows.T.copy()
            columns[np.isinf(columns)] = np.nan
            low = np.fmin(low, np.fmin.reduce(columns, axis=1))
            high = np.fmax(high, np.fmax.reduce(columns, axis=1))
        return np.nan_to_num(low), np.nan_to_num(high)


class NpyEncoder(NpySpoolEncoder):
    """Writes channels in the input's integer dtype if all values fit it, or else as floats."""

    spool_suffix = None
    supports_streaming = False

    def __init__(self, layout: OutputLayout) -> None:
        super().__init__(layout)
        input_dtype = layout.get_metadata(np.dtype) if layout.kind == "channels" else None
        self.integer_dtype = (
            input_dtype if input_dtype is not None and input_dtype.kind in "iu" else None
        )

    def encode_block(self, block: Block, totals: OutputTotals) -> Array:
        rows = np.ascontiguousarray(self.gather_columns(block), self.dtype)
        if self.integer_dtype is not None:
            dtype_range = np.iinfo(self.integer_dtype)
            rounded = np.rint(rows)
            totals.unrepresentable_count += int(
                np.sum(~((rounded >= dtype_range.min) & (rounded < dtype_range.max + 1)))
            )
        return rows

    def is_partial_final(self, totals: OutputTotals) -> bool:
        return self.integer_dtype is None or totals.unrepresentable_count > 0

    def convert_partial(self, partial_path: Path, target: Path, totals: OutputTotals) -> None:
        integer_dtype = np.dtype(self.integer_dtype)
        with target.open("wb") as file:
            file.write(self._build_npy_header(totals.row_count, integer_dtype))
            for rows in self.iter_partial_rows(partial_path):
                file.write(np.rint(rows).astype(integer_dtype).tobytes())

    def get_warnings(self, totals: OutputTotals, gain: float) -> list[str]:
        message = f"some values do not fit {self.integer_dtype}, so all are written as floats"
        return [message] if totals.unrepresentable_count else []
