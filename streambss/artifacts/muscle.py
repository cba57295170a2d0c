"""Muscle: sustained bursts of broadband activity that extends above 30 Hz.

During a burst, the spatial components above 15 Hz that far exceed their resting power are
subtracted from the affected channels. Lower frequencies are not changed.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from streambss.artifacts.analysis import AnalysisData, join_frames
from streambss.artifacts.dsp import (
    compute_residual_fraction,
    compute_whitener,
    filter_band,
    find_runs,
)
from streambss.artifacts.model import NotDetectedError, WindowModel
from streambss.block import Array

# The corrected band starts between the alpha rhythm and the bulk of the muscle's power.
HIGHPASS_HZ, HIGHPASS_ORDER = 15.0, 6
# Bursts are detected in this band, where the neural signal is weak.
DETECTION_BAND_HZ = 30.0, 120.0
MIN_SAMPLERATE_HZ = 90
# Power is measured in cells of this duration. A burst fills most of MEDIAN_CELL_COUNT cells,
# which an epileptic spike does not.
CELL_SECONDS, MEDIAN_CELL_COUNT = 0.05, 7
# A burst has this many times the resting power in one channel. It is corrected in every channel
# that has the second ratio.
MIN_BURST_RATIO, MIN_AFFECTED_RATIO = 8.0, 2.0
# The fraction of the power above HIGHPASS_HZ that is in the detection band. It is 0.8 for white
# noise, and near 0 for a beta burst or a train of spikes.
MIN_HIGH_FREQUENCY_FRACTION = 0.3
# The resting power is this quantile over time, so bursts may fill most of a recording.
RESTING_QUANTILE = 0.3
# The cells in a frame of the spatial filter, and about how many of its samples are independent.
FRAME_CELL_COUNT, INDEPENDENT_SAMPLE_COUNT = 20, 60
DIAGONAL_LOADING = 0.002


@dataclass(frozen=True, eq=False)
class MuscleModel(WindowModel):
    """The resting activity of the channels that are cleaned.

    Attributes
    ----------
    channels : ndarray of int, shape (used,)
    resting_powers : ndarray of shape (used,)
        In the detection band.
    whitener, dewhitener : ndarray of shape (used, used)
        The whitener of the resting covariance in the corrected band, and its inverse.
    """

    channels: Array
    resting_powers: Array
    whitener: Array
    dewhitener: Array

    @property
    def rank(self) -> int:
        return len(self.channels)

    def estimate_artifact(self, samples: Array, samplerate: float) -> Array | None:
        cell_length = round(CELL_SECONDS * samplerate)
        if len(samples) < cell_length:
            return None
        band, powers, is_broadband = _measure_cells(samples[:, self.channels], samplerate)
        is_affected = _find_bursts(powers / self.resting_powers, is_broadband)
        if not is_affected.any():
            return None
        # The gate opens and closes over one cell, outside the burst.
        is_affected = scipy.ndimage.maximum_filter1d(is_affected, 5, axis=0)
        gates = is_affected[np.minimum(np.arange(len(band)) // cell_length, len(powers) - 1)]
        artifact = np.zeros(samples.shape)
        bursts = self._extract_bursts(band, gates.any(axis=1), FRAME_CELL_COUNT * cell_length)
        counts = scipy.ndimage.uniform_filter1d(gates * cell_length, cell_length, axis=0)
        artifact[:, self.channels] = bursts * counts / cell_length
        return artifact

    def _extract_bursts(self, band: Array, mask: Array, frame_length: int) -> Array:
        """Return the components of `band` that exceed their resting power, around `mask`."""
        hop = frame_length // 2
        window = scipy.signal.get_window("hann", frame_length)[:, None]
        bursts = np.zeros(band.shape)
        for start in range(-hop, len(band), hop):
            rows = slice(max(start, 0), min(start + frame_length, len(band)))
            if not mask[rows].any():
                continue
            weights = window[rows.start - start : rows.stop - start]
            white = band[rows] @ self.whitener
            powers, directions = np.linalg.eigh(white.T @ (weights * white) / hop)
            # The largest eigenvalue of resting activity, by the law of Marchenko and Pastur.
            limit = (1 + np.sqrt(len(powers) / INDEPENDENT_SAMPLE_COUNT)) ** 2
            directions, gains = directions[:, powers > limit], 1 - limit / powers[powers > limit]
            burst = (white @ directions * gains) @ (directions.T @ self.dewhitener)
            bursts[rows] += weights * burst
        return bursts


def _measure_cells(samples: Array, samplerate: float) -> tuple[Array, Array, Array]:
    """Return the corrected band, and each cell's sustained power and whether it is broadband."""
    band = filter_band(samples, samplerate, HIGHPASS_HZ, highpass_order=HIGHPASS_ORDER)
    length = round(CELL_SECONDS * samplerate)
    totals, powers = (
        np.mean(each[: len(each) // length * length].reshape(-1, length, each.shape[1]) ** 2, 1)
        for each in (band, filter_band(band, samplerate, *DETECTION_BAND_HZ))
    )
    totals, powers = (
        scipy.ndimage.median_filter(each, MEDIAN_CELL_COUNT, mode="mirror", axes=0)
        for each in (totals, powers)
    )
    return band, powers, powers > MIN_HIGH_FREQUENCY_FRACTION * totals


def _find_bursts(ratios: Array, is_broadband: Array) -> Array:
    """Return which (cells, channels) a burst affects, given their power over the resting one."""
    is_burst = ((ratios > MIN_BURST_RATIO) & is_broadband).any(axis=1, keepdims=True)
    return np.asarray(is_burst & (ratios > MIN_AFFECTED_RATIO))


def detect_muscle(data: AnalysisData) -> MuscleModel:
    """Return the resting activity of `data`, against which bursts are detected.

    The model is returned even if the analysed frames have no burst, since the rest of the
    recording may.
    """
    samplerate = data.frame_samplerate
    if samplerate < MIN_SAMPLERATE_HZ:
        raise NotDetectedError(f"the sample rate is below {MIN_SAMPLERATE_HZ} Hz")
    is_active = np.ptp(data.frames, axis=1) > 0
    channels = np.flatnonzero(data.montage.is_head & (is_active.mean(axis=0) > 0.5))
    if not len(channels):
        raise NotDetectedError("no channel is an active sensor on the head")
    samples = join_frames(data.frames)
    band, powers, is_broadband = _measure_cells(samples[:, channels], samplerate)
    is_flat = powers <= 1e-6 * np.median(powers, axis=0)
    resting_powers = np.nanquantile(np.where(is_flat, np.nan, powers), RESTING_QUANTILE, axis=0)
    ratios = powers / resting_powers
    is_affected = _find_bursts(ratios, is_broadband)
    cell_length = round(CELL_SECONDS * samplerate)
    band = band[: len(powers) * cell_length]
    is_resting = ratios.max(axis=1) <= np.quantile(ratios.max(axis=1), RESTING_QUANTILE)
    resting = band[is_resting.repeat(cell_length)]
    covariance = resting.T @ resting / len(resting)
    whitener = compute_whitener(covariance, DIAGONAL_LOADING)
    is_burst = is_affected.any(axis=1)
    reason = "bursts above 30 Hz"
    if is_burst.any():
        largest = data.montage.names[channels[ratios[is_burst].mean(axis=0).argmax()]]
        duration = len(samples) / samplerate
        reason = f"{len(find_runs(is_burst))} bursts in {duration:.0f} s, largest in {largest}"
    model = MuscleModel(
        reason, np.nan, channels, resting_powers, whitener, np.linalg.pinv(whitener)
    )
    if (artifact := model.estimate_artifact(samples, samplerate)) is None:
        return model
    after = band - artifact[: len(band), channels]
    residual = compute_residual_fraction(band, after, is_burst.repeat(cell_length))
    return replace(model, residual_fraction=residual)
