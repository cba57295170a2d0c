"""Turn a sounddevice callback into each talker's utterances, ready for a speech recognizer.

python demos/utterances.py [SECONDS]
"""

import queue
import sys
from contextlib import suppress

import numpy as np
import sounddevice

import streambss as bss

SAMPLERATE, DURATION = 16_000, float(sys.argv[1]) if sys.argv[1:] else 30


def capture_blocks():
    blocks, next_index = queue.Queue(maxsize=1000), 0  # 20 s, which covers compilation.

    def enqueue_samples(samples, sample_count, _times, _status):
        nonlocal next_index
        with suppress(queue.Full):  # After a loss, `start` keeps the later times right.
            blocks.put_nowait(bss.Block(samples.copy(), start=next_index))
        next_index += sample_count

    with sounddevice.InputStream(SAMPLERATE, 320, channels=2, callback=enqueue_samples):
        while (block := blocks.get(timeout=5)).start < DURATION * SAMPLERATE:
            yield block


with suppress(KeyboardInterrupt), bss.separate(capture_blocks(), samplerate=SAMPLERATE) as tracks:
    for utterance in bss.iter_utterances(tracks):
        start, end = utterance.start_sample / SAMPLERATE, utterance.end_sample / SAMPLERATE
        level_db = 20 * np.log10(utterance.data.std())  # Pass `utterance.data` to a recognizer.
        print(f"talker {utterance.track + 1}: {start:.1f} to {end:.1f} s at {level_db:.0f} dB")
