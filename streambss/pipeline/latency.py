"""Adapting a processor's time-aligned output to a device that needs a constant latency."""

from collections.abc import Iterable

import numpy as np

from streambss._util.buffers import BlockQueue
from streambss.block import Array, Block
from streambss.processor import StreamInfo


class FixedLatencyBuffer:
    """Delays an output stream by exactly `latency_samples`, starting with zeros.

    Parameters
    ----------
    output_info : StreamInfo
        The processor's output.
    latency_samples : int
        At least the processor's `latency_samples`, so that the buffer never runs empty.
    """

    def __init__(self, output_info: StreamInfo, latency_samples: int) -> None:
        self.latency_samples = latency_samples
        self._empty = output_info.create_empty_block().data
        self._queue = BlockQueue()
        self._queue.append_block(Block(np.zeros((latency_samples, output_info.channel_count))))

    def delay_outputs(self, outputs: Iterable[Array], input_count: int) -> Array:
        """Queue the `outputs` for `input_count` input samples, and return that many samples."""
        for samples in outputs:
            self._queue.append_block(Block(samples))
        due = self._queue.pop_blocks(max(self._queue.sample_count - input_count, 0))
        return np.concatenate([self._empty, *due], dtype=self._empty.dtype)
