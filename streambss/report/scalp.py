"""Scalp maps, drawn by MNE, where the sensors' positions are known or their names are standard."""

import io
from importlib.util import find_spec
from typing import Any

import numpy as np

from streambss.artifacts.montage import Montage
from streambss.block import Array
from streambss.errors import import_optional
from streambss.io.formats.mne_reader import MneMetadata
from streambss.processor import StreamInfo

# With fewer sensors, a map would be mostly interpolation.
MIN_SENSOR_COUNT = 8
# Pixels across a map: twice its size on the page, for dense screens. It is interpolated on fewer.
IMAGE_PIXELS, GRID_POINTS = 192, 48


def draw_scalp_maps(info: StreamInfo, weights: Array) -> list[bytes] | None:
    """Return a PNG for each row of `weights`, or None if the channels have no known positions."""
    montage = Montage(info.channels, info.channel_count)
    position_count = sum(channel.position is not None for channel in info.channels)
    if max(position_count, len(montage.labels)) < MIN_SENSOR_COUNT or not find_spec("mne"):
        return None
    mne = import_optional("mne", "mne")
    with mne.use_log_level("error"):
        located = _locate_by_position(mne, info) or _locate_by_name(mne, montage)
        return located and [_draw_topography(mne, located[1], row[located[0]]) for row in weights]


def _locate_by_position(mne: Any, info: StreamInfo) -> tuple[list[int], Any] | None:
    """Return the channels of the commonest type that have positions, and their `Info`."""
    # Planar gradiometers come in pairs at one position, so magnetometers make the better map.
    groups = [
        {
            index: channel.position
            for index, channel in enumerate(info.channels)
            if channel.position and channel.sensor_type == sensor_type
        }
        for sensor_type in ("eeg", "mag")
    ]
    positions = max(groups, key=len)
    metadata = getattr(info.header, "metadata", None)
    is_distinct = len(set(positions.values())) >= max(len(positions), MIN_SENSOR_COUNT)
    if not (is_distinct and isinstance(metadata, MneMetadata)):
        return None
    columns = [info.header.channels[index] for index in positions]
    return list(positions), mne.pick_info(metadata.info, columns)


def _locate_by_name(mne: Any, montage: Montage) -> tuple[list[int], Any] | None:
    """Return the channels that have distinct 10-05 labels, and their `Info`."""
    template = mne.channels.make_standard_montage("colin27_1005")
    spellings = {name.lower(): name for name in template.ch_names}
    labels = {k: spellings[label] for k, label in montage.labels.items() if label in spellings}
    positions = template.get_positions()["ch_pos"]
    distinct_count = len({tuple(positions[name]) for name in labels.values()})
    if distinct_count < max(len(labels), MIN_SENSOR_COUNT):
        return None
    return list(labels), mne.create_info(list(labels.values()), 1, "eeg").set_montage(template)


def _draw_topography(mne: Any, info: Any, values: Array) -> bytes:
    figure = import_optional("matplotlib.figure", "report").Figure(figsize=(1, 1))
    limit = np.abs(values).max() or 1
    mne.viz.plot_topomap(
        values,
        info,
        axes=figure.add_axes((0.02, 0.02, 0.96, 0.96)),
        cmap="RdBu_r",
        vlim=(-limit, limit),
        res=GRID_POINTS,
        sensors=False,
        contours=0,
        show=False,
    )
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=IMAGE_PIXELS, metadata={"Software": None})
    return image.getvalue()
