"""Filters, robust statistics and interval masks that several artefact types use.

Samples have shape (samples,) or (samples, channels). scipy's subpackages load on first use, so
that removing sources by number does not import them.
"""

from functools import lru_cache

import numpy as np
import scipy

from streambss.block import Array

# The median absolute value of a standard normal variable.
NORMAL_MEDIAN_MAGNITUDE = 0.6745
# scipy makes several copies of what it filters, so wide input is filtered in groups of channels.
MAX_FILTERED_VALUES = 1 << 19
TINY = np.finfo(float).tiny


@lru_cache(maxsize=64)
def _design_filter(
    samplerate: float, low_hz: float, high_hz: float, order: int
) -> tuple[Array, Array]:
    """Return Butterworth sections and their state for a unit step. Each edge has its own order."""
    sections = []
    if low_hz:
        sections.append(scipy.signal.butter(order, low_hz, "highpass", fs=samplerate, output="sos"))
    if high_hz < samplerate / 2:
        sections.append(scipy.signal.butter(4, high_hz, fs=samplerate, output="sos"))
    return np.vstack(sections), scipy.signal.sosfilt_zi(np.vstack(sections))


def filter_band(
    samples: Array,
    samplerate: float,
    low_hz: float = 0,
    high_hz: float = np.inf,
    highpass_order: int = 2,
) -> Array:
    """Return `samples` between `low_hz` and `high_hz`, filtered forwards and backwards."""
    sections, step_state = _design_filter(samplerate, low_hz, high_hz, highpass_order)
    rows = samples.reshape(len(samples), -1).T
    pad_length = min(round(samplerate / (low_hz or high_hz)), len(samples) - 1)
    filtered = np.empty(rows.shape)
    group_size = max(MAX_FILTERED_VALUES // len(samples), 1)
    for first in range(0, len(rows), group_size):
        group = rows[first : first + group_size]
        group = np.hstack([group[:, pad_length:0:-1], group, group[:, -2 : -pad_length - 2 : -1]])
        for _ in range(2):
            state = step_state[:, None] * group[:, :1]
            group = scipy.signal.sosfilt(sections, group, zi=state)[0][:, ::-1]
        filtered[first : first + group_size] = group[:, pad_length : pad_length + len(samples)]
    return filtered.T.reshape(samples.shape)


def compute_robust_std(samples: Array) -> Array:
    """Return the standard deviation of each zero-mean column without its outliers.

    It is at least 1% of the plain one, since a noiseless signal is zero between its events, and
    it is infinite for a column of zeros.
    """
    subset = samples[:: max(len(samples) // 4096, 1)]
    deviations = np.median(np.abs(subset), axis=0) / NORMAL_MEDIAN_MAGNITUDE
    deviations = np.maximum(deviations, 0.01 * np.sqrt(np.mean(subset**2, axis=0)))
    return np.asarray(np.where(deviations > 0, deviations, np.inf))


def compute_robust_covariance(samples: Array, samplerate: float) -> Array:
    """Return the covariance of zero-mean `samples`, with movement artefacts weighted down.

    A movement raises the power of most channels. Excluding it would let a spatial filter
    amplify it, so it counts with at most 4 times the usual power.
    """
    subset = samples[:, :: max(samples.shape[1] // 8, 1)]
    powers = np.median((subset / compute_robust_std(subset)) ** 2, axis=1)
    powers = scipy.ndimage.uniform_filter1d(powers, max(round(samplerate / 2), 1))
    weighted = samples / np.sqrt(np.maximum(powers / 4, 1))[:, None]
    return np.asarray(weighted.T @ weighted / len(samples))


def compute_whitener(covariance: Array, loading: float = 1e-6) -> Array:
    """Return W, of shape (channels, channels), such that ``x @ W`` has unit covariance.

    `loading` is the fraction of each channel's variance that is added as independent noise. It
    limits the gain in directions that are empty, as after an average reference. A channel with
    no variance gets zero weights.
    """
    scales = np.sqrt(np.diag(covariance))
    scales = np.where(scales > 0, scales, np.inf)
    powers, directions = np.linalg.eigh(covariance / scales / scales[:, None])
    return np.asarray(directions / np.sqrt(powers.clip(0) + loading) / scales[:, None])


def fill_gaps(samples: Array) -> Array:
    """Return `samples` with each NaN replaced by the previous value, or else by the first one."""
    is_valid = ~np.isnan(samples)
    if is_valid.all():
        return samples
    rows = np.where(is_valid, np.arange(len(samples))[:, None], is_valid.argmax(axis=0))
    return np.nan_to_num(np.take_along_axis(samples, np.maximum.accumulate(rows), axis=0))


def find_runs(mask: Array) -> Array:
    """Return the start and stop index of each run of True, with shape (runs, 2)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def create_mask(length: int, starts: Array, stops: Array) -> Array:
    """Return a mask of `length` samples that is True in each interval ``start:stop``."""
    edges = np.zeros(length + 1, int)
    np.add.at(edges, np.clip(starts, 0, length), 1)
    np.add.at(edges, np.clip(stops, 0, length), -1)
    return np.asarray(np.cumsum(edges[:-1]) > 0)


def subtract_baseline(samples: Array, mask: Array, time_constant_samples: float) -> Array:
    """Return the deviation of 2-D `samples` from their baseline inside `mask`, and 0 outside.

    The baseline equals the samples outside the mask, so the result has no step. Inside, it
    minimises its squared slope plus its squared distance from the samples, divided by
    `time_constant_samples` squared. It is a straight line across a short interval, and follows
    the drift in a long one.
    """
    deviations = np.zeros(samples.shape)
    indices = np.flatnonzero(mask)
    if not len(indices):
        return deviations
    steps = np.diff(samples, axis=0, prepend=samples[:1], append=samples[-1:])
    bands = np.zeros((3, len(indices)))
    bands[1] = 1.0 * (indices > 0) + (indices < len(mask) - 1) + time_constant_samples**-2
    bands[0, 1:] = bands[2, :-1] = -1.0 * (np.diff(indices) == 1)
    curvatures = steps[indices] - steps[indices + 1]
    deviations[indices] = scipy.linalg.solve_banded((1, 1), bands, curvatures, check_finite=False)
    return deviations


def compute_residual_fraction(before: Array, after: Array, mask: Array) -> float:
    """Return the fraction of an artefact's amplitude that remains in `after`.

    The amplitude is the root of the power by which the samples in `mask` exceed the others. Each
    channel counts in units of its standard deviation outside the mask.
    """
    if mask.all() or not mask.any():
        return np.nan
    backgrounds = np.mean(before[~mask] ** 2, axis=0)
    is_active = backgrounds > 0
    excess_before, excess_after = (
        np.sum(np.mean(samples[mask] ** 2, axis=0)[is_active] / backgrounds[is_active] - 1)
        for samples in (before, after)
    )
    return float(np.sqrt(max(excess_after, 0) / excess_before)) if excess_before > 0 else np.nan
