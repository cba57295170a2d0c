"""`streambss live` from end to end, through the real PortAudio."""

import functools
import os
import re
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import soundfile

import streambss as bss
from benchmarks import scenes
from tests.support import sound_server
from tests.support.sound_server import RATE, wait_for_exit, wait_until

server = sound_server.server


@functools.cache
def create_long_mixture():
    """Two sources and their mixture, which outlast the compiling of a first run."""
    rng = np.random.default_rng(0)
    sources = scenes.sources(rng, ["uniform", "laplace"], sound_server.TIMEOUT_SECONDS * RATE // 2)
    return sources, np.float32(0.02 * scenes.mix_sources(rng, sources)[0])


def feed_mixture(server):
    sources, mixed = create_long_mixture()
    server.play_into_microphones(mixed)
    return sources, mixed


def locate_capture(mixed, captured):
    """The slice of `mixed` that was captured, which must be exact."""
    first = np.flatnonzero((mixed == captured[0]).all(axis=1))[0]
    span = slice(first, first + len(captured))
    np.testing.assert_array_equal(captured, mixed[span])
    return span


def read_output(server, name):
    return soundfile.read(server.directory / name, dtype="float32")[0]


def wait_for_recording(server, process, seconds=0.5):
    path = server.directory / "out.wav"

    def is_long_enough():
        assert process.poll() is None, wait_for_exit(process)
        return path.exists() and path.stat().st_size > 100 + seconds * RATE * 2 * 4

    wait_until(is_long_enough)


LIVE_ARGUMENTS = ("live", "--samplerate", RATE, "--record", "out.wav", "--record-input", "in.wav")


def test_separates_records_and_plays(server):
    sources, mixed = feed_mixture(server)
    stop_recording = server.start_recording()
    process = server.start_command(
        *LIVE_ARGUMENTS, "--duration", 4, "--play", 2, "--save-model", "model.npz"
    )
    code, out, err = wait_for_exit(process)
    assert (code, out) == (0, ""), err
    assert re.search(r"s   mixing \w+   load \d+%   delay \d+ ms   lost 0   settled", err)
    assert "Lost samples: 0." in err
    assert "\x1b" not in err

    outputs, span = (
        read_output(server, "out.wav"),
        locate_capture(mixed, read_output(server, "in.wav")),
    )
    assert outputs.shape == (4 * RATE, 2)
    assert bss.metrics.si_sdr(sources[span][-RATE:], outputs[-RATE:]).min() > 20
    assert 0.005 < outputs[-RATE:].std() < np.abs(outputs).max() <= 1
    model = bss.Separator.load(server.directory / "model.npz")
    assert bss.metrics.si_sdr(sources[span], model.transform(mixed[span])).min() > 20

    # A busy machine leaves pauses in what is played, so compare the best of its short segments.
    played = np.trim_zeros(stop_recording()[:, 4])[-RATE:]
    segments = [played[k : k + 100] for k in range(0, len(played) - 100, 1000)]
    correlations = [
        max(compute_peak_correlation(p, column) for p in segments if p.all())
        for column in outputs.T
    ]
    assert correlations[0] < 0.9 < 0.999 < correlations[1]


def compute_peak_correlation(segment, whole):
    power = np.convolve(whole**2, np.ones(len(segment)), "valid") * (segment @ segment)
    return np.max(np.correlate(whole, segment) / np.sqrt(power + 1e-20))


TERMINATIONS = {
    "ctrl-c": ("live", signal.SIGINT, 0, "Wrote out.wav"),
    "terminal closed": ("live", signal.SIGHUP, 0, "Wrote out.wav"),
    "killed": ("live", signal.SIGKILL, -signal.SIGKILL, ""),
    "device gone": ("server", signal.SIGKILL, 1, "Error: default has gone"),
    "device frozen": ("server", signal.SIGSTOP, 1, "seems frozen"),
}


@pytest.mark.parametrize("termination", TERMINATIONS)
def test_recording_is_kept_however_the_run_ends(server, termination):
    target, number, expected_code, expected_text = TERMINATIONS[termination]
    _, mixed = feed_mixture(server)
    process = server.start_command(*LIVE_ARGUMENTS, "--mixing", "instant")
    wait_for_recording(server, process)
    assert server.count_playing_clients() == 1, "only the test itself plays"
    (process if target == "live" else server.process).send_signal(number)
    code, _, err = wait_for_exit(process)
    assert code == expected_code, err
    assert expected_text in err
    assert "Traceback" not in err
    captured = read_output(server, "in.wav")
    locate_capture(mixed, captured)
    assert len(captured) >= len(read_output(server, "out.wav")) >= 0.45 * RATE


def test_full_disk_keeps_what_was_recorded(server):
    import resource

    _, mixed = feed_mixture(server)
    process = server.start_command(*LIVE_ARGUMENTS, "--mixing", "instant")
    wait_for_recording(server, process, 0.1)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8 * RATE, 8 * RATE))
    code, _, err = wait_for_exit(process)
    assert code == 1
    assert re.search("Error: cannot write (in|out).wav: File too large", err)
    captured = read_output(server, "in.wav")
    locate_capture(mixed, captured)
    assert len(captured) >= 0.1 * RATE


