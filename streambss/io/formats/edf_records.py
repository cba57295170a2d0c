"""The data records and annotations of an EDF or BDF output that is not a whole copy of one."""

import decimal
import math
import re
from datetime import date
from decimal import Decimal

import numpy as np

from streambss.block import Array
from streambss.errors import InputError, import_optional
from streambss.io.formats.edf_header import (
    MAX_RECORD_COUNT,
    UNKNOWN_START_TIME,
    Fields,
    format_number,
    to_ascii,
)
from streambss.io.reader import Subject
from streambss.io.timeline import Timeline

# The largest data record that the specification recommends.
MAX_RECORD_BYTES = 61_440
# Upper bound of the text that states a record's onset.
MAX_ONSET_BYTES = 30
# Every record repeats the annotation signal, so records with one must not be much shorter than the
# longest that is possible.
MIN_RECORD_FRACTION = 0.1
# The years that a header can represent.
EDF_YEARS = range(1985, 2085)


def format_record_duration(length: int, samplerate: float) -> str:
    """Return the duration of `length` samples as header text, or "" if it cannot be represented."""
    text = format_number(length / samplerate, decimal.ROUND_HALF_EVEN)
    # Eight characters cannot represent every rate, and 1 ppm is finer than a recorder's clock.
    tolerance = 1e-12 if float(samplerate).is_integer() else 1e-6
    is_exact = math.isclose(float(text) * samplerate, length, rel_tol=tolerance)
    return text if is_exact and "e" not in text else ""


def find_shortest_record(samplerate: float, min_length: int = 1) -> int:
    """Return the shortest record length from `min_length` whose duration can be represented."""
    for length in range(min_length, min_length + 100 * min(math.ceil(samplerate), 10_000)):
        if format_record_duration(length, samplerate):
            return length
    raise InputError(f"EDF cannot represent a sample rate of {samplerate!r} Hz; round it")


