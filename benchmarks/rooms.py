"""The figures of docs/rooms.md, with default settings, on scenes that were not used for tuning.

python -m benchmarks.rooms [PART ...] [--seed N] [--scenes N] [--cache DIRECTORY]
"""

import argparse
import hashlib
import itertools
import pickle
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from scipy import signal
from threadpoolctl import threadpool_limits

import streambss as bss
from benchmarks import room_baselines, room_scenes, scenes
from benchmarks.room_scenes import (
    FIRST_HELD_OUT_SEED,
    RATE,
    Scene,
    compute_diarization_error,
    compute_improvements_db,
)
from streambss.pipeline.mixing_detection import MixingDetector
from streambss.pipeline.mixing_selection import STREAM_OBSERVATION_COUNT
from streambss.synthetic import voices

CLOSE_MICROPHONES = {"own": True, "sway": 0.03}
# (talker count, microphone count) of the scenes of simultaneous speech.
SIMULTANEOUS_SIZES = (2, 2), (3, 3), (2, 4)

cache_directory = None


def call_cached(function, *args, **kwargs):
    """Return a scene or a baseline's score, from the cache if there is one."""
    if not cache_directory:
        return function(*args, **kwargs)
    key = hashlib.sha256(repr((function.__name__, args, kwargs)).encode()).hexdigest()
    if not (path := cache_directory / key[:20]).exists():
        path.write_bytes(pickle.dumps(function(*args, **kwargs)))
    return pickle.loads(path.read_bytes())


