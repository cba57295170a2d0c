"""The result of a job, as plain values for the terminal, JSON and the report."""

import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streambss.artifacts.names import SOURCES_NAME

# The command imports this module to declare its flags, so it loads no numerical code.
if TYPE_CHECKING:
    from streambss.block import Array
    from streambss.diagnostics import ArtifactSummary, ProcessorDiagnostics
    from streambss.processor import StreamInfo

# The label of a source in a room that is not a voice.
NOISE_LABEL = "noise"
# As many as fit on a line.
MAX_LISTED_CHANNELS = 3
VOLTAGE_TYPES = {"eeg", "eog", "ecg"}


@dataclass(frozen=True)
class OutputSummary:
    """One output's `Diagnosis`, and more. Numbers count from 1, and an unknown value is None.

    Attributes
    ----------
    weights : list of float
        The source's weight in each channel, in that channel's unit. Empty for a room.
    variance : float or None
        The source's fraction of the input's variance, with the sensor types scaled alike.
    largest_in : list of int
        The numbers of the channels in which the source is largest, on that scale.
    label, reason : str or None
        The artefact that the source is, and the evidence.
    speaking_seconds, microphone
        A talker's speaking time and nearest microphone.
    """

    number: int
    live: bool
    kind: str
    strength: float | None
    settled: bool
    interference_db: float | None
    problem: str | None
    weights: list[float]
    variance: float | None = None
    linked: list[int] = field(default_factory=list)
    label: str | None = None
    reason: str | None = None
    speaking_seconds: float | None = None
    microphone: int | None = None
    largest_in: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class ArtifactRecord:
    """An `Artifact` without its events, whose `sources` count from 1."""

    name: str
    reason: str
    sources: list[int]
    dimensions: int
    exact: bool
    variance_removed: float | None = None
    residual_fraction: float | None = None
    event_count: int = 0
    corrected_samples: int = 0
    most_changed_channel: str | None = None


@dataclass(frozen=True)
class Summary:
    """The result for one recording. Its fields are the keys of ``--json``.

    Attributes
    ----------
    model : str or None
        The name of a matrix model that was applied without learning.
    removed, variance_removed
        The numbers of the sources that were removed, and the fraction of variance.
    artifacts, not_found
        The artefacts that were detected, and the requested ones that were not.
    notes : list of str
        Sentences on why an artefact was not found, and on the most changed channel.
    carried : list of dict
        The `column`, `name` and `reason` of each column that is not a signal.
    breaks : list
        For each discontinuity, the next sample's index and the missing seconds.
    limited : int
        The number of audio samples in limited clicks.
    """

    samples: int
    samplerate: float | None
    channels: list[str]
    mixing: str = "instant"
    fixed: bool = False
    gaps: int = 0
    changes: int = 0
    outputs: list[OutputSummary] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    eigenvalues: list[float] = field(default_factory=list)
    model: str | None = None
    removed: list[int] | None = None
    variance_removed: float | None = None
    artifacts: list[ArtifactRecord] = field(default_factory=list)
    not_found: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    carried: list[dict[str, Any]] = field(default_factory=list)
    breaks: list[list[float]] = field(default_factory=list)
    limited: int = 0
    written: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Summary:
        outputs = [OutputSummary(**output) for output in values["outputs"]]
        artifacts = [ArtifactRecord(**artifact) for artifact in values["artifacts"]]
        return cls(**{**values, "outputs": outputs, "artifacts": artifacts})


def get_channel_names(info: StreamInfo) -> list[str]:
    """Return the name of each channel, or one such as "source 2" if it has none."""
    noun = "channel" if info.content == "channels" else "source"
    return [each.name or f"{noun} {number}" for number, each in enumerate(info.channels, 1)]


