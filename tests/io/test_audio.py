"""Reading and writing audio files and pipes."""

import hashlib
import itertools
import os
import shutil
import struct
import subprocess
import warnings

import numpy as np
import pytest
import soundfile
from scipy.io import wavfile

import streambss as bss
from streambss.io.formats import wav
from tests.support.io_helpers import NOISE, make_source_block, read_all_samples, run_python

pytestmark = pytest.mark.filterwarnings("error::streambss.errors.InputWarning")


def test_wav_variants_match_scipy(data):
    paths = sorted((data / "formats").glob("*.wav"))
    assert len(paths) == 11
    for path in paths:
        # Decode mu-law as ITU-T G.711 specifies.
        if "ulaw" in path.name:
            codes = ~np.frombuffer(path.read_bytes()[-10:-1], np.uint8).astype(int) & 0xFF
            magnitude = ((((codes & 15) << 3) + 132) << (codes >> 4 & 7)) - 132
            expected = np.where(codes & 128, -magnitude, magnitude) / 32768
        else:
            with warnings.catch_warnings(action="ignore"):
                expected = wavfile.read(path)[1]
            if expected.dtype == np.uint8:
                expected = expected / 128 - 1
            elif expected.dtype.kind == "i":
                expected = expected / 2.0 ** (8 * expected.itemsize - 1)
        np.testing.assert_array_equal(
            read_all_samples(path), expected.reshape(len(expected), -1), path.name
        )


@pytest.mark.parametrize("number, has_length", [("38", True), ("45", False)])
def test_flac_variants_match_stored_md5(data, number, has_length):
    (path,) = (data / "formats").glob(f"{number} *.flac")
    samples = read_all_samples(path)
    assert hashlib.md5((samples * 32768).astype("<i2")).digest() == path.read_bytes()[26:42]
    assert bss.read(path).length == (len(samples) if has_length else None)
    np.testing.assert_array_equal(read_all_samples(path, start=70_001), samples[70_001:])


def test_12_bit_flac_raises(data):
    with pytest.raises(bss.FileError, match="unimplemented format"):
        bss.read(next((data / "formats").glob("22 *.flac")))


