"""Givens sweeps for the max-abs criterion, and the running trackers of each output's extremes.

`sweep_max_abs` is Algorithm 1 of "Exploring Bounded Component Analysis Using an l-infinity Norm
Criterion", for its eq. 8. Angles stay within (-pi/4, pi/4]: the cost has period pi/2, so a wider
search would only swap and negate outputs.

A running maximum becomes invalid when the unmixing matrix changes. The trackers therefore keep the
extreme samples themselves, in input coordinates, and project them through the current matrix.
"""

import numpy as np

from streambss._kernels.jit import jit_kernel
from streambss.block import Array

# The angle is searched on a grid of this many steps each way, which then shrinks around the best.
ANGLE_GRID_STEPS = 8
MAX_SWEEPS = 12
# Samples tracked for each side of each output: enough to fit a face in 60 dimensions.
TRACKED_SAMPLES = 256
# Wide input tracks fewer samples, so that all sides together hold at most this many values.
MAX_TRACKED_VALUES = 1 << 20
# The signs that turn the lower and the upper side of an output into a maximum.
SIDE_SIGNS = np.array([-1.0, 1.0])


@jit_kernel
def rotate_rows(rows: Array, i: int, j: int, angle: float) -> None:
    """Apply a Givens rotation to rows `i` and `j`, in place."""
    cos, sin = rows.dtype.type(np.cos(angle)), rows.dtype.type(np.sin(angle))
    first, second = rows[i], rows[j]
    for t in range(len(first)):
        a, b = first[t], second[t]
        first[t], second[t] = cos * a + sin * b, cos * b - sin * a


@jit_kernel
def _sum_ranges(first: Array, second: Array, angle: float, extremes: Array) -> float:
    """Return the sum of the rotated pair's ranges. `extremes` gets the four extremes' indices."""
    cos, sin = np.cos(angle), np.sin(angle)
    max_a = max_b = -np.inf
    min_a = min_b = np.inf
    for t in range(len(first)):
        a, b = cos * first[t] + sin * second[t], cos * second[t] - sin * first[t]
        if a > max_a:
            max_a, extremes[0] = a, t
        if a < min_a:
            min_a, extremes[1] = a, t
        if b > max_b:
            max_b, extremes[2] = b, t
        if b < min_b:
            min_b, extremes[3] = b, t
    return float(max_a - min_a + max_b - min_b)


@jit_kernel
def _find_best_angle(first: Array, second: Array) -> float:
    """Return the angle that minimizes the sum of ranges, or 0 if none improves it.

    Only the convex hull matters, so this is a cutting-plane method: search on the extremes found so
    far, evaluate the result on all samples, and repeat until that finds no new extreme.
    """
    round_count = 16
    hull, extremes = np.empty((2, 4 * round_count)), np.zeros(4, np.int64)
    angle = best_angle = 0.0
    bound, best = -np.inf, np.inf
    for round_index in range(round_count):
        cost = _sum_ranges(first, second, angle, extremes)
        if cost < best:
            best, best_angle = cost, angle
        if best <= bound * (1 + 1e-9):
            break
        for k in range(4):
            hull[0, 4 * round_index + k], hull[1, 4 * round_index + k] = (
                first[extremes[k]],
                second[extremes[k]],
            )
        known_first, known_second = hull[0, : 4 * round_index + 4], hull[1, : 4 * round_index + 4]
        angle, step = best_angle, np.pi / 4 / ANGLE_GRID_STEPS
        centre, bound = 0.0, best
        for _ in range(6):
            for k in range(1 - ANGLE_GRID_STEPS, ANGLE_GRID_STEPS + 1):
                trial = centre + k * step
                cost = _sum_ranges(known_first, known_second, trial, extremes)
                if cost < bound and abs(trial) <= np.pi / 4:
                    bound, angle = cost, trial
            centre, step = angle, step / ANGLE_GRID_STEPS
        if angle == best_angle:
            break
    return best_angle


@jit_kernel
def sweep_max_abs(outputs: Array, sweep_count: int) -> Array:
    """Rotate float64 (outputs, samples) in place to lower the sum of their max-abs values.

    Each output is centred on its mid-range. Return the rotation.
    """
    count = len(outputs)
    rotation = np.eye(count)
    for _ in range(sweep_count):
        largest = 0.0
        for i in range(count):
            for j in range(i + 1, count):
                angle = _find_best_angle(outputs[i], outputs[j])
                rotate_rows(outputs, i, j, angle)
                rotate_rows(rotation, i, j, angle)
                largest = max(largest, abs(angle))
        if largest < 1e-4:
            break
    return rotation


def get_tracker_depth(unmixing: Array) -> int:
    """Return the number of samples to track for each side of each output of `unmixing`."""
    return min(TRACKED_SAMPLES, max(2, MAX_TRACKED_VALUES // max(2 * unmixing.size, 1)))


def find_extreme_indices(outputs: Array, depth: int) -> Array:
    """Return the indices of each row's `depth` lowest and highest values, as (rows, 2, depth)."""
    order = np.argpartition(outputs, [depth - 1, -depth], axis=1)
    return np.stack([order[:, :depth], order[:, -depth:]], axis=1)


def select_extreme_samples(samples: Array, unmixing: Array, is_tracked: Array) -> Array:
    """Return the rows of (samples, channels) that are extreme on a tracked side, in their order.

    `is_tracked` is a mask of shape (outputs, 2), for the lower and the upper side.
    """
    if len(samples) <= (depth := get_tracker_depth(unmixing)):
        return samples
    rows = is_tracked.any(axis=1)
    indices = find_extreme_indices(unmixing[rows] @ (samples - samples[0]).T, depth)
    return samples[np.unique(indices[is_tracked[rows]])]
