"""Running the command in tests, and writing its input files."""

import json
import sys

import numpy as np
import soundfile
from click.testing import CliRunner

from benchmarks import scenes
from streambss.cli.main import main
from streambss.room.simulate import simulate_room
from streambss.synthetic import voices

SAMPLERATE = 16_000
COMMAND_PREFIX = [sys.executable, "-c", "from streambss.cli.main import main; main()"]


def invoke_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_command(*arguments):
    result = invoke_command(*arguments)
    assert result.exit_code == 0, result.stderr
    return result


def get_json_summary(*arguments):
    """Run a command that must succeed, and return its ``--json`` summary."""
    return json.loads(run_command(*arguments, "--json").stdout)


def get_error_message(*arguments):
    """Run a command that must fail, and return its single "Error: " line."""
    result = invoke_command(*arguments)
    assert result.exit_code != 0
    (line,) = (line for line in result.stderr.splitlines() if line.startswith("Error: "))
    assert result.stderr.endswith(line + "\n")
    return line


def write_audio(path, samples, subtype="FLOAT"):
    """Write `samples` to an audio file, scaled to a peak of 0.9."""
    soundfile.write(path, samples * 0.9 / np.abs(samples).max(), SAMPLERATE, subtype)
    return path


def read_audio(path):
    return soundfile.read(path)[0]


def write_mixture(path, length=40_000, kinds=("uniform", "laplace", "sine"), seed=0):
    """Write an instantaneous mixture to an audio file, and return its sources."""
    rng = np.random.default_rng(seed)
    sources = scenes.sources(rng, kinds, length)
    write_audio(path, scenes.mix_sources(rng, sources)[0])
    return sources


def write_room_mixture(path, seconds=8):
    """Write two talkers in a room to an audio file, and return their images at channel 1."""
    mixture, images = simulate_room(voices(2, seconds, SAMPLERATE), SAMPLERATE)
    write_audio(path, mixture)
    return images


def write_table(path, samples, names, rate=100):
    """Write a CSV file with a time column, and a column for each of `names`."""
    rows = np.column_stack([np.arange(len(samples)) / rate, samples])
    np.savetxt(path, rows, "%.9g", ",", header=",".join(["time", *names]), comments="")
    return path


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())
