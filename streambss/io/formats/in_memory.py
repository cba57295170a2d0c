"""Reading an array, a pandas DataFrame or an MNE object in place of a file."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from streambss.block import Array, as_samples, check_shape
from streambss.dataframes import get_column_names, is_dataframe
from streambss.io.columns import AXIS
from streambss.io.formats.mne_reader import MneReader
from streambss.io.formats.tabular import ColumnReader
from streambss.io.reader import FormatReader


def is_in_memory(value: object) -> bool:
    """Return True for an object that `read` accepts in place of files, importing no library."""
    mne = sys.modules.get("mne")
    is_mne = mne is not None and isinstance(value, mne.io.BaseRaw | mne.BaseEpochs)
    # An array of strings or objects is a sequence of paths.
    is_array = isinstance(value, np.ndarray) and value.dtype.kind not in "UO"
    return is_mne or is_array or is_dataframe(value)


def open_in_memory(value: object) -> FormatReader:
    """Return the reader of a `value` for which `is_in_memory` is True."""
    if isinstance(value, np.ndarray):
        return ArrayReader(value)
    return DataFrameReader(value) if is_dataframe(value) else MneReader(value)


class ArrayReader(FormatReader):
    """Reads a (samples, channels) array. As in a .npy file, every column is a channel."""

    def __init__(self, samples: Array) -> None:
        check_shape(samples.shape)
        self._samples = samples
        self.length, self.column_count = samples.shape

    def iter_rows(self, start: int, chunk_size: int) -> Iterator[Array]:
        for row in range(start, len(self._samples), chunk_size):
            yield as_samples(self._samples[row : row + chunk_size]).copy()


class DataFrameReader(ColumnReader):
    """Reads a DataFrame. An index other than the default one is carried as the first columns."""

    def __init__(self, frame: Any) -> None:
        import pandas as pd

        has_index = any(frame.index.names) or not isinstance(frame.index, pd.RangeIndex)
        self._frame = frame.reset_index(drop=not has_index, allow_duplicates=True).infer_objects()
        self.length, self.column_count = self._frame.shape
        self.names = get_column_names(self._frame)
        self.classify_preview()
        index_columns = range(frame.index.nlevels if has_index else 0)
        self.companions = dict.fromkeys(index_columns, AXIS) | dict(self.companions)

    def iter_columns(self, start: int, chunk_size: int) -> Iterator[list[Array]]:
        columns = [series.array for _, series in self._frame.items()]
        for row in range(start, len(self._frame), chunk_size):
            yield [_convert_to_numpy(column[row : row + chunk_size]) for column in columns]


def _convert_to_numpy(column: Any) -> Array:
    """Convert a pandas array. A missing value becomes NaN, NaT or None."""
    if column.dtype.kind in "fiub":
        return column.to_numpy(float, na_value=np.nan) if column.isna().any() else column.to_numpy()
    if column.dtype.kind in "mM":
        return column.to_numpy(f"{column.dtype.kind}8[ns]")
    return column.to_numpy(object, na_value=None)
