"""Failed channels: flat, railed, noisy, popping or NaN, for all or part of the time.

A failed channel is predicted from the others. The prediction always replaces it in what the other
artefacts are estimated from, so that its fault does not spread. With ``bad-channels`` it also
replaces it in the output.

All tests use deviations from the mean of the previous cell of samples, which have no drift.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from streambss._util.buffers import BlockBuffer
from streambss._util.state import Stateful
from streambss.artifacts.dsp import compute_whitener
from streambss.artifacts.model import ArtifactModel
from streambss.artifacts.montage import Montage
from streambss.block import Array
from streambss.stages.imputation import ChannelPredictor

CELL_SECONDS, MIN_CELL_SAMPLES = 0.25, 16
# Intact cells are tested in groups of up to this many, for speed.
MAX_SKIPPED_CELLS = 12
# A channel fails at a sample that differs from its prediction by this multiple of its RMS, if half
# of its deviation arose within ONSET_SECONDS. A blink rises more slowly.
FAULT_THRESHOLD, ONSET_SECONDS = 6.0, 0.008
# The threshold for a slow fault, for several channels at once, and for a channel that the others
# do not predict, which may have a sparse source of its own.
EXTREME_FAULT_THRESHOLD = 50.0
# Its deviation must also be this multiple of that of every intact channel. The potential of a
# source in the body falls off more gradually.
MIN_ISOLATION_RATIO = 2.5
# A channel is predictable if the others leave less than this fraction of its variance.
MAX_UNEXPLAINED_FRACTION = 0.7
# A cell is flat below this fraction of the usual amplitude.
FLAT_FRACTION = 0.02
# A channel whose only error is a constant offset for this many cells has recovered, at a new level.
OFFSET_RECOVERY_CELLS = 8
# A fault of this many cells is reported. A twitch of a muscle under one electrode is shorter.
LASTING_FAULT_CELLS = 16
# The fraction of each channel's variance that is taken as its own noise. Without it, an average
# reference would predict each channel from the rounding errors of the others.
DIAGONAL_LOADING = 1e-3
# The model excludes a cell whose prediction error is this multiple of the usual one, but keeps at
# least MIN_INTACT_FRACTION of the cells.
MIN_CELL_ERROR_RATIO, MIN_INTACT_FRACTION = 3.0, 0.15
# A channel is noisy throughout if it is not predictable, and has this multiple of the amplitude of
# its neighbours and of the median electrode.
MIN_NOISY_RATIO = 2.0
# With fewer intact electrodes, an interpolation over the scalp is too inaccurate to use.
MIN_INTERPOLATION_CHANNELS = 6


@dataclass(frozen=True, eq=False)
class ChannelModel(ArtifactModel):
    """How the intact channels are related.

    Attributes
    ----------
    covariance : ndarray of shape (channels, channels)
        Of the deviations. A channel that was never intact has that of its interpolation from the
        neighbouring electrodes, or zeros if its position is unknown.
    is_monitored : ndarray of bool, shape (channels,)
        The channel is tested for faults. NaN is predicted in any channel.
    is_unusable : ndarray of bool, shape (channels,)
        The channel was faulty in nearly all the analysed samples.
    """

    covariance: Array
    is_monitored: Array
    is_unusable: Array


def _get_cell_length(samplerate: float) -> int:
    return max(round(CELL_SECONDS * samplerate), MIN_CELL_SAMPLES)


def _compute_all_weights(covariance: Array) -> tuple[Array, Array]:
    """Return each channel's weights from all the others, and its unexplained fraction."""
    whitener = compute_whitener(covariance, DIAGONAL_LOADING)
    precision = whitener @ whitener.T
    diagonal = np.where(np.diag(covariance) > 0, np.diag(precision), np.inf)
    fractions = 1 / np.where(np.diag(covariance) > 0, np.diag(precision) * np.diag(covariance), 1)
    return np.eye(len(covariance)) * np.isfinite(diagonal) - precision / diagonal[
        :, None
    ], fractions


