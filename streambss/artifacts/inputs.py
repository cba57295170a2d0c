"""The columns of a stream that cleaning reads: its channels, and carried reference channels."""

from collections.abc import Sequence

import numpy as np

from streambss.artifacts.montage import Montage
from streambss.artifacts.names import ARTIFACT_NAMES, DEFAULT_NAMES, LIKE_PREFIX
from streambss.block import Array, Block
from streambss.errors import InputError
from streambss.io.recording import find_name_indices
from streambss.processor import StreamInfo

# Audio at this rate or above is sound, and not a biopotential in an audio format.
MIN_SOUND_SAMPLERATE_HZ = 8000
# The durations of `like:CHANNEL` and of channel faults assume this rate if the stream has none.
NOMINAL_SAMPLERATE_HZ = 125.0


def is_sound(info: StreamInfo) -> bool:
    return info.is_audio and (info.samplerate or 0) >= MIN_SOUND_SAMPLERATE_HZ


def get_default_names(info: StreamInfo) -> tuple[str, ...]:
    """Return the artefacts to look for in a stream if none is requested."""
    if not info.samplerate:
        return ()
    return ("mains",) if is_sound(info) else DEFAULT_NAMES


class InputSelector:
    """Validates a stream for the artefacts `names`, and extracts the columns that they need.

    Attributes
    ----------
    montage : Montage
    samplerate : float
    reference_indices : dict of str to int
        The montage's channel for each "like:CHANNEL".
    """

    def __init__(self, info: StreamInfo, names: Sequence[str]) -> None:
        if not info.samplerate and (timed := [name for name in names if name in ARTIFACT_NAMES]):
            raise InputError(
                f"detecting {timed[0]} needs a sample rate, and this input has none; "
                "give --samplerate, or samplerate= in Python"
            )
        self.samplerate = info.samplerate or NOMINAL_SAMPLERATE_HZ
        columns, count = (*info.channels, *info.carried), info.channel_count
        column_names = [each.name or f"channel {k + 1}" for k, each in enumerate(columns)]
        references = {
            name: _find_column(column_names, name) for name in names if name not in ARTIFACT_NAMES
        }
        used = {k for k, column in enumerate(columns) if names and column.role == "reference"}
        indices = sorted({*range(count), *used, *references.values()})
        self._carried_indices = [index - count for index in indices[count:]]
        self._masks_padding = bool(names) and not info.is_audio
        self.reference_indices = {name: indices.index(k) for name, k in references.items()}
        self.montage = Montage([columns[index] for index in indices], count, is_sound(info))

    def extract_samples(self, block: Block) -> Array:
        """Return a new float64 array of the montage's channels, with NaN in every gap.

        A row of exact zeros is a gap: recorders write those at the start, at the end and in
        dropouts, where they are a step of the size of each channel's offset.
        """
        samples = np.array(block.data, float, order="C")
        if self._carried_indices and block.carried is not None:
            references = block.carried[:, self._carried_indices]
            if references.dtype == object:  # A table's cells are carried as text.
                references = np.vectorize(_parse_number, otypes=[float])(references)
            samples = np.hstack([samples, references])
        samples[np.isinf(samples)] = np.nan
        if self._masks_padding:
            samples[~block.data.any(axis=1)] = np.nan
        return samples


def _find_column(column_names: list[str], name: str) -> int:
    channel_name = name.removeprefix(LIKE_PREFIX)
    if not (indices := find_name_indices(column_names, channel_name)):
        raise InputError(
            f"no channel is named {channel_name!r}, for {name}; expected one of {column_names}"
        )
    return indices[0]


def _parse_number(cell: object) -> float:
    try:
        return float(str(cell).replace(",", "."))
    except ValueError:
        return np.nan
