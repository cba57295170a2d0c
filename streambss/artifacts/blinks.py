"""Blinks: fast positive pulses that are largest over the eyes and fall off steeply behind them.

Each blink's time course below 15 Hz is subtracted, times its topography, for its duration only.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from streambss.artifacts import ocular
from streambss.artifacts.analysis import AnalysisData
from streambss.artifacts.dsp import (
    TINY,
    compute_robust_covariance,
    compute_robust_std,
    create_mask,
    find_runs,
)
from streambss.artifacts.heart import find_regular_intervals
from streambss.artifacts.model import NotDetectedError
from streambss.artifacts.montage import compute_angles
from streambss.block import Array

# The width at half height. Epileptic spikes are narrower, and slow waves are wider.
WIDTH_RANGE_SECONDS = 0.06, 0.45
# The lid closes within this time.
RISE_SECONDS = 0.15
# In standard deviations of the background. Gaussian noise exceeds it a few times a day.
MIN_HEIGHT = 5.0
# Once the topography is known, a blink is a rise of this many standard deviations plus this
# fraction of the median blink.
MIN_RISE_STDS, MIN_RISE_FRACTION = 2.0, 0.15
# The corrected interval extends this far before the rise, and after the fall to half height.
MARGINS_SECONDS = 0.12, 0.35
# The limits of a lid closure, and of the undershoot that an amplifier's high-pass filter adds.
MAX_CLOSURE_SECONDS, MAX_UNDERSHOOT_SECONDS = 1.0, 1.2
# The positive wave of a K-complex follows a trough of more than this fraction of its rise.
MAX_TROUGH_FRACTION = 0.5
# A deflection of other topography with this multiple of the median blink's power is a movement.
MIN_MOVEMENT_RATIO = 9.0
# The least cosine between the topographies of two blinks.
MIN_SIMILARITY = 0.8
# With electrode positions or an EOG channel, two matching pulses suffice. Otherwise three do.
MIN_BLINK_COUNT = 2
# Some recorders store negative up. Neural transients are negative too, so inverted blinks must be
# numerous, narrower than a K-complex, and seen by a frontopolar electrode.
MIN_INVERTED_BLINK_COUNT, MAX_INVERTED_WIDTH_SECONDS = 8, 0.25
# A blink's potential falls by a factor of e over this angle from Fpz: to 0.4 at F3, 0.15 at C3.
BLINK_DECAY_DEGREES = 38
# Frontal slow waves are about Gaussian around Fz, with this width.
SLOW_WAVE_WIDTH_DEGREES = 80
# The fraction of a deflection that may differ from the blink profile.
MAX_MISFIT = 0.4
# The topography varies from blink to blink, and a filter with less loading would cancel a part.
DIAGONAL_LOADING = 0.5
# With this many channels, a second component is corrected if it has this fraction of the blinks'
# power, and this multiple of the background's.
MIN_DENSE_CHANNELS, MIN_COMPONENT_FRACTION, MIN_COMPONENT_RATIO = 12, 0.005, 3.0


@dataclass(frozen=True, eq=False)
class BlinkModel(ocular.OcularModel):
    """Blinks. The first component is positive during a blink.

    Attributes
    ----------
    background_std : float
        The standard deviation of that component's change over `RISE_SECONDS` between blinks.
    movement_power : float
        The weighted power above which a deflection of another topography is a movement.
    """

    averaging_seconds = 0.04

    background_std: float
    movement_power: float

    def find_intervals(self, samples: Array, trace: Array, samplerate: float) -> Array:
        lag = round(RISE_SECONDS * samplerate)
        rises = ocular.compute_differences(trace, lag)
        # The padding makes a rise that continues at the end of a live window a peak.
        peaks, _ = scipy.signal.find_peaks(np.append(rises, 0), self.threshold, distance=lag)
        deflections = self.measure_deflections(samples, samplerate, peaks - lag, peaks)
        # In a dense montage, the topography alone distinguishes a K-complex.
        is_sparse = np.count_nonzero(self.channel_weights) < MIN_DENSE_CHANNELS
        mask, level = np.zeros(len(trace), bool), 0.0
        for peak in peaks[self.match_topography(deflections)].tolist():
            onset = max(peak - lag, 0)
            start = max(onset - round(MARGINS_SECONDS[0] * samplerate), 0)
            if not mask[start]:
                if is_sparse and _follows_trough(trace, onset, rises[peak], samplerate):
                    continue
                level = trace[start]
            elif trace[peak] < level + self.threshold / 2:  # It is the end of an undershoot.
                continue
            stop = self._find_stop(trace - level, peak, samplerate)
            mask[self._exclude_movements(samples, start, peak, stop, lag)] = True
        return mask

    def _exclude_movements(
        self, samples: Array, start: int, peak: int, stop: int, lag: int
    ) -> slice:
        """Return the part of ``start:stop`` around `peak` that is free of movements.

        The filter amplifies a movement, which would displace the baseline at that end.
        """
        deflections = samples[start:stop] - samples[peak]
        powers = self.compute_powers(deflections - deflections @ self.filters @ self.topographies)
        indices, margin = start + np.flatnonzero(powers > self.movement_power), lag // 2
        if (np.abs(indices - peak) < lag + margin).any():
            return slice(0)
        return slice(
            max(indices[indices < peak] + margin, default=start),
            min(indices[indices > peak] - margin, default=stop),
        )

    def _find_stop(self, trace: Array, peak: int, samplerate: float) -> int:
        """Return the index at which `trace` is back at zero, its level before the blink."""
        closure = trace[peak : peak + round(MAX_CLOSURE_SECONDS * samplerate)]
        stop = peak + _count_leading(closure > trace[peak] / 2)
        stop += round(MARGINS_SECONDS[1] * samplerate)
        undershoot = trace[stop : stop + round(MAX_UNDERSHOOT_SECONDS * samplerate)]
        return stop + _count_leading(undershoot < -self.background_std)


def _count_leading(mask: Array) -> int:
    return int(np.append(mask, False).argmin())


def _follows_trough(trace: Array, onset: int, rise: float, samplerate: float) -> bool:
    """Return whether `trace` was far below its median of the last 2 s just before `onset`."""
    baseline = np.median(trace[max(onset - round(2 * samplerate), 0) : onset + 1])
    trough = trace[max(onset - round(0.3 * samplerate), 0) : onset + 1].min()
    return bool(baseline - trough > MAX_TROUGH_FRACTION * rise)


def detect_blinks(data: AnalysisData) -> BlinkModel:
    """Return the model of the blinks in `data`, or raise `NotDetectedError`."""
    band, samplerate = ocular.filter_ocular_band(data), data.samplerate
    weights = ocular.compute_channel_weights(data, band)
    profile = data.montage.sample_field(_compute_blink_potential)
    # Behind the F row, a blink is no larger than the neural signal.
    if profile.max(initial=0) > _compute_blink_potential(np.array([0, 0.4, 0])):
        peaks = _find_frontal_pulses(data, profile, weights)
    elif len(profile) == data.montage.is_head.sum() and not data.montage.find_channels("eog"):
        raise NotDetectedError("there is no frontal or EOG channel")
    else:
        peaks = _find_focal_pulses(data, band, weights)

    before, after = (round(seconds * samplerate) for seconds in (0.3, 0.5))
    mask = create_mask(len(band), peaks - before, peaks + after)
    if mask.mean() > 0.9:
        raise NotDetectedError("the pulses are continuous, unlike blinks")
    epochs = band[np.clip(peaks[:, None] + np.arange(-before, after), 0, len(band) - 1)]
    topographies = _fit_topographies(epochs, before, band[~mask], weights)
    # The filter would learn to cancel any blink that remained in its background.
    strengths = np.abs(band @ (topographies[0] * weights**2))
    starts, stops = find_runs(strengths > 0.35 * np.median(strengths[peaks])).T
    is_background = ~(mask | create_mask(len(band), starts - before, stops + after))
    background = band[is_background if is_background.mean() > 0.2 else ~mask]
    filters = ocular.fit_filters(
        topographies, compute_robust_covariance(background, samplerate), DIAGONAL_LOADING
    )
    trace = BlinkModel.extract_trace(data.samples @ filters[:, 0], samplerate)
    lag = round(RISE_SECONDS * samplerate)
    rises = ocular.compute_differences(trace, lag)
    background_std = float(compute_robust_std(rises[~mask]))
    threshold = MIN_RISE_STDS * background_std + MIN_RISE_FRACTION * float(np.median(rises[peaks]))
    reason = ocular.describe_events(data, f"{len(peaks)} blinks", topographies[0] * weights)
    background_power = ocular.compute_background_power(background, weights, lag)
    blink_power = np.sum((np.median(rises[peaks]) * topographies[0] * weights) ** 2)
    model = BlinkModel(
        reason,
        np.nan,
        filters,
        topographies,
        1.0 * data.montage.is_head,
        threshold,
        weights,
        background_power,
        background_std,
        MIN_MOVEMENT_RATIO * max(blink_power, 4 * background_power),
    )
    return ocular.measure_residual(model, data, peaks - lag, peaks)


def _compute_blink_potential(positions: Array) -> Array:
    return np.exp(-compute_angles(positions, (0, 1, 0)) / BLINK_DECAY_DEGREES)


def _compute_slow_wave_potential(positions: Array) -> Array:
    return np.exp(-((compute_angles(positions, (0, 1, 1)) / SLOW_WAVE_WIDTH_DEGREES) ** 2))


def _find_pulses(
    data: AnalysisData, trace: Array, max_width_seconds: float = WIDTH_RANGE_SECONDS[1]
) -> tuple[Array, Array]:
    """Return the peak indices of the blink-shaped pulses in `trace`, and their deflections."""
    samplerate = data.samplerate
    trace = BlinkModel.extract_trace(trace, samplerate)
    # A running median is the level between pulses, which a high-pass filter would distort.
    trace -= scipy.ndimage.median_filter(trace, round(samplerate) | 1, mode="nearest")
    trace /= compute_robust_std(trace)
    widths = WIDTH_RANGE_SECONDS[0] * samplerate, max_width_seconds * samplerate
    peaks, properties = scipy.signal.find_peaks(
        trace, MIN_HEIGHT, prominence=MIN_HEIGHT, width=widths, wlen=2 * round(samplerate)
    )
    onsets = (2 * properties["left_ips"] - peaks).astype(int).clip(0)
    is_monophasic = [
        not _follows_trough(trace, onset, trace[peak], samplerate)
        for onset, peak in zip(onsets, peaks, strict=True)
    ]
    onsets, peaks = onsets[is_monophasic], peaks[is_monophasic]
    return peaks, BlinkModel.measure_deflections(data.samples, samplerate, onsets, peaks)


def _select_similar(deflections: Array) -> Array:
    """Return the mask of the largest group of `deflections` that have one topography."""
    if not len(deflections):
        return np.zeros(0, bool)
    directions = deflections / (np.linalg.norm(deflections, axis=1, keepdims=True) + TINY)
    is_similar = directions @ directions.T > MIN_SIMILARITY
    return np.asarray(is_similar[is_similar.sum(axis=1).argmax()])


def _is_single_channel(deflections: Array) -> Array:
    """Return whether each deflection is confined to one channel, as an electrode pop is."""
    if deflections.shape[1] < 2:
        return np.zeros(len(deflections), bool)
    second, first = np.sort(np.abs(deflections), axis=1)[:, -2:].T
    return np.asarray(second < 0.25 * first)


def _find_frontal_pulses(data: AnalysisData, profile: Array, weights: Array) -> Array:
    """Return the peaks of the pulses that have a blink's polarity and front-to-back gradient."""
    is_active = weights[data.montage.is_located] > 0
    channels, profile = np.flatnonzero(data.montage.is_located)[is_active], profile[is_active]
    if not len(channels):
        raise NotDetectedError("the channels are flat")
    has_gradient = np.ptp(profile) > 0.4 * profile.max()
    contrast = profile - has_gradient * profile.mean()
    slow_wave = data.montage.sample_field(_compute_slow_wave_potential)[is_active]
    found, pulse_count = [], 0
    for sign in (1, -1):
        trace = sign * data.samples[:, channels] @ contrast
        peaks, deflections = _find_pulses(
            data, trace, WIDTH_RANGE_SECONDS[1] if sign > 0 else MAX_INVERTED_WIDTH_SECONDS
        )
        scalp, is_blink = sign * deflections[:, channels], np.ones(len(peaks), bool)
        if has_gradient:
            # The margin is for montages with two rows, which both profiles fit.
            limits = np.minimum(ocular.compute_misfits(scalp, slow_wave) + 0.05, MAX_MISFIT)
            is_blink &= ocular.compute_misfits(scalp, profile) < limits
        if np.sum(profile > 0.35 * profile.max()) > 1:
            is_blink &= ~_is_single_channel(scalp)
        is_blink &= _select_similar(deflections[is_blink] * weights).sum() >= MIN_BLINK_COUNT
        found.append(peaks[is_blink])
        pulse_count += len(peaks)
    upright, inverted = found
    if (
        len(inverted) >= max(MIN_INVERTED_BLINK_COUNT, 3 * len(upright))
        and profile.max() > 0.5
        and not _is_rhythmic(inverted, data.samplerate)
    ):
        return inverted
    if len(upright) >= MIN_BLINK_COUNT:
        return upright
    if pulse_count < MIN_BLINK_COUNT:
        raise NotDetectedError(f"fewer than {MIN_BLINK_COUNT} frontal pulses have a blink's shape")
    raise NotDetectedError("the frontal pulses lack a blink's polarity or front-to-back gradient")


