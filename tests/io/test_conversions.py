"""Conversions between FIF, EDF and other formats, checked against MNE and pyedflib."""

import pickle
import tracemalloc
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

import mne
import numpy as np
import pandas as pd
import pyedflib
import pytest

import streambss as bss
from streambss.io.formats import mne_writer
from tests.support.io_helpers import NOISE, read_all_samples

pytestmark = pytest.mark.filterwarnings("error::streambss.errors.InputWarning")
MEAS_DATE = datetime(2021, 3, 4, 5, 6, 7, tzinfo=UTC)
SUBJECT = {"his_id": "S 01", "last_name": "Doe", "sex": 2, "birthday": date(1990, 5, 2)}


def make_raw(length=5000, names=("Fz", "Cz", "Pz", "STI")):
    """Return a `Raw` at 250 Hz that starts 2 s after its date, with a trigger and annotations."""
    info = mne.create_info(list(names), 250, ["eeg", "eeg", "eeg", "stim"])
    info.set_meas_date(MEAS_DATE)
    info["subject_info"] = SUBJECT
    samples = np.vstack([NOISE[:length].T * 1e-4, 5 * (np.arange(length) % 700 == 9)])
    raw = mne.io.RawArray(samples, info, first_samp=500)
    return raw.set_annotations(
        mne.Annotations([1, 3, 8, 15], [0, 2, 0.5, 0], ["early", "across", "inside", "late"])
    )


@pytest.mark.parametrize("name", ["b_raw.fif", "b.edf"])
@pytest.mark.parametrize("input_name", ["a_raw.fif", "a.edf"])
def test_excerpt_moves_annotations_and_start_time(tmp_path, input_name, name):
    bss.write(tmp_path / input_name, bss.read(make_raw()))
    bss.write(tmp_path / name, bss.read(tmp_path / input_name, start=1000, stop=3000))
    raw = mne.io.read_raw(tmp_path / name)
    start_time = raw.info["meas_date"] + timedelta(seconds=raw.first_time)
    assert (start_time, raw.n_times) == (MEAS_DATE + timedelta(seconds=6), 2000)
    assert list(raw.annotations.description) == ["across", "inside"]
    np.testing.assert_allclose(raw.annotations.onset - raw.first_time, [0, 4], atol=1e-5)
    np.testing.assert_allclose(raw.annotations.duration, [1, 0.5], atol=1e-5)
    np.testing.assert_allclose(raw.get_data()[:3].T, NOISE[1000:3000] * 1e-4, atol=2e-9)


def test_subject_survives_edf_and_separation(tmp_path):
    bss.write(tmp_path / "a.edf", bss.read(make_raw()), kind="channels")
    with pyedflib.EdfReader(str(tmp_path / "a.edf")) as file:
        assert (file.getPatientName(), file.getSex()) == ("Doe", "Female")
        np.testing.assert_array_equal(file.readSignal(3), make_raw().get_data()[3])
    bss.write(tmp_path / "b_raw.fif", bss.read(tmp_path / "a.edf"))
    subject = mne.io.read_raw(tmp_path / "b_raw.fif").info["subject_info"]
    assert subject == SUBJECT | {"his_id": "S_01"}
    sources = replace(bss.read(make_raw()).section(0, 5000), unmixing=np.eye(3))
    bss.write(tmp_path / "c_raw.fif", sources)
    assert mne.io.read_raw(tmp_path / "c_raw.fif").info["subject_info"] == SUBJECT


@pytest.mark.parametrize("name", ["a.csv", "a.npy", "a.wav"])
def test_lost_metadata_is_named(tmp_path, name):
    with pytest.warns(bss.InputWarning, match="annotations, start time, subject; write FIF"):
        bss.write(tmp_path / name, bss.read(make_raw().pick("eeg")), kind="channels")


def test_edf_names_lost_positions_and_bad_channels(tmp_path):
    raw = make_raw().set_montage("biosemi16")
    raw.info["bads"] = ["Pz"]
    with pytest.warns(bss.InputWarning, match="input's sensor positions, bad channel marks;"):
        bss.write(tmp_path / "a.edf", bss.read(raw), kind="channels")


def test_prime_length_and_line_break_give_a_compact_readable_edf(tmp_path):
    raw = make_raw(19_997)
    raw.annotations.append(12, 0, "two\nlines " + "x" * 200)
    with pytest.warns(bss.InputWarning, match="repeated 1 times"):
        (path,) = bss.write(tmp_path / "a.edf", bss.read(raw))
    assert path.stat().st_size < 2 * raw.get_data().size * 2
    assert "two lines " + "x" * 200 in mne.io.read_raw(path).annotations.description


