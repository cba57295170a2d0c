"""Ctrl-C, corrupt writes, and the loss of the worker or scheduler of a real Dask cluster."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import distributed
import pytest

from streambss.io.writer import Writer
from tests.support.batch import read_files, write_recordings
from tests.support.cluster import TIMEOUT_SECONDS, start_cluster, start_process, wait_until
from tests.support.command import (
    COMMAND_PREFIX,
    get_error_message,
    list_file_names,
    run_command,
    write_mixture,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
SAMPLE_COUNT = 1_200_000
BATCH_ARGUMENTS = ("separate", "0.wav", "1.wav", "-o", "out")
FIXED_ARGUMENTS = ("separate", "0.wav", "--fixed", "-o", "out/0.wav")


@pytest.fixture(autouse=True)
def output_directory(working_directory):
    Path("out").mkdir()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def start_command(*arguments):
    """Start the command in its own process group, as a shell does."""
    options = {"stderr": subprocess.PIPE, "text": True, "process_group": 0}
    return start_process([*COMMAND_PREFIX, *arguments], **options)


def wait_for_exit(process):
    """Return the exit code and the lines of stderr."""
    stderr = process.communicate(timeout=TIMEOUT_SECONDS)[1]
    return process.returncode, stderr.splitlines()


def count_running_tasks(cluster):
    with distributed.Client(cluster.address, set_as_default=False) as client:
        return sum(client.run(lambda dask_worker: len(dask_worker.active_keys)).values())


def check_resume_completes(arguments, *worker_flags):
    """Assert that nothing is published, and that --resume writes what a serial run does."""
    assert not list(Path("out").glob("*.wav"))
    run_command(*arguments, *worker_flags, "--resume")
    actual_files = read_files("out")
    run_command(*arguments, "--force")
    assert actual_files == read_files("out")
    assert {Path(name).suffix for name in actual_files} == {".wav"}


@pytest.mark.parametrize(
    ("arguments", "method_name", "max_call_count"),
    [
        (BATCH_ARGUMENTS, "push_block", 2),
        (BATCH_ARGUMENTS, "finalize", 1),
        (FIXED_ARGUMENTS, "write_blocks", 2),
    ],
)
def test_ctrl_c_stops_worker_before_exit(cluster, arguments, method_name, max_call_count):
    write_recordings(2, SAMPLE_COUNT)
    flags = ["--scheduler", cluster.address]
    with cluster.delay_method(method_name) as count_calls:
        with start_command(*arguments, *flags) as process:
            wait_until(count_calls)
            process.send_signal(signal.SIGINT)
            exit_code, (message,) = wait_for_exit(process)
        assert count_running_tasks(cluster) == 0
        assert count_calls() <= max_call_count
    assert exit_code == 130 and message.startswith("Interrupted")
    assert "--resume" in message or arguments == FIXED_ARGUMENTS
    check_resume_completes(arguments, *flags)


def test_killed_command_cancels_its_tasks(cluster):
    write_recordings(2, SAMPLE_COUNT)
    with cluster.delay_method("push_block") as count_calls:
        with start_command(*BATCH_ARGUMENTS, "--scheduler", cluster.address):
            wait_until(count_calls)
        wait_until(lambda: count_running_tasks(cluster) == 0)
    check_resume_completes(BATCH_ARGUMENTS)


def test_ctrl_c_in_terminal_stops_local_workers():
    """A terminal sends SIGINT to the whole process group, so the workers receive it too."""
    write_recordings(2, 2 * SAMPLE_COUNT)
    with start_command(*BATCH_ARGUMENTS, "--jobs", 2) as process:
        wait_until(lambda: list(Path("out").glob("*.partial")))
        os.killpg(process.pid, signal.SIGINT)
        result = wait_for_exit(process)  # stderr closes when the workers have exited too.
    assert result == (130, ["Interrupted; to continue, run the same command with --resume"])
    check_resume_completes(BATCH_ARGUMENTS)


@pytest.mark.parametrize(
    ("arguments", "method_name", "role", "signal_name", "expected_cause"),
    [
        (BATCH_ARGUMENTS, "push_block", "worker", "SIGKILL", "no workers for 3 s"),
        (BATCH_ARGUMENTS, "push_block", "scheduler", "SIGKILL", "the scheduler is lost"),
        (FIXED_ARGUMENTS, "write_blocks", "scheduler", "SIGSTOP", "the scheduler is lost"),
    ],
)
def test_lost_cluster_gives_one_error_that_names_resume(
    tmp_path_factory, monkeypatch, arguments, method_name, role, signal_name, expected_cause
):
    write_recordings(2, SAMPLE_COUNT)
    with start_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "3s")
        with (
            cluster.delay_method(method_name) as count_calls,
            start_command(*arguments, "--scheduler", cluster.address) as process,
        ):
            wait_until(count_calls)
            getattr(cluster, role).send_signal(signal.Signals[signal_name])
            exit_code, lines = wait_for_exit(process)
    assert (exit_code, len(lines)) == (1, 1), lines
    assert expected_cause in lines[0] and lines[0].count("--resume") == 1
    check_resume_completes(arguments)


def test_corrupt_range_is_not_published(cluster, monkeypatch):
    write_mixture("0.wav", SAMPLE_COUNT)
    commit_range = Writer.commit_range

    def commit_and_corrupt_range(writer, written):
        commit_range(writer, written)
        with Path("out/0.wav.partial").open("r+b") as file:
            file.seek(12 * (writer.rows - written.totals.row_count // 2))
            file.write(bytes(4096))

    monkeypatch.setattr("streambss.jobs.runner.CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(Writer, "commit_range", commit_and_corrupt_range)
    message = get_error_message(*FIXED_ARGUMENTS, "--scheduler", cluster.address)
    assert "0.wav.partial" in message and "with --resume" not in message
    assert list_file_names(Path("out")) == []
