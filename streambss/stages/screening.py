"""Removal of silence, outliers and clipping from the samples that are learned from."""

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss._kernels.simd import larger
from streambss.block import Array
from streambss.stages.imputation import MIN_STUCK_SAMPLES

# A channel with this many samples on its extreme value may be clipped.
MIN_CLIPPED_SAMPLES = 4
# An outlier is this many times as far out as all but a `TAIL_DIVISOR`-th of its window, which is 9
# standard deviations of a Gaussian.
OUTLIER_FACTOR, TAIL_DIVISOR = 5.0, 16
# The directions of this many recent outliers are kept, to recognize one that recurs.
EVENT_COUNT = 16
# The size of the subsample for robust statistics.
SUBSAMPLE_SIZE = 512
# If a window has more than this fraction of clipped rows, the blocks around them are dropped too.
MAX_CLIPPED_FRACTION, CLIPPED_BLOCK_SAMPLES = 0.02, 128


@jit_kernel
def scan_window(samples: Array, extremes: Array) -> tuple[bool, bool, bool]:
    """Return whether there may be silence, clipping and outliers. Fill (channels, 2) `extremes`."""
    (channel_count, length), stride = samples.shape, MIN_STUCK_SAMPLES // 2
    has_silence = has_clipping = has_outliers = False
    starts_with_zeros = ends_with_zeros = True
    for c in range(channel_count):
        row, negated_low, high, total = samples[c], -np.inf, -np.inf, 0.0
        for t in range(length):
            negated_low, high, total = (
                larger(negated_low, -row[t]),
                larger(high, row[t]),
                total + row[t],
            )
        low, mean, low_count, high_count, tail_count = -negated_low, total / length, 0, 0, 0
        threshold = max(high - mean, mean - low) / OUTLIER_FACTOR
        for t in range(length):
            low_count, high_count = low_count + (row[t] == low), high_count + (row[t] == high)
            tail_count += abs(row[t] - mean) >= threshold
        extremes[c, 0], extremes[c, 1] = low, high
        has_clipping |= max(low_count, high_count) >= MIN_CLIPPED_SAMPLES
        has_outliers |= TAIL_DIVISOR * tail_count < length
        starts_with_zeros, ends_with_zeros = (
            starts_with_zeros & (row[0] == 0),
            ends_with_zeros & (row[-1] == 0),
        )
    for t in range(stride, length, stride):
        c = 0
        while c < channel_count and samples[c, t] == samples[c, t - stride]:
            c += 1
        has_silence |= c == channel_count
    return has_silence | starts_with_zeros | ends_with_zeros, has_clipping, has_outliers


def _find_signal_rows(samples: Array) -> Array:
    """Return a mask of the rows outside long runs of one row. A nonzero run keeps one."""
    starts = np.flatnonzero(np.append(True, (samples[:, 1:] != samples[:, :-1]).any(axis=0)))
    lengths = np.append(starts[1:], samples.shape[1]) - starts
    is_silent = lengths >= MIN_STUCK_SAMPLES
    # Zeros at either end may be part of a run in the adjacent window.
    is_silent[[0, -1]] |= ~samples[:, [0, -1]].any(axis=0)
    is_kept, run_starts = (~is_silent).repeat(lengths), starts[is_silent]
    is_kept[run_starts] = samples[:, run_starts].any(axis=0) & (len(starts) > 1)
    # A few rows among zeros are clicks, and have no neighbours to be compared with.
    is_nonzero = samples.any(axis=0)
    if np.count_nonzero(is_kept & is_nonzero) < MIN_STUCK_SAMPLES <= np.count_nonzero(~is_nonzero):
        is_kept[:] = False
    return is_kept


