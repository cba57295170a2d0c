"""The heart: one sharp beat per cycle, in an ECG channel or in a combination of the others.

On the scalp its topography overlaps that of neural activity, since both reach the reference
electrode. So the average beat is subtracted at each beat, rather than a spatial component.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import scipy

from streambss.artifacts.analysis import AnalysisData
from streambss.artifacts.dsp import (
    TINY,
    compute_robust_covariance,
    compute_robust_std,
    compute_whitener,
    create_mask,
    filter_band,
)
from streambss.artifacts.model import NotDetectedError, SpatialModel
from streambss.block import Array

QRS_BAND_HZ = 8.0, 35.0
# Half the length of the matched filter, which spans a QRS complex.
QRS_RADIUS_SECONDS = 0.08
# A beat extends from its P wave to its T wave: this far before and after the QRS complex.
BEAT_EXTENT_SECONDS = 0.25, 0.5
# The intervals between beats at 200 and at 35 beats a minute.
INTERVAL_RANGE_SECONDS = 0.3, 1.7
# Without an ECG channel, a faster rhythm may be a seizure: spike-and-wave runs at 150 to 240.
MAX_UNCONFIRMED_RATE_BPM = 145
# Beside a slower heart, one above this rate is a foetus's, which is the signal of interest.
MIN_FOETAL_RATE_BPM = 110
# Fewer beats can be regular by chance.
MIN_BEAT_COUNT = 8
# The fraction of the time that passes in intervals within 20% of the one before. Random pulses
# reach 0.2.
MIN_REGULAR_FRACTION = 0.6
# The median beat exceeds the median of the highest other peak in each cycle by this factor. The
# peaks of an oscillation have about equal heights.
MIN_PEAK_RATIO = 1.5
# Over this many beats, a heart is typically further than this from a constant rate. A stimulus
# train is not, even with the error of its detection.
DRIFT_BEAT_COUNT, MIN_TIMING_DRIFT_SECONDS = 50, 0.006
# The matched filter's response to a beat, relative to the median beat.
RESPONSE_RANGE = 0.5, 2.5
# The blind search: its starting directions, its iterations, and the duration that it uses.
SEARCH_START_COUNT, SEARCH_ITERATIONS, SEARCH_SECONDS = 96, 8, 90
# Components are selected above the first frequency, topographies are fitted above the second, and
# waveforms are averaged above the third, which is below the slowest heart's rate.
COMPONENT_HIGHPASS_HZ, TOPOGRAPHY_HIGHPASS_HZ, WAVEFORM_HIGHPASS_HZ = 2.0, 1.0, 0.4
# The heart is a rotating dipole, with some higher-order terms near the chest.
MAX_RANK = 4
# A component exceeds the largest one of the noise by this factor.
MIN_COMPONENT_SNR = 1.2
# Waveforms are stored at this rate, at which linear interpolation is accurate.
TABLE_RATE_HZ = 2000


@dataclass(frozen=True, eq=False)
class HeartModel(SpatialModel):
    """The average beat of each heart, and its detector. Tables are sampled at `TABLE_RATE_HZ`.

    Attributes
    ----------
    detection_weights : ndarray of shape (channels, hearts)
        The combination of channels in which the beats are detected.
    kernels : ndarray of shape (taps, hearts)
        The matched filter, centred on the beat.
    heart_indices : ndarray of int, shape (rank,)
        The heart that each component belongs to.
    waveforms : ndarray of shape (lags, rank)
        Each component's average beat, over `BEAT_EXTENT_SECONDS`.
    """

    detection_weights: Array
    kernels: Array
    heart_indices: Array
    waveforms: Array

    def estimate_components(self, samples: Array, samplerate: float) -> Array | None:
        components = np.zeros((len(samples), self.rank))
        for index, trace in enumerate((samples @ self.detection_weights).T):
            beats = _locate_beats(trace, self.kernels[:, index], samplerate)
            is_own = self.heart_indices == index
            waveforms = self.waveforms[:, is_own]
            components[:, is_own] = _repeat_table(waveforms, beats, len(trace), samplerate)
        return components if components.any() else None

    def merge_with(self, other: HeartModel) -> HeartModel:
        """Return the model of this heart and another one."""
        stacked = ("filters", "detection_weights", "kernels", "waveforms")
        return replace(
            self,
            reason=f"{self.reason}, and a second rhythm of {other.reason}",
            topographies=np.vstack([self.topographies, other.topographies]),
            heart_indices=np.r_[self.heart_indices, other.heart_indices + 1],
            **{name: np.hstack([getattr(self, name), getattr(other, name)]) for name in stacked},  # type: ignore[arg-type]
        )


def _repeat_table(table: Array, beats: Array, length: int, samplerate: float) -> Array:
    """Return the sum of copies of `table`, one around each of the fractional indices `beats`."""
    starts, step = beats - BEAT_EXTENT_SECONDS[0] * samplerate, TABLE_RATE_HZ / samplerate
    rows = np.ceil(starts).astype(int)[:, None] + np.arange(int(len(table) / step))
    positions = (rows - starts[:, None]) * step
    is_inside = (rows >= 0) & (rows < length)
    rows, positions, grid = rows[is_inside], positions[is_inside], np.arange(len(table))
    columns = [np.bincount(rows, np.interp(positions, grid, each), length) for each in table.T]
    return np.column_stack(columns)


def _create_table(values: Array, lag_seconds: Array, extent_seconds: tuple[float, float]) -> Array:
    """Return `values` interpolated over an extent before and after a beat, and 0 beyond them."""
    before, after = np.rint(np.multiply(extent_seconds, TABLE_RATE_HZ))
    spline = scipy.interpolate.CubicSpline(lag_seconds, values, extrapolate=False)
    return np.asarray(np.nan_to_num(spline(np.arange(-before, after + 1) / TABLE_RATE_HZ)))


def _apply_kernel(trace: Array, kernel: Array, samplerate: float) -> Array:
    """Return the matched filter's response, which is 0 where it overlaps an end of `trace`."""
    radius = int(QRS_RADIUS_SECONDS * samplerate)
    lags = np.arange(-radius, radius + 1)
    positions = (len(kernel) - 1) / 2 + lags * TABLE_RATE_HZ / samplerate
    taps = np.interp(positions, np.arange(len(kernel)), kernel) / samplerate
    # The trace is not filtered, so the taps must not respond to an offset or a slope.
    taper = np.hanning(len(lags))
    taps -= taper * taps.sum() / taper.sum() + taper * lags * (taps @ lags) / (taper @ lags**2)
    response = np.zeros(len(trace))
    if len(trace) > len(taps):
        response[radius:-radius] = np.correlate(trace - trace[0], taps)
    return response


