"""Separate two people at a stereo microphone, show who is speaking, and save a track for each.

python demos/microphone.py [SECONDS]
"""

import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import streambss as bss
from streambss.room.simulate import simulate_room
from streambss.synthetic import conversation

SAMPLERATE, DURATION = 16_000, float(sys.argv[1]) if sys.argv[1:] else 30
interrupted = threading.Event()
signal.signal(signal.SIGINT, lambda *_: interrupted.set())  # Ctrl-C ends after the current block.


def replay_conversation():
    mixture, _ = simulate_room(0.02 * conversation(2, DURATION)[0], SAMPLERATE)
    for start in range(0, len(mixture), SAMPLERATE // 20):
        time.sleep(1 / 20)
        yield mixture[start : start + SAMPLERATE // 20]


def show_levels(blocks, separation):
    for block in blocks:
        levels_db = 20 * np.log10(np.maximum(block.data.std(axis=0), 1e-5))
        for number, (level, speaks) in enumerate(
            zip(levels_db, separation.speaking_, strict=True), 1
        ):
            bar = "#" * int((level + 70) / 4)
            print(f"{number}: {level:4.0f} dB {bar:18} {'speaking' * speaks:10}", end="")
        print(end="\r")
        yield block
        if interrupted.is_set():
            return


def record_talkers(source):
    separation = bss.Separation(mixing="room")
    with bss.separate(source, samplerate=SAMPLERATE, state=separation) as tracks:
        blocks = show_levels(tracks, separation)
        paths = bss.write("demo-output/talker.wav", blocks, split=True, overwrite=True)
    print("\nSaved", *paths)


Path("demo-output").mkdir(exist_ok=True)
try:
    record_talkers(bss.microphone(channels=2, samplerate=SAMPLERATE, duration=DURATION))
except bss.DeviceError as error:
    print(f"\nNo usable microphone array: {error}.\nReplaying a simulated conversation instead.")
    record_talkers(replay_conversation())
