"""Batches and single recordings, in this process and on a real Dask cluster on loopback."""

import json
import os
import signal
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import dask.array
import distributed
import numpy as np
import psutil
import pytest

from benchmarks import scenes
from streambss.io.writer import Writer
from streambss.jobs.cluster import LOOPBACK_OPTIONS, connect_client
from streambss.matrix.partitions import get_partition_length
from streambss.matrix.separator import Separator
from streambss.metrics import isi, si_sdr
from tests.support.batch import read_files, write_recordings
from tests.support.cluster import TIMEOUT_SECONDS
from tests.support.command import (
    get_error_message,
    get_json_summary,
    invoke_command,
    list_file_names,
    read_audio,
    run_command,
    write_audio,
    write_mixture,
    write_table,
)


@pytest.fixture(scope="module")
def client():
    with connect_client(2, None) as client:
        yield client


def test_batch_reports_failed_files_and_resume_skips_finished_ones():
    names = write_recordings(3)
    Path("1.wav").write_text("not audio")
    result = invoke_command("separate", *names, "missing.wav", "-o", "out", "--json")
    assert result.exit_code == 1 and "2 of 4 files failed" in result.stderr
    outcomes = [json.loads(line) for line in result.stdout.splitlines()]
    failed_names = [Path(outcome["input"]).name for outcome in outcomes if outcome["error"]]
    assert failed_names == ["1.wav", "missing.wav"]
    assert sorted(read_files("out")) == ["0.wav", "2.wav"]
    sources, mtime_ns = write_mixture("1.wav"), Path("out/0.wav").stat().st_mtime_ns
    assert run_command("separate", *names, "-o", "out", "--resume").stderr.count("Skipped") == 2
    assert Path("out/0.wav").stat().st_mtime_ns == mtime_ns
    assert si_sdr(sources, read_audio("out/1.wav")).min() > 25


def test_batch_resume_checks_flags_input_and_output():
    names = write_recordings(2)
    run_command("separate", *names, "-o", "out")
    expected_files = read_files("out")
    assert invoke_command("separate", *names, "-o", "out").stderr.count("--force") == 2
    result = invoke_command("separate", *names, "-o", "out", "--resume", "--sources", 2)
    assert result.exit_code == 1 and result.stderr.count("--sources") == 2
    assert read_files("out") == expected_files
    Path("out/0.wav").unlink()
    assert run_command("separate", *names, "-o", "out", "--resume").stderr.count("Skipped") == 1
    assert read_files("out") == expected_files
    write_mixture("1.wav", 999)
    stderr = run_command("separate", *names, "-o", "out", "--resume", "--force").stderr
    assert stderr.count("Skipped") == 1 and len(read_audio("out/1.wav")) == 999


def test_batch_errors_name_the_blocking_path():
    arguments = ["separate", *write_recordings(1, 1000), "-o"]
    assert (
        "is the input" in invoke_command(*arguments, ".").stderr and not Path(".streambss").exists()
    )
    assert "cannot create the directory" in invoke_command(*arguments, "0.wav/out").stderr
    run_command(*arguments, "out")
    Path("out/.streambss/0.wav.json").write_bytes(b"\xff{")
    assert (
        "cannot read the completion record" in invoke_command(*arguments, "out", "--resume").stderr
    )


def test_batch_outputs_never_collide_or_replace_inputs():
    for directory, sample_count in (("a", 3000), ("b", 4000)):
        Path(directory).mkdir()
        write_mixture(f"{directory}/x.wav", sample_count)
    run_command("separate", "a/x.wav", "b/x.wav", "-o", "out")
    assert [len(read_audio(f"out/{directory}/x.wav")) for directory in "ab"] == [3000, 4000]
    write_audio("a/x.flac", read_audio("a/x.wav"), "PCM_24")
    assert "both" in get_error_message(
        "separate", "a/x.wav", "a/x.flac", "-o", "same", "--format", "wav"
    )
    write_mixture("x.wav", 5000)
    write_mixture("a/x-2.wav", 5000)
    expected_files = read_files("a")
    for extra_arguments in (["a/x.wav"], ["a/x-2.wav", "--split"]):
        assert (
            "is the input"
            in invoke_command("separate", "x.wav", *extra_arguments, "-o", "a", "--force").stderr
        )
    assert read_files("a") == expected_files


