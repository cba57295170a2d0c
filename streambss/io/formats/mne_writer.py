"""Writing FIF, through MNE."""

import tempfile
from datetime import UTC
from pathlib import Path
from typing import Any, get_args

import numpy as np

from streambss._util.units import get_si_unit
from streambss.block import Array
from streambss.errors import FileError, InputError, import_optional, wrap_file_errors
from streambss.io.encoder import MetadataKind, OutputColumn, OutputLayout, OutputTotals
from streambss.io.formats.edf_file import EdfFile
from streambss.io.formats.mne_reader import EPOCHS_SUFFIXES, SEXES, MneMetadata
from streambss.io.formats.npy import NpySpoolEncoder
from streambss.io.reader import Subject
from streambss.io.recording import BLOCK_VALUE_COUNT
from streambss.io.timeline import Timeline

POTENTIAL_CHANNEL_TYPES = {"eeg", "eog", "ecg", "emg", "seeg", "ecog", "dbs", "resp", "bio"}
CHANNEL_TYPES_BY_SI_UNIT = {"V": "eeg", "T": "mag", "T/m": "grad"}
# As when it reads a BDF, MNE expects a trigger channel without BioSemi's status bits above these.
TRIGGER_MASK = (1 << 17) - 1
# MNE saves epochs from memory, at about 17 bytes for each value.
MAX_EPOCHS_VALUE_COUNT = 1 << 27


