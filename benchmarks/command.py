"""The command's speed and memory: ``python -m benchmarks.command [PART ...]``.

=======  ==========================================================================================
start    One second of audio, on the first run and later, against importing numba and soundfile
copy     A WAV of 1 GB, against a block copy by soundfile
table    CSV to CSV, against pandas.read_csv
workers  One file with --fixed, on two workers against one
memory   Peak memory in each format, and at ten times the length
jobs     Cleaning, reports, conversations and a cluster, each short and long; needs STREAMBSS_DATA
traffic  Bytes sent to and received from a worker
resume   A recording past 4 GiB, killed half way; needs 15 GB in the temporary directory
=======  ==========================================================================================

By default the first five, which need 3 GB. The command reads and writes on background threads,
and the baselines have one thread, so each ratio is given for wall time and for CPU time.
"""

import filecmp
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import soundfile

import streambss as bss
from benchmarks import scenes
from streambss.jobs.cluster import map_ordered, start_local_cluster
from streambss.jobs.run import run_job
from streambss.jobs.spec import Job

COMMAND = [sys.executable, "-c", "from streambss.cli.main import main; main()"]
CHANNEL_COUNT, SAMPLERATE = 8, 48_000
COPY_SCRIPT = """
import soundfile, sys
with soundfile.SoundFile(sys.argv[1]) as source, soundfile.SoundFile(
    sys.argv[2], "w", source.samplerate, source.channels, source.subtype
) as target:
    for block in source.blocks(16384, dtype="float32"):
        target.write(block)
"""
FSYNC_SCRIPT = "import os; os.fsync(os.open(sys.argv[2], os.O_RDWR))"
# A child inherits its parent's peak RSS, so a small intermediate process starts and measures it.
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
rss_unit_bytes = 1 if sys.platform == "darwin" else 1024
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
megabytes = usage.ru_maxrss * rss_unit_bytes / 1e6
print(time.perf_counter() - start, megabytes, usage.ru_utime + usage.ru_stime)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    cpu_seconds: float

    def __str__(self):
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} s of CPU)"

    def format_ratio(self, baseline, target=None):
        wall_ratio = self.seconds / baseline.seconds
        cpu_ratio = self.cpu_seconds / baseline.cpu_seconds
        target_text = f"; target {target}" if target else ""
        return f"{self}, {wall_ratio:.2f} times ({cpu_ratio:.2f} by CPU{target_text})"


def measure_process(*command, repeats=1, stdin=None, output_path=None):
    """Return the fastest of `repeats` runs. Each starts with `output_path` deleted and synced."""
    costs = []
    for _ in range(repeats):
        if output_path:
            _delete_and_sync(output_path)
        if stdin:
            os.lseek(stdin.fileno(), 0, os.SEEK_SET)
        arguments = [sys.executable, "-c", MEASURE_SCRIPT, *map(str, command)]
        process = subprocess.run(arguments, capture_output=True, text=True, stdin=stdin)
        if process.returncode:
            sys.exit(process.stderr)
        costs.append(Cost(*map(float, process.stdout.split())))
    return min(costs)


def streambss(*arguments, **options):
    return measure_process(*COMMAND, *arguments, "--force", **options)


def write_mixture(path, sample_count, kind="uniform"):
    """Write a mixture at 30 dB SNR, block by block."""
    rng = np.random.default_rng()
    matrix = scenes.mixing_matrix(rng, CHANNEL_COUNT) / 16

    def iter_blocks():
        for start in range(0, sample_count, 2**16):
            sources = scenes.sources(rng, [kind] * CHANNEL_COUNT, min(2**16, sample_count - start))
            yield scenes.add_noise(rng, sources @ matrix.T, 30).astype(np.float32)

    bss.write(path, iter_blocks(), samplerate=SAMPLERATE, overwrite=True)
    return path


