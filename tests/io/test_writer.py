"""Atomic and resumable writing, argument checks, and the .npy and picture formats."""

import errno
import json
import os
import pickle
import resource
import signal
import struct
import subprocess
import sys
import tracemalloc
import zlib
from contextlib import contextmanager
from pathlib import PureWindowsPath

import numpy as np
import pytest
import tifffile
from PIL import Image

import streambss as bss
from streambss.block import Origin
from streambss.io.checks import strip_common_directory
from streambss.io.files import Writer
from tests.support.io_helpers import NOISE, make_source_block, read_all_samples

OUTPUT_NAMES = ["a.wav", "a.flac", "a.aiff", "a.w64", "a.raw", "a.csv", "a.npy", "a.edf", "a.bdf"]
SOURCES = NOISE[:8000] * np.where(np.arange(8000) == 700, 200, 3.4)[:, None].astype(np.float32)
BLOCKS = [make_source_block(chunk) for chunk in np.split(SOURCES, 8)]


@contextmanager
def limit_file_size(size):
    """Make writes past `size` bytes of any file fail part-way, as on a full disk."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


def run_and_kill(code):
    """Run `code` in a child process that has this module's names, then end it with SIGKILL."""
    prelude = f"import os, sys, json; from {__name__} import *"
    command = [sys.executable, "-c", f"{prelude}\n{code}\nos.kill(os.getpid(), 9)"]
    process = subprocess.run(command, capture_output=True)
    assert process.returncode == -signal.SIGKILL, process.stderr


def resume_and_commit(path, position):
    """Resume `path` at `position`, append the remaining `BLOCKS`, and return the file's bytes."""
    with Writer(path, resume=json.loads(json.dumps(position))) as writer:
        for block in BLOCKS[writer.rows // 1000 :]:
            writer.append(block)
    return path.read_bytes()


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_resuming_after_a_full_disk_gives_the_same_bytes(tmp_path, name):
    (uninterrupted,) = bss.write(tmp_path / f"unbroken-{name}", BLOCKS)
    with pytest.raises(bss.FileError), Writer(tmp_path / name) as writer, limit_file_size(70_001):
        for block in BLOCKS:
            writer.append(block)
            position = writer.checkpoint()
    assert not (tmp_path / name).exists()
    assert resume_and_commit(tmp_path / name, position) == uninterrupted.read_bytes()
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.edf"])
@pytest.mark.parametrize("missing_bytes", [1, 5000])
def test_full_disk_during_conversion_is_resumable(tmp_path, name, missing_bytes):
    (uninterrupted,) = bss.write(tmp_path / f"unbroken-{name}", BLOCKS)
    writer = Writer(tmp_path / name)
    for block in BLOCKS:
        writer.append(block)
    position = writer.checkpoint()
    with (
        pytest.raises(bss.FileError),
        limit_file_size(uninterrupted.stat().st_size - missing_bytes),
        writer,
    ):
        pass
    assert not (tmp_path / name).exists()
    resume_and_commit(tmp_path / name, position)
    np.testing.assert_array_equal(
        read_all_samples(tmp_path / name), read_all_samples(uninterrupted)
    )


def test_position_stored_by_release_0_2_0_is_resumed(tmp_path):
    writer = Writer(tmp_path / "a.npy")
    writer.append(np.array([[0.0, 1.0]]))
    position = writer.checkpoint()
    writer.close()
    assert position == {
        "shape": {
            "kind": "auto",
            "width": 2,
            "carried": 0,
            "dtype": "float64",
            "samplerate": None,
            "names": None,
            "start": 0,
        },
        "totals": {
            "rows": 1,
            "gaps": 0,
            "peak": 0.0,
            "kind": "auto",
            "usual": None,
            "limited": 0,
            "signs": None,
        },
        "marks": [[144, 4607182418800017408]],
    }
    with Writer(tmp_path / "a.npy", resume=position) as writer:
        writer.append(np.array([[2.0, 3.0]]))
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), [[0, 1], [2, 3]])


