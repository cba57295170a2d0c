"""The microphone and the speakers, through the real PortAudio."""

import json
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from streambss.io.devices import portaudio
from tests.support import sound_server
from tests.support.command import COMMAND_PREFIX
from tests.support.sound_server import RATE, wait_for_exit, wait_until

server = sound_server.server


def make_noise(seconds, channels=4):
    return np.random.default_rng(0).uniform(-0.1, 0.1, (seconds * RATE, channels)).astype("f4")


def start_python(server, code, **options):
    """Start a Python process that runs `code` against the devices of `server`."""
    prelude = "import json, sys, time, numpy as np, streambss as bss\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return server.start_process(command, cwd=server.directory, text=True, **pipes, **options)


def read_json_output(process):
    """Wait for `process` to succeed, and return its standard output parsed as JSON."""
    exit_code, stdout, stderr = wait_for_exit(process)
    assert exit_code == 0, stderr
    return json.loads(stdout)


def find_row_index(row, samples):
    (index,) = np.flatnonzero((samples == row).all(axis=1))
    return index


def test_microphone_captures_input_exactly(server):
    input_samples = make_noise(100)
    server.play_into_microphones(input_samples)
    code = f"""
        microphone = bss.microphone("quad", channels=4, samplerate={RATE}, duration=0.7)
        blocks = list(microphone)
        np.save("captured.npy", np.concatenate(blocks))
        block_ranges = [(block.start, len(block)) for block in blocks]
        print(json.dumps([microphone.lost, blocks[0].samplerate, block_ranges]))
    """
    lost, samplerate, block_ranges = read_json_output(start_python(server, code))
    captured = np.load(server.directory / "captured.npy")
    first_index = find_row_index(captured[0], input_samples)
    assert (lost, samplerate, captured.dtype) == (0, RATE, np.float32)
    np.testing.assert_array_equal(
        captured, input_samples[first_index : first_index + round(0.7 * RATE)]
    )
    starts, lengths = np.transpose(block_ranges)
    np.testing.assert_array_equal(starts, np.cumsum(lengths) - lengths)


def test_slow_consumer_counts_lost_samples_and_keeps_indices(server):
    input_samples = make_noise(100, 2)
    server.play_into_microphones(input_samples)
    code = f"""
        microphone = bss.microphone(samplerate={RATE})
        microphone.max_queue_seconds = 0.2
        blocks = []
        for block in microphone:
            blocks.append(block)
            while not microphone.lost:
                time.sleep(0.05)
            if len(blocks) == 3:
                microphone.stop()
        summaries = [(block.start, len(block), block.data[0].tolist()) for block in blocks]
        print(json.dumps([microphone.lost, summaries]))
    """
    process = start_python(server, code)
    _, stdout, stderr = wait_for_exit(process)
    lost, blocks = json.loads(stdout)
    assert f"{lost:,} samples" in stderr
    assert lost + sum(length for _, length, _ in blocks) == blocks[-1][0] + blocks[-1][1]
    assert max(length for _, length, _ in blocks) <= 0.2 * RATE
    assert (
        len({find_row_index(np.float32(row), input_samples) - start for start, _, row in blocks})
        == 1
    )


def test_leaving_the_loop_closes_the_microphone(server):
    code = """
        for block in bss.microphone():
            break
        print(flush=True)
        sys.stdin.read()
    """
    process = start_python(server, code)
    process.stdout.readline()
    wait_until(lambda: not server.count_recording_clients())
    assert process.poll() is None


EXPECTED_ERRORS = {
    "bss.microphone('headset')": "DeviceError: headset is a mono microphone",
    "bss.microphone('nothing')": "DeviceError: 'nothing' does not name exactly one input device",
    "bss.microphone('p')": "choose from 0 (pair), 1 (quad)",
    "bss.microphone(99)": "DeviceError: 99 does not name",
    "bss.microphone(channels=40)": "DeviceError: default has 32 input channels, not 40",
    "bss.microphone(channels=1)": "InputError: only 1 channel is selected",
    "bss.microphone(channels=2.5)": "InputError: channels must be an integer",
    "bss.microphone(samplerate=1e9)": "DeviceError: default does not open with 2 channels",
    "bss.microphone(samplerate=0)": "InputError: samplerate must be",
    "bss.microphone(duration=0)": "InputError: duration must be",
    "bss.microphone(pick=[0, 2])": "InputError: cannot pick channel 3",
    "list(bss.microphone('laptop', duration=20))": "one microphone copied to every channel",
    "bss.speakers([np.zeros((9, 2))])": "InputError: the blocks have no sample rate",
    "bss.speakers([np.zeros((9, 2))], 2, samplerate=8000)": "output must be from 0 to 1",
    "bss.speakers([np.zeros((9, 2), 'i2')], samplerate=8000)": "must be floats",
    "bss.speakers([np.zeros((9, 2))], device='headset', samplerate=8000)": "1 output channels",
}


