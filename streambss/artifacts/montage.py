"""What the names, sensor types and positions of channels say about the sensors.

Positions are unit vectors: x points right, y to the front (Fpz) and z up (Cz).
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

from streambss.block import Array, ChannelInfo

# The rows of the 10-05 system, numbered from Fp to I in steps of 10% of the nasion-inion arc.
ROW_INDICES = {
    **{"fp": 0, "afp": 0.5, "af": 1, "aff": 1.5, "f": 2, "ffc": 2.5, "fft": 2.5, "fc": 3, "ft": 3},
    **{"fcc": 3.5, "ftt": 3.5, "c": 4, "t": 4, "ccp": 4.5, "ttp": 4.5, "cp": 5, "tp": 5},
    **{"cpp": 5.5, "tpp": 5.5, "p": 6, "ppo": 6.5, "po": 7, "poo": 7.5, "o": 8, "oi": 8.5, "i": 9},
}
LABEL_ALIASES = {"t3": "t7", "t4": "t8", "t5": "p7", "t6": "p8"}
EAR_ALIASES = {"a1": "t9", "a2": "t10", "m1": "tp9", "m2": "tp10"}
_LABEL = rf"(?:(?:{'|'.join(ROW_INDICES)})(?:z|\d{{1,2}}h?)|[am][12])(?![a-z\d])"
# As in "Fp1.", "EEG FP1-REF" and the bipolar "Fp1-F7".
NAME_PATTERN = re.compile(rf"(?:eeg[ _:-]*)?({_LABEL})(?: ?- ?({_LABEL}))?")
# Sensors that measure no electric or magnetic activity of the body.
AUXILIARY_PATTERN = re.compile(
    r"(?<![a-z])(?:acc|gyr|resp|temp(?!or)|spo2|sao2|pleth|ppg|gsr|eda\b|flow|airflow|press|pho)"
)
HEAD_SENSOR_TYPES = {"", "eeg", "mag", "grad", "csd", "ecog", "seeg", "dbs"}
BODY_SENSOR_TYPES = HEAD_SENSOR_TYPES | {"ecg", "eog", "emg", "bio", "misc"}
# Fewer digitised positions do not determine the centre of the head reliably.
MIN_SPHERE_FIT_POSITIONS = 8


class Montage:
    """The channels that are analysed: the stream's, followed by carried reference columns.

    Parameters
    ----------
    channels : sequence of ChannelInfo
    data_count : int
        How many of `channels` are columns of `Block.data`.
    is_sound : bool
        The channels are microphones.

    Attributes
    ----------
    names : list of str
    labels : dict of int to str
        The 10-05 label, in lower case, of each referential EEG channel that has one.
    sensor_types : ndarray of str, shape (channels,)
    positions : ndarray of shape (channels, 3)
        Of the EEG electrodes, with NaN where it is unknown.
    is_writable : ndarray of bool, shape (channels,)
        Cleaning may change the channel.
    is_body, is_head : ndarray of bool, shape (channels,)
        The channel may be a biopotential; it is also writable and may be on the head.
    is_located, is_referential : ndarray of bool, shape (channels,)
        The position is known; the channel is also not a bipolar derivation.
    """

    def __init__(
        self, channels: Sequence[ChannelInfo], data_count: int, is_sound: bool = False
    ) -> None:
        self.names = [
            channel.name.rstrip(". ") or f"channel {index + 1}"
            for index, channel in enumerate(channels)
        ]
        self.sensor_types = np.array([_infer_sensor_type(channel) for channel in channels])
        is_data = np.arange(len(channels)) < data_count
        is_signal = is_data & [channel.role == "signal" for channel in channels]
        # In a recording of ECG leads alone, those are the signals.
        self.is_writable = is_signal if is_signal.any() else is_data
        self.is_body = np.isin(self.sensor_types, list(BODY_SENSOR_TYPES)) & (not is_sound)
        self.is_head = self.is_writable & self.is_body
        self.is_head &= np.isin(self.sensor_types, list(HEAD_SENSOR_TYPES))
        is_eeg = self.is_head & np.isin(self.sensor_types, ["", "eeg"])
        self.positions = _project_to_sphere(channels, is_eeg)
        self._cathode_positions = np.full_like(self.positions, np.nan)
        self.labels: dict[int, str] = {}
        for index, (label, cathode_label) in _parse_labels(self.names).items():
            if is_eeg[index]:
                self.positions[index] = compute_label_position(label)
                if cathode_label:
                    self._cathode_positions[index] = compute_label_position(cathode_label)
                else:
                    self.labels[index] = label
        # Beside referential channels, a few bipolar ones would not share their common offset.
        is_bipolar = np.isfinite(self._cathode_positions[:, 0])
        if is_bipolar.sum() < len(self.labels):
            self.positions[is_bipolar] = np.nan
        self.is_located = np.isfinite(self.positions[:, 0])
        self.is_referential = self.is_located & np.isnan(self._cathode_positions[:, 0])

    def find_channels(self, sensor_type: str) -> list[int]:
        """Return the indices of the channels of `sensor_type`."""
        return list(np.flatnonzero(self.sensor_types == sensor_type).tolist())

    def sample_field(self, compute_potential: Callable[[Array], Array]) -> Array:
        """Return what each located channel measures of a potential, a function of position."""
        anodes = compute_potential(self.positions[self.is_located])
        cathodes = compute_potential(self._cathode_positions[self.is_located])
        return np.asarray(anodes - np.nan_to_num(cathodes))

    def compute_type_scales(self, variances: Array) -> Array:
        """Return, for each channel, the RMS of all channels of its sensor type."""
        return compute_type_scales(self.sensor_types.tolist(), variances)


def compute_type_scales(sensor_types: Sequence[str], variances: Array) -> Array:
    """Return the divisors, of shape (channels,), that give each sensor type unit mean variance."""
    _, groups = np.unique(sensor_types, return_inverse=True)
    scales = np.sqrt(np.bincount(groups, variances) / np.bincount(groups))[groups]
    return np.where(scales > 0, scales, 1.0)


def compute_angles(positions: Array, direction: Sequence[float]) -> Array:
    """Return the angle in degrees between each of `positions` and `direction`."""
    cosines = positions @ direction / np.linalg.norm(direction)
    return np.asarray(np.degrees(np.arccos(cosines.clip(-1, 1))))


def compute_label_position(label: str) -> Array:
    """Return the position of a 10-05 label on a sphere whose equator passes through Fpz and T7."""
    label = (LABEL_ALIASES | EAR_ALIASES).get(label, label)
    row_name = label.rstrip("zh0123456789")
    row, column = ROW_INDICES[row_name], label.removeprefix(row_name)
    midline = _rotate_from_front(0, 22.5 * row)
    if column == "z":
        return midline
    number = int(column.removesuffix("h"))
    side = -1 if number % 2 else 1
    # Columns 7 and 8 lie on the equator, as do Fp1, Fp2, O1 and O2.
    fraction = ((number + 1) // 2 - 0.5 * column.endswith("h")) / 4
    azimuth = side * 18 * (min(row, 8) + 1)
    if fraction >= 1 or not 0 < row < 8:
        return _rotate_from_front(azimuth, -90 * max(fraction - 1, 0) - 22.5 * max(row - 8, 0))
    lateral = _rotate_from_front(azimuth, 0)
    arc = np.arccos(midline @ lateral)
    position = np.sin((1 - fraction) * arc) * midline + np.sin(fraction * arc) * lateral
    return np.asarray(position / np.sin(arc))


def _rotate_from_front(azimuth_degrees: float, elevation_degrees: float) -> Array:
    azimuth, elevation = np.radians([azimuth_degrees, elevation_degrees])
    radius = np.cos(elevation)
    return np.array([radius * np.sin(azimuth), radius * np.cos(azimuth), np.sin(elevation)])


def _infer_sensor_type(channel: ChannelInfo) -> str:
    """Return the sensor type. Formats without types make every channel "" or "eeg"."""
    name = channel.name.lower()
    if channel.sensor_type in ("", "eeg", "misc") and AUXILIARY_PATTERN.search(name):
        return "auxiliary"
    return "emg" if channel.sensor_type in ("", "eeg") and "emg" in name else channel.sensor_type


def _parse_labels(names: Sequence[str]) -> dict[int, tuple[str, str | None]]:
    """Return the 10-05 label of each name that has one, and that of a bipolar channel's cathode."""
    labels = {}
    for index, name in enumerate(names):
        if match := NAME_PATTERN.match(name.strip().lower()):
            label, cathode_label = match.groups()
            is_ear_referenced = cathode_label in EAR_ALIASES and label not in EAR_ALIASES
            labels[index] = label, None if is_ear_referenced else cathode_label
    # Caps that are numbered A1 to H32 use some of the same labels for other positions.
    is_numbered = any(int(re.sub(r"\D", "", label) or 0) > 10 for label, _ in labels.values())
    has_only_ears = all(label in EAR_ALIASES for label, _ in labels.values())
    return {} if is_numbered or has_only_ears else labels


def _project_to_sphere(channels: Sequence[ChannelInfo], is_eeg: Array) -> Array:
    """Return the directions of the digitised EEG positions from the centre of their sphere."""
    positions = np.array([channel.position or (np.nan,) * 3 for channel in channels])
    positions[~is_eeg] = np.nan
    known = np.unique(positions[np.isfinite(positions[:, 0])], axis=0)
    if len(known) < MIN_SPHERE_FIT_POSITIONS:
        return np.full_like(positions, np.nan)
    design = np.column_stack([2 * known, np.ones(len(known))])
    positions -= np.linalg.lstsq(design, np.vecdot(known, known))[0][:3]
    return np.asarray(positions / np.linalg.norm(positions, axis=1, keepdims=True))
