"""Separate a sensor stream that has timestamps, loses a channel, and is restarted.

python demos/sensor_stream.py
"""

import tempfile
from pathlib import Path

import numpy as np

import streambss as bss

SAMPLERATE, NAMES = 500, [f"sensor {letter}" for letter in "ABCDEF"]
rng = np.random.default_rng(0)
times = np.arange(120 * SAMPLERATE) / SAMPLERATE
sources = np.column_stack([np.sin(44 * times), rng.laplace(size=len(times)), times * 3 % 1])
channels = sources @ rng.normal(size=(3, 6)) + 0.005 * rng.normal(size=(len(times), 6))
channels[80 * SAMPLERATE :, 2] = np.nan  # Sensor C fails after 80 s.


def read_packets(start_seconds, end_seconds):
    """Yield one packet a second. The timestamps are carried beside the samples."""
    for start in range(start_seconds * SAMPLERATE, end_seconds * SAMPLERATE, SAMPLERATE):
        rows = slice(start, start + SAMPLERATE)
        yield bss.Block(channels[rows], start, SAMPLERATE, carried=times[rows, None])


def run_session(separator, start_seconds, end_seconds):
    packets = read_packets(start_seconds, end_seconds)
    for block in bss.separate(packets, channel_names=NAMES, state=separator):
        if block.start % (20 * SAMPLERATE) == 10 * SAMPLERATE:
            scores = bss.metrics.si_sdr(sources[block.start :][: len(block)], block.data)
            print(f"t = {block.carried[0, 0]:3.0f} s: the worst source is at {scores.min():.0f} dB")


with tempfile.TemporaryDirectory() as directory:
    model_path = Path(directory, "model.npz")
    separator = bss.Separator(n_sources=3, gaps="impute")
    run_session(separator, 0, 60)
    separator.save(model_path)
    print("Restarting from the saved model, which keeps the order of the sources.")
    run_session(bss.load_model(model_path), 60, 120)
