"""`Separation`: the public processor behind `separate`."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from numpy.typing import ArrayLike

from streambss._util.buffers import BlockQueue
from streambss.block import Block, Gaps, iter_blocks
from streambss.diagnostics import Diagnosis
from streambss.errors import InputError, NotFittedError
from streambss.matrix.separator import Separator
from streambss.pipeline.lookahead import get_default_lookahead
from streambss.pipeline.mixing_selection import MixingSelector, SeparationProcessor
from streambss.pipeline.settings import Contrast, MixingOption, SeparationSettings
from streambss.pipeline.source_removal import SourceRemover
from streambss.processor import OpenBlocks, StreamInfo, describe_stream
from streambss.room.separator import RoomSeparator
from streambss.room.stream import RoomProcessor
from streambss.stages.stage import HalfLife
from streambss.stages.whitener import SourceCount


class Separation(MixingSelector):
    """The state of `separate`: a processor that separates with a matrix or as a room.

    Parameters
    ----------
    n_sources, contrast, half_life, mixing, lookahead, gaps, highpass, fixed
        As for `separate`.
    separator : Separator or RoomSeparator, optional
        A separator to continue with. It brings its own settings.
    drop : sequence of int, optional
        Output the input's channels, minus these sources or tracks.

    Attributes
    ----------
    mixing : {"auto", "instant", "room"}
        It is "auto" until the mixing has been detected.
    separator : Separator or RoomSeparator
        The one that gives the output.
    is_configured : bool
        Whether `configure_stream` has been called.
    """

    def __init__(
        self,
        n_sources: SourceCount = None,
        contrast: Contrast = "auto",
        half_life: HalfLife = "auto",
        *,
        mixing: MixingOption = "auto",
        lookahead: int | None = None,
        gaps: Gaps | None = None,
        highpass: float | None = None,
        separator: Separator | RoomSeparator | None = None,
        fixed: bool = False,
        drop: Sequence[int] | None = None,
    ) -> None:
        settings = SeparationSettings(
            n_sources, contrast, half_life, mixing, lookahead, gaps, highpass, fixed, separator
        )
        super().__init__(settings, self._create_matrix_processor, self._create_room_processor)
        self.drop = drop
        self.is_configured = False

    def _create_matrix_processor(self, input_info: StreamInfo) -> SeparationProcessor:
        matrix = self.settings.create_matrix_processor(input_info)
        return matrix if self.drop is None else SourceRemover(matrix, self.drop)

    def _create_room_processor(self, input_info: StreamInfo) -> RoomProcessor:
        select_dropped = None if self.drop is None else self._get_dropped_tracks
        return self.settings.create_room_processor(input_info, select_dropped)

    def _get_dropped_tracks(self, _track_count: int) -> Sequence[int]:
        return self.drop or ()

    @property
    def _active(self) -> SeparationProcessor:
        if not self._processors:
            raise NotFittedError("no samples have been seen; pass this as the state of separate")
        return super()._active

    @property
    def separator(self) -> Separator | RoomSeparator:
        if self.settings.separator and not self._processors:
            return self.settings.separator
        return super().separator

    @property
    def diagnostics_(self) -> tuple[Diagnosis, ...]:
        """The diagnosis of each output."""
        return tuple(self.separator.diagnostics_)

    @property
    def problems_(self) -> list[str]:
        """Sentences on why outputs are not separated. Empty if all are."""
        return list(self.separator.problems_)

    @property
    def speaking_(self) -> tuple[bool, ...]:
        """Whether a talker is speaking in each output now. All False for a matrix."""
        if not self.is_configured:
            return ()
        return getattr(self.separator, "speaking_", (False,) * self.output_info.channel_count)

    def configure_stream(self, input_info: StreamInfo) -> StreamInfo:
        output_info = super().configure_stream(input_info)
        self.is_configured = True
        return output_info

    def analyze_blocks(self, open_blocks: OpenBlocks) -> None:
        """Call `analyze_recording` for the stream of `open_blocks`, unless separation has begun."""
        if not self.is_configured and (first := next(iter(open_blocks()), None)) is not None:
            self.analyze_recording(describe_stream(first), open_blocks)

    def preview(self, blocks: Iterable[ArrayLike]) -> None:
        """Analyze a recording before it is separated, so that each talker in a room gets a track.

        Parameters
        ----------
        blocks : iterable of Block or of array-like of shape (samples, channels)
            The whole recording. Reading stops once the mixing is known to be instantaneous.
        """
        open_blocks: OpenBlocks = partial(iter_blocks, blocks)
        if isinstance(blocks, Iterator):
            open_blocks = partial(self._replay_blocks, iter_blocks(blocks), BlockQueue())
        self.analyze_blocks(open_blocks)

    def _replay_blocks(self, remaining: Iterator[Block], recent: BlockQueue) -> Iterator[Block]:
        """Read an iterator again, from the recent blocks that detection has consumed."""
        if self.mixing == "instant":  # Without `fixed`, the matrix does without its first pass.
            raise InputError(
                "blocks is an iterator, but a fixed matrix is fitted in several passes"
            )
        yield from list(recent.blocks)
        for block in remaining:
            recent.pop_blocks(get_default_lookahead(block.data.shape[-1]))
            recent.append_block(block)
            yield block
