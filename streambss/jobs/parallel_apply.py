"""Applying a fixed matrix on workers, each of which writes its own rows of the output."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from streambss.block import Block, count_gaps
from streambss.io.ranges import RangeResult, RangeWriter
from streambss.io.recording import Recording

# A range is a few megabytes, so the time to open the files is negligible.
BLOCKS_PER_RANGE = 8


@dataclass(frozen=True)
class RangeTask:
    """Maps the first sample index of a range to what was written and the number of gap rows."""

    recording: Recording
    transform_block: Callable[[Block], Block]
    range_writer: RangeWriter

    @property
    def range_length(self) -> int:
        return BLOCKS_PER_RANGE * self.recording.block_size

    def __call__(self, start: int) -> tuple[RangeResult | None, int]:
        gap_count = 0

        def iter_sources() -> Iterator[Block]:
            nonlocal gap_count
            stop = min(start + self.range_length, self.recording.end or 0)
            for block in self.recording.blocks(start, stop):
                gap_count += count_gaps(block)
                yield self.transform_block(block)

        return self.range_writer.write_blocks(iter_sources()), gap_count