def get_conversation(seed, talker_counts, microphone_counts, **options):
    """Return a conversation. Seeds cycle through the counts; None is a microphone per talker."""
    count = talker_counts[seed // 2 % len(talker_counts)]
    microphones = microphone_counts[seed % len(microphone_counts)] if microphone_counts else count
    return call_cached(room_scenes.simulate_conversation, seed, count, microphones, **options)


def get_simultaneous_scene(seed, talker_count, microphone_count, seconds=30):
    return call_cached(
        room_scenes.simulate_simultaneous_speech, seed, talker_count, microphone_count, seconds
    )


def separate_file(scene):
    """Return the tracks and the separator, from a WAV file as the command reads it."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "scene.wav")
        soundfile.write(path, scene.mixture, scene.rate, "FLOAT")
        state = bss.Separation()
        tracks = np.concatenate(list(bss.separate(bss.read(path), state=state)))
    assert state.mixing == "room"
    return tracks, state.separator


def separate_causally(mixture, samplerate=RATE, block_samples=4096, **options):
    room = bss.RoomSeparator(samplerate, **options)
    delayed = [room.process(block) for block in scenes.iter_chunks(mixture, block_samples)]
    return np.concatenate([*delayed, room.flush()])[room.latency :]


def print_row(label, *values):
    cells = (f"{value:.1f}" if isinstance(value, float) else value for value in values)
    print(f"{label:48}", *(f"{cell:>12}" for cell in cells), flush=True)


def print_scores(label, results):
    """Print the improvement, counting accuracy and DER of (scene, tracks, separator) results."""
    improvements, error_rates = [], []
    correct_count = 0
    for scene, tracks, room in results:
        voice_tracks = [talker.track for talker in room.talkers_ if talker.voice]
        turns = [turn for turn in room.take_turns() if turn.track in voice_tracks]
        improvements.append(compute_improvements_db(scene, tracks))
        error_rates.append(compute_diarization_error(scene, turns))
        correct_count += len(voice_tracks) == scene.images.shape[1]
    scene_means = [values.mean() for values in improvements]
    print_row(
        label,
        np.mean(scene_means),
        min(scene_means),
        float(min(map(min, improvements))),
        f"{correct_count}/{len(improvements)}",
        100 * np.mean(error_rates),
    )


def score_files(label, test_scenes):
    print_scores(label, ((scene, *separate_file(scene)) for scene in test_scenes))


def mask_intervals(times, intervals):
    """Return which `times` lie strictly inside any of the (start, end) `intervals`."""
    return np.any([(times > start) & (times < end) for start, end in intervals], axis=0)


def measure_conversations(seeds):
    print_row("SI-SDR improvement, dB", "mean", "worst scene", "worst talker", "counted", "DER %")
    for label, talker_counts, microphone_counts, options in [
        ("2 talkers, 2 microphones", [2], [2], {}),
        ("the same, overlapping", [2], [2], {"overlap": True}),
        ("the same, facing across the microphones", [2], [2], {"facing": True}),
        ("3 or 4 talkers, 4 to 8 microphones", [3, 4], [4, 6, 8, 4], {}),
        ("3 talkers, 4 microphones, kitchen noise", [3], [4], {"kitchen_noise": True}),
        ("3 or 4 talkers, 2 microphones", [3, 4], [2], {}),
    ]:
        score_files(
            label,
            (get_conversation(seed, talker_counts, microphone_counts, **options) for seed in seeds),
        )


def measure_moving_talkers(seeds):
    leaning = (call_cached(room_scenes.simulate_leaning, seed, 2) for seed in seeds)
    score_files("2 talkers who lean back and forth", leaning)
    moving = (call_cached(room_scenes.simulate_position_change, seed) for seed in seeds)
    score_files("2 talkers, one of whom changes position", moving)


def measure_recording_faults(seeds):
    faults = {
        "white noise": partial(room_scenes.add_white_noise, snr_db=15),
        "gain change": partial(
            room_scenes.apply_channel_gains,
            compute_gains=lambda times: np.where(times > 30, [1, 10**-0.5], 1),
        ),
        "clock drift": partial(room_scenes.apply_clock_drift, drift_ppm=50),
    }
    for label, geometry, fault_names in (
        ("compact array", {}, ["white noise", "gain change"]),
        ("close microphones", CLOSE_MICROPHONES, list(faults)),
    ):
        for name in fault_names:
            faulty = (faults[name](get_conversation(seed, [2], [2], **geometry)) for seed in seeds)
            score_files(f"{label}, {name}", faulty)


def measure_close_microphones(seeds):
    automixer_scores, level_errors_db, is_ordered = [], [], []

    def iter_results():
        for seed in seeds:
            scene = get_conversation(seed, [2, 3, 4, 2], None, **CLOSE_MICROPHONES)
            tracks, room = separate_file(scene)
            outputs = room_baselines.iter_automixer_outputs(scene.mixture, scene.rate)
            automixer_scores.append(
                max(compute_improvements_db(scene, output).mean() for output in outputs)
            )
            microphones = [talker.microphone for talker in room.talkers_ if talker.own]
            is_ordered.append(microphones == scene.references)
            level_ratios = tracks.std(axis=0)[: scene.images.shape[1]] / scene.images.std(axis=0)
            level_errors_db.extend(20 * np.log10(level_ratios))
            yield scene, tracks, room

    print_scores("2 to 4 talkers, close microphones", iter_results())
    print_row("the automatic mixer", np.mean(automixer_scores), min(automixer_scores))
    print(
        f"in order: {sum(is_ordered)}; largest level error: {max(np.abs(level_errors_db)):.2f} dB"
    )


def measure_single_talkers(seeds):
    """Measure the distortion of a single talker, of solo speech, and of the starts of turns."""
    paths = sorted(scenes.get_data_directory().glob("arrays/one-talker/*.wav"))
    recorded = np.column_stack([soundfile.read(path)[0] for path in paths])
    simulated = [get_conversation(seed, [1], [2, 2, 4], seconds=30) for seed in seeds]
    track_counts, scores_db = [], []
    for scene in [Scene(recorded, recorded[:, :1], [0], recorded[:, :1], []), *simulated]:
        tracks, _ = separate_file(scene)
        track_counts.append(tracks.shape[1])
        scores_db.append(bss.metrics.si_sdr(scene.images, tracks)[0])
    print(f"one track: {track_counts.count(1)}/{len(track_counts)}; worst {min(scores_db):.0f} dB")

    solo_scores_db, onset_levels_db = [], []
    for seed in seeds:
        scene = get_conversation(seed, [2], [2])
        tracks = bss.metrics.match(scene.images, separate_file(scene)[0])
        times = np.arange(len(tracks)) / RATE
        for k, (image, track) in enumerate(zip(scene.images.T, tracks.T, strict=True)):
            turns = [(start, end) for talker, start, end in scene.turns if talker == k]
            others = [(start, end + 0.5) for talker, start, end in scene.turns if talker != k]
            is_solo = mask_intervals(times, turns) & ~mask_intervals(times, others)
            solo_scores_db.append(bss.metrics.si_sdr(image[is_solo, None], track[is_solo, None])[0])
            is_onset = mask_intervals(times, [(start, start + 0.1) for start, _ in turns])
            onset_gain = track[is_onset] @ image[is_onset] / (image[is_onset] @ image[is_onset])
            onset_levels_db.append(20 * np.log10(onset_gain))
    for label, values in (
        ("solo turns", solo_scores_db),
        ("level of a turn's first 100 ms", onset_levels_db),
    ):
        print_row(f"{label}: median, worst", np.median(values), min(values))


def measure_low_delay(seeds):
    scores = []
    times = np.arange(0, 60, 0.1)
    for seed in seeds:
        scene = get_conversation(seed, [2], [2])
        activity = np.zeros((2, len(times)), int)
        for talker, start, end in scene.turns:
            activity[talker] += (times >= start) & (times < end)
        min_speech_seconds = activity.cumsum(axis=1).min(axis=0) / 10
        tracks = separate_causally(scene.mixture, low_delay=True)
        scores.append(
            compute_improvements_db(scene, tracks, times[np.argmax(min_speech_seconds >= 3)]).mean()
        )
    print_row("2 talkers at 32 ms, after 3 s each: mean, worst", np.mean(scores), min(scores))


def measure_large_arrays(seeds):
    print_row("2 talkers, 30 s", "all", "best 8")
    for seed, microphone_count in zip(seeds, [32, 12, 16, 9], strict=False):
        scene = get_conversation(seed, [2], [microphone_count], seconds=30)
        subsets = [
            replace(scene, mixture=scene.mixture[:, stride * np.arange(8)])
            for stride in {1, microphone_count // 8}
        ]
        scores = [
            compute_improvements_db(scene, separate_file(variant)[0]).mean()
            for variant in (scene, *subsets)
        ]
        print_row(f"{microphone_count} microphones", scores[0], max(scores[1:]))


def score_best_baseline(create_scene_name, scene_args, start_seconds):
    """Return the best baseline's score. The scene is given by name, to serve as a cache key."""
    scene = call_cached(getattr(room_scenes, create_scene_name), *scene_args)
    talker_count = scene.images.shape[1]
    outputs = room_baselines.iter_batch_outputs(scene.mixture, talker_count, scene.rate)
    return max(
        compute_improvements_db(scene, output, start_seconds).mean()
        for output in outputs
        if np.isfinite(output).all()
    )


def measure_simultaneous_speech(seeds):
    """The baselines take minutes, so with more than two microphones they get half of the scenes."""
    columns = "file", "causal", "3 to 8 s", "32 ms", "worst talker", "file, subset", "baseline"
    print_row("the last 15 s of 30", *columns)
    for talker_count, microphone_count in SIMULTANEOUS_SIZES:
        scores = []  # (scenes, conditions, talkers)
        for seed in seeds:
            scene = get_simultaneous_scene(seed, talker_count, microphone_count)
            causal_tracks = separate_causally(scene.mixture)
            scores.append(
                [
                    compute_improvements_db(scene, separate_file(scene)[0], 15),
                    compute_improvements_db(scene, causal_tracks, 15),
                    compute_improvements_db(scene, causal_tracks, 3, 8),
                    compute_improvements_db(
                        scene, separate_causally(scene.mixture, low_delay=True), 15
                    ),
                ]
            )
        subset = seeds if microphone_count == 2 else seeds[: len(seeds) // 2]
        baseline_scores = [
            call_cached(
                score_best_baseline, "at_once", (seed, talker_count, microphone_count, 30), 15
            )
            for seed in subset
        ]
        file_scores = np.array(scores)[:, 0]
        print_row(
            f"{talker_count} talkers, {microphone_count} microphones",
            *np.mean(scores, axis=(0, 2)),
            file_scores.min(),
            file_scores[: len(subset)].mean(),
            np.mean(baseline_scores),
        )


def measure_unlooped_speech(seeds):
    print_row("the last 5 s", "file", "causal", "baseline")
    scores = []
    for seed in seeds:
        scene = get_simultaneous_scene(seed, 2, 2, None)
        start = len(scene.mixture) / RATE - 5
        scores.append(
            [
                compute_improvements_db(scene, separate_file(scene)[0], start).mean(),
                compute_improvements_db(scene, separate_causally(scene.mixture), start).mean(),
                call_cached(score_best_baseline, "at_once", (seed, 2, 2, None), start),
            ]
        )
    print_row("2 talkers, 2 microphones", *np.mean(scores, axis=0))
    scene = room_scenes.load_recorded_pair()
    file_score = compute_improvements_db(scene, separate_file(scene)[0]).mean()
    baseline_score = call_cached(score_best_baseline, "load_recorded_pair", (), 0)
    print_row("2 talkers, 6 microphones, all of 5 s", file_score, "", baseline_score)


def measure_disturbances(seeds):
    print_row("5 to 8 s after the event", "disturbed", "control", "peak ratio")
    for event in "move", "silence", "solo":
        scores, peak_ratios = [], []
        for seed in seeds:
            resume, scene, control = call_cached(room_scenes.simulate_disturbance, seed, event)
            tracks = separate_causally(scene.mixture)
            peak_ratios.append(np.abs(tracks).max() / np.abs(scene.mixture).max())
            scores.append(
                [
                    compute_improvements_db(scene, tracks, resume + 5, resume + 8).mean(),
                    compute_improvements_db(
                        control, separate_causally(control.mixture), resume + 5, resume + 8
                    ).mean(),
                ]
            )
        print_row(event, *np.mean(scores, axis=0), max(peak_ratios))


def measure_cpu_seconds(function, *args, **kwargs):
    start = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - start


def measure_speed(seeds):
    """AuxIVA's frames overlap by half, as when it is scored, and by three quarters, as ours do."""
    print_row("Seconds of one core for 30 s at 16 kHz", "causal", "32 ms", "AuxIVA, 1/2", "3/4")
    for talker_count, microphone_count in SIMULTANEOUS_SIZES:
        mixture = get_simultaneous_scene(seeds[0], talker_count, microphone_count).mixture
        cells = []
        for low_delay in False, True:
            run = partial(separate_causally, mixture, low_delay=low_delay)
            cells.append(f"{min(measure_cpu_seconds(run) for _ in range(2)):.2f}")
        for hops in 2, 4:
            cells.append(
                measure_cpu_seconds(room_baselines.run_auxiva, mixture, hops_per_frame=hops)
            )
        print_row(f"{talker_count} at once, {microphone_count} microphones", *cells)
    for label, scene in (
        ("at once", get_simultaneous_scene(seeds[0], 2, 4)),
        ("in turn", get_conversation(seeds[0], [3], [4])),
    ):
        mixture = signal.resample_poly(scene.mixture, 3, 1).astype(np.float32)
        for low_delay in False, True:
            run = partial(separate_causally, mixture, 3 * RATE, 480, low_delay=low_delay)
            load = measure_cpu_seconds(run) * 3 * RATE / len(mixture)
            print(f"4 microphones, 48 kHz, {label}, {low_delay=}: {load:.1%} of a core")


def iter_labeled_mixtures(seeds):
    """Yield (mixing, mixture) for rooms, and for instantaneous mixtures of each source type."""
    for seed in seeds:
        for talker_count, microphone_count in SIMULTANEOUS_SIZES:
            mixture = get_simultaneous_scene(seed, talker_count, microphone_count).mixture
            yield from (("room", mixture[start * RATE :]) for start in (0, 8, 16))
        mixture = get_conversation(seed, [2], [2]).mixture
        yield from (("room", mixture[start * RATE :]) for start in (0, 20))
        rng = np.random.default_rng(seed)
        speech_sets = [
            np.roll(scenes.talkers(), rng.integers(10 * RATE), axis=0),
            voices(3, 6, seed=seed),
        ]
        kinds = [kind for kind in ("uniform", "pam", "laplace", "sine") if kind in scenes.KINDS]
        for count, snr_db in itertools.product((2, 3, 12), (None, 10)):
            source_sets = [scenes.sources(rng, [kind] * count, 6 * RATE) for kind in kinds]
            for sources in source_sets + [speech[:, :count] for speech in speech_sets]:
                yield "instant", scenes.mix_sources(rng, sources, snr_db)[0]


def measure_mixing_detection(seeds):
    confusion = Counter()
    decision_seconds = []
    for expected, mixture in iter_labeled_mixtures(seeds):
        detector = MixingDetector(RATE, mixture.shape[1], STREAM_OBSERVATION_COUNT)
        blocks = scenes.iter_chunks(mixture, RATE // 10)
        decision_seconds.append(0)
        while detector.mixing is None and (block := next(blocks, None)) is not None:
            detector.add_samples(block)
            decision_seconds[-1] += 0.1
        confusion[expected, detector.mixing] += 1
    for (expected, detected), count in confusion.items():
        print(f"{expected} detected as {detected or 'undecided'}: {count}")
    quantiles = np.quantile(decision_seconds, [0.5, 0.95])
    print_row("seconds to decide: median, 95th percentile", *quantiles)


PARTS = {
    "conversations": measure_conversations,
    "moving": measure_moving_talkers,
    "own": measure_close_microphones,
    "flaws": measure_recording_faults,
    "alone": measure_single_talkers,
    "live": measure_low_delay,
    "many": measure_large_arrays,
    "at_once": measure_simultaneous_speech,
    "once": measure_unlooped_speech,
    "disturbances": measure_disturbances,
    "speed": measure_speed,
    "choice": measure_mixing_detection,
}


def main():
    global cache_directory
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*PARTS, "all"], default="all")
    parser.add_argument(
        "--seed", type=int, default=FIRST_HELD_OUT_SEED, help="the first scene's seed"
    )
    parser.add_argument("--scenes", type=int, default=8, help="the number of scenes in a row")
    parser.add_argument("--cache", type=Path, help="a directory for scenes and baseline scores")
    options = parser.parse_args()
    if cache_directory := options.cache:
        cache_directory.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", bss.SeparationWarning)
    with threadpool_limits(1):
        for name, measure_part in PARTS.items():
            if name in options.parts or "all" in options.parts:
                measure_part(range(options.seed, options.seed + options.scenes))


if __name__ == "__main__":
    main()
