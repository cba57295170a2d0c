"""The speed table for the library: each way in, beside its baseline and the floor, in one run.

python -m benchmarks.speed [--seed N] [S1 S2 S3 S4 S5 S6 S10 S11]

Times are of the CPU, with one thread on both sides. `widest`, the rest of S2, must be named.
"""

import argparse
import secrets
import time
import warnings
from collections import deque
from functools import partial
from itertools import product

import numpy as np
from scipy import signal
from sklearn.decomposition import FastICA
from threadpoolctl import threadpool_limits

import streambss as bss
from benchmarks import baselines, recordings, scenes, sensor_scenes
from streambss.metrics import isi
from streambss.sklearn import StreamingICA
from streambss.synthetic import voices

LONG_SAMPLE_COUNT, WIDE_SAMPLE_COUNT = 2_880_000, 500_000
# The baseline's fastest setting.
FASTICA = partial(FastICA, whiten_solver="eigh", random_state=0)


def measure_time(work, repeats=5, time_limit=1.5):
    """The best time in seconds, and the last result. Repeats end after `time_limit` seconds."""
    times = []
    while len(times) < repeats and sum(times) < time_limit:
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return min(times), result


def print_row(name, ours, baseline_result, floor_seconds=None, note=""):
    times = f"{ours * 1e3:.1f} | {baseline_result * 1e3:.1f} | {baseline_result / ours:.1f}"
    print(
        f"| {name} | {times} | {f'{ours / floor_seconds:.1f}' if floor_seconds else ''} | {note} |",
        flush=True,
    )


def create_mixture(rng, kind, count, length):
    if kind == "moving":
        samples, matrix_at = scenes.turning(rng, length, count)
        return samples, matrix_at(length)
    if kind == "speech":
        return scenes.mix_sources(rng, scenes.talkers(length), 30)
    return scenes.mix_sources(rng, scenes.sources(rng, [kind] * count, length), 30)


def process(samples, size=4096):
    separator = bss.Separator()
    for block in scenes.iter_chunks(samples, size):
        separator.process(block)
    return separator.components_


def generators(samples):
    stream = bss.refine(bss.whiten(bss.covariance(scenes.iter_chunks(samples, 4096))))
    return deque(stream, maxlen=1)[0].unmixing


def separate(samples):
    return deque(bss.separate(scenes.iter_chunks(samples, 4096)), maxlen=1)[0].unmixing


def fit_transform(create_scene, samples):
    model = create_scene()
    model.fit_transform(samples)
    return model.components_


def multiply_blocks(samples):
    """Two matrix products a block: the covariance and the map."""
    matrix = np.eye(samples.shape[1], dtype=samples.dtype)
    for block in scenes.iter_chunks(samples, 4096):
        block.T @ block
        block @ matrix


def compare_speed(name, samples, matrix, methods, baseline=FASTICA):
    baseline_result, baseline_unmixing = measure_time(partial(fit_transform, baseline, samples))
    floor_seconds, _ = measure_time(partial(multiply_blocks, samples), time_limit=0.3)
    for label, method in methods.items():
        ours, unmixing = measure_time(partial(method, samples))
        found = unmixing[unmixing.any(axis=1)] @ matrix
        note = f"ISI {isi(found):.0f} / {isi(baseline_unmixing @ matrix):.0f}"
        print_row(f"{name}, {label}", ours, baseline_result, floor_seconds, note)


FIT = {"fit_transform": partial(fit_transform, bss.Separator)}
FITS = FIT | {"StreamingICA": partial(fit_transform, StreamingICA)}


def s1(rng):
    for kind in ("uniform", "laplace"):
        for count in (2, 4, 8, 16):
            samples, matrix = create_mixture(rng, kind, count, LONG_SAMPLE_COUNT)
            compare_speed(f"S1 {count} {kind}", samples, matrix, {"process": process})
            if kind == "uniform":
                compare_speed(
                    f"S1 {count} {kind}", samples.astype("f"), matrix, {"float32": process}
                )


def compare_wide(rng, *cases):
    for count, kind in cases:
        compare_speed(
            f"S2 {count} {kind}",
            *create_mixture(rng, kind, count, WIDE_SAMPLE_COUNT),
            {"process": process},
        )


def s2(rng):
    compare_wide(rng, *product((32, 64), ("uniform", "laplace")), (128, "uniform"))


def widest(rng):
    compare_wide(rng, (128, "laplace"), (256, "uniform"), (256, "laplace"))


