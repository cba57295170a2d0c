"""Speed and memory of the table formats: ``python -m benchmarks.formats [FORMAT ...]``.

For each format, `streambss separate` runs on 8 channels of 4,000,000 samples and of a tenth of
that. Its CPU time is compared with that of loading the file whole with the format's library. The
output has the input's format if that can be written, and is otherwise .npy. The name ``wide`` gives
the peak memory of reading 40,000 x 1,024 samples instead.
"""

import importlib
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyxdf
import wfdb
from scipy.io import loadmat, savemat

import streambss as bss
from benchmarks import scenes
from benchmarks.command import measure_process, streambss
from tests.support.container_fixtures import save_mat73, save_xdf

SAMPLE_COUNT, CHANNEL_COUNT, SAMPLERATE = 4_000_000, 8, 1000
READ_SCRIPT = "import sys, streambss as bss; sum(map(len, bss.read(sys.argv[1])))"


def save_with_streambss(path, samples):
    bss.write(path, np.array_split(samples, 100), samplerate=SAMPLERATE, overwrite=True)


def save_wfdb(path, samples):
    (1000 * samples).clip(-32767, 32767).astype("<i2").tofile(path.with_suffix(".dat"))
    lines = [f"{path.stem} {samples.shape[1]} {SAMPLERATE} {len(samples)}"]
    lines += [
        f"{path.stem}.dat 16 1000/mV 16 0 0 0 0 L{index}" for index in range(samples.shape[1])
    ]
    path.write_text("\n".join(lines))


def save_one_stream(path, samples):
    save_xdf(path, [("eeg", SAMPLERATE, np.arange(len(samples)) / SAMPLERATE, samples, "")])


def load_mat73(path):
    with importlib.import_module("h5py").File(path) as file:
        return file["data"][()]


# The extensions of the input and the output, and the functions that save and load the input.
FORMATS = {
    "csv": ("csv", "csv", save_with_streambss, pd.read_csv),
    "csv.gz": ("csv.gz", "csv.gz", save_with_streambss, pd.read_csv),
    "parquet": (
        "parquet",
        "parquet",
        lambda path, samples: pd.DataFrame(samples).rename(columns=str).to_parquet(path),
        pd.read_parquet,
    ),
    "mat7": (
        "mat",
        "npy",
        lambda path, samples: savemat(path, {"data": samples}, do_compression=True),
        loadmat,
    ),
    "mat7.3": ("mat", "npy", lambda path, samples: save_mat73(path, {"data": samples}), load_mat73),
    "xdf": ("xdf", "npy", save_one_stream, pyxdf.load_xdf),
    "wfdb": ("hea", "npy", save_wfdb, lambda path: wfdb.read_record(path, layout="uniform")),
}


def make_mixture(sample_count, channel_count):
    rng = np.random.default_rng(0)
    sources = scenes.sources(rng, ["uniform"] * channel_count, sample_count)
    return scenes.add_noise(rng, sources @ scenes.mixing_matrix(rng, channel_count).T, 30).astype(
        "f4"
    )


def benchmark_format(name, directory, samples):
    input_extension, output_extension, save, load = FORMATS[name]
    path, output_path = directory / f"in.{input_extension}", directory / f"out.{output_extension}"
    costs = []
    for sample_count in (SAMPLE_COUNT // 10, SAMPLE_COUNT):
        save(path, samples[:sample_count])
        if not costs:  # Compile the kernels.
            streambss("separate", path, "-o", output_path)
        costs.append(streambss("separate", path, "-o", output_path))
    start = time.process_time()
    load(path)
    load_seconds = time.process_time() - start
    start = time.process_time()
    sum(map(len, bss.read(path)))
    read_seconds = time.process_time() - start
    short, long = costs
    print(
        f"{name}: library {load_seconds:.2f} s, read {read_seconds:.2f} s, separate "
        f"{long.cpu_seconds:.1f} s ({long.cpu_seconds / load_seconds:.1f} times); "
        f"{short.megabytes:.0f} MB, and {long.megabytes:.0f} MB at ten times the length",
        flush=True,
    )


def benchmark_wide(directory):
    samples = np.random.default_rng(0).standard_normal((40_000, 1024), "f4").round(3)
    for name, (extension, _, save, _) in FORMATS.items():
        save(path := directory / f"in.{extension}", samples)
        cost = measure_process(sys.executable, "-c", READ_SCRIPT, path)
        print(
            f"{name}, 1,024 channels: {cost.cpu_seconds:.1f} s, {cost.megabytes:.0f} MB", flush=True
        )


if __name__ == "__main__":
    mixture = make_mixture(SAMPLE_COUNT, CHANNEL_COUNT)
    for name in sys.argv[1:] or FORMATS:
        with tempfile.TemporaryDirectory() as directory:
            if name == "wide":
                benchmark_wide(Path(directory))
            else:
                benchmark_format(name, Path(directory), mixture)
