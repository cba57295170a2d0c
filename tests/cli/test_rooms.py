"""A conversation through the command: its summary, turns, models and cleaning."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
from rich.console import Console
from scipy import signal

import streambss as bss
from streambss.cli import display
from streambss.io.devices.replay import Replay
from streambss.jobs import runner
from streambss.jobs.live.session import LiveSession, Sinks
from streambss.jobs.settings import Settings
from streambss.jobs.spec import Job
from streambss.metrics import si_sdr
from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation
from tests.report.test_report import Page
from tests.support.command import (
    get_error_message,
    get_json_summary,
    list_file_names,
    read_audio,
    run_command,
)
from tests.support.resume import check_resume_is_identical

SAMPLERATE, DURATION_SECONDS = 8000, 20


class Scene(NamedTuple):
    """A directory with mix.wav and room.npz; the true source images and turns, in track order."""

    directory: Path
    images: np.ndarray
    turns: list


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    speech, turns = conversation(2, DURATION_SECONDS, SAMPLERATE)
    mixture, images = simulate_room(0.02 * speech, SAMPLERATE)
    directory = tmp_path_factory.mktemp("room")
    soundfile.write(directory / "mix.wav", mixture, SAMPLERATE, "FLOAT")
    run_command(
        "separate",
        directory / "mix.wav",
        "-o",
        directory / "out.wav",
        "--fixed",
        "--save-model",
        directory / "room.npz",
    )
    order = np.abs(read_audio(directory / "out.wav").T @ images).argmax(axis=1).tolist()
    track_turns = [(order.index(talker), start, end) for talker, start, end in turns]
    return Scene(directory, images[:, order], track_turns)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, scene):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("streambss.jobs.live.session.warm_up_jit", lambda *_: None)
    monkeypatch.setattr(Replay, "max_queue_seconds", 1e6)
    monkeypatch.setattr(Replay, "_wait_until", lambda self, deadline: None)
    for name in ("mix.wav", "room.npz"):
        Path(name).symlink_to(scene.directory / name)


def compute_activity(turns):
    """Return a mask of shape (2, frames) of the 10 ms frames in which each track speaks."""
    times = np.arange(0, DURATION_SECONDS, 0.01)
    active = np.zeros((2, 100 * DURATION_SECONDS), bool)
    for track, start, end in turns:
        active[track] |= (start <= times) & (times < end)
    return active


def read_turns(path):
    rows = [line.split() for line in Path(path).read_text().splitlines()]
    assert {(len(row), *row[:3]) for row in rows} == {(10, "SPEAKER", "mix", "1")}
    return [(int(row[7][-1]) - 1, float(row[3]), float(row[3]) + float(row[4])) for row in rows]


def test_summary_rttm_and_report_match_true_turns(scene):
    job_summary = get_json_summary(
        "inspect", "mix.wav", "--turns", "turns.rttm", "--report", "r.html"
    )
    actual_activity = compute_activity(read_turns("turns.rttm"))
    expected_activity = compute_activity(scene.turns)
    assert np.mean(actual_activity != expected_activity) < 0.1
    seconds = [output["speaking_seconds"] for output in job_summary["outputs"]]
    np.testing.assert_allclose(seconds, actual_activity.sum(axis=1) / 100, atol=0.1)
    page = Page("r.html")
    assert all(phrase in page.text for phrase in ("2 talkers", "Who speaks when", "Told apart"))
    bar_counts = [
        path["d"].count("z") for path in page.find_elements("path") if path["d"].endswith("z")
    ]
    assert (len(bar_counts), sum(bar_counts), len(page.find_elements("audio"))) == (
        2,
        len(read_turns("turns.rttm")),
        3,
    )


@pytest.mark.parametrize("flags", ["--drop 1", "--keep 2 --model room.npz --report r.html"])
def test_clean_removes_talker_from_every_channel(scene, flags):
    assert get_json_summary("clean", "mix.wav", "-o", "out.wav", *flags.split())["removed"] == [1]
    cleaned = read_audio("out.wav")
    active = compute_activity(scene.turns).repeat(SAMPLERATE // 100, axis=1)
    assert si_sdr(scene.images[:, 1:], cleaned[:, :1]) > 10
    assert (
        cleaned[active[0] & ~active[1]].std(axis=0) < 0.2 * read_audio("mix.wav").std(axis=0)
    ).all()


def test_model_keeps_track_order_for_file_and_live_input(scene):
    clip = slice(3 * SAMPLERATE, 13 * SAMPLERATE)
    soundfile.write("clip.wav", read_audio("mix.wav")[clip], SAMPLERATE, "FLOAT")
    run_command("separate", "clip.wav", "-o", "file.wav", "--model", "room.npz")
    live_arguments = ["live", "--input", "clip.wav", "--model", "room.npz", "--record"]
    run_command(*live_arguments, "live.wav", "--fixed", "--save-model", "saved.npz")
    for name in ("file.wav", "live.wav"):
        assert np.diag(np.corrcoef(read_audio(name).T, scene.images[clip].T), 2).min() > 0.9
    run_command(*live_arguments, "clean.wav", "--drop", 2)
    assert np.corrcoef(read_audio("clean.wav")[:, 0], scene.images[clip, 0])[0, 1] > 0.9
    assert bss.RoomSeparator.load("saved.npz").track_count == 2


def test_live_run_shows_active_talker_and_writes_rttm(scene, monkeypatch):
    monkeypatch.setattr("streambss.jobs.live.session.STATUS_INTERVAL_SECONDS", 0)
    track, start, end = scene.turns[1]
    settings = Settings(model=Path("room.npz"))
    job = Job(("mix.wav",), settings=settings, turns=Path("turns.rttm"))
    source = Replay(bss.read("mix.wav"), "mix", duration=(start + end) / 2)
    with LiveSession(job, source, Sinks()) as session:
        session.process_stream()
    console = Console(width=80, record=True, color_system=None)
    console.print(display.render_screen(session, session.status, 80, 40))
    (line,) = (line for line in console.export_text().splitlines() if "speaking" in line)
    assert f"source {track + 1}" in line
    assert display.format_log_line(session.status).endswith(f"speaking {track + 1}")
    session.save_results()
    assert [turn[0] for turn in read_turns("turns.rttm")] == [1 - track, track]


def test_mains_hum_is_removed_from_room():
    times = np.arange(DURATION_SECONDS * SAMPLERATE)[:, None] / SAMPLERATE
    hum = 0.05 * np.sin(2 * np.pi * 50 * times + [0, 1])
    soundfile.write("hum.wav", read_audio("mix.wav") + hum, SAMPLERATE, "FLOAT")
    run_command("clean", "hum.wav", "-o", "out.wav", "--drop", "mains")
    assert (read_audio("out.wav") - read_audio("mix.wav")).std() < 0.05 * hum.std()


def test_resumed_cleaning_writes_identical_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("streambss.io.recording.BLOCK_VALUE_COUNT", 8 * SAMPLERATE)
    command = "clean mix.wav -o out.wav --drop 2 --turns turns.rttm"
    check_resume_is_identical(tmp_path, *command.split(), outputs=["out.wav", "turns.rttm"])


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--drop 3", "1 to 2"),
        ("--drop mains,1", "a separate run"),
        ("--drop 1 --mixing instant", "holds a room"),
        ("--drop 1 --turns out.wav", "different files"),
    ],
)
def test_errors_name_cause_and_write_no_file(flags, expected_message):
    assert expected_message in get_error_message(
        "clean", "mix.wav", "-o", "out.wav", "--model", "room.npz", *flags.split()
    )
    assert list_file_names(Path()) == ["mix.wav", "room.npz"]


def test_split_files_of_close_microphones_are_named_after_inputs():
    rng, speech = np.random.default_rng(0), 0.05 * conversation(2, 12, SAMPLERATE)[0]
    for index, name in enumerate(("ann", "bob")):
        microphone_signal = 1e-4 * rng.normal(size=len(speech))
        for voice, delay, gain in ((speech[:, index], 3, 1), (speech[:, 1 - index], 35, 0.2)):
            reverberation = 0.005 * rng.normal(size=1000) * np.exp(-np.arange(1000) / 250)
            microphone_signal += signal.fftconvolve(
                voice, np.r_[np.zeros(delay), gain, reverberation]
            )[: len(speech)]
        soundfile.write(f"{name}.wav", microphone_signal, SAMPLERATE, "FLOAT")
    job_summary = get_json_summary("separate", "ann.wav", "bob.wav", "-o", "out.wav", "--split")
    assert job_summary["written"] == ["out-ann.wav", "out-bob.wav"]
    assert [output["microphone"] for output in job_summary["outputs"]] == [1, 2]
    assert np.corrcoef(read_audio("out-bob.wav")[3:], speech[:-3, 1])[0, 1] > 0.95
