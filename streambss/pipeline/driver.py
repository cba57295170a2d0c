"""Running a `Separation` on the items of a user's stream, for the sync and async generators."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from numpy.typing import ArrayLike

from streambss.block import Block, BlockSequencer, iter_blocks
from streambss.diagnostics import warn_problems
from streambss.errors import InputError
from streambss.io.checks import check_samplerate
from streambss.pipeline.separation import Separation
from streambss.pipeline.warmup import warm_up_jit
from streambss.processor import describe_stream

#: Called with the name of a pass, the amount of it that is done, and its total if that is known.
type ProgressCallback = Callable[[str, int, int | None], None]


@dataclass(frozen=True)
class StreamOverrides:
    """Metadata that the user gives in place of that of the blocks."""

    samplerate: float | None = None
    channel_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_samplerate(self.samplerate)
        names = self.channel_names
        if isinstance(names, str) or not all(isinstance(name, str) for name in names or ()):
            raise InputError(f"channel_names is {names!r}; expected a sequence of strings")

    def apply_to(self, block: Block) -> Block:
        if self.samplerate is not None:
            block = replace(block, samplerate=self.samplerate)
        if self.channel_names is not None:
            block = replace(block, channel_names=tuple(self.channel_names))
        return block


def report_progress(
    blocks: Iterable[Block], pass_name: str, source: object, progress: ProgressCallback
) -> Iterator[Block]:
    """Yield `blocks`, and report after each how many samples of `source` have been consumed."""
    start = getattr(source, "start", 0) if hasattr(source, "end") else 0
    for block in blocks:
        yield block
        end = getattr(source, "end", None)
        progress(pass_name, block.start + len(block) - start, end and end - start)


class SeparationDriver:
    """Configures `separation` from the first item of a stream, and pushes the items through it."""

    def __init__(self, separation: Separation, overrides: StreamOverrides) -> None:
        self._separation, self._overrides = separation, overrides
        separator = separation.settings.separator
        self._sequencer = BlockSequencer(separator.channel_names if separator else None)

    def prepare_device(self, source: object) -> None:
        """Compile the kernels before a live source opens, so that no samples are lost meanwhile."""
        if hasattr(source, "template") and not self._separation.is_configured:
            input_info = describe_stream(self._overrides.apply_to(source.template))
            self._separation.configure_stream(input_info)
            warm_up_jit(self._separation.settings, input_info)

    def analyze_source(
        self, source: Iterable[ArrayLike], progress: ProgressCallback | None
    ) -> None:
        """Make the analysis pass, if `source` can be read again and the settings need one."""
        settings = self._separation.settings
        is_rereadable = getattr(
            source, "rereadable", settings.fixed and isinstance(source, Sequence)
        )
        if is_rereadable and (settings.fixed or settings.lookahead != 0):
            self._separation.analyze_blocks(partial(self._open_blocks, source, progress))

    def _open_blocks(
        self, source: Iterable[ArrayLike], progress: ProgressCallback | None
    ) -> Iterator[Block]:
        blocks = map(self._overrides.apply_to, iter_blocks(source))
        return report_progress(blocks, "Analyzing", source, progress) if progress else blocks

    def wrap_item(self, item: ArrayLike) -> Block:
        return self._overrides.apply_to(self._sequencer.wrap_item(item))

    def push_block(self, block: Block) -> list[Block]:
        if not self._separation.is_configured:
            self._separation.configure_stream(describe_stream(block))
        return self._separation.push_block(block)

    def flush_blocks(self) -> list[Block]:
        return self._separation.flush_blocks() if self._separation.is_configured else []

    def warn_problems(self) -> None:
        if self._separation.is_configured:
            warn_problems(self._separation.problems_)
