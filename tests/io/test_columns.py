"""Classification of columns as signals or companions."""

import numpy as np
import pytest
from scipy import signal

from streambss.io.columns import find_companions

pytestmark = pytest.mark.filterwarnings("error")
ROWS = np.arange(4000)
SOURCES = {
    "square": lambda rng: signal.square(ROWS / rng.uniform(5, 80)),
    "sawtooth": lambda rng: signal.sawtooth(ROWS / rng.uniform(5, 80)),
    "spikes": lambda rng: 8.0 * (rng.random(len(ROWS)) < 0.01),
    "symbols": lambda rng: np.repeat(rng.choice([-1.0, 1], len(ROWS)), rng.choice([1, 10]))[ROWS],
    "sine": lambda rng: np.sin(ROWS / rng.uniform(3, 300)),
    "noise": lambda rng: rng.laplace(size=len(ROWS)),
    "drift": lambda rng: ROWS / 100 + rng.laplace(size=len(ROWS)),
}
COMPANIONS = {
    "counter": [ROWS, ROWS % 4, ROWS % 256, ROWS // 2 % 100, 255 - ROWS % 256, ROWS // 300],
    "clock": [ROWS / 250, 1e9 + ROWS // 12 / 20 + ROWS * 1e-5, ROWS / 100 + np.sin(ROWS**2) / 50],
    "marker": [
        ROWS % 300 == 7,
        (ROWS % 97 == 0) * (ROWS % 31),
        ROWS // 64 % 2,
        np.sin(ROWS**2) > 0,
    ],
    "slow level": [
        np.sin(ROWS // 25 * 7.0),
        np.sin(ROWS // 4 * 7.0),
        90 - ROWS // 1500,
        np.sin(ROWS // 2 * 7.0),
        np.sin(ROWS) * (ROWS % 5 == 0),
    ],
    "constant": [ROWS * 0 + 192],
    "mostly empty": [np.where(ROWS % 2, np.nan, np.sin(ROWS)), ROWS * np.nan],
}


def make_mixture(rng, kinds):
    sources = np.column_stack([SOURCES[kind](rng) for kind in kinds])
    return sources @ (rng.uniform(0.4, 1, (len(kinds),) * 2) + np.eye(len(kinds)))


@pytest.mark.parametrize("reason", COMPANIONS)
def test_companion_is_classified_without_names(reason):
    rng = np.random.default_rng(0)
    for column in COMPANIONS[reason]:
        values = np.column_stack([make_mixture(rng, ["noise", "sine", "square"]), column])
        assert find_companions([values], None) == {3: reason}
        assert find_companions(np.split(values, 4)[::3], None).keys() == {3}


@pytest.mark.parametrize("integers", [False, True])
def test_random_mixtures_are_signals_beside_counter_and_marker(integers):
    rng = np.random.default_rng(1)
    for _ in range(60):
        kinds = rng.choice(list(SOURCES), rng.integers(2, 5))
        values = make_mixture(rng, kinds)
        values = np.rint(values * 200) if integers else values
        companions = find_companions([np.column_stack([ROWS % 256, ROWS % 333 == 9, values])], None)
        assert companions.keys() == {0, 1}, kinds


@pytest.mark.parametrize("kind", ["square", "sawtooth", "spikes", "symbols"])
def test_isolated_source_is_a_signal_if_mixed_into_other_channels(kind):
    rng = np.random.default_rng(2)
    sources = np.column_stack([SOURCES[name](rng) for name in (kind, "noise", "sine")])
    assert find_companions([sources @ np.triu(np.ones((3, 3)))], None) == {}
    assert find_companions([sources], None).keys() == {0}


def test_evoked_response_does_not_make_marker_a_signal():
    rng, marker = np.random.default_rng(3), 1.0 * (ROWS % 200 == 0)
    response = 9 * np.convolve(marker, np.hanning(60))[ROWS, None]
    values = np.column_stack([make_mixture(rng, ["noise"] * 3) + response, marker])
    assert find_companions([values], None) == {3: "marker"}
    # With an artefact in the very same sample, only its name can tell.
    values[:, :3] += 30 * marker[:, None]
    assert find_companions([values], ["a", "b", "c", "Trigger"]) == {3: "marker"}


def test_phase_locked_hum_does_not_make_marker_a_signal():
    hum = np.sin(2 * np.pi * ROWS[:, None] / 256 * [50, 10, 1] + 1)
    values = np.column_stack([hum @ np.tri(3), ROWS // 128 % 2, 2 * ROWS % 256])
    assert find_companions([values], None) == {3: "marker", 4: "counter"}


def test_names_decide_only_ambiguous_columns():
    rng = np.random.default_rng(4)
    values = make_mixture(rng, ["noise"] * 4)
    assert find_companions([values], ["T", "Marker 1", "Sample", "Status"]) == {}
    analogue = 5 * (ROWS % 200 < 20) + 0.01 * values[:, 0]
    assert find_companions([np.c_[values, analogue]], [*"abcd", "TRIG"]) == {4: "marker"}
    quality = np.c_[values, rng.integers(0, 999, len(ROWS))]
    assert find_companions([quality], [*"abcd", "Contact quality"]) == {4: "slow level"}
    assert find_companions([values[:0]], [*"abc", "Status"]) == {3: "marker"}


def test_dead_and_late_sensors_remain_channels():
    values = make_mixture(np.random.default_rng(5), ["noise"] * 5)
    values[:, [1, 4]], values[:3000, 2], values[:3500, 0] = 7, np.nan, 0
    assert find_companions([values], ["E1", "E2", "E3", "E4", "E5"]) == {}
    assert find_companions([values], None) == {4: "constant"}
    assert find_companions([values * 0], None) == {}
