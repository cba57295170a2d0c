"""Reading and writing EDF and BDF, checked against pyedflib and MNE."""

import re
from dataclasses import replace
from datetime import datetime

import mne
import numpy as np
import pyedflib
import pytest

import streambss as bss
from streambss.io.formats import edf_file
from tests.support.io_helpers import NOISE, read_all_samples

pytestmark = pytest.mark.filterwarnings("error::streambss.errors.InputWarning")


def read_with_edflib(path):
    """Return the signals, signal headers, file header and annotations that pyedflib reads."""
    with pyedflib.EdfReader(str(path)) as file:
        signals = [file.readSignal(index) for index in range(file.signals_in_file)]
        annotations = [list(field) for field in file.readAnnotations()]
        return signals, file.getSignalHeaders(), file.getHeader(), annotations


@pytest.fixture(params=["edf", "bdf"])
def sleep_file(request, tmp_path, monkeypatch):
    """A file of several windows: two leads with a status channel between, and a slow channel."""
    monkeypatch.setattr(edf_file, "WINDOW_VALUE_COUNT", 2000)
    path = tmp_path / f"night.{request.param}"
    headers = pyedflib.highlevel.make_signal_headers(["Fp1.", "Status", "Oz", "Breath"])
    for header, rate in zip(headers, [250, 250, 250, 10], strict=True):
        header["sample_frequency"] = rate
    headers[1] |= {"physical_min": -32768, "physical_max": 32767}
    signals = [NOISE[:, 0] * 300, np.arange(20_000.0) % 7, NOISE[:, 1] * 300, NOISE[:800, 2] * 9]
    header = pyedflib.highlevel.make_header(startdate=datetime(2021, 3, 4, 5, 6, 7))
    header["annotations"] = [[1.5, 2.0, "lights off"], [70.25, -1, "réveil"]]
    pyedflib.highlevel.write_edf(
        str(path), [signal.astype(float) for signal in signals], headers, header
    )
    return path


@pytest.mark.parametrize(
    "name, pick",
    [("eeg/S001R01.edf", None), ("formats/test_utf8.edf", None), ("formats/test_generator.bdf", 2)],
)
def test_public_files_match_edflib_and_copy_byte_for_byte(data, tmp_path, name, pick):
    signals = read_with_edflib(data / name)[0]
    expected = np.transpose(signals if pick is None else [signals[pick]])
    np.testing.assert_allclose(read_all_samples(data / name, pick=pick), expected, atol=1e-9)
    (copy,) = bss.write(tmp_path / name[-8:], bss.read(data / name, pick=pick, carry_unpicked=True))
    assert copy.read_bytes() == (data / name).read_bytes()


def test_mixed_rates_need_a_pick(data):
    with pytest.raises(bss.InputError, match=r"1000 Hz: \['sine 5Hz'\].*--pick"):
        bss.read(data / "formats/test_generator.bdf")


def test_unfinished_biosemi_file(data, tmp_path):
    path = data / "formats/test.bdf"
    with pytest.warns(RuntimeWarning, match="Number of records"):
        expected = mne.io.read_raw_bdf(path).get_data().T
    block = bss.read(path).section(0, 10**6)
    np.testing.assert_allclose(block.data, expected[:, :16] * 1e6, atol=1e-6)
    np.testing.assert_array_equal(block.carried[:, 0].astype(int) % (1 << 17), expected[:, 16])
    (copy,) = bss.write(tmp_path / "copy.bdf", block)
    assert copy.read_bytes() == path.read_bytes().replace(b"-1      ", b"60      ", 1)


def test_cleaned_copy_keeps_metadata_and_widens_only_clipping_ranges(sleep_file, tmp_path):
    recording = bss.read(sleep_file, pick=["oz", "fp1"], carry_unpicked=True, block_size=999)
    assert (recording.channel_names, recording.carried_names) == (("Oz", "Fp1."), ("Status",))
    cleaned = (replace(block, data=block.data * [5, 0.5]) for block in recording)
    (path,) = bss.write(tmp_path / f"clean{sleep_file.suffix}", cleaned, kind="channels")
    before = read_with_edflib(sleep_file)
    after = read_with_edflib(path)
    for old, new, factor in zip(before[0], after[0], [0.5, 1, 5, 1], strict=True):
        np.testing.assert_allclose(new, old * factor, atol=0 if factor == 1 else 0.012)
    assert [old == new for old, new in zip(before[1], after[1], strict=True)] == [1, 1, 0, 1]
    assert before[2:] == after[2:]
    assert after[3][2] == ["lights off", "réveil"]


def test_sources_keep_status_start_and_annotations(sleep_file, tmp_path):
    block = bss.read(sleep_file, pick=[0, 1]).section(0, 10**6)
    sources = block.data * [0.01, 1]
    separated = replace(block, data=sources, unmixing=np.eye(2), channel_names=None)
    (path,) = bss.write(tmp_path / f"sources{sleep_file.suffix}", separated)
    before = read_with_edflib(sleep_file)
    after = read_with_edflib(path)
    assert [header["label"] for header in after[1]] == ["Status", "source 1", "source 2"]
    np.testing.assert_array_equal(after[0][0], before[0][1])
    assert (np.abs(np.transpose(after[0][1:]) - sources) < np.ptp(sources, axis=0) / 1e5).all()
    assert before[2:] == after[2:]


