"""Public EEG recordings, signals to add to them, and measures of what cleaning removes.

Samples have shape (samples, channels) and are in microvolts.
"""

import re
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import io, signal

import streambss as bss
from benchmarks.scenes import get_data_directory

DENSE_CAPS = "S001R01.edf", "S002R01.edf", "S003R01.edf", "eeglab_data.set"
EYES_CLOSED = tuple(
    f"arithmetic/Subject{name}.edf" for name in ("00_2", "01_2", "02_1", "07_1", "08_1", "14_2")
)
HEADBAND = tuple(
    f"muse/data_2017-09-13-15.{time}.csv"
    for time in ("30.01", "32.50", "35.26", "40.17", "42.33", "45.08")
)
OPENBCI = "OpenBCI_GUI-v6-blinks-jawClench-alpha.txt"
SLEEP_STUDY, SLEEP_MONTAGE = "sleep/short_psg.edf", "multiple_annotation_chans.bdf"
SEIZURE, SEIZURE_BACKGROUND = "EEG_absence.txt", "EEG_background.txt"
ALL_RECORDINGS = (
    *(*DENSE_CAPS, "testdata.nedf", *EYES_CLOSED, *HEADBAND),
    *(OPENBCI, SLEEP_STUDY, SLEEP_MONTAGE, SEIZURE, SEIZURE_BACKGROUND),
)
# No rule or constant was chosen on these.
HELD_OUT = {"testdata.nedf", EYES_CLOSED[3], *HEADBAND[3:]}
NON_SCALP_PATTERN = re.compile(r"ECG|EKG|EOG|EMG|AUX|A2-A1|ATM|E[OM]\d|PHO")
POSTERIOR_PATTERN = re.compile(r"^(P|O|T[56])")
TEN_TWENTY_NAMES = (
    *("Fp1", "Fp2", "F7", "F3", "Fz", "F4", "F8", "T3", "C3", "Cz"),
    *("C4", "T4", "T5", "P3", "Pz", "P4", "T6", "O1", "O2"),
)


@dataclass(frozen=True, eq=False)
class Scene:
    samples: np.ndarray
    names: tuple[str, ...]
    samplerate: float

    @property
    def is_scalp(self):
        return np.array([not NON_SCALP_PATTERN.search(name) for name in self.names])

    @property
    def times(self):
        return np.arange(len(self.samples)) / self.samplerate

    def find_channels(self, *names):
        lower_names = [name.lower() for name in self.names]
        return [lower_names.index(name.lower()) for name in names if name.lower() in lower_names]

    def pick_channels(self, names):
        columns = self.find_channels(*names)
        return Scene(
            self.samples[:, columns], tuple(self.names[k] for k in columns), self.samplerate
        )

    def add_samples(self, samples):
        return replace(self, samples=self.samples + samples)

    def apply_average_reference(self):
        return self.add_samples(
            -self.samples[:, self.is_scalp].mean(1, keepdims=True) * self.is_scalp
        )

    def filter_band(self, samples, low_hz, high_hz):
        edges = [low_hz, min(high_hz, 0.49 * self.samplerate)]
        sections = signal.butter(3, edges, "bandpass", fs=self.samplerate, output="sos")
        return signal.sosfiltfilt(sections, samples, axis=0)

    def get_positions(self):
        """Return unit vectors from MNE's template. Channels that it lacks are beside the eyes."""
        positions = _load_template_positions()
        found = np.array([positions.get(name.lower(), positions["afp9h"]) for name in self.names])
        return found / np.linalg.norm(found, axis=1, keepdims=True)


@cache
def _load_template_positions():
    import mne

    positions = mne.channels.make_standard_montage("colin27_1005").get_positions()["ch_pos"]
    return {name.lower(): position - (0, -0.02, 0) for name, position in positions.items()}


@cache
def load_scene(name):
    pick = ["EEG Fpz-Cz", "EEG Pz-Oz", "EOG horizontal"] if name == SLEEP_STUDY else None
    recording = bss.read(get_data_directory() / "eeg" / name, pick=pick)
    samples = np.concatenate([block.data for block in recording])
    samples *= 1e6 if name.endswith((".set", ".nedf")) else 1
    names = tuple(each.removeprefix("EEG ").strip(".") for each in recording.channel_names)
    # The last 2 s of these are padding.
    length = -1000 if name in EYES_CLOSED else -128 if name.startswith("S00") else None
    return Scene(samples[:length], names, recording.samplerate or 256)


