"""Cleaning by name through the command and `streambss.clean`: summaries, events and files."""

import csv
import json
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import streambss as bss
from streambss.io.devices.replay import Replay
from tests.support import synthetic_eeg as eeg
from tests.support.command import (
    get_error_message,
    get_json_summary,
    invoke_command,
    list_file_names,
    run_command,
    write_table,
)
from tests.support.resume import check_resume_is_identical
from tests.support.synthetic_eeg import NAMES, SAMPLERATE, clean_samples, compute_residual_ratio

pytestmark = pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_channels(path):
    return np.genfromtxt(path, delimiter=",", skip_header=1)[:, 1:]


def read_events(path):
    return list(csv.DictReader(Path(path).read_text().splitlines(), delimiter="\t"))


def clean_table(samples, drop, *flags, names=NAMES):
    write_table("in.csv", samples, names, SAMPLERATE)
    result = get_json_summary("clean", "in.csv", "-o", "out.csv", "--drop", drop, "--force", *flags)
    return read_channels("out.csv"), result


def test_summary_and_events_describe_exactly_what_changed(rng):
    samples = (eeg.generate_background(rng) + eeg.generate_blinks(rng, 60 * SAMPLERATE)).round(3)
    cleaned, result = clean_table(samples, "blinks,mains", "--events", "events.tsv")
    (artifact,) = result["artifacts"]
    fraction = 1 - cleaned.var(axis=0).sum() / samples.var(axis=0).sum()
    assert (
        result["variance_removed"]
        == artifact["variance_removed"]
        == pytest.approx(fraction, abs=1e-4)
    )
    channel = ((samples - cleaned).var(axis=0) / samples.var(axis=0)).argmax()
    assert artifact["most_changed_channel"] == NAMES[channel]
    assert 0 < artifact["residual_fraction"] < 0.15
    assert "no spectral line at 50 or 60 Hz" in result["notes"][0]
    fall = 1 - cleaned[:, channel].var() / samples[:, channel].var()
    assert (
        result["notes"][1]
        == f"Most changed channel: {NAMES[channel]}, whose variance fell by {fall:.1%}."
    )

    events, is_listed = read_events("events.tsv"), np.zeros(len(samples), bool)
    assert list(events[0])[:3] == ["onset", "duration", "trial_type"]
    for event in events:
        start, length = (round(float(event[key]) * SAMPLERATE) for key in ("onset", "duration"))
        is_listed[start : start + length] = True
    np.testing.assert_array_equal(cleaned[~is_listed], samples[~is_listed])
    assert (len(events), is_listed.sum()) == (
        artifact["event_count"],
        artifact["corrected_samples"],
    )
    (found,) = bss.artifacts.find(bss.read("in.csv"))
    assert [event.sample for event in found.events] == [int(event["sample"]) for event in events]


def test_sources_are_labelled_if_a_separator_is_fitted(rng):
    samples = eeg.generate_background(rng) + eeg.generate_blinks(rng, 60 * SAMPLERATE)
    _, result = clean_table(samples, "blinks", "--save-model", "model.npz")
    (artifact,) = result["artifacts"]
    (number,) = result["removed"]
    output = result["outputs"][number - 1]
    assert (output["label"], output["reason"], [number]) == (
        "blinks",
        artifact["reason"],
        artifact["sources"],
    )
    labels = [output["label"] for output in get_json_summary("inspect", "in.csv")["outputs"]]
    assert [index + 1 for index, label in enumerate(labels) if label] == [number]
    run_command("clean", "in.csv", "-o", "kept.csv", "--keep", "blinks")
    run_command("clean", "in.csv", "-o", "numbered.csv", "--keep", number)
    assert Path("kept.csv").read_text() == Path("numbered.csv").read_text()


def test_separator_is_fitted_only_when_the_result_of_clean_is_used(rng, monkeypatch):
    samples = eeg.generate_background(rng, 20) + eeg.generate_blinks(rng, 20 * SAMPLERATE)
    write_table("in.csv", samples, NAMES, SAMPLERATE)
    with monkeypatch.context() as patch:
        patch.setattr("streambss.jobs.run.fit_recording", lambda *_: pytest.fail("a fit ran"))
        separator = bss.clean("in.csv", "out.csv", drop="blinks")
    copy = pickle.loads(pickle.dumps(separator))
    assert type(separator) is type(copy) is bss.Separator
    np.testing.assert_array_equal(copy.components_, bss.inspect("in.csv").components_)
    assert [len(each.sources) for each in bss.artifacts.find(bss.read("in.csv"), separator)] == [1]


