"""Chain the three stages over an endless stream, and watch the interference fall."""

from itertools import islice

import numpy as np

import streambss as bss

rng = np.random.default_rng(0)
mixing = rng.standard_normal((4, 4))


def sensors():
    while True:
        yield rng.uniform(-1, 1, (1024, 4)) @ mixing.T


blocks = bss.covariance(sensors())
blocks = bss.whiten(blocks)
blocks = bss.refine(blocks)
for block in islice(blocks, 0, 201, 40):
    print(f"sample {block.start:>7,}: ISI {bss.metrics.isi(block.unmixing @ mixing):.0f} dB")
