"""Artefact removed and neural signal retained on public EEG, beside two baselines.

    python -m benchmarks.eeg [PART ...] [--methods streambss,iclabel,asr]

The parts are the keys of `PARTS`. Each recording is cleaned in its own reference and in the
average one. An asterisk marks a recording on which no rule or constant was chosen.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import mne
import numpy as np
from threadpoolctl import threadpool_limits

import streambss as bss
from benchmarks import eeg_scenes as scenes
from benchmarks.scenes import iter_chunks

DEFAULT_DROP = "blinks", "heart", "mains"
ALL_NAMES = *DEFAULT_DROP, "eyes", "muscle", "bad-channels"
ICLABEL_CLASSES = {
    "blinks": "eye blink",
    "eyes": "eye blink",
    "heart": "heart beat",
    "mains": "line noise",
    "muscle": "muscle artifact",
}
SLEEP_MONTAGE_NAMES = "F3", "F4", "C3", "C4", "O1", "O2"


def print_row(*cells):
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts).replace('nan', '-')} |", flush=True)


def create_raw(scene):
    info = mne.create_info(list(scene.names), scene.samplerate, "eeg")
    return mne.io.RawArray(1e-6 * scene.samples.T, info)


def clean_with_streambss(scene, drop):
    bss.clean(create_raw(scene), "cleaned.npy", drop=drop, overwrite=True)
    return 1e6 * np.load("cleaned.npy")


def clean_with_iclabel(scene, drop):
    """Fit extended Picard to a copy from 1 to 100 Hz, and remove what ICLabel names.

    ICLabel needs electrode positions, so the result is NaN for a recording without them.
    """
    from mne_icalabel import label_components

    raw = create_raw(scene).set_montage("colin27_1005", match_case=False, on_missing="ignore")
    is_located = (
        np.array([np.isfinite(each["loc"][0]) for each in raw.info["chs"]]) & scene.is_scalp
    )
    if is_located.sum() < 4:
        return scene.samples * np.nan
    raw.pick(np.flatnonzero(is_located))
    filtered = raw.copy().filter(1, min(100, 0.49 * scene.samplerate))
    rank = np.linalg.matrix_rank(np.cov(filtered.get_data()), rtol=1e-9)
    options = {"ortho": False, "extended": True}
    ica = mne.preprocessing.ICA(rank, method="picard", fit_params=options, random_state=0)
    labels = label_components(filtered, ica.fit(filtered), "iclabel")["labels"]
    dropped = {ICLABEL_CLASSES.get(name) for name in drop}
    ica.apply(raw, exclude=[index for index, label in enumerate(labels) if label in dropped])
    cleaned = scene.samples.copy()
    cleaned[:, is_located] = 1e6 * raw.get_data().T
    return cleaned


def clean_with_asr(scene, _drop):
    """Subtract what meegkit's ASR removes above 1 Hz.

    Its default cutoff of 5 is used, since at 20 it leaves most blinks.
    """
    from meegkit.asr import ASR

    filtered = scene.filter_band(scene.samples[:, scene.is_scalp], 1, np.inf)
    # It needs full rank, which an average reference lacks.
    filtered += 1e-3 * filtered.std() * np.random.default_rng(0).normal(size=filtered.shape)
    asr = ASR(sfreq=scene.samplerate)
    asr.fit(filtered.T)
    windows = np.array_split(filtered, round(2 * scene.times[-1]))
    cleaned = scene.samples.copy()
    cleaned[:, scene.is_scalp] -= filtered - np.hstack([asr.transform(w.T) for w in windows]).T.real
    return cleaned


METHODS = {"streambss": clean_with_streambss, "iclabel": clean_with_iclabel, "asr": clean_with_asr}


def iter_scenes(names, max_seconds=np.inf):
    """Yield a label and the scene for each recording in each reference."""
    for name in names:
        scene = scenes.load_scene(name)
        scene = replace(scene, samples=scene.samples[scene.times < max_seconds])
        label = Path(name).stem[-14:] + "*" * (name in scenes.HELD_OUT)
        yield f"{label} own", scene
        if name != scenes.SLEEP_STUDY:  # Its channels are bipolar.
            yield f"{label} average", scene.apply_average_reference()


def match_reference(label, scene, added):
    is_average = label.endswith("average")
    return replace(scene, samples=added).apply_average_reference().samples if is_average else added


def measure_recordings(methods):
    print_row(
        *("Recording", "Method", "Blink reduction", "Change outside blinks"),
        *("Least alpha ratio", "Highest variance ratio", "CPU s"),
    )
    for clean in methods.values():  # Load the libraries.
        clean(scenes.load_scene(scenes.SEIZURE_BACKGROUND), DEFAULT_DROP)
    for label, scene in iter_scenes(scenes.ALL_RECORDINGS):
        for method, clean in methods.items():
            start_time = time.process_time()
            cleaned = clean(scene, DEFAULT_DROP)
            seconds = time.process_time() - start_time
            print_row(
                label,
                method,
                scenes.compute_blink_reduction(scene, cleaned),
                scenes.compute_change_outside_blinks(scene, cleaned),
                min(scenes.compute_alpha_ratios(scene, cleaned), default=np.nan),
                f"{np.max(cleaned.var(axis=0) / scene.samples.var(axis=0)):.3f}",
                seconds,
            )


def measure_neural_events(methods):
    print_row("Recording", "Channels", "Method", "K-complexes", "Spike and wave", "Evoked")
    rng = np.random.default_rng(0)
    for label, whole in iter_scenes(scenes.EYES_CLOSED, 60):
        for names in scenes.TEN_TWENTY_NAMES, SLEEP_MONTAGE_NAMES:
            scene = whole.pick_channels(names)
            trains = [
                match_reference(label, scene, each)
                for each in scenes.generate_neural_events(rng, scene).values()
            ]
            for method, clean in methods.items():
                fractions = [
                    scenes.compute_retained_fraction(
                        added, scene.samples + added, clean(scene.add_samples(added), ALL_NAMES[:4])
                    )
                    for added in trains
                ]
                print_row(label, len(names), method, *fractions)


def measure_n170(methods):
    print_row("Method", "Faces minus houses, uV")
    for method, clean in {"none": lambda scene, _: scene.samples, **methods}.items():
        trials = []
        for name in scenes.HEADBAND:
            scene, markers = scenes.load_scene(name), scenes.load_stimulus_markers(name)
            trials.append(scenes.compute_n170(scene, clean(scene, DEFAULT_DROP), markers))
        markers, amplitudes = np.hstack(trials)
        print_row(method, amplitudes[markers == 2].mean() - amplitudes[markers == 1].mean())


def compute_reduction(scene, clean, name, added):
    return scenes.compute_locked_reduction(scene, added, clean(scene.add_samples(added), [name]))


def measure_added_heart_and_hum(methods):
    print_row("Recording", "Method", "Heart: 1 and 3 leads, random and smooth", "Hum: 5 and 20 uV")
    for label, scene in iter_scenes(scenes.DENSE_CAPS, 60):
        rng = np.random.default_rng(1)
        hearts = [scenes.generate_heart(rng, scene, n, smooth) for n in (1, 3) for smooth in (0, 1)]
        hums = [scenes.generate_hum(rng, scene, *line) for line in ((50, 5), (60, 20))]
        for method, clean in methods.items():
            cells = [
                " ".join(f"{compute_reduction(scene, clean, name, added):.2f}" for added in signals)
                for name, signals in (("heart", hearts), ("mains", hums))
            ]
            print_row(label, method, *cells)


def measure_added_muscle_and_glances(methods):
    print_row("Recording", "Method", "Muscle", "Its error", "Alpha ratio", "Glances", "Their error")
    for label, scene in iter_scenes([*scenes.DENSE_CAPS, *scenes.EYES_CLOSED[:4]], 60):
        rng = np.random.default_rng(2)
        muscle = match_reference(label, scene, scenes.generate_muscle(rng, scene, 60))
        glances = match_reference(label, scene, scenes.generate_glances(rng, scene, 80))
        for method, clean in methods.items():
            cells = []
            for name, added in ("muscle", muscle), ("eyes", glances):
                expected, cleaned = (
                    clean(each, [name]) for each in (scene, scene.add_samples(added))
                )
                remaining = np.sum((cleaned - expected) * added) / np.sum(added**2)
                cells += [
                    1 - remaining,
                    1 - scenes.compute_error_reduction(added, cleaned, expected),
                ]
                if name == "muscle":
                    cells.append(scenes.compute_alpha_ratios(scene, cleaned).min())
            print_row(label, method, *cells)


def measure_real_hum_clenches_and_glances(methods):
    print_row(
        "Method", "Hum, dB", "Clenches, uV above 1 Hz", "From 20 to 45 Hz", "EOG that remains"
    )
    scene, montage = scenes.load_scene(scenes.OPENBCI), scenes.load_scene(scenes.SLEEP_MONTAGE)
    without_hum = replace(scene, samples=clean_with_streambss(scene, ["mains"]))
    is_clench = (abs(scene.times - 11.25) < 3) | (abs(scene.times - 83.5) < 1.5)
    (eog,) = montage.find_channels("EOG")

    def compute_eog_weights(samples):
        band = montage.filter_band(samples, 0.5, 10)[montage.times > 12]
        return np.linalg.norm(band[:, eog] @ band[:, montage.is_scalp])

    for method, clean in {"none": lambda scene, _: scene.samples, **methods}.items():
        cleaned = clean(without_hum, ["muscle"])
        print_row(
            method,
            scenes.compute_line_prominence(scene, clean(scene, DEFAULT_DROP), 60),
            *(scene.filter_band(cleaned, *band)[is_clench].std() for band in ((1, 100), (20, 45))),
            compute_eog_weights(clean(montage, ["eyes"])) / compute_eog_weights(montage.samples),
        )


def measure_bad_channels(_methods):
    faults = "flat", "railed", "noisy", "popping", "NaN"
    print_row("Recording", "Channel", *(f"{each}: all, part" for each in faults), "Others changed")
    rng = np.random.default_rng(3)
    for name in (*scenes.DENSE_CAPS, *scenes.EYES_CLOSED[:4]):
        label, scene = next(iter_scenes([name], 60))
        (channel,), length = (
            scene.find_channels(rng.choice(["F3", "C4", "Pz", "O1"])),
            len(scene.samples),
        )
        cells, is_changed = [], np.zeros(len(scene.names), bool)
        for fault in faults:
            correlations = []
            for rows in slice(None), slice(length // 3, 2 * length // 3):
                faulty = scenes.inject_fault(rng, scene, channel, fault, rows)
                cleaned = clean_with_streambss(faulty, ["bad-channels"])
                correlations.append(
                    np.corrcoef(cleaned[rows, channel], scene.samples[rows, channel])[0, 1]
                )
                is_changed |= ~np.isclose(cleaned, scene.samples, atol=1e-6).all(axis=0)
            cells.append("{:.2f} {:.2f}".format(*correlations))
        is_changed[channel] = False
        print_row(
            label, scene.names[channel], *cells, " ".join(np.compress(is_changed, scene.names))
        )


def measure_false_detections(_methods):
    print_row("Recording with random phases", "Detected")
    rng = np.random.default_rng(4)
    for label, scene in iter_scenes(scenes.ALL_RECORDINGS, 60):
        if label.endswith("own"):
            scene = replace(scene, samples=scene.filter_band(scene.samples, 0.5, np.inf))
            recording = bss.read(create_raw(scenes.randomize_phases(rng, scene)))
            print_row(
                label,
                " ".join(each.name for each in bss.artifacts.find(recording, names=ALL_NAMES)),
            )


def measure_live(_methods):
    """Feed a minute in real time, 16 blocks a second. A call lasts until the next block is read."""
    print_row("Recording", "Drop", "Blink reduction from 30 s", "Median and longest call, ms")
    for name, drop in (scenes.DENSE_CAPS[2], ["blinks"]), (scenes.DENSE_CAPS[1], ALL_NAMES):
        scene, durations = scenes.load_scene(name), []

        def iter_paced_blocks(scene=scene, durations=durations):
            for block in iter_chunks(scene.samples, round(scene.samplerate / 16)):
                start_time = time.perf_counter()
                yield block
                durations.append(time.perf_counter() - start_time)
                time.sleep(max(1 / 16 - durations[-1], 0))

        blocks = bss.artifacts.remove(
            iter_paced_blocks(), drop, samplerate=scene.samplerate, channel_names=scene.names
        )
        reduction = scenes.compute_blink_reduction(
            scene, np.concatenate(list(blocks)), 30 * scene.samplerate
        )
        # The first call configures the stream.
        print_row(name, ",".join(drop), reduction, *1000 * np.quantile(durations[1:], [0.5, 1]))


def measure_memory(_methods):
    print_row("An hour of 64 channels at 256 Hz", "CPU s", "Peak MB")
    minute = create_raw(scenes.load_scene(scenes.DENSE_CAPS[0])).resample(256)
    mne.concatenate_raws([minute.copy() for _ in range(60)]).set_annotations(None).export(
        "hour.edf"
    )
    program = (
        "import re, sys, time, streambss as bss;"
        "bss.clean('hour.edf', 'out.edf', drop=sys.argv[1:], overwrite=True);"
        "peak_kb = re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1];"
        "print(time.process_time(), int(peak_kb) / 1024)"
    )
    for drop in DEFAULT_DROP, ALL_NAMES:
        output = subprocess.check_output([sys.executable, "-W", "ignore", "-c", program, *drop])
        print_row(",".join(drop), *map(float, output.split()))


PARTS = {
    "recordings": measure_recordings,
    "neural": measure_neural_events,
    "n170": measure_n170,
    "heart-hum": measure_added_heart_and_hum,
    "muscle-eyes": measure_added_muscle_and_glances,
    "real": measure_real_hum_clenches_and_glances,
    "bad-channels": measure_bad_channels,
    "false": measure_false_detections,
    "live": measure_live,
    "memory": measure_memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parser.add_argument("--methods", default=",".join(METHODS))
    arguments = parser.parse_args()
    methods = {name: METHODS[name] for name in arguments.methods.split(",")}
    warnings.simplefilter("ignore")
    mne.set_log_level("error")
    with threadpool_limits(1), tempfile.TemporaryDirectory() as directory, chdir(directory):
        for part in arguments.parts or PARTS:
            PARTS[part](methods)


if __name__ == "__main__":
    main()
