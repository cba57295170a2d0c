"""Synthetic EEG with known artefacts, in microvolts, and cleaning of arrays in memory."""

from dataclasses import dataclass

import numpy as np
from scipy import signal

from streambss.artifacts import ArtifactRemover
from streambss.block import Block, Origin
from streambss.processor import describe_stream, process_blocks

SAMPLERATE = 200
# The coordinates of each electrode: to the right, and to the front.
POSITIONS_BY_NAME = {
    **{"Fp1": (-0.3, 0.95), "Fp2": (0.3, 0.95), "F7": (-0.8, 0.6), "F3": (-0.4, 0.5)},
    **{"F4": (0.4, 0.5), "F8": (0.8, 0.6), "T7": (-1, 0), "C3": (-0.5, 0), "Cz": (0, 0)},
    **{"C4": (0.5, 0), "T8": (1, 0), "P3": (-0.4, -0.5), "P4": (0.4, -0.5), "Oz": (0, -1)},
}
NAMES = list(POSITIONS_BY_NAME)
NUMBERED_NAMES = [f"E{index}" for index in range(len(NAMES))]
POSITIONS = np.array(list(POSITIONS_BY_NAME.values()))


def create_topography(centre, decay_distance):
    return np.exp(-np.linalg.norm(POSITIONS - centre, axis=1) / decay_distance)


def generate_background(rng, seconds=60, samplerate=SAMPLERATE):
    """Return rhythms and 1/f noise, from more sources than there are electrodes."""
    source_count, length = 30, seconds * samplerate
    white = rng.normal(size=(length, source_count))
    sources = signal.lfilter([1], [1, -np.exp(-20 / samplerate)], white, axis=0)
    alpha_filter = signal.butter(2, [9, 11], "bandpass", fs=samplerate)
    sources[:, :4] = signal.lfilter(*alpha_filter, white[:, :4], axis=0)
    centres = rng.uniform(-0.8, 0.8, (source_count, 2))
    topographies = np.array([create_topography(centre, 0.4) for centre in centres])
    return 8 * sources / sources.std(axis=0) @ topographies + rng.normal(size=(length, len(NAMES)))


def generate_pulses(times, width_seconds, length, samplerate=SAMPLERATE):
    sample_times = np.arange(length)[:, None] / samplerate
    return np.exp(-0.5 * ((sample_times - times) / width_seconds) ** 2).sum(axis=1)


def generate_blinks(rng, length, samplerate=SAMPLERATE, centre=(0, 1.2)):
    times = np.cumsum(rng.uniform(1.5, 6, length // samplerate // 2))
    pulses = generate_pulses(times, 0.07, length, samplerate)
    return np.outer(pulses, 500 * create_topography(centre, 0.45))


def generate_glances(rng, length):
    """Return glances of about 1 s to either side."""
    onsets = np.arange(2, length / SAMPLERATE - 4, 5)
    onsets = onsets + rng.uniform(0, 2, len(onsets))
    elapsed = np.arange(length)[:, None] / SAMPLERATE - onsets
    fixations = np.tanh(elapsed / 0.02) - np.tanh(
        (elapsed - rng.uniform(0.6, 1.5, len(onsets))) / 0.02
    )
    topography = create_topography((0.8, 1), 0.5) - create_topography((-0.8, 1), 0.5)
    return np.outer(fixations @ rng.choice([-1, 1], len(onsets)), 120 * topography)


def generate_heart(rng, length, samplerate=SAMPLERATE, interval=0.8):
    """Return P, QRS and T waves in three spatial dimensions, and an ECG lead."""
    times = np.cumsum(interval * rng.normal(1, 0.03, int(length / samplerate / interval) + 9))
    # The lag, the width and the height of each wave.
    shapes = (
        (-0.2 * interval, 0.025, 0.15),
        (0, 0.012, 1),
        (0.03, 0.012, -0.4),
        (0.3 * interval, 0.045, 0.3),
    )
    waves = np.array(
        [
            height * generate_pulses(times + lag, width, length, samplerate)
            for lag, width, height in shapes
        ]
    )
    leads = waves.T @ (1 + 0.6 * rng.normal(size=(4, 3)))
    added = leads @ rng.normal(size=(3, len(NAMES)))
    return 60 * added / np.abs(added).max(), 1000 * waves.sum(axis=0)


def generate_hum(rng, length, samplerate=SAMPLERATE, frequency=50.03, harmonics=(1,)):
    phases = 2 * np.pi * frequency * np.arange(length)[:, None] / samplerate
    shifts = rng.normal(0, 0.6, len(NAMES))
    hum = sum(20 / number * np.sin(number * phases + shifts) for number in harmonics)
    return hum * rng.uniform(0.3, 1, len(NAMES))


def generate_muscle(rng, length):
    """Return a burst of 1 s above 20 Hz at the left temple every 8 s."""
    sections = signal.butter(4, 20, "highpass", fs=SAMPLERATE, output="sos")
    noise = signal.sosfilt(sections, rng.normal(size=length))
    is_active = np.arange(length) // SAMPLERATE % 8 == 5
    return np.outer(noise * is_active, 60 * create_topography((-1, 0.2), 0.3))


def generate_three_artifacts(rng, length):
    return generate_blinks(rng, length) + generate_hum(rng, length) + generate_heart(rng, length)[0]


def compute_residual_ratio(cleaned, expected, artifact):
    """Return the RMS error of a cleaning over the RMS of the artefact. Offsets do not count."""
    return np.linalg.norm((cleaned - expected).std(axis=0)) / np.linalg.norm(artifact.std(axis=0))


@dataclass
class CleaningResult:
    samples: np.ndarray
    artifacts: dict
    diagnostics: object


def clean_samples(samples, drop, names=NAMES, samplerate=SAMPLERATE, is_live=False, sources=None):
    """Run the remover on `samples`, as a recording or else as a live stream."""
    origin = Origin(is_recorded=not is_live, gaps="keep")
    stream = Block(samples, 0, samplerate, tuple(names), origin=origin)
    blocks = [stream.slice_rows(start, start + 1000) for start in range(0, len(samples), 1000)]
    remover = ArtifactRemover(drop.split(",") if drop else (), sources, keeps_events=True)
    if not is_live:
        remover.analyze_recording(describe_stream(stream), lambda: blocks)
    remover.configure_stream(describe_stream(stream))
    cleaned = np.concatenate(list(process_blocks(remover, blocks)))
    diagnostics = remover.get_diagnostics()
    return CleaningResult(cleaned, {each.name: each for each in diagnostics.artifacts}, diagnostics)
