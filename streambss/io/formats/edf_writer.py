"""Writing EDF and BDF, a few data records at a time.

An output that covers a whole EDF or BDF input has the input's records, so its header, annotations
and signals at other sample rates are copied. For any other, `RecordPlan` divides the samples.
"""

import decimal
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from streambss._util.units import get_si_unit
from streambss.block import Array, Block
from streambss.errors import InputError, import_optional
from streambss.io.encoder import OutputColumn, OutputLayout, OutputTotals, pack_integers
from streambss.io.formats.edf_file import WINDOW_VALUE_COUNT, EdfFile
from streambss.io.formats.edf_header import (
    ANNOTATION_LABELS,
    RANGE_FIELDS,
    SAMPLE_BYTES,
    SIGNAL_FIELD_BYTES,
    EdfHeader,
    Fields,
    format_number,
    is_annotation_label,
    to_ascii,
)
from streambss.io.formats.edf_records import RecordPlan, find_shortest_record
from streambss.io.formats.mne_reader import MneMetadata
from streambss.io.formats.npy import NpySpoolEncoder
from streambss.io.timeline import Timeline

VERSIONS = {"edf": "0", "bdf": "\xffBIOSEMI"}


@dataclass(frozen=True)
class OutputSignal:
    """A signal of the output, from column `spool_index` of the spool or else from the input.

    `scale` converts its values to the unit in `fields`. It is None for codes, which are unscaled.
    """

    fields: Fields
    scale: float | None
    input_index: int | None
    spool_index: int | None = None


