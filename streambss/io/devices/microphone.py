"""A microphone array as a source of blocks."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from streambss.block import Array, Block
from streambss.errors import DeviceError, InputError
from streambss.io.checks import check_count, check_samplerate
from streambss.io.devices import portaudio
from streambss.io.devices.capture import PERIOD_SECONDS, Capture, create_template
from streambss.io.devices.mono_detection import MonoDetector
from streambss.io.reader import FormatReader
from streambss.io.recording import ChannelPick

# Without an overflow flag, the smallest lag of the samples behind the clock is measured in each
# such window. Scheduling delays leave it unchanged, and clock drift moves it by under 0.1 ms.
LAG_WINDOW_SECONDS = 0.5
_MICROPHONE_ADVICE = (
    "separation needs a microphone for each talker, so use a stereo or array microphone"
)


class ClockLossCounter:
    """Detects lost samples from a lasting increase in the lag of the samples behind the clock."""

    def __init__(self, samplerate: float) -> None:
        self._samplerate = samplerate
        self._received_count = 0
        self._window_end = -math.inf
        self._min_lag = self._previous_min_lag = math.inf

    def count_lost(self, now: float, sample_count: int) -> int:
        """Record a callback at the time `now`, and return the number of newly detected losses."""
        self._received_count += sample_count
        lag, lost_count = now - self._received_count / self._samplerate, 0
        if now >= self._window_end:
            if (increase := self._min_lag - self._previous_min_lag) >= PERIOD_SECONDS / 2:
                lost_count = round(increase * self._samplerate)
            self._previous_min_lag, self._min_lag = self._min_lag, math.inf
            self._window_end = now + LAG_WINDOW_SECONDS
        self._min_lag = min(self._min_lag, lag)
        return lost_count


class Microphone(Capture):
    """The live source that `microphone` returns."""

    def __init__(
        self, device: portaudio.Device, channels: int, template: Block, duration: float | None
    ) -> None:
        super().__init__(device.name, template, duration)
        self._device = device
        self._device_channel_count = channels
        self._last_callback_time = 0.0
        self._mono_detector = MonoDetector(self.samplerate, self.channels)
        # PortAudio's WASAPI backend never sets the overflow flag.
        is_wasapi = device.host_api == portaudio.WASAPI
        self._loss_counter = ClockLossCounter(self.samplerate) if is_wasapi else None

    @contextmanager
    def _run_producer(self) -> Iterator[None]:
        disconnect_error = DeviceError(
            f"{self.name} has gone: it was disconnected, or the sound server exited"
        )
        with portaudio.run_stream(
            self._device,
            "input",
            channels=self._device_channel_count,
            samplerate=self.samplerate,
            blocksize=math.ceil(PERIOD_SECONDS * self.samplerate),
            callback=self._receive_device_buffer,
            finished_callback=lambda: self._stop_with_error(disconnect_error),
        ):
            yield

    def _receive_device_buffer(
        self, data: Array, sample_count: int, times: Any, status: Any
    ) -> None:
        """PortAudio's callback: update `latency` and queue `data`."""
        # Some host APIs leave this timestamp at 0.
        if times.inputBufferAdcTime:
            first_sample_age = times.currentTime - times.inputBufferAdcTime
            self.latency = max(0.0, first_sample_age - sample_count / self.samplerate)
        previous_time, self._last_callback_time = self._last_callback_time, time.monotonic()
        dropped_count = 0
        if self._loss_counter:
            dropped_count = self._loss_counter.count_lost(self._last_callback_time, sample_count)
        elif status.input_overflow and previous_time:
            # PortAudio does not report the size of an overflow, so estimate it from the clock.
            elapsed_count = round((self._last_callback_time - previous_time) * self.samplerate)
            dropped_count = max(1, elapsed_count - sample_count)
        self._enqueue_rows(data, dropped_count)

    def _dequeue_block(self) -> Block | None:
        """Return the next block, and stop with an error if the channels are copies of one."""
        block = super()._dequeue_block()
        if block is not None and self._mono_detector.is_mono is None:
            self._mono_detector.add_samples(block.data)
            if self._mono_detector.is_mono:
                self._error = DeviceError(
                    f"{self.name} sends one microphone copied to every channel, "
                    f"as most laptops do; {_MICROPHONE_ADVICE}"
                )
                self.stop()
        return block


def microphone(
    device: int | str | None = None,
    *,
    channels: int | None = None,
    samplerate: float | None = None,
    duration: float | None = None,
    pick: ChannelPick = None,
    carry_unpicked: bool = False,
) -> Microphone:
    """Capture audio from an input device.

    The device is checked at the call, and opened when iteration starts.

    Parameters
    ----------
    device : int or str, optional
        A number or part of a name from ``streambss devices``. By default, the system's default.
    channels : int, optional
        The number of channels to open. By default, all, or 2 if the device reports 32 or more, as
        sound servers do.
    samplerate : float, optional
        In hertz. By default, the device's default rate.
    duration : float, optional
        The length of the stream in seconds. By default, it runs until `stop` is called or the loop
        over it exits.
    pick : str, int or sequence of these, optional
        As for `read`, among the opened channels.
    carry_unpicked : bool, default False
        As for `read`.

    Returns
    -------
    Microphone
        An iterable of float32 blocks of shape (samples, channels). Its `lost` attribute counts the
        samples that were dropped because the consumer was too slow.

    Raises
    ------
    DeviceError
        If the device is missing or mono. Also during iteration, after the samples that did arrive,
        if it is disconnected, times out, or duplicates one microphone on every channel.
    """
    check_count("channels", channels, 1)
    check_samplerate(samplerate)
    input_device = portaudio.find_device(device, "input")
    if input_device.max_channels < 2:
        raise DeviceError(f"{input_device.name} is a mono microphone; {_MICROPHONE_ADVICE}")
    if channels is None:
        channels = 2 if input_device.is_virtual else input_device.max_channels
    if channels > input_device.max_channels:
        raise DeviceError(
            f"{input_device.name} has {input_device.max_channels} input channels, not {channels}"
        )
    reader = FormatReader()
    reader.column_count = channels
    reader.samplerate = samplerate or input_device.default_samplerate
    reader.is_audio = True
    template = create_template(reader, np.float32, pick, carry_unpicked)
    if template.data.shape[1] < 2:
        raise InputError(
            f"only 1 channel is selected, but at least 2 are required; {_MICROPHONE_ADVICE}"
        )
    portaudio.check_settings(input_device, "input", channels=channels, samplerate=reader.samplerate)
    return Microphone(input_device, channels, template, duration)
