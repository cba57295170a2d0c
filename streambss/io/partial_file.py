"""The partial file that an output is written to before it is renamed to its final name."""

import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from streambss._util.file_lock import lock_file
from streambss.block import Array
from streambss.errors import FileError
from streambss.io.encoder import Encoder, OutputTotals

# Read size for verifying the checksum of a partial file.
VERIFY_CHUNK_BYTES = 1 << 20
# Writeback to the disk is started each time this much has been appended.
WRITEBACK_INTERVAL_BYTES = 1 << 24


class ChecksumError(FileError):
    """A partial file does not hold the bytes that were written to it, so it cannot be resumed."""


def get_partial_path(target: Path) -> Path:
    """Return the path of the partial file of `target`."""
    return target.with_name(f"{target.name}.partial")


def get_marker_path(target: Path) -> Path:
    """Return the path of the marker file, which shows that streambss created the partial file."""
    return target.with_name(f".{target.name}.writing")


def check_partial_file(target: Path) -> None:
    """Raise a `FileError` if `target` has a partial file that streambss did not create."""
    partial_path = get_partial_path(target)
    if os.path.lexists(partial_path) and (
        partial_path.is_symlink() or not get_marker_path(target).exists()
    ):
        raise make_foreign_file_error(partial_path)


def make_foreign_file_error(path: Path) -> FileError:
    """Return the error for a file that streambss needs to write but did not create."""
    return FileError(
        f"cannot write {path}: it exists and streambss did not create it; move or delete it"
    )


def compute_checksum(payload: bytes | memoryview | Array, offset: int) -> int:
    """Return the contribution of `payload`, at byte `offset`, to the file's checksum.

    The checksum is the sum of the file's 64-bit words modulo 2**64. It is much faster than a CRC,
    and the contributions can be added in any order.
    """
    data = np.frombuffer(payload, np.uint8)
    aligned_start = min(-offset % 8, len(data))
    aligned_stop = len(data) - (len(data) - aligned_start) % 8
    unaligned_sum = int.from_bytes(data[:aligned_start].data, "little") << 8 * (offset % 8)
    unaligned_sum += int.from_bytes(data[aligned_stop:].data, "little")
    return (unaligned_sum + int(data[aligned_start:aligned_stop].view("<u8").sum())) % (1 << 64)


def start_writeback(file: BinaryIO, start: int, stop: int) -> None:
    """Start flushing bytes ``start:stop``, so that disk writes overlap with computation."""
    # On Linux, this advice starts asynchronous writeback.
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_DONTNEED)


class FilePosition(NamedTuple):
    """A partial file's size in bytes, and the checksum of the bytes after its header."""

    size: int
    checksum: int

    def advance_by(self, size: int, checksum: int) -> FilePosition:
        """Return the position after appending `size` bytes that have this `checksum`."""
        return FilePosition(self.size + size, (self.checksum + checksum) % (1 << 64))


class RangeBytes(NamedTuple):
    """One file's part of a range of rows that another process has encoded.

    That process has written the whole pages, which `pages` describes. `head` and `tail` are the
    bytes before and after them, which the owner of the file writes.
    """

    head: bytes
    pages: FilePosition
    tail: bytes


