"""`streambss live --input`, which needs no sound card, and the parts of a live run."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from rich.console import Console

import streambss as bss
from benchmarks import scenes
from streambss.block import Block, Origin
from streambss.cli import display
from streambss.cli.main import main
from streambss.io.devices.replay import Replay
from streambss.jobs.live.session import LiveSession, Sinks
from streambss.jobs.spec import Job
from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation, voices

RATE = 16_000


@pytest.fixture(autouse=True)
def unpaced_replay(tmp_path, monkeypatch):
    """An empty directory, and a replay that neither waits nor drops, so that load cannot matter.

    The JIT warm-up, which has its own test, is disabled too.
    """
    monkeypatch.setattr("streambss.jobs.live.session.warm_up_jit", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Replay, "max_queue_seconds", 1e6)
    monkeypatch.setattr(Replay, "_wait_until", lambda self, moment: None)


@pytest.fixture
def scene():
    rng = np.random.default_rng(0)
    sources = scenes.sources(rng, ["uniform", "laplace", "sine"], 4 * RATE)
    mixed, matrix = scenes.mix_sources(rng, 0.05 * sources)
    soundfile.write("mix.wav", mixed, RATE, "FLOAT")
    model = bss.Separator().fit(mixed)
    model.save("model.npz")
    return 0.05 * sources, matrix, model


def run_live(flags):
    return CliRunner().invoke(main, ["live", *flags.split()], catch_exceptions=False)


def test_room_output_is_separated_and_time_aligned():
    mixture, images = simulate_room(0.02 * voices(2, 14), RATE)
    soundfile.write("room.wav", mixture, RATE, "FLOAT")
    run = run_live("--input room.wav --record out.wav")
    assert "Mixing: a room" in run.stderr
    outputs, late = soundfile.read("out.wav")[0], slice(8 * RATE, None)
    assert outputs.shape == mixture.shape
    before = bss.metrics.si_sdr(images[late], mixture[late])
    assert (bss.metrics.si_sdr(images[late], outputs[late]) > before + 5).all()


def test_a_matrix_is_chosen_without_a_jump_in_level_and_runs_to_the_last_sample(scene):
    sources, matrix, _ = scene
    assert "Mixing: instantaneous" in run_live("--input mix.wav --record out.wav").stderr
    outputs = soundfile.read("out.wav")[0]
    assert bss.metrics.si_sdr(sources[-RATE:], outputs[-RATE:]).min() > 25
    levels = np.sort(outputs[-RATE:].std(axis=0))
    np.testing.assert_allclose(levels, np.sort(0.05 * np.abs(matrix).max(axis=0)), rtol=0.1)
    assert np.abs(outputs).max() < 2 * np.abs(sources @ matrix.T).max()


@pytest.mark.parametrize("fixed", ["", "--fixed"])
def test_a_model_separates_from_the_first_sample_in_its_own_order(scene, fixed):
    sources, matrix, model = scene
    run_live(f"--input mix.wav --model model.npz {fixed} --duration 0.25 --record out.wav")
    outputs = soundfile.read("out.wav")[0]
    expected = model.transform(sources[: RATE // 4] @ matrix.T)
    assert np.diag(np.corrcoef(outputs.T, expected.T), 3).min() > 0.999


def test_cleaning_a_table_keeps_its_columns_and_gaps(scene):
    sources, matrix, model = scene
    sources, times = sources[:500], np.arange(500) / 250
    table = np.column_stack([times, sources @ matrix.T, np.cos(times)])
    table[7, 2] = np.nan
    np.savetxt("log.csv", table, delimiter=",", header="time,a,b,c,warmth", comments="")
    number = np.abs(model.components_ @ matrix)[:, 2].argmax() + 1
    run = run_live(
        f"--input log.csv --pick a,b,c --model model.npz --keep {number} --record out.csv"
    )
    assert "Rows with gaps: 1" in run.stderr
    cleaned = np.genfromtxt("out.csv", delimiter=",", names=True)
    assert cleaned.dtype.names == ("time", "a", "b", "c", "warmth")
    assert np.isnan(cleaned[7].tolist()).tolist() == [False, False, True, False, False]
    table[:, 1:4] = np.outer(sources[:, 2], matrix[:, 2])
    # With no spare channel, the other cells of the row with the gap are only estimates.
    np.testing.assert_allclose(np.delete(cleaned, 7).tolist(), np.delete(table, 7, 0), atol=0.003)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--drop 1", "need a --model"),
        ("--fixed", "need a --model"),
        ("--model model.npz --drop 4", "there is no source 4"),
        ("--model model.npz --drop 1 --keep 2", "either --drop or --keep"),
        ("--model model.npz --pick 1,2", "the model is for 3 channels, but the input has 2"),
        ("--model model.npz --fixed --mixing room", "a room takes no matrix model"),
        ("--play 4", "there is no output 4"),
        ("--pick 2", "at least 2 channels"),
        ("--sources 5 --mixing instant", "5"),
        ("--device 1", "only one of"),
        ("--channels 2", "--channels is for a device"),
        ("--record-input mix.wav --force", "is the input"),
        ("--record-input out.wav", "different files"),
        ("--record-input in.xyz", "xyz"),
        ("--save-model model.npz", "exists"),
        ("--save-model -", 'a file, not "-"'),
        ("--turns - --record-input -", "different files"),
        ("--turns who.rttm --mixing instant", "talkers in a room"),
    ],
)
def test_invalid_flags_fail_before_the_start_and_write_nothing(scene, flags, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    run = run_live(f"--input mix.wav --record out.wav {flags}")
    assert (run.exit_code, run.stderr.count("\n")) == (1, 1)
    assert cause in run.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("target", ["who.rttm", "-"])
def test_each_turn_is_written_when_it_ends(target, monkeypatch, capfd):
    monkeypatch.setattr("streambss.jobs.live.session.STATUS_INTERVAL_SECONDS", 0)
    speech, turns = conversation(2, 14)
    mixture, lines = simulate_room(0.02 * speech, RATE)[0], []
    source = Replay([Block(mixture, 0, RATE, origin=Origin(is_audio=True))], "room")
    blocks = (Block(data, 1600 * k, RATE) for k, data in enumerate(np.split(mixture, 140)))

    def read_lines():
        if target == "-":
            return [*(lines[-1] if lines else ()), *capfd.readouterr().out.splitlines()]
        return Path(target).read_text().splitlines() if Path(target).exists() else []

    def dequeue_block():
        lines.append(read_lines())
        return next(blocks, None)

    monkeypatch.setattr(source, "_dequeue_block", dequeue_block)
    with LiveSession(Job((), turns=Path(target)), source, Sinks()) as session:
        session.process_stream()
    fields = lines[-1][0].split()
    assert fields[:2] == ["SPEAKER", "live" if target == "-" else "who"]
    # A turn ends after a pause of 1 s. `lines` holds what had been written at each 0.1 s.
    end_seconds = float(fields[3]) + float(fields[4])
    assert lines[round(10 * (end_seconds + 1.3))] and not lines[round(10 * end_seconds)]
    assert len(read_lines()) == len(turns)


def render_status(samples, names, monkeypatch, lines=40):
    monkeypatch.setattr("streambss.jobs.live.session.STATUS_INTERVAL_SECONDS", 0)
    source = Replay([Block(samples, 0, 1000.0, names, origin=Origin(gaps="keep"))], "[b]log")
    with LiveSession(Job(()), source, Sinks()) as session:
        session.process_stream()
    console = Console(width=80, record=True, color_system=None)
    console.print(display.render_screen(session, session.status, 80, lines))
    return console.export_text()


def test_screen_keeps_names_as_text_and_reports_a_muted_input(monkeypatch):
    text = render_status(np.zeros((2000, 2)), ("[red]a", "\x1b[2Jb"), monkeypatch)
    assert all(word in text for word in ["[b]log", "[red]a", r"\x1b[2Jb", "muted"])


def test_screen_fits_many_channels_into_the_terminal(monkeypatch):
    text = render_status(np.random.default_rng(0).random((200, 30)), None, monkeypatch, lines=24)
    assert "+25 more" in text
    assert text.count("\n") <= 24


WARMUP_CHECK_SCRIPT = """
import sys, numba, numpy as np, streambss as bss
from dataclasses import replace
from benchmarks import scenes
from streambss.block import Block, Origin
from streambss.pipeline.settings import SeparationSettings
from streambss.pipeline.warmup import warm_up_jit
from streambss.processor import describe_stream
from streambss.room.simulate import simulate_room
from streambss.synthetic import voices

