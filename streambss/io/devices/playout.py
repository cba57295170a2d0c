"""A jitter buffer for audio playback."""

import numpy as np

from streambss._util.buffers import BlockQueue
from streambss.block import Array, Block

# If more live audio than this is queued, the oldest is skipped.
MAX_QUEUE_SECONDS = 0.2
# The minimum fill level to aim for, so that a slightly late block causes no underrun.
TARGET_QUEUE_SECONDS = 0.02
# Audio that stayed queued for this whole interval is skipped. That removes the latency left by a
# stall or by a slower playback clock, at the cost of one small click.
TRIM_INTERVAL_SECONDS = 3.0


class JitterBuffer:
    """A queue of samples of shape (samples, channels). It is not thread-safe."""

    def __init__(self, samplerate: float, channels: int) -> None:
        self.max_length = round(MAX_QUEUE_SECONDS * samplerate)
        self._target_length = round(TARGET_QUEUE_SECONDS * samplerate)
        self._trim_interval = round(TRIM_INTERVAL_SECONDS * samplerate)
        self._queue = BlockQueue()
        self._empty = np.empty((0, channels), np.float32)
        # The lowest fill level, and the number of samples appended, since the last trim.
        self._min_length = self.max_length
        self._appended_count = 0

    def __len__(self) -> int:
        return self._queue.sample_count

    def append_samples(self, samples: Array) -> None:
        self._queue.append_block(Block(samples))

    def append_live_samples(self, samples: Array) -> None:
        """Append live samples, and skip queued samples if the latency has grown."""
        if not len(self):
            self.append_samples(np.zeros((self._target_length, samples.shape[1])))
        self.append_samples(samples)
        self._appended_count += len(samples)
        if len(self) > self.max_length:
            self._skip_samples(len(self) - self._target_length)
        elif self._appended_count >= self._trim_interval:
            excess = self._min_length - self._target_length
            self._skip_samples(excess if excess >= self._target_length else 0)

    def pop_samples(self, count: int) -> Array:
        """Remove and return the next `count` samples, or all if there are fewer."""
        chunks = [block.data for block in self._queue.pop_blocks(max(len(self) - count, 0))]
        self._min_length = min(self._min_length, len(self))
        return np.concatenate([self._empty, *chunks], dtype=np.float32)

    def _skip_samples(self, count: int) -> None:
        self._queue.pop_blocks(max(len(self) - count, 0))
        self._min_length = self.max_length
        self._appended_count = 0
