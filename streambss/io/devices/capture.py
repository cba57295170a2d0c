"""Base classes of live sources: a bounded queue between a producer thread and the consumer."""

import math
import threading
import time
from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import numpy as np

from streambss._util.buffers import BlockQueue
from streambss._util.closing import Closeable, GeneratorSet
from streambss.block import Array, Block, concatenate_blocks
from streambss.errors import DeviceError, InputError
from streambss.io.reader import FormatReader, warn_input
from streambss.io.recording import ChannelPick, Recording

# Duration of one device buffer: short relative to the latency of room separation, and long relative
# to the Python overhead per callback.
PERIOD_SECONDS = 0.01
# Interval between checks of the stop flag. Timeouts count these intervals rather than wall-clock
# time, so that a suspended process does not time out when it is resumed.
POLL_INTERVAL_SECONDS = 0.1


def create_template(
    reader: FormatReader, dtype: type, pick: ChannelPick, carry_unpicked: bool
) -> Block:
    """Return an empty block for a device's columns, with `pick` applied as for a file."""
    recording = Recording(
        reader, pick=pick, carry_unpicked=carry_unpicked, block_size=None, start=0, samplerate=None
    )
    return Block(
        np.empty((0, recording.channels), dtype),
        samplerate=recording.samplerate,
        channel_names=recording.channel_names,
        carried=np.empty((0, len(recording.carried_names))) if recording.carried_names else None,
        origin=replace(recording.origin, is_recorded=False),
    )


