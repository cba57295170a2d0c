"""`inspect` and `clean`, as commands and as functions."""

import re

import mne
import numpy as np
import pytest
import soundfile
from scipy import signal

from benchmarks import scenes
from streambss.jobs.library import clean, inspect
from tests.support.command import (
    SAMPLERATE,
    get_error_message,
    get_json_summary,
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


def compute_correlation(a, b):
    return abs(np.corrcoef(a, b)[0, 1])


def test_clean_removes_the_source_that_inspect_numbers():
    rng = np.random.default_rng(0)
    sources = scenes.sources(rng, ["uniform", "laplace", "uniform"], 20_000)
    matrix = scenes.mixing_matrix(rng, 3) * [[1], [1000], [0.01]]
    write_table("mix.csv", sources @ matrix.T + 50, "abc")
    (peaked,) = (
        o for o in get_json_summary("inspect", "mix.csv")["outputs"] if o["kind"] == "peaked"
    )
    np.testing.assert_allclose(np.abs(peaked["weights"]), np.abs(matrix[:, 1]), rtol=0.1)
    for flag, kept_indices in (("--drop", [0, 2]), ("--keep", [1])):
        result = get_json_summary(
            "clean", "mix.csv", "-o", "out.csv", flag, peaked["number"], "--force"
        )
        assert (peaked["number"] in result["removed"]) == (flag == "--drop")
        cleaned = np.genfromtxt("out.csv", delimiter=",", names=True)
        assert cleaned.dtype.names == ("time", "a", "b", "c")
        for name, row in zip("abc", matrix, strict=True):
            error = cleaned[name] - 50 - sources[:, kept_indices] @ row[kept_indices]
            assert np.sqrt(np.mean(error**2)) < 0.03 * np.linalg.norm(row)


@pytest.mark.parametrize("flags", [[], ["--sources", 2], ["--pick", "3,1"]])
def test_dropping_nothing_returns_the_input(flags):
    write_mixture("float.wav")
    write_audio("mix.wav", read_audio("float.wav"), "PCM_16")
    run_command("clean", "mix.wav", "-o", "out.wav", "--drop", "none", *flags)
    assert soundfile.info("out.wav").subtype == "PCM_16"
    np.testing.assert_array_equal(read_audio("out.wav"), read_audio("mix.wav"))


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_32", "DOUBLE"])
def test_dropping_nothing_from_a_clipped_room_returns_the_input_exactly(subtype):
    write_room_mixture("room.wav", 4)
    soundfile.write("mix.wav", (1.5 * read_audio("room.wav")).clip(-1, 1), SAMPLERATE, subtype)
    result = get_json_summary("clean", "mix.wav", "-o", "out.wav", "--drop", "none")
    assert (result["mixing"], result["removed"]) == ("room", [])
    np.testing.assert_array_equal(read_audio("out.wav"), read_audio("mix.wav"))


def test_a_model_fixes_the_numbers_for_other_recordings():
    write_mixture("mix.wav")
    run_command("inspect", "mix.wav", "--save-model", "m.npz")
    run_command("clean", "mix.wav", "-o", "whole.wav", "--drop", "1,3")
    soundfile.write("clip.wav", read_audio("mix.wav")[500:600], SAMPLERATE, "FLOAT")
    run_command("clean", "clip.wav", "-o", "out.wav", "--drop", "1,3", "--model", "m.npz")
    np.testing.assert_allclose(read_audio("out.wav"), read_audio("whole.wav")[500:600], atol=1e-6)


def test_functions_index_sources_from_zero(tmp_path):
    write_mixture("mix.wav")
    separator = inspect("mix.wav", report="r.html")
    clean(tmp_path / "mix.wav", tmp_path / "library.wav", drop=[0])
    run_command("clean", "mix.wav", "-o", "command.wav", "--drop", 1)
    np.testing.assert_array_equal(read_audio("library.wav"), read_audio("command.wav"))
    expected = separator.clean(read_audio("mix.wav"), drop=[0])
    np.testing.assert_allclose(read_audio("library.wav"), expected, atol=1e-5)
    assert "Source 3" in (tmp_path / "r.html").read_text()
    with pytest.raises(ValueError, match=r"index 3"):
        clean("mix.wav", "other.wav", drop=[3])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--drop or --keep"),
        ("--drop 1 --keep 2", "--drop or --keep"),
        ("--drop 0", "from 1"),
        ("--keep=", "not a list"),
        ("--drop 4", "1 to 3"),
        ("--drop 3 --sources 2", "1 to 2"),
    ],
)
def test_invalid_numbers_are_rejected(tmp_path, flags, message):
    write_mixture("mix.wav", 4000)
    assert message in get_error_message("clean", "mix.wav", "-o", "out.wav", *flags.split())
    assert not list(tmp_path.glob("out*"))


