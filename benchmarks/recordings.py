"""The public ECG and EEG recordings, and what to look for in their sources."""

from functools import cache

import numpy as np
from scipy import linalg, signal, stats

from benchmarks.scenes import get_data_directory

EEGS = ("S001R01", "S002R01", "S003R01", "eeglab_data")


def ecg():
    """Eight leads on a pregnant woman, 10 s at 250 Hz (DaISy, KU Leuven)."""
    return np.loadtxt(get_data_directory() / "ecg/foetal_ecg_2500.dat")[:, 1:]


def abdominal():
    """Four abdominal leads, 60 s at 1 kHz, and the foetal beats that the challenge's annotators
    marked (PhysioNet/CinC Challenge 2013)."""
    folder = get_data_directory() / "ecg"
    leads = np.genfromtxt(folder / "a64.csv", delimiter=",", skip_header=2)[:, 1:]
    return leads, np.loadtxt(folder / "a64.fqrs.txt")


def eeg(name="S001R01"):
    """Samples in microvolts, channel names and rate of one of `EEGS` (PhysioNet; EEGLAB)."""
    folder = get_data_directory() / "eeg"
    if name == "eeglab_data":
        names = [
            line.split()[-1] for line in (folder / "eeglab_chan32.locs").read_text().splitlines()
        ]
        samples = np.fromfile(folder / f"{name}.fdt", "<f4").reshape(-1, len(names))
        return samples.astype(float), [each.strip(".") for each in names], 128
    import pyedflib

    with pyedflib.EdfReader(str(folder / f"{name}.edf")) as file:
        samples = np.column_stack([file.readSignal(k) for k in range(file.signals_in_file)])
        names = [name.strip(".") for name in file.getSignalLabels()]
        return samples, names, file.getSampleFrequency(0)


def information_removed(unmixing, samples):
    """By how many bits a sample the outputs share less information than the channels do."""
    before, after = (
        stats.differential_entropy(x, axis=0).sum() for x in (samples, samples @ unmixing.T)
    )
    if len(unmixing) < samples.shape[1]:  # count the directions that were left out as they are
        left = linalg.null_space(unmixing @ np.cov(samples.T)).T
        return information_removed(np.vstack([unmixing, left]), samples)
    return (before - after + np.linalg.slogdet(unmixing)[1]) / np.log(2)


def patterns(unmixing, samples):
    """Each output's weight in each channel, at unit variance."""
    return np.linalg.pinv(unmixing) * (samples @ unmixing.T).std(axis=0)


def blink_share(unmixing, samples, names):
    """The largest share of the frontmost channel's tallest 2% that one output holds."""
    channel = [name.lower() for name in names].index("fp1" if "Fp1" in names else "fpz")
    tall = samples[samples[:, channel] > np.quantile(samples[:, channel], 0.98)]
    parts = tall @ unmixing.T * np.linalg.pinv(unmixing)[channel]
    return 1 - np.abs(tall[:, [channel]] - parts).mean(axis=0).min() / tall[:, channel].mean()


@cache
def _lead_fields(names):
    """The rows of the channels with standard names, and a basis for a dipole at each grid point."""
    import mne

    montage = mne.channels.make_standard_montage("standard_1005")
    known = {name.lower(): name for name in montage.ch_names}
    rows = [k for k, name in enumerate(names) if name.lower() in known]
    info = mne.create_info([known[names[k].lower()] for k in rows], 100, "eeg").set_montage(montage)
    with mne.use_log_level("error"):
        head = mne.make_sphere_model("auto", "auto", info)
        grid = mne.setup_volume_source_space(sphere=head, pos=8.0)
        fields = mne.make_forward_solution(info, None, grid, head)["sol"]["data"]
    fields = (fields - fields.mean(axis=0)).reshape(len(rows), -1, 3).transpose(1, 0, 2)
    return rows, np.linalg.qr(fields[np.isfinite(fields).all(axis=(1, 2))])[0]


def dipolar_maps(unmixing, samples, names):
    """The number of scalp maps of which one dipole in a spherical head explains 90%."""
    rows, bases = _lead_fields(tuple(names))
    maps = patterns(unmixing, samples)[rows]
    maps -= maps.mean(axis=0)
    explained = np.square(bases.mT @ maps).sum(axis=1).max(axis=0) / np.square(maps).sum(axis=0)
    return int((explained > 0.9).sum())


def beat_f1(trace, beats):
    """The F1 score of a 1 kHz trace's peaks against marked beats, within 50 ms."""
    band = signal.sosfiltfilt(signal.butter(2, [10, 60], "band", fs=1000, output="sos"), trace)
    scores = []
    for upright in (band, -band):
        peaks, _ = signal.find_peaks(upright, height=np.quantile(upright, 0.99) / 2, distance=280)
        found = (np.abs(peaks[:, None] - beats).min(axis=0, initial=np.inf) <= 50).sum()
        scores.append(2 * found / (len(peaks) + len(beats)))
    return max(scores)


def regular_beats(trace):
    """The number of tall peaks in a 250 Hz trace if they are evenly spaced, or else 0."""
    size = np.abs(trace - np.median(trace))
    peaks, _ = signal.find_peaks(size, height=0.5 * np.quantile(size, 0.999), distance=60)
    gaps = np.diff(peaks)
    return len(peaks) if len(gaps) > 5 and gaps.std() < 0.1 * gaps.mean() else 0


def likeness(columns, trace):
    """The absolute correlation of each column with a trace."""
    return np.abs(np.corrcoef(trace, columns.T)[0, 1:])
