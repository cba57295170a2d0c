"""Synthetic recordings with known sources, separated as files and scored."""

import hashlib
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from streambss._kernels.jit import measure_compile_time
from streambss.block import Array
from streambss.errors import FileError, wrap_file_errors
from streambss.io.files import read, write
from streambss.jobs.run import run_job
from streambss.jobs.spec import Job
from streambss.metrics import si_sdr
from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation, voices

SAMPLERATE = 16_000
# Long enough for a few turns, and short enough to listen to.
DURATION_SECONDS = 15
# Every microphone has a noise floor; this one is at -60 dB.
NOISE_AMPLITUDE_RATIO = 1e-3
# 6 dB below full scale.
MIXTURE_PEAK_AMPLITUDE = 0.5
# Lists the checksums of the files that the demo has written to a directory. It replaces no others.
MANIFEST_NAME = ".streambss-demo"
FILE_NAMES = [
    f"{scene}-{stage}.wav" for scene in ("instant", "room") for stage in ("mixed", "separated")
]


@dataclass(frozen=True)
class SceneResult:
    """The detected mixing of one scene, and each source's SI-SDR in dB before and after.

    `seconds` excludes the time spent compiling or loading kernels.
    """

    scene: str
    mixing: str
    source_names: tuple[str, ...]
    input_si_sdr: Array
    output_si_sdr: Array
    seconds: float


def _generate_scenes() -> Iterator[tuple[str, tuple[str, ...], Array, Array]]:
    """Yield (scene name, source names, mixture, true sources)."""
    rng = np.random.default_rng(0)
    talkers = voices(2, DURATION_SECONDS, SAMPLERATE)
    times = np.arange(len(talkers)) / SAMPLERATE
    siren = np.sin(2 * np.pi * 600 * times + 300 * np.sin(np.pi * times))
    sources = np.column_stack([talkers, siren, rng.uniform(-1, 1, len(times))])
    names = ("low voice", "high voice", "siren", "hiss")
    mixing = np.linalg.qr(rng.standard_normal((4, 4))).Q * [1, 0.8, 0.7, 0.5]
    for scene, mixture, truth in [
        ("instant", sources @ mixing.T, sources),
        ("room", *simulate_room(conversation(2, DURATION_SECONDS, SAMPLERATE)[0], SAMPLERATE)),
    ]:
        noisy = mixture + NOISE_AMPLITUDE_RATIO * mixture.std() * rng.standard_normal(mixture.shape)
        scaled = noisy * MIXTURE_PEAK_AMPLITUDE / np.abs(noisy).max()
        yield scene, names[: truth.shape[1]], scaled, truth


def run_demo(directory: Path) -> Iterator[SceneResult]:
    """Write `FILE_NAMES` to `directory`, and yield the result of each scene when it is done."""
    with wrap_file_errors(f"create the directory {directory}"):
        directory.mkdir(parents=True, exist_ok=True)
    manifest = directory / MANIFEST_NAME
    known_checksums = manifest.read_bytes().split() if manifest.exists() else []
    for path in (directory / name for name in FILE_NAMES):
        if path.is_symlink() or (path.exists() and _compute_checksum(path) not in known_checksums):
            raise FileError(
                f"cannot write {path}: it exists and the demo did not create it; "
                "move it, or name another directory with -o"
            )
    with tempfile.TemporaryDirectory(dir=directory, prefix=f"{MANIFEST_NAME}-") as scratch:
        for scene, names, mixture, truth in _generate_scenes():
            mixed, separated = (
                Path(scratch, name) for name in FILE_NAMES if name.startswith(scene)
            )
            write(mixed, mixture.astype(np.float32), samplerate=SAMPLERATE)
            start_time = time.perf_counter()
            with measure_compile_time() as compile_seconds:
                summary = run_job(Job((str(mixed),), str(separated))).summary
            seconds = time.perf_counter() - start_time - sum(compile_seconds)
            outputs = np.concatenate([block.data for block in read(separated)])
            for path in (mixed, separated):
                if (checksum := _compute_checksum(path)) not in known_checksums:
                    with manifest.open("ab") as file:
                        file.write(checksum + b"\n")
                path.replace(directory / path.name)
            scores = si_sdr(truth, mixture), si_sdr(truth, outputs)
            yield SceneResult(scene, summary.mixing, names, *scores, seconds)


def _compute_checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
