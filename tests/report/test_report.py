"""The HTML report, and the data that it is drawn from."""

import base64
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import scenes
from streambss.block import iter_blocks
from streambss.matrix.processor import MatrixProcessor
from streambss.matrix.separator import Separator
from streambss.metrics import si_sdr
from streambss.report import collector, svg_paths
from streambss.report.trace import SPECTRUM_FRAME_SAMPLES, Trace
from tests.support import synthetic_eeg
from tests.support.command import (
    SAMPLERATE,
    read_audio,
    run_command,
    write_audio,
    write_mixture,
    write_table,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text

    def find_elements(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def create_trace(samples, size, length=1500):
    trace = Trace(samples.shape[1], length, samples.dtype, has_spectra=True)
    for chunk in scenes.iter_chunks(samples, size):
        trace.add_samples(chunk, lambda start, _: start == length)
    trace.flush_samples()
    return trace


@given(st.integers(1, 20_000), st.integers(50, 9000))
def test_trace_holds_the_extrema_of_each_segment(length, size):
    samples = np.random.default_rng(length).standard_normal((length, 2))
    trace = create_trace(samples, size)
    segments = list(scenes.iter_chunks(samples, trace.bin_width))
    np.testing.assert_array_equal(trace.envelope[0].T, [part.min(axis=0) for part in segments])
    np.testing.assert_array_equal(trace.envelope[1].T, [part.max(axis=0) for part in segments])
    np.testing.assert_array_equal(trace.excerpt.T, samples[trace.excerpt_start :][:1500])
    assert length < 3000 or trace.excerpt_start == 1500


def test_a_spectrum_peaks_at_the_tone_despite_an_offset_and_gaps():
    samples = 1e6 + np.sin(2 * np.pi * np.outer(np.arange(9000), [0.125, 0.25]))
    samples[100:120] = np.nan
    assert list(create_trace(samples, 777).power.argmax(axis=1)) == [
        SPECTRUM_FRAME_SAMPLES // 8,
        SPECTRUM_FRAME_SAMPLES // 4,
    ]


def test_a_path_fills_the_height_and_breaks_at_gaps():
    values = np.array([5, 7, np.nan, 6.0])
    assert svg_paths.draw_envelopes((values, values)) == ["M0,100 0,100 250,0 250,0M750,50 750,50"]


def test_page_is_complete_and_loads_no_resource():
    sources = write_mixture("mix.wav", 3 * SAMPLERATE)
    run_command("separate", "mix.wav", "-o", "out.wav", "--report", "r.html")
    page = Page("r.html")
    links = [
        value
        for _, attributes in page.tags
        for key, value in attributes.items()
        if key in ("src", "href")
    ]
    assert all(link.startswith(("data:", "#")) for link in links)
    assert not page.find_elements("script") and len(page.find_elements("img")) == 2
    labels = [svg["aria-label"] for svg in page.find_elements("svg")]
    assert (labels.count("Spectrum"), labels.count("Channel weights")) == (3, 2 * 3)
    assert {"Trace of source 3", "channel 3"} <= set(labels)
    assert all(word in page.text for word in ("peaked", "Strength", "Interference"))
    sounds = [
        base64.b64decode(player["src"].partition(",")[2]) for player in page.find_elements("audio")
    ]
    playback = np.column_stack([read_audio(io.BytesIO(sound)) for sound in sounds[:3]])
    assert si_sdr(sources, playback).min() > 25


def test_the_excerpt_skips_silence_and_is_the_same_for_inputs_and_outputs():
    rng = np.random.default_rng(0)
    samples = scenes.mix_sources(rng, scenes.sources(rng, ["uniform"] * 2, 35 * SAMPLERATE))[0]
    samples[: 20 * SAMPLERATE] = 0
    write_audio("mix.wav", samples)
    run_command("separate", "mix.wav", "-o", "out.wav", "--report", "r.html")
    page = Page("r.html")
    assert "players hold 20 s to 30 s" in page.text
    sounds = [
        base64.b64decode(player["src"].partition(",")[2]) for player in page.find_elements("audio")
    ]
    for sound, name in ((sounds[0], "out.wav"), (sounds[-1], "mix.wav")):
        excerpt = read_audio(name)[20 * SAMPLERATE : 30 * SAMPLERATE, 0]
        assert np.corrcoef(read_audio(io.BytesIO(sound)), excerpt)[0, 1] > 0.9999


def test_the_size_does_not_grow_with_the_recording():
    rng = np.random.default_rng(0)
    sizes = []
    for length in (40_000, 400_000):
        np.save("mix.npy", scenes.mix_sources(rng, scenes.sources(rng, ["uniform"] * 4, length))[0])
        run_command("inspect", "mix.npy", "--report", "r.html", "--force")
        sizes.append(Path("r.html").stat().st_size)
    assert sizes[1] < 1.05 * sizes[0]


def test_names_stay_text():
    names = ["<script>alert(1)</script>", "$\\frac{$ {{7*7}} 脳 'onload='x"]
    write_table("<b>&.csv", np.random.default_rng(0).uniform(size=(2000, 2)), names)
    run_command("inspect", "<b>&.csv", "--report", "r.html")
    page = Page("r.html")
    assert not page.find_elements("script") and not page.find_elements("b")
    assert all(name in page.text for name in [*names, "<b>&.csv"])


def test_huge_float32_values_overflow_nothing():
    np.save("mix.npy", np.random.default_rng(0).uniform(0, 1e24, (3000, 2)).astype("f4"))
    assert "Warning" not in run_command("inspect", "mix.npy", "--report", "r.html").stderr


def test_sound_at_under_one_hertz_has_players():
    write_mixture("mix.wav", 2000)
    run_command(
        "inspect", "mix.wav", "--samplerate", 0.1, "--mixing", "instant", "--report", "r.html"
    )
    assert len(Page("r.html").find_elements("audio")) == 4


def test_silence_and_a_few_samples_still_make_a_page():
    np.save("mix.npy", np.zeros((50, 2)))
    run_command("separate", "mix.npy", "-o", "out.npy", "--report", "r.html")
    page = Page("r.html")
    assert "0 sources" in page.text
    assert not any(re.search("nan|inf", path["d"]) for path in page.find_elements("path"))


def test_cleaning_page_shows_blink_first_with_intervals_spectra_and_problems():
    rng = np.random.default_rng(0)
    write_table(
        "eeg.csv",
        synthetic_eeg.generate_background(rng, 20)
        + synthetic_eeg.generate_blinks(rng, 20 * synthetic_eeg.SAMPLERATE),
        synthetic_eeg.NAMES,
        synthetic_eeg.SAMPLERATE,
    )
    run = run_command(
        "clean", "eeg.csv", "-o", "out", "--drop", "blinks", "--report", "pages", "--json"
    )
    result, page = json.loads(run.stdout)["summary"], Page("pages/eeg.csv.html")
    cards = [
        int(a["href"].partition("-")[2])
        for a in page.find_elements("a")
        if a.get("class") == "card"
    ]
    assert cards == [o["number"] for o in sorted(result["outputs"], key=lambda o: -o["strength"])]
    assert result["removed"] == cards[:1]
    assert page.text.count("image/png") == len(synthetic_eeg.NAMES)
    assert result["problems"] and all(
        page.text.lower().count(p.lower()[:-1]) == 1 for p in result["problems"]
    )
    # Each channel has two views of its trace, and its spectra.
    classes = [path.get("class") for path in page.find_elements("path")]
    assert classes.count("before") == 3 * len(synthetic_eeg.NAMES)
    assert classes.count("interval") >= len(synthetic_eeg.NAMES)
    labels = [attributes.get("aria-label") for _, attributes in page.tags]
    path = page.tags[labels.index("Corrected intervals of blinks") + 1][1]["d"]
    assert path.count("M") == result["artifacts"][0]["event_count"]


def test_tick_position_matches_its_frequency():
    power = np.full(SPECTRUM_FRAME_SAMPLES // 2 + 1, 1e-9)
    power[100] = 1
    (peak,) = re.findall(r"([\d.]+),0\b", svg_paths.draw_spectrum(power))
    positions = {
        text: position
        for position, text in svg_paths.compute_frequency_ticks(len(power), SPECTRUM_FRAME_SAMPLES)
    }
    assert float(peak) == pytest.approx(svg_paths.WIDTH * positions["100"], abs=0.1)


def test_convergence_is_recorded_only_for_the_start_of_a_long_recording(monkeypatch):
    monkeypatch.setattr(collector, "MAX_CONVERGENCE_WORK", 4 * 5000)
    blocks = list(iter_blocks(scenes.iter_chunks(np.random.default_rng(0).random((20_000, 2)))))
    causal_processor = MatrixProcessor(Separator())
    report_collector = collector.ReportDataCollector(
        blocks[0], 2, causal_processor, is_cleaning=False
    )
    for block in blocks:
        report_collector.add_input(block)
    report_collector.flush_samples()
    assert (causal_processor.separator.n_samples_seen_, report_collector.inputs.sample_count) == (
        5000,
        20_000,
    )
    samples, records = report_collector.convergence
    assert (
        samples[-1]
        == collector.CONVERGENCE_SAMPLE_COUNTS[collector.CONVERGENCE_SAMPLE_COUNTS <= 5000][-1]
        and records[-1, 3] == 2
    )
