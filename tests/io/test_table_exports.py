"""Reading and copying tables as recorders export them."""

import re
from dataclasses import replace

import numpy as np
import pytest

import streambss as bss
from streambss.io.files import Writer
from tests.support import table_fixtures
from tests.support.io_helpers import read_all_samples
from tests.support.table_fixtures import CLEAN_CSV, CSV_ROWS, CSV_VALUES, save_table

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=table_fixtures.EXPORT_FACTORIES, ids=lambda make: make.__name__)
def export(request, tmp_path):
    fixture = request.param(np.random.default_rng(0))
    return fixture, save_table(tmp_path, fixture.text, fixture.name)


def test_signals_names_and_rate_are_found(export):
    fixture, path = export
    recording = bss.read(path)
    assert recording.channel_names == (fixture.names and tuple(fixture.names))
    assert recording.samplerate == fixture.samplerate
    np.testing.assert_array_equal(read_all_samples(path), fixture.values)


def test_copy_replaces_only_changed_cells(export, tmp_path, monkeypatch):
    monkeypatch.setattr("streambss.io.formats.table_rows.BATCH_BYTES", 20_000)
    fixture, path = export
    recording = bss.read(path, carry_unpicked=True, block_size=333)
    (copy,) = bss.write(tmp_path / f"copy{path.suffix}", recording, kind="channels")
    assert copy.read_bytes() == path.read_bytes()

    change = np.eye(recording.channels)[0] / 3
    blocks = (replace(block, data=block.data + change) for block in recording)
    bss.write(copy, blocks, kind="channels", overwrite=True)
    np.testing.assert_array_equal(read_all_samples(copy), fixture.values + change)
    delimiter = recording.origin.header.metadata.delimiter
    before, after = (
        re.split(f"([{delimiter}\r\n]+ *)", p.read_bytes().decode()) for p in (path, copy)
    )
    assert (
        sum(old != new for old, new in zip(before, after, strict=True)) == table_fixtures.ROW_COUNT
    )


def test_sources_keep_carried_columns(export, tmp_path):
    fixture, path = export
    block = bss.read(path).section(0, table_fixtures.ROW_COUNT)
    sources = replace(block, unmixing=np.eye(fixture.values.shape[1]), channel_names=None)
    (output,) = bss.write(tmp_path / f"out{path.suffix}", sources)
    reread = bss.read(output).section(0, table_fixtures.ROW_COUNT)
    np.testing.assert_array_equal(reread.data, fixture.values)
    np.testing.assert_array_equal(reread.carried, block.carried)


def test_copy_resumes_between_event_rows(tmp_path):
    fixture = table_fixtures.make_headband_export(np.random.default_rng(1))
    recording = bss.read(save_table(tmp_path, fixture.text))
    writer = Writer(tmp_path / "copy.csv", recording=recording)
    writer.append(recording.section(0, 900))
    position = writer.checkpoint()
    writer.close()
    with Writer(tmp_path / "copy.csv", recording=recording, resume=position) as writer:
        writer.append(recording.section(900, table_fixtures.ROW_COUNT))
    assert (tmp_path / "copy.csv").read_text() == fixture.text


def test_row_with_gap_keeps_its_other_cells(tmp_path):
    text = CLEAN_CSV + "0.120,,1.50\n"
    block = bss.read(save_table(tmp_path, text)).section(0, 99)
    block.data[-1] = np.nan
    assert bss.write(tmp_path / "copy.csv", block, kind="channels")[0].read_text() == text


def test_edited_label_is_written_as_text(tmp_path):
    block = bss.read(save_table(tmp_path, 'a,b,note\n1,7,"x"\n4,2,y\n')).section(0, 9)
    block.carried[:, 0] = 'left, "far"', "=1+1"
    expected = 'a,b,note\n1,7,"left, ""far"""\n4,2,\'=1+1\n'
    assert bss.write(tmp_path / "copy.csv", block)[0].read_text() == expected


@pytest.mark.parametrize("time", ["", "about 0.000"])
def test_row_with_invalid_time_is_a_sample(tmp_path, time):
    np.testing.assert_array_equal(
        read_all_samples(save_table(tmp_path, CLEAN_CSV.replace("0.000,", f"{time},"))), CSV_VALUES
    )


@pytest.mark.parametrize(
    "header, names",
    [
        ("Time (s) left (mV) right (mV)", ("left (mV)", "right (mV)")),
        ("# time   left arm   right arm", ("left arm", "right arm")),
        ("Recorded on the night ward", None),
    ],
)
def test_names_with_spaces_in_space_delimited_table(tmp_path, header, names):
    recording = bss.read(save_table(tmp_path, f"{header}\n{CSV_ROWS.replace(',', ' ')}"))
    assert (recording.channel_names, len(recording.companions)) == (names, 1)


def test_conversion_warns_of_dropped_columns(tmp_path):
    fixture = table_fixtures.make_json_header_export(np.random.default_rng(0))
    with pytest.warns(bss.InputWarning, match=r"left out.*\['I1', 'I2'\]"):
        bss.write(tmp_path / "a.npy", bss.read(save_table(tmp_path, fixture.text)), kind="channels")


