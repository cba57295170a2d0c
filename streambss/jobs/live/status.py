"""The status of a live run, as plain values for a display."""

from dataclasses import dataclass

import numpy as np

from streambss._util.buffers import BlockQueue
from streambss.block import Array, Block
from streambss.diagnostics import ProcessorDiagnostics

# A level is measured over 0.3 s, as on a VU meter, but over at least 32 samples.
LEVEL_WINDOW_SECONDS, MIN_LEVEL_WINDOW_SAMPLES = 0.3, 32


@dataclass(frozen=True)
class Status:
    """A snapshot of a live run.

    Attributes
    ----------
    elapsed_seconds : float
    input_levels, output_levels : ndarray of shape (channels,)
        The standard deviation of each channel, in the input's units.
    diagnostics : ProcessorDiagnostics
    load : float
        The fraction of real time spent processing, since the previous status.
    delay_seconds : float
        From a sample's capture to its output, including the speakers while they play.
    lost_count : int
        The samples lost so far.
    """

    elapsed_seconds: float
    input_levels: Array
    output_levels: Array
    diagnostics: ProcessorDiagnostics
    load: float
    delay_seconds: float
    lost_count: int


class LevelMeter:
    """Measures the recent level of each channel, ignoring rows with gaps."""

    def __init__(self, samplerate: float) -> None:
        self._window_length = max(
            round(LEVEL_WINDOW_SECONDS * samplerate), MIN_LEVEL_WINDOW_SAMPLES
        )
        self._window = BlockQueue()

    def add_samples(self, samples: Array) -> None:
        self._window.append_block(Block(samples))
        self._window.pop_blocks(self._window_length)

    def compute_levels(self) -> Array:
        rows = np.concatenate(self._window.blocks)
        rows = rows[np.isfinite(rows).all(axis=1)]
        return rows.std(axis=0) if len(rows) else np.zeros(rows.shape[1])