def test_like_removes_what_follows_an_unpicked_channel(rng):
    expected = eeg.generate_background(rng)
    jolts = rng.laplace(size=len(expected)) ** 3
    added = np.outer(jolts, rng.normal(size=len(NAMES)))
    samples = np.c_[expected + added, jolts, rng.normal(size=len(expected))]
    names = [*NAMES, "Accel", "Other"]
    cleaned, result = clean_table(samples, "like:accel,like:Other", "--pick", "1-14", names=names)
    assert compute_residual_ratio(cleaned[:, :-2], expected, added) < 0.1
    assert result["not_found"] == ["like:Other"]


def test_unpicked_ecg_channel_times_the_heart(rng):
    background = eeg.generate_background(rng)
    heart, lead = eeg.generate_heart(rng, len(background))
    samples, names = np.c_[background + heart / 20, lead], [*NAMES, "EKG"]
    cleaned, result = clean_table(samples, "heart", "--pick", "1-14", names=names)
    assert "timed by EKG" in result["artifacts"][0]["reason"]
    np.testing.assert_allclose(cleaned[:, -1], lead, rtol=1e-8, atol=1e-30)


def test_names_and_numbers_combine_without_removing_anything_twice(rng):
    expected = eeg.generate_background(rng)
    added = eeg.generate_three_artifacts(rng, len(expected))
    cleaned, _ = clean_table(expected + added, "blinks,heart,mains")
    assert compute_residual_ratio(cleaned, expected, added) < 0.22
    outputs = get_json_summary("inspect", "in.csv")["outputs"]
    (number,) = (output["number"] for output in outputs if output["label"] == "blinks")
    cleaned, _ = clean_table(expected + added, f"heart,{number},mains,blinks")
    assert compute_residual_ratio(cleaned, expected, added) < 0.3
    bss.clean("in.csv", "python.csv", drop=["heart", number - 1, "mains", "blinks"])
    assert Path("python.csv").read_text() == Path("out.csv").read_text()


def test_recording_without_artifacts_is_unchanged_and_the_reason_is_given(rng):
    samples = eeg.generate_background(rng).round(3)
    cleaned, result = clean_table(samples, "blinks,eyes,heart,mains,muscle,bad-channels")
    np.testing.assert_array_equal(cleaned, samples)
    assert (result["removed"], result["variance_removed"], len(result["notes"])) == ([], 0, 6)
    text = run_command("clean", "in.csv", "-o", "other.csv", "--drop", "heart").stderr
    assert "Found no heartbeat, so nothing was taken out for heart: no combination" in text
    with pytest.warns(bss.InputWarning, match="no blinks.*: fewer than 2 frontal pulses"):
        bss.clean("in.csv", "third.csv", drop="blinks")


def test_long_recording_is_analysed_from_end_to_end_in_bounded_memory(rng):
    samples = np.tile(eeg.generate_background(rng), (15, 1))
    samples[-120 * SAMPLERATE :] += eeg.generate_blinks(rng, 120 * SAMPLERATE)
    np.save("long.npy", samples)
    tracemalloc.start()
    (found,) = bss.artifacts.find(bss.read("long.npy", samplerate=SAMPLERATE))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.name == "blinks" and min(event.onset for event in found.events) > 780
    assert peak_bytes < 6 * samples[: 600 * SAMPLERATE].nbytes