class FifEncoder(NpySpoolEncoder):
    """Writes a `Raw`, or `Epochs` if the output is named as such. Sources have type "misc"."""

    kept_metadata = get_args(MetadataKind)

    def __init__(self, layout: OutputLayout) -> None:
        self.mne_metadata = layout.get_metadata(MneMetadata)
        self.edf_file = layout.get_metadata(EdfFile)
        self.keeps_companions = bool(self.mne_metadata or self.edf_file)
        super().__init__(layout)
        self.samplerate = layout.get_samplerate()
        self.mne = import_optional("mne", "mne")
        self.dtype = np.dtype("<f8")
        if names := [column.name for column in self.columns if not column.name.isascii()]:
            raise InputError(
                f"FIF channel names are ASCII, but these are not: {names}; rename the channels, or "
                "write another format"
            )
        self.is_epochs = bool(layout.path and layout.path.name.endswith(EPOCHS_SUFFIXES))
        if self.is_epochs:
            self._check_epochs((layout.input_timeline.length or 0) - layout.start)

    def _check_epochs(self, row_count: int) -> None:
        """Raise an `InputError` unless `row_count` rows can be saved as the input's epochs."""
        has_epochs = self.mne_metadata and self.mne_metadata.epochs_arguments
        if not has_epochs or row_count != self.layout.input_timeline.length:
            problem = "a file of epochs needs all the samples of an input of epochs"
        elif (value_count := row_count * len(self.columns)) > MAX_EPOCHS_VALUE_COUNT:
            problem = f"its {value_count:,} values are past the limit of {MAX_EPOCHS_VALUE_COUNT:,}"
        else:
            return
        raise InputError(
            f"cannot write {self.layout.path}: {problem}; name it NAME_raw.fif to write one "
            "continuous recording"
        )

    def keeps_breaks(self, timeline: Timeline) -> bool:
        return False

    def convert_partial(self, partial_path: Path, target: Path, totals: OutputTotals) -> None:
        final_path = partial_path.with_name(partial_path.name.rpartition(".partial")[0])
        # MNE requires a FIF extension, and stores the name in each split of a file over 2 GB.
        name = final_path.name if final_path.name.endswith((".fif", ".fif.gz")) else "output.fif"
        with (
            wrap_file_errors("write FIF", ValueError, RuntimeError),
            self.mne.use_log_level("error"),
            tempfile.TemporaryDirectory(dir=partial_path.parent, prefix=f".{name}.") as directory,
        ):
            create_instance = self._create_epochs if self.is_epochs else self._create_raw
            is_double = self.mne_metadata and self.mne_metadata.is_double and self.layout.is_copy
            create_instance(partial_path, totals.row_count).save(
                Path(directory, name), fmt="double" if is_double else "single"
            )
            Path(directory, name).replace(target)
            splits = {each: final_path.with_name(each.name) for each in Path(directory).iterdir()}
            # Existing splits may be replaced only if the output itself is being replaced.
            for destination in splits.values():
                if destination.exists() and not final_path.exists():
                    raise FileError(
                        f"cannot write {destination}, a split of a FIF larger than 2 GB: it exists"
                    )
            for split_path, destination in splits.items():
                split_path.replace(destination)

    def _get_type_and_scale(self, column: OutputColumn) -> tuple[str, float]:
        """Return MNE's channel type for `column`, and the factor to that type's unit."""
        if self.mne_metadata and column.input_index is not None:
            return self.mne.channel_type(self.mne_metadata.info, column.input_index), 1.0
        if self.edf_file and column.is_carried and column.input_index in self.edf_file.code_signals:
            return "stim", 1.0
        info = self.layout.get_column_info(column)
        si_unit, scale = get_si_unit(info.unit)
        if si_unit not in CHANNEL_TYPES_BY_SI_UNIT:
            return "misc", 1.0
        # In EDF+, the type is the first word of the label.
        for channel_type in (info.sensor_type, column.name.partition(" ")[0].lower()):
            if si_unit == "V" and channel_type in POTENTIAL_CHANNEL_TYPES:
                return channel_type, scale
        return CHANNEL_TYPES_BY_SI_UNIT[si_unit], scale

    def _create_info(self) -> Any:
        original = self.mne_metadata and self.mne_metadata.info
        if original and self.layout.is_copy and self.samplerate == original["sfreq"]:
            return self.mne.pick_info(original, [column.input_index for column in self.columns])
        names = [column.name for column in self.columns]
        types = [self._get_type_and_scale(column)[0] for column in self.columns]
        info = self.mne.create_info(names, self.samplerate, types)
        if original:
            info.set_meas_date(original["meas_date"])
            info.update({key: original[key] for key in ("subject_info", "line_freq")})
            info["bads"] = [name for name in original["bads"] if name in names]
        elif (subject := self.layout.subject) != Subject():
            fields = {"his_id": subject.code, "last_name": subject.name}
            details = {"sex": SEXES.index(subject.sex), "birthday": subject.birthdate}
            info["subject_info"] = {
                key: value for key, value in (fields | details).items() if value
            }
        return info

    def _create_epochs(self, partial_path: Path, row_count: int) -> Any:
        self._check_epochs(row_count)
        assert self.mne_metadata and self.mne_metadata.epochs_arguments
        arguments: dict[str, Any] = self.mne_metadata.epochs_arguments | {
            "proj": False,
            "on_missing": "ignore",
        }
        baseline, annotations = arguments.pop("baseline"), arguments.pop("annotations")
        rows = np.load(partial_path).reshape(len(arguments["events"]), -1, len(self.columns))
        epochs = self.mne.EpochsArray(rows.transpose(0, 2, 1), self._create_info(), **arguments)
        # As an argument, the baseline would be subtracted again.
        epochs.baseline = baseline if self.layout.is_copy else None
        return epochs.set_annotations(annotations, on_missing="ignore")

    def _create_raw(self, partial_path: Path, row_count: int) -> Any:
        """Return a `Raw` that reads the rows of the partial file on demand."""
        info, timeline = self._create_info(), self.layout.crop_timeline(row_count)
        first_sample = 0
        if self.mne_metadata:
            first_sample = self.mne_metadata.first_samp + self.layout.start
        elif start_time := timeline.start_time:
            info.set_meas_date(start_time.replace(tzinfo=start_time.tzinfo or UTC).astimezone(UTC))
        types, scales = zip(*map(self._get_type_and_scale, self.columns), strict=True)
        is_bdf = bool(self.edf_file and self.edf_file.format == "bdf")
        is_masked = (np.array(types) == "stim") & is_bdf
        column_count, header_size = len(self.columns), len(self.build_header(0))

        class SpoolRaw(self.mne.io.BaseRaw):  # type: ignore[name-defined]
            def _read_segment_file(
                self, data: Array, picks: Any, _: int, start: int, stop: int, *__: Any
            ) -> None:
                offset = header_size + 8 * column_count * (start - first_sample)
                count = (stop - start) * column_count
                values = np.fromfile(partial_path, "<f8", count, offset=offset)
                channels = (values.reshape(-1, column_count) * scales).T
                channels[is_masked] = channels[is_masked].astype(int) & TRIGGER_MASK
                data[:] = channels[picks]

            def time_as_index(
                self, times: Array, use_rounding: bool = False, origin: Any = None
            ) -> Array:
                if origin is not None:
                    return np.asarray(super().time_as_index(times, use_rounding, origin))
                # To save annotations, MNE's own method allocates the time of every sample.
                indices = np.atleast_1d(times) * self.info["sfreq"]
                return np.asarray(np.round(indices) if use_rounding else indices, int)

        samples = {"first_samps": [first_sample], "last_samps": [first_sample + row_count - 1]}
        # MNE's default buffer of 1 s is slow to write if it holds few values.
        buffer_seconds = -(-BLOCK_VALUE_COUNT // column_count) / self.samplerate
        raw = SpoolRaw(info, **samples, filenames=[partial_path], buffer_size_sec=buffer_seconds)
        if annotations := timeline.annotate_breaks():
            *fields, channel_names, extras = zip(*annotations, strict=True)
            kept = [[name for name in names if name in raw.ch_names] for names in channel_names]
            raw.set_annotations(self.mne.Annotations(*fields, ch_names=kept, extras=list(extras)))
        return raw
