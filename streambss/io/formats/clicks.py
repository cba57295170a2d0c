"""Click detection, so that isolated outliers do not determine the gain of an audio file."""

from collections.abc import Iterator, Sequence

import numpy as np

from streambss.block import Array

# Peaks are measured per frame. One frame covers about one click and its ringing.
FRAME_SAMPLES = 64
# The frame peaks of a real signal are spread continuously. A click exceeds all of them by more than
# this ratio.
MIN_CLICK_RATIO = 2.0
# The number of frames with clicks is at most this fraction of the non-silent frames, or this count
# if it is larger.
MAX_CLICK_FRACTION = 0.01
MIN_CLICK_FRAME_LIMIT = 4
# Number of largest frame peaks that are kept. It bounds memory and the number of clicks.
MAX_TRACKED_FRAMES = 1 << 16


def count_rows_above(threshold: float, streams: Sequence[Iterator[Array]]) -> int:
    """Count the rows in which a magnitude exceeds `threshold` in any of the aligned `streams`."""
    aligned = zip(*streams, strict=True)
    return sum(
        len(np.unique(np.nonzero(np.abs(np.hstack(chunks)) > threshold)[0])) for chunks in aligned
    )


def measure_signal_peak(streams: Sequence[Iterator[Array]]) -> float:
    """Return the largest magnitude in the aligned `streams`, excluding clicks.

    Every chunk but the last must hold a multiple of `FRAME_SAMPLES` rows.
    """
    largest_peaks = np.empty(0)
    active_frame_count = 0
    for chunks in zip(*streams, strict=True):
        starts = np.arange(0, chunks[0].size, FRAME_SAMPLES * chunks[0].shape[1])
        frame_peaks = np.max(
            [np.maximum.reduceat(np.abs(chunk).ravel(), starts) for chunk in chunks], axis=0
        )
        active_frame_count += int(np.count_nonzero(frame_peaks))
        largest_peaks = np.concatenate([largest_peaks, frame_peaks[frame_peaks > 0]])
        if len(largest_peaks) > 2 * MAX_TRACKED_FRAMES:
            largest_peaks = np.partition(largest_peaks, -MAX_TRACKED_FRAMES)[-MAX_TRACKED_FRAMES:]
    max_click_count = min(
        max(MIN_CLICK_FRAME_LIMIT, int(MAX_CLICK_FRACTION * active_frame_count)),
        active_frame_count // 4,
        MAX_TRACKED_FRAMES - 1,
    )
    ranked = np.sort(largest_peaks)[::-1][: max_click_count + 1]
    jump_indices = np.flatnonzero(ranked[:-1] > MIN_CLICK_RATIO * ranked[1:])
    return float(ranked[jump_indices[-1] + 1] if len(jump_indices) else ranked.max(initial=0))