@pytest.mark.parametrize("names", [("ch", "ch"), ("Dev:0", "Dev:1"), ("450", "550"), ("a", "v")])
def test_names_may_repeat_or_resemble_settings_and_units(tmp_path, names):
    text = f"Site: 3, Gain: 2, Bed: 1\ntime,{','.join(names)}\ns,mV,uV\n{CSV_ROWS}"
    assert bss.read(save_table(tmp_path, text)).channel_names == names


def test_long_file_is_classified_from_segments(tmp_path, monkeypatch):
    monkeypatch.setattr("streambss.io.formats.tabular.FIRST_SEGMENT_CELLS", 500)
    monkeypatch.setattr("streambss.io.formats.tabular.SEGMENT_CELLS", 300)
    monkeypatch.setattr("streambss.io.formats.table.HEAD_BYTES", 4000)
    for make in (
        table_fixtures.make_late_sensor_export,
        table_fixtures.make_late_last_sensor_export,
    ):
        fixture = make(np.random.default_rng(2))
        np.testing.assert_array_equal(
            read_all_samples(save_table(tmp_path, fixture.text)), fixture.values
        )


def test_pick_overrides_classification_by_name_or_index(tmp_path):
    fixture = table_fixtures.make_json_header_export(np.random.default_rng(0))
    path = save_table(tmp_path, fixture.text, fixture.name)
    assert [(c.column, c.name, c.reason) for c in bss.read(path).companions] == [
        (1, "nSeq", "counter"),
        (2, "I1", "marker"),
        (3, "I2", "marker"),
        (4, "O1", "constant"),
    ]
    assert [c.name for c in bss.read(path, pick=["I1", 0]).companions] == ["nSeq", "I2", "O1"]
    expected = np.column_stack([fixture.values[:, 1], np.arange(table_fixtures.ROW_COUNT) % 16])
    np.testing.assert_array_equal(read_all_samples(path, pick=[1, "column 1"]), expected)


@pytest.mark.parametrize("row", ["0.120,1,2.5,3.5\n", "0.120,1,2.50.124,3,4\n"])
def test_row_with_extra_measurement_is_a_gap(tmp_path, row):
    with pytest.warns(bss.InputWarning, match="line 32"):
        values = read_all_samples(save_table(tmp_path, CLEAN_CSV + row))
    np.testing.assert_array_equal(values, [*CSV_VALUES, [np.nan, np.nan]])


@pytest.mark.parametrize(
    "name, times, samplerate",
    [
        ("time", np.round(np.arange(5000) / 256, 3), 256),
        ("time", np.round(np.arange(5000) / 1024, 3), 1024),
        ("time", np.round(np.arange(5000) / 44_100, 6), 44_100),
        ("t", np.delete(np.arange(5000) / 250, np.s_[::40]), 250),
        ("t", np.arange(5000) / 250 + 60 * (np.arange(5000) > 2000), 250),
        ("t", np.arange(5000) % 1000 / 250, 250),
        ("t", np.arange(5000) / 333.3, 333.3),
        ("stamp", 1_700_000_000 + np.arange(5000) // 100, 100),
        ("stamp", 1_700_000_000_000_000_000 + np.arange(5000) * 2_000_000, 500),
        ("time", 45_365.4 + np.arange(5000) / 86_400 / 10, 10),
        ("timeUs", np.arange(5000) * 125, 8000),
        ("Time [min]", np.arange(5000) / 60, 1),
        ("time", np.arange(5000) * 4, None),
        ("depth", np.arange(5000) / 10, None),
    ],
)
def test_samplerate_is_measured_from_time_column(tmp_path, name, times, samplerate):
    rows = zip(times.tolist(), np.resize(CSV_VALUES, (len(times), 2)), strict=True)
    text = f"{name},a,b\n" + "".join(f"{time},{a},{b}\n" for time, (a, b) in rows)
    recording = bss.read(save_table(tmp_path, text))
    assert (recording.channel_names, recording.samplerate) == (("a", "b"), samplerate)


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.csv", ("1.5,2.5,-1," * 100 + "7\n") * 4, "transpose"),
        ("a.csv", ("1.5,2.5,-1," * 30_000 + "7\n") * 8, "transpose"),
        ("a.csv", CLEAN_CSV + "1," * 2_000_000, "line of more than"),
        (
            "a.csv",
            CLEAN_CSV * 9000 + "x" * 2_000_000 + "\n" + CLEAN_CSV * 9000,
            "line of more than",
        ),
        ("a.log", CLEAN_CSV, r"unknown extension \.log.*--input-format.*csv"),
    ],
    ids=range(5),
)
def test_error_names_the_cause(tmp_path, name, text, message):
    with pytest.raises(bss.StreamBSSError, match=message):
        read_all_samples(save_table(tmp_path, text, name))


@pytest.mark.parametrize("name", ["a.wav", "a.edf"])
def test_missing_samplerate_error_names_the_flag(tmp_path, name):
    with pytest.raises(bss.InputError, match="--samplerate"):
        bss.write(tmp_path / name, CSV_VALUES)
