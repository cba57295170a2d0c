"""Every script in demos/ runs as it stands. Those that record use PortAudio on virtual devices."""

import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile

from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation
from tests.support import sound_server
from tests.support.sound_server import RATE, wait_for_exit, wait_until

DEMO_DIRECTORY = Path(__file__).parents[1] / "demos"
server = sound_server.server


def run_demo(name, arguments, directory, monkeypatch, capsys):
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(DEMO_DIRECTORY / f"{name}.py"))
    return capsys.readouterr().out


def test_long_recording_demo_resumes(tmp_path, monkeypatch, capsys):
    output = run_demo("long_recording", ["0.5"], tmp_path, monkeypatch, capsys)
    assert "Resuming" in output
    assert min(map(int, re.findall(r"\d+", output.rpartition("dB:")[2]))) > 35


def test_sensor_demo_survives_a_restart_and_a_failed_channel(tmp_path, monkeypatch, capsys):
    output = run_demo("sensor_stream", [], tmp_path, monkeypatch, capsys)
    rows = np.array(re.findall(r"t = +(\d+) s: .* at (\S+) dB", output), float)
    assert rows[:, 0].tolist() == [10, 30, 50, 70, 90, 110]
    assert rows[:, 1].min() > 20


def start_device_demo(server, name, seconds, channel_gains=None):
    """Start a demo while a conversation plays into the microphones, for as long as it may wait."""
    mixture = simulate_room(0.02 * conversation(2, 15)[0], RATE)[0]
    if channel_gains:
        mixture = mixture[:, :1] * channel_gains
    mixture += 1e-4 * np.random.default_rng(0).normal(size=mixture.shape)
    server.play_into_microphones(np.tile(mixture, (20, 1)))
    command = [
        "env",
        "--default-signal",
        sys.executable,
        DEMO_DIRECTORY / f"{name}.py",
        str(seconds),
    ]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return server.start_process(command, cwd=server.directory, text=True, **streams)


def read_tracks(server):
    return [soundfile.read(server.directory / f"demo-output/talker-{k}.wav")[0] for k in (1, 2)]


def test_microphone_demo_shows_levels_and_saves_tracks_on_ctrl_c(server):
    process = start_device_demo(server, "microphone", 600)
    lines = []
    while not (lines and re.search(r"2: +-\d+ dB #+ +speaking", lines[-1])):
        lines.append(process.stdout.readline())
        assert lines[-1], process.stderr.read()
    process.send_signal(signal.SIGINT)
    exit_code, stdout, stderr = wait_for_exit(process)
    assert (exit_code, "Traceback" in stderr) == (0, False)
    assert "Saved" in stdout and "Replaying" not in "".join(lines)
    assert re.search(r"2: -100 dB +$", lines[0]), "a silent track has an empty meter"
    assert min(np.abs(track).max() for track in read_tracks(server)) > 0.005


def test_microphone_demo_replays_a_conversation_if_the_channels_are_copies(server):
    process = start_device_demo(server, "microphone", 15, channel_gains=[1, 0.6])
    while "Replaying" not in (line := process.stdout.readline()):
        assert line, process.stderr.read()
        reason = line
    assert "one microphone copied to every channel" in reason
    wait_until(lambda: "speaking" in process.stdout.readline())
    process.send_signal(signal.SIGINT)
    assert wait_for_exit(process)[0] == 0
    assert np.abs(read_tracks(server)[0]).max() > 0.005


def test_utterance_demo_reports_both_talkers(server):
    exit_code, stdout, stderr = wait_for_exit(start_device_demo(server, "utterances", 12))
    assert exit_code == 0, stderr
    assert set(re.findall(r"talker (\d): \S+ to \S+ s at -\d+ dB", stdout)) == {"1", "2"}
