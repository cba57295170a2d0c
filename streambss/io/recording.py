"""A file or pipe as an iterable of blocks."""

from collections.abc import Generator, Iterator, Sequence
from numbers import Integral

import numpy as np

from streambss._util.closing import Closeable, GeneratorSet
from streambss.block import (
    MAX_CHANNELS,
    Block,
    ChannelInfo,
    Origin,
    concatenate_blocks,
    describe_channel,
)
from streambss.errors import InputError
from streambss.io.reader import ColumnIndices, FormatReader, Header
from streambss.io.timeline import Timeline

ChannelPick = str | int | Sequence[str | int] | None

# Values (samples times columns) in a block of the default size. Such a block fits the CPU cache,
# and is long enough that the Python overhead per block is negligible.
BLOCK_VALUE_COUNT = 1 << 17


class Recording(Closeable):
    """An iterable of the blocks of a file or pipe, as returned by `read`.

    It can be pickled, unless it reads a pipe. As a context manager, it closes its open iterators.

    Attributes
    ----------
    length : int or None
        The number of samples. If the format does not declare it, None until the end has been read.
    channels : int
        The number of columns of `Block.data`.
    channel_names : tuple of str, or None
    samplerate : float or None
        In hertz.
    origin : Origin
        The `Block.origin` of every block.
    carried_names : tuple of str
        The names of the columns of `Block.carried`.
    companions : list of Companion
        The columns that are not signals, each with its `column`, `name` and `reason`.
    breaks : tuple of (int, float)
        For each discontinuity, the index of the sample after it and the missing time in seconds.
    paths : tuple of Path
        The input files; empty for standard input.
    rereadable : bool
        Whether it can be iterated more than once. False for a pipe.
    seekable : bool
        Whether reading can start at any sample. If False, earlier samples are read and discarded.
    start, stop : int, and int or None
        The range of sample indices that iteration yields. A `stop` of None is the end.
    block_size : int
        The maximum number of samples in a block.
    """

    def __init__(
        self,
        reader: FormatReader,
        *,
        pick: ChannelPick,
        carry_unpicked: bool,
        block_size: int | None,
        start: int,
        samplerate: float | None,
        stop: int | None = None,
    ) -> None:
        channels = _resolve_pick(reader, pick)
        if len(channels) > MAX_CHANNELS:
            raise InputError(
                f"{len(channels):,} channels is past the limit of {MAX_CHANNELS}; pick fewer, "
                "or transpose the file if it has one row for each channel"
            )
        carry_candidates = range(reader.column_count) if carry_unpicked else reader.companions
        candidates = tuple(index for index in carry_candidates if index not in channels)
        carried = reader.select_columns(channels, candidates)
        companions = {
            index: reason for index, reason in reader.companions.items() if index not in channels
        }
        names = reader.names
        self._reader = reader
        self._was_iterated = False
        picked = set(() if pick is None else channels)
        column_infos = tuple(
            _describe_column(reader, index, is_picked=index in picked)
            for index in range(reader.column_count)
        )
        timeline = Timeline(
            reader.samplerate or samplerate,
            reader.length,
            reader.start_time,
            reader.annotations,
            reader.breaks,
        )
        self._header = Header(
            paths=reader.paths,
            names=names,
            channels=channels,
            carried=carried,
            companions=companions,
            metadata=reader.metadata,
            carries_unpicked=carry_unpicked,
            column_infos=column_infos,
            timeline=timeline,
            subject=reader.subject,
            uncarried=tuple(sorted(set(candidates) - set(carried))),
        )
        self.length = reader.length
        self.paths = reader.paths
        self.rereadable = reader.rereadable
        self.seekable = reader.seekable
        self.channels = len(channels)
        self.channel_names = names and tuple(names[index] for index in channels)
        self.carried_names = tuple(map(self._header.get_column_name, carried))
        self.companions = self._header.list_companions()
        self.breaks = reader.breaks
        self.samplerate = samplerate or reader.samplerate
        self.start, self.stop = start, stop
        self._iterators = GeneratorSet()
        self.block_size = block_size or max(1, BLOCK_VALUE_COUNT // reader.column_count)
        self.origin = Origin(
            is_audio=reader.is_audio,
            is_recorded=True,
            gaps="raise" if reader.is_audio else "keep",
            header=self._header,
            channels=tuple(column_infos[index] for index in channels),
            carried=tuple(column_infos[index] for index in carried),
        )

    def __iter__(self) -> Iterator[Block]:
        return self.blocks(self.start, self.stop)

    @property
    def end(self) -> int | None:
        """The index after the last sample that iteration yields, or None if it is not known yet."""
        return min((index for index in (self.stop, self.length) if index is not None), default=None)

    def close(self) -> None:
        """End the unfinished iterations, which closes their files."""
        self._iterators.close_generators()

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Block]:
        """Return an iterator of the blocks in a range of samples.

        Block boundaries do not depend on `start`, so a resumed job receives the same blocks as an
        uninterrupted one.

        Parameters
        ----------
        start : int, default 0
            The index of the first sample, counted from the beginning of the recording.
        stop : int, optional
            The index after the last sample. By default, the end of the recording.

        Returns
        -------
        iterator of Block
            Each has shape (at most `block_size`, `channels`).
        """
        if self._was_iterated and not self.rereadable:
            raise InputError("a pipe can be read only once; save it to a file first")
        self._was_iterated = True
        position = start - start % self.block_size if self.seekable else 0
        return self._iterators.track_generator(
            self._iter_range(start, stop, position, self.block_size)
        )

    def section(self, start: int, stop: int) -> Block:
        """Return a range of samples as one block.

        Parameters
        ----------
        start, stop : int
            As for `blocks`. A range that extends past the end is shortened.

        Returns
        -------
        Block of shape (samples, channels)
        """
        # Read the range as a single chunk, which saves a copy.
        if self.seekable and self.length and start < stop:
            blocks = list(self._iter_range(start, stop, start, min(stop, self.length) - start))
        else:
            blocks = list(self.blocks(start, stop))
        if not blocks:
            empty = np.empty((0, self.channels))
            return Block(empty, start, self.samplerate, self.channel_names, origin=self.origin)
        return concatenate_blocks(blocks)

    def _iter_range(
        self, start: int, stop: int | None, position: int, chunk_size: int
    ) -> Generator[Block]:
        """Yield the samples ``start:stop``, reading `chunk_size` at a time from `position`."""
        if self.length is not None and start >= self.length:
            return
        header = self._header
        for data, carried in self._reader.iter_chunks(
            header.channels, header.carried, position, chunk_size
        ):
            block = Block(
                data,
                position,
                self.samplerate,
                self.channel_names,
                carried=carried,
                origin=self.origin,
            )
            first_row = max(start - position, 0)
            stop_row = len(data) if stop is None else max(stop - position, 0)
            position += len(data)
            if first_row < min(stop_row, len(data)):
                yield (
                    block
                    if (first_row, stop_row) == (0, len(data))
                    else block.slice_rows(first_row, stop_row)
                )
            if stop is not None and position >= stop:
                return
        if self.length is None:
            self.length = position


