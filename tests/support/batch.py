"""Recordings and output directories for the tests of batches and Dask workers."""

from pathlib import Path

from tests.support.command import write_mixture


def write_recordings(file_count, sample_count=20_000):
    """Write different mixtures to 0.wav, 1.wav and so on, and return the names."""
    names = [f"{index}.wav" for index in range(file_count)]
    for seed, name in enumerate(names):
        write_mixture(name, sample_count, seed=seed)
    return names


def read_files(directory):
    """Return the bytes of each file in `directory`, by name."""
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}
