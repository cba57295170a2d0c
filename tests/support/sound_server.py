"""A private PulseAudio server with virtual devices that the real PortAudio can open.

All devices are mapped onto one null sink, the bus, so a recording of it holds the microphone input
and the speaker output on one clock. Channels 1 to 4 of the bus are the microphones, and 5 and 6 the
speakers. PortAudio enumerates devices once, on import, so code that uses them runs in a child
process with `SoundServer.environment`.
"""

import ctypes.util
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests.support.command import COMMAND_PREFIX

DEBIAN_PACKAGES = "libportaudio2 pulseaudio pulseaudio-utils libasound2-plugins"
RATE = 16000
BUS_CHANNELS = ["aux0", "aux1", "aux2", "aux3", "aux4", "aux5"]
CHANNEL_POSITIONS = ["front-left", "front-right", "rear-left", "rear-right"]
# Reset signal dispositions: under nohup or in the background, children would inherit ignored
# signals.
STREAMBSS_COMMAND = ["env", "--default-signal", *COMMAND_PREFIX]
# Timeout in seconds for any wait. It allows for JIT compilation on a busy machine.
TIMEOUT_SECONDS = 600


def skip_unless_available(is_available, reason):
    """Unless `is_available`, skip the test, or fail it if STREAMBSS_REQUIRE_DEVICES is 1."""
    if not is_available:
        is_required = os.environ.get("STREAMBSS_REQUIRE_DEVICES") == "1"
        (pytest.fail if is_required else pytest.skip)(reason)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, (
            f"the condition is still false after {TIMEOUT_SECONDS} s"
        )
        time.sleep(0.02)