def _locate_beats(trace: Array, kernel: Array, samplerate: float) -> Array:
    """Return the fractional sample indices of the beats in `trace`."""
    response = _apply_kernel(trace, kernel, samplerate)
    distance = INTERVAL_RANGE_SECONDS[0] * samplerate
    peaks, _ = scipy.signal.find_peaks(response, RESPONSE_RANGE[0], distance=distance)
    peaks = peaks[response[peaks] < RESPONSE_RANGE[1]]
    left, top, right = response[peaks - 1], response[peaks], response[peaks + 1]
    return np.asarray(peaks + (right - left) / (2 * (2 * top - left - right) + TINY))


def find_regular_intervals(beats: Array, samplerate: float) -> Array:
    """Return whether each interval is a heart's, and within 20% of the one before it."""
    intervals = np.diff(beats)
    is_regular = np.abs(intervals - np.r_[0, intervals][:-1]) < 0.2 * intervals
    return np.asarray(is_regular & (intervals < INTERVAL_RANGE_SECONDS[1] * samplerate))


def _count_regular_samples(beats: Array, samplerate: float) -> float:
    return float(np.diff(beats) @ find_regular_intervals(beats, samplerate))


@dataclass(frozen=True, eq=False)
class _Rhythm:
    """Beats, as fractional sample indices, with the detector that finds them."""

    beats: Array
    weights: Array
    kernel: Array
    rate_bpm: float
    lead_name: str = ""