def benchmark_start(directory):
    cost = measure_process(*COMMAND, "--help", repeats=5)
    numpy_cost = measure_process(sys.executable, "-c", "import numpy", repeats=5)
    print(f"--help: {cost.format_ratio(numpy_cost)} of import numpy")
    job = ("separate", write_mixture(directory / "a.wav", SAMPLERATE), "-o", directory / "b.wav")
    import_cost = measure_process(sys.executable, "-c", "import numba, soundfile", repeats=5)
    print(f"import numba, soundfile: {import_cost}")
    # A new installation has cached bytecode, but no cached kernels.
    environment = {"NUMBA_CACHE_DIR": str(directory / "cache"), "PYTHONDONTWRITEBYTECODE": ""}
    with mock.patch.dict(os.environ, environment):
        for name, repeats, target in (("the first run", 1, 30), ("later ones", 5, 3)):
            ratio = streambss(*job, repeats=repeats).format_ratio(import_cost, target)
            print(f"separate, on one second of audio, {name}: {ratio}")


def warm_up_jit(directory, suffix, *job):
    """Run the job on a short input, so that no kernel is compiled during the timed run."""
    input_path = write_mixture(directory / f"warm{suffix}", 12 * SAMPLERATE)
    streambss(*job, input_path, "-o", directory / f"warmed{suffix}")


