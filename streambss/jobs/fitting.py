"""Fitting one matrix to a whole recording, in this process or on workers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from streambss.block import Block
from streambss.errors import InputError
from streambss.io.formats.mne_reader import mask_bad_spans
from streambss.io.formats.pictures import PictureMetadata
from streambss.io.recording import Recording
from streambss.jobs.spec import Job
from streambss.jobs.task_queue import prefetch_blocks
from streambss.matrix.partitions import get_partition_length
from streambss.matrix.separator import Separator
from streambss.pipeline.driver import ProgressCallback, report_progress
from streambss.processor import OpenBlocks

#: Like `map`, in order, but possibly on other processes.
Mapper = Callable[[Callable[[int], Any], range], Iterable[Any]]


@dataclass(frozen=True)
class _PartitionReader:
    recording: Recording
    partition_length: int

    def __call__(self, index: int) -> Block:
        start = self.recording.start + index * self.partition_length
        stop = min(start + self.partition_length, self.recording.end or 0)
        return mask_bad_spans(self.recording.section(start, stop))


def fit_recording(
    recording: Recording,
    mapper: Mapper,
    progress: ProgressCallback,
    separator: Separator,
    _open_blocks: OpenBlocks,
) -> None:
    """Fit `separator`. The partitions depend only on the recording, so `mapper` has no effect."""
    pass_names = (f"Learning, pass {number}" for number in count(1))

    def open_blocks() -> Iterator[Block]:
        return report_progress(prefetch_blocks(recording), next(pass_names), recording, progress)

    def map_partitions(function: Callable[[int], Any], indices: range) -> Iterator[Any]:
        pass_name = next(pass_names)
        for done_count, result in enumerate(mapper(function, indices), 1):
            progress(pass_name, done_count, len(indices))
            yield result

    if recording.seekable and recording.end:
        length = get_partition_length(recording.channels)
        partition_count = -(-(recording.end - recording.start) // length)
        separator.fit_parts(_PartitionReader(recording, length), partition_count, map_partitions)
    else:
        separator.fit_blocks(open_blocks)


def resolve_fixed_option(job: Job, recording: Recording) -> Job:
    """Return `job` with `fixed` set if the recording needs it. Raise if it cannot be fixed."""
    settings = job.settings
    # The rows of a picture are not a time axis: an adaptive matrix would leave horizontal bands.
    is_picture = isinstance(recording.origin.header.metadata, PictureMetadata)
    if not (job.fixed or (is_picture and settings.half_life == "auto")):
        return job
    if not (recording.rereadable or settings.model):
        raise InputError(
            "fitting the whole input takes several passes, and a pipe can be read only once; "
            "save it to a file first, or give a --model"
        )
    if settings.half_life != "auto":
        raise InputError("--fixed weights all samples equally, so it takes no --half-life")
    return replace(job, fixed=True)
