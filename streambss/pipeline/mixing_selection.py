"""The processor that detects the mixing, and then delegates to a matrix or to a room."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np

from streambss._util.buffers import BlockQueue
from streambss._util.state import get_state, set_state
from streambss.audio.voice_activity import NO_SPEECH
from streambss.block import Array, Block
from streambss.diagnostics import ProcessorDiagnostics
from streambss.matrix.separator import Separator
from streambss.pipeline.lookahead import get_default_lookahead
from streambss.pipeline.mixing_detection import Mixing, MixingDetector
from streambss.pipeline.settings import MixingOption, SeparationSettings
from streambss.processor import (
    OpenBlocks,
    Processor,
    StreamInfo,
    extract_state,
    prefix_state,
    run_analysis_pass,
)
from streambss.room.features import MAX_MODELED_MICROPHONES
from streambss.room.separator import RoomSeparator
from streambss.stages.stage import validate_samples

# The selection happens at a multiple of this sample count, so it does not depend on the chunking.
DECISION_INTERVAL_SAMPLES = 1024
# The detector's observations that rule out a room: in one pass, and in an analysis pass.
STREAM_OBSERVATION_COUNT, RECORDING_OBSERVATION_COUNT = 2, 12


class SeparationProcessor(Processor, Protocol):
    """A processor that is built on a separator."""

    @property
    def separator(self) -> Separator | RoomSeparator:
        """The object that holds the learned model."""

    def get_fixed_transform(self) -> Callable[[Block], Block] | None:
        """Return a stateless, picklable function from a block to its sources, if there is one."""


type ProcessorFactory = Callable[[StreamInfo], SeparationProcessor]


class MixingSelector:
    """Runs the processor that suits the mixing, which it detects unless `settings` determine it.

    While the mixing is undecided, a live stream is separated as a room and the matrix learns in
    parallel. Any other stream is buffered, and silence that overflows the buffer passes through.

    Parameters
    ----------
    settings : SeparationSettings
    create_matrix_processor, create_room_processor : callable
        They map the input's description to the processor for each mixing.

    Attributes
    ----------
    mixing : {"auto", "instant", "room"}
        It is "auto" until the mixing has been decided.
    """

    def __init__(
        self,
        settings: SeparationSettings,
        create_matrix_processor: ProcessorFactory,
        create_room_processor: ProcessorFactory,
    ) -> None:
        self.settings = settings
        self.mixing: MixingOption = settings.mixing
        self._factories = {"instant": create_matrix_processor, "room": create_room_processor}
        # The processors in use. The first gives the output; a second only learns.
        self._processors: dict[Mixing, SeparationProcessor] = {}
        self._detector: MixingDetector | None = None
        self._queue = BlockQueue()
        self._detected_count = 0

    @property
    def _active(self) -> SeparationProcessor:
        return next(iter(self._processors.values()))

    @property
    def separator(self) -> Separator | RoomSeparator:
        """The separator that gives the output."""
        return self._active.separator

    @property
    def output_info(self) -> StreamInfo:
        return self._active.output_info

    @property
    def latency_samples(self) -> int:
        if self._detector and not self._input_info.is_live:
            return max(self._active.latency_samples, self._max_queued + DECISION_INTERVAL_SAMPLES)
        return self._active.latency_samples

    @property
    def _max_queued(self) -> int:
        """Even without lookahead, detection needs a few seconds of samples."""
        channel_count, lookahead = self._input_info.channel_count, self.settings.lookahead
        if lookahead is None:
            lookahead = 0 if self._input_info.is_live else get_default_lookahead(channel_count)
        return max(lookahead, get_default_lookahead(max(channel_count, MAX_MODELED_MICROPHONES)))

    def _resolve_mixing(self, input_info: StreamInfo) -> None:
        self._input_info = self.settings.override_stream_info(input_info)
        if self.mixing == "auto":
            self.mixing = self.settings.resolve_mixing(self._input_info)

    def _create_detector(self, observation_count: int) -> MixingDetector:
        info = self._input_info
        return MixingDetector(
            info.samplerate or 0, info.channel_count, observation_count, is_audio=info.is_audio
        )

    def _get_processor(self, mixing: Mixing) -> SeparationProcessor:
        return self._processors.get(mixing) or self._factories[mixing](self._input_info)

    def _validate_block(self, block: Block) -> Block:
        data, _ = validate_samples(block.data, self._input_info.channel_count, "raise", block.start)
        return replace(block, data=data)

    def analyze_recording(self, input_info: StreamInfo, open_blocks: OpenBlocks) -> None:
        """Read until the mixing is known, and then let its processor analyze the recording."""
        self._resolve_mixing(input_info)
        if self.mixing == "auto":
            detector = self._create_detector(RECORDING_OBSERVATION_COUNT)
            for block in open_blocks():
                detector.add_samples(self._validate_block(block).data)
                if detector.mixing:
                    break
            self.mixing = detector.estimate_mixing()
        self._processors = {self.mixing: self._get_processor(self.mixing)}
        run_analysis_pass(self._active, self._input_info, open_blocks)

    def configure_stream(self, input_info: StreamInfo) -> StreamInfo:
        self._resolve_mixing(input_info)
        candidates: tuple[Mixing, ...]
        if self.mixing == "auto":
            self._detector = self._create_detector(STREAM_OBSERVATION_COUNT)
            candidates = ("room", "instant") if self._input_info.is_live else ("instant",)
        else:
            candidates = (self.mixing,)
        self._processors = {mixing: self._get_processor(mixing) for mixing in candidates}
        for processor in self._processors.values():
            processor.configure_stream(self._input_info)
        return self.output_info

    def push_block(self, block: Block) -> list[Block]:
        if self._detector is None:
            return self._active.push_block(block)
        block, outputs = self._validate_block(block), []
        while self._detector and len(block):
            step_length = (
                DECISION_INTERVAL_SAMPLES - self._detected_count % DECISION_INTERVAL_SAMPLES
            )
            outputs += self._push_undecided(block.slice_rows(0, step_length), self._detector)
            block = block.slice_rows(step_length, len(block))
        return outputs + (self._active.push_block(block) if len(block) else [])

    def _push_undecided(self, block: Block, detector: MixingDetector) -> list[Block]:
        outputs: list[Block] = []
        if self._input_info.is_live:
            outputs, _ = (processor.push_block(block) for processor in self._processors.values())
        else:
            self._queue.append_block(block)
        detector.add_samples(block.data)
        self._detected_count += len(block)
        if self._detected_count % DECISION_INTERVAL_SAMPLES:
            return outputs
        # Sound must not pass through unseparated, so detection ends when it fills the buffer.
        is_full = detector.observation_count and self._queue.sample_count > self._max_queued
        if detector.mixing or is_full:
            return outputs + self._select_mixing(detector.estimate_mixing())
        return outputs + list(self._pass_silence())

    def _pass_silence(self) -> Iterator[Block]:
        for block in self._queue.pop_blocks(self._max_queued):
            data = np.ascontiguousarray(block.data[:, : self.output_info.channel_count])
            speech = np.full(data.shape, NO_SPEECH, np.int8)
            yield replace(block, data=data, channel_names=None, speech=speech)

    def _select_mixing(self, mixing: Mixing) -> list[Block]:
        """End the detection, and return the output for the samples that were buffered."""
        previous, selected = self._active, self._get_processor(mixing)
        if mixing not in self._processors:
            selected.configure_stream(self._input_info)
        self.mixing, self._detector, self._processors = mixing, None, {mixing: selected}
        outputs = [] if selected is previous else previous.flush_blocks()
        for block in self._queue.pop_blocks():
            outputs += selected.push_block(block)
        return outputs

    def flush_blocks(self) -> list[Block]:
        outputs = self._select_mixing(self._detector.estimate_mixing()) if self._detector else []
        return outputs + self._active.flush_blocks()

    def get_fixed_transform(self) -> Callable[[Block], Block] | None:
        return self._active.get_fixed_transform()

    def get_diagnostics(self) -> ProcessorDiagnostics:
        return replace(self._active.get_diagnostics(), mixing=self.mixing)

    def get_state(self) -> dict[str, Array]:
        state = {"mixing": np.array(self.mixing), "detected_count": np.array(self._detected_count)}
        for mixing, processor in self._processors.items():
            state |= prefix_state(mixing, processor.get_state())
        if self._detector:
            state |= prefix_state("detector", get_state(self._detector)) | self._queue.get_state()
        return state

    def set_state(self, state: Mapping[str, Array]) -> None:
        self.mixing, self._detector = state["mixing"].item(), None
        self._detected_count = int(state["detected_count"])
        self.configure_stream(self._input_info)
        for mixing, processor in self._processors.items():
            processor.set_state(extract_state(mixing, state))
        if self._detector:
            set_state(self._detector, extract_state("detector", state))
        self._queue.set_state(state, self._input_info.create_empty_block())