def test_resuming_after_a_kill_gives_the_same_bytes(tmp_path):
    run_and_kill(f"""
os.chdir({str(tmp_path)!r})
for name in OUTPUT_NAMES:
    writer = Writer(name)
    for index, block in enumerate(BLOCKS[:6]):
        writer.append(block)
        if index == 2:
            with open(name + ".json", "w") as file:
                json.dump(writer.checkpoint(), file)""")
    for name in OUTPUT_NAMES:
        assert not (tmp_path / name).exists()
        (uninterrupted,) = bss.write(tmp_path / f"unbroken-{name}", BLOCKS)
        position = json.loads((tmp_path / f"{name}.json").read_text())
        assert resume_and_commit(tmp_path / name, position) == uninterrupted.read_bytes()


def test_killed_live_recording_is_readable(tmp_path):
    run_and_kill(f"""
os.chdir({str(tmp_path)!r})
for name in ["a.wav", "a.flac", "a.csv", "a.edf"]:
    Writer(name, live=True, samplerate=8000).append(NOISE)""")
    for name in ["a.wav", "a.flac.partial.wav", "a.csv", "a.edf.partial.npy"]:
        np.testing.assert_array_equal(read_all_samples(tmp_path / name).astype(np.float32), NOISE)
    with pytest.raises(bss.FileError, match="earlier recording"):
        bss.write(tmp_path / "a.flac", NOISE, samplerate=8000, live=True)


@pytest.mark.parametrize("error", [KeyboardInterrupt, bss.DeviceError])
@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_error_commits_live_recording_and_aborts_others(tmp_path, name, error):
    def generate_then_raise(origin):
        yield bss.Block(NOISE, samplerate=8000, origin=origin)
        raise error

    path = tmp_path / name
    path.write_text("old")
    with pytest.raises(error):
        bss.write(path, generate_then_raise(Origin()), overwrite=True)
    assert path.read_text() == "old"
    with pytest.raises(error):
        bss.write(path, generate_then_raise(Origin(is_audio=True)), overwrite=True)
    np.testing.assert_allclose(read_all_samples(path), NOISE, atol=1e-7)
    assert list(tmp_path.iterdir()) == [path]


def test_inputs_and_existing_files_are_not_replaced(tmp_path):
    (path,) = bss.write(tmp_path / "a.wav", NOISE, samplerate=8000)
    (tmp_path / "soft.wav").symlink_to(path)
    (tmp_path / "hard.wav").hardlink_to(path)
    (tmp_path / "b.wav.partial").hardlink_to(path)
    with pytest.raises(bss.FileError, match="exists"):
        bss.write(path, BLOCKS)
    for name in ["a.wav", "soft.wav", "hard.wav", "b.wav"]:
        with pytest.raises(bss.FileError, match=r"is the input|partial: it exists"):
            bss.write(tmp_path / name, iter(bss.read(path)), overwrite=True)
    np.testing.assert_array_equal(read_all_samples(path), NOISE)


def test_two_jobs_cannot_share_an_output(tmp_path):
    with Writer(tmp_path / "a.npy") as first_writer:
        first_writer.append(NOISE)
        with pytest.raises(bss.FileError, match="another job"):
            bss.write(tmp_path / "a.npy", -NOISE)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), NOISE)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.csv", "a.npy", "a.bdf"])
def test_samples_are_independent_of_start_and_block_size(tmp_path, name):
    (path,) = bss.write(tmp_path / name, NOISE[:8000], samplerate=100)
    expected = read_all_samples(path)
    np.testing.assert_allclose(expected, NOISE[:8000], atol=1e-7)
    recording = pickle.loads(pickle.dumps(bss.read(path, block_size=333, start=1234, pick=[2, 0])))
    blocks = list(recording)
    assert [block.start for block in blocks[:2]] == [1234, 1332]
    assert max(map(len, blocks)) == 333
    np.testing.assert_array_equal(np.concatenate(blocks), expected[1234:, [2, 0]])
    np.testing.assert_array_equal(recording.section(7, 999).data, expected[7:999, [2, 0]])


