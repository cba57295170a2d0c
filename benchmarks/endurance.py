"""Long runs, in which accuracy must hold and memory must not grow.

python -m benchmarks.endurance [sensors] [conversation] [--samples 1e9] [--minutes 120]
"""

import argparse
import resource
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from scipy import linalg
from scipy.optimize import linear_sum_assignment

import streambss as bss
from benchmarks import command, room_scenes, scenes
from streambss.metrics import isi, si_sdr

SEGMENT_SAMPLES = 250_000
# Samples in which the mixing rotates by a radian, and in which it takes one step of that.
SAMPLES_PER_RADIAN, ROTATION_STEP_SAMPLES = 20_000_000, 10_000
TALKER_COUNT, MICROPHONE_COUNT = 3, 2


def _draw_interval(rng):
    start = rng.integers(SEGMENT_SAMPLES)
    return slice(start, start + rng.integers(SEGMENT_SAMPLES // 2))


def run_sensor_stream(total):
    """Each segment has a level, a silence, clicks and a source that pauses, and all drifts."""
    rng, separator = np.random.default_rng(0), bss.Separator()
    matrix, generator = scenes.mixing_matrix(rng, 4), rng.standard_normal((4, 4))
    generator -= generator.T
    step = linalg.expm(
        generator / np.linalg.norm(generator, 2) * ROTATION_STEP_SAMPLES / SAMPLES_PER_RADIAN
    )
    offset, assignment, errors, swaps, peak, report = np.zeros(4), None, [], 0, 0.0, 10**6
    print("| Samples | ISI | Worst | Largest output | Swaps | Changes reported | Peak memory, MB |")
    print("|---|---|---|---|---|---|---|")
    for sample_count in range(SEGMENT_SAMPLES, total + 1, SEGMENT_SAMPLES):
        sources = scenes.sources(rng, ["uniform", "uniform", "pam", "laplace"], SEGMENT_SAMPLES)
        sources[_draw_interval(rng), rng.integers(4)] = 0
        steps = np.split(sources, SEGMENT_SAMPLES // ROTATION_STEP_SAMPLES)
        mixed = np.concatenate([rows @ (matrix := matrix @ step).T for rows in steps])
        samples = scenes.add_noise(rng, mixed, 40) * 10 ** rng.uniform(-1, 0.5)
        samples += np.linspace(offset, offset := rng.standard_normal(4), SEGMENT_SAMPLES)
        samples[_draw_interval(rng)] = 0
        clicks = rng.integers(SEGMENT_SAMPLES, size=SEGMENT_SAMPLES // 10_000)
        samples[clicks] = 100 * rng.standard_normal((len(clicks), 4))
        results = separator.process(samples)
        assert np.isfinite(results).all()
        peak = max(peak, np.abs(np.delete(results, clicks, axis=0)).max())
        errors.append(isi(overall := separator.components_ @ matrix))
        before, assignment = assignment, np.abs(overall).argmax(axis=1).tolist()
        swaps += before not in (None, assignment)
        if sample_count >= report or sample_count + SEGMENT_SAMPLES > total:
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
            accuracy = f"{np.median(errors):.1f} | {max(errors):.1f} | {peak:.0f} | {swaps}"
            print(
                f"| {sample_count:,} | {accuracy} | {separator.n_changes_} | {memory:.0f} |",
                flush=True,
            )
            errors, peak, report = [], 0.0, report * 10


def _simulate_minute(responses, number, minutes):
    """The microphones, and each talker at the first.

    The third talker is silent for the middle half, and all are for a twentieth at the middle.
    """
    rng, fraction = np.random.default_rng([0, number]), number / minutes
    count = TALKER_COUNT - (0.25 <= fraction < 0.75)
    turns = [] if 0.5 <= fraction < 0.55 else room_scenes.draw_turns(rng, count, 60, False)
    clips = room_scenes.load_speech_clips(False)[:TALKER_COUNT]
    length = 60 * room_scenes.RATE
    speech = np.column_stack([np.resize(np.roll(c, rng.integers(len(c))), length) for c in clips])
    dry = room_scenes.apply_turn_gates(speech, turns, room_scenes.RATE)
    images = [room_scenes.convolve_responses(dry[:, k], responses[k]) for k in range(TALKER_COUNT)]
    mixture = sum(images) + 10 ** (-45 / 20) * rng.standard_normal((length, MICROPHONE_COUNT))
    return mixture / 50, np.column_stack([image[:, 0] for image in images]) / 50


def _compute_improvements_db(truth, mixture, tracks):
    """(talkers, tracks): each one's gain in SI-SDR on each track, or NaN if they do not speak."""
    results = np.full((truth.shape[1], tracks.shape[1]), np.nan)
    for k in np.flatnonzero(truth.any(axis=0)):
        each = [si_sdr(truth[:, [k]], track[:, None])[0] for track in [mixture[:, 0], *tracks.T]]
        results[k] = np.subtract(each[1:], each[0])
    return results


def run_conversation(minutes):
    """Three people take turns at two microphones in a measured office, through the command."""
    responses = room_scenes.load_office_responses(
        np.random.default_rng(room_scenes.FIRST_HELD_OUT_SEED), TALKER_COUNT, MICROPHONE_COUNT
    )
    responses /= np.linalg.norm(responses[:, :, 0], axis=-1).mean()
    with tempfile.TemporaryDirectory() as directory:
        mix, out = Path(directory, "mix.wav"), Path(directory, "out.wav")
        blocks = (_simulate_minute(responses, k, minutes)[0] for k in range(minutes))
        bss.write(mix, blocks, samplerate=room_scenes.RATE, subtype="PCM_24")
        cost = command.streambss("separate", mix, "-o", out)
        table = []
        for k, tracks in enumerate(soundfile.blocks(out, 60 * room_scenes.RATE, always_2d=True)):
            assert np.isfinite(tracks).all()
            mixture, truth = _simulate_minute(responses, k, minutes)
            table.append(_compute_improvements_db(truth, mixture, tracks))
    print(f"{minutes} minutes: {cost}, {cost.megabytes:.0f} MB, {tracks.shape[1]} tracks")
    # Each talker is scored throughout on one track, so a swap shows as a loss.
    table = np.array(table)
    talkers, assignment = linear_sum_assignment(np.nanmean(table, axis=0), maximize=True)
    print("| Minutes | Gain in SI-SDR, dB | Worst talker in any minute |\n|---|---|---|")
    for part in np.array_split(np.arange(minutes), 4):
        gains = table[part][:, talkers, assignment]
        print(f"| {part[0]} to {part[-1] + 1} | {np.nanmean(gains):.1f} | {np.nanmin(gains):.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["sensors", "conversation"])
    parser.add_argument("--samples", type=float, default=1e9)
    parser.add_argument("--minutes", type=int, default=120)
    options = parser.parse_args()
    parts = {
        "sensors": lambda: run_sensor_stream(int(options.samples)),
        "conversation": lambda: run_conversation(options.minutes),
    }
    for name in options.parts:
        parts[name]()