def test_batch_replaces_whole_extension_of_compressed_table():
    write_table("day.1.csv.gz", np.random.default_rng(0).uniform(size=(1000, 2)), "ab")
    run_command("separate", "day.1.csv.gz", "-o", "out", "--format", "npy")
    assert list(read_files("out")) == ["day.1.npy"]


def test_batch_on_workers_matches_serial_run(client):
    names = write_recordings(4)
    Path("2.wav").write_text("not audio")
    invoke_command("separate", *names, "-o", "serial")
    for directory, flags in (
        ("a", ["--scheduler", client.scheduler.address]),
        ("b", ["--jobs", 2]),
    ):
        result = invoke_command("separate", *names, "-o", directory, *flags)
        assert result.exit_code == 1 and "2.wav" in result.stderr
        assert len(read_files(directory)) == 3 and read_files(directory) == read_files("serial")


def test_fixed_fit_runs_on_workers(client):
    sources = write_mixture("mix.wav", 5 * get_partition_length(3))
    run_command("separate", "mix.wav", "-o", "serial.wav", "--fixed")

    def count_executed_tasks():
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    initial_count, address = count_executed_tasks(), client.scheduler.address
    run_command("separate", "mix.wav", "-o", "out.wav", "--fixed", "--scheduler", address)
    assert count_executed_tasks() - initial_count >= 10
    np.testing.assert_allclose(read_audio("out.wav"), read_audio("serial.wav"), atol=1e-6)
    assert si_sdr(sources, read_audio("out.wav")).min() > 35


@pytest.mark.parametrize("output", ["out.npy", "out.flac --split"])
def test_workers_write_row_ranges_of_one_output(client, monkeypatch, output):
    write_mixture("mix.wav", 1_000_000)
    samples = read_audio("mix.wav")
    samples[600_000:600_007] = np.nan
    np.save("mix.npy", samples)
    run_command("inspect", "mix.wav", "--save-model", "model.npz")
    arguments = [
        "separate",
        "mix.npy",
        "--fixed",
        "--model",
        "model.npz",
        "--samplerate",
        8000,
        "-o",
    ]
    appended, append = [], Writer.append
    monkeypatch.setattr(Writer, "append", lambda *values: (appended.append(1), append(*values)))

    def run_and_read(*flags):
        appended.clear()
        job_summary = get_json_summary(*arguments, *output.split(), "--force", *flags)
        return job_summary["gaps"], [Path(name).read_bytes() for name in job_summary["written"]]

    serial, block_count = run_and_read(), len(appended)
    assert serial[0] == 7
    assert (run_and_read("--scheduler", client.scheduler.address), len(appended)) == (serial, 1)
    # If the marker file's token differs, as on an unshared file system, the client writes the rows.
    create_range_writer = Writer.create_range_writer
    monkeypatch.setattr(
        Writer,
        "create_range_writer",
        lambda writer: replace(create_range_writer(writer), token="other"),
    )
    assert (run_and_read("--scheduler", client.scheduler.address), len(appended)) == (
        serial,
        block_count,
    )


