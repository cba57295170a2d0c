"""Reading MATLAB files: versions 4 to 7 with scipy, and version 7.3 with h5py."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np

from streambss.block import MAX_CHANNELS, Array
from streambss.errors import InputError, import_optional, wrap_file_errors
from streambss.io.formats.tabular import ColumnReader, check_loaded_size

Orientation = Literal["samples-by-channels", "channels-by-samples"]
RATE_VARIABLE = re.compile(r"(.*\.)?(fs|sr|srate|sfreq|fsample|sampl(e|ing)_?(rate|freq\w*))", re.I)
LABEL_VARIABLE = re.compile(r"(.*\.)?(labels?|channels|ch(an(nel)?)?_?(names|labels))", re.I)
# A matrix that is this many times as long as it is wide has its samples along its length.
MIN_ASPECT_RATIO = 10
# Holds a row of compressed HDF5 chunks, so that each is decompressed once.
CHUNK_CACHE_BYTES = 1 << 24


class MatlabReader(ColumnReader):
    """Reads one matrix, or several variables of equal length, of a .mat file."""

    def __init__(
        self, path: Path, variable: str | None = None, orientation: Orientation | None = None
    ) -> None:
        from scipy.io import matlab

        self.paths = (path,)
        with wrap_file_errors(f"read {path} as a MATLAB file", Exception):
            self._is_hdf5 = matlab.matfile_version(path)[0] == 2
            self._arrays = {} if self._is_hdf5 else _load_arrays(path)
        with self._open_arrays() as arrays:
            # HDF5 lists MATLAB's dimensions in reverse order.
            shapes = {
                name: array.shape[:: -1 if self._is_hdf5 else 1]
                for name, array in arrays.items()
                if array.dtype.kind in "fiub"
            }
            rates = {
                float(arrays[name][0, 0])
                for name in filter(RATE_VARIABLE.fullmatch, shapes)
                if shapes[name] == (1, 1)
            }
            labels = [
                _read_labels(arrays[name])
                for name in filter(LABEL_VARIABLE.fullmatch, arrays.keys() - shapes)
            ]
        selected = _select_variables(path, shapes, variable)
        axes = {name: _find_sample_axis(path, name, shapes[name], orientation) for name in selected}
        if len(lengths := {shapes[name][axis] for name, axis in axes.items()}) > 1:
            raise InputError(
                f"the variables {variable} have {sorted(lengths)} samples; expected one length"
            )
        self._sample_axes = {name: axis ^ self._is_hdf5 for name, axis in axes.items()}
        self._arrays = {name: array for name, array in self._arrays.items() if name in selected}
        self.length = lengths.pop()
        self.column_count = sum(shapes[name][1 - axis] for name, axis in axes.items())
        labels.insert(0, tuple(selected))
        self.names = next((names for names in labels if len(names) == self.column_count), None)
        if len(rates) == 1 and 0 < max(rates) < math.inf:
            self.samplerate = rates.pop()
        self.classify_preview()

    @contextmanager
    def _open_arrays(self) -> Iterator[Mapping[str, Any]]:
        """Yield the variables by name. The fields of a struct have names such as "EEG.data"."""
        if not self._is_hdf5:
            yield self._arrays
            return
        h5py, names = import_optional("h5py", "matlab"), list[str]()
        with (
            wrap_file_errors(f"read {self.paths[0]}"),
            h5py.File(self.paths[0], rdcc_nbytes=CHUNK_CACHE_BYTES) as file,
        ):
            file.visit(names.append)
            yield {
                name.replace("/", "."): file[name]
                for name in names
                if not name.startswith("#")
                and isinstance(file[name], h5py.Dataset)
                and file[name].attrs.get("MATLAB_class") != b"char"
            }

    def iter_columns(self, start: int, chunk_size: int) -> Iterator[list[Array]]:
        with self._open_arrays() as arrays:
            for row in range(start, self.length or 0, chunk_size):
                rows = slice(row, row + chunk_size)
                parts = (
                    arrays[name][:, rows] if axis else arrays[name][rows].T
                    for name, axis in self._sample_axes.items()
                )
                yield [column for part in parts for column in part]


def _load_arrays(path: Path) -> dict[str, Array]:
    """Load a file of version 4 to 7, and flatten its structs."""
    from scipy.io import matlab

    advice = "save it with -v7.3, which is read in pieces"
    check_loaded_size(str(path), path.stat().st_size, advice)
    item_bytes = {"single": 4, "int32": 4, "int16": 2, "uint16": 2, "int8": 1, "uint8": 1}
    sizes = (
        math.prod(shape) * item_bytes.get(kind, 8)
        for _, shape, kind in matlab.whosmat(path)
        if kind != "sparse"
    )
    check_loaded_size(f"the content of {path}", sum(sizes), advice)
    arrays, pending = {}, list(matlab.loadmat(path, spmatrix=False).items())
    for name, value in pending:
        if isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
            pending += [(f"{name}.{field}", value[field].item()) for field in value.dtype.names]
        elif isinstance(value, np.ndarray) and not name.startswith("__"):
            arrays[name] = value
    return arrays


def _read_labels(array: Any) -> tuple[str, ...]:
    """Return the strings of a cell array or a character matrix."""
    if isinstance(array, np.ndarray):
        return tuple("".join(map(str, np.ravel(item))).strip() for item in array.ravel())
    return tuple(
        array.file[item][()].tobytes().decode("utf-16-le", "replace") for item in array[()].ravel()
    )


def _select_variables(
    path: Path, shapes: Mapping[str, tuple[int, ...]], variable: str | None
) -> list[str]:
    """Return the names in `variable`, or else that of the only matrix, or of the only vector."""
    candidates = [
        name for name, shape in shapes.items() if len(shape) == 2 and math.prod(shape) > 1
    ]
    matrices = [name for name in candidates if min(shapes[name]) > 1]
    selected = variable.replace(",", " ").split() if variable else matrices or candidates
    if selected and set(selected) <= set(candidates) and (variable or len(selected) == 1):
        return selected
    listing = ", ".join(f"{name} ({shapes[name][0]} x {shapes[name][1]})" for name in candidates)
    if not candidates:
        raise InputError(f"{path} has no real, two-dimensional numeric variable")
    problem = (
        f"has no numeric variable {variable!r}" if variable else "has several numeric variables"
    )
    raise InputError(
        f"{path} {problem}; select one, or several with commas, by --variable (variable= in "
        f"Python): {listing}"
    )


def _find_sample_axis(
    path: Path, name: str, shape: tuple[int, ...], orientation: Orientation | None
) -> int:
    if orientation:
        return int(orientation == "channels-by-samples")
    if min(shape) == 1 or max(shape) >= min(
        MIN_ASPECT_RATIO * min(shape), max(MAX_CHANNELS, min(shape)) + 1
    ):
        return int(np.argmax(shape))
    raise InputError(
        f"{name} in {path} is {shape[0]} x {shape[1]}, so either dimension could be the samples; "
        "give --orientation samples-by-channels or channels-by-samples (orientation= in Python)"
    )
