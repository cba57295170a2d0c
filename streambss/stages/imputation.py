"""Detection of stuck channels, and linear prediction of failed channels from the others."""

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss.block import Array

# A value that repeats for this many samples is not a coincidence of quantization.
MIN_STUCK_SAMPLES = 32
# Diagonal loading of the correlation matrix, which is singular if a channel is a sum of others.
DIAGONAL_LOADING = 1e-9


@jit_kernel
def _mark_long_runs(samples: Array, last_values: Array, run_lengths: Array, mask: Array) -> bool:
    """Set `mask` where a value has repeated `MIN_STUCK_SAMPLES` times. Return True if any has."""
    (sample_count, channel_count), stride, has_run = samples.shape, MIN_STUCK_SAMPLES - 2, False
    for channel in range(channel_count):
        row, value, run_length = 0, last_values[channel], run_lengths[channel]
        while row < sample_count:
            # If the value changes before a run could be long enough, skip to that change.
            probe = row + stride - run_length
            if (
                row < probe < sample_count
                and samples[probe, channel] != samples[probe - 1, channel]
            ):
                row, run_length = probe, 0
            run_length = run_length + 1 if samples[row, channel] == value else 1
            value = samples[row, channel]
            if run_length >= MIN_STUCK_SAMPLES:
                mask[row, channel] = has_run = True
            row += 1
        last_values[channel], run_lengths[channel] = value, run_length
    return has_run


class StuckChannelDetector:
    """Finds channels that hold one value: stuck, zero, or on a rail.

    The result is causal, and does not depend on how the stream is split into blocks.

    Attributes
    ----------
    last_values, run_lengths : ndarray of shape (channels,)
        Each channel's latest value, and the number of consecutive samples that had it.
    """

    def __init__(self, channel_count: int) -> None:
        self.last_values = np.full(channel_count, np.nan)
        self.run_lengths = np.zeros(channel_count, np.int64)

    def find_stuck_samples(self, samples: Array) -> Array | None:
        """Return a mask of the stuck values in the next block, or None if there is none.

        A value is stuck from its `MIN_STUCK_SAMPLES`-th repetition on. Rows in which every channel
        is stuck are silence, and are not marked.

        Parameters
        ----------
        samples : ndarray of shape (samples, channels)
            C-contiguous, float32 or float64.
        """
        mask = np.zeros(samples.shape, bool)
        if not _mark_long_runs(samples, self.last_values, self.run_lengths, mask):
            return None
        mask[mask.all(axis=1)] = False
        return mask if mask.any() else None


class ChannelPredictor:
    """Least-squares prediction of any set of channels from the others, at the same instant.

    Parameters
    ----------
    mean : ndarray of shape (channels,)
    covariance : ndarray of shape (channels, channels)
        Of samples in which the channels were intact. It may be singular. A channel of zero
        variance is predicted as its mean, and has no weight in the prediction of another.
    """

    def __init__(self, mean: Array, covariance: Array) -> None:
        self._mean, self.std = mean, np.sqrt(covariance.diagonal())
        self._inverse_std = np.divide(1, self.std, np.zeros(len(mean)), where=self.std > 0)
        correlation = covariance * np.outer(self._inverse_std, self._inverse_std)
        self._precision = np.linalg.inv(correlation + DIAGONAL_LOADING * np.eye(len(mean)))

    def compute_weights(self, is_missing: Array) -> tuple[Array, Array]:
        """Return the predictor of the channels in the mask `is_missing`, of shape (channels,).

        Returns
        -------
        weights : ndarray of shape (missing channels, channels)
            Apply to samples minus the mean. The columns of the missing channels are zero.
        residuals : ndarray of shape (missing channels,)
            The unexplained fraction of each one's variance: near 0 if there are spare channels.
        """
        residual_covariance = np.linalg.inv(self._precision[np.ix_(is_missing, is_missing)])
        weights = -residual_covariance @ self._precision[is_missing] * ~is_missing
        weights *= np.outer(self.std[is_missing], self._inverse_std)
        return weights, residual_covariance.diagonal()

    def impute_samples(self, samples: Array, mask: Array, max_residual: float = np.inf) -> Array:
        """Return a copy of `samples` in which the masked values are predicted from their row.

        Parameters
        ----------
        samples : ndarray of shape (samples, channels)
            The masked values may be NaN.
        mask : ndarray of bool, of shape (samples, channels)
        max_residual : float
            A value is left as it is if its prediction leaves more than this fraction of the
            channel's variance unexplained, or if its whole row is masked.
        """
        imputed = samples.copy()
        rows = np.flatnonzero(mask.any(axis=1) & ~mask.all(axis=1))
        if not len(rows):
            return imputed
        packed = np.packbits(mask[rows], axis=1)
        order = np.lexsort(packed.T)
        boundaries = np.flatnonzero(np.diff(packed[order], axis=0).any(axis=1)) + 1
        for pattern_rows in np.split(rows[order], boundaries):
            is_missing = mask[pattern_rows[0]]
            weights, residuals = self.compute_weights(is_missing)
            is_predictable = residuals <= max_residual
            channels = np.flatnonzero(is_missing)[is_predictable]
            centred = np.where(is_missing, 0, samples[pattern_rows] - self._mean)
            predicted = centred @ weights[is_predictable].T + self._mean[channels]
            imputed[np.ix_(pattern_rows, channels)] = predicted
        return imputed
