"""Audio files from recorders, taggers and cameras, and the gain of audio output."""

import shutil
import struct
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from scipy.io import wavfile

import streambss as bss
from streambss.io.files import Writer
from tests.support.io_helpers import NOISE, make_source_block, read_all_samples, run_python

pytestmark = pytest.mark.filterwarnings("error::streambss.errors.InputWarning")
needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
SIX_CHANNEL_NOISE = np.column_stack([NOISE, NOISE[::-1]])
APE_ITEM = struct.pack("<II", 7, 0) + b"Title\0Take 12"
APE_HEADER_AND_FOOTER = [
    b"APETAGEX" + struct.pack("<4I8x", 2000, len(APE_ITEM) + 32, 1, flag << 29) for flag in (5, 4)
]
TRAILERS = {
    "APE": APE_HEADER_AND_FOOTER[0] + APE_ITEM + APE_HEADER_AND_FOOTER[1],
    "ID3v1": b"TAG" + b"Take 12".ljust(125),
    "both": APE_HEADER_AND_FOOTER[0]
    + APE_ITEM
    + APE_HEADER_AND_FOOTER[1]
    + b"TAG".ljust(128, b"\0"),
    "LIST": b"LIST\x18\0\0\0INFOINAM\x0c\0\0\0a long title",
}


def run_ffmpeg(*flags):
    subprocess.run(["ffmpeg", "-v", "error", *map(str, flags)], check=True)


def run_ffprobe(path, entries):
    """Return the values of `entries` that ffprobe finds in `path`."""
    flags = ["-v", "error", "-of", "default=nw=1:nk=1", "-show_entries", entries]
    return subprocess.check_output(["ffprobe", *flags, path], text=True).split()


def make_wav_bytes(path, declared_size=None):
    """Write `NOISE` as a WAV, and return its bytes with the data size set to `declared_size`."""
    wavfile.write(path, 8000, NOISE)
    content = bytearray(path.read_bytes())
    if declared_size is not None:
        struct.pack_into("<I", content, content.index(b"data") + 4, declared_size)
    return bytes(content)


@pytest.mark.parametrize("declared_size", [None, 0, 0xFFFFFFFF])
@pytest.mark.parametrize("trailer", TRAILERS)
def test_trailing_tags_are_not_read_as_samples(tmp_path, trailer, declared_size):
    path = tmp_path / "in.wav"
    path.write_bytes(make_wav_bytes(path, declared_size) + TRAILERS[trailer])
    np.testing.assert_array_equal(read_all_samples(path), NOISE)


def test_unknown_bytes_after_valid_wav_are_skipped_with_warning(tmp_path):
    path = tmp_path / "in.wav"
    path.write_bytes(content := make_wav_bytes(path) + NOISE[:100].tobytes())
    with pytest.warns(bss.InputWarning, match="1,200 bytes after the end"):
        np.testing.assert_array_equal(read_all_samples(path), NOISE)
    piped = run_python("bss.write('-', bss.read('-'), format='raw')", content)
    assert piped.stdout == NOISE.tobytes() and b"1,200 bytes" in piped.stderr


@pytest.mark.parametrize("click", [[300.0], [1e30], 90 * 0.8 ** np.arange(30.0)], ids=range(3))
@pytest.mark.parametrize("name, split", [("a.wav", False), ("a.flac", True)])
def test_click_is_limited_and_does_not_change_gain(tmp_path, name, split, click):
    sources = NOISE * 12**0.5
    sources[6400 : 6400 + len(click), 1] = click
    limited_count = np.sum(sources > 16)
    with (
        pytest.warns(bss.InputWarning, match=f"limited to full scale in {limited_count} sample"),
        Writer(tmp_path / name, split=split) as writer,
    ):
        for chunk in np.array_split(sources, 7):
            writer.append(make_source_block(chunk))
        assert writer.limited == limited_count
    np.testing.assert_allclose(
        read_all_samples(writer.paths), np.minimum(sources / 16, 1), atol=2e-7
    )


def test_quiet_signal_is_amplified_despite_click(tmp_path):
    quiet = NOISE * 1e-6
    quiet[9, 0] = 0.9
    with pytest.warns(bss.InputWarning, match="scaled|limited"):
        bss.write(tmp_path / "a.wav", quiet, samplerate=8000, subtype="PCM_16")
    np.testing.assert_allclose(
        read_all_samples(tmp_path / "a.wav")[10:], NOISE[10:] * 1.78, atol=1e-3
    )


def test_leading_silence_does_not_determine_gain(tmp_path):
    silence = bss.Block(NOISE * 0, samplerate=8000)
    bss.write(tmp_path / "a.wav", [silence, make_source_block(NOISE * 4)])
    with Writer(tmp_path / "b.wav", kind="sources") as writer:
        writer.append(silence)
        writer.append(NOISE / 4, "talkers")
    for name in ("a.wav", "b.wav"):
        np.testing.assert_array_equal(
            read_all_samples(tmp_path / name), np.vstack([NOISE * 0, NOISE / 4])
        )