def _find_clipped_values(samples: Array, extremes: Array) -> Array:
    """Return a mask of the values that are clipped at one of their channel's `extremes`."""
    is_clipped = np.zeros(samples.shape, bool)
    is_extreme = samples[:, None] == extremes[..., None]
    for c, side in np.argwhere(is_extreme.sum(axis=2) >= MIN_CLIPPED_SAMPLES):
        is_on_rail = is_extreme[c, side]
        rows = samples.compress(is_on_rail, axis=1)
        # A corner of discrete sources is one repeated row, and their levels are far apart.
        if not is_on_rail.all() and (rows != rows[:, :1]).any():
            distances = np.abs(samples[c, ~is_on_rail] - extremes[c, side])
            gap = distances.min()
            if (
                TAIL_DIVISOR * gap < np.ptp(extremes[c])
                and is_on_rail.sum() > 8 * (distances == gap).sum()
            ):
                is_clipped[c] |= is_on_rail
    return is_clipped


def _find_outlier_rows(samples: Array, events: Array) -> tuple[Array, Array]:
    """Return the indices of the outliers that belong to no source, and the updated `events`.

    A source's events reach several channels, always in the same proportions. An outlier is confined
    to one channel, or repeats one row, or has a direction that no two other events share.
    """
    subsample = np.sort(samples[:, :: 1 + samples.shape[1] // SUBSAMPLE_SIZE])
    median = subsample[:, subsample.shape[1] // 2, None]
    spread = np.sort(np.abs(subsample - median))[:, -1 - subsample.shape[1] // TAIL_DIVISOR, None]
    spread[spread == 0] = np.inf  # A channel that mostly has one value has no outliers.
    heights = (np.abs(samples - median) / spread).max(axis=0)
    rows = np.flatnonzero(heights > OUTLIER_FACTOR)
    if not len(rows):
        return rows, events
    event_indices = np.cumsum(np.diff(rows, prepend=-np.inf) > MIN_STUCK_SAMPLES) - 1
    order = np.lexsort((-heights[rows], event_indices))
    peaks = rows[order[np.diff(event_indices[order], prepend=-1) > 0]]
    events = np.hstack([events, samples[:, peaks] - median])
    directions = events / spread
    energies = np.square(directions).sum(axis=0) + 1e-30
    new, new_energies = directions[:, EVENT_COUNT:], energies[EVENT_COUNT:, None]
    # Two events agree if the part of the smaller that is orthogonal to the other has an ordinary
    # size. A small event would agree with any direction, so it counts as a 16th of the new one.
    orthogonal = 1 - (new.T @ directions) ** 2 / (new_energies * energies)
    orthogonal *= energies.clip(new_energies / TAIL_DIVISOR, new_energies)
    is_recurrent = ((orthogonal < 2 * len(samples)) & (4 * energies > OUTLIER_FACTOR**2)).sum(
        axis=1
    ) > 2
    is_confined = (np.abs(new) > 2).sum(axis=0) < 2
    is_repeat = (samples[:, rows] == samples[:, peaks[event_indices]]).all(axis=0)
    is_frozen = (np.bincount(event_indices, is_repeat) > 1) | ~samples[:, peaks].any(axis=0)
    return rows[(is_confined | is_frozen | ~is_recurrent)[event_indices]], events[
        :, -EVENT_COUNT:
    ].copy()


def estimate_quantization_steps(values: Array) -> Array:
    """Return the step of the grid that each row lies on: 0 for none, and NaN for too few values."""
    gaps = np.diff(np.sort(values))
    is_known, steps = np.count_nonzero(gaps, axis=1) >= 32, np.full(len(values), np.nan)
    if is_known.any():
        smallest = np.sort(np.where(gaps > 0, gaps, np.inf)[is_known])[:, :16]
        ratios, divisors = smallest / smallest[:, :1], np.arange(1, 257)

        def is_integer(multiples: Array) -> Array:
            return np.asarray(np.abs(multiples - np.rint(multiples)) < 0.05)

        # The last gap alone rules out most divisors of the first.
        rows, indices = np.nonzero(is_integer(ratios[:, -1:] * divisors))
        fits, found = (
            is_integer(ratios[rows] * divisors[indices, None]).all(axis=1),
            np.zeros(len(smallest)),
        )
        np.maximum.at(found, rows[fits], smallest[rows[fits], 0] / divisors[indices[fits]])
        steps[is_known] = found
    return steps


class HighpassFilter:
    """A fourth-order Butterworth filter that starts at rest on its first sample."""

    def __init__(self, cutoff: float, channel_count: int) -> None:
        from scipy import signal

        self._sections = signal.butter(4, cutoff, "highpass", fs=1, output="sos")
        self.delays = np.zeros((len(self._sections), channel_count, 2))
        self.first_sample = np.full(channel_count, np.nan)

    def filter_samples(self, samples: Array) -> Array:
        """Return the next (channels, samples), filtered."""
        from scipy import signal

        if np.isnan(self.first_sample[0]):
            self.first_sample = samples[:, 0].copy()
        filtered, self.delays = signal.sosfilt(
            self._sections, samples - self.first_sample[:, None], zi=self.delays
        )
        return np.ascontiguousarray(filtered)


class SampleScreener:
    """Drops the rows of successive windows that would mislead the estimate.

    Attributes
    ----------
    events : ndarray of shape (channels, EVENT_COUNT)
        The most recent outliers.
    signal_count : int
        The rows that were not silence.
    clipped_counts : ndarray of shape (channels,)
        Those in which each channel was constant or clipped.
    quantization_steps : ndarray of shape (channels,)
        As `estimate_quantization_steps` returns them.
    """

    def __init__(self, channel_count: int) -> None:
        self.events = np.zeros((channel_count, EVENT_COUNT))
        self.clipped_counts, self.signal_count = np.zeros(channel_count), 0
        self.quantization_steps = np.full(channel_count, np.nan)

    def screen_samples(self, samples: Array) -> tuple[Array, bool]:
        """Return the usable part of finite (channels, samples), and `Window.is_clipped`."""
        if samples.shape[1] < 2:
            return samples, False
        has_silence, has_clipping, has_outliers = scan_window(
            samples, extremes := np.empty((len(samples), 2))
        )
        if has_silence and not (is_kept := _find_signal_rows(samples)).all():
            if (samples := samples.compress(is_kept, axis=1)).shape[1] < 2:
                return samples, False
            _, has_clipping, has_outliers = scan_window(samples, extremes)
        length, previous_count = samples.shape[1], self.signal_count
        self.signal_count += length
        has_doubled = self.signal_count.bit_length() > previous_count.bit_length()
        if has_doubled and (is_unknown := np.isnan(self.quantization_steps)).any():
            subsample = samples[is_unknown, :: 1 + length // SUBSAMPLE_SIZE]
            self.quantization_steps[is_unknown] = estimate_quantization_steps(subsample)
        if not (has_clipping or has_outliers):
            return samples, False
        is_kept, is_biased = (
            self._find_unclipped_rows(samples, extremes)
            if has_clipping
            else (np.ones(length, bool), False)
        )
        if has_outliers:
            outlier_rows, self.events = _find_outlier_rows(samples, self.events)
            is_kept[outlier_rows] = False
        return samples if is_kept.all() else samples.compress(is_kept, axis=1), is_biased

    def _find_unclipped_rows(self, samples: Array, extremes: Array) -> tuple[Array, bool]:
        """Return a mask of the rows to keep, and whether they lie between clipped ones."""
        is_clipped, length = _find_clipped_values(samples, extremes), samples.shape[1]
        self.clipped_counts += np.where(
            extremes[:, 0] == extremes[:, 1], length, is_clipped.sum(axis=1)
        )
        is_kept = np.asarray(~is_clipped.any(axis=0))
        if is_kept.mean() >= 1 - MAX_CLIPPED_FRACTION:
            return is_kept, False
        blocks = np.minimum.reduceat(is_kept, range(0, length, CLIPPED_BLOCK_SAMPLES))
        return (
            (blocks.repeat(CLIPPED_BLOCK_SAMPLES)[:length], False)
            if 8 * blocks.mean() > 1
            else (is_kept, True)
        )
