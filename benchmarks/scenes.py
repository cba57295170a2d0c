"""Sources and mixtures with known truth, shared by the tests and the benchmarks."""

import os
from pathlib import Path

import numpy as np
import soundfile
from scipy import linalg, stats

KINDS = {
    "uniform": lambda rng, n: rng.uniform(-1, 1, n) * 3**0.5,
    "pam": lambda rng, n: rng.choice([-3.0, -1.0, 1.0, 3.0], n) / 5**0.5,
    "laplace": lambda rng, n: rng.laplace(size=n) / 2**0.5,
    "skewed": lambda rng, n: (rng.gamma(3, size=n) - 3) / 3**0.5,
    "sine": lambda rng, n: 2**0.5 * np.sin(rng.uniform(0.05, 1) * np.arange(n) + rng.uniform(0, 7)),
    "gaussian": lambda rng, n: rng.standard_normal(n),
}
PHOTOGRAPHS = ("camera", "brick", "grass", "gravel", "moon")


def get_data_directory():
    return Path(os.environ["STREAMBSS_DATA"])


def standardise(columns):
    return (columns - columns.mean(axis=0)) / columns.std(axis=0)


def sources(rng, kinds, length):
    """(length, len(kinds)) independent sources of unit variance."""
    return np.column_stack([KINDS[kind](rng, length) for kind in kinds])


def talkers(length=None):
    """The three talkers at 16 kHz, cut to the shortest or looped to `length`."""
    clips = [soundfile.read(path)[0] for path in sorted(get_data_directory().glob("speech/*.ogg"))]
    length = length or min(map(len, clips))
    return standardise(np.column_stack([np.resize(clip, length) for clip in clips]))


def photographs(names):
    """512 x 512 grey pictures as columns, from 0 to 255."""
    import skimage.data

    return np.column_stack([getattr(skimage.data, name)().ravel() for name in names]).astype(float)


def correlated_uniform(rng, count, length, correlation):
    """Uniform sources joined by a t-copula with 4 degrees of freedom and Toeplitz correlation."""
    shape = linalg.toeplitz(correlation ** np.arange(count))
    joint = stats.multivariate_t(shape=shape, df=4, seed=rng).rvs(length)
    return (2 * stats.t.cdf(joint, 4) - 1) * 3**0.5


def rotation(rng, size):
    return stats.ortho_group.rvs(size, random_state=rng)


def mixing_matrix(rng, size):
    """A random matrix with condition number 3."""
    return rotation(rng, size) @ np.diag(np.geomspace(1, 1 / 3, size)) @ rotation(rng, size)


def add_noise(rng, clean, snr):
    """White noise `snr` dB below the mean channel power; none if `snr` is None."""
    if snr is None:
        return clean
    level = np.sqrt(clean.var(axis=0).mean()) * 10 ** (-snr / 20)
    return clean + level * rng.standard_normal(clean.shape)


def mix_sources(rng, signals, snr=None):
    """The mixture (samples, channels) and its matrix (channels, sources)."""
    matrix = mixing_matrix(rng, signals.shape[1])
    return add_noise(rng, signals @ matrix.T, snr), matrix


def turning(rng, length, count=4, snr=40):
    """Uniform sources whose mixing turns by 90 degrees in all planes of a random basis.

    Returns the samples, and a function from a sample index to the matrix.
    """
    matrix, basis = mixing_matrix(rng, count), rotation(rng, count)
    quarter = basis @ np.kron(np.eye(count // 2), [[0, -1], [1, 0]]) @ basis.T
    signals = sources(rng, ["uniform"] * count, length)
    angle = np.pi / 2 * np.arange(length)[:, None] / length
    turned = np.cos(angle) * signals + np.sin(angle) * signals @ quarter.T

    def matrix_at(index):
        angle = np.pi / 2 * index / length
        return matrix @ (np.cos(angle) * np.eye(count) + np.sin(angle) * quarter)

    return add_noise(rng, turned @ matrix.T, snr), matrix_at


def iter_chunks(samples, size=1024):
    return (samples[start : start + size] for start in range(0, len(samples), size))
