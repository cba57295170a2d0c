"""An interrupted and resumed job writes the same bytes as an uninterrupted one."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pybv
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import scenes
from streambss.errors import FileError
from streambss.io import recording
from streambss.io.writer import Writer
from streambss.jobs import runner
from streambss.jobs.checkpoint import Checkpoint
from streambss.jobs.task_queue import SerialTaskQueue
from tests.support.command import (
    get_error_message,
    invoke_command,
    list_file_names,
    run_command,
    write_mixture,
    write_room_mixture,
    write_table,
)
from tests.support.resume import check_resume_is_identical, interrupt_command

SAMPLE_COUNT = 700_000
SEPARATE_ARGUMENTS = ("separate", "mix.wav", "-o", "out.wav")


@pytest.fixture(autouse=True)
def checkpoint_every_block(monkeypatch):
    monkeypatch.setattr(runner, "CHECKPOINT_INTERVAL_SECONDS", 0)


@pytest.mark.parametrize(
    ("arguments", "outputs"),
    [
        ("separate mix.wav -o out.wav --highpass 50 --report r.html", ["out.wav", "r.html"]),
        ("separate mix.wav -o out.flac --fixed", ["out.flac"]),
        ("separate mix.wav -o out.wav --sources 2 --split", ["out-1.wav", "out-2.wav"]),
        ("clean mix.wav -o out.wav --drop 2", ["out.wav"]),
    ],
)
def test_resume_after_ctrl_c_is_identical(tmp_path, arguments, outputs):
    write_mixture("mix.wav", SAMPLE_COUNT)
    check_resume_is_identical(tmp_path, *arguments.split(), outputs=outputs)


def test_resume_of_room_is_identical(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "BLOCK_VALUE_COUNT", 40_000)
    write_room_mixture("mix.wav", seconds=15)
    check_resume_is_identical(tmp_path, *SEPARATE_ARGUMENTS, outputs=["out.wav"])


def test_resume_of_table_with_gaps_is_identical(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "BLOCK_VALUE_COUNT", 3000)
    rng = np.random.default_rng(0)
    samples = scenes.mix_sources(rng, scenes.sources(rng, ["uniform"] * 2, 5000))[0]
    samples[::700] = np.nan
    write_table("mix.csv", samples, "ab")
    check_resume_is_identical(
        tmp_path, "clean", "mix.csv", "-o", "out.csv", "--drop", 1, outputs=["out.csv"]
    )


def test_resume_starts_at_checkpoint_row(monkeypatch):
    write_mixture("mix.wav", SAMPLE_COUNT)
    interrupt_command(*SEPARATE_ARGUMENTS)
    position = Checkpoint.load(Path("out.wav.checkpoint")).writer_position
    starts, append = [], Writer.append

    def record_start(writer, block, kind):
        starts.append(block.start)
        append(writer, block, kind)

    monkeypatch.setattr(Writer, "append", record_start)
    run_command(*SEPARATE_ARGUMENTS, "--resume")
    assert starts[0] == position["totals"]["rows"] > 0


def test_writing_continues_during_checkpoint_fsync(monkeypatch):
    write_mixture("mix.wav", SAMPLE_COUNT)
    append, sync, get_position = Writer.append, Writer.sync, Writer.get_position
    appended, observations = threading.Event(), []

    def append_and_notify(*arguments):
        append(*arguments)
        appended.set()

    def sync_after_next_append(writer):
        if not observations:
            observations.extend([appended.wait(60), Path("out.wav.checkpoint").exists()])
        sync(writer)

    def get_position_and_monitor(writer):
        if not observations:
            monkeypatch.setattr(Writer, "append", append_and_notify)
        return get_position(writer)

    monkeypatch.setattr(Writer, "sync", sync_after_next_append)
    monkeypatch.setattr(Writer, "get_position", get_position_and_monitor)
    run_command(*SEPARATE_ARGUMENTS, "--fixed")  # Its first checkpoint follows some output.
    assert observations == [True, False]


SIGKILL_SCRIPT = """
append = Writer.append
def append_and_kill(*arguments):
    append(*arguments)
    if os.path.exists("out.wav.checkpoint"):
        os.kill(os.getpid(), signal.SIGKILL)
Writer.append = append_and_kill
"""
# With a file size limit, write() fails as it does on a full disk.
DISK_FULL_SCRIPT = (
    f"resource.setrlimit(resource.RLIMIT_FSIZE, ({SAMPLE_COUNT * 11}, {SAMPLE_COUNT * 11}))"
)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
@pytest.mark.parametrize(
    ("fault_script", "exit_code"),
    [(SIGKILL_SCRIPT, -signal.SIGKILL), (DISK_FULL_SCRIPT, 1)],
    ids=["kill", "full"],
)
def test_resume_after_sigkill_or_full_disk_is_identical(fault_script, exit_code):
    write_mixture("mix.wav", SAMPLE_COUNT)
    run_command("separate", "mix.wav", "-o", "expected.wav")
    script = f"""