def load_stimulus_markers(name):
    """Return a headband recording's markers: 1 at a house, 2 at a face, and otherwise 0."""
    return np.loadtxt(get_data_directory() / "eeg" / name, delimiter=",", skiprows=1, usecols=-1)


def _sum_gaussians(times, *pulses):
    return sum(
        height * np.exp(-0.5 * ((times - centre) / width) ** 2) for height, centre, width in pulses
    )


def _repeat_waveforms(scene, waveforms, onset_times):
    train = np.zeros(len(scene.samples))
    for index, start in enumerate(np.rint(onset_times * scene.samplerate).astype(int)):
        waveform = waveforms[index % len(waveforms)][: len(train) - start]
        train[start : start + len(waveform)] += waveform
    return train


def _load_k_complex(path, samplerate):
    samples = io.loadmat(path)["x_in"][0]
    excerpt = Scene(samples, (), 200)
    trough = excerpt.filter_band(samples, 0.3, 4)[300:-300].argmin() + 300
    waveform = excerpt.filter_band(samples, 0.2, 30)[trough - 250 : trough + 300]
    return signal.resample_poly(waveform * signal.windows.tukey(550, 0.5), int(samplerate), 200)


def generate_neural_events(rng, scene):
    """Return signals that resemble artefacts, by type, for a scene with 10-20 names."""
    frontal = [80, 80, 55, 95, 100, 95, 55, 30, 65, 80, 65, 30, 15, 40, 50, 40, 15, 15, 15]
    occipital = [-15, -15, 0, -15, -20, -15, 0, 0, 0, 5, 0, 0, 50, 45, 45, 45, 50, 100, 100]
    frontal, occipital = (
        np.array(
            [dict(zip(TEN_TWENTY_NAMES, each, strict=True)).get(name, 0) for name in scene.names]
        )
        for each in (frontal, occipital)
    )
    end, times = scene.times[-1] - 4, scene.times
    paths = sorted((get_data_directory() / "eeg/sleep").glob("*.mat"))
    k_complexes = [_load_k_complex(path, scene.samplerate) for path in paths]
    cycle = 85 + _sum_gaussians(times[times < 0.33], (-150, 0.04, 0.012), (-170, 0.19, 0.05))
    discharge = np.tile(cycle, 9) * signal.windows.tukey(9 * len(cycle), 0.1)
    response = _sum_gaussians(
        times[times < 0.4], (-5, 0.075, 0.009), (15, 0.1, 0.012), (-8, 0.135, 0.015)
    )
    trains = {
        "K-complexes": (frontal, k_complexes, np.arange(5, end - 8, 20) + rng.uniform(0, 8)),
        "spike and wave": (frontal, [discharge], np.linspace(10, end, 3)),
        "evoked": (occipital, [response], np.arange(1, end, rng.uniform(0.5, 1))),
    }
    return {
        name: np.outer(_repeat_waveforms(scene, waveforms, onset_times), topography / 100)
        for name, (topography, waveforms, onset_times) in trains.items()
    }


def generate_heart(rng, scene, lead_count, is_smooth):
    """Return a real ECG (PTB) with a peak of 60 uV, in random or spatially smooth topographies."""
    leads = np.fromfile(get_data_directory() / "ecg/s0010_re.dat", "<i2").reshape(-1, 12)
    ecg = Scene(leads, (), 1000).filter_band(leads[:, [1, 7, 0][:lead_count]], 0.5, 45)
    ecg = signal.resample_poly(ecg, int(scene.samplerate), 1000, axis=0)
    topographies = rng.normal(size=(lead_count, 3)) @ scene.get_positions().T
    topographies = topographies if is_smooth else rng.normal(size=topographies.shape)
    added = np.resize(ecg, (len(scene.samples), lead_count)) @ topographies * scene.is_scalp
    return 60 * added / np.abs(added).max()


