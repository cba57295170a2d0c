"""Model files: a zip archive of arrays and one JSON header, with no pickle.

The stored keys are part of the format, which docs/library.md specifies. Each separator's
`serialization` module maps them to attributes, and `migrations` upgrades earlier format versions.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal

import numpy as np

from streambss._util.atomic import open_atomic
from streambss.block import Array
from streambss.errors import FileError, wrap_file_errors
from streambss.migrations import FORMAT_VERSION, migrate_model

FORMAT_NAME = "streambss model"
ModelKind = Literal["matrix", "room"]
# What numpy, zipfile and json raise for corrupt data.
_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, TokenError, SyntaxError, EOFError, OSError),
    *(ValueError, TypeError, KeyError, AttributeError, RuntimeError, MemoryError, IndexError),
)


def write_model(
    path: str | os.PathLike[str],
    kind: ModelKind,
    metadata: dict[str, Any],
    arrays: Mapping[str, Array],
) -> None:
    """Write a model atomically. The values of `metadata` are JSON values or numpy scalars."""
    fields = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "kind": kind, **metadata}
    header = json.dumps(fields, default=lambda value: np.asarray(value).tolist())
    entries: dict[str, Any] = {"header": np.array(header), **arrays}
    with open_atomic(Path(path)) as file:
        np.savez_compressed(file, **entries)


@dataclass(frozen=True)
class StoredModel(os.PathLike[str]):
    """An open model file. It can be passed as the path to `load`, which does not reopen it."""

    path: str
    metadata: dict[str, Any]
    arrays: Mapping[str, Array]

    def __fspath__(self) -> str:
        return self.path


@contextmanager
def open_model(path: str | os.PathLike[str]) -> Iterator[StoredModel]:
    """Open a model of any kind, migrated to the current format version.

    An error inside the context is reported as a `FileError` for a corrupt model.
    """
    with wrap_file_errors(f"read {path}"):
        file = Path(path).open("rb")  # noqa: SIM115
    try:
        with file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            metadata = json.loads(str(archive["header"]))
            if metadata["format"] != FORMAT_NAME:
                raise ValueError(f"format is {metadata['format']!r}; expected {FORMAT_NAME!r}")
            yield StoredModel(os.fspath(path), *migrate_model(metadata, archive))
    except _CORRUPTION_ERRORS as error:
        raise FileError(f"{path} is not a usable streambss model: {error}") from error


@contextmanager
def read_model(
    path: str | os.PathLike[str], kind: ModelKind
) -> Iterator[tuple[dict[str, Any], Mapping[str, Array]]]:
    """Open a model as `open_model` does, check its kind, and yield (metadata, arrays)."""
    with nullcontext(path) if isinstance(path, StoredModel) else open_model(path) as stored:
        if stored.metadata["kind"] != kind:
            raise ValueError(f"it holds a {stored.metadata['kind']}; expected a {kind}")
        yield stored.metadata, stored.arrays