class RecordPlan:
    """Divides the samples of `timeline` into records of up to 1 s, with the least padding.

    Attributes
    ----------
    length, count : int
        The number of samples in a record, and the number of records.
    duration : str
        The duration of a record, as header text.
    start_time : datetime or None
        The timeline's, if a header can represent it.
    is_plus : bool
        Whether the output needs an annotation signal, which makes it EDF+.
    keeps_breaks : bool
        Whether there are breaks, and all fall between records, as EDF+D requires.
    """

    def __init__(self, timeline: Timeline, subject: Subject, row_bytes: int) -> None:
        assert timeline.samplerate
        self._samplerate, self._timeline, self._subject = timeline.samplerate, timeline, subject
        start_time = timeline.start_time
        self.start_time = start_time if start_time and start_time.year in EDF_YEARS else None
        self._first_onset = Decimal(self.start_time.microsecond if self.start_time else 0) / 10**6
        self.keeps_breaks = False
        entries = self._encode_annotations()
        self.is_plus = bool(entries or self.start_time or subject != Subject())
        row_count = timeline.length or 1
        lengths = self._list_lengths(row_count, row_bytes, entries)
        if timeline.breaks and all(seconds > 0 for _, seconds in timeline.breaks):
            divisor = math.gcd(*(index for index, _ in timeline.breaks))
            if aligned_lengths := [length for length in lengths if divisor % length == 0]:
                lengths, self.keeps_breaks = aligned_lengths, True
                entries = self._encode_annotations()
        self.length = min(lengths, key=lambda length: (-row_count % length, -length))
        self.count = -(-row_count // self.length)
        self.duration = format_record_duration(self.length, self._samplerate)
        # An annotation may be in any record, and an even spread keeps the signal smallest.
        self._texts = dict[int, bytes]()
        for index, entry in enumerate(entries):
            record = index * self.count // len(entries)
            self._texts[record] = self._texts.get(record, b"") + entry
        self._text_bytes = MAX_ONSET_BYTES + max(map(len, self._texts.values()), default=0)

    def _list_lengths(self, row_count: int, row_bytes: int, entries: list[bytes]) -> list[int]:
        """Return the usable record lengths within the size limit, or else the shortest past it."""
        # A record may hold its fraction of the annotations, rounded up, all of the largest size.
        entry_bytes = max(map(len, entries), default=0)
        available_bytes = MAX_RECORD_BYTES - self.is_plus * (MAX_ONSET_BYTES + entry_bytes)
        max_length = int(available_bytes / (row_bytes + entry_bytes * len(entries) / row_count))
        max_length = min(max_length, math.ceil(self._samplerate), row_count)
        min_length = max(
            row_count // MAX_RECORD_COUNT + 1, int(self.is_plus * MIN_RECORD_FRACTION * max_length)
        )
        lengths = range(min_length, max_length + 1)
        usable = [length for length in lengths if format_record_duration(length, self._samplerate)]
        return usable or [find_shortest_record(self._samplerate, min_length)]

    def _sum_breaks_before(self, sample_indices: Array) -> Array:
        """Return the total seconds of the kept breaks up to each of `sample_indices`."""
        breaks = self._timeline.breaks if self.keeps_breaks else ()
        indices, seconds = np.array([(0, 0), *breaks]).T
        return np.asarray(np.cumsum(seconds)[np.searchsorted(indices[1:], sample_indices, "right")])

    def _encode_annotations(self) -> list[bytes]:
        timeline = self._timeline
        annotations = (
            list(timeline.annotations) if self.keeps_breaks else timeline.annotate_breaks()
        )
        times = np.reshape(
            [(each.onset, each.onset + each.duration) for each in annotations], (-1, 2)
        )
        # An annotation that starts at a break follows it, and one that ends there precedes it.
        times = times + self._sum_breaks_before(times * self._samplerate + [0.5, -0.5])
        entries = []
        for annotation, (onset, end) in zip(annotations, times, strict=True):
            # Control characters delimit annotations, and MNE cannot read one with a line break.
            description = re.sub(r"[\x00-\x1f]", " ", annotation.description)
            timing = f"{onset + float(self._first_onset):+.6f}\x15{max(end - onset, 0):.6f}"
            entries.append(f"{timing}\x14{description}\x14\0".encode(errors="replace"))
        return entries

    def build_annotation_bytes(self, first_record: int, count: int) -> list[Array]:
        """Like `EdfFile.read_annotation_bytes`: each record's onset, then its annotations."""
        if not self.is_plus:
            return []
        records = range(first_record, first_record + count)
        break_seconds = self._sum_breaks_before(np.array(records) * self.length)
        content = bytearray()
        for record, seconds in zip(records, break_seconds, strict=True):
            onset = self._first_onset + record * Decimal(self.duration) + Decimal(f"{seconds:.7f}")
            text = f"{onset.normalize():+f}\x14\x14\0".encode() + self._texts.get(record, b"")
            content += text.ljust(self._text_bytes, b"\0")
        return [np.frombuffer(content, np.uint8).reshape(count, -1)]

    def build_fields(self, input_fields: Fields) -> Fields:
        """Return the header's fields. `input_fields` are those of an EDF+ input, or empty."""
        subject, start_time = self._subject, self.start_time or UNKNOWN_START_TIME
        subfields = (subject.code, subject.sex, _format_date(subject.birthdate), subject.name)
        patient = " ".join(to_ascii(text).replace(" ", "_") or "X" for text in subfields)
        date_text = f"Startdate {_format_date(self.start_time)}"
        recording = input_fields.get("recording", f"{date_text} X X X")
        return {
            "patient": input_fields.get("patient", patient),
            # A date that has been anonymised stays "X".
            "recording": re.sub(r"^Startdate \d\S+", date_text, recording),
            "date": f"{start_time:%d.%m.%y}",
            "time": f"{start_time:%H.%M.%S}",
            "variant": "EDF+D" if self.keeps_breaks else "EDF+C",
            "duration": self.duration,
        }


def _format_date(day: date | None) -> str:
    """Return `day` as a subfield such as "02-MAY-1951", in any locale, or "X" for None."""
    return str(import_optional("edfio", "edf").Recording(startdate=day).get_subfield(1))
