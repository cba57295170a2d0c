"""Real-time playback of a recording, as a substitute for a live device."""

import itertools
import math
import time
from collections.abc import Iterable
from dataclasses import replace

from streambss.block import Block
from streambss.errors import InputError
from streambss.io.devices.capture import PERIOD_SECONDS, POLL_INTERVAL_SECONDS, PolledCapture


class Replay(PolledCapture):
    """A live source that delivers `blocks` no faster than their sample rate."""

    def __init__(self, blocks: Iterable[Block], name: str, duration: float | None = None) -> None:
        iterator = iter(blocks)
        first_block = next(iterator, None)
        if first_block is None:
            raise InputError(f"{name} holds no samples")
        template = replace(
            first_block.slice_rows(0, 0), origin=replace(first_block.origin, is_recorded=False)
        )
        super().__init__(name, template, duration)
        self._blocks = itertools.chain([first_block], iterator)
        # At a very low sample rate, one sample period can exceed the default timeout.
        self.timeout_seconds += 1 / self.samplerate

    def _produce_samples(self) -> None:
        period_length = math.ceil(PERIOD_SECONDS * self.samplerate)
        due_time = time.monotonic()
        for block in self._blocks:
            for start in range(0, len(block), period_length):
                chunk = block.slice_rows(start, start + period_length)
                due_time += len(chunk) / self.samplerate
                self._wait_until(due_time)
                if self._is_stopped:
                    return
                self.latency = time.monotonic() - due_time
                self._enqueue_samples(chunk.data, chunk.carried)

    def _wait_until(self, due_time: float) -> None:
        while not self._is_stopped and (remaining_seconds := due_time - time.monotonic()) > 0:
            time.sleep(min(remaining_seconds, POLL_INTERVAL_SECONDS))
