"""Multi-page TIFF files, whose pages are the channels."""

import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

import streambss as bss
from streambss.io.formats import pictures
from tests.support.command import run_command
from tests.support.io_helpers import read_all_samples

PAGES = np.random.default_rng(0).integers(0, 65_535, (3, 20, 30), "u2")


@pytest.mark.parametrize(
    "options",
    [{}, {"byteorder": ">"}, {"compression": "zlib"}, {"tile": (16, 16)}, {"bigtiff": True}],
    ids=str,
)
def test_pages_are_channels(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", PAGES, photometric="minisblack", **options)
    actual = read_all_samples(tmp_path / "a.tif", start=77, block_size=100)
    np.testing.assert_array_equal(actual, PAGES.reshape(3, -1).T[77:])


def test_colour_pages_with_lzw_are_copied(tmp_path):
    pages = PAGES.view("u1").reshape(2, 20, 30, 3)
    first, second = map(Image.fromarray, pages)
    first.save(tmp_path / "a.tif", append_images=[second], compression="tiff_lzw")
    (copy,) = bss.write(tmp_path / "b.tif", bss.read(tmp_path / "a.tif"))
    np.testing.assert_array_equal(tifffile.imread(copy), pages)


def test_copy_keeps_imagej_metadata_or_is_split(tmp_path):
    metadata = {"axes": "CYX", "unit": "um"}
    tifffile.imwrite(tmp_path / "a.tif", PAGES, imagej=True, resolution=(4, 4), metadata=metadata)
    recording = bss.read(tmp_path / "a.tif")
    with tifffile.TiffFile(*bss.write(tmp_path / "b.tif", recording)) as copy:
        np.testing.assert_array_equal(copy.asarray(), PAGES)
        assert (copy.imagej_metadata["unit"], copy.pages[0].resolution) == ("um", (4, 4))
    for name, split in [("c.tif", True), ("c.png", False)]:
        paths = bss.write(tmp_path / name, recording, split=split)
        np.testing.assert_array_equal([Image.open(path) for path in paths], PAGES)


def test_mixed_stack_is_separated_into_a_stack(tmp_path):
    layers = np.random.default_rng(1).exponential(size=(3, 96, 96))
    mixed = np.tensordot(np.eye(3) + 0.4, layers, 1) * 1000
    tifffile.imwrite(tmp_path / "a.tif", mixed.astype("u2"), photometric="minisblack")
    run_command("separate", tmp_path / "a.tif", "-o", tmp_path / "b.tif")
    actual = tifffile.imread(tmp_path / "b.tif").reshape(3, -1)
    assert np.corrcoef(layers.reshape(3, -1), actual)[:3, 3:].max(axis=1).min() > 0.99


def test_unusable_stacks_are_refused_by_cause(tmp_path, monkeypatch):
    path = tmp_path / "a.tif"
    monkeypatch.setattr(pictures, "MAX_DECODED_STACK_BYTES", 3000)
    for pages, options, message in [
        (PAGES, {"compression": "zlib"}, "limit of 3,000"),
        (np.stack([PAGES, PAGES]), {"imagej": True}, "axes ZCYX"),
        (PAGES, {"imagej": True, "truncate": True}, "only its first page"),
    ]:
        tifffile.imwrite(path, pages, photometric="minisblack", **options)
        with pytest.raises(bss.InputError, match=message):
            bss.read(path)
    tifffile.imwrite(path, PAGES[0])
    tifffile.imwrite(path, PAGES[0, :9], append=True)
    with pytest.raises(bss.InputError, match="one shape and type"):
        bss.read(path)


def test_memory_does_not_grow_with_the_page_size(tmp_path):
    def measure_peak_memory(height):
        tifffile.imwrite(tmp_path / "a.tif", shape=(2, height, 500), dtype="u2")
        tracemalloc.start()
        bss.write(tmp_path / "b.tif", bss.read(tmp_path / "a.tif"), overwrite=True)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(500) * 1.05 > measure_peak_memory(5000)