@pytest.mark.parametrize("extension", ["wav", "rf64", "w64", "aiff", "au", "flac", "caf", "nist"])
def test_truncated_audio_is_read_and_missing_count_reported(tmp_path, extension):
    path = tmp_path / f"cut.{extension}"
    soundfile.write(path, NOISE, 8000, "PCM_16")
    os.truncate(path, path.stat().st_size // 2)
    with pytest.warns(bss.InputWarning, match="of the 20,000 samples") as caught:
        actual = read_all_samples(path)
    assert f"{20_000 - len(actual):,} are missing" in str(caught[0].message)
    assert len(actual) > 8000
    np.testing.assert_allclose(actual, NOISE[: len(actual)], atol=1 / 32768)


def test_truncated_mp3_warns(tmp_path):
    soundfile.write(path := tmp_path / "cut.mp3", NOISE[:, :2], 8000)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.warns(bss.InputWarning, match="of the 20,000 samples"):
        assert len(read_all_samples(path)) > 8000


@pytest.mark.parametrize("declared_size", [0, 1200, 0xFFFFFFFF, 0x7FFFF000])
def test_wav_is_read_past_invalid_data_size(tmp_path, declared_size):
    path = tmp_path / "in.wav"
    wavfile.write(path, 8000, NOISE)
    content = bytearray(path.read_bytes())
    offset = content.index(b"data") + 4
    content[offset : offset + 4] = struct.pack("<I", declared_size)
    path.write_bytes(content)
    np.testing.assert_array_equal(read_all_samples(path), NOISE)
    piped = run_python("bss.write('-', bss.read('-'), format='raw')", bytes(content))
    if declared_size == 1200:
        # Only the file's own size shows that this one is wrong, and a pipe does not reveal that.
        assert piped.stdout == NOISE[:100].tobytes() and b"238,800 bytes after" in piped.stderr
    else:
        assert (piped.stdout, piped.stderr) == (NOISE.tobytes(), b"")


def test_trailing_list_chunk_is_not_read_as_samples(tmp_path):
    path = tmp_path / "in.wav"
    wavfile.write(path, 8000, NOISE)
    content = path.read_bytes() + b"LIST\x18\0\0\0INFOINAM\x0c\0\0\0a long title"
    path.write_bytes(content)
    assert len(read_all_samples(path)) == len(NOISE)
    assert (
        run_python("bss.write('-', bss.read('-'), format='raw')", content).stdout == NOISE.tobytes()
    )


def test_truncated_pipe_warns(tmp_path):
    wavfile.write(tmp_path / "in.wav", 8000, NOISE)
    process = run_python("list(bss.read('-'))", (tmp_path / "in.wav").read_bytes()[: -12 * 500])
    assert b"500 are missing" in process.stderr


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
@pytest.mark.parametrize("container", ["wav", "au"])
def test_pipe_round_trip_through_ffmpeg(container):
    def run_ffmpeg(stdin, *flags):
        command = ["ffmpeg", "-v", "error", *flags, "-"]
        return subprocess.run(command, input=stdin, capture_output=True, check=True).stdout

    integers = (NOISE * 32768).astype("<i2").tobytes()
    piped = run_ffmpeg(
        integers, "-f", "s16le", "-ac", "3", "-ar", "8000", "-i", "-", "-f", container
    )
    our_output = run_python("bss.write('-', bss.read('-'))", piped).stdout
    assert run_ffmpeg(our_output, "-i", "-", "-f", "s16le") == integers


def test_raw_pipe_round_trip():
    integers = (NOISE * 32768).astype("<i2").tobytes()
    read_call = "bss.read('-', format='raw', channels=3, subtype='PCM_16')"
    process = run_python(f"bss.write('-', {read_call}, format='raw', kind='channels')", integers)
    assert process.stdout == integers


@pytest.mark.parametrize("peak", [2.0, 300.0])
@pytest.mark.parametrize(
    "name, subtype, expected_subtype",
    [("a.wav", None, "FLOAT"), ("a.wav", "PCM_16", "PCM_16"), ("a.flac", None, "PCM_24")],
)
def test_sources_share_one_gain_and_do_not_clip(tmp_path, name, subtype, expected_subtype, peak):
    sources = NOISE * 12**0.5
    sources[-3000:, 1] = -peak * np.linspace(0, 1, 3000) ** 2
    blocks = [make_source_block(chunk) for chunk in np.array_split(sources, 7)]
    bss.write(tmp_path / name, blocks, subtype=subtype)
    written = soundfile.read(tmp_path / name)[0]
    assert soundfile.info(tmp_path / name).subtype == expected_subtype
    np.testing.assert_allclose(written, sources * min(1 / 16, 0.89 / peak), atol=0.51 / 32768)


def test_tiny_values_are_not_rounded_to_silence(tmp_path):
    with pytest.warns(bss.InputWarning, match="scaled"):
        bss.write(tmp_path / "a.wav", NOISE * 1e-6, samplerate=8000, subtype="PCM_16")
    np.testing.assert_allclose(read_all_samples(tmp_path / "a.wav"), NOISE * 0.89 / 0.5, atol=1e-3)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_channel_copy_keeps_subtype_and_values(tmp_path, subtype):
    # Integer subtypes reach both ends of their range, and float subtypes exceed full scale.
    soundfile.write(tmp_path / "in.wav", NOISE.astype(float) * 2.3, 8000, subtype)
    picked = bss.read(tmp_path / "in.wav", pick=[2, 0], carry_unpicked=True)
    bss.write(tmp_path / "out.wav", picked, kind="channels")
    assert soundfile.info(tmp_path / "out.wav").subtype == subtype
    np.testing.assert_array_equal(
        read_all_samples(tmp_path / "out.wav"), read_all_samples(tmp_path / "in.wav")
    )


@pytest.mark.parametrize("subtype", [None, "PCM_24"])
def test_long_wav_becomes_rf64(tmp_path, monkeypatch, subtype):
    monkeypatch.setattr(wav, "MAX_RIFF_BYTES", 10_000)
    bss.write(tmp_path / "a.wav", NOISE, samplerate=8000, subtype=subtype)
    assert soundfile.info(tmp_path / "a.wav").format == "RF64"
    assert b"PEAK" not in (tmp_path / "a.wav").read_bytes()[:200]
    np.testing.assert_allclose(read_all_samples(tmp_path / "a.wav"), NOISE, atol=1e-7)
    with pytest.raises(bss.InputError, match="4 GiB"):
        bss.write(tmp_path / "a.aiff", NOISE, samplerate=8000)


def test_split_mono_files_round_trip(tmp_path):
    paths = bss.write(tmp_path / "mic.wav", NOISE, samplerate=8000, split=True)
    assert [path.name for path in paths] == ["mic-1.wav", "mic-2.wav", "mic-3.wav"]
    np.testing.assert_array_equal(read_all_samples(paths, block_size=777, start=5), NOISE[5:])
    np.testing.assert_array_equal(read_all_samples(paths, pick="mic-2"), NOISE[:, 1:2])

    soundfile.write(paths[0], NOISE[:900, 0], 8000, "FLOAT")
    with pytest.warns(bss.InputWarning, match="mic-1.wav is filled with silence"):
        joined = read_all_samples(paths, block_size=777)
    np.testing.assert_array_equal(joined[:, 0], np.pad(NOISE[:900, 0], (0, 19_100)))
    soundfile.write(paths[0], NOISE[:, 0], 16_000)
    with pytest.raises(bss.InputError, match=r"16000 Hz.*8000 Hz"):
        bss.read(paths)


@pytest.mark.parametrize("extension", ["ogg", "mp3", "opus"])
def test_lossy_audio_is_independent_of_start_index(tmp_path, extension):
    path = tmp_path / f"a.{extension}"
    tones = 0.3 * np.sin(np.arange(20_000)[:, None] * [0.05, 0.11])
    bss.write(path, tones, samplerate=16_000)
    np.testing.assert_allclose(read_all_samples(path)[1000:19_000], tones[1000:19_000], atol=0.05)
    np.testing.assert_array_equal(read_all_samples(path, start=9001), read_all_samples(path)[9001:])


@pytest.mark.parametrize(
    "name, samples, options, message",
    [
        ("a.wav", NOISE, {}, "sample rate"),
        ("a.flac", np.zeros((5, 9)), {"samplerate": 8000}, "FLAC cannot hold 9 channels"),
        ("a.wav", NOISE, {"samplerate": 8000, "subtype": "PCM_7"}, "PCM_16"),
        ("a.wav", NOISE * [1, np.nan, 1], {"samplerate": 8000}, "sample 0, channel 1"),
        ("a.wav", NOISE.T, {"samplerate": 8000}, "transpose"),
        ("a.wav", [], {"samplerate": 8000}, "no samples"),
        ("a.xyz", NOISE, {}, r"\.wav"),
    ],
)
def test_invalid_write_raises_and_leaves_no_file(tmp_path, name, samples, options, message):
    with pytest.raises(bss.InputError, match=message):
        bss.write(tmp_path / name, samples, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("container", ["RF64", "FLAC"])
def test_unsupported_container_on_pipe_raises(tmp_path, container):
    soundfile.write(tmp_path / "in", NOISE, 8000, format=container)
    with pytest.raises(subprocess.CalledProcessError) as error_info:
        run_python("bss.read('-')", (tmp_path / "in").read_bytes())
    assert b"name the file" in error_info.value.stderr


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF"])
def test_every_sample_type_and_byte_order_matches_libsndfile(tmp_path, container):
    path = tmp_path / "a.wav"
    for subtype, endian in itertools.product(wav.BYTES_PER_SAMPLE, ["FILE", "LITTLE", "BIG"]):
        if soundfile.check_format(container, subtype, endian):
            soundfile.write(path, NOISE[:1000], 8000, subtype, endian, container)
            np.testing.assert_array_equal(
                read_all_samples(path), soundfile.read(path)[0], f"{subtype} {endian}"
            )


def test_truncated_adpcm_and_ogg_warn(tmp_path):
    for name, subtype in [("a.wav", "IMA_ADPCM"), ("a.ogg", "VORBIS")]:
        soundfile.write(path := tmp_path / name, NOISE[:, :2], 8000, subtype)
        os.truncate(path, path.stat().st_size // 2)
        with pytest.warns(bss.InputWarning, match="is truncated"):
            assert 5000 < len(read_all_samples(path)) < 11_000


def test_bw64_is_read(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", NOISE, 8000, "FLOAT", format="RF64")
    path.write_bytes(b"BW64" + path.read_bytes()[4:])
    np.testing.assert_array_equal(read_all_samples(path), NOISE)


@pytest.mark.parametrize("container", ["RF64", "W64", "AIFF", "CAF", "AU"])
def test_file_that_was_never_closed_is_read_to_its_end(tmp_path, container):
    with soundfile.SoundFile(tmp_path / "open", "w", 8000, 3, "FLOAT", format=container) as file:
        file.write(NOISE)
        shutil.copy(tmp_path / "open", tmp_path / "a.wav")
    np.testing.assert_array_equal(read_all_samples(tmp_path / "a.wav"), NOISE)


@pytest.mark.parametrize(
    "subtype, channel_count, format_tag",
    [("PCM_16", 2, 1), ("PCM_16", 3, 0xFFFE), ("PCM_24", 2, 0xFFFE), ("FLOAT", 1, 0xFFFE)],
)
def test_wav_header_follows_the_specification(tmp_path, subtype, channel_count, format_tag):
    samples = NOISE[:, :channel_count]
    (path,) = bss.write(tmp_path / "a.wav", samples, samplerate=8000, subtype=subtype)
    header = path.read_bytes().partition(b"data")[0]
    assert struct.unpack_from("<H", header, header.index(b"fmt ") + 8) == (format_tag,)
    assert (struct.pack("<4sII", b"fact", 4, len(NOISE)) in header) == (subtype == "FLOAT")
    assert len(wavfile.read(path)[1]) == len(NOISE)


@pytest.mark.parametrize("rate, rounded", [(2.5, 2), (12.5, 12)])
def test_fractional_sample_rate_warns(tmp_path, rate, rounded):
    with pytest.warns(bss.InputWarning, match=f"{rate} Hz is written as {rounded} Hz"):
        bss.write(tmp_path / "a.wav", NOISE, samplerate=rate)