def test_error_messages_name_their_cause(server):
    server.play_into_microphones(make_noise(100))
    code = f"""
        def get_error_message(call):
            try:
                eval(call)
            except bss.StreamBSSError as error:
                return f"{{type(error).__name__}}: {{error}}"
        print(json.dumps([get_error_message(call) for call in {list(EXPECTED_ERRORS)}]))
    """
    for expected, message in zip(
        EXPECTED_ERRORS.values(), read_json_output(start_python(server, code)), strict=True
    ):
        assert expected in str(message)


def test_speakers_play_entire_recording_below_limiter_ceiling(server):
    samples = make_noise(1, 2)
    samples[-RATE // 4 :] *= 100
    np.save(server.directory / "sound.npy", samples)
    stop_recording = server.start_recording()
    code = (
        f"print(json.dumps(bss.speakers(np.split(np.load('sound.npy'), 8), 1, samplerate={RATE})))"
    )
    read_json_output(start_python(server, code))
    left, right = stop_recording()[:, 4:].T
    np.testing.assert_array_equal(left, right)
    assert np.abs(left).max() == pytest.approx(0.5)
    # On a busy machine, underruns may insert silence and drop a few periods.
    assert np.isin(samples[: -RATE // 4, 1], left).mean() > 0.8
    assert np.count_nonzero(left) > 0.8 * RATE


def test_unresponsive_server_times_out(server):
    server.process.send_signal(signal.SIGSTOP)
    code = """
        import streambss.io.devices.portaudio
        streambss.io.devices.portaudio.OPEN_TIMEOUT_SECONDS = 1
        bss.microphone()
    """
    exit_code, _, stderr = wait_for_exit(start_python(server, code))
    assert exit_code == 1
    assert "the sound system has not answered" in stderr


def test_devices_lists_inputs_and_outputs(server):
    exit_code, stdout, _ = server.run_command("devices")
    inputs, outputs = stdout.split("Outputs")
    assert exit_code == 0
    assert ["4", "headset", "1", "44100", "ALSA"] in [line.split() for line in inputs.splitlines()]
    assert "phones" in outputs


@pytest.mark.parametrize("command", ["devices", "live"])
def test_missing_portaudio_error_names_package(command):
    hide_library = "import ctypes.util; ctypes.util.find_library = lambda name: None; "
    process = subprocess.run(
        [*COMMAND_PREFIX[:2], hide_library + COMMAND_PREFIX[2], command], capture_output=True
    )
    assert process.returncode == 1
    assert process.stderr.count(b"\n") == 1
    assert b"apt install libportaudio2" in process.stderr


def test_missing_device_gives_one_line_error(server):
    server.process.kill()
    server.process.wait()
    assert "Inputs (--device): none" in server.run_command("devices")[1]
    exit_code, _, stderr = server.run_command("live")
    assert (exit_code, stderr.count("\n")) == (1, 1)
    assert "there is no sound input device" in stderr


@pytest.mark.parametrize(
    "query, expected",
    [(None, [0]), ("yeti", [5]), ("yeti mme", [1]), ("micro", [4, 5]), ("3", [3]), ("line", [6])],
)
def test_name_listed_by_several_host_apis_matches_one_device(query, expected):
    interfaces = ("MME", "Windows DirectSound", "Windows WASAPI")
    listed = [(name, api) for api in interfaces for name in ("Microphone", "Microphone (Yeti)")]
    devices = [
        portaudio.Device(index, *name_and_api, 2, 48_000, index == 0)
        for index, name_and_api in enumerate([*listed, ("Line In", "Windows WDM-KS")])
    ]
    assert [device.index for device in portaudio.match_devices(devices, query)] == expected


def test_wasapi_auto_convert_is_enabled(monkeypatch):
    sounddevice = portaudio._import_sounddevice()
    calls = []
    monkeypatch.setattr(
        sounddevice, "check_input_settings", lambda *_, **settings: calls.append(settings)
    )
    for api in ("Windows WASAPI", "MME"):
        device = portaudio.Device(0, "Microphone", api, 2, 48_000, True)
        portaudio.check_settings(device, "input", channels=2, samplerate=16_000)
    wasapi, other = (settings["extra_settings"] for settings in calls)
    assert other is None and wasapi._streaminfo.flags == sounddevice._lib.paWinWasapiAutoConvert
