"""`streambss separate` on one recording, and `streambss demo`."""

import io
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from PIL import Image

import streambss as bss
from benchmarks import scenes
from streambss.metrics import psnr, si_sdr
from tests.support.command import (
    COMMAND_PREFIX,
    SAMPLERATE,
    get_error_message,
    get_json_summary,
    invoke_command,
    list_file_names,
    read_audio,
    run_command,
    write_audio,
    write_mixture,
    write_room_mixture,
    write_table,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_separated_from_first_sample(sources):
    write_audio("mix.wav", scenes.mix_sources(np.random.default_rng(1), sources)[0])
    result = run_command("separate", "mix.wav", "-o", "out.wav")
    outputs = read_audio("out.wav")
    assert outputs.shape == sources.shape
    assert si_sdr(sources, outputs).min() >= 25
    assert si_sdr(sources[:SAMPLERATE], outputs[:SAMPLERATE]).min() >= 25
    assert 0.05 < np.abs(outputs).max() <= 1
    assert f"{sources.shape[1]} sources" in result.stderr
    assert "Mixing: instantaneous" in result.stderr


def test_three_talkers_are_separated(data):
    check_separated_from_first_sample(scenes.talkers())


def test_five_uniform_sources_are_separated(tmp_path):
    check_separated_from_first_sample(
        scenes.sources(np.random.default_rng(0), ["uniform"] * 5, 10 * SAMPLERATE)
    )
    assert list_file_names(tmp_path) == ["mix.wav", "out.wav"]


def test_command_output_equals_library_output():
    write_mixture("mix.wav")
    run_command("separate", "mix.wav", "-o", "out.wav")
    bss.write("library.wav", bss.separate(bss.read("mix.wav")))
    np.testing.assert_array_equal(read_audio("out.wav"), read_audio("library.wav"))


def test_room_is_detected_and_separated():
    talkers = write_room_mixture("mix.wav")
    assert get_json_summary("separate", "mix.wav", "-o", "out.wav")["mixing"] == "room"
    assert (
        si_sdr(talkers, read_audio("out.wav")) - si_sdr(talkers, read_audio("mix.wav"))
    ).min() > 3
    instant_summary = get_json_summary(
        "separate", "mix.wav", "-o", "one.wav", "--fixed", "--mixing", "instant"
    )
    assert instant_summary["mixing"] == "instant"


def test_fixed_applies_one_matrix_and_drops_unused_outputs():
    sources = scenes.sources(np.random.default_rng(0), ["uniform", "laplace"], 30_000)
    write_audio("mix.wav", sources @ [[1, 0.5, 0.3], [0.4, -1, 0.8]])
    job_summary = get_json_summary("separate", "mix.wav", "-o", "out.wav", "--fixed")
    outputs, inputs = (
        read_audio("out.wav"),
        np.column_stack([read_audio("mix.wav"), np.ones(30_000)]),
    )
    assert job_summary["fixed"] and outputs.shape == sources.shape
    assert si_sdr(sources, outputs).min() > 30
    np.testing.assert_allclose(inputs @ np.linalg.lstsq(inputs, outputs)[0], outputs, atol=1e-5)


def test_summary_describes_each_output():
    write_mixture("mix.wav", kinds=["uniform", "laplace"])
    job_summary = get_json_summary("separate", "mix.wav", "-o", "out.wav")
    assert (job_summary["samples"], job_summary["samplerate"], job_summary["written"]) == (
        40_000,
        SAMPLERATE,
        ["out.wav"],
    )
    assert {output["kind"] for output in job_summary["outputs"]} == {"bounded", "peaked"}
    assert all(
        output["settled"] and output["interference_db"] < -20 for output in job_summary["outputs"]
    )
    assert job_summary["problems"] == []


def test_silent_outputs_are_summarized_in_one_row():
    rng = np.random.default_rng(0)
    np.save("mix.npy", rng.uniform(size=(3000, 2)) @ rng.normal(size=(2, 20)))
    stderr = run_command("separate", "mix.npy", "-o", "out.npy").stderr
    active_numbers = np.flatnonzero(np.load("out.npy").any(axis=0)) + 1
    assert re.findall(r"^(\d+) +bounded", stderr, re.M) == list(map(str, active_numbers))
    assert re.findall(r"^(.*?) +silent", stderr, re.M) == ["18 more"]


def test_inseparable_sources_are_reported_once():
    write_mixture("mix.wav", kinds=["gaussian"] * 2)
    stderr = run_command("separate", "mix.wav", "-o", "out.wav").stderr
    assert re.search("Problem: .*Gaussian", stderr)
    assert "Warning" not in stderr


def test_flags_are_passed_to_separator():
    write_mixture("mix.wav", kinds=["uniform"] * 3)
    flags = ["--sources", 2, "--contrast", "linf", "--half-life", "1.5s", "--highpass", 20]
    run_command("separate", "mix.wav", "-o", "out.wav", "--save-model", "m.npz", *flags)
    model = bss.Separator.load("m.npz")
    assert (model.n_sources, model.contrast, model.half_life, model.highpass) == (
        (2, "linf", 1.5 * SAMPLERATE, 20)
    )
    assert read_audio("out.wav").shape == (40_000, 2)


def test_model_is_applied_fixed_or_as_warm_start():
    sources = write_mixture("mix.wav")
    run_command("separate", "mix.wav", "-o", "out.wav", "--fixed", "--save-model", "m.npz")
    soundfile.write("clip.wav", read_audio("mix.wav")[:40], SAMPLERATE, "FLOAT")
    run_command("separate", "clip.wav", "-o", "applied.wav", "--model", "m.npz", "--fixed")
    np.testing.assert_allclose(read_audio("applied.wav"), read_audio("out.wav")[:40], atol=1e-6)
    run_command(
        "separate", "clip.wav", "-o", "warm.wav", "--model", "m.npz", "--save-model", "n.npz"
    )
    assert si_sdr(sources[:40], read_audio("warm.wav")).min() > 25
    assert bss.Separator.load("n.npz").n_samples_seen_ == 40_040
    message = get_error_message(
        "separate", "clip.wav", "-o", "x.wav", "--model", "m.npz", "--pick", "1,2"
    )
    assert "the model is for 3 channels, but the input has 2" in message


@pytest.mark.parametrize("flags", [[], ["--fixed"]])
def test_table_keeps_time_column_and_gaps(flags):
    rng = np.random.default_rng(0)
    sources = scenes.sources(rng, ["uniform"] * 2, 5000)
    samples = np.column_stack([scenes.mix_sources(rng, sources)[0], rng.standard_normal(5000)])
    samples[[7, 4000], 1] = np.nan
    write_table("mix.csv", samples, ["a", "b", "c"])
    assert (
        get_json_summary("separate", "mix.csv", "-o", "out.csv", "--pick", "a,2", *flags)["gaps"]
        == 2
    )
    rows = np.genfromtxt("out.csv", delimiter=",", skip_header=1)
    np.testing.assert_allclose(rows[:, 0], np.arange(5000) / 100)
    is_complete = np.isfinite(rows).all(axis=1)
    assert list(np.flatnonzero(~is_complete)) == [7, 4000]
    assert si_sdr(sources[is_complete], rows[is_complete, 1:]).min() > 25


def test_mono_files_are_one_recording_if_output_is_file():
    sources = write_mixture("mix.wav")
    for index, channel in enumerate(read_audio("mix.wav").T):
        soundfile.write(f"{index}.wav", channel, SAMPLERATE, "FLOAT")
    run_command("separate", "0.wav", "1.wav", "2.wav", "-o", "out.wav", "--split")
    outputs = np.column_stack([read_audio(f"out-{number}.wav") for number in (1, 2, 3)])
    assert si_sdr(sources, outputs).min() > 25
    assert "name a file with -o" in get_error_message(
        "separate", "0.wav", "1.wav", "-o", "directory"
    )


def test_images_use_fixed_matrix():
    sources = scenes.photographs(["camera", "grass"])
    for index, image in enumerate((sources @ [[0.7, 0.35], [0.3, 0.65]]).T):
        Image.fromarray(image.round().astype(np.uint8).reshape(512, 512)).save(f"{index}.png")
    assert get_json_summary("separate", "0.png", "1.png", "-o", "out.png")["fixed"]
    outputs = np.column_stack([np.ravel(Image.open(f"out-{number}.png")) for number in (1, 2)])
    assert psnr(sources, outputs).min() > 30


def test_stdout_contains_only_samples(tmp_path):
    sources = write_mixture("mix.wav")
    wav_bytes = (tmp_path / "mix.wav").read_bytes()
    process = subprocess.run(
        [*COMMAND_PREFIX, "separate", "-", "-o", "-"], input=wav_bytes, capture_output=True
    )
    assert si_sdr(sources, read_audio(io.BytesIO(process.stdout))).min() > 25
    assert b"3 sources" in process.stderr
    clean_command = [*COMMAND_PREFIX, "clean", "-", "-o", "out.wav", "--drop", "1"]
    process = subprocess.run(clean_command, input=wav_bytes, capture_output=True)
    assert process.returncode == 1 and b"--model" in process.stderr


def test_megahertz_samplerate_is_separated_as_instantaneous():
    sources = write_mixture("mix.wav")
    run_command("separate", "mix.wav", "-o", "out.wav", "--samplerate", 2_400_000)
    assert si_sdr(sources, read_audio("out.wav")).min() > 25


def test_raw_input_needs_no_samplerate():
    sources = write_mixture("mix.wav")
    (read_audio("mix.wav") * 2**15).astype("<i2").tofile("mix.raw")
    format_flags = ["--channels", 3, "--input-subtype", "PCM_16"]
    run_command("separate", "mix.raw", "-o", "out.raw", "--fixed", *format_flags)
    assert si_sdr(sources, np.fromfile("out.raw", "<f4").reshape(-1, 3)).min() > 25


def test_truncated_input_is_separated_with_one_warning(tmp_path):
    write_mixture("mix.wav")
    os.truncate("mix.wav", (tmp_path / "mix.wav").stat().st_size - 10_000 * 12)
    stderr = run_command("separate", "mix.wav", "-o", "out.wav", "--fixed").stderr
    assert stderr.count("Warning: mix.wav is truncated") == 1
    assert len(read_audio("out.wav")) == 30_000


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("missing.wav -o out.wav", "missing.wav"),
        ("mix.wav -o old.wav", "--force"),
        ("mix.wav -o mix.wav --force", "is the input"),
        ("mix.wav -o out.wav --report mix.wav --force", "is the input"),
        ("mix.wav -o out.wav --save-model old.wav", "--force"),
        ("mix.wav -o out.wav --report out.wav", "different files"),
        ("mix.wav -o out.wav --split --report out-1.wav", "different files"),
        ("mix.wav -o missing/out.wav", "no directory"),
        ("mix.wav -o out.xyz", "xyz"),
        ("mix.wav -o out.wav --pick 1", "at least 2 channels"),
        ("mix.wav -o out.wav --pick 0,1", "from 1"),
        ("mix.wav -o out.wav --sources 4 --mixing instant", "there are 3"),
        ("mix.wav -o out.wav --sources 0", "1 or more"),
        ("mix.wav -o out.wav --contrast best", "infomax"),
        ("mix.wav -o out.wav --half-life soon", "2s"),
        ("mix.wav -o out.wav --half-life 2s --fixed", "--half-life"),
        ("mix.wav -o out.wav --model old.wav", "old.wav"),
        ("mix.wav -o out.wav --model old.wav --sources 2", "--sources"),
        ("mix.wav -o out.wav --jobs 2", "--fixed"),
        ("mix.wav -o - --json", "standard output"),
        ("mix.wav -o - --resume", "pipe"),
        ("mix.npy -o out.npy --half-life 2s", "sample rate"),
        ("mix.npy -o out.npy --mixing room", "give --samplerate"),
        ("mix.wav -o out.wav --channels 2", "describe raw samples"),
        ("mix.npy -o out.npy --input-subtype PCM_16", "describe raw samples"),
        ("mix.wav -o out.wav --report -", 'a file, not "-"'),
        ("empty.wav -o out.wav", "no samples"),
        ("nan.wav -o old.wav --force", "sample 3000"),
    ],
)
def test_errors_name_cause_and_change_no_file(tmp_path, arguments, expected_message):
    write_mixture("mix.wav", 4000)
    samples = read_audio("mix.wav")
    np.save("mix.npy", samples)
    soundfile.write("empty.wav", samples[:0], SAMPLERATE)
    samples[3000, 1] = np.nan
    soundfile.write("nan.wav", samples, SAMPLERATE, "FLOAT")
    (tmp_path / "old.wav").write_text("user data")
    expected_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert expected_message in get_error_message("separate", *arguments.split())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected_files