def generate_hum(rng, scene, frequency, amplitude=20):
    """Return hum that drifts in frequency and level, with its own phase in each channel."""
    length, channel_count = scene.samples.shape
    drifts = signal.resample(rng.normal(size=(max(int(scene.times[-1] / 10), 2), 2)), length)
    phases = 2 * np.pi * np.cumsum(frequency + 0.03 * drifts[:, 0]) / scene.samplerate
    waves = np.sin(phases[:, None] + rng.normal(0, 0.5, channel_count)) * scene.is_scalp
    return amplitude * rng.uniform(0.3, 1, channel_count) * (1 + 0.1 * drifts[:, 1:]) * waves


def generate_muscle(rng, scene, amplitude=50):
    """Return bursts of 20 to 100 Hz, from three motor unit groups at each temple."""
    positions, added = scene.get_positions(), np.zeros(scene.samples.shape)
    for side in (-1, 1):
        onset_times = np.cumsum(rng.uniform(4, 10, len(added)))
        bursts = [signal.windows.tukey(int(s * scene.samplerate), 0.3) for s in (0.6, 1, 2)]
        envelope = _repeat_waveforms(scene, bursts, onset_times[onset_times < scene.times[-1] - 2])
        centres = np.array([side, 0.2, -0.1]) + rng.normal(0, 0.15, (3, 3))
        topographies = np.exp(-np.linalg.norm(centres[:, None] - positions, axis=2) / 0.3)
        noise = scene.filter_band(rng.normal(size=(len(added), 3)), 20, 100) @ topographies
        added += amplitude * envelope[:, None] * noise / noise.std(axis=0).max()
    return added * scene.is_scalp


def generate_glances(rng, scene, amplitude=60):
    """Return glances of 0.5 to 2 s to either side and back."""
    gaze, start = np.zeros(len(scene.samples)), 2.0
    while start < scene.times[-1] - 3:
        stop, size = start + rng.uniform(0.5, 2), rng.choice([-1, 1]) * rng.uniform(0.5, 1.2)
        gaze += size * (
            np.tanh((scene.times - start) / 0.02) - np.tanh((scene.times - stop) / 0.02)
        )
        start = stop + rng.uniform(1, 7)
    right, front, _ = scene.get_positions().T
    topography = right * np.exp(1.8 * front) * scene.is_scalp
    return np.outer(gaze / 2, amplitude * topography / np.abs(topography).max())


def inject_fault(rng, scene, channel, fault, rows):
    """Return `scene` with a `fault` in some `rows` of one channel."""
    samples = scene.samples.copy()
    values, times = samples[rows, channel], scene.times[rows]
    deviation = scene.filter_band(samples[:, channel], 1, 40).std()
    if fault == "noisy":
        values += 5 * deviation * rng.normal(size=len(values))
    elif fault == "popping":
        for onset in np.arange(times[0], times[-1] - 1, 2.5) + rng.uniform(0, 0.5):
            elapsed = np.where(times >= onset, times - onset, np.inf)
            values += rng.choice([-15, 15]) * deviation * np.exp(-elapsed / 0.3)
    else:
        values[:] = {"flat": 0, "railed": 3200, "NaN": np.nan}[fault]
    return replace(scene, samples=samples)


def randomize_phases(rng, scene):
    """Return the same spectra and covariance below 45 Hz, with no blink, beat or hum."""
    length = len(scene.samples)
    is_kept = np.fft.rfftfreq(length, 1 / scene.samplerate) < 45
    rotations = is_kept * np.exp(2j * np.pi * rng.random(len(is_kept)))
    spectrum = np.fft.rfft(scene.samples, axis=0) * rotations[:, None]
    return replace(scene, samples=np.fft.irfft(spectrum, length, axis=0).round(1))


def find_blink_peaks(scene):
    """Return a trace's weights, and its peaks from 1 to 10 Hz above 100 uV (70 in a headband).

    The trace is the frontal pole, or on a headband, whose reference is there, minus the ears.
    """
    weights = np.zeros(len(scene.names))
    if poles := scene.find_channels("Fp1", "FPz"):
        weights[poles[0]], height = 1, 100
    else:
        ears = scene.find_channels("TP9", "TP10", "Fpz-Cz", "EXG Channel 0")
        weights[ears], height = -1 / max(len(ears), 1), 70
    trace = scene.filter_band(scene.samples @ weights, 1, 10)
    return weights, signal.find_peaks(trace, height, distance=scene.samplerate / 4)[0]


