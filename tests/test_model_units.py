"""A model that was fitted in one unit, applied to a recording in another."""

import mne
import numpy as np
import pytest

import streambss as bss
from streambss.metrics import si_sdr
from streambss.mne import to_ica

MIXING = np.array([[1, 0.5, 0.2], [0.7, -1, 0.3], [-0.2, 0.4, 0.9]])
SOURCES = np.random.default_rng(0).laplace(size=(10_000, 3))
VOLTS = 1e-5 * SOURCES @ MIXING + [1e-4, -2e-4, 5e-5]


@pytest.fixture
def raw():
    return mne.io.RawArray(VOLTS.T, mne.create_info(["Fz", "Cz", "Pz"], 250, "eeg"), verbose=False)


@pytest.fixture
def model_path(raw, tmp_path):
    raw.export(tmp_path / "microvolts.edf", verbose=False)
    bss.inspect(tmp_path / "microvolts.edf").save(tmp_path / "model.npz")
    return tmp_path / "model.npz"


@pytest.mark.parametrize("fixed", [True, False])
def test_sources_have_unit_variance_in_other_units(raw, model_path, fixed):
    model = bss.load_model(model_path)
    sources = np.concatenate(list(bss.separate(bss.read(raw), state=model, fixed=fixed)))
    assert si_sdr(SOURCES, sources).min() > 25
    np.testing.assert_allclose(sources.std(axis=0), 1, atol=0.1)
    assert model.channel_units == ("uV" if fixed else "V",) * 3


def test_clean_converts_the_model(raw, model_path, tmp_path):
    expected = 1e-6 * bss.load_model(model_path).clean(1e6 * VOLTS, drop=[0])
    bss.clean(raw, tmp_path / "out.npy", drop=[0], model=model_path)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-8)


def test_to_ica_converts_the_model(raw, model_path):
    model = bss.load_model(model_path)
    sources = to_ica(model, raw.info).get_sources(raw).get_data().T
    np.testing.assert_allclose(sources, model.transform(1e6 * VOLTS), atol=1e-6)


def test_units_of_another_quantity_are_rejected(model_path):
    raw = mne.io.RawArray(VOLTS.T, mne.create_info(["Fz", "Cz", "Pz"], 250, "mag"), verbose=False)
    with pytest.raises(bss.InputError, match="uV cannot be converted to T"):
        list(bss.separate(bss.read(raw), state=bss.load_model(model_path), fixed=True))
