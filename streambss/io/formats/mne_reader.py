"""Reading MNE's `Raw` and `Epochs`, and through them BrainVision, FIF, EEGLAB and others."""

import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from streambss.block import Array, Block
from streambss.errors import FileError, import_optional, wrap_file_errors
from streambss.io.losses import MARKED_BAD
from streambss.io.reader import FormatReader, Subject, rechunk_rows
from streambss.io.timeline import Annotation

# MNE also reads .dat, .txt, .bin, .mat and .asc, but those usually hold other formats.
MNE_FORMATS = (
    *("ahdr", "cdt", "cnt", "con", "ds", "eeg", "fif", "gdf", "lay", "mefd", "mff"),
    *("nedf", "ns3", "nxe", "set", "snirf", "sqd", "vhdr"),
)
# BrainVision's marker file for each header extension. MNE reads it, but omits it from `filenames`.
MARKER_SUFFIXES = {".vhdr": ".vmrk", ".ahdr": ".amrk"}
# Channel types that measure brain activity. As in MNE's ICA, only these are separated.
BRAIN_CHANNEL_TYPES = {"eeg", "mag", "grad", "seeg", "ecog", "dbs", "csd", "hbo", "hbr"}
BRAIN_CHANNEL_TYPES |= {"fnirs_cw_amplitude", "fnirs_od"}
# The unit for each of the FIFF codes that MNE's channel types use.
UNITS_BY_FIFF_CODE = {6: "mol", 107: "V", 112: "T", 117: "V/m²", 201: "T/m"}
# A subject's sex, indexed by MNE's code for it.
SEXES = ("", "M", "F")
# MNE's naming convention for a file of epochs.
EPOCHS_SUFFIXES = ("-epo.fif", "_epo.fif", "-epo.fif.gz", "_epo.fif.gz")


@dataclass(frozen=True, eq=False)
class MneMetadata:
    """The metadata of a `Raw` or of `Epochs`.

    Attributes
    ----------
    info : mne.Info
    bad_spans : ndarray of shape (spans, 2)
        The start and stop sample of each span that is annotated as bad.
    first_samp : int
        As in `Raw`.
    is_double : bool
        Whether the samples were stored in double precision.
    epochs_arguments : dict or None
        For epochs, the arguments of `mne.EpochsArray` that describe them, and their annotations.
    """

    info: Any
    bad_spans: Array
    first_samp: int = 0
    is_double: bool = False
    epochs_arguments: dict[str, Any] | None = None

    @property
    def types(self) -> list[str]:
        """MNE's type of each channel, such as "eeg"."""
        return list(self.info.get_channel_types())

    @property
    def positions(self) -> Array:
        """The sensor positions in metres, with shape (channels, 3). Unknown ones are NaN."""
        positions = np.array([channel["loc"][:3] for channel in self.info["chs"]])
        return np.where(positions.any(axis=1, keepdims=True), positions, np.nan)


class MneReader(FormatReader):
    """Reads a `Raw`, or `Epochs` end to end. `paths` are the files that it was opened from."""

    metadata: MneMetadata

    def __init__(self, instance: Any, *paths: Path) -> None:
        info = instance.info.copy()
        self.samplerate = float(info["sfreq"])
        self.subject = _parse_subject(info["subject_info"] or {})
        # Epochs that are read on demand hold an open file, so they cannot be kept for pickling.
        self._instance = None if paths and not is_mne_raw(instance) else instance
        if is_mne_raw(instance):
            self._epoch_length = 0
            self.length, filenames = int(instance.n_times), instance.filenames
            self.annotations = _list_raw_annotations(instance)
            if date := info["meas_date"]:
                self.start_time = date + timedelta(seconds=instance.first_time)
            bad_spans = _find_bad_spans(self.annotations, self.samplerate)
            is_double = instance.orig_format == "double"
            self.metadata = MneMetadata(info, bad_spans, instance.first_samp, is_double)
        else:
            if not (instance.preload or paths):
                # The number of epochs is not known until the rejection criteria have been applied.
                self._instance = instance = instance.copy().drop_bad(verbose="error")
            self._epoch_length = len(instance.times)
            self.length, filenames = len(instance) * self._epoch_length, [instance.filename]
            self.annotations = _list_epoch_annotations(instance)
            arguments = _get_epochs_arguments(instance)
            self.metadata = MneMetadata(info, np.empty((0, 2), int), epochs_arguments=arguments)
        self.paths = tuple(dict.fromkeys(Path(name) for name in (*paths, *filenames) if name))
        self._describe_channels(info)

    def _describe_channels(self, info: Any) -> None:
        self.names = tuple(info["ch_names"])
        self.column_count = len(self.names)
        self.sensor_types = types = tuple(self.metadata.types)
        self.positions = self.metadata.positions
        # MNE declares trigger codes as volts.
        self.units = tuple(
            "" if channel_type == "stim" else UNITS_BY_FIFF_CODE.get(channel["unit"], "")
            for channel, channel_type in zip(info["chs"], types, strict=True)
        )
        signal_types = BRAIN_CHANNEL_TYPES.intersection(types) or set(types) - {"stim"}
        reasons = dict.fromkeys(signal_types, MARKED_BAD) | {"stim": "marker"}
        self.companions = {
            index: reasons.get(channel_type, f"{channel_type} channel")
            for index, (name, channel_type) in enumerate(zip(self.names, types, strict=True))
            if channel_type not in signal_types or name in info["bads"]
        }

    def iter_rows(self, start: int, chunk_size: int) -> Iterator[Array]:
        with wrap_file_errors(f"read {self.paths[0] if self.paths else 'from MNE'}", Exception):
            instance = _open_instance(self.paths[0]) if self._instance is None else self._instance
            if self._epoch_length:
                yield from rechunk_rows(_iter_epoch_rows(instance, start, chunk_size), chunk_size)
                return
            for row in range(start, instance.n_times, chunk_size):
                stop = min(row + chunk_size, instance.n_times)
                yield np.ascontiguousarray(instance.get_data("all", row, stop, verbose="error").T)


