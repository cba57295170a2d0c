"""Blocks of samples, the metadata that travels with them, and input validation."""

import re
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from streambss.dataframes import (
    convert_dataframe,
    get_column_names,
    is_dataframe,
    split_columns,
)
from streambss.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

Array = NDArray[Any]
Gaps = Literal["raise", "keep", "impute"]
ChannelRole = Literal["signal", "reference", "metadata"]

# The state grows with the square of the channel count, and a WAV file holds no more channels.
MAX_CHANNELS = 1024
ITEM_FORM = "expected a 2-D array of shape (samples, channels)"
FLOAT_DTYPES = np.dtype(np.float64), np.dtype(np.float32)
# Sensors that record an artefact rather than the signal of interest, and their usual names.
REFERENCE_NAME_PATTERNS = {
    "eog": re.compile(r"eog|\b[lr]oc\b", re.IGNORECASE),
    "ecg": re.compile(r"e[ck]g", re.IGNORECASE),
}


@dataclass(frozen=True)
class ChannelInfo:
    """Metadata of one column of a stream. An empty string means unknown.

    Attributes
    ----------
    name : str
    role : {"signal", "reference", "metadata"}
        A reference channel records an artefact, as an ECG lead beside EEG does. A metadata column
        is a clock, a counter, a marker or a channel that is marked bad.
    sensor_type : str
        As MNE names it, such as "eeg", "mag" or "ecg".
    unit : str
        The physical unit of the samples, such as "uV".
    position : tuple of 3 floats, or None
        The sensor's position in metres, in MNE's head frame.
    """

    name: str = ""
    role: ChannelRole = "signal"
    sensor_type: str = ""
    unit: str = ""
    position: tuple[float, ...] | None = None


def describe_channel(
    name: str,
    *,
    sensor_type: str = "",
    unit: str = "",
    position: Array | None = None,
    is_signal: bool = True,
    is_picked: bool = False,
) -> ChannelInfo:
    """Return a `ChannelInfo`, inferring the role and a reference sensor's type from `name`.

    A channel that the user has picked explicitly is always a signal.
    """
    for reference_type, pattern in REFERENCE_NAME_PATTERNS.items():
        if sensor_type not in REFERENCE_NAME_PATTERNS and pattern.search(name):
            sensor_type = reference_type
    role: ChannelRole = "signal" if is_signal or is_picked else "metadata"
    if sensor_type in REFERENCE_NAME_PATTERNS and not is_picked:
        role = "reference"
    if position is None or not np.isfinite(position).all():
        return ChannelInfo(name, role, sensor_type, unit)
    return ChannelInfo(name, role, sensor_type, unit, tuple(position.tolist()))


@dataclass(frozen=True)
class Origin:
    """Metadata of the input stream. Processors pass it on unchanged.

    Attributes
    ----------
    is_audio : bool
        The samples are sound.
    is_recorded : bool
        The samples do not arrive in real time, so lookahead delays nobody.
    gaps : {"raise", "keep", "impute"}
        Whether a row with NaN is an error or a missing measurement.
    header : object
        The format's own metadata, for its writer.
    channels, carried : tuple of ChannelInfo
        The input's columns in `Block.data` and `Block.carried`. Empty if unknown.
    """

    is_audio: bool = False
    is_recorded: bool = False
    gaps: Gaps = "raise"
    header: Any = None
    channels: tuple[ChannelInfo, ...] = ()
    carried: tuple[ChannelInfo, ...] = ()


