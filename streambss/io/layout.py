"""Selection, order and names of the columns of an output file."""

from dataclasses import dataclass

from streambss.block import Block
from streambss.errors import InputError
from streambss.io.encoder import OutputColumn, OutputKind
from streambss.io.reader import Header


@dataclass(frozen=True)
class BlockSchema:
    """The properties that all blocks of an output share with the first. All are JSON values."""

    kind: OutputKind
    channel_count: int
    carried_count: int
    dtype: str
    samplerate: float | None
    channel_names: list[str] | None
    start: int

    @classmethod
    def from_block(cls, block: Block, kind: OutputKind, samplerate: float | None) -> BlockSchema:
        """Return the schema of `block`. `samplerate`, if given, overrides the block's."""
        rate = samplerate or block.samplerate
        return cls(
            resolve_kind(block, kind),
            block.data.shape[1],
            0 if block.carried is None else block.carried.shape[1],
            block.data.dtype.name,
            None if rate is None else float(rate),
            list(block.channel_names) if block.channel_names else None,
            int(block.start),
        )


def resolve_kind(block: Block, kind: OutputKind) -> OutputKind:
    """Return "sources" if `kind` is "auto" and `block` has an unmixing matrix, or else `kind`."""
    return "sources" if kind == "auto" and block.unmixing is not None else kind


def plan_columns(schema: BlockSchema, header: Header | None) -> tuple[OutputColumn, ...]:
    """Return the output's columns, in file order.

    If the blocks hold the input's channels, these are the input's columns in their original order.
    Otherwise they are the input's companion columns followed by the blocks' channels.
    """
    is_separated = schema.kind in ("sources", "talkers")
    prefix = "source" if is_separated else "channel"
    names = (schema.kind != "sources" and schema.channel_names) or [""] * schema.channel_count
    names = [name or f"{prefix} {index + 1}" for index, name in enumerate(names)]
    if len(names) != schema.channel_count:
        raise InputError(
            f"channel_names has {len(names)} entries; expected {schema.channel_count}, one for "
            "each channel"
        )
    new_columns = [OutputColumn(name, index) for index, name in enumerate(names)]
    if header is None or schema.carried_count not in (0, len(header.carried)):
        # With no matching header, the carried columns are a live stream's timestamps.
        time_columns = [
            OutputColumn(
                f"time {index + 1}" if index else "time", index, is_carried=True, is_companion=True
            )
            for index in range(schema.carried_count)
        ]
        return (*time_columns, *new_columns)
    carried = [
        OutputColumn(
            header.get_column_name(input_index),
            index,
            input_index,
            is_carried=True,
            is_companion=input_index in header.companions,
        )
        for index, input_index in enumerate(header.carried[: schema.carried_count])
    ]
    input_names = header.names and [header.names[input_index] for input_index in header.channels]
    if (
        is_separated
        or schema.channel_count != len(header.channels)
        or schema.channel_names != input_names
    ):
        return (*(column for column in carried if column.is_companion), *new_columns)
    input_columns = [
        OutputColumn(names[index], index, input_index)
        for index, input_index in enumerate(header.channels)
    ]
    # Channels keep the order of `pick`, unless the whole input file is being reassembled.
    file_indices = header.channels if header.carries_unpicked else sorted(header.channels)
    indexed_columns = [
        *zip(file_indices, input_columns, strict=True),
        *zip(header.carried, carried, strict=False),
    ]
    return tuple(column for _, column in sorted(indexed_columns, key=lambda pair: pair[0]))
