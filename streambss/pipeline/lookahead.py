"""Delaying a recording's samples until the matrix that separates them has been learned."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from streambss._util.buffers import BlockQueue
from streambss.block import Array, Block, create_output_block
from streambss.errors import InputError
from streambss.matrix.batch_fit import fit_refiner
from streambss.matrix.partitions import create_stream_mapper
from streambss.matrix.processor import MatrixProcessor
from streambss.matrix.separator import Separator
from streambss.processor import OpenBlocks, StreamInfo
from streambss.stages.transform import LinearTransform
from streambss.stages.validation import validate_samples
from streambss.stages.windows import MAX_WINDOW_SAMPLES

# A source that begins softly may be detected only this many samples later.
ONSET_MARGIN_SAMPLES = 8192


def get_default_lookahead(channel_count: int) -> int:
    """Return the samples in 33 s at 16 kHz, or as many as fit in 16 MB, but at least 16,384."""
    return max(min(1 << 19, (1 << 21) // channel_count), 1 << 14)


class LookaheadProcessor(MatrixProcessor):
    """Returns the sources of a sample only after the separator has learned from it.

    Up to `lookahead_samples` are buffered while the matrix is still converging or being verified:
    at the start, when a source begins, and when the mixing is replaced. A new separator's outputs
    are in the order of `Separator.fit`: that of the whole recording if it can be read twice, and
    otherwise that of the samples before the first output.
    """

    def __init__(self, separator: Separator, lookahead_samples: int) -> None:
        super().__init__(separator)
        self._lookahead_samples = lookahead_samples
        self._queue = BlockQueue()

    @property
    def latency_samples(self) -> int:
        # Samples leave the queue only at the end of a window, which gaps can lengthen.
        return self._lookahead_samples + 2 * MAX_WINDOW_SAMPLES

    def analyze_recording(self, input_info: StreamInfo, open_blocks: OpenBlocks) -> None:
        self.configure_stream(input_info)
        if not self.separator.n_samples_seen_:
            fitted = self.separator.create_refiner()
            with suppress(InputError):  # The stream itself reports invalid or too few samples.
                fit_refiner(
                    fitted, create_stream_mapper(open_blocks), input_info.gaps, refines=False
                )
                self.separator.refiner.set_reference(fitted.unmixing, fitted.covariance.matrix)

    def push_block(self, block: Block) -> list[Block]:
        refiner = self.separator.refiner
        data, _ = validate_samples(
            block.data, refiner.channel_count, self.separator.gaps, block.start
        )
        block = replace(block, data=data)
        outputs, row = [], 0
        while row < len(block):
            step = block.slice_rows(row, row + (step_length := refiner.samples_until_update))
            row += len(step)
            previous_transform = refiner.transform
            change_count, fitted_index = refiner.change_count, refiner.fitted_index
            step.data = self.separator.learn_block(step.data)
            self._queue.append_block(step)
            if len(step) < step_length:
                continue
            sample_count = refiner.collector.sample_count
            if refiner.change_count > change_count:
                outputs += self._release_blocks(previous_transform, sample_count - fitted_index)
            keep_count = self._lookahead_samples
            if not (refiner.is_constant and refiner.scheduler.age < keep_count):
                margin = ONSET_MARGIN_SAMPLES * refiner.is_constant
                keep_count = min(keep_count, sample_count - refiner.fitted_index + margin)
            if self._queue.sample_count > keep_count:
                outputs += self._release_current(keep_count)
        return outputs

    def flush_blocks(self) -> list[Block]:
        if not self._queue.sample_count:
            return []
        self.separator.refiner.finish_stream()
        return self._release_current(0)

    def _release_current(self, keep_count: int) -> list[Block]:
        refiner = self.separator.refiner
        if self._queue.sample_count == refiner.collector.sample_count:
            refiner.normalize_outputs()
        return self._release_blocks(refiner.transform, keep_count)

    def _release_blocks(self, transform: LinearTransform, keep_count: int) -> list[Block]:
        blocks, has_gaps = self._queue.pop_blocks(keep_count), self.separator.n_gaps_ > 0
        outputs: list[Block] = []
        for block in blocks:
            data = transform.compute_outputs(block.data, True, has_gaps)
            output = create_output_block(block, data, transform.unmixing, transform.mean)
            if outputs and block.unmixing is None:  # Copies would outweigh the samples.
                output.unmixing = outputs[0].unmixing
            outputs.append(output)
        return outputs

    def get_state(self) -> dict[str, Array]:
        return super().get_state() | self._queue.get_state()

    def set_state(self, state: Mapping[str, Array]) -> None:
        super().set_state(state)
        self._queue.set_state(state, self._input_info.create_empty_block())