@dataclass(eq=False, slots=True)
class Block:
    """Consecutive samples of a stream.

    Attributes
    ----------
    data : ndarray of shape (samples, channels)
        ``np.asarray(block)`` returns the same array.
    start : int
        Index of the first sample in the input stream.
    samplerate : float or None
        In hertz.
    channel_names : tuple of str, or None
    unmixing : ndarray of shape (channels, input channels), or None
    mean : ndarray of shape (input channels,), or None
        The transform from the input, ``(x - mean) @ unmixing.T``, at the end of the block. Both are
        None before the first stage, and for a room, which no matrix describes.
    carried : ndarray of shape (samples, columns), or None
        Columns that are passed through and never separated, such as timestamps.
    origin : Origin
        Metadata of the input stream.
    speech : ndarray of shape (samples, channels), or None
        For the output of a room: the label of the talker who is speaking in each column, or -1.
    """

    data: Array
    start: int = 0
    samplerate: float | None = None
    channel_names: tuple[str, ...] | None = None
    unmixing: Array | None = None
    mean: Array | None = None
    carried: Array | None = None
    origin: Origin = Origin()
    speech: Array | None = None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.data, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.data)

    def slice_rows(self, start: int, stop: int) -> Block:
        """Return a view of the rows ``start:stop``, indexed from this block's first row."""
        return Block(
            self.data[start:stop],
            self.start + start,
            self.samplerate,
            self.channel_names,
            self.unmixing,
            self.mean,
            None if self.carried is None else self.carried[start:stop],
            self.origin,
            None if self.speech is None else self.speech[start:stop],
        )


def create_output_block(block: Block, data: Array, unmixing: Array, mean: Array) -> Block:
    """Return the block of `data`, which is ``(block.data - mean) @ unmixing.T``.

    The transform is copied, and composed with that of `block`, so that it starts from the input.
    """
    if block.unmixing is None or block.mean is None:
        unmixing, mean = unmixing.copy(), mean.copy()
    else:
        mean = block.mean + np.linalg.pinv(block.unmixing) @ mean
        unmixing = unmixing @ block.unmixing
    return Block(
        data, block.start, block.samplerate, None, unmixing, mean, block.carried, block.origin
    )


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Return consecutive blocks as one, with the metadata of the first."""
    if len(blocks) == 1:
        return blocks[0]
    return replace(
        blocks[0],
        data=np.concatenate([block.data for block in blocks]),
        carried=_concatenate_optional([block.carried for block in blocks]),
        speech=_concatenate_optional([block.speech for block in blocks]),
    )


def _concatenate_optional(arrays: list[Array | None]) -> Array | None:
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if len(present) == len(arrays) else None


class BlockSequencer:
    """Converts the items of a stream to `Block`s whose `start` indices never run backwards.

    A bare array starts where the previous item ended, and so does a block with an earlier `start`,
    such as the default of 0. A later `start` marks lost samples, and is kept.
    A DataFrame's columns are matched by name to `channel_names`, or else to the first one's, and
    its other columns, such as times and text, are carried.
    """

    def __init__(self, channel_names: tuple[str, ...] | None = None) -> None:
        self._next_index, self._channel_names = 0, channel_names

    def wrap_item(self, item: ArrayLike) -> Block:
        if isinstance(item, Block):
            block = item
        elif type(item) is not np.ndarray and is_dataframe(item):
            block = self._wrap_dataframe(item)
        else:
            block = Block(_convert_item(item), self._next_index)
        if block.start < self._next_index:
            block = replace(block, start=self._next_index)
        self._next_index = block.start + len(block.data)
        return block

    def _wrap_dataframe(self, frame: DataFrame) -> Block:
        numeric, other = split_columns(frame, self._channel_names)
        self._channel_names = self._channel_names or get_column_names(numeric)
        carried = other.to_numpy(object) if other.shape[1] else None
        data = convert_dataframe(numeric)
        return Block(data, self._next_index, None, self._channel_names, carried=carried)


def _convert_item(item: ArrayLike) -> Array:
    """Return a stream's item as a 2-D array, or raise an `InputError` that shows that form."""
    if type(item) is np.ndarray and item.ndim == 2:
        return item
    if isinstance(item, bytes | bytearray | memoryview):
        example = 'np.frombuffer(item, "<i2").reshape(-1, channel_count)'
        raise InputError(f"an item is {type(item).__name__}; {ITEM_FORM}, such as {example}")
    # A (timestamp, chunk) pair is ragged, and a (left, right) pair would be read transposed.
    if isinstance(item, tuple) and not all(type(row) in (tuple, list) for row in item):
        types = ", ".join(type(element).__name__ for element in item[:4])
        raise InputError(
            f"an item is a tuple of ({types}); {ITEM_FORM}: yield only the samples, or "
            "Block(samples, carried=timestamps[:, None]) to keep a timestamp for each"
        )
    try:
        array = np.asanyarray(item)
    except ValueError as error:
        raise InputError(f"an item is a ragged {type(item).__name__}; {ITEM_FORM}") from error
    if array.ndim != 2:
        raise InputError(
            f"an item of type {type(item).__name__} has shape {array.shape}; {ITEM_FORM}, such as "
            "item.reshape(-1, channel_count) for one sample or for interleaved samples"
        )
    return array