def test_other_format_keeps_labels_units_status_start_and_annotations(sleep_file, tmp_path):
    converted = tmp_path / ("other.bdf" if sleep_file.suffix == ".edf" else "other.edf")
    bss.write(converted, bss.read(sleep_file, pick=[0, 1]))
    before = read_with_edflib(sleep_file)
    after = read_with_edflib(converted)
    np.testing.assert_allclose(after[0], before[0][:3], atol=0.003)
    assert (after[1][0]["label"], after[1][0]["dimension"]) == ("Fp1.", "uV")
    assert before[2:] == after[2:]


def test_excerpt_moves_start_time_and_annotations(sleep_file, tmp_path):
    (path,) = bss.write(
        tmp_path / f"part{sleep_file.suffix}", bss.read(sleep_file, pick=[1, 0], start=125)
    )
    with pyedflib.EdfReader(str(path)) as file:
        # The subsecond is in units of 100 ns.
        assert (file.starttime_second, file.starttime_subsecond) == (7, 5_000_000)
    assert read_with_edflib(path)[3] == [[1, 69.75], [2, 0], ["lights off", "réveil"]]
    assert bss.read(path).channel_names == ("Oz", "Fp1.")
    np.testing.assert_array_equal(
        read_all_samples(path), read_all_samples(sleep_file, pick=[1, 0])[125:]
    )


@pytest.mark.parametrize("scale", [1e-12, 3e-5, 1, 1e12])
@pytest.mark.parametrize(
    "rate, row_count", [(250, 2501), (256, 1000), (44_100, 8820), (0.5, 33), (333.33, 10_000)]
)
def test_new_file_has_full_resolution_at_any_scale_and_keeps_length(
    tmp_path, scale, rate, row_count
):
    values = NOISE[:row_count].astype(float) * scale
    (path,) = bss.write(tmp_path / "a.edf", values, samplerate=rate)
    signals, headers, *_ = read_with_edflib(path)
    np.testing.assert_allclose(np.transpose(signals), values, atol=scale * 0.55 / 65535)
    assert headers[0]["sample_frequency"] == pytest.approx(rate)


def test_gaps_padding_and_long_labels_warn(tmp_path):
    values = NOISE[:257].copy()
    values[5] = np.nan
    with pytest.warns(bss.InputWarning) as caught:
        bss.write(tmp_path / "a.edf", bss.Block(values, 0, 256, ("a", "b", "c" * 20)))
    assert len(caught) == 3
    expected = np.nan_to_num(values[[*range(257), 256]])
    np.testing.assert_allclose(read_all_samples(tmp_path / "a.edf"), expected, atol=1e-5)


def test_truncated_file_is_read_with_warning(sleep_file):
    expected = read_all_samples(sleep_file, pick=[0, 1])
    sleep_file.write_bytes(sleep_file.read_bytes()[:-100])
    with pytest.warns(bss.InputWarning, match="250 are missing"):
        np.testing.assert_array_equal(read_all_samples(sleep_file, pick=[0, 1]), expected[:-250])


def write_with_edflib(path, labels, signals, **header):
    headers = pyedflib.highlevel.make_signal_headers(labels, sample_frequency=250, **header)
    pyedflib.highlevel.write_edf(str(path), np.ascontiguousarray(signals, float), headers)
    return path