@pytest.mark.parametrize("name, rejected_counts", [("a.ogg", [6]), ("a.opus", [6, 7, 8])])
def test_ogg_preserves_each_source_or_raises(tmp_path, name, rejected_counts):
    for channel_count in range(2, 10):
        tones = np.sin(np.arange(12_000)[:, None] * (0.7 + 0.05 * np.arange(channel_count)))
        sources = replace(make_source_block(tones), samplerate=48_000)
        if channel_count in rejected_counts:
            with pytest.raises(bss.InputError, match="--split"):
                bss.write(tmp_path / name, sources, overwrite=True)
        else:
            actual = read_all_samples(bss.write(tmp_path / name, sources, overwrite=True))
            transfer_matrix = np.linalg.lstsq(tones, 16 * actual)[0]
            np.testing.assert_allclose(np.diag(transfer_matrix), 1, atol=0.1)
            np.testing.assert_allclose(
                transfer_matrix - np.diag(np.diag(transfer_matrix)), 0, atol=0.02
            )


def test_split_files_are_named_after_talkers(tmp_path):
    block = bss.Block(NOISE, samplerate=8000, channel_names=("ann", "", "../bo"))
    paths = bss.write(tmp_path / "a.wav", block, kind="talkers", split=True)
    assert [path.name for path in paths] == ["a-ann.wav", "a-2.wav", "a-.._bo.wav"]


@pytest.fixture
def write_surround_file(tmp_path):
    """Return a function that writes a 6.0 layout file with a time reference and a title."""

    def write_file(name, *flags):
        soundfile.write(tmp_path / "six.wav", SIX_CHANNEL_NOISE, 48_000, "FLOAT")
        metadata_flags = ["-metadata", "time_reference=172800000", "-metadata", "title=Take 12"]
        input_flags = ["-i", tmp_path / "six.wav", "-af", "channelmap=0|1|2|3|4|5:6.0"]
        run_ffmpeg(*input_flags, *metadata_flags, *flags, tmp_path / name)
        return tmp_path / name

    return write_file


@needs_ffmpeg
@pytest.mark.parametrize(
    "name, flags",
    [
        ("in.wav", "-write_bext 1 -c:a pcm_s24le"),
        ("in.wav", "-write_bext 1 -c:a pcm_f32le -rf64 always"),
        ("in.flac", ""),
        ("in.aiff", ""),
        ("in.caf", ""),
    ],
)
def test_copy_keeps_layout_time_reference_and_tags(write_surround_file, tmp_path, name, flags):
    path = write_surround_file(name, *flags.split())
    (copy,) = bss.write(tmp_path / f"copy{path.suffix}", bss.read(path), kind="channels")
    entries = "stream=channel_layout,codec_name:format_tags=time_reference,title"
    expected = set(run_ffprobe(path, entries)) - ({"172800000"} if name == "in.caf" else set())
    assert {"6.0", "Take"} <= expected == set(run_ffprobe(copy, entries))
    np.testing.assert_array_equal(read_all_samples(copy), read_all_samples(path))


@needs_ffmpeg
def test_excerpt_shifts_time_reference_and_other_container_warns(write_surround_file):
    path = write_surround_file("in.wav", "-write_bext", 1)
    (excerpt,) = bss.write(path.with_stem("part"), bss.read(path, start=500, pick=[1, 0]))
    entries = "stream=channel_layout:format_tags=time_reference"
    assert run_ffprobe(excerpt, entries) == ["unknown", "172800500"]
    with pytest.warns(bss.InputWarning, match="channel layout and time reference"):
        bss.write(path.with_suffix(".aiff"), bss.read(path), kind="channels")


@needs_ffmpeg
@pytest.mark.parametrize(
    "name, codec",
    [
        ("a.m4a", "aac"),
        ("a.m4a", "alac"),
        ("a.mp4", "aac"),
        ("a.mov", "pcm_s24le"),
        ("a:b.mkv", "flac"),
    ],
)
def test_phone_and_camera_files(tmp_path, name, codec):
    path = tmp_path / name
    tones = 0.3 * np.sin(np.arange(20_480)[:, None] * [0.05, 0.11])
    soundfile.write(tmp_path / "in.wav", tones, 16_000, "PCM_24")
    video_flags = ["-f", "lavfi", "-i", "color=s=16x16:d=1"] * (path.suffix != ".m4a")
    # Old recorders write tags in Latin-1.
    tag_flags = ["-metadata", "title=caf\udce9"]
    run_ffmpeg(
        *video_flags, "-i", tmp_path / "in.wav", "-c:a", codec, "-c:v", "mpeg4", *tag_flags, path
    )
    assert bss.read(path).samplerate == 16_000
    # An offset of one sample would give an error of 0.018.
    assert np.median(np.abs(read_all_samples(path) - tones)) < (0.005 if codec == "aac" else 1e-6)
    np.testing.assert_array_equal(
        read_all_samples(path, start=9001, block_size=777), read_all_samples(path)[9001:]
    )


