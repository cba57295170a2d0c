"""The interface that every stream processor implements, and a chain of processors.

A driver makes these calls, in this order:

1. `analyze_recording`, if the processor has it and the input can be read more than once;
2. `configure_stream`, and then `set_state` in place of step 1 if it resumes from a checkpoint;
3. `push_block` for each block, and `flush_blocks` once at the end.

Output blocks are time-aligned with the input: they have its `start` indices and carried columns,
and as many samples in total. A processor neither modifies nor retains its input arrays.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from typing import Any, Literal, Protocol

import numpy as np

from streambss.block import Array, Block, ChannelInfo, Gaps, Origin, as_samples, describe_channel
from streambss.diagnostics import ProcessorDiagnostics
from streambss.errors import InputError

#: Returns a new iterable over the whole input each time that it is called.
type OpenBlocks = Callable[[], Iterable[Block]]
#: "sources" have unit variance. "talkers" are sources at the input's scale.
Content = Literal["channels", "sources", "talkers"]


@dataclass(frozen=True)
class StreamInfo:
    """Everything that a processor may know about a stream, other than its samples.

    Attributes
    ----------
    channels, carried : tuple of ChannelInfo
        The columns of `Block.data` and of `Block.carried`.
    samplerate : float or None
        In hertz.
    dtype : numpy.dtype
        float32 or float64.
    is_live : bool
        The samples arrive in real time, so latency matters.
    is_audio : bool
    gaps : {"raise", "keep", "impute"}
        Whether a row with NaN is an error or a missing measurement.
    content : {"channels", "sources", "talkers"}
        What the columns are. It sets their names and level in a file.
    header : object
        The input format's own metadata, for its writer.
    """

    channels: tuple[ChannelInfo, ...]
    samplerate: float | None = None
    dtype: np.dtype = np.dtype(np.float64)  # noqa: RUF009
    is_live: bool = True
    is_audio: bool = False
    gaps: Gaps = "raise"
    carried: tuple[ChannelInfo, ...] = ()
    content: Content = "channels"
    header: Any = None

    @property
    def channel_count(self) -> int:
        return len(self.channels)

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        """The names, or None if no channel has one."""
        names = tuple(channel.name for channel in self.channels)
        return names if any(names) else None

    @property
    def channel_units(self) -> tuple[str, ...]:
        return tuple(channel.unit for channel in self.channels)

    def create_empty_block(self) -> Block:
        """Return a block of no samples with this stream's metadata."""
        origin = Origin(
            self.is_audio, not self.is_live, self.gaps, self.header, self.channels, self.carried
        )
        return Block(
            np.empty((0, self.channel_count), self.dtype),
            samplerate=self.samplerate,
            channel_names=self.channel_names,
            carried=np.empty((0, len(self.carried))) if self.carried else None,
            origin=origin,
        )

    def describe_outputs(self, count: int, content: Content) -> StreamInfo:
        """Return the description of `count` unnamed outputs that are derived from this stream."""
        return replace(self, channels=(ChannelInfo(),) * count, content=content)


def describe_stream(block: Block) -> StreamInfo:
    """Return the `StreamInfo` of the stream that `block` belongs to."""
    empty = as_samples(block.data[:0] if block.data.ndim == 2 else block.data)
    origin, channel_count = block.origin, empty.shape[1]
    names = block.channel_names or ("",) * channel_count
    if len(names) != channel_count:
        raise InputError(f"channel_names has {len(names)} names; expected {channel_count}")
    channels = origin.channels
    # A stage between the reader and this processor may have replaced the channels.
    if block.unmixing is not None or tuple(channel.name for channel in channels) != tuple(names):
        channels = tuple(map(describe_channel, names))
    carried_count = 0 if block.carried is None else block.carried.shape[1]
    carried = origin.carried
    if len(carried) != carried_count:
        carried = (ChannelInfo(role="metadata"),) * carried_count
    return StreamInfo(
        channels,
        block.samplerate,
        empty.dtype,
        is_live=not origin.is_recorded,
        is_audio=origin.is_audio,
        gaps=origin.gaps,
        carried=carried,
        content="channels" if block.unmixing is None else "sources",
        header=origin.header,
    )


