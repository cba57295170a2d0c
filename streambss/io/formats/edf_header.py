"""The fields of an EDF or BDF header, for processing a file a few data records at a time."""

import decimal
import unicodedata
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import BinaryIO

from streambss.errors import InputError

#: Header fields by name, as Latin-1 text. A missing field is blank.
Fields = dict[str, str]
NUMBER_FIELD_BYTES = 8
MAX_RECORD_COUNT = 10**NUMBER_FIELD_BYTES - 1
# The size in bytes of each field, in file order. The variant is "EDF+C", "EDF+D" or the same for
# BDF. Each signal field is stored for all signals before the next field.
FILE_FIELD_BYTES = {"version": 8, "patient": 80, "recording": 80, "date": 8, "time": 8}
FILE_FIELD_BYTES |= {"size": 8, "variant": 44, "record_count": 8, "duration": 8, "signal_count": 4}
RANGE_FIELDS = ("physical_min", "physical_max", "digital_min", "digital_max")
SIGNAL_FIELD_BYTES = {"label": 16, "transducer": 80, "unit": 8, **dict.fromkeys(RANGE_FIELDS, 8)}
SIGNAL_FIELD_BYTES |= {"filter": 80, "record_length": 8, "reserved": 32}
SECTION_BYTES = 256
# The conventional start of a recording that is anonymous or has no clock.
UNKNOWN_START_TIME = datetime(1985, 1, 1)
ANNOTATION_LABELS = {"edf": "EDF Annotations", "bdf": "BDF Annotations"}
SAMPLE_BYTES = {"edf": 2, "bdf": 3}


@dataclass(frozen=True)
class EdfHeader:
    """The fields of a file and of each of its signals, including annotation signals."""

    fields: Fields
    signals: list[Fields]

    @classmethod
    def read_from(cls, file: BinaryIO) -> EdfHeader:
        """Read a header, and repair the NUL padding and decimal commas of some recorders."""

        def read_field(name: str, size: int) -> str:
            if len(content := file.read(size)) < size:
                raise ValueError("the file ends inside it")
            text = content.decode("latin-1").replace("\0", " ").rstrip(" ")
            return text.replace(",", ".") if name in ("duration", *RANGE_FIELDS) else text

        fields = {name: read_field(name, size) for name, size in FILE_FIELD_BYTES.items()}
        signals: list[Fields] = [{} for _ in range(int(fields["signal_count"]))]
        for name, size in SIGNAL_FIELD_BYTES.items():
            for signal in signals:
                signal[name] = read_field(name, size)
        return cls(fields, signals)

    @property
    def size(self) -> int:
        return SECTION_BYTES * (len(self.signals) + 1)

    def encode_fields(self, **replaced_fields: object) -> bytes:
        """Return the header as bytes, with `replaced_fields` in place of those in `fields`."""
        sizes = {"size": self.size, "signal_count": len(self.signals)}
        fields = self.fields | sizes | replaced_fields
        texts = [f"{fields[name]!s:{size}.{size}}" for name, size in FILE_FIELD_BYTES.items()]
        return ("".join(texts) + self._signal_text).encode("latin-1")

    @cached_property
    def _signal_text(self) -> str:
        return "".join(
            f"{signal.get(name, ''):{size}.{size}}"
            for name, size in SIGNAL_FIELD_BYTES.items()
            for signal in self.signals
        )


def is_annotation_label(label: str) -> bool:
    return label.strip() in ANNOTATION_LABELS.values()


def format_number(value: float, rounding: str) -> str:
    """Format `value` to fit a numeric field, with the `decimal` module's `rounding` mode."""
    for digits in range(NUMBER_FIELD_BYTES, 0, -1):
        number = decimal.Context(digits, rounding).create_decimal(repr(float(value))).normalize()
        fixed_point = f"{number:f}"
        for text in (fixed_point, fixed_point.replace("0.", ".", abs(number) < 1), f"{number:e}"):
            if len(text) <= NUMBER_FIELD_BYTES:
                return text
    raise InputError(
        f"cannot write the value {value} in the {NUMBER_FIELD_BYTES} characters of an EDF field"
    )


def to_ascii(text: str) -> str:
    """Return `text` as printable ASCII, which is all that a header may hold."""
    decomposed = unicodedata.normalize("NFKD", text).replace("\N{GREEK SMALL LETTER MU}", "u")
    return "".join(character for character in decomposed if " " <= character <= "~")
