"""Division of a recording into the partitions that a fit reads, and of those into windows."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from streambss._util.buffers import BlockBuffer
from streambss.block import Array, Block, Gaps, as_samples
from streambss.contrasts.representations import SEGMENT_SAMPLES
from streambss.stages.covariance import STARTUP_SAMPLES
from streambss.stages.validation import validate_samples
from streambss.stages.windows import Window, WindowCollector

WINDOW_SAMPLES = 8192
PARTITION_VALUES = 1 << 20
# The partitions that Dask is given at once, which bounds the results that wait to be summed.
DASK_BATCH_SIZE = 512


class Partition(NamedTuple):
    number: int
    samples: ArrayLike


class PartitionMapper(Protocol):
    """Calls a function on every partition of a recording, and yields the results in order."""

    def __call__[Result](self, function: Callable[[Partition], Result], /) -> Iterable[Result]: ...


def get_partition_length(channel_count: int) -> int:
    """Return the number of samples in a partition: whole windows, of about 8 MB in total."""
    return WINDOW_SAMPLES * max(PARTITION_VALUES // (WINDOW_SAMPLES * channel_count), 1)


def create_stream_mapper(open_blocks: Callable[[], Iterable[ArrayLike]]) -> PartitionMapper:
    """Return a mapper over the stream that `open_blocks` returns for each pass."""
    return lambda function: map(function, _iter_partitions(open_blocks()))


def _iter_partitions(blocks: Iterable[ArrayLike]) -> Iterator[Partition]:
    """Yield the partitions of a stream, which do not depend on the lengths of its blocks."""
    buffer: BlockBuffer | None = None
    number = 0
    for block in blocks:
        samples = as_samples(block, buffer.buffer.shape[1] if buffer else None)
        buffer = buffer or BlockBuffer(
            get_partition_length(samples.shape[1]), samples.shape[1], samples.dtype
        )
        buffer.buffer = buffer.buffer.astype(np.result_type(buffer.buffer, samples), copy=False)
        for rows in buffer.push_rows(samples):
            yield Partition(number, Block(rows.copy(), number * buffer.length))
            number += 1
    if buffer and buffer.row_count:
        yield Partition(number, Block(buffer.flush_rows(), number * buffer.length))


class PartitionReader:
    """Iterates over the windows of a partition, each with its index in the recording.

    Attributes
    ----------
    collector : WindowCollector
        Its counters are complete once the iteration has ended.
    """

    def __init__(self, partition: Partition, gaps: Gaps, highpass: float | None) -> None:
        start = partition.samples.start if isinstance(partition.samples, Block) else 0
        self.samples, is_gap = validate_samples(partition.samples, None, gaps, start)
        if is_gap is not None and gaps == "impute":  # A channel with no values at all is constant.
            self.samples = np.where(np.isfinite(self.samples).any(axis=0), self.samples, 0)
        self._gaps = None if is_gap is None else gaps
        self._start = partition.number * get_partition_length(self.samples.shape[1])
        self.collector = WindowCollector(self.samples.shape[1], highpass)

    def __iter__(self) -> Iterator[tuple[int, Window]]:
        row = 0
        while remaining_count := len(self.samples) - row:
            length = WINDOW_SAMPLES
            if (
                self._start + row < STARTUP_SAMPLES < remaining_count
            ):  # Isolate a startup transient.
                length = max(
                    row,
                    SEGMENT_SAMPLES,
                    -(-2 * self.samples.shape[1] // SEGMENT_SAMPLES) * SEGMENT_SAMPLES,
                )
            if remaining_count < 1.5 * length:
                length = remaining_count
            self.collector.window_length = self.collector.remaining_samples = length
            self.collector.add_rows(self.samples[row : row + length], self._gaps)
            if (window := self.collector.take_window()) is not None:
                yield self._start + row, window
            row += length


def create_dask_mapper(array: Any) -> tuple[PartitionMapper, int]:
    """Return a mapper that runs on the workers of a Dask array, and the number of partitions."""
    import dask

    length = get_partition_length(array.shape[1])
    chunks = array.rechunk((length, -1)).to_delayed().ravel()

    def map_partitions[Result](function: Callable[[Partition], Result]) -> Iterator[Result]:
        task = dask.delayed(partial(_call_on_chunk, function, length))
        for first in range(0, len(chunks), DASK_BATCH_SIZE):
            batch = enumerate(chunks[first : first + DASK_BATCH_SIZE], first)
            yield from dask.compute(*(task(number, chunk) for number, chunk in batch))

    return map_partitions, len(chunks)


def _call_on_chunk[Result](
    function: Callable[[Partition], Result], length: int, number: int, chunk: Array
) -> Result:
    return function(Partition(number, Block(chunk, number * length)))
