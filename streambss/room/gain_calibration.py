"""Gains that compensate for microphones with a lower sensitivity or in other units."""

import numpy as np

from streambss.block import Array

# Levels are measured in this many frames of the segment.
FRAME_COUNT = 32
# A channel is active if its frame levels span this range.
MIN_DYNAMIC_RANGE_DB = 8.0
# The model tolerates a smaller gain mismatch without correction.
MIN_CORRECTION_DB = 6.0
# The largest level difference that is attributed to the distance from the talker.
MAX_PROXIMITY_DB = 15.0


def estimate_gains(samples: Array) -> Array | None:
    """Return a gain for each row of (channels, samples), or None if the signal is stationary.

    A low sensitivity lowers a channel's level in pauses too, whereas distance from the talker does
    not. An inactive channel may be dead or muted, and gets a gain of 1.
    """
    differences = np.diff(samples.astype(float))
    usable_length = differences.shape[1] // FRAME_COUNT * FRAME_COUNT
    power = differences[:, :usable_length].reshape(len(samples), FRAME_COUNT, -1).var(axis=2)
    levels_db = 10 * np.log10(power[:, power.any(axis=0)] + 1e-100)
    if not levels_db.size:
        return None
    floor_db, peak_db = np.quantile(levels_db, [0.05, 0.9], axis=1)
    is_active = peak_db - floor_db > MIN_DYNAMIC_RANGE_DB
    if not is_active.any():
        return None
    peak_deficit_db = peak_db[is_active].max() - peak_db
    floor_deficit_db = floor_db[is_active].max() - floor_db
    gains_db = np.clip(floor_deficit_db, peak_deficit_db - MAX_PROXIMITY_DB, peak_deficit_db)
    gains_db = np.where(is_active & (gains_db > MIN_CORRECTION_DB), gains_db, 0)
    return np.asarray(10 ** (gains_db / 20))
