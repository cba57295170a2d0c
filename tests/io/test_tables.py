import csv
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streambss as bss
from tests.support.io_helpers import read_all_samples
from tests.support.table_fixtures import CLEAN_CSV, CSV_ROWS, CSV_TIMES, CSV_VALUES, save_table

DIALECTS = {
    "clean": CLEAN_CSV,
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "spaces": "  " + CLEAN_CSV.replace(",", "   ").replace("\n", " \n  "),
    "spaces and decimal commas": CLEAN_CSV.replace(",", " ").replace(".", ","),
    "padded": CLEAN_CSV.replace(",", " , "),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "CRLF and BOM": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "title": "Ward 3, bed 2\nrate,250\n\n" + CLEAN_CSV,
    "padded title": "Recording,,\n,,\n" + CLEAN_CSV,
    "units": "time,left,right\ns,mV,mV\n" + CSV_ROWS,
    "dashes for units": "time,left,right\n-,-,-\n" + CSV_ROWS,
    "commented": "# logger 2\n# " + CLEAN_CSV + "# end\n",
    "blank rows": CLEAN_CSV.replace("\n", "\n\n,,\n"),
    "trailing delimiters": CLEAN_CSV.replace("\n", ",,\n"),
    "quoted": '"' + CLEAN_CSV.replace(",", '","').replace("\n", '"\n"')[:-1],
    "footer": CLEAN_CSV + "end of data",
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_is_read_and_copied(tmp_path, dialect):
    path = save_table(tmp_path, DIALECTS[dialect])
    for table_path in (path, *bss.write(tmp_path / "copy.csv", bss.read(path))):
        block = bss.read(table_path).section(0, 99)
        np.testing.assert_array_equal(block.data, CSV_VALUES)
        assert (block.channel_names, block.samplerate) == (("left", "right"), 250)
        assert [time.strip().replace(",", ".") for (time,) in block.carried] == CSV_TIMES


@pytest.mark.parametrize("header", ["", "0,1,2\n", ",0,1\n", "left,right\n"])
def test_unnamed_time_column_is_carried(tmp_path, header):
    np.testing.assert_array_equal(
        read_all_samples(save_table(tmp_path, header + CSV_ROWS)), CSV_VALUES
    )


def test_foetal_ecg_is_read_and_copied(data, tmp_path):
    path = data / "ecg/foetal_ecg_2500.dat"
    expected = np.array(path.read_text().split(), float).reshape(2500, 9)
    np.testing.assert_array_equal(read_all_samples(path), expected[:, 1:])
    assert bss.read(path).samplerate is None
    bss.write(tmp_path / "copy.dat", bss.read(path))
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "copy.dat"), expected)


def test_copy_keeps_order_labels_and_every_digit(tmp_path, monkeypatch):
    monkeypatch.setattr("streambss.io.formats.table_rows.BATCH_BYTES", 100)
    rows = [
        f'{a!r},{1_700_000_000_123_456_789 + index},"at rest, {index}",{b!r},{index % 2}.5\n'
        for index, (a, b) in enumerate((CSV_VALUES / 3).tolist())
    ]
    text = "a,timestamp,note,b,c\n" + "".join(rows)
    recording = bss.read(save_table(tmp_path, text), pick=["b", 0], carry_unpicked=True)
    assert bss.write(tmp_path / "copy.csv", recording)[0].read_text() == text


def test_gaps_keep_their_indices(tmp_path):
    path = save_table(tmp_path, CLEAN_CSV + "0.120,,1\n#DIV/0!,2,NaN\n0.128,#N/A,3\n0.132,4\n")
    (copy,) = bss.write(tmp_path / "copy.tsv", bss.read(path))
    expected = [*CSV_VALUES, [np.nan, 1], [2, np.nan], [np.nan, 3], [4, np.nan]]
    np.testing.assert_array_equal(read_all_samples(copy), expected)
    assert bss.read(path).origin.gaps == "keep"
    untimed = save_table(tmp_path, "a,b\n1,5\n,\n4,2\n")
    np.testing.assert_array_equal(read_all_samples(untimed), [[1, 5], [np.nan, np.nan], [4, 2]])


