"""What blinks and horizontal eye movements share: deflections with one topography."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import scipy

from streambss.artifacts.analysis import AnalysisData
from streambss.artifacts.dsp import (
    TINY,
    compute_robust_std,
    compute_whitener,
    filter_band,
    subtract_baseline,
)
from streambss.artifacts.model import NotDetectedError, SpatialModel
from streambss.block import Array

# The eyes and the lids are too slow to produce anything above this.
LOWPASS_HZ = 15.0
MIN_SAMPLERATE_HZ = 40
# The background covariance is measured above this, where there is no drift.
BACKGROUND_HIGHPASS_HZ = 1.0
# The baseline follows the samples over this time, so that drift is not subtracted.
BASELINE_SECONDS = 4.0


@dataclass(frozen=True, eq=False)
class OcularModel(SpatialModel):
    """An ocular artefact. The first component is the one in which events are detected.

    Attributes
    ----------
    threshold : float
        The least deflection of that component that is an event.
    channel_weights : ndarray of shape (channels,)
        The weights with which deflections are compared with the topography.
    background_power : float
        The weighted power by which a deflection may differ from the topography in any case.
    """

    #: The duration of the mean that gives the channels' values at one time.
    averaging_seconds: ClassVar[float]

    threshold: float
    channel_weights: Array
    background_power: float

    @classmethod
    def smooth_components(cls, components: Array, samplerate: float) -> Array:
        """Return `components`, which have time on axis 0, without what the eyes cannot produce."""
        return filter_band(components, samplerate, high_hz=LOWPASS_HZ)

    @classmethod
    def extract_trace(cls, component: Array, samplerate: float) -> Array:
        """Return one combination of channels as events are detected in it."""
        return remove_drift(cls.smooth_components(component, samplerate), samplerate)

    def find_intervals(self, samples: Array, trace: Array, samplerate: float) -> Array:
        """Return the mask of the events in `samples`, whose first component is `trace`."""
        raise NotImplementedError

    def estimate_components(self, samples: Array, samplerate: float) -> Array | None:
        components = self.smooth_components(samples @ self.filters, samplerate)
        components = np.column_stack([remove_drift(each, samplerate) for each in components.T])
        mask = self.find_intervals(samples, components[:, 0], samplerate)
        if not mask.any():
            return None
        return subtract_baseline(components, mask, BASELINE_SECONDS * samplerate)

    @classmethod
    def measure_deflections(
        cls, samples: Array, samplerate: float, starts: Array, stops: Array
    ) -> Array:
        """Return the change of each channel from `starts` to `stops`, as (events, channels)."""
        radius = round(cls.averaging_seconds * samplerate / 2)
        lags = np.arange(-radius, radius + 1)
        before, after = (
            samples[np.clip(indices[:, None] + lags, 0, len(samples) - 1)].mean(axis=1)
            for indices in (starts, stops)
        )
        return np.asarray(after - before)

    def match_topography(self, deflections: Array) -> Array:
        """Return whether each row of `deflections` is large, and is mostly the artefact."""
        amplitudes = deflections @ self.filters
        artifacts = amplitudes @ self.topographies
        unexplained, explained = map(self.compute_powers, (deflections - artifacts, artifacts))
        is_large = np.abs(amplitudes[:, 0]) > self.threshold / 3
        return np.asarray(is_large & (unexplained < explained + self.background_power))

    def compute_powers(self, deflections: Array) -> Array:
        return np.asarray(np.square(deflections * self.channel_weights).sum(axis=1))


def remove_drift(trace: Array, samplerate: float) -> Array:
    """Return `trace` without the running median of its slope, which no pulse or step affects."""
    lag = round(samplerate / 2)
    slopes = scipy.ndimage.median_filter(compute_differences(trace, lag) / lag, 8 * lag + 1)
    return np.asarray(trace - np.cumsum(slopes))


def compute_differences(trace: Array, lag: int) -> Array:
    """Return the change of `trace` over the last `lag` samples."""
    return np.asarray(trace - trace[np.maximum(np.arange(len(trace)) - lag, 0)])


def filter_ocular_band(data: AnalysisData) -> Array:
    """Return the samples in the band of the eyes, with zeros for channels that cannot see them."""
    if data.samplerate < MIN_SAMPLERATE_HZ:
        raise NotDetectedError(f"the sample rate is below {MIN_SAMPLERATE_HZ} Hz")
    if not data.montage.is_head.any():
        raise NotDetectedError("no channel is a sensor on the head")
    band = filter_band(data.samples, data.samplerate, BACKGROUND_HIGHPASS_HZ, LOWPASS_HZ)
    band[:, ~data.montage.is_head & (data.montage.sensor_types != "eog")] = 0
    return band


def fit_filters(topographies: Array, covariance: Array, loading: float) -> Array:
    """Return the filters that pass `topographies` with the least power of a background."""
    whitener = compute_whitener(covariance, loading)
    return np.asarray(whitener @ np.linalg.pinv(topographies @ whitener))


def compute_channel_weights(data: AnalysisData, band: Array) -> Array:
    """Return weights that make the sensor types comparable, and are 0 for inactive channels."""
    deviations = compute_robust_std(band)
    is_active = np.isfinite(deviations)
    scales = data.montage.compute_type_scales(np.where(is_active, deviations, 0) ** 2)
    # A channel that is much noisier than its type counts by its own level.
    return np.asarray(is_active / np.maximum(scales, deviations))


def compute_background_power(band: Array, weights: Array, lag: int) -> float:
    """Return the weighted power of the changes over `lag` samples in the upper quartile."""
    changes = np.diff(band[::lag], axis=0) * weights
    return float(np.quantile(np.vecdot(changes, changes), 0.75))


def describe_events(data: AnalysisData, events: str, topography: Array) -> str:
    """Return the evidence for some `events` with a weighted `topography`."""
    largest = data.montage.names[np.argmax(np.abs(topography) * data.montage.is_head)]
    return f"{events} in {data.duration_seconds:.0f} s, largest in {largest}"


def compute_misfits(deflections: Array, profile: Array) -> Array:
    """Return the fraction of each deflection that a positive multiple of `profile` leaves.

    The reference electrode adds a constant to all channels, so the means are ignored.
    """
    deflections = deflections - deflections.mean(axis=1, keepdims=True)
    profile = profile - profile.mean()
    products = np.vecdot(deflections, deflections) * (profile @ profile)
    return np.asarray(1 - (deflections @ profile).clip(0) ** 2 / (products + TINY))


def measure_residual[Model: OcularModel](
    model: Model, data: AnalysisData, starts: Array, stops: Array
) -> Model:
    """Return `model` with the fraction that it leaves of the changes from `starts` to `stops`."""
    artifact = model.estimate_artifact(data.samples, data.samplerate)
    if artifact is None:
        raise NotDetectedError("the candidate events do not share one topography")
    weights = model.topographies[0] * model.channel_weights**2 * model.channel_gains
    before, removed = (
        model.measure_deflections((each @ weights)[:, None], data.samplerate, starts, stops)
        for each in (data.samples, artifact)
    )
    return replace(model, residual_fraction=np.abs(before - removed).sum() / np.abs(before).sum())