class Processor(Protocol):
    """Transforms a stream of blocks, with a state whose size does not depend on its length."""

    @property
    def latency_samples(self) -> int:
        """An upper bound on the samples that have been pushed and not yet returned."""

    @property
    def output_info(self) -> StreamInfo:
        """The description of the latest output blocks."""

    def configure_stream(self, input_info: StreamInfo) -> StreamInfo:
        """Validate the stream, allocate the state, and return `output_info`."""

    def push_block(self, block: Block) -> list[Block]:
        """Consume the next block, and return the output that is ready."""

    def flush_blocks(self) -> list[Block]:
        """End the stream, and return the remaining output."""

    def get_diagnostics(self) -> ProcessorDiagnostics:
        """Return the findings so far."""

    def get_state(self) -> dict[str, Array]:
        """Return a copy of the state. It is valid only for this version of streambss."""

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Continue exactly where a processor with the same settings and input left off."""


class TwoPassProcessor(Processor, Protocol):
    """A processor that gives better output if it can read the whole recording first."""

    def analyze_recording(self, input_info: StreamInfo, open_blocks: OpenBlocks) -> None:
        """Learn from as much of the recording, and in as many passes, as is useful."""


def run_analysis_pass(
    processor: Processor, input_info: StreamInfo, open_blocks: OpenBlocks
) -> None:
    """Call `analyze_recording` if `processor` is a `TwoPassProcessor`."""
    if hasattr(processor, "analyze_recording"):
        processor.analyze_recording(input_info, open_blocks)


def process_blocks(processor: Processor, blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield all the output of a configured `processor` for `blocks`."""
    for block in blocks:
        yield from processor.push_block(block)
    yield from processor.flush_blocks()


def process_stream(processor: Processor, blocks: Iterator[Block]) -> Iterator[Block]:
    """Configure `processor` from the first of `blocks`, and yield all its output."""
    if (first := next(blocks, None)) is not None:
        processor.configure_stream(describe_stream(first))
        yield from process_blocks(processor, chain([first], blocks))


def prefix_state(prefix: str, state: Mapping[str, Array]) -> dict[str, Array]:
    """Return `state` with its keys under `prefix`, for nesting in another state."""
    return {f"{prefix}/{key}": array for key, array in state.items()}


def extract_state(prefix: str, state: Mapping[str, Array]) -> dict[str, Array]:
    """Return the entries that `prefix_state` has put under `prefix`."""
    start = f"{prefix}/"
    return {key.removeprefix(start): state[key] for key in state if key.startswith(start)}


class ProcessorChain:
    """A processor that feeds the output of each of `processors` to the next."""

    def __init__(self, processors: Sequence[Processor]) -> None:
        self.processors = tuple(processors)

    @property
    def latency_samples(self) -> int:
        return sum(processor.latency_samples for processor in self.processors)

    @property
    def output_info(self) -> StreamInfo:
        return self.processors[-1].output_info

    def analyze_recording(self, input_info: StreamInfo, open_blocks: OpenBlocks) -> None:
        """Let each processor analyze the output of copies of the processors before it."""
        for processor in self.processors:
            run_analysis_pass(processor, input_info, open_blocks)
            if processor is not self.processors[-1]:
                open_blocks = partial(_open_processed_blocks, processor, input_info, open_blocks)
                input_info = copy.deepcopy(processor).configure_stream(input_info)

    def configure_stream(self, input_info: StreamInfo) -> StreamInfo:
        for processor in self.processors:
            input_info = processor.configure_stream(input_info)
        return input_info

    def push_block(self, block: Block) -> list[Block]:
        blocks = [block]
        for processor in self.processors:
            blocks = [output for block in blocks for output in processor.push_block(block)]
        return blocks

    def flush_blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for processor in self.processors:
            blocks = list(process_blocks(processor, blocks))
        return blocks

    def get_diagnostics(self) -> ProcessorDiagnostics:
        each = (processor.get_diagnostics() for processor in self.processors)
        return reduce(ProcessorDiagnostics.merge_with, each)

    def get_state(self) -> dict[str, Array]:
        state: dict[str, Array] = {}
        for index, processor in enumerate(self.processors):
            state |= prefix_state(str(index), processor.get_state())
        return state

    def set_state(self, state: Mapping[str, Array]) -> None:
        for index, processor in enumerate(self.processors):
            if index:  # The restored state of a two-pass processor can change its output width.
                processor.configure_stream(self.processors[index - 1].output_info)
            processor.set_state(extract_state(str(index), state))


def _open_processed_blocks(
    processor: Processor, input_info: StreamInfo, open_blocks: OpenBlocks
) -> Iterator[Block]:
    processor = copy.deepcopy(processor)
    processor.configure_stream(input_info)
    return process_blocks(processor, open_blocks())