def compute_blink_reduction(scene, cleaned, start=0):
    weights, peaks = find_blink_peaks(scene)
    before, after = (scene.filter_band(each @ weights, 1, 10) for each in (scene.samples, cleaned))
    peaks = peaks[peaks >= start]
    return 1 - np.abs(after[peaks]).mean() / before[peaks].mean() if len(peaks) else np.nan


def compute_change_outside_blinks(scene, cleaned):
    """Return the relative RMS change from 1 to 30 Hz, more than 1.5 s from any blink."""
    is_outside = np.ones(len(cleaned), bool)
    radius = round(1.5 * scene.samplerate)
    for peak in find_blink_peaks(scene)[1]:
        is_outside[max(peak - radius, 0) : peak + radius] = False
    before, change = (
        scene.filter_band(each[:, scene.is_scalp], 1, 30)[is_outside]
        for each in (scene.samples, cleaned - scene.samples)
    )
    return np.linalg.norm(change) / np.linalg.norm(before)


def compute_alpha_ratios(scene, cleaned):
    """Return the power from 8 to 13 Hz after over before, in each posterior channel."""
    channels = [k for k, name in enumerate(scene.names) if POSTERIOR_PATTERN.match(name)]
    before, after = (
        scene.filter_band(each[:, channels], 8, 13).var(axis=0) for each in (scene.samples, cleaned)
    )
    return after / before


def compute_retained_fraction(added, before, after):
    """Return the fraction of `added` that remains, in the channel where it is largest."""
    channel = added.std(axis=0).argmax()
    waveform = added[:, channel] - added[:, channel].mean()
    return 1 - (before - after)[:, channel] @ waveform / (waveform @ waveform)


def compute_locked_reduction(scene, added, cleaned, low_hz=1):
    """Return the fall in amplitude of whatever in `cleaned` follows the `added` waveforms."""
    added, cleaned = (scene.filter_band(each, low_hz, np.inf) for each in (added, cleaned))
    basis, strengths, _ = np.linalg.svd(added, full_matrices=False)
    remaining = basis[:, strengths > 1e-6 * strengths[0]].T @ cleaned[:, scene.is_scalp]
    return 1 - np.linalg.norm(remaining) / np.linalg.norm(added)


def compute_error_reduction(added, cleaned, expected):
    """Return the fall in RMS error from `expected`, which counts lost signal too."""
    return 1 - np.linalg.norm((cleaned - expected).std(axis=0)) / np.linalg.norm(added.std(axis=0))


def compute_n170(scene, samples, markers):
    """Return each accepted trial's marker, and its N170 behind the ears.

    The headband's delay puts that 200 to 230 ms after the marker.
    """
    channels = scene.find_channels("TP9", "TP10")
    before, after = (
        scene.filter_band(each[:, channels], 1, 30) for each in (scene.samples, samples)
    )
    onsets = np.flatnonzero(markers[: -round(scene.samplerate)])
    epochs = onsets[:, None] + np.arange(round(0.6 * scene.samplerate))
    onsets = onsets[np.abs(before[epochs]).max(axis=(1, 2)) < 50]
    lags = np.arange(round(0.2 * scene.samplerate), round(0.23 * scene.samplerate))
    return markers[onsets], after[onsets[:, None] + lags].mean(axis=(1, 2))


def compute_line_prominence(scene, samples, frequency):
    """Return the highest channel's peak within 1 Hz of a line over its flanks, in dB."""
    length = round(4 * scene.samplerate)
    frequencies, powers = signal.welch(
        samples[:, scene.is_scalp], scene.samplerate, nperseg=length, axis=0
    )
    distances = np.abs(frequencies - frequency)
    flanks = np.median(powers[(distances > 2) & (distances < 6)], axis=0)
    return 10 * np.log10((powers[distances < 1].max(axis=0) / flanks).max())
