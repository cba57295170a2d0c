"""Atomic replacement of small files."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from streambss.errors import wrap_file_errors


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the context exits without an error.

    The new file has the permissions of the one that it replaces.
    """
    # The name is fixed, so that the next attempt removes what a killed process has left.
    temporary_path = path.with_name(f".{path.name}.part")
    with wrap_file_errors(f"write {path}"):
        temporary_path.unlink(missing_ok=True)
        try:
            with temporary_path.open("xb") as file:
                # The file may not exist, or its file system may not support permissions.
                with suppress(OSError):
                    shutil.copymode(path, temporary_path)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
