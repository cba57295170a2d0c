"""Collection of blocks of any length into windows that end at fixed sample counts."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss._kernels.matmul import compute_inner_products
from streambss.block import Array, Gaps
from streambss.stages.imputation import MIN_STUCK_SAMPLES, ChannelPredictor, StuckChannelDetector
from streambss.stages.screening import HighpassFilter, SampleScreener

MIN_WINDOW_SAMPLES = 64
# Long enough to amortize an update, and short enough to detect a new mixing in time.
MAX_WINDOW_SAMPLES = 4096
# A channel is redundant if the others predict all but this fraction of its variance.
MAX_REDUNDANT_RESIDUAL = 0.05


@jit_kernel
def _subtract_means(samples: Array, means: Array) -> None:
    for c in range(len(samples)):
        row, total = samples[c], 0.0
        for t in range(len(row)):
            total += row[t] - row[0]  # This makes a constant channel exactly zero.
        means[c] = mean = row[0] + total / len(row)
        for t in range(len(row)):
            row[t] -= mean


class Window:
    """The usable samples of one segment of the stream.

    Attributes
    ----------
    samples : C-contiguous float64 ndarray of shape (channels, samples)
        Their `mean` is subtracted in place.
    mean, unfiltered_mean : ndarray of shape (channels,)
        After and before any high-pass filter.
    is_clipped : bool
        So many clipped rows were dropped that the rest are a biased selection.
    """

    def __init__(
        self, samples: Array, unfiltered_mean: Array | None = None, is_clipped: bool = False
    ) -> None:
        self.samples, self.is_clipped, self.length = samples, is_clipped, samples.shape[1]
        self.mean = np.empty(len(samples))
        _subtract_means(samples, self.mean)
        self.unfiltered_mean = self.mean if unfiltered_mean is None else unfiltered_mean

    @cached_property
    def covariance(self) -> Array:
        return np.asarray(compute_inner_products(self.samples, len(self.samples))[0] / self.length)


class WindowCollector:
    """Repairs failed channels in the incoming rows, and collects them into screened windows.

    Parameters
    ----------
    channel_count : int
    highpass : float or None
        The cutoff of the filter for the windows, in cycles per sample.
    get_predictor : callable or None
        Returns the current `ChannelPredictor`. Without it, nothing is repaired.

    Attributes
    ----------
    blocks : list of ndarray of shape (channels, samples)
        The current window so far.
    remaining_samples, window_length : int
        The samples until the window ends, of which the last `window_length` are collected.
    sample_count, gap_count : int
        All rows so far, and those with NaN or infinity.
    imputed_energies : ndarray of shape (channels,)
        The size of the repairs: the number of imputed samples, for a channel that was replaced
        whole.
    is_missing : ndarray of shape (channels,)
        The channels that were imputed for NaN in the latest row.
    rows_per_sample : float
        The last window's rows for each one without a gap.
    """

    def __init__(
        self,
        channel_count: int,
        highpass: float | None,
        get_predictor: Callable[[], ChannelPredictor] | None = None,
    ) -> None:
        self.screener, self.detector = (
            SampleScreener(channel_count),
            StuckChannelDetector(channel_count),
        )
        self.filter = HighpassFilter(highpass, channel_count) if highpass else None
        self._get_predictor = get_predictor
        self.blocks: list[Array] = []
        self.imputed_energies, self.is_missing = (
            np.zeros(channel_count),
            np.zeros(channel_count, bool),
        )
        self.sample_count = self.gap_count = 0
        self.rows_per_sample, self.has_float32, self.has_gaps = 1.0, False, False
        self.start_window(0, 0)

    @property
    def is_failed(self) -> Array:
        """A mask of the channels that are stuck or missing now, unless all are."""
        is_failed = self.is_missing | (self.detector.run_lengths >= MIN_STUCK_SAMPLES)
        return np.asarray(is_failed & ~is_failed.all())

    def start_window(self, length: float, skip_count: int) -> None:
        """Skip `skip_count` rows, and then collect a window of about `length` usable samples."""
        # With fewer than two samples a channel, the window's covariance would lack directions.
        length = max(length, MIN_WINDOW_SAMPLES, 2 * len(self.is_missing)) * self.rows_per_sample
        length = int(min(length, MAX_WINDOW_SAMPLES * min(self.rows_per_sample, 2)))
        self.window_length = 1 << (length.bit_length() - 1)  # A power of two holds whole segments.
        self.remaining_samples = self.window_length + skip_count

    def add_rows(self, rows: Array, gaps: Gaps | None) -> Array:
        """Add at most `remaining_samples` validated rows, and return them repaired.

        `gaps` is None if the rows are known to be finite.
        """
        repaired = learned = self._repair_stuck(rows) if self._get_predictor else rows
        self.is_missing.fill(False)
        if gaps and (is_missing := ~np.isfinite(rows)).any():
            if gaps == "impute":
                self.imputed_energies += is_missing[~is_missing.all(axis=1)].sum(axis=0)
            self.gap_count, self.has_gaps = self.gap_count + int(is_missing.any(axis=1).sum()), True
            if gaps == "impute" and self._get_predictor:
                repaired, learned = self._repair_missing(repaired, is_missing)
        self.sample_count += len(rows)
        self.remaining_samples -= len(rows)
        if (count := self.window_length - self.remaining_samples) > 0:
            self.blocks.append(np.array(learned[-count:].T, float, order="C"))
        self.has_float32 |= rows.itemsize == 4
        return repaired

    def _repair_stuck(self, rows: Array) -> Array:
        if (is_stuck := self.detector.find_stuck_samples(rows)) is None:
            return rows
        predictor = self._get_predictor()  # type: ignore[misc]
        is_stuck &= predictor.std > 0
        if not is_stuck.any():
            return rows
        repaired = predictor.impute_samples(rows, is_stuck, MAX_REDUNDANT_RESIDUAL)
        changes = np.subtract(repaired, rows, np.zeros(rows.shape), where=is_stuck) / (
            predictor.std + 1e-300
        )
        self.imputed_energies += np.nansum(np.minimum(changes**2, 1), axis=0)
        return repaired

    def _repair_missing(self, rows: Array, is_missing: Array) -> tuple[Array, Array]:
        """Return the best prediction for the output, and only the exact ones for learning."""
        predictor = self._get_predictor()  # type: ignore[misc]
        self.is_missing[:] = is_missing[-1]
        learned = predictor.impute_samples(rows, is_missing, MAX_REDUNDANT_RESIDUAL)
        return predictor.impute_samples(rows, is_missing), learned

    def add_counters(self, other: WindowCollector) -> None:
        """Add the counts of rows that `other` has collected."""
        self.sample_count += other.sample_count
        self.gap_count += other.gap_count
        self.has_float32 |= other.has_float32
        self.imputed_energies += other.imputed_energies
        self.screener.signal_count += other.screener.signal_count
        self.screener.clipped_counts += other.screener.clipped_counts
        self.screener.quantization_steps = np.fmax(
            self.screener.quantization_steps, other.screener.quantization_steps
        )

    def take_window(self) -> Window | None:
        """Return the usable samples that have been collected, or None if there are under two."""
        if not self.blocks:
            return None
        samples = np.concatenate(self.blocks, axis=1) if len(self.blocks) > 1 else self.blocks[0]
        length, has_gaps, self.blocks, self.has_gaps = samples.shape[1], self.has_gaps, [], False
        if has_gaps:
            is_finite = np.isfinite(samples)
            if self._get_predictor:  # A channel that has never had a value is constant.
                is_absent = (
                    self.is_missing & ~is_finite.any(axis=1) & (self._get_predictor().std == 0)
                )
                samples[is_absent], is_finite[is_absent] = 0, True
            samples = samples.compress(is_finite.all(axis=0), axis=1)
        self.rows_per_sample = (length + 1) / (samples.shape[1] + 1)
        samples, is_clipped = self.screener.screen_samples(samples)
        if samples.shape[1] < 2:
            return None
        if self.filter:
            return Window(self.filter.filter_samples(samples), samples.mean(axis=1), is_clipped)
        return Window(samples, None, is_clipped)
