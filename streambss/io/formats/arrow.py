"""Conversions to and from Arrow arrays. pyarrow's own import pandas, which takes 40 MB."""

import numpy as np
import pyarrow as pa

from streambss.block import Array


def to_arrow(values: Array | list[str]) -> pa.Array:
    """Convert a one-dimensional numeric array, or a list of strings."""
    if isinstance(values, list):
        text = "".join(values)
        lengths = map(len, values if text.isascii() else map(str.encode, values))
        offsets = np.cumulative_sum(np.fromiter(lengths, "i4"), dtype="i4", include_initial=True)
        return pa.StringArray.from_buffers(
            len(values), *map(pa.py_buffer, (offsets, text.encode()))
        )
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def to_scalar(text: str) -> pa.Scalar:
    return to_arrow([text])[0]


def to_numpy(array: pa.Array) -> Array:
    """Return a read-only array of the numbers or booleans in `array`, which has no nulls."""
    if pa.types.is_boolean(array.type):
        return np.from_dlpack(array.cast("u1")).view(bool)
    return np.from_dlpack(array)
