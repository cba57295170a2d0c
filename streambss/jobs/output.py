"""A job's output file, and the checkpoint that is kept beside it until it is complete."""

import glob
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

from streambss._util.file_lock import lock_file
from streambss.block import Array, Block
from streambss.errors import FileError, InputError, InputWarning
from streambss.io.checks import check_output_path
from streambss.io.files import Recording, Writer
from streambss.io.partial_file import (
    ChecksumError,
    get_marker_path,
    get_partial_path,
    make_foreign_file_error,
)
from streambss.io.ranges import RangeResult, RangeWriter
from streambss.io.reader import PIPE_PATH
from streambss.io.recording import BLOCK_VALUE_COUNT
from streambss.jobs.cancellation import raise_if_cancelled
from streambss.jobs.checkpoint import (
    RESUME_ADVICE,
    Checkpoint,
    CheckpointVersionError,
    digest_path,
    get_checkpoint_path,
)
from streambss.jobs.spec import Job, check_fingerprint
from streambss.jobs.task_queue import SerialTaskQueue
from streambss.processor import Content

# Submitting a task takes as long as writing a short block, so blocks are submitted in batches.
MAX_BATCH_BLOCKS = 16


def lock_output(job: Job) -> AbstractContextManager[None]:
    """Return a context in which no other job can change the job's output or its checkpoint."""
    if job.output is None or job.output == PIPE_PATH:
        return nullcontext()
    output = Path(job.output)
    check_output_path(output, (), overwrite=True)
    target = output.resolve()
    return lock_file(target.with_name(f".{target.name}.lock"), output)


def _append_blocks(writer: Writer, batch: list[tuple[Block, Content]]) -> None:
    for block, content in batch:
        writer.append(block, content)


