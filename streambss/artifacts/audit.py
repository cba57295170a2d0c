"""The record of what cleaning has changed, and its description for the summary."""

from collections.abc import Mapping, Sequence

import numpy as np

from streambss._util.state import get_state, set_state
from streambss.artifacts.artifact import Artifact
from streambss.artifacts.detection import Detections
from streambss.artifacts.events import EventLog
from streambss.artifacts.montage import Montage
from streambss.artifacts.names import SOURCES_NAME, describe_missing_artifact
from streambss.artifacts.variance import RemovedVariance
from streambss.block import Array, Block
from streambss.diagnostics import ProcessorDiagnostics
from streambss.processor import StreamInfo, extract_state, prefix_state

# These have a model in any recording, so they count as found only if something was corrected.
ABSENCE_REASONS = {
    "muscle": "no burst above 30 Hz exceeds the resting activity",
    "bad-channels": "no channel that the others predict is flat, railed, noisy, popping or NaN",
}


class CleaningAudit:
    """Counts the intervals and the variance of each correction.

    Parameters
    ----------
    info : StreamInfo
    montage : Montage
    names : sequence of str
        The artefacts.
    source_indices : tuple of int
        The sources that are removed by number.
    keeps_events : bool
    """

    def __init__(
        self,
        info: StreamInfo,
        montage: Montage,
        names: Sequence[str],
        source_indices: tuple[int, ...],
        keeps_events: bool,
    ) -> None:
        count, self._source_indices = info.channel_count, source_indices
        self._samplerate, self._channel_names = info.samplerate, montage.names[:count]
        self._is_writable = montage.is_writable[:count]
        names = [*names, SOURCES_NAME] if source_indices else names
        self._logs = {name: EventLog(count, keeps_events) for name in names}
        self._variance = RemovedVariance(montage.sensor_types[:count].tolist(), names)

    def add_block(self, block: Block, corrections: Mapping[str, Array]) -> None:
        """Record the `corrections` of an input block. They are NaN where a gap has been filled."""
        for name, correction in corrections.items():
            self._logs[name].add_rows(block.start, correction != 0)
        self._variance.add_samples(block.data, corrections)

    def create_diagnostics(self, detections: Detections) -> ProcessorDiagnostics:
        artifacts, missing_names, notes = [], [], []
        for name, log in self._logs.items():
            is_absent = name in ABSENCE_REASONS and not log.event_count
            if name == SOURCES_NAME or (name in detections.models and not is_absent):
                artifacts.append(self._describe_artifact(name, detections))
                continue
            default = (
                ABSENCE_REASONS[name] if name in detections.models else "there are too few samples"
            )
            missing_names.append(name)
            notes.append(
                f"{describe_missing_artifact(name)}: {detections.rejections.get(name, default)}."
            )
        if most_changed := self._variance.find_most_changed_channel(None):
            channel, fraction = most_changed
            change = f"{'fell' if fraction >= 0 else 'rose'} by {abs(fraction):.1%}"
            notes.append(
                f"Most changed channel: {self._channel_names[channel]}, whose variance {change}."
            )
        return ProcessorDiagnostics(
            notes=tuple(notes),
            removed_indices=tuple(sorted({k for artifact in artifacts for k in artifact.sources})),
            removed_variance=self._variance.compute_removed_fraction(None, self._is_writable),
            artifacts=tuple(artifacts),
            missing_artifacts=tuple(missing_names),
        )

    def _describe_artifact(self, name: str, detections: Detections) -> Artifact:
        log, residual_fraction = self._logs[name], np.nan
        sources = detections.sources.get(name, ())
        if name == SOURCES_NAME:
            reason, sources, rank = "chosen", self._source_indices, len(self._source_indices)
        elif name == "bad-channels":
            counts = dict(zip(self._channel_names, log.channel_sample_counts.tolist(), strict=True))
            durations = [
                f"{key} for {n / (self._samplerate or 1):.1f} s" for key, n in counts.items() if n
            ]
            reason, rank = f"predicted {', '.join(durations)}", len(durations)
        else:
            model = detections.models[name]
            reason, rank, residual_fraction = model.reason, model.rank, model.residual_fraction
        most_changed = self._variance.find_most_changed_channel(name)
        return Artifact(
            name,
            reason,
            sources,
            int(rank),
            exact=name == SOURCES_NAME,
            variance_removed=self._variance.compute_removed_fraction(name, self._is_writable),
            residual_fraction=None if np.isnan(residual_fraction) else float(residual_fraction),
            event_count=log.event_count,
            corrected_samples=log.sample_count,
            most_changed_channel=self._channel_names[most_changed[0]] if most_changed else None,
            events=log.list_events(name, self._samplerate, self._channel_names),
        )

    def get_state(self) -> dict[str, Array]:
        state = prefix_state("variance", get_state(self._variance))
        for index, log in enumerate(self._logs.values()):
            state |= prefix_state(f"log{index}", log.get_state())
        return state

    def set_state(self, state: Mapping[str, Array]) -> None:
        set_state(self._variance, extract_state("variance", state))
        for index, log in enumerate(self._logs.values()):
            log.set_state(extract_state(f"log{index}", state))
