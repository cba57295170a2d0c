"""Horizontal eye movements: steps of opposite sign on the two sides of the forehead.

The gaze's time course below 15 Hz is subtracted, times its topography, from one saccade to the
next one that follows closely.
"""

import re
from dataclasses import dataclass

import numpy as np
import scipy

from streambss.artifacts import ocular
from streambss.artifacts.analysis import AnalysisData
from streambss.artifacts.dsp import compute_robust_std, create_mask
from streambss.artifacts.model import NotDetectedError
from streambss.artifacts.montage import compute_angles
from streambss.block import Array

# A saccade is complete within this time.
SACCADE_SECONDS = 0.12
# A running median over two cycles of the alpha rhythm removes it, and preserves steps.
MEDIAN_SECONDS = 0.2
# In standard deviations of the background: a step that is evidence of eye movements, and one
# that is corrected once their topography is known.
MIN_EVIDENCE_STEP, MIN_CORRECTED_STEP = 5.0, 3.5
MIN_SACCADE_COUNT = 4
# The corrected interval extends this far around a saccade, and across a fixation up to this long.
MARGIN_SECONDS, MAX_FIXATION_SECONDS = 0.3, 4.0
# The potential of the outer corner of an eye falls by a factor of e over this angle.
DECAY_DEGREES = 40
# The fraction of a deflection that may differ from that profile.
MAX_MISFIT = 0.4
# The diagonal loading of the filter for the fitted topography, and for the approximate profile.
DIAGONAL_LOADING, PROFILE_DIAGONAL_LOADING = 0.02, 1.0
HORIZONTAL_EOG_PATTERN = re.compile(r"hor|h[ _-]?eog|eog[ _-]?h", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class GazeModel(ocular.OcularModel):
    """Horizontal eye movements."""

    averaging_seconds = 0.1

    @classmethod
    def smooth_components(cls, components: Array, samplerate: float) -> Array:
        smooth = super().smooth_components(components.ravel(), samplerate)
        length = round(MEDIAN_SECONDS * samplerate) | 1
        medians = scipy.ndimage.median_filter(smooth, length, mode="nearest")
        return np.asarray(medians).reshape(components.shape)

    def find_intervals(self, samples: Array, trace: Array, samplerate: float) -> Array:
        lag, margin = round(SACCADE_SECONDS * samplerate), round(MARGIN_SECONDS * samplerate)
        steps = np.abs(ocular.compute_differences(trace, lag))
        ends, _ = scipy.signal.find_peaks(np.append(steps, 0), self.threshold, distance=lag)
        deflections = self.measure_deflections(samples, samplerate, *_bracket_steps(ends, lag))
        # A saccade during a blink does not match, but the one before or after it does.
        matches, reach = ends[self.match_topography(deflections)], MAX_FIXATION_SECONDS * samplerate
        ends = ends[np.searchsorted(matches, ends + reach) > np.searchsorted(matches, ends - reach)]
        # The next saccade may lie just beyond the end of a live window.
        following = np.append(ends[1:], len(trace))
        stops = np.where(following - ends < reach, following, ends)
        return create_mask(len(trace), ends - lag - margin, stops + margin)


def _bracket_steps(ends: Array, lag: int) -> tuple[Array, Array]:
    """Return indices in the fixations before and after the steps that take `lag` samples."""
    return ends - lag - lag // 3, ends + lag // 3


def detect_eye_movements(data: AnalysisData) -> GazeModel:
    """Return the model of the horizontal eye movements in `data`, or raise `NotDetectedError`."""
    band, samplerate = ocular.filter_ocular_band(data), data.samplerate
    weights = ocular.compute_channel_weights(data, band)
    lag, margin = round(SACCADE_SECONDS * samplerate), round(MARGIN_SECONDS * samplerate)
    ends, deflections = _find_saccades(data, band)
    if len(ends) < MIN_SACCADE_COUNT:
        raise NotDetectedError(
            f"fewer than {MIN_SACCADE_COUNT} steps have opposite signs on the left and the right"
        )
    topographies = np.median(deflections, axis=0, keepdims=True) * (weights > 0)
    mask = create_mask(len(band), ends - lag - margin, ends + margin)
    background = band if mask.mean() > 0.8 else band[~mask]
    filters = ocular.fit_filters(topographies, background.T @ background, DIAGONAL_LOADING)
    trace = GazeModel.extract_trace(data.samples @ filters[:, 0], samplerate)
    threshold = MIN_CORRECTED_STEP * _compute_step_deviation(trace, samplerate)
    reason = ocular.describe_events(
        data, f"{len(ends)} horizontal saccades", topographies[0] * weights
    )
    model = GazeModel(
        reason,
        np.nan,
        filters,
        topographies,
        1.0 * data.montage.is_head,
        threshold,
        weights,
        2 * ocular.compute_background_power(band, weights, 2 * lag),
    )
    return ocular.measure_residual(model, data, *_bracket_steps(ends, lag))


def _compute_gaze_potential(positions: Array) -> Array:
    right, left = (compute_angles(positions, (side, 1, -0.5)) for side in (1, -1))
    return np.asarray(np.exp(-right / DECAY_DEGREES) - np.exp(-left / DECAY_DEGREES))


def _compute_step_deviation(trace: Array, samplerate: float) -> float:
    """Return the standard deviation of the steps of `trace` in its quieter seconds."""
    steps = ocular.compute_differences(trace, round(SACCADE_SECONDS * samplerate))
    segments = np.array_split(steps, max(round(len(steps) / samplerate / 3), 1))
    return float(np.quantile([compute_robust_std(each) for each in segments], 0.3, method="lower"))


def _find_steps(data: AnalysisData, trace: Array) -> tuple[Array, Array]:
    """Return the ends of the steps in `trace`, and their deflections, signed as for a rise."""
    lag = round(SACCADE_SECONDS * data.samplerate)
    trace = GazeModel.extract_trace(trace, data.samplerate)
    steps = ocular.compute_differences(trace, lag)
    threshold = MIN_EVIDENCE_STEP * _compute_step_deviation(trace, data.samplerate)
    ends, _ = scipy.signal.find_peaks(np.abs(steps), threshold, distance=2 * lag)
    # The gaze stays where a saccade leaves it, whereas a wave returns.
    later = trace[np.minimum(ends + lag, len(trace) - 1)] - trace[np.maximum(ends - 2 * lag, 0)]
    ends = ends[later / steps[ends] > 0.6]
    deflections = GazeModel.measure_deflections(
        data.samples, data.samplerate, *_bracket_steps(ends, lag)
    )
    return ends, deflections * np.sign(steps[ends])[:, None]


def _find_saccades(data: AnalysisData, band: Array) -> tuple[Array, Array]:
    """Return the end indices of the horizontal saccades, and their deflections."""
    montage = data.montage
    for channel in montage.find_channels("eog"):
        if HORIZONTAL_EOG_PATTERN.search(montage.names[channel]) and band[:, channel].any():
            return _find_steps(data, data.samples[:, channel])
    # A noisy electrode would dominate the comparison with the profile.
    levels = compute_robust_std(band[:, montage.is_located])
    is_active = levels < 2.5 * np.median(levels) if len(levels) else np.zeros(0, bool)
    channels = np.flatnonzero(montage.is_located)[is_active]
    profile = montage.sample_field(_compute_gaze_potential)[is_active]
    # F3 and F4 have 0.15, and are the last pair that sees more of the eyes than of the brain.
    if min(profile.max(initial=0), -profile.min(initial=0)) < 0.1:
        raise NotDetectedError(
            "there is no horizontal EOG channel, and no frontal channel on each side with a "
            "standard name or a position"
        )
    # The filter passes the expected profile and suppresses the rest. It ignores the reference.
    centred = band[:, channels] - band[:, channels].mean(axis=1, keepdims=True)
    weights = ocular.fit_filters(
        (profile - profile.mean())[None], centred.T @ centred, PROFILE_DIAGONAL_LOADING
    )[:, 0]
    ends, deflections = _find_steps(data, data.samples[:, channels] @ (weights - weights.mean()))
    scalp = deflections[:, channels] - np.median(deflections[:, channels], axis=1, keepdims=True)
    right, left = scalp @ profile.clip(0), scalp @ profile.clip(None, 0)
    # An electrode pop or a focal slow wave is on one side only.
    is_bilateral = np.minimum(right, left) > 0.2 * np.maximum(right, left)
    is_saccade = is_bilateral & (ocular.compute_misfits(scalp, profile) < MAX_MISFIT)
    return ends[is_saccade], deflections[is_saccade]
