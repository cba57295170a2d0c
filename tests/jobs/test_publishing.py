"""Stops while a job publishes its files, concurrent jobs, permissions and completion records."""

import json
import os
import stat
import sys
from contextlib import contextmanager
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

import streambss as bss
from streambss.io.writer import Writer
from streambss.jobs.runner import JobRunner
from tests.support.batch import read_files, write_recordings
from tests.support.command import (
    get_error_message,
    invoke_command,
    list_file_names,
    run_command,
    write_mixture,
    write_room_mixture,
)

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs flock and file modes")
SEPARATE_ARGUMENTS = ("separate", "mix.wav", "-o", "out.wav")


@contextmanager
def interrupt_rename(target_name, *, is_after):
    """Raise KeyboardInterrupt just before or after a file is renamed to `target_name`."""
    replace = Path.replace

    def replace_or_interrupt(path, target):
        if target.name != target_name or is_after:
            replace(path, target)
        if target.name == target_name:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_interrupt)
        yield


def read_content(path):
    """Return what must be equal between two runs."""
    if path.suffix == ".npz":  # A restored array can have another memory order.
        with np.load(path) as arrays:
            return {name: array.tobytes() for name, array in arrays.items()}
    if path.suffix == ".json":
        return json.loads(path.read_bytes()) | {"run_id": None}
    return path.read_bytes()


def read_tree(directory):
    return {path: read_content(path) for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command_line", "stops"),
    [
        (
            "separate mix.wav -o out/s.wav --split --save-model out/m.npz --report out/r.html",
            "s-1.wav s-2.wav+ r.html",
        ),
        ("separate mix.wav -o out/s.flac --split --fixed", "s-2.flac s-2.flac+ s-3.flac+"),
        ("clean mix.wav -o out/c.wav --drop 1 --save-model out/m.npz", "m.npz m.npz+"),
        ("separate mix.wav -o out --split", "mix-2.wav mix.wav.json mix.wav.json+"),
        ("separate room.wav -o out/s.wav --split --turns out/t.rttm", "s-2.wav t.rttm"),
    ],
)
def test_resume_publishes_remaining_files_without_processing(monkeypatch, command_line, stops):
    """Each of `stops` is a file before whose rename the job stops, or with "+", after it."""
    write_mixture("mix.wav", 8000)
    if "room.wav" in command_line:
        write_room_mixture("room.wav")
    arguments = command_line.split()
    Path("out").mkdir()
    expected_stderr, expected_files = run_command(*arguments).stderr, read_tree("out")
    for stop in stops.split():
        for path in expected_files:
            path.unlink()
        with interrupt_rename(stop.rstrip("+"), is_after=stop.endswith("+")):
            result = invoke_command(*arguments)
        assert result.exit_code == 130 and result.stderr.count("--resume") == 1
        with monkeypatch.context() as patch:
            patch.delattr(JobRunner, "process_blocks")
            stderr = run_command(*arguments, "--resume").stderr
        assert stderr.splitlines()[-4:] == expected_stderr.splitlines()[-4:]
        actual_files = read_tree("out")
        assert actual_files.keys() == expected_files.keys()
        assert [path for path in actual_files if actual_files[path] != expected_files[path]] == []


def test_resume_overwrites_only_its_own_result_files():
    write_mixture("mix.wav", 3000)
    with interrupt_rename("m.npz", is_after=True):
        invoke_command(*SEPARATE_ARGUMENTS, "--save-model", "m.npz")
    Path("other.npz").write_text("user data")
    assert "--force" in get_error_message(
        *SEPARATE_ARGUMENTS, "--resume", "--save-model", "other.npz"
    )
    assert Path("other.npz").read_text() == "user data"
    run_command(*SEPARATE_ARGUMENTS, "--resume", "--save-model", "m.npz")
    assert list_file_names(Path()) == ["m.npz", "mix.wav", "other.npz", "out.wav"]


@needs_posix
@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"resume": True}])
def test_second_job_is_rejected_and_changes_no_file(monkeypatch, options):
    write_mixture("mix.wav", 3000)
    commit, snapshots = Writer.commit, []

    def start_second_job_and_commit(writer):
        snapshots.append(read_files("."))
        with pytest.raises(bss.FileError, match="another job is writing"):
            bss.clean("mix.wav", Path("out.wav").resolve(), drop=[0], **options)
        snapshots.append(read_files("."))
        commit(writer)

    monkeypatch.setattr(Writer, "commit", start_second_job_and_commit)
    run_command(*SEPARATE_ARGUMENTS)
    assert "out.wav.checkpoint" in snapshots[0] and snapshots[0] == snapshots[1]
    assert list_file_names(Path()) == ["mix.wav", "out.wav"]


@needs_posix
def test_output_is_locked_before_partial_file_exists(monkeypatch):
    write_mixture("mix.wav", 3000)
    process_blocks = JobRunner.process_blocks

    def start_second_job_and_process(runner, blocks):
        assert not Path("out.wav.partial").exists()
        with pytest.raises(bss.FileError, match="another job is writing"):
            bss.clean("mix.wav", "out.wav", drop=[0])
        process_blocks(runner, blocks)

    monkeypatch.setattr(JobRunner, "process_blocks", start_second_job_and_process)
    run_command(*SEPARATE_ARGUMENTS)


@needs_posix
def test_force_keeps_mode_of_every_file():
    write_room_mixture("mix.wav", seconds=3)
    flags = {"-o": "out.wav", "--report": "r.html", "--save-model": "m.npz", "--turns": "t.rttm"}
    for name in flags.values():
        Path(name).touch(0o600)
    run_command("separate", "mix.wav", "--force", *chain(*flags.items()))
    assert {stat.S_IMODE(Path(name).stat().st_mode) for name in flags.values()} == {0o600}
    assert Path("m.npz").stat().st_size and Path("r.html").stat().st_size


def test_completion_records_have_no_absolute_paths_and_can_be_moved(tmp_path):
    Path("old").mkdir()
    os.chdir("old")
    names = write_recordings(1, 3000)
    run_command("inspect", *names, "--save-model", "m.npz")
    arguments = ["separate", *names, "-o", "out", "--model", "m.npz", "--report", "pages", "--json"]
    expected_summary = json.loads(run_command(*arguments).stdout)["summary"]
    assert tmp_path.name not in Path("out/.streambss/0.wav.json").read_text()
    os.chdir(tmp_path)
    os.chdir(Path("old").rename("new"))
    outcome = json.loads(run_command(*arguments, "--resume").stdout)
    written = [str(Path(name).resolve()) for name in ("out/0.wav", "pages/0.wav.html")]
    assert outcome["skipped"] and outcome["summary"] == expected_summary | {"written": written}


@pytest.mark.parametrize(
    ("record", "expected_message"),
    [
        # The keys of version 0.2.0.
        (
            {"identity": {}, "run": "a", "old": [None], "beside": ["0.wav"], "summary": {}},
            "another version of streambss wrote it; add --force",
        ),
        ({"version": version("streambss")}, "cannot read the completion record"),
        ([], "cannot read the completion record"),
    ],
)
def test_old_or_malformed_record_gives_clear_error(record, expected_message):
    arguments = ["separate", *write_recordings(1, 3000), "-o", "out"]
    run_command(*arguments)
    expected_files = read_files("out")
    Path("out/.streambss/0.wav.json").write_text(json.dumps(record))
    result = invoke_command(*arguments, "--resume")
    assert result.exit_code == 1 and expected_message in result.stderr
    assert read_files("out") == expected_files
    run_command(*arguments, "--force")
    assert "Skipped" in run_command(*arguments, "--resume").stderr