def detect_heart(data: AnalysisData) -> HeartModel:
    """Return the model of the heartbeat in `data`, or raise `NotDetectedError`."""
    montage = data.montage
    if data.samplerate <= 2 * QRS_BAND_HZ[1]:
        raise NotDetectedError(f"the sample rate is not above {2 * QRS_BAND_HZ[1]:g} Hz")
    if not (montage.is_body & montage.is_writable).any():
        raise NotDetectedError("no channel is a biopotential")
    rhythm = _find_rhythm(data, montage.find_channels("ecg"))
    model, artifact = _fit_model(data, rhythm)
    # Whoever touches the subject or the equipment may add a heartbeat of their own.
    remainder = replace(data, samples=data.samples - artifact)
    with suppress(NotDetectedError):
        other = _find_rhythm(remainder, [])
        cycles = np.interp(other.beats, rhythm.beats, np.arange(len(rhythm.beats)))
        is_same_heart = abs(np.mean(np.exp(2j * np.pi * cycles))) > 0.5
        if other.rate_bpm < MIN_FOETAL_RATE_BPM and not is_same_heart:
            return model.merge_with(_fit_model(remainder, other)[0])
    return model


def _find_rhythm(data: AnalysisData, ecg_channels: list[int]) -> _Rhythm:
    """Return the beats of the first of `ecg_channels` that has any, or else search the others."""
    band = filter_band(data.samples, data.samplerate, *QRS_BAND_HZ)
    for channel in ecg_channels:
        if rhythm := _find_lead_rhythm(data, band, channel):
            return replace(rhythm, lead_name=data.montage.names[channel])
    band *= data.montage.is_body & data.montage.is_writable
    return _search_rhythm(data, band)


def _pick_beats(trace: Array, samplerate: float) -> Array:
    """Return the peaks of a unit-variance `trace` that are comparable to its typical beat."""
    peaks, _ = scipy.signal.find_peaks(trace, 2, distance=INTERVAL_RANGE_SECONDS[0] * samplerate)
    if len(peaks) < MIN_BEAT_COUNT:
        return peaks[:0]
    # Even the slowest heart has this many beats, so the median of the highest ones is typical.
    count = max(int(len(trace) / samplerate / INTERVAL_RANGE_SECONDS[1]), 1)
    return np.asarray(peaks[trace[peaks] > 0.65 * np.median(np.sort(trace[peaks])[-count:])])


def _average_epochs(samples: Array, beats: Array, lags: Array) -> Array:
    """Return the mean of `samples` at `lags` from the fractional indices `beats`."""
    taps = np.arange(-1, 3)
    # Cubic Lagrange interpolation.
    weights = (np.vander(beats % 1, 4) @ np.linalg.inv(np.vander(taps)) / len(beats)).ravel()
    rows = (beats.astype(int)[:, None] + taps).ravel() + lags[:, None]
    selection = scipy.sparse.csr_array(
        (
            np.tile(weights, len(lags)),
            rows.clip(0, len(samples) - 1).ravel(),
            len(weights) * np.arange(len(lags) + 1),
        ),
        shape=(len(lags), len(samples)),
    )
    return np.asarray(selection @ samples)


def _refine_rhythm(
    data: AnalysisData, band: Array, whitener: Array, beats: Array
) -> _Rhythm | None:
    """Fit a matched filter to `beats`, in the channels that `whitener` spans, and apply it."""
    samplerate = data.samplerate
    radius = int(QRS_RADIUS_SECONDS * samplerate) + 1
    lags = np.arange(-radius, radius + 1)
    for _ in range(2):
        if len(beats) < MIN_BEAT_COUNT:
            return None
        left, _, right = np.linalg.svd(_average_epochs(band, beats, lags) @ whitener, False)
        weights = whitener @ right[0]
        kernel = _create_table(
            left[:, 0] * np.hanning(len(lags)), lags / samplerate, (QRS_RADIUS_SECONDS,) * 2
        )
        trace = data.samples @ weights
        height = np.median(_apply_kernel(trace, kernel, samplerate)[np.rint(beats).astype(int)])
        if height <= 0:
            return None
        kernel /= height
        beats = _locate_beats(trace, kernel, samplerate)
    if len(beats) < MIN_BEAT_COUNT:
        return None
    response = _apply_kernel(trace, kernel, samplerate)
    indices = np.rint(beats).astype(int)
    response[create_mask(len(trace), indices - 2 * radius, indices + 2 * radius)] = 0
    rate_bpm = 60 * samplerate / np.median(np.diff(beats))
    has_one_peak_per_cycle = np.median(np.maximum.reduceat(response, indices)) < 1 / MIN_PEAK_RATIO
    if not has_one_peak_per_cycle or rate_bpm < 60 / INTERVAL_RANGE_SECONDS[1]:
        return None
    return _Rhythm(beats, weights, kernel, rate_bpm)


