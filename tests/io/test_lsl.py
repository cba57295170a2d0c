"""Lab Streaming Layer input and output, with real outlets.

LSL discovers streams by multicast, so each test runs in a network namespace with only loopback.
"""

import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import streambss as bss
from benchmarks import scenes
from streambss.block import concatenate_blocks
from streambss.io.devices.lsl import LslInlet, LslOutlet
from tests.support.sound_server import (
    STREAMBSS_COMMAND,
    TIMEOUT_SECONDS,
    skip_unless_available,
    wait_for_exit,
)

SAMPLERATE = 2000
LOOPBACK = """
[ports]
IPv6 = disable
[multicast]
ResolveScope = machine
[lab]
KnownPeers = {127.0.0.1}
"""
# A PID namespace too, so that no process outlives a failed test.
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
ISOLATE += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@functools.cache
def can_isolate():
    try:
        return subprocess.run([*ISOLATE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def get_network_namespace():
    return str(Path("/proc/self/ns/net").readlink())


def run_isolated(body):
    """Make a test that calls `body(pylsl)` in a new network namespace and an empty directory."""

    def test(tmp_path):
        skip_unless_available(
            can_isolate(), "needs network namespaces, and the Debian package iproute2"
        )
        (tmp_path / "lsl.cfg").write_text(LOOPBACK)
        variables = {
            "LSLAPICFG": str(tmp_path / "lsl.cfg"),
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "OUTER_NETWORK": get_network_namespace(),
        }
        code = f"import {__name__} as module; module.{body.__name__}.run_body()"
        process = subprocess.run(
            [*ISOLATE, sys.executable, "-c", code],
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert process.returncode == 0, process.stderr

    def run_body():
        assert get_network_namespace() != os.environ["OUTER_NETWORK"]
        import pylsl

        body(pylsl)

    test.run_body = run_body
    return test


def create_outlet(
    pylsl, labels, name="amplifier", channel_format="float32", rate=SAMPLERATE, source_id="serial 1"
):
    info = pylsl.StreamInfo(name, "EEG", len(labels), rate, channel_format, source_id)
    info.set_channel_labels(labels)
    info.set_channel_units(["microvolts"] * len(labels))
    return pylsl.StreamOutlet(info)


def send_samples(outlet, samples):
    """Push `samples` once a consumer has connected, and return their timestamps."""
    assert outlet.wait_for_consumers(TIMEOUT_SECONDS)
    timestamps = 1000 + np.arange(len(samples)) / SAMPLERATE
    outlet.push_chunk(samples.tolist(), timestamps.tolist())
    return timestamps


def open_inlet(pylsl, name):
    (info,) = pylsl.resolve_byprop("name", name, timeout=TIMEOUT_SECONDS)
    inlet = pylsl.StreamInlet(info, recover=False)
    inlet.open_stream(TIMEOUT_SECONDS)
    return inlet


def pull_samples(inlet, sample_count):
    return map(np.array, inlet.pull_chunk(TIMEOUT_SECONDS, sample_count))


@contextmanager
def start_live_command(*arguments):
    with subprocess.Popen(
        [*STREAMBSS_COMMAND, "live", *map(str, arguments)], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def make_mixture(length):
    rng = np.random.default_rng(0)
    sources = scenes.sources(rng, ["uniform", "laplace", "sine"], length)
    mixed, matrix = scenes.mix_sources(rng, sources)
    return sources, mixed, matrix


@run_isolated
def test_sources_are_published_with_timestamps_and_triggers(pylsl):
    sources, mixed, _ = make_mixture(8 * SAMPLERATE)
    triggers = np.arange(len(mixed)) % 500 == 0
    mixed[9000] = np.nan
    outlet = create_outlet(pylsl, ["Fp1", "Trigger", "Cz", "Oz"])
    with start_live_command(
        "--lsl-in", "amplifier", "--lsl-out", "parts", "--highpass", 1
    ) as process:
        inlet = open_inlet(pylsl, "parts")
        sent = send_samples(outlet, np.insert(mixed, 1, triggers, axis=1))
        actual, timestamps = pull_samples(inlet, len(mixed))
        labels = inlet.info().get_channel_labels()
        process.send_signal(signal.SIGINT)
        exit_code, _, stderr = wait_for_exit(process)
    assert exit_code == 0, stderr
    assert labels == ["source 1", "source 2", "source 3", "Trigger"]
    np.testing.assert_allclose(timestamps, sent, rtol=0, atol=0.01)
    np.testing.assert_array_equal(actual[:, 3], triggers)
    assert np.flatnonzero(np.isnan(actual).any(axis=1)).tolist() == [9000]
    assert bss.metrics.si_sdr(sources[10_000:], actual[10_000:, :3]).min() > 20
    assert "Rows with gaps: 1" in stderr


@run_isolated
def test_drop_publishes_input_channels_without_the_source(pylsl):
    sources, mixed, matrix = make_mixture(8 * SAMPLERATE)
    model = bss.Separator().fit(mixed)
    model.save("model.npz")
    dropped_number = np.abs(model.components_ @ matrix)[:, 1].argmax() + 1
    expected = sources[:, [0, 2]] @ matrix[:, [0, 2]].T
    pulse = np.arange(len(mixed)) % 70
    mixed[5] = expected[5] = np.nan
    outlet = create_outlet(pylsl, ["Fp1", "Pulse", "Cz", "Oz"], channel_format="double64")
    flags = [
        "--pick",
        "Fp1,cz,4",
        "--model",
        "model.npz",
        "--drop",
        dropped_number,
        "--duration",
        8,
    ]
    with start_live_command("--lsl-in", "amplifier", "--lsl-out", "clean", *flags) as process:
        inlet = open_inlet(pylsl, "clean")
        info = inlet.info()
        send_samples(outlet, np.insert(mixed, 1, pulse, axis=1))
        actual, _ = pull_samples(inlet, len(mixed))
        exit_code, _, stderr = wait_for_exit(process)
    assert exit_code == 0, stderr
    assert (info.type(), info.get_channel_labels()) == ("EEG", ["Fp1", "Pulse", "Cz", "Oz"])
    assert info.source_id() == f"streambss clean on {socket.gethostname()} from serial 1"
    assert info.get_channel_units() == ["microvolts"] * 4
    np.testing.assert_array_equal(actual[:, 1], pulse)
    np.testing.assert_allclose(actual[:, [0, 2, 3]], expected, atol=0.15)


@run_isolated
def test_disconnected_stream_raises_and_keeps_recording(pylsl):
    samples = np.random.default_rng(0).integers(-999, 999, (SAMPLERATE, 2))
    outlet = create_outlet(pylsl, ["left", "right"], channel_format="int16")
    flags = ["--record-input", "raw.csv", "--lsl-out", "parts"]
    with start_live_command("--lsl-in", "amplifier", *flags) as process:
        inlet = open_inlet(pylsl, "parts")
        sent = send_samples(outlet, samples)
        pull_samples(inlet, len(samples))
        del outlet
        exit_code, _, stderr = wait_for_exit(process)
    assert exit_code == 1
    assert "Error: the LSL stream 'amplifier' has gone" in stderr
    assert Path("raw.csv").read_text().splitlines()[0] == "time,left,right"
    table = np.loadtxt("raw.csv", delimiter=",", skiprows=1)
    np.testing.assert_array_equal(table[:, 1:], samples)
    np.testing.assert_allclose(table[:, 0], sent, rtol=0, atol=0.01)


@run_isolated
def test_unusable_stream_errors_name_their_cause(pylsl):
    bss.io.devices.lsl.RESOLVE_ATTEMPT_COUNT = 1
    _outlets = [
        create_outlet(pylsl, ["a", "b"], "twin", source_id="first"),
        create_outlet(pylsl, ["a", "b"], "twin", source_id="second"),
        create_outlet(pylsl, ["a"], "[red]events", channel_format="string", rate=0),
    ]
    for name, message in [
        ("absent", "the streams found are: .*'twin'"),
        ("twin", "give a source id: .*'second'"),
        ("[red]events", "not samples at a regular rate"),
    ]:
        with pytest.raises(bss.StreamBSSError, match=message):
            LslInlet(name)
    silent_inlet = LslInlet("second")
    silent_inlet.timeout_seconds = 1
    with pytest.raises(bss.DeviceError, match="has sent nothing for 1 s"):
        list(silent_inlet)
    assert "[red]events" in subprocess.check_output(
        [*STREAMBSS_COMMAND, "devices", "--lsl"], text=True
    )


@run_isolated
def test_samples_without_timestamps_get_capture_time(pylsl):
    rows = [
        f"2024-05-01T10:00:0{index},{index * 7 % 5}.5,{index * 3 % 4}.25\n" for index in range(10)
    ]
    Path("log.csv").write_text("".join(["time,a,b\n", *rows]))
    (block,) = bss.read("log.csv", samplerate=1000)
    outlet = LslOutlet("log", block, "channels")
    inlet = open_inlet(pylsl, "log")
    start_time, expected_start = time.monotonic() - 100, pylsl.local_clock() - 100
    for start, stop in [(0, 3), (3, 4), (7, 10)]:
        outlet.append(block.slice_rows(start, stop), start_time)
    actual, timestamps = pull_samples(inlet, 7)
    indices = np.array([0, 1, 2, 3, 7, 8, 9])
    np.testing.assert_array_equal(actual, block.data[indices])
    np.testing.assert_allclose(timestamps - timestamps[0], indices / 1000, atol=1e-7)
    assert timestamps[0] == pytest.approx(expected_start, abs=0.05)


@run_isolated
def test_replayed_file_has_evenly_spaced_capture_times(pylsl):
    np.save("mix.npy", make_mixture(60 * SAMPLERATE)[1])
    flags = ["--samplerate", SAMPLERATE, "--lsl-out", "parts"]
    with start_live_command("--input", "mix.npy", *flags):
        inlet = open_inlet(pylsl, "parts")
        _, timestamps = pull_samples(inlet, SAMPLERATE)
        age = pylsl.local_clock() - timestamps[-1]
    np.testing.assert_allclose(np.diff(timestamps), 1 / SAMPLERATE, rtol=1e-4)
    assert len(timestamps) == SAMPLERATE
    assert 0 < age < TIMEOUT_SECONDS, age


def receive_with_timestamps(pylsl, samples, timestamps, duration):
    """Send `samples` in chunks of 100, and return an `LslInlet` and the blocks that it yields."""
    outlet = create_outlet(pylsl, ["a", "b", "c"], channel_format="double64")

    def send_chunks():
        assert outlet.wait_for_consumers(TIMEOUT_SECONDS)
        for start in range(0, len(samples), 100):
            rows = slice(start, start + 100)
            outlet.push_chunk(samples[rows].tolist(), timestamps[rows].tolist())

    sender = threading.Thread(target=send_chunks)
    sender.start()
    inlet = LslInlet("amplifier", duration=duration)
    blocks = list(inlet)
    sender.join()
    return inlet, concatenate_blocks(blocks)


@run_isolated
def test_dropouts_are_counted_and_kept_as_gaps(pylsl):
    expected = make_mixture(7 * SAMPLERATE)[1]
    timestamps = 1000 + np.arange(len(expected)) / SAMPLERATE
    expected[4000:10_000] = expected[12_000:12_100] = np.nan
    is_sent = np.isfinite(expected[:, 0])
    with pytest.warns(bss.InputWarning, match=r"6,100 samples \(3.05 s\)"):
        inlet, block = receive_with_timestamps(pylsl, expected[is_sent], timestamps[is_sent], 7)
    assert inlet.lost == 6100
    np.testing.assert_array_equal(block.data, expected)
    np.testing.assert_allclose(block.carried[:, 0], timestamps, rtol=0, atol=0.01)


@run_isolated
def test_jitter_drift_and_a_stalled_sender_are_no_dropouts(pylsl):
    expected = make_mixture(4 * SAMPLERATE)[1]
    chunk_delays = np.random.default_rng(0).uniform(0, 0.06, len(expected) // 100)
    timestamps = 1000 + 1.01 * np.arange(len(expected)) / SAMPLERATE + chunk_delays.repeat(100)
    timestamps[5000:5800] = timestamps[5800]
    inlet, block = receive_with_timestamps(pylsl, expected, timestamps, 4)
    assert inlet.lost == 0
    np.testing.assert_array_equal(block.data, expected)


def send_and_receive(pylsl, samples, content_type, channel_format):
    """Send `samples` through an unlabelled outlet, and return an `LslInlet`'s data and header."""
    info = pylsl.StreamInfo(
        "plain", content_type, samples.shape[1], SAMPLERATE, channel_format, "serial 2"
    )
    sender = threading.Thread(
        target=send_samples, args=(outlet := pylsl.StreamOutlet(info), samples)
    )
    sender.start()
    inlet = LslInlet("plain", duration=len(samples) / SAMPLERATE)
    blocks = list(inlet)
    sender.join()
    del outlet
    return np.concatenate(blocks), inlet.origin.header


@run_isolated
def test_channel_classification_loses_no_samples(pylsl):
    mixed = make_mixture(2 * SAMPLERATE)[1]
    row_indices = np.arange(2 * SAMPLERATE)
    sent = np.column_stack(
        [row_indices % 256, mixed, row_indices % 300 == 7, np.sin(row_indices // 10)]
    )
    actual, header = send_and_receive(pylsl, sent, "EEG", "double64")
    assert header.companions == {0: "clock", 1: "counter", 5: "marker", 6: "slow level"}
    np.testing.assert_array_equal(actual, mixed)


@run_isolated
def test_integer_audio_is_scaled_to_full_scale_1(pylsl):
    sent = np.random.default_rng(0).integers(-32768, 32767, (SAMPLERATE, 2), np.int16)
    np.testing.assert_array_equal(send_and_receive(pylsl, sent, "Audio", "int16")[0], sent / 32768)
