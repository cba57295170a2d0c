"""The accuracy table: default settings beside the better of FastICA and Picard, on fresh seeds.

python -m benchmarks.accuracy [--seed N] [--seeds 5] [A1 A2 ...]
"""

import argparse
import secrets
from functools import partial
from itertools import combinations

import numpy as np
from scipy import signal

import streambss as bss
from benchmarks import baselines, recordings, scenes
from streambss.metrics import isi, isi_per_output


def fit_one_pass(samples, **settings):
    separator = bss.Separator(**settings)
    for block in scenes.iter_chunks(samples):
        separator.process(block)
    return separator


def print_row(scene, ours, baseline, note=""):
    print(f"| {scene} | {ours} | {baseline} | {note} |", flush=True)


def compute_baseline_isi(samples, matrix, n_sources=None):
    return min(
        isi(baseline(samples, n_sources) @ matrix)
        for baseline in (baselines.fit_fastica, baselines.fit_picard)
    )


def compare_methods(scene, rngs, create_scene, baseline=compute_baseline_isi, **settings):
    """One row of median ISI. `create_scene(rng)` gives samples and their mixing matrix."""
    ours, baseline_result = [], []
    for rng in rngs():
        samples, matrix = create_scene(rng)
        ours.append(isi_per_output(fit_one_pass(samples, **settings).components_ @ matrix))
        baseline_result.append(baseline(samples, matrix) if baseline else np.nan)
    means = [each.mean() for each in ours]
    note = f"worst seed {max(means):.1f}, worst output {max(map(max, ours)):.1f}"
    print_row(
        scene,
        f"{np.median(means):.1f}",
        f"{np.median(baseline_result):.1f}" if baseline else "",
        note,
    )


def create_mixture(kind, count, snr, rng, length=200_000):
    return scenes.mix_sources(rng, scenes.sources(rng, [kind] * count, length), snr)


def compare_bounded(name, snr, rngs):
    for kind in ("uniform", "pam"):
        for count in (4, 16):
            noise = f"{snr} dB SNR" if snr else "no noise"
            compare_methods(
                f"{name} {count} {kind}, {noise}", rngs, partial(create_mixture, kind, count, snr)
            )


def a1(rngs):
    compare_bounded("A1", None, rngs)


def a2(rngs):
    compare_bounded("A2", 30, rngs)
    longer = partial(create_mixture, "uniform", 4, 30, length=2_000_000)
    compare_methods("A2 4 uniform, ten times the samples", rngs, longer, None)


def compute_sinr(unmixing, matrix, noise_power):
    power = (unmixing @ matrix) ** 2
    noise = noise_power * (unmixing**2).sum(axis=1)
    return 10 * np.log10(power.max(axis=1) / (power.sum(axis=1) - power.max(axis=1) + noise)).mean()


def a3(rngs):
    cases = [(k, snr, False) for snr in (20, 10) for k in ("uniform", "pam")]
    for kind, snr, gaussian in [*cases, ("uniform", 30, True), ("uniform", 20, True)]:
        figures = []
        for rng in rngs():
            matrix = rng.standard_normal((8, 8)) if gaussian else scenes.mixing_matrix(rng, 8)
            clean = scenes.sources(rng, [kind] * 8, 200_000) @ matrix.T
            samples, power = (
                scenes.add_noise(rng, clean, snr),
                clean.var(0).mean() / 10 ** (snr / 10),
            )
            best = matrix.T @ np.linalg.inv(matrix @ matrix.T + power * np.eye(8))
            matrices = (
                fit_one_pass(samples).components_,
                baselines.fit_fastica(samples),
                baselines.fit_picard(samples),
                best,
            )
            ours, *baseline_result, bound = (compute_sinr(each, matrix, power) for each in matrices)
            figures.append((ours, max(baseline_result), bound))
        ours, baseline_result, bound = np.mean(figures, axis=0)
        scene = f"A3 SINR, 8 {kind}, {snr} dB SNR{', Gaussian matrix' * gaussian}"
        print_row(scene, f"{ours:.2f}", f"{baseline_result:.2f}", f"best linear filter {bound:.2f}")


def a4(rngs):
    def create_scene(rng):
        return scenes.mix_sources(rng, scenes.correlated_uniform(rng, 5, 100_000, 0.5), 30)

    compare_methods("A4 5 correlated uniform, 30 dB SNR", rngs, create_scene)


def a5(rngs):
    talkers = scenes.talkers()
    compare_methods("A5 3 talkers", rngs, lambda rng: scenes.mix_sources(rng, talkers))


def a6(rngs):
    talkers = scenes.talkers(200_000)

    def create_scene(rng):
        others = scenes.sources(rng, ["uniform", "sine", "laplace", "skewed", "gaussian"], 200_000)
        return scenes.mix_sources(rng, np.column_stack([others, talkers[:, rng.integers(3)]]))

    compare_methods("A6 six kinds together", rngs, create_scene)


def a7(rngs):
    rng, figures = next(rngs()), []
    for size in (2, 3, 4):
        for names in combinations(scenes.PHOTOGRAPHS, size):
            samples, matrix = scenes.mix_sources(rng, scenes.standardise(scenes.photographs(names)))
            ours = isi(bss.Separator().fit(samples).components_ @ matrix)
            figures.append((ours, compute_baseline_isi(samples, matrix)))
    ours, baseline_result = np.transpose(figures)
    leads = baseline_result - ours
    note = f"median lead {np.median(leads):.1f}, least lead {leads.min():.1f}"
    print_row(
        "A7 25 sets of photographs",
        f"{np.median(ours):.1f}",
        f"{np.median(baseline_result):.1f}",
        note,
    )


