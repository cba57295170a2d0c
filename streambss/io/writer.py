"""Atomic, resumable writing of a stream to a file or to standard output."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Self, get_args

from numpy.typing import ArrayLike

from streambss.block import Block, Origin
from streambss.errors import FileError, InputError, wrap_file_errors
from streambss.io.checks import as_block, check_output_path, check_samplerate
from streambss.io.encoder import Encoder, OutputKind, OutputLayout, OutputTotals
from streambss.io.formats import registry
from streambss.io.formats.audio_writer import AudioEncoder
from streambss.io.layout import BlockSchema, plan_columns, resolve_kind
from streambss.io.losses import describe_losses
from streambss.io.partial_file import (
    FilePosition,
    PartialFile,
    SpooledStdout,
    StreamingStdout,
    check_partial_file,
    get_marker_path,
    get_partial_path,
)
from streambss.io.ranges import RangeResult, RangeWriter
from streambss.io.reader import PIPE_PATH, Header, warn_input
from streambss.io.recording import Recording
from streambss.io.split import find_stale_paths, get_split_labels, get_split_path

FilePath = str | os.PathLike[str]
#: The state of a `Writer`, as JSON values. Its contents are private to `Writer`.
ResumePosition = dict[str, Any]
# The keys under which `Writer.checkpoint` stores fields of `BlockSchema` and `OutputTotals`, where
# they differ from the field names. Callers save these keys, so they must not change.
STORED_KEYS = {
    "row_count": "rows",
    "channel_count": "width",
    "carried_count": "carried",
    "channel_names": "names",
    "unrepresentable_count": "gaps",
    "signal_peak": "usual",
    "limited_count": "limited",
}


class Writer:
    """Incremental writer of one output: `append` blocks, then `commit`.

    As a context manager it commits on exit. After an exception it aborts, except that a live
    recording is committed, and an output that has a checkpoint is closed so that it can be resumed.

    Parameters
    ----------
    path, samplerate, overwrite, kind, format, subtype, split, live
        As for `write`, except that `live` defaults to False.
    recording : Recording, optional
        The input; pass it whenever there is one. Its files are never replaced, and its header is
        used even if no block is appended after `resume`.
    inputs : iterable of str or path-like, optional
        Other files that must not be replaced.
    resume : dict, optional
        The result of `checkpoint` in an earlier run with the same arguments. Continue by appending
        the samples from index `rows`.

    Attributes
    ----------
    paths : tuple of Path
        The output files, complete after the first block; empty for standard output.
    resumable : bool
        Whether `checkpoint` is available. False for pipes and live recordings.
    """

    def __init__(
        self,
        path: FilePath,
        *,
        samplerate: float | None = None,
        overwrite: bool = False,
        kind: OutputKind = "auto",
        format: str | None = None,
        subtype: str | None = None,
        split: bool = False,
        live: bool | None = False,
        recording: Recording | None = None,
        inputs: Iterable[FilePath] = (),
        resume: ResumePosition | None = None,
    ) -> None:
        if kind not in get_args(OutputKind):
            raise InputError(f"kind must be one of {get_args(OutputKind)}, not {kind!r}")
        check_samplerate(samplerate)
        self._path = None if path == PIPE_PATH else Path(path)
        self._write_action = f"write {self._path or 'to standard output'}"
        self._format = registry.resolve_format(self._path, format)
        self._encoder_class = registry.get_encoder_class(self._format)
        if subtype and self._encoder_class is not AudioEncoder:
            raise InputError(
                f"subtype={subtype!r} applies only to audio and raw samples, not to {self._format}"
            )
        self._samplerate = samplerate
        self._overwrite = overwrite
        self._kind = kind
        self._subtype = subtype and subtype.upper()
        self._is_live = live
        self._is_split_requested = split
        self._header: Header | None = recording.origin.header if recording else None
        if self._is_split and self._path is None:
            raise InputError(
                "cannot write one file for each channel to standard output; give a file name"
            )
        self._input_paths = [Path(name) for name in inputs]
        self._schema: BlockSchema | None = None
        self._encoders: list[Encoder] = []
        # The files that have not been published yet.
        self._files: list[PartialFile] = []
        self._stale_paths: list[Path] = []
        self._totals = OutputTotals()
        self._positions: list[FilePosition] = []
        self._has_checkpoint = resume is not None
        self._is_final = bool(resume and resume.get("final"))
        self._is_converted = self._is_closed = False
        self.resumable = self._path is not None and not live
        self.paths = self._get_target_paths(["1"])
        self._check_targets()
        if resume and resume["shape"]:
            self._totals = _load_fields(OutputTotals, resume["totals"])
            positions = [FilePosition(*position) for position in resume["marks"]]
            self._open_files(_load_fields(BlockSchema, resume["shape"]), positions)

    @property
    def rows(self) -> int:
        """The number of samples written so far."""
        return self._totals.row_count

    @property
    def gain(self) -> float:
        """The scale factor that is applied to all audio samples; final after `commit`."""
        if not self._encoders:
            return 1.0
        totals = OutputTotals(kind=self._totals.kind) if self._is_streamed else self._totals
        return self._encoders[0].compute_gain(totals)

    @property
    def _is_split(self) -> bool:
        return self._is_split_requested or self._encoder_class.needs_file_per_column(
            self._format, self._header
        )

    @property
    def _is_streamed(self) -> bool:
        return any(isinstance(file, StreamingStdout) for file in self._files)

    @property
    def limited(self) -> int:
        """The number of audio samples with a limited click; final after the last block."""
        self._measure_levels()
        return self._totals.limited_count

    def append(self, samples: Block | ArrayLike, kind: OutputKind | None = None) -> None:
        """Append samples. If this raises, none of them are counted as written.

        Parameters
        ----------
        samples : Block or array-like of shape (samples, channels)
        kind : {"auto", "sources", "talkers", "channels"}, optional
            Overrides the writer's `kind`, for a stream whose kind is known only after leading
            silence.
        """
        block = as_block(samples, self._schema.channel_count if self._schema else None)
        with self._guard_write():
            if self._schema is None:
                if isinstance(block.origin.header, Header):
                    self._header = block.origin.header
                if self._is_live is None:
                    self._is_live = block.origin != Origin() and not block.origin.is_recorded
                    self.resumable &= not self._is_live
                self._open_files(BlockSchema.from_block(block, self._kind, self._samplerate), None)
            if not len(block):
                return
            if self._is_final:
                raise FileError(f"cannot {self._write_action}: it has been finalized")
            totals = replace(self._totals, signal_peak=None)
            if not totals.peak:
                totals.kind = resolve_kind(block, kind or self._kind)
            for file, position in zip(self._files, self._positions, strict=True):
                file.truncate_to(position)
                file.append(file.encoder.encode_block(block, totals))
            totals.row_count += len(block)
            # One assignment, so that KeyboardInterrupt cannot leave the two inconsistent.
            self._totals, self._positions = totals, [file.position for file in self._files]
            if self._is_live:
                self._write_headers()

    def create_range_writer(self) -> RangeWriter | None:
        """Return a handle for other processes to write the next rows, or None if unsupported."""
        if not (self.resumable and self._files and self._encoder_class.supports_range_writes):
            return None
        targets = tuple(file.target for file in self._files)
        token = uuid.uuid4().hex
        with self._guard_write():
            get_marker_path(targets[0]).write_text(token)
        layouts = tuple(encoder.layout for encoder in self._encoders)
        return RangeWriter(targets, self._encoder_class, layouts, self._totals.kind, token)

    def commit_range(self, written: RangeResult) -> None:
        """Count as written the next range of rows, which another process has written."""
        old = self._totals
        new = written.totals
        with self._guard_write():
            for file, increment in zip(self._files, written.increments, strict=True):
                file.commit_range(increment)
        self._totals = replace(
            old,
            row_count=old.row_count + new.row_count,
            unrepresentable_count=old.unrepresentable_count + new.unrepresentable_count,
            peak=max(old.peak, new.peak),
            signal_peak=None,
        )
        self._positions = [file.position for file in self._files]

    def checkpoint(self) -> ResumePosition:
        """Flush all appended samples to the disk.

        Returns
        -------
        dict
            The JSON-serialisable position, to pass as `resume`.
        """
        position = self.get_position()
        self.sync()
        return position

    def sync(self) -> None:
        """Wait until all appended samples are on the disk. Another thread may append meanwhile."""
        with self._guard_write():
            for file in self._files:
                file.sync()
        self._has_checkpoint = True

    def get_position(self) -> ResumePosition:
        """Return the position without flushing. It is valid after a later `sync` has returned."""
        if not self.resumable:
            raise InputError("a pipe or a live recording cannot be resumed")
        return {
            "shape": self._schema and _dump_fields(self._schema),
            "totals": _dump_fields(self._totals),
            "marks": list(map(list, self._positions)),
        } | ({"final": True} if self._is_final else {})

    def finalize(self) -> None:
        """Do all of `commit` that precedes the first rename. No samples can be appended afterwards.

        A position that is taken after this call resumes a `commit` that stopped between two files.
        """
        if self._is_converted:
            return
        with self._guard_write():
            if self._schema is None:
                raise InputError(f"cannot {self._write_action}: there are no samples")
            if not self._is_final:
                self._write_headers()
                self._measure_levels()
            for file in self._files:
                file.finalize(self._totals)
        self._is_final = self._is_converted = True

    def commit(self) -> tuple[Path, ...]:
        """Finish the output and rename it to its final name.

        Returns
        -------
        tuple of Path
            The output files; empty for standard output.
        """
        self.finalize()
        with self._guard_write():
            self._check_targets()
            for file in self._files:
                file.publish()
            for path in self._stale_paths:
                path.unlink(missing_ok=True)
        self._is_closed = True
        messages = self._encoders[0].get_warnings(self._totals, self.gain)
        if self._stale_paths:
            names = ", ".join(path.name for path in self._stale_paths)
            messages.append(f"these files of the replaced output are deleted: {names}")
        for message in messages + describe_losses(self._encoders[0], self.rows):
            warn_input(message)
        return self.paths

    def close(self) -> None:
        """Stop writing, and keep the partial files for resuming."""
        self._is_closed = True
        for file in self._files:
            file.close()

    def abort(self) -> None:
        """Stop writing, and delete the partial files. An existing output is left unchanged."""
        if not self._is_closed:
            for file in self._files:
                file.discard()
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._is_closed:
            return
        has_live_samples = self._is_live and self.rows > 0
        try:
            if error_type is None:
                self.commit()
            elif has_live_samples:
                # Report the original exception. The partial file is readable even if this commit
                # fails.
                with suppress(OSError):
                    self.commit()
        finally:
            if self._has_checkpoint or has_live_samples:
                self.close()
            else:
                self.abort()

    @contextmanager
    def _guard_write(self) -> Iterator[None]:
        """Raise if the writer is closed, and convert an `OSError` to a `FileError`."""
        if self._is_closed:
            raise FileError(f"cannot {self._write_action}: it is already closed")
        with wrap_file_errors(self._write_action):
            yield

    def _measure_levels(self) -> None:
        if self._files and not self._is_streamed and self._totals.signal_peak is None:
            with self._guard_write():
                self._encoders[0].measure_levels([file.path for file in self._files], self._totals)

    def _get_target_paths(self, labels: list[str]) -> tuple[Path, ...]:
        path = self._path
        if path is None or not self._is_split:
            return (path,) if path else ()
        return tuple(get_split_path(path, label) for label in labels)

    def _check_targets(self) -> None:
        inputs = [*self._input_paths, *(self._header.paths if self._header else ())]
        partial_paths = {file.path for file in self._files if self._path}
        if self._path and self._is_split and self._encoders:
            self._stale_paths = find_stale_paths(self._path, self.paths, inputs)
        for path in (*self.paths, *self._stale_paths):
            if path.resolve() not in partial_paths:
                check_output_path(path, inputs, self._overwrite)
            if (partial := get_partial_path(path)).exists():
                check_output_path(partial, inputs, overwrite=True)
            if not self._is_live:
                check_partial_file(path.resolve())

    def _open_files(self, schema: BlockSchema, positions: list[FilePosition] | None) -> None:
        """Create the encoders and partial files, or reopen the files at `positions`."""
        columns = plan_columns(schema, self._header)
        columns_by_file = [columns]
        if self._is_split:
            columns_by_file = [
                tuple(other for other in columns if other.is_companion or other is column)
                for column in columns
                if not column.is_companion
            ]
        layout = OutputLayout(
            self._format,
            self._subtype,
            schema.kind,
            columns,
            schema.dtype,
            schema.samplerate,
            self._header,
            schema.start,
            self._path,
        )
        self._encoders = [
            self._encoder_class(replace(layout, columns=file_columns))
            for file_columns in columns_by_file
        ]
        self.paths = self._get_target_paths(get_split_labels(schema, columns))
        self._check_targets()
        with self._guard_write():
            for index, encoder in enumerate(self._encoders):
                if file := self._open_file(index, encoder, positions[index] if positions else None):
                    self._files.append(file)
        self._positions = positions or [file.position for file in self._files]
        self._schema = schema

    def _open_file(
        self, index: int, encoder: Encoder, position: FilePosition | None
    ) -> PartialFile | None:
        """Return the partial file of output `index`, or None if an earlier run has published it."""
        if self._path is None:
            can_stream = encoder.supports_streaming and encoder.spool_suffix is None
            return StreamingStdout(encoder) if can_stream else SpooledStdout(encoder)
        target = self.paths[index].resolve()
        if self._is_final and target.exists() and not get_partial_path(target).exists():
            get_marker_path(target).unlink(missing_ok=True)
            return None
        return PartialFile(target, encoder, live=bool(self._is_live), position=position)

    def _write_headers(self) -> None:
        for file, position in zip(self._files, self._positions, strict=True):
            file.truncate_to(position)
            file.write_header(self.rows)


def _dump_fields(record: BlockSchema | OutputTotals) -> dict[str, object]:
    return {STORED_KEYS.get(name, name): value for name, value in asdict(record).items()}


def _load_fields[Record: (BlockSchema, OutputTotals)](
    record_type: type[Record], stored: Mapping[str, Any]
) -> Record:
    names = (field.name for field in fields(record_type))
    return record_type(**{name: stored[STORED_KEYS.get(name, name)] for name in names})
