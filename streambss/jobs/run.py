"""Running a file job: validation, setup, processing, and the result files."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from streambss._util.atomic import open_atomic
from streambss._util.interrupts import unwrap_interrupts
from streambss.artifacts.functions import find
from streambss.artifacts.inputs import get_default_names
from streambss.block import Array, Block, check_shape
from streambss.diagnostics import ProcessorDiagnostics
from streambss.errors import InputError, import_optional
from streambss.io.checks import check_distinct_paths, check_output_path
from streambss.io.files import Recording, read
from streambss.io.recording import ChannelPick
from streambss.io.writer import get_split_path
from streambss.jobs.checkpoint import Checkpoint
from streambss.jobs.cleaning import check_cleaning_job
from streambss.jobs.fitting import (
    Mapper,
    fit_recording,
    resolve_fixed_option,
)
from streambss.jobs.output import CheckpointedWriter, lock_output
from streambss.jobs.processors import create_selector
from streambss.jobs.results import TurnLog, list_events, save_results
from streambss.jobs.runner import JobRunner
from streambss.jobs.spec import Job
from streambss.jobs.task_queue import prefetch_blocks
from streambss.matrix.separator import Separator
from streambss.pipeline.driver import ProgressCallback
from streambss.pipeline.mixing_selection import MixingSelector, SeparationProcessor
from streambss.pipeline.settings import SeparationSettings
from streambss.processor import StreamInfo, describe_stream, extract_state
from streambss.report.collector import ReportDataCollector
from streambss.report.page import render_page
from streambss.report.summary import Summary, create_summary
from streambss.room.separator import RoomSeparator

# A room may have more talkers than channels.
MAX_TRACKS = 32


class JobResult(NamedTuple):
    summary: Summary
    separator: Separator | RoomSeparator


def run_job(
    job: Job,
    progress: ProgressCallback | None = None,
    mapper: Mapper = map,
    on_complete: Callable[[Summary, CheckpointedWriter], None] = lambda *_: None,
) -> JobResult:
    """Run `job`. `mapper` distributes the work of a fixed matrix over workers.

    `on_complete` is called when all files are published, before the checkpoint is deleted.
    """
    with unwrap_interrupts(), lock_output(job):
        return _run_locked_job(job, progress or (lambda *_: None), mapper, on_complete)


def _run_locked_job(
    job: Job,
    progress: ProgressCallback,
    mapper: Mapper,
    on_complete: Callable[[Summary, CheckpointedWriter], None],
) -> JobResult:
    recording = _open_recording(job)
    check_shape((0, recording.channels))
    writer = None if job.output is None else CheckpointedWriter(job, recording)
    checkpoint = writer.resumed_checkpoint if writer else None
    _check_result_paths(job, recording, checkpoint)
    job = resolve_fixed_option(job, recording)
    blocks = iter(recording)
    if (first := next(blocks, None)) is None:
        raise InputError(f"there are no samples in {', '.join(job.inputs)}")

    input_info, turn_log = describe_stream(first), TurnLog()
    check_cleaning_job(job, input_info, recording.rereadable)
    create_matrix_processor = partial(_create_matrix_processor, recording, mapper, progress)
    on_turn = turn_log.append_turn if job.turns or job.report else None
    processor = create_selector(job, input_info, create_matrix_processor, on_turn)
    runner = JobRunner(job, recording, processor, writer, turn_log, progress)
    with writer or nullcontext():
        _prepare_runner(runner, first, checkpoint.state if checkpoint else None)
        separator = processor.separator
        is_stateless = processor.get_fixed_transform() and not (job.cleaning or job.report)
        if checkpoint and checkpoint.is_final:
            pass  # Only publishing remains.
        elif (
            is_stateless and isinstance(separator, Separator) and not (writer or job.settings.model)
        ):
            # Nothing consumes the sources, and the fit has counted the rows.
            runner.sample_count, runner.gap_count = separator.n_samples_seen_, separator.n_gaps_
        elif is_stateless and mapper is not map and recording.seekable:
            runner.process_in_parallel(mapper)
        else:
            blocks = runner.read_remaining() if checkpoint else chain([first], blocks)
            runner.process_blocks(prefetch_blocks(blocks) if recording.rereadable else blocks)
        summary = _summarize_job(runner, input_info)
        if writer:
            writer.commit(runner.get_state)
        _write_result_files(runner, summary)
        if writer:
            on_complete(summary, writer)
    return JobResult(summary, processor.separator)


def _prepare_runner(runner: JobRunner, first: Block, state: dict[str, Array] | None) -> None:
    """Restore the checkpoint's `state`, complete the analysis pass, and start the report."""
    job, processor, input_info = runner.job, runner.processor, describe_stream(first)
    if state:
        processor.configure_stream(input_info)
        runner.set_state(state)
    if not runner.sample_count:
        if runner.recording.rereadable:
            runner.analyze_recording(input_info)
        processor.configure_stream(input_info)
    if job.report:
        runner.collector = _create_collector(job, first, processor)
        if state and runner.sample_count:
            runner.collector.set_state(extract_state("report", state))


