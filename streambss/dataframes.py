"""pandas DataFrames as samples. This module does not import pandas."""

import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeIs

import numpy as np
from numpy.typing import NDArray

from streambss.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame, Series

TIME_NAME_PATTERN = re.compile(r"(t|time|time_?stamps?|seconds)([_ (].*)?", re.IGNORECASE)
# A column with another name is a clock if this many rows increase in equal steps.
MIN_CLOCK_ROWS = 256


def is_dataframe(value: object) -> TypeIs[DataFrame]:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def get_column_names(frame: DataFrame) -> tuple[str, ...] | None:
    """Return the labels as names, or None if they are the default, 0, 1, 2 and so on."""
    labels = list(frame.columns)
    return None if labels == list(range(len(labels))) else tuple(map(str, labels))


def select_columns(frame: DataFrame, expected_names: Sequence[str] | None) -> DataFrame:
    """Return the columns `expected_names` in that order. Without names, they go by position."""
    names = get_column_names(frame)
    if names is None or expected_names is None or names == tuple(expected_names):
        return frame
    if unmatched := [name for name in expected_names if names.count(name) != 1]:
        raise InputError(
            f"the DataFrame has the columns {list(names)}; expected exactly one named each of "
            f"{unmatched}. Pass frame.to_numpy() to match the columns by position"
        )
    return frame.iloc[:, [names.index(name) for name in expected_names]]


def split_columns(
    frame: DataFrame, channel_names: Sequence[str] | None
) -> tuple[DataFrame, DataFrame]:
    """Return the channels, and the other columns: times, categories, text and any not expected."""
    names = get_column_names(frame)
    if names and channel_names:
        is_other = [name not in channel_names for name in names]
        return select_columns(frame, channel_names), frame.loc[:, is_other]
    is_channel = np.array([_describe_non_signal(column) is None for _, column in frame.items()])
    return frame.loc[:, is_channel], frame.loc[:, ~is_channel]


def check_signal_columns(frame: DataFrame) -> None:
    """Raise an `InputError` that names the first column that cannot be a channel."""
    for name, column in frame.items():
        if description := _describe_non_signal(column):
            raise InputError(
                f"the column {name!r} {description}; expected a signal. Move it out of the "
                f"channels with frame.set_index({name!r})"
            )


def _describe_non_signal(column: Series) -> str | None:
    if column.dtype.kind not in "biuf":
        return f"has dtype {column.dtype}"
    steps = np.diff(column.iloc[:MIN_CLOCK_ROWS].to_numpy(float, na_value=np.nan))
    if TIME_NAME_PATTERN.fullmatch(str(column.name)):
        is_clock = (steps >= 0).all()
    else:  # Fewer rows of a slow signal can lie on a line.
        is_clock = len(column) >= MIN_CLOCK_ROWS and np.ptp(steps) < 1e-3 * steps.min()
    return "is a time axis or a counter" if is_clock else None


def convert_dataframe(frame: DataFrame) -> NDArray[np.floating]:
    """Return the values as floats, with NaN for missing ones. Raise for a non-numeric column."""
    if any(dtype.kind not in "biuf" for dtype in frame.dtypes):
        check_signal_columns(frame)
    is_float32 = all(dtype.kind == "f" and dtype.itemsize == 4 for dtype in frame.dtypes)
    return np.asarray(frame.to_numpy(np.float32 if is_float32 else np.float64, na_value=np.nan))