def _find_lead_rhythm(data: AnalysisData, band: Array, channel: int) -> _Rhythm | None:
    """Return the beats of an ECG channel, which may be irregular, or None if it shows none."""
    trace = band[:, channel] / compute_robust_std(band[:, channel])
    low, high = np.quantile(trace, [0.005, 0.995])
    if max(high, -low) < 4:  # The quantiles of Gaussian noise are 2.6.
        return None
    beats = _pick_beats(trace if high > -low else -trace, data.samplerate)
    return _refine_rhythm(data, band, np.eye(band.shape[1])[:, [channel]], beats.astype(float))


def _search_rhythm(data: AnalysisData, band: Array) -> _Rhythm:
    """Return the beats of a heart in any combination of the channels."""
    samplerate = data.samplerate
    whitener = compute_whitener(compute_robust_covariance(band, samplerate))
    white = band[: round(SEARCH_SECONDS * samplerate)] @ whitener
    candidates = []
    for trace in _find_pulsatile_traces(white, samplerate):
        beats = _pick_beats(trace, samplerate)
        regularity = _count_regular_samples(beats, samplerate) / len(trace)
        if regularity > MIN_REGULAR_FRACTION / 2:
            is_foetal = np.median(np.diff(beats)) < 60 * samplerate / MIN_FOETAL_RATE_BPM
            candidates.append((is_foetal, -regularity * np.median(trace[beats]), beats))
    reason = "no combination of the channels has one sharp beat per cycle at a heart's rate"
    for is_foetal in (False, True):
        group = [candidate[1:] for candidate in candidates if candidate[0] == is_foetal]
        for _, beats in sorted(group, key=lambda candidate: candidate[0])[:2]:
            rhythm = _refine_rhythm(data, band, whitener, beats.astype(float))
            if rhythm is None or rhythm.rate_bpm > MAX_UNCONFIRMED_RATE_BPM:
                continue
            regularity = _count_regular_samples(rhythm.beats, samplerate) / len(band)
            if regularity < MIN_REGULAR_FRACTION:
                continue
            if not _has_constant_rate(rhythm.beats / samplerate):
                return rhythm
            reason = (
                f"the pulses at {rhythm.rate_bpm:.0f} a minute have a constant rate, as a stimulus "
                "or a machine has, and no ECG channel confirms them"
            )
    raise NotDetectedError(reason)


def _find_pulsatile_traces(white: Array, samplerate: float) -> Array:
    """Return unit-variance projections of `white` in which every second has a high peak.

    Each direction starts at a sample of high power, and moves to the mean of the peaks that it
    finds in each second. Unlike kurtosis, that criterion ignores rare spikes.
    """
    length = round(samplerate)
    if len(white) < max(MIN_BEAT_COUNT * INTERVAL_RANGE_SECONDS[0] * length, SEARCH_START_COUNT):
        return np.empty((0, len(white)))
    # Bursts of muscle activity are scaled down to the usual power.
    powers = scipy.ndimage.uniform_filter1d(np.vecdot(white, white), 2 * length)
    white = white / np.sqrt(np.maximum(powers, np.median(powers)) + TINY)[:, None]
    white = (white @ compute_whitener(white.T @ white / len(white), 1e-3)).astype(np.float32)
    parts = np.array_split(white, SEARCH_START_COUNT)
    directions = np.array([part[np.vecdot(part, part).argmax()] for part in parts])
    rows = white[: len(white) // length * length]
    unit_rows = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30)
    for _ in range(SEARCH_ITERATIONS):
        peaks = (directions @ rows.T).reshape(len(directions), -1, length).argmax(axis=2)
        directions = unit_rows[peaks + np.arange(0, len(rows), length)].sum(axis=1)
    traces = directions @ white.T
    return np.asarray(traces / (traces.std(axis=1, keepdims=True) + 1e-30))


