"""The interface of format encoders.

Every format is first written to an append-only partial file with a header of fixed size, so the
file's length is all that is needed to resume. If the format is compressed, or its scaling depends
on the whole stream, the partial file is a plain WAV or .npy file (a spool) that is converted once,
at the end.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from streambss.block import Array, Block, ChannelInfo
from streambss.errors import InputError
from streambss.io.reader import Header, Subject
from streambss.io.recording import BLOCK_VALUE_COUNT
from streambss.io.timeline import Timeline

OutputKind = Literal["auto", "sources", "talkers", "channels"]
#: The kinds of metadata whose loss is reported, as the warning names them.
MetadataKind = Literal[
    "annotations", "start time", "subject", "sensor positions", "bad channel marks"
]


@dataclass(frozen=True)
class OutputColumn:
    """One column of an output file.

    Attributes
    ----------
    name : str
        The name in the input, or a generated one such as "source 1".
    index : int
        The column's index in `Block.data`, or in `Block.carried` if `is_carried`.
    input_index : int or None
        Its index in the input file, or None if it is not one of that file's columns.
    is_carried : bool
    is_companion : bool
        Whether it holds timestamps, labels or status codes rather than measurements.
    """

    name: str
    index: int
    input_index: int | None = None
    is_carried: bool = False
    is_companion: bool = False

    def get_values(self, block: Block) -> Array:
        """Return this column of `block`, with shape (samples,)."""
        return np.asarray(block.carried if self.is_carried else block.data)[:, self.index]


@dataclass(frozen=True)
class OutputLayout:
    """The properties of one output file that the first block determines.

    Attributes
    ----------
    format, subtype, kind, samplerate
        See `write`.
    columns : tuple of OutputColumn
    dtype : str
        The dtype of the blocks.
    header : Header or None
        The input's header.
    start : int
        The index in the input of the output's first sample.
    path : Path or None
        The name that was requested for the output, or None for standard output.
    """

    format: str
    subtype: str | None
    kind: OutputKind
    columns: tuple[OutputColumn, ...]
    dtype: str
    samplerate: float | None
    header: Header | None
    start: int
    path: Path | None

    @property
    def input_timeline(self) -> Timeline:
        return self.header.timeline if self.header else Timeline()

    @property
    def subject(self) -> Subject:
        return self.header.subject if self.header else Subject()

    def get_metadata[Metadata](self, metadata_type: type[Metadata]) -> Metadata | None:
        """Return the input's metadata if it is an instance of `metadata_type`, or else None."""
        metadata = self.header and self.header.metadata
        return metadata if isinstance(metadata, metadata_type) else None

    def get_column_info(self, column: OutputColumn) -> ChannelInfo:
        """Return the input's metadata of `column`, which is empty for a new column."""
        if self.header is None or column.input_index is None:
            return ChannelInfo()
        return self.header.column_infos[column.input_index]

    def get_samplerate(self) -> float:
        """Return `samplerate`, or raise an `InputError` for a format that needs one."""
        if self.samplerate is None:
            raise InputError(
                f"{self.format.upper()} needs a sample rate, but the input has none; give "
                "--samplerate (samplerate= in Python)"
            )
        return self.samplerate

    def crop_timeline(self, row_count: int) -> Timeline:
        """Return the timeline of an output of `row_count` rows."""
        return self.input_timeline.crop_rows(self.start, row_count, self.samplerate)

    @property
    def is_copy(self) -> bool:
        """Whether every column is a column of the input file."""
        return all(column.input_index is not None for column in self.columns)


@dataclass
class OutputTotals:
    """Statistics of the samples written so far. All fields are JSON values.

    Attributes
    ----------
    row_count : int
        The number of rows.
    unrepresentable_count : int
        Positive if there were values that the format cannot represent, such as NaN in audio.
    peak : float
        The largest magnitude, for formats that have a full scale.
    kind : {"auto", "sources", "talkers", "channels"}
        The kind of the first non-silent block. Leading silence does not determine it.
    signal_peak : float or None
        The largest magnitude outside clicks; None until `Encoder.measure_levels` has run.
    limited_count : int
        The number of rows in which a click is limited to full scale.
    signs : list of float, or None
        The polarity, +1 or -1, of each source's contribution to the input channels.
    """

    row_count: int = 0
    unrepresentable_count: int = 0
    peak: float = 0.0
    kind: OutputKind = "auto"
    signal_peak: float | None = None
    limited_count: int = 0
    signs: list[float] | None = None


