"""Baselines for room separation: pyroomacoustics' batch methods, and a gain-sharing mixer."""

from functools import partial

import numpy as np
import pyroomacoustics
from scipy import signal

from benchmarks.room_scenes import RATE

ITERATION_COUNT = 50


def run_batch_method(method, mixture, frame_seconds, samplerate=RATE, hops_per_frame=2, **options):
    """Apply a pyroomacoustics method to the STFT of a whole recording, (samples, channels)."""
    frame_samples = round(frame_seconds * samplerate)
    window = signal.get_window("hann", frame_samples)
    transform = signal.ShortTimeFFT(window, frame_samples // hops_per_frame, samplerate)
    np.random.seed(0)  # noqa: NPY002 (pyroomacoustics initializes from numpy's global generator)
    spectra = method(transform.stft(mixture.T).T.copy(), n_iter=ITERATION_COUNT, **options)
    return transform.istft(spectra.T, k1=len(mixture)).T


def run_auxiva(mixture, frame_seconds=0.256, **options):
    method = pyroomacoustics.bss.auxiva
    return run_batch_method(method, mixture, frame_seconds, model="gauss", **options)


def iter_batch_outputs(mixture, talker_count, samplerate=RATE):
    """Yield each batch baseline's output. AuxIVA and ILRMA give one track for each microphone."""
    for run_method in run_auxiva, partial(run_batch_method, pyroomacoustics.bss.ilrma):
        for frame_seconds in 0.128, 0.256:
            try:
                yield run_method(mixture, frame_seconds, samplerate=samplerate)
            except np.linalg.LinAlgError:  # They occasionally diverge.
                continue
    method = pyroomacoustics.bss.fastmnmf2
    yield run_batch_method(method, mixture, 0.256, samplerate, n_src=talker_count)


def iter_automixer_outputs(mixture, samplerate):
    """Yield the channels with gains in proportion to their squared power over 20, 50 and 150 ms."""
    for averaging_seconds in (0.02, 0.05, 0.15):
        window = np.hanning(round(2 * averaging_seconds * samplerate))[:, None]
        weights = signal.oaconvolve(mixture**2, window, "same", axes=0) ** 2 + 1e-30
        yield mixture * weights / weights.sum(axis=1, keepdims=True)