def _is_rhythmic(peaks: Array, samplerate: float) -> bool:
    """Return whether most `peaks` follow at regular intervals, as T waves and seizures do."""
    return bool(find_regular_intervals(peaks, samplerate).mean() > 0.6)


def _find_focal_pulses(data: AnalysisData, band: Array, weights: Array) -> Array:
    """Return the peaks of blinks where positions are unknown, and so is the polarity.

    They are irregular pulses of one sign, which are large in a few channels only.
    """
    eog_channels = data.montage.find_channels("eog")
    peakedness = np.quantile(np.abs(band), 0.99, axis=0) / compute_robust_std(band)
    head = np.flatnonzero(data.montage.is_head & (weights > 0))
    best_peaks, best_score = np.zeros(0, int), 0.0
    for channel in dict.fromkeys([*eog_channels, *head[np.argsort(-peakedness[head])[:6]]]):
        pulses = [_find_pulses(data, sign * data.samples[:, channel]) for sign in (1, -1)]
        pulse_count = sum(len(peaks) for peaks, _ in pulses)
        for peaks, deflections in pulses:
            is_similar = _select_similar(deflections * weights)
            peaks, deflections = peaks[is_similar], deflections[is_similar] * weights
            if len(peaks) < max(MIN_BLINK_COUNT + (channel not in eog_channels), pulse_count / 2):
                continue
            topography = np.median(deflections, axis=0)
            score = len(peaks) * np.log1p(np.abs(topography).max())
            if (
                score > best_score
                and not _is_rhythmic(peaks, data.samplerate)
                and (channel in eog_channels or _is_focal(topography[head]))
            ):
                best_peaks, best_score = peaks, score
    if not len(best_peaks):
        raise NotDetectedError(
            "the channels have no standard names or positions, and no focal pulse of one sign "
            "recurs in them with the shape of a blink"
        )
    return best_peaks


