"""Locks, parallel ranges and split outputs: what is published under the final names."""

import fcntl
import os
from pathlib import Path

import numpy as np
import pytest

import streambss as bss
from streambss.io import partial_file
from streambss.io.files import Writer
from streambss.io.formats.rttm import format_rttm
from streambss.io.ranges import PAGE_BYTES
from streambss.io.split import get_split_path
from tests.support.io_helpers import NOISE, read_all_samples

LONG_NOISE = np.tile(NOISE, (3, 1))


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_locked_file_is_neither_read_nor_written(tmp_path):
    """Locks are mandatory on SMB, where I/O through another descriptor would fail."""
    with Writer(tmp_path / "a.npy") as writer:
        writer.append(NOISE)
        assert writer.create_range_writer()
        for name in ("a.npy.partial", ".a.npy.writing"):
            with (tmp_path / name).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert list_names(tmp_path) == ["a.npy"]


def test_refused_second_writer_leaves_the_lock_in_place(tmp_path):
    with Writer(tmp_path / "a.npy") as writer:
        writer.append(NOISE)
        for _ in range(2):
            with pytest.raises(bss.FileError, match="another job"):
                bss.write(tmp_path / "a.npy", -NOISE)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), NOISE)


def write_range(writer, start, stop):
    blocks = [
        bss.Block(LONG_NOISE[row : min(row + 7000, stop)], row) for row in range(start, stop, 7000)
    ]
    return writer.create_range_writer().write_blocks(blocks)


def test_workers_write_only_whole_pages(tmp_path):
    partial_path = tmp_path / "a.npy.partial"
    with Writer(tmp_path / "a.npy") as writer:
        writer.append(LONG_NOISE[:11])
        first_offset = partial_path.stat().st_size
        results = [write_range(writer, *span) for span in [(11, 30_001), (30_001, 30_005)]]
        results.append(write_range(writer, 30_005, len(LONG_NOISE)))
        content = partial_path.read_bytes()
        boundary_page = (first_offset + 12 * 29_990) // PAGE_BYTES * PAGE_BYTES
        assert len(content) % PAGE_BYTES == 0
        assert not any(content[first_offset:PAGE_BYTES] + content[boundary_page:][:PAGE_BYTES])
        for result in results:
            writer.commit_range(result)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), LONG_NOISE)


def test_lost_write_of_a_worker_is_not_published(tmp_path):
    with pytest.raises(partial_file.ChecksumError), Writer(tmp_path / "a.npy") as writer:
        writer.append(LONG_NOISE[:11])
        writer.commit_range(write_range(writer, 11, len(LONG_NOISE)))
        with (tmp_path / "a.npy.partial").open("r+b") as file:
            os.pwrite(file.fileno(), bytes(4096), PAGE_BYTES)
    assert not list_names(tmp_path)


@pytest.mark.parametrize("published_count", range(4))
@pytest.mark.parametrize("extension", ["wav", "flac"])
def test_stop_between_split_files_is_resumed(tmp_path, extension, published_count):
    options = {"samplerate": 8000, "split": True, "overwrite": True}
    writer = Writer(tmp_path / f"t.{extension}", **options)
    writer.append(NOISE)
    writer.finalize()
    position = writer.checkpoint()
    for file in writer._files[:published_count]:
        file.publish()
    writer.close()
    paths = Writer(tmp_path / f"t.{extension}", resume=position, **options).commit()
    np.testing.assert_allclose(read_all_samples(paths), NOISE, atol=1e-7)
    assert list_names(tmp_path) == [f"t-{number}.{extension}" for number in (1, 2, 3)]


def test_overwriting_a_split_output_deletes_its_surplus_files(tmp_path):
    bss.write(tmp_path / "t.wav", np.hstack([NOISE, NOISE]), samplerate=8000, split=True)
    (tmp_path / "t-2024.wav").touch()
    recording = bss.read([tmp_path / "t-5.wav", tmp_path / "t-6.wav"])
    with pytest.warns(bss.InputWarning, match=r"deleted: t-3\.wav, t-4\.wav$"):
        bss.write(tmp_path / "t.wav", recording, split=True, overwrite=True)
    assert list_names(tmp_path) == ["t-1.wav", "t-2.wav", "t-2024.wav", "t-5.wav", "t-6.wav"]


def test_surplus_file_is_not_deleted_without_overwrite(tmp_path):
    (tmp_path / "t-4.wav").touch()
    with pytest.raises(bss.FileError, match=r"t-4\.wav exists"):
        bss.write(tmp_path / "t.wav", NOISE, samplerate=8000, split=True)
    assert list_names(tmp_path) == ["t-4.wav"]


@pytest.mark.parametrize("extension", ["wav", "flac", "ogg", "npy", "edf", "fif"])
def test_file_name_need_not_be_utf8(tmp_path, extension):
    # MNE logs a name without "_raw", and pytest-xdist cannot transmit a log that is not UTF-8.
    path = tmp_path / Path(os.fsdecode(b"caf\xe9_raw." + extension.encode()))
    bss.write(path, NOISE, samplerate=8000)
    assert read_all_samples(path).shape == NOISE.shape


def test_rttm_name_has_no_control_characters():
    line = format_rttm("a\x1b[2J b\n\udce9é", [(0, 1.0, 2.0)], {0})
    assert line == "SPEAKER a_[2J_b__é 1 1.000 1.000 <NA> <NA> talker1 <NA> <NA>\n"


@pytest.mark.parametrize("name, expected", [("a.b.wav", "a.b-1.wav"), ("a.csv.gz", "a-1.csv.gz")])
def test_split_label_precedes_the_whole_extension(name, expected):
    assert get_split_path(Path(name), "1") == Path(expected)
