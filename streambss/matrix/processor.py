"""A `Separator` as a processor: either learning from the stream, or applied as a fixed matrix."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from streambss.block import Array, Block, create_output_block, find_gaps
from streambss.diagnostics import ProcessorDiagnostics
from streambss.errors import InputError
from streambss.matrix.separator import Separator
from streambss.matrix.state import get_state, restore_state
from streambss.processor import OpenBlocks, StreamInfo

#: Fits a separator to a whole recording, as `Separator.fit_blocks` does.
type FitFunction = Callable[[Separator, OpenBlocks], object]


class MatrixProcessor:
    """Returns the sources of each block at once, and learns from it."""

    output_info: StreamInfo

    def __init__(self, separator: Separator) -> None:
        self.separator = separator

    @property
    def latency_samples(self) -> int:
        return 0

    def configure_stream(self, input_info: StreamInfo) -> StreamInfo:
        self._input_info = input_info
        self.separator.check_channel_names(input_info.channel_names)
        self.separator.gaps = input_info.gaps
        self.separator.partial_fit(input_info.create_empty_block().data.astype(float))
        self.separator.convert_units(input_info.channel_units)
        return self._update_output_info()

    def _update_output_info(self) -> StreamInfo:
        output_count = len(self.separator.components_)
        self.output_info = self._input_info.describe_outputs(output_count, "sources")
        return self.output_info

    def push_block(self, block: Block) -> list[Block]:
        sources = self.separator.process(block.data)
        refiner = self.separator.refiner
        return [create_output_block(block, sources, refiner.unmixing, refiner.mean)]

    def flush_blocks(self) -> list[Block]:
        return []

    def get_fixed_transform(self) -> Callable[[Block], Block] | None:
        return None

    def get_diagnostics(self) -> ProcessorDiagnostics:
        separator = self.separator
        return ProcessorDiagnostics(
            mixing="instant",
            outputs=separator.diagnostics_,
            problems=tuple(separator.problems_),
            mixing_matrix=separator.mixing_,
            eigenvalues=separator.eigenvalues_,
            change_count=int(separator.n_changes_),
        )

    def get_state(self) -> dict[str, Array]:
        return get_state(self.separator.refiner)

    def set_state(self, state: Mapping[str, Array]) -> None:
        self.separator.refiner = restore_state(self.separator.create_refiner(), state)
        self._update_output_info()


class FixedMatrixProcessor(MatrixProcessor):
    """Applies one matrix to every block.

    Parameters
    ----------
    separator : Separator
    fit_separator : callable or None
        Fits `separator` in `analyze_recording`. None if it is fitted already.
    """

    def __init__(self, separator: Separator, fit_separator: FitFunction | None = None) -> None:
        super().__init__(separator)
        self._fit_separator = fit_separator

    def configure_stream(self, input_info: StreamInfo) -> StreamInfo:
        if (self.separator.compute_unit_factors(input_info.channel_units) != 1).any():
            self.separator = copy.deepcopy(self.separator)  # The caller's keeps its units.
        return super().configure_stream(input_info)

    def analyze_recording(self, input_info: StreamInfo, open_blocks: OpenBlocks) -> None:
        self.configure_stream(input_info)
        if self._fit_separator and not self.separator.n_samples_seen_:
            self._fit_separator(self.separator, open_blocks)

    def push_block(self, block: Block) -> list[Block]:
        if not self.separator.n_samples_seen_:
            raise InputError(
                "fixed=True needs a fitted separator as state, or a recording to read twice"
            )
        return [_transform_block(self.separator, block)]

    def get_fixed_transform(self) -> Callable[[Block], Block]:
        return partial(_transform_block, self.separator)

    def get_diagnostics(self) -> ProcessorDiagnostics:
        return replace(super().get_diagnostics(), is_fixed=True)


def _transform_block(separator: Separator, block: Block) -> Block:
    try:
        sources = separator.transform(block.data)
    except InputError:
        find_gaps(block.data, separator.gaps, block.start)  # Report the index in the stream.
        raise
    return create_output_block(block, sources, separator.refiner.unmixing, separator.refiner.mean)