def _is_iterable(value: object) -> bool:
    """Unlike `iter`, this does not start to read a pipe or a device."""
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def check_iterable(blocks: object) -> None:
    """Raise an `InputError` if `blocks` is not a stream, such as one array or a file's name."""
    if isinstance(blocks, AsyncIterable):
        raise InputError("blocks is an async iterable; pass it to separate_async")
    if (
        isinstance(blocks, str | Block)
        or getattr(blocks, "ndim", 3) < 3
        or not _is_iterable(blocks)
    ):
        raise InputError(
            f"blocks is a single {type(blocks).__name__}; expected an iterable of "
            "(samples, channels) arrays: put one array in a list, and open a file with read"
        )


def iter_blocks(blocks: Iterable[ArrayLike]) -> Iterator[Block]:
    """Validate `blocks` now, and return an iterator of its items through a `BlockSequencer`."""
    check_iterable(blocks)
    return map(BlockSequencer().wrap_item, blocks)


def check_shape(shape: tuple[int, ...], channel_count: int | None = None) -> None:
    """Raise an `InputError` unless `shape` is (samples, channels), with `channel_count` if set."""
    if len(shape) != 2:
        raise InputError(f"samples must be 2-D, (samples, channels), but have shape {shape}")
    if channel_count is not None:
        if shape[1] != channel_count:
            raise InputError(f"expected {channel_count} channels, but this block has {shape[1]}")
    elif shape[1] < 2:
        raise InputError(
            f"separation needs at least 2 channels, one for each source, but there is {shape[1]}"
        )
    elif shape[1] > MAX_CHANNELS:
        raise InputError(
            f"{shape[1]} channels is past the limit of {MAX_CHANNELS}; "
            "if the array is (channels, samples), transpose it"
        )


def as_samples(samples: ArrayLike, channel_count: int | None = None) -> Array:
    """Return `samples` as a C-contiguous float32 or float64 array, copying only if necessary."""
    samples = samples.data if isinstance(samples, Block) else samples
    if (
        type(samples) is np.ndarray
        and samples.shape[1:] == (channel_count,)
        and samples.dtype in FLOAT_DTYPES
    ):
        return np.ascontiguousarray(samples)
    if is_dataframe(samples):
        samples = convert_dataframe(samples)
    if isinstance(samples, np.ma.MaskedArray):
        samples = np.ma.filled(samples.astype(np.result_type(samples, np.float32)), np.nan)
    array = np.asarray(samples)
    check_shape(array.shape, channel_count)
    if array.dtype.kind == "c":
        raise InputError("complex samples are not supported; pass real channels")
    if array.dtype.kind not in "fiub":
        raise InputError(f"samples must be real numbers, but have dtype {array.dtype}")
    return np.ascontiguousarray(array, np.float32 if array.dtype.char == "f" else np.float64)


def find_gaps(samples: Array, gaps: Gaps, start: int) -> NDArray[np.bool_]:
    """Return a mask of the rows that contain NaN or infinity, or raise if `gaps` is "raise".

    `start` is the stream index of the first row, for the error message.
    """
    is_invalid = ~np.isfinite(samples)
    if gaps == "raise" and is_invalid.any():
        row, channel = np.argwhere(is_invalid)[0]
        raise InputError(
            f"sample {start + int(row)}, channel {channel} (counted from 0) is "
            f'{samples[row, channel]}; remove it, or pass gaps="keep" to skip such rows'
        )
    return np.asarray(is_invalid.any(axis=1))


def count_gaps(block: Block) -> int:
    """Return the number of rows with NaN or infinity, in a stream that allows them."""
    if block.origin.gaps == "raise" or np.isfinite(block.data).all():
        return 0
    return int(find_gaps(block.data, block.origin.gaps, block.start).sum())