def test_control_characters_in_names_are_escaped():
    rng = np.random.default_rng(0)
    write_table("mix.csv", rng.uniform(size=(2000, 2)), ["\x1b[2Ja", "[bold]b"])
    stderr = run_command("inspect", "mix.csv").stderr
    assert "\x1b" not in stderr
    assert "\\x1b[2Ja" in stderr and "[bold]b" in stderr


def test_missing_extra_error_lists_packages(monkeypatch):
    write_mixture("mix.wav", 1000)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    message = get_error_message("inspect", "mix.wav", "--report", "r.html")
    assert re.search(r'pip install "jinja2>=[\d.]+" "matplotlib>=[\d.]+" \(', message)


def test_help_imports_no_numerical_library():
    script = (
        "import sys; from streambss.cli.main import main; main(['--help'], standalone_mode=False);"
        "print('imported:', *{'numpy', 'numba', 'scipy', 'rich'} & set(sys.modules))"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert stdout.endswith("imported:\n")
    assert all(
        name in stdout for name in ("demo", "separate", "inspect", "clean", "live", "devices")
    )


def test_compilation_notice_is_printed_only_on_cache_miss(tmp_path):
    (tmp_path / "job.py").write_text(
        "import click\n"
        "from streambss.cli.compiling import announce_compiling\n"
        "from streambss._kernels.jit import jit_kernel\n"
        "@jit_kernel\n"
        "def double(x): return 2 * x\n"
        "with click.Context(click.Command('job')):\n"
        "    announce_compiling(); double(1); double(1.0)\n"
    )
    environment = {**os.environ, "NUMBA_DISABLE_JIT": "0"}
    runs = [
        subprocess.run([sys.executable, "job.py"], capture_output=True, env=environment)
        for _ in range(2)
    ]
    assert [(run.returncode, run.stderr.count(b"Compiling")) for run in runs] == [(0, 1), (0, 0)]


def test_demo_reports_si_sdr_and_overwrites_only_its_own_files(tmp_path):
    stdout = run_command("demo").stdout
    si_sdr_db = np.array(re.findall(r"(\S+) dB +(\S+) dB", stdout), float)
    assert si_sdr_db[:4, 1].min() > 25 and (si_sdr_db[4:, 1] - si_sdr_db[4:, 0]).min() > 5
    assert re.findall(r"detected: (\w+)", stdout) == ["instant", "room"]
    directory = tmp_path / "demo-output"
    assert (
        read_audio(directory / "room-separated.wav").shape
        == read_audio(directory / "room-mixed.wav").shape
    )
    (directory / "notes.txt").write_text("user data")
    run_command("demo")
    (directory / "room-mixed.wav").write_text("edited by the user")
    assert invoke_command("demo").exit_code == 1
    assert (directory / "notes.txt").read_text() == "user data"
    assert (directory / "room-mixed.wav").read_text() == "edited by the user"
