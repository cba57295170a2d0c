"""MNE's ICA and file formats, and the recipe that version 0.1.0 documented."""

import re
from pathlib import Path

import mne
import numpy as np
import pyedflib
import pytest

import streambss as bss
from benchmarks import scenes
from streambss.mne import fit_ica, to_ica
from tests.support import synthetic_eeg
from tests.support.command import get_error_message, get_json_summary, list_file_names, run_command

TEST_DIRECTORY = Path(__file__).parent


def extract_examples(path):
    text = path.read_text(encoding="utf-8").partition("## MNE")[2]
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


OPENING_EXAMPLE, *RECIPE = extract_examples(TEST_DIRECTORY / "fixtures" / "mne-recipe-0.1.0.md")
SAMPLERATE = synthetic_eeg.SAMPLERATE

# Much of an EEG is Gaussian background, which correctly causes a warning.
pytestmark = pytest.mark.filterwarnings(
    "ignore::streambss.SeparationWarning", "ignore:This filename", "ignore:Encountered data in"
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_examples(blocks, **names):
    exec("\n".join(blocks), names)
    assert not names["raw"].preload
    return names


def test_recipe_removes_only_a_known_blink():
    rng, rate, length = np.random.default_rng(0), 200, 24_037
    onsets = rng.random(length) < 0.3 / rate
    blinks = np.convolve(onsets, np.hanning(40), "same") + 0.01 * rng.laplace(size=length)
    brain = scenes.sources(rng, ["sine", "laplace", "uniform"], length) @ rng.normal(size=(3, 4))
    eeg = brain + np.outer(blinks, [60, 20, 5, 1])
    movement_rows = slice(30 * rate, 33 * rate)
    eeg[movement_rows] += 300 * rng.normal(size=(3 * rate, 4))
    channels = np.column_stack([1e-6 * eeg, rng.normal(size=length), onsets])
    info = mne.create_info(["Fp1", "Fz", "Cz", "Oz", "loose", "STI"], rate, 5 * ["eeg"] + ["stim"])
    info["bads"] = ["loose"]
    original = mne.io.RawArray(channels.T, info, first_samp=123)
    original.set_annotations(mne.Annotations(30, 3, "BAD_movement")).save("made_raw.fif")

    raw = mne.io.read_raw_fif("made_raw.fif")
    names = run_examples(RECIPE, mne=mne, raw=raw, frontal="Fp1")

    is_good = np.ones(length, bool)
    is_good[movement_rows] = False
    sources, cleaned = names["sources"], mne.io.read_raw_fif("cleaned_raw.fif")
    assert isinstance(names["cleaned"]._data, np.memmap)
    assert np.shares_memory(sources._data, names["store"])
    blink = sources.get_data(names["blink"]).T
    assert bss.metrics.si_sdr(blinks[is_good, None], blink[is_good]) > 25
    error = 1e6 * cleaned.get_data()[:4].T - brain
    assert (error[is_good].std(axis=0) < 0.1 * brain.std(axis=0)).all()
    np.testing.assert_array_equal(cleaned.get_data()[4:], raw.get_data()[4:])
    assert list(cleaned.annotations.description) == ["BAD_movement"]
    assert cleaned.first_samp == sources.first_samp == 123


def test_recipe_removes_blinks_from_real_eeg(data):
    Path("S001R01.edf").symlink_to(data / "eeg" / "S001R01.edf")
    names = run_examples([OPENING_EXAMPLE, *RECIPE])
    before, after = (
        mne.filter.filter_data(names[name].get_data(["Fp1.", "Oz.."]), 160, 1, None)
        for name in ("raw", "cleaned")
    )
    blinking = before[0] > 150e-6
    assert blinking.sum() > 50
    assert np.abs(after[0, blinking]).mean() < 0.2 * before[0, blinking].mean()
    assert np.corrcoef(before[1], after[1])[0, 1] > 0.95


def create_raw(seconds=40):
    """Return EEG with blinks, an EOG, a bad electrode, a trigger and a span of movement."""
    rng = np.random.default_rng(0)
    expected = synthetic_eeg.generate_background(rng, seconds)
    added = synthetic_eeg.generate_blinks(rng, len(expected))
    eeg, eye = expected + added, added[:, 0] + rng.normal(size=len(expected))
    eeg[20 * SAMPLERATE : 22 * SAMPLERATE] += 2000 * rng.normal(
        size=(2 * SAMPLERATE, len(synthetic_eeg.NAMES))
    )
    others = [1e-6 * eye, 1e-3 * rng.normal(size=len(eye)), 7 * (np.arange(len(eye)) % 400 == 9)]
    types = len(synthetic_eeg.NAMES) * ["eeg"] + ["eog", "eeg", "stim"]
    info = mne.create_info([*synthetic_eeg.NAMES, "vertical", "Pz", "STI"], SAMPLERATE, types)
    info["bads"] = ["Pz"]
    raw = mne.io.RawArray(np.vstack([1e-6 * eeg.T, *others]), info, first_samp=123)
    raw.set_meas_date(1_700_000_000).set_montage("easycap-M1")
    raw.set_annotations(mne.Annotations([3.25, 20], [0, 2], ["Reiz ü", "BAD_movement"]))
    return raw, expected, added


def compute_residual_ratio(cleaned, expected, added):
    is_good = np.r_[: 20 * SAMPLERATE, 22 * SAMPLERATE : len(expected)]
    return synthetic_eeg.compute_residual_ratio(
        1e6 * cleaned.get_data(synthetic_eeg.NAMES).T[is_good], expected[is_good], added
    )


@pytest.mark.parametrize("preload", [False, True])
def test_fit_ica_gives_an_ica_that_mne_can_use(preload):
    original, expected, added = create_raw()
    original.save("made_raw.fif")
    raw = mne.io.read_raw_fif("made_raw.fif", preload=preload)
    ica = fit_ica(raw)
    assert type(ica) is mne.preprocessing.ICA and raw.preload == preload
    assert (ica.ch_names, ica.n_samples_) == (synthetic_eeg.NAMES, 38 * SAMPLERATE)
    ica.exclude = ica.find_bads_eog(raw.load_data())[0][:1]
    cleaned = ica.apply(raw.copy())
    assert compute_residual_ratio(cleaned, expected, added) < 0.25
    np.testing.assert_array_equal(cleaned.get_data()[-3:], raw.get_data()[-3:])
    ica.save("made-ica.fif")
    reloaded = mne.preprocessing.read_ica("made-ica.fif").apply(raw.copy())
    np.testing.assert_allclose(reloaded.get_data(), cleaned.get_data(), atol=1e-12)
    assert len(ica.plot_components([0, 1], show=False).axes) == 2


@pytest.mark.parametrize("preload", [False, True])
def test_fit_ica_accepts_epochs_and_applies_an_active_projector(preload):
    raw, expected, added = create_raw()
    raw.set_eeg_reference(projection=True).apply_proj()
    raw.info["bads"].append("T8")  # after the projection, so the ICA projects reloaded
    epochs = mne.make_fixed_length_epochs(raw, 2, preload=preload)
    ica = fit_ica(epochs)
    assert (ica.current_fit, ica.n_components_, epochs.preload) == ("epochs", 12, preload)
    names = ica.ch_names
    expected, added = (
        x[:, [synthetic_eeg.NAMES.index(name) for name in names]] for x in (expected, added)
    )
    expected, added = (x - x.mean(axis=1, keepdims=True) for x in (expected, added))
    blink = np.abs(ica.get_components()[0]).argmax()
    cleaned = 1e6 * ica.apply(raw.copy(), exclude=[blink]).get_data(names).T
    assert (
        synthetic_eeg.compute_residual_ratio(
            cleaned[: 20 * SAMPLERATE], expected[: 20 * SAMPLERATE], added
        )
        < 0.25
    )


@pytest.mark.parametrize("n_sources", [None, 3])
def test_to_ica_has_the_separators_own_sources_across_channel_types(n_sources):
    rng = np.random.default_rng(0)
    sources = scenes.sources(rng, ["uniform", "laplace", "sine"], 5000)
    samples = sources @ rng.normal(size=(3, 6)) + 1e-3 * rng.normal(size=(5000, 6)) + 4
    samples *= np.repeat([1e-5, 1e-13], 3)
    raw = mne.io.RawArray(samples.T, mne.create_info(6, SAMPLERATE, 3 * ["eeg"] + 3 * ["mag"]))
    separator = bss.Separator(n_sources).fit(samples)
    ica = to_ica(separator, raw.info)
    np.testing.assert_allclose(
        ica.get_sources(raw).get_data().T,
        separator.transform(samples),
        atol=0.01 if n_sources else 1e-5,
    )
    cleaned = ica.apply(raw.copy(), exclude=[1]).get_data().T
    assert (np.abs(cleaned - separator.clean(samples, [1])) < 0.01 * samples.std(axis=0)).all()
    with pytest.raises(bss.InputError, match="6 channels"):
        to_ica(separator, mne.pick_info(raw.info, [0, 1, 2]))


def test_iclabel_labels_the_blink_component(data):
    pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    import mne_icalabel as icalabel

    raw = mne.io.read_raw_eeglab(data / "eeg/eeglab_data.set", preload=True)
    raw.crop(0, 100).filter(1, None).set_eeg_reference()
    ica = fit_ica(raw)
    with pytest.warns(RuntimeWarning):  # that it was trained on infomax, and up to 100 Hz
        labels = icalabel.label_components(raw, ica, "iclabel")["labels"]
    assert labels[np.abs(ica.get_components()[0]).argmax()] == "eye blink"


def test_read_accepts_a_raw_and_carries_non_brain_channels():
    raw, *_ = create_raw(25)
    recording = bss.read(raw, block_size=999)
    assert recording.channel_names == tuple(synthetic_eeg.NAMES)
    assert [each.reason for each in recording.companions] == ["eog channel", "marked bad", "marker"]
    rows = np.concatenate([np.hstack([block.data, block.carried]) for block in recording])
    np.testing.assert_array_equal(rows.T, raw.get_data())


@pytest.mark.parametrize("name", ["out_raw.fif", "out.fif.gz", "out.edf", "out.bdf"])
def test_clean_keeps_mne_metadata(name):
    raw, expected, added = create_raw()
    raw.save("made_raw.fif")
    result = get_json_summary("clean", "made_raw.fif", "-o", name, "--drop", "blinks")
    out = mne.io.read_raw(name)
    assert compute_residual_ratio(out, expected, added) < 0.2
    assert (out.ch_names, out.n_times, result["gaps"]) == (raw.ch_names, raw.n_times, 0)
    np.testing.assert_allclose(out.get_data()[-3:-1], raw.get_data()[-3:-1], atol=2e-7)
    assert list(out.annotations.description) == ["Reiz ü", "BAD_movement"]
    np.testing.assert_allclose(out.annotations.onset - out.first_time, [3.25, 20], atol=1e-5)
    np.testing.assert_allclose(out.annotations.duration, [0, 2])
    assert out.info["meas_date"].date() == raw.info["meas_date"].date()
    if "fif" in name:
        assert (out.get_channel_types(), out.info["bads"]) == (raw.get_channel_types(), ["Pz"])
        np.testing.assert_allclose(out.info["chs"][0]["loc"], raw.info["chs"][0]["loc"], atol=1e-7)
        np.testing.assert_array_equal(mne.find_events(out), mne.find_events(raw))
    else:
        with pyedflib.EdfReader(name) as reader:
            assert reader.getTransducer(14) == "EOG"
            np.testing.assert_array_equal(reader.readSignal(16), raw.get_data()[16])
    assert list_file_names(Path()) == ["made_raw.fif", name]


def test_brainvision_batch_is_written_as_fif_and_a_raw_can_be_cleaned():
    pytest.importorskip("pybv")
    raw, expected, added = create_raw()
    raw.pick(synthetic_eeg.NAMES)
    bss.clean(raw, "direct.fif", drop=["blinks"])
    assert compute_residual_ratio(mne.io.read_raw("direct.fif"), expected, added) < 0.2
    raw.crop(0, 19).export("run.vhdr")
    run_command("clean", "run.vhdr", "-o", "out", "--drop", "like:Fp1")
    out = mne.io.read_raw("out/run.fif")
    assert out.get_data("Fp1").std() < 0.5 * raw.get_data("Fp1").std()
    assert any("Reiz" in text for text in out.annotations.description)
    Path("run.eeg").unlink()
    assert "run.eeg" in get_error_message("inspect", "run.vhdr")


def test_an_edf_becomes_a_fif_in_volts(data):
    run_command(
        "clean", data / "eeg/S001R01.edf", "-o", "out.fif", "--drop", "none", "--sources", 2
    )
    before, after = mne.io.read_raw(data / "eeg/S001R01.edf"), mne.io.read_raw("out.fif")
    np.testing.assert_allclose(after.get_data(), before.get_data(), rtol=1e-6)
    assert (list(after.annotations.description), set(after.get_channel_types())) == (
        ["T0"],
        {"eeg"},
    )
    np.testing.assert_allclose(after.annotations.duration, before.annotations.duration, atol=1e-5)
    assert after.info["meas_date"] == before.info["meas_date"]


def create_meg_with_eeg():
    """Return a Raw whose magnetometers alone see a heart, and the heart's lead."""
    rng = np.random.default_rng(0)
    heart, lead = synthetic_eeg.generate_heart(rng, 30 * SAMPLERATE)
    meg = 0.3 * synthetic_eeg.generate_background(rng, 30) + heart
    samples = np.hstack([1e-6 * synthetic_eeg.generate_background(rng, 30), 1e-14 * meg])
    names = [f"{kind}{index}" for kind in ("EEG", "MAG") for index in range(14)]
    return mne.io.RawArray(
        samples.T, mne.create_info(names, SAMPLERATE, 14 * ["eeg"] + 14 * ["mag"])
    ), lead


def test_fit_ica_scales_channel_types_alike():
    raw, lead = create_meg_with_eeg()
    sources = fit_ica(raw, n_sources=10).get_sources(raw).get_data()
    assert np.abs(np.corrcoef(lead, sources)[0, 1:]).max() > 0.8


def test_summary_scales_channel_types_alike():
    create_meg_with_eeg()[0].save("made_raw.fif")
    result = get_json_summary(
        "clean", "made_raw.fif", "-o", "out.fif", "--drop", "heart", "--save-model", "m.npz"
    )
    (artifact,) = result["artifacts"]
    assert result["variance_removed"] > 0.1 and artifact["most_changed_channel"].startswith("MAG")
    assert min(result["outputs"][artifact["sources"][0] - 1]["largest_in"]) > 14


@pytest.mark.parametrize("rows", [slice(None), slice(1000, 3000)])
def test_nan_channel_of_a_fif_stays_nan_and_the_others_are_cleaned(rows):
    raw, expected, blinks = create_raw()
    raw[12, rows] = np.nan
    raw.save("made_raw.fif")
    run_command("clean", "made_raw.fif", "-o", "out.fif", "--drop", "blinks")
    cleaned = 1e6 * mne.io.read_raw("out.fif").get_data(synthetic_eeg.NAMES).T
    np.testing.assert_array_equal(np.isnan(cleaned), np.isnan(raw.get_data(synthetic_eeg.NAMES).T))
    others = (each[: 20 * SAMPLERATE, :12] for each in (cleaned, expected, blinks))
    assert synthetic_eeg.compute_residual_ratio(*others) < 0.2
