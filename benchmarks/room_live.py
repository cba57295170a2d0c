"""The live figures of docs/rooms.md: the accuracy of utterances, and the longest call.

python -m benchmarks.room_live [utterances] [calls] [--seed N] [--scenes N]
"""

import argparse
import time
import warnings
from collections import Counter
from itertools import cycle
from typing import NamedTuple

import numpy as np
from scipy import signal
from scipy.optimize import linear_sum_assignment
from threadpoolctl import threadpool_limits

import streambss as bss
from benchmarks import room_scenes, scenes
from benchmarks.room_scenes import FIRST_HELD_OUT_SEED, RATE
from benchmarks.rooms import print_row

MIN_SILENCE_SECONDS = 0.5
TOLERANCE_SECONDS = 0.3
BLOCK_SAMPLES = RATE // 50
# The interrupted stream starts at this index, and loses these (start, end) seconds of the scene.
FIRST_INDEX = 1_234_567
LOST_INTERVALS = (20.0, 20.06), (41.0, 44.0), (70.0, 70.2)
# No excerpt of these meetings was used for tuning.
MEETINGS = "ES2011c", "IB4003"


class Detection(NamedTuple):
    """An utterance, and the end of the input when it was yielded, in seconds of the scene."""

    label: int
    start: float
    end: float
    arrival: float


def detect_utterances(scene, first_index, lost_intervals):
    arrival = 0.0

    def generate_blocks():
        nonlocal arrival
        for index, samples in enumerate(scenes.iter_chunks(scene.mixture, BLOCK_SAMPLES)):
            start = index * BLOCK_SAMPLES
            if not any(first <= start / RATE < last for first, last in lost_intervals):
                arrival = (start + len(samples)) / RATE
                yield bss.Block(samples, first_index + start, RATE)

    return [
        Detection(
            utterance.track,
            (utterance.start_sample - first_index) / RATE,
            (utterance.end_sample - first_index) / RATE,
            arrival,
        )
        for utterance in bss.iter_utterances(
            generate_blocks(), min_silence=MIN_SILENCE_SECONDS, max_duration=120
        )
    ]


def get_true_utterances(scene, talker, lost_intervals):
    """Return a talker's (start, end): their turns, less what was lost, joined over short pauses."""
    spans = [(start, end) for k, start, end in scene.turns if k == talker]
    for first, last in lost_intervals:
        spans = [part for a, b in spans for part in ((a, min(b, first)), (max(a, last), b))]
        spans = [(start, end) for start, end in spans if end > start]
    joined = []
    for start, end in sorted(spans):
        if joined and start - joined[-1][1] < MIN_SILENCE_SECONDS:
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    return joined


def compute_overlap(span, detection):
    return max(min(span[1], detection.end) - max(span[0], detection.start), 0)


def score_scene(scene, first_index=0, lost_intervals=()):
    """Count the utterances of 1 s or more, after each talker's first, that meet each criterion."""
    detections = detect_utterances(scene, first_index, lost_intervals)
    truths = [get_true_utterances(scene, k, lost_intervals) for k in range(scene.images.shape[1])]
    overlaps = np.zeros((len(truths), 64))
    for talker, spans in enumerate(truths):
        for detection in detections:
            overlaps[talker, detection.label] += sum(compute_overlap(s, detection) for s in spans)
    counts = Counter()
    for talker, label in zip(*linear_sum_assignment(overlaps, maximize=True), strict=True):
        own = [detection for detection in detections if detection.label == label]
        for span in [span for span in truths[talker] if span[1] - span[0] >= 1][1:]:
            counts["utterances"] += 1
            counts["seconds"] += span[1] - span[0]
            counts["covered"] += sum(compute_overlap(span, detection) for detection in own)
            matches = [
                d for d in own if np.abs(np.subtract(span, d[1:3])).max() <= TOLERANCE_SECONDS
            ]
            deadline = span[1] + MIN_SILENCE_SECONDS + TOLERANCE_SECONDS
            # Nothing can arrive while samples are being lost.
            deadline += sum(b - a for a, b in lost_intervals if span[1] <= a < deadline)
            counts["bounded"] += bool(matches)
            counts["on time"] += any(match.arrival <= deadline for match in matches)
    return counts


def print_counts(label, scene_counts):
    counts = sum(scene_counts, Counter())
    fractions = [counts[key] / counts["utterances"] for key in ("bounded", "on time")]
    fractions.append(counts["covered"] / counts["seconds"])
    print_row(label, counts["utterances"], *(100 * fraction for fraction in fractions))


def measure_utterances(seeds):
    print_row("Live utterances", "count", "bounds %", "and time %", "speech in %")
    simulate = room_scenes.simulate_continuous_turns
    pairs = [simulate(seed, 2, 2) for seed in seeds]
    print_counts("2 talkers, 2 microphones", map(score_scene, pairs))
    interrupted = (score_scene(scene, FIRST_INDEX, LOST_INTERVALS) for scene in pairs)
    print_counts("the same, with a start and lost samples", interrupted)
    for label, arguments, geometry in [
        ("3 talkers, 2 microphones", (3, 2), {}),
        ("3 talkers, 4 microphones", (3, 4), {}),
        ("3 talkers, close microphones", (3, 3), {"own": True}),
    ]:
        print_counts(label, (score_scene(simulate(seed, *arguments, **geometry)) for seed in seeds))
    for label, geometry in ("meetings, 4 microphones", {}), ("meetings, close", {"own": True}):
        excerpts = (
            simulate(seed, 4, 4, meeting=name, **geometry)
            for seed, name in zip(seeds, cycle(MEETINGS))
        )
        print_counts(label, map(score_scene, excerpts))


def time_calls(mixture, samplerate):
    """Return the CPU milliseconds of each call of a new separator, on blocks of 10 ms."""
    room, milliseconds = bss.RoomSeparator(samplerate, low_delay=True), []
    for block in scenes.iter_chunks(mixture, samplerate // 100):
        start = time.thread_time()
        room.process(block)
        milliseconds.append(1000 * (time.thread_time() - start))
    return milliseconds


def measure_calls(seeds):
    """Each call's work is the same in every run, so the lesser of two times omits interruptions."""
    print_row("Milliseconds of CPU in a call", "first", "mean", "longest", "of two runs")
    for label, scene in [
        ("2 at once, 2 microphones", room_scenes.simulate_simultaneous_speech(seeds[0], 2, 2, 20)),
        ("3 at once, 3 microphones", room_scenes.simulate_simultaneous_speech(seeds[0], 3, 3, 20)),
        ("4 in turn, 4 microphones", room_scenes.simulate_conversation(seeds[0], 4, 4, seconds=40)),
    ]:
        for samplerate in RATE, 3 * RATE:
            mixture = signal.resample_poly(scene.mixture, samplerate, RATE).astype(np.float32)
            runs = np.array([time_calls(mixture, samplerate) for _ in range(2)])
            cells = runs[0, 0], f"{runs.mean():.2f}", runs.max(), runs.min(axis=0).max()
            print_row(f"{label}, {samplerate} Hz", *cells)


PARTS = {"utterances": measure_utterances, "calls": measure_calls}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parser.add_argument("--seed", type=int, default=FIRST_HELD_OUT_SEED, help="the first seed")
    parser.add_argument("--scenes", type=int, default=4, help="the number of scenes in a row")
    options = parser.parse_args()
    warnings.simplefilter("ignore", bss.SeparationWarning)
    with threadpool_limits(1):
        for name in options.parts or PARTS:
            PARTS[name](range(options.seed, options.seed + options.scenes))


if __name__ == "__main__":
    main()
