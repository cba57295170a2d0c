"""Model files: the current format, and the migrations of earlier ones.

Releases 0.1.0 and 0.2.0 wrote the files in fixtures/v1 and fixtures/v2. The JSON files beside them
hold the values that the same release read back.
"""

import json
import math
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streambss as bss
from benchmarks import scenes, sensor_scenes
from benchmarks.accuracy import create_mixture
from streambss.metrics import isi
from streambss.pipeline.settings import load_model
from tests.support.stored_rooms import simulate_scene

pytestmark = pytest.mark.filterwarnings("ignore::streambss.SeparationWarning")
SAMPLES, MATRIX = create_mixture("uniform", 3, None, np.random.default_rng(5), 100_000)
FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = {
    f"{version}/{name}": values
    for version in ("v1", "v2")
    for name, values in json.loads((FIXTURES / version / "expected.json").read_text()).items()
}
EXPECTED_ROOMS = json.loads((FIXTURES / "v2" / "expected_rooms.json").read_text())
OPTIONS = [
    {},
    {"n_sources": 2, "half_life": math.inf},
    {"contrast": "linf"},
    {"highpass": 1, "samplerate": 99},
]


def rewrite_model(path, header=(), without=None, **arrays):
    stored = {key: a for key, a in np.load(path).items() if not (without and without in key)}
    stored["header"] = json.dumps(json.loads(str(stored["header"])) | dict(header))
    np.savez(path, **stored | arrays)
    return path


@pytest.fixture
def saved(tmp_path):
    bss.Separator().fit(SAMPLES[:5000]).save(tmp_path / "model.npz")
    return tmp_path / "model.npz"


@pytest.mark.parametrize("stop", [10, 2100, 3000, 50_001])
@pytest.mark.parametrize("options", OPTIONS)
def test_saved_model_continues_exactly(tmp_path, stop, options):
    separator = bss.Separator(**options).partial_fit(SAMPLES[:stop])
    separator.save(tmp_path / "model", include_state=True)
    loaded = bss.Separator.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.process(SAMPLES[stop:]), separator.process(SAMPLES[stop:]))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    "change",
    [
        {"without": "state/"},
        {"header": {"state_version": "9.9"}},
        {"state/estimate/derivatives": np.zeros((3, 5, 4))},
        {"state/outputs/indices": np.array([0, 1, 7])},
        {"state/window/remaining_samples": np.array(0)},
    ],
)
@pytest.mark.parametrize("options", OPTIONS)
def test_what_a_model_means_needs_no_state(tmp_path, options, change):
    separator = bss.Separator(**options).partial_fit(SAMPLES[:20_000])
    separator.save(tmp_path / "model.npz", include_state=True)
    loaded = bss.Separator.load(rewrite_model(tmp_path / "model.npz", **change))
    np.testing.assert_array_equal(loaded.transform(SAMPLES), separator.transform(SAMPLES))
    np.testing.assert_array_equal(loaded.strengths_, separator.strengths_)
    assert str(loaded.diagnostics_) == str(separator.diagnostics_)
    assert (loaded.problems_, loaded.n_samples_seen_) == (separator.problems_, 20_000)
    if "n_sources" not in options:
        later = loaded.partial_fit(SAMPLES[20_000:]).components_
        np.testing.assert_allclose(later, separator.components_, atol=0.1)
        assert isi(later @ MATRIX) < -35


def test_dependent_sources_stay_separated_without_the_state(tmp_path):
    scene = sensor_scenes.create_dependent(np.random.default_rng(0), 0.5, 5)
    separator = bss.Separator().fit(scene.samples[:50_000])
    separator.save(tmp_path / "model.npz")
    loaded = bss.Separator.load(rewrite_model(tmp_path / "model.npz", without="state/"))
    before = isi(separator.components_ @ scene.matrix)
    assert isi(loaded.partial_fit(scene.samples[50_000:]).components_ @ scene.matrix) < before + 3


def test_numpy_scalars_as_settings(tmp_path):
    options = {"half_life": np.float32(9e3), "highpass": np.float32(1), "samplerate": np.int64(250)}
    bss.Separator(np.int32(2), **options).fit(SAMPLES[:5000]).save(tmp_path / "model")
    loaded = bss.Separator.load(tmp_path / "model")
    assert (loaded.n_sources, loaded.half_life, loaded.highpass, loaded.samplerate) == (
        2,
        9e3,
        1,
        250,
    )


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("name", EXPECTED)
def test_released_matrix_model_loads_unchanged(tmp_path, name, again):
    separator, expected = bss.Separator.load(FIXTURES / f"{name}.npz"), EXPECTED[name]
    if again:
        separator.save(tmp_path / "model")
        separator = bss.Separator.load(tmp_path / "model")
    stored = {key: getattr(separator, key) for key in expected["settings"]}
    assert json.loads(json.dumps(stored)) == expected["settings"]
    identity = np.eye(len(separator.mean_))
    np.testing.assert_allclose(
        separator.transform(identity), expected["transform_of_identity"], 1e-12
    )
    np.testing.assert_allclose(separator.strengths_, expected["strengths"], 1e-9)
    np.testing.assert_allclose(separator.eigenvalues_, expected["eigenvalues"], 1e-8)
    found = [[d.live, d.kind, d.settled, d.interference, d.problem] for d in separator.diagnostics_]
    assert found == [pytest.approx(each, nan_ok=True) for each in expected["verdicts"]]
    assert separator.problems_ == expected["problems"]
    counts = "n_samples_seen_", "n_gaps_", "n_changes_", "n_sources_"
    assert [getattr(separator, key) for key in counts] == expected["counts"]


