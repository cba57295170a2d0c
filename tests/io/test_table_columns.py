"""Tables whose names, axes, codes or fill values are easily mistaken for something else."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

import streambss as bss
from tests.support.io_helpers import read_all_samples, run_python
from tests.support.table_fixtures import ROW_COUNT, format_lines, make_eeg_signals, save_table

pytestmark = pytest.mark.filterwarnings("error")
ROWS = np.arange(ROW_COUNT)
SIGNALS = make_eeg_signals(np.random.default_rng(0), 3)
RNG = np.random.default_rng(1)
LED_STATES = 1 + ROWS % 2
CLASS_LABELS = RNG.integers(0, 12, ROW_COUNT)


def save_columns(directory, header, *columns, name="in.csv", delimiter=","):
    return save_table(
        directory, header + "".join(format_lines(*columns, delimiter=delimiter)), name
    )


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(
    "name, column, leakage",
    [
        ("Wavenumber", 9000 - np.cumsum(RNG.integers(1, 3, ROW_COUNT)), 0),
        ("Frequency", np.geomspace(1, 1000, ROW_COUNT).round(6), 0),
        ("Frame", 1 + ROWS // 20, 40),
        ("LedState", LED_STATES, 200),
        ("Flags", 2 ** (ROWS % 3), 200),
        ("digit", CLASS_LABELS, 50),
        ("dt", RNG.normal(0.004, 2e-4, ROW_COUNT).round(6), 0),
        ("sum", RNG.integers(0, 256, ROW_COUNT), 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_axis_counter_state_and_label_are_carried(tmp_path, name, column, leakage, is_named):
    signals = (SIGNALS + leakage * column[:, None]).round(2)
    path = save_columns(tmp_path, f"{name},a,b,c\n" * is_named, column, *signals.T)
    assert [companion.column for companion in bss.read(path).companions] == [1]
    np.testing.assert_array_equal(read_all_samples(path), signals)


@pytest.mark.parametrize("name", ["Denmark", "market_index", "prevention", "combatt", "update"])
def test_names_match_as_whole_words(tmp_path, name):
    independent = make_eeg_signals(np.random.default_rng(2), 4)[:, 3]
    path = save_columns(tmp_path, f"a,b,c,{name}\n", *SIGNALS.T, independent)
    assert bss.read(path).channel_names == ("a", "b", "c", name)


def test_weakly_mixed_positive_noise_is_a_signal(tmp_path):
    sources = np.random.default_rng(3).uniform(-1, 1, (ROW_COUNT, 3))
    values = sources @ (np.eye(3) + 0.1) + [9, 0, 0]
    assert not bss.read(save_columns(tmp_path, "a,b,c\n", *values.T)).companions


@pytest.mark.parametrize("fill_value", [99999, -9999, 88888, -999.25, 9999.99, 9.9e37])
@pytest.mark.parametrize(
    "rows", [slice(100, 900), slice(1777, 1778)], ids=["many", "not previewed"]
)
def test_fill_value_is_a_reported_gap_and_is_copied(tmp_path, monkeypatch, fill_value, rows):
    monkeypatch.setattr("streambss.io.formats.tabular.FIRST_SEGMENT_CELLS", 2000)
    monkeypatch.setattr("streambss.io.formats.tabular.SEGMENT_CELLS", 200)
    values, expected = SIGNALS / 4, SIGNALS / 4
    values[rows, 1], expected[rows, 1] = fill_value, np.nan
    path = save_columns(tmp_path, "t,a,b,c\n", ROWS / 100, *values.T)
    with pytest.warns(bss.InputWarning, match="fill value .* read as a gap"):
        block = bss.read(path).section(0, ROW_COUNT)
    np.testing.assert_array_equal(block.data, expected)
    (copy,) = bss.write(tmp_path / "copy.csv", replace(block, data=block.data + 1))
    copied = np.loadtxt(copy, delimiter=",", skiprows=1)[:, 1:]
    np.testing.assert_array_equal(copied, np.where(np.isnan(expected), values, values + 1))


def test_fill_value_within_the_range_is_found_by_its_frequency(tmp_path):
    values = (SIGNALS * 300.7).round(2)
    values[::20, 0] = -9999
    with pytest.warns(bss.InputWarning, match="fill value -9999"):
        samples = read_all_samples(save_columns(tmp_path, "", *values.T))
    assert np.isnan(samples).sum() == np.isnan(samples[::20, 0]).sum() == ROW_COUNT // 20


def test_measurements_and_codes_of_999_are_not_fill_values(tmp_path):
    values = np.rint(SIGNALS + 999)
    path = save_columns(tmp_path, "a,b,c,code\n", *values.T, 999 * (ROWS % 500 == 0))
    assert (values == 999).any()
    np.testing.assert_array_equal(read_all_samples(path), values)
    assert read_all_samples(path, pick=["a", "code"])[0, 1] == 999


@pytest.mark.parametrize(
    "preamble, delimiter, names, units, samplerate",
    [
        (" # GAIN 12 (see   manual) |\nNO   X   Y   Z   |\n", " ", ("X", "Y", "Z"), "", None),
        ("%Fs = 50\n%Other Columns = pressure given in bar\n", ",", None, "", 50),
        ("counts of the sensors\n", " ", None, "", None),
        ("Devices\n500\n,Plate,,Arm\nFrame,1,2,M\n,N,N,N\n", ",", ("1", "2", "M"), "N", None),
        ("n,x (mV),y (mV),z [mV]\n", ",", ("x (mV)", "y (mV)", "z [mV]"), "mV", None),
    ],
)
def test_names_come_from_the_header(tmp_path, preamble, delimiter, names, units, samplerate):
    recording = bss.read(save_columns(tmp_path, preamble, ROWS, *SIGNALS.T, delimiter=delimiter))
    assert (recording.channel_names, recording.samplerate) == (names, samplerate)
    assert [channel.unit for channel in recording.origin.channels] == [units] * 3
    np.testing.assert_array_equal(np.concatenate(list(recording)), SIGNALS)


def test_motion_capture_export_has_its_rate_and_one_table(tmp_path):
    preamble = "Devices,,,,\n1000,,,,\n,,Plate,,\nFrame,Sub Frame,1,2,3\n,,V,V,V\n"
    path = save_columns(tmp_path, preamble, 1 + ROWS // 10, ROWS % 10, *SIGNALS.T)
    recording = bss.read(path)
    assert (recording.samplerate, recording.carried_names) == (1000, ("Frame", "Sub Frame"))
    np.testing.assert_array_equal(read_all_samples(path), SIGNALS)
    path.write_text(path.read_text() + "\nTrajectories\nFrame,Sub Frame,X,Y,Z\n1,0,7.5,8.5,9.5\n")
    with pytest.raises(bss.InputError, match="line 3008: a second table"):
        read_all_samples(path)


def test_labview_settings_are_not_samples(tmp_path):
    preamble = (
        "Samples\t3000\t3000\t\nY_Unit_Label\tBar\tLux\t\nX0\t0\t0\t\nDelta_X\t0.01\t0.01\t\n"
    )
    preamble += "X_Value\tIn\tOut\tComment\n"
    path = save_columns(tmp_path, preamble, "", *SIGNALS.T[:2], name="a.lvm", delimiter="\t")
    recording = bss.read(path)
    assert [(c.name, c.unit) for c in recording.origin.channels] == [("In", "Bar"), ("Out", "Lux")]
    assert recording.samplerate == 100
    np.testing.assert_array_equal(read_all_samples(path), SIGNALS[:, :2])


@pytest.mark.parametrize("title, pole", [("", 0.9), ("TIMESERIES A, 100 sps, SLIST\n", 0)])
def test_wrapped_trace_is_rejected(tmp_path, title, pole):
    trace = signal.lfilter([1], [1, -pole], np.random.default_rng(4).normal(size=5 * ROW_COUNT))
    path = save_columns(tmp_path, title, *trace.reshape(-1, 5).T, delimiter="\t")
    with pytest.raises(bss.InputError, match="5 consecutive samples of one channel"):
        bss.read(path)


@pytest.mark.parametrize("header", ["", "shift,intensity\n"])
def test_files_are_joined_on_their_shared_axis(tmp_path, header):
    axis = np.linspace(400, 4000, ROW_COUNT).round(3)
    paths = [save_columns(tmp_path, header, axis, SIGNALS[:, k], name=f"s{k}.csv") for k in (0, 1)]
    assert bss.read(paths).channel_names == ("s0", "s1")
    (output,) = bss.write(tmp_path / "out.csv", bss.read(paths))
    np.testing.assert_array_equal(
        np.loadtxt(output, delimiter=",", skiprows=1), np.c_[axis, SIGNALS[:, :2]]
    )
    save_columns(tmp_path, header, axis + 1, SIGNALS[:, 1], name="s1.csv")
    with pytest.raises(bss.InputError, match=r"share their axis.*s1\.csv"):
        read_all_samples(paths)


@pytest.mark.parametrize("extension", ["npy", "csv"])
def test_spooled_files_equal_open_files(tmp_path, monkeypatch, extension):
    monkeypatch.setattr("streambss.io.multi_file.MAX_OPEN_FILES", 2)
    paths, expected = [tmp_path / f"{index}.{extension}" for index in range(3)], SIGNALS.copy()
    for path, column, length in zip(paths, SIGNALS.T, (ROW_COUNT, 1000, ROW_COUNT), strict=True):
        np.save(path, column[:length]) if extension == "npy" else np.savetxt(path, column[:length])
    expected[1000:, 1] = np.nan
    with pytest.warns(bss.InputWarning, match=f"1.{extension} is filled with gaps"):
        np.testing.assert_array_equal(
            read_all_samples(paths, block_size=7, start=30), expected[30:]
        )


def test_1024_files_are_read_with_256_descriptors(tmp_path):
    pytest.importorskip("resource")
    for index in range(1024):
        np.save(tmp_path / f"{index}.npy", np.full(300, index))
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); "
        f"paths = [f'{tmp_path}/{{index}}.npy' for index in range(1024)]; "
        "print((np.concatenate(list(bss.read(paths))) == np.arange(1024)).sum())"
    )
    assert int(run_python(code).stdout) == 300 * 1024


@pytest.mark.parametrize("block_size", [None, 1000, 777])
def test_pause_in_the_clock_is_a_break(tmp_path, block_size):
    times = (ROWS / 250 + 100 * (ROWS >= 2000)).round(3)
    recording = bss.read(
        save_columns(tmp_path, "time,a,b,c\n", times, *SIGNALS.T), block_size=block_size
    )
    for _ in range(2):
        assert sum(map(len, recording)) == ROW_COUNT
        assert list(recording.breaks) == [(2000, 100)]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_table_is_read_and_copied(tmp_path, suffix):
    plain = save_columns(tmp_path, "# title\nt,a,b,c\n", ROWS / 100, *SIGNALS.T)
    (compressed,) = bss.write(tmp_path / f"a.csv.{suffix}", bss.read(plain))
    assert compressed.stat().st_size < plain.stat().st_size / 2
    np.testing.assert_array_equal(read_all_samples(compressed), SIGNALS)
    assert bss.write(tmp_path / "b.csv", bss.read(compressed))[0].read_text() == plain.read_text()
    compressed.write_bytes(compressed.read_bytes()[:-100])
    with pytest.raises(bss.FileError, match=f"cannot read .*a.csv.{suffix}"):
        read_all_samples(compressed)


def test_quoted_line_end_and_other_encoding_survive_a_copy(tmp_path):
    lines = format_lines(*SIGNALS.T, "ok")
    lines[5], lines[9] = lines[5].replace("ok", '"two\nlines"'), lines[9].replace("ok", '5" µ')
    (path := tmp_path / "a.csv").write_bytes("".join(["a,b,c,note\n", *lines]).encode("cp1252"))
    block = bss.read(path).section(0, ROW_COUNT)
    np.testing.assert_array_equal(block.data, SIGNALS)
    assert bss.write(tmp_path / "b.csv", block)[0].read_bytes() == path.read_bytes()
    (changed,) = bss.write(tmp_path / "c.csv", replace(block, data=-block.data))
    np.testing.assert_array_equal(bss.read(changed).section(0, ROW_COUNT).carried, block.carried)


def test_pause_is_kept_in_edf_and_reported_for_an_array(tmp_path):
    times = (ROWS / 250 + 100 * (ROWS >= 2000)).round(3)
    path = save_columns(tmp_path, "time,a,b,c\n", times, *SIGNALS.T)
    (output,) = bss.write(tmp_path / "a.edf", bss.read(path))
    with warnings.catch_warnings(action="ignore"):
        assert list(bss.read(output).breaks) == [(2000, 100)]
    with pytest.warns(bss.InputWarning, match="cannot hold the input's breaks"):
        bss.write(tmp_path / "a.npy", bss.read(path))


def test_channels_near_the_nyquist_frequency_are_not_a_wrapped_trace(tmp_path):
    values = signal.lfilter([1], [1, 0.9], np.random.default_rng(5).normal(size=(3, ROW_COUNT)))
    np.testing.assert_array_equal(read_all_samples(save_columns(tmp_path, "", *values)), values.T)