@pytest.mark.parametrize("name, channel", [("a.edf", "EDF Annotations"), ("a_raw.fif", "Fü")])
def test_unwritable_channel_name_is_refused_at_the_first_block(tmp_path, name, channel):
    def generate_blocks():
        yield bss.Block(NOISE, 0, 250, ("a", channel, "b"))
        pytest.fail("a second block was requested")

    with pytest.raises(bss.InputError, match=channel):
        bss.write(tmp_path / name, generate_blocks())
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:Number of records")
def test_bdf_status_gives_the_same_events_in_fif(data, tmp_path):
    path = data / "formats/test.bdf"
    (copy,) = bss.write(tmp_path / "a_raw.fif", bss.read(path), kind="channels")
    expected = mne.find_events(mne.io.read_raw(path))
    assert len(expected)
    np.testing.assert_array_equal(mne.find_events(mne.io.read_raw(copy)), expected)


def test_rec_file_with_latin1_annotations_becomes_fif(tmp_path):
    raw = make_raw(names=("Fz", "EOG left", "EMG chin", "Status"))
    (path,) = bss.write(tmp_path / "a.edf", bss.read(raw))
    (tmp_path / "a.rec").write_bytes(path.read_bytes().replace(b"early", b"\xe9veil"))
    bss.write(tmp_path / "b_raw.fif", bss.read(tmp_path / "a.rec", format="edf"))
    actual = mne.io.read_raw(tmp_path / "b_raw.fif")
    assert actual.annotations.description[0] == "éveil"
    assert actual.get_channel_types() == ["eeg", "eog", "emg", "stim"]
    np.testing.assert_allclose(actual.get_data(), raw.get_data(), atol=2e-9)


def test_maxshield_recording_is_read_and_stays_marked(tmp_path):
    raw = make_raw()
    with raw.info._unlock():
        raw.info["maxshield"] = True
    raw.save(tmp_path / "a_raw.fif", verbose="error")
    (copy,) = bss.write(tmp_path / "b_raw.fif", bss.read(tmp_path / "a_raw.fif"))
    np.testing.assert_allclose(read_all_samples(copy), NOISE[:5000] * 1e-4, rtol=1e-6)
    with pytest.raises(ValueError, match="Internal Active Shielding"):
        mne.io.read_raw(copy)


@pytest.fixture
def epochs_path(tmp_path):
    raw = make_raw()
    events = mne.find_events(raw)
    metadata = pd.DataFrame({"trial": np.arange(len(events))})
    epochs = mne.Epochs(raw, events, {"tone": 5}, -0.2, 0.5, metadata=metadata, preload=True)
    epochs.save(tmp_path / "a-epo.fif")
    return tmp_path / "a-epo.fif"


def test_epochs_are_read_end_to_end(epochs_path):
    epochs = mne.read_epochs(epochs_path)
    expected = np.hstack(epochs.get_data("eeg")).T
    recording = pickle.loads(pickle.dumps(bss.read(epochs_path, block_size=100, start=333)))
    assert (recording.length, recording.carried_names) == (len(expected), ("STI",))
    np.testing.assert_array_equal(np.concatenate(list(recording)), expected[333:])


def test_epochs_are_written_with_their_events(epochs_path):
    block = bss.read(epochs_path).section(0, 10**6)
    changed = replace(block, data=block.data + 1e-5)
    before = mne.read_epochs(epochs_path)
    after = mne.read_epochs(*bss.write(epochs_path.with_name("b-epo.fif"), changed))
    np.testing.assert_allclose(after.get_data("eeg"), before.get_data("eeg") + 1e-5, atol=1e-11)
    np.testing.assert_array_equal(after.events, before.events)
    assert after.metadata.equals(before.metadata)
    for name in ("event_id", "tmin", "baseline", "drop_log", "annotations"):
        assert getattr(after, name) == getattr(before, name)
    raw = mne.io.read_raw(*bss.write(epochs_path.with_name("b_raw.fif"), block))
    assert list(raw.annotations.description) == ["epoch tone"] * len(before)


def test_epochs_that_cannot_be_written_are_refused(epochs_path, monkeypatch):
    target = epochs_path.with_name("b-epo.fif")
    for recording in (bss.read(make_raw()), bss.read(epochs_path, stop=500)):
        with pytest.raises(bss.InputError, match="needs all the samples of an input of epochs"):
            bss.write(target, recording)
    monkeypatch.setattr(mne_writer, "MAX_EPOCHS_VALUE_COUNT", 1000)
    with pytest.raises(bss.InputError, match="limit of 1,000"):
        bss.write(target, bss.read(epochs_path))


def test_memory_for_an_annotated_fif_does_not_grow_with_length(tmp_path):
    def measure_peak_memory(length):
        raw = mne.io.RawArray(np.zeros((2, length)), mne.create_info(2, 250, "eeg"))
        recording = bss.read(raw.set_annotations(mne.Annotations([1], [1], ["event"])))
        tracemalloc.start()
        bss.write(tmp_path / "a_raw.fif", recording, overwrite=True)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    # An array with the time of each sample would add 14 MB.
    assert measure_peak_memory(2_000_000) - measure_peak_memory(200_000) < 1e6
