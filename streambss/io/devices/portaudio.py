"""Access to audio devices through sounddevice, with a timeout on every call.

If a sound server hangs, PortAudio's calls never return, so they run on a daemon thread that can be
abandoned. It is always the same thread, as some Windows host APIs require.
"""

import atexit
import functools
import importlib
import os
import queue
import re
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from streambss.errors import DeviceError

Direction = Literal["input", "output"]

# Opening can take several seconds if Bluetooth devices have to wake up. Closing is immediate.
OPEN_TIMEOUT_SECONDS = 15.0
CLOSE_TIMEOUT_SECONDS = 2.0
# The requested size of the device's buffer. An input buffer is normally empty, so its size adds no
# delay. An output buffer is normally full, so it covers only Python's thread switches.
DEVICE_LATENCY_SECONDS = {"input": 0.06, "output": 0.03}
# PulseAudio and ALSA plugins report at least this many channels, whatever the hardware has.
MIN_VIRTUAL_DEVICE_CHANNELS = 32
# The Windows host API that has the lowest latency and reports true channel counts.
WASAPI = "Windows WASAPI"


@dataclass(frozen=True)
class Device:
    """The input or output side of an audio device."""

    index: int
    name: str
    host_api: str
    max_channels: int
    default_samplerate: float
    is_default: bool

    @property
    def is_virtual(self) -> bool:
        """Whether `max_channels` is probably a sound server's constant and not the hardware's."""
        return self.max_channels >= MIN_VIRTUAL_DEVICE_CHANNELS


@functools.cache
def _get_call_queue() -> queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]:
    """Start the PortAudio thread on first use, and return its queue of calls."""
    calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()

    def serve_calls() -> None:
        while True:
            function, future = calls.get()
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    # Python joins an executor's threads at exit, but not a daemon thread.
    threading.Thread(target=serve_calls, name="PortAudio", daemon=True).start()
    return calls


def _call_with_timeout[Result](function: Callable[[], Result], timeout: float) -> Result:
    """Run `function` on the PortAudio thread, or raise after `timeout` seconds."""
    future: Future[Result] = Future()
    _get_call_queue().put((function, future))
    try:
        return future.result(timeout)
    except TimeoutError:
        raise DeviceError(
            f"the sound system has not answered for {timeout:g} s; restart it and try again"
        ) from None
    finally:
        # sounddevice's exit handler would block on the same unresponsive server.
        handler = getattr(sys.modules.get("sounddevice"), "_exit_handler", None)
        if handler and not future.done():
            atexit.unregister(handler)


@functools.cache
def _import_sounddevice() -> Any:
    def import_module() -> Any:
        try:
            return importlib.import_module("sounddevice")
        except OSError as error:
            raise DeviceError(
                "live audio needs the PortAudio library; install it "
                "(Debian, Ubuntu: apt install libportaudio2; Fedora: dnf install portaudio)"
            ) from error
        except Exception as error:
            raise DeviceError(f"the sound system cannot be used: {error}") from error

    # The import redirects stderr while it enumerates devices, and never restores it if it hangs.
    stderr = os.dup(2)
    try:
        return _call_with_timeout(import_module, OPEN_TIMEOUT_SECONDS)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def list_devices(direction: Direction) -> list[Device]:
    """Return the devices that have channels in `direction`."""
    sounddevice = _import_sounddevice()
    default_index = sounddevice.default.device[direction]
    # On Windows PortAudio's default is MME's, which may expose only 2 channels of an array.
    for host_api in sounddevice.query_hostapis():
        if host_api["name"] == WASAPI and host_api[f"default_{direction}_device"] >= 0:
            default_index = host_api[f"default_{direction}_device"]
    return [
        Device(
            info["index"],
            info["name"],
            sounddevice.query_hostapis(info["hostapi"])["name"],
            info[f"max_{direction}_channels"],
            info["default_samplerate"],
            info["index"] == default_index,
        )
        for info in sounddevice.query_devices()
        if info[f"max_{direction}_channels"]
    ]


def find_device(query: int | str | None, direction: Direction) -> Device:
    """Return the one device that matches `query`: a number, part of a name, or None (default)."""
    candidates = {device.index: device for device in list_devices(direction)}
    if not candidates:
        raise DeviceError(f"there is no sound {direction} device; connect one and try again")
    matches = match_devices(list(candidates.values()), query)
    if len(matches) != 1:
        query_text = "the default" if query is None else repr(query)
        choices = ", ".join(f"{device.index} ({device.name})" for device in candidates.values())
        raise DeviceError(
            f"{query_text} does not name exactly one {direction} device; choose from {choices}"
        )
    return matches[0]


def match_devices(candidates: list[Device], query: int | str | None) -> list[Device]:
    """Return the `candidates` that match `query`.

    Windows lists each device under several host APIs, so only matches of the best API are returned.
    """
    if query is None:
        return [device for device in candidates if device.is_default]
    if not isinstance(query, str) or query.isdecimal():
        return [device for device in candidates if device.index == int(query)]
    pattern = ".*".join(map(re.escape, query.split()))
    matches = [
        device
        for device in candidates
        if re.search(pattern, f"{device.name}, {device.host_api}", re.I)
    ]
    matches = [
        device for device in matches if device.name.casefold() == query.casefold()
    ] or matches
    default_interface = next((device.host_api for device in candidates if device.is_default), None)
    best = min(
        matches,
        key=lambda device: (device.host_api != WASAPI, device.host_api != default_interface),
        default=None,
    )
    return [device for device in matches if best and device.host_api == best.host_api]


def _get_extra_settings(device: Device) -> Any:
    """Enable sample rate conversion for WASAPI, which otherwise opens only at the mixer's rate."""
    return (
        _import_sounddevice().WasapiSettings(auto_convert=True)
        if device.host_api == WASAPI
        else None
    )


def _call_device[Result](
    device: Device, settings: dict[str, Any], function: Callable[[], Result]
) -> Result:
    """Run `function` on the PortAudio thread, and convert its errors to `DeviceError`."""
    try:
        return _call_with_timeout(function, OPEN_TIMEOUT_SECONDS)
    except _import_sounddevice().PortAudioError as error:
        raise DeviceError(
            f"{device.name} does not open with {settings['channels']} channels at "
            f"{settings['samplerate']:g} Hz ({error.args[0]}); its default rate is "
            f"{device.default_samplerate:g} Hz, and another program may be using it"
        ) from error


def check_settings(device: Device, direction: Direction, **settings: Any) -> None:
    """Raise a `DeviceError` if `device` does not support the `channels` and `samplerate`."""
    check_function = getattr(_import_sounddevice(), f"check_{direction}_settings")
    settings["extra_settings"] = _get_extra_settings(device)
    _call_device(
        device, settings, lambda: check_function(device.index, dtype="float32", **settings)
    )


@contextmanager
def run_stream(device: Device, direction: Direction, **settings: Any) -> Iterator[float]:
    """Run a float32 stream with sounddevice's `settings`, and yield its latency in seconds."""
    stream_class = getattr(_import_sounddevice(), f"{direction.title()}Stream")
    settings["extra_settings"] = _get_extra_settings(device)
    stream = _call_device(
        device,
        settings,
        lambda: stream_class(
            device=device.index,
            dtype="float32",
            latency=DEVICE_LATENCY_SECONDS[direction],
            **settings,
        ),
    )
    try:
        _call_device(device, settings, stream.start)
        yield stream.latency
    finally:
        # All samples have been handled, and a hung server has already been reported by a timeout.
        with suppress(DeviceError):
            _call_with_timeout(stream.close, CLOSE_TIMEOUT_SECONDS)
