"""`streambss live`: a long run through real PortAudio, and its separation beside a baseline's.

    python -m benchmarks.live [devices] [peer] [generators] [--minutes 10] [--scenes 4]

In `devices`, a conversation in a measured office sounds at a virtual stereo microphone, while the
command records and plays. Every figure but the load is measured from outside the command. It needs
Linux, and the packages that tests/support/sound_server.py names.
"""

import argparse
import itertools
import re
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
from pyroomacoustics.bss import auxiva
from scipy import signal
from scipy.optimize import linear_sum_assignment
from threadpoolctl import threadpool_limits

import streambss as bss
from benchmarks import room_scenes, scenes
from tests.support.sound_server import SoundServer, wait_for_exit, wait_until

SAMPLERATE = 48_000
MEASUREMENT_COUNT = 10
# The baseline runs again this often, for so many iterations from its last filters. Twice as often,
# or four times as many, gains about half a decibel.
STEP_SECONDS, ITERATION_COUNT = 2, 5
# Its windows in seconds, and its models. In each scene the best counts.
BASELINE_SETTINGS = list(itertools.product((6, 30), ("gauss", "laplace")))


def measure_resident_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1000


def measure_delay_ms(bus):
    """How much later the speakers are than the first microphone, in their loudest two seconds."""
    bus = max(scenes.iter_chunks(bus, 2 * SAMPLERATE), key=lambda part: np.square(part[:, 4]).sum())
    correlation = np.abs(signal.correlate(bus[:, 4], bus[:, 0]))[len(bus) - 1 :]
    return correlation[: SAMPLERATE // 2].argmax() / SAMPLERATE * 1000


def run_device_benchmark(minutes):
    seconds = 60 * minutes
    scene = room_scenes.simulate_conversation(
        room_scenes.FIRST_HELD_OUT_SEED, count=2, microphones=2
    )
    both = signal.resample_poly(
        np.hstack([scene.mixture, scene.images]), SAMPLERATE, room_scenes.RATE
    )
    loop, images = np.hsplit((0.5 * both / np.abs(both).max()).astype(np.float32), 2)

    with SoundServer(SAMPLERATE) as server, (server.directory / "stderr.log").open("w") as log:
        flags = ["--samplerate", SAMPLERATE, "--duration", seconds, "--play", 1]
        files = ["--record", "out.wav", "--record-input", "in.wav"]
        code, _, stderr = server.run_command(
            "live", *flags[:2], "--duration", 0.1
        )  # This compiles.
        assert code == 0, stderr
        server.play_into_microphones(np.tile(loop, (int(seconds * SAMPLERATE / len(loop)) + 3, 1)))
        process = server.start_command("live", *flags, *files, stderr=log)
        wait_until(server.count_recording_clients)
        stop_recording, start_time, memory = server.start_recording(), time.monotonic(), []
        times = np.linspace(0, seconds - 1, MEASUREMENT_COUNT + 1)[1:]
        for elapsed in times:
            time.sleep(max(0, start_time + elapsed - time.monotonic()))
            memory.append(measure_resident_megabytes(process))
        code = wait_for_exit(process)[0]
        bus, stderr = stop_recording(), (server.directory / "stderr.log").read_text()
        assert code == 0, stderr
        captured = soundfile.read(server.directory / "in.wav", dtype="float32")[0]
        outputs = soundfile.read(
            server.directory / "out.wav", start=-min(len(loop), len(captured) // 2)
        )[0]

    print("second  memory MB  microphone to speakers, ms")
    for elapsed, megabytes in zip(times, memory, strict=True):
        window = bus[
            max(0, int((elapsed - seconds / MEASUREMENT_COUNT) * SAMPLERATE)) : int(
                elapsed * SAMPLERATE
            )
        ]
        print(f"{elapsed:6.0f}  {megabytes:9.1f}  {measure_delay_ms(window):.0f}")

    first = np.flatnonzero((loop == captured[0]).all(axis=1))[0]
    indices = (first + np.arange(len(captured))) % len(loop)
    mismatch_count = (captured != loop[indices]).any(axis=1).sum()
    print(
        f"captured {len(captured):,} of {round(seconds * SAMPLERATE):,} samples; "
        f"{mismatch_count:,} differ"
    )
    last = indices[-len(outputs) :]
    ending = room_scenes.Scene(loop[last], images[last], [0, 0], images[last], [], SAMPLERATE)
    gain = room_scenes.compute_improvements_db(ending, outputs).mean()
    print(f"SI-SDR gain, last {len(outputs) / SAMPLERATE:.0f} s: {gain:.1f} dB")
    loads = [int(load) for load in re.findall(r"load (\d+)%", stderr)]
    print(f"load shown: median {np.median(loads):.0f}%, highest {max(loads)}%")
    print(
        f"delay shown: median {np.median([int(d) for d in re.findall(r'delay (.+) ms', stderr)])} "
        "ms"
    )
    print(stderr[stderr.rindex(" s   mixing") :].partition("\n")[2])


def separate_live(scene):
    """The tracks as `live` makes them from blocks of 10 ms, moved back by their delay."""
    room = bss.RoomSeparator(scene.rate, low_delay=True)
    late = [room.process(block) for block in scenes.iter_chunks(scene.mixture, scene.rate // 100)]
    return np.concatenate([*late, room.flush()])[room.latency :]


def separate_sliding_auxiva(scene, frame, window, model):
    """AuxIVA on the last `window` seconds, whose filters serve until it is run again.

    Its outputs are permuted between runs, so after each they are sorted by the true talkers.
    """
    length = round(frame * scene.rate)
    transform = signal.ShortTimeFFT(signal.get_window("hann", length), length // 2, scene.rate)
    mixed, truth = (transform.stft(each.T).T for each in (scene.mixture, scene.images))
    step, span = (round(seconds / transform.delta_t) for seconds in (STEP_SECONDS, window))
    tracks, filters = mixed.copy(), np.tile(np.eye(2, dtype=complex), (mixed.shape[1], 1, 1))
    for now in range(step, len(mixed), step):
        past, due = mixed[max(now - span, 0) : now], slice(now, now + step)
        # It diverges now and then, and its last filters then stay.
        with (
            suppress(np.linalg.LinAlgError, FloatingPointError),
            np.errstate(all="raise", under="ignore"),
        ):
            filters = auxiva(
                past,
                n_iter=ITERATION_COUNT,
                proj_back=False,
                W0=filters,
                model=model,
                return_filters=True,
            )[1]
        scaled_filters = np.linalg.inv(filters)[:, 0, :, None] * filters  # at the first microphone
        outputs = np.einsum("fkm,tfm->tfk", scaled_filters, mixed[due])
        errors = np.abs(truth[due, :, :, None] - outputs[:, :, None]) ** 2
        tracks[due] = outputs[:, :, linear_sum_assignment(errors.sum(axis=(0, 1)))[1]]
    return transform.istft(tracks.T, k1=len(scene.mixture)).T


def _measure_method(separate, scene, *settings):
    """The gain after the first 10 s, and the fraction of a core that it took."""
    start_time = time.process_time()
    tracks = separate(scene, *settings)
    load = (time.process_time() - start_time) * scene.rate / len(scene.mixture)
    return room_scenes.compute_improvements_db(scene, tracks, 10).mean(), load


def run_baseline_benchmark(count):
    seeds = range(room_scenes.FIRST_HELD_OUT_SEED, room_scenes.FIRST_HELD_OUT_SEED + count)
    print("| 2 talkers, 2 microphones | Delay | Gain, dB | Worst scene | Fraction of a core |")
    print("|---|---|---|---|---|")
    for name, scene_list in {
        "Taking turns": [room_scenes.simulate_conversation(seed, 2, 2) for seed in seeds],
        "At once": [room_scenes.simulate_simultaneous_speech(seed, 2, 2) for seed in seeds],
    }.items():
        separate_live(scene_list[0])  # Loads the kernels.
        rows = {
            ("streambss", 0.032): [_measure_method(separate_live, scene) for scene in scene_list]
        }
        for frame in 0.032, 0.256:
            rows["sliding AuxIVA", frame] = [
                max(
                    _measure_method(separate_sliding_auxiva, scene, frame, *settings)
                    for settings in BASELINE_SETTINGS
                )
                for scene in scene_list
            ]
        for (method, frame), results in rows.items():
            gains, loads = np.transpose(results)
            figures = f"{gains.mean():.1f} | {gains.min():.1f} | {loads.mean():.0%}"
            print(f"| {name}: {method} | {frame * 1000:.0f} ms | {figures} |", flush=True)


def run_generator_benchmark(count):
    """Compare the forms in which a user's own code can deliver 10 ms blocks of a conversation."""
    samplerate = room_scenes.RATE

    def wrap_arrays(arrays):
        return (bss.Block(array, samplerate=samplerate) for array in arrays)

    forms = {
        'Arrays, `mixing="room"`': lambda x: bss.separate(x, samplerate=samplerate, mixing="room"),
        "Arrays with `samplerate=`": lambda x: bss.separate(x, samplerate=samplerate),
        "`Block`s": lambda x: bss.separate(wrap_arrays(x)),
        "`Block`s behind a gain stage": lambda x: bss.separate(
            replace(block, data=2 * block.data) for block in wrap_arrays(x)
        ),
    }
    seeds = range(room_scenes.FIRST_HELD_OUT_SEED, room_scenes.FIRST_HELD_OUT_SEED + count)
    scene_list = [room_scenes.simulate_conversation(seed, 2, 2) for seed in seeds]
    print("| Input | Gain, dB | Worst scene |\n|---|---|---|")
    for name, separate in forms.items():
        gains = []
        for scene in scene_list:
            tracks = np.concatenate(
                list(separate(scenes.iter_chunks(scene.mixture, samplerate // 100)))
            )
            gains.append(room_scenes.compute_improvements_db(scene, tracks).mean())
        print(f"| {name} | {np.mean(gains):.1f} | {min(gains):.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["devices", "peer", "generators"])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--scenes", type=int, default=4)
    options = parser.parse_args()
    parts = {
        "devices": lambda: run_device_benchmark(options.minutes),
        "peer": lambda: run_baseline_benchmark(options.scenes),
        "generators": lambda: run_generator_benchmark(options.scenes),
    }
    with threadpool_limits(1):
        for part in options.parts:
            parts[part]()
