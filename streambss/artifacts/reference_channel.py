"""Whatever follows one channel, such as an EOG lead or an accelerometer: ``like:CHANNEL``."""

from dataclasses import dataclass, replace

import numpy as np

from streambss.artifacts.analysis import AnalysisData
from streambss.artifacts.dsp import (
    compute_robust_std,
    compute_whitener,
    create_mask,
    filter_band,
    find_runs,
    subtract_baseline,
)
from streambss.artifacts.model import NotDetectedError, SpatialModel
from streambss.block import Array

# Correlations are measured above this frequency, since any two drifts correlate.
HIGHPASS_HZ = 1.0
# Neural sources reach a correlation of 0.5 with an EOG channel.
MIN_CORRELATION = 0.6
# An intermittent component needs only the first correlation overall, if it has the second while
# it is large.
MIN_OVERALL_CORRELATION, MIN_BURST_CORRELATION = 0.2, 0.8
# A component is intermittent if its samples beyond this many robust standard deviations hold
# most of its power. It is then corrected only within MARGIN_PERIODS / HIGHPASS_HZ of them.
BURST_THRESHOLD, MARGIN_PERIODS = 4.0, 0.4
BASELINE_PERIODS = 3.0
# The topography varies, and a filter with less loading would cancel a part of the artefact.
DIAGONAL_LOADING = 0.05


def _get_highpass_hz(samplerate: float) -> float:
    return min(HIGHPASS_HZ, samplerate / 100)


@dataclass(frozen=True, eq=False)
class ReferenceModel(SpatialModel):
    """One component, corrected where its magnitude exceeds `threshold`, which may be 0."""

    threshold: float

    def estimate_components(self, samples: Array, samplerate: float) -> Array | None:
        component, highpass_hz = samples @ self.filters, _get_highpass_hz(samplerate)
        is_large = np.abs(filter_band(component[:, 0], samplerate, highpass_hz)) >= self.threshold
        if not is_large.any():
            return None
        starts, stops = find_runs(is_large).T
        period = samplerate / highpass_hz
        margin = round(MARGIN_PERIODS * period)
        mask = create_mask(len(samples), starts - margin, stops + margin)
        return subtract_baseline(component, mask, BASELINE_PERIODS * period)


def detect_correlated_component(data: AnalysisData, channel: int) -> ReferenceModel:
    """Return the component of the writable channels that follows `channel`."""
    samplerate, name = data.frame_samplerate, data.montage.names[channel]
    highpass_hz = _get_highpass_hz(samplerate)
    band = np.concatenate([filter_band(frame, samplerate, highpass_hz) for frame in data.frames])
    reference, band = band[:, channel], band * data.montage.is_writable
    if not np.ptp(data.frames[..., channel], axis=1).any():
        raise NotDetectedError(f"{name} is constant")
    reference = reference / reference.std()
    # The cube weights the reference's large excursions above the neural signal that it contains.
    topography = band.T @ reference**3
    whitener = compute_whitener(band.T @ band / len(band), DIAGONAL_LOADING)
    weights = whitener @ (topography @ whitener)
    component = band @ weights
    if not component.any():
        raise NotDetectedError("the other channels are constant")
    weights, component = weights / component.std(), component / component.std()
    correlation = abs(reference @ component) / len(band)
    powers = component**2
    burst_correlation = abs(reference @ component**3) / np.sqrt(
        powers @ powers * (reference**2 @ powers)
    )
    # A combination of many channels that is fitted to the reference correlates with it by chance.
    chance = 4 * np.sqrt(data.montage.is_writable.sum() / len(band))
    required = (
        MIN_OVERALL_CORRELATION if burst_correlation > MIN_BURST_CORRELATION else MIN_CORRELATION
    )
    if correlation < max(required, chance):
        raise NotDetectedError(f"the highest correlation with {name} is {correlation:.2f}")
    threshold = BURST_THRESHOLD * float(compute_robust_std(component))
    is_intermittent = powers[np.abs(component) > threshold].sum() > 0.5 * powers.sum()
    model = ReferenceModel(
        f"correlation {correlation:.2f} with {name}",
        np.nan,
        weights[:, None],
        (component @ band / len(band))[None],
        1.0 * data.montage.is_writable,
        threshold * is_intermittent,
    )
    artifact = model.estimate_artifact(band, samplerate)
    assert artifact is not None
    scales = compute_robust_std(band)
    before, after = (
        np.linalg.norm(reference**3 @ each / scales) for each in (band, band - artifact)
    )
    return replace(model, residual_fraction=after / before)
