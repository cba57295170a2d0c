"""Sample buffers: one that regroups rows into blocks of fixed length, and a FIFO of blocks."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import DTypeLike

from streambss._util.state import Stateful
from streambss.block import Array, Block, concatenate_blocks


class BlockBuffer(Stateful):
    """Regroups chunks of any length into blocks of `length` rows.

    `length` starts as `capacity`, and may be reduced while the buffer is empty.
    """

    def __init__(self, capacity: int, channel_count: int, dtype: DTypeLike = float) -> None:
        self.buffer = np.zeros((capacity, channel_count), dtype)
        self.length = capacity
        self.row_count = 0

    @property
    def remaining_capacity(self) -> int:
        """The number of rows until the block is complete."""
        return self.length - self.row_count

    def append_rows(self, rows: Array) -> None:
        """Append at most `remaining_capacity` rows."""
        start = self.row_count
        self.row_count = start + len(rows)
        self.buffer[start : self.row_count] = rows

    def push_rows(self, rows: Array) -> Iterator[Array]:
        """Yield each block that `rows` complete, as a view that the next one overwrites."""
        while len(rows):
            count = self.remaining_capacity
            self.append_rows(rows[:count])
            rows = rows[count:]
            if not self.remaining_capacity:
                yield self.flush_rows()

    def flush_rows(self) -> Array:
        """Remove and return the buffered rows, as a view that the next append overwrites."""
        rows, self.row_count = self.buffer[: self.row_count], 0
        return rows


class BlockQueue:
    """A FIFO of copied blocks, which keep their `start` indices and carried columns."""

    def __init__(self) -> None:
        self.blocks: deque[Block] = deque()
        self.sample_count = 0

    def append_block(self, block: Block) -> None:
        if len(block):
            carried = None if block.carried is None else block.carried.copy()
            self.blocks.append(replace(block, data=np.array(block.data), carried=carried))
            self.sample_count += len(block)

    def pop_blocks(self, keep_count: int = 0) -> list[Block]:
        """Remove and return all but the newest `keep_count` samples."""
        popped = []
        while (excess_count := self.sample_count - keep_count) > 0:
            block = self.blocks.popleft()
            if len(block) > excess_count:
                self.blocks.appendleft(block.slice_rows(excess_count, len(block)))
                block = block.slice_rows(0, excess_count)
            self.sample_count -= len(block)
            popped.append(block)
        return popped

    def pop_segments(self, keep_count: int = 0) -> list[Block]:
        """Like `pop_blocks`, but join the blocks that no lost samples separate."""
        segments: list[list[Block]] = []
        for block in self.pop_blocks(keep_count):
            if segments and segments[-1][-1].start + len(segments[-1][-1]) == block.start:
                segments[-1].append(block)
            else:
                segments.append([block])
        return [concatenate_blocks(blocks) for blocks in segments]

    def get_state(self) -> dict[str, Array]:
        """Return the queued samples. Carried columns may hold text, so they are stored as JSON."""
        if not self.blocks:
            return {}
        state = {
            "queue.data": np.concatenate([block.data for block in self.blocks]),
            # The block boundaries matter: the rounding of a matrix product depends on them.
            "queue.spans": np.array([(block.start, len(block)) for block in self.blocks]),
        }
        if carried := [block.carried for block in self.blocks if block.carried is not None]:
            rows = np.concatenate(carried)
            state["queue.carried"] = np.array(json.dumps([rows.dtype.str, rows.tolist()]))
        return state

    def set_state(self, state: Mapping[str, Array], template: Block) -> None:
        """Replace the contents by those of `state`, with the metadata of `template`."""
        self.pop_blocks()
        if "queue.data" not in state:
            return
        whole = replace(template, data=state["queue.data"], carried=None)
        if "queue.carried" in state:
            dtype, rows = json.loads(str(state["queue.carried"]))
            whole.carried = np.array(rows, dtype)
        starts, lengths = state["queue.spans"].T.tolist()
        for start, span in zip(starts, pairwise(accumulate(lengths, initial=0)), strict=True):
            self.append_block(replace(whole.slice_rows(*span), start=start))