def test_slow_consumer_of_a_pipe_reports_lost_samples(server):
    feed_mixture(server)
    parent_end, child_end = os.pipe()
    process = server.start_command("live", "--record", "-", "--mixing", "instant", stdout=child_end)
    os.close(child_end)
    assert any(re.search("lost [1-9]", line) for line in process.stderr)
    process.send_signal(signal.SIGINT)
    with os.fdopen(parent_end, "rb") as pipe:
        assert pipe.read().startswith(b"RIFF")
    code, _, err = wait_for_exit(process)
    assert code == 0
    assert re.search("Lost samples: [1-9]", err)
    assert "not read in time" in err


def test_laptop_microphone_is_named_as_the_cause(server):
    feed_mixture(server)
    code, _, err = server.run_command(*LIVE_ARGUMENTS, "--device", "laptop", "--mixing", "instant")
    assert code == 1
    assert "Error: laptop sends one microphone copied to every channel" in err
    assert len(read_output(server, "in.wav")) >= RATE


def test_losing_the_speakers_does_not_end_the_run(server):
    soundfile.write(
        server.directory / "mix.wav", np.random.default_rng(0).random((2 * RATE, 2)), RATE
    )
    process = server.start_command(
        *LIVE_ARGUMENTS, "--input", "mix.wav", "--play", 1, "--mixing", "instant"
    )
    wait_for_recording(server, process, 0.1)
    server.process.kill()
    code, _, err = wait_for_exit(process)
    assert code == 0, err
    assert "continuing without playback" in err
    assert len(read_output(server, "out.wav")) == 2 * RATE


def test_terminal_shows_meters_takes_keys_and_restores_its_settings(server):
    import fcntl
    import termios

    feed_mixture(server)
    parent_end, child_end = os.openpty()
    settings, screen_bytes = termios.tcgetattr(parent_end), bytearray()
    process = server.start_command(
        *LIVE_ARGUMENTS,
        "--mixing=instant",
        stdin=child_end,
        stderr=child_end,
        env=server.environment | {"TERM": "xterm", "PYTHONUTF8": "1"},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(child_end)

    def read_terminal():
        with suppress(OSError):
            while text := os.read(parent_end, 4096):
                screen_bytes.extend(text)

    def wait_for_text(pattern):
        def has_text():
            text = re.sub(r"\x1b\[[\d;?]*\w", "", screen_bytes.decode(errors="ignore"))
            assert process.poll() is None, text
            return re.search(pattern, text)

        wait_until(has_text)

    threading.Thread(target=read_terminal, daemon=True).start()
    wait_for_text(r"source 2 +█+·+ +-\d+ dB +settled")
    os.write(parent_end, b"2")
    wait_for_text("▶ source 2")
    wait_until(lambda: server.count_playing_clients() == 2)
    os.write(parent_end, b"q")
    assert wait_for_exit(process)[0] == 0
    assert termios.tcgetattr(parent_end) == settings
    os.close(parent_end)


def test_example_in_the_docs(server):
    feed_mixture(server)
    page = (Path(__file__).parents[2] / "docs" / "live.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    stop_recording = server.start_recording()
    code, out, _ = wait_for_exit(
        server.start_process([sys.executable, "-c", example], stdout=-1, text=True)
    )
    assert (code, out) == (0, "0 samples lost\n")
    assert 0.001 < np.abs(stop_recording()[:, 4]).max() < 0.2
