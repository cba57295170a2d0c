"""DataFrames, Parquet, MATLAB, XDF and WFDB."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from scipy.io import savemat

import streambss as bss
from streambss.io.files import Writer
from tests.support.container_fixtures import save_mat73, save_xdf
from tests.support.io_helpers import read_all_samples, run_python
from tests.support.table_fixtures import ROW_COUNT, make_eeg_signals, save_table

pytestmark = pytest.mark.filterwarnings("error")
ROWS = np.arange(ROW_COUNT)
SIGNALS = make_eeg_signals(np.random.default_rng(0), 3)
FRAME = pd.DataFrame(SIGNALS, columns=list("abc"))
DATES = pd.date_range("2024-03-01 23:59:58", periods=ROW_COUNT, freq="4ms")


def check_recording(source, expected, samplerate, **options):
    """Check the samples of a pickled copy, from the start and from an unaligned index."""
    recording = pickle.loads(pickle.dumps(bss.read(source, block_size=700, **options)))
    assert (recording.length, recording.samplerate) == (len(expected), samplerate)
    np.testing.assert_array_equal(np.concatenate(list(recording)), expected)
    np.testing.assert_array_equal(recording.section(1234, 2345).data, expected[1234:2345])
    return recording


@pytest.mark.parametrize(
    "frame, carried_names, samplerate",
    [
        (FRAME, (), None),
        (FRAME.convert_dtypes(), (), None),
        (FRAME.convert_dtypes(dtype_backend="pyarrow"), (), None),
        (FRAME.astype(object), (), None),
        (FRAME.assign(t=ROWS / 250), ("t",), 250),
        (FRAME.assign(when=DATES.tz_localize("Europe/Oslo")), ("when",), 250),
        (FRAME.assign(when=DATES - DATES[0]), ("when",), 250),
        (FRAME.assign(note="x", stage=pd.Categorical(ROWS // 999)), ("note", "stage"), None),
        (FRAME.set_index(DATES), ("index",), 250),
        (FRAME.set_index(-SIGNALS[:, 0]), ("index",), None),
    ],
)
def test_dataframe_columns_are_read_or_carried(frame, carried_names, samplerate):
    recording = check_recording(frame, SIGNALS, samplerate)
    assert (recording.channel_names, recording.carried_names) == (("a", "b", "c"), carried_names)


def test_array_is_read_without_aliasing():
    check_recording(SIGNALS, SIGNALS, None)
    assert not np.shares_memory(bss.read(SIGNALS).section(0, 9).data, SIGNALS)
    with pytest.raises(bss.InputError, match="transpose it"):
        bss.read(SIGNALS.T)


def test_dataframe_gaps_are_read_and_the_frame_is_unchanged():
    frame = FRAME.round().astype("Int64")
    frame.iloc[5, 0], frame.iloc[6, 1] = pd.NA, -9999
    with pytest.warns(bss.InputWarning, match="the DataFrame has the fill value -9999"):
        samples = read_all_samples(frame)
    assert np.argwhere(np.isnan(samples)).tolist() == [[5, 0], [6, 1]]
    assert frame.iloc[6, 1] == -9999


@pytest.mark.parametrize(
    "frame, options, message",
    [
        (FRAME.assign(note="x"), {"pick": ["a", "note"]}, "column 'note' has dtype object"),
        (FRAME[:0], {}, "the DataFrame has no samples"),
        (FRAME, {"stream": 1}, "--stream selects .* read as a DataFrame"),
    ],
)
def test_invalid_dataframe_is_rejected(frame, options, message):
    with pytest.raises(bss.InputError, match=message):
        read_all_samples(frame, **options)


def test_parquet_copy_keeps_types_and_values(tmp_path):
    frame = FRAME.astype("f4").assign(
        when=DATES.tz_localize("UTC"),
        serial=2**62 + ROWS,
        note=np.where(ROWS < 2000, None, "01"),
        stage=pd.Categorical(np.where(ROWS < 900, "wake", "sleep")),
    )
    frame.to_parquet(path := tmp_path / "a.parquet", row_group_size=1000)
    recording = check_recording(path, SIGNALS.astype("f4"), 250)
    (copy,) = bss.write(tmp_path / "b.parquet", recording)
    pd.testing.assert_frame_equal(pd.read_parquet(copy), frame, check_categorical=False)


def test_parquet_output_resumes_and_stores_the_rate(tmp_path):
    writer = Writer(path := tmp_path / "a.parquet", samplerate=128)
    writer.append(SIGNALS[:1000])
    position = writer.checkpoint()
    writer.append(SIGNALS[:10])
    writer.close()
    with Writer(path, samplerate=128, resume=position) as writer:
        writer.append(SIGNALS[1000:])
    check_recording(path, SIGNALS, 128)


def test_parquet_output_keeps_units(tmp_path):
    text = FRAME.add_suffix(" (mV)").to_csv(index=False)
    (path,) = bss.write(tmp_path / "a.parquet", bss.read(save_table(tmp_path, text)))
    assert [field.metadata[b"unit"] for field in pq.read_schema(path)] == [b"mV"] * 3


def test_tables_are_processed_without_importing_pandas(tmp_path):
    path = save_table(tmp_path, '"title"\n' + FRAME.assign(t=ROWS, note="x").to_csv(index=False))
    code = (
        f"import sys; block = bss.read({str(path)!r}).section(0, 99); block.data[:] += 1; "
        f"[bss.write({str(tmp_path)!r} + name, block) for name in ('/b.csv', '/b.tsv')]; "
        f"list(bss.read(bss.write({str(tmp_path / 'b.parquet')!r}, block.data))); "
        "print('pandas' in sys.modules)"
    )
    assert run_python(code).stdout.strip() == b"False"


def test_carried_text_becomes_numbers_in_parquet(tmp_path):
    notes = np.where(ROWS < 2500, "7", "late")
    frame = FRAME.assign(time=np.where(ROWS < 1000, ROWS, ROWS + 0.5), n=ROWS, note=notes)
    text = frame.to_csv(index=False, sep=";", decimal=",").replace(",0;", ";")
    recording = bss.read(save_table(tmp_path, text), block_size=500)
    (output,) = bss.write(tmp_path / "a.parquet", recording)
    pd.testing.assert_frame_equal(pd.read_parquet(output), frame)


def test_dataframe_is_written_with_its_carried_columns(tmp_path):
    frame = FRAME.assign(when=DATES, note=np.where(ROWS % 2, None, "a, b"))
    block = bss.read(frame).section(0, ROW_COUNT)
    (output,) = bss.write(tmp_path / "a.csv", replace(block, data=-block.data))
    expected = frame.assign(**-FRAME)
    pd.testing.assert_frame_equal(
        pd.read_csv(output, parse_dates=["when"]), expected, check_dtype=False
    )


@pytest.fixture(params=["7", "7.3"])
def save_mat(request, tmp_path):
    def save_variables(**variables):
        path = tmp_path / "a.mat"
        if request.param == "7.3":
            pytest.importorskip("h5py")
            structs = {f"EEG.{name}": value for name, value in variables.pop("EEG", {}).items()}
            save_mat73(path, variables | structs)
        else:
            savemat(path, variables, do_compression=True)
        return path

    return save_variables


@pytest.mark.parametrize("matrix", [SIGNALS, SIGNALS.T], ids=["tall", "wide"])
def test_matlab_matrix_is_oriented_by_its_shape(save_mat, matrix):
    check_recording(save_mat(data=matrix, Fs=250, time=ROWS / 250), SIGNALS, 250)


def test_matlab_struct_gives_names_and_rate(save_mat):
    path = save_mat(EEG={"data": SIGNALS.T, "srate": 128, "labels": ["Fp1", "Cz", "O2"]})
    assert check_recording(path, SIGNALS, 128).channel_names == ("Fp1", "Cz", "O2")


def test_matlab_variable_must_be_selected_among_several(save_mat):
    path = save_mat(raw=SIGNALS, clean=-SIGNALS, x=SIGNALS[:, 0], y=SIGNALS[:, 1], short=ROWS[:5])
    for variable in (None, "missing"):
        with pytest.raises(bss.InputError, match=r"--variable .*raw \(3000 x 3\)"):
            bss.read(path, variable=variable)
    with pytest.raises(bss.InputError, match=r"\[5, 3000\] samples"):
        bss.read(path, variable="x,short")
    check_recording(path, -SIGNALS, None, variable="clean")
    assert check_recording(path, SIGNALS[:, [1, 0]], None, variable="y,x").channel_names == (
        "y",
        "x",
    )


def test_nearly_square_matlab_matrix_needs_an_orientation(save_mat):
    path = save_mat(data=(matrix := np.random.default_rng(0).normal(size=(40, 60))))
    with pytest.raises(bss.InputError, match=r"40 x 60.*--orientation"):
        bss.read(path)
    for orientation, expected in (
        ("samples-by-channels", matrix),
        ("channels-by-samples", matrix.T),
    ):
        np.testing.assert_array_equal(read_all_samples(path, orientation=orientation), expected)
    with pytest.raises(bss.InputError, match="orientation must be one of"):
        bss.read(path, orientation="rows")


def test_formats_that_load_whole_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("streambss.io.formats.tabular.MAX_LOADED_BYTES", 50_000)
    savemat(mat_path := tmp_path / "a.mat", {"x": np.zeros((9000, 2))}, do_compression=True)
    with pytest.raises(bss.InputError, match=r"content of .* is limited to .*-v7\.3"):
        bss.read(mat_path)
    with pytest.raises(bss.InputError, match="is limited to"):
        bss.read(save_xdf(tmp_path / "a.xdf", [("eeg", 100, ROWS / 100, SIGNALS, "")]))


def test_xdf_stream_is_selected_by_name_or_id(tmp_path):
    channels = "".join(f"<channel><label>{name}</label><unit>uV</unit></channel>" for name in "abc")
    times = 50 + ROWS / 100 + 30 * (ROWS >= 2000)
    streams = [("eeg", 100, times, SIGNALS, channels), ("motion", 50, ROWS / 50, -SIGNALS, "")]
    path = save_xdf(tmp_path / "a.xdf", streams)
    for stream in (None, "gaze"):
        with pytest.raises(
            bss.InputError, match=r"--stream .*'eeg' \(id 1, 3 channels, 100 Hz\), 'mo"
        ):
            bss.read(path, stream=stream)
    check_recording(path, -SIGNALS.astype("f4"), 50, stream=2)
    recording = check_recording(path, SIGNALS.astype("f4"), 100, stream="eeg")
    assert [(c.name, c.unit) for c in recording.origin.channels] == [(name, "uV") for name in "abc"]
    np.testing.assert_allclose(recording.section(0, ROW_COUNT).carried[:, 0].astype(float), times)
    assert list(recording.breaks) == [(2000, pytest.approx(30))]


def test_truncated_xdf_is_reported(tmp_path):
    path = save_xdf(tmp_path / "a.xdf", [("eeg", 100, ROWS / 100, SIGNALS, "")])
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.warns(bss.InputWarning, match="is damaged, so samples may be missing"):
        check_recording(path, SIGNALS[:2500].astype("f4"), 100)


@pytest.mark.parametrize(
    "name, shape, samplerate", [("minimal", (9, 3), 10), ("clock_resets", (27_815, 8), 100)]
)
def test_public_xdf_files(data, name, shape, samplerate):
    with pytest.warns(bss.InputWarning, match="these streams .* are not read"):
        recording = bss.read(data / f"formats/{name}.xdf")
    assert (np.concatenate(list(recording)).shape, recording.samplerate) == (shape, samplerate)


def save_wfdb(directory, name, digital):
    """Write a record of 16-bit samples with a gain of 100 per millivolt."""
    digital.astype("<i2").tofile(directory / f"{name}.dat")
    lines = [f"{name}.dat 16 100/mV 16 0 0 0 0 {lead}\n" for lead in ("I", "II", "V1")]
    return save_table(directory, "".join([f"{name} 3 360 {len(digital)}\n", *lines]), f"{name}.hea")


def test_wfdb_record_has_physical_values_and_gaps(tmp_path):
    digital = np.rint(SIGNALS * 10)
    digital[7, 1] = -32768
    path = save_wfdb(tmp_path, "a", digital)
    recording = check_recording(path, np.where(digital == -32768, np.nan, digital / 100), 360)
    assert [(c.name, c.unit) for c in recording.origin.channels] == [
        ("I", "mV"),
        ("II", "mV"),
        ("V1", "mV"),
    ]
    with pytest.raises(bss.FileError, match="is the input"):
        bss.write(tmp_path / "a.dat", recording, overwrite=True)
    (tmp_path / "a.dat").write_bytes(bytes(600))
    with pytest.raises(bss.FileError, match=r"cannot read frames .*a\.hea"):
        bss.read(path)


def test_wfdb_segments_are_one_recording(tmp_path):
    digital = np.rint(SIGNALS * 10)
    save_wfdb(tmp_path, "first", digital[:2000])
    save_wfdb(tmp_path, "second", digital[2000:])
    path = save_table(tmp_path, "all/2 3 360 3000\nfirst 2000\nsecond 1000\n", "all.hea")
    check_recording(path, digital / 100, 360)


@pytest.mark.parametrize("extension", ["mat", "xdf", "hea", "parquet", "csv.gz"])
def test_content_of_another_format_is_not_guessed(tmp_path, extension):
    (audio_path,) = bss.write(tmp_path / "a.wav", SIGNALS / 999, samplerate=8000)
    with pytest.raises(bss.FileError, match=f"cannot read .*a.{extension}"):
        bss.read(audio_path.rename(tmp_path / f"a.{extension}"))