def test_range_writes_resume_after_ctrl_c(client, monkeypatch):
    write_mixture("mix.wav", 1_500_000)
    arguments = ["separate", "mix.wav", "--fixed", "--scheduler", client.scheduler.address, "-o"]
    run_command(*arguments, "expected.wav")
    commit_range = Writer.commit_range

    def commit_range_or_interrupt(writer, written):
        if writer.rows > 500_000:
            raise KeyboardInterrupt
        commit_range(writer, written)

    with monkeypatch.context() as patch:
        patch.setattr("streambss.jobs.runner.CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(Writer, "commit_range", commit_range_or_interrupt)
        assert invoke_command(*arguments, "out.wav").exit_code == 130
    run_command(*arguments, "out.wav", "--resume")
    assert Path("out.wav").read_bytes() == Path("expected.wav").read_bytes()


@contextmanager
def start_threaded_cluster(worker_count):
    options = LOOPBACK_OPTIONS | {"threads_per_worker": 4, "processes": False, "protocol": "tcp"}
    with distributed.LocalCluster(n_workers=worker_count, **options) as cluster:
        yield cluster.scheduler_address


def test_cluster_without_workers_is_rejected(monkeypatch):
    monkeypatch.setattr("streambss.jobs.cluster.WORKER_TIMEOUT_SECONDS", 0.2)
    with start_threaded_cluster(0) as address:
        stderr = get_error_message(
            "separate", *write_recordings(1, 1000), "-o", "out", "--scheduler", address
        )
    assert "has no workers" in stderr


def test_worker_of_other_version_is_rejected(client, tmp_path):
    (metadata_directory := tmp_path / "streambss-0.0.1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: streambss\nVersion: 0.0.1\n")
    first_worker = list(client.nthreads())[:1]
    client.run(lambda: __import__("sys").path.insert(0, str(tmp_path)), workers=first_worker)
    try:
        flags = ["-o", "out", "--scheduler", client.scheduler.address]
        assert "has streambss 0.0.1" in get_error_message(
            "separate", *write_recordings(1, 1000), *flags
        )
    finally:
        client.run(lambda: __import__("sys").path.remove(str(tmp_path)), workers=first_worker)


def test_warnings_are_attributed_to_their_input_on_threaded_workers():
    names = write_recordings(8, 60_000)
    for name in names[::2]:
        os.truncate(name, 600_000)
    with start_threaded_cluster(1) as address:
        result = run_command("separate", *names, "-o", "out", "--scheduler", address, "--json")
    for outcome in map(json.loads, result.stdout.splitlines()):
        is_truncated = Path(outcome["input"]).name in names[::2]
        warned_inputs = [warning.partition(" is truncated")[0] for warning in outcome["warnings"]]
        assert warned_inputs == [outcome["input"]] * is_truncated


def test_job_of_killed_worker_is_retried(client):
    names = write_recordings(2, 1_000_000)
    run_command("separate", *names, "-o", "serial")
    workers, killed_pids = [psutil.Process(pid) for pid in client.run(os.getpid).values()], []

    def kill_first_writer():
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not killed_pids and time.monotonic() < deadline:
            for worker in workers:
                if any(file.path.endswith(".partial") for file in worker.open_files()):
                    worker.send_signal(signal.SIGKILL)
                    killed_pids.append(worker.pid)
                    break

    kill_thread = threading.Thread(target=kill_first_writer)
    kill_thread.start()
    run_command("separate", *names, "-o", "out", "--scheduler", client.scheduler.address)
    kill_thread.join()
    assert killed_pids and read_files("out") == read_files("serial")


def test_local_workers_listen_on_loopback_only(client):
    processes = [psutil.Process(pid) for pid in {os.getpid(), *client.run(os.getpid).values()}]
    sockets = [each for process in processes for each in process.net_connections("tcp")]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_local_workers_have_no_malloc_trim_threshold(client):
    assert set(client.run(os.getenv, "MALLOC_TRIM_THRESHOLD_").values()) == {None}


@pytest.mark.parametrize("is_published", [False, True])
def test_batch_resumes_before_and_after_rename(monkeypatch, is_published):
    write_mixture("mix.wav", 3000)
    Path("out").mkdir()
    Path("out/mix.wav").write_text("an older output")
    commit = Writer.commit

    def interrupt_commit(writer):
        if is_published:
            commit(writer)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "commit", interrupt_commit)
        assert invoke_command("separate", "mix.wav", "-o", "out", "--force").exit_code == 130
    stderr = run_command("separate", "mix.wav", "-o", "out", "--force", "--resume").stderr
    assert "Wrote" in stderr and list_file_names(Path("out")) == [".streambss", "mix.wav"]
    assert len(read_audio("out/mix.wav")) == 3000


@pytest.mark.filterwarnings("ignore:Sending large graph")
def test_dask_array_is_fitted_and_transformed_on_workers(client):
    rng = np.random.default_rng(0)
    sources = scenes.sources(rng, ["uniform", "laplace", "skewed"], 3 * get_partition_length(3))
    samples, matrix = scenes.mix_sources(rng, sources, 40)
    dask_samples = dask.array.from_array(samples, chunks=(100_000, 2))
    with dask.config.set(scheduler=client):
        separator = Separator().fit(dask_samples)
        outputs = separator.transform(dask_samples).compute()
    serial = Separator().fit(samples)
    assert isi(separator.components_ @ matrix) < -40
    np.testing.assert_allclose(outputs, serial.transform(samples), atol=1e-6)


def test_unreachable_scheduler_is_named():
    names = write_recordings(1, 1000)
    with (
        socket.socket() as unused_socket,
        dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}),
    ):
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        assert address in get_error_message("separate", *names, "-o", "out", "--scheduler", address)