class CheckpointedWriter:
    """Writes a job's output on a background thread, and saves checkpoints.

    Construction validates the target and writes nothing. The checkpoint is deleted when the context
    exits without an error, so a job that stops after `commit` can resume to write its results.

    Attributes
    ----------
    resumed_checkpoint : Checkpoint or None
        The checkpoint that this run continues from.
    sidecar_paths : tuple of Path
        All the files that the recording is read from.
    fingerprint : dict
        The job's fingerprint, including those files.
    """

    def __init__(self, job: Job, recording: Recording) -> None:
        self._job, self._recording = job, recording
        self.sidecar_paths = recording.paths if job.inputs else ()
        self.fingerprint = job.compute_fingerprint(self.sidecar_paths)
        self._checkpoint_path = get_checkpoint_path(str(job.output))
        self._content: Any = "channels"
        self._writer: Writer | None = None
        self._batch: list[tuple[Block, Content]] = []
        self._write_queue, self._sync_queue = SerialTaskQueue(), SerialTaskQueue()
        self._is_resumable = job.output != PIPE_PATH and recording.rereadable
        if job.resume and not self._is_resumable:
            raise InputError("a job that reads or writes a pipe cannot be resumed; use files")
        has_checkpoint = self._is_resumable and self._checkpoint_path.exists()
        self.resumed_checkpoint = self._load_checkpoint() if has_checkpoint else None
        self._has_stale_checkpoint = has_checkpoint and not self.resumed_checkpoint
        self._create_writer(None)

    @property
    def has_output(self) -> bool:
        """Whether a block has been appended, in this run or before the checkpoint."""
        return self._writer is not None

    @property
    def paths(self) -> tuple[Path, ...]:
        """The output's files, which are known once a block has been appended."""
        self._wait_for_writes()
        return self._writer.paths if self._writer else ()

    @property
    def limited_count(self) -> int:
        """The number of audio samples in limited clicks. Read it after the last block."""
        self._wait_for_writes()
        return self._writer.limited if self._writer else 0

    def append_block(self, block: Block, content: Content) -> None:
        if self._writer is None:
            if self._has_stale_checkpoint:  # It describes a partial file that is overwritten now.
                self._checkpoint_path.unlink(missing_ok=True)
            self._content = content
            self._writer = self._create_writer(None)
        if self._is_resumable:
            self._batch.append((block, content))
            value_count = sum(each.data.size for each, _ in self._batch)
            if value_count >= BLOCK_VALUE_COUNT // 2 or len(self._batch) >= MAX_BATCH_BLOCKS:
                self._submit_batch()
        else:  # A pipe can block indefinitely, and Ctrl-C reaches only this thread.
            self._writer.append(block, content)

    def _submit_batch(self) -> None:
        batch, self._batch = self._batch, []
        if self._writer and batch:
            self._write_queue.submit_task(_append_blocks, self._writer, batch)

    def _wait_for_writes(self) -> None:
        self._submit_batch()
        self._write_queue.wait_for_tasks()

    def create_range_writer(self) -> RangeWriter | None:
        """As for `Writer`, once a block has been appended."""
        self._wait_for_writes()
        return self._writer.create_range_writer() if self._writer and self._is_resumable else None

    def commit_range(self, written: RangeResult) -> None:
        if self._writer:
            self._submit_batch()
            self._write_queue.submit_task(self._writer.commit_range, written)

    def save_checkpoint(
        self, get_state: Callable[[], dict[str, Array]], *, is_final: bool = False
    ) -> None:
        """Queue a checkpoint, unless the job cannot be resumed."""
        if not self._is_resumable:
            return
        self._has_stale_checkpoint = False
        self._submit_batch()
        digests = list(map(digest_path, self._job.result_paths)) if is_final else None
        self._write_queue.submit_task(self._sync_checkpoint, self._writer, get_state(), digests)

    def _sync_checkpoint(
        self, writer: Writer | None, state: dict[str, Array], result_digests: list[str] | None
    ) -> None:
        """fsync can take a second, so it runs on a third thread while writing continues."""
        position = writer.get_position() if writer else None
        checkpoint = Checkpoint(
            self.fingerprint, self._job.run_id, self._content, position, state, result_digests
        )
        self._sync_queue.wait_for_tasks()
        if writer:
            self._sync_queue.submit_task(writer.sync)
        self._sync_queue.submit_task(checkpoint.save, self._checkpoint_path)

    def commit(self, get_state: Callable[[], dict[str, Array]]) -> None:
        """Verify and convert the output, save the final checkpoint, and rename the files."""
        if self._writer is None:
            return
        self._wait_for_disk()
        self._writer.finalize()
        self.save_checkpoint(get_state, is_final=True)
        self._wait_for_disk()
        raise_if_cancelled()
        self._writer.commit()

    def _wait_for_disk(self) -> None:
        self._wait_for_writes()
        self._sync_queue.wait_for_tasks()

    def __enter__(self) -> Self:
        if self.resumed_checkpoint and self.resumed_checkpoint.writer_position:
            self._content = self.resumed_checkpoint.content
            self._writer = self._create_writer(self.resumed_checkpoint.writer_position)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._write_queue.close()
        self._sync_queue.close()
        has_checkpoint = self._is_resumable and self._checkpoint_path.exists()
        has_checkpoint &= self._writer is not None or not self._has_stale_checkpoint
        # Invalid samples or a corrupt partial file would stop a resumed job in the same way.
        if error and has_checkpoint and not isinstance(error, InputError | ChecksumError):
            if self._writer:
                self._writer.close()
            error.add_note(RESUME_ADVICE)
        else:
            if self._writer:
                self._writer.abort()
            if has_checkpoint:
                self._checkpoint_path.unlink(missing_ok=True)

    def _create_writer(self, position: dict[str, Any] | None) -> Writer:
        job, checkpoint = self._job, self.resumed_checkpoint
        return Writer(
            str(job.output),
            **job.write_options,
            overwrite=job.force or bool(checkpoint and checkpoint.is_final),
            kind=self._content,
            recording=self._recording,
            inputs=[*job.input_paths, *job.protected_paths],
            resume=position,
        )

    def _load_checkpoint(self) -> Checkpoint | None:
        job = self._job
        try:
            checkpoint = Checkpoint.load(self._checkpoint_path)
        except CheckpointVersionError as error:
            if job.resume:
                warnings.warn(f"{error}, so the job starts again", InputWarning, stacklevel=2)
            return None
        except FileError:
            if not any(get_marker_path(target).exists() for target in self._find_started_targets()):
                raise make_foreign_file_error(self._checkpoint_path) from None
            if job.resume:
                raise
            return None
        if not job.resume:
            # Without --resume, only a retry after a worker's death continues.
            return checkpoint if checkpoint.run_id == job.run_id else None
        check_fingerprint(checkpoint.fingerprint, self.fingerprint, job.output)
        return checkpoint

    def _find_started_targets(self) -> list[Path]:
        """Return the output's files for which a partial file exists."""
        output = Path(str(self._job.output))
        split_pattern = f"{glob.escape(output.stem)}-*{glob.escape(output.suffix)}.partial"
        targets = [output, *(path.with_suffix("") for path in output.parent.glob(split_pattern))]
        return [
            target for target in map(Path.resolve, targets) if get_partial_path(target).exists()
        ]
