"""Subtracting some of a separator's sources from the channels, causally."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from streambss.block import Array, Block
from streambss.diagnostics import ProcessorDiagnostics
from streambss.errors import InputError
from streambss.matrix.processor import MatrixProcessor
from streambss.matrix.separator import Separator
from streambss.processor import (
    OpenBlocks,
    StreamInfo,
    extract_state,
    prefix_state,
    run_analysis_pass,
)
from streambss.stages.stage import validate_samples

# The projection is updated at multiples of this sample count, so it does not depend on the
# chunking.
UPDATE_INTERVAL_SAMPLES = 512


class SourceRemover:
    """Outputs the input's channels, minus the sources `dropped_indices` of `matrix`.

    Whatever lies outside those sources stays in the channels. A row with a gap is left unchanged.
    """

    output_info: StreamInfo
    latency_samples = 0

    def __init__(self, matrix: MatrixProcessor, dropped_indices: Sequence[int]) -> None:
        self._matrix, self._dropped_indices = matrix, sorted(set(dropped_indices))
        self._sample_count = 0

    @property
    def separator(self) -> Separator:
        return self._matrix.separator

    def analyze_recording(self, input_info: StreamInfo, open_blocks: OpenBlocks) -> None:
        run_analysis_pass(self._matrix, input_info, open_blocks)

    def configure_stream(self, input_info: StreamInfo) -> StreamInfo:
        source_count = self._matrix.configure_stream(input_info).channel_count
        if not set(self._dropped_indices) <= set(range(source_count)):
            raise InputError(
                f"drop is {self._dropped_indices}; expected indices from 0 to {source_count - 1}"
            )
        self._update_projection()
        self.output_info = input_info
        return input_info

    def _update_projection(self) -> None:
        separator, indices = self.separator, self._dropped_indices
        self._mean, self._unmixing = separator.mean_, separator.components_[indices]
        self._mixing = separator.mixing_[:, indices]

    def push_block(self, block: Block) -> list[Block]:
        info = self.output_info
        samples, _ = validate_samples(block.data, info.channel_count, info.gaps, block.start)
        if self._matrix.get_fixed_transform():
            self._matrix.push_block(block.slice_rows(0, 0))  # This raises if it is not fitted.
            return [replace(block, data=self._subtract_sources(samples))]
        cleaned, start = np.empty_like(samples), 0
        while start < len(samples):
            stop = start + UPDATE_INTERVAL_SAMPLES - self._sample_count % UPDATE_INTERVAL_SAMPLES
            segment = samples[start:stop]
            cleaned[start:stop] = self._subtract_sources(segment)
            self.separator.partial_fit(segment)
            self._sample_count += len(segment)
            if not self._sample_count % UPDATE_INTERVAL_SAMPLES:
                self._update_projection()
            start = stop
        return [replace(block, data=cleaned)]

    def _subtract_sources(self, samples: Array) -> Array:
        is_complete = np.isfinite(samples).all(axis=1, keepdims=True)
        sources = np.where(is_complete, samples - self._mean, 0) @ self._unmixing.T
        return np.asarray(samples - sources @ self._mixing.T, samples.dtype)

    def flush_blocks(self) -> list[Block]:
        return []

    def get_fixed_transform(self) -> Callable[[Block], Block] | None:
        return self._matrix.get_fixed_transform()

    def get_diagnostics(self) -> ProcessorDiagnostics:
        return replace(self._matrix.get_diagnostics(), removed_indices=tuple(self._dropped_indices))

    def get_state(self) -> dict[str, Array]:
        projection = {"mean": self._mean, "unmixing": self._unmixing, "mixing": self._mixing}
        matrix_state = prefix_state("matrix", self._matrix.get_state())
        return {"sample_count": np.array(self._sample_count)} | projection | matrix_state

    def set_state(self, state: Mapping[str, Array]) -> None:
        self._matrix.set_state(extract_state("matrix", state))
        self._sample_count = int(state["sample_count"])
        self._mean, self._unmixing, self._mixing = state["mean"], state["unmixing"], state["mixing"]
