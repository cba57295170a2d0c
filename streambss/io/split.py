"""The file names of an output that has one file for each channel."""

import re
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path

from streambss.io.encoder import OutputColumn
from streambss.io.layout import BlockSchema

# These follow the extension of the format, as in "out.csv.gz".
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")


def get_split_path(path: Path, label: str) -> Path:
    """Return the path of the file of a split output that has this `label`."""
    extension = path.suffix
    if extension.lower() in COMPRESSION_SUFFIXES:
        extension = Path(path.stem).suffix + extension
    return path.with_name(f"{path.name.removesuffix(extension)}-{label}{extension}")


def get_split_labels(schema: BlockSchema, columns: Sequence[OutputColumn]) -> list[str]:
    """Return the file name suffixes of a split output: unique talker names, or else numbers."""
    numbers = [
        str(index + 1) for index in range(sum(not column.is_companion for column in columns))
    ]
    if schema.kind != "talkers" or not schema.channel_names:
        return numbers
    names = [re.sub(r"[^\w .-]", "_", name) for name in schema.channel_names]
    labels = [name or number for name, number in zip(names, numbers, strict=True)]
    return labels if len(set(map(str.casefold, labels))) == len(labels) else numbers


def find_stale_paths(path: Path, targets: Sequence[Path], inputs: Sequence[Path]) -> list[Path]:
    """Return the numbered files of an earlier split output that `targets` do not replace.

    The search ends at the first unused number after those of `targets`, so an unrelated file such
    as "out-2024.wav" is not found. Files in `inputs` are never stale.
    """
    numbered_paths = (get_split_path(path, str(number)) for number in count(1))
    candidates = [next(numbered_paths) for _ in targets]
    candidates += takewhile(Path.is_file, numbered_paths)
    kept_paths = set(map(Path.resolve, (*targets, *inputs)))
    return [each for each in candidates if each.is_file() and each.resolve() not in kept_paths]
