"""Detection of instantaneous and convolutive mixing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from benchmarks import room_scenes, scenes
from streambss.block import Block, Origin
from streambss.pipeline.mixing_detection import MixingDetector
from streambss.pipeline.separation import Separation
from streambss.room.simulate import simulate_room
from streambss.synthetic import voices

RATE = 16_000


def detect_mixing(mixture, rate=RATE):
    detector = MixingDetector(rate, mixture.shape[1])
    detector.add_samples(mixture)
    return detector.mixing


@pytest.mark.parametrize("snr", [None, 10])
@pytest.mark.parametrize("count", [2, 8, 64])
@pytest.mark.parametrize("kind", ["uniform", "pam", "sine"])
def test_a_matrix_is_instant(kind, count, snr):
    rng = np.random.default_rng(count)
    mixture, _ = scenes.mix_sources(rng, scenes.sources(rng, [kind] * count, 36_000), snr)
    assert detect_mixing(mixture) == "instant"


def test_two_tones_of_nearly_one_pitch_are_not_a_room():
    tones = np.sin(2 * np.pi * np.outer(np.arange(36_000), [440, 440.1, 1000]) / RATE + [0, 1, 2])
    assert detect_mixing(scenes.mix_sources(np.random.default_rng(0), tones, 40)[0]) == "instant"


@pytest.mark.parametrize("rate", [8_000, 48_000])
@pytest.mark.parametrize("seed", range(3))
def test_mixing_of_synthetic_voices_is_detected(rate, seed):
    talk = voices(2, 5, rate, seed)
    assert (
        detect_mixing(scenes.mix_sources(np.random.default_rng(seed), talk, 30)[0], rate)
        == "instant"
    )
    assert detect_mixing(simulate_room(talk, rate, spacing=0.03, seed=seed)[0], rate) == "room"


def test_mixing_of_real_talkers_is_detected(data):
    for seed in range(4):
        assert (
            detect_mixing(room_scenes.simulate_simultaneous_speech(2 * seed, 2, 2, 3).mixture)
            == "room"
        )
        mixture, _ = scenes.mix_sources(np.random.default_rng(seed), scenes.talkers(3 * RATE), 20)
        assert detect_mixing(mixture) == "instant"


@pytest.fixture(scope="module")
def room():
    return simulate_room(voices(2, 3), RATE)[0]


@pytest.mark.parametrize("floor", ["silence", "hiss", "dither", "hum", "rumble"])
def test_a_noise_floor_decides_nothing(room, floor):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((20 * RATE, 2))
    floor_samples = {
        "silence": 0 * noise,
        "hiss": noise @ [[1, 0.5], [0.5, 1]],
        "dither": np.round(0.4 * noise),
        "hum": noise + 10 * np.sin(2 * np.pi * 50 * np.arange(len(noise)) / RATE)[:, None],
        "rumble": signal.lfilter([0.2], [1, -0.99], noise, axis=0),
    }[floor]
    detector = MixingDetector(RATE, 2)
    detector.add_samples(1e-3 * floor_samples)
    assert (detector.mixing, detector.estimate_mixing()) == (None, "instant")
    detector.add_samples(room)
    assert detector.mixing == "room"


def test_short_clip_gets_an_estimate(room):
    detector = MixingDetector(RATE, 2)
    detector.add_samples(room[:8_000] * np.linspace(0.1, 1, 8_000)[:, None])
    assert (detector.mixing, detector.estimate_mixing()) == (None, "room")


@given(cut=st.integers(1, 3 * RATE), scale=st.sampled_from([(1e-12, 1e-12), (1, 1e6)]))
def test_detection_ignores_chunks_and_units(room, cut, scale):
    head, tail = np.split((room + 1e4) * scale, [cut])
    detector = MixingDetector(RATE, 2)
    detector.add_samples(head)
    detector.add_samples(tail)
    assert detector.mixing == "room"


def test_many_microphones_are_a_room():
    assert (
        detect_mixing(simulate_room(voices(1, 3), RATE, microphones=12, spacing=0.03)[0]) == "room"
    )


def test_weak_crosstalk_in_noise_is_a_room_in_a_file(data):
    """One observation classifies this as instantaneous."""
    scene = room_scenes.simulate_conversation(1, 2, 2, seconds=24, own=True)
    mixture = signal.resample_poly(scene.mixture, 1, 3)
    mixture = scenes.add_noise(np.random.default_rng(0), mixture, 5)
    assert detect_mixing(mixture) == "instant"
    state = Separation()
    state.preview([Block(mixture, samplerate=RATE, origin=Origin(is_audio=True, is_recorded=True))])
    assert state.mixing == "room"


def test_notes_of_one_pitch_do_not_make_a_later_observation_a_room():
    rng, time = np.random.default_rng(0), np.arange(RATE // 2)[:, None] / RATE
    pitches, phases = rng.choice([262, 330, 392], (40, 2)), rng.uniform(0, 7, (40, 2))
    notes = [
        sum(np.sin(h * (2 * np.pi * pitch * time + phase)) / h for h in range(1, 9))
        for pitch, phase in zip(pitches, phases, strict=True)
    ]
    music = np.concatenate(notes * np.exp(-6 * time))
    detector = MixingDetector(RATE, 2, max_observations=8)
    detector.add_samples(scenes.mix_sources(rng, np.vstack([voices(2, 4), music]), 50)[0])
    assert detector.mixing == "instant"