def _is_focal(topography: Array) -> bool:
    """Return whether `topography` is large in at least two channels and small in most."""
    if _is_single_channel(topography[None])[0] or len(topography) < 4:
        return False
    # The shortest range that holds half the channels is the level far from the eyes.
    ordered, half = np.sort(topography), (len(topography) + 1) // 2
    spread = np.min(ordered[half - 1 :] - ordered[: len(ordered) - half + 1])
    return bool(spread < 0.2 * np.ptp(ordered) and np.ptp(ordered) > 0.5 * np.abs(ordered).max())


def _fit_topographies(epochs: Array, peak_index: int, background: Array, weights: Array) -> Array:
    """Return the topographies of the blinks in `epochs`, as (rank, channels).

    The lid and the eyeball move at different times, and the two eyes by different amounts. A dense
    montage resolves that as a second component. In a sparse one it would cost too much signal.
    """
    average = np.median(epochs, axis=0)
    waveform = np.linalg.svd(average * weights, full_matrices=False)[0][:, 0]
    first = np.sign(waveform[peak_index]) * waveform @ average
    if np.count_nonzero(weights) < MIN_DENSE_CHANNELS:
        return np.asarray(first[None])
    direction = first * weights / np.linalg.norm(first * weights)
    amplitudes = epochs @ (direction * weights)
    remainders = epochs * weights - amplitudes[..., None] * direction
    # A movement raises most channels, and would dominate the remainders.
    levels = np.median(remainders.std(axis=1)[:, weights > 0], axis=1)
    rows = np.concatenate(remainders[levels <= 2 * np.median(levels)])
    powers, directions = np.linalg.eigh(rows.T @ rows / len(rows))
    second = directions[:, -1]
    min_power = max(
        MIN_COMPONENT_RATIO * float(compute_robust_std(background @ (weights * second))) ** 2,
        MIN_COMPONENT_FRACTION * float(np.mean(amplitudes**2)),
    )
    # A component that lies mostly away from the eyes is a movement of the head.
    is_near_eyes = np.abs(direction) > 0.35 * np.abs(direction).max()
    if powers[-1] < min_power or np.sum(second[is_near_eyes] ** 2) < 0.6:
        return np.asarray(first[None])
    return np.array([first, second / np.where(weights > 0, weights, np.inf)])