def list_compiled():
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("streambss")]
    kernels = [k for m in modules for k in vars(m).values() if numba.extending.is_jitted(k)]
    return {f"{kernel.__name__}{types}" for kernel in kernels for types in kernel.signatures}

template = Block(np.empty((0, 3), np.float32), samplerate=8000, origin=Origin(is_audio=True))
warm_up_jit(SeparationSettings(), describe_stream(template))
warmed, rng = list_compiled(), np.random.default_rng(1)
steady = [
    scenes.mix_sources(rng, scenes.sources(rng, [kind] * 3, 30_000))[0] for kind in scenes.KINDS
]
room = simulate_room(voices(2, 12, 8000), 8000, microphones=3)[0]
steady.append(30 * steady[0])  # a source that begins is limited
steady.append(rng.uniform(-1, 1, (30_000, 4)) @ rng.normal(size=(4, 3)))  # a bounding box is fitted
for signal in np.concatenate(steady), scenes.add_noise(rng, room, 40):
    separation = bss.Separation()
    separation.configure_stream(describe_stream(template))
    for data in np.array_split(np.float32(signal), 300):
        separation.push_block(replace(template, data=data))
    print(separation.mixing, *(list_compiled() - warmed))

separation, template = bss.Separation(), Block(np.empty((0, 40)), samplerate=250)
warm_up_jit(SeparationSettings(), describe_stream(template))
separation.configure_stream(describe_stream(template))
warmed, sources = list_compiled(), scenes.sources(rng, ["uniform", "laplace"] * 6, 20_000)
for data in np.array_split(scenes.add_noise(rng, sources @ rng.normal(size=(12, 40)), 30), 100):
    separation.push_block(replace(template, data=data))
print(separation.mixing, *(list_compiled() - warmed))
"""


def test_no_kernel_is_left_to_load_after_warming_up():
    root = Path(__file__).parents[2]
    out = subprocess.check_output([sys.executable, "-c", WARMUP_CHECK_SCRIPT], cwd=root, text=True)
    assert out.split() == ["instant", "room", "instant"]