def benchmark_copy(directory):
    input_path = write_mixture(directory / "mix.wav", 10**9 // (4 * CHANNEL_COUNT))
    output_path = directory / "out.wav"
    measure_script = partial(
        measure_process, sys.executable, "-c", repeats=2, output_path=output_path
    )
    baseline = measure_script(COPY_SCRIPT, input_path, output_path)
    # Unlike the copy, the command calls fsync on its output.
    fsync_baseline = measure_script(COPY_SCRIPT + FSYNC_SCRIPT, input_path, output_path)
    print(f"soundfile block copy of a 1 GB WAV: {baseline}, or with fsync {fsync_baseline}")
    for job, target in ((["separate"], 2), (["separate", "--fixed"], None)):
        warm_up_jit(directory, ".wav", *job)
        cost = streambss(*job, input_path, "-o", output_path, repeats=2, output_path=output_path)
        print(f"{' '.join(job)}: {cost.format_ratio(baseline, target)}")


def benchmark_table(directory):
    import pandas

    def measure_read_csv():
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        pandas.read_csv(input_path)
        return Cost(time.perf_counter() - wall_start, 0, time.process_time() - cpu_start)

    input_path, output_path = write_mixture(directory / "mix.csv", 2_000_000), directory / "out.csv"
    baseline = min(measure_read_csv() for _ in range(2))
    print(f"pandas.read_csv of 2,000,000 x {CHANNEL_COUNT}, once it is imported: {baseline}")
    warm_up_jit(directory, ".csv", "separate")
    cost = streambss("separate", input_path, "-o", output_path, repeats=2, output_path=output_path)
    print(f"separate, CSV to CSV: {cost.format_ratio(baseline, 10)}, {cost.megabytes:.0f} MB")


def benchmark_memory(directory):
    print("Peak MB of separate, and at ten times the length (target: under 300, within 5%)")
    for format in ("wav", "flac", "npy", "edf", "bdf", "csv", "raw", "pipe", "mkv"):
        peaks = []
        for factor in (1, 10):
            sample_count = factor * SAMPLERATE * (12 if format == "csv" else 30)
            name = "wav" if format in ("pipe", "mkv") else format
            input_path = write_mixture(directory / f"mix.{name}", sample_count)
            output_path = directory / f"out.{name}"
            if format == "mkv":
                ffmpeg_command = ["ffmpeg", "-v", "error", "-y", "-i", input_path, "-c", "copy"]
                subprocess.run(
                    [*ffmpeg_command, input_path := input_path.with_suffix(".mkv")], check=True
                )
            raw_flags = ["--channels", CHANNEL_COUNT] if format == "raw" else []
            with input_path.open("rb") as file:
                io_arguments = (
                    ["-", "-o", "-"] if format == "pipe" else [input_path, "-o", output_path]
                )
                # The first run for a format may compile, which raises the peak memory.
                cost = streambss(
                    "separate", *io_arguments, *raw_flags, stdin=file, repeats=1 + (factor == 1)
                )
            peaks.append(cost.megabytes)
        print(
            f"  {format:<5}{peaks[0]:5.0f}{peaks[1]:5.0f}  {peaks[1] / peaks[0] - 1:+6.1%}"
            f"  {sample_count:>11,} samples in {cost.seconds:.1f} s"
        )
        for path in directory.iterdir():
            path.unlink()


@contextmanager
def connect_local_cluster(worker_count):
    from distributed import Client

    with start_local_cluster(worker_count) as cluster, Client(cluster) as client:
        yield client


def benchmark_workers(directory):
    """Time --fixed on clusters that are already running, as with --scheduler."""
    short_path = write_mixture(directory / "short.wav", 30 * SAMPLERATE, "laplace")
    output_path = directory / "out.wav"
    long_path = write_mixture(directory / "long.wav", 600 * SAMPLERATE, "laplace")

    def run_in_process(client, path=long_path):
        run_job(
            Job((str(path),), str(output_path), fixed=True), mapper=partial(map_ordered, client)
        )

    def run_as_command(client):
        flags = ["--fixed", "--scheduler", client.scheduler.address]
        streambss("separate", long_path, "-o", output_path, *flags)

    seconds = {run_in_process: [], run_as_command: []}
    for worker_count in (1, 2):
        with connect_local_cluster(worker_count) as client:
            run_in_process(client, short_path)  # Loads the kernels.
            for job, times in seconds.items():
                runs = timeit.repeat(
                    partial(job, client), lambda: _delete_and_sync(output_path), number=1, repeat=2
                )
                times.append(min(runs))
            _delete_and_sync(output_path)
    print("separate --fixed on a WAV of 0.9 GB (target: two workers 1.6 times one)")
    for name, job in (("the job", run_in_process), ("with the command's start", run_as_command)):
        one_worker_seconds, two_worker_seconds = seconds[job]
        print(
            f"  {name}: one worker {one_worker_seconds:.1f} s, two {two_worker_seconds:.1f} s: "
            f"{one_worker_seconds / two_worker_seconds:.2f} times"
        )


def _delete_and_sync(path):
    path.unlink(missing_ok=True)
    os.sync()


def _write_eeg(directory, minutes):
    """Write one real minute of 64 channels, tiled and with added noise, in four formats."""
    import mne

    from benchmarks import eeg_scenes

    scene = eeg_scenes.load_scene("S001R01.edf")
    minute, names, rate = scene.samples, list(scene.names), scene.samplerate
    samples = np.tile(minute[: round(60 * rate)], (minutes, 1))
    samples += np.random.default_rng(0).standard_normal(samples.shape)
    raw = mne.io.RawArray(1e-6 * samples.T, mne.create_info(names, rate, "eeg"), verbose="error")
    raw.export(directory / "eeg.vhdr", overwrite=True, verbose="error")
    for name in "eeg.edf", "eeg.fif":
        bss.write(directory / name, bss.read(raw), overwrite=True)
    rows, header = np.c_[raw.times, samples], ",".join(["time", *names])
    np.savetxt(directory / "eeg.csv", rows, "%.5f", ",", header=header, comments="")


def benchmark_jobs(directory):
    from benchmarks import room_scenes

    scene = room_scenes.simulate_conversation(room_scenes.FIRST_HELD_OUT_SEED + 1, 2, 2)
    drop = "blinks,heart,mains"
    command_lines = [
        f"clean eeg.edf -o out.edf --drop {drop}",
        f"clean eeg.fif -o out.fif --drop {drop}",
        f"clean eeg.vhdr -o out.fif --drop {drop}",
        f"clean eeg.csv -o out.csv --drop {drop}",
        f"clean eeg.edf -o out.edf --drop {drop} --scheduler CLUSTER",
        "inspect eeg.edf",
        "inspect eeg.edf --report out.html",
        "separate talk.wav -o out.wav",
        "separate talk.wav -o out.wav --split --turns out.rttm",
        "inspect talk.wav --report out.html",
    ]
    costs = {job: [] for job in command_lines}
    with chdir(directory), connect_local_cluster(2) as client:
        for minutes in 1, 10:
            _write_eeg(directory, minutes)
            soundfile.write("talk.wav", np.tile(scene.mixture, (minutes, 1)), scene.rate, "PCM_24")
            for job, job_costs in costs.items():
                arguments = job.replace("CLUSTER", client.scheduler.address).split()
                # The first run may compile.
                job_costs.append(streambss(*arguments, repeats=1 + (minutes == 1)))
    print("| Command | One minute: s | MB | Ten minutes: s | MB |\n|---|---|---|---|---|")
    for job, job_costs in costs.items():
        print(
            f"| `{job}` |", *(f"{each.seconds:.1f} | {each.megabytes:.0f} |" for each in job_costs)
        )


def benchmark_traffic(directory):
    """Measure the pickled bytes and CPU time for each partition of a --fixed fit."""

    def map_and_measure(function, indices):
        received_bytes, start_time = 0, time.process_time()
        for index in indices:
            result = function(index)
            received_bytes += len(pickle.dumps(result))
            merge_start = time.process_time()
            yield result
            merge_times.append(time.process_time() - merge_start)
        merge_seconds = sum(merge_times[-len(indices) :]) / len(indices)
        work_seconds = (time.process_time() - start_time) / len(indices) - merge_seconds
        partition_megabytes = input_path.stat().st_size / len(indices) / 1e6
        print(
            f"{len(indices)} partitions of {partition_megabytes:.1f} MB, each: "
            f"{len(pickle.dumps(function)):,} bytes out, {received_bytes // len(indices):,} back, "
            f"{work_seconds * 1e3:.1f} ms of work, {merge_seconds * 1e3:.2f} ms to merge"
        )

    merge_times = []
    input_path = write_mixture(directory / "mix.wav", 600 * SAMPLERATE)
    run_job(Job((str(input_path),), fixed=True), mapper=map_and_measure)


def benchmark_resume(directory):
    """Kill a job on more than 4 GiB when half of it is written, and resume it."""
    sample_count = 150_000_000
    input_path = write_mixture(directory / "mix.wav", sample_count)
    expected_path = directory / "expected.wav"
    output_path = directory / "out.wav"
    uninterrupted_cost = streambss("separate", input_path, "-o", expected_path)
    process = subprocess.Popen([*COMMAND, "separate", input_path, "-o", output_path])
    input_size = input_path.stat().st_size
    partial_path = directory / "out.wav.partial"
    while not (partial_path.exists() and partial_path.stat().st_size > input_size / 2):
        if process.poll() is not None:
            sys.exit("the job ended before it could be killed")
        time.sleep(0.05)
    process.send_signal(signal.SIGKILL)
    process.wait()
    print(f"{input_size / 2**30:.2f} GiB; output present after the kill: {output_path.exists()}")
    resumed_cost = streambss("separate", input_path, "-o", output_path, "--resume")
    for name, cost in (("uninterrupted", uninterrupted_cost), ("resumed", resumed_cost)):
        print(f"{name}: {cost.seconds:.1f} s, {cost.megabytes:.0f} MB")
    print(f"samples written: {soundfile.info(output_path).frames:,} of {sample_count:,}")
    print(f"identical: {filecmp.cmp(expected_path, output_path, shallow=False)}")


BENCHMARKS = {
    "start": benchmark_start,
    "copy": benchmark_copy,
    "table": benchmark_table,
    "workers": benchmark_workers,
    "memory": benchmark_memory,
    "jobs": benchmark_jobs,
    "traffic": benchmark_traffic,
    "resume": benchmark_resume,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or list(BENCHMARKS)[:5]:
        with tempfile.TemporaryDirectory() as directory:
            BENCHMARKS[name](Path(directory))
