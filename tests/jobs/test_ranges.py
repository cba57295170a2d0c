"""Jobs on a range of a recording, and resuming one from Python."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

import streambss as bss
from streambss.room.simulate import simulate_room
from streambss.room.spatial_model import SpatialModel
from streambss.synthetic import conversation
from tests.support.command import (
    SAMPLERATE,
    get_error_message,
    get_json_summary,
    run_command,
    write_mixture,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", ["separate", "separate --fixed", "clean --drop 2"])
def test_range_equals_a_file_of_those_samples(command):
    write_mixture("whole.wav", 5 * SAMPLERATE)
    soundfile.write(
        "cut.wav",
        soundfile.read("whole.wav")[0][SAMPLERATE : 7 * SAMPLERATE // 2],
        SAMPLERATE,
        "FLOAT",
    )
    result = get_json_summary(
        *command.split(), "whole.wav", "-o", "a.npy", "--start", 1, "--duration", 2.5
    )
    run_command(*command.split(), "cut.wav", "-o", "b.npy")
    assert result["samples"] == 2.5 * SAMPLERATE
    np.testing.assert_allclose(np.load("a.npy"), np.load("b.npy"), atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("whole.wav --start 9", "--start is 9 s; expected less than the recording's length, 2.5 s"),
        ("whole.wav --start -1", "start is -1.0"),
        ("whole.npy --duration 1", "need --samplerate"),
    ],
)
def test_invalid_range_is_rejected(flags, message):
    write_mixture("whole.wav")
    np.save("whole.npy", soundfile.read("whole.wav")[0])
    assert message in get_error_message("separate", *flags.split(), "-o", "out.npy")


@pytest.mark.parametrize("interrupted_pass", ["Analyzing", "Separating"])
def test_room_job_resumes_from_python_in_either_pass(interrupted_pass, monkeypatch):
    monkeypatch.setattr("streambss.jobs.runner.CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("streambss.io.recording.BLOCK_VALUE_COUNT", 2 * SAMPLERATE)
    soundfile.write(
        "talk.wav",
        simulate_room(0.02 * conversation(3, 14)[0], SAMPLERATE, microphones=2)[0],
        SAMPLERATE,
    )
    bss.separate_file("talk.wav", "whole.wav", turns="whole.rttm", start=1)

    def interrupt_late(pass_name, done_count, total):
        if pass_name == interrupted_pass and done_count > 0.8 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bss.separate_file("talk.wav", "out.wav", turns="out.rttm", start=1, progress=interrupt_late)
    learned_counts = []
    with monkeypatch.context() as patch:
        original = SpatialModel.push_samples
        patch.setattr(
            SpatialModel,
            "push_samples",
            lambda model, x: learned_counts.append(original(model, x)) or learned_counts[-1],
        )
        bss.separate_file("talk.wav", "out.wav", turns="out.rttm", start=1, resume=True)
    # An unbroken job learns from 13 s in each of its two passes.
    assert sum(learned_counts) < (20 if interrupted_pass == "Analyzing" else 7) * SAMPLERATE
    assert Path("out.wav").read_bytes() == Path("whole.wav").read_bytes()
    assert Path("out.rttm").read_text() == Path("whole.rttm").read_text() != ""
    assert sorted(path.name for path in Path().iterdir()) == [
        "out.rttm",
        "out.wav",
        "talk.wav",
        "whole.rttm",
        "whole.wav",
    ]