class Encoder:
    """Encodes blocks for a partial file, and converts that file to the final format.

    The constructor raises an `InputError` for a layout that the format cannot represent. This base
    class writes rows of `dtype` with no header.
    """

    #: The partial file's extension if it is a spool, or None if it is already in the final format.
    spool_suffix: str | None = None
    #: Whether the format stores companion columns.
    keeps_companions = False
    #: The kinds of the input's metadata that the format stores.
    kept_metadata: tuple[MetadataKind, ...] = ()
    #: Whether the format can be sent to a pipe before its length is known, if it needs no spool.
    supports_streaming = True
    #: Whether rows have a fixed size and encode independently, so they can be written in parallel.
    supports_range_writes = True

    def __init__(self, layout: OutputLayout) -> None:
        self.layout = layout
        self.columns = [
            column for column in layout.columns if self.keeps_companions or not column.is_companion
        ]
        self.dtype = np.dtype(layout.dtype)

    @classmethod
    def needs_file_per_column(cls, format: str, header: Header | None) -> bool:
        """Return True if each column of an input with this `header` needs a separate file."""
        return False

    def build_header(self, row_count: int | None) -> bytes:
        """Return the header, whose size is independent of `row_count`. None is for a pipe."""
        return b""

    def encode_block(self, block: Block, totals: OutputTotals) -> bytes | Array:
        """Return the bytes to append for `block`, and update `totals` except for `row_count`."""
        return np.ascontiguousarray(self.gather_columns(block), self.dtype)

    def measure_levels(self, partial_paths: Sequence[Path], totals: OutputTotals) -> None:
        """Update `totals` with statistics that need a pass over all of `partial_paths`."""

    def compute_gain(self, totals: OutputTotals) -> float:
        """Return the scale factor from the appended samples to those in the final file."""
        return 1.0

    def is_partial_final(self, totals: OutputTotals) -> bool:
        """Return True if the partial file needs no conversion, only renaming."""
        return self.spool_suffix is None

    def convert_partial(self, partial_path: Path, target: Path, totals: OutputTotals) -> None:
        """Write the contents of `partial_path` to `target` in the final format."""
        raise NotImplementedError

    def get_warnings(self, totals: OutputTotals, gain: float) -> list[str]:
        """Return a warning message for each thing that the format could not represent."""
        return []

    def keeps_breaks(self, timeline: Timeline) -> bool:
        """Return True if the output records the breaks of `timeline`, as a time column does."""
        return self.keeps_companions

    def list_copied_columns(self, row_count: int) -> list[int]:
        """Return those of `Header.uncarried` that the encoder copies from the input file itself."""
        return []

    @cached_property
    def _is_block_order(self) -> bool:
        return all(
            column.index == index and not column.is_carried
            for index, column in enumerate(self.columns)
        )

    def gather_columns(self, block: Block) -> Array:
        """Return the output's columns of `block`, with shape (samples, columns)."""
        if self._is_block_order and len(self.columns) == block.data.shape[1]:
            return block.data
        return np.stack(
            [column.get_values(block).astype(np.float64) for column in self.columns], axis=1
        )

    def iter_partial_rows(
        self, partial_path: Path, chunk_size: int | None = None
    ) -> Iterator[Array]:
        """Yield the rows of a partial file, `chunk_size` at a time."""
        column_count = len(self.columns)
        with partial_path.open("rb") as file:
            file.seek(len(self.build_header(0)))
            value_count = column_count * (chunk_size or max(1, BLOCK_VALUE_COUNT // column_count))
            while len(values := np.fromfile(file, self.dtype, value_count)):
                yield values.reshape(-1, column_count)


def pack_integers(integers: Array, byte_count: int) -> Array:
    """Return the low `byte_count` bytes of each of `integers`, as little-endian uint8."""
    words = np.ascontiguousarray(integers, "<i2" if byte_count == 2 else "<i4")
    low_bytes: Array = np.ndarray(words.size, f"V{byte_count}", words, strides=words.itemsize)
    return np.ascontiguousarray(low_bytes).view(np.uint8)
