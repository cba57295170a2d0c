"""The model, the turns and the events, which a job writes at its end."""

from collections.abc import Mapping
from dataclasses import astuple

import numpy as np

from streambss._util.atomic import open_atomic
from streambss.artifacts.artifact import Artifact
from streambss.artifacts.events import ArtifactEvent, format_events
from streambss.block import Array
from streambss.io.formats.rttm import SpeakerTurn, format_rttm
from streambss.jobs.spec import Job
from streambss.pipeline.mixing_selection import SeparationProcessor
from streambss.report.summary import NOISE_LABEL, Summary
from streambss.room.turns import Turn


class TurnLog:
    """The turns of a job so far, as (track, start, end) in seconds."""

    def __init__(self) -> None:
        self.turns: list[SpeakerTurn] = []

    def append_turn(self, turn: Turn) -> None:
        self.turns.append(astuple(turn))

    def get_state(self) -> dict[str, Array]:
        return {"turns": np.reshape(self.turns, (-1, 3))}

    def set_state(self, state: Mapping[str, Array]) -> None:
        self.turns = [(int(track), start, end) for track, start, end in state["turns"].tolist()]


def list_events(processor: SeparationProcessor) -> list[ArtifactEvent]:
    """Return the intervals that a cleaning processor has corrected."""
    artifacts = processor.get_diagnostics().artifacts
    return [event for each in artifacts if isinstance(each, Artifact) for event in each.events]


def save_events(job: Job, processor: SeparationProcessor) -> None:
    if job.events:
        with open_atomic(job.events) as file:
            file.write(format_events(list_events(processor)).encode(errors="replace"))


def save_results(job: Job, processor: SeparationProcessor, log: TurnLog, summary: Summary) -> None:
    if job.save_model:
        processor.separator.save(job.save_model)
    save_events(job, processor)
    if job.turns:
        voice_tracks = {each.number - 1 for each in summary.outputs if each.label != NOISE_LABEL}
        with open_atomic(job.turns) as file:
            file.write(
                format_rttm(job.recording_name, log.turns, voice_tracks).encode(errors="replace")
            )