def find_isolated_channels(magnitudes: Array, threshold: float, min_ratio: float) -> Array:
    """Return the mask of the few largest values in each row, if a gap separates them from the rest.

    They exceed `threshold`, and the next value by `min_ratio`. They are at most a third of the row.
    """
    max_count = magnitudes.shape[1] // 3
    if not max_count:
        return np.zeros(magnitudes.shape, bool)
    ordered = -np.sort(-magnitudes, axis=1)[:, : max_count + 1]
    is_gap = ordered[:, :-1] > np.maximum(min_ratio * ordered[:, 1:], threshold)
    return np.asarray(magnitudes >= np.where(is_gap, ordered[:, :-1], np.inf).min(1, keepdims=True))


class ChannelMonitor(Stateful):
    """Replaces failed channels by their predictions, causally and without latency.

    A fault starts at the sample that reveals it. Recovery and flatness are tested once a cell.

    Attributes
    ----------
    is_failed : ndarray of bool, shape (channels,)
    is_predictable : ndarray of bool, shape (channels,)
    has_lasting_fault : ndarray of bool, shape (channels,)
        The channel has been failed or NaN for `LASTING_FAULT_CELLS` in a row, at some time.
    """

    transient_attributes = ("is_predictable", "_rms", "_error_limits", "_is_monitored")

    def __init__(self, channel_count: int, samplerate: float) -> None:
        self.is_failed = np.zeros(channel_count, bool)
        self._is_flat = np.zeros(channel_count, bool)
        # Each row holds the input, the input without hum, and the repaired samples.
        self._cell = BlockBuffer(_get_cell_length(samplerate), 3 * channel_count)
        self._levels = np.full(channel_count, np.nan)
        self._recent = np.full((max(round(ONSET_SECONDS * samplerate), 1), channel_count), np.nan)
        self._offset_cell_counts = np.zeros(channel_count, int)
        self._fault_cell_counts = np.zeros(channel_count, int)
        self.has_lasting_fault = np.zeros(channel_count, bool)
        no_channels = np.zeros(channel_count, bool)
        covariance = np.zeros((channel_count, channel_count))
        self.set_model(ChannelModel("", np.nan, covariance, no_channels, no_channels))

    def set_model(self, model: ChannelModel) -> None:
        rms = np.sqrt(np.diag(model.covariance))
        loaded = model.covariance + np.diag(DIAGONAL_LOADING * rms**2)
        self._predictor = ChannelPredictor(np.zeros(len(rms)), loaded)
        unexplained = _compute_all_weights(model.covariance)[1]
        self._rms, self._is_monitored = (
            np.where(rms > 0, rms, np.inf),
            model.is_monitored & (rms > 0),
        )
        self.is_predictable = unexplained < MAX_UNEXPLAINED_FRACTION
        self._error_limits = rms * np.maximum(2 * np.sqrt(unexplained), 0.6)
        self.is_failed = (self.is_failed | model.is_unusable) & self._is_monitored

    def repair_samples(self, samples: Array, hum: Array) -> tuple[Array, Array]:
        """Return the next ``samples - hum`` with predictions in place of faults, and the faults.

        A fault is the difference from the prediction. It is NaN in a gap and in a flat channel,
        which hold no signal.
        """
        signals = samples - hum
        repaired, mask, is_empty = signals.copy(), np.isnan(signals), np.isnan(signals)
        earlier = np.concatenate([self._recent, signals])
        self._recent, start = earlier[len(signals) :].copy(), 0
        while start < len(signals):
            if not self._cell.row_count and (
                count := self._skip_intact_cells(samples[start:], signals[start:])
            ):
                start += count
                continue
            stop = start + self._cell.remaining_capacity
            self._initialize_levels(signals[start])
            if np.isnan(self._levels).any():  # Stop where a channel's first value arrives.
                is_first = (~mask[start:stop] & np.isnan(self._levels)).any(axis=1)
                stop = start + int(is_first.argmax()) if is_first.any() else stop
            levels = np.nan_to_num(self._levels)
            deviations = signals[start:stop] - levels
            steps = signals[start:stop] - earlier[start : start + len(deviations)]
            count, is_new = self._find_fault(deviations, steps, mask[start:stop] | self.is_failed)
            rows = slice(start, start + count)
            mask[rows] |= self.is_failed
            is_empty[rows] |= self._is_flat
            if mask[rows].any():
                predicted = self._predict(deviations[:count], mask[rows]) + levels
                repaired[rows] = np.where(mask[rows], predicted, signals[rows])
            for cell in self._cell.push_rows(
                np.hstack([samples[rows], signals[rows], repaired[rows]])
            ):
                self._review_cell(*np.hsplit(cell, 3))
            self.is_failed = self.is_failed | is_new
            start += count
        return repaired, np.where(is_empty, np.nan, signals - repaired)

    def _skip_intact_cells(self, samples: Array, signals: Array) -> int:
        """Consume the leading cells that are far from any fault, and return their length."""
        length = self._cell.length
        shape = min(len(signals) // length, MAX_SKIPPED_CELLS), length, signals.shape[1]
        if not shape[0] or self.is_failed.any() or self._fault_cell_counts.any():
            return 0
        samples, signals = (each[: shape[0] * length].reshape(shape) for each in (samples, signals))
        levels = np.vstack([self._levels, signals.mean(axis=1)])
        is_intact = np.abs(signals - levels[:-1, None]).max(axis=1) < FAULT_THRESHOLD * self._rms
        is_intact &= (np.ptp(samples, axis=1) >= FLAT_FRACTION * self._rms) | ~self._is_monitored
        count = int(np.append(is_intact.all(axis=1), False).argmin())
        self._levels = levels[count]
        return count * length

    def _initialize_levels(self, row: Array) -> None:
        """Start each channel at its first value, and a failed one at its prediction."""
        if np.isnan(self._levels).all() and self.is_failed.any() and not np.isnan(row).all():
            row = self._predict(row[None], (self.is_failed | np.isnan(row))[None])[0]
        self._levels = np.where(np.isnan(self._levels), row, self._levels)

    def _predict(self, deviations: Array, mask: Array) -> Array:
        return self._predictor.impute_samples(np.where(mask, 0, deviations), mask)

    def _find_fault(self, deviations: Array, steps: Array, is_excluded: Array) -> tuple[int, Array]:
        """Return the first row at which channels fail, or the row count, and those channels."""
        magnitudes = np.where(is_excluded, 0, np.abs(deviations) / self._rms)
        if magnitudes.max() < FAULT_THRESHOLD or self.is_failed.sum() >= len(self._rms) // 3:
            return len(deviations), np.zeros_like(self.is_failed)
        is_isolated = find_isolated_channels(magnitudes, FAULT_THRESHOLD, MIN_ISOLATION_RATIO)
        # While the other channels are large too, the head or the cap is moving.
        is_isolated &= (magnitudes * ~is_isolated).max(axis=1, keepdims=True) < 2 * FAULT_THRESHOLD
        is_typical = (2 * np.abs(steps) > np.abs(deviations)) & self.is_predictable
        is_typical &= is_isolated.sum(axis=1, keepdims=True) == 1
        thresholds = np.where(is_typical, FAULT_THRESHOLD, EXTREME_FAULT_THRESHOLD)
        is_isolated &= (is_isolated & (magnitudes > thresholds)).any(axis=1, keepdims=True)
        errors = (
            np.abs(deviations - self._predict(deviations, is_isolated | is_excluded)) / self._rms
        )
        is_fault = is_isolated & self._is_monitored & (errors > thresholds)
        if not is_fault.any():
            return len(deviations), np.zeros_like(self.is_failed)
        row = int(is_fault.any(axis=1).argmax())
        return row, is_fault[row]

    def _review_cell(self, samples: Array, signals: Array, repaired: Array) -> None:
        """Update the levels, fail the flat channels, and restore those that have recovered."""
        has_started = ~np.isnan(self._levels)
        amplitudes = np.ptp(samples, axis=0) / self._rms
        is_flat = (amplitudes < FLAT_FRACTION) & self._is_monitored
        if is_flat.sum() > self._is_monitored.sum() / 2:  # The stream is silent.
            is_flat[:] = False
        levels = repaired.mean(axis=0)
        if self.is_failed.any():
            errors = signals - repaired
            offsets, spreads = errors.mean(axis=0), errors.std(axis=0)
            # A prediction's error grows with the activity of all channels.
            activity = max(float(np.median(repaired.std(axis=0) / self._rms)), 1.0)
            limits = activity * self._error_limits
            has_offset = self.is_failed & ~is_flat & (spreads < limits)
            self._offset_cell_counts = (self._offset_cell_counts + 1) * has_offset
            has_recovered = has_offset & (np.hypot(offsets, spreads) < limits)
            has_recovered |= self._offset_cell_counts >= OFFSET_RECOVERY_CELLS
            levels = np.where(has_recovered, levels + offsets, levels)
            self.is_failed = self.is_failed & ~has_recovered
            self._offset_cell_counts *= self.is_failed
        self.is_failed, self._is_flat = self.is_failed | is_flat, is_flat
        has_gap = np.isnan(samples).all(axis=0)
        is_faulty = self.is_failed | (has_gap & ~has_gap.all())
        self._fault_cell_counts = (self._fault_cell_counts + 1) * is_faulty
        self.has_lasting_fault |= self._fault_cell_counts >= LASTING_FAULT_CELLS
        self._levels = np.where(has_started, levels, np.nan)


def fit_channel_model(
    frames: Array, samplerate: float, montage: Montage, *, excludes_noisy: bool
) -> ChannelModel:
    """Return the model of the intact parts of `frames`, of shape (frames, samples, channels).

    With `excludes_noisy`, a channel that is noisy throughout is unusable. That is needed only to
    replace it, since a spatial filter gives it little weight anyway.
    """
    length, channel_count = _get_cell_length(samplerate), frames.shape[2]
    groups = frames[:, : frames.shape[1] // length * length]
    groups = groups.reshape(len(frames), -1, length, channel_count)
    cells = (groups[:, 1:] - groups[:, :-1].mean(axis=2, keepdims=True)).reshape(
        -1, length, channel_count
    )
    is_intact = ~_find_flat_cells(groups, montage)
    amplitudes = _compute_cell_amplitudes(cells)
    usual_amplitudes = _compute_lower_quartiles(amplitudes, is_intact)
    # A movement, which raises most channels, counts with at most 3 times the usual amplitude.
    cells /= np.maximum(np.median(amplitudes / usual_amplitudes, axis=1) / 3, 1)[:, None, None]

    # A fault adds to its channel's variance, but hardly biases that channel's prediction.
    covariance, is_usable = _compute_intact_covariance(cells, is_intact)
    for _ in range(2):
        is_complete = is_intact[:, is_usable].all(axis=1, keepdims=True)
        errors = _compute_cell_amplitudes(cells - cells @ _compute_all_weights(covariance)[0].T)
        limits = MIN_CELL_ERROR_RATIO * _compute_lower_quartiles(errors, is_complete & is_usable)
        is_faulty = montage.is_head & is_complete & (errors > np.maximum(limits, usual_amplitudes))
        if not is_faulty.any():
            break
        is_intact &= ~is_faulty
        covariance, is_usable = _compute_intact_covariance(cells, is_intact)

    if excludes_noisy:
        is_usable &= ~_find_noisy_channels(covariance, usual_amplitudes, is_usable, montage)
    interpolation = np.diag(is_usable.astype(float))
    is_source, is_target = montage.is_referential & is_usable, montage.is_referential & ~is_usable
    if is_source.sum() >= MIN_INTERPOLATION_CHANNELS and is_target.any():
        weights = compute_spline_weights(montage.positions[is_source], montage.positions[is_target])
        interpolation[np.ix_(is_target, is_source)] = weights
    covariance = interpolation @ covariance @ interpolation.T
    is_unusable = ~(is_usable & is_intact.any(axis=0)) & montage.is_head
    return ChannelModel("", np.nan, covariance, montage.is_head, is_unusable)


def _find_flat_cells(groups: Array, montage: Montage) -> Array:
    """Return the mask, of shape (cells, channels), of flat cells and those beside them."""
    ranges = np.ptp(groups, axis=2)
    is_flat = ranges == 0
    if montage.is_located.any():
        usual_range = np.median(ranges[..., montage.is_located])
        is_flat |= montage.is_located & (ranges < FLAT_FRACTION * usual_range)
    # The cell in which a channel reaches a rail or leaves it has a step.
    is_flat = scipy.ndimage.maximum_filter1d(is_flat, 3, axis=1)
    return np.asarray(is_flat[:, 1:] | is_flat[:, :-1]).reshape(-1, groups.shape[3])


def _compute_cell_amplitudes(cells: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ntc,ntc->nc", cells, cells) / cells.shape[1]))


def _compute_lower_quartiles(values: Array, mask: Array) -> Array:
    """Return each column's lower quartile in `mask`, or infinity if that is 0 or undefined."""
    ordered = np.sort(np.where(mask, values, np.inf), axis=0)
    quartiles = ordered[mask.sum(axis=0) // 4, np.arange(values.shape[1])]
    return np.where(quartiles > 0, quartiles, np.inf)


def _compute_intact_covariance(cells: Array, is_intact: Array) -> tuple[Array, Array]:
    """Return the covariance of the cells in which all usable channels are intact, and their mask.

    The channels with the fewest intact cells are unusable, as far as is needed to leave enough.
    """
    is_usable = np.ones(cells.shape[2], bool)
    while (is_complete := is_intact[:, is_usable].all(axis=1)).mean() < MIN_INTACT_FRACTION:
        is_usable[np.where(is_usable, is_intact.sum(axis=0), np.inf).argmin()] = False
    rows = cells[is_complete].reshape(-1, cells.shape[2]) * is_usable
    return rows.T @ rows / len(rows), is_usable


def _find_noisy_channels(
    covariance: Array, amplitudes: Array, is_usable: Array, montage: Montage
) -> Array:
    """Return the mask of the electrodes that are larger than their neighbours and unlike them."""
    is_noisy = np.zeros(len(covariance), bool)
    channels = np.flatnonzero(montage.is_referential & is_usable)
    if len(channels) <= MIN_INTERPOLATION_CHANNELS:
        return is_noisy
    positions = montage.positions[channels]
    neighbours = channels[np.argsort(-positions @ positions.T, axis=1)[:, 1:6]]
    usual = np.maximum(np.median(amplitudes[neighbours], axis=1), np.median(amplitudes[channels]))
    unexplained = _compute_all_weights(covariance)[1][channels]
    is_noisy[channels] = (amplitudes[channels] > MIN_NOISY_RATIO * usual) & (
        unexplained > MAX_UNEXPLAINED_FRACTION
    )
    return is_noisy


def compute_spline_weights(sources: Array, targets: Array) -> Array:
    """Return the weights, of shape (targets, sources), that interpolate between unit vectors.

    The kernel is that of "Spherical splines for scalp potential and current density mapping" of
    order 2, which gives each source's noise less weight than the usual order 4.
    """
    degrees = np.arange(1, 50)
    coefficients = np.r_[0, (2 * degrees + 1) / (degrees * (degrees + 1.0)) ** 2]
    kernel = np.polynomial.legendre.legval(np.vstack([sources, targets]) @ sources.T, coefficients)
    kernel = np.pad(kernel, ((0, 0), (0, 1)), constant_values=1)
    count = len(sources)
    system = np.vstack([kernel[:count], np.r_[np.ones(count), 0]])
    system[:count, :count] += 0.01 * np.eye(count)
    return np.asarray(np.linalg.solve(system, kernel[count:].T).T[:, :count])