def _describe_column(reader: FormatReader, index: int, *, is_picked: bool) -> ChannelInfo:
    return describe_channel(
        reader.names[index] if reader.names else "",
        sensor_type=reader.sensor_types[index] if reader.sensor_types else "",
        unit=reader.units[index] if reader.units else "",
        position=None if reader.positions is None else reader.positions[index],
        is_signal=index not in reader.companions,
        is_picked=is_picked,
    )


def find_name_indices(names: Sequence[str], requested: str) -> list[int]:
    """Return the indices at which `requested` occurs in `names`.

    If there is no exact match, case and padding with spaces or periods ("Fp1.") are ignored.
    """
    normalized = requested.strip(" .").casefold()
    matches = [
        index for index, name in enumerate(names) if name.strip(" .").casefold() == normalized
    ]
    return [index for index in matches if names[index] == requested] or matches


def _resolve_pick(reader: FormatReader, pick: ChannelPick) -> ColumnIndices:
    """Return the indices of the file's columns that `pick` selects."""
    signal_columns = tuple(
        index for index in range(reader.column_count) if index not in reader.companions
    )
    if pick is None:
        selected = signal_columns
    else:
        requested = [pick] if isinstance(pick, str | int | np.integer) else pick
        selected = tuple(_resolve_pick_item(reader, signal_columns, item) for item in requested)
    if not selected:
        raise InputError(f"there are no channels to read with pick={pick!r}; expected at least one")
    if len(set(selected)) < len(selected):
        raise InputError(f"pick={pick!r} selects a channel twice; pick each channel once")
    return selected


def _resolve_pick_item(reader: FormatReader, signal_columns: ColumnIndices, item: str | int) -> int:
    """Return the column index for one item of `pick`. An integer indexes `signal_columns`."""
    if isinstance(item, Integral):
        if not 0 <= int(item) < len(signal_columns):
            raise InputError(
                f"cannot pick channel {int(item) + 1} (index {item}): there are "
                f"{len(signal_columns)} channels"
            )
        return signal_columns[int(item)]
    # "column N" selects by position in the file, so that an unnamed column can be picked too.
    indices_by_alias = {f"column {index + 1}": index for index in range(reader.column_count)}
    if item in indices_by_alias and item not in (reader.names or ()):
        return indices_by_alias[str(item)]
    if reader.names is None or not isinstance(item, str):
        raise InputError(f"no channel is named {item!r}; pick these channels by number")
    if not (matches := find_name_indices(reader.names, item)):
        raise InputError(f"no channel is named {item!r}; expected one of {list(reader.names)}")
    if len(matches) > 1:
        raise InputError(f"{len(matches)} channels are named {item!r}; pick one by number")
    return matches[0]