def _has_constant_rate(times: Array) -> bool:
    """Return whether `times` lie on a regular grid in many groups of `DRIFT_BEAT_COUNT`."""
    if len(times) < 20:  # A heart may be that regular for a few beats.
        return False
    drifts = []
    for group in np.array_split(times, max(len(times) // DRIFT_BEAT_COUNT, 1)):
        # The phases at the best period are not affected by missed or spurious beats.
        periods = np.median(np.diff(times)) * np.linspace(0.97, 1.03, 601)
        phasors = np.exp(2j * np.pi * group / periods[:, None])
        best = np.abs(phasors.sum(axis=1)).argmax()
        phases = np.angle(phasors[best] * phasors[best].sum().conj())
        drifts.append(np.median(np.abs(phases)) * periods[best] / (2 * np.pi))
    return bool(
        np.quantile(drifts, 0.4, method="lower")
        < MIN_TIMING_DRIFT_SECONDS * min(len(times) / DRIFT_BEAT_COUNT, 1)
    )


def _fit_model(data: AnalysisData, rhythm: _Rhythm) -> tuple[HeartModel, Array]:
    """Return the components of the average beat that exceed its noise, and their estimate."""
    evidence = f"{rhythm.rate_bpm:.0f} beats a minute"
    evidence += f", timed by {rhythm.lead_name}" if rhythm.lead_name else ""
    samplerate, beats = data.samplerate, rhythm.beats
    is_used = data.montage.is_body & data.montage.is_writable
    band = filter_band(data.samples, samplerate, TOPOGRAPHY_HIGHPASS_HZ, 40) * is_used
    # At a high rate, the extent shrinks to one cycle.
    scale = min(1, 60 / rhythm.rate_bpm / sum(BEAT_EXTENT_SECONDS)) * samplerate
    lags = np.arange(-int(BEAT_EXTENT_SECONDS[0] * scale), int(BEAT_EXTENT_SECONDS[1] * scale) + 1)
    # The components are selected without the slow waves, which would dominate the noise.
    fast_band = filter_band(band, samplerate, COMPONENT_HIGHPASS_HZ)
    odd, even = (_average_epochs(fast_band, half, lags) for half in (beats[::2], beats[1::2]))
    whitener = compute_whitener(compute_robust_covariance(fast_band, samplerate), 1e-4)
    _, strengths, right = np.linalg.svd((odd + even) / 2 @ whitener, full_matrices=False)
    # Half the difference between the two averages has the same noise, and no heart.
    noise_strength = np.linalg.norm((odd - even) / 2 @ whitener, 2)
    rank = min(int(np.sum(strengths > MIN_COMPONENT_SNR * noise_strength)), MAX_RANK)
    if not rank:
        raise NotDetectedError(f"the heart ({evidence}) does not appear in the other channels")
    filters = whitener @ right[:rank].T / strengths[:rank]
    average = _average_epochs(band, beats, lags)
    topographies = np.linalg.lstsq(average @ filters, average)[0]

    components = filter_band(data.samples @ filters, samplerate, WAVEFORM_HIGHPASS_HZ)
    waveforms = _average_epochs(components, beats, lags)
    waveforms -= np.linspace(waveforms[0], waveforms[-1], len(lags))
    waveforms = _create_table(waveforms, lags / samplerate, BEAT_EXTENT_SECONDS)
    model = HeartModel(
        evidence,
        np.nan,
        filters,
        topographies,
        1.0 * is_used,
        rhythm.weights[:, None],
        rhythm.kernel[:, None],
        np.zeros(rank, int),
        waveforms,
    )
    artifact = model.estimate_artifact(data.samples, samplerate)
    assert artifact is not None
    weights = is_used / compute_robust_std(band)
    before, after = (
        np.linalg.norm(scipy.signal.detrend(_average_epochs(each, beats, lags), axis=0) * weights)
        for each in (data.samples, data.samples - artifact)
    )
    return replace(model, residual_fraction=float(after / before)), artifact