def a8(rngs):
    for kind in ("uniform", "laplace"):
        counts = []

        def create_scene(rng, kind=kind):
            matrix = scenes.mixing_matrix(rng, 144) * np.where(np.arange(144) < 20, 1, 0.01)
            return scenes.sources(rng, [kind] * 144, 50_000) @ matrix.T, matrix[:, :20]

        def baseline(samples, matrix, counts=counts):
            counts.append(fit_one_pass(samples, n_sources="auto").n_sources_)
            return compute_baseline_isi(samples, matrix, 20)

        compare_methods(
            f"A8 20 strong of 144, {kind}", rngs, create_scene, baseline, n_sources="auto"
        )
        print_row("A8 sources found", ", ".join(map(str, counts)), "told 20")


def a9(rngs):
    figures, length = [], 480_000
    for rng in rngs():
        samples, matrix_at = scenes.turning(rng, length)
        separator, ends = bss.Separator(), range(1024, length + 1, 1024)
        matrices = [separator.partial_fit(samples[end - 1024 : end]).components_ for end in ends]
        # Each matrix is scored on the block that it would separate, after the first 40,000 samples.
        transfers = [w @ matrix_at(end + 512) for w, end in zip(matrices, ends, strict=True)][39:]
        permutations = {
            tuple(np.rint(t / np.abs(t).max(1, keepdims=True)).ravel() + 0) for t in transfers
        }
        baseline_result = min(
            np.mean(
                [
                    isi(baselines.fit_fastica(samples[e - n : e]) @ matrix_at(e + 512))
                    for e in ends[39::16]
                ]
            )
            for n in (2048, 4096, 6144, 8192, 12288, 16384, 32768)
        )
        figures.append(
            (np.mean([isi(t) for t in transfers]), baseline_result, len(permutations) - 1)
        )
    ours, baseline_result, swaps = np.transpose(figures)
    note = f"worst seed {ours.max():.1f}, {swaps.sum():.0f} swaps or flips"
    print_row(
        "A9 turning mixture", f"{np.median(ours):.1f}", f"{np.median(baseline_result):.1f}", note
    )


def a10(rngs):
    for name, history in ("a jump", (60_000, 200_000)), ("a late jump", (400_000, 600_000)):
        delays = []
        for rng in rngs(40):
            separator = fit_one_pass(
                create_mixture("uniform", 4, 40, rng, rng.integers(*history))[0]
            )
            samples, matrix = create_mixture("uniform", 4, 40, rng, 30_000)
            blocks = scenes.iter_chunks(samples, 100)
            trace = [isi(separator.partial_fit(block).components_ @ matrix) for block in blocks]
            delays.append(100 * (np.flatnonzero(np.array(trace) > -25)[-1] + 2))
        median = f"{np.median(delays):.0f}"
        print_row(f"A10 samples to recover from {name}", median, "", f"worst {max(delays)}")


def a11(rngs):
    for kind in ("uniform", "pam", "laplace", "skewed", "sine"):
        mixtures = (create_mixture(kind, 4, None, rng, 4000) for rng in rngs(100))
        figures = np.array([isi(fit_one_pass(x).components_ @ matrix) for x, matrix in mixtures])
        note = f"{(figures < -15).sum()} of 100 under -15, worst {figures.max():.1f}"
        print_row(f"A11 4 {kind} at sample 4,000", f"{np.median(figures):.1f}", "", note)


def a12(rngs):
    def create_scene(count, rng):
        samples, matrix = create_mixture("uniform", count, 30, rng)
        hit = rng.choice(len(samples), len(samples) // 10_000, replace=False)
        samples[hit] = 100 * samples.std() * rng.standard_normal((len(hit), count))
        return samples, matrix

    for count in (4, 16):
        compare_methods(
            f"A12 {count} uniform with clicks", rngs, partial(create_scene, count), None
        )


def a13(rngs):
    leads = recordings.ecg()
    found = [
        sorted(filter(None, map(recordings.regular_beats, (leads @ unmixing.T).T)))
        for unmixing in (bss.Separator().fit(leads).components_, baselines.fit_fastica(leads))
    ]
    print_row("A13 outputs with regular beats", *(", ".join(map(str, beats)) for beats in found))


def a14(rngs):
    samples, names, rate = recordings.eeg()
    samples = signal.sosfiltfilt(signal.butter(4, 1, "highpass", fs=rate, output="sos"), samples, 0)
    baseline_result = samples @ baselines.fit_picard(samples).T
    blink = baseline_result[
        :, recordings.likeness(baseline_result, samples[:, names.index("Fp1")]).argmax()
    ]
    best = recordings.likeness(bss.Separator().fit_transform(samples), blink).max()
    print_row("A14 correlation with Picard's blink", f"{best:.3f}", "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", default=[f"A{k}" for k in range(1, 15)])
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    print(f"Seed {options.seed}\n\n| Scene | streambss | Baseline | |\n|---|---|---|---|")

    def create_rngs(count=options.seeds):
        return (np.random.default_rng([options.seed, k]) for k in range(count))

    for name in options.scenes:
        globals()[name.lower()](create_rngs)
