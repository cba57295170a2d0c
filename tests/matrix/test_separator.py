"""Fitting and cleaning."""

from contextlib import ExitStack

import numpy as np
import pytest
import zarr

import streambss as bss
from benchmarks import scenes
from benchmarks.accuracy import create_mixture
from streambss.metrics import isi

SAMPLES, MATRIX = create_mixture("uniform", 3, None, np.random.default_rng(5), 800_000)


@pytest.fixture(scope="module")
def fitted():
    return bss.Separator().fit(SAMPLES)


def test_fit_uses_the_whole_array(fitted):
    assert isi(fitted.components_ @ MATRIX) < -85
    np.testing.assert_allclose(fitted.transform(SAMPLES).var(axis=0), 1)
    np.testing.assert_allclose(fitted.mean_, SAMPLES.mean(axis=0), atol=1e-12)


def test_fit_finds_a_source_that_appears_only_briefly():
    sources = scenes.sources(np.random.default_rng(6), ["uniform"] * 3, 3_000_000)
    sources[:1_000_000, 2] = sources[1_003_000:, 2] = 0
    found = bss.Separator().fit(sources @ MATRIX.T).components_ @ MATRIX
    assert isi(found * sources.std(axis=0)) < -40


def test_blocks_of_any_size_fit_like_the_array(fitted):
    streamed = bss.Separator().fit_blocks(lambda: scenes.iter_chunks(SAMPLES, 77_777))
    np.testing.assert_array_equal(streamed.components_, fitted.components_)


class PartitionedArray:
    """Lets an array be read only in parts."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __getitem__(self, rows):
        assert rows.stop - rows.start < self.shape[0] / 2
        return self.array[rows]


@pytest.mark.parametrize("store", ["memmap", "h5py", "zarr"])
def test_arrays_on_disk_are_read_in_parts(fitted, tmp_path, store):
    with ExitStack() as stack:
        if store == "h5py":
            h5py = pytest.importorskip("h5py", reason="h5py has no build for Python 3.15")
            file = stack.enter_context(h5py.File(tmp_path / "file.h5", "w"))
        make = {
            "memmap": lambda name: np.memmap(tmp_path / name, float, "w+", shape=SAMPLES.shape),
            "h5py": lambda name: file.create_dataset(name, SAMPLES.shape, float),
            "zarr": lambda name: zarr.create_array(
                tmp_path / name, shape=SAMPLES.shape, dtype=float
            ),
        }[store]
        array, out = make("in"), make("out")
        array[:] = SAMPLES
        bss.Separator().fit(PartitionedArray(array)).transform(array, out=out)
        np.testing.assert_allclose(out[:], fitted.transform(SAMPLES), atol=1e-12)


def test_clean_removes_just_the_sources_named(fitted):
    samples, sources = SAMPLES[:5000], fitted.transform(SAMPLES[:5000])
    np.testing.assert_allclose(
        fitted.transform(fitted.clean(samples, [1])), sources * [1, 0, 1], atol=1e-9
    )
    np.testing.assert_array_equal(fitted.clean(samples, keep=[0, 2]), fitted.clean(samples, [1]))
    np.testing.assert_array_equal(bss.Separator(2).fit(samples).clean(samples, []), samples)
    with pytest.raises(bss.InputError, match="no source 3"):
        fitted.clean(samples, [3])


def test_fit_finds_a_moment_of_signal_in_a_long_silence():
    def read(number):
        return SAMPLES[:4000] if number == 1234 else np.zeros((4000, 3))

    assert isi(bss.Separator().fit_parts(read, 3000).components_ @ MATRIX) < -40