@pytest.mark.parametrize("name", ["a.wav", "a.npy", "a.edf", "a.bdf"])
def test_memory_does_not_grow_with_length(tmp_path, name):
    def measure_peak_memory(block_count):
        tracemalloc.start()
        bss.write(tmp_path / name, [NOISE] * block_count, samplerate=1000, overwrite=True)
        bss.write(tmp_path / f"copy-{name}", bss.read(tmp_path / name), overwrite=True)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(30) * 1.2 > measure_peak_memory(120)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"pick": [3]}, "there are 3"),
        ({"pick": ["Fp1"]}, "by number"),
        ({"pick": [1, 1]}, "twice"),
        ({"block_size": 0}, "block_size"),
        ({"start": -1}, "start"),
        ({"samplerate": float("nan")}, "samplerate"),
        ({"format": "raw"}, "give the channel count"),
        ({"format": "edf"}, "header"),
        ({"format": "csv"}, "not UTF-8"),
        ({"format": "png"}, "cannot read"),
    ],
)
def test_read_validates_arguments_before_iteration(tmp_path, options, message):
    np.save(tmp_path / "a.npy", NOISE)
    with pytest.raises(bss.StreamBSSError, match=message):
        bss.read(tmp_path / "a.npy", **options)
    with pytest.raises(bss.FileError, match="No such file"):
        bss.read(tmp_path / "missing.wav")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "<i2", "u1"])
def test_npy_copy_keeps_dtype(tmp_path, dtype, order):
    stored = np.asarray(NOISE * 200 + 100, dtype, order=order)
    np.save(tmp_path / "in.npy", stored)
    bss.write(tmp_path / "out.npy", bss.read(tmp_path / "in.npy", block_size=999), kind="channels")
    assert np.load(tmp_path / "out.npy").dtype.name == stored.dtype.name
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), stored)


def test_invalid_npy_raises_and_truncated_npy_warns(tmp_path):
    path = tmp_path / "a.npy"
    for array, message in [(NOISE.T, "transpose"), (NOISE.astype(object), "real numbers")]:
        np.save(path, array)
        with pytest.raises(bss.InputError, match=message):
            bss.read(path)
    np.save(path, NOISE)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.warns(bss.InputWarning, match="3 are missing"):
        np.testing.assert_array_equal(read_all_samples(path), NOISE[:-3])


@pytest.mark.parametrize("shape, dtype", [((20, 30), "u1"), ((20, 30, 3), "u1"), ((20, 30), "u2")])
def test_picture_round_trip(tmp_path, shape, dtype):
    max_value = np.iinfo(dtype).max
    pictures = np.random.default_rng(1).integers(0, max_value, (2, *shape), dtype, endpoint=True)
    pictures.reshape(2, -1)[:, :2] = 0, max_value
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    for path, pixels in zip(paths, pictures, strict=True):
        Image.fromarray(pixels).save(path)
    block = bss.read(paths).section(0, 10**6)
    np.testing.assert_array_equal(block.data, pictures.reshape(2, -1).T)
    # The second source has inverted polarity, which the writer must correct.
    unmixing = np.diag([0.01, -0.02])
    sources = bss.Block((block.data - 9) @ unmixing, unmixing=unmixing, origin=block.origin)
    for name, output_block in [("copy.tif", block), ("source.png", sources)]:
        written = [
            np.asarray(Image.open(path)) for path in bss.write(tmp_path / name, output_block)
        ]
        np.testing.assert_array_equal(written, pictures)
    Image.new("L", (5, 7)).save(paths[1])
    with pytest.raises(bss.InputError, match=r"30 x 20.*5 x 7"):
        bss.read(paths)


@pytest.mark.parametrize("orientation, quarter_turns", [(3, 2), (6, -1), (8, 1)])
def test_tiff_orientation_is_applied(tmp_path, orientation, quarter_turns):
    pixels = np.arange(24, dtype="u1").reshape(4, 6)
    Image.fromarray(pixels).save(tmp_path / "a.tif", tiffinfo={274: orientation})
    (copy,) = bss.write(tmp_path / "b.png", bss.read(tmp_path / "a.tif"))
    np.testing.assert_array_equal(Image.open(copy), np.rot90(pixels, quarter_turns))


