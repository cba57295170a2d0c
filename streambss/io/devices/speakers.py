"""Speakers or headphones as a sink of blocks."""

import math
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from streambss.block import Array, Block
from streambss.errors import DeviceError, InputError
from streambss.io.devices import portaudio
from streambss.io.devices.capture import PERIOD_SECONDS, POLL_INTERVAL_SECONDS, Capture
from streambss.io.devices.limiter import PeakLimiter
from streambss.io.devices.playout import JitterBuffer


def scale_to_input_level(block: Block) -> Array:
    """Return the samples, with each source scaled to its level in its loudest input channel."""
    if block.unmixing is None:
        return block.data
    return block.data * np.abs(np.linalg.pinv(block.unmixing)).max(axis=0)


class Speakers:
    """An output device with a limiter and a bounded queue. It plays inside a `with` block."""

    def __init__(self, device: portaudio.Device, samplerate: float, channels: int) -> None:
        if channels > device.max_channels:
            raise DeviceError(
                f"{device.name} has {device.max_channels} output channels, not {channels}; "
                "choose one output to play"
            )
        portaudio.check_settings(device, "output", channels=channels, samplerate=samplerate)
        self.device = device
        self.samplerate = samplerate
        self.channels = channels
        self._limiter = PeakLimiter(samplerate)
        self._queue = JitterBuffer(samplerate, channels)
        self._condition = threading.Condition()
        self._samples_since_callback = 0
        self._latency = 0.0
        self._is_disconnected = False
        self._exit_stack = ExitStack()

    @property
    def latency_seconds(self) -> float:
        """The time in seconds until the last queued sample is played."""
        return self._latency + len(self._queue) / self.samplerate

    def __enter__(self) -> Self:
        stream = portaudio.run_stream(
            self.device,
            "output",
            channels=self.channels,
            samplerate=self.samplerate,
            blocksize=math.ceil(PERIOD_SECONDS * self.samplerate),
            callback=self._fill_device_buffer,
            finished_callback=lambda: setattr(self, "_is_disconnected", True),
        )
        self._latency = self._exit_stack.enter_context(stream)
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def play(self, samples: Array, *, live: bool) -> None:
        """Queue `samples` of shape (samples, channels) or (samples, 1). NaN plays as silence.

        If `live`, this never blocks and may skip samples. Otherwise it blocks and skips none.
        """
        samples = self._limiter.limit_peaks(np.where(np.isfinite(samples), samples, 0.0))
        samples = np.broadcast_to(samples, (len(samples), self.channels))
        with self._condition:
            if live:
                self._samples_since_callback += len(samples)
                self._check_device(
                    has_timed_out=self._samples_since_callback
                    > Capture.timeout_seconds * self.samplerate
                )
                self._queue.append_live_samples(samples)
            else:
                self._wait_for_queue_length(self._queue.max_length)
                self._queue.append_samples(samples)

    def drain(self) -> None:
        """Wait until all queued samples have been played."""
        # Closing discards the device's buffer, so flush it with silence first.
        silence = np.zeros((round(self._latency * self.samplerate) + self._queue.max_length, 1))
        self.play(silence, live=False)
        with self._condition:
            self._wait_for_queue_length(0)

    def _fill_device_buffer(
        self, out: Array, sample_count: int, _times: object, _status: object
    ) -> None:
        """PortAudio's callback: fill `out` from the queue, and pad it with silence."""
        with self._condition:
            samples = self._queue.pop_samples(sample_count)
            self._samples_since_callback = 0
            self._condition.notify()
        out[: len(samples)] = samples
        out[len(samples) :] = 0

    def _wait_for_queue_length(self, length: int) -> None:
        """Wait until at most `length` samples are queued."""
        idle_seconds = 0.0
        while len(self._queue) > length:
            idle_seconds = (
                0.0
                if self._condition.wait(POLL_INTERVAL_SECONDS)
                else idle_seconds + POLL_INTERVAL_SECONDS
            )
            self._check_device(has_timed_out=idle_seconds > Capture.timeout_seconds)

    def _check_device(self, *, has_timed_out: bool) -> None:
        if self._is_disconnected or has_timed_out:
            raise DeviceError(
                f"{self.device.name} has stopped playing: it was disconnected, or the sound "
                "server exited or stopped responding"
            )


def speakers(
    blocks: Iterable[Block | ArrayLike],
    output: int | None = None,
    *,
    device: int | str | None = None,
    samplerate: float | None = None,
) -> None:
    """Play blocks through a limiter until they end.

    If the blocks come from a microphone, wear headphones to avoid feedback.

    Parameters
    ----------
    blocks : iterable of Block, or of float arrays of shape (samples, channels)
        Full scale is 1. Separated sources are played at their level in the input.
    output : int, optional
        The index of the one column to play, on both the left and the right channel. By default,
        each column goes to its own device channel.
    device : int or str, optional
        A number or part of a name from ``streambss devices``. By default, the system's default.
    samplerate : float, optional
        In hertz, for blocks that have no sample rate.

    Raises
    ------
    DeviceError
        If the device is missing, does not support the channel count or sample rate, or stops.
    InputError
        If the blocks have no sample rate, or the wrong shape or dtype.
    """
    output_device = portaudio.find_device(device, "output")
    sink = None
    with ExitStack() as stack:
        for item in blocks:
            block = item if isinstance(item, Block) else Block(np.asarray(item))
            samples = _get_playback_samples(block, output)
            if sink is None:
                rate = block.samplerate or samplerate
                if rate is None:
                    raise InputError(
                        "the blocks have no sample rate; give --samplerate (samplerate= in Python)"
                    )
                channel_count = samples.shape[1]
                device_channel_count = max(channel_count, min(2, output_device.max_channels))
                sink = stack.enter_context(Speakers(output_device, rate, device_channel_count))
            if samples.shape[1] != channel_count:
                raise InputError(
                    f"expected {channel_count} channels, but this block has {samples.shape[1]}"
                )
            sink.play(samples, live=block.origin.is_audio and not block.origin.is_recorded)
        if sink is not None:
            sink.drain()


def _get_playback_samples(block: Block, output: int | None) -> Array:
    """Validate `block`, and return the columns to play at their playback level."""
    data = block.data
    if data.ndim != 2 or data.dtype.kind != "f":
        raise InputError(
            "blocks must be floats of shape (samples, channels) with a full scale of 1, but got "
            f"{data.dtype} of shape {data.shape}"
        )
    if output is None:
        return scale_to_input_level(block)
    if output not in range(data.shape[1]):
        raise InputError(f"output must be from 0 to {data.shape[1] - 1}, not {output}")
    return scale_to_input_level(block)[:, [output]]