class Capture(Closeable):
    """An iterable of blocks whose samples arrive in real time.

    The source opens when iteration starts and closes when it ends, or on `close`. Each block holds
    all consecutive samples that have arrived since the previous block, so a delayed consumer
    catches up in one step. If the queue overflows, the oldest samples are dropped and the next
    block's `start` skips them.

    Attributes
    ----------
    name : str
        The source's name in messages.
    template : Block of shape (0, channels)
        An empty block with the stream's dtype, sample rate, channel names and origin.
    samplerate, channels, channel_names, origin
        See `Recording`.
    lost : int
        The number of samples dropped so far, by the queue or by the device.
    latency : float
        The estimated time in seconds from the capture of a sample to its arrival in the queue.
    start_time : float
        The capture time of sample 0 on the `time.monotonic` clock, once samples have arrived.
    """

    #: Capacity of the queue in seconds, which bounds latency and memory.
    max_queue_seconds = 2.0
    #: A `DeviceError` is raised if no sample arrives for this long.
    timeout_seconds = 5.0

    def __init__(self, name: str, template: Block, duration: float | None) -> None:
        if template.samplerate is None:
            raise InputError(
                f"{name} has no sample rate, which a live run needs; give --samplerate"
            )
        if duration is not None and not duration > 0:
            raise InputError(f"duration must be a positive number of seconds, not {duration}")
        self.name = name
        self.template = template
        self.samplerate = template.samplerate
        self.channels = template.data.shape[1]
        self.origin = template.origin
        self.channel_names = template.channel_names
        self.lost = 0
        self.latency = self.start_time = 0.0
        self._target_length = np.rint((duration or math.inf) * self.samplerate)
        self._next_index = 0
        self._queue = BlockQueue()
        self._condition = threading.Condition()
        self._was_iterated = self._is_stopped = False
        self._error: Exception | None = None
        self._iterators = GeneratorSet()

    @abstractmethod
    def _run_producer(self) -> AbstractContextManager[None]:
        """Return a context in which a producer calls `_enqueue_samples`."""

    def stop(self) -> None:
        """End the stream after the queued samples. Safe to call from a signal handler."""
        self._is_stopped = True

    def close(self) -> None:
        """End the stream, and release the device."""
        self.stop()
        self._iterators.close_generators()

    def __iter__(self) -> Generator[Block]:
        return self._iterators.track_generator(self._generate_blocks())

    def _generate_blocks(self) -> Generator[Block]:
        if self._was_iterated:
            raise InputError(
                f"{self.name} has been read already; open it again to read more samples"
            )
        self._was_iterated = True
        with self._run_producer():
            try:
                while (block := self._dequeue_block()) is not None:
                    yield block
            finally:
                self.stop()
                if self.lost:
                    warn_input(
                        f"{self.lost:,} samples ({self.lost / self.samplerate:.2f} s) from "
                        f"{self.name} were lost; if they were not read in time, use fewer channels "
                        "or a lower sample rate, or close other programs"
                    )
        if self._error is not None:
            raise self._error

    def _enqueue_samples(
        self, data: Array, carried: Array | None = None, dropped_count: int = 0
    ) -> None:
        """Queue a copy of the samples. `dropped_count` samples were lost just before them."""
        with self._condition:
            if self._is_stopped:
                return
            if not self._next_index:
                age = self.latency + (dropped_count + len(data) - 1) / self.samplerate
                self.start_time = time.monotonic() - age
            dropped_count = int(min(dropped_count, self._target_length - self._next_index))
            self.lost += dropped_count
            self._next_index += dropped_count
            if sample_count := int(min(len(data), self._target_length - self._next_index)):
                remaining_capacity = max(
                    round(self.max_queue_seconds * self.samplerate) - sample_count, 0
                )
                self.lost += sum(map(len, self._queue.pop_blocks(remaining_capacity)))
                block = replace(self.template, data=data, start=self._next_index, carried=carried)
                self._queue.append_block(block.slice_rows(0, sample_count))
                self._next_index += sample_count
            if self._next_index == self._target_length:
                self.stop()
            self._condition.notify()

    def _enqueue_rows(self, rows: Array, dropped_count: int = 0) -> None:
        """Queue a copy of `rows`, which have all columns of the reader of `create_template`."""
        header = self.template.origin.header
        data = rows.take(header.channels, axis=1).astype(self.template.data.dtype, copy=False)
        self._enqueue_samples(
            data, rows.take(header.carried, axis=1) if header.carried else None, dropped_count
        )

    def _stop_with_error(self, error: Exception) -> None:
        """End the stream, and raise `error` in the consumer after the queued samples."""
        with self._condition:
            if not self._is_stopped:
                self._error = error
                self.stop()

    def _dequeue_block(self) -> Block | None:
        """Wait for samples and return the first consecutive run, or None at the end."""
        with self._condition:
            for _ in range(round(self.timeout_seconds / POLL_INTERVAL_SECONDS)):
                if self._condition.wait_for(
                    lambda: self._queue.sample_count or self._is_stopped, POLL_INTERVAL_SECONDS
                ):
                    break
            else:
                self._stop_with_error(
                    DeviceError(
                        f"{self.name} has sent nothing for {self.timeout_seconds:g} s and seems "
                        "frozen; reconnect it, or restart its software"
                    )
                )
            if not self._queue.sample_count:
                return None
            # Count the samples up to the first discontinuity in the sample indices.
            sample_count = 0
            start = self._queue.blocks[0].start
            for block in self._queue.blocks:
                if block.start != start + sample_count:
                    break
                sample_count += len(block)
            blocks = self._queue.pop_blocks(self._queue.sample_count - sample_count)
        return concatenate_blocks(blocks)


class PolledCapture(Capture):
    """A live source that has no callback thread, and is polled by a thread started here."""

    @abstractmethod
    def _produce_samples(self) -> None:
        """Call `_enqueue_samples` until the stream is stopped or exhausted."""

    @contextmanager
    def _run_producer(self) -> Iterator[None]:
        def run_producer() -> None:
            try:
                self._produce_samples()
            except Exception as error:
                self._stop_with_error(error)
            self.stop()

        thread = threading.Thread(target=run_producer, name=self.name, daemon=True)
        thread.start()
        try:
            yield
        finally:
            thread.join(self.timeout_seconds)
