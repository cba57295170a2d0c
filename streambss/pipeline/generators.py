"""The public generators that run a whole `Separation`."""

import operator
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypedDict, Unpack

from numpy.typing import ArrayLike

from streambss._util.closing import ClosingIterator
from streambss.block import Block, Gaps, check_iterable
from streambss.errors import InputError
from streambss.matrix.separator import Separator
from streambss.pipeline.driver import (
    ProgressCallback,
    SeparationDriver,
    StreamOverrides,
    report_progress,
)
from streambss.pipeline.separation import Separation
from streambss.pipeline.settings import Contrast, MixingOption
from streambss.room.separator import RoomSeparator
from streambss.stages.stage import HalfLife, check_state_settings
from streambss.stages.whitener import SourceCount

if TYPE_CHECKING:
    from streambss.pipeline.asynchronous import AsyncClosingIterator

type State = Separation | Separator | RoomSeparator | None


class SeparationOptions(TypedDict, total=False):
    """The keyword arguments of `separate` that the other generators pass on."""

    n_sources: SourceCount
    contrast: Contrast
    half_life: HalfLife
    mixing: MixingOption
    lookahead: int | None
    gaps: Gaps | None
    highpass: float | None
    fixed: bool


def separate(
    blocks: Iterable[ArrayLike],
    n_sources: SourceCount = None,
    contrast: Contrast = "auto",
    half_life: HalfLife = "auto",
    *,
    samplerate: float | None = None,
    channel_names: Sequence[str] | None = None,
    mixing: MixingOption = "auto",
    lookahead: int | None = None,
    gaps: Gaps | None = None,
    highpass: float | None = None,
    fixed: bool = False,
    state: State = None,
    progress: ProgressCallback | None = None,
) -> ClosingIterator[Block]:
    """Yield the sources of a stream, with the defaults of the command.

    Parameters
    ----------
    blocks : iterable of Block or of array-like of shape (samples, channels)
    n_sources, contrast, half_life, highpass
        As for `Separator`.
    samplerate : float, optional
        In hertz, in place of that of the blocks. A room cannot be detected without one.
    channel_names : sequence of str, optional
        In place of those of the blocks.
    mixing : {"auto", "instant", "room"}
        One matrix, or filters for delays and reverberation. "auto" detects it from the signal, for
        audio and for any rate from 8 kHz, unless an option that only a matrix has is set.
    lookahead : int, optional
        The samples that may be buffered so that the start is separated too. The default is a
        bounded length for files, and 0 otherwise. Unless it is 0, a file of a room is read twice.
    gaps : {"raise", "keep", "impute"}, optional
        As for `Separator`. The default is that of the input.
    fixed : bool
        Apply `state` without learning. With no `state`, fit the whole of a file or a list first.
    state : Separation, Separator or RoomSeparator, optional
        The object to learn in, which outlives the generator. It has its own settings, and a
        conflicting argument raises an `InputError`.
    progress : callable, optional
        Called after each block with the pass ("Analyzing" or "Separating"), the samples done, and
        their total or None.

    Returns
    -------
    iterator of Block of shape (samples, sources)
        Time-aligned with the input. Closing it, directly or as a context manager, closes `blocks`.
    """
    separation = _create_separation(
        state,
        n_sources=n_sources,
        contrast=contrast,
        half_life=half_life,
        mixing=mixing,
        lookahead=lookahead,
        gaps=gaps,
        highpass=highpass,
        fixed=fixed,
    )
    return _start_generator(
        blocks, separation, StreamOverrides(samplerate, channel_names), progress
    )


