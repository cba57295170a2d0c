"""The reader and the encoder for each file extension."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from streambss.errors import FileError, InputError, import_optional, wrap_file_errors
from streambss.io.encoder import Encoder
from streambss.io.formats import (
    audio,
    audio_writer,
    edf,
    media,
    mne_reader,
    npy,
    pictures,
    raw,
)
from streambss.io.formats.edf_writer import EdfEncoder
from streambss.io.formats.matlab import MatlabReader
from streambss.io.formats.mne_writer import FifEncoder
from streambss.io.formats.picture_writer import PictureEncoder
from streambss.io.formats.tabular import COMPRESSION_MODULES
from streambss.io.formats.wfdb import WfdbReader
from streambss.io.formats.xdf import XdfReader
from streambss.io.reader import FormatReader, format_input_name

TABLE_EXTENSIONS = ("csv", "tsv", "dat", "txt", "lvm")
# The compression module of each text table format, such as "csv" and "csv.gz".
TABLE_FORMATS: dict[str, str | None] = dict.fromkeys(TABLE_EXTENSIONS) | {
    f"{extension}.{suffix}": module
    for extension in TABLE_EXTENSIONS
    for suffix, module in COMPRESSION_MODULES.items()
}
# Other extensions of containers that libsndfile reads.
AUDIO_ALIASES = ("aifc", "wave", "snd", "sph", "sf", "iff", "8svx", "mp2", "mp1", "amb", "sd2")
RAW_FORMATS = [name for name, container in audio_writer.CONTAINERS.items() if container == "RAW"]
# Each group of format-specific options of `read`, the formats that accept it, and its purpose.
FORMAT_OPTIONS = [
    ({"channels", "subtype"}, RAW_FORMATS, "--channels and --input-subtype describe raw samples"),
    ({"variable", "orientation"}, ["mat"], "--variable and --orientation describe a MATLAB file"),
    ({"stream"}, ["xdf"], "--stream selects a stream of an XDF file"),
]
READERS: dict[str, Callable[..., FormatReader]] = {
    "mat": MatlabReader,
    "xdf": XdfReader,
    "hea": WfdbReader,
    "parquet": lambda path: _import_arrow_class("parquet:ParquetReader")(path),
    "npy": npy.NpyReader,
    **dict.fromkeys(("edf", "bdf", "rec"), edf.EdfReader),
    **dict.fromkeys(pictures.CODECS, pictures.PictureReader),
    **{name: partial(media.open_media, format=name) for name in media.DEMUXERS},
}
ENCODERS: dict[str, type[Encoder]] = {
    **dict.fromkeys(audio_writer.CONTAINERS, audio_writer.AudioEncoder),
    "npy": npy.NpyEncoder,
    **dict.fromkeys(("edf", "bdf"), EdfEncoder),
    "fif": FifEncoder,
    **dict.fromkeys(pictures.CODECS, PictureEncoder),
}


def resolve_format(path: Path | None, format: str | None) -> str:
    """Return `format` if given, or else the extension of `path`, or "wav" for a pipe."""
    if format or path is None:
        return (format or "wav").lower().lstrip(".")
    extension = "".join(path.suffixes[-2:]).lower().lstrip(".")
    if extension == "fif.gz":
        return "fif"
    return extension if extension in TABLE_FORMATS else path.suffix.lower().lstrip(".")


def get_output_format(format: str) -> str:
    """Return the default output format for an input in `format`."""
    if format in (*ENCODERS, *TABLE_FORMATS, "parquet"):
        return format
    if format in mne_reader.MNE_FORMATS:
        return "fif"
    return {"rec": "edf", "mat": "csv", "xdf": "csv", "hea": "csv"}.get(format, "wav")


def check_options(options: dict[str, Any], format: str, input_name: str) -> None:
    """Raise an `InputError` if one of the format-specific `options` does not apply to `format`."""
    for names, formats, purpose in FORMAT_OPTIONS:
        if names & options.keys() and format not in formats:
            raise InputError(
                f"{purpose}, but {input_name} is read as {format}; choose its channels with "
                f"--pick, or give --input-format {formats[0]}"
            )


def open_reader(path: Path | None, format: str, options: dict[str, Any]) -> FormatReader:
    """Open `path`, or standard input for None, with the format-specific `options` of `read`."""
    check_options(options, format, format_input_name(path))
    with wrap_file_errors(f"read {format_input_name(path)}"):
        # Some of MNE's formats are directories, so they skip the checks for a regular file.
        if path and format in mne_reader.MNE_FORMATS:
            return mne_reader.open_with_mne(path)
        is_regular_file = path is not None and path.is_file()
        if path and is_regular_file and not path.stat().st_size:
            raise FileError(f"{path} is empty")
        pipe = None if is_regular_file else raw.open_bytes(path)
        if pipe and pipe.isatty():
            raise FileError(
                f"{format_input_name(path)} is a terminal; pipe samples into it, or name a file"
            )
        if format in RAW_FORMATS:
            subtype = options.get("subtype", "FLOAT").upper()
            return raw.RawReader(path, pipe, options.get("channels"), subtype)
        # A pipe such as /dev/fd/3 has no extension, and holds audio like standard input.
        if format in (*audio_writer.CONTAINERS, *AUDIO_ALIASES) or (pipe and not format):
            return audio.open_audio(path, pipe)
        if format not in (*READERS, *TABLE_FORMATS):
            extension_text = f"the unknown extension .{format}" if format else "no extension"
            raise FileError(
                f"{format_input_name(path)} has {extension_text}; set --input-format (format= in "
                "Python) to wav for any audio file, or to one of: raw "
                f"{' '.join((*TABLE_EXTENSIONS, *READERS))}"
            )
        if path is None or pipe:
            raise InputError(
                f"cannot read {format} from a pipe, only audio or raw samples; give a file name"
            )
        if format in TABLE_FORMATS:
            return _import_arrow_class("table:TableReader")(path, TABLE_FORMATS[format])
        return READERS[format](path, **options)


def get_encoder_class(format: str) -> type[Encoder]:
    """Return the encoder class for `format`, or raise an `InputError`."""
    if format in TABLE_FORMATS:
        return _import_arrow_class("table_writer:TableEncoder")
    if format == "parquet":
        return _import_arrow_class("parquet:ParquetEncoder")
    if format not in ENCODERS:
        raise InputError(
            f"cannot write the format {format!r}; expected one of these extensions: "
            f".{' .'.join((*ENCODERS, *TABLE_EXTENSIONS, 'parquet'))}"
        )
    return ENCODERS[format]


def _import_arrow_class(name: str) -> Any:
    """Import "module:Class" on first use, because its module needs the optional pyarrow."""
    # Arrow's own allocator retains about 40 MB. This has no effect once pyarrow is in use.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    import_optional("pyarrow", "tables")
    return resolve_name(f"streambss.io.formats.{name}")
