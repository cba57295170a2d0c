"""Random instantaneous mixtures: accuracy against FastICA, and calibration of the diagnostics.

python -m benchmarks.sweep [--seed N] [--scenes 1200]
"""

import argparse
import secrets
import warnings
from typing import NamedTuple

import numpy as np
from scipy import signal
from scipy.optimize import linear_sum_assignment
from sklearn.decomposition import FastICA

import streambss as bss


def draw_phase(rng, length):
    """Return the phase of an oscillation with a period of 8 to `length` / 12 samples."""
    period = np.exp(rng.uniform(np.log(8), np.log(length / 12)))
    return 2 * np.pi * (np.arange(length) / period + rng.random())


def draw_events(rng, length, count):
    """Return `count` positive impulses at random times."""
    return np.bincount(rng.integers(length, size=count), rng.uniform(0.3, 1, count), length)


def apply_decay(samples, pole):
    return signal.lfilter([1], [1, -pole], samples)


def draw_resonance(rng, length):
    radius, frequency = rng.uniform(0.9, 0.99), rng.uniform(0.1, 2.5)
    poles = [1, -2 * radius * np.cos(frequency), radius**2]
    return signal.lfilter([1], poles, rng.laplace(size=length))


FAST_SOURCES = {
    "uniform": lambda rng, n: rng.random(n),
    "laplace": lambda rng, n: rng.laplace(size=n),
    "beta": lambda rng, n: rng.beta(rng.uniform(0.3, 2), rng.uniform(0.3, 2), n),
    "rayleigh": lambda rng, n: rng.rayleigh(size=n),
    "pareto": lambda rng, n: rng.pareto(3.5, n),
    "rectified": lambda rng, n: rng.normal(size=n).clip(0),
    "trimodal": lambda rng, n: rng.integers(3, size=n) + 0.15 * rng.normal(size=n),
    "held symbols": lambda rng, n: rng.integers(4, size=n).repeat(rng.integers(2, 12))[:n],
    "telegraph": lambda rng, n: np.cumsum(rng.random(n) < rng.uniform(0.01, 0.1)) % 2,
    "shot noise": lambda rng, n: apply_decay(draw_events(rng, n, n // 100), rng.uniform(0.7, 0.97)),
    "pulse train": lambda rng, n: signal.square(draw_phase(rng, n), rng.uniform(0.1, 0.4)),
    "triangle": lambda rng, n: signal.sawtooth(draw_phase(rng, n), 0.5),
    "AM": lambda rng, n: np.sin(draw_phase(rng, n)) * (1.1 + np.sin(draw_phase(rng, n) / 4)),
    "FM": lambda rng, n: np.sin(draw_phase(rng, n) + 0.1 * rng.normal(size=n).cumsum()),
    "resonance": draw_resonance,
    "volatility": lambda rng, n: (
        rng.normal(size=n) * np.exp(0.12 * apply_decay(rng.normal(size=n), 0.98))
    ),
    "gated": lambda rng, n: rng.uniform(-1, 1, n) * (np.sin(draw_phase(rng, n) / 4) > 0),
    "blinks": lambda rng, n: np.convolve(draw_events(rng, n, 12), np.hanning(n // 100), "same"),
}
# Two slow sources have a large sample correlation, so a scene contains one at most.
SLOW_SOURCES = {
    "parabola": lambda rng, n: (np.linspace(0, 1, n) - rng.random()) ** 2,
    "sigmoid": lambda rng, n: np.tanh(rng.uniform(3, 30) * (np.linspace(0, 1, n) - rng.random())),
    "staircase": lambda rng, n: draw_events(rng, n, 5).cumsum(),
    "bump": lambda rng, n: np.exp(-50 * (np.linspace(0, 1, n) - rng.random()) ** 2),
    "wander": lambda rng, n: apply_decay(rng.normal(size=n), 1 - 5 / n),
}
DEFECTS = ("none", "none", "none", "offset", "zero row", "quantized", "shuffled", "units")


def generate_scene(rng, max_sample_count=60_000):
    """Return a mixture of 2 to 10 channels, its standardized sources, and a description."""
    channel_count = rng.integers(2, 11)
    length = int(np.exp(rng.uniform(np.log(2000), np.log(max_sample_count))))
    source_count = max(channel_count - rng.choice([0, 0, 0, 0, 1, 3]), 2)
    names = rng.choice(list(FAST_SOURCES), source_count).tolist()
    if rng.random() < 0.3:
        names[0] = rng.choice(list(SLOW_SOURCES))
    generators = FAST_SOURCES | SLOW_SOURCES
    sources = np.column_stack([generators[name](rng, length) for name in names]).astype(float)
    sources = (sources - sources.mean(axis=0)) / sources.std(axis=0)
    mixture = sources @ rng.normal(size=(source_count, channel_count))
    snr_db, defect = rng.choice([20, 30, 40, 60]), rng.choice(DEFECTS)
    mixture += 10 ** (-snr_db / 20) * mixture.std() * rng.normal(size=mixture.shape)
    match defect:
        case "offset" | "zero row":
            mixture += rng.normal(0, 100, channel_count)
            mixture[0] *= defect == "offset"
        case "quantized":
            mixture = np.rint(2048 + 25 * mixture)
        case "shuffled":
            order = rng.permutation(length)
            mixture, sources = mixture[order], sources[order]
        case "units":
            mixture *= 10 ** rng.uniform(-3, 3, channel_count)
    return mixture, sources, f"{length} x {channel_count}, {snr_db} dB, {defect}: {names}"


def measure_outputs(sources, outputs):
    """Return each source's SINR in its own output, and each output's interference, in dB."""
    sources, outputs = sources - sources.mean(axis=0), outputs - outputs.mean(axis=0)
    correlations = sources.T @ outputs / len(outputs) / sources.std(axis=0)[:, None]
    explained = np.square(correlations / outputs.std(axis=0)).clip(1e-12, 1 - 1e-12)
    pairs = linear_sum_assignment(explained, maximize=True)
    sinr_db = np.full(len(explained), -20.0)  # for a source with no output
    sinr_db[pairs[0]] = (10 * np.log10(explained[pairs] / (1 - explained[pairs]))).clip(-20)
    powers = np.square(np.linalg.lstsq(sources, outputs)[0])
    return sinr_db, 10 * np.log10(powers.sum(axis=0) / powers.max(axis=0) - 1 + 1e-15)


class SceneResult(NamedTuple):
    deficit_db: float  # FastICA's mean SINR minus ours
    interference_db: np.ndarray  # the true value in each live output
    is_settled: np.ndarray


def evaluate_scene(mixture, sources):
    """Return the `SceneResult`s of `fit` and of one pass. The first row is not scored.

    FastICA is told the source count, and is given standardized channels without the first row.
    """
    scored, sources = mixture[1:], sources[1:]
    baseline = FastICA(sources.shape[1], random_state=0).fit_transform(scored / scored.std(axis=0))
    baseline_db = measure_outputs(sources, baseline)[0].mean()
    results = []
    for separator in bss.Separator().fit(mixture), bss.Separator().partial_fit(mixture):
        is_live = [output.live for output in separator.diagnostics_]
        sinr_db, interference_db = measure_outputs(sources, separator.transform(scored)[:, is_live])
        is_settled = np.array([output.settled for output in separator.diagnostics_])[is_live]
        results.append(SceneResult(baseline_db - sinr_db.mean(), interference_db, is_settled))
    return results


def summarize_results(results):
    """Return the figures of a sequence of `SceneResult`s, by name."""
    deficits_db = np.array([result.deficit_db for result in results])
    interference_db = np.concatenate([result.interference_db for result in results])
    is_settled = np.concatenate([result.is_settled for result in results])
    return {
        "Scenes 3 dB or more behind FastICA (%)": 100 * np.mean(deficits_db >= 3),
        "Mean lead in SINR (dB)": -deficits_db.mean(),
        "Settled outputs above -10 dB (%)": 100 * np.mean(interference_db[is_settled] > -10),
        "Unsettled outputs below -20 dB (%)": 100 * np.mean(~is_settled[interference_db < -20]),
    }


def run_sweep(seed, scene_count, max_sample_count=60_000):
    """Return the figures of `fit` and of one pass."""
    rngs = (np.random.default_rng([seed, index]) for index in range(scene_count))
    with warnings.catch_warnings(action="ignore"):
        results = [evaluate_scene(*generate_scene(rng, max_sample_count)[:2]) for rng in rngs]
    return [summarize_results(column) for column in zip(*results, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--scenes", type=int, default=1200)
    options = parser.parse_args()
    print(f"Seed {options.seed}\n\n| Figure | `fit` | One pass |\n|---|---|---|")
    fitted, streamed = run_sweep(options.seed, options.scenes)
    for name, value in fitted.items():
        print(f"| {name} | {value:.1f} | {streamed[name]:.1f} |")
