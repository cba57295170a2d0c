"""Building the processor that a job's blocks pass through, for files and live streams alike."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from streambss.errors import InputError
from streambss.jobs.cleaning import CleaningProcessor
from streambss.jobs.selection import SourceSelection
from streambss.jobs.spec import Job
from streambss.matrix.separator import Separator
from streambss.pipeline.mixing_selection import (
    MixingSelector,
    ProcessorFactory,
    SeparationProcessor,
)
from streambss.pipeline.settings import SeparationSettings
from streambss.processor import StreamInfo
from streambss.room.turns import Turn

type MatrixProcessorFactory = Callable[[SeparationSettings, StreamInfo], SeparationProcessor]


def create_selector(
    job: Job,
    input_info: StreamInfo,
    create_matrix_processor: MatrixProcessorFactory,
    on_turn: Callable[[Turn], None] | None,
) -> MixingSelector:
    """Validate the job's flags against the input, and return the processor that they describe."""
    settings = job.settings.resolve_settings(input_info.samplerate, fixed=job.fixed)
    model = settings.separator
    if isinstance(model, Separator) and len(model.mean_) != input_info.channel_count:
        raise InputError(
            f"the model is for {len(model.mean_)} channels, but the input has "
            f"{input_info.channel_count}; select the model's channels with --pick"
        )
    if job.turns and settings.mixing == "instant":
        raise InputError("--turns is for the talkers in a room, and a matrix has none")
    if job.cleaning and job.cleaning.has_only_names and settings.mixing == "auto":
        settings = replace(settings, mixing="instant")  # Removing artefacts needs no room model.
    create_matrix: ProcessorFactory = partial(create_matrix_processor, settings)
    create_room: ProcessorFactory = partial(settings.create_room_processor, on_turn=on_turn)
    if selection := job.cleaning:
        create_matrix = partial(_create_cleaning_processor, create_matrix, selection, job)
        if (
            selection == SourceSelection()
        ):  # A room's filter bank would not return the input exactly.
            create_room = partial(_create_cleaning_processor, create_room, selection, job)
        else:
            select_dropped = partial(_select_dropped_tracks, selection)
            create_room = partial(
                settings.create_room_processor, select_dropped=select_dropped, on_turn=on_turn
            )
    return MixingSelector(settings, create_matrix, create_room)


def _create_cleaning_processor(
    create_separation: ProcessorFactory,
    selection: SourceSelection,
    job: Job,
    input_info: StreamInfo,
) -> SeparationProcessor:
    return CleaningProcessor(create_separation(input_info), selection, job)


def _select_dropped_tracks(selection: SourceSelection, track_count: int) -> list[int]:
    if selection.names:
        raise InputError(
            f"a room's talkers go by number; remove {selection.names[0]} in a separate run"
        )
    return selection.get_dropped_indices(track_count)
