"""The physical units of channels, and conversion between them."""

import edfio
import mne
import numpy as np
import pytest

import streambss
from streambss._util.units import compute_conversion_factor


@pytest.mark.parametrize(
    ("source_unit", "target_unit", "expected"),
    [
        ("uV", "V", 1e-6),
        ("V", "\N{MICRO SIGN}V", 1e6),
        ("microvolts", "mV", 1e-3),
        ("UV ", "\N{GREEK SMALL LETTER MU}V", 1),
        ("fT/cm", "T/m", 1e-13),
        ("", "V", None),
        ("uV", "a.u.", None),
    ],
)
def test_conversion_factor(source_unit, target_unit, expected):
    assert compute_conversion_factor(source_unit, target_unit) == pytest.approx(expected, abs=0)


def test_different_quantities_are_not_convertible():
    with pytest.raises(streambss.InputError, match="uV cannot be converted to fT"):
        compute_conversion_factor("uV", "fT")


def test_edf_units_reach_channel_info(tmp_path):
    samples = np.random.default_rng(0).normal(size=(3, 200))
    signals = [
        edfio.EdfSignal(values, 100, label=f"C{index}", physical_dimension=unit)
        for index, (values, unit) in enumerate(zip(samples, ["uV", "mV", ""], strict=True))
    ]
    edfio.Edf(signals).write(tmp_path / "in.edf")
    channels = streambss.read(tmp_path / "in.edf").origin.channels
    assert [channel.unit for channel in channels] == ["uV", "mV", ""]


def test_mne_units_and_types_reach_channel_info():
    info = mne.create_info(5, 100, ["eeg", "mag", "grad", "stim", "misc"])
    origin = streambss.read(mne.io.RawArray(np.zeros((5, 10)), info, verbose="error")).origin
    assert [
        (channel.sensor_type, channel.unit) for channel in origin.channels + origin.carried
    ] == [
        ("eeg", "V"),
        ("mag", "T"),
        ("grad", "T/m"),
        ("stim", ""),
        ("misc", ""),
    ]