def _open_recording(job: Job) -> Recording:
    options = dict(job.read_options)
    # An EOG or ECG channel that is not picked still shows which sources are artefacts.
    options["carry_unpicked"] = job.cleaning is not None or job.output is None
    pick = options.pop("pick", None)

    def open_channels(pick: ChannelPick) -> Recording:
        return read(job.inputs if job.in_memory is None else job.in_memory, pick=pick, **options)

    recording = job.settings.open_input(open_channels, pick)
    if job.start is not None or job.duration is not None:
        _select_range(recording, job.start or 0, job.duration)
    return recording


def _select_range(recording: Recording, start_seconds: float, duration: float | None) -> None:
    if not (samplerate := recording.samplerate):
        raise InputError("--start and --duration are in seconds, so they need --samplerate")
    recording.start = round(start_seconds * samplerate)
    if duration is not None:
        recording.stop = recording.start + max(round(duration * samplerate), 1)
    if recording.length is not None and recording.start >= recording.length:
        raise InputError(
            f"--start is {start_seconds:g} s; expected less than the recording's length, "
            f"{recording.length / samplerate:g} s"
        )


def _check_result_paths(job: Job, recording: Recording, checkpoint: Checkpoint | None) -> None:
    """The report, the turns and the model are written last, so validate their paths first."""
    if job.turns == Path("-"):
        raise InputError('--turns takes a file, not "-", except in a live run')
    output_paths = [Path(job.output)] if job.output else []
    if job.output and job.write_options.get("split"):
        numbers = range(1, max(recording.channels, MAX_TRACKS) + 1)
        output_paths += [get_split_path(Path(job.output), str(number)) for number in numbers]
    check_distinct_paths(
        [*output_paths, *job.result_paths], "-o, --report, --events, --turns and --save-model"
    )
    for path in job.result_paths:
        overwrite = job.force or (checkpoint is not None and checkpoint.owns_result(path))
        check_output_path(path, [*job.input_paths, *recording.paths], overwrite)
    if job.report:
        import_optional("jinja2", "report")
        import_optional("matplotlib", "report")


def _create_matrix_processor(
    recording: Recording,
    mapper: Mapper,
    progress: ProgressCallback,
    settings: SeparationSettings,
    input_info: StreamInfo,
) -> SeparationProcessor:
    fit_separator = partial(fit_recording, recording, mapper, progress)
    return settings.create_matrix_processor(input_info, fit_separator)


def _create_collector(job: Job, first: Block, processor: MixingSelector) -> ReportDataCollector:
    input_info = describe_stream(first)
    diagnostics = processor.get_diagnostics()
    causal_processor = None
    if diagnostics.mixing_matrix is not None:
        settings = job.settings.resolve_settings(input_info.samplerate, fixed=False)
        causal_processor = replace(settings, lookahead=0).create_matrix_processor(input_info)
    output_count = max(input_info.channel_count, len(diagnostics.outputs))
    return ReportDataCollector(first, output_count, causal_processor, bool(job.cleaning))


def _label_artifacts(
    runner: JobRunner, diagnostics: ProcessorDiagnostics, input_info: StreamInfo
) -> ProcessorDiagnostics:
    """Add the artefacts that a user may want to drop, for `inspect` and for a report."""
    job, recording, separator = runner.job, runner.recording, runner.processor.separator
    if not (job.fixed and recording.rereadable):
        return diagnostics
    selected_names = job.cleaning.names if job.cleaning else ()
    names = get_default_names(input_info) if job.report or job.output is None else ()
    if job.cleaning and job.cleaning.keep:
        names = (*selected_names, *names)
    else:
        names = tuple(name for name in names if name not in selected_names)
    if not names:
        return diagnostics
    matrix = separator if isinstance(separator, Separator) else None
    artifacts = find(recording, matrix, names, events=False)
    return replace(diagnostics, artifacts=(*diagnostics.artifacts, *artifacts))


def _summarize_job(runner: JobRunner, input_info: StreamInfo) -> Summary:
    job, recording, writer = runner.job, runner.recording, runner.writer
    diagnostics = _label_artifacts(runner, runner.processor.get_diagnostics(), input_info)
    summary = create_summary(
        diagnostics, input_info, runner.sample_count, runner.gap_count, job.settings.model
    )
    return replace(
        summary,
        carried=list(map(asdict, recording.companions)),
        breaks=list(map(list, recording.breaks)),
        limited=writer.limited_count if writer else 0,
        written=[str(path) for path in (*(writer.paths if writer else ()), *job.result_paths)],
    )


def _write_result_files(runner: JobRunner, summary: Summary) -> None:
    job = runner.job
    save_results(job, runner.processor, runner.turn_log, summary)
    if job.report and runner.collector:
        title = ", ".join("standard input" if n == "-" else Path(n).name for n in job.inputs)
        page = render_page(
            title or type(job.in_memory).__name__,
            runner.collector,
            summary,
            runner.turn_log.turns,
            list_events(runner.processor),
        )
        with open_atomic(job.report) as file:
            file.write(page.encode(errors="replace"))
