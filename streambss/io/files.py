"""`read` and `write`: files and pipes as sources and sinks of blocks."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np
from numpy.typing import ArrayLike

from streambss.block import Array, Block
from streambss.errors import InputError
from streambss.io.checks import check_count, check_samplerate
from streambss.io.encoder import OutputKind
from streambss.io.formats import registry
from streambss.io.formats.in_memory import is_in_memory, open_in_memory
from streambss.io.formats.matlab import Orientation
from streambss.io.multi_file import MultiFileReader
from streambss.io.reader import PIPE_PATH, FormatReader
from streambss.io.recording import ChannelPick, Recording
from streambss.io.writer import FilePath, Writer

if TYPE_CHECKING:
    from mne import BaseEpochs
    from mne.io import BaseRaw
    from pandas import DataFrame

__all__ = ["Orientation", "Recording", "RecordingInput", "Writer", "is_in_memory", "read", "write"]

type RecordingInput = FilePath | Sequence[FilePath] | Array | DataFrame | BaseRaw | BaseEpochs


def read(
    paths: RecordingInput,
    *,
    pick: ChannelPick = None,
    block_size: int | None = None,
    start: int = 0,
    stop: int | None = None,
    samplerate: float | None = None,
    carry_unpicked: bool = False,
    format: str | None = None,
    channels: int | None = None,
    subtype: str | None = None,
    variable: str | None = None,
    orientation: Orientation | None = None,
    stream: str | int | None = None,
) -> Recording:
    """Open a recording for reading block by block, in constant memory.

    Parameters
    ----------
    paths : str, path-like, sequence of these, ndarray, pandas.DataFrame, mne.io.Raw or mne.Epochs
        A file, or "-" for standard input. Several files, such as mono audio files or pictures of
        equal size, are read as the channels of one recording.
    pick : str, int or sequence of these, optional
        The channels to read, by name or by index from 0. By default, all. Indices do not count time
        columns and status channels, which are passed in `Block.carried`.
    block_size : int, optional
        The maximum number of samples in a block. The default depends on the column count.
    start : int, default 0
        The index of the first sample to read.
    stop : int, optional
        The index after the last sample to read. By default, the end of the recording.
    samplerate : float, optional
        In hertz. Overrides the file's sample rate.
    carry_unpicked : bool, default False
        Pass the unpicked channels in `Block.carried` too, so that writing the blocks reproduces the
        whole file.
    format : str, optional
        An extension such as "csv" or "raw". By default, the file's, or "wav" for a pipe.
    channels : int, optional
        The number of interleaved channels. Required for raw samples, and only for them.
    subtype : str, optional
        The little-endian sample type of raw samples, such as "PCM_16". The default is "FLOAT".
    variable : str, optional
        The variable of a MATLAB file, such as "EEG.data", or several joined by commas.
    orientation : {"samples-by-channels", "channels-by-samples"}, optional
        The shape of a MATLAB matrix. Required if it is nearly square.
    stream : str or int, optional
        The name or id of a stream of an XDF file. Required if several have a sample rate.

    Returns
    -------
    Recording
        An iterable of blocks of shape (samples, channels).

    Raises
    ------
    InputError
        If an argument is invalid or does not fit the file.
    FileError
        If a file is missing or cannot be decoded.
    """
    check_count("block_size", block_size, 1)
    check_count("start", start, 0)
    check_count("stop", stop, start + 1)
    check_count("channels", channels, 1)
    check_samplerate(samplerate)
    if orientation not in (None, *get_args(Orientation)):
        raise InputError(f"orientation must be one of {get_args(Orientation)}, not {orientation!r}")
    given = dict(
        channels=channels,
        subtype=subtype,
        variable=variable,
        orientation=orientation,
        stream=stream,
    )
    options = {name: value for name, value in given.items() if value is not None}
    readers: list[FormatReader] = []
    if is_in_memory(paths):
        registry.check_options(options, f"a {type(paths).__name__}", "the input")
        readers.append(open_in_memory(paths))
    else:
        for name in [paths] if isinstance(paths, str | os.PathLike) else paths:
            path = None if name == PIPE_PATH else Path(name)
            file_format = registry.resolve_format(path, format)
            readers.append(registry.open_reader(path, file_format, options))
    if not readers:
        raise InputError("paths is empty; expected at least one file to read")
    return Recording(
        MultiFileReader(readers) if len(readers) > 1 else readers[0],
        pick=pick,
        carry_unpicked=carry_unpicked,
        block_size=block_size,
        start=start,
        stop=stop,
        samplerate=samplerate,
    )


def write(
    path: FilePath,
    blocks: Iterable[Block | ArrayLike] | Block,
    *,
    samplerate: float | None = None,
    overwrite: bool = False,
    kind: OutputKind = "auto",
    format: str | None = None,
    subtype: str | None = None,
    split: bool = False,
    live: bool | None = None,
) -> tuple[Path, ...]:
    """Write a stream to a file, which gets its final name only when it is complete.

    Parameters
    ----------
    path : str or path-like
        A file, whose extension selects the format, or "-" for standard output.
    blocks : Block, ndarray of shape (samples, channels), or iterable of these
    samplerate : float, optional
        In hertz. Overrides the blocks' sample rate. Audio, EDF and FIF need one.
    overwrite : bool, default False
        Replace an existing file. An input file is never replaced.
    kind : {"auto", "sources", "talkers", "channels"}, default "auto"
        How to name and scale the columns.

        - "sources" have unit variance. They are named "source 1" and so on, and audio is scaled to
        an audible level that does not clip.
        - "talkers" are sources at the input's scale, as room separation produces them. They are
        rescaled only if they would clip.
        - "channels" are the input's channels, cleaned or not. They keep its labels, units, column
        order and sample type, and are rescaled only if they would clip.
        - "auto" means "sources" for blocks that have an `unmixing` matrix, and otherwise
        "channels", except that audio and arrays are stored as floats.
    format : str, optional
        An extension such as "flac" or "raw". By default, that of `path`, or "wav" for a pipe.
    subtype : str, optional
        The sample type of audio or raw samples, as soundfile names it, such as "PCM_16".
    split : bool, default False
        Write one file for each channel: "out.wav" becomes "out-1.wav" and so on. Pictures are
        always split.
    live : bool, optional
        Keep the samples written so far after an exception, Ctrl-C or a kill signal. By default,
        True for blocks from a device such as a microphone.

    Returns
    -------
    tuple of Path
        The files written; empty for standard output.

    Raises
    ------
    InputError
        If an argument is invalid, or the format cannot represent the blocks.
    FileError
        If the file cannot be written or must not be replaced.
    """
    if isinstance(blocks, Block | np.ndarray):
        blocks = [blocks]
    with Writer(
        path,
        samplerate=samplerate,
        overwrite=overwrite,
        kind=kind,
        format=format,
        subtype=subtype,
        split=split,
        live=live,
        recording=blocks if isinstance(blocks, Recording) else None,
    ) as writer:
        for block in blocks:
            writer.append(block)
    return writer.paths
