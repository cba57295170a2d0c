"""The onset weights against their equation, and the reservoir of segments."""

import numpy as np
import pytest
from scipy import ndimage

from streambss.room import onsets
from streambss.room.frame_reservoir import MAX_SEGMENTS, FrameReservoir


def test_onset_weight_is_power_above_recent_power_and_noise_floor():
    rng = np.random.default_rng(0)
    power = rng.exponential(size=(8, 128)) ** 4
    recent_power, floor_history = rng.random((2, 2, 128))
    smoothed = ndimage.uniform_filter1d(power, 3)
    averages = [recent_power[0]]
    for previous in recent_power[1], *smoothed[:-1]:
        averages.append(averages[-1] + onsets.RECENT_POWER_RATE * (previous - averages[-1]))
    latest_floor = ndimage.uniform_filter1d(smoothed.reshape(2, 4, -1).mean(axis=1), 3).min(axis=0)
    expected_floor = np.minimum(latest_floor, floor_history[0])
    threshold = onsets.RECENT_POWER_FACTOR * np.array(averages[:-1])
    threshold += onsets.NOISE_FLOOR_FACTOR * expected_floor
    expected_weights = (1 - threshold / power).clip(0) * (np.arange(128) >= onsets.MIN_BIN_INDEX)

    weights, floor = onsets._compute_weights(power, np.zeros(8, bool), recent_power, floor_history)
    np.testing.assert_allclose(weights, expected_weights, atol=1e-6)
    np.testing.assert_allclose(floor, expected_floor)
    np.testing.assert_allclose(recent_power, [averages[-1], smoothed[-1]])
    np.testing.assert_allclose(floor_history[1], latest_floor)


@pytest.mark.parametrize("segment_count", [3, 64, 65, 5000])
def test_reservoir_is_bounded_and_spans_whole_recording(segment_count):
    reservoir = FrameReservoir()
    for index in range(segment_count):
        reservoir.add_segment(index)
    retained = list(reservoir.segments.values())
    assert min(segment_count, MAX_SEGMENTS // 2) <= len(retained) <= MAX_SEGMENTS
    assert (retained[0], retained[-1]) == (0, pytest.approx(segment_count - 1, rel=0.13))