import os, resource, signal
from streambss.cli.main import main
from streambss.io.writer import Writer
from streambss.jobs import runner
runner.CHECKPOINT_INTERVAL_SECONDS = 0
{fault_script}
main()
"""
    process = subprocess.run(
        [sys.executable, "-c", script, *SEPARATE_ARGUMENTS], capture_output=True, text=True
    )
    assert process.returncode == exit_code
    assert "Traceback" not in process.stderr
    assert Path("out.wav.checkpoint").exists() and not Path("out.wav").exists()
    run_command(*SEPARATE_ARGUMENTS, "--resume")
    assert Path("out.wav").read_bytes() == Path("expected.wav").read_bytes()


def test_changed_flags_or_input_are_rejected_and_checkpoint_is_kept():
    write_mixture("mix.wav", SAMPLE_COUNT)
    interrupt_command(*SEPARATE_ARGUMENTS)
    expected_bytes = [
        Path(f"out.wav.{suffix}").read_bytes() for suffix in ("partial", "checkpoint")
    ]
    for flags in (["--sources", 2], ["--fixed"], ["--pick", "2,1,3"], ["--subtype", "PCM_16"]):
        assert flags[0] in get_error_message(*SEPARATE_ARGUMENTS, "--resume", *flags)
    old_status = Path("mix.wav").stat()
    write_mixture("mix.wav", SAMPLE_COUNT, seed=1)
    os.utime("mix.wav", ns=(old_status.st_atime_ns, old_status.st_mtime_ns))
    assert "the input" in get_error_message(*SEPARATE_ARGUMENTS, "--resume")
    assert expected_bytes == [
        Path(f"out.wav.{suffix}").read_bytes() for suffix in ("partial", "checkpoint")
    ]
    run_command(*SEPARATE_ARGUMENTS)
    run_command("separate", "mix.wav", "-o", "expected.wav", "--resume")
    assert Path("out.wav").read_bytes() == Path("expected.wav").read_bytes()


@pytest.mark.parametrize("sidecar_name", ["a.eeg", "a.vmrk"])
def test_sidecar_files_are_protected_and_fingerprinted(monkeypatch, sidecar_name):
    monkeypatch.setattr(recording, "BLOCK_VALUE_COUNT", 1000)
    samples = 1e-5 * np.random.default_rng(0).random((2, 20_000))
    pybv.write_brainvision(
        data=samples, sfreq=100, ch_names=["Cz", "Oz"], fname_base="a", folder_out="."
    )
    for command in (["inspect"], ["live", "--input"]):
        assert "is the input" in get_error_message(
            *command, "a.vhdr", "--save-model", sidecar_name, "--force"
        )
    arguments = ("clean", "a.vhdr", "--drop", 1, "--resume", "-o")
    interrupt_command(*arguments, "out.npy")
    assert ["Skipped" in run_command(*arguments, "directory").stderr for _ in range(2)] == [
        False,
        True,
    ]
    Path(sidecar_name).write_bytes(Path(sidecar_name).read_bytes() + b"\n" * 8)
    for output in ("out.npy", "directory"):
        assert "a change in the input" in invoke_command(*arguments, output).stderr


def test_corrupt_checkpoint_loads_correctly_or_raises(tmp_path):
    weights = np.arange(6.0).reshape(2, 3)
    original = Checkpoint({"a": 1}, "run", "sources", {"sizes": [3]}, {"w": weights})
    original.save(tmp_path / "original")
    content, file_numbers = (tmp_path / "original").read_bytes(), itertools.count()

    @given(st.integers(0, len(content) - 1), st.binary(max_size=8), st.integers(0, len(content)))
    def check_corruption(offset, replacement, deleted_count):
        path = tmp_path / str(next(file_numbers))
        path.write_bytes(
            content[:offset] + replacement + content[offset + (len(replacement) or deleted_count) :]
        )
        try:
            loaded = Checkpoint.load(path)
        except FileError as error:
            assert "damaged" in str(error)
        else:
            assert {**vars(loaded), "state": None} == {**vars(original), "state": None}
            np.testing.assert_array_equal(loaded.state["w"], weights)

    check_corruption()


def test_task_queue_runs_no_task_after_failure():
    completed, queue = [], SerialTaskQueue()
    queue.submit_task(completed.append, 1)
    queue.submit_task(os.stat, "missing")
    queue.submit_task(completed.append, 2)
    with pytest.raises(FileNotFoundError):
        queue.wait_for_tasks()
    queue.close()
    assert completed == [1]


def test_checkpoint_of_other_version_restarts_job(monkeypatch, tmp_path):
    write_mixture("mix.wav", SAMPLE_COUNT)
    with monkeypatch.context() as patch:
        patch.setattr("streambss.jobs.checkpoint.version", lambda _: "0.0.1")
        interrupt_command(*SEPARATE_ARGUMENTS)
    assert "starts again" in run_command(*SEPARATE_ARGUMENTS, "--resume").stderr
    run_command("separate", "mix.wav", "-o", "expected.wav")
    assert Path("out.wav").read_bytes() == Path("expected.wav").read_bytes()
    assert list_file_names(tmp_path) == ["expected.wav", "mix.wav", "out.wav"]


@pytest.mark.parametrize("name", ["out.wav.partial", "out.wav.checkpoint"])
def test_foreign_partial_or_checkpoint_file_is_not_overwritten(name):
    write_mixture("mix.wav", 1000)
    Path(name).write_text("user data")
    for flag in ("--force", "--resume"):
        assert f"{name}: it exists" in get_error_message(*SEPARATE_ARGUMENTS, flag)
    assert Path(name).read_text() == "user data"