def create_summary(
    diagnostics: ProcessorDiagnostics,
    input_info: StreamInfo,
    sample_count: int,
    gap_count: int,
    model_path: Path | None,
) -> Summary:
    """Return the summary of a processor that has consumed `sample_count` samples."""
    removed, eigenvalues = diagnostics.removed_indices, diagnostics.eigenvalues
    # A fixed matrix does not look at the samples, so its diagnostics come from the model.
    has_stored_diagnostics = diagnostics.is_fixed and diagnostics.mixing_matrix is not None
    scales = _compute_channel_scales(diagnostics, input_info)
    artifacts = [each for each in diagnostics.artifacts if each.name != SOURCES_NAME]
    return Summary(
        sample_count,
        input_info.samplerate,
        get_channel_names(input_info),
        diagnostics.mixing or "instant",
        fixed=diagnostics.is_fixed,
        gaps=gap_count,
        changes=diagnostics.change_count,
        outputs=[
            _summarize_output(diagnostics, index, scales)
            for index in range(len(diagnostics.outputs))
        ],
        problems=list(diagnostics.problems),
        eigenvalues=[] if eigenvalues is None else eigenvalues.tolist(),
        model=model_path.name if model_path and has_stored_diagnostics else None,
        removed=None if removed is None else [index + 1 for index in removed],
        variance_removed=diagnostics.removed_variance,
        artifacts=list(map(_create_artifact_record, artifacts)),
        not_found=list(diagnostics.missing_artifacts),
        notes=[] if removed is None else list(diagnostics.notes),
    )


def _compute_channel_scales(diagnostics: ProcessorDiagnostics, info: StreamInfo) -> Array | None:
    """Return the divisor of each channel's weights, or None if all sensors are of one type."""
    from streambss.artifacts.montage import compute_type_scales

    # EEG, EOG and ECG have one unit, and a format without types has only those.
    types = [
        each.sensor_type if each.sensor_type not in VOLTAGE_TYPES else "" for each in info.channels
    ]
    if diagnostics.mixing_matrix is None or len(set(types)) == 1:
        return None
    return compute_type_scales(types, (diagnostics.mixing_matrix**2).sum(axis=1))


def _summarize_output(
    diagnostics: ProcessorDiagnostics, index: int, scales: Array | None
) -> OutputSummary:
    diagnosis = diagnostics.outputs[index]
    artifacts = [
        artifact
        for artifact in diagnostics.artifacts
        if index in artifact.sources and artifact.name != SOURCES_NAME
    ]
    default_reason = "chosen" if index in (diagnostics.removed_indices or ()) else None
    output = OutputSummary(
        number=index + 1,
        live=bool(diagnosis.live),
        kind=diagnosis.kind,
        strength=None,
        settled=bool(diagnosis.settled),
        interference_db=_to_json_number(diagnosis.interference),
        problem=diagnosis.problem,
        weights=[],
        linked=[int(other) + 1 for other in diagnosis.linked],
        label=", ".join(dict.fromkeys(artifact.name for artifact in artifacts)) or None,
        reason="; ".join(artifact.reason for artifact in artifacts) or default_reason,
    )
    if diagnostics.mixing_matrix is not None and diagnostics.eigenvalues is not None:
        weights = diagnostics.mixing_matrix[:, index]
        scaled, total_variance = weights, float(diagnostics.eigenvalues.sum())
        if scales is not None:
            scaled = weights / scales
            total_variance = float(((diagnostics.mixing_matrix.T / scales) ** 2).sum())
        output = replace(
            output,
            weights=weights.tolist(),
            strength=_to_json_number(math.hypot(*weights)),
            variance=_to_json_number(math.hypot(*scaled) ** 2 / total_variance)
            if total_variance
            else None,
            largest_in=((-abs(scaled)).argsort(stable=True)[:MAX_LISTED_CHANNELS] + 1).tolist(),
        )
    for talker in diagnostics.talkers:
        if talker.track == index:
            output = replace(
                output, speaking_seconds=talker.seconds, microphone=talker.microphone + 1
            )
            if not talker.voice:
                output = replace(output, label=NOISE_LABEL, reason="it has no voice's pitch")
    return output


def _create_artifact_record(artifact: ArtifactSummary) -> ArtifactRecord:
    numbers = [index + 1 for index in artifact.sources]
    names = {each.name for each in fields(ArtifactRecord)}
    values = {name: value for name, value in vars(artifact).items() if name in names}
    return ArtifactRecord(**{**values, "sources": numbers})


def _to_json_number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