@needs_ffmpeg
def test_media_file_with_mono_tracks_or_no_audio(tmp_path):
    paths = bss.write(tmp_path / "mic.wav", NOISE, samplerate=8000, split=True)
    map_flags = [flag for index in range(3) for flag in ("-map", index)]
    run_ffmpeg(
        *(flag for path in paths for flag in ("-i", path)),
        *map_flags,
        "-c",
        "copy",
        tmp_path / "a.mov",
    )
    np.testing.assert_array_equal(read_all_samples(tmp_path / "a.mov"), NOISE)
    run_ffmpeg("-f", "lavfi", "-i", "color=s=16x16:d=1", "-c:v", "mpeg4", tmp_path / "a.mp4")
    with pytest.raises(bss.InputError, match="no audio track"):
        bss.read(tmp_path / "a.mp4")
    (tmp_path / "a.mkv").write_text("ffconcat version 1.0\nfile a.mov\n")
    with pytest.raises(bss.FileError, match="cannot read"):
        bss.read(tmp_path / "a.mkv")


@needs_ffmpeg
@pytest.mark.parametrize("name, flags", [("in.mov", "-movflags faststart"), ("in.mkv", "")])
def test_media_file_keeps_layout_and_warns_if_truncated(write_surround_file, name, flags):
    path = write_surround_file(
        name, "-c:a", "flac" if name == "in.mkv" else "pcm_s16le", *flags.split()
    )
    (copy,) = bss.write(path.with_suffix(".wav"), bss.read(path), kind="channels")
    assert run_ffprobe(copy, "stream=channel_layout") == ["6.0"]
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(bss.InputWarning, match="truncated|damaged"):
        actual = read_all_samples(path)
    assert len(actual) > 4000
    np.testing.assert_allclose(actual, SIX_CHANNEL_NOISE[: len(actual)], atol=1e-4)


def decode_with_ffmpeg(path, channel_count):
    content = subprocess.check_output(["ffmpeg", "-v", "error", "-i", path, "-f", "f32le", "-"])
    return np.frombuffer(content, "<f4").reshape(-1, channel_count)


@needs_ffmpeg
@pytest.mark.parametrize(
    "input_name, layout, name",
    [
        ("in.ogg", "5.1", "out.wav"),
        ("in.opus", "7.1", "out.flac"),
        ("in.ogg", "5.1", "out.ogg"),
        ("in.wav", "5.0", "out.ogg"),
        ("in.flac", "4.0", "out.wav"),
        ("in.flac", "quad", "out.wav"),
        ("in.wav", "4.0", "out.flac"),
    ],
)
def test_each_channel_keeps_its_loudspeaker(tmp_path, input_name, layout, name):
    channel_count = {"5.1": 6, "7.1": 8, "5.0": 5}.get(layout, 4)
    # All tones are low enough for the subwoofer's channel.
    tones = "|".join(f"sin({40 + 10 * index}*2*PI*t)/4" for index in range(channel_count))
    run_ffmpeg(
        "-f", "lavfi", "-i", f"aevalsrc={tones}:c={layout}:s=48000:d=1", tmp_path / input_name
    )
    (path,) = bss.write(tmp_path / name, bss.read(tmp_path / input_name), kind="channels")
    assert run_ffprobe(path, "stream=channel_layout") == [layout]
    spectra = np.abs(np.fft.rfft(decode_with_ffmpeg(path, channel_count), 48_000, axis=0))
    np.testing.assert_array_equal(spectra.argmax(axis=0), 40 + 10 * np.arange(channel_count))


@needs_ffmpeg
@pytest.mark.parametrize(
    "container, codec",
    [("caf", "pcm_s24le"), ("w64", "pcm_s16le"), ("aiff", "pcm_s16be"), ("wav", "adpcm_ima_wav")],
)
def test_file_saved_from_a_pipe_is_read_whole(tmp_path, container, codec):
    flags = ["-v", "error", "-f", "lavfi", "-i", "sine=d=1", "-c:a", codec, "-f", container, "-"]
    (path := tmp_path / f"a.{container}").write_bytes(subprocess.check_output(["ffmpeg", *flags]))
    expected = np.sin(2 * np.pi * 440 / 44_100 * np.arange(44_100)) / 8
    np.testing.assert_allclose(read_all_samples(path)[100:44_100, 0], expected[100:], atol=0.01)