@pytest.mark.parametrize("is_numbered", [False, True])
def test_other_cells_of_a_row_with_an_empty_cell_are_cleaned(rng, is_numbered):
    expected = eeg.generate_background(rng)
    blinks = eeg.generate_blinks(rng, len(expected))
    samples, rows = expected + blinks, slice(3000, 5000)
    samples[rows, 4] = np.nan
    write_table("in.csv", samples, NAMES, SAMPLERATE)
    Path("in.csv").write_text(Path("in.csv").read_text().replace("nan", ""))
    drop = np.abs(bss.inspect("in.csv").mixing_[0]).argmax() + 1 if is_numbered else "blinks"
    assert get_json_summary("clean", "in.csv", "-o", "out.csv", "--drop", drop)["gaps"] == 2000
    cleaned = read_channels("out.csv")
    np.testing.assert_array_equal(np.isnan(cleaned), np.isnan(samples))
    others = (np.delete(each[rows], 4, axis=1) for each in (cleaned, expected, blinks))
    assert compute_residual_ratio(*others) < 0.3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--drop blink", "blinks, eyes, heart, mains, muscle, bad-channels, like:CHANNEL"),
        ("--drop like:nose", "no channel is named 'nose'"),
        ("--drop heart", "--samplerate"),
        ("--keep heart --samplerate 200", "none to keep"),
        ("--drop 1 --events out.npy", "--events"),
        ("--drop 1 --pick 3-2", "ascending range"),
        ("--drop 1 --pick 1-99999999999", "ascending range"),
    ],
)
def test_invalid_flags_are_refused_and_nothing_is_written(rng, flags, message):
    np.save("in.npy", eeg.generate_background(rng, 10))
    assert message in get_error_message("clean", "in.npy", "-o", "out.npy", *flags.split())
    assert list_file_names(Path()) == ["in.npy"]


def test_batch_cleans_each_file_and_a_second_run_skips_them(rng):
    expected = eeg.generate_background(rng, 30)
    blinks = eeg.generate_blinks(rng, len(expected))
    write_table("a.csv", expected + blinks, NAMES, SAMPLERATE)
    write_table("b.csv", expected.round(3), NAMES, SAMPLERATE)
    Path("c.csv").write_text("nothing\n")
    command = ["clean", "a.csv", "b.csv", "c.csv", "-o", "out", "--events", "events", "--json"]
    runs = [invoke_command(*command, "--drop", "blinks", *flags) for flags in ([], ["--resume"])]
    assert [run.exit_code for run in runs] == [1, 1]
    first, second = ([json.loads(line) for line in run.stdout.splitlines()] for run in runs)
    assert [outcome["skipped"] for outcome in second] == [True, True, False]
    assert [outcome["summary"] for outcome in second] == [outcome["summary"] for outcome in first]
    assert [outcome["summary"]["not_found"] for outcome in first[:2]] == [[], ["blinks"]]
    assert compute_residual_ratio(read_channels("out/a.csv"), expected, blinks) < 0.2
    assert read_events("events/a.csv.tsv") and not read_events("events/b.csv.tsv")
    assert "--drop" in invoke_command(*command, "--drop", "heart", "--resume").stderr


def test_cleaning_resumes_to_the_same_bytes(rng, tmp_path, monkeypatch):
    monkeypatch.setattr("streambss.jobs.runner.CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("streambss.io.recording.BLOCK_VALUE_COUNT", 9000)
    monkeypatch.setattr("streambss.artifacts.windows.MAX_HOP_SECONDS", 2)
    expected = eeg.generate_background(rng, 20)
    added = eeg.generate_hum(rng, len(expected)) + eeg.generate_heart(rng, len(expected))[0] / 2
    np.save("in.npy", expected + added)
    command = "clean in.npy -o out.npy --samplerate 200 --drop heart,mains --events events.tsv"
    check_resume_is_identical(tmp_path, *command.split(), outputs=["out.npy", "events.tsv"])
    assert compute_residual_ratio(np.load("out.npy"), expected, added) < 0.2


def test_live_cleaning_needs_no_model_and_keeps_each_timestamp(rng, monkeypatch):
    monkeypatch.setattr(Replay, "max_queue_seconds", 1e6)
    monkeypatch.setattr(Replay, "_wait_until", lambda self, moment: None)
    samples = eeg.generate_background(rng, 20) + eeg.generate_blinks(rng, 20 * SAMPLERATE)
    write_table("in.csv", samples, NAMES, SAMPLERATE)
    command = "live --input in.csv --drop blinks,heart --record out.csv --events events.tsv"
    text = run_command(*command.split()).stderr
    assert "Took out blinks" in text and "Found no heartbeat" in text
    rows = np.loadtxt("out.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(rows[:, 0], np.arange(len(samples)) / SAMPLERATE)
    expected = clean_samples(samples, "blinks,heart", is_live=True)
    np.testing.assert_allclose(rows[:, 1:], expected.samples, atol=1e-3)
    assert len(read_events("events.tsv")) == expected.artifacts["blinks"].event_count
    assert rows[-8 * SAMPLERATE :, 1].std() < 0.5 * samples[-8 * SAMPLERATE :, 0].std()
