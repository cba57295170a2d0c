"""The commands `separate`, `inspect` and `clean` as functions. Sources are indexed from 0 here."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, Unpack

from streambss.artifacts.names import describe_missing_artifact
from streambss.diagnostics import warn_problems
from streambss.errors import InputWarning
from streambss.io.files import Orientation, RecordingInput, is_in_memory
from streambss.io.recording import ChannelPick
from streambss.io.writer import FilePath
from streambss.jobs.cleaning import needs_separator
from streambss.jobs.run import run_job
from streambss.jobs.selection import SelectionItems, SourceSelection
from streambss.jobs.settings import Settings
from streambss.jobs.spec import Job
from streambss.matrix.separator import Separator
from streambss.pipeline.driver import ProgressCallback
from streambss.pipeline.settings import Contrast, MixingOption
from streambss.room.separator import RoomSeparator
from streambss.stages.stage import HalfLife
from streambss.stages.whitener import SourceCount


class JobOptions(TypedDict, total=False):
    """The keyword arguments that the functions share."""

    pick: ChannelPick
    samplerate: float | None
    variable: str | None
    orientation: Orientation | None
    stream: str | int | None
    start: float | None
    duration: float | None
    model: FilePath | None
    n_sources: SourceCount
    contrast: Contrast
    half_life: HalfLife
    mixing: MixingOption
    highpass: float | None


def separate_file(
    paths: RecordingInput,
    output: FilePath,
    *,
    fixed: bool = False,
    split: bool = False,
    turns: FilePath | None = None,
    report: FilePath | None = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: ProgressCallback | None = None,
    **options: Unpack[JobOptions],
) -> Separator | RoomSeparator:
    """Write the sources of a recording to a file, with checkpoints, as `streambss separate` does.

    Parameters
    ----------
    paths, report, progress, **options
        As for `inspect`, and `half_life` as for `Separator`.
    output, split, overwrite
        As for `write`.
    fixed : bool
        Apply one separator to all samples: the `model`, or one fitted to the whole recording.
    turns : path-like, optional
        An RTTM file to write, of who speaks when. It implies a room.
    resume : bool
        Continue a call with the same arguments that was interrupted, if there was one.

    Returns
    -------
    Separator or RoomSeparator
    """
    job = replace(
        _create_job(paths, report, overwrite, **options),
        output=os.fspath(output),
        write_options={"split": split},
        fixed=fixed,
        turns=None if turns is None else Path(turns),
        resume=resume,
    )
    result = run_job(job, progress)
    if not result.summary.fixed or not result.summary.eigenvalues:  # A fit has warned already.
        warn_problems(result.summary.problems)
    return result.separator


def inspect(
    paths: RecordingInput,
    *,
    report: FilePath | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    **options: Unpack[JobOptions],
) -> Separator | RoomSeparator:
    """Fit one separator to a whole recording, in bounded memory.

    Parameters
    ----------
    paths : path-like, sequence of path-like, pandas.DataFrame, mne.io.Raw or mne.Epochs
        As for `read`.
    report : path-like, optional
        An HTML page to write. It numbers the sources from 1.
    overwrite : bool
        Replace an existing report.
    progress : callable, optional
        Called with the name of a pass, the amount of it that is done, and its total or None.
    **options
        `pick`, `samplerate`, `variable`, `orientation` and `stream` as for `read`;
        `start` and `duration`, a range in seconds;
        `n_sources`, `contrast` and `highpass` as for `Separator`;
        `mixing` as for `separate`; or `model`, a saved separator to apply.

    Returns
    -------
    Separator or RoomSeparator
        Its outputs are the sources that `clean` indexes for the same arguments.
        `streambss.artifacts.find` labels them.
    """
    return run_job(_create_job(paths, report, overwrite, **options), progress).separator


def clean(
    paths: RecordingInput,
    output: FilePath,
    *,
    drop: SelectionItems | None = None,
    keep: SelectionItems | None = None,
    overwrite: bool = False,
    resume: bool = False,
    report: FilePath | None = None,
    events: FilePath | None = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[JobOptions],
) -> Separator | RoomSeparator:
    """Write a recording's channels, minus some sources or artefacts.

    Parameters
    ----------
    paths, report, progress, **options
        As for `inspect`. Channels that `pick` leaves out are copied.
    output, overwrite
        As for `write`.
    drop, keep : iterable of int or str
        One of the two: what to remove, or what to retain. Each item is a source's index, "blinks",
        "eyes", "heart", "mains", "muscle", "bad-channels" or "like:CHANNEL". An artefact that is
        not found gives an `InputWarning`.
    events : path-like, optional
        A BIDS events file to write, with a row for each corrected interval.
    resume : bool
        Continue a call that was interrupted.

    Returns
    -------
    Separator or RoomSeparator
        As from `inspect`. Cleaning by name alone does not need it, so it is then fitted when it is
        first used, from the input as it is at that time.
    """
    selection = SourceSelection.from_arguments(drop, keep)
    job = _create_job(paths, report, overwrite, **options)
    cleaning_job = replace(
        job,
        output=os.fspath(output),
        cleaning=selection,
        resume=resume,
        events=None if events is None else Path(events),
    )
    result = run_job(cleaning_job, progress)
    for note in result.summary.notes:
        if note.startswith(tuple(map(describe_missing_artifact, result.summary.not_found))):
            warnings.warn(note, InputWarning, stacklevel=2)
    if needs_separator(cleaning_job):
        return result.separator
    settings = replace(job.settings, mixing="instant")
    return _DeferredSeparator(replace(job.with_absolute_inputs(), settings=settings))


class _DeferredSeparator(Separator):
    """Becomes the `Separator` that a job fits, when any of its attributes is first read."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __getattribute__(self, name: str) -> object:
        separator = run_job(object.__getattribute__(self, "_job")).separator
        self.__dict__, self.__class__ = vars(separator), Separator  # type: ignore[assignment]
        return getattr(self, name)


def _create_job(
    paths: RecordingInput,
    report: FilePath | None,
    overwrite: bool,
    *,
    pick: ChannelPick = None,
    samplerate: float | None = None,
    variable: str | None = None,
    orientation: Orientation | None = None,
    stream: str | int | None = None,
    start: float | None = None,
    duration: float | None = None,
    model: FilePath | None = None,
    n_sources: SourceCount = None,
    contrast: Contrast = "auto",
    half_life: HalfLife = "auto",
    mixing: MixingOption = "auto",
    highpass: float | None = None,
) -> Job:
    in_memory = paths if is_in_memory(paths) else None
    names = (
        () if is_in_memory(paths) else [paths] if isinstance(paths, str | os.PathLike) else paths
    )
    model_path = None if model is None else Path(model)
    return Job(
        tuple(os.fspath(name) for name in names),
        settings=Settings(n_sources, contrast, half_life, mixing, highpass, model_path),
        read_options={
            "pick": pick,
            "samplerate": samplerate,
            "variable": variable,
            "orientation": orientation,
            "stream": stream,
        },
        start=start,
        duration=duration,
        fixed=True,
        report=None if report is None else Path(report),
        force=overwrite,
        in_memory=in_memory,
    )
