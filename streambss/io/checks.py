"""Validation of the arguments for reading and writing."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path, PurePath

import numpy as np
from numpy.typing import ArrayLike

from streambss.block import Block, as_samples, check_shape
from streambss.errors import FileError, InputError, wrap_file_errors


def check_count(name: str, value: object, minimum: int) -> None:
    """Raise an `InputError` unless parameter `name` is None or an integer >= `minimum`."""
    if value is not None and not (isinstance(value, Integral) and int(value) >= minimum):
        raise InputError(f"{name} must be an integer >= {minimum}, not {value!r}")


def check_samplerate(value: object) -> None:
    """Raise an `InputError` unless `value` is None or a positive, finite number."""
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"samplerate must be a positive number of hertz, not {value!r}")


def as_block(samples: Block | ArrayLike, channel_count: int | None) -> Block:
    """Return `samples` as a block of floats. Unlike separation, writing accepts one channel."""
    data = samples.data if isinstance(samples, Block) else np.asanyarray(samples)
    if channel_count is None and data.shape[1:] != (1,):
        check_shape(data.shape)
    data = as_samples(data, channel_count or data.shape[1])
    if isinstance(samples, Block):
        return samples if data is samples.data else replace(samples, data=data)
    return Block(data)


def check_output_path(path: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Raise a `FileError` if `path` cannot be written, or if writing it would destroy data."""
    if not path.parent.is_dir():
        raise FileError(f"cannot write {path}: there is no directory {path.parent}")
    with wrap_file_errors(f"write {path}"):
        try:
            # stat() raises for a symbolic link loop, for which exists() would return False.
            path.stat()
        except FileNotFoundError:
            return
    if not path.is_file():
        raise FileError(
            f"cannot write {path}: it is a directory or a device; expected a regular file"
        )
    input_stats = [input_path.stat() for input_path in inputs if input_path.exists()]
    with suppress(OSError):  # standard input may be closed
        input_stats.append(os.fstat(0))
    if any(os.path.samestat(path.stat(), input_stat) for input_stat in input_stats):
        raise FileError(f"{path} is the input; choose another name for the output")
    if not overwrite:
        raise FileError(f"{path} exists; replace it with --force, or overwrite=True in Python")


def check_distinct_paths(targets: Sequence[Path], flags: str) -> None:
    """Raise an `InputError` that names `flags` if two of `targets` resolve to the same file."""
    if len(set(map(Path.resolve, targets))) < len(targets):
        raise InputError(f"{flags} must name different files")


def strip_common_directory(paths: Sequence[PurePath]) -> list[PurePath]:
    """Return absolute `paths` relative to their deepest common directory.

    Paths on different Windows drives have none, so each drive becomes a directory name.
    """
    directory_levels = zip(*(path.parent.parts for path in paths), strict=False)
    depth = next(
        (index for index, names in enumerate(directory_levels) if len(set(names)) > 1), None
    )
    if depth == 0:
        return [
            type(path)(re.sub(r"\W+", "-", path.drive).strip("-"), *path.parts[1:])
            for path in paths
        ]
    depth = depth or min(len(path.parts) for path in paths) - 1
    return [type(path)(*path.parts[depth:]) for path in paths]
