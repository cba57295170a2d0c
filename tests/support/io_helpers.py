"""Test data and helpers that the tests of streambss.io share."""

import subprocess
import sys

import numpy as np

import streambss as bss

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (20_000, 3)).astype(np.float32)


def read_all_samples(path, **options):
    """Return the recording at `path` as one array of shape (samples, channels)."""
    return np.concatenate([block.data for block in bss.read(path, **options)])


def make_source_block(data):
    """Return `data` as a block that a writer treats as separated sources."""
    return bss.Block(data, samplerate=8000, unmixing=np.eye(data.shape[1]))


def run_python(code, stdin=b""):
    """Run `code` in a child process that has imported `bss` and `np`, and capture its output."""
    command = [sys.executable, "-c", f"import streambss as bss, numpy as np; {code}"]
    return subprocess.run(command, input=stdin, capture_output=True, check=True)