def test_16_bit_colour_raises(tmp_path):
    pixels = np.arange(72, dtype=">u2").reshape(4, 6, 3) * 900
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    (tmp_path / "a.ppm").write_bytes(b"P6 # 1 2 3\n6 4 65535\n" + pixels.tobytes())
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    chunks = [b"IHDR" + struct.pack(">II5B", 6, 4, 16, 2, 0, 0, 0), b"IDAT" + rows, b"IEND"]
    encoded_chunks = (
        struct.pack(f">I{len(chunk)}sI", len(chunk) - 4, chunk, zlib.crc32(chunk))
        for chunk in chunks
    )
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded_chunks))
    for path in tmp_path.iterdir():
        with pytest.raises(bss.InputError, match="16-bit colour"):
            bss.read(path)


def test_picture_copy_keeps_alpha_and_metadata(tmp_path):
    pixels = np.arange(96, dtype="u1").reshape(4, 6, 4)
    Image.fromarray(pixels).save(tmp_path / "a.png", dpi=(254, 254), icc_profile=b"colours")
    copy = Image.open(*bss.write(tmp_path / "b.png", bss.read(tmp_path / "a.png")))
    np.testing.assert_array_equal(copy, pixels)
    assert copy.info == {"dpi": (254, 254), "icc_profile": b"colours"}


def test_partial_file_is_replaced_only_if_it_has_a_marker_file(tmp_path):
    (tmp_path / "a.npy.partial").write_text("mine")
    with pytest.raises(bss.FileError, match="streambss did not create it"):
        bss.write(tmp_path / "a.npy", NOISE, overwrite=True)
    assert (tmp_path / "a.npy.partial").read_text() == "mine"
    writer = Writer(tmp_path / "b.npy")
    writer.append(-NOISE)
    writer.close()
    np.testing.assert_array_equal(read_all_samples(bss.write(tmp_path / "b.npy", NOISE)), NOISE)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.npy.partial", "b.npy"]


@pytest.mark.parametrize("name", ["a.wav", "a.csv"])
def test_modified_partial_file_is_not_resumed(tmp_path, name):
    writer = Writer(tmp_path / name)
    partial_path = tmp_path / f"{name}.partial"
    for block in BLOCKS[:3]:
        writer.append(block)
    position = writer.checkpoint()
    content = partial_path.read_bytes()
    writer.close()
    for offset in (200, 5003, len(content) - 1):
        partial_path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        )
        with pytest.raises(bss.FileError, match="has been changed"):
            resume_and_commit(tmp_path / name, position)
    assert not (tmp_path / name).exists()


def test_symbolic_link_loop_raises(tmp_path):
    (loop := tmp_path / "loop.wav").symlink_to("loop.wav")
    for operation in (lambda: bss.read(loop), lambda: bss.write(loop, BLOCKS, overwrite=True)):
        with pytest.raises(bss.FileError, match="symbolic links"):
            operation()
    assert loop.is_symlink()


def test_writing_works_without_file_locks(tmp_path, monkeypatch):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", raise_no_locks)
    np.testing.assert_array_equal(read_all_samples(bss.write(tmp_path / "a.npy", NOISE)), NOISE)


@pytest.mark.parametrize(
    "paths, names",
    [
        ("C:/a/b/x.wav C:/a/b/y.wav", "x.wav y.wav"),
        ("C:/a/b/x.wav C:/a/x.wav", "b/x.wav x.wav"),
        ("C:/a/x.wav D:/a/x.wav //nas/rec/x.wav", "C/a/x.wav D/a/x.wav nas-rec/x.wav"),
    ],
)
def test_relative_paths_are_unique_across_drives(paths, names):
    actual = strip_common_directory([PureWindowsPath(path) for path in paths.split()])
    assert [path.as_posix() for path in actual] == names.split()


def test_kernels_run_without_writable_cache_directory(tmp_path):
    (tmp_path / "__pycache__").touch()
    code = "from streambss._kernels.jit import jit_kernel\nprint(jit_kernel(lambda x: 2 * x)(21))"
    (tmp_path / "job.py").write_text(code)
    unwritable_paths = dict.fromkeys(
        ["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], f"{tmp_path}/job.py/no"
    )
    for extra_variables in ({}, {"NUMBA_DISABLE_JIT": "1"}):
        command = [sys.executable, tmp_path / "job.py"]
        assert (
            subprocess.check_output(command, env=os.environ | unwritable_paths | extra_variables)
            == b"42\n"
        )