def test_integer_column_may_become_fractional(tmp_path):
    assert read_all_samples(save_table(tmp_path, "1,7\n3,2\n" * 2000 + "0.5,2\n"))[-1, 0] == 0.5


@pytest.mark.parametrize(
    "text, message",
    [
        (CLEAN_CSV + "0.120,1.5x,2\n", r"line 32, column 2: '1.5x'"),
        (CLEAN_CSV + "0.120,ERR,2\n", "line 32, column 2: 'ERR'"),
        (CLEAN_CSV.replace("0.000,", "0.000,x"), "line 2, column 2"),
        ("a;b\n1,234;5\n17;2\n2,500;9\n", "decimals or thousands"),
        ("a;b\n1,5;2,5\n1.5;2,5\n", "line 3, column 1"),
        ("a,b,c\n1,7,5 mV\n9,2,6 mV\n", "'5 mV' is not a plain number"),
        ("a,b\n", "no rows"),
    ],
)
def test_invalid_cell_is_reported(tmp_path, text, message):
    with pytest.raises(bss.InputError, match=message):
        read_all_samples(save_table(tmp_path, text))


def test_sources_are_numbered_after_the_time_column(tmp_path):
    block = bss.read(save_table(tmp_path, CLEAN_CSV)).section(0, 99)
    sources = replace(block, unmixing=np.eye(2), channel_names=None)
    assert bss.write(tmp_path / "out.csv", sources)[0].read_text() == (
        "time,source 1,source 2\n" + CSV_ROWS
    )


def test_names_and_labels_are_never_formulas(tmp_path):
    path = save_table(tmp_path, "=A1,@b,note\n1,-7,=1+1\n-3,2,+cmd\n")
    with bss.write(tmp_path / "out.tsv", bss.read(path))[0].open() as file:
        assert list(csv.reader(file, delimiter="\t")) == [
            ["'=A1", "'@b", "note"],
            ["1", "-7", "'=1+1"],
            ["-3", "2", "'+cmd"],
        ]


@given(offset=st.integers(0, len(CLEAN_CSV)), insertion=st.text('",;\t\n\r #-.e5x\0', max_size=4))
def test_corruption_raises_or_affects_only_its_row(tmp_path, offset, insertion):
    try:
        values = read_all_samples(
            save_table(tmp_path, CLEAN_CSV[:offset] + insertion + CLEAN_CSV[offset:])
        )
    except bss.StreamBSSError:
        return
    assert sum(row in values.tolist() for row in CSV_VALUES.tolist()) >= len(CSV_VALUES) - 1


def test_unnamed_time_column_may_come_last(tmp_path):
    text = "".join(f"{a},{b},{t}\n" for t, (a, b) in zip(CSV_TIMES, CSV_VALUES, strict=True))
    np.testing.assert_array_equal(read_all_samples(save_table(tmp_path, text)), CSV_VALUES)


def test_length_is_known_after_reading_to_the_end(tmp_path):
    bss.write(path := tmp_path / "a.csv", np.random.default_rng(0).normal(size=(500, 2)))
    recording = bss.read(path, block_size=100)
    assert (len(recording.section(0, 200)), recording.length) == (200, None)
    assert (sum(map(len, recording.blocks(300))), recording.length) == (200, 500)


def test_time_in_fullwidth_digits_is_not_a_label(tmp_path):
    samples = np.random.default_rng(0).normal(size=(50, 2)).round(3)
    times = ["\N{FULLWIDTH DIGIT ZERO}", *(np.arange(1, 50) / 100)]
    rows = [f"{time},{a},{b}\n" for time, (a, b) in zip(times, samples, strict=True)]
    (tmp_path / "a.csv").write_text("".join(["time,a,b\n", *rows]), "utf-8")
    np.testing.assert_array_equal(np.concatenate(list(bss.read(tmp_path / "a.csv"))), samples)
