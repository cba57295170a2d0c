"""An exclusive lock between processes, which the operating system releases if its holder dies."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streambss.errors import FileError, wrap_file_errors


@contextmanager
def lock_file(path: Path, target: Path) -> Iterator[None]:
    """Create and lock `path`, and delete it on exit. Raise a `FileError` if it is already locked.

    `target` is the output that the lock protects, which errors name. Windows has no `flock`, so
    nothing is locked there.
    """
    if sys.platform == "win32":
        yield
        return
    with wrap_file_errors(f"write {target}"):
        descriptor = _open_locked(path, target)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


def _open_locked(path: Path, target: Path) -> int:
    import fcntl

    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise FileError(f"another job is writing {target}") from None
        except OSError:  # Some network and cluster file systems have no locks.
            return descriptor
        # The previous holder may have deleted the file between open() and flock().
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)