def test_foetal_heartbeat_is_separated(data):
    run_command("separate", data / "ecg/foetal_ecg_2500.dat", "-o", "out.npy", "--fixed")
    regular_beat_counts = set()
    for source in np.load("out.npy").T:
        upright = source * np.sign(np.mean(source**3))
        beats = signal.find_peaks(upright, height=0.5 * upright.max(), distance=50)[0]
        if len(beats) > 2 and np.diff(beats).std() < 0.1 * np.diff(beats).mean():
            regular_beat_counts.add(len(beats))
    assert {22, 14} <= regular_beat_counts


def test_blink_source_is_removed_from_real_eeg(data):
    recording = data / "eeg/S001R01.edf"
    result = get_json_summary("inspect", recording, "--highpass", 1)
    fp1 = result["channels"].index("Fp1.")
    blink = max(result["outputs"], key=lambda output: abs(output["weights"][fp1]))
    run = run_command(
        "clean", recording, "-o", "out.edf", "--highpass", 1, "--drop", blink["number"]
    )
    assert re.findall(r"^(\d+)  ", run.stderr, re.M) == [str(blink["number"])], "of 64 rows"
    before, after = (mne.io.read_raw_edf(name, verbose="error") for name in (recording, "out.edf"))
    assert (after.ch_names, after.n_times) == (before.ch_names, before.n_times)
    assert after.info["meas_date"] == before.info["meas_date"]
    assert list(after.annotations.description) == list(before.annotations.description)
    assert compute_correlation(before.get_data("Oz..")[0], after.get_data("Oz..")[0]) >= 0.95
    band = signal.butter(2, [1, 10], "bandpass", fs=160, output="sos")
    old, new = (signal.sosfiltfilt(band, raw.get_data("Fp1.")[0]) for raw in (before, after))
    blinks = signal.find_peaks(old, height=150e-6, distance=40)[0]
    assert len(blinks) >= 5
    assert np.abs(new[blinks]).mean() <= 0.2 * old[blinks].mean()


@pytest.mark.parametrize("command", [["clean", "--drop", 1], ["separate"]])
def test_model_rejects_reordered_channels(command):
    rng = np.random.default_rng(0)
    samples, _ = scenes.mix_sources(rng, scenes.sources(rng, ["uniform"] * 3, 5000))
    for names in ("abc", "cba", "xyz"):
        write_table(f"{names}.csv", samples, names)
    run_command("inspect", "abc.csv", "--save-model", "model.npz")
    flags = "-o", "out.csv", "--model", "model.npz"
    assert "has 'a' where this input has 'c'" in get_error_message(*command, "cba.csv", *flags)
    run_command(*command, "xyz.csv", *flags)


def test_a_model_keeps_a_channel_that_looks_like_a_counter_and_the_summary_lists_the_rest():
    rng = np.random.default_rng(0)
    samples, _ = scenes.mix_sources(rng, scenes.sources(rng, ["uniform"] * 3, 5000))
    write_table("whole.csv", samples, "abc")
    samples[:, 1] = np.arange(len(samples)) % 256
    write_table("odd.csv", samples, "abc")
    run_command("inspect", "whole.csv", "--save-model", "model.npz")
    assert "time (clock), b (counter)" in run_command("inspect", "odd.csv").stderr
    result = get_json_summary(
        "separate", "odd.csv", "-o", "out.csv", "--model", "model.npz", "--fixed"
    )
    assert result["channels"] == ["a", "b", "c"]
    assert result["carried"] == [{"column": 1, "name": "time", "reason": "clock"}]
