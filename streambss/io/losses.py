"""Warnings that name the parts of the input that an output's format cannot hold."""

from streambss.io.columns import CLOCK, CONSTANT, COUNTER
from streambss.io.encoder import Encoder, MetadataKind
from streambss.io.reader import Subject

#: The classification of a channel that the input marks as bad.
MARKED_BAD = "marked bad"
# Companion columns of these classes hold no information beyond the samples and the sample rate.
REDUNDANT_COMPANION_REASONS = (CLOCK, COUNTER, CONSTANT)


def describe_losses(encoder: Encoder, row_count: int) -> list[str]:
    """Return the warnings for the output of `encoder`, which has `row_count` rows.

    Separated sources are not a copy of the input, so only a change to their timing is reported.
    """
    layout, header = encoder.layout, encoder.layout.header
    is_copy = layout.kind == "channels" or (layout.kind == "auto" and layout.is_copy)
    if header is None or not (is_copy or header.timeline.breaks):
        return []
    timeline = layout.crop_timeline(row_count)
    messages = []
    if timeline.breaks and not encoder.keeps_breaks(timeline):
        index, seconds = timeline.breaks[0]
        messages.append(
            f"this {layout.format.upper()} cannot hold the input's breaks, so the samples on "
            f"either side are joined ({len(timeline.breaks):,} in all, the first of {seconds:g} s "
            f"after {index:,} samples); write a table to keep their times"
        )
    if not is_copy:
        return messages
    infos = map(layout.get_column_info, encoder.columns)
    is_present: dict[MetadataKind, object] = {
        "annotations": timeline.annotations,
        "start time": timeline.start_time,
        "subject": header.subject != Subject(),
        "sensor positions": any(info.position for info in infos),
        "bad channel marks": MARKED_BAD in header.companions.values(),
    }
    if lost := [
        kind for kind in is_present if is_present[kind] and kind not in encoder.kept_metadata
    ]:
        messages.append(
            f"{layout.format.upper()} cannot hold the input's {', '.join(lost)}; write FIF to keep "
            "them"
        )
    left_out = {*header.companions, *header.uncarried} - {*encoder.list_copied_columns(row_count)}
    left_out -= {column.input_index for column in encoder.columns}
    if names := [
        header.get_column_name(index)
        for index in sorted(left_out)
        if header.companions.get(index) not in REDUNDANT_COMPANION_REASONS
    ]:
        messages.append(
            f"these columns are left out; write the whole input in its own format to keep them: "
            f"{names}"
        )
    return messages
