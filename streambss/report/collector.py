"""The data that the report shows, collected in bounded memory while a job runs."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from streambss._util.state import Stateful, get_state, set_state
from streambss.block import Array, Block
from streambss.diagnostics import Diagnosis
from streambss.matrix.processor import MatrixProcessor
from streambss.processor import describe_stream, extract_state, prefix_state
from streambss.report.trace import Trace, center_rows

# The excerpt is a sentence of speech or a page of EEG; without a rate, a few samples per pixel.
EXCERPT_SECONDS = 10
EXCERPT_SAMPLES = 4000
# This keeps the audio players to 4 MB for any channel count.
MAX_EXCERPT_VALUES = 2**20
# Convergence is recorded at these sample counts, evenly spaced on the chart's logarithmic axis.
CONVERGENCE_SAMPLE_COUNTS = np.geomspace(2**7, 2**40, 33 * 4 + 1).astype(np.int64)
# Recording it means separating the input a second time, which for a long one would take longer than
# the job. So it stops at this product of samples and squared channels, but not before the minimum.
MAX_CONVERGENCE_WORK, MIN_CONVERGENCE_SAMPLES = 2**26, 2**12


class ReportDataCollector(Stateful):
    """Receives each input block, and then the outputs, which may lag.

    Parameters
    ----------
    first_block : Block
    max_sources : int
    causal_processor : MatrixProcessor or None
        A new processor without lookahead, whose convergence is recorded. The job's own has learned
        from the start of the recording before its first output. None for a room.
    is_cleaning : bool
        The job's output is the cleaned channels, and not the sources.
    """

    def __init__(
        self,
        first_block: Block,
        max_sources: int,
        causal_processor: MatrixProcessor | None,
        is_cleaning: bool,
    ) -> None:
        self.template, self.input_info = first_block.slice_rows(0, 0), describe_stream(first_block)
        self._causal_processor = causal_processor
        if causal_processor:
            causal_processor.configure_stream(self.input_info)
        channel_count, samplerate = self.input_info.channel_count, self.input_info.samplerate
        length = int(EXCERPT_SECONDS * samplerate) if samplerate else EXCERPT_SAMPLES
        # A slow logger has few samples in that time, so it gets as many as a screen can show.
        length = min(max(length, EXCERPT_SAMPLES // 4), MAX_EXCERPT_VALUES // channel_count)
        dtype = self.input_info.dtype
        self.inputs = Trace(channel_count, length, dtype, has_spectra=is_cleaning)
        self.sources = Trace(max_sources, length, np.dtype(np.float32), has_spectra=True)
        self.cleaned = (
            Trace(channel_count, length, dtype, has_spectra=True) if is_cleaning else None
        )
        self._convergence_end = max(
            MAX_CONVERGENCE_WORK // channel_count**2, MIN_CONVERGENCE_SAMPLES
        )
        self._max_log_volume = -np.inf
        self._convergence = np.full((len(CONVERGENCE_SAMPLE_COUNTS), 4), np.nan)

    def add_input(self, block: Block) -> None:
        self.inputs.add_samples(block.data, self._has_largest_volume)
        start = block.start - self.template.start
        if not self._causal_processor or start >= self._convergence_end:
            return
        block = block.slice_rows(0, self._convergence_end - start)
        first, last = np.searchsorted(
            CONVERGENCE_SAMPLE_COUNTS, [start, start + len(block)], "right"
        )
        edges = [0, *(CONVERGENCE_SAMPLE_COUNTS[first:last] - start).tolist(), len(block)]
        for index, rows in enumerate(pairwise(edges), first):
            self._causal_processor.push_block(block.slice_rows(*rows))
            if index < last:
                self._record_convergence(index, self._causal_processor.separator.diagnostics_)

    def add_sources(self, block: Block) -> None:
        """If `block` has fewer than `max_sources` columns, the others stay zero."""
        padding = len(self.sources.excerpt_buffer) - block.data.shape[1]
        self.sources.add_samples(np.pad(block.data, ((0, 0), (0, padding))), self._is_input_excerpt)

    def add_output(self, block: Block) -> None:
        if self.cleaned:
            self.cleaned.add_samples(block.data, self._is_input_excerpt)
        else:
            self.add_sources(block)

    def flush_samples(self) -> None:
        for trace in filter(None, (self.inputs, self.sources, self.cleaned)):
            trace.flush_samples()

    @property
    def convergence(self) -> tuple[Array, Array]:
        """Sample counts, and for each the best, median and worst interference and settled count."""
        is_reached = np.isfinite(self._convergence[:, 3])
        return CONVERGENCE_SAMPLE_COUNTS[is_reached], self._convergence[is_reached]

    def get_state(self) -> dict[str, Array]:
        causal_state = self._causal_processor.get_state() if self._causal_processor else {}
        return get_state(self) | prefix_state("causal", causal_state)

    def set_state(self, state: Mapping[str, Array]) -> None:
        set_state(self, state)
        if self._causal_processor:
            self._causal_processor.set_state(extract_state("causal", state))

    def _is_input_excerpt(self, start: int, _window: Array) -> bool:
        return start == self.inputs.excerpt_start

    def _has_largest_volume(self, _start: int, window: Array) -> bool:
        """The excerpt is the window with the largest covariance determinant: all sources active."""
        rows = center_rows(window).astype(float)
        eigenvalues = np.linalg.eigvalsh(rows @ rows.T)
        floor = max(eigenvalues[-1] * np.finfo(np.float32).eps, np.finfo(float).tiny)
        log_volume = float(np.log(np.maximum(eigenvalues, floor)).sum())
        is_largest = log_volume > self._max_log_volume
        self._max_log_volume = max(log_volume, self._max_log_volume)
        return is_largest

    def _record_convergence(self, index: int, outputs: Sequence[Diagnosis]) -> None:
        self._convergence[index, 3] = sum(output.settled for output in outputs)
        if levels := [
            output.interference for output in outputs if np.isfinite(output.interference)
        ]:
            self._convergence[index, :3] = np.quantile(levels, [0, 0.5, 1])
