"""The processor of a cleaning job: an artefact remover, and a separator if the job needs one."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from streambss.artifacts.inputs import InputSelector
from streambss.artifacts.remover import ArtifactRemover
from streambss.artifacts.sources import SourceSubspace
from streambss.block import Array, Block
from streambss.diagnostics import ProcessorDiagnostics
from streambss.errors import InputError, InputWarning
from streambss.io.formats.mne_reader import mask_bad_spans
from streambss.jobs.selection import SourceSelection
from streambss.jobs.settings import Settings
from streambss.jobs.spec import Job
from streambss.matrix.separator import Separator
from streambss.pipeline.mixing_selection import SeparationProcessor
from streambss.processor import (
    OpenBlocks,
    StreamInfo,
    extract_state,
    prefix_state,
    run_analysis_pass,
)
from streambss.room.separator import RoomSeparator


def needs_separator(job: Job) -> bool:
    """Return whether a cleaning job refers to sources. Artefacts by name alone do not."""
    has_only_names = job.cleaning and job.cleaning.has_only_names
    return bool(not has_only_names or job.settings.model or job.report or job.save_model)


def check_cleaning_job(job: Job, input_info: StreamInfo, is_rereadable: bool) -> None:
    """Raise if the job cannot clean this input. The checks need no samples, so they come first."""
    selection = job.cleaning
    if not selection or not selection.names:
        return
    InputSelector(input_info, selection.names)
    if input_info.is_live:
        if selection.keep:
            raise InputError("when live, --keep takes only numbers; give artefact names to --drop")
        if job.save_model and not job.settings.model:
            raise InputError("dropping by name learns no model when live; omit --save-model")
        if not job.settings.model and job.settings != Settings():
            message = "dropping by name needs none of the separator's settings when live"
            warnings.warn(f"{message}, so they have no effect", InputWarning, stacklevel=2)
    elif not is_rereadable:
        raise InputError(
            f"finding {selection.names[0]} takes a pass of its own, and a pipe can be read only "
            "once; save it to a file first"
        )


class CleaningProcessor:
    """Outputs the input's channels, minus the sources and artefacts that a job selects.

    Parameters
    ----------
    separation : SeparationProcessor
        A fixed matrix, whose sources the selection refers to. It may be a room if nothing is
        selected, and the output is then exactly the input.
    selection : SourceSelection
    job : Job
    """

    output_info: StreamInfo

    def __init__(
        self, separation: SeparationProcessor, selection: SourceSelection, job: Job
    ) -> None:
        self._separation, self._selection, self._job = separation, selection, job
        self._uses_separator = needs_separator(job)
        self._dropped_indices: list[int] = []
        self._remover: ArtifactRemover | None = None

    @property
    def separator(self) -> Separator | RoomSeparator:
        """It is not fitted unless `needs_separator` is true of the job."""
        return self._separation.separator

    @property
    def _active_remover(self) -> ArtifactRemover:
        assert self._remover, "configure_stream comes first"
        return self._remover

    @property
    def latency_samples(self) -> int:
        return self._active_remover.latency_samples

    def analyze_recording(self, input_info: StreamInfo, open_blocks: OpenBlocks) -> None:
        def open_good_blocks() -> map[Block]:
            return map(mask_bad_spans, open_blocks())

        self._remover = None
        self._selection.get_dropped_indices(input_info.channel_count)  # Validate before the fit.
        if self._uses_separator:
            run_analysis_pass(self._separation, input_info, open_blocks)
        kept_indices = []
        if self._selection.keep and self._selection.names:
            labeler = ArtifactRemover(self._selection.names, unmixing=self._get_unmixing())
            labeler.analyze_recording(input_info, open_good_blocks)
            labeler.configure_stream(input_info)
            sources = {each.name: each.sources for each in labeler.get_diagnostics().artifacts}
            if missing := [name for name in self._selection.names if not sources.get(name)]:
                raise InputError(
                    f"no source is {', '.join(missing)}, so there is none to keep; "
                    "`streambss inspect` lists the sources"
                )
            kept_indices = [index for indices in sources.values() for index in indices]
        self._select_sources(kept_indices)
        remover = self._create_remover()
        remover.analyze_recording(input_info, open_good_blocks)
        self._remover = remover

    def configure_stream(self, input_info: StreamInfo) -> StreamInfo:
        if self._uses_separator:
            self._separation.configure_stream(input_info)
        if not self._remover:
            if self._job.settings.model:
                self._select_sources([])
            self._remover = self._create_remover()
        self.output_info = self._remover.configure_stream(input_info)
        return self.output_info

    def _get_unmixing(self) -> Array | None:
        separator = self.separator
        return (
            separator.components_
            if self._uses_separator and isinstance(separator, Separator)
            else None
        )

    def _select_sources(self, kept_indices: list[int]) -> None:
        if (unmixing := self._get_unmixing()) is not None:
            self._dropped_indices = self._selection.get_dropped_indices(len(unmixing), kept_indices)

    def _create_remover(self) -> ArtifactRemover:
        job, sources = self._job, None
        if self._dropped_indices and isinstance(self.separator, Separator):
            sources = SourceSubspace.from_separator(
                self.separator, self._dropped_indices, is_fitted_to_input=not job.settings.model
            )
        return ArtifactRemover(
            () if self._selection.keep else self._selection.names,
            sources,
            unmixing=self._get_unmixing(),
            keeps_events=bool(job.events or job.report),
        )

    def push_block(self, block: Block) -> list[Block]:
        if self._job.turns:
            self._separation.push_block(block)
        return self._active_remover.push_block(block)

    def flush_blocks(self) -> list[Block]:
        if self._job.turns:
            self._separation.flush_blocks()
        return self._active_remover.flush_blocks()

    def get_fixed_transform(self) -> Callable[[Block], Block] | None:
        return self._separation.get_fixed_transform() if self._uses_separator else None

    def get_diagnostics(self) -> ProcessorDiagnostics:
        removal = self._active_remover.get_diagnostics()
        if not self._uses_separator:
            return replace(removal, is_fixed=not self.output_info.is_live)
        return self._separation.get_diagnostics().merge_with(removal)

    def get_state(self) -> dict[str, Array]:
        """Return the state. It is empty during the analysis pass, which a resumed job repeats."""
        if not self._remover:
            return {}
        return {
            "dropped_indices": np.array(self._dropped_indices, int),
            **prefix_state("remover", self._active_remover.get_state()),
            **prefix_state(
                "separation", self._separation.get_state() if self._uses_separator else {}
            ),
        }

    def set_state(self, state: Mapping[str, Array]) -> None:
        if not state:
            return
        if self._uses_separator:
            self._separation.set_state(extract_state("separation", state))
        self._dropped_indices = state["dropped_indices"].tolist()
        self._remover = self._create_remover()
        self._remover.configure_stream(self.output_info)
        self._remover.set_state(extract_state("remover", state))
