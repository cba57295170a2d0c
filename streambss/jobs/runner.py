"""The loop of a file job: each block through the processor, into the output and the report."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from streambss.block import Array, Block, count_gaps
from streambss.io.recording import Recording
from streambss.jobs.fitting import Mapper
from streambss.jobs.output import CheckpointedWriter
from streambss.jobs.parallel_apply import RangeTask
from streambss.jobs.results import TurnLog
from streambss.jobs.spec import Job
from streambss.jobs.task_queue import prefetch_blocks
from streambss.pipeline.driver import ProgressCallback, report_progress
from streambss.pipeline.mixing_selection import MixingSelector
from streambss.processor import StreamInfo, extract_state, prefix_state
from streambss.report.collector import ReportDataCollector

# The most work that a crash can lose. Each checkpoint waits for the disk, so it is not shorter.
CHECKPOINT_INTERVAL_SECONDS = 2.0


@dataclass
class JobRunner:
    """Drives a job's processor.

    Attributes
    ----------
    sample_count, gap_count : int
        The input rows that have been processed, and those of them that contain NaN.
    """

    job: Job
    recording: Recording
    processor: MixingSelector
    writer: CheckpointedWriter | None
    turn_log: TurnLog
    progress: ProgressCallback
    collector: ReportDataCollector | None = None
    sample_count: int = 0
    gap_count: int = 0
    # Set before the analysis pass, so that a long one is saved with the first block.
    _last_checkpoint_time: float = field(default_factory=time.monotonic)

    @property
    def next_index(self) -> int:
        """The index in the file of the next sample to process."""
        return self.recording.start + self.sample_count

    def analyze_recording(self, input_info: StreamInfo) -> None:
        """Run the processor's analysis pass, or what a checkpoint has left of it."""

        def open_blocks() -> Iterator[Block]:
            for block in report_progress(
                self.recording, "Analyzing", self.recording, self.progress
            ):
                yield block
                if self.processor.mixing != "auto":  # Detection is short, and is repeated instead.
                    self._save_checkpoint_if_due()

        self.processor.analyze_recording(input_info, open_blocks)

    def read_remaining(self, max_length: int | None = None) -> Iterator[Block]:
        """Return the blocks from `next_index` on, up to `max_length` samples."""
        stops = (self.recording.stop, max_length and self.next_index + max_length)
        return self.recording.blocks(self.next_index, min(filter(None, stops), default=None))

    def process_blocks(self, blocks: Iterable[Block]) -> None:
        """Process the next `blocks` of the recording, and flush the processor."""
        # A cleaning processor outputs channels, so the report needs the sources separately.
        transform_block = self.processor.get_fixed_transform() if self.job.cleaning else None
        for block in blocks:
            if self.collector:
                self.collector.add_input(block)
                if transform_block:
                    self.collector.add_sources(transform_block(block))
            self._write_outputs(self.processor.push_block(block))
            self._count_rows(len(block), count_gaps(block))
        self._write_outputs(self.processor.flush_blocks())

    def process_in_parallel(self, mapper: Mapper) -> None:
        """Apply a fixed transform on workers, which write their own rows if the format allows."""
        recording, writer = self.recording, self.writer
        # The first block determines the layout of the output.
        self.process_blocks(self.read_remaining(recording.block_size))
        transform_block = self.processor.get_fixed_transform()
        if not (transform_block and writer and (range_writer := writer.create_range_writer())):
            return self.process_blocks(prefetch_blocks(self.read_remaining()))
        task = RangeTask(recording, transform_block, range_writer)
        starts = range(self.next_index, recording.end or 0, task.range_length)
        for written, gap_count in mapper(task, starts):
            if written is None:  # The worker cannot reach the output.
                self.process_blocks(self.read_remaining(task.range_length))
            else:
                writer.commit_range(written)
                self._count_rows(written.totals.row_count, gap_count)

    def _count_rows(self, sample_count: int, gap_count: int) -> None:
        self.sample_count += sample_count
        self.gap_count += gap_count
        if self.writer and self.writer.has_output:
            self._save_checkpoint_if_due()
        pass_name = "Cleaning" if self.job.cleaning else "Separating"
        end = self.recording.end
        self.progress(pass_name, self.sample_count, end and end - self.recording.start)

    def _save_checkpoint_if_due(self) -> None:
        is_due = time.monotonic() - self._last_checkpoint_time >= CHECKPOINT_INTERVAL_SECONDS
        if is_due and self.writer:
            self.writer.save_checkpoint(self.get_state)
            self._last_checkpoint_time = time.monotonic()

    def _write_outputs(self, blocks: list[Block]) -> None:
        for block in blocks:
            if self.collector:
                self.collector.add_output(block)
            if self.writer:
                self.writer.append_block(block, self.processor.output_info.content)

    def get_state(self) -> dict[str, Array]:
        state = {"row_counts": np.array([self.sample_count, self.gap_count])}
        state |= self.turn_log.get_state() | prefix_state("processor", self.processor.get_state())
        return state | (
            prefix_state("report", self.collector.get_state()) if self.collector else {}
        )

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Restore all but the collector, whose size depends on the restored processor."""
        self.sample_count, self.gap_count = state["row_counts"].tolist()
        self.turn_log.set_state(state)
        self.processor.set_state(extract_state("processor", state))
