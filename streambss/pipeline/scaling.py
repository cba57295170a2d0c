"""A processor that returns unit-variance sources to the level that they have in the input."""

from collections.abc import Mapping
from dataclasses import replace

from streambss.block import Array, Block
from streambss.diagnostics import ProcessorDiagnostics
from streambss.io.devices.speakers import scale_to_input_level
from streambss.processor import StreamInfo


class InputLevelScaler:
    """Scales each source to its level in the channel where it is loudest. It has no state."""

    output_info: StreamInfo
    latency_samples = 0

    def configure_stream(self, input_info: StreamInfo) -> StreamInfo:
        is_scaled = input_info.content == "sources"
        self.output_info = replace(input_info, content="talkers") if is_scaled else input_info
        return self.output_info

    def push_block(self, block: Block) -> list[Block]:
        data = scale_to_input_level(block).astype(block.data.dtype)
        return [replace(block, data=data, unmixing=None, mean=None)]

    def flush_blocks(self) -> list[Block]:
        return []

    def get_diagnostics(self) -> ProcessorDiagnostics:
        return ProcessorDiagnostics()

    def get_state(self) -> dict[str, Array]:
        return {}

    def set_state(self, state: Mapping[str, Array]) -> None:
        """There is nothing to restore."""