def s3(rng):
    defaults = partial(FastICA, random_state=0)
    for kind in ("uniform", "laplace"):
        for length, count in ((2500, 8), (10_000, 64)):
            compare_speed(
                f"S3 {length} x {count} {kind}",
                *create_mixture(rng, kind, count, length),
                FITS,
                defaults,
            )
    for count in (2, 8):
        compare_speed(
            f"S3 {LONG_SAMPLE_COUNT} x {count} uniform",
            *create_mixture(rng, "uniform", count, LONG_SAMPLE_COUNT),
            FITS,
        )


def s4(rng):
    samples, _ = scenes.mix_sources(rng, scenes.sources(rng, ["uniform"] * 10, 20_000))
    baseline_result, baseline_unmixing = measure_time(partial(baselines.fit_published, samples))
    ours, fitted = measure_time(lambda: bss.Separator(contrast="linf").fit(samples))
    costs = (
        baselines.compute_max_abs_cost(each @ samples.T)
        for each in (fitted.components_, baseline_unmixing)
    )
    note = f"cost {' / '.join(f'{cost:.3f}' for cost in costs)}"
    print_row("S4 linf against Algorithm 1", ours, baseline_result, note=note)


def measure_call_times(samples, size, runs=3):
    """Each call's time. Every run does the same work in it, so the least leaves out the machine."""
    times = []
    for _ in range(runs):
        blocks, separator = scenes.iter_chunks(samples, size), bss.Separator()
        times.append([measure_time(partial(separator.process, block), 1)[0] for block in blocks])
    return np.min(times, axis=0)


def s5(rng):
    """In the baseline's column stands half of a block's duration."""
    streams = {
        f"8 {kind}": create_mixture(rng, kind, 8, WIDE_SAMPLE_COUNT)[0]
        for kind in ("uniform", "laplace")
    }
    streams["8 voices"] = scenes.mix_sources(
        rng, voices(8, 5, 48_000, seed=rng.integers(1 << 30)), 30
    )[0]
    cases = [(f"{name} at 48 kHz", samples, 256, 48_000) for name, samples in streams.items()]
    for name in recordings.EEGS[::3]:
        samples, _, rate = recordings.eeg(name)
        cases.append((name, samples, int(rate / 20), rate))
    for name, samples, size, rate in cases:
        times, allowed = measure_call_times(samples, size), size / rate / 2
        note = f"{(times > allowed).sum()} of {len(times)} calls take longer"
        print_row(f"S5 {name}, the longest block of {size}", times.max(), allowed, note=note)


def s6(rng):
    methods = {"process": process, "generators": generators, "separate": separate}
    methods |= {f"blocks of {size}": partial(process, size=size) for size in (32, 256, 65_536)}
    compare_speed("S6 8 uniform", *create_mixture(rng, "uniform", 8, LONG_SAMPLE_COUNT), methods)
    compare_speed(
        "S6 8 moving", *create_mixture(rng, "moving", 8, WIDE_SAMPLE_COUNT), {"process": process}
    )
    compare_speed(
        "S6 3 talkers", *create_mixture(rng, "speech", 3, LONG_SAMPLE_COUNT), {"process": process}
    )


def s10(rng):
    """The baseline is told the count, and every channel has unit variance."""
    for count, channels in ((40, 306), (8, 1024)):
        _, samples, matrix, _ = sensor_scenes.create_two_units(rng, count, channels)
        deviation = samples.std(axis=0)
        samples, matrix = samples / deviation, matrix / deviation[:, None]
        methods = FIT | {"process": process}
        compare_speed(
            f"S10 {count} in {channels}", samples, matrix, methods, partial(FASTICA, count)
        )


def s11(rng):
    """The baseline is Picard, on a copy filtered at 1 Hz."""
    for name in recordings.EEGS:
        samples, _, rate = recordings.eeg(name)
        highpass = signal.butter(4, 1, "high", fs=rate, output="sos")
        baseline_result, _ = measure_time(
            partial(baselines.fit_picard, signal.sosfiltfilt(highpass, samples, 0))
        )
        print_row(
            f"S11 {name}, fit",
            measure_time(partial(bss.Separator().fit, samples))[0],
            baseline_result,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[f"S{k}" for k in (*range(1, 7), 10, 11)])
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    loading = np.random.default_rng(0)
    for count in (2, 3, 4, 8, 16):  # so that no row pays for loading a kernel
        mixture = create_mixture(loading, "uniform", count, 100_000)[0]
        process(mixture), process(mixture.astype("f"))
    bss.Separator(contrast="linf").fit(mixture[:2000])
    print(f"Seed {options.seed}\n")
    print("| Work | ms | Baseline ms | Times faster | Times the floor | Ours / baseline |")
    print("|---|---|---|---|---|---|")
    with threadpool_limits(1):
        for name in options.parts:
            globals()[name.lower()](np.random.default_rng(options.seed))