def test_companions_are_classified_by_content_and_copied_unchanged(tmp_path):
    row_indices = np.arange(20_000)
    companions = [row_indices % 128, (row_indices % 700 < 5) * 100, 90 - row_indices // 9000]
    path = write_with_edflib(
        tmp_path / "a.edf", [*"ab", "Seq", "DC3", "Cell"], [*NOISE.T[:2] * 99, *companions]
    )
    recording = bss.read(path)
    assert [(companion.name, companion.reason) for companion in recording.companions] == [
        ("Seq", "counter"),
        ("DC3", "marker"),
        ("Cell", "slow level"),
    ]
    halved = replace(block := recording.section(0, 10**6), data=block.data / 2)
    for name, tolerance in (("b.edf", 0), ("b.bdf", 1e-4)):
        after = read_with_edflib(*bss.write(tmp_path / name, halved, kind="channels"))[0]
        np.testing.assert_allclose(after[2:], read_with_edflib(path)[0][2:], atol=tolerance, rtol=0)


def test_nul_padded_header_is_read(sleep_file):
    expected = read_all_samples(sleep_file, pick=[0, 1])
    content = sleep_file.read_bytes()
    header_size = int(content[184:192])
    sleep_file.write_bytes(
        re.sub(rb"(?<= ) | (?= )", b"\0", content[:header_size]) + content[header_size:]
    )
    np.testing.assert_array_equal(read_all_samples(sleep_file, pick=["Fp1", "Oz"]), expected)


def test_samples_outside_declared_range_are_preserved(tmp_path):
    path = write_with_edflib(tmp_path / "a.edf", [*"abc"], NOISE.T * 300)
    path.write_bytes(path.read_bytes().replace(b"32767   ", b"2047    ", 3))
    (copy,) = bss.write(tmp_path / "copy.edf", bss.read(path), kind="channels")
    assert read_all_samples(path).max() > 200
    assert copy.read_bytes() == path.read_bytes()


def test_discontinuity_is_preserved(tmp_path, monkeypatch):
    monkeypatch.setattr(edf_file, "WINDOW_VALUE_COUNT", 2000)
    path = write_discontinuous_file(tmp_path / "a.edf")
    content = path.read_bytes()
    with pytest.warns(bss.InputWarning, match="1 break, the first of 12 s after 12,500"):
        recording = bss.read(path)
        block = recording.section(0, 10**6)
        assert bss.write(tmp_path / "copy.edf", block)[0].read_bytes() == content
        sources = replace(block, unmixing=np.eye(3), channel_names=None)
        for name in ("out.edf", "out.bdf"):
            assert bss.read(*bss.write(tmp_path / name, sources)).breaks == ((12_500, 12),)
    times = np.loadtxt(*bss.write(tmp_path / "out.csv", sources), delimiter=",", skiprows=1)[:, 0]
    np.testing.assert_allclose(times, np.arange(20_000) / 250 + 12 * (np.arange(20_000) >= 12_500))


def write_discontinuous_file(path):
    """Write 80 s with a break of 12 s after 50 s, and an annotation 10 s after the break."""
    header = pyedflib.highlevel.make_header(startdate=datetime(2021, 3, 4, 5, 6, 7))
    header["annotations"] = [[72, 1, "late"]]
    headers = pyedflib.highlevel.make_signal_headers([*"abc"], sample_frequency=250)
    pyedflib.highlevel.write_edf(str(path), (NOISE.T * 300).astype(float, "C"), headers, header)
    content = path.read_bytes().replace(b"EDF+C", b"EDF+D")
    for second in reversed(range(50, 80)):
        content = content.replace(b"+%d\x14\x14" % second, b"+%d\x14\x14" % (second + 12))
    path.write_bytes(content)
    return path


def read_discontinuous(path, **options):
    with pytest.warns(bss.InputWarning, match="is discontinuous"):
        return bss.read(path, **options)


def test_excerpt_keeps_a_break_that_falls_between_records(tmp_path):
    path = write_discontinuous_file(tmp_path / "a.edf")
    (excerpt,) = bss.write(tmp_path / "b.edf", read_discontinuous(path, start=2600))
    assert read_discontinuous(excerpt).breaks == ((9900, 12),)
    # Onsets count from the whole second before the first sample, which is 10 s into the input.
    assert b"+62.000000\x151.000000\x14late" in excerpt.read_bytes()
    (excerpt,) = bss.write(tmp_path / "c.edf", read_discontinuous(path, start=13_000))
    assert read_with_edflib(excerpt)[2]["startdate"] == datetime(2021, 3, 4, 5, 7, 11)
    assert read_with_edflib(excerpt)[3] == [[8], [1], ["late"]]


@pytest.mark.parametrize("name", ["b.edf", "b_raw.fif"])
def test_break_that_cannot_be_held_is_annotated_and_reported(tmp_path, name):
    path = write_discontinuous_file(tmp_path / "a.edf")
    with pytest.warns(bss.InputWarning, match="breaks.*12 s after 12,497 samples"):
        bss.write(tmp_path / name, read_discontinuous(path, start=3, stop=19_003))
    annotations = mne.io.read_raw(tmp_path / name).annotations
    assert list(annotations.description) == ["BAD boundary", "late"]
    np.testing.assert_allclose(annotations.onset, [49.988, 59.988], atol=1e-5)


@pytest.mark.parametrize("name", ["b.edf", "b.bdf"])
def test_signals_at_other_rates_are_kept_in_either_format(sleep_file, tmp_path, name):
    bss.write(tmp_path / name, bss.read(sleep_file, pick=[0, 1], carry_unpicked=True))
    before, after = read_with_edflib(sleep_file), read_with_edflib(tmp_path / name)
    assert after[1][3]["sample_frequency"] == 10
    np.testing.assert_allclose(after[0][3], before[0][3], atol=0.004)


def test_fif_names_the_signals_at_other_rates(sleep_file, tmp_path):
    with pytest.warns(bss.InputWarning, match=r"left out.*\['Breath'\]"):
        bss.write(tmp_path / "b.fif", bss.read(sleep_file, pick=[0, 1], carry_unpicked=True))


@pytest.mark.parametrize("rate, channel_count", [(48_000, 3), (2048, 256), (500, 1024)])
def test_records_fit_the_recommended_size(tmp_path, rate, channel_count):
    values = np.resize(NOISE, (rate, channel_count))
    (path,) = bss.write(tmp_path / "a.bdf", values, samplerate=rate)
    assert 6144 < sum(bss.read(path).origin.header.metadata.signal_bytes) <= 61_440
    np.testing.assert_allclose(read_all_samples(path), values, atol=1e-6)