class PartialFile:
    """A file that is written beside `target`, and renamed to `target` when complete.

    If `position` is given, the partial file of an earlier run is verified and truncated to it. A
    `live` file is valid after every block, and has an extension that other programs recognise.
    """

    def __init__(
        self, target: Path, encoder: Encoder, *, live: bool, position: FilePosition | None
    ) -> None:
        self.target = target
        self.encoder = encoder
        self.is_live = live
        self.path = get_partial_path(target)
        self.position = position or FilePosition(0, 0)
        self._converted_path = target.with_name(f".{target.name}.converting")
        self._writeback_offset = 0
        self._has_ranges = False
        with ExitStack() as stack:
            if live:
                self.path = self._choose_live_path()
            else:
                # Locks are mandatory on SMB, so the locked file must be one that nothing reads.
                stack.enter_context(lock_file(target.with_name(f".{self.path.name}.lock"), target))
                if position:
                    self._verify_checksum()
                get_marker_path(target).touch()
            flags = os.O_RDWR | os.O_CREAT
            flags |= getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
            self._file: BinaryIO = stack.enter_context(
                os.fdopen(os.open(self.path, flags, 0o666), "r+b", buffering=0)
            )
            self._file.seek(self._file.truncate(self.position.size))
            if position is None:
                self._write_all(header := encoder.build_header(0))
                self.position = FilePosition(len(header), 0)
            self._resources = stack.pop_all()

    def _choose_live_path(self) -> Path:
        is_in_place = self.encoder.spool_suffix is None and not self.target.exists()
        suffix = self.encoder.spool_suffix or self.target.suffix
        path = self.target if is_in_place else Path(f"{self.path}{suffix}")
        if path.exists():
            raise FileError(
                f"cannot write {path}: it holds an earlier recording; move or delete it"
            )
        return path

    def _verify_checksum(self) -> None:
        """Raise a `ChecksumError` unless the file's first bytes match `position`."""
        actual = FilePosition(len(self.encoder.build_header(0)), 0)
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(actual.size)
            while chunk := file.read(
                max(min(VERIFY_CHUNK_BYTES, self.position.size - actual.size), 0)
            ):
                actual = actual.advance_by(len(chunk), compute_checksum(chunk, actual.size))
        if actual != self.position:
            raise ChecksumError(
                f"{self.path} is missing or has been changed since it was written; start from the "
                "beginning, without --resume"
            )

    def append(self, payload: bytes | Array) -> None:
        """Write `payload` at the end of the file, and advance `position`."""
        size = len(payload) if isinstance(payload, bytes) else payload.nbytes
        self.position = self.position.advance_by(
            size, compute_checksum(payload, self.position.size)
        )
        self._write_all(payload)
        # A spool is read again and then deleted, so it should stay in the page cache.
        if (
            self.encoder.spool_suffix is None
            and self.position.size - self._writeback_offset >= WRITEBACK_INTERVAL_BYTES
        ):
            start_writeback(self._file, self._writeback_offset, self.position.size)
            self._writeback_offset = self.position.size

    def commit_range(self, written: RangeBytes) -> None:
        """Append the next range, whose whole pages another process has written."""
        self._has_ranges = True
        self.append(written.head)
        self.position = self.position.advance_by(*written.pages)
        self._file.seek(self.position.size)
        self.append(written.tail)

    def _write_all(self, payload: bytes | Array) -> None:
        view = memoryview(payload if isinstance(payload, bytes) else payload.data).cast("B")
        while view:
            view = view[self._file.write(view) :]

    def truncate_to(self, position: FilePosition) -> None:
        """Truncate the file to `position`, which discards the bytes of a failed append."""
        if self.position != position:
            self._file.seek(self._file.truncate(position.size))
            self.position = position

    def write_header(self, row_count: int) -> None:
        """Rewrite the header, so that the file is valid with `row_count` rows."""
        self._file.seek(0)
        self._write_all(self.encoder.build_header(row_count))
        self._file.seek(self.position.size)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def finalize(self, totals: OutputTotals) -> None:
        """Verify other processes' writes, convert the file if necessary, and flush the result.

        This is all the work that can be slow or fill the disk. The partial file is left unchanged,
        so that the job can resume after a failure.
        """
        if self._has_ranges:
            self.sync()
            self._verify_checksum()
        self._final_path = (
            self.path if self.encoder.is_partial_final(totals) else self._converted_path
        )
        self._converted_path.unlink(missing_ok=True)
        if self._final_path != self.path:
            self.encoder.convert_partial(self.path, self._final_path, totals)
        with self._final_path.open("r+b") as file:
            os.fsync(file.fileno())

    def publish(self) -> None:
        """Rename the result of `finalize` to `target`, and delete the temporary files."""
        # The target may not exist, or its file system may not support permissions.
        with suppress(OSError):
            shutil.copymode(self.target, self._final_path)
        # Windows cannot rename an open file.
        if sys.platform == "win32":
            self._file.close()
        self._final_path.replace(self.target)
        if self.path == self.target:
            self.close()
        else:
            self.discard()

    def close(self) -> None:
        """Close the partial file and keep it for resuming."""
        with self._resources:
            self._converted_path.unlink(missing_ok=True)

    def discard(self) -> None:
        """Close and delete the partial file and its marker file."""
        self._file.close()
        self.path.unlink(missing_ok=True)
        if not self.is_live:
            get_marker_path(self.target).unlink(missing_ok=True)
        self.close()


class StreamingStdout(PartialFile):
    """Standard output, for formats that can be sent block by block."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.position = FilePosition(0, 0)
        self.append(encoder.build_header(None))

    def append(self, payload: bytes | Array) -> None:
        sys.stdout.buffer.write(payload if isinstance(payload, bytes) else payload.data)
        sys.stdout.buffer.flush()

    def write_header(self, row_count: int) -> None:
        """Do nothing: the header has already been sent."""

    def finalize(self, totals: OutputTotals) -> None:
        """Do nothing: all bytes have already been sent."""

    def publish(self) -> None:
        """Do nothing: there is no file to rename."""

    def close(self) -> None:
        """Do nothing: standard output stays open."""

    def discard(self) -> None:
        """Do nothing: bytes that have been sent cannot be deleted."""


class SpooledStdout(PartialFile):
    """Standard output, for formats that depend on the whole stream and need a temporary file."""

    def __init__(self, encoder: Encoder) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="streambss-")
        super().__init__(Path(self._directory.name, "output"), encoder, live=False, position=None)

    def publish(self) -> None:
        with self._final_path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        self.close()

    def close(self) -> None:
        super().close()
        self._directory.cleanup()
