"""Parallel writing of row ranges into partial files whose rows have a fixed size."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from streambss.block import Block
from streambss.errors import wrap_file_errors
from streambss.io.encoder import Encoder, OutputKind, OutputLayout, OutputTotals
from streambss.io.partial_file import (
    FilePosition,
    RangeBytes,
    compute_checksum,
    get_marker_path,
    get_partial_path,
    start_writeback,
)

# An NFS client writes back whole pages, so two hosts that write to one page can overwrite each
# other's bytes. This is the largest page size in use.
PAGE_BYTES = 1 << 16


class RangeResult(NamedTuple):
    """The increments that one range adds to the totals and to each file."""

    totals: OutputTotals
    increments: list[RangeBytes]


@dataclass(frozen=True)
class RangeWriter:
    """A picklable handle with which another process writes into the partial files of `targets`.

    The first target's marker file contains `token` for as long as the job that created this handle
    owns the output.
    """

    targets: tuple[Path, ...]
    encoder_class: type[Encoder]
    layouts: tuple[OutputLayout, ...]
    kind: OutputKind
    token: str

    def write_blocks(self, blocks: Iterable[Block]) -> RangeResult | None:
        """Write consecutive `blocks` at their offsets.

        Return None if the partial files are inaccessible from this machine or belong to another
        job.
        """
        encoders = list(map(self.encoder_class, self.layouts))
        totals = OutputTotals(kind=self.kind)
        with wrap_file_errors(f"write {self.targets[0]}"), ExitStack() as stack:
            try:
                if get_marker_path(self.targets[0]).read_text() != self.token:
                    return None
                files = [
                    stack.enter_context(get_partial_path(target).open("r+b"))
                    for target in self.targets
                ]
            except OSError:
                return None
            first_row = row_count = 0
            payloads = [bytearray() for _ in encoders]
            for block in blocks:
                totals.row_count = block.start - self.layouts[0].start
                first_row = totals.row_count - row_count
                for payload, encoder in zip(payloads, encoders, strict=True):
                    payload.extend(memoryview(encoder.encode_block(block, totals)))
                row_count += len(block)
            increments = []
            for file, encoder, payload in zip(files, encoders, payloads, strict=True):
                row_bytes = len(payload) // max(row_count, 1)
                offset = len(encoder.build_header(0)) + first_row * row_bytes
                increments.append(_write_whole_pages(file, memoryview(payload), offset))
        totals.row_count = row_count
        return RangeResult(totals, increments)


def _write_whole_pages(file: BinaryIO, payload: memoryview, offset: int) -> RangeBytes:
    """Write the part of `payload` that fills whole pages when it is placed at `offset`."""
    start = min(-offset % PAGE_BYTES, len(payload))
    stop = len(payload) - (len(payload) - start) % PAGE_BYTES
    if start < stop:
        file.seek(offset + start)
        file.write(payload[start:stop])
        start_writeback(file, offset + start, offset + stop)
    pages = FilePosition(stop - start, compute_checksum(payload[start:stop], offset + start))
    return RangeBytes(bytes(payload[:start]), pages, bytes(payload[stop:]))
