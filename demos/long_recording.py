"""Separate a long recording in bounded memory, interrupt the job, and resume it.

    python demos/long_recording.py [MINUTES]

It writes a mixture of four sources to a temporary directory, 46 MB a minute.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import streambss as bss

SAMPLERATE = 48_000
MIXING = np.array([[4, 2, 1, 1], [1, 4, -2, 1], [2, -1, 4, 1], [1, 1, 2, -4]]) / 100
DURATION = round(60 * float(sys.argv[1] if sys.argv[1:] else 5))


def generate_sources(second):
    rng = np.random.default_rng(second)
    tone = np.sin(2 * np.pi * 440 * np.arange(SAMPLERATE) / SAMPLERATE)
    return np.column_stack(
        [tone, rng.laplace(size=SAMPLERATE), rng.uniform(-1, 1, (SAMPLERATE, 2))]
    )


def show_progress(pass_name, done_count, total):
    print(f"{pass_name:10} {done_count / total:4.0%}", end="\r")


def interrupt_halfway(pass_name, done_count, total):
    show_progress(pass_name, done_count, total)
    if pass_name == "Separating" and done_count > total / 2:
        raise KeyboardInterrupt


with tempfile.TemporaryDirectory() as directory:
    mixed, separated = Path(directory, "mix.wav"), Path(directory, "sources.wav")
    blocks = (generate_sources(second) @ MIXING.T for second in range(DURATION))
    bss.write(mixed, blocks, samplerate=SAMPLERATE)
    with suppress(KeyboardInterrupt):
        bss.separate_file(mixed, separated, progress=interrupt_halfway)
    print("\nInterrupted. Resuming from the last checkpoint, which is at most 2 s old.")
    bss.separate_file(mixed, separated, resume=True, progress=show_progress)

    last_second = np.concatenate(list(bss.read(separated, start=(DURATION - 1) * SAMPLERATE)))
    scores = bss.metrics.si_sdr(generate_sources(DURATION - 1), last_second)
    print("\nSI-SDR of the last second, in dB:", scores.round())
