"""A `RoomSeparator` as a processor whose output is time-aligned with its input."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from streambss._util.buffers import BlockQueue
from streambss.block import Array, Block, ChannelInfo, as_samples, find_gaps, iter_blocks
from streambss.diagnostics import ProcessorDiagnostics
from streambss.errors import InputError
from streambss.processor import (
    OpenBlocks,
    StreamInfo,
    extract_state,
    prefix_state,
    process_stream,
)
from streambss.room.separator import RoomSeparator
from streambss.room.turns import Turn
from streambss.room.wiener_separator import LabeledSamples

# Long enough to learn a new talker before their first word is output, and about the time constant
# of a spatial covariance.
DEFAULT_LOOKAHEAD_SECONDS = 6.0


def check_lookahead(lookahead: object) -> None:
    if lookahead is not None and not (isinstance(lookahead, Integral) and int(lookahead) >= 0):
        raise InputError(f"lookahead is {lookahead!r}; expected a sample count of 0 or more")


class RoomProcessor:
    """Separates talkers, with learning `lookahead` samples ahead of the output.

    Parameters
    ----------
    separator : RoomSeparator
        It may have learned already, but must not have returned any output since its last `rewind`.
    lookahead : int or None
        In samples. None is 6 s, and 0 is causal.
    is_fixed : bool
        Apply the separator without learning.
    has_talkers : bool
        The separator already has a track for each talker, so `analyze_recording` does nothing.
    select_dropped : callable or None
        Maps the track count to the tracks to subtract. The output is then the input's channels.
        It is called once the talkers are known, or else at the first block.
    on_turn : callable or None
        Called with each turn that has ended. Otherwise turns wait in `separator.take_turns`.
    """

    output_info: StreamInfo

    def __init__(
        self,
        separator: RoomSeparator,
        lookahead: int | None = None,
        *,
        is_fixed: bool = False,
        has_talkers: bool = False,
        select_dropped: Callable[[int], Sequence[int]] | None = None,
        on_turn: Callable[[Turn], None] | None = None,
    ) -> None:
        check_lookahead(lookahead)
        if is_fixed and lookahead:
            raise InputError(
                f"lookahead is {lookahead}, but a fixed room learns nothing; expected 0"
            )
        if lookahead is None:
            lookahead = 0 if is_fixed else round(DEFAULT_LOOKAHEAD_SECONDS * separator.samplerate)
        self.separator = separator
        self._lookahead_samples = int(lookahead)
        self._is_fixed, self._has_talkers = is_fixed, has_talkers
        self._select_dropped, self._on_turn = select_dropped, on_turn
        self._dropped_tracks: tuple[int, ...] | None = None
        self._unfiltered = BlockQueue()  # Learned from, but not yet given to the Wiener filter.
        self._pending = BlockQueue()  # The indices and carried columns of the output still due.
        self._next_filtered_index = 0
        self._analyzed_count = 0

    @property
    def latency_samples(self) -> int:
        return self._lookahead_samples + self.separator.latency

    def analyze_recording(self, input_info: StreamInfo, open_blocks: OpenBlocks) -> None:
        """Find the talkers, and give each one a track.

        `get_state` may be called between two blocks. After `set_state`, this skips the samples
        that were analyzed already.
        """
        if not self._has_talkers:
            self._prepare_separator(input_info)
            self.separator.fit_blocks(self._skip_analyzed(open_blocks()), fixed=self._is_fixed)
            self._has_talkers = True
            self._update_output_info()

    def _skip_analyzed(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Yield the samples after the first `_analyzed_count`, and count them."""
        read_count = 0
        for block in blocks:
            read_count += len(block)
            if (new_count := read_count - self._analyzed_count) > 0:
                self._analyzed_count = read_count
                yield block.slice_rows(len(block) - new_count, len(block))

    def configure_stream(self, input_info: StreamInfo) -> StreamInfo:
        self._prepare_separator(input_info)
        if self._has_talkers:
            self._select_dropped_tracks()
        return self._update_output_info()

    def _prepare_separator(self, input_info: StreamInfo) -> None:
        separator = self.separator
        if input_info.samplerate not in (None, separator.samplerate):
            raise InputError(
                f"the room was learned at {separator.samplerate:g} Hz, "
                f"but the input is at {input_info.samplerate:g} Hz"
            )
        if separator.channels not in (0, input_info.channel_count):
            raise InputError(
                f"the room was learned with {separator.channels} channels, "
                f"but the input has {input_info.channel_count}"
            )
        separator.check_channel_names(input_info.channel_names)
        if not separator.channels:
            separator.allocate_state(input_info.channel_count)
        self._input_info = replace(input_info, samplerate=separator.samplerate)

    def _select_dropped_tracks(self) -> None:
        if self._select_dropped and self._dropped_tracks is None:
            self._dropped_tracks = tuple(self._select_dropped(self.separator.track_count))
            self.separator.rewind(drop=self._dropped_tracks)

    def _update_output_info(self) -> StreamInfo:
        """A talker with a close microphone gets its name, once the talkers are known."""
        self.output_info = self._input_info
        if not self._select_dropped:
            tracks = [ChannelInfo()] * self.separator.track_count
            talkers = self.separator.talkers_ if self._has_talkers else ()
            owners = {talker.microphone: talker.track for talker in reversed(talkers) if talker.own}
            for microphone, track in owners.items():
                tracks[track] = ChannelInfo(self._input_info.channels[microphone].name)
            self.output_info = replace(self._input_info, channels=tuple(tracks), content="talkers")
        return self.output_info

    def push_block(self, block: Block) -> list[Block]:
        if self._is_fixed and not self._has_talkers:
            raise InputError("fixed needs a room that is given or has been previewed")
        samples = as_samples(block.data, self.separator.channels)
        if not np.isfinite(samples).all():
            find_gaps(samples, "raise", block.start)
        self._select_dropped_tracks()
        block = replace(block, data=samples)
        # Until the lookahead buffer is full, samples are only learned from.
        row = min(self._lookahead_samples - self._unfiltered.sample_count, len(block))
        if row:
            self.separator.partial_fit(samples[:row])
        self._unfiltered.append_block(block)
        self._pending.append_block(replace(block, data=samples[:, :0]))
        outputs = []
        for segment in self._unfiltered.pop_segments(self._lookahead_samples):
            upcoming = samples[row : row + len(segment)]
            row += len(segment)
            outputs.append(self._filter_segment(segment, None if self._is_fixed else upcoming))
        return self._align_outputs(outputs, self.latency_samples)

    def flush_blocks(self) -> list[Block]:
        if self._unfiltered.sample_count:
            self.separator.finalize_estimates()
        outputs = [self._filter_segment(block, None) for block in self._unfiltered.pop_blocks()]
        self.separator.end_turns()
        return self._align_outputs([*outputs, self.separator.flush_samples()], 0)

    def _filter_segment(self, segment: Block, upcoming: Array | None) -> LabeledSamples:
        """Return the delayed output for `segment`, and learn from `upcoming` unless it is None."""
        if (lost_count := segment.start - self._next_filtered_index) > 0:
            self.separator.skip_samples(lost_count)
        self._next_filtered_index += max(lost_count, 0) + len(segment)
        return self.separator.filter_samples(segment.data, upcoming)

    def _align_outputs(self, delayed_outputs: list[LabeledSamples], keep_count: int) -> list[Block]:
        """Give the delayed output the indices and carried columns of the input that it is for."""
        if self._on_turn:
            for turn in self.separator.take_turns():
                self._on_turn(turn)
        if not (segments := self._pending.pop_segments(keep_count)):
            return []
        delayed, speech = map(np.concatenate, zip(*delayed_outputs, strict=True))
        # At the start of the stream, the first rows precede the first input sample.
        row, blocks = len(delayed) - sum(map(len, segments)), []
        for segment in segments:
            rows = slice(row, row + len(segment))
            row = rows.stop
            data = delayed[rows].astype(segment.data.dtype, copy=False)
            names, samplerate = self.output_info.channel_names, self.separator.samplerate
            block = Block(data, segment.start, samplerate, names, carried=segment.carried)
            block.origin = segment.origin
            block.speech = None if self._select_dropped else speech[rows]
            blocks.append(block)
        return blocks

    def get_fixed_transform(self) -> None:
        return None

    def get_diagnostics(self) -> ProcessorDiagnostics:
        return ProcessorDiagnostics(
            mixing="room",
            is_fixed=self._is_fixed,
            outputs=self.separator.diagnostics_,
            problems=tuple(self.separator.problems_),
            talkers=self.separator.talkers_,
            speaking=self.separator.speaking_,
            removed_indices=self._dropped_tracks,
        )

    def get_state(self) -> dict[str, Array]:
        counters = [self.separator.track_count, self._analyzed_count, self._next_filtered_index]
        flags = [self._has_talkers, self._dropped_tracks is not None]
        return (
            {"counters": np.array(counters), "flags": np.array(flags)}
            | prefix_state("separator", self.separator.get_state())
            | prefix_state("unfiltered", self._unfiltered.get_state())
            | prefix_state("pending", self._pending.get_state())
        )

    def set_state(self, state: Mapping[str, Array]) -> None:
        track_count, self._analyzed_count, self._next_filtered_index = state["counters"].tolist()
        self._has_talkers, has_dropped_tracks = state["flags"].tolist()
        self.separator.allocate_state(self.separator.channels, track_count)
        self._dropped_tracks = None
        if has_dropped_tracks:
            self._select_dropped_tracks()
        self.separator.set_state(extract_state("separator", state))
        template = self._input_info.create_empty_block()
        self._unfiltered.set_state(extract_state("unfiltered", state), template)
        self._pending.set_state(extract_state("pending", state), template)
        self._update_output_info()


def separate_room(
    blocks: Iterable[Block | ArrayLike], separator: RoomSeparator, *, lookahead: int | None = 0
) -> Iterator[Block]:
    """Yield the talkers in a stream, time-aligned with it.

    Parameters
    ----------
    blocks : iterable of Block or of array-like of shape (samples, channels)
    separator : RoomSeparator
        It keeps what was learned, also after an error.
    lookahead : int or None
        The samples by which learning runs ahead of the output. Pass None, 6 s, for a recording.

    Yields
    ------
    Block of shape (samples, tracks)
        The total length is that of the input, but the block boundaries differ. `speech` labels
        each sample with the talker who is speaking.

    Examples
    --------
    >>> blocks = separate_room([np.zeros((4_000, 2))] * 3, RoomSeparator(16_000))
    >>> sum(map(len, blocks))
    12000
    """
    return process_stream(RoomProcessor(separator, lookahead), iter_blocks(blocks))