def wait_for_exit(process):
    """Wait for `process`, and return its exit code, stdout and stderr."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    return process.returncode, stdout, stderr


def is_installed():
    has_programs = all(map(shutil.which, ["pulseaudio", "pactl", "pacat"]))
    has_plugin = any(Path("/usr").glob("lib*/**/alsa-lib/libasound_module_pcm_pulse.so"))
    return has_programs and has_plugin and ctypes.util.find_library("portaudio")


def _build_remap_command(kind, name, bus_channels, positions):
    """Return the command that maps `bus_channels` to a virtual source or sink."""
    master = "bus" if kind == "sink" else "bus.monitor"
    return (
        f"load-module module-remap-{kind} {kind}_name={name} master={master} remix=no "
        f"channels={len(positions)} master_channel_map={','.join(bus_channels)} "
        f"channel_map={','.join(positions)}"
    )


class SoundServer(ExitStack):
    """Has the inputs `pair` (default), `quad`, `laptop` and `headset`, and the output `phones`."""

    def __init__(self, rate=RATE):
        super().__init__()
        self.samplerate = rate

    def __enter__(self):
        # A Unix socket's path must be short, and pytest's temporary directories are too long.
        self.directory = directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        script = [
            f"load-module module-native-protocol-unix socket={directory}/socket auth-anonymous=1",
            f"load-module module-null-sink sink_name=bus rate={self.samplerate} format=float32le "
            f"channels={len(BUS_CHANNELS)} channel_map={','.join(BUS_CHANNELS)} norewinds=1",
            _build_remap_command("source", "pair", BUS_CHANNELS[:2], CHANNEL_POSITIONS[:2]),
            _build_remap_command("source", "quad", BUS_CHANNELS[:4], CHANNEL_POSITIONS),
            _build_remap_command("source", "laptop", BUS_CHANNELS[:1], ["mono"]),
            _build_remap_command("sink", "phones", BUS_CHANNELS[4:], CHANNEL_POSITIONS[:2]),
            "set-default-source pair",
            "set-default-sink phones",
        ]
        (directory / "server.pa").write_text("\n".join(script) + "\n")
        names = ["pair", "quad", "laptop", "phones"]
        alsa_config = [f"pcm.{name} {{ type pulse device {name} }}" for name in names]
        alsa_config.append(
            "pcm.headset { type multi slaves.a { pcm { type plug slave.pcm laptop } channels 1 } "
            "bindings.0 { slave a channel 0 } }"
        )
        alsa_config.append("pcm.!default { type pulse }")
        # This file is ALSA's whole configuration, so no real sound card is ever opened.
        (directory / "alsa.conf").write_text("\n".join(alsa_config) + "\n")
        self.environment = os.environ | {
            "ALSA_CONFIG_PATH": str(directory / "alsa.conf"),
            "PULSE_SERVER": f"unix:{directory}/socket",
            "PULSE_COOKIE": str(directory / "cookie"),
        }
        private_directories = dict.fromkeys(
            ["HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"], str(directory)
        )
        disabled_dbus = {f"DBUS_{bus}_BUS_ADDRESS": "disabled:" for bus in ["SESSION", "SYSTEM"]}
        flags = "-n --daemonize=no --exit-idle-time=-1 --use-pid-file=no --disable-shm=yes"
        self.process = self.start_process(
            ["pulseaudio", *flags.split(), "-F", directory / "server.pa"],
            env=self.environment | private_directories | disabled_dbus,
            stderr=self.enter_context((directory / "log").open("w")),
        )
        probe_command = ["pactl", "get-sink-volume", "phones"]
        while subprocess.run(probe_command, env=self.environment, capture_output=True).returncode:
            if self.process.poll() is not None:
                raise RuntimeError((directory / "log").read_text())
            time.sleep(0.02)
        return self

    def start_process(self, command, **options):
        """Start a process that uses this server's devices, and is killed when the server stops."""
        process = self.enter_context(
            subprocess.Popen(command, **{"env": self.environment} | options)
        )
        self.callback(process.kill)
        return process

    def start_command(self, *arguments, **options):
        """Start `streambss` in the server's directory."""
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        command = [*STREAMBSS_COMMAND, *map(str, arguments)]
        return self.start_process(command, cwd=self.directory, text=True, **streams | options)

    def run_command(self, *arguments):
        return wait_for_exit(self.start_command(*arguments))

    def _count_streams(self, kind):
        listing = ["pactl", "list", "short", kind]
        return subprocess.check_output(listing, env=self.environment).count(b"protocol-native")

    def count_recording_clients(self):
        return self._count_streams("source-outputs")

    def count_playing_clients(self):
        return self._count_streams("sink-inputs")

    def _start_pacat(self, mode, device, channels, *arguments):
        layout_flags = [
            f"--channels={channels}",
            f"--channel-map={','.join(BUS_CHANNELS[:channels])}",
        ]
        format_flags = ["--raw", "--format=float32le", f"--rate={self.samplerate}", "--no-remix"]
        command = ["pacat", mode, "-d", device, *format_flags, *layout_flags, *arguments]
        return self.start_process(command, stderr=subprocess.DEVNULL)

    def play_into_microphones(self, samples):
        """Start playing `samples`, of shape (samples, at most 4), into the microphones."""
        np.asarray(samples, "<f4").tofile(self.directory / "input.raw")
        self._start_pacat("--playback", "bus", samples.shape[1], self.directory / "input.raw")
        wait_until(self.count_playing_clients)

    def start_recording(self):
        """Start recording the bus. Return a function that stops it and returns (samples, 6)."""
        path = self.directory / "recording.raw"
        path.touch()
        process = self._start_pacat(
            "--record", "bus.monitor", len(BUS_CHANNELS), "--latency-msec=50", path
        )

        def wait_for_samples(seconds):
            size = path.stat().st_size + seconds * self.samplerate * len(BUS_CHANNELS) * 4
            wait_until(lambda: path.stat().st_size >= size)

        def stop_recording():
            wait_for_samples(0.2)
            process.terminate()
            process.wait()
            values = np.fromfile(path, "<f4")
            return values[: len(values) // len(BUS_CHANNELS) * len(BUS_CHANNELS)].reshape(
                -1, len(BUS_CHANNELS)
            )

        wait_for_samples(0.01)
        return stop_recording


@pytest.fixture
def server():
    skip_unless_available(is_installed(), f"needs the Debian packages {DEBIAN_PACKAGES}")
    with SoundServer() as sound_server:
        yield sound_server