@pytest.mark.parametrize(
    "name", sorted(EXPECTED.keys() - {"v1/early", "v1/gaussian", "v2/gaussian"})
)
def test_released_matrix_model_keeps_output_order_while_learning(name):
    rng, separator = np.random.default_rng(7), bss.Separator.load(FIXTURES / f"{name}.npz")
    matrix = np.array([[1, 0.5, 0.2], [0.7, -1, 0.3], [-0.2, 0.4, 0.9]])
    kinds = ["uniform", "uniform" if "linf" in name else "laplace", "uniform"]
    samples = scenes.sources(rng, kinds, 150_000) @ matrix.T + [10, -3, 0]
    if "projected" in name:
        leads = np.vstack([np.eye(3), [0.5, 0.5, 0], [0.3, 0, -0.6]])
        samples, matrix = samples @ leads.T + rng.normal(0, 0.003, (150_000, 5)), leads @ matrix
    before = separator.components_ @ matrix
    after = separator.partial_fit(samples).components_ @ matrix
    assert isi(after) < (-38 if name.endswith(("linf", "infomax")) else -45)
    assert separator.n_changes_ == 0
    if "unlearned" not in name:
        np.testing.assert_array_equal(np.rint(after), np.rint(before))


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", EXPECTED_ROOMS)
def test_released_room_model_keeps_talkers_and_track_order(tmp_path, name, is_saved_again):
    room, expected = bss.RoomSeparator.load(FIXTURES / f"v2/{name}.npz"), EXPECTED_ROOMS[name]
    if is_saved_again:
        room.save(tmp_path / "model")
        room = bss.RoomSeparator.load(tmp_path / "model")
    loaded_settings = {key: getattr(room, key) for key in expected["settings"]}
    assert json.loads(json.dumps(loaded_settings)) == expected["settings"]
    assert [[t.track, t.microphone, t.own, t.voice] for t in room.talkers_] == expected["talkers"]
    outputs = [[d.live, d.kind, d.settled, d.interference, d.problem] for d in room.diagnostics_]
    assert outputs == [pytest.approx(output, nan_ok=True) for output in expected["verdicts"]]
    assert len(room.problems_) == len(expected["problems"])
    mixture, images = simulate_scene(name, speech_seed=1)
    tracks = np.concatenate([room.apply(mixture), room.flush()])[room.latency :]
    assert np.abs(tracks.T @ images).argmax(axis=0).tolist() == expected["talker_tracks"]
    np.testing.assert_allclose(bss.metrics.si_sdr(images, tracks), expected["si_sdr_db"], atol=0.1)


@settings(max_examples=60)
@given(index=st.floats(0, 1, exclude_max=True), junk=st.binary(max_size=4), cut=st.booleans())
@pytest.mark.parametrize("version", [1, 2])
def test_damaged_model_is_read_rightly_or_refused(saved, version, index, junk, cut):
    path = FIXTURES / "v1/early.npz" if version == 1 else saved
    whole, damaged = path.read_bytes(), saved.with_name("damaged")
    at = int(index * len(whole))
    damaged.write_bytes(whole[:at] + junk + (b"" if cut else whole[at + len(junk) :]))
    try:
        loaded = bss.Separator.load(damaged)
    except bss.FileError:
        return
    np.testing.assert_array_equal(loaded.components_, bss.Separator.load(path).components_)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mean": np.array([print], object)}, "pickle"),
        ({"covariance": np.zeros((2, 900))}, r"covariance has shape \(2, 900\)"),
        ({"unmixing": np.ones((3, 3))}, "singular"),
        ({"mean": np.full(3, np.nan)}, "not finite"),
        ({"header": {"version": 99}}, "newer streambss"),
        ({"header": {"kind": "room"}}, "holds a room"),
    ],
)
def test_foreign_model_raises(saved, change, cause):
    with pytest.raises(bss.FileError, match=cause):
        bss.Separator.load(rewrite_model(saved, **change))


@pytest.mark.parametrize("learn", [bss.Separator.fit, bss.Separator.partial_fit])
@pytest.mark.parametrize("options", OPTIONS)
def test_default_model_holds_no_samples(tmp_path, options, learn):
    learn(bss.Separator(**options), SAMPLES[:9000]).save(tmp_path / "model")
    stored = np.load(tmp_path / "model")
    assert set(stored) == {"header", "unmixing", "mean", "covariance", "noise"}
    assert max(stored[key].size for key in stored) == 9
    assert len(str(stored["header"])) < 1500


def test_model_of_unknown_kind_is_opened_once(saved):
    with mock.patch.object(Path, "open", autospec=True, side_effect=Path.open) as opening:
        loaded = load_model(saved)
    assert [call.args[0] for call in opening.call_args_list].count(saved) == 1
    np.testing.assert_array_equal(loaded.components_, bss.Separator.load(saved).components_)
