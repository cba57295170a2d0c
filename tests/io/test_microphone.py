"""The microphone's detection of copied channels and of lost samples."""

import numpy as np
import pytest
import soundfile

from streambss.io.devices.microphone import ClockLossCounter
from streambss.io.devices.mono_detection import MonoDetector
from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation

SAMPLERATE = 16_000


def detect_mono(samples, snr_db=None):
    if snr_db is not None:
        noise = np.random.default_rng(0).normal(size=samples.shape)
        samples = samples + samples[:, 0].std() * 10 ** (-snr_db / 20) * noise
    detector = MonoDetector(SAMPLERATE, samples.shape[1])
    detector.add_samples(samples)
    return detector.is_mono


@pytest.fixture(scope="module")
def speech():
    return np.pad(conversation(2, 15)[0], ((2 * SAMPLERATE, 0), (0, 0)))


@pytest.mark.parametrize("snr_db", [None, 60, 40, 20])
@pytest.mark.parametrize("gains", [(1, 1), (1, 0.5), (1, -3), (1, 0.9, 1.1, 1)])
def test_copies_with_their_own_gain_and_noise_are_mono(speech, gains, snr_db):
    microphone = simulate_room(speech, SAMPLERATE)[0][:, :1]
    assert detect_mono(microphone * gains, snr_db) is True


@pytest.mark.parametrize("snr_db", [60, 40, 20])
@pytest.mark.parametrize("talker_count", [1, 2])
def test_closely_spaced_microphones_are_not_mono(speech, talker_count, snr_db):
    # A single talker is broadside to the array, where the channels differ least.
    dry = speech.sum(axis=1, keepdims=True) if talker_count == 1 else speech
    mixture, _ = simulate_room(dry, SAMPLERATE, microphones=2, spacing=0.02, rt60=0.15)
    assert not detect_mono(mixture, snr_db)


def test_silent_second_input_is_not_a_copy(speech):
    assert not detect_mono(speech.sum(axis=1, keepdims=True) * [1, 0.01], 60)


@pytest.mark.parametrize("pattern", ["one-talker/*-[12]_*", "voice-and-music/*", "sisec/hva1*"])
def test_real_arrays_are_not_mono(data, pattern):
    paths = sorted(data.glob(f"arrays/{pattern}"))
    assert not detect_mono(np.column_stack([soundfile.read(path)[0] for path in paths]))


@pytest.mark.parametrize("lost_count", [0, 160, 48_000])
def test_clock_counts_losses_despite_jitter_drift_and_a_stall(lost_count):
    indices = np.arange(2000)
    times = 0.01 * 1.0002 * indices + np.random.default_rng(0).exponential(0.003, len(indices))
    times[300:500] = np.maximum(times[300:500], 4.5)  # The samples of this stall are not lost.
    times[1000:] += lost_count / SAMPLERATE
    counter = ClockLossCounter(SAMPLERATE)
    counted = sum(counter.count_lost(now, 160) for now in np.maximum.accumulate(times))
    assert counted == pytest.approx(lost_count, abs=16)