def _iter_epoch_rows(epochs: Any, start: int, chunk_size: int) -> Iterator[Array]:
    """Yield the samples from index `start`, in as many epochs at a time as fill `chunk_size`."""
    first_epoch, skipped_rows = divmod(start, len(epochs.times))
    step = -(-chunk_size // len(epochs.times))
    for index in range(first_epoch, len(epochs), step):
        values = epochs.get_data("all", item=slice(index, index + step), verbose="error")
        yield values.transpose(0, 2, 1).reshape(-1, values.shape[1])[skipped_rows:]
        skipped_rows = 0


def _parse_subject(fields: Any) -> Subject:
    names = (fields.get(key) for key in ("first_name", "middle_name", "last_name"))
    sex: Any = dict(enumerate(SEXES)).get(fields.get("sex"), "")
    name = " ".join(filter(None, names))
    return Subject(fields.get("his_id") or "", name, sex, fields.get("birthday"))


def _list_raw_annotations(raw: Any) -> list[Annotation]:
    return [
        Annotation(
            float(each["onset"] - raw.first_time),
            float(each["duration"]),
            str(each["description"]),
            tuple(each.get("ch_names", ())),
            dict(each["extras"]),
        )
        for each in raw.annotations
    ]


def _find_bad_spans(annotations: list[Annotation], samplerate: float) -> Array:
    seconds = [
        (each.onset, each.onset + each.duration)
        for each in annotations
        if each.description.lower().startswith("bad")
    ]
    return np.asarray(np.rint(np.reshape(seconds, (-1, 2)) * samplerate), int)


def _list_epoch_annotations(epochs: Any) -> list[Annotation]:
    """Return an annotation that spans each epoch, with the name of its event."""
    names = {code: name for name, code in epochs.event_id.items()}
    seconds = len(epochs.times) / epochs.info["sfreq"]
    return [
        Annotation(index * seconds, seconds, f"epoch {names.get(code, code)}")
        for index, code in enumerate(epochs.events[:, 2].tolist())
    ]


def _get_epochs_arguments(epochs: Any) -> dict[str, Any]:
    names = ("events", "tmin", "event_id", "metadata", "selection", "drop_log")
    arguments = {name: getattr(epochs, name) for name in (*names, "baseline", "annotations")}
    # MNE has no public name for the rate at which events count samples.
    return arguments | {"raw_sfreq": epochs._raw_sfreq}


def _open_instance(path: Path) -> Any:
    """Open a `Raw`, or `Epochs` if the file is named as such, without loading the samples."""
    mne = import_optional("mne", "mne")
    name = path.name.lower()
    if name.endswith(EPOCHS_SUFFIXES):
        return mne.read_epochs(path, proj=False, preload=False, verbose="warning")
    # MNE refuses a MaxShield recording that has not been Maxwell filtered, unless told otherwise.
    options = {"allow_maxshield": "yes"} if name.endswith((".fif", ".fif.gz")) else {}
    return mne.io.read_raw(path, verbose="warning", **options)


def open_with_mne(path: Path) -> MneReader:
    """Open a file or directory in one of `MNE_FORMATS`."""
    # If the file is missing, raise the operating system's error rather than MNE's.
    path.stat()
    marker_path = path.with_suffix(MARKER_SUFFIXES.get(path.suffix.lower(), path.suffix))
    paths = filter(Path.exists, (path, marker_path))
    # MNE's readers raise many exception types for a damaged file.
    with wrap_file_errors(f"read {path} with MNE", Exception), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This filename .* naming conventions")
        try:
            return MneReader(_open_instance(path), *paths)
        except FileNotFoundError as error:
            missing_path = error.filename or error
            raise FileError(
                f"cannot read {path}: a file that it refers to is missing: {missing_path}"
            ) from error


def is_mne_raw(value: object) -> bool:
    """Return True if `value` is an `mne.io.Raw`, without the cost of importing MNE."""
    return "mne" in sys.modules and isinstance(value, sys.modules["mne"].io.BaseRaw)


def mask_bad_spans(block: Block) -> Block:
    """Return `block` with NaN in the spans that are annotated as bad, so learning skips them."""
    mne_metadata = getattr(block.origin.header, "metadata", None)
    if not isinstance(mne_metadata, MneMetadata):
        return block
    spans = (mne_metadata.bad_spans - block.start).clip(0, len(block))
    if not len(spans := spans[spans[:, 0] < spans[:, 1]]):
        return block
    data = block.data.copy()
    for start, stop in spans:
        data[start:stop] = np.nan
    return replace(block, data=data)
