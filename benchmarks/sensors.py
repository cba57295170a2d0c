"""The table for sensors as they come: `fit` and one pass with no settings, beside the baselines.

python -m benchmarks.sensors [--seed N] [--seeds 5] [N1 N2 ...]
"""

import argparse
import secrets
import warnings
from functools import partial

import numpy as np
from scipy import signal

import streambss as bss
from benchmarks import baselines, recordings, sensor_scenes
from benchmarks.accuracy import fit_one_pass
from streambss.metrics import isi, si_sdr


def fit_both_ways(samples):
    return bss.Separator().fit(samples), fit_one_pass(samples)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compute_scene_isi(scene, unmixing):
    return isi(unmixing @ scene.matrix)


def compute_worst_si_sdr(scene, unmixing):
    """The worst source's, on the good rows."""
    outputs = scene.samples[scene.good] @ unmixing[unmixing.any(axis=1)].T
    if outputs.shape[1] < scene.sources.shape[1]:
        return -np.inf
    return si_sdr(scene.sources[scene.good], outputs).min()


def fit_informed_fastica(scene):
    return baselines.fit_fastica(scene.samples[scene.good], scene.sources.shape[1])


def compare_methods(name, rngs, create_scene, score, baseline=fit_informed_fastica):
    """A row of medians, with the worst seed in brackets."""
    figures, counts = [], set()
    for rng in rngs():
        scene = create_scene(rng)
        ours = fit_both_ways(scene.samples)
        figures.append([score(scene, w) for w in (*(s.components_ for s in ours), baseline(scene))])
        counts |= {each.n_sources_ for each in ours}
    worst = np.max(figures, axis=0) if score is compute_scene_isi else np.min(figures, axis=0)
    cells = (f"{a:.1f} ({b:.1f})" for a, b in zip(np.median(figures, axis=0), worst, strict=True))
    print_row(name, *cells, f"outputs: {', '.join(map(str, sorted(counts)))}")


def n1(rngs):
    for count in (4, 8):
        create_scene = partial(sensor_scenes.create_resonances, count=count)
        compare_methods(
            f"N1 {count} resonances, ISI",
            rngs,
            create_scene,
            compute_scene_isi,
            lambda s: baselines.fit_sobi(s.samples),
        )


def n2(rngs):
    def on_differences(scene):
        return baselines.fit_fastica(np.diff(scene.samples, axis=0))

    for kind in ("walk", "steps", "ramp"):
        for size in (5, 30):
            create_scene = partial(sensor_scenes.create_drift, kind=kind, size=size)
            compare_methods(
                f"N2 {kind} of {size} times, ISI",
                rngs,
                create_scene,
                compute_scene_isi,
                on_differences,
            )


def n3(rngs):
    for name in recordings.EEGS:
        samples, names, rate = recordings.eeg(name)
        filtered = signal.sosfiltfilt(
            signal.butter(4, 1, "high", fs=rate, output="sos"), samples, 0
        )
        raw, clean = np.array_split(samples, 2), np.array_split(filtered, 2)
        matrices = [
            *zip(*([s.components_ for s in fit_both_ways(half)] for half in raw), strict=True)
        ]
        matrices.append([baselines.fit_picard(half) for half in clean])
        print_row(f"N3 {name}", *(format_eeg_figures(pair, clean, names) for pair in matrices), "")


def format_eeg_figures(matrices, halves, names):
    """Return the held-out bits, repeated outputs, blink fraction and dipole count, as text."""
    matrices = [unmixing[unmixing.any(axis=1)] for unmixing in matrices]
    bits = np.mean([recordings.information_removed(matrices[k], halves[1 - k]) for k in (0, 1)])
    whole = np.vstack(halves)
    correlations = np.abs(np.corrcoef(matrices[0] @ whole.T, matrices[1] @ whole.T))
    repeats = (correlations[: len(matrices[0]), len(matrices[0]) :].max(axis=1) > 0.9).sum()
    pairs = list(zip(matrices, halves, strict=True))
    blink = np.mean([recordings.blink_share(*pair, names) for pair in pairs])
    dipolar = np.mean([recordings.dipolar_maps(*pair, names) for pair in pairs])
    return f"{bits:.2f} bits, {repeats} repeat, blink {blink:.2f}, {dipolar:g} dipolar"


def n4(rngs):
    leads, beats = recordings.abdominal()
    matrices = [
        s.components_
        for s in (bss.Separator(gaps="keep").fit(leads), fit_one_pass(leads, gaps="keep"))
    ]
    leads = np.nan_to_num(leads)
    band = signal.sosfiltfilt(signal.butter(2, [5, 80], "band", fs=1000, output="sos"), leads, 0)
    matrices.append(baselines.fit_fastica(band))
    best = (max(recordings.beat_f1(trace, beats) for trace in w @ leads.T) for w in matrices)
    print_row("N4 foetal beats, F1", *(f"{each:.2f}" for each in best), "")


def n5(rngs):
    for name in ("pause", "dropouts", "spikes", "transient"):
        compare_methods(
            f"N5 {name}, SI-SDR",
            rngs,
            getattr(sensor_scenes, f"create_{name}"),
            compute_worst_si_sdr,
        )


def n6(rngs):
    outputs = (bss.Separator().process(sensor_scenes.create_onset(rng).samples) for rng in rngs(20))
    print_row(
        "N6 the largest output", "", f"{max(np.abs(each).max() for each in outputs):.1f}", "", ""
    )


def n7(rngs):
    for correlation in (0.2, 0.5, 0.7):
        create_scene = partial(sensor_scenes.create_dependent, correlation=correlation)
        compare_methods(
            f"N7 correlation {correlation}, SI-SDR", rngs, create_scene, compute_worst_si_sdr
        )


def n8(rngs):
    def in_own_units(scene):
        deviation = scene.samples.std(axis=0)
        return fit_informed_fastica(scene._replace(samples=scene.samples / deviation)) / deviation

    compare_methods(
        "N8 rounded average reference, SI-SDR",
        rngs,
        sensor_scenes.create_average_reference,
        compute_worst_si_sdr,
    )
    compare_methods(
        "N8 40 in 306, SI-SDR",
        partial(rngs, 2),
        sensor_scenes.create_two_units,
        compute_worst_si_sdr,
        in_own_units,
    )


def n11(rngs):
    makers = {
        f"5 {kind} in 3 channels": partial(sensor_scenes.create_underdetermined, kind=kind)
        for kind in ("laplace", "uniform", "voices")
    }
    makers["4 voices in a stereo mix"] = partial(
        sensor_scenes.create_underdetermined, kind="voices", count=4, channels=2
    )
    makers["a shared part"] = sensor_scenes.create_shared_part
    for name, create_scene in makers.items():
        named = [
            [
                "more sources than" in " ".join(s.problems_)
                for s in fit_both_ways(create_scene(rng).samples)
            ]
            for rng in rngs()
        ]
        print_row(
            f"N11 {name}: the cause is named",
            *(f"{k} of {len(named)}" for k in np.sum(named, 0)),
            "",
            "",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[f"N{k}" for k in (*range(1, 9), 11)])
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(
        f"Seed {options.seed}\n\n| Scene | `fit` | One pass | Baseline | |\n|---|---|---|---|---|"
    )

    def create_rngs(count=options.seeds):
        return (np.random.default_rng([options.seed, k]) for k in range(count))

    for name in options.rows:
        globals()[name.lower()](create_rngs)
