import pickle
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import streambss as bss
from benchmarks import scenes
from streambss.sklearn import StreamingICA

# scikit-learn's checks use a few dozen rows of noise, in which there is nothing to separate.
noise_only = pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")


@pytest.fixture(scope="module")
def scene():
    rng = np.random.default_rng(0)
    sources = scenes.sources(rng, ["uniform", "laplace", "sine"], 20_000)
    return sources, sources @ scenes.mixing_matrix(rng, 5)[:3] + 7


@noise_only
def test_check_estimator():
    results = estimator_checks.check_estimator(StreamingICA(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@noise_only
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_global_output_transform_pandas,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
    ],
)
def test_pandas_checks_that_check_estimator_leaves_out(check):
    check("StreamingICA", StreamingICA())


def test_pipeline_separates_a_table_and_inverts(scene):
    sources, mixed = scene
    table = pd.DataFrame(mixed, columns=list("abcde"), index=np.arange(len(mixed)) / 250)
    pipeline = make_pipeline(StandardScaler(), StreamingICA()).set_output(transform="pandas")
    found = pipeline.fit_transform(table)
    assert list(found.columns) == ["streamingica0", "streamingica1", "streamingica2"]
    assert found.index.equals(table.index)
    assert bss.metrics.si_sdr(sources, found).min() > 25
    np.testing.assert_allclose(pipeline.inverse_transform(found), mixed, atol=1e-8)


def test_attributes_mean_what_they_do_in_fastica(scene):
    _, mixed = scene
    ica = StreamingICA(3)
    found = ica.fit_transform(mixed)
    np.testing.assert_allclose(found, (mixed - ica.mean_) @ ica.components_.T, atol=1e-8)
    np.testing.assert_allclose(mixed, found @ ica.mixing_.T + ica.mean_, atol=1e-8)
    np.testing.assert_allclose(found.std(axis=0), 1, rtol=0.01)


def test_partial_fit_takes_any_batches_and_survives_pickling(scene):
    sources, mixed = scene
    ica = StreamingICA(3)
    for batch in np.split(mixed, [1, 2, 700, 9000]):
        ica = pickle.loads(pickle.dumps(ica.partial_fit(batch)))
    assert ica.n_samples_seen_ == len(mixed)
    np.testing.assert_allclose(ica.components_, bss.Separator(3).partial_fit(mixed).components_)
    assert bss.metrics.si_sdr(sources, ica.transform(mixed)).min() > 25


def test_refused_fit_leaves_nothing_half_learned(scene):
    _, mixed = scene
    ica = StreamingICA()
    with pytest.raises(ValueError, match="transpose"):
        ica.fit(mixed[:100].T)
    with pytest.raises(NotFittedError):
        ica.transform(mixed)
    before = ica.fit(mixed).transform(mixed)
    with pytest.raises(ValueError, match="transpose"):
        ica.fit(mixed[:100].T)
    np.testing.assert_array_equal(ica.transform(mixed), before)


def test_without_scikit_learn_the_import_names_the_extra():
    code = "import sys; sys.modules['sklearn'] = None; import streambss.sklearn"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[sklearn]"' in run.stderr


def test_partial_fit_continues_from_a_read_only_memory_map(scene, tmp_path):
    _, mixed = scene
    joblib.dump(ica := StreamingICA(3).partial_fit(mixed[:9000]), tmp_path / "ica.joblib")
    loaded = joblib.load(tmp_path / "ica.joblib", mmap_mode="r")
    np.testing.assert_array_equal(
        loaded.partial_fit(mixed[9000:]).components_, ica.partial_fit(mixed[9000:]).components_
    )


def test_subclass_parameters_and_random_state_are_accepted(scene):
    class LabelledICA(StreamingICA):
        def __init__(self, label="a", random_state=None):
            super().__init__(random_state=random_state)
            self.label = label

    _, mixed = scene
    expected = StreamingICA().fit(mixed).components_
    np.testing.assert_array_equal(LabelledICA("b", random_state=7).fit(mixed).components_, expected)
