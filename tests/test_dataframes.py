"""DataFrames wherever arrays are accepted."""

import numpy as np
import pandas as pd
import pytest

import streambss as bss
from streambss.metrics import si_sdr

RNG = np.random.default_rng(0)
SOURCES = RNG.laplace(size=(6000, 3))
FRAME = pd.DataFrame(SOURCES @ [[1, 0.5, 0.2], [0.7, -1, 0.3], [-0.2, 0.4, 0.9]], columns=[*"abc"])
SECONDS = np.arange(len(FRAME)) / 250
DATES = pd.date_range("2020", periods=len(FRAME), freq="4ms")


def split_frame(frame):
    return [frame.iloc[start : start + 1000] for start in range(0, len(frame), 1000)]


def test_stream_of_frames_is_matched_by_name_and_carries_dates_and_text():
    frames = split_frame(FRAME.convert_dtypes().assign(time=DATES, note="ok", t=SECONDS))
    frames[3] = frames[3][["c", "time", "a", "note", "b", "t"]]
    blocks = list(bss.separate(frames))
    expected = bss.Separator().process(FRAME.to_numpy())
    np.testing.assert_allclose(np.concatenate(blocks), expected, atol=1e-9)
    assert blocks[3].carried[0].tolist() == [DATES[3000], "ok", 12]


def test_stream_frame_without_a_channel_is_rejected_by_name():
    with pytest.raises(bss.InputError, match=r"expected exactly one named each of \['b'\]"):
        list(bss.separate([FRAME, FRAME.rename(columns={"b": "x"})]))


def test_inspect_and_clean_read_a_frame(tmp_path):
    frame = FRAME.assign(seconds=SECONDS)
    separator = bss.inspect(frame)
    assert separator.channel_names == ("a", "b", "c")
    assert si_sdr(SOURCES, separator.transform(FRAME)).min() > 25
    bss.clean(frame, tmp_path / "out.csv", drop=[])
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), frame)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_separator_matches_columns_by_name_and_reads_nullable_types(method):
    separator = getattr(bss.Separator(), method)(FRAME.convert_dtypes())
    reordered, samples = FRAME[[*"cab"]].assign(time=DATES), FRAME.to_numpy()
    assert separator.channel_names == ("a", "b", "c")
    assert si_sdr(SOURCES, separator.transform(reordered)).min() > 20
    np.testing.assert_allclose(separator.clean(reordered, [0]), separator.clean(samples, [0]))
    assert si_sdr(SOURCES, separator.process(reordered)).min() > 20


@pytest.mark.parametrize("column", [SECONDS, DATES, "ok"], ids=["seconds", "dates", "text"])
@pytest.mark.parametrize("method", ["fit", "process"])
def test_separator_rejects_a_non_signal_column_by_name(method, column):
    with pytest.raises(bss.InputError, match=r"the column 'extra' .* expected a signal"):
        getattr(bss.Separator(), method)(FRAME.assign(extra=column))