class EdfEncoder(NpySpoolEncoder):
    """Spools floats, and quantises them once the range of each signal is known."""

    kept_metadata = ("annotations", "start time", "subject")

    def __init__(self, layout: OutputLayout) -> None:
        self.input_file = edf = layout.get_metadata(EdfFile)
        self.keeps_companions = bool(edf or layout.get_metadata(MneMetadata))
        super().__init__(layout)
        import_optional("edfio", "edf")
        self.dtype = np.dtype("<f8")
        self.sample_bytes = SAMPLE_BYTES[layout.format]
        self.full_scale = 1 << (8 * self.sample_bytes - 1)
        limits = (str(-self.full_scale), str(self.full_scale - 1))
        self.unscaled_ranges = dict(zip(RANGE_FIELDS, 2 * limits, strict=True))
        self.is_same_format = bool(edf and edf.format == layout.format)
        # The annotation signal replaces the time column of a discontinuous input.
        self.columns = [
            column for column in self.columns if not edf or column.input_index != len(edf.signals)
        ]
        for column in self.columns:
            if is_annotation_label(_format_label(column.name)):
                raise InputError(
                    f"cannot write the channel {column.name!r}: {layout.format.upper()} reserves "
                    "that label for annotations; rename the channel, or write FIF"
                )
        # Raise for an unrepresentable sample rate before any samples are processed.
        find_shortest_record(layout.get_samplerate())

    def encode_block(self, block: Block, totals: OutputTotals) -> Array:
        rows = np.ascontiguousarray(self.gather_columns(block), self.dtype)
        totals.unrepresentable_count += int(np.sum(~np.isfinite(rows)))
        return rows

    def _get_whole_input(self, row_count: int | None) -> EdfFile | None:
        """Return the input file if the output has the same length and rate, or else None."""
        timeline = self.layout.input_timeline
        has_same_rate = math.isclose(self.layout.get_samplerate(), timeline.samplerate or 0)
        return self.input_file if has_same_rate and row_count == timeline.length else None

    def _plan_records(self, timeline: Timeline) -> RecordPlan:
        return RecordPlan(timeline, self.layout.subject, len(self.columns) * self.sample_bytes)

    def keeps_breaks(self, timeline: Timeline) -> bool:
        is_whole = self._get_whole_input(timeline.length) is not None
        return is_whole or self._plan_records(timeline).keeps_breaks

    def list_copied_columns(self, row_count: int) -> list[int]:
        if not ((edf := self._get_whole_input(row_count)) and (header := self.layout.header)):
            return []
        is_copy = self.layout.is_copy
        return [index for index in header.uncarried if is_copy or index in edf.code_signals]

    def convert_partial(self, partial_path: Path, target: Path, totals: OutputTotals) -> None:
        if edf := self._get_whole_input(totals.row_count):
            count, length = edf.record_count, totals.row_count // edf.record_count
            fields, get_annotation_bytes = edf.header.fields, edf.read_annotation_bytes
        else:
            plan = self._plan_records(self.layout.crop_timeline(totals.row_count))
            count, length = plan.count, plan.length
            source = self.input_file
            fields = plan.build_fields(
                source.header.fields if source and source.has_annotation_signal else {}
            )
            get_annotation_bytes = plan.build_annotation_bytes
        signals = self._describe_signals(partial_path, totals.row_count, length)
        signal_fields = [signal.fields for signal in signals]
        if edf and self.is_same_format:
            signal_fields += (each for each in edf.header.signals if each not in edf.signals)
            header = EdfHeader(fields, signal_fields)
        else:
            header = self._build_header(fields, signal_fields, get_annotation_bytes(0, 1))
        window_records = max(1, WINDOW_VALUE_COUNT // (length * len(self.columns)))
        window_records = min(window_records, edf.records_per_window if edf else count)
        with target.open("wb") as file:
            file.write(header.encode_fields(record_count=count))
            chunks = self.iter_partial_rows(partial_path, window_records * length)
            for index, rows in enumerate(chunks):
                columns = np.pad(rows, ((0, -len(rows) % length), (0, 0)), "edge").T.copy()
                window = (index * window_records, columns.shape[1] // length)
                contents = self._encode_signals(signals, columns, window)
                for text in get_annotation_bytes(*window):
                    contents.append(np.pad(text, ((0, 0), (0, -text.shape[1] % self.sample_bytes))))
                file.write(np.hstack(contents).tobytes())

    def _build_header(self, fields: Fields, signals: list[Fields], texts: list[Array]) -> EdfHeader:
        """Return a header of this format. `texts` are the annotation signals of one record."""
        format = self.layout.format
        annotation_signal = self.unscaled_ranges | {"label": ANNOTATION_LABELS[format]}
        for text in texts:
            record_length = -(-text.shape[1] // self.sample_bytes)
            signals = [*signals, annotation_signal | {"record_length": str(record_length)}]
        variant = format.upper() + fields["variant"][3:] if texts else ""
        return EdfHeader(fields | {"version": VERSIONS[format], "variant": variant}, signals)

    def _describe_signals(
        self, partial_path: Path, row_count: int, record_length: int
    ) -> list[OutputSignal]:
        """Return the output's signals in file order, without the annotation signals."""
        signals = []
        limits = zip(self.columns, *self.compute_column_limits(partial_path), strict=True)
        for index, (column, low, high) in enumerate(limits):
            signal = self._describe_signal(column, low, high)
            fields = signal.fields | {"record_length": str(record_length)}
            signals.append(replace(signal, fields=fields, spool_index=index))
        for index in self.list_copied_columns(row_count):
            assert self.input_file
            fields = self.input_file.signals[index]
            column = OutputColumn(fields["label"], 0, index, is_carried=True)
            low, high = sorted(float(fields[name]) for name in RANGE_FIELDS[:2])
            position = sum(each.input_index is None or each.input_index < index for each in signals)
            signals.insert(position, self._describe_signal(column, low, high))
        return signals

    def _describe_signal(self, column: OutputColumn, low: float, high: float) -> OutputSignal:
        """Return the signal for `column`, whose values are from `low` to `high`."""
        edf, index, scale = self.input_file, column.input_index, 1.0
        if edf and index is not None:
            fields = edf.signals[index]
            is_code = column.is_carried and index in edf.code_signals
            if self.is_same_format and (column.is_carried or _fits_input(edf, index, low, high)):
                return OutputSignal(fields, None if is_code else scale, index)
            if not self.is_same_format:
                fields = {name: to_ascii(text) for name, text in fields.items()}
        else:
            info = self.layout.get_column_info(column)
            si_unit, si_scale = get_si_unit(info.unit)
            # Programs that read EDF expect potentials in microvolts.
            unit, scale = ("uV", si_scale * 1e6) if si_unit == "V" else (to_ascii(info.unit), 1.0)
            transducer = to_ascii(info.sensor_type.upper())
            fields = {"label": _format_label(column.name), "unit": unit, "transducer": transducer}
            fits_integers = -self.full_scale <= low and high < self.full_scale
            is_code = info.sensor_type == "stim" and fits_integers
        fields = fields | self.unscaled_ranges
        if is_code:
            return OutputSignal(fields, None, index)
        high = high if high > low else low + (abs(low) or 1 / scale)
        fields["physical_min"] = format_number(low * scale, decimal.ROUND_FLOOR)
        fields["physical_max"] = format_number(high * scale, decimal.ROUND_CEILING)
        return OutputSignal(fields, scale, index)

    def _encode_signals(
        self, signals: list[OutputSignal], columns: Array, window: tuple[int, int]
    ) -> list[Array]:
        """Return the bytes of each signal in `window`, with shape (records, bytes)."""
        edf = self.input_file
        inputs = edf.read_window(*window).signals if edf and len(signals) > len(columns) else []
        contents = []
        for signal in signals:
            if signal.spool_index is not None:
                values = columns[signal.spool_index]
            else:
                copied = inputs[signal.input_index or 0]
                values = copied.digital if signal.scale is None else copied.data
            if not (is_finite := np.isfinite(values)).all():
                limits = (float(signal.fields[name]) for name in RANGE_FIELDS[:2])
                values = np.where(is_finite, values, np.median([0, *limits]) / (signal.scale or 1))
            if signal.scale is not None:
                digital = _to_digital(values * signal.scale, signal.fields)
                values = digital.clip(-self.full_scale, self.full_scale - 1)
            # In EDF, the codes of a BDF keep their low 16 bits, which hold the triggers.
            content = pack_integers(values.astype(np.int32), self.sample_bytes)
            contents.append(content.reshape(window[1], -1))
        return contents

    def get_warnings(self, totals: OutputTotals, gain: float) -> list[str]:
        messages = []
        format_name = self.layout.format.upper()
        if totals.unrepresentable_count:
            messages.append(
                f"{format_name} cannot hold gaps (NaN), so they are written as the value nearest 0"
            )
        if not self._get_whole_input(totals.row_count):
            timeline = self.layout.crop_timeline(totals.row_count)
            plan = self._plan_records(timeline)
            if padding_length := -totals.row_count % plan.length:
                messages.append(
                    f"the last sample is repeated {padding_length} times to fill a data record"
                )
            if timeline.start_time and not plan.start_time:
                messages.append(f"{format_name} cannot hold the start time {timeline.start_time}")
        names = [column.name for column in self.columns if not self.is_same_format]
        if changed_names := [name for name in names if _format_label(name) != name]:
            messages.append(
                f"{format_name} labels are 16 ASCII characters, so these are changed: "
                f"{changed_names}"
            )
        return messages


def _format_label(name: str) -> str:
    return to_ascii(name)[: SIGNAL_FIELD_BYTES["label"]]


def _to_digital(values: Array, fields: Fields) -> Array:
    """Map `values` linearly from the physical to the digital range in `fields`, and round them."""
    low, high, digital_low, digital_high = (float(fields[name]) for name in RANGE_FIELDS)
    slope = (digital_high - digital_low) / ((high - low) or 1)
    return np.asarray(np.rint((values - low) * slope + digital_low))


def _fits_input(edf: EdfFile, index: int, low: float, high: float) -> bool:
    """Return True if the ranges of the input's signal `index` can store `low` and `high`."""
    digital = _to_digital(np.array([low, high]), edf.signals[index])
    limits = [float(edf.signals[index][name]) for name in RANGE_FIELDS[2:]]
    if digital.min() < min(limits) or digital.max() > max(limits):
        # Some recorders store samples outside their declared range.
        limits += edf.digital_extents[index].tolist()
    return bool(min(limits) <= digital.min() and digital.max() <= max(limits))
