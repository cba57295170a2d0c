"""Signals as sensors give them: with resonances, drift, pauses and faults."""

from typing import NamedTuple

import numpy as np
from scipy import signal, stats

from benchmarks import scenes
from streambss.synthetic import voices


class Scene(NamedTuple):
    sources: np.ndarray  # of unit variance
    samples: np.ndarray
    matrix: np.ndarray
    good: np.ndarray | slice = slice(None)  # the rows that no fault has touched


def create_scene(rng, sources, snr=40, matrix=None):
    sources = scenes.standardise(sources)
    matrix = scenes.mixing_matrix(rng, sources.shape[1]) if matrix is None else matrix
    return Scene(sources, scenes.add_noise(rng, sources @ matrix.T, snr), matrix)


def draw_resonance(rng, length, frequency, radius):
    """Gaussian noise through one resonance, at `frequency` radians a sample."""
    poles = [1, -2 * radius * np.cos(frequency), radius**2]
    return signal.lfilter([1], poles, rng.standard_normal(length + 1000))[1000:]


def create_resonances(rng, count, length=20_000):
    frequencies = (np.arange(count) + rng.uniform(0.1, 0.9, count)) * 2.6 / count + 0.1
    return create_scene(
        rng,
        np.transpose([draw_resonance(rng, length, f, rng.uniform(0.9, 0.99)) for f in frequencies]),
    )


def create_drift(rng, kind, size, count=4, length=100_000):
    """Laplace sources, and in every channel a walk, steps or a ramp `size` times as large."""
    scene = create_scene(rng, rng.laplace(size=(length, count)))
    increments = rng.standard_normal((length, count))
    if kind == "steps":
        increments *= rng.permuted(np.arange(length)[:, None].repeat(count, 1) < 8, axis=0)
    drift = (increments[:1].repeat(length, 0) if kind == "ramp" else increments).cumsum(axis=0)
    drift = size * scene.samples.std() * scenes.standardise(drift)
    return scene._replace(samples=scene.samples + drift)


def create_pause(rng, length=60_000):
    sources = scenes.sources(rng, ["uniform", "pam", "uniform"][: rng.integers(2, 4)], length)
    start = rng.choice([0, length // 4, length // 2])
    sources[start : start + length // 2, 0] = 0
    return create_scene(rng, sources)


def create_dropouts(rng, length=100_000):
    """An offset converter's counts, with lost packets filled with zeros."""
    scene = create_scene(rng, scenes.sources(rng, ["uniform", "laplace", "sine"], length))
    good = (rng.random(length // 12 + 1) > 0.003).repeat(12)[:length]
    return scene._replace(samples=np.rint(2048 + 80 * scene.samples) * good[:, None], good=good)


def create_spikes(rng, length=200_000):
    sources = scenes.sources(rng, ["uniform"] * 3, length)
    sources[:, 2] = 0
    sources[rng.choice(length, 20), 2] = rng.uniform(1, 2, 20)
    return create_scene(rng, sources)


def create_transient(rng, length=50_000):
    scene = create_scene(rng, scenes.sources(rng, ["uniform"] * 3, length))
    decay = np.exp(-np.arange(length) / rng.choice([1, 30]))
    transient = 1e4 * decay[:, None] * np.sin(np.outer(np.arange(length), rng.random(3)) + 1)
    return scene._replace(samples=scene.samples + transient, good=decay < 1e-8)


def create_onset(rng, length=100_000):
    sources = scenes.sources(rng, ["uniform"] * 3, length)
    sources[: rng.integers(length // 4, 3 * length // 4), 2] = 0
    return create_scene(rng, sources, 80)


def create_dependent(rng, correlation, channels=10, length=100_000):
    shape = correlation + (1 - correlation) * np.eye(5)
    joint = stats.multivariate_t(shape=shape, df=4, seed=rng).rvs(length)
    return create_scene(rng, stats.t.cdf(joint, 4), 30, rng.standard_normal((channels, 5)))


def create_two_units(rng, count=40, channels=306, length=60_000):
    """As in MEG: a third of the channels are in a unit a hundred times smaller."""
    sources = scenes.sources(rng, rng.choice(["laplace", "uniform", "skewed"], count), length)
    scene = create_scene(rng, sources, 15, rng.standard_normal((channels, count)))
    units = np.where(np.arange(channels) % 3, 1e-11, 1e-13)
    return Scene(scene.sources, scene.samples * units, scene.matrix * units[:, None])


def create_average_reference(rng, count=6, length=30_000):
    """An average reference, rounded to the counts of a converter."""
    matrix = rng.standard_normal((count + 1, count))
    scene = create_scene(rng, rng.laplace(size=(length, count)), None, matrix - matrix.mean(axis=0))
    return scene._replace(samples=np.rint(40 * scene.samples) * 0.0305)


def create_underdetermined(rng, kind="laplace", count=5, channels=3, length=100_000):
    if kind == "voices":
        sources = voices(count, length / 16_000, seed=rng.integers(1 << 30))
    else:
        sources = scenes.sources(rng, [kind] * count, length)
    return create_scene(rng, sources, 40, rng.standard_normal((channels, count)))


def create_shared_part(rng, length=50_000):
    return create_scene(rng, rng.laplace(size=(length, 3)) + 1.2 * rng.laplace(size=(length, 1)))
