"""What all subcommands share: suggestions, the wording of errors, Ctrl-C and closed streams."""

import io
import signal
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import soundfile

from streambss.pipeline.mixing_selection import MixingSelector
from tests.support.command import (
    COMMAND_PREFIX,
    SAMPLERATE,
    get_error_message,
    invoke_command,
    read_audio,
    run_command,
    write_mixture,
)

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell and timers")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mixture("mix.wav", 4000)


@pytest.mark.parametrize(("typo", "expected"), [("seperate", "separate"), ("device", "devices")])
def test_misspelled_command_gets_suggestion(typo, expected):
    assert f"Did you mean {expected!r}?" in get_error_message(typo)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize(
    "command_line",
    ["separate bad.wav -o out.wav", "separate bad.wav -o out", "inspect bad.wav"],
)
def test_non_finite_audio_sample_gets_advice_for_command(command_line, value):
    samples = read_audio("mix.wav")
    samples[3000, 1] = value
    soundfile.write("bad.wav", samples, SAMPLERATE, "FLOAT")
    result = invoke_command(*command_line.split())
    assert result.exit_code == 1 and "gaps=" not in result.stderr
    assert f"sample 3000, channel 2 is {value}; repair the file, or convert" in result.stderr
    np.save("bad.npy", samples)
    run_command(*command_line.replace("bad.wav", "bad.npy --samplerate 8000").split())


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("-o out.wav --pick 1,2,1", "Error: --pick selects a channel twice"),
        ("-o out.npy --subtype PCM_16", "Error: --subtype 'PCM_16' applies only to audio"),
    ],
)
def test_errors_name_flags_instead_of_python_arguments(flags, expected_message):
    assert get_error_message("separate", "mix.wav", *flags.split()).startswith(expected_message)


@numba.njit
def iterate_sine(iteration_count):
    """Return a tuple of arrays, as a room's kernels do."""
    values = np.zeros(1)
    for index in range(iteration_count):
        values[0] = np.sin(values[0] + index)
    return values, values.copy()


@needs_posix
@pytest.mark.parametrize("output", ["out.wav", "out"])
def test_ctrl_c_inside_kernel_exits_with_130(monkeypatch, output):
    def interrupt_kernel(*_):
        # The timer counts CPU time, so it expires inside the kernel on a busy machine too.
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        iterate_sine(10**7)

    iterate_sine(1)
    monkeypatch.setattr(MixingSelector, "push_block", interrupt_kernel)
    previous_handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        result = invoke_command("separate", "mix.wav", "-o", output)
    finally:
        signal.signal(signal.SIGVTALRM, previous_handler)
    assert result.exit_code == 130 and result.stderr.startswith("Interrupted")


def run_with_redirection(redirection, *arguments):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND_PREFIX, *arguments]
    return subprocess.run(command, capture_output=True)


@needs_posix
def test_closed_stderr_leaves_valid_wav_on_stdout():
    expected_bytes = run_command("separate", "mix.wav", "-o", "-").stdout_bytes
    process = run_with_redirection("2>&-", "separate", "mix.wav", "-o", "-")
    assert process.returncode == 0 and process.stdout == expected_bytes
    assert read_audio(io.BytesIO(process.stdout)).shape == (4000, 3)


@needs_posix
@pytest.mark.parametrize(
    ("redirection", "arguments", "expected_message"),
    [(">&-", "mix.wav -o -", "standard output"), ("<&-", "- -o out.wav", "standard input")],
)
def test_closed_stdin_or_stdout_gives_one_error(redirection, arguments, expected_message):
    process = run_with_redirection(redirection, "separate", *arguments.split())
    (line,) = process.stderr.decode().splitlines()
    assert process.returncode == 1 and expected_message in line
    assert not Path("out.wav").exists()
