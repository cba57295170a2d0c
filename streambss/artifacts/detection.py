"""Running the detectors on an excerpt of a stream, and relating their results to sources."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from streambss.artifacts import bad_channels, blinks, eyes, heart, mains, muscle, reference_channel
from streambss.artifacts.analysis import AnalysisData, AnalysisSnapshot, join_frames
from streambss.artifacts.dsp import TINY, filter_band
from streambss.artifacts.model import ArtifactModel, NotDetectedError, SpatialModel, WindowModel
from streambss.artifacts.names import ARTIFACT_NAMES, LIKE_PREFIX
from streambss.block import Array
from streambss.processor import extract_state, prefix_state

# In the order of removal. Each one is estimated from what the ones before it have left.
WINDOW_DETECTORS: dict[str, Callable[[AnalysisData], WindowModel]] = {
    "heart": heart.detect_heart,
    "blinks": blinks.detect_blinks,
    "eyes": eyes.detect_eye_movements,
    "muscle": muscle.detect_muscle,
}
# These are detected in the decimated samples, and the others in the frames.
DECIMATED_NAMES = {"heart", "blinks", "eyes"}
MODEL_TYPES: dict[str, type[ArtifactModel]] = {
    "mains": mains.MainsModel,
    "bad-channels": bad_channels.ChannelModel,
    "heart": heart.HeartModel,
    "blinks": blinks.BlinkModel,
    "eyes": eyes.GazeModel,
    "muscle": muscle.MuscleModel,
}
# In less time nothing can be distinguished from chance.
MIN_ANALYSIS_SECONDS, MIN_ANALYSIS_SAMPLES = 2, 64
# The fraction by which a correction may raise a channel's variance. The limit does not apply where
# the variance is MAX_DRIFT_RATIO times that of the changes over a second, since any correction
# correlates with such a drift by chance.
MAX_VARIANCE_GAIN, MAX_DRIFT_RATIO = 1e-4, 3.0
# A source is labelled if the artefact is this fraction of its variance. The source with the
# largest fraction needs only the second, since a rare artefact is a small part of any source.
MIN_LABEL_FRACTION, MIN_BEST_LABEL_FRACTION = 0.5, 0.2


@dataclass(frozen=True, eq=False)
class Detections:
    """The results of the detectors, by artefact name.

    Attributes
    ----------
    models : dict of str to ArtifactModel
        It may include "mains" and "bad-channels" without their being requested, since the other
        artefacts are estimated without hum and faults.
    rejections : dict of str to str
        Why an artefact has no model.
    sources : dict of str to tuple of int
        The sources that consist mostly of each artefact.
    """

    models: dict[str, ArtifactModel] = field(default_factory=dict)
    rejections: dict[str, str] = field(default_factory=dict)
    sources: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def merge_with(self, later: Detections) -> Detections:
        """Return the `later` results. An artefact that has only paused keeps its earlier model."""
        return Detections(self.models | later.models, later.rejections, later.sources)

    def get_state(self, names: Sequence[str]) -> dict[str, Array]:
        """Return the state. Its keys use indices, since a name may contain any character."""
        state: dict[str, Array] = {}
        for index, name in enumerate((*ARTIFACT_NAMES, *names)):
            if name in self.models:
                state |= prefix_state(f"model{index}", self.models[name].get_state())
            state[f"rejection{index}"] = np.array(self.rejections.get(name, ""))
            state[f"sources{index}"] = np.array(self.sources.get(name, ()), int)
        return state

    @classmethod
    def from_state(cls, names: Sequence[str], state: Mapping[str, Array]) -> Detections:
        detections = cls()
        for index, name in enumerate((*ARTIFACT_NAMES, *names)):
            if model_state := extract_state(f"model{index}", state):
                model_type = MODEL_TYPES.get(name, reference_channel.ReferenceModel)
                detections.models[name] = model_type.from_state(model_state)
            if rejection := str(state[f"rejection{index}"]):
                detections.rejections[name] = rejection
            detections.sources[name] = tuple(state[f"sources{index}"].tolist())
        return detections


def detect_artifacts(
    snapshot: AnalysisSnapshot,
    names: Sequence[str],
    reference_indices: Mapping[str, int],
    unmixing: Array | None = None,
) -> Detections:
    """Run the detectors of `names`.

    Parameters
    ----------
    snapshot : AnalysisSnapshot
    names : sequence of str
    reference_indices : mapping of str to int
        The channel of each "like:CHANNEL" in `names`.
    unmixing : ndarray of shape (sources, data channels), optional
        The sources to label.
    """
    min_length = max(MIN_ANALYSIS_SECONDS * snapshot.frame_samplerate, MIN_ANALYSIS_SAMPLES)
    if not (snapshot.frames and snapshot.decimated_frames) or len(snapshot.frames[0]) < min_length:
        return Detections()
    detections = Detections()
    frames = _detect_hum(detections, snapshot, unmixing if "mains" in names else None)
    if set(names) == {"mains"}:
        return detections
    channel_model = bad_channels.fit_channel_model(
        frames, snapshot.frame_samplerate, snapshot.montage, excludes_noisy="bad-channels" in names
    )
    detections.models["bad-channels"] = channel_model
    if not (window_names := sort_window_names(names)):
        return detections

    samples = snapshot.join_decimated_frames()
    if isinstance(hum_model := detections.models.get("mains"), mains.MainsModel):
        samples = mains.subtract_decimated_hum(hum_model, samples, snapshot.samplerate)
    monitor = bad_channels.ChannelMonitor(samples.shape[1], snapshot.samplerate)
    monitor.set_model(channel_model)
    for part in np.array_split(samples, len(snapshot.decimated_frames)):
        part[:], _ = monitor.repair_samples(part, np.zeros(part.shape))
    data = AnalysisData(
        snapshot.montage, samples, snapshot.samplerate, frames, snapshot.frame_samplerate
    )
    for name in window_names:
        try:
            if name in WINDOW_DETECTORS:
                model = WINDOW_DETECTORS[name](data)
            else:
                model = reference_channel.detect_correlated_component(data, reference_indices[name])
        except NotDetectedError as error:
            detections.rejections[name] = str(error)
        else:
            data = _add_window_model(detections, name, model, data, unmixing)
    return detections


def _detect_hum(
    detections: Detections, snapshot: AnalysisSnapshot, unmixing: Array | None
) -> Array:
    """Add the result for "mains" to `detections`, and return the frames without the hum."""
    frames, samplerate = np.array(snapshot.frames), snapshot.frame_samplerate
    try:
        detections.models["mains"], cleaned = mains.detect_mains(
            frames, samplerate, snapshot.montage
        )
    except NotDetectedError as error:
        detections.rejections["mains"] = str(error)
        return frames
    if unmixing is not None:
        samples, hum = join_frames(frames), join_frames(frames - cleaned)
        detections.sources["mains"] = _select_sources(unmixing, samples, hum, samplerate)
    return cleaned


def _add_window_model(
    detections: Detections,
    name: str,
    model: WindowModel,
    data: AnalysisData,
    unmixing: Array | None,
) -> AnalysisData:
    """Add `model` to `detections`, and return the data that the next detector is to see."""
    detections.models[name] = model
    if unmixing is None and not isinstance(model, SpatialModel):
        return data
    is_decimated = name in DECIMATED_NAMES
    samples = data.samples if is_decimated else join_frames(data.frames)
    samplerate = data.samplerate if is_decimated else data.frame_samplerate
    if (artifact := model.estimate_artifact(samples, samplerate)) is None:
        return data
    if isinstance(model, SpatialModel):
        gains = _limit_gains(samples, artifact, samplerate)
        detections.models[name] = replace(model, channel_gains=model.channel_gains * gains)
        artifact *= gains
    if unmixing is not None:
        detections.sources[name] = _select_sources(unmixing, samples, artifact, samplerate)
    return replace(data, samples=samples - artifact) if is_decimated else data


def sort_window_names(names: Sequence[str]) -> list[str]:
    """Return those of `names` that have a `WindowModel`, in the order of removal."""
    like_names = [name for name in names if name.startswith(LIKE_PREFIX)]
    ordered = [name for name in WINDOW_DETECTORS if name in names and name != "muscle"]
    return [*ordered, *like_names, *(["muscle"] if "muscle" in names else [])]


def _limit_gains(samples: Array, artifact: Array, samplerate: float) -> Array:
    """Return the largest gains up to 1 with which subtracting `artifact` adds no variance."""
    lag = min(round(samplerate) + 1, len(samples) // 2)
    changes = samples[lag::lag] - samples[:-lag:lag]
    variances, powers = samples.var(axis=0), artifact.var(axis=0)
    is_limited = (powers > 0) & (variances < MAX_DRIFT_RATIO * np.mean(changes**2, axis=0))
    # The positive root of power * gain**2 - 2 * covariance * gain = MAX_VARIANCE_GAIN * variance.
    powers = np.where(is_limited, powers, np.inf)
    products = np.einsum("tc,tc->c", samples - samples.mean(axis=0), artifact)
    slopes = products / len(samples) / powers
    gains = slopes + np.sqrt(slopes**2 + MAX_VARIANCE_GAIN * variances / powers)
    return np.where(is_limited, gains.clip(0, 1), 1)


def _select_sources(
    unmixing: Array, samples: Array, artifact: Array, samplerate: float
) -> tuple[int, ...]:
    """Return the indices of the sources whose variance above 1 Hz is mostly `artifact`."""
    sources, parts = (
        filter_band(each[:, : unmixing.shape[1]] @ unmixing.T, samplerate, min(1, samplerate / 100))
        for each in (samples, artifact)
    )
    variances = sources.var(axis=0)
    fractions = (variances - (sources - parts).var(axis=0)) / (variances + TINY)
    threshold = np.clip(fractions.max(), MIN_BEST_LABEL_FRACTION, MIN_LABEL_FRACTION)
    return tuple(np.flatnonzero(fractions >= threshold).tolist())