def remove_sources(
    blocks: Iterable[ArrayLike],
    drop: Iterable[int] | int,
    *,
    samplerate: float | None = None,
    channel_names: Sequence[str] | None = None,
    state: Separator | RoomSeparator | None = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[SeparationOptions],
) -> ClosingIterator[Block]:
    """Yield a stream's channels minus some of its sources, causally.

    Parameters
    ----------
    blocks : iterable of Block or of array-like of shape (samples, channels)
    drop : int or iterable of int
        The indices of the sources, or of a room's tracks, to subtract.
    state : Separator or RoomSeparator, optional
        It defines which source has which index, and keeps learning unless ``fixed=True``. Without
        it, the indices are those of ``separate(blocks, lookahead=0)``.
    samplerate, channel_names, progress, **options
        As for `separate`, except that there is no `lookahead`.

    Returns
    -------
    iterator of Block of shape (samples, channels)
        With the input's `start` indices, channel names and carried columns.
    """
    if options.get("lookahead"):
        raise InputError("remove_sources is causal, so it takes no lookahead")
    if isinstance(state, Separation):
        raise InputError("state is a Separation; expected its separator attribute")
    try:
        indices = [
            operator.index(index) for index in (drop if isinstance(drop, Iterable) else [drop])
        ]
    except TypeError:
        raise InputError(
            f"drop is {drop!r}; expected source indices. artifacts.remove takes artefact names"
        ) from None
    options["lookahead"] = 0
    separation = _create_separation(state, indices, **options)
    return _start_generator(
        blocks, separation, StreamOverrides(samplerate, channel_names), progress
    )


def separate_async(
    blocks: AsyncIterable[ArrayLike] | Iterable[ArrayLike],
    n_sources: SourceCount = None,
    contrast: Contrast = "auto",
    half_life: HalfLife = "auto",
    *,
    samplerate: float | None = None,
    channel_names: Sequence[str] | None = None,
    mixing: MixingOption = "auto",
    lookahead: int | None = None,
    gaps: Gaps | None = None,
    highpass: float | None = None,
    fixed: bool = False,
    state: State = None,
) -> AsyncClosingIterator:
    """`separate` for ``async for``. The work runs on a thread, so the event loop is not blocked.

    Parameters
    ----------
    blocks : async iterable or iterable, of Block or of array-like of shape (samples, channels)
        An ordinary iterable, such as a microphone, is read on the same thread.
    n_sources, contrast, half_life, samplerate, channel_names, mixing, lookahead, gaps, highpass, \
fixed, state
        As for `separate`.

    Returns
    -------
    async iterator of Block of shape (samples, sources)
        `aclose`, the end of an ``async with`` block, or cancellation waits for the block in
        progress, closes `blocks`, and ends the thread. `state` keeps what it has learned.
    """
    from streambss.pipeline.asynchronous import AsyncClosingIterator  # This imports asyncio.

    separation = _create_separation(
        state,
        n_sources=n_sources,
        contrast=contrast,
        half_life=half_life,
        mixing=mixing,
        lookahead=lookahead,
        gaps=gaps,
        highpass=highpass,
        fixed=fixed,
    )
    if not isinstance(blocks, AsyncIterable):
        check_iterable(blocks)
    driver = SeparationDriver(separation, StreamOverrides(samplerate, channel_names))
    return AsyncClosingIterator(blocks, driver)


def _create_separation(
    state: State, drop: Sequence[int] | None = None, **options: Unpack[SeparationOptions]
) -> Separation:
    if isinstance(state, Separation):
        # False is the default of `fixed`, which like None conflicts with nothing.
        check_state_settings(
            {**options, "fixed": options.get("fixed") or None}, vars(state.settings)
        )
        return state
    if not isinstance(state, Separator | RoomSeparator | None):
        raise InputError(
            f"state is a {type(state).__name__}; expected a Separation, a Separator or a "
            "RoomSeparator. load_model opens a model file"
        )
    if options.get("gaps") is None and isinstance(state, Separator) and state.gaps != "raise":
        options["gaps"] = state.gaps
    return Separation(**options, separator=state, drop=drop)


def _start_generator(
    source: Iterable[ArrayLike],
    separation: Separation,
    overrides: StreamOverrides,
    progress: ProgressCallback | None,
) -> ClosingIterator[Block]:
    check_iterable(source)
    if not (progress is None or callable(progress)):
        raise InputError(f"progress is {progress!r}; expected a function of (pass, done, total)")
    driver = SeparationDriver(separation, overrides)
    driver.prepare_device(source)
    return ClosingIterator(_generate_blocks(source, driver, progress), source)


def _generate_blocks(
    source: Iterable[ArrayLike], driver: SeparationDriver, progress: ProgressCallback | None
) -> Iterator[Block]:
    driver.analyze_source(source, progress)
    blocks: Iterator[Block] = map(driver.wrap_item, source)
    if progress:
        blocks = report_progress(blocks, "Separating", source, progress)
    for block in blocks:
        yield from driver.push_block(block)
    yield from driver.flush_blocks()
    driver.warn_problems()
